"""The loads and matmuls of an operand's gradient."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from pallas_flash.backends.gpu.common.passes.backward_pass import Given
from pallas_flash.backends.gpu.common.passes.operand_pass import Factors, OperandKernel, Step
from pallas_flash.backends.gpu.ptx import copies, wgmma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.barriers import Barriers, Pipeline
from pallas_flash.backends.gpu.ptx.launch import specialize, warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import Buffer
from pallas_flash.core.config import Target

# By the largest head size: the queries and keys of a block, and the stages.
_TILES = {64: (128, 96, 8), 128: (128, 96, 4), 256: (128, 64, 2), 512: (64, 32, 2)}


class Scratch(NamedTuple):
    """Each item of the pipeline holds the factors of one matmul."""

    left: Buffer
    right: Buffer
    pipeline: Pipeline
    landing: Barriers


def operand_gradient(given: Given, index: int, target: Target) -> Array:
    width = max(given.problem.head_sizes)
    block_q, block_kv, stages = next(tiles for size, tiles in _TILES.items() if width <= size)
    warpgroups = block_q // TILE_ROWS
    scratch = Scratch(
        Buffer.declare(stages, block_q, width, given.d_output.dtype),
        Buffer.declare(stages, block_kv, width, given.d_output.dtype),
        Pipeline.declare(stages, readers=warpgroups, copies=2),
        Barriers.declare(1, from_loader=1),
    )
    block = block_q, block_kv
    return _Kernel.differentiate(given, index, block, scratch, warpgroups + 1, target.multiprocessors)


class _Kernel(OperandKernel[Scratch]):
    def run(self) -> None:
        def load(ticket: Array, item: Array) -> Array:
            return self.sum_over_steps(ticket, item, self.load, None)[0]

        specialize(self.block_q // TILE_ROWS, super().run, lambda: self.for_each_ticket(load))

    def load(self, step: Step, _: None) -> None:
        lefts, rights, pipeline, landing = self.shared
        for item, left, left_length, right, right_length, size in self.factors(step):
            slot = pipeline.acquire(item)
            for source, length, buffer in ((left, left_length, lefts), (right, right_length, rights)):
                copies.load_within(
                    source, length, buffer[slot].columns(0, size), pipeline.ready, item, landing
                )

    def multiply(self, factors: Factors) -> Callable[[int], Array]:
        lefts, rights, pipeline, _ = self.shared
        slot = pipeline.wait(factors.item)
        left = lefts[slot].rows(warpgroup_index() * TILE_ROWS, TILE_ROWS).columns(0, factors.size)
        pending = wgmma.start(left, rights[slot].columns(0, factors.size).T)

        def finish(later: int) -> Array:
            product = wgmma.finish(pending, later)
            pipeline.release(factors.item)
            return product

        return finish
