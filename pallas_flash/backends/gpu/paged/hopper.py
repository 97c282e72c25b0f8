"""The paged kernel for Hopper: the forward kernel's main loop, fed by a whole warpgroup that gathers rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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

# Of a thread that computes, by the warpgroups that do. With one, every thread has the most anyway.
_REGISTERS = {2: 224, 3: 152}
_LOADING_REGISTERS = 56


def pipeline(stages: int, readers: int) -> Pipeline:
    """One that a whole warpgroup fills."""
    ready, free = (Barriers.declare(stages, from_warpgroups=count) for count in (1, readers))
    return Pipeline(ready, free)


def specialize(load: Callable[[], None], *roles: Callable[[], None], each: int = 1) -> None:
    """Runs the `roles` on the first warpgroups, so many for `each`, and `load` on the last."""
    index, count = warpgroup_index(), each * len(roles)

    def run(role: Callable[[], None], registers: Any, action: Any) -> None:
        if count > 1:
            plgpu.set_max_registers(registers, action=action)
        role()

    def load_to_the_end() -> None:
        load()
        cp_async.commit()
        cp_async.wait()  # A thread must outlive its copies, which arrive at barriers in its name.

    for first, role in zip(range(0, count, each), roles, strict=True):
        compute = functools.partial(run, role, _REGISTERS.get(count), "increase")
        pl.when((first <= index) & (index < first + each))(compute)
    is_last = (count <= index) & (index < count + 1)
    pl.when(is_last)(functools.partial(run, load_to_the_end, _LOADING_REGISTERS, "decrease"))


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


class _Stream(NamedTuple):
    """The keys or the values."""

    side: Side
    buffer: Buffer
    pipeline: Pipeline

    def block(self, item: Array) -> Matrix:
        return self.buffer[self.pipeline.ready.slot(item)]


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

        specialize(load, compute, each=count)

    def load(self, job: Any, done: Array) -> Array:
        """Keys run a step ahead of values. FP8 is widened while the next step's copies are on their way."""
        work, shared = self.plan(job), self.shared
        steps, (key_side, value_side) = work.walk.count, self.pages.sides
        keys = _Stream(key_side, shared.keys, shared.key_pipeline)
        values = _Stream(value_side, shared.values, shared.value_pipeline)

        def look_up(step: Any) -> Array:
            return self.look_up(work, self.key_start(work, jnp.minimum(step, steps - 1)), self.tiles.block_kv)

        def visit(step: Array, tokens: Array) -> Array:
            item, next_tokens = done + step, look_up(step + 1)
            pl.when(step + 1 < steps)(lambda: self.fill(keys, work, next_tokens, item + 1))
            self.fill(values, work, tokens, item)
            if self.is_fp8:
                cp_async.commit()
                cp_async.wait(later=1)
                self.widen(keys.block(item), key_side)
                pl.when(step > 0)(lambda: self.widen(values.block(item - 1), value_side))
                keys.pipeline.ready.publish(item)  # Its fence covers the values too.
                pl.when(step > 0)(lambda: values.pipeline.ready.arrive(item - 1))
            return next_tokens

        tokens, last = look_up(0), done + steps - 1
        self.fill(keys, work, tokens, done)
        self.load_queries(work)
        cp_async.commit()
        lax.fori_loop(0, steps, visit, tokens)
        if self.is_fp8:
            cp_async.wait()
            self.widen(values.block(last), value_side)
            values.pipeline.ready.publish(last)
        return done + steps

    def fill(self, stream: _Stream, work: Work, tokens: Array, item: Array) -> None:
        stream.pipeline.acquire(item)
        rows.gather(self.key_rows(stream.side, work, tokens), stream.block(item))
        if not self.is_fp8:
            rows.arrive_on_landing(stream.pipeline.ready, item)

    def load_queries(self, work: Work) -> None:
        pipeline = self.shared.query_pipeline

        @pl.loop(0, self.tiles.warpgroups)
        def _(part: Array) -> None:
            item = work.job.number * self.tiles.warpgroups + part
            source = self.query_rows(self.inputs.query, work, part)
            rows.gather(source, self.query_target(pipeline.acquire(item)))
            rows.arrive_on_landing(pipeline.ready, item)

    def finish_softmax(self, softmax: OnlineSoftmax, running: Running, work: Work) -> tuple[Array, Any]:
        return self.finish_tile(softmax, running, work, self.part)

    def write(self, tile: Array, target: Matrix) -> None:
        target.write(tile)

    def store(self, work: Work, output: Array, finished: Any) -> None:
        slot = self.shared.query_pipeline.ready.slot(self.query_item(work.job.number))
        self.store_output(work, self.part, output, self.shared.queries[slot].columns(0, self.value_size))
        self.store_softmax(work, self.part, finished)
        if self.tiles.query_stages == 1:
            self.release_queries(work.job.number)

    def release_queries(self, number: Array) -> None:
        self.shared.query_pipeline.release(self.query_item(number))
