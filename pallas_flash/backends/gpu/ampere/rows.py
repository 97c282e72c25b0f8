"""The softmax's running sums in one register for each row, where `RegisterRows` takes two."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mosaic
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_flash.backends.gpu.common.tile import RegisterRows, zeros
from pallas_flash.backends.gpu.ptx.assembly import PER_ROW, TILE_ROWS, inline, with_twin


class NarrowRows(RegisterRows):
    """A partial sum is laid out as one value for each row, though each of its four threads has its own."""

    @with_twin(lambda self, tile: tile.sum(1, jnp.float32))
    def partial_sum(self, tile: Array) -> Array:
        pairs = super().partial_sum(tile)
        return inline(_add_neighbours, [pairs], jax.ShapeDtypeStruct((TILE_ROWS,), jnp.float32))

    @with_twin(lambda self, partial: partial)
    def sum(self, partial: Array) -> Array:
        return self.spread(partial, zeros(8)).sum(1) / 2  # Each thread's value fills two of the 8 columns.

    def spread(self, row_values: Array, like: Array) -> Array:
        return row_values if like.ndim == 1 else super().spread(row_values, like)


def _add_neighbours(_: Any, tile: mosaic.FragmentedArray) -> mosaic.FragmentedArray:
    """Not through `ptx`, which would pin these additions among the matmuls and change what spills."""
    layout = PER_ROW.to_mgpu()
    registers = np.empty(layout.registers_shape((TILE_ROWS,)), object)
    for place, pair in zip(np.ndindex(registers.shape), tile.registers.flat, strict=True):
        total = arith.addf(*(vector.extract(pair, [], [i]) for i in (0, 1)))
        registers[place] = vector.broadcast(ir.VectorType.get((1,), total.type), total)
    return mosaic.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)
