"""The loader's spare warps round the dQ of finished heads, and zero their sums for later ones.

That saves a pass over dQ before the kernel and one after it, and the workspace holds only a few heads. A
*chore* does both for one strip of a sum. Chores and jobs are each drawn in order, and a head takes the memory
of one in an earlier section, so whatever a warp waits for is already under way.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.scheduler import Job, Schedule, increment
from pallas_flash.backends.gpu.hopper.backward import strips
from pallas_flash.backends.gpu.hopper.backward.steps import Steps, d_query_warpgroups
from pallas_flash.backends.gpu.ptx import sums
from pallas_flash.backends.gpu.ptx.assembly import Ref, nothing, with_twin
from pallas_flash.backends.gpu.ptx.barriers import WARPS, divide, unravel
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.shared import PANEL

# The rows of `Outputs.progress`: each head's reports and zeroed strips, and the chores that have been drawn.
_ADDED, _ZEROED, _DRAWN = range(3)


def initial_progress(schedule: Schedule) -> Array:
    return jnp.zeros((3, schedule.heads), jnp.int32)


@dataclasses.dataclass(frozen=True)
class Recycler:
    """Heads are the schedule's. The interpreter has one block, whose twins hand them on by a pipeline."""

    kernel: Steps

    def run(self, at_once: int = 8) -> None:
        """Does chores until none is left. A lone warp has registers for 8 queries `at_once`."""
        draw = lambda: increment(self.kernel.outputs.progress.at[_DRAWN])
        tickets = (self.kernel.schedule.heads + self._room) * self._chores

        def step(ticket: Array) -> Array:
            self._do(ticket, at_once)
            return draw()

        lax.while_loop(lambda ticket: ticket < tickets, step, draw())

    @with_twin(nothing)
    def join_in(self) -> None:
        """Warpgroups that have run out of jobs help with the last heads."""
        self.run(at_once=self._span)

    def _wait_for_zeros_twin(self, job: Job) -> None:
        pl.when(self._place(job) == 0)(lambda: self.kernel.shared.heads.ready.wait(job.head))

    @with_twin(_wait_for_zeros_twin)
    def wait_for_zeros(self, job: Job) -> None:
        sums.wait_for_count(self._count(_ZEROED, job.head), self._chores)

    def _report_twin(self, job: Job, later_stores: int) -> None:
        pl.when(self._place(job) == self._jobs - 1)(lambda: self.kernel.shared.heads.release(job.head))

    @with_twin(_report_twin)
    def report(self, job: Job, later_stores: int) -> None:
        """From each warp that adds to dQ, at the end of a job."""
        sums.wait_for_additions(later_stores)
        sums.signal(self._count(_ADDED, job.head))

    def _do(self, ticket: Array, at_once: int) -> None:
        """The first chores have nothing to round, and the last nothing to zero."""
        kernel, (later, chore) = self.kernel, divide(ticket, self._chores)
        member, block, span, strip = unravel(chore, self._strips)
        workspace, row = kernel.outputs.workspace, later * kernel.group_size + member
        panel, column = divide(strip * strips.COLUMNS, PANEL)
        piece = span * pl.cdiv(kernel.head_size, PANEL) + panel
        total = workspace.at[divide(row, workspace.shape[0])[1], block, piece, pl.ds(column, strips.COLUMNS)]

        @pl.when(later >= self._room)
        def _() -> None:
            self._wait_for_reports(later - self._room, chore)
            batch, head = divide(row - workspace.shape[0], kernel.inputs.query.shape[2])
            start = block * kernel.tiles.block_q + span * self._span
            target = Tokens(kernel.outputs.d_query, batch, start, head, strip * strips.COLUMNS)
            strips.round_to(total, kernel.select(kernel.inputs.rules, batch, head).scale, target, at_once)

        @pl.when(later < kernel.schedule.heads)
        def _() -> None:
            strips.zero(total)
            self._count_zeros(later, chore)

    def _wait_for_reports_twin(self, head: Array, chore: Array) -> None:
        pl.when(chore == 0)(lambda: self.kernel.shared.heads.free.wait(head))

    @with_twin(_wait_for_reports_twin)
    def _wait_for_reports(self, head: Array, chore: Array) -> None:
        warps = WARPS * d_query_warpgroups(self.kernel.tiles)
        sums.sleep_until(self._count(_ADDED, head), warps * self._jobs)

    def _count_zeros_twin(self, head: Array, chore: Array) -> None:
        pl.when(chore == self._chores - 1)(lambda: self.kernel.shared.heads.ready.arrive(head))

    @with_twin(_count_zeros_twin)
    def _count_zeros(self, head: Array, chore: Array) -> None:
        sums.signal(self._count(_ZEROED, head))

    def _count(self, which: int, head: Array) -> Ref:
        return self.kernel.outputs.progress.at[which, head]

    def _place(self, job: Job) -> Array:
        """Among the jobs of its head."""
        schedule = self.kernel.schedule
        return (schedule.tiles - 1 - job.rank if schedule.mirrored else job.rank) * schedule.parts + job.part

    @property
    def _room(self) -> int:
        """How many heads the workspace holds."""
        return self.kernel.outputs.workspace.shape[0] // self.kernel.group_size

    @property
    def _jobs(self) -> int:
        return self.kernel.schedule.tiles * self.kernel.schedule.parts

    @property
    def _span(self) -> int:
        """The queries of a piece, which must be as many for all."""
        return self.kernel.pieces[0].num_queries

    @property
    def _strips(self) -> tuple[int, ...]:
        """A head's: by member of its group, block, span of queries, and columns that are not padding."""
        kernel = self.kernel
        blocks, spans = kernel.outputs.workspace.shape[1], kernel.tiles.block_q // self._span
        return kernel.group_size, blocks, spans, pl.cdiv(kernel.head_size, strips.COLUMNS)

    @property
    def _chores(self) -> int:
        return math.prod(self._strips)
