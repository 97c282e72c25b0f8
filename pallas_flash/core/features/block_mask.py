"""`BlockMask`: which blocks of keys each block of queries sees, as a model chooses them while it runs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_flash.core import checks
from pallas_flash.core.features.coordinates import Coordinates
from pallas_flash.core.features.feature import Reader
from pallas_flash.core.features.masks import NO_BLOCK, Mask, count_below, tally, verdict
from pallas_flash.core.operands import Shape, pytree, static
from pallas_flash.core.serialization import serializable
from pallas_flash.core.tile import Index, Tile


@serializable
@pytree
class BlockMask:
    """The blocks of keys that each block of queries sees. Make one with `from_table` or `from_indices`.

    Its array may be traced. It is padded on the left to `[B, N, query blocks, ...]`, axes of size 1
    broadcast, and the head axis may also be K. A last block may be short. `block_size` is an int or
    `(queries, keys)`: any is correct, and multiples of 64 skip the hidden work.
    """

    _indices: Array  # Ascending in each row, with `NO_BLOCK` for none.
    _block_q: int = static()
    _block_kv: int = static()
    _is_table: bool = static()

    @classmethod
    def from_table(cls, table: ArrayLike, *, block_size: int | tuple[int, int]) -> Self:
        """From booleans `[B, N, query blocks, key blocks]`."""
        table = _with_rows("table", checks.as_array("table", table, jnp.bool_))
        blocks = jnp.expand_dims(jnp.arange(table.shape[-1], dtype=jnp.int32), range(table.ndim - 1))
        return cls(jnp.where(table, blocks, NO_BLOCK).sort(stable=False), *_read_size(block_size), True)

    @classmethod
    def from_indices(cls, indices: ArrayLike, *, block_size: int | tuple[int, int]) -> Self:
        """From integers `[B, N, query blocks, most]`, which name blocks of keys in any order.

        One that is negative or past the end stands for none, and a repeated one counts once.
        """
        on_host = checks.host_integers(indices)
        given = indices if on_host is None else checks.saturated(on_host)
        named = _with_rows("indices", checks.saturated(checks.as_array("indices", given, jnp.integer)))
        return cls(jnp.where(named < 0, NO_BLOCK, named).sort(stable=False), *_read_size(block_size), False)

    @property
    def block_size(self) -> tuple[int, int]:
        """In queries and keys."""
        return self._block_q, self._block_kv


def _with_rows(name: str, array: Array) -> Array:
    if array.ndim == 0:
        raise ValueError(f"{name} must have shape [..., query blocks, key blocks], got a scalar")
    return jnp.atleast_2d(array)


def _read_size(block_size: Any) -> tuple[int, int]:
    sizes = [*map(checks.as_python, block_size if isinstance(block_size, tuple | list) else [block_size] * 2)]
    if len(sizes) != 2 or any(type(size) is not int for size in sizes):
        raise TypeError(
            f"block_size must be an int or (queries, keys), and not traced, got {block_size!r:.80}"
        )
    if min(sizes) < 1:
        raise ValueError(f"block_size must be at least 1, got {block_size}")
    return sizes[0], sizes[1]


@pytree
class ChosenBlocks(Mask):
    """A `BlockMask` in a call. Its own blocks are called *cells* here, and those of a kernel blocks."""

    # All rows of `most` indices end to end, `[*batch, N, 1, rows × most]`, so that it is batched and sharded
    # like an operand. Tiles look into it, and do not read it.
    indices: Array
    coordinates: Coordinates  # Only for the start of a device's own queries.
    cell: tuple[int, int] = static()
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
        yield cls(flat, Coordinates(None, None, None), (queries, keys), indices.shape[-1])

    @property
    def rows(self) -> int:
        return self.indices.shape[-1] // self.most

    def on(self, tile: Tile) -> Array:
        start = tile.read(self.coordinates.query_offset)
        return tile.by_cells(self._shows, self.indices, self.cell, 0 if start is None else start)

    def _shows(self, take: Callable[[Array], Array], row: Array, column: Array) -> Array:
        first = jnp.minimum(row, self.rows - 1) * self.most
        place = count_below(lambda n: take(first + n), self.most, column)
        return take(first + jnp.minimum(place, self.most - 1)) == column

    def verdicts(self, shape: Shape, block: tuple[int, int]) -> Array:
        overlaps = Overlaps(self, shape, block)
        count = tally(overlaps.blocks(), overlaps.num_columns)
        columns = lax.broadcasted_iota(jnp.int32, (*[1] * (len(shape) - 1), count.shape[-1]), len(shape) - 1)
        return verdict(count > 0, count == overlaps.cells_in(columns))

    def candidates(self, shape: Shape, block: tuple[int, int]) -> tuple[Array, Array] | None:
        overlaps = Overlaps(self, shape, block)
        if 2 * math.prod(overlaps.sizes) > overlaps.num_columns:
            return None
        blocks = overlaps.blocks().sort(stable=False)
        is_named = _is_first(blocks) & (blocks != NO_BLOCK)
        columns = jnp.where(is_named, blocks, 0)
        last = lax.broadcasted_iota(jnp.int32, blocks.shape, blocks.ndim - 1) + overlaps.cells_in(columns) - 1
        is_whole = jnp.take_along_axis(blocks, last, axis=-1, mode="fill", fill_value=NO_BLOCK) == blocks
        return columns, verdict(is_named, is_named & is_whole)


@dataclasses.dataclass(frozen=True)
class Overlaps:
    """Between a mask's cells and a kernel's blocks. A block is full if all cells that it meets are chosen."""

    mask: ChosenBlocks
    shape: Shape
    block: tuple[int, int]

    @property
    def num_columns(self) -> int:
        return -(-self.shape[-1] // self.block[1])

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The most rows of cells in a block, the cells in a row, and the most blocks along a cell."""
        cell, is_moved = self.mask.cell, self.mask.coordinates.query_offset is not None
        rows = _most_met(self.block[0], cell[0], 1 if is_moved else self.block[0])
        columns = _most_met(cell[1], self.block[1], cell[1])
        return min(rows, self.mask.rows), self.mask.most, min(columns, self.num_columns)

    @functools.cached_property
    def rows(self) -> tuple[Array, Array]:
        """The first and the last row of cells that each block of queries meets."""
        starts = jnp.arange(0, self.shape[-2], self.block[0], dtype=jnp.int32)
        starts, offset = (
            starts.reshape(*[1] * (len(self.shape) - 2), -1, 1),
            self.mask.coordinates.query_offset,
        )
        return _span(
            starts, self.block[0], self.shape[-2], self.mask.cell[0], 0 if offset is None else offset
        )

    def cells_in(self, columns: Array) -> Array:
        left, right = _span(columns * self.block[1], self.block[1], self.shape[-1], self.mask.cell[1])
        return (self.rows[1] - self.rows[0] + 1) * (right - left + 1)

    def blocks(self) -> Array:
        """For each block of queries, a block of keys once for each chosen cell in it, among `NO_BLOCK`."""
        mask, (height, most, width), (first, last), length = self.mask, self.sizes, self.rows, self.shape[-1]
        table = mask.indices.reshape(*mask.indices.shape[:-2], mask.rows, most)
        table = jnp.where(_is_first(table) & (table < -(-length // mask.cell[1])), table, NO_BLOCK)
        rows = first + _along_last(height, first.ndim)
        cells = jnp.take_along_axis(table[..., None, :, :], rows[..., None], axis=-2, mode="clip")
        is_chosen = ((cells != NO_BLOCK) & (rows <= last)[..., None])[..., None]
        starts = jnp.where(is_chosen, cells[..., None], 0) * mask.cell[1]
        left, right = _span(starts, mask.cell[1], length, self.block[1])
        blocks = left + _along_last(width, left.ndim)
        return lax.collapse(jnp.where(is_chosen & (blocks <= right), blocks, NO_BLOCK), blocks.ndim - 3)


def _fitted(given: BlockMask, call: Reader) -> Array:
    """The indices with the rank of the scores, for each query head or for all, and at least one column."""
    *batch_shape, heads, _, _ = call.shape
    indices, (rows, columns) = (
        given._indices,
        (-(-n // size) for n, size in zip(call.shape[-2:], given.block_size, strict=True)),
    )
    is_grouped = indices.ndim > 2 and 1 < indices.shape[-3] == call.key_heads < heads
    full = (
        *batch_shape,
        call.key_heads if is_grouped else heads,
        rows,
        columns if given._is_table else indices.shape[-1],
    )
    axes = f"batch, heads or key heads, blocks of {given._block_q} queries, "
    axes += f"blocks of {given._block_kv} keys" if given._is_table else "most"
    indices = checks.broadcastable("block_mask", indices, full, axes)
    if is_grouped:
        repeated = lax.broadcast_in_dim(
            indices,
            (*indices.shape[:-2], heads // call.key_heads, *indices.shape[-2:]),
            [*range(indices.ndim - 2), indices.ndim - 1, indices.ndim],
        )
        indices = lax.collapse(repeated, indices.ndim - 3, indices.ndim - 1)
    return indices if indices.shape[-1] else jnp.full((*indices.shape[:-1], 1), NO_BLOCK, jnp.int32)


def _span(starts: Array, size: int, length: int, unit: int, offset: Index = 0) -> tuple[Array, Array]:
    """The first and the last unit that `size` tokens meet, as far as they lie within `length`."""
    return (starts + offset) // unit, (jnp.minimum(starts + size, length) - 1 + offset) // unit


def _most_met(size: int, unit: int, stride: int) -> int:
    """How many units `size` tokens can meet, if they start at a multiple of `stride`."""
    return (unit - math.gcd(stride, unit) + size - 1) // unit + 1


def _is_first(ascending: Array) -> Array:
    return jnp.concatenate([ascending[..., :1] >= 0, ascending[..., 1:] != ascending[..., :-1]], axis=-1)


def _along_last(count: int, rank: int) -> Array:
    return jnp.arange(count, dtype=jnp.int32).reshape(*[1] * (rank - 1), count)
