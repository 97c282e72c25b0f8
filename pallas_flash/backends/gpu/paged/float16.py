"""Turning bfloat16 queries into float16 in shared memory, for keys that were FP8.

FP8 widens to float16 in one instruction a pair, and to bfloat16 in four. A row that is too large or too small
for float16 is scaled by a power of two, which its products then take back.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.tile import RegisterRows, rescale_rows
from pallas_flash.backends.gpu.ptx.shared import PANEL, Matrix
from pallas_flash.core.features.scores import Scores
from pallas_flash.core.numerics.softmax import power_of_two
from pallas_flash.core.problem import Rules
from pallas_flash.core.tile import Tile

# A row whose largest number lies between these is not scaled. It is exact down to 2 ** -11 of that number.
_LEAST, _MOST = 2.0**-6, 2.0**15
_NEGLIGIBLE = 2.0**-120


class _Float16(Matrix):
    """Float16 numbers in a buffer of bfloat16."""

    @property
    def dtype(self) -> Any:
        return jnp.dtype(jnp.float16)

    def read(self) -> Array:
        return lax.bitcast_convert_type(Matrix(**vars(self)).read(), jnp.float16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DescaledRules(Rules):
    row_descales: Array

    def scores(self, products: Array, tile: Tile) -> Scores:
        return super().scores(rescale_rows(products, self.row_descales), tile)


def convert(rules: Rules, query: Matrix) -> tuple[Rules, Matrix]:
    """In place. Returns the rules for the new queries' products, and those queries."""
    size, by_row = query.num_columns, RegisterRows()
    panels = [query.columns(start, min(PANEL, size - start)) for start in range(0, size, PANEL)]
    maxima = (by_row.max(jnp.abs(panel.read().astype(jnp.float32))) for panel in panels)
    largest = functools.reduce(jnp.maximum, maxima)
    is_fit = ((largest >= _LEAST) & (largest < _MOST)) | (largest < _NEGLIGIBLE)
    descales = jnp.where(is_fit, 1.0, power_of_two(largest) * 0.25)
    for panel in panels:
        tile = panel.read().astype(jnp.float32)
        narrow = (tile * by_row.spread(1 / descales, tile)).astype(jnp.float16)
        panel.write(lax.bitcast_convert_type(narrow, query.dtype))
    plgpu.commit_smem()  # The matmuls may now read the queries.
    return _DescaledRules(**vars(rules), row_descales=descales), _Float16(**vars(query))
