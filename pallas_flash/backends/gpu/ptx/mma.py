"""The matmul of every GPU since Ampere (`mma.sync`), and the way from its results to shared memory.

Each warp multiplies its own 16 rows of a tile, and loads the whole right operand into its registers to do so.
Those loads are the bottleneck, so `dot_each` lets several tiles share them.

An address has two parts. The warp's part takes no register. The lane's part is the same for all matrices that
lie the same way, so they share the four registers that hold its swizzled forms.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, lane_index, ptx, warp_index, with_twin
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.backends.gpu.ptx.shared import PANEL, ROW_BYTES, Matrix


def dot(a: Matrix | Array, b: Matrix, plus: Array | None = None) -> Array:
    """`a @ b + plus` in float32. `a` has 64 rows and a multiple of 16 columns; `b` a multiple of 8."""
    return dot_each([a], b, None if plus is None else [plus])[0]


def _dot_each_twin(
    lefts: Sequence[Matrix | Array], b: Matrix, plus: Sequence[Array] | None = None
) -> list[Array]:
    right, tiles = b.read().astype(jnp.float32), [a.read() if isinstance(a, Matrix) else a for a in lefts]
    products = [jnp.dot(a.astype(jnp.float32), right, precision="highest") for a in tiles]
    return products if plus is None else [x + y for x, y in zip(plus, products, strict=True)]


@with_twin(_dot_each_twin)
def dot_each(lefts: Sequence[Matrix | Array], b: Matrix, plus: Sequence[Array] | None = None) -> list[Array]:
    """`dot` for several left operands."""
    inner, columns = b.shape
    assert inner % 16 == 0 and columns % 8 == 0
    assert all(a.shape[1] == inner and a.dtype == b.dtype for a in lefts)
    lines = [f".reg .b32 at, right<4>, left<{4 * len(lefts)}>; .reg .f32 zero; mov.f32 zero, 0.0;"]
    for step in range(inner // 16):
        lines += [_load_left(a, tile, step) for tile, a in enumerate(lefts)]
        for column in range(0, columns, 16):
            groups, adds = min(2, (columns - column) // 8), step > 0 or plus is not None
            right = [f"right{i}" for i in range(2 * groups)]
            lines.append(_load(b, "b", right, 16 * step, column, flip=not b.transposed))
            lines += [
                _multiply(b.dtype, tile, half, (tile * columns + column) // 8 + half, adds)
                for tile in range(len(lefts))
                for half in range(groups)
            ]
    inputs = {"b": b.address, "b_lane": _lane_offset(b)}
    for tile, a in enumerate(lefts):
        inputs |= _own_rows(f"a{tile}", a, _lane_offset(a)) if isinstance(a, Matrix) else {f"a{tile}": a}
    shape = jax.ShapeDtypeStruct((TILE_ROWS, len(lefts) * columns), jnp.float32)
    joined = ptx("\n".join(lines), shape if plus is None else jnp.concatenate(plus, axis=1), **inputs)
    return [lax.slice(joined, (0, i * columns), (TILE_ROWS, (i + 1) * columns)) for i in range(len(lefts))]


@with_twin(lambda tile, target: target.write(tile))
def write(tile: Array, target: Matrix) -> None:
    """`Matrix.write` for GPUs that have no `stmatrix`. Other warps see the tile after a barrier."""
    assert tile.shape[1] == target.shape[1]
    line, pair = divide(lane_index(), 4)
    lines = [".reg .b32 at, block;"]
    for register in range(tile.shape[1] // 4):  # Each is one 8 × 8 block.
        group, half = divmod(register, 2)
        move = "movmatrix.sync.aligned.m8n8.trans.b16" if target.transposed else "mov.b32"
        step, place = _step(target, "target", 8 * half, 8 * group)
        lines.append(f"{move} block, $tile[{register}]; {step} st.shared.b32 {place}, block;")
    address = _own_rows("target", target, line * (ROW_BYTES + 16) + 4 * pair)
    ptx("\n".join(lines), tile=tile.astype(target.dtype), **address)


def warp_in(matrix: Matrix) -> Array:
    """Which 16 rows are the calling warp's. A matrix of 16 or 32 belongs to one warp or to two."""
    return warp_index() if matrix.shape[0] == TILE_ROWS else warp_index() & matrix.shape[0] // 16 - 1


def _multiply(dtype: Any, tile: int, half: int, group: int, adds: bool) -> str:
    """One instruction: 16 rows by 8 columns, over an inner size of 16."""
    name, result = "bf16" if dtype == jnp.bfloat16 else "f16", f"$out[{4 * group}:{4 * group + 4}]"
    left, right = ", ".join(f"left{4 * tile + i}" for i in range(4)), f"right{2 * half}, right{2 * half + 1}"
    addend = result if adds else "zero, zero, zero, zero"
    fields = ", ".join(f"{{{x}}}" for x in (result, left, right, addend))
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {fields};"


def _load_left(a: Matrix | Array, tile: int, step: int) -> str:
    registers = [f"left{4 * tile + i}" for i in range(4)]
    if isinstance(a, Matrix):
        return _load(a, f"a{tile}", registers, 0, 16 * step, flip=a.transposed)
    return " ".join(f"mov.b32 {r}, $a{tile}[{i}];" for i, r in enumerate(registers, 4 * step))


def _load(matrix: Matrix, name: str, registers: list[str], row: int, column: int, flip: bool) -> str:
    """Loads 16 rows of 8 or 16 columns.

    A register's two numbers must be neighbours along the inner axis, for which a block may have to `flip`.
    """
    step, place = _step(matrix, name, row, column)
    shape = f"x{len(registers)}" + ".trans" * flip
    return f"{step} ldmatrix.sync.aligned.m8n8.{shape}.shared.b16 {{{', '.join(registers)}}}, {place};"


def _lane_offset(matrix: Matrix) -> Array:
    """Each 8 lanes point at the lines of one 8 × 8 block of a 16 × 16 square: down first, and then across."""
    block, line = divide(lane_index(), 8)
    across, down = divide(block, 2)
    lines, piece = (across, down) if matrix.transposed else (down, across)
    return (8 * lines + line) * ROW_BYTES + 16 * (piece ^ line)


def _own_rows(name: str, matrix: Matrix, lane: Array) -> dict[str, Array]:
    """The two parts of the address of the calling warp's 16 rows."""
    start = matrix.address
    if matrix.transposed:
        return {name: start, f"{name}_lane": lane ^ (32 * warp_in(matrix))}
    return {name: start + 16 * ROW_BYTES * warp_in(matrix), f"{name}_lane": lane}


def _step(matrix: Matrix, name: str, row: int, column: int) -> tuple[str, str]:
    """The instructions and operand that reach a place. Under the swizzle, a step along a line is an XOR."""
    line, along = (column, row) if matrix.transposed else (row, column)
    panel, within = divmod(along, PANEL)
    place = f"[at + {panel * matrix.panel_bytes + line * ROW_BYTES}]"
    return f"xor.b32 at, ${name}_lane, {2 * within}; add.s32 at, at, ${name};", place
