"""Handing tiles to persistent blocks, one block for each multiprocessor."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.ptx.assembly import INT, Ref, lane_index, ptx, uniform, warp_index, with_twin
from pallas_flash.backends.gpu.ptx.barriers import Pipeline, divide
from pallas_flash.backends.gpu.ptx.launch import block_index
from pallas_flash.core.operands import pytree
from pallas_flash.core.tile import Index


class Job(NamedTuple):
    number: Array  # How many jobs this block has had before.
    head: Array  # Counted through all sequences.
    rank: Array  # Which of the head's tiles.
    part: Index = 0  # Which part of the tile's walk.


class Tickets(Protocol):
    """Jobs by their numbers, which is all that blocks need to draw them from a counter."""

    @property
    def tickets(self) -> Index: ...

    def job(self, number: Array, ticket: Array) -> Any: ...


class Schedule(NamedTuple):
    """Heads go in sections that fit the L2 cache. Within one, tiles go by rank, the longest first."""

    heads: int
    tiles: int
    section: int
    multiprocessors: int
    on_demand: bool  # Whether blocks draw tickets from a counter as they finish, rather than in rotation.
    mirrored: bool = False  # Whether the last rank goes first instead.
    tail: int = 0  # The last ranks, which all heads take together. Many short tiles end at nearly one time.
    parts: int = 1  # Into how many jobs each tile's walk is split.
    sequences: int = 1  # Over which the heads are counted, if one head of all sequences is to go together.
    run: int = 1  # How many jobs in a row one ticket stands for.

    @property
    def tickets(self) -> int:
        return self.heads * self.tiles * self.parts // self.run

    @property
    def blocks(self) -> int:
        return min(self.tickets, self.multiprocessors)

    def counter(self) -> Array | None:
        return jnp.zeros((1,), jnp.int32) if self.on_demand else None

    def job(self, number: Array, ticket: Array) -> Job:
        if self.parts > 1:
            ticket, part = divide(ticket, self.parts)
            return self._replace(parts=1).job(number, ticket)._replace(part=part)
        if self.sequences > 1:
            job = self._replace(sequences=1).job(number, ticket)
            head, sequence = divide(job.head, self.sequences)
            return job._replace(head=sequence * (self.heads // self.sequences) + head)
        if self.tail:
            before = self._replace(tiles=self.tiles - self.tail, tail=0)
            early, is_early = before.job(number, ticket), ticket < before.tickets
            rank, head = divide(ticket, self.heads)
            return Job(number, jnp.where(is_early, early.head, head), jnp.where(is_early, early.rank, rank))
        # A short section goes first, where it cannot leave multiprocessors idle.
        short = self.heads % self.section
        section, place = divide(jnp.maximum(ticket - short * self.tiles, 0), self.section * self.tiles)
        rank, head = divide(place, self.section)
        head += short + section * self.section
        if short:
            is_early, (early_rank, early_head) = ticket < short * self.tiles, divide(ticket, short)
            rank, head = jnp.where(is_early, early_rank, rank), jnp.where(is_early, early_head, head)
        return Job(number, head, self.tiles - 1 - rank if self.mirrored else rank)


def count_parts(jobs: int, at_once: int, length: int, most: int, overhead: int) -> int:
    """Into how many parts walks of `length` tokens are best split, if so many jobs run `at_once`.

    Starting a part and joining it takes as long as `overhead` tokens, and so does launching the join.
    """

    def duration(parts: int) -> float:
        extra = overhead * (parts > 1)
        return pl.cdiv(jobs * parts, at_once) * (length / parts + extra) + extra

    return 1 if jobs >= 2 * at_once else min(range(1, max(min(most, at_once), 1) + 1), key=duration)


def even_sections(heads: int, least: int) -> int:
    """The size of a section, if heads that are left over join the others."""
    return pl.cdiv(heads, max(heads // least, 1))


@pytree
class Queue:
    """Passes the tickets that the loader draws on to the warpgroups that compute."""

    tickets: Ref
    pipeline: Pipeline

    @classmethod
    def declare(cls, readers: int, lone_warps: int = 0) -> "Queue":
        return cls(plgpu.SMEM((2,), jnp.int32), Pipeline.declare(2, readers=readers, lone_warps=lone_warps))

    def lead[T](self, schedule: Tickets, counter: Ref, work: Callable[[Job, T], T], state: T) -> T:
        """The loader's loop over this block's jobs."""

        return _run(schedule, functools.partial(self._draw, counter), work, state)

    def lead_together[T](self, schedule: Tickets, counter: Ref, work: Callable[[Any, T], T], state: T) -> T:
        """The same for a whole warpgroup that loads, and that counts among the readers."""

        def draw(number: Array) -> Array:
            @pl.when(warp_index() == 0)
            def _() -> None:
                self._draw(counter, number)

            return self._receive(number)

        return _run(schedule, draw, work, state)

    def follow[T](self, schedule: Tickets, work: Callable[[Job, T], T], state: T) -> T:
        """A computing warpgroup's loop over the same jobs."""
        return _run(schedule, self._receive, work, state)

    def _draw(self, counter: Ref, number: Array) -> Array:
        ticket = increment(counter)
        self.tickets[self.pipeline.acquire(number)] = ticket
        self.pipeline.ready.arrive(number)
        return ticket

    def _receive(self, number: Array) -> Array:
        ticket = uniform(self.tickets[self.pipeline.wait(number)])
        self.pipeline.release(number)
        return ticket


def _run[T](schedule: Tickets, draw: Callable[[Array], Array], work: Callable[[Job, T], T], state: T) -> T:
    """A `Schedule` may also go in rotation, and put several jobs on a ticket."""
    run = schedule.run if isinstance(schedule, Schedule) else 1

    def ticket_for(number: Array) -> Array:
        if isinstance(schedule, Schedule) and not schedule.on_demand:
            return block_index() + number * schedule.blocks
        return draw(number)

    def step(carry: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
        number, ticket, state = carry
        if run == 1:
            state = work(schedule.job(number, ticket), state)
        else:
            one = lambda n, state: work(schedule.job(number * run + n, ticket * run + n), state)
            state = lax.fori_loop(0, run, one, state)
        return number + 1, ticket_for(number + 1), state

    zero = jnp.int32(0)
    return lax.while_loop(lambda carry: carry[1] < schedule.tickets, step, (zero, ticket_for(zero), state))[2]


def _increment_twin(counter: Ref) -> Any:
    value = counter[0]
    counter[0] = value + 1
    return value


@with_twin(_increment_twin)
def increment(counter: Ref) -> Any:
    text = """.reg .pred p; setp.eq.b32 p, $lane, 0; mov.b32 $out, 0;
        @p atom.relaxed.gpu.global.add.s32 $out, [$counter], 1;"""
    return uniform(ptx(text, INT, lane=lane_index(), counter=counter))
