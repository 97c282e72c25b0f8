"""Which blocks of scores a call has to visit."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_flash.core.features.masks import EMPTY, FULL, PARTIAL
from pallas_flash.core.problem import Problem


def survey(problem: Problem, block_q: int, block_kv: int) -> Array:
    """Each block's verdict under all masks: `[*batch or 1, N or 1, query blocks, key blocks]`.

    A block's verdict speaks only of the scores that exist, however far the block overhangs.
    """
    band, rank = problem.rules.band, len(problem.score_shape)

    def bounds(size: int, block: int, axis: int) -> tuple[Array, Array]:
        shape = [-1 if a == axis else 1 for a in range(rank)]
        starts = jnp.arange(0, size, block, dtype=jnp.int32).reshape(shape)
        return starts, jnp.minimum(starts + block, size)

    queries = bounds(problem.num_queries, block_q, rank - 2)
    keys = bounds(problem.num_keys, block_kv, rank - 1)
    start, stop = band.key_span(*queries)
    touched = (start < stop) & (keys[0] < stop) & (start < keys[1])
    if_touched = jnp.where(band.covers(*queries, *keys), FULL, PARTIAL)
    verdicts = jnp.where(touched, if_touched, EMPTY).astype(jnp.int32)
    for mask in problem.rules.masks:
        verdicts = jnp.minimum(verdicts, mask.verdicts(problem.score_shape, (block_q, block_kv)))
    return verdicts


def with_every_row_visited(verdicts: Array) -> Array:
    """Makes one block partial in each row that has only empty ones. Those blocks lie along the diagonal."""
    rows, columns = verdicts.shape[-2:]
    chosen = (np.arange(rows) * columns // rows).astype(np.int32).reshape(*[1] * (verdicts.ndim - 2), -1, 1)
    is_chosen = lax.broadcasted_iota(jnp.int32, verdicts.shape, verdicts.ndim - 1) == chosen
    return jnp.where(is_chosen & (verdicts == EMPTY).all(-1, keepdims=True), PARTIAL, verdicts)


class BlockLists(NamedTuple):
    """For each row of a survey, the blocks to visit in ascending order. Both arrays are operands."""

    counts: Array
    # `2 * block + is_partial`. The skipped blocks follow, as partial ones, so every entry is safe to visit.
    entries: Array


def list_blocks(verdicts: Array) -> BlockLists:
    num_blocks = verdicts.shape[-1]
    blocks = lax.broadcasted_iota(jnp.int32, verdicts.shape, verdicts.ndim - 1)
    entries = 2 * blocks + (verdicts != FULL).astype(jnp.int32)
    skipped = (verdicts == EMPTY).astype(jnp.int32)
    ordered = jnp.sort(entries + 2 * num_blocks * skipped, stable=False) % (2 * num_blocks)
    return BlockLists(num_blocks - skipped.sum(-1, dtype=jnp.int32, keepdims=True), ordered)
