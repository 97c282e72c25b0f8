"""A block whose four warps hold the same 16 packed queries and different keys.

A tile still has 64 rows: rows `16 w` to `16 w + 15` are warp w's. What is a scalar in each warp or thread on
the hardware is a vector over all of them in the interpreter.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.common.tile import RegisterRows, RegisterTile
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, lane_index, ptx, warp_index, with_twin
from pallas_flash.backends.gpu.ptx.barriers import WARPS
from pallas_flash.core.problem import Rules
from pallas_flash.core.tile import Index, Positions

ROWS = TILE_ROWS // WARPS
THREADS = 32 * WARPS


@with_twin(lambda: jnp.arange(WARPS))
def own_warp() -> Array:
    return warp_index()


@with_twin(lambda: jnp.arange(THREADS))
def own_thread() -> Array:
    return 32 * warp_index() + lane_index()


def own_place(threads: int) -> Array:
    """Of the calling thread, in a block or in its warp."""
    return own_thread() if threads == THREADS else lane_index()


def _store_channels_twin(values: Array, target: Ref, first: int, **_: Any) -> None:
    count, largest = min(THREADS, target.shape[0] - first), float(jnp.finfo(target.dtype).max)
    values = jnp.clip(values, -largest, largest) if target.dtype == jnp.float8_e4m3fn else values
    target[pl.ds(first, count)] = values[:count].astype(target.dtype)


@with_twin(_store_channels_twin)
def store_channels(
    values: Array, target: Ref, first: int, *, is_shared: bool = False, threads: int = THREADS
) -> None:
    """Writes thread n's float32 to place `first + n` of a vector, if it has that. FP8 saturates."""
    size, name = target.dtype.itemsize, jnp.dtype(target.dtype).name
    conversion = {
        "float32": "",
        "bfloat16": "cvt.rn.bf16.f32 narrow, $value;",
        "float16": "cvt.rn.f16.f32 narrow, $value;",
        "float8_e4m3fn": "cvt.rn.satfinite.e4m3x2.f32 narrow, $value, $value;",
    }[name]
    space, bits, multiply = ("shared", 32, "lo") if is_shared else ("global", 64, "wide")
    text = f""".reg .pred inside; .reg .b{bits} at; .reg .b16 narrow; {conversion}
        setp.lt.s32 inside, $place, {target.shape[0]}; mad.{multiply}.s32 at, $place, {size}, $target;
        @inside st.{space}.b{8 * size} [at], {"narrow" if conversion else "$value"};"""
    ptx(text, value=values, target=target, place=first + own_place(threads))


def coordinates(num_columns: int) -> tuple[Array, Array]:
    """The row and the column of each element of a tile."""
    rows, columns = RegisterTile(0, 0, num_columns, (False, False)).positions()
    return rows.indices(), columns.indices()


@dataclasses.dataclass(frozen=True)
class Packing:
    """Lays the queries that share a key head out in rows: token by token, and within a token head by head."""

    num_queries: int
    group_size: int

    @property
    def num_rows(self) -> int:
        return self.num_queries * self.group_size

    @property
    def num_tiles(self) -> int:
        return -(-self.num_rows // ROWS)

    def tokens(self, tile: Index) -> tuple[Any, Any]:
        """The span of tokens that have a row in a tile."""
        last = jnp.minimum(ROWS * tile + ROWS, self.num_rows) - 1
        return self._divide(jnp.int32(ROWS * tile))[0], self._divide(last)[0] + 1

    def unpack(self, tile: Index, rows: Array) -> tuple[Array, Array]:
        """The token and the head within the group, for rows of a tile. Rows past the last repeat it."""
        return self._divide(jnp.minimum(ROWS * tile + (rows & ROWS - 1), self.num_rows - 1))

    def _divide(self, row: Array) -> tuple[Array, Array]:
        token = lax.div(row, self.group_size)
        return token, row - token * self.group_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedTile(RegisterTile):
    """Scores as the core sees them. `query_start` is the number of the packed tile."""

    packing: Packing
    first_head: Index

    def unpack(self) -> tuple[Array, Array]:
        """The token of each score, and its head within the group."""
        return self.packing.unpack(self.query_start, coordinates(self.num_columns)[0])

    def positions(self) -> tuple[Positions, Positions]:
        rows, columns = coordinates(self.num_columns)
        tokens, _ = self.packing.unpack(self.query_start, rows)
        return Positions(0, tokens), Positions(self.key_start, columns + (rows >> 4) * self.num_columns)

    def for_rows(self, rules: Rules) -> Rules:
        """For the end of the softmax: what the rules have for each head, they get for each of these rows."""

        def by_row(operand: Any) -> Array:
            values = self.read(operand)
            return RegisterRows().max(values) if values.ndim else values

        return rules.map_read_by_rows(by_row)

    def _take(self, plane: Plane) -> Array:
        (_, heads), (queries, keys) = self.unpack(), self.positions()
        indices = self.first_head + heads, queries.indices(), jnp.minimum(keys.indices(), plane.shape[-1] - 1)
        used = zip(indices[-len(plane.shape) :], plane.shape, strict=True)
        return plane.take(*(index if size > 1 else 0 for index, size in used))


def keep_heads(rules: Rules) -> Rules:
    """Hides the head axis from `operands.select` in what a tile reads: its rows differ in their head."""
    return rules.map_read_by_tiles(lambda x: x[..., None, :, :, :] if x.shape[-3] > 1 else x)


def _across_twin(reduce: Callable[..., Array]) -> Callable[[Array, Array], Array]:
    return lambda tile, _: jnp.tile(reduce(tile.reshape(WARPS, ROWS, -1), axis=0), (WARPS, 1))


@with_twin(_across_twin(jnp.max))
def max_across_warps(tile: Array, scratch: Array) -> Array:
    """The elementwise maximum of the four warps' rows, by way of shared memory at the address `scratch`."""
    return _across_warps(tile, scratch, "max.f32", readers=WARPS)


@with_twin(_across_twin(jnp.sum))
def sum_into_first_warp(tile: Array, scratch: Array) -> Array:
    return _across_warps(tile, scratch, "add.f32", readers=1)


def _across_warps(tile: Array, scratch: Array, operation: str, readers: int) -> Array:
    quads = range(tile.shape[1] // 8)  # Of each thread's registers.
    lines = [
        f".reg .f32 x<4>; .reg .pred reads; setp.lt.s32 reads, $warp, {readers};",
        "bar.sync 0;",  # No warp still needs what the scratch held.
        *(f"st.shared.v4.f32 [$mine + {16 * THREADS * q}], {{$out[{4 * q}:{4 * q + 4}]}};" for q in quads),
        "bar.sync 0;",  # All have written.
        "@!reads bra.uni done;",
    ]
    for q in quads:
        for other in range(1, WARPS):
            lines.append(f"ld.shared.v4.f32 {{x0, x1, x2, x3}}, [$other{other} + {16 * THREADS * q}];")
            results = (f"$out[{4 * q + i}]" for i in range(4))
            lines += [f"{operation} {result}, {result}, x{i};" for i, result in enumerate(results)]
    lines.append("done: bar.sync 0;")  # All have read.
    others = {f"other{other}": scratch + 16 * (own_thread() ^ 32 * other) for other in range(1, WARPS)}
    mine = scratch + 16 * own_thread()
    return ptx("\n".join(lines), tile, warp=warp_index(), mine=mine, **others)
