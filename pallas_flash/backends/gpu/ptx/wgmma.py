"""Hopper's asynchronous matmul.

Unlike `plgpu.wgmma` this one reads panels, takes any multiple of 16 as its inner size, and starts a product
without first writing zeros to its registers.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.ptx import words
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, opaque, ptx, shared_address, with_twin
from pallas_flash.backends.gpu.ptx.shared import PANEL, ROW_BYTES, Matrix

# The upper half of a matrix descriptor: the 128-byte swizzle, and the distance between groups of 8 rows.
_LAYOUT = 1 << 30 | 8 * ROW_BYTES >> 4


class Pending(NamedTuple):
    """A product that is still being computed. Its operands may not change until `finish` returns it."""

    registers: Array
    operands: tuple[Matrix, ...]


def _start_twin(a: Matrix | Array, b: Matrix, plus: Array | None = None, *, fp8: bool = False) -> Pending:
    left = a.read() if isinstance(a, Matrix) else a
    if fp8:
        product = words.multiply(left, b.T.read())
    else:
        product = jnp.dot(left.astype(jnp.float32), b.read().astype(jnp.float32), precision="highest")
    operands = tuple(x for x in (a, b) if isinstance(x, Matrix))
    return Pending(product if plus is None else plus + product, operands)


@with_twin(_start_twin)
def start(a: Matrix | Array, b: Matrix, plus: Array | None = None, *, fp8: bool = False) -> Pending:
    """Starts `a @ b + plus`, where `a` has 64 rows. With `fp8`, both hold words along the inner axis."""
    (rows, inner), (_, columns) = a.shape, b.shape
    assert (rows, inner) == (TILE_ROWS, b.shape[0]) and inner % 16 == 0 and a.dtype == b.dtype
    assert not fp8 or (b.transposed and not getattr(a, "transposed", False))
    depth, dtype = (32, "e4m3") if fp8 else (16, "bf16" if b.dtype == jnp.bfloat16 else "f16")
    lines = [".reg .b32 low; .reg .b64 left, right; wgmma.fence.sync.aligned;"]
    for step in range(inner // 16):
        lines.append(_describe("right", "$b", b, step, inner_is_rows=not b.transposed))
        if isinstance(a, Matrix):
            lines.append(_describe("left", "$a", a, step, inner_is_rows=a.transposed))
            left, flags = "left", f", {a.transposed:d}, {not b.transposed:d}"
        else:
            left, flags = f"{{$a[{4 * step}:{4 * step + 4}]}}", f", {not b.transposed:d}"
        adds = step > 0 or plus is not None
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{dtype}.{dtype} {{$out}}, {left}, "
            f"right, {adds:d}, 1, 1{'' if fp8 else flags};"
        )
    lines.append("wgmma.commit_group.sync.aligned;")
    out = jax.ShapeDtypeStruct((rows, columns), jnp.float32) if plus is None else plus
    operands = {"a": _descriptor(a) if isinstance(a, Matrix) else a, "b": _descriptor(b)}
    return Pending(ptx("\n".join(lines), out, **operands), ())


def _wait_twin(product: Pending, later: int) -> None:
    for operand in product.operands:
        operand.read()  # Shows the race detector that the operands were in use until now.


@with_twin(_wait_twin)
def wait_for_operands(product: Pending, later: int) -> None:
    """Waits until they may change. A `later` product may still be adding to the same registers."""
    ptx(f"wgmma.wait_group.sync.aligned {later};")


def finish(product: Pending, later: int = 0) -> Array:
    """Waits for a product, while the `later` ones that were started after it run on."""
    wait_for_operands(product, later)
    return opaque(product.registers)  # No use of the registers may come before the wait.


def _descriptor(matrix: Matrix) -> Any:
    """The lower half of a descriptor: the address and the distance between panels, in units of 16 bytes."""
    base = (shared_address(matrix.ref) & 0x3FFFF) >> 4
    return base + (matrix.panel_bytes >> 4 << 16) + (matrix.offset >> 4)


def _describe(register: str, descriptor: str, matrix: Matrix, step: int, *, inner_is_rows: bool) -> str:
    panel, column = divmod(16 * step, PANEL)
    offset = 16 * step * ROW_BYTES if inner_is_rows else panel * matrix.panel_bytes + 2 * column
    return f"add.u32 low, {descriptor}, {offset >> 4}; mov.b64 {register}, {{low, {_LAYOUT}}};"
