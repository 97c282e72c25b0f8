"""One step of the backward kernel, in the two warpgroups that own keys: S, dP, dS, dV and dK.

dQ needs dS from both, so dS goes through shared memory. Then either they compute dQ `Together`, or a third
warpgroup does and they run `Apart`, which is faster but leaves them fewer registers.

With 128 keys, each warpgroup owns 64 of them. Large heads leave registers for only 64 keys in all. Then the
warpgroups divide the queries to compute the scores, and the columns to accumulate dK and dV.
"""

import abc
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.passes.backward_pass import Head, KeyBlock, Share
from pallas_flash.backends.gpu.common.passes.query_gradient import Piece
from pallas_flash.backends.gpu.common.scheduler import Job
from pallas_flash.backends.gpu.common.tile import zeros
from pallas_flash.backends.gpu.hopper.backward.d_query import Destination, start_d_query
from pallas_flash.backends.gpu.hopper.backward.recycler import Recycler
from pallas_flash.backends.gpu.hopper.backward.steps import WARPGROUPS, Steps
from pallas_flash.backends.gpu.ptx import copies, cp_async, direct, wgmma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.barriers import PingPong
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.shared import PANEL, Matrix, half


class _Sums(NamedTuple):
    d_key: Array
    d_value: Array


class _Keys(NamedTuple):
    """What stays the same through a job."""

    tile: KeyBlock
    first_item: Array
    keys: Matrix
    values: Matrix
    own: list[Matrix | Array]  # The warpgroup's rows of both.


class _Step(NamedTuple):
    head: Head
    block: Array
    item: Array
    queries: Matrix  # The columns whose dK the warpgroup sums.
    d_outputs: Matrix  # And those whose dV it sums.
    exchanged: Matrix  # Where the dS of both warpgroups goes.


class Warpgroup(abc.ABC):
    def __init__(self, kernel: Steps, index: int) -> None:
        self.kernel, self.index, self.tiles, self.shared = kernel, index, kernel.tiles, kernel.shared
        block_q, head_size, value_size = self.tiles.block_q, kernel.head_size, kernel.value_size
        if self.tiles.shares_keys:
            self.share = Share(0, index * block_q // 2, block_q // 2)
            self.key_columns, self.value_columns = half(head_size, index), half(value_size, 1 - index)
        else:
            self.share = Share(index * TILE_ROWS, 0, block_q)
            self.key_columns, self.value_columns = (0, head_size), (0, value_size)

    def run(self) -> None:
        self.ping_pong = PingPong(jnp.int32(self.index), WARPGROUPS if self.tiles.turns else 1)
        self.shared.queue.follow(self.kernel.schedule, self.differentiate, jnp.int32(0))
        copies.wait_for_stores()  # Shared memory must outlive the last store.

    def differentiate(self, job: Job, done: Array) -> Array:
        kernel, shared, tile = self.kernel, self.shared, self.kernel.key_block(job)
        slot = shared.key_pipeline.wait(job.number)
        keys, values = shared.keys[slot], shared.values[slot]
        own = [
            self.own_rows(keys).columns(0, kernel.head_size),
            self.own_rows(values).columns(0, kernel.value_size),
        ]
        held = _Keys(tile, done, keys, values, [x.read() if self.tiles.resident else x for x in own])
        start = _Sums(zeros(self.key_columns[1]), zeros(self.value_columns[1]))
        now_done, total = kernel.for_each_step(tile, functools.partial(self.visit, held), done, start)
        self.release_keys_before(job, when=now_done == done)
        scaling, outputs = kernel.scaling(tile), (kernel.outputs.d_value, kernel.outputs.d_key)
        gradients = [scaling.d_value(total.d_value), scaling.d_key(total.d_key)]
        self.store(held, gradients, [tile.tokens(ref, self.share.first_key) for ref in outputs])
        if self.tiles.key_stages == 1:
            self.release_keys(job.number)
        self.report_before(now_done, done, later_stores=2 if kernel.inputs.descales is None else 0)
        if self.tiles.recycles and not self.tiles.third_warpgroup:
            Recycler(kernel).report(job, later_stores=2)
        return now_done

    def visit(self, held: _Keys, head: Head, number: Array, item: Array, total: _Sums) -> _Sums:
        kernel, shared, (block, is_listed_partial) = self.kernel, self.shared, head.walk.step(number)
        slot = shared.query_pipeline.wait(item)
        queries, d_outputs = shared.queries[slot], shared.d_outputs[slot]
        products = self.start_scores(held.own[0], queries)  # Sᵀ = K Qᵀ
        shared.d_output_pipeline.wait(item)
        d_weights = self.start_scores(held.own[1], d_outputs)  # dPᵀ = V dOᵀ
        self.report_before(item, held.first_item)
        self.release_keys_before(held.tile.job, when=item == held.first_item)
        exchanged, staged = shared.d_scores[shared.exchange.ready.slot(item)], kernel.inputs.staged
        rules = head.rules if staged is None else staged.into(head.rules, self.mine(exchanged).read())
        located = kernel.locate(held.tile, head.rules, block, is_listed_partial, self.share)
        self.ping_pong.wait()
        weights, d_scores = kernel.score_gradient(
            rules,
            located,
            kernel.terms_in(shared.terms, slot),
            self.share,
            wgmma.finish(products, later=1),
            lambda: wgmma.finish(d_weights),
        )
        columns = queries.columns(*self.key_columns), d_outputs.columns(*self.value_columns)
        return self.accumulate(held, _Step(head, block, item, *columns, exchanged), weights, d_scores, total)

    @abc.abstractmethod
    def accumulate(self, held: _Keys, step: _Step, weights: Array, d_scores: Array, total: _Sums) -> _Sums:
        """The second half of a step: all that takes Pᵀ or dSᵀ."""

    @abc.abstractmethod
    def store_through_slots(self, held: _Keys, gradients: list[Array], targets: list[Tokens]) -> None:
        """Starts to store dV and dK, by way of the shared memory that held the job's keys and values."""

    @abc.abstractmethod
    def report_before(self, item: Array, first_item: Array, later_stores: int = 0) -> None:
        """Tells other blocks what the warpgroup added to dQ in the step before, if they do not know yet."""

    def start_scores(self, own: Matrix | Array, queries: Matrix) -> wgmma.Pending:
        return wgmma.start(own, queries.rows(*self.share[1:]).columns(0, own.shape[1]).T)

    def own_rows(self, keys: Matrix) -> Matrix:
        return keys.rows(self.share.first_key, TILE_ROWS)

    def mine(self, exchange: Matrix) -> Matrix:
        """Where this warpgroup's tile goes in a `[queries, keys]` matrix."""
        return exchange.rows(*self.share[1:]).columns(self.share.first_key, TILE_ROWS).T

    def store(self, held: _Keys, gradients: list[Array], targets: list[Tokens]) -> None:
        if self.kernel.inputs.descales is None:
            return self.store_through_slots(held, gradients, targets)
        starts = self.value_columns[0], self.key_columns[0]
        for gradient, target, start in zip(gradients, targets, starts, strict=True):
            direct.store_tokens(gradient, target, start)

    def release_keys_before(self, job: Job, when: Array) -> None:
        """With a second slot, a job's is released from within the next, whose matmuls hide the wait."""
        if self.tiles.key_stages > 1:
            pl.when(when & (job.number > 0))(lambda: self.release_keys(job.number - 1))

    def release_keys(self, number: Array) -> None:
        copies.wait_for_stores()  # The slot holds dK and dV until the stores have read them.
        self.shared.key_pipeline.release(number)


class Apart(Warpgroup):
    """One warpgroup runs half a step ahead, so its exponentials overlap the other's matmuls."""

    def accumulate(self, held: _Keys, step: _Step, weights: Array, d_scores: Array, total: _Sums) -> _Sums:
        shared, item = self.shared, step.item
        d_value = wgmma.start(weights, step.d_outputs, total.d_value)  # dV += Pᵀ dO
        d_key = wgmma.start(d_scores, step.queries, total.d_key)  # dK += dSᵀ Q
        self.ping_pong.hand_on()
        shared.exchange.acquire(item)
        self.mine(step.exchanged).write(d_scores)
        shared.exchange.ready.publish(item)
        total = total._replace(d_value=wgmma.finish(d_value, later=1))
        shared.d_output_pipeline.release(item)
        total = total._replace(d_key=wgmma.finish(d_key))
        shared.query_pipeline.release(item)
        return total

    def store_through_slots(self, held: _Keys, gradients: list[Array], targets: list[Tokens]) -> None:
        """The third warpgroup may still be reading the keys, so both go through the rows of the values."""
        for number, (gradient, target) in enumerate(zip(gradients, targets, strict=True)):
            if number:
                copies.wait_for_stores()
            through = self.own_rows(held.values).columns(0, gradient.shape[1])
            if gradient.shape[1] <= PANEL:
                copies.store_tiles([gradient], [through], [target])
            else:  # Such rows straddle lines of the cache, and TMA would be slow to take them.
                cp_async.store_tile(gradient, through, target)

    def report_before(self, item: Array, first_item: Array, later_stores: int = 0) -> None:
        """The third warpgroup reports its own additions."""


class Together(Warpgroup):
    """The warpgroups wait for each other's dS, and each computes some pieces of dQ."""

    def accumulate(self, held: _Keys, step: _Step, weights: Array, d_scores: Array, total: _Sums) -> _Sums:
        shared, item, pieces = self.shared, step.item, self.kernel.pieces[1 - self.index :: WARPGROUPS]
        # With two slots, the other warpgroup's last dS has shown that it is done with the one before.
        has_one_slot = self.tiles.exchange_stages == 1
        if has_one_slot:
            shared.exchange.acquire(item)
        self.mine(step.exchanged).write(d_scores)
        if shared.weights is None:
            d_value = wgmma.start(weights, step.d_outputs, total.d_value)  # dV += Pᵀ dO
        else:
            self.mine(shared.weights[item & 1]).write(weights)
        if self.tiles.relay:
            copies.wait_for_stores()  # The last step's dQ has left, which all warps learn from the exchange.
        shared.exchange.ready.publish(item)
        shared.exchange.wait(item)
        d_queries = {piece: start_d_query(piece, held.keys, step.exchanged) for piece in pieces}
        if shared.weights is not None:
            d_value = wgmma.start(shared.weights[item & 1].T, step.d_outputs, total.d_value)
        left = d_scores if shared.weights is None else step.exchanged.T
        d_key = wgmma.start(left, step.queries, total.d_key)  # dK += dSᵀ Q
        self.deliver(held.tile, step, d_queries)
        if has_one_slot:
            shared.exchange.release(item)
        total = _Sums(wgmma.finish(d_key), wgmma.finish(d_value))
        shared.query_pipeline.release(item)
        shared.d_output_pipeline.release(item)
        return total

    def deliver(self, tile: KeyBlock, step: _Step, started: dict[Piece, wgmma.Pending]) -> None:
        later = len(started) + self.tiles.shares_keys  # The matmuls that were started after the first.
        destination = Destination.enter(self.kernel, tile, step.head, step.block, step.item)
        for number, (piece, product) in enumerate(started.items()):
            earlier = destination.earlier(piece)  # It arrives while the matmul ends.
            part = wgmma.finish(product, later - number)
            destination.deliver(piece, part, self.kernel.staging(self.index), earlier)
        destination.discard(started)
        if self.shared.semaphore is not None and not self.tiles.staged:
            self.shared.semaphore.leave(step.item, staged=False)

    def store_through_slots(self, held: _Keys, gradients: list[Array], targets: list[Tokens]) -> None:
        through = held.values.columns(*self.value_columns), held.keys.columns(*self.key_columns)
        self.shared.finished.arrive(held.tile.job.number)
        self.shared.finished.wait(held.tile.job.number)
        copies.store_tiles(gradients, [self.own_rows(x) for x in through], targets)

    def report_before(self, item: Array, first_item: Array, later_stores: int = 0) -> None:
        """Staged additions land a while after their step, so they are reported from within the next one."""
        if (semaphore := self.shared.semaphore) is not None and self.tiles.staged:
            pl.when(item > first_item)(lambda: semaphore.leave(item - 1, True, later_stores))
