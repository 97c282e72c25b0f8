"""The first pass for heads above 256, which leave no registers for dK or dV. P and dS go to the workspace.

Each warpgroup owns 64 of a job's keys. Neither they nor the queries fit shared memory, so all come in panels.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.passes.backward_pass import Head, Outputs, Share, count_terms
from pallas_flash.backends.gpu.common.scheduler import Job, Queue
from pallas_flash.backends.gpu.common.two_pass.chunks import Chunk, ChunkKernel
from pallas_flash.backends.gpu.hopper.backward.steps import WARPGROUPS
from pallas_flash.backends.gpu.hopper.tiles import BackwardTiles
from pallas_flash.backends.gpu.hopper.wide import panels
from pallas_flash.backends.gpu.ptx import copies
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref
from pallas_flash.backends.gpu.ptx.barriers import Pipeline
from pallas_flash.backends.gpu.ptx.launch import specialize, warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import PANEL, Buffer


class Scratch(NamedTuple):
    keys: Buffer  # A panel of keys or of values.
    queries: Buffer  # The same panel of queries or of dO.
    terms: Ref
    tiles: Buffer  # Each warpgroup's dS and P, on their way out.
    pipeline: Pipeline
    term_pipeline: Pipeline
    queue: Queue


def _scratch(tiles: BackwardTiles, dtype: Any, num_terms: int) -> Scratch:
    return Scratch(
        Buffer.declare(tiles.stages, tiles.block_kv, PANEL, dtype),
        Buffer.declare(tiles.stages, tiles.block_q, PANEL, dtype),
        plgpu.SMEM((num_terms * tiles.block_q,), jnp.int32),
        Buffer.declare(2 * WARPGROUPS, TILE_ROWS, tiles.block_q, dtype),
        Pipeline.declare(tiles.stages, readers=WARPGROUPS, copies=2),
        Pipeline.declare(1, readers=WARPGROUPS),
        Queue.declare(WARPGROUPS),
    )


def run(chunk: Chunk, outputs: Outputs) -> Outputs:
    shared = _scratch(chunk.tiles, chunk.problem.key.dtype, count_terms(chunk.problem))
    grid: Any = {"name": "flash_backward_scores", "warpgroups": WARPGROUPS + 1}
    return _Kernel.start(chunk, outputs, shared, chunk.schedule, **grid)


class _Kernel(ChunkKernel[Scratch, BackwardTiles]):
    def run(self) -> None:
        def load() -> None:
            self.shared.queue.lead(self.jobs, self.outputs.counter, self.load, jnp.int32(0))

        def compute() -> None:
            self.shared.queue.follow(self.jobs, self.differentiate, jnp.int32(0))
            copies.wait_for_stores()  # Shared memory must outlive the last store.

        specialize(WARPGROUPS, compute, load)

    def first_panels(self, item: Array) -> tuple[Array, Array]:
        """The items with which a step's two products begin."""
        of_keys, of_values = (len(panels.starts(size)) for size in (self.head_size, self.value_size))
        return item * (of_keys + of_values), item * (of_keys + of_values) + of_keys

    def load(self, job: Job, done: Array) -> Array:
        tile, inputs, shared, pipeline = self.key_block(job), self.inputs, self.shared, self.shared.pipeline

        def visit(head: Head, step: Array, item: Array, _: None) -> None:
            block, pairs = (
                head.walk.step(step)[0],
                [(inputs.key, inputs.query), (inputs.value, inputs.d_output)],
            )
            for first, (left, right) in zip(self.first_panels(item), pairs, strict=True):
                sources = self.key_tokens(left, tile), self.query_tokens(right, tile, head, block)
                for number, column in enumerate(panels.starts(left.shape[-1])):
                    slot = pipeline.acquire(first + number)
                    for source, buffer in zip(sources, (shared.keys, shared.queries), strict=True):
                        copies.load(
                            source._replace(column=column), buffer[slot], pipeline.ready, first + number
                        )
            shared.term_pipeline.acquire(item)
            copies.load_flat(inputs.terms.at[head.row, block], shared.terms, shared.term_pipeline.ready, item)

        return self.for_each_step(tile, visit, done, None)[0]

    def differentiate(self, job: Job, done: Array) -> Array:
        tile, shared, index = self.key_block(job), self.shared, warpgroup_index()
        share = Share(index * TILE_ROWS, 0, self.tiles.block_q)
        factors = lambda slot, _: (shared.keys[slot].rows(share.first_key, TILE_ROWS), shared.queries[slot])

        def visit(head: Head, step: Array, item: Array, _: None) -> None:
            (block, is_listed_partial), first = head.walk.step(step), self.first_panels(item)
            products = panels.multiply(shared.pipeline, first[0], self.head_size, factors)  # Sᵀ = K Qᵀ
            d_weights = panels.multiply(shared.pipeline, first[1], self.value_size, factors)  # dPᵀ = V dOᵀ
            located = self.locate(tile, head.rules, block, is_listed_partial, share)
            shared.term_pipeline.wait(item)
            weights, d_scores = self.score_gradient(
                head.rules, located, shared.terms, share, products, lambda: d_weights
            )
            corner = tile.key_start + share.first_key, block * self.tiles.block_q
            targets = [self.stored(x, head.rules.band, head.row, *corner) for x in self.outputs.workspace]
            copies.wait_for_stores()  # The last step's tiles have left.
            through = [shared.tiles[2 * index + number] for number in range(2)]
            copies.store_tiles([d_scores, weights], through, targets)
            shared.term_pipeline.release(item)

        return self.for_each_step(tile, visit, done, None)[0]
