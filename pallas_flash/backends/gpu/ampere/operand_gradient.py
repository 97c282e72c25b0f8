"""The loads and matmuls of an operand's gradient.

A block is small and waits for each of its loads. Several fit a multiprocessor and hide each other's waits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from pallas_flash.backends.gpu.common.passes.backward_pass import Given
from pallas_flash.backends.gpu.common.passes.operand_pass import Factors, OperandKernel
from pallas_flash.backends.gpu.ptx import cp_async, mma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.cp_async import BlockBarrier
from pallas_flash.backends.gpu.ptx.shared import Buffer
from pallas_flash.core.config import LARGEST_HEAD, Target

_BLOCKS_PER_MULTIPROCESSOR = 12  # A multiple of however many run at once, which is at most four.


class Scratch(NamedTuple):
    factors: Buffer
    barrier: BlockBarrier


def operand_gradient(given: Given, index: int, target: Target) -> Array:
    width = min(max(given.problem.head_sizes), LARGEST_HEAD)
    scratch = Scratch(Buffer.declare(2, TILE_ROWS, width, given.d_output.dtype), BlockBarrier.declare(1))
    blocks = _BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors
    return _Kernel.differentiate(given, index, (TILE_ROWS, TILE_ROWS), scratch, 1, blocks)


class _Kernel(OperandKernel[Scratch]):
    def multiply(self, factors: Factors) -> Callable[[int], Array]:
        product: Any = None
        for column in range(0, factors.size, LARGEST_HEAD):
            size = min(factors.size - column, LARGEST_HEAD)
            left, right = (self.shared.factors[slot].columns(0, size) for slot in range(2))
            self.shared.barrier.sync()  # The previous factors are used up.
            cp_async.load(factors.left._replace(column=column), factors.left_length, left)
            cp_async.load(factors.right._replace(column=column), factors.right_length, right)
            cp_async.commit()
            cp_async.wait()
            self.shared.barrier.sync()  # These have arrived.
            product = mma.dot(left, right.T, product)
        return lambda _: product
