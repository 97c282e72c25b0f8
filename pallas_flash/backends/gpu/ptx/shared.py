"""16-bit matrices in shared memory, and their way to and from registers.

A matrix is stored as panels of 64 columns. A panel's rows are 128 bytes, one after another, with the 16-byte
pieces of each row swizzled. Pallas' own tiled layout needs a length that is a multiple of 8 and a head
size that is a multiple of 64; a panel can be copied from an array of any length and any multiple of 8.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.ptx import assembly
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, lane_index, ptx, warp_index, with_twin
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.core.operands import pytree
from pallas_flash.core.tile import Index

PANEL, ROW_BYTES = 64, 128


def round_up(n: int, multiple: int) -> int:
    return pl.cdiv(n, multiple) * multiple  # type: ignore[return-value]


def half(size: int, which: int) -> tuple[int, int]:
    """The start and size of one of two spans of whole panels."""
    middle = round_up(size // 2, PANEL)
    return (middle, size - middle) if which else (0, middle)


@pytree
class Buffer:
    """Slots that each hold one matrix."""

    ref: Ref

    @classmethod
    def declare(cls, slots: int, rows: int, columns: int, dtype: Any) -> "Buffer":
        return cls(plgpu.SMEM((slots, rows, round_up(columns, PANEL)), dtype))

    def __getitem__(self, slot: Index) -> "Matrix":
        return Matrix(self.ref, slot, 0, self.ref.shape[1], 0, self.ref.shape[2])


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A window on a slot. It starts at a multiple of 8 rows. Only a matmul's may start within a panel."""

    ref: Ref
    slot: Index
    row: Index
    num_rows: int
    column: int
    num_columns: int
    transposed: bool = False

    def rows(self, start: Index, count: int) -> "Matrix":
        return dataclasses.replace(self, row=self.row + start, num_rows=count)

    def columns(self, start: int, count: int) -> "Matrix":
        return dataclasses.replace(self, column=self.column + start, num_columns=count)

    @property
    def T(self) -> "Matrix":
        return dataclasses.replace(self, transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.num_columns, self.num_rows) if self.transposed else (self.num_rows, self.num_columns)

    @property
    def dtype(self) -> Any:
        return self.ref.dtype

    @property
    def panel_bytes(self) -> int:
        return self.ref.shape[1] * ROW_BYTES

    @property
    def offset(self) -> Any:
        """In bytes from the start of the buffer."""
        panel = self.slot * (self.ref.shape[2] // PANEL) + self.column // PANEL
        start = panel * self.panel_bytes + self.row * ROW_BYTES
        within = self.column % PANEL if isinstance(self.column, int) else 0  # A traced column starts a panel.
        return start + 2 * within if within else start

    @property
    def address(self) -> Array:
        return assembly.shared_address(self.ref) + self.offset

    @property
    def plain(self) -> Ref:
        """The window as an ordinary ref. Only in the interpreter, where nothing is swizzled."""
        return self.ref.at[self.slot, pl.ds(self.row, self.num_rows), pl.ds(self.column, self.num_columns)]

    def _read_twin(self) -> Array:
        return self.plain[...].T if self.transposed else self.plain[...]

    def _write_twin(self, tile: Array) -> None:
        self.plain[...] = (tile.T if self.transposed else tile).astype(self.dtype)

    @with_twin(_read_twin)
    def read(self) -> Array:
        """Loads 64 rows, or 64 columns if transposed, as a tile."""
        instruction = "ldmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 {{$out[{registers}]}}, [{address}];"
        return self._move(instruction, out=jax.ShapeDtypeStruct(self.shape, self.dtype))

    @with_twin(_write_twin)
    def write(self, tile: Array) -> None:
        """Stores a tile. Others see it after a `publish`."""
        instruction = "stmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 [{address}], {{$tile[{registers}]}};"
        self._move(instruction, tile=tile)

    def _move(self, instruction: str, out: Any = None, tile: Array | None = None) -> Any:
        """One instruction for each 16 columns of the tile: four 8 × 8 blocks, a row to each lane."""
        assert self.shape[0] == TILE_ROWS
        block, row_in_block = divide(lane_index(), 8)
        block_column, block_row = divide(block, 2)
        block_row += 2 * warp_index()
        row, piece = (block_column, block_row) if self.transposed else (block_row, block_column)
        address = self.address + (8 * row + row_in_block) * ROW_BYTES + (piece ^ row_in_block) * 16
        lines, trans = [".reg .b32 moved;"], ".trans" * self.transposed
        for step in range(self.shape[1] // 16):
            panel, pieces = divmod(step, PANEL // 16)
            flip = 0 if self.transposed else 32 * pieces
            offset = 16 * step * ROW_BYTES if self.transposed else panel * self.panel_bytes
            fields = {
                "trans": trans,
                "registers": f"{4 * step}:{4 * step + 4}",
                "address": f"moved + {offset}",
            }
            lines.append(f"xor.b32 moved, $address, {flip}; " + instruction.format(**fields))
        source = {} if tile is None else {"tile": tile.astype(self.dtype)}
        return ptx("\n".join(lines), out, **source, address=address)


def _put_rows_twin(values: Array, target: Ref) -> None:
    target[...] = lax.bitcast_convert_type(values, jnp.int32)


@with_twin(_put_rows_twin)
def put_rows(values: Array, target: Ref) -> None:
    """A float32 for each row of a tile goes to 64 words. The four threads of a row write the same."""
    text = """.reg .b32 at; mad.lo.s32 at, $row, 4, $target;
        st.shared.f32 [at], $values[0]; st.shared.f32 [at + 32], $values[1];"""
    ptx(text, values=values, target=target, row=assembly.first_element()[0])


@with_twin(lambda source: lax.bitcast_convert_type(source[...], jnp.float32))
def take_rows(source: Ref) -> Array:
    text = """.reg .b32 at; mad.lo.s32 at, $row, 4, $source;
        ld.shared.f32 $out[0], [at]; ld.shared.f32 $out[1], [at + 32]; bar.warp.sync 0xffffffff;"""
    rows = jax.ShapeDtypeStruct((TILE_ROWS,), jnp.float32)
    return ptx(text, rows, source=source, row=assembly.first_element()[0])
