"""Adding a tile to any places of an array in global memory.

A thread first sums the neighbours in a row that share a place. Sums of floats depend on their order and sums
of integers do not. So to repeat its bits, a sum takes two passes: the first finds the largest term of each
place, and the second adds the terms as 64-bit multiples of 2⁻³⁰ of that.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.gpu.common.float32.rounding import descale_for
from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.ptx.assembly import Ref, ptx, row_of, with_twin

_BITS = 30
_MOST_COPIED = 1 << 20  # Entries, of all copies together.

type Add = Callable[[Array, Array, Ref, Ref], None]  # Takes a tile, its places, the target and its gains.


def total(run: Callable[[Add, Array, Array | None], Array], size: int, writers: int, exact: bool) -> Array:
    """`run(add, zeros, gains)` launches a kernel, whose `writers` each add to one row of the zeros.

    Writers that share no row do not wait for each other's additions.
    """
    copies = min(max(_MOST_COPIED // size, 1), writers)
    if not exact:
        return run(add_floats, jnp.zeros((copies, size), jnp.float32), None).sum(0)
    bits = run(raise_magnitudes, jnp.zeros((copies, size), jnp.int32), None).max(0)
    largest = lax.bitcast_convert_type(bits, jnp.float32)
    descale = descale_for(largest, _BITS)
    words = run(add_integers, jnp.zeros((copies, 2 * size), jnp.int32), 1 / descale)
    low, high = words[:, ::2], words[:, 1::2]
    sums = (high - (low >> 31)).astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)
    return jnp.where(jnp.isfinite(largest), sums.sum(0) * descale, jnp.nan)


def _add_floats_twin(tile: Array, places: Array, target: Ref, _: None) -> None:
    target[...] = target[...].at[places].add(tile)


@with_twin(_add_floats_twin)
def add_floats(tile: Array, places: Array, target: Ref, _: None) -> None:
    _for_each_run("@ends red.relaxed.gpu.global.add.f32 [at], run;", 4, tile, places, target)


def _raise_magnitudes_twin(tile: Array, places: Array, target: Ref, _: None) -> None:
    target[...] = target[...].at[places].max(lax.bitcast_convert_type(tile, jnp.int32) & 0x7FFFFFFF)


@with_twin(_raise_magnitudes_twin)
def raise_magnitudes(tile: Array, places: Array, target: Ref, _: None) -> None:
    """Keeps the bits of the largest magnitude. Those of a NaN are larger than any number's."""
    text = (
        "mov.b32 bits, run; and.b32 bits, bits, 0x7fffffff; @ends red.relaxed.gpu.global.max.s32 [at], bits;"
    )
    _for_each_run(text, 4, tile, places, target)


def _add_integers_twin(tile: Array, places: Array, target: Ref, gains: Ref) -> None:
    terms, words = jnp.round(tile * gains[...][places]).astype(jnp.int32), target[...].reshape(-1, 2)
    small, large = (jnp.zeros(len(words), jnp.int32).at[places].add(x) for x in (terms & 0xFFFF, terms >> 16))
    low, high = words[:, 0].astype(jnp.uint32), words[:, 1] + (large >> 16)
    for addend in (small, large << 16):
        low += addend.astype(jnp.uint32)
        high += low < addend.astype(jnp.uint32)
    target[...] = jnp.stack([low.astype(jnp.int32), high], -1).ravel()


@with_twin(_add_integers_twin)
def add_integers(tile: Array, places: Array, target: Ref, gains: Ref) -> None:
    """The target has two words for each place."""
    text = "cvt.rni.s64.f32 wide, run; @ends red.relaxed.gpu.global.add.u64 [at], wide;"
    _for_each_run(text, 8, tile * Plane(gains).take(places), places, target)


def _for_each_run(instruction: str, size: int, tile: Array, places: Array, target: Ref) -> Any:
    """`instruction` has the sum so far in `run`, its address in `at`, and in `ends` whether to hand it in."""
    lines = [".reg .pred differs, ends; .reg .f32 run; .reg .b32 bits; .reg .b64 at, wide;"]
    for row in range(2):
        registers = [n for n in range(tile.shape[1] // 2) if row_of(n) == row]
        lines.append(f"mov.f32 run, $tile[{registers[0]}];")
        for this, following in zip(registers, [*registers[1:], None], strict=True):
            other = -1 if following is None else f"$places[{following}]"
            lines.append(
                f"setp.ne.s32 differs, $places[{this}], {other}; setp.neu.and.f32 ends, run, 0.0, differs;"
            )
            lines.append(f"mad.wide.s32 at, $places[{this}], {size}, $target; {instruction}")
            if following is not None:
                lines.append(f"selp.f32 run, 0.0, run, differs; add.f32 run, run, $tile[{following}];")
    ptx("\n".join(lines), tile=tile, places=places, target=target)
