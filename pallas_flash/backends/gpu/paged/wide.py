"""The paged kernel for wide heads on Hopper, after FlashMLA.

An output of 512 channels does not fit a warpgroup's registers, so two share 64 packed rows and each sums half
of the channels. The first also computes the scores and their softmax, and hands its weights to the second.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.passes.forward_pass import Work
from pallas_flash.backends.gpu.common.scheduler import Queue
from pallas_flash.backends.gpu.common.tile import RegisterRows, masked_scores, rescale_rows, zeros
from pallas_flash.backends.gpu.paged.kernel import widened_dtype
from pallas_flash.backends.gpu.paged.loader import LoadingKernel, Stream, pipeline
from pallas_flash.backends.gpu.ptx import cp_async, wgmma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, keep_wide
from pallas_flash.backends.gpu.ptx.barriers import Pipeline
from pallas_flash.backends.gpu.ptx.shared import Buffer, Matrix, half, put_rows, take_rows
from pallas_flash.core.numerics.softmax import LAZY_SLACK, OnlineSoftmax, Running
from pallas_flash.core.pages import Pages


class Tiles(NamedTuple):
    block_kv: int
    block_q: int = TILE_ROWS
    stages: int = 2
    warpgroups: int = 2


class Scratch(NamedTuple):
    queries: Buffer  # The output leaves through it.
    keys: Buffer
    values: Buffer | None  # A latent cache's are the first channels of its keys.
    weights: Buffer
    factors: Ref  # One for each row: what rescales its output, and after the last block what normalises it.
    query_pipeline: Pipeline
    key_pipeline: Pipeline
    value_pipeline: Pipeline | None
    exchange: Pipeline  # Of the weights and the factors.
    queue: Queue


def scratch(tiles: Tiles, pages: Pages, dtype: Any) -> Scratch:
    (head_size, value_size), is_latent = pages.head_sizes, pages.latent_size is not None
    widened = widened_dtype(pages, dtype)
    return Scratch(
        Buffer.declare(1, TILE_ROWS, max(head_size, value_size), dtype),
        Buffer.declare(tiles.stages, tiles.block_kv, head_size, widened),
        None if is_latent else Buffer.declare(tiles.stages, tiles.block_kv, value_size, widened),
        Buffer.declare(1, TILE_ROWS, tiles.block_kv, widened),
        plgpu.SMEM((TILE_ROWS,), jnp.int32),
        pipeline(1, readers=tiles.warpgroups),
        pipeline(tiles.stages, readers=tiles.warpgroups if is_latent else 1),
        None if is_latent else pipeline(tiles.stages, readers=tiles.warpgroups),
        pipeline(1, readers=1),
        Queue.declare(tiles.warpgroups + 1),
    )


@dataclasses.dataclass(frozen=True)
class Kernel(LoadingKernel):
    """The exchange has an item for each block of keys, and one more for each job."""

    @property
    def is_latent(self) -> bool:
        return self.shared.values is None

    @property
    def values(self) -> Stream:
        return self.keys if self.is_latent else super().values

    def run(self) -> None:
        follow = functools.partial(self.shared.queue.follow, self.jobs, state=jnp.int32(0))
        self.run_beside_loader(lambda: follow(self.score_and_sum), lambda: follow(self.sum_the_rest))

    def channels(self, matrix: Matrix, which: int) -> Matrix:
        return matrix.columns(*half(self.value_size, which))

    def load(self, job: Any, done: Array) -> Array:
        if not self.is_latent:
            return super().load(job, done)
        work = self.plan(job)

        @pl.loop(0, work.walk.count)
        def _(step: Array) -> None:
            self.fill(self.keys, work, self.look_up_step(work, step), done + step)
            cp_async.commit()
            pl.when(step == 0)(lambda: self.load_queries(work))
            if self.is_fp8:
                self.publish_widened(self.keys, done + step)

        return done + work.walk.count

    def score_and_sum(self, job: Any, done: Array) -> Array:
        work, shared, values = self.plan(job), self.shared, self.values
        softmax = OnlineSoftmax(RegisterRows(), work.rules.unbounded, LAZY_SLACK)
        slot = shared.queries[shared.query_pipeline.wait(job.number)]
        work, query = self.match_keys(work, slot.columns(0, self.head_size))

        def visit(step: Array, state: tuple[Running, Array]) -> tuple[Running, Array]:
            item = done + step
            keys = shared.keys[shared.key_pipeline.wait(item)]
            pending = wgmma.start(query, keys.columns(0, self.head_size).T)
            place, products = self.locate(work, step, 0), wgmma.finish(pending)
            if not self.is_latent:
                shared.key_pipeline.release(item)
                values.pipeline.wait(item)
            running, weights, rescale = softmax.update(state[0], masked_scores(work.rules, products, *place))
            weights = keep_wide(weights).astype(values.buffer.ref.dtype)
            output = rescale_rows(state[1], rescale)
            pending = wgmma.start(weights, self.channels(values.block(item), 0), output)
            self.hand_over(item + job.number, rescale, weights)
            output = wgmma.finish(pending)
            values.pipeline.release(item)
            return running, output

        nothing_yet = Running(softmax.rows.max(zeros(8) + jnp.finfo(jnp.float32).min), zeros(8))
        state = nothing_yet, zeros(self.channels(slot, 0).num_columns)
        running, output = lax.fori_loop(0, work.walk.count, visit, state)
        normaliser, finished = self.finish_tile(softmax, running, work, 0)
        self.hand_over(done + work.walk.count + job.number, normaliser, None)
        self.finish(work, output, normaliser, finished, self.channels(slot, 0))
        return done + work.walk.count

    def weights(self, slot: Array) -> Matrix:
        return self.shared.weights[slot].columns(0, self.tiles.block_kv)

    def hand_over(self, item: Array, factors: Array, weights: Array | None) -> None:
        slot = self.shared.exchange.acquire(item)
        put_rows(factors, self.shared.factors)
        if weights is not None:
            self.weights(slot).write(weights)
        self.shared.exchange.ready.publish(item)

    def sum_the_rest(self, job: Any, done: Array) -> Array:
        work, shared, exchange = self.plan(job), self.shared, self.shared.exchange
        through = self.channels(shared.queries[shared.query_pipeline.wait(job.number)], 1)

        def visit(step: Array, output: Array) -> Array:
            values = self.channels(self.values.buffer[self.values.pipeline.wait(done + step)], 1)
            weights = self.weights(exchange.wait(done + step + job.number))
            output = rescale_rows(output, take_rows(shared.factors))
            output = wgmma.finish(wgmma.start(weights, values, output))
            exchange.release(done + step + job.number)
            self.values.pipeline.release(done + step)
            return output

        output = lax.fori_loop(0, work.walk.count, visit, zeros(through.num_columns))
        last = done + work.walk.count + job.number
        exchange.wait(last)  # The queries are used up too, so the output may take their place.
        normaliser = take_rows(shared.factors)
        exchange.release(last)
        self.finish(work, output, normaliser, None, through)
        return done + work.walk.count

    def finish(self, work: Work, output: Array, normaliser: Array, finished: Any, through: Matrix) -> None:
        self.store_output(work, 0, output * RegisterRows().spread(normaliser, output), through)
        if finished is not None:
            self.store_softmax(work, 0, finished)
        self.shared.query_pipeline.release(work.job.number)
