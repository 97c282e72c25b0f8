"""Which blocks of scores a call has to visit."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_flash.core.features.band import Band
from pallas_flash.core.features.masks import EMPTY, FULL, NO_BLOCK, PARTIAL, tally
from pallas_flash.core.problem import Problem


def survey(problem: Problem, block_q: int, block_kv: int) -> Array:
    """Each block's verdict under all masks: `[*batch or 1, N or 1, query blocks, key blocks]`.

    A block's verdict speaks only of the scores that exist, however far the block overhangs.
    """
    shape, block = problem.score_shape, (block_q, block_kv)
    key_starts = _starts(problem.num_keys, block_kv, len(shape), axis=-1)
    verdicts = _band_verdicts(problem.rules.band, block, key_starts)
    for mask in problem.rules.masks:
        verdicts = jnp.minimum(verdicts, mask.verdicts(shape, block))
    return verdicts


def _starts(length: int, block: int, rank: int, axis: int) -> Array:
    shape = [-1 if a == axis else 1 for a in range(-rank, 0)]
    return jnp.arange(0, length, block, dtype=jnp.int32).reshape(shape)


def _band_verdicts(band: Band, block: tuple[int, int], key_starts: Array) -> Array:
    query_starts = _starts(band.num_queries, block[0], key_starts.ndim, axis=-2)
    queries = query_starts, jnp.minimum(query_starts + block[0], band.num_queries)
    keys = key_starts, jnp.minimum(key_starts + block[1], band.num_keys)
    start, stop = band.key_span(*queries)
    touched = (start < stop) & (keys[0] < stop) & (start < keys[1])
    if_touched = jnp.where(band.covers(*queries, *keys), FULL, PARTIAL)
    return jnp.where(touched, if_touched, EMPTY).astype(jnp.int32)


def with_every_row_visited(verdicts: Array) -> Array:
    """Makes one block partial in each row that has only empty ones. Those blocks lie along the diagonal."""
    rows, columns = verdicts.shape[-2:]
    chosen = (np.arange(rows) * columns // rows).astype(np.int32).reshape(*[1] * (verdicts.ndim - 2), -1, 1)
    is_chosen = lax.broadcasted_iota(jnp.int32, verdicts.shape, verdicts.ndim - 1) == chosen
    return jnp.where(is_chosen & (verdicts == EMPTY).all(-1, keepdims=True), PARTIAL, verdicts)


class BlockLists(NamedTuple):
    """For each row of a survey, the blocks to visit in ascending order. All arrays are operands."""

    counts: Array
    # `2 * block + is_partial`. The skipped blocks follow, as partial ones, so every entry is safe to visit.
    entries: Array
    starts: Array | None = None  # Where each row's entries start, if all lie end to end in one row.


def list_rows(problem: Problem, block_q: int, block_kv: int) -> BlockLists:
    """For each block of queries, the blocks of keys."""
    return sparse_rows(problem, block_q, block_kv) or list_blocks(survey(problem, block_q, block_kv))


def list_blocks(verdicts: Array) -> BlockLists:
    return _list(
        lax.broadcasted_iota(jnp.int32, verdicts.shape, verdicts.ndim - 1), verdicts, verdicts.shape[-1]
    )


def _list(blocks: Array, verdicts: Array, num_blocks: int) -> BlockLists:
    entries = 2 * blocks + (verdicts != FULL).astype(jnp.int32)
    skipped = (verdicts == EMPTY).astype(jnp.int32)
    ordered = jnp.sort(entries + 2 * num_blocks * skipped, stable=False) % (2 * num_blocks)
    return BlockLists(verdicts.shape[-1] - skipped.sum(-1, dtype=jnp.int32, keepdims=True), ordered)


def sparse_rows(problem: Problem, block_q: int, block_kv: int) -> BlockLists | None:
    """Without a verdict for every block, if a mask can name the few that matter."""
    shape, block, masks = problem.score_shape, (block_q, block_kv), problem.rules.masks
    named = ((mask, found) for mask in masks if (found := mask.candidates(shape, block)) is not None)
    if (first := next(named, None)) is None:
        return None
    namer, (blocks, verdicts) = first
    verdicts = jnp.minimum(verdicts, _band_verdicts(problem.rules.band, block, blocks * block_kv))
    for others in (mask.verdicts(shape, block) for mask in masks if mask is not namer):
        verdicts = jnp.minimum(verdicts, jnp.take_along_axis(others, blocks, axis=-1, mode="clip"))
    return _list(blocks, verdicts, -(-problem.num_keys // block_kv))


def transposed(rows: BlockLists, num_columns: int) -> BlockLists:
    """For each column, the rows. One column may have them all, so the lists lie end to end."""
    *leading, _, _ = shape = rows.entries.shape
    row, place = (lax.broadcasted_iota(jnp.int32, shape, len(shape) + axis) for axis in (-2, -1))
    pairs = jnp.where(place < rows.counts, rows.entries >> 1, NO_BLOCK), 2 * row + (rows.entries & 1)
    columns, entries = lax.sort([x.reshape(*leading, 1, -1) for x in pairs], is_stable=True, num_keys=1)
    counts = tally(columns, num_columns)
    starts = jnp.where(counts > 0, jnp.cumsum(counts, axis=-1, dtype=jnp.int32) - counts, entries.shape[-1])
    entries = jnp.concatenate([entries, jnp.ones_like(entries[..., :1])], axis=-1)  # For an empty column.
    return BlockLists(counts.mT, entries, starts.mT)


def united(rows: BlockLists, num_blocks: int) -> BlockLists:
    """The blocks that any sequence or head lists, without leading axes. All count as partial."""
    place = lax.broadcasted_iota(jnp.int32, rows.entries.shape, rows.entries.ndim - 1)
    blocks = jnp.where(place < rows.counts, rows.entries >> 1, num_blocks)
    blocks = jnp.moveaxis(blocks, -2, 0).reshape(blocks.shape[-2], -1).sort(stable=False)
    is_new = (jnp.diff(blocks, prepend=jnp.int32(-1)) != 0) & (blocks < num_blocks)
    return _list(blocks % num_blocks, jnp.where(is_new, PARTIAL, EMPTY), num_blocks)
