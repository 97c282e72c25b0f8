"""A warpgroup's way through the blocks of keys of one job, and the three schedules of a step.

A step computes this block's `S = Q Kᵀ` and its softmax, and the block before's `O += P V`. Schedules
differ in what runs meanwhile. In all, warpgroups issue matmuls in turn, which overlap the others' softmax.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.passes.forward_pass import Work
from pallas_flash.backends.gpu.common.tile import masked_scores
from pallas_flash.backends.gpu.ptx import wgmma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, compute_now, keep_wide
from pallas_flash.backends.gpu.ptx.barriers import PingPong, Pipeline
from pallas_flash.backends.gpu.ptx.shared import Matrix
from pallas_flash.core.features.scores import Scores
from pallas_flash.core.numerics.softmax import OnlineSoftmax, Running
from pallas_flash.core.problem import Statistics
from pallas_flash.core.tile import Index

if TYPE_CHECKING:
    from pallas_flash.backends.gpu.hopper.forward import Kernel


class State(NamedTuple):
    running: Running
    weights: Array  # P of the last block, rounded.
    output: Any  # O of the blocks before that, as the arithmetic keeps it.


class Scored(NamedTuple):
    scores: Scores
    value_descale: Array | None  # Of the block, in FP8.


def overlapped(loop: "Mainloop", step: Array, state: State) -> State:
    """The softmax runs beside this warpgroup's own `P V`, which takes registers for two tiles of weights."""
    item = loop.done + step
    loop.ping_pong.wait()
    finish_qk = loop.start_qk(step, loop.keys.wait(item))
    finish_pv = loop.start_pv(state, loop.values.wait(item - 1))
    loop.ping_pong.hand_on()
    scored = finish_qk(1)
    running, weights, rescale = loop.update_softmax(state, scored)
    compute_now(running.total)
    output = finish_pv()
    loop.values.release(item - 1)
    return loop.next_state(running, weights, output, rescale, scored)


def waiting_early(loop: "Mainloop", step: Array, state: State) -> State:
    """One matmul after the other. Each one's block is waited for while the one before runs."""
    item = loop.done + step
    loop.ping_pong.wait()
    finish_pv = loop.start_pv(state, loop.values.ready.slot(item - 1))
    slot, output = loop.keys.wait(item), finish_pv()
    finish_qk = loop.start_qk(step, slot)
    loop.ping_pong.hand_on()
    loop.values.release(item - 1)
    loop.values.wait(item)
    scored = finish_qk(0)
    running, weights, rescale = loop.update_softmax(state, scored)
    return loop.next_state(running, weights, output, rescale, scored)


def waiting_late(loop: "Mainloop", step: Array, state: State) -> State:
    """One matmul after the other, and no block is waited for until it is needed, as pages arrive late."""
    item = loop.done + step
    loop.ping_pong.wait()
    output = loop.start_pv(state, loop.values.wait(item - 1))()
    loop.values.release(item - 1)
    finish_qk = loop.start_qk(step, loop.keys.wait(item))
    loop.ping_pong.hand_on()
    scored = finish_qk(0)
    running, weights, rescale = loop.update_softmax(state, scored)
    return loop.next_state(running, weights, output, rescale, scored)


@dataclasses.dataclass(frozen=True)
class Mainloop:
    kernel: "Kernel"
    work: Work
    query: Matrix
    done: Array  # The blocks of earlier jobs.
    ping_pong: PingPong
    softmax: OnlineSoftmax
    may_mask: bool = True

    @property
    def keys(self) -> Pipeline:
        return self.kernel.shared.key_pipeline

    @property
    def values(self) -> Pipeline:
        return self.kernel.shared.value_pipeline

    @property
    def schedule(self) -> Callable[["Mainloop", Array, State], State]:
        if self.kernel.tiles.overlap:
            return overlapped
        return waiting_late if self.kernel.arithmetic.reads_pages else waiting_early

    def run(self) -> tuple[Array, Statistics]:
        arithmetic, first = self.kernel.arithmetic, self.skip_unseen()
        last = self.done + self.work.walk.count - 1
        state = arithmetic.later_steps(self, first + 1, self.first_step(first))
        slot = self.values.ready.slot(last) if self.schedule is waiting_early else self.values.wait(last)
        finish_pv = self.start_pv(state, slot)

        def finish() -> Any:
            output = finish_pv()
            self.values.release(last)
            return output

        return arithmetic.conclude(self.work, state.running, finish)

    def first_step(self, step: Index) -> State:
        kernel, item, job = self.kernel, self.done + step, self.work.job.number
        finish_qk = self.start_qk(step, self.keys.wait(item))
        if kernel.tiles.query_stages > 1:
            pl.when(job > 0)(lambda: kernel.release_queries(job - 1))
        scores, value_descale = finish_qk(0)
        running, weights = self.softmax.first(scores)
        state = State(running, kernel.arithmetic.round(weights), kernel.arithmetic.no_output(value_descale))
        if self.schedule is waiting_early:
            self.values.wait(item)
        return state

    def step(self, step: Array, state: State) -> State:
        return self.schedule(self, step, state)

    def steps_from(self, step: Index, state: State) -> State:
        return lax.fori_loop(step, self.work.walk.count, self.step, state)

    def start_qk(self, step: Index, slot: Index) -> Callable[[int], Scored]:
        """Returns the function that waits for it, while so many later matmuls run on."""
        kernel, arithmetic = self.kernel, self.kernel.arithmetic
        tile, is_partial = kernel.locate(self.work, step, kernel.part)
        is_partial = is_partial if self.may_mask else jnp.bool_(False)
        pending = arithmetic.start_qk(self.query, kernel.shared.keys[slot].columns(0, kernel.head_size))

        def finish(later: int) -> Scored:
            rules, value_descale = arithmetic.descales_of(self.work, step)
            rules = kernel.with_operand(rules, slot)
            products = wgmma.finish(pending, later)
            self.keys.release(self.done + step)
            return Scored(masked_scores(rules, products, tile, is_partial), value_descale)

        return finish

    def start_pv(self, state: State, slot: Index) -> Callable[[], Any]:
        return self.kernel.arithmetic.start_pv(state.weights, state.output, self.kernel.shared.values[slot])

    def update_softmax(self, state: State, scored: Scored) -> tuple[Running, Array, Array]:
        running, weights, rescale = self.softmax.update(state.running, scored.scores)
        return running, keep_wide(weights), rescale

    def next_state(
        self, running: Running, weights: Array, output: Any, rescale: Array, block: Scored
    ) -> State:
        arithmetic = self.kernel.arithmetic
        rounded = arithmetic.round(weights)
        return State(running, rounded, arithmetic.rescale(output, rescale, block.value_descale))

    def skip_unseen(self) -> Index:
        """Passes over the first blocks, where only later warpgroups see anything. Returns their number."""
        work, done, tiles = self.work, self.done, self.kernel.tiles
        band, start = work.rules.band, self.kernel.first_query(work, self.kernel.part)
        if band.sides[1] is None and band.query_lengths is None and band.num_queries % tiles.block_q == 0:
            return 0
        _, stop = band.key_span(start, start + TILE_ROWS)

        def is_unseen(step: Array) -> Array:
            return (step < work.walk.count - 1) & (self.kernel.key_start(work, step) >= stop)

        def skip(step: Array) -> Array:
            self.keys.wait(done + step)
            self.keys.release(done + step)
            self.ping_pong.wait()
            self.ping_pong.hand_on()
            self.values.wait(done + step)
            self.values.release(done + step)
            return step + 1

        return lax.while_loop(is_unseen, skip, jnp.int32(0))
