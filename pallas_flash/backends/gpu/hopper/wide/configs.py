"""The tiles of the kernels for wide heads, and the calls that take the backward pass in two."""

import functools

from pallas_flash.backends.gpu.common import staging
from pallas_flash.backends.gpu.common.limits import Fitting, describe_backward
from pallas_flash.backends.gpu.common.passes import split_keys
from pallas_flash.backends.gpu.common.passes.backward_pass import count_terms
from pallas_flash.backends.gpu.common.two_pass.chunks import Division
from pallas_flash.backends.gpu.hopper.tiles import BackwardTiles, ForwardTiles
from pallas_flash.backends.gpu.hopper.wide import keys
from pallas_flash.core.config import LARGEST_HEAD
from pallas_flash.core.problem import Kind, Problem

_FORWARD = ForwardTiles(64, 128, stages=4)  # Its stages are panels of keys.
_SCORES = BackwardTiles(128, 128, stages=5, two_pass=True)
_KEYS = BackwardTiles(64, 64, two_pass=True)
_MOST_RESIDENT = 144  # Registers for dV, K and V together, beside those of S and dP.


def choose(fitting: Fitting, multiprocessors: int, may_split: bool) -> tuple[ForwardTiles, BackwardTiles]:
    """For heads above 256."""
    if fitting.problem.rules.quantization is not None:
        raise ValueError(
            f"its FP8 kernel takes head sizes up to {LARGEST_HEAD}, and the head size is {max(fitting.sizes)}"
        )
    fitting.check_fixed(_FORWARD, _SCORES)
    parts = split_keys.parts_for(fitting.problem, _FORWARD.block_q, 1, multiprocessors) if may_split else 1
    return _FORWARD._replace(parts=parts, software_exp2=fitting.config.software_exp2 or 0.0), _SCORES


def two_pass_tiles(fitting: Fitting, multiprocessors: int) -> BackwardTiles | None:
    """For heads that the one-pass kernel takes too. None if that should run."""
    problem, config, (head_size, value_size) = fitting.problem, fitting.config, fitting.sizes
    wishes = zip((config.backward_block_q, config.backward_block_kv), _KEYS[:2], strict=True)
    is_allowed = head_size > 128 and all(wish in (None, own) for wish, own in wishes)
    if not is_allowed or not _is_worth(problem, multiprocessors):
        return None
    resident = problem.rules.kind is Kind.PLAIN and (head_size + 3 * value_size) // 4 <= _MOST_RESIDENT
    options = [_KEYS._replace(stages=3, key_stages=n, resident=resident) for n in (2, 1)]
    scratch = functools.partial(keys.scratch, num_terms=count_terms(problem))
    return fitting.first_to_fit([*options, _KEYS], scratch, describe_backward(_KEYS))


def _is_worth(problem: Problem, multiprocessors: int) -> bool:
    """A chunk must fill the GPU, and under a mask some of one head's keys may be next to no work.

    Only the one-pass kernel brings a bias into shared memory.
    """
    division = Division(problem, _KEYS)
    is_filled = division.capacity >= multiprocessors and not (problem.rules.masks and division.splits_keys)
    return is_filled and staging.find(problem) is None
