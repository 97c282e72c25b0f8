"""The paged kernel for Hopper: the forward kernel's main loop, fed by a whole warpgroup that gathers rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.passes.forward_pass import Work
from pallas_flash.backends.gpu.common.scheduler import Queue
from pallas_flash.backends.gpu.hopper import forward
from pallas_flash.backends.gpu.hopper.arithmetic import SixteenBits
from pallas_flash.backends.gpu.hopper.tiles import ForwardTiles
from pallas_flash.backends.gpu.paged import rows
from pallas_flash.backends.gpu.paged.kernel import PagedKernel, value_dtype
from pallas_flash.backends.gpu.ptx import cp_async
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.barriers import Barriers, PingPong, Pipeline
from pallas_flash.backends.gpu.ptx.launch import warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import Buffer, Matrix
from pallas_flash.core.numerics.softmax import OnlineSoftmax, Running
from pallas_flash.core.pages import Pages, Side

# Of a thread that computes and of one that loads, by the warpgroups that compute.
_REGISTERS = {2: (224, 56), 3: (160, 32)}


def pipeline(stages: int, readers: int) -> Pipeline:
    """One that a whole warpgroup fills."""
    return Pipeline(
        Barriers.declare(stages, from_warpgroups=1), Barriers.declare(stages, from_warpgroups=readers)
    )


def specialize(load: Callable[[], None], *roles: Callable[[], None], warpgroups: int) -> None:
    """Runs `load` on the last warpgroup. The others have one of the `roles` each, or all the only one."""
    index, registers = warpgroup_index(), _REGISTERS.get(warpgroups)

    @pl.when(index == warpgroups)
    def _() -> None:
        if registers:
            plgpu.set_max_registers(registers[1], action="decrease")
        load()
        cp_async.commit()
        cp_async.wait()  # A thread must outlive its copies, which arrive at barriers in its name.

    @pl.when(index < warpgroups)
    def _() -> None:
        if registers:
            plgpu.set_max_registers(registers[0], action="increase")
        for number, role in enumerate(roles):
            pl.when(len(roles) == 1 or index == number)(role)


def scratch(tiles: ForwardTiles, pages: Pages, dtype: Any) -> forward.Scratch:
    (head_size, value_size), query_slots = pages.head_sizes, tiles.query_stages * tiles.warpgroups
    return forward.Scratch(
        Buffer.declare(query_slots, TILE_ROWS, max(head_size, value_size), dtype),
        Buffer.declare(tiles.stages, tiles.block_kv, head_size, dtype),
        Buffer.declare(tiles.stages, tiles.block_kv, value_size, value_dtype(pages, dtype)),
        pipeline(query_slots, readers=1),
        pipeline(tiles.stages, readers=tiles.warpgroups),
        pipeline(tiles.stages, readers=tiles.warpgroups),
        None,  # type: ignore[arg-type]
        Queue.declare(tiles.warpgroups + 1),
        None,
    )


@dataclasses.dataclass(frozen=True)
class Kernel(PagedKernel, forward.Kernel):  # type: ignore[misc]
    make_arithmetic: Any = SixteenBits

    def run(self) -> None:
        """Both roles count the blocks of keys that have passed through the pipelines, over all jobs."""
        queue, count = self.shared.queue, self.tiles.warpgroups

        def load() -> None:
            queue.lead_together(self.jobs, self.outputs.counter, self.load, jnp.int32(0))

        def compute() -> None:
            attend = functools.partial(self.attend, ping_pong=PingPong(self.warpgroup, count))
            queue.follow(self.jobs, attend, jnp.int32(0))

        specialize(load, compute, warpgroups=count)

    def load(self, job: Any, done: Array) -> Array:
        """Keys run a step ahead of values. FP8 is widened one round after its copies were started."""
        work, shared = self.plan(job), self.shared
        steps, (key_side, value_side) = work.walk.count, self.pages.sides
        keys, values = (
            (key_side, shared.keys, shared.key_pipeline),
            (value_side, shared.values, shared.value_pipeline),
        )

        def look_up(step: Any) -> Array:
            return self.look_up(work, self.key_start(work, jnp.minimum(step, steps - 1)), self.tiles.block_kv)

        def visit(step: Array, tokens: Array) -> Array:
            next_tokens = look_up(step + 1)
            pl.when(step + 1 < steps)(lambda: self.fill(*keys, work, next_tokens, done + step + 1))
            self.fill(*values, work, tokens, done + step)
            if self.is_fp8:
                cp_async.commit()
                cp_async.wait(later=1)
                self.hand_on(*keys, done + step)
                pl.when(step > 0)(lambda: self.hand_on(*values, done + step - 1))
            return next_tokens

        tokens = look_up(0)
        self.fill(*keys, work, tokens, done)
        self.load_queries(work)
        cp_async.commit()
        lax.fori_loop(0, steps, visit, tokens)
        if self.is_fp8:
            cp_async.wait()
            self.hand_on(*values, done + steps - 1)
        return done + steps

    def fill(
        self, side: Side, buffer: Buffer, pipeline: Pipeline, work: Work, tokens: Array, item: Array
    ) -> None:
        rows.gather(self.key_rows(side, work, tokens), buffer[pipeline.acquire(item)])
        if not self.is_fp8:
            rows.arrive_on_landing(pipeline.ready, item)

    def hand_on(self, side: Side, buffer: Buffer, pipeline: Pipeline, item: Array) -> None:
        self.widen(buffer[pipeline.ready.slot(item)], side)
        pipeline.ready.publish(item)

    def load_queries(self, work: Work) -> None:
        pipeline = self.shared.query_pipeline

        @pl.loop(0, self.tiles.warpgroups)
        def _(part: Array) -> None:
            item, source = (
                work.job.number * self.tiles.warpgroups + part,
                self.query_rows(self.inputs.query, work, part),
            )
            rows.gather(source, self.query_target(pipeline.acquire(item)))
            rows.arrive_on_landing(pipeline.ready, item)

    def finish_softmax(self, softmax: OnlineSoftmax, running: Running, work: Work) -> tuple[Array, Any]:
        return self.finish_tile(softmax, running, work, self.part)

    def write(self, tile: Array, target: Matrix) -> None:
        target.write(tile)

    def store(self, work: Work, output: Array, finished: Any) -> None:
        slot = self.shared.query_pipeline.ready.slot(self.query_item(work.job.number))
        self.store_tile(
            work, self.part, output, finished, self.shared.queries[slot].columns(0, self.value_size)
        )
        if self.tiles.query_stages == 1:
            self.release_queries(work.job.number)

    def release_queries(self, number: Array) -> None:
        self.shared.query_pipeline.release(self.query_item(number))
