"""The table of tile sizes, and the limits that a user's own must keep to. docs/kernels.md derives it."""

import functools
from typing import NamedTuple

from pallas_flash.backends.gpu.blackwell.backward import scratch as backward_scratch
from pallas_flash.backends.gpu.blackwell.forward import scratch as forward_scratch
from pallas_flash.backends.gpu.blackwell.tiles import BackwardTiles, ForwardTiles
from pallas_flash.backends.gpu.common.limits import Fitting, describe_backward, describe_forward
from pallas_flash.backends.gpu.common.passes.backward_pass import count_terms
from pallas_flash.backends.gpu.ptx.shared import PANEL, round_up
from pallas_flash.core.config import Options
from pallas_flash.core.problem import Kind, Problem

LARGEST_HEAD = 128
SHARED_MEMORY = 226 << 10  # A block has 227 KB. The rest is for Pallas' barriers.
_FAST_EXPONENTIALS = (10, 3)  # The capability whose exponential units have twice the rate.


class Row(NamedTuple):
    forward: ForwardTiles
    backward: BackwardTiles


# By the largest head size, and by whether a call has features or masks beyond the band.
TABLE = {
    (64, False): Row(ForwardTiles(128, 4, 0.375), BackwardTiles(4, two_cta=False)),
    (64, True): Row(ForwardTiles(64, 4, 0.0), BackwardTiles(4, two_cta=False)),
    (128, False): Row(ForwardTiles(128, 2, 0.25), BackwardTiles(3, two_cta=False)),
    (128, True): Row(ForwardTiles(64, 4, 0.0), BackwardTiles(3, two_cta=False)),
}
_PAIR_STAGES = 2  # A pair has two streams of queries, and frees each as soon as its own matmuls are done.


def choose_tiles(problem: Problem, options: Options) -> tuple[ForwardTiles, BackwardTiles]:
    """The table's tiles, with the fields that the config sets in their place."""
    fitting = Fitting("blackwell", SHARED_MEMORY, problem, options.config)
    forward, backward = TABLE[round_up(max(fitting.sizes), PANEL), problem.rules.kind is not Kind.PLAIN]
    if options.target.compute_capability == _FAST_EXPONENTIALS:
        forward = forward._replace(software_exp2=0.0)
    return _forward_tiles(forward, fitting), _backward_tiles(backward, fitting)


def _forward_tiles(table: ForwardTiles, fitting: Fitting) -> ForwardTiles:
    share = fitting.config.software_exp2
    fitting.field("block_q", table.block_q, [table.block_q])
    tiles = ForwardTiles(
        fitting.field("block_kv", min(table.block_kv, round_up(fitting.problem.num_keys, 64)), (64, 128)),
        fitting.field("num_stages", table.stages, range(1, 9)),
        table.software_exp2 if share is None else share,
    )
    fewer = [] if fitting.config.num_stages else [tiles._replace(stages=2)]
    return fitting.first_to_fit([tiles, *fewer], forward_scratch, describe_forward(tiles))


def _backward_tiles(table: BackwardTiles, fitting: Fitting) -> BackwardTiles:
    two_cta = fitting.config.two_cta
    tiles = table if two_cta in (None, table.two_cta) else BackwardTiles(_PAIR_STAGES, two_cta=True)
    fitting.field("backward_block_q", tiles.block_q, [tiles.block_q])
    fitting.field("backward_block_kv", tiles.block_kv, [tiles.block_kv])
    scratch = functools.partial(backward_scratch, num_terms=count_terms(fitting.problem))
    return fitting.first_to_fit([tiles], scratch, describe_backward(tiles))
