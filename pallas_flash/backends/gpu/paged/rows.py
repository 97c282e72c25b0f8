"""Gathering scattered rows of an array into a matrix in shared memory, and scattering them back.

A warpgroup moves a matrix together. Each warp has a quarter of its rows, and each lane holds the *place* of
one of those: its index over all axes of the array but the last, or a negative number for none. In the
interpreter, places are a vector over all rows. Threads copy 16 bytes each, so pages may have any size.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.decode import fp8
from pallas_flash.backends.gpu.ptx.assembly import (
    TILE_ROWS,
    Ref,
    lane_index,
    nothing,
    opaque,
    ptx,
    sync_warp,
    warp_index,
    with_twin,
)
from pallas_flash.backends.gpu.ptx.barriers import WARPS, Barriers, unravel
from pallas_flash.backends.gpu.ptx.shared import ROW_BYTES, Matrix
from pallas_flash.core.pages import Side
from pallas_flash.core.tile import Index

MOST_ROWS = 32 * WARPS
_ROWS_AT_ONCE = 4  # Of a warp: eight lanes have 128 bytes of each.
_LOADS_AHEAD = 4  # Pieces of FP8, of four registers each.


class Rows(NamedTuple):
    ref: Ref
    places: Array
    size: int  # The leading channels that are moved.

    @classmethod
    def of(cls, side: Side, tokens: Array, head: Index) -> "Rows":
        """One head of the tokens at these places in a pool. A negative place stays negative."""
        return cls(side.pool, tokens * side.pool.shape[2] + side.head(head), side.size)

    @property
    def stride(self) -> int:
        return self.ref.shape[-1] * self.ref.dtype.itemsize

    @property
    def num_bytes(self) -> int:
        return self.size * self.ref.dtype.itemsize


@with_twin(jnp.arange)
def own(num_rows: int) -> Array:
    """The row of a matrix whose place the calling lane holds."""
    assert num_rows <= MOST_ROWS and num_rows % (WARPS * _ROWS_AT_ONCE) == 0
    return num_rows // WARPS * warp_index() + jnp.minimum(lane_index(), num_rows // WARPS - 1)


def _gather_twin(source: Rows, target: Matrix) -> None:
    array = source.ref[...].reshape(-1, source.ref.shape[-1])
    # The hardware would read elsewhere; here a place outside the array gives NaN.
    values = array.at[source.places].get(mode="fill")[:, : source.size].astype(jnp.float32)
    values = jnp.where(source.places[:, None] >= 0, values, 0)
    target.write(jnp.pad(values, [(0, 0), (0, target.num_columns - source.size)]))


@with_twin(_gather_twin)
def gather(source: Rows, target: Matrix) -> None:
    """Starts the copies. Rows with no place become zeros. FP8 has to be `widen`ed once it has landed."""
    is_fp8 = source.ref.dtype.itemsize == 1

    def copy(shared: str, byte: int, is_whole: bool) -> str:
        instruction = f"cp.async.cg.shared.global.L2::128B [{shared}], [at + {byte}], 16"
        if is_whole:
            return f"{instruction}, absent;"
        if is_fp8:
            return f"@exists {instruction}, absent;"
        return f"not.pred idle, exists; or.pred idle, idle, absent; {instruction}, idle;"

    _for_each_piece(copy, source, target)


@with_twin(nothing)
def widen(matrix: Matrix, size: int, by_instruction: bool) -> None:
    """Turns the FP8 that the calling warp has gathered into the matrix's dtype, in place.

    128 bytes have landed in the first of the two panels that they fill. The last four lanes of a row store
    their second half first, so that no two meet in a bank. Loads run ahead: ptxas moves none above a store.
    """
    downs = range(0, matrix.num_rows // WARPS, _ROWS_AT_ONCE)
    pieces = [(16 * (down & 4), *across) for down in downs for across in _across(matrix, size, down, True)]

    def access(number: int, instruction: str, start: str, flip: int = 0) -> str:
        swizzle, offset, _, count = pieces[number]
        guard = "" if count == 8 else f"setp.lt.s32 exists, $piece, {count}; @exists"
        instruction = instruction.replace("ADDRESS", f"to + {offset}")
        return f"xor.b32 to, ${start}, {swizzle ^ flip}; {guard} {instruction};"

    def load(number: int) -> str:
        """Without the zeros, a load that may be skipped would hold its registers through the whole kernel."""
        registers = [f"x{4 * number + i}" for i in range(4)]
        zeros = "".join(f"mov.b32 {register}, 0; " for register in registers)
        return zeros + access(number, f"ld.shared.v4.b32 {{{', '.join(registers)}}}, [ADDRESS]", "narrow")

    lines = [
        f".reg .pred exists, swaps; .reg .b32 to, x<{4 * len(pieces)}>, y, z<8>;",
        "setp.ge.s32 swaps, $piece, 4;",
    ]
    lines += map(load, range(min(_LOADS_AHEAD, len(pieces))))
    for number in range(len(pieces)):
        for i in range(4):
            lines.append(f"selp.b32 y, x{4 * number + (i ^ 2)}, x{4 * number + i}, swaps;")
            lines.append(fp8.widen_in_order("y", f"z{2 * i}", f"z{2 * i + 1}", matrix.dtype, by_instruction))
        if number + _LOADS_AHEAD < len(pieces):
            lines.append(load(number + _LOADS_AHEAD))
        lines.append("bar.warp.sync 0xffffffff;")  # All lanes have read what these stores overwrite.
        lines.append(access(number, "st.shared.v4.b32 [ADDRESS], {z0, z1, z2, z3}", "wide"))
        lines.append(access(number, "st.shared.v4.b32 [ADDRESS], {z4, z5, z6, z7}", "wide", flip=16))
    lane = lane_index()
    starts = {"narrow": _first_piece(matrix, lane), "wide": _first_piece(matrix, lane, is_widened=True)}
    ptx("\n".join(lines), piece=lane & 7, **starts)


@with_twin(Barriers.arrive)
def arrive_on_landing(barriers: Barriers, event: Index) -> None:
    """A warpgroup's arrival, which counts only once all the copies that it has started have landed."""
    ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$barrier];", barrier=barriers.address(event))
    sync_warp()
    barriers.arrive(event)


def _write_each(values: Array, ref: Ref, places: Array, *columns: Any) -> None:
    """The rows that have a place come first."""

    @pl.loop(0, (places >= 0).sum())
    def _(row: Array) -> None:
        leading = ref.shape[: len(ref.shape) - len(columns)]
        ref[*unravel(places[row], leading), *columns] = values[row]


def _scatter_twin(source: Matrix, target: Rows, column: int = 0) -> None:
    _write_each(source.read()[:, : target.size], target.ref, target.places, pl.ds(column, target.size))


@with_twin(_scatter_twin)
def scatter(source: Matrix, target: Rows, column: int = 0) -> None:
    """Copies the rows that have a place, to the channels from `column` on. Each warp has written its own."""

    def copy(shared: str, byte: int, is_whole: bool) -> str:
        return f"""ld.shared.v4.b32 {{x0, x1, x2, x3}}, [{shared}];
            not.pred idle, exists; or.pred idle, idle, absent;
            @!idle st.global.v4.b32 [at + {2 * column + byte}], {{x0, x1, x2, x3}};"""

    sync_warp()
    _for_each_piece(copy, target, source)
    sync_warp()  # All lanes have read the matrix.


@with_twin(_write_each)
def scatter_numbers(values: Array, ref: Ref, places: Array) -> None:
    """Writes one float32 for each row of a tile. These places count over all axes of the array."""
    lines = [".reg .pred p; .reg .b32 lane, place; .reg .b64 at;"]
    for half in range(2):
        lines.append(f"add.s32 lane, $row, {8 * half};")
        lines.append("shfl.sync.idx.b32 place, $places, lane, 31, 0xffffffff;")
        lines.append("setp.ge.s32 p, place, 0; mad.wide.s32 at, place, 4, $array;")
        lines.append(f"@p st.global.f32 [at], $values[{half}];")
    assert values.shape == (TILE_ROWS,)
    ptx("\n".join(lines), values=values, array=ref, places=places, row=lane_index() >> 2)


def _for_each_piece(instruction: Any, rows: Rows, matrix: Matrix) -> None:
    """Emits `instruction(address in the matrix, byte of the row, whether all eight lanes have a piece)`.

    It may use the row's address (`at`), whether the row has no place (`absent`), and whether it is long
    enough for this lane's piece (`exists`).
    """
    is_fp8 = rows.ref.dtype.itemsize == 1
    lines = [
        ".reg .pred absent, exists, idle; .reg .b32 lane, place, to, x<4>; .reg .b64 first, at;",
        "mad.wide.s32 first, $piece, 16, $array;",
    ]
    for down in range(0, matrix.num_rows // WARPS, _ROWS_AT_ONCE):
        lines.append(f"add.s32 lane, $row, {down}; shfl.sync.idx.b32 place, $places, lane, 31, 0xffffffff;")
        lines.append(f"setp.lt.s32 absent, place, 0; mad.wide.s32 at, place, {rows.stride}, first;")
        lines.append(f"xor.b32 to, $shared, {16 * (down & 4)};")  # The swizzle repeats every 8 rows.
        for offset, byte, pieces in _across(matrix, rows.num_bytes, down, is_fp8):
            lines.append(f"setp.lt.s32 exists, $piece, {pieces};")
            lines.append(instruction(f"to + {offset}", byte, pieces == 8))
    lane = opaque(lane_index())  # Or the compiler would hold on to these numbers through a whole kernel.
    shared = _first_piece(matrix, lane)
    ptx("\n".join(lines), array=rows.ref, places=rows.places, shared=shared, row=lane >> 3, piece=lane & 7)


def _across(matrix: Matrix, num_bytes: int, down: int, is_fp8: bool) -> Iterator[tuple[int, int, int]]:
    """For each 128 bytes of a row: its offset in the matrix, its first byte, and its pieces of 16."""
    for number in range(math.ceil(num_bytes / ROW_BYTES)):
        offset = down * ROW_BYTES + number * (2 if is_fp8 else 1) * matrix.panel_bytes
        yield offset, number * ROW_BYTES, min((num_bytes - number * ROW_BYTES) // 16, 8)


def _first_piece(matrix: Matrix, lane: Array, is_widened: bool = False) -> Array:
    """The address of the calling lane's. Once widened, 128 bytes of FP8 spread over two panels."""
    row, piece = matrix.num_rows // WARPS * warp_index() + (lane >> 3), lane & 7
    panel, piece = (piece >> 2, (2 * piece & 7) + (piece >> 2)) if is_widened else (0, piece)
    return matrix.address + panel * matrix.panel_bytes + row * ROW_BYTES + 16 * (piece ^ (row & 7))
