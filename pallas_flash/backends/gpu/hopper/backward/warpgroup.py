"""One step of the backward kernel: five matmuls, shared by two warpgroups.

dQ needs dS from both warpgroups: they exchange it through shared memory, and add their pieces of dQ to a
workspace in global memory, or hand them on in a `relay`.

With 128 keys, each warpgroup owns 64 of them. Large heads leave registers for only 64 keys in all. Then the
warpgroups divide the queries to compute the scores, and the columns to accumulate dK and dV.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.passes.backward_pass import Head, KeyBlock, Share
from pallas_flash.backends.gpu.common.scheduler import Job
from pallas_flash.backends.gpu.common.tile import zeros
from pallas_flash.backends.gpu.hopper.backward.steps import WARPGROUPS, Steps, d_query_pieces
from pallas_flash.backends.gpu.ptx import copies, direct, sums, wgmma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.shared import PANEL, Matrix, round_up


class _Sums(NamedTuple):
    d_key: Array
    d_value: Array


class Warpgroup:
    """One of the two warpgroups that compute, and its share of each matmul."""

    def __init__(self, kernel: Steps, index: int) -> None:
        self.kernel, self.index, self.tiles, self.shared = kernel, index, kernel.tiles, kernel.shared
        block_q, head_size, value_size = self.tiles.block_q, kernel.head_size, kernel.value_size
        self.pieces = d_query_pieces(head_size, block_q)[1 - index :: WARPGROUPS]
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
        slot = shared.key_pipeline.wait(job.number)
        keys, values = shared.keys[slot], shared.values[slot]
        start = _Sums(zeros(self.key_columns[1]), zeros(self.value_columns[1]))
        visit = functools.partial(self.visit, tile, keys, values, done)
        now_done, total = self.kernel.for_each_step(tile, visit, done, start)
        self.release_keys_before(job, when=now_done == done)
        self.store(tile, total, keys, values)
        if self.tiles.key_stages == 1:
            self.release_keys(job.number)
        self.report_before(now_done, done, later_stores=2 if self.kernel.inputs.descales is None else 0)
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
        slot = shared.query_pipeline.wait(item)
        queries, d_outputs = shared.queries[slot], shared.d_outputs[slot]
        products = self.start_scores(keys, queries, kernel.head_size)  # Sᵀ = K Qᵀ
        shared.d_output_pipeline.wait(item)
        d_weights = self.start_scores(values, d_outputs, kernel.value_size)  # dPᵀ = V dOᵀ
        self.report_before(item, first_item)
        self.release_keys_before(tile.job, when=item == first_item)
        exchanged, staged = shared.d_scores[item & self.tiles.exchange_stages - 1], kernel.inputs.staged
        weights, d_scores = kernel.score_gradient(
            head.rules if staged is None else staged.into(head.rules, self.mine(exchanged).read()),
            kernel.locate(tile, head.rules, block, is_listed_partial, self.share),
            kernel.terms_in(shared.terms, slot),
            self.share,
            wgmma.finish(products, later=1),
            lambda: wgmma.finish(d_weights),
        )

        def start_d_value(weights: Matrix | Array) -> wgmma.Pending:
            return wgmma.start(weights, d_outputs.columns(*self.value_columns), total.d_value)  # dV += Pᵀ dO

        if (consumed := shared.consumed) is not None:
            pl.when(item > 0)(lambda: consumed.wait(item - 1))
        self.mine(exchanged).write(d_scores)
        if shared.weights is None:
            d_value = start_d_value(weights)
        else:
            self.mine(shared.weights[item & 1]).write(weights)
        if self.tiles.relay:
            copies.wait_for_stores()  # The last step's dQ has left, which all warps learn from the exchange.
        shared.exchanged.publish(item)
        shared.exchanged.wait(item)
        d_queries = self.start_d_queries(keys, exchanged)  # dQᵀ = Kᵀ dSᵀ
        if shared.weights is not None:
            d_value = start_d_value(shared.weights[item & 1].T)
        left = d_scores if shared.weights is None else exchanged.T
        d_key = wgmma.start(left, queries.columns(*self.key_columns), total.d_key)  # dK += dSᵀ Q
        if self.tiles.relay:
            self.relay_d_query(tile, head, block, item, *d_queries)
        else:
            self.add_d_queries(kernel.sum_of(tile, head), block, item, d_queries)
        if consumed is not None:
            consumed.arrive(item)
        total = _Sums(wgmma.finish(d_key), wgmma.finish(d_value))
        shared.query_pipeline.release(item)
        shared.d_output_pipeline.release(item)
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

    def relay_d_query(
        self, tile: KeyBlock, head: Head, block: Array, item: Array, started: wgmma.Pending
    ) -> None:
        kernel, shared, [piece] = self.kernel, self.shared, self.pieces

        def send(total: Array) -> None:
            assert shared.rounded is not None
            target = kernel.query_tokens(kernel.outputs.d_query, tile, head, block)
            target = target._replace(start=target.start + piece.query)
            d_query = kernel.scaling(tile).d_query(total)
            if kernel.inputs.descales is None:
                through = piece.of(shared.rounded[0])
                through.T.write(d_query)
                copies.store_together(through, target)
            else:
                direct.store_tokens(d_query, target, piece.column, transposed=True)

        wait = functools.partial(wgmma.finish, started, later=1)
        if shared.semaphore is None:
            return send(wait())
        total = piece.within(kernel.outputs.workspace.at[head.row, block])
        shared.semaphore.hand_on(item, piece, kernel.head_size, total, wait, send)

    def add_d_queries(self, row: Array, block: Array, item: Array, started: list[wgmma.Pending]) -> None:
        later = 1 + self.tiles.shares_keys  # The matmuls that were started after these.
        total, semaphore = self.kernel.outputs.workspace, self.shared.semaphore
        through = self.shared.d_queries.at[self.index] if self.tiles.staged else None
        if semaphore is not None:
            semaphore.enter(item)
        for number, (piece, product) in enumerate(zip(self.pieces, started, strict=True), 1):
            part = wgmma.finish(product, later + len(started) - number)
            sums.add(part, piece.within(total.at[row, block]), through)
        if semaphore is not None and not self.tiles.staged:
            semaphore.leave(item)

    def report_before(self, item: Array, first_item: Array, later_stores: int = 0) -> None:
        """Staged additions land a while after their step, so they are reported from within the next one."""
        if (semaphore := self.shared.semaphore) is not None and self.tiles.staged:
            pl.when(item > first_item)(lambda: semaphore.leave(item - 1, later_stores))

    def store(self, tile: KeyBlock, total: _Sums, keys: Matrix, values: Matrix) -> None:
        kernel, shared, first_key = self.kernel, self.shared, self.share.first_key
        scaling = kernel.scaling(tile)
        gradients = scaling.d_value(total.d_value), scaling.d_key(total.d_key)
        through = values.columns(*self.value_columns), keys.columns(*self.key_columns)
        targets = [tile.tokens(ref, first_key) for ref in (kernel.outputs.d_value, kernel.outputs.d_key)]
        shared.finished.arrive(tile.job.number)
        shared.finished.wait(tile.job.number)
        if kernel.inputs.descales is None:
            return copies.store_tiles(gradients, [x.rows(first_key, TILE_ROWS) for x in through], targets)
        for gradient, matrix, target in zip(gradients, through, targets, strict=True):
            direct.store_tokens(gradient, target, matrix.column)

    def release_keys_before(self, job: Job, when: Array) -> None:
        """With a second slot, a job's is released from within the next, whose matmuls hide the wait."""
        if self.tiles.key_stages > 1:
            pl.when(when & (job.number > 0))(lambda: self.release_keys(job.number - 1))

    def release_keys(self, number: Array) -> None:
        copies.wait_for_stores()  # The slot holds dK and dV until the stores have read them.
        self.shared.key_pipeline.release(number)


def _half(size: int, which: int) -> tuple[int, int]:
    """The start and size of one of two spans of whole panels."""
    middle = round_up(size // 2, PANEL)
    return (middle, size - middle) if which else (0, middle)
