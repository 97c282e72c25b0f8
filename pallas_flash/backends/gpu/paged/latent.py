"""The kernel for wide latent heads on Hopper, after FlashMLA. Values are the first channels of the keys.

An output of 512 channels does not fit a warpgroup's registers, so two share 64 packed rows and each sums half
of the channels. The first also computes the scores and their softmax, and hands its weights to the second.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.passes.forward_pass import Work
from pallas_flash.backends.gpu.common.scheduler import Queue
from pallas_flash.backends.gpu.common.tile import RegisterRows, masked_scores, rescale_rows, zeros
from pallas_flash.backends.gpu.paged import rows
from pallas_flash.backends.gpu.paged.hopper import pipeline, specialize
from pallas_flash.backends.gpu.paged.kernel import PagedKernel
from pallas_flash.backends.gpu.ptx import cp_async, wgmma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, first_element, keep_wide, ptx, with_twin
from pallas_flash.backends.gpu.ptx.barriers import Pipeline
from pallas_flash.backends.gpu.ptx.shared import PANEL, Buffer, Matrix, round_up
from pallas_flash.core.numerics.softmax import LAZY_SLACK, OnlineSoftmax, Running
from pallas_flash.core.pages import Pages

LARGEST_HEAD, LARGEST_VALUES = 576, 512


class Tiles(NamedTuple):
    block_q: int = TILE_ROWS
    block_kv: int = 64
    stages: int = 2
    warpgroups: int = 2


class Scratch(NamedTuple):
    queries: Buffer  # The output leaves through it.
    keys: Buffer
    weights: Buffer
    factors: Ref  # One for each row: what rescales its output, and after the last block what normalises it.
    query_pipeline: Pipeline
    key_pipeline: Pipeline
    exchange: Pipeline  # Of the weights and the factors.
    queue: Queue


def scratch(tiles: Tiles, pages: Pages, dtype: Any) -> Scratch:
    return Scratch(
        Buffer.declare(1, TILE_ROWS, pages.head_sizes[0], dtype),
        Buffer.declare(tiles.stages, tiles.block_kv, pages.head_sizes[0], dtype),
        Buffer.declare(1, TILE_ROWS, tiles.block_kv, dtype),
        plgpu.SMEM((TILE_ROWS,), jnp.int32),
        pipeline(1, readers=tiles.warpgroups),
        pipeline(tiles.stages, readers=tiles.warpgroups),
        pipeline(1, readers=1),
        Queue.declare(tiles.warpgroups + 1),
    )


@dataclasses.dataclass(frozen=True)
class Kernel(PagedKernel):
    """All roles count the blocks that they have had, over all jobs. The exchange has one more item a job."""

    def run(self) -> None:
        queue, start = self.shared.queue, jnp.int32(0)

        def load() -> None:
            queue.lead_together(self.jobs, self.outputs.counter, self.load, start)

        def first() -> None:
            queue.follow(self.jobs, self.score_and_sum, start)

        def second() -> None:
            queue.follow(self.jobs, self.sum_the_rest, start)

        specialize(load, first, second)

    def channels(self, matrix: Matrix, half: int) -> Matrix:
        middle = round_up(self.value_size // 2, PANEL)
        return matrix.columns(middle, self.value_size - middle) if half else matrix.columns(0, middle)

    def load(self, job: Any, done: Array) -> Array:
        work, shared, side = self.plan(job), self.shared, self.pages.sides[0]
        steps, size = work.walk.count, self.tiles.block_kv

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            tokens, item = self.look_up(work, self.key_start(work, step), size), done + step
            source = self.key_rows(side, work, tokens)
            target = shared.keys[shared.key_pipeline.acquire(item)]
            rows.gather(source, target)
            if not self.is_fp8:
                rows.arrive_on_landing(shared.key_pipeline.ready, item)
            cp_async.commit()
            pl.when(step == 0)(lambda: self.load_queries(work))
            if self.is_fp8:
                cp_async.wait()
                self.widen(target, side)
                shared.key_pipeline.ready.publish(item)

        return done + steps

    def load_queries(self, work: Work) -> None:
        pipeline, number = self.shared.query_pipeline, work.job.number
        source = self.query_rows(self.inputs.query, work, 0)
        rows.gather(source, self.shared.queries[pipeline.acquire(number)])
        rows.arrive_on_landing(pipeline.ready, number)

    def score_and_sum(self, job: Any, done: Array) -> Array:
        work, shared = self.plan(job), self.shared
        softmax = OnlineSoftmax(RegisterRows(), work.rules.unbounded, LAZY_SLACK)
        query = shared.queries[shared.query_pipeline.wait(job.number)]

        def visit(step: Array, state: tuple[Running, Array]) -> tuple[Running, Array]:
            keys = shared.keys[shared.key_pipeline.wait(done + step)]
            pending = wgmma.start(query.columns(0, self.head_size), keys.columns(0, self.head_size).T)
            place = self.locate(work, step, 0)
            scores = masked_scores(work.rules, wgmma.finish(pending), *place)
            running, weights, rescale = softmax.update(state[0], scores)
            weights = keep_wide(weights).astype(keys.dtype)
            pending = wgmma.start(weights, self.channels(keys, 0), rescale_rows(state[1], rescale))
            self.hand_over(done + step + job.number, rescale, weights)
            output = wgmma.finish(pending)
            shared.key_pipeline.release(done + step)
            return running, output

        nothing_yet = Running(softmax.rows.max(zeros(8) + jnp.finfo(jnp.float32).min), zeros(8))
        state = nothing_yet, zeros(self.channels(query, 0).num_columns)
        running, output = lax.fori_loop(0, work.walk.count, visit, state)
        normaliser, finished = self.finish_tile(softmax, running, work, 0)
        self.hand_over(done + work.walk.count + job.number, normaliser, None)
        self.finish(work, output, normaliser, finished, self.channels(query, 0))
        return done + work.walk.count

    def hand_over(self, item: Array, factors: Array, weights: Array | None) -> None:
        slot = self.shared.exchange.acquire(item)
        _put_rows(factors, self.shared.factors)
        if weights is not None:
            self.shared.weights[slot].write(weights)
        self.shared.exchange.ready.publish(item)

    def sum_the_rest(self, job: Any, done: Array) -> Array:
        work, shared, exchange = self.plan(job), self.shared, self.shared.exchange
        through = self.channels(shared.queries[shared.query_pipeline.wait(job.number)], 1)

        def visit(step: Array, output: Array) -> Array:
            values = self.channels(shared.keys[shared.key_pipeline.wait(done + step)], 1)
            weights = shared.weights[exchange.wait(done + step + job.number)]
            output = rescale_rows(output, _take_rows(shared.factors))
            output = wgmma.finish(wgmma.start(weights, values, output))
            exchange.release(done + step + job.number)
            shared.key_pipeline.release(done + step)
            return output

        output = lax.fori_loop(0, work.walk.count, visit, zeros(through.num_columns))
        last = done + work.walk.count + job.number
        exchange.wait(last)  # The queries are used up too, so the output may take their place.
        normaliser = _take_rows(shared.factors)
        exchange.release(last)
        self.finish(work, output, normaliser, None, through)
        return done + work.walk.count

    def finish(self, work: Work, output: Array, normaliser: Array, finished: Any, through: Matrix) -> None:
        self.store_output(work, 0, output * RegisterRows().spread(normaliser, output), through)
        if finished is not None:
            self.store_softmax(work, 0, finished)
        self.shared.query_pipeline.release(work.job.number)

    def write(self, tile: Array, target: Matrix) -> None:
        target.write(tile)


def _put_rows_twin(values: Array, target: Ref) -> None:
    target[...] = lax.bitcast_convert_type(values, jnp.int32)


@with_twin(_put_rows_twin)
def _put_rows(values: Array, target: Ref) -> None:
    """A float32 for each row of a tile goes to shared memory. The four threads of a row write the same."""
    text = """.reg .b32 at; mad.lo.s32 at, $row, 4, $target;
        st.shared.f32 [at], $values[0]; st.shared.f32 [at + 32], $values[1];"""
    ptx(text, values=values, target=target, row=first_element()[0])


@with_twin(lambda source: lax.bitcast_convert_type(source[...], jnp.float32))
def _take_rows(source: Ref) -> Array:
    text = """.reg .b32 at; mad.lo.s32 at, $row, 4, $source;
        ld.shared.f32 $out[0], [at]; ld.shared.f32 $out[1], [at + 32]; bar.warp.sync 0xffffffff;"""
    return ptx(text, jax.ShapeDtypeStruct((TILE_ROWS,), jnp.float32), source=source, row=first_element()[0])
