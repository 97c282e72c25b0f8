"""A tile of 128 rows as two of the 64-row tiles that the shared code works on.

From tensor memory, a warp gets 32 neighbouring rows, as two strips of 16 in the usual layout. The first
strips of the four warps make one half and the second strips the other, so no register moves.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.blackwell.tiles import LANES
from pallas_flash.backends.gpu.common.tile import RegisterTile
from pallas_flash.backends.gpu.ptx.assembly import PER_ROW, TILE, TILE_ROWS, first_element, with_twin
from pallas_flash.backends.gpu.ptx.barriers import WARPS
from pallas_flash.core.tile import Positions

WHOLE = plgpu.Layout.TCGEN05
HALVES = range(2)
_STRIP = 16
_STRIPS_ABOVE = 0b110000  # The bits of a half's row that count the rows of earlier warps.


@dataclasses.dataclass(frozen=True)
class HalfTile(RegisterTile):
    """Its starts are those of the whole tile."""

    half: int = 0
    row_span = LANES

    def positions(self) -> tuple[Positions, Positions]:
        queries, keys = super().positions()
        if self.transposed:
            return queries, _interleaved(keys, self.half)
        return _interleaved(queries, self.half), keys


def _interleaved_twin(rows: Positions, half: int) -> Positions:
    return Positions(rows.origin + half * _STRIP, rows.offsets + (rows.offsets & _STRIPS_ABOVE))


@with_twin(_interleaved_twin)
def _interleaved(rows: Positions, half: int) -> Positions:
    return rows._replace(origin=rows.origin + half * _STRIP + (first_element()[0] & _STRIPS_ABOVE))


def _split_twin(whole: Array) -> list[Array]:
    strips = whole.reshape(WARPS, 2, _STRIP, -1)
    return [strips[:, half].reshape(TILE_ROWS, -1) for half in HALVES]


@with_twin(_split_twin)
def split(whole: Array) -> list[Array]:
    like = plgpu.ShapeDtypeStruct((TILE_ROWS, whole.shape[1]), whole.dtype, layout=TILE)

    def relabel(_: Any, array: mosaic.FragmentedArray) -> list[mosaic.FragmentedArray]:
        by_strip = array.registers.reshape(-1, 2, 2)  # Groups of 8 columns, strips, and a thread's two rows.
        return [_array(by_strip[:, half], like, array.is_signed) for half in HALVES]

    return plgpu.inline_mgpu(arg_types=[WHOLE], return_type=[like, like])(relabel)(whole)


def _join_twin(halves: Sequence[Array]) -> Array:
    strips = jnp.stack([half.reshape(WARPS, _STRIP, -1) for half in halves], axis=1)
    return strips.reshape(LANES, *halves[0].shape[1:])


@with_twin(_join_twin)
def join(halves: Sequence[Array]) -> Array:
    """Of two tiles, or of two vectors with one value for each row."""
    given, layout = (TILE, WHOLE) if halves[0].ndim == 2 else (PER_ROW, WHOLE.reduce(1))
    like = plgpu.ShapeDtypeStruct((LANES, *halves[0].shape[1:]), halves[0].dtype, layout=layout)

    def relabel(_: Any, *arrays: mosaic.FragmentedArray) -> mosaic.FragmentedArray:
        by_strip = np.stack([array.registers.reshape(-1, 2) for array in arrays], axis=1)
        return _array(by_strip, like, arrays[0].is_signed)

    laid_out = (plgpu.layout_cast(half, given) for half in halves)
    return plgpu.inline_mgpu(arg_types=[given, given], return_type=like)(relabel)(*laid_out)


def _array(registers: np.ndarray, like: Any, is_signed: bool | None) -> mosaic.FragmentedArray:
    layout = like.layout.to_mgpu()
    shaped = registers.reshape(layout.registers_shape(like.shape))
    return mosaic.FragmentedArray(_registers=shaped, _layout=layout, _is_signed=is_signed)
