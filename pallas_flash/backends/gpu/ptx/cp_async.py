"""Copies between global and shared memory for every GPU since Ampere. A thread moves 16 bytes at a time.

A thread starts loads, closes a group of them with `commit`, and later `wait`s for its own oldest groups. Only
a `BlockBarrier` after that shows it what the other threads have loaded. The twins copy at once.
"""

import functools
import itertools

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.ptx import mma, private
from pallas_flash.backends.gpu.ptx.assembly import (
    Ref,
    nothing,
    opaque,
    ptx,
    sync_warp,
    thread_index,
    with_twin,
)
from pallas_flash.backends.gpu.ptx.barriers import WARPS, divide
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.launch import warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import PANEL, ROW_BYTES, Matrix
from pallas_flash.core.operands import pytree
from pallas_flash.core.tile import Index

_THREADS = 32 * WARPS  # In a warpgroup.


@pytree
class BlockBarrier:
    """`__syncthreads`. It belongs in a kernel's scratch, though only the interpreter allocates it."""

    ref: Ref

    @classmethod
    def declare(cls, warpgroups: int) -> "BlockBarrier":
        return cls(plgpu.Barrier(num_arrivals=warpgroups) if private.is_interpreting() else None)

    def _sync_twin(self) -> None:
        plgpu.barrier_arrive(self.ref)
        plgpu.barrier_wait(self.ref)

    @with_twin(_sync_twin)
    def sync(self) -> None:
        ptx("bar.sync 0;")


def _load_twin(source: Tokens, length: Index, target: Matrix, warps: int = WARPS, first: Index = 0) -> None:
    def copy(row: int, count: int) -> None:
        head = source.ref[source.batch, :, source.head, :]
        rows = source.start + row + jnp.arange(count)[:, None]
        columns = source.column + target.column + jnp.arange(target.num_columns)
        # A row that is not cut off by `length` but lies outside the array gives NaN.
        values = head.at[rows, columns].get(mode="fill", wrap_negative_indices=False)
        is_read = (first <= rows) & (rows < length) & (columns < head.shape[1])
        target.rows(row, count).write(jnp.where(is_read, values, 0))

    if (warpgroups := warps // WARPS) == 1:
        return copy(0, target.num_rows)
    bounds = [target.num_rows * index // warpgroups for index in range(warpgroups + 1)]
    for index, (row, stop) in enumerate(itertools.pairwise(bounds)):
        pl.when(warpgroup_index() == index)(functools.partial(copy, row, stop - row))


@with_twin(_load_twin)
def load(source: Tokens, length: Index, target: Matrix, warps: int = WARPS, first: Index = 0) -> None:
    """Starts a copy by so many neighbouring `warps` together: one, two, a warpgroup, or the whole block.

    Tokens before `first` and from `length` on, which must lie within the array, are not read and become
    zeros. So do columns past the array's, up to the end of their panel or, in a narrow matrix, its half.
    """
    instruction = "@exists cp.async.cg.shared.global {shared}, [at], 16, outside;"
    _for_each_piece(instruction, source, length, target, _thread_among(warps), warps, first)


def _load_flat_twin(source: Ref, target: Ref) -> None:
    target[...] = source[...]


@with_twin(_load_flat_twin)
def load_flat(source: Ref, target: Ref) -> None:
    """Starts the calling warpgroup's copy of a contiguous array, 16-byte aligned in address and size."""
    size = target.size * target.dtype.itemsize
    lines = [
        ".reg .pred p; .reg .b32 to; .reg .b64 at;",
        "add.s32 to, $target, $first; mad.wide.s32 at, $first, 1, $source;",
    ]
    for start in range(0, size, 16 * _THREADS):
        lines.append(f"setp.lt.s32 p, $first, {size - start};")
        lines.append(f"@p cp.async.cg.shared.global [to + {start}], [at + {start}], 16;")
    ptx("\n".join(lines), source=source, target=target, first=16 * _thread_among(WARPS))


@with_twin(nothing)
def commit() -> None:
    """Closes a group of loads, which may be empty."""
    ptx("cp.async.commit_group;")


@with_twin(nothing)
def wait(later: int = 0) -> None:
    """Waits for all of the calling thread's groups, except the `later` ones that it committed last."""
    ptx(f"cp.async.wait_group {later};")


def _store_twin(source: Matrix, target: Tokens, warps: int = WARPS) -> None:
    assert isinstance(target.column, int) and target.column == 0
    length, size = target.ref.shape[1], min(source.num_columns, target.ref.shape[3] - source.column)
    values = source.read()[:, :size]

    @pl.loop(0, jnp.minimum(length - target.start, source.num_rows))
    def _(row: Array) -> None:
        target.ref[target.batch, target.start + row, target.head, pl.ds(source.column, size)] = values[row]


@with_twin(_store_twin)
def store(source: Matrix, target: Tokens, warps: int = WARPS) -> None:
    """Copies as much of a matrix as fits into the array, through the registers of so many `warps`."""
    instruction = """@exists ld.shared.v4.b32 {{x0, x1, x2, x3}}, {shared};
        not.pred inside, outside; and.pred inside, inside, exists;
        @inside st.global.v4.b32 [at], {{x0, x1, x2, x3}};"""
    thread = opaque(_thread_among(warps))  # Or the compiler would keep a load's addresses for this.
    _for_each_piece(instruction, target, target.ref.shape[1], source, thread, warps)


def _store_tile_twin(tile: Array, through: Matrix, target: Tokens) -> None:
    through.write(tile)
    store(through, target)


@with_twin(_store_tile_twin)
def store_tile(tile: Array, through: Matrix, target: Tokens) -> None:
    """Stores a tile by way of shared memory. Each warp sends its own rows, and waits for none."""
    first = 16 * mma.warp_in(through)
    sync_warp()  # All lanes have read what these rows held.
    mma.write(tile, through)
    sync_warp()  # All lanes have written.
    store(through.rows(first, 16), target._replace(start=target.start + first), warps=1)


def _for_each_piece(
    instruction: str,
    tokens: Tokens,
    length: Index,
    matrix: Matrix,
    thread: Array,
    warps: int,
    first: Index = 0,
) -> None:
    """Emits `instruction` for each 16 bytes of `matrix` that fall to this `thread` of so many `warps`.

    It may use their places in the array (`at`) and in the matrix (`{shared}`), whether the matrix has that
    row (`exists`), and whether the array lacks the row or the column (`outside`).
    """
    _, _, heads, size = tokens.ref.shape
    width = PANEL if matrix.num_columns > PANEL // 2 else PANEL // 2  # Of a row, that threads copy together.
    stride, (row, piece) = 2 * heads * size, divide(thread, width // 8)
    rows_at_once = 32 * warps // (width // 8)
    shared = matrix.address + row * ROW_BYTES + 16 * (piece ^ (row & 7))
    # The swizzle repeats every 8 rows. Four rows further down, a row's halves have changed places.
    between = {"between": shared ^ 64} if rows_at_once % 8 else {}
    is_static = isinstance(tokens.column, int)
    first_column = matrix.column + (tokens.column if is_static else 0)
    piece = piece if is_static else piece + (tokens.column >> 3)  # From here on, of the array's row.
    early = {} if isinstance(first, int) else {"early": first - tokens.start - row}
    lines = [
        ".reg .pred exists, outside, inside; .reg .b64 first, at; .reg .b32 x<4>;",
        f"mad.wide.s32 first, $piece, 16, $array; mad.wide.s32 first, $token, {stride}, first;",
    ]
    for down in range(0, matrix.num_rows, rows_at_once):
        is_whole = down + rows_at_once <= matrix.num_rows
        lines.append(f"setp.lt.s32 exists, {0 if is_whole else '$row'}, {matrix.num_rows - down};")
        for across in range(0, matrix.num_columns, PANEL):
            column = first_column + across
            lines.append(f"setp.le.s32 outside, $remaining, {down};")
            if early:
                lines.append(f"setp.gt.or.s32 outside, $early, {down}, outside;")
            if column + width > size or not is_static:
                lines.append(f"setp.ge.or.s32 outside, $piece, {(size - column) // 8}, outside;")
            lines.append(f"add.s64 at, first, {down * stride + 2 * column};")
            offset = down * ROW_BYTES + across // PANEL * matrix.panel_bytes
            lines.append(instruction.format(shared=f"[${'between' if down % 8 else 'shared'} + {offset}]"))
    ptx(
        "\n".join(lines),
        array=tokens.all_rows(),
        shared=shared,
        token=tokens.start + row,
        remaining=length - tokens.start - row,
        row=row,
        piece=piece,
        **early,
        **between,
    )


def _thread_among(warps: int) -> Array:
    return thread_index() if warps > WARPS else thread_index() & (32 * warps - 1)
