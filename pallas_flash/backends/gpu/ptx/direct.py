"""Tiles that go straight between registers and global memory, for want of room in shared memory."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, first_element, ptx, with_twin
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.core.tile import Index

_PLACES = 8  # A transposed tile starts at a multiple of so many rows.


def _store_twin(
    tile: Array,
    target: Ref,
    row: Index,
    column: Index,
    *,
    row_stride: int,
    transposed: bool = False,
    adds: bool = False,
) -> None:
    tile = (tile.T if transposed else tile).astype(target.dtype)
    starts = jnp.int32(row), jnp.int32(column)
    inside = [jnp.minimum(target.shape[axis] - starts[axis], tile.shape[axis]) for axis in (0, 1)]
    limits = target.shape[0], target.shape[1] - (column if isinstance(column, int) else 0)
    steps = [_PLACES if transposed else tile.shape[0], tile.shape[1]]
    possible = [
        {min(size, end - start) for start in range(0, end, step)}
        for end, size, step in zip(limits, tile.shape, steps, strict=True)
    ]
    for rows, columns in itertools.product(*possible):

        @pl.when((inside[0] == rows) & (inside[1] == columns))
        def _(rows: int = rows, columns: int = columns) -> None:
            window = pl.ds(starts[0], rows), pl.ds(starts[1], columns)
            target[window] = tile[:rows, :columns] + (target[window] if adds else 0)


@with_twin(_store_twin)
def store(
    tile: Array,
    target: Ref,
    row: Index,
    column: Index,
    *,
    row_stride: int,
    transposed: bool = False,
    adds: bool = False,
) -> None:
    """Writes what fits of a float32 tile into a matrix, at a static place or a multiple of its size.

    If it `adds`, the matrix must be float32.
    """
    size = target.dtype.itemsize
    order = slice(None, None, -1 if transposed else 1)  # From the matrix's axes to the tile's.
    strides, limits = (row_stride * size, size)[order], target.shape[order]
    at = [start + offset for start, offset in zip([row, column][order], first_element(), strict=True)]
    width = 2 if not transposed and not adds and row_stride % 2 == 0 and limits[1] % 2 == 0 else 1
    lines = [
        ".reg .b64 base, line; .reg .pred in_rows, inside; .reg .b16 one; .reg .b32 two;",
        f"mad.wide.s32 base, $row, {strides[0]}, $target; mad.wide.s32 base, $column, {strides[1]}, base;",
    ]
    for half in range(2):
        lines.append(f"setp.lt.s32 in_rows, $row, {limits[0] - 8 * half};")
        for group, neighbour in itertools.product(range(tile.shape[1] // 8), range(0, 2, width)):
            across, register = 8 * group + neighbour, 4 * group + 2 * half + neighbour
            lines.append(f"setp.lt.and.s32 inside, $column, {limits[1] - across}, in_rows;")
            lines.append(f"add.s64 line, base, {8 * half * strides[0] + across * strides[1]};")
            values = [f"$tile[{register + i}]" for i in range(width)]
            lines.append(_store_instruction(target.dtype, values, adds))
    ptx("\n".join(lines), tile=tile, target=target, row=at[0], column=at[1])


def _store_instruction(dtype: Any, values: list[str], adds: bool) -> str:
    if adds:
        return f"@inside red.relaxed.gpu.global.add.f32 [line], {values[0]};"
    if dtype == jnp.float32:
        return f"@inside st.global{'.v2' * (len(values) - 1)}.f32 [line], {{{', '.join(values)}}};"
    narrow = "bf16" if dtype == jnp.bfloat16 else "f16"
    if len(values) == 1:
        return f"cvt.rn.{narrow}.f32 one, {values[0]}; @inside st.global.b16 [line], one;"
    return f"cvt.rn.{narrow}x2.f32 two, {values[1]}, {values[0]}; @inside st.global.b32 [line], two;"


def _store_rows_twin(values: Array, target: Ref) -> None:
    target[...] = values


@with_twin(_store_rows_twin)
def store_rows(values: Array, target: Ref) -> None:
    """Writes one float32 for each row of a tile."""
    text = """.reg .pred p; .reg .b64 at; setp.eq.b32 p, $column, 0; mad.wide.s32 at, $row, 4, $target;
        @p st.global.f32 [at], $values[0]; @p st.global.f32 [at + 32], $values[1];"""
    row, column = first_element()
    ptx(text, target=target, values=values, row=row, column=column)


def _load_tokens_twin(source: Tokens, columns: int) -> Array:
    head = source.ref[source.batch, :, source.head]
    padded = jnp.pad(head, ((0, 0), (0, columns - head.shape[1])))
    return padded.at[source.start + jnp.arange(TILE_ROWS)].get(mode="fill", fill_value=0)


@with_twin(_load_tokens_twin)
def load_tokens(source: Tokens, columns: int) -> Array:
    """Reads a float32 tile, with zeros where it overhangs. The head size must be a multiple of 8."""
    _, length, heads, size = source.ref.shape
    row, column = first_element()
    lines = [
        ".reg .b64 line; .reg .pred inside;",
        f"mad.wide.s32 line, $row, {4 * heads * size}, $head; mad.wide.s32 line, $column, 4, line;",
        *(f"mov.f32 $out[{r}], 0.0;" for r in range(columns // 2)),
    ]
    for half in range(2):
        lines.append(f"setp.lt.s32 inside, $row, {length - 8 * half};")
        for group in range(size // 8):
            pair = f"$out[{4 * group + 2 * half}:{4 * group + 2 * half + 2}]"
            lines.append(f"@inside ld.global.nc.v2.f32 {{{pair}}}, [line + {32 * group}];")
        lines.append(f"add.s64 line, line, {32 * heads * size};")
    tile = jax.ShapeDtypeStruct((TILE_ROWS, columns), jnp.float32)
    return ptx("\n".join(lines), tile, head=source.all_rows(), row=source.start + row, column=column)


def store_tokens(tile: Array, target: Tokens, column: Index = 0, **how: bool) -> None:
    _, _, heads, size = target.ref.shape
    store(tile, target.all_rows(), target.start, column, row_stride=heads * size, **how)
