"""The forward kernel for heads above 256. A job has 64 queries, whose output fills two warpgroups' registers.

So one warpgroup computes `S = Q Kᵀ` and its softmax, and hands the weights to the others, which each sum
`P V` for some of the columns. Keys pass through in panels and values in rows, each from a warp of their own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.inputs import Descales
from pallas_flash.backends.gpu.common.passes import forward_pass
from pallas_flash.backends.gpu.common.passes.forward_pass import ForwardKernel
from pallas_flash.backends.gpu.common.scheduler import Job, Queue
from pallas_flash.backends.gpu.common.tile import RegisterRows, masked_scores, rescale_rows, zeros
from pallas_flash.backends.gpu.hopper.tiles import CACHE_BYTES, ForwardTiles
from pallas_flash.backends.gpu.hopper.wide import panels
from pallas_flash.backends.gpu.ptx import copies, wgmma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, keep_wide
from pallas_flash.backends.gpu.ptx.barriers import Barriers, Pipeline
from pallas_flash.backends.gpu.ptx.launch import specialize, warpgroup_index, warpgroups_for
from pallas_flash.backends.gpu.ptx.shared import PANEL, Buffer, half, put_rows, take_rows
from pallas_flash.core.config import Target
from pallas_flash.core.numerics.softmax import LAZY_SLACK, OnlineSoftmax, Running
from pallas_flash.core.problem import Problem, Result
from pallas_flash.core.tile import Index

_VALUE_ROWS = 32  # In each item of their pipeline.
_MOST_COLUMNS = 128  # Of one matmul. With four warpgroups, ptxas refuses an instruction with more registers.
_STAGES = 2  # Of the values, and of the weights.


class Scratch(NamedTuple):
    queries: Buffer
    keys: Buffer
    values: Buffer
    weights: Buffer
    factors: Ref  # One for each row: what rescales its output, and after the last block what normalises it.
    query_pipeline: Pipeline
    key_pipeline: Pipeline
    value_pipeline: Pipeline
    exchange: Pipeline  # Of the weights and the factors. It has an item for each step, and one for each job.
    landing: Barriers
    queue: Queue


def _column_spans(value_size: int) -> list[tuple[int, int]]:
    """Of the warpgroups that sum the output."""
    return [(0, value_size)] if value_size <= 256 else [half(value_size, which) for which in range(2)]


def scratch(tiles: ForwardTiles, head_size: int, value_size: int, dtype: Any) -> Scratch:
    summing = len(_column_spans(value_size))
    return Scratch(
        Buffer.declare(1, TILE_ROWS, head_size, dtype),
        Buffer.declare(tiles.stages, tiles.block_kv, PANEL, dtype),
        Buffer.declare(_STAGES, _VALUE_ROWS, value_size, dtype),
        Buffer.declare(_STAGES, TILE_ROWS, tiles.block_kv, dtype),
        plgpu.SMEM((_STAGES * TILE_ROWS,), jnp.int32),
        Pipeline.declare(1, readers=1),
        Pipeline.declare(tiles.stages, readers=1),
        Pipeline.declare(_STAGES, readers=summing),
        Pipeline(*(Barriers.declare(_STAGES, from_warpgroups=n) for n in (1, summing))),
        Barriers.declare(1, from_loader=1),
        Queue.declare(1 + summing, lone_warps=1),
    )


def forward(problem: Problem, descales: Descales | None, tiles: ForwardTiles, target: Target) -> Result:
    schedule = forward_pass.schedule_for(problem, tiles.block_q, target, CACHE_BYTES, parts=tiles.parts)
    shared = scratch(tiles, *problem.head_sizes, problem.key.dtype)
    warpgroups = warpgroups_for(1 + len(_column_spans(problem.head_sizes[1])), lone_warps=2)
    start = _Kernel.launcher(
        shared, problem, tiles, schedule, name="flash_forward_wide", warpgroups=warpgroups
    )
    return forward_pass.run(start, problem, descales, tiles, schedule, stores_remainder=True)


@dataclasses.dataclass(frozen=True)
class _Kernel(ForwardKernel[Scratch, ForwardTiles]):
    def run(self) -> None:
        """All roles count the blocks of keys that they have had, over all jobs."""
        queue, spans = self.shared.queue, _column_spans(self.value_size)
        computing: list[Any] = [self.score, *(functools.partial(self.sum_values, span) for span in spans)]

        def follow(work: Callable[[Job, Array], Array]) -> None:
            queue.follow(self.schedule, work, jnp.int32(0))

        def compute() -> None:
            for index, work in enumerate(computing):
                pl.when(warpgroup_index() == index)(functools.partial(follow, work))

        def lead() -> None:
            queue.lead(self.schedule, self.outputs.counter, self.load_keys, jnp.int32(0))

        specialize(len(computing), compute, lead, functools.partial(follow, self.load_values))

    def load_keys(self, job: Job, done: Array) -> Array:
        work, shared, columns = self.plan(job), self.shared, panels.starts(self.head_size)
        copies.prefetch(self.queries(work, 0), TILE_ROWS)
        slot = shared.query_pipeline.acquire(job.number)
        copies.load(self.queries(work, 0), shared.queries[slot], shared.query_pipeline.ready, job.number)

        @pl.loop(0, work.walk.count)
        def _(step: Array) -> None:
            source, pipeline = self.block(self.inputs.key, work, step), shared.key_pipeline
            for number, column in enumerate(columns):
                item = (done + step) * len(columns) + number
                copies.load(
                    source._replace(column=column), shared.keys[pipeline.acquire(item)], pipeline.ready, item
                )

        return done + work.walk.count

    def value_items(self, block: Array) -> list[tuple[Array, int]]:
        """Those of a block, each with its first row."""
        rows = range(0, self.tiles.block_kv, _VALUE_ROWS)
        return [(block * len(rows) + number, row) for number, row in enumerate(rows)]

    def load_values(self, job: Job, done: Array) -> Array:
        work, shared, pipeline = self.plan(job), self.shared, self.shared.value_pipeline
        length, first = work.rules.band.key_limit, self.first_key(work)

        @pl.loop(0, work.walk.count)
        def _(step: Array) -> None:
            block = self.block(self.inputs.value, work, step)
            for item, row in self.value_items(done + step):
                source, target = (
                    block._replace(start=block.start + row),
                    shared.values[pipeline.acquire(item)],
                )
                copies.load_within(source, length, target, pipeline.ready, item, shared.landing, first=first)

        return done + work.walk.count

    def score(self, job: Job, done: Array) -> Array:
        work, shared = self.plan(job), self.shared
        softmax = OnlineSoftmax(RegisterRows(), work.rules.unbounded, LAZY_SLACK, self.tiles.software_exp2)
        query = shared.queries[shared.query_pipeline.wait(job.number)]
        factors = lambda slot, column: (query.columns(column, PANEL), shared.keys[slot])

        def visit(step: Array, running: Running) -> Running:
            place, first = self.locate(work, step, 0), (done + step) * len(panels.starts(self.head_size))
            products = panels.multiply(shared.key_pipeline, first, self.head_size, factors)
            running, weights, rescale = softmax.update(running, masked_scores(work.rules, products, *place))
            self.hand_over(done + step + job.number, rescale, keep_wide(weights))
            return running

        nothing_yet = Running(softmax.rows.max(zeros(8) + jnp.finfo(jnp.float32).min), zeros(8))
        running = lax.fori_loop(0, work.walk.count, visit, nothing_yet)
        shared.query_pipeline.release(job.number)
        normaliser, statistics = self.finish_softmax(softmax, running, work)
        self.hand_over(done + work.walk.count + job.number, normaliser, None)
        self.store_statistics(work, 0, statistics)
        return done + work.walk.count

    def hand_over(self, item: Array, factors: Array, weights: Array | None) -> None:
        slot = self.shared.exchange.acquire(item)
        put_rows(factors, self.factors(slot))
        if weights is not None:
            self.shared.weights[slot].columns(0, self.tiles.block_kv).write(weights)
        self.shared.exchange.ready.publish(item)

    def factors(self, slot: Index) -> Ref:
        return self.shared.factors.at[pl.ds(slot * TILE_ROWS, TILE_ROWS)]

    def sum_values(self, span: tuple[int, int], job: Job, done: Array) -> Array:
        work, shared, exchange = self.plan(job), self.shared, self.shared.exchange
        pieces = [(span[0] + n, min(span[1] - n, _MOST_COLUMNS)) for n in range(0, span[1], _MOST_COLUMNS)]

        def visit(step: Array, output: list[Array]) -> list[Array]:
            slot = exchange.wait(done + step + job.number)
            rescale = take_rows(self.factors(slot))
            output = [rescale_rows(x, rescale) for x in output]
            for item, row in self.value_items(done + step):
                weights = shared.weights[slot].columns(row, _VALUE_ROWS)
                values = shared.values[shared.value_pipeline.wait(item)]
                started = [
                    wgmma.start(weights, values.columns(*x), y) for x, y in zip(pieces, output, strict=True)
                ]
                output = list(map(wgmma.finish, started))
                shared.value_pipeline.release(item)
            exchange.release(done + step + job.number)
            return output

        output = lax.fori_loop(0, work.walk.count, visit, [zeros(size) for _, size in pieces])
        last = done + work.walk.count + job.number
        normaliser = take_rows(self.factors(exchange.wait(last)))
        exchange.release(last)
        for (column, _), piece in zip(pieces, output, strict=True):
            self.store_columns(work, piece * RegisterRows().spread(normaliser, piece), column)
        return done + work.walk.count
