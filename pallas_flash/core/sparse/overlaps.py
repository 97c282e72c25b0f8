"""Which of a kernel's blocks meet a mask's chosen cells. A block is full if all cells that it meets are."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.features.masks import NO_BLOCK, tally, verdict
from pallas_flash.core.operands import Shape
from pallas_flash.core.tile import Index, most_cells


@dataclasses.dataclass(frozen=True)
class Overlaps:
    table: Array  # `[*batch, N, rows, most]`, ascending in each row.
    cell: tuple[int, int]
    query_start: Array | None  # Of a device's own queries, among the table's.
    shape: Shape  # Of the scores.
    block: tuple[int, int]

    def verdicts(self) -> Array:
        count = tally(self._blocks(), self._num_columns)
        return verdict(count > 0, count == self._cells_in(_along_last(self._num_columns, len(self.shape))))

    def candidates(self) -> tuple[Array, Array] | None:
        """As `Mask.candidates`. None if they would not be much fewer than all blocks."""
        if 2 * self._height * self.table.shape[-1] * self._width > self._num_columns:
            return None
        blocks = self._blocks().sort(stable=False)
        is_named = _is_first(blocks) & (blocks != NO_BLOCK)
        columns = jnp.where(is_named, blocks, 0)
        last = _along_last(blocks.shape[-1], blocks.ndim) + self._cells_in(columns) - 1
        is_whole = jnp.take_along_axis(blocks, last, axis=-1, mode="fill", fill_value=NO_BLOCK) == blocks
        return columns, verdict(is_named, is_named & is_whole)

    def _blocks(self) -> Array:
        """For each block of queries, a block of keys once for each chosen cell in it, among `NO_BLOCK`."""
        (first, last), length, size = self._rows, self.shape[-1], self.cell[1]
        table = jnp.where(_is_first(self.table) & (self.table < -(-length // size)), self.table, NO_BLOCK)
        rows = first + _along_last(self._height, first.ndim)
        cells = jnp.take_along_axis(table[..., None, :, :], rows[..., None], axis=-2, mode="clip")
        is_chosen = ((cells != NO_BLOCK) & (rows <= last)[..., None])[..., None]
        left, right = _span(jnp.where(is_chosen, cells[..., None], 0) * size, size, length, self.block[1])
        blocks = left + _along_last(self._width, left.ndim)
        return lax.collapse(jnp.where(is_chosen & (blocks <= right), blocks, NO_BLOCK), blocks.ndim - 3)

    def _cells_in(self, columns: Array) -> Array:
        left, right = _span(columns * self.block[1], self.block[1], self.shape[-1], self.cell[1])
        return (self._rows[1] - self._rows[0] + 1) * (right - left + 1)

    @functools.cached_property
    def _rows(self) -> tuple[Array, Array]:
        """The first and the last row of cells that each block of queries meets."""
        length, size = self.shape[-2], self.block[0]
        starts = size * _along_last(-(-length // size), len(self.shape)).mT
        return _span(starts, size, length, self.cell[0], 0 if self.query_start is None else self.query_start)

    @property
    def _num_columns(self) -> int:
        return -(-self.shape[-1] // self.block[1])

    @property
    def _height(self) -> int:
        """The most rows of cells in a block."""
        stride = self.block[0] if self.query_start is None else 1
        return min(most_cells(self.block[0], self.cell[0], stride), self.table.shape[-2])

    @property
    def _width(self) -> int:
        """The most blocks along a cell."""
        return min(most_cells(self.cell[1], self.block[1], stride=self.cell[1]), self._num_columns)


def _span(starts: Array, size: int, length: int, unit: int, offset: Index = 0) -> tuple[Array, Array]:
    """The first and the last unit that `size` tokens meet, as far as they lie within `length`."""
    return (starts + offset) // unit, (jnp.minimum(starts + size, length) - 1 + offset) // unit


def _is_first(ascending: Array) -> Array:
    return jnp.concatenate([ascending[..., :1] >= 0, ascending[..., 1:] != ascending[..., :-1]], axis=-1)


def _along_last(count: int, rank: int) -> Array:
    return jnp.arange(count, dtype=jnp.int32).reshape(*[1] * (rank - 1), count)
