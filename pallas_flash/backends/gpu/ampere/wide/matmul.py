"""The loads and matmuls of the second pass. A block is one warpgroup, which sums up to 128 columns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.gpu.ampere import grid
from pallas_flash.backends.gpu.common.passes.backward_pass import Outputs
from pallas_flash.backends.gpu.common.scheduler import Job
from pallas_flash.backends.gpu.common.tile import zeros
from pallas_flash.backends.gpu.common.two_pass.chunks import Chunk
from pallas_flash.backends.gpu.common.two_pass.products import ROWS, Factors, Gradient, ProductKernel
from pallas_flash.backends.gpu.ptx import cp_async, mma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.cp_async import BlockBarrier
from pallas_flash.backends.gpu.ptx.shared import Buffer

_MOST_COLUMNS = 128
_STARTS = range(0, ROWS, TILE_ROWS)


class Scratch(NamedTuple):
    left: Buffer  # A step's tiles, one below the other.
    right: Buffer
    barrier: BlockBarrier


def run(gradient: Gradient, chunk: Chunk, outputs: Outputs) -> Outputs:
    width, dtype = gradient.width(_MOST_COLUMNS), chunk.problem.key.dtype
    buffers = Buffer.declare(2, ROWS, TILE_ROWS, dtype), Buffer.declare(2, TILE_ROWS, width, dtype)
    shared, (jobs, own) = Scratch(*buffers, BlockBarrier.declare(1)), gradient.plan(chunk, width)
    size: Any = {"name": f"flash_backward_{gradient.name}_mma", "blocks": grid.count_blocks(jobs)}
    return _Kernel.start(chunk, outputs, shared, jobs, gradient, width, own=own, warpgroups=1, **size)


class _Kernel(ProductKernel[Scratch]):
    def run(self) -> None:
        grid.run(self.sum_steps, self.jobs, self.shared.barrier)

    def sum_steps(self, job: Job) -> None:
        """Each step loads its own factors, and meanwhile multiplies those of the step before."""
        (job, column), shared = self.split(job), self.shared

        def visit(factors: Callable[[], Factors], item: Array, state: Any) -> tuple[Array, list[Array]]:
            (left, right, length), (count, totals) = factors(), state
            self.wait_for_loads()
            for start, source in zip(_STARTS, left, strict=True):
                cp_async.load(source, source.extent, shared.left[item & 1].rows(start, TILE_ROWS))
            cp_async.load(right._replace(column=column), length, shared.right[item & 1])
            cp_async.commit()
            return count + 1, self.multiply_last(count, totals)

        nothing_yet = jnp.int32(0), [zeros(self.width)] * len(_STARTS)
        _, state = self.gradient.for_each_step(self, job, visit, jnp.int32(0), nothing_yet)
        self.wait_for_loads()
        for start, total in zip(_STARTS, self.multiply_last(*state), strict=True):
            self.store_directly(*self.gradient.conclude(self, job, start, total), column)

    def wait_for_loads(self) -> None:
        cp_async.wait()
        self.shared.barrier.sync()  # The last step's factors have arrived, and those before are used up.

    def multiply_last(self, count: Array, totals: list[Array]) -> list[Array]:
        """Of so many steps."""

        def multiply(totals: list[Array]) -> list[Array]:
            left, right = self.shared.left[~count & 1], self.shared.right[~count & 1].columns(0, self.width)
            lefts = [left.rows(start, TILE_ROWS) for start in _STARTS]
            return mma.dot_each([x.T for x in lefts] if self.gradient.is_transposed else lefts, right, totals)

        return lax.cond(count > 0, multiply, lambda totals: totals, totals)
