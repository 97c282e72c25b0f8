"""The tangent's loads and matmuls on `mma.sync`. V̇ and V arrive while K and K̇ are used, and the reverse."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.ampere import grid
from pallas_flash.backends.gpu.ampere.configs import table_for
from pallas_flash.backends.gpu.ampere.tiles import ForwardTiles
from pallas_flash.backends.gpu.common.limits import even_block
from pallas_flash.backends.gpu.common.passes import forward_pass
from pallas_flash.backends.gpu.common.passes.forward_pass import Work
from pallas_flash.backends.gpu.common.scheduler import Job
from pallas_flash.backends.gpu.ptx import cp_async, mma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref
from pallas_flash.backends.gpu.ptx.barriers import WARPS
from pallas_flash.backends.gpu.ptx.cp_async import BlockBarrier
from pallas_flash.backends.gpu.ptx.launch import shared_bytes, warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import Buffer, Matrix
from pallas_flash.backends.gpu.tangent import kernel
from pallas_flash.backends.gpu.tangent.kernel import Given, Sums, TangentKernel
from pallas_flash.core.config import Target
from pallas_flash.core.problem import Problem
from pallas_flash.core.tile import Index

# The first that fits is the built-in choice.
_TILES = [
    ForwardTiles(128, 64, 2),
    ForwardTiles(128, 32, 2),
    ForwardTiles(64, 32, 1),
    ForwardTiles(64, 16, 1),
]


class Scratch(NamedTuple):
    """Each buffer has slots for an array and its tangent."""

    queries: Buffer
    keys: Buffer
    values: Buffer
    barrier: BlockBarrier


def scratch(problem: Problem, tiles: ForwardTiles) -> Scratch:
    (head_size, value_size), dtype = problem.head_sizes, problem.key.dtype
    return Scratch(
        Buffer.declare(2 * tiles.warpgroups, TILE_ROWS, head_size, dtype),
        Buffer.declare(2, tiles.block_kv, head_size, dtype),
        Buffer.declare(2, tiles.block_kv, value_size, dtype),
        BlockBarrier.declare(tiles.warpgroups),
    )


def choices(problem: Problem, target: Target) -> list[ForwardTiles]:
    fitting = (x for x in _TILES if shared_bytes(scratch(problem, x)) <= table_for(target).shared_memory)
    return [tiles._replace(block_kv=even_block(problem.num_keys, tiles.block_kv)) for tiles in fitting]


def tangent(given: Given, tiles: ForwardTiles, target: Target) -> tuple[Array, Array]:
    problem, table = given.problem, table_for(target)
    schedule = forward_pass.schedule_for(problem, tiles.block_q, target, table.cache_bytes // 2)
    schedule = schedule._replace(on_demand=False)
    size = {"blocks": grid.count_blocks(schedule), "warpgroups": tiles.warpgroups}
    start = _Kernel.launcher(
        scratch(problem, tiles), problem, tiles, schedule, name="flash_tangent_mma", **size
    )
    return kernel.run(start, given, tiles, schedule)


@dataclasses.dataclass(frozen=True)
class _Kernel(TangentKernel[Scratch, ForwardTiles]):
    def run(self) -> None:
        grid.run(self.attend, self.schedule, self.shared.barrier)

    def attend(self, job: Job) -> None:
        work, shared = self.plan(job), self.shared
        part = warpgroup_index() if self.tiles.warpgroups > 1 else jnp.int32(0)
        queries = [
            shared.queries[2 * part + n].columns(0, self.head_size) for n in range(len(self.query_arrays))
        ]
        keys = [shared.keys[n].columns(0, self.head_size) for n in range(len(self.key_arrays))]
        values = [shared.values[n].columns(0, self.value_size) for n in range(len(self.value_arrays))]
        for ref, target in zip(self.query_arrays, queries, strict=True):
            cp_async.load(self.queries(work, part)._replace(ref=ref), work.rules.band.query_limit, target)
        self.load(self.key_arrays, keys, work, 0)
        tile, sums = self.begin(work, part)

        def visit(step: Array, sums: Sums) -> Sums:
            self.wait()  # The values before these keys are used up.
            self.load(self.value_arrays, values, work, step, self.first_key(work))
            products, *changes = mma.dot_each(queries, keys[0].T)  # S = Q Kᵀ, and Ṡ = Q̇ Kᵀ
            if len(keys) > 1:
                changes = mma.dot_each(queries[:1], keys[1].T, changes or None)  # Ṡ += Q K̇ᵀ
            self.wait()  # These keys are used up.
            self.load(self.key_arrays, keys, work, step + 1)
            factors, sums = self.weigh(tile, step, products, (lambda: changes[0]) if changes else None, sums)
            for factor, block in zip(factors, values, strict=True):
                sums = sums._replace(output=mma.dot(factor, block, sums.output))
            return sums

        self.finish(tile, lax.fori_loop(0, work.walk.count, visit, sums))
        cp_async.wait()  # With no keys to visit, the queries may still be arriving.

    def load(
        self, arrays: list[Ref], targets: list[Matrix], work: Work, step: Index, first: Index = 0
    ) -> None:
        @pl.when(step < work.walk.count)
        def _() -> None:
            for ref, target in zip(arrays, targets, strict=True):
                source = self.block(ref, work, step)
                cp_async.load(source, work.rules.band.key_limit, target, WARPS * self.tiles.warpgroups, first)

        cp_async.commit()

    def wait(self) -> None:
        cp_async.wait()
        self.shared.barrier.sync()
