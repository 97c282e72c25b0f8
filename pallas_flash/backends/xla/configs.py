"""The steps of the portable backend: their tiles, and how many heads they take.

A CPU wants a tile in its cache. On an accelerator every score goes through memory whatever the tile, so steps
are as large as memory allows, unless smaller ones could be skipped.
"""

import dataclasses
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp

from pallas_flash.core.checks import at_least_float32
from pallas_flash.core.config import Config, Options, Target, completed
from pallas_flash.core.features.dense_mask import DenseMask
from pallas_flash.core.pages import CachedProblem
from pallas_flash.core.problem import Problem, Wanted

CPU_BLOCK = 128
# Of one array of a step's scores. A backward pass holds about four.
STEP_BYTES = 2**28
# A step that may be skipped waits for the host, so it needs this many scores to be worth that.
LEAST_SCORES = 2**24
# In a smaller tile, moving queries, keys and running sums costs a good part of moving the scores.
EFFICIENT_SIDE = 2048
_INVARIANT_BLOCK = 512  # Under `batch_invariant`, the order of sums may depend on no size.
_ALIGNMENT = 64  # Matmul libraries are slower at sizes that are no multiple of this.
_SYMBOLIC_SIZE = 16  # What a batch axis counts for if it is not known while tracing.


def refusal(problem: Problem, options: Options, wanted: Wanted) -> None:
    return None


def configure(problem: Problem, options: Options) -> Config:
    """There are no stages here, so `num_stages` comes back as None."""
    most = step_scores(problem.query.dtype)
    block_q, block_kv = tile(problem, options.target, most, is_backward=False)
    backward_q, backward_kv = tile(problem, options.target, most, is_backward=True)
    defaults = Config(
        block_q=block_q, block_kv=block_kv, backward_block_q=backward_q, backward_block_kv=backward_kv
    )
    return dataclasses.replace(completed(options.config, defaults), num_stages=None)


def tile(problem: Problem, target: Target, most_scores: int, *, is_backward: bool) -> tuple[int, int]:
    """The queries and the keys of a step."""
    queries, keys = problem.num_queries, problem.num_keys
    if target.platform == "cpu":
        return even_block(queries, CPU_BLOCK), even_block(keys, CPU_BLOCK)
    area = max(most_scores // problem.group_size, 1)
    if side := _skipping_side(problem, is_backward):
        area = min(area, side**2)
        block_q = _aligned_block(queries, math.isqrt(area))
    else:  # Whole rows need no running softmax.
        block_q = _aligned_block(queries, max(area // keys, math.isqrt(area // 16)))
    return block_q, _aligned_block(keys, area // block_q)


def _skipping_side(problem: Problem, is_backward: bool) -> int | None:
    """The side of tiles that are worth skipping, if any are. The more is hidden, the smaller they may be."""
    band, masks = problem.rules.band, problem.rules.masks
    is_narrow = 4 * band.typical_keys <= problem.num_keys
    hides_much = band.has_edge or not all(isinstance(mask, DenseMask) for mask in masks)
    side = EFFICIENT_SIDE // (4 if is_narrow else 2 if hides_much else 1)
    side = max(side, math.isqrt(LEAST_SCORES // all_heads(problem)))
    if problem.rules.sees_all or problem.num_keys <= max(side, EFFICIENT_SIDE):
        return None
    # With few queries, a backward pass in blocks would spend its time on the sums of dK and dV.
    return None if is_backward and problem.num_queries <= side and not is_narrow else side


def cache_tile(problem: CachedProblem, target: Target) -> tuple[int, int]:
    """A cache is seldom full, so steps are only just large enough. Each takes all sequences and heads."""
    sequences, queries, heads, size = problem.query.shape
    capacity, key_heads = problem.pages.capacity, problem.pages.num_heads
    if target.platform == "cpu" or problem.batch_invariant:
        block = CPU_BLOCK if target.platform == "cpu" else _INVARIANT_BLOCK
        return min(block, queries), min(block, capacity)
    sequences = _known_size(sequences)
    area = step_scores(problem.query.dtype) // (sequences * heads)
    block_q = _aligned_block(queries, math.isqrt(area))
    # For each key, its scores and the elements that are gathered.
    work = sequences * (heads * block_q + key_heads * size)
    return block_q, _aligned_block(capacity, max(step_scores(problem.query.dtype) // work, _ALIGNMENT))


def heads_at_once(problem: Problem, target: Target, most_scores: int, block_q: int, block_kv: int) -> int:
    if target.platform == "cpu":
        return sys.maxsize
    return most_scores // (min(block_q, problem.num_queries) * min(block_kv, problem.num_keys))


def step_scores(dtype: Any) -> int:
    return STEP_BYTES // jnp.dtype(at_least_float32(dtype)).itemsize


def all_heads(problem: Problem) -> int:
    """Of all sequences together."""
    return math.prod(map(_known_size, problem.score_shape[:-2]))


def _known_size(size: Any) -> int:
    return _SYMBOLIC_SIZE if jax.export.is_symbolic_dim(size) else size


def even_block(length: int, largest: int) -> int:
    """The smallest block that needs no more steps than `largest` does."""
    return math.ceil(length / math.ceil(length / largest))


def _aligned_block(length: int, largest: int) -> int:
    if length <= largest or largest < _ALIGNMENT:
        return even_block(length, max(largest, 1))
    return _ALIGNMENT * even_block(math.ceil(length / _ALIGNMENT), largest // _ALIGNMENT)
