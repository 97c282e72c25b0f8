"""The loads and matmuls of the second pass. A warpgroup sums 64 rows of a gradient, in up to 256 columns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.gpu.common.passes.backward_pass import Outputs
from pallas_flash.backends.gpu.common.scheduler import Job, Queue
from pallas_flash.backends.gpu.common.tile import zeros
from pallas_flash.backends.gpu.common.two_pass.chunks import Chunk
from pallas_flash.backends.gpu.common.two_pass.products import ROWS, Factors, Gradient, ProductKernel
from pallas_flash.backends.gpu.ptx import copies, wgmma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.barriers import Barriers, Pipeline
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.launch import specialize, warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import Buffer
from pallas_flash.core.tile import Index

_WARPGROUPS, _MOST_COLUMNS = ROWS // TILE_ROWS, 256
_STAGES = 4
_LEAVING = 128  # The columns of a sum for which shared memory has room beside the stages.


class Scratch(NamedTuple):
    left: Buffer  # A tile for each warpgroup, one below the other.
    right: Buffer
    sums: Buffer  # Each warpgroup's, on its way out.
    pipeline: Pipeline
    landing: Barriers
    queue: Queue


def run(gradient: Gradient, chunk: Chunk, outputs: Outputs) -> Outputs:
    width, dtype = gradient.width(_MOST_COLUMNS), chunk.problem.key.dtype
    shared = Scratch(
        Buffer.declare(_STAGES, ROWS, TILE_ROWS, dtype),
        Buffer.declare(_STAGES, TILE_ROWS, width, dtype),
        Buffer.declare(_WARPGROUPS, TILE_ROWS, min(_LEAVING, width), dtype),
        Pipeline.declare(_STAGES, readers=_WARPGROUPS, copies=_WARPGROUPS + 1),
        Barriers.declare(1, from_loader=1),
        Queue.declare(_WARPGROUPS),
    )
    jobs, own = gradient.plan(chunk, width)
    grid: Any = {"name": f"flash_backward_{gradient.name}", "warpgroups": _WARPGROUPS + 1}
    return _Kernel.start(chunk, outputs, shared, jobs, gradient, width, own=own, **grid)


class _Kernel(ProductKernel[Scratch]):
    def run(self) -> None:
        def load() -> None:
            self.shared.queue.lead(self.jobs, self.outputs.counter, self.load, jnp.int32(0))

        def compute() -> None:
            self.shared.queue.follow(self.jobs, self.multiply, jnp.int32(0))
            copies.wait_for_stores()  # Shared memory must outlive the last store.

        specialize(_WARPGROUPS, compute, load)

    def load(self, job: Job, done: Array) -> Array:
        (job, column), shared, ready = self.split(job), self.shared, self.shared.pipeline.ready

        def visit(factors: Callable[[], Factors], item: Array, _: None) -> None:
            (left, right, length), slot = factors(), shared.pipeline.acquire(item)
            for index, source in enumerate(left):
                copies.load(source, shared.left[slot].rows(index * TILE_ROWS, TILE_ROWS), ready, item)
            source = right._replace(column=column)
            copies.load_within(source, length, shared.right[slot], ready, item, shared.landing)

        return self.gradient.for_each_step(self, job, visit, done, None)[0]

    def multiply(self, job: Job, done: Array) -> Array:
        (job, column), shared, row = self.split(job), self.shared, warpgroup_index() * TILE_ROWS

        def visit(_: Any, item: Array, total: Array) -> Array:
            slot = shared.pipeline.wait(item)
            left, right = shared.left[slot].rows(row, TILE_ROWS), shared.right[slot].columns(0, self.width)
            total = wgmma.finish(wgmma.start(left.T if self.gradient.is_transposed else left, right, total))
            shared.pipeline.release(item)
            return total

        done, total = self.gradient.for_each_step(self, job, visit, done, zeros(self.width))
        self.store(*self.gradient.conclude(self, job, row, total), column)
        return done

    def store(self, gradient: Array, target: Tokens, column: Index) -> None:
        if target.ref.dtype == jnp.float32:
            return self.store_directly(gradient, target, column)
        through = self.shared.sums[warpgroup_index()]
        for start in range(0, self.width, through.num_columns):
            count = min(through.num_columns, self.width - start)
            piece = lax.slice(gradient, (0, start), (TILE_ROWS, start + count))
            copies.wait_for_stores()  # The piece before has left.
            copies.store_tiles([piece], [through.columns(0, count)], [target._replace(column=column + start)])
