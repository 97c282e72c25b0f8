"""Widening float8_e4m3fn to 16 bits in registers, which is exact.

`ldmatrix` moves pairs of bytes, so a register's even bytes make one operand of a matmul and its odd bytes
another. That shuffles each 16 channels. Queries are loaded, and outputs read back, in the same order.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


def channel(column: Array) -> Array:
    """Of each 16 columns, the first 8 are the even channels."""
    return (column & ~15) | (column & 7) << 1 | (column >> 3) & 1


def column(channel: Array) -> Array:
    return (channel & ~15) | (channel & 1) << 3 | (channel >> 1) & 7


def widen(source: str, even: str, odd: str, dtype: Any, by_instruction: bool) -> str:
    """PTX that turns the four numbers in the register `source` into two pairs of `dtype`."""
    if by_instruction:
        split = (
            f".reg .b16 evens, odds; prmt.b32 {even}, {source}, 0, 0x3120; mov.b32 {{evens, odds}}, {even};"
        )
        return f"{{ {split} {_convert('evens', even, dtype)} {_convert('odds', odd, dtype)} }}"
    return f"shl.b32 {even}, {source}, 8; {_move_bits(even, even, dtype)} {_move_bits(source, odd, dtype)}"


def widen_in_order(source: str, low: str, high: str, dtype: Any, by_instruction: bool) -> str:
    """Like `widen`, into the first two numbers and the last two."""
    if by_instruction:
        split = f".reg .b16 first, second; mov.b32 {{first, second}}, {source};"
        return f"{{ {split} {_convert('first', low, dtype)} {_convert('second', high, dtype)} }}"
    spread = f"prmt.b32 {low}, {source}, 0, 0x1100; prmt.b32 {high}, {source}, 0, 0x3322;"
    return f"{spread} {_move_bits(low, low, dtype)} {_move_bits(high, high, dtype)}"


def _convert(pair: str, target: str, dtype: Any) -> str:
    """Needs compute capability 8.9."""
    to_half = f"cvt.rn.f16x2.e4m3x2 {target}, {pair};"
    if dtype == jnp.float16:
        return to_half
    return f"""{to_half} {{ .reg .b16 h<2>; .reg .f32 f<2>; mov.b32 {{h0, h1}}, {target};
        cvt.f32.f16 f0, h0; cvt.f32.f16 f1, h1; cvt.rn.bf16x2.f32 {target}, f1, f0; }}"""


def _move_bits(source: str, target: str, dtype: Any) -> str:
    """Widens the odd bytes: moves their fields into place, and multiplies to correct the exponent's bias.

    NaN comes out as 480, just above the largest number, 448. It alone overflows in a second product, and zero
    times that infinity makes it NaN again.
    """
    info, fma = jnp.finfo(dtype), f"fma.rn.{'bf16' if dtype == jnp.bfloat16 else 'f16'}x2"
    rebias, overflow = 2.0 ** (info.maxexp - 8), 1.125 * 2.0 ** (info.maxexp - 9)
    return f"""{{ .reg .b32 size, sign, factor, zero, probe; mov.b32 zero, 0x80008000;
        and.b32 size, {source}, 0x7f007f00; and.b32 sign, {source}, 0x80008000;
        shr.u32 size, size, {info.nexp - 4}; or.b32 {target}, size, sign;
        mov.b32 factor, {_twice(rebias, dtype)}; {fma} {target}, {target}, factor, zero;
        mov.b32 factor, {_twice(overflow, dtype)}; {fma} probe, {target}, factor, zero;
        {fma} {target}, probe, zero, {target}; }}"""


def _twice(value: float, dtype: Any) -> str:
    return hex(np.full(2, value, dtype).view(np.uint32).item())
