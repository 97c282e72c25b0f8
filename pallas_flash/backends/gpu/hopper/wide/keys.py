"""The first pass for heads of 136 to 256: dK and dV stay in registers, and dS goes to the workspace.

A job has 64 keys, and each of its two sums fills most of a warpgroup's registers. The first warpgroup has the
scores and one sum. It hands its tiles to the second, which stores dS and has the other sum. That one runs a
step behind, so that its matmul overlaps the first's exponentials.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.passes.backward_pass import (
    Head,
    KeyBlock,
    Outputs,
    Scaling,
    Share,
    count_terms,
)
from pallas_flash.backends.gpu.common.scheduler import Job, Queue
from pallas_flash.backends.gpu.common.tile import zeros
from pallas_flash.backends.gpu.common.two_pass.chunks import Chunk, ChunkKernel
from pallas_flash.backends.gpu.hopper.backward import loader
from pallas_flash.backends.gpu.hopper.tiles import BackwardTiles
from pallas_flash.backends.gpu.ptx import copies, direct, wgmma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, warp_index
from pallas_flash.backends.gpu.ptx.barriers import Barriers, Pipeline
from pallas_flash.backends.gpu.ptx.launch import specialize, warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import Buffer

_WARPGROUPS = 2


class Scratch(NamedTuple):
    keys: Buffer  # dK and dV leave through the slots that held the keys and values.
    values: Buffer
    queries: Buffer
    d_outputs: Buffer
    terms: Ref
    d_scores: Buffer
    weights: Buffer | None  # If the second warpgroup has dV.
    key_pipeline: Pipeline
    query_pipeline: Pipeline  # Each of these two is released by the warpgroup whose sum reads it.
    d_output_pipeline: Pipeline
    exchange: Pipeline  # Of dS and P.
    finished: Barriers  # The first warpgroup is done with a job's keys and values.
    landing: Barriers
    queue: Queue


def scratch(tiles: BackwardTiles, head_size: int, value_size: int, dtype: Any, num_terms: int) -> Scratch:
    """The second warpgroup has dK only with a third stage: it would hold on to the queries for too long."""
    exchanged = Buffer.declare(tiles.exchange_stages, TILE_ROWS, tiles.block_q, dtype)
    return Scratch(
        Buffer.declare(tiles.key_stages, TILE_ROWS, head_size, dtype),
        Buffer.declare(tiles.key_stages, TILE_ROWS, value_size, dtype),
        Buffer.declare(tiles.stages, tiles.block_q, head_size, dtype),
        Buffer.declare(tiles.stages, tiles.block_q, value_size, dtype),
        plgpu.SMEM((tiles.stages * num_terms * tiles.block_q,), jnp.int32),
        exchanged,
        exchanged if tiles.stages == 2 else None,
        Pipeline.declare(tiles.key_stages, readers=_WARPGROUPS, copies=2),
        Pipeline.declare(tiles.stages, readers=1, copies=2),
        Pipeline.declare(tiles.stages, readers=1),
        Pipeline(*(Barriers.declare(tiles.exchange_stages, from_warpgroups=1) for _ in range(2))),
        Barriers.declare(tiles.key_stages, from_warpgroups=1),
        Barriers.declare(1, from_loader=1),
        Queue.declare(_WARPGROUPS),
    )


def run(chunk: Chunk, outputs: Outputs) -> Outputs:
    problem = chunk.problem
    shared = scratch(chunk.tiles, *problem.head_sizes, problem.key.dtype, count_terms(problem))
    grid: Any = {"name": "flash_backward_keys", "warpgroups": _WARPGROUPS + 1}
    return _Kernel.start(chunk, outputs, shared, chunk.schedule, **grid)


class _Sum(NamedTuple):
    """dK += dSᵀ Q, or dV += Pᵀ dO."""

    size: int
    left: Buffer | None  # Where the second warpgroup finds its left factor.
    right: Buffer
    pipeline: Pipeline  # Of the right factor.
    scale: Callable[[Scaling, Array], Array]
    through: Buffer
    output: Ref

    def start(self, left: Any, item: Array, total: Array) -> wgmma.Pending:
        return wgmma.start(left, self.right[self.pipeline.ready.slot(item)].columns(0, self.size), total)


class _Kernel(ChunkKernel[Scratch, BackwardTiles]):
    def run(self) -> None:
        def compute() -> None:
            for index, work in enumerate((self.score_and_sum, self.store_and_sum)):

                @pl.when(warpgroup_index() == index)
                def _(work: Any = work) -> None:
                    self.shared.queue.follow(self.jobs, work, jnp.int32(0))

        specialize(_WARPGROUPS, compute, lambda: loader.run(self, self.jobs))

    @property
    def sums(self) -> tuple[_Sum, _Sum]:
        """That of the first warpgroup, and that of the second."""
        shared, outputs = self.shared, self.outputs
        key_factors = shared.d_scores, shared.queries, shared.query_pipeline
        value_factors = shared.weights, shared.d_outputs, shared.d_output_pipeline
        d_key = _Sum(self.head_size, *key_factors, Scaling.d_key, shared.keys, outputs.d_key)
        d_value = _Sum(self.value_size, *value_factors, Scaling.d_value, shared.values, outputs.d_value)
        return (d_value, d_key) if shared.weights is None else (d_key, d_value)

    def score_and_sum(self, job: Job, done: Array) -> Array:
        tile, shared, own, share = self.key_block(job), self.shared, self.sums[0], Share(0, 0, TILE_ROWS)
        slot = shared.key_pipeline.wait(job.number)
        held = shared.keys[slot].columns(0, self.head_size), shared.values[slot].columns(0, self.value_size)
        keys, values = (x.read() if self.tiles.resident else x for x in held)

        def hand_over_before(item: Array) -> None:
            pl.when(item > done)(lambda: shared.exchange.ready.publish(item - 1))

        def visit(head: Head, step: Array, item: Array, total: Array) -> Array:
            slot = shared.query_pipeline.wait(item)
            products = wgmma.start(keys, shared.queries[slot].columns(0, self.head_size).T)  # Sᵀ = K Qᵀ
            d_outputs = shared.d_outputs[shared.d_output_pipeline.wait(item)].columns(0, self.value_size)
            d_weights = wgmma.start(values, d_outputs.T)  # dPᵀ = V dOᵀ
            hand_over_before(item)
            weights, d_scores = self.score_gradient(
                head.rules,
                self.locate(tile, head.rules, *head.walk.step(step), share),
                self.terms_in(shared.terms, slot),
                share,
                wgmma.finish(products, later=1),
                lambda: wgmma.finish(d_weights),
            )
            pending = own.start(weights if shared.weights is None else d_scores, item, total)
            self.write_tiles(item, d_scores, weights)
            total = wgmma.finish(pending)
            own.pipeline.release(item)
            return total

        now_done, total = self.for_each_step(tile, visit, done, zeros(own.size))
        hand_over_before(now_done)
        shared.finished.arrive(job.number)
        self.conclude(tile, own, total)
        return now_done

    def write_tiles(self, item: Array, d_scores: Array, weights: Array) -> None:
        slot = self.shared.exchange.acquire(item)
        self.shared.d_scores[slot].write(d_scores)
        if self.shared.weights is not None:
            self.shared.weights[slot].write(weights)

    def store_and_sum(self, job: Job, done: Array) -> Array:
        """A step's tiles show that the first warpgroup is done with its queries and dO."""
        tile, shared, own = self.key_block(job), self.shared, self.sums[1]
        shared.key_pipeline.wait(job.number)

        def visit(head: Head, step: Array, item: Array, total: Array) -> Array:
            corner = tile.key_start, head.walk.step(step)[0] * self.tiles.block_q
            target = self.stored(self.outputs.workspace.d_scores, head.rules.band, head.row, *corner)
            own.pipeline.wait(item)
            slot = shared.exchange.wait(item)
            assert own.left is not None
            pending = own.start(own.left[slot], item, total)
            pl.when(warp_index() == 0)(lambda: copies.store(shared.d_scores[slot], target))
            total = wgmma.finish(pending)
            own.pipeline.release(item)
            copies.wait_for_stores()  # dS has left its slot.
            shared.exchange.release(item)
            return total

        done, total = self.for_each_step(tile, visit, done, zeros(own.size))
        shared.finished.wait(job.number)
        self.conclude(tile, own, total)
        return done

    def conclude(self, tile: KeyBlock, own: _Sum, total: Array) -> None:
        gradient, target = own.scale(self.scaling(tile), total), tile.tokens(own.output, 0)
        if self.inputs.descales is None:
            through = own.through[self.shared.key_pipeline.ready.slot(tile.job.number)].columns(0, own.size)
            copies.store_tiles([gradient], [through], [target])
            copies.wait_for_stores()  # The slot holds the sum until the store has read it.
        else:
            direct.store_tokens(gradient, target)
        self.shared.key_pipeline.release(tile.job.number)
