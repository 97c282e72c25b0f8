"""The one-pass backward kernel: its launch, and its roles."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.common.passes import backward_pass, query_gradient
from pallas_flash.backends.gpu.common.passes.backward_pass import Given, Head, KeyBlock
from pallas_flash.backends.gpu.common.scheduler import Job, Schedule
from pallas_flash.backends.gpu.common.staging import Staged
from pallas_flash.backends.gpu.hopper.backward import loader, order
from pallas_flash.backends.gpu.hopper.backward.d_query import DQueryWarpgroup
from pallas_flash.backends.gpu.hopper.backward.recycler import Recycler, initial_progress
from pallas_flash.backends.gpu.hopper.backward.semaphore import Predecessor, Semaphore
from pallas_flash.backends.gpu.hopper.backward.steps import (
    WARPGROUPS,
    Steps,
    d_query_pieces,
    d_query_warpgroups,
    registers_of_three,
    scratch,
)
from pallas_flash.backends.gpu.hopper.backward.warpgroup import Apart, Together
from pallas_flash.backends.gpu.hopper.tiles import CACHE_BYTES, BackwardTiles
from pallas_flash.backends.gpu.ptx import copies, private, sums
from pallas_flash.backends.gpu.ptx.assembly import nothing
from pallas_flash.backends.gpu.ptx.barriers import Pipeline, divide
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.launch import (
    specialize,
    specialize_unevenly,
    warpgroup_index,
    warpgroups_for,
)
from pallas_flash.backends.gpu.ptx.shared import Matrix
from pallas_flash.core.config import Target
from pallas_flash.core.problem import Problem


def backward(
    given: Given, tiles: BackwardTiles, target: Target, deterministic: bool
) -> tuple[Array, Array, Array]:
    problem = given.problem
    is_alone = tiles.relay and problem.num_keys <= tiles.block_kv
    in_order = (deterministic or tiles.whole_heads) and not is_alone
    waits = (deterministic or tiles.relay) and not is_alone and not tiles.whole_heads
    schedule = _schedule_for(problem, tiles, target, waits, in_order)
    shared = scratch(tiles, *problem.head_sizes, problem.key.dtype, backward_pass.count_terms(problem), waits)
    if tiles.recycles and private.is_interpreting():
        heads = Pipeline.declare(order.heads_under_way(schedule), readers=d_query_warpgroups(tiles))
        shared = shared._replace(heads=heads)
    lone_warps = 1 + Semaphore.WARPS * waits + tiles.recycles
    warpgroups = warpgroups_for(WARPGROUPS + tiles.third_warpgroup, lone_warps)
    grid = {"name": "flash_backward", "warpgroups": warpgroups}
    start = _Kernel.launcher(shared, problem, tiles, schedule, in_order, **grid)
    staged = Staged.of(problem) if tiles.stages_operand else None
    run = functools.partial(backward_pass.run, start, given, tiles, schedule, staged=staged)
    pieces = d_query_pieces(problem.key.shape[-1], tiles)
    workspace = query_gradient.Workspace(given, tiles.block_q, pieces, sums.load, _write, _send)
    if tiles.relay:
        return run(None if is_alone else _under_way(workspace, schedule), 1, in_order, rounds=True)
    if tiles.recycles:
        return run(_under_way(workspace, schedule), 1, in_order, progress=initial_progress(schedule))
    workspace = workspace._replace(sums=order.count_sums(problem, schedule) if in_order else 1)
    total, d_key, d_value = run(workspace.zeros(), 1, in_order)
    return workspace.finish(total), d_key, d_value


def _schedule_for(
    problem: Problem, tiles: BackwardTiles, target: Target, waits: bool, in_order: bool
) -> Schedule:
    if waits and in_order:
        return order.schedule_for(problem, tiles.block_kv, target)
    schedule = backward_pass.schedule_for(
        problem, tiles.block_kv, target, CACHE_BYTES, waits or tiles.recycles
    )
    if tiles.whole_heads:
        return schedule._replace(section=1, parts=1, run=schedule.tiles)
    return order.spaced(problem, schedule) if waits else schedule


def _under_way(workspace: query_gradient.Workspace, schedule: Schedule) -> jax.ShapeDtypeStruct:
    """A workspace in which heads take turns."""
    rows, *rest = workspace.shape().shape
    rows = rows // schedule.heads * order.heads_under_way(schedule)
    return jax.ShapeDtypeStruct((rows, *rest), jnp.float32)


def _write(tile: Array, target: Matrix) -> None:
    target.write(tile)


def _send(source: Matrix, target: Tokens) -> None:
    copies.store_together(source, target)
    copies.wait_for_stores()


@dataclasses.dataclass(frozen=True)
class _Kernel(Steps):
    in_order: bool  # Whether tiles add to each block of dQ in a fixed order.

    def run(self) -> None:
        """All roles walk by the band, and would wait at each head if they read it from global memory."""
        rules = dataclasses.replace(self.inputs.rules, band=operands.preloaded(self.inputs.rules.band))
        dataclasses.replace(self, inputs=self.inputs._replace(rules=rules)).take_roles()

    def take_roles(self) -> None:
        """All roles count the blocks of queries that have passed through the pipelines, over all jobs."""
        recycler = Recycler(self) if self.tiles.recycles else None
        admit, recycle = (recycler.wait_for_zeros, recycler.run) if recycler else (nothing, None)
        lone_warps = [lambda: loader.run(self, self.schedule, admit), *self.semaphore_warps()]

        def compute() -> None:
            # A copy of the code for each warpgroup makes its addresses constants, which need no registers.
            kind = Apart if self.tiles.third_warpgroup else Together
            for index in range(WARPGROUPS):
                pl.when(warpgroup_index() == index)(kind(self, index).run)
            if recycler:
                recycler.join_in()

        if not self.tiles.third_warpgroup:
            return specialize(WARPGROUPS, compute, *lone_warps, spare_warps=recycle)
        for_keys, for_d_query = registers_of_three(self.head_size, self.tiles)
        roles = [(WARPGROUPS, for_keys, compute), (1, for_d_query, DQueryWarpgroup(self).run)]
        specialize_unevenly(roles, *lone_warps, spare_warps=recycle)

    def semaphore_warps(self) -> list[Callable[[], None]]:
        """The roles that wait for earlier tiles before each step, and report to later ones after it."""
        if (semaphore := self.shared.semaphore) is None:
            return []

        def open_step(tile: KeyBlock, head: Head, block: Array, item: Array) -> None:
            place = divide(self.place(tile, head, block), self.num_sums)[0] if self.in_order else None
            counts = self.outputs.counts.at[self.sum_of(tile, head), block]
            semaphore.open(item, counts, place, self.visitors(head, block), self.predecessor(head, block))

        def close_step(tile: KeyBlock, head: Head, block: Array, item: Array) -> None:
            semaphore.close(item, self.outputs.counts.at[self.sum_of(tile, head), block])

        def role(act: Callable[[KeyBlock, Head, Array, Array], None]) -> None:
            def keep(job: Job, done: Array) -> Array:
                tile = self.key_block(job)
                visit = lambda head, step, item, _: act(tile, head, head.walk.step(step)[0], item)
                return self.for_each_step(tile, visit, done, None)[0]

            self.shared.queue.follow(self.schedule, keep, jnp.int32(0))

        return [functools.partial(role, act) for act in (open_step, close_step)]

    def predecessor(self, head: Head, block: Array) -> Predecessor | None:
        if not (self.tiles.relay and self.reuses_rows):
            return None
        row = head.row - self.outputs.workspace.shape[0]
        return Predecessor(row >= 0, self.outputs.counts.at[jnp.maximum(row, 0), block])
