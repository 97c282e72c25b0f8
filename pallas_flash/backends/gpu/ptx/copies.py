"""Asynchronous copies between global and shared memory (TMA).

Reads past the end of an array give zeros, and writes there are dropped.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_flash.backends.gpu.ptx import assembly
from pallas_flash.backends.gpu.ptx.assembly import ONE_LANE, Ref, inline, lane_index, nothing, ptx, with_twin
from pallas_flash.backends.gpu.ptx.barriers import Barriers
from pallas_flash.backends.gpu.ptx.shared import PANEL, ROW_BYTES, Matrix
from pallas_flash.core.tile import Index


class Tokens(NamedTuple):
    """One head of an array `[batch, length, heads, size]` in global memory, from `start` on."""

    ref: Ref
    batch: Index
    start: Index
    head: Index
    column: Index = 0  # The stores of `cp_async` and `direct` cannot start at another.

    @property
    def extent(self) -> int:
        return self.ref.shape[1]

    def all_rows(self) -> Ref:
        """The head's `[length, size]`, whatever `start` is."""
        return self.ref.at[self.batch, :, self.head]

    def plain(self, like: Matrix) -> Ref:
        rows = pl.ds(jnp.int32(self.start), like.num_rows)
        columns = pl.ds(_traced(self.column + like.column), like.num_columns)
        return self.ref.at[self.batch, rows, self.head, columns]


def _load_twin(source: Tokens, target: Matrix, done: Barriers, event: Index) -> None:
    plgpu.copy_gmem_to_smem(source.plain(target), target.plain, done.ref.at[done.slot(event)])


@with_twin(_load_twin)
def load(source: Tokens, target: Matrix, done: Barriers, event: Index) -> None:
    """Starts a copy to shared memory, which arrives at `done`."""
    start(source, target, expect(target, done, event))


def expect(target: Matrix, done: Barriers, event: Index) -> Array:
    """Makes an event wait for copies that fill `target`, and returns the barrier to give to those."""
    return _expect(done, event, pl.cdiv(target.num_columns, PANEL) * target.num_rows * ROW_BYTES)


def start(source: Tokens, target: Matrix, barrier: Array) -> None:
    """Starts a copy that `barrier` already expects."""

    def emit(context: Any, barrier: Any, *place: Any) -> None:
        pointer = llvm.inttoptr(llvm.PointerType.get(3), barrier.registers.item())
        barrier = mosaic.BarrierRef(pointer, mosaic.c(0, ir.IntegerType.get_signless(32)), pointer, 1)
        for array, window, panel in _panels(target, *place):
            _copy_panel(context, array, panel, window, barrier=barrier)

    inline(emit, [barrier, source.ref, target.ref, *source[1:], target.slot, target.row])


@with_twin(nothing)
def prefetch(source: Tokens, num_rows: int) -> None:
    """Brings some tokens into the L2 cache, from the calling warp."""
    _, length, heads, size = source.ref.shape
    row_bytes = size * source.ref.dtype.itemsize
    lines = " ".join(f"@inside prefetch.global.L2 [at + {line}];" for line in range(0, row_bytes, ROW_BYTES))
    text = f""".reg .b64 at; .reg .pred inside; setp.lt.s32 inside, $row, $stop;
        mad.wide.s32 at, $row, {heads * row_bytes}, $head; {lines}"""
    head, stop = source.all_rows(), jnp.minimum(source.start + num_rows, length)
    for first in range(0, num_rows, 32):
        ptx(text, head=head, row=source.start + first + lane_index(), stop=stop)


def load_within(
    source: Any,
    length: Index,
    target: Matrix,
    done: Barriers,
    event: Index,
    landing: Barriers,
    load: Callable[[Any, Matrix, Barriers, Index], None] = load,
    first: Index = 0,
) -> None:
    """Like `load`, but tokens before `first` and from `length` on become zeros: a matmul would spread NaNs.

    `landing` is a single barrier of the loader's own.
    """
    if isinstance(length, int) and isinstance(first, int):
        return load(source, target, done, event)
    is_cut = length < jnp.minimum(source.start + target.num_rows, source.extent)
    if not isinstance(first, int):
        is_cut |= source.start < first
    pl.when(~is_cut)(lambda: load(source, target, done, event))

    @pl.when(is_cut)
    def _() -> None:
        load(source, target, landing, 0)
        landing.wait(0)  # The copy must not overwrite the zeros.
        fill_rows(target, jnp.maximum(length - source.start, 0), 0)
        if not isinstance(first, int):
            fill_rows(target, 0, 0, stop=jnp.minimum(first - source.start, target.num_rows))
        done.publish(event)
        landing.arrive(1)  # A second, empty event brings the barrier back to the phase that it started in.
        landing.wait(1)


def _load_flat_twin(source: Ref, target: Ref, done: Barriers, event: Index) -> None:
    plgpu.copy_gmem_to_smem(source, target, done.ref.at[done.slot(event)])


@with_twin(_load_flat_twin)
def load_flat(source: Ref, target: Ref, done: Barriers, event: Index) -> None:
    """Copies a contiguous array, whose address and size are multiples of 16 bytes."""
    size = target.size * target.dtype.itemsize
    text = f"""cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
        [$target], [$source], {size}, [$done];"""
    ptx(f"{ONE_LANE} {text}", source=source, target=target, done=_expect(done, event, size))


@with_twin(lambda source, target: plgpu.copy_smem_to_gmem(source.plain, target.plain(source)))
def store(source: Matrix, target: Tokens) -> None:
    """Starts a copy from shared memory, from the calling warp."""

    def emit(context: Any, *place: Any) -> None:
        for array, window, panel in _panels(source, *place):
            _copy_panel(context, panel, array, window)

    inline(emit, [target.ref, source.ref, *target[1:], source.slot, source.row])
    ptx("cp.async.bulk.commit_group;")


def store_together(source: Matrix, target: Tokens) -> None:
    """Starts to store a matrix of which each warp of the calling warpgroup has written some columns."""
    plgpu.commit_smem()  # Every warp has written.
    pl.when(assembly.warp_index() == 0)(lambda: store(source, target))


def _store_tiles_twin(tiles: Sequence[Array], through: Sequence[Matrix], targets: Sequence[Tokens]) -> None:
    for tile, matrix, target in zip(tiles, through, targets, strict=True):
        matrix.write(tile)
        plgpu.commit_smem()
        store(matrix, target)


@with_twin(_store_tiles_twin)
def store_tiles(tiles: Sequence[Array], through: Sequence[Matrix], targets: Sequence[Tokens]) -> None:
    """Starts to store tiles by way of shared memory. Each warp sends its own rows, and waits for none."""
    for tile, matrix in zip(tiles, through, strict=True):
        matrix.write(tile)
    ptx("fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff;")
    first = 16 * assembly.warp_index()
    for matrix, target in zip(through, targets, strict=True):
        store(matrix.rows(first, 16), target._replace(start=target.start + first))


@with_twin(lambda: plgpu.wait_smem_to_gmem(0))
def wait_for_stores() -> None:
    """Waits until the calling warp's stores have read their shared memory."""
    ptx("cp.async.bulk.wait_group.read 0; bar.warp.sync 0xffffffff;")


def _fill_twin(matrix: Matrix, first: Index, bits: int, stop: Index | None = None) -> None:
    values, fill = matrix.read(), lax.bitcast_convert_type(jnp.uint16(bits), matrix.dtype)
    rows = lax.broadcasted_iota(jnp.int32, values.shape, 0)
    matrix.write(jnp.where((first <= rows) & (rows < (len(values) if stop is None else stop)), fill, values))


@with_twin(_fill_twin)
def fill_rows(matrix: Matrix, first: Index, bits: int, stop: Index | None = None) -> None:
    """Sets the rows from `first` to `stop`, or to the end, to these 16 bits, from the calling warp."""
    address = matrix.address + 4 * lane_index()
    panels = range(pl.cdiv(matrix.num_columns, PANEL))
    text = " ".join(f"st.shared.b32 [$row + {n * matrix.panel_bytes}], {bits << 16 | bits};" for n in panels)
    rows = pl.loop(first, matrix.num_rows if stop is None else stop)
    rows(lambda row: ptx(text, row=address + row * ROW_BYTES))


def _expect(barriers: Barriers, event: Index, size: int) -> Array:
    address = barriers.address(event)
    ptx(f"{ONE_LANE} mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], {size};", barrier=address)
    return address


def _panels(matrix: Matrix, array: Any, buffer: Any, *place: Any) -> Iterator[Any]:
    """For each panel of `matrix`: the global array, the window on it, and the panel's shared memory."""
    index = ir.IndexType.get()
    batch, start, head, first, slot, row = (arith.index_cast(index, x.registers.item()) for x in place)
    slots, rows, columns = matrix.ref.shape
    panels = mosaic.memref_reshape(buffer, (slots, columns // PANEL, rows, PANEL))
    for column in range(matrix.column, matrix.column + matrix.num_columns, PANEL):
        columns = mosaic.ds(arith.addi(first, mosaic.c(column, index)), PANEL)
        window = (batch, mosaic.ds(start, matrix.num_rows), head, columns)
        panel = mosaic.memref_slice(panels, (slot, column // PANEL, mosaic.ds(row, matrix.num_rows)))
        yield array, window, panel


def _copy_panel(context: Any, source: Any, target: Any, window: Any, **barrier: Any) -> None:
    one_lane = mosaic.single_thread_predicate(mosaic.ThreadSubset.WARP)
    how = {"gmem_slice": window, "arrive": False, "swizzle": ROW_BYTES, "predicate": one_lane}
    context.async_copy(src_ref=source, dst_ref=target, **how, **barrier)


def _traced(index: Index) -> Array:
    """Pallas checks a static slice against the array's bounds, but lets a traced one overhang."""
    return lax.add(jnp.int32(index), jnp.int32(0))
