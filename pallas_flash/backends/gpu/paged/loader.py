"""What the paged kernels for Hopper share: a whole warpgroup that gathers rows for the others."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.passes.forward_pass import Work
from pallas_flash.backends.gpu.paged import float16, rows
from pallas_flash.backends.gpu.paged.kernel import PagedKernel
from pallas_flash.backends.gpu.ptx import cp_async
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.barriers import Barriers, Pipeline
from pallas_flash.backends.gpu.ptx.launch import LOADER_REGISTERS, register_budget, specialize_unevenly
from pallas_flash.backends.gpu.ptx.shared import Buffer, Matrix
from pallas_flash.core.pages import Side


def pipeline(stages: int, readers: int) -> Pipeline:
    """One that a whole warpgroup fills."""
    ready, free = (Barriers.declare(stages, from_warpgroups=count) for count in (1, readers))
    return Pipeline(ready, free)


class Stream(NamedTuple):
    """The keys or the values."""

    side: Side
    buffer: Buffer
    pipeline: Pipeline

    def block(self, item: Array) -> Matrix:
        return self.buffer[self.pipeline.ready.slot(item)]


@dataclasses.dataclass(frozen=True)
class LoadingKernel(PagedKernel):
    """All roles count the blocks of keys that have passed through the pipelines, over all jobs."""

    @property
    def keys(self) -> Stream:
        return Stream(self.pages.sides[0], self.shared.keys, self.shared.key_pipeline)

    @property
    def values(self) -> Stream:
        return Stream(self.pages.sides[1], self.shared.values, self.shared.value_pipeline)

    def run_beside_loader(self, *roles: Callable[[], None]) -> None:
        """The computing warpgroups divide evenly among the `roles`."""
        count = self.tiles.warpgroups

        def load() -> None:
            self.shared.queue.lead_together(self.jobs, self.outputs.counter, self.load, jnp.int32(0))
            cp_async.commit()
            cp_async.wait()  # A thread must outlive its copies, which arrive at barriers in its name.

        registers = register_budget(count, for_loader=LOADER_REGISTERS)[0]
        specialize_unevenly([(count // len(roles), registers, role) for role in roles], loader=load)

    def match_keys(self, work: Work, query: Matrix) -> tuple[Work, Matrix]:
        """Gives a warpgroup's queries the dtype of the keys in shared memory."""
        if query.dtype == self.shared.keys.ref.dtype:
            return work, query
        rules, query = float16.convert(work.rules, query)
        return work._replace(rules=rules), query

    def load(self, job: Any, done: Array) -> Array:
        """Keys run a step ahead of values. FP8 is widened while the next step's copies are on their way."""
        work, keys, values = self.plan(job), self.keys, self.values
        steps = work.walk.count

        def visit(step: Array, tokens: Array) -> Array:
            item, next_tokens = done + step, self.look_up_step(work, step + 1)
            pl.when(step + 1 < steps)(lambda: self.fill(keys, work, next_tokens, item + 1))
            self.fill(values, work, tokens, item)
            if self.is_fp8:
                cp_async.commit()
                cp_async.wait(later=1)
                self.widen(keys.block(item), keys.side)
                pl.when(step > 0)(lambda: self.widen(values.block(item - 1), values.side))
                keys.pipeline.ready.publish(item)  # Its fence covers the values too.
                pl.when(step > 0)(lambda: values.pipeline.ready.arrive(item - 1))
            return next_tokens

        tokens, last = self.look_up_step(work, 0), done + steps - 1
        self.fill(keys, work, tokens, done)
        self.load_queries(work)
        cp_async.commit()
        lax.fori_loop(0, steps, visit, tokens)
        if self.is_fp8:
            self.publish_widened(values, last)
        return done + steps

    def look_up_step(self, work: Work, step: Any) -> Array:
        """A step past the last repeats it."""
        start = self.key_start(work, jnp.minimum(step, work.walk.count - 1))
        return self.look_up(work, start, self.tiles.block_kv)

    def fill(self, stream: Stream, work: Work, tokens: Array, item: Array) -> None:
        stream.pipeline.acquire(item)
        rows.gather(self.key_rows(stream.side, work, tokens), stream.block(item))
        if not self.is_fp8:
            rows.arrive_on_landing(stream.pipeline.ready, item)

    def publish_widened(self, stream: Stream, item: Array) -> None:
        cp_async.wait()
        self.widen(stream.block(item), stream.side)
        stream.pipeline.ready.publish(item)

    def load_queries(self, work: Work) -> None:
        pipeline, count = self.shared.query_pipeline, self.tiles.block_q // TILE_ROWS

        @pl.loop(0, count)
        def _(part: Array) -> None:
            item, source = work.job.number * count + part, self.query_rows(self.inputs.query, work, part)
            rows.gather(source, self.shared.queries[pipeline.acquire(item)].columns(0, self.head_size))
            rows.arrive_on_landing(pipeline.ready, item)
