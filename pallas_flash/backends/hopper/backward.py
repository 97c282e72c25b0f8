"""The backward kernel: one pass, five matmuls for each block.

dQ needs dS from both warpgroups: they exchange it through shared memory, and add their pieces of dQ to a
workspace in global memory.

With 128 keys, each warpgroup owns 64 of them. Large heads leave registers for only 64 keys in all. Then the
warpgroups divide the queries to compute the scores, and the columns to accumulate dK and dV.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.hopper.order import spaced_out
from pallas_flash.backends.hopper.tiles import CACHE_BYTES, BackwardTiles
from pallas_flash.backends.mosaic import backward_pass, copies, direct, operands, query_gradient, sums, wgmma
from pallas_flash.backends.mosaic.assembly import TILE_ROWS, Ref, warp_index
from pallas_flash.backends.mosaic.backward_pass import (
    BackwardKernel,
    Given,
    Head,
    Inputs,
    KeyBlock,
    Outputs,
    Share,
)
from pallas_flash.backends.mosaic.barriers import Barriers, Ring
from pallas_flash.backends.mosaic.copies import Tokens
from pallas_flash.backends.mosaic.launch import launch, specialize, warpgroup_index, warpgroups_for
from pallas_flash.backends.mosaic.scheduler import Job, Queue
from pallas_flash.backends.mosaic.shared import PANEL, Buffer, Matrix, round_up
from pallas_flash.backends.mosaic.tile import zeros
from pallas_flash.core.config import Target

WARPGROUPS = 2


class Scratch(NamedTuple):
    keys: Buffer  # dK and dV leave through the slots that held the keys and values.
    values: Buffer
    queries: Buffer
    d_outputs: Buffer
    terms: Ref
    d_scores: Buffer
    weights: Buffer | None
    d_queries: Ref
    key_ring: Ring
    query_ring: Ring
    d_output_ring: Ring
    exchanged: Barriers  # Both warpgroups have written a step's dS, and so are done with the step before.
    finished: Barriers  # Both warpgroups are done with a tile's keys and values.
    gate: Ring | None  # If deterministic: a step may add to dQ, and its additions have landed.
    landing: Barriers
    queue: Queue


def scratch(
    tiles: BackwardTiles, head_size: int, value_size: int, dtype: Any, num_terms: int, deterministic: bool
) -> Scratch:
    piece = _pieces(head_size, tiles.block_q)[0]
    exchange = Buffer.declare(2, tiles.block_q, tiles.block_kv, dtype)
    return Scratch(
        Buffer.declare(tiles.key_stages, tiles.block_kv, head_size, dtype),
        Buffer.declare(tiles.key_stages, tiles.block_kv, value_size, dtype),
        Buffer.declare(tiles.stages, tiles.block_q, head_size, dtype),
        Buffer.declare(tiles.stages, tiles.block_q, value_size, dtype),
        plgpu.SMEM((tiles.stages * num_terms * tiles.block_q,), jnp.int32),
        exchange,
        exchange if tiles.shares_keys else None,
        plgpu.SMEM((WARPGROUPS, PANEL, piece.num_queries), jnp.float32) if tiles.staged else None,
        Ring.declare(tiles.key_stages, readers=WARPGROUPS, copies=2),
        Ring.declare(tiles.stages, readers=WARPGROUPS, copies=2),
        Ring.declare(tiles.stages, readers=WARPGROUPS),
        Barriers.declare(1, from_warpgroups=WARPGROUPS),
        Barriers.declare(1, from_warpgroups=WARPGROUPS),
        Ring.declare(1, readers=WARPGROUPS) if deterministic else None,
        Barriers.declare(1, from_loader=1),
        Queue.declare(WARPGROUPS, lone_warps=int(deterministic)),
    )


def backward(
    given: Given, tiles: BackwardTiles, target: Target, deterministic: bool
) -> tuple[Array, Array, Array]:
    problem = given.problem
    schedule = backward_pass.schedule_for(problem, tiles.block_kv, target, CACHE_BYTES, deterministic)
    schedule = spaced_out(schedule, problem) if deterministic else schedule

    def kernel(inputs: Inputs, outputs: Outputs, shared: Scratch) -> None:
        _Kernel(inputs, outputs, shared, tiles, schedule, problem.batch_shape).run()

    def start(inputs: Inputs, outputs: Outputs) -> Outputs:
        sizes = inputs.key.shape[-1], inputs.value.shape[-1]
        shared = scratch(tiles, *sizes, inputs.key.dtype, backward_pass.count_terms(problem), deterministic)
        blocks, groups = schedule.blocks, warpgroups_for(WARPGROUPS, 1 + deterministic)
        return launch(
            kernel, inputs, outputs, shared, name="flash_backward", blocks=blocks, warpgroups=groups
        )

    pieces = _pieces(problem.key.shape[-1], tiles.block_q)
    workspace = query_gradient.Workspace(
        given, tiles.block_q, pieces, sums.load, lambda x, to: to.write(x), _send
    )
    total, d_key, d_value = backward_pass.run(
        start, given, tiles, schedule, workspace.zeros(), 1, deterministic
    )
    return workspace.finish(total), d_key, d_value


def _pieces(head_size: int, block_q: int) -> list[query_gradient.Piece]:
    """At least two, so that both warpgroups have one."""
    return query_gradient.pieces(head_size, block_q, splits=WARPGROUPS if head_size <= PANEL else 1)


def _send(source: Matrix, target: Tokens) -> None:
    plgpu.commit_smem()  # Every warp has written its columns.
    pl.when(warp_index() == 0)(lambda: copies.store(source, target))
    copies.wait_for_stores()


class _Sums(NamedTuple):
    d_key: Array
    d_value: Array


@dataclasses.dataclass(frozen=True)
class _Kernel(BackwardKernel[Scratch, BackwardTiles]):
    def run(self) -> None:
        """Both roles count the blocks of queries that have passed through the rings, over all jobs."""

        def load() -> None:
            self.shared.queue.lead(self.schedule, self.outputs.counter, self.load, jnp.int32(0))

        def compute() -> None:
            # A copy of the code for each warpgroup makes its addresses constants, which need no registers.
            for index in range(WARPGROUPS):
                pl.when(warpgroup_index() == index)(_Warpgroup(self, index).run)

        def keep_gate() -> None:
            self.shared.queue.follow(self.schedule, self.keep_gate, jnp.int32(0))

        specialize(WARPGROUPS, compute, load, *([] if self.shared.gate is None else [keep_gate]))

    def keep_gate(self, job: Job, done: Array) -> Array:
        """Lets each step add to dQ once all earlier keys have. That takes a warp that has time to wait."""
        tile, gate = self.key_block(job), self.shared.gate
        assert gate is not None

        def admit(head: Head, step: Array, item: Array, _: None) -> None:
            block = head.walk.step(step)[0]
            turn = self.outputs.turns.at[head.row, block, 0]
            sums.wait_for_turn(turn, self.place(tile, head, block))
            gate.ready.arrive(item)
            gate.free.wait(item)
            sums.end_turn(turn)

        return self.for_each_step(tile, admit, done, None)[0]

    def for_each_step[T](self, tile: KeyBlock, visit: Any, done: Array, state: T) -> tuple[Array, T]:
        """Calls `visit(head, step, item, state)` for each head and each of its blocks that see the tile."""

        def visit_head(head: Head, carry: tuple[Array, T]) -> tuple[Array, T]:
            (done, state), count = carry, head.walk.count
            return done + count, lax.fori_loop(
                0, count, lambda step, x: visit(head, step, done + step, x), state
            )

        return self.for_each_head(tile, visit_head, (done, state))

    def load(self, job: Job, done: Array) -> Array:
        inputs, shared, tile = self.inputs, self.shared, self.key_block(job)
        band = operands.select(inputs.rules.band, self.batch_shape, tile.batch, 0)
        sources = [self.key_tokens(ref, tile) for ref in (inputs.key, inputs.value)]
        if self.tiles.key_stages == 1:  # The slot will be busy until the previous dK and dV have left.
            for source in sources:
                copies.prefetch(source, self.tiles.block_kv)

        def load_keys() -> None:
            slot = shared.key_ring.acquire(job.number)
            for source, buffer in zip(sources, (shared.keys, shared.values), strict=True):
                copies.load_within(
                    source, band.key_limit, buffer[slot], shared.key_ring.ready, job.number, shared.landing
                )

        def load_step(head: Head, step: Array, item: Array, _: None) -> None:
            block = head.walk.step(step)[0]

            def load_block(ref: Ref, buffer: Buffer, ring: Ring) -> Array:
                source, slot = self.query_tokens(ref, tile, head, block), ring.acquire(item)
                copies.load_within(source, band.query_limit, buffer[slot], ring.ready, item, shared.landing)
                return slot

            terms = self.terms_in(shared.terms, load_block(inputs.query, shared.queries, shared.query_ring))
            copies.load_flat(inputs.terms.at[head.row, block], terms, shared.query_ring.ready, item)
            load_block(inputs.d_output, shared.d_outputs, shared.d_output_ring)
            # The first queries go ahead of the keys, because their slot comes free sooner.
            pl.when(item == done)(load_keys)

        now_done, _ = self.for_each_step(tile, load_step, done, None)
        pl.when(now_done == done)(load_keys)
        return now_done


class _Warpgroup:
    """One of the two warpgroups that compute, and its share of each matmul."""

    def __init__(self, kernel: _Kernel, index: int) -> None:
        self.kernel, self.index, self.tiles, self.shared = kernel, index, kernel.tiles, kernel.shared
        block_q, head_size, value_size = self.tiles.block_q, kernel.head_size, kernel.value_size
        self.pieces = _pieces(head_size, block_q)[1 - index :: WARPGROUPS]
        if self.tiles.shares_keys:
            self.share = Share(0, index * block_q // 2, block_q // 2)
            self.key_columns, self.value_columns = _half(head_size, index), _half(value_size, 1 - index)
        else:
            self.share = Share(index * TILE_ROWS, 0, block_q)
            self.key_columns, self.value_columns = (0, head_size), (0, value_size)

    def run(self) -> None:
        self.shared.queue.follow(self.kernel.schedule, self.differentiate, jnp.int32(0))
        copies.wait_for_stores()  # Shared memory must outlive the last store.

    def differentiate(self, job: Job, done: Array) -> Array:
        tile, shared = self.kernel.key_block(job), self.shared
        slot = shared.key_ring.wait(job.number)
        keys, values = shared.keys[slot], shared.values[slot]
        start = _Sums(zeros(self.key_columns[1]), zeros(self.value_columns[1]))
        visit = functools.partial(self.visit, tile, keys, values, done)
        now_done, total = self.kernel.for_each_step(tile, visit, done, start)
        self.report_before(now_done, done)
        self.store(tile, total, keys, values)
        return now_done

    def visit(
        self,
        tile: KeyBlock,
        keys: Matrix,
        values: Matrix,
        first_item: Array,
        head: Head,
        step: Array,
        item: Array,
        total: _Sums,
    ) -> _Sums:
        kernel, shared, (block, is_listed_partial) = self.kernel, self.shared, head.walk.step(step)
        slot = shared.query_ring.wait(item)
        queries, d_outputs = shared.queries[slot], shared.d_outputs[slot]
        products = self.start_scores(keys, queries, kernel.head_size)  # Sᵀ = K Qᵀ
        shared.d_output_ring.wait(item)
        d_weights = self.start_scores(values, d_outputs, kernel.value_size)  # dPᵀ = V dOᵀ
        self.report_before(item, first_item)
        weights, d_scores = kernel.score_gradient(
            head.rules,
            kernel.locate(tile, head.rules, block, is_listed_partial, self.share),
            kernel.terms_in(shared.terms, slot),
            self.share,
            wgmma.finish(products, later=1),
            lambda: wgmma.finish(d_weights),
        )

        def start_d_value(weights: Matrix | Array) -> wgmma.Pending:
            return wgmma.start(weights, d_outputs.columns(*self.value_columns), total.d_value)  # dV += Pᵀ dO

        exchanged = shared.d_scores[item & 1]
        self.mine(exchanged).write(d_scores)
        if shared.weights is None:
            d_value = start_d_value(weights)
        else:
            self.mine(shared.weights[item & 1]).write(weights)
        shared.exchanged.publish(item)
        shared.exchanged.wait(item)
        d_queries = self.start_d_queries(keys, exchanged)  # dQᵀ = Kᵀ dSᵀ
        if shared.weights is not None:
            d_value = start_d_value(shared.weights[item & 1].T)
        left = d_scores if shared.weights is None else exchanged.T
        d_key = wgmma.start(left, queries.columns(*self.key_columns), total.d_key)  # dK += dSᵀ Q
        self.add_d_queries(head, block, item, d_queries, later=1 + self.tiles.shares_keys)
        total = _Sums(wgmma.finish(d_key), wgmma.finish(d_value))
        shared.query_ring.release(item)
        shared.d_output_ring.release(item)
        return total

    def start_scores(self, keys: Matrix, queries: Matrix, size: int) -> wgmma.Pending:
        left, right = keys.rows(self.share.first_key, TILE_ROWS), queries.rows(*self.share[1:])
        return wgmma.start(left.columns(0, size), right.columns(0, size).T)

    def mine(self, exchange: Matrix) -> Matrix:
        """Where this warpgroup's tile goes in a `[queries, keys]` matrix."""
        return exchange.rows(*self.share[1:]).columns(self.share.first_key, TILE_ROWS).T

    def start_d_queries(self, keys: Matrix, d_scores: Matrix) -> list[wgmma.Pending]:
        return [
            wgmma.start(keys.columns(piece.column, PANEL).T, d_scores.rows(piece.query, piece.num_queries).T)
            for piece in self.pieces
        ]

    def add_d_queries(
        self, head: Head, block: Array, item: Array, started: list[wgmma.Pending], later: int
    ) -> None:
        total, gate = self.kernel.outputs.d_query, self.shared.gate
        through = self.shared.d_queries.at[self.index] if self.tiles.staged else None
        if gate is not None:
            gate.wait(item)
        for number, (piece, product) in enumerate(zip(self.pieces, started, strict=True), 1):
            part = wgmma.finish(product, later + len(started) - number)
            sums.add(part, total.at[head.row, block, piece.number], through)
        if gate is not None and not self.tiles.staged:
            sums.wait_for_additions()
            gate.release(item)

    def report_before(self, item: Array, first_item: Array) -> None:
        """Staged additions land a while after their step, so they are reported from within the next one."""
        if (gate := self.shared.gate) is not None and self.tiles.staged:
            sums.wait_for_additions()
            pl.when(item > first_item)(lambda: gate.release(item - 1))

    def store(self, tile: KeyBlock, total: _Sums, keys: Matrix, values: Matrix) -> None:
        kernel, shared, first_key = self.kernel, self.shared, self.share.first_key

        def store(part: Array, through: Matrix, columns: tuple[int, int], ref: Ref) -> None:
            target = Tokens(ref, tile.batch, tile.key_start + first_key, tile.head)
            if kernel.inputs.units is None:
                copies.store_tile(part, through.rows(first_key, TILE_ROWS).columns(*columns), target)
            else:
                direct.store_tokens(part, target, columns[0])

        d_key, d_value = (
            kernel.finished_d_key(tile, total.d_key),
            kernel.finished_d_value(tile, total.d_value),
        )
        shared.finished.arrive(tile.job.number)
        shared.finished.wait(tile.job.number)
        store(d_value, values, self.value_columns, kernel.outputs.d_value)
        store(d_key, keys, self.key_columns, kernel.outputs.d_key)
        copies.wait_for_stores()  # The slot holds dK and dV until the stores have read them.
        shared.key_ring.release(tile.job.number)


def _half(size: int, which: int) -> tuple[int, int]:
    """The start and size of one of two spans of whole panels."""
    middle = round_up(size // 2, PANEL)
    return (middle, size - middle) if which else (0, middle)
