"""The forward kernel, after FlashAttention-3: its launch, its loads, and what comes before and after a job.

One warp loads. Each of the other warpgroups owns 64 queries of a tile, and takes them through `mainloop`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.inputs import Descales
from pallas_flash.backends.gpu.common.passes import forward_pass
from pallas_flash.backends.gpu.common.passes.forward_pass import ForwardKernel, Work
from pallas_flash.backends.gpu.common.scheduler import Job, Queue, Schedule
from pallas_flash.backends.gpu.common.staging import Staged
from pallas_flash.backends.gpu.hopper.arithmetic import Arithmetic, SixteenBits
from pallas_flash.backends.gpu.hopper.mainloop import Mainloop
from pallas_flash.backends.gpu.hopper.tiles import CACHE_BYTES, ForwardTiles
from pallas_flash.backends.gpu.ptx import copies
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.barriers import Barriers, PingPong, Pipeline, divide
from pallas_flash.backends.gpu.ptx.launch import specialize, warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import Buffer, Matrix, round_up
from pallas_flash.core.config import Target
from pallas_flash.core.pages import PagedProblem
from pallas_flash.core.problem import Problem, Result, Rules, Statistics
from pallas_flash.core.tile import Index

_TAIL_KEYS = 2048  # For a query, on average. With fewer, a tail was measured to cost up to 4%.


class Scratch(NamedTuple):
    queries: Buffer  # A warpgroup's output leaves through the slot that held its queries.
    keys: Buffer
    values: Buffer
    query_pipeline: Pipeline
    key_pipeline: Pipeline
    value_pipeline: Pipeline
    landing: Barriers
    queue: Queue
    operand: Buffer | None  # Its slots are those of the keys.
    fp8: Any = None  # What the FP8 kernel needs besides.


def scratch(tiles: ForwardTiles, head_size: int, value_size: int, dtype: Any) -> Scratch:
    query_slots = tiles.query_stages * tiles.warpgroups
    return Scratch(
        Buffer.declare(query_slots, TILE_ROWS, max(head_size, value_size), dtype),
        Buffer.declare(tiles.stages, tiles.block_kv, head_size, dtype),
        Buffer.declare(tiles.stages, tiles.block_kv, value_size, dtype),
        Pipeline.declare(query_slots, readers=1),
        Pipeline.declare(tiles.stages, readers=tiles.warpgroups, copies=1 + tiles.stages_operand),
        Pipeline.declare(tiles.stages, readers=tiles.warpgroups),
        Barriers.declare(1, from_loader=1),
        Queue.declare(tiles.warpgroups),
        Buffer.declare(tiles.stages, tiles.block_q, tiles.block_kv, dtype) if tiles.stages_operand else None,
    )


def schedule_for(problem: Problem, tiles: ForwardTiles, target: Target, cache_bytes: int) -> Schedule:
    """A long causal call ends with the shortest tiles of all heads: the cache holds the few keys they see."""
    schedule = forward_pass.schedule_for(
        problem, tiles.block_q, target, cache_bytes, tiles.heads, tiles.parts
    )
    if problem.key.shape[-1] % 16:
        # Such heads share sectors of memory. Blocks that draw tickets keep in step, and so fetch them once.
        schedule = schedule._replace(on_demand=schedule.tickets > schedule.blocks)
    band = problem.rules.band
    is_triangle = band.right is not None and band.left is None and band.offset is None
    if not is_triangle or band.typical_keys < _TAIL_KEYS or schedule.section == schedule.heads:
        return schedule
    return schedule._replace(tail=schedule.tiles * schedule.section // schedule.heads)


def forward(problem: Problem, descales: Descales | None, tiles: ForwardTiles, target: Target) -> Result:
    schedule = schedule_for(problem, tiles, target, CACHE_BYTES)
    shared = scratch(tiles, *problem.head_sizes, problem.key.dtype)
    grid = {"name": "flash_forward", "warpgroups": tiles.warpgroups + 1}
    start = Kernel.launcher(shared, problem, tiles, schedule, SixteenBits, **grid)
    staged = Staged.of(problem) if tiles.stages_operand else None
    table = problem.table if isinstance(problem, PagedProblem) else None
    return forward_pass.run(
        start, problem, descales, tiles, schedule, stores_remainder=True, staged=staged, own=table
    )


@dataclasses.dataclass(frozen=True)
class Kernel(ForwardKernel[Scratch, ForwardTiles]):
    make_arithmetic: Callable[["Kernel"], Arithmetic]
    warpgroup: Array = dataclasses.field(default_factory=warpgroup_index)

    @functools.cached_property
    def arithmetic(self) -> Arithmetic:
        return self.make_arithmetic(self)

    @property
    def spare_queries(self) -> int:
        return self.arithmetic.spare_queries

    @property
    def follows_window(self) -> bool:
        return self.tiles.follows_window

    def run(self) -> None:
        """Both roles count the blocks of keys that have passed through the pipelines, over all jobs."""

        def load() -> None:
            self.shared.queue.lead(self.schedule, self.outputs.counter, self.load, jnp.int32(0))

        def compute() -> None:
            attend = functools.partial(self.attend, ping_pong=PingPong(self.warpgroup, self.tiles.warpgroups))
            self.shared.queue.follow(self.schedule, attend, jnp.int32(0))
            copies.wait_for_stores()  # Shared memory must outlive the last store.

        specialize(self.tiles.warpgroups, compute, load)

    def share(self, warpgroup: Index) -> tuple[Index, Index]:
        """Which of a job's heads a warpgroup has, and which 64 of its queries."""
        return (0, warpgroup) if self.tiles.heads == 1 else divide(warpgroup, self.tiles.block_q // TILE_ROWS)

    @property
    def part(self) -> Index:
        return self.share(self.warpgroup)[1]

    def plan(self, job: Job, member: Index = 0) -> Work:
        """A tile that sees nothing still visits one block, all of it masked, which gives its zeros."""
        work = super().plan(job._replace(head=job.head * self.tiles.heads + member))
        return work._replace(walk=dataclasses.replace(work.walk, count=jnp.maximum(work.walk.count, 1)))

    def load(self, job: Job, done: Array) -> Array:
        work = self.plan(job)
        steps = work.walk.count
        self.load_keys(work, 0, done)
        self.arithmetic.load_constants(work)
        self.load_queries(work)

        @pl.loop(1, steps)
        def _(step: Array) -> None:
            self.load_keys(work, step, done + step)
            self.arithmetic.load_values(work, step - 1, done + step - 1)

        self.arithmetic.load_values(work, steps - 1, done + steps - 1)
        return done + steps

    def load_keys(self, work: Work, step: Index, item: Array) -> None:
        (load, source), pipeline = self.arithmetic.find(self.inputs.key, work, step), self.shared.key_pipeline
        slot = pipeline.acquire(item)
        load(source, self.shared.keys[slot], pipeline.ready, item)
        if self.inputs.staged is not None:
            corner = work.query_start, self.key_start(work, step)
            block = self.inputs.staged.block(self.batch_shape, work.batch, work.head, *corner)
            copies.load(block, self.operand(slot), pipeline.ready, item)

    def operand(self, slot: Index) -> Matrix:
        assert self.shared.operand is not None
        return self.shared.operand[slot].columns(0, self.tiles.block_kv)

    def with_operand(self, rules: Rules, slot: Index) -> Rules:
        if self.inputs.staged is None:
            return rules
        return self.inputs.staged.into(
            rules, self.operand(slot).rows(self.part * TILE_ROWS, TILE_ROWS).read()
        )

    def load_queries(self, work: Work) -> None:
        pipeline, is_wide = self.shared.query_pipeline, self.inputs.descales is not None
        sources = [
            self.queries(work._replace(head=work.head + member), part)
            for member, part in map(self.share, range(self.tiles.warpgroups))
        ]
        if is_wide or self.tiles.query_stages == 1:  # They will be read at the last moment.
            for source in sources:
                copies.prefetch(source, TILE_ROWS)
        for index, source in enumerate(() if is_wide else sources):
            item = work.job.number * self.tiles.warpgroups + index
            copies.load(source, self.query_target(pipeline.acquire(item)), pipeline.ready, item)

    def attend(self, job: Job, done: Array, ping_pong: PingPong) -> Array:
        work, query = self.take_queries(self.plan(job, self.share(self.warpgroup)[0]))
        work = self.arithmetic.prepare_queries(work, query)
        loop = Mainloop(self, work, query, done, ping_pong, self.arithmetic.softmax)
        self.store(work, *loop.run())
        return done + work.walk.count

    def take_queries(self, work: Work) -> tuple[Work, Matrix]:
        """Float32 queries are not the loader's to copy: they are scaled and rounded on their way in."""
        if self.inputs.descales is None:
            return work, self.query_matrix(self.shared.query_pipeline.wait(self.query_item(work.job.number)))
        (work, narrowed), query = self.narrow_queries(work, self.part), self.query_matrix(self.warpgroup)
        query.write(narrowed)
        plgpu.commit_smem()  # The matmuls may now read the queries.
        return work, query

    def store(self, work: Work, output: Array, statistics: Statistics) -> None:
        if not self.writes_float32:
            slot = self.shared.query_pipeline.ready.slot(self.query_item(work.job.number))
            through = self.shared.queries[slot].columns(0, self.arithmetic.value_size)
            copies.store_tiles([output], [through], [self.output(work, self.part)])
            if self.outputs.remainder is not None:
                copies.wait_for_stores()  # The output has left the slot.
                target = self.output(work, self.part)._replace(ref=self.outputs.remainder)
                copies.store_tiles([self.remainder(output)], [through], [target])
        else:
            self.store_float32(work, self.part, output)
        self.store_statistics(work, self.part, statistics)
        if self.tiles.query_stages == 1:
            self.release_queries(work.job.number)

    def release_queries(self, number: Array) -> None:
        if self.inputs.descales is None:
            copies.wait_for_stores()  # The slot holds the output until the store has read it.
            self.shared.query_pipeline.release(self.query_item(number))

    def query_item(self, number: Array) -> Array:
        return number * self.tiles.warpgroups + self.warpgroup

    def query_target(self, slot: Any) -> Matrix:
        return self.shared.queries[slot].columns(0, round_up(self.inputs.query.shape[-1], 16))

    def query_matrix(self, slot: Any) -> Matrix:
        return self.shared.queries[slot].columns(0, self.head_size)
