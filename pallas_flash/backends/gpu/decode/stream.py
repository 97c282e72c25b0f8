"""One warp's way from the cache to its matmuls: cp.async, ldmatrix and mma.sync.

Each warp copies its own keys into its own shared memory, so no warp waits for another while it streams. A row
of a slot is a token, padded to a multiple of 128 bytes, with its 16-byte pieces swizzled.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.decode import fp8
from pallas_flash.backends.gpu.decode.warps import ROWS
from pallas_flash.backends.gpu.ptx import assembly, cp_async
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, lane_index, ptx, warp_index, with_twin
from pallas_flash.backends.gpu.ptx.barriers import WARPS
from pallas_flash.backends.gpu.ptx.shared import ROW_BYTES, round_up
from pallas_flash.core.pages import PAGE_UNIT
from pallas_flash.core.tile import Index

HINT = ".L2::128B"


@dataclasses.dataclass(frozen=True)
class Run:
    """`PAGE_UNIT` tokens within one page."""

    page: Array
    offset: Array  # Of the first token in the page.
    place: Array  # Of the first token in the span that is wanted.


def declare(stages: int, keys_per_warp: int, size: int, dtype: Any) -> Any:
    itemsize = jnp.dtype(dtype).itemsize
    return plgpu.SMEM((stages, WARPS * keys_per_warp, round_up(size, ROW_BYTES // itemsize)), dtype)


@with_twin(assembly.nothing)
def wait(later: int) -> None:
    """Waits for this warp's copies, except the `later` ones that it started last."""
    cp_async.wait(later)
    assembly.sync_warp()


@dataclasses.dataclass(frozen=True)
class Stream:
    """The keys or the values of one head."""

    source: Ref  # [pages, page size, heads, size]
    head: Index
    size: int  # The leading channels that are read.
    slots: Ref  # From `declare`.
    converts_fp8: bool  # Whether the GPU has an instruction for that.

    @property
    def num_keys(self) -> int:
        return self.slots.shape[1] // WARPS

    @property
    def width(self) -> int:
        """The head size, as the matmuls take it."""
        return round_up(self.size, 16)

    @property
    def weight_dtype(self) -> Any:
        """FP8 widens to float16 in a third of the instructions, and weights of at most 1 fit that too."""
        return jnp.float16 if self._is_fp8 else self.source.dtype

    def _load_twin(self, slot: Index, runs: Sequence[Run], count: Array) -> None:
        def field(name: str) -> Array:
            return jnp.stack([jnp.broadcast_to(getattr(run, name), (WARPS,)) for run in runs], axis=1).ravel()

        def read(run: tuple[Array, Array, Array]) -> Array:
            """Only a run that is wanted is read, since other blocks may be appending elsewhere."""
            page, offset, place = run
            size, places = min(PAGE_UNIT, self.source.shape[1]), place + jnp.arange(PAGE_UNIT)[:, None]
            first = jnp.minimum(offset, self.source.shape[1] - size)
            is_wanted = (places >= 0) & (places < count)
            rows = lax.cond(
                is_wanted.any(),
                lambda: self.source[page, pl.ds(first, size), self.head, : self.size].astype(jnp.float32),
                lambda: jnp.zeros((size, self.size), jnp.float32),
            )
            # The hardware would read elsewhere; here a token outside the page gives NaN.
            return jnp.where(is_wanted, rows.at[offset - first + jnp.arange(PAGE_UNIT)].get(mode="fill"), 0)

        rows = lax.map(read, (field("page"), field("offset"), field("place"))).astype(self.slots.dtype)
        rows = rows.reshape(-1, rows.shape[-1])
        self.slots[slot] = jnp.pad(rows, [(0, 0), (0, self.slots.shape[2] - rows.shape[1])])

    @with_twin(_load_twin)
    def load(self, slot: Index, runs: Sequence[Run], count: Array) -> None:
        """Starts to fill a slot. Tokens whose place is not in `[0, count)` are not read, and become zeros."""
        assembly.sync_warp()  # All lanes have read what the slot held.
        row, piece = lane_index() >> 3, lane_index() & 7
        for number, run in enumerate(runs):
            ptx(
                self._copy_text(),
                source=self.source,
                page=run.page,
                token=run.offset + row,
                byte=self.head * self._head_bytes + 16 * piece,
                piece=piece,
                place=run.place + row,
                count=count,
                target=self._address(slot, PAGE_UNIT * number + row, piece),
            )
        cp_async.commit()

    def _copy_text(self) -> str:
        """An instruction copies 128 bytes of each of four tokens."""
        _, page_size, heads, _ = self.source.shape
        stride = heads * self._head_bytes
        lines = [
            ".reg .pred outside; .reg .b32 place, to; .reg .b64 first, at;",
            f"cvt.s64.s32 at, $token; mad.wide.s32 at, $page, {page_size}, at;",
            f"mad.lo.s64 first, at, {stride}, $source; mad.wide.s32 first, $byte, 1, first;",
        ]
        for down in range(0, PAGE_UNIT, 4):
            lines.append(f"add.s32 place, $place, {down}; setp.ge.u32 outside, place, $count;")
            lines.append(f"xor.b32 to, $target, {16 * (down & 7)};")
            for across in range(0, self._row_bytes, ROW_BYTES):
                if (rest := self._row_bytes - across) < ROW_BYTES:
                    lines.append(f"setp.ge.or.s32 outside, $piece, {rest // 16}, outside;")
                lines.append(f"add.s64 at, first, {down * stride + across};")
                offset = down * self._pitch + across
                lines.append(f"cp.async.cg.shared.global{HINT} [to + {offset}], [at], 16, outside;")
        return "\n".join(lines)

    def channel(self, column: Array) -> Array:
        """The channel that a column of a query or output tile stands for."""
        return fp8.channel(column) if self._is_fp8 else column

    def _read(self, slot: Index) -> Array:
        rows = self.slots[slot].astype(jnp.float32)[:, self.channel(jnp.arange(self.width))]
        return rows.reshape(WARPS, self.num_keys, self.width)

    def _products_twin(self, query: Array, slot: Index) -> Array:
        return _each_warp(query, self._read(slot).mT)

    @with_twin(_products_twin)
    def products(self, query: Array, slot: Index) -> Array:
        """`Q Kᵀ`, of each warp's rows with its own keys."""
        lines = [f"mov.f32 $out[{i}], 0.0;" for i in range(self.num_keys // 2)]
        for step in range(self.width // 16):
            for run in range(self.num_keys // 16):
                lines.append(self._square(run, step, "", query.dtype))
                lines += [_mma(query.dtype, step, 2 * run + half, (half, half + 2)) for half in range(2)]
        out = jax.ShapeDtypeStruct((TILE_ROWS, self.num_keys), jnp.float32)
        return self._multiply(lines, out, query, slot)

    def _weighted_sum_twin(self, weights: Array, slot: Index, plus: Array) -> Array:
        return plus + _each_warp(weights, self._read(slot))

    @with_twin(_weighted_sum_twin)
    def weighted_sum(self, weights: Array, slot: Index, plus: Array) -> Array:
        """`P V + plus`, of each warp's rows with its own values."""
        lines = []
        for run in range(self.num_keys // 16):
            for step in range(self.width // 16):
                lines.append(self._square(run, step, ".trans", weights.dtype))
                lines += [_mma(weights.dtype, run, 2 * step + i, (2 * i, 2 * i + 1)) for i in range(2)]
        return self._multiply(lines, plus, weights, slot)

    def _multiply(self, lines: list[str], out: Any, left: Array, slot: Index) -> Array:
        address = self._address(slot, lane_index() & 15, lane_index() >> 4)
        registers = f".reg .b32 at, right<4>, bytes<{self.num_keys // 4}>;"
        return ptx("\n".join([registers, *lines]), out, left=left, address=address)

    def _square(self, run: int, step: int, transposition: str, dtype: Any) -> str:
        """Puts 16 tokens by 16 columns into `right`, as four blocks: down first, and then across."""

        def load(byte: int, registers: str) -> str:
            offset = 16 * run * self._pitch + byte // ROW_BYTES * ROW_BYTES
            instruction = f"ldmatrix.sync.aligned.m8n8.x4{transposition}.shared.b16 {{{registers}}}"
            return f"xor.b32 at, $address, {byte % ROW_BYTES}; {instruction}, [at + {offset}];"

        if not self._is_fp8:
            return load(32 * step, "right0, right1, right2, right3")
        raw = [f"bytes{4 * run + i}" for i in range(4)]  # One load serves two steps.
        lines = [] if step % 2 else [load(16 * step, ", ".join(raw))]
        for down in range(2):
            even, odd = f"right{down}", f"right{down + 2}"
            lines.append(fp8.widen(raw[2 * (step % 2) + down], even, odd, dtype, self.converts_fp8))
        return "\n".join(lines)

    def _address(self, slot: Index, row: Array, piece: Array) -> Array:
        line = (slot * WARPS + warp_index()) * self.num_keys + row
        return assembly.shared_address(self.slots) + line * self._pitch + 16 * (piece ^ (row & 7))

    @property
    def _is_fp8(self) -> bool:
        return self.source.dtype.itemsize == 1

    @property
    def _row_bytes(self) -> int:
        return self.size * self.source.dtype.itemsize

    @property
    def _head_bytes(self) -> int:
        return self.source.shape[-1] * self.source.dtype.itemsize

    @property
    def _pitch(self) -> int:
        return round_up(self._row_bytes, ROW_BYTES)


def _each_warp(left: Array, right: Array) -> Array:
    left = left.astype(jnp.float32).reshape(WARPS, ROWS, -1)
    return jnp.matmul(left, right, precision="highest").reshape(TILE_ROWS, -1)


def _mma(dtype: Any, step: int, group: int, right: tuple[int, int]) -> str:
    """Adds to one group of 8 columns of the result, from one step of 16 columns of the left operand."""
    name, out = "bf16" if dtype == jnp.bfloat16 else "f16", f"{{$out[{4 * group}:{4 * group + 4}]}}"
    operands = f"{{$left[{4 * step}:{4 * step + 4}]}}, {{right{right[0]}, right{right[1]}}}"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {out}, {operands}, {out};"
