"""The view that features have of a block of scores."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.features.functions import UserFunction
from pallas_flash.core.operands import map_operands

type Index = Array | int
# Whether a cell is visible, from a function that takes entries of a table, the cell's row and its column.
type Shows = Callable[[Callable[[Array], Array], Array, Array], Array]


class Positions(NamedTuple):
    """The indices `origin + offsets`. Offsets are known at compile time, so comparing with them is cheap."""

    origin: Index
    offsets: Array

    def indices(self) -> Array:
        return self.origin + self.offsets


class Tile(Protocol):
    """A block of scores in logical coordinates. Each backend hides its layout behind these methods.

    Whatever they return broadcasts against the block's scores.
    """

    def positions(self) -> tuple[Positions, Positions]:
        """Of each score's query, and of its key."""

    def read[T](self, feature: T) -> T:
        """Returns `feature` with each operand replaced by its values on this block."""

    def call(self, function: UserFunction, *arguments: Any) -> Array:
        """Evaluates a user function for each score."""

    def by_cells(self, shows: Shows, table: Any, cell: tuple[int, int], query_offset: Index) -> Array:
        """Asks `shows` about the cells of so many queries and keys that it meets. `table` has one row.

        Tiles with several heads, as the kernels for short sequences and for decoding have, cannot.
        """
        raise NotImplementedError


def most_cells(tokens: int, size: int, stride: int = 1) -> int:
    """How many cells of a size so many tokens can meet, if they start at a multiple of `stride`."""
    return (size - math.gcd(stride, size) + tokens - 1) // size + 1


@dataclasses.dataclass(frozen=True)
class ArrayTile:
    """A tile whose scores are an ordinary `[*batch, N, queries, keys]` array."""

    rank: int
    query_start: Index
    num_queries: int
    key_start: Index
    num_keys: int

    def positions(self) -> tuple[Positions, Positions]:
        leading = (1,) * (self.rank - 2)
        queries = lax.broadcasted_iota(jnp.int32, (*leading, self.num_queries, 1), self.rank - 2)
        keys = lax.broadcasted_iota(jnp.int32, (*leading, 1, self.num_keys), self.rank - 1)
        return Positions(self.query_start, queries), Positions(self.key_start, keys)

    def read[T](self, feature: T) -> T:
        return map_operands(self._slice, feature)

    def call(self, function: UserFunction, *arguments: Any) -> Array:
        return function.broadcast(self.rank, *arguments)

    def by_cells(self, shows: Shows, table: Array, cell: tuple[int, int], query_offset: Index) -> Array:
        def take(index: Array) -> Array:
            index = index.reshape(*[1] * (self.rank - index.ndim), *index.shape)
            return jnp.take_along_axis(table, index, axis=-1, mode="clip")

        queries, keys = (x.indices() for x in self.positions())
        rows, columns = (queries + query_offset) // cell[0], keys // cell[1]
        met = ArrayTile(
            self.rank, 0, most_cells(self.num_queries, cell[0]), 0, most_cells(self.num_keys, cell[1])
        )
        top, left = rows[..., :1, :], columns[..., :1]
        shown = shows(
            take, *(x.offsets + first for x, first in zip(met.positions(), (top, left), strict=True))
        )
        shown = jnp.take_along_axis(shown, rows - top, axis=-2, mode="clip")
        return jnp.take_along_axis(shown, columns - left, axis=-1, mode="clip")

    def origin(self, operand: Array) -> tuple[Array, ...]:
        """Where this block starts in `operand`."""
        query = self.query_start if operand.shape[-2] > 1 else 0
        key = self.key_start if operand.shape[-1] > 1 else 0
        return tuple(jnp.asarray(i, jnp.int32) for i in (*[0] * (self.rank - 2), query, key))

    def _slice(self, operand: Array) -> Array:
        *leading, queries, keys = operand.shape
        sizes = (*leading, min(queries, self.num_queries), min(keys, self.num_keys))
        return lax.dynamic_slice(operand, self.origin(operand), sizes)
