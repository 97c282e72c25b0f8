"""What one warp with few registers can do to a strip of a transposed sum, `[32 columns, tokens]`.

The strip is two warps' parts of a tile, in the order of `sums`.
"""

import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.ptx import direct
from pallas_flash.backends.gpu.ptx.assembly import INT, ONE_LANE, Ref, ptx, with_twin
from pallas_flash.backends.gpu.ptx.copies import Tokens

COLUMNS = 32
_LOCATE = ".reg .b64 at; mad.wide.s32 at, $offset, 1, $strip;"


def _zero_twin(strip: Ref) -> None:
    strip[...] = jnp.zeros(strip.shape, strip.dtype)


@with_twin(_zero_twin)
def zero(strip: Ref) -> None:
    """After a `sums.signal`, other blocks may add to it, by asynchronous copies too."""
    zeros = "{0.0, 0.0, 0.0, 0.0}"
    stores = " ".join(f"st.global.cg.v4.f32 [at + {at}], {zeros};" for at in range(0, 4 * strip.size, 512))
    text = f"{_LOCATE} {stores} fence.proxy.async.global; bar.warp.sync 0xffffffff;"
    ptx(text, strip=strip, offset=_own_lane() * 16)


def _round_twin(strip: Ref, scale: Array | float, target: Tokens, at_once: int) -> None:
    direct.store_tokens(strip[...] * scale, target, target.column, transposed=True)


@with_twin(_round_twin)
def round_to(strip: Ref, scale: Array | float, target: Tokens, at_once: int) -> None:
    """Writes what fits of the scaled strip in 16 bits. The loads of `at_once` tokens are in flight together.

    Each 8 tokens are four matrices of 8 × 8. Row r of matrix m is column `8 (r // 2) + 2 m + r % 2`, so once
    they are transposed, a lane has 8 columns of one token in a row.
    """
    (_, length, heads, size), lane, groups = target.ref.shape, _own_lane(), range(at_once // 8)
    narrow = "bf16x2" if target.ref.dtype == jnp.bfloat16 else "f16x2"
    pair = lambda group, matrix: (f"x{8 * group + 2 * matrix}", f"x{8 * group + 2 * matrix + 1}")

    def load(group: int, matrix: int) -> str:
        return (
            f"ld.global.cg.v2.f32 {{{', '.join(pair(group, matrix))}}}, [at + {512 * group + 128 * matrix}];"
        )

    def transpose(group: int, matrix: int) -> str:
        (a, b), y = pair(group, matrix), f"y{matrix}"
        return f"""mul.f32 {a}, {a}, $scale; mul.f32 {b}, {b}, $scale; cvt.rn.{narrow}.f32 {y}, {b}, {a};
            movmatrix.sync.aligned.m8n8.trans.b16 {y}, {y};"""

    store = f"""setp.lt.s32 p, done, $left; @p st.global.cg.v4.b32 [to], {{y0, y1, y2, y3}};
        add.s64 to, to, {16 * heads * size}; add.s32 done, done, 8;"""
    loads = " ".join(load(group, matrix) for group in groups for matrix in range(4))
    stores = " ".join(" ".join(transpose(group, matrix) for matrix in range(4)) + store for group in groups)
    text = f"""{_LOCATE} .reg .b64 to; .reg .pred p; .reg .f32 x<{at_once}>; .reg .b32 y<4>, done;
        mad.wide.s32 to, $token, {2 * heads * size}, $head; mad.wide.s32 to, $column, 2, to; mov.b32 done, 0;
        again: .pragma "nounroll"; {loads} {stores}
        add.s64 at, at, {64 * at_once}; setp.lt.s32 p, done, {strip.shape[1]}; @p bra.uni again;"""
    ptx(f"{ONE_LANE} cp.async.bulk.prefetch.L2.global [$strip], {4 * strip.size};", strip=strip)
    offset = (lane >> 4) * 64 * strip.shape[1] + (lane >> 2 & 1) * 64 + (lane & 3) * 16 + (lane & 8)
    token, column = target.start + (lane >> 2), target.column + 8 * (lane & 3)
    place = {"token": token, "column": column, "left": jnp.where(column < size, length - token, 0)}
    ptx(text, strip=strip, offset=offset, head=target.all_rows(), scale=jnp.float32(scale), **place)


def _own_lane() -> Array:
    """Read anew each time. What derives from `lane_index` is kept through a loop, and would spill."""
    return ptx("mov.b32 $out, %laneid;", INT)
