"""`block_mask`: a `BlockMask` as one of a call's masks."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core import checks
from pallas_flash.core.features.coordinates import Coordinates
from pallas_flash.core.features.feature import Reader
from pallas_flash.core.features.masks import NO_BLOCK, Mask, count_below
from pallas_flash.core.operands import Shape, pytree, static
from pallas_flash.core.sparse.block_mask import BlockMask
from pallas_flash.core.sparse.overlaps import Overlaps
from pallas_flash.core.tile import Tile


@pytree
class ChosenBlocks(Mask):
    """A `BlockMask` in a call. Its own blocks are called *cells* here, and those of a kernel blocks."""

    # All rows of `most` indices end to end, `[*batch, N, 1, rows × most]`, so that it is batched and sharded
    # like an operand. Tiles look into it, and do not read it.
    indices: Array
    coordinates: Coordinates  # Only for the start of a device's own queries.
    cell: tuple[int, int] = static()
    rows: int = static()
    most: int = static()
    argument = "block_mask"

    @classmethod
    def read(cls, given: Any, call: Reader) -> Iterator[Self]:
        if not isinstance(given, BlockMask):
            raise TypeError(
                f"block_mask must come from BlockMask.from_table or BlockMask.from_indices, got {given!r:.80}"
            )
        indices, lengths = _fitted(given, call), call.shape[-2:]
        spans_all = indices.shape[-2] == 1, given._is_table and indices.shape[-1] == 1
        each = zip(lengths, given.block_size, spans_all, strict=True)
        queries, keys = (max(length if is_all else min(size, length), 1) for length, size, is_all in each)
        flat = indices.reshape(*indices.shape[:-2], 1, math.prod(indices.shape[-2:]))
        yield cls(flat, Coordinates(None, None, None), (queries, keys), *indices.shape[-2:])

    def on(self, tile: Tile) -> Array:
        start = tile.read(self.coordinates.query_offset)
        return tile.by_cells(self._shows, self.indices, self.cell, 0 if start is None else start)

    def _shows(self, take: Callable[[Array], Array], row: Array, column: Array) -> Array:
        first = jnp.minimum(row, self.rows - 1) * self.most
        place = count_below(lambda n: take(first + n), self.most, column)
        return take(first + jnp.minimum(place, self.most - 1)) == column

    def verdicts(self, shape: Shape, block: tuple[int, int]) -> Array:
        return self._overlaps(shape, block).verdicts()

    def candidates(self, shape: Shape, block: tuple[int, int]) -> tuple[Array, Array] | None:
        return self._overlaps(shape, block).candidates()

    def _overlaps(self, shape: Shape, block: tuple[int, int]) -> Overlaps:
        table = self.indices.reshape(*self.indices.shape[:-2], self.rows, self.most)
        return Overlaps(table, self.cell, self.coordinates.query_offset, shape, block)


def _fitted(given: BlockMask, call: Reader) -> Array:
    """The indices with the rank of the scores, for each query head or for all, and at least one column."""
    (*batch_shape, heads, queries, keys), indices = call.shape, given._indices
    block_q, block_kv = given.block_size
    is_grouped = indices.ndim > 2 and 1 < indices.shape[-3] == call.key_heads < heads
    last = -(-keys // block_kv) if given._is_table else indices.shape[-1]
    full = (*batch_shape, call.key_heads if is_grouped else heads, -(-queries // block_q), last)
    axes = f"batch, heads or key heads, blocks of {block_q} queries, "
    axes += f"blocks of {block_kv} keys" if given._is_table else "most"
    indices = checks.broadcastable("block_mask", indices, full, axes)
    indices = _for_each_member(indices, heads // call.key_heads) if is_grouped else indices
    return indices if indices.shape[-1] else jnp.full((*indices.shape[:-1], 1), NO_BLOCK, jnp.int32)


def _for_each_member(indices: Array, group_size: int) -> Array:
    """Unlike `jnp.repeat`, this keeps the sharding of the heads."""
    rank, shape = indices.ndim, (*indices.shape[:-2], group_size, *indices.shape[-2:])
    repeated = lax.broadcast_in_dim(indices, shape, [*range(rank - 2), rank - 1, rank])
    return lax.collapse(repeated, rank - 3, rank - 1)
