"""The forward kernel, after FlashAttention-3.

One warp loads. Each of the other warpgroups owns 64 queries of a tile and streams over the visible keys.
In one step it starts this block's `Q Kᵀ` and the previous block's `P V`, and computes the softmax meanwhile.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.hopper import pages
from pallas_flash.backends.hopper.tiles import CACHE_BYTES, ForwardTiles
from pallas_flash.backends.mosaic import copies, forward_pass, wgmma
from pallas_flash.backends.mosaic.assembly import TILE_ROWS, Ref, compute_now, keep_wide
from pallas_flash.backends.mosaic.barriers import Barriers, Ring, Turns, divide
from pallas_flash.backends.mosaic.forward_pass import ForwardKernel, Inputs, Outputs, Work, masked_scores
from pallas_flash.backends.mosaic.inputs import Units
from pallas_flash.backends.mosaic.launch import launch, specialize, warpgroup_index
from pallas_flash.backends.mosaic.scheduler import Job, Queue
from pallas_flash.backends.mosaic.shared import Buffer, Matrix, round_up
from pallas_flash.backends.mosaic.tile import RegisterRows, RegisterTile, shrink_rows, zeros
from pallas_flash.core.config import Target
from pallas_flash.core.pages import PagedProblem
from pallas_flash.core.problem import Problem, Result, Rules, Statistics
from pallas_flash.core.scores import Scores
from pallas_flash.core.softmax import LAZY_SLACK, OnlineSoftmax, Running
from pallas_flash.core.tile import Index


class Scratch(NamedTuple):
    queries: Buffer  # A warpgroup's output leaves through the slot that held its queries.
    keys: Buffer
    values: Buffer
    query_ring: Ring
    key_ring: Ring
    value_ring: Ring
    landing: Barriers
    queue: Queue
    fp8: Any = None  # What the FP8 kernel needs besides.


def scratch(tiles: ForwardTiles, head_size: int, value_size: int, dtype: Any) -> Scratch:
    query_slots = tiles.query_stages * tiles.warpgroups
    return Scratch(
        Buffer.declare(query_slots, TILE_ROWS, max(head_size, value_size), dtype),
        Buffer.declare(tiles.stages, tiles.block_kv, head_size, dtype),
        Buffer.declare(tiles.stages, tiles.block_kv, value_size, dtype),
        Ring.declare(query_slots, readers=1),
        Ring.declare(tiles.stages, readers=tiles.warpgroups),
        Ring.declare(tiles.stages, readers=tiles.warpgroups),
        Barriers.declare(1, from_loader=1),
        Queue.declare(tiles.warpgroups),
    )


def forward(problem: Problem, units: Units | None, tiles: ForwardTiles, target: Target) -> Result:
    schedule = forward_pass.schedule_for(problem, tiles.block_q, target, CACHE_BYTES, tiles.heads)
    table = problem.table if isinstance(problem, PagedProblem) else None

    def kernel(given: tuple[Inputs, Ref], outputs: Outputs, shared: Scratch) -> None:
        (inputs, table), batch_shape = given, problem.batch_shape
        Kernel(inputs, outputs, shared, tiles, schedule, batch_shape, warpgroup_index(), table).run()

    def start(inputs: Inputs, outputs: Outputs) -> Outputs:
        shared = scratch(tiles, inputs.key.shape[-1], inputs.value.shape[-1], inputs.key.dtype)
        blocks, groups = schedule.blocks, tiles.warpgroups + 1
        given = inputs, table
        return launch(kernel, given, outputs, shared, name="flash_forward", blocks=blocks, warpgroups=groups)

    return forward_pass.run(start, problem, units, tiles, schedule)


@dataclasses.dataclass(frozen=True)
class Kernel(ForwardKernel[Scratch, ForwardTiles]):
    warpgroup: Array
    table: Ref | None  # Of the pages, if keys and values lie in pages.

    def run(self) -> None:
        """Both roles count the blocks of keys that have passed through the rings, over all of their jobs."""

        def load() -> None:
            self.shared.queue.lead(self.schedule, self.outputs.counter, self.load, jnp.int32(0))

        def compute() -> None:
            turns = Turns(self.warpgroup, self.tiles.warpgroups)
            self.shared.queue.follow(
                self.schedule, lambda job, done: self.attend(job, done, turns), jnp.int32(0)
            )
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
        self.load_queries(work)

        @pl.loop(1, steps)
        def _(step: Array) -> None:
            self.load_keys(work, step, done + step)
            self.load_values(work, step - 1, done + step - 1)

        self.load_values(work, steps - 1, done + steps - 1)
        return done + steps

    def load_keys(self, work: Work, step: Index, item: Array) -> None:
        (load, source), ring = self.find(self.inputs.key, work, step), self.shared.key_ring
        load(source, self.shared.keys[ring.acquire(item)], ring.ready, item)

    def load_values(self, work: Work, step: Index, item: Array) -> None:
        (load, source), ring = self.find(self.inputs.value, work, step), self.shared.value_ring
        target, length = self.shared.values[ring.acquire(item)], work.rules.band.key_limit
        copies.load_within(source, length, target, ring.ready, item, self.shared.landing, load)

    def find(self, ref: Ref, work: Work, step: Index) -> tuple[Any, Any]:
        """The function that loads a block of keys or values, and its source."""
        block = self.block(ref, work, step)
        if self.table is None:
            return copies.load, block
        return pages.load, pages.look_up(block, self.table, work.rules.band.key_limit, self.tiles.block_kv)

    def load_queries(self, work: Work) -> None:
        ring, is_wide = self.shared.query_ring, self.inputs.units is not None
        sources = [
            self.tokens(self.inputs.query, work._replace(head=work.head + member), part)
            for member, part in map(self.share, range(self.tiles.warpgroups))
        ]
        if is_wide or self.tiles.query_stages == 1:  # They will be read at the last moment.
            for source in sources:
                copies.prefetch(source, TILE_ROWS)
        for index, source in enumerate(() if is_wide else sources):
            item = work.job.number * self.tiles.warpgroups + index
            copies.load(source, self.query_target(ring.acquire(item)), ring.ready, item)

    def attend(self, job: Job, done: Array, turns: Turns) -> Array:
        shared, overlap, softmax = self.shared, self.tiles.overlap, self.softmax
        keys, values = shared.key_ring, shared.value_ring
        early = not overlap and self.table is None  # Pages arrive too slowly to be waited for early.
        work, query = self.take_queries(self.plan(job, self.share(self.warpgroup)[0]))

        def start_scores(step: Index, slot: Index) -> Callable[[int], tuple[Scores, RegisterTile]]:
            tile, partial = self.locate(work, step, self.part)
            pending = self.multiply(query, shared.keys[slot].columns(0, self.head_size))
            rules = self.rules_for(work, slot)

            def finish(later: int) -> tuple[Scores, RegisterTile]:
                products = wgmma.finish(pending, later)
                keys.release(done + step)
                return masked_scores(rules, products, tile, partial), tile

            return finish

        def start_mixing(item: Array, weights: Array, output: Any) -> Callable[[], Any]:
            slot = values.ready.slot(item) if early else values.wait(item)
            return self.mix(weights, output, shared.values[slot])

        def visit(step: Array, state: tuple[Running, Array, Any]) -> tuple[Running, Array, Any]:
            (running, weights, output), item = state, done + step
            turns.wait()
            if overlap:
                finish_scores = start_scores(step, keys.wait(item))  # S = Q Kᵀ, for this block
                finish_mixing = start_mixing(item - 1, weights, output)  # O += P V, for the block before
                turns.hand_on()
            elif early:  # One matmul after the other, each one's block waited for while the one before runs.
                finish_mixing, slot = start_mixing(item - 1, weights, output), keys.wait(item)
                output = finish_mixing()
                finish_scores = start_scores(step, slot)
                turns.hand_on()
                values.release(item - 1)
                values.wait(item)
            else:
                output = start_mixing(item - 1, weights, output)()
                values.release(item - 1)
                finish_scores = start_scores(step, keys.wait(item))
                turns.hand_on()
            scores, tile = finish_scores(int(overlap))
            running, weights, shrink = softmax.update(running, scores)
            weights = keep_wide(work.rules.drop(weights, tile))
            if overlap:
                compute_now(running.total)
                output = finish_mixing()
                values.release(item - 1)
            return running, self.narrow(weights), self.shrink(output, shrink)

        first, last = self.skip_unseen(work, done, turns), work.walk.count - 1
        finish_scores = start_scores(first, keys.wait(done + first))
        if self.tiles.query_stages > 1:
            pl.when(job.number > 0)(lambda: self.release_queries(job.number - 1))
        scores, tile = finish_scores(0)
        running, weights = softmax.first(scores)
        state = running, self.narrow(work.rules.drop(weights, tile)), self.no_output()
        if early:
            values.wait(done + first)
        running, weights, output = lax.fori_loop(first + 1, last + 1, visit, state)

        finish_mixing = start_mixing(done + last, weights, output)
        normaliser, statistics = softmax.finish(running, work.rules.factors[-1], work.rules.sinks)
        output = finish_mixing()
        values.release(done + last)
        self.store(work, self.normalise(output, normaliser * work.rules.dropout_gain), statistics)
        return done + last + 1

    # The arithmetic of a step, which FP8 replaces.

    @property
    def softmax(self) -> OnlineSoftmax:
        return OnlineSoftmax(
            RegisterRows(), self.inputs.rules.unbounded, LAZY_SLACK, self.tiles.software_exp2
        )

    def rules_for(self, work: Work, key_slot: Index) -> Rules:
        return work.rules

    def multiply(self, query: Matrix, keys: Matrix) -> wgmma.Pending:
        return wgmma.start(query, keys.T)

    def narrow(self, weights: Array) -> Array:
        return weights.astype(self.inputs.key.dtype)

    def no_output(self) -> Any:
        return zeros(self.value_size)

    def mix(self, weights: Array, output: Any, values: Matrix) -> Callable[[], Any]:
        """Starts `output + weights @ values`, and returns the function that waits for it."""
        pending = wgmma.start(weights, values.columns(0, self.value_size), output)
        return functools.partial(wgmma.finish, pending)

    def shrink(self, output: Any, factors: Array) -> Any:
        return shrink_rows(output, factors)

    def normalise(self, output: Any, factors: Array) -> Array:
        return output * self.softmax.rows.spread(factors, output)

    def skip_unseen(self, work: Work, done: Array, turns: Turns) -> Index:
        """Passes over the first blocks, where only later warpgroups see anything. Returns their number."""
        band, start = work.rules.band, work.query_start + self.part * TILE_ROWS
        if band.right is None and band.query_lengths is None and band.num_queries % self.tiles.block_q == 0:
            return 0
        _, stop = band.key_span(start, start + TILE_ROWS)

        def is_unseen(step: Array) -> Array:
            return (step < work.walk.count - 1) & (work.walk.step(step)[0] * self.tiles.block_kv >= stop)

        def skip(step: Array) -> Array:
            self.shared.key_ring.wait(done + step)
            self.shared.key_ring.release(done + step)
            turns.wait()
            turns.hand_on()
            self.shared.value_ring.wait(done + step)
            self.shared.value_ring.release(done + step)
            return step + 1

        return lax.while_loop(is_unseen, skip, jnp.int32(0))

    def take_queries(self, work: Work) -> tuple[Work, Matrix]:
        """Float32 queries are not the loader's to copy: they are scaled and rounded on their way in."""
        if self.inputs.units is None:
            return work, self.query_matrix(self.shared.query_ring.wait(self.query_item(work.job.number)))
        (work, narrowed), query = self.narrow_queries(work, self.part), self.query_matrix(self.warpgroup)
        query.write(narrowed)
        plgpu.commit_smem()  # The matmuls may now read the queries.
        return work, query

    def store(self, work: Work, output: Array, statistics: Statistics) -> None:
        if self.inputs.units is None:
            slot = self.shared.query_ring.ready.slot(self.query_item(work.job.number))
            target = self.tokens(self.outputs.output, work, self.part)
            copies.store_tile(output, self.shared.queries[slot].columns(0, self.value_size), target)
        else:
            self.store_float32(work, self.part, output, self.inputs.units)
        self.store_statistics(work, self.part, statistics)
        if self.tiles.query_stages == 1:
            self.release_queries(work.job.number)

    def release_queries(self, number: Array) -> None:
        if self.inputs.units is None:
            copies.wait_for_stores()  # The slot holds the output until the store has read it.
            self.shared.query_ring.release(self.query_item(number))

    def query_item(self, number: Array) -> Array:
        return number * self.tiles.warpgroups + self.warpgroup

    def query_target(self, slot: Any) -> Matrix:
        return self.shared.queries[slot].columns(0, round_up(self.inputs.query.shape[-1], 16))

    def query_matrix(self, slot: Any) -> Matrix:
        return self.shared.queries[slot].columns(0, self.head_size)
