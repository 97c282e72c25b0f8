"""The forward kernel, after FlashAttention-2.

A block of threads keeps its queries and streams over the visible keys. Each warp owns whole rows of the
scores, so warps share nothing but the keys and values, which all of them help to load.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.ampere import grid
from pallas_flash.backends.gpu.ampere.rows import NarrowRows
from pallas_flash.backends.gpu.ampere.tiles import ForwardTiles
from pallas_flash.backends.gpu.common.inputs import Descales
from pallas_flash.backends.gpu.common.passes import forward_pass
from pallas_flash.backends.gpu.common.passes.forward_pass import ForwardKernel, Work
from pallas_flash.backends.gpu.common.scheduler import Job
from pallas_flash.backends.gpu.common.tile import masked_scores, zeros
from pallas_flash.backends.gpu.ptx import cp_async, mma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, keep_wide
from pallas_flash.backends.gpu.ptx.barriers import WARPS, divide
from pallas_flash.backends.gpu.ptx.cp_async import BlockBarrier
from pallas_flash.backends.gpu.ptx.launch import warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import Buffer, Matrix
from pallas_flash.core.config import Target
from pallas_flash.core.numerics.softmax import OnlineSoftmax, Running
from pallas_flash.core.problem import Problem, Result
from pallas_flash.core.tile import Index


class Scratch(NamedTuple):
    queries: Buffer  # A tile's output leaves through the slot that held its queries.
    keys: Buffer
    values: Buffer
    barrier: BlockBarrier


def scratch(tiles: ForwardTiles, head_size: int, value_size: int, dtype: Any) -> Scratch:
    return Scratch(
        Buffer.declare(tiles.block_q // TILE_ROWS, TILE_ROWS, max(head_size, value_size), dtype),
        Buffer.declare(tiles.stages, tiles.block_kv, head_size, dtype),
        Buffer.declare(tiles.stages, tiles.block_kv, value_size, dtype),
        BlockBarrier.declare(tiles.warpgroups),
    )


def forward(problem: Problem, descales: Descales | None, tiles: ForwardTiles, target: Target) -> Result:
    schedule = forward_pass.schedule_for(problem, tiles.block_q, target, tiles.cache_bytes, parts=tiles.parts)
    schedule = schedule._replace(on_demand=False)
    shared = scratch(tiles, *problem.head_sizes, problem.key.dtype)
    size = {"blocks": grid.count_blocks(schedule), "warpgroups": tiles.warpgroups}
    start = Kernel.launcher(shared, problem, tiles, schedule, name="flash_forward_mma", **size)
    return forward_pass.run(start, problem, descales, tiles, schedule, stores_remainder=True)


class Tile(NamedTuple):
    """64 queries."""

    part: Index
    work: Work
    queries: Matrix


type _State = tuple[list[Running], list[Array]]  # The softmax and the output of each of a warpgroup's tiles.


@dataclasses.dataclass(frozen=True)
class Kernel(ForwardKernel[Scratch, ForwardTiles]):
    """Keys and values are loaded in turn, a group of copies to a block, `2 * stages - 1` groups ahead."""

    def run(self) -> None:
        grid.run(self.attend, self.schedule, self.shared.barrier)

    def attend(self, job: Job) -> None:
        work, shared, stages = self.plan(job), self.shared, self.tiles.stages
        first = warpgroup_index() * self.tiles.tiles_each if self.tiles.warpgroups > 1 else 0
        tiles = [self.load_queries(work, first + index) for index in range(self.tiles.tiles_each)]
        for step in range(stages - 1):
            self.load_keys(work, step)
            self.load_values(work, step)
        self.load_keys(work, stages - 1)
        queries = [tile.queries for tile in tiles]

        def visit(step: Array, state: _State) -> _State:
            slot = divide(step, stages)[1]
            self.wait_for_next_block(shared.keys[slot])  # The values before these keys are used up.
            self.load_values(work, step + stages - 1)
            products = mma.dot_each(queries, shared.keys[slot].columns(0, self.head_size).T)  # S = Q Kᵀ
            self.wait_for_next_block(shared.values[slot])  # These keys are used up.
            self.load_keys(work, step + stages)
            running, weights, outputs = self.weigh(tiles, step, products, state)
            values = shared.values[slot].columns(0, self.value_size)
            return running, mma.dot_each(weights, values, outputs)  # O += P V

        no_sum = self.softmax.rows.partial_sum(zeros(8))
        start = Running(no_sum + jnp.finfo(jnp.float32).min, no_sum)
        state = [start] * len(tiles), [zeros(self.value_size)] * len(tiles)
        self.finish(tiles, *lax.fori_loop(0, work.walk.count, visit, state))

    @property
    def softmax(self) -> OnlineSoftmax:
        return OnlineSoftmax(NarrowRows(), self.inputs.rules.unbounded)

    def weigh(
        self, tiles: list[Tile], step: Array, products: list[Array], state: _State
    ) -> tuple[list[Running], list[Array], list[Array]]:
        """Returns the new state of each softmax, the weights, and the outputs so far at their new scale."""
        places = [self.locate(tile.work, step, tile.part) for tile in tiles]
        scores = [
            masked_scores(t.work.rules, x, *at) for t, x, at in zip(tiles, products, places, strict=True)
        ]
        running, weights, rescales = zip(*map(self.softmax.update, state[0], scores), strict=True)
        kept = [keep_wide(x).astype(self.shared.values.ref.dtype) for x in weights]
        return list(running), kept, list(map(self.rescale, state[1], rescales))

    def rescale(self, output: Array, factors: Array) -> Array:
        """Also by factors of 1: a branch to skip those keeps the softmax from overlapping `P V`."""
        return output * self.softmax.rows.spread(factors, output)

    def load_queries(self, work: Work, part: Index) -> Tile:
        """They join the first group of copies."""
        target = self.shared.queries[part].columns(0, self.head_size)
        if self.inputs.descales is None:
            cp_async.load(self.queries(work, part), work.rules.band.query_limit, target)
        else:
            work, narrowed = self.narrow_queries(work, part)
            mma.write(narrowed, target)
        return Tile(part, work, target)

    def load_keys(self, work: Work, step: Index) -> None:
        self._load(self.inputs.key, self.shared.keys, work, step)

    def load_values(self, work: Work, step: Index) -> None:
        self._load(self.inputs.value, self.shared.values, work, step, self.first_key(work))

    def _load(self, ref: Ref, buffer: Buffer, work: Work, step: Index, first: Index = 0) -> None:
        @pl.when(step < work.walk.count)
        def _() -> None:
            source, target = self.block(ref, work, step), buffer[divide(step, self.tiles.stages)[1]]
            cp_async.load(source, work.rules.band.key_limit, target, WARPS * self.tiles.warpgroups, first)

        cp_async.commit()

    def wait_for_next_block(self, block: Matrix) -> None:
        cp_async.wait(later=2 * self.tiles.stages - 2)
        self.prepare(block)
        self.shared.barrier.sync()

    def prepare(self, block: Matrix) -> None:
        """A thread's own copies into the block have landed, and no other thread has seen them yet."""

    def finish(self, tiles: list[Tile], states: list[Running], sums: list[Array]) -> None:
        outputs, softmax = [], self.softmax
        for (part, work, _), running, total in zip(tiles, states, sums, strict=True):
            normaliser, statistics = self.finish_softmax(softmax, running, work)
            self.store_statistics(work, part, statistics)
            outputs.append(total * softmax.rows.spread(normaliser, total))
            self.store_remainder(work, part, outputs[-1])
        if not self.writes_float32:
            return self.store(tiles, outputs)
        for tile, output in zip(tiles, outputs, strict=True):
            self.store_float32(tile.work, tile.part, output)

    def store(self, tiles: list[Tile], outputs: list[Array]) -> None:
        through = [self.shared.queries[tile.part].columns(0, self.value_size) for tile in tiles]
        self.wait_for_next_block(through[0])  # With no keys to visit, the queries may still be arriving.
        for output, matrix in zip(outputs, through, strict=True):
            mma.write(output, matrix)
        self.shared.barrier.sync()  # Every warp has written its rows.
        for tile, matrix in zip(tiles, through, strict=True):
            cp_async.store(matrix, self.output(tile.work, tile.part))
