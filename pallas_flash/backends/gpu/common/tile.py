"""A tile of scores in a warpgroup's registers, as the core sees it."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.common.user_functions import functions
from pallas_flash.backends.gpu.ptx import assembly
from pallas_flash.backends.gpu.ptx.assembly import PER_COLUMN, TILE, TILE_ROWS, Ref, ptx, spread_scalar
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.core.checks import POSITION_LIMIT
from pallas_flash.core.features.functions import UserFunction
from pallas_flash.core.features.scores import Scores
from pallas_flash.core.operands import map_operands
from pallas_flash.core.problem import Rules
from pallas_flash.core.tile import Index, Positions, Shows, most_cells


@dataclasses.dataclass(frozen=True)
class RegisterTile:
    """64 rows of scores. The rows are queries, or keys if the tile is transposed."""

    query_start: Index
    key_start: Index
    num_columns: int
    overhangs: tuple[bool, bool]  # Whether the tile may reach past the last query, and the last key.
    transposed: bool = False
    # Whether the compiler may see the low bits and the sign of positions. A function's `//` and `%` by powers
    # of two then cost next to nothing.
    shows_bits: bool = False
    row_span = TILE_ROWS  # Over how many tokens its rows lie.

    def positions(self) -> tuple[Positions, Positions]:
        starts = (self.key_start, self.query_start) if self.transposed else (self.query_start, self.key_start)
        rows, columns = (
            _positions(start, self.num_columns, axis, self.shows_bits) for axis, start in enumerate(starts)
        )
        return (columns, rows) if self.transposed else (rows, columns)

    def read[T](self, feature: T) -> T:
        return map_operands(lambda x: self._take(x) if isinstance(x, Plane) else x, feature)

    def call(self, function: UserFunction, *arguments: Any) -> Array:
        return spread_scalar(functions.call(function, *arguments), self.num_columns)

    def by_cells(self, shows: Shows, table: Any, cell: tuple[int, int], query_offset: Index) -> Array:
        """If the answers fit a word, each score picks its bit. Otherwise each asks for itself."""
        take = lambda index: table.take(0, index) if isinstance(table, Plane) else table
        sizes = (self.num_columns, self.row_span) if self.transposed else (self.row_span, self.num_columns)
        queries, keys = self.positions()
        queries = queries._replace(origin=queries.origin + query_offset)
        height, width = map(most_cells, sizes, cell)
        if height * width > 32:
            return shows(
                take, *(lax.div(x.indices(), size) for x, size in zip((queries, keys), cell, strict=True))
            )
        top, left = divide(self.query_start + query_offset, cell[0])[0], divide(self.key_start, cell[1])[0]

        def add_bit(bit: Array, word: Array) -> Array:
            row, column = divide(bit, width)
            return word | shows(take, top + row, left + column).astype(jnp.int32) << bit

        def cells_before(positions: Positions, first: Index, count: int, size: int) -> Any:
            edges = ((first + n) * size - positions.origin for n in range(1, count))
            return sum((positions.offsets >= edge).astype(jnp.int32) for edge in edges)

        word = spread_scalar(lax.fori_loop(0, height * width, add_bit, jnp.int32(0)), self.num_columns)
        bits = cells_before(queries, top, height, cell[0]) * width + cells_before(keys, left, width, cell[1])
        return (word >> bits) & 1 == 1

    def _take(self, plane: Plane) -> Array:
        def index(positions: Positions, size: int, overhangs: bool) -> tuple[Index, Index]:
            if size == 1:
                return 0, 0
            return (0, jnp.minimum(positions.indices(), size - 1)) if overhangs else positions

        origin, offsets = zip(*map(index, self.positions(), plane.shape, self.overhangs), strict=True)
        # Where the tile's rows run along memory, a thread's two neighbours can come from one aligned load.
        in_pairs = (plane.shape[1] == 1) == self.transposed and not self.overhangs[not self.transposed]
        in_pairs &= plane.shape[not self.transposed] % 2 == 0
        return plane.take(*offsets, origin=origin, in_pairs=in_pairs)


class RegisterRows:
    """A row is spread over four threads, so sums stay apart until `sum` needs them together."""

    def max(self, tile: Array) -> Array:
        return tile.max(1)

    def partial_sum(self, tile: Array) -> Array:
        if tile.dtype != jnp.float32:
            return sum_of_16_bits(tile)
        pieces = (lax.slice(tile, (0, start), (TILE_ROWS, start + 8)) for start in range(0, tile.shape[1], 8))
        return functools.reduce(operator.add, pieces)

    def sum(self, tile: Array) -> Array:
        return tile.sum(1)

    def spread(self, row_values: Array, like: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(row_values, like.shape, [0]), TILE)


@assembly.with_twin(lambda tile: RegisterRows().partial_sum(tile.astype(jnp.float32)))
def sum_of_16_bits(tile: Array) -> Array:
    """Each pair is widened where it lies. `mma.sync` would sum it too, but waits behind every `wgmma`."""
    if tile.dtype == jnp.bfloat16:
        widen = "shl.b32 low, {pair}, 16; and.b32 high, {pair}, 0xffff0000;"
    else:
        widen = "mov.b32 {{first, second}}, {pair}; cvt.f32.f16 low, first; cvt.f32.f16 high, second;"
    lines = [".reg .b32 low, high; .reg .b16 first, second;"]
    for pair in range(tile.shape[1] // 4):
        lines.append(widen.format(pair=f"$tile[{pair}]"))
        for total, term in zip(
            (f"$out[{2 * (pair % 2) + n}]" for n in range(2)), ("low", "high"), strict=True
        ):
            lines.append(f"mov.b32 {total}, {term};" if pair < 2 else f"add.f32 {total}, {total}, {term};")
    return ptx("\n".join(lines), jax.ShapeDtypeStruct((TILE_ROWS, 8), jnp.float32), tile=tile)


def masked_scores(rules: Rules, products: Array, tile: RegisterTile, is_partial: Array) -> Scores:
    overhangs = False, tile.overhangs[1]  # Rows past the last query are never stored, so they need no mask.
    return rules.for_softmax(products, tile, lambda x: rules.hide(x, -jnp.inf, tile, is_partial, overhangs))


def rescale_rows(tile: Array, factors: Array) -> Array:
    """Multiplies each row by its factor, in those warps where any factor is not 1."""
    multiply = lambda tile: tile * RegisterRows().spread(factors, tile)
    return lax.cond(assembly.any_in_warp_differs_from_one(factors), multiply, lambda tile: tile, tile)


def per_column(ref: Ref) -> Array:
    """A tile whose rows all hold a float32 vector, which shared memory has as 32-bit words."""
    vector = lax.bitcast_convert_type(plgpu.load(ref, layout=PER_COLUMN), jnp.float32)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (TILE_ROWS, *ref.shape), [1]), TILE)


def token_positions(start: Index, num_columns: int) -> Array:
    """A tile whose rows count up from `start`."""
    return _positions(start, num_columns, 0).indices()


def zeros(num_columns: int) -> Array:
    return spread_scalar(jnp.float32(0), num_columns)


def _positions_twin(start: Index, num_columns: int, axis: int, shows_bits: bool = False) -> Positions:
    return Positions(start, lax.broadcasted_iota(jnp.int32, (TILE_ROWS, num_columns), axis))


@assembly.with_twin(_positions_twin)
def _positions(start: Index, num_columns: int, axis: int, shows_bits: bool = False) -> Positions:
    """Each thread has an origin of its own, from which all threads have the same offsets."""
    # The empty instruction keeps the compiler from computing every index ahead of the loop, in registers.
    if shows_bits:
        origin = (start & 2 * POSITION_LIMIT - 1) + assembly.first_element(ptx("", assembly.thread_index()))[
            axis
        ]
    else:
        origin = ptx("", start + assembly.first_element()[axis])
    places = [(row, 8 * group + i) for group in range(num_columns // 8) for row in (0, 8) for i in (0, 1)]
    return Positions(origin, assembly.constant_tile([place[axis] for place in places]))
