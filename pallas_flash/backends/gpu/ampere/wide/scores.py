"""The first pass for heads above 256: P and dS go to the workspace.

A block is one warpgroup with 128 keys. Keys and queries come 64 columns at a time, one panel ahead.
Several blocks on a multiprocessor hide each other's waits.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.ampere import grid
from pallas_flash.backends.gpu.common.passes.backward_pass import Head, KeyBlock, Outputs, Share, count_terms
from pallas_flash.backends.gpu.common.scheduler import Job
from pallas_flash.backends.gpu.common.two_pass.chunks import Chunk, ChunkKernel
from pallas_flash.backends.gpu.ptx import cp_async, mma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref
from pallas_flash.backends.gpu.ptx.cp_async import BlockBarrier
from pallas_flash.backends.gpu.ptx.shared import PANEL, Buffer


class Scratch(NamedTuple):
    keys: Buffer  # A panel of keys or of values.
    queries: Buffer  # The same panel of queries or of dO.
    terms: Ref
    tile: Buffer  # dS or P, on its way out.
    barrier: BlockBarrier


def run(chunk: Chunk, outputs: Outputs) -> Outputs:
    tiles, dtype, jobs = chunk.tiles, chunk.problem.key.dtype, chunk.schedule
    shared = Scratch(
        Buffer.declare(2, tiles.block_kv, PANEL, dtype),
        Buffer.declare(2, tiles.block_q, PANEL, dtype),
        plgpu.SMEM((count_terms(chunk.problem) * tiles.block_q,), jnp.int32),
        Buffer.declare(1, TILE_ROWS, tiles.block_q, dtype),
        BlockBarrier.declare(1),
    )
    size: Any = {"blocks": grid.count_blocks(jobs), "warpgroups": 1}
    return _Kernel.start(chunk, outputs, shared, jobs, name="flash_backward_scores_mma", **size)


class _Kernel(ChunkKernel[Scratch, Any]):
    def run(self) -> None:
        grid.run(self.differentiate, self.jobs, self.shared.barrier)

    def differentiate(self, job: Job) -> None:
        keys = self.key_block(job)
        self.for_each_step(keys, lambda head, step, *_: self.visit(keys, head, step), jnp.int32(0), None)

    def visit(self, keys: KeyBlock, head: Head, step: Array) -> None:
        block, is_listed_partial = head.walk.step(step)
        starts = range(0, self.tiles.block_kv, TILE_ROWS)
        for start, products, d_weights in zip(starts, *self.multiply(keys, head, block), strict=True):
            share = Share(start, 0, self.tiles.block_q)
            located = self.locate(keys, head.rules, block, is_listed_partial, share)
            weights, d_scores = self.score_gradient(
                head.rules,
                located,
                self.shared.terms,
                share,
                products,
                functools.partial(jnp.asarray, d_weights),
            )
            for tile, ref in zip((d_scores, weights), self.outputs.workspace, strict=True):
                corner = keys.key_start + start, block * self.tiles.block_q
                cp_async.store_tile(
                    tile, self.shared.tile[0], self.stored(ref, head.rules.band, head.row, *corner)
                )

    def multiply(self, keys: KeyBlock, head: Head, block: Array) -> list[list[Array]]:
        """The tiles of Sᵀ = K Qᵀ, and those of dPᵀ = V dOᵀ."""
        inputs, shared, band = self.inputs, self.shared, head.rules.band
        pairs, sizes = (
            [(inputs.key, inputs.query), (inputs.value, inputs.d_output)],
            (self.head_size, self.value_size),
        )
        panels = [(which, column) for which, size in enumerate(sizes) for column in range(0, size, PANEL)]

        def load(number: int) -> None:
            which, column = panels[number]
            left, right = (
                self.key_tokens(pairs[which][0], keys),
                self.query_tokens(pairs[which][1], keys, head, block),
            )
            cp_async.load(left._replace(column=column), band.key_limit, shared.keys[number % 2])
            cp_async.load(right._replace(column=column), band.query_limit, shared.queries[number % 2])
            cp_async.commit()

        shared.barrier.sync()  # The last step's panels and terms are used up.
        cp_async.load_flat(inputs.terms.at[head.row, block], shared.terms)
        load(0)
        totals: list[Any] = [None, None]
        for number, (which, column) in enumerate(panels):
            cp_async.wait()
            shared.barrier.sync()  # This panel has arrived, and the one before is used up.
            if number + 1 < len(panels):
                load(number + 1)
            count = min(sizes[which] - column, PANEL)
            left, right = (x[number % 2].columns(0, count) for x in (shared.keys, shared.queries))
            lefts = [left.rows(start, TILE_ROWS) for start in range(0, left.num_rows, TILE_ROWS)]
            totals[which] = mma.dot_each(lefts, right.T, totals[which])
        return totals
