"""Dividing the keys of a batch among workers. A worker has one block for each key head and tile of queries.

Work is counted in steps, the keys that a block takes at once. What one worker does for one sequence is a
*part*. It leaves a partial result in a slot, and the parts of a sequence have consecutive slots.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.ptx import private
from pallas_flash.backends.gpu.ptx.assembly import INT, lane_index, ptx, with_twin
from pallas_flash.backends.gpu.ptx.barriers import divide

# The steps of a sequence. Lanes may ask about different sequences.
type Steps = Callable[[Array], Array]


class Part(NamedTuple):
    sequence: Array
    start: Array
    stop: Array
    slot: Array
    is_first: Array
    num_parts: Array  # Of the sequence. Only its first part knows.


class EvenSplit(NamedTuple):
    """Lays all sequences end to end, by their traced lengths, and gives each worker an equal share.

    A sequence counts for one more step than it has. That pays for starting on it, and gives an empty one an
    owner. One with -1 steps is left to another kernel, and counts for nothing.
    """

    sequences: int
    workers: int

    @property
    def slots(self) -> int:
        """From one part to the next, the worker or the sequence moves on."""
        return self.workers + self.sequences - 1

    def for_each_part(self, worker: Array, steps: Steps, work: Callable[[Part], None]) -> None:
        _, total = self._ending_by(jnp.int32(2**31 - 1), steps)
        share = divide(total + self.workers - 1, self.workers)[0]
        start, stop = worker * share, jnp.minimum(worker * share + share, total)

        def visit(state: tuple[Array, Array]) -> tuple[Array, Array]:
            sequence, origin = state
            count = steps(sequence)
            first, last = jnp.maximum(start - origin - 1, 0), jnp.minimum(stop - origin - 1, count)
            num_parts = lax.div(origin + count, share) - worker + 1
            work(Part(sequence, first, last, worker + sequence, origin >= start, num_parts))
            return sequence + 1, origin + count + 1

        lax.while_loop(lambda state: state[1] < stop, visit, self._ending_by(start, steps))

    def _ending_by(self, limit: Array, steps: Steps) -> tuple[Array, Array]:
        """How many sequences end by `limit`, and where the last of them does. A warp looks at 32 at once."""
        lanes = 1 if private.is_interpreting() else 32

        def scan(chunk: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            origin, count, end = state
            sequence = chunk * lanes + lane_index()
            exists = sequence < self.sequences
            cost = jnp.where(exists, steps(jnp.minimum(sequence, self.sequences - 1)) + 1, 0)
            is_over = exists & (origin + running_sum(cost) <= limit)
            origin, count = origin + warp_sum(cost), count + warp_sum(jnp.where(is_over, 1, 0))
            return origin, count, end + warp_sum(jnp.where(is_over, cost, 0))

        return lax.fori_loop(0, pl.cdiv(self.sequences, lanes), scan, (jnp.int32(0),) * 3)[1:]


class FixedSplit(NamedTuple):
    """Cuts every sequence into parts of one size, so that its sums do not depend on the rest of the batch."""

    sequences: int
    size: int
    most_parts: int

    @property
    def workers(self) -> int:
        return self.sequences * self.most_parts

    @property
    def slots(self) -> int:
        return self.workers

    def for_each_part(self, worker: Array, steps: Steps, work: Callable[[Part], None]) -> None:
        sequence, number = divide(worker, self.most_parts)
        count, start = steps(sequence), number * self.size
        num_parts = divide(jnp.maximum(count - 1, 0), self.size)[0] + 1
        part = Part(sequence, start, jnp.minimum(start + self.size, count), worker, number == 0, num_parts)
        pl.when(number < num_parts)(lambda: work(part))


type Split = EvenSplit | FixedSplit


@with_twin(lambda value: value)
def warp_sum(value: Array) -> Array:
    """Over the lanes of a warp."""
    return ptx("redux.sync.add.s32 $out, $value, 0xffffffff;", INT, value=jnp.int32(value))


@with_twin(lambda value: value)
def running_sum(value: Array) -> Array:
    """Over this lane and those before it."""
    step = "shfl.sync.up.b32 other|exists, $out, {}, 0, 0xffffffff; @exists add.s32 $out, $out, other;"
    steps = " ".join(step.format(1 << i) for i in range(5))
    return ptx(f".reg .pred exists; .reg .b32 other; {steps}", value)
