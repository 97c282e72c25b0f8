"""The forward kernel for heads above 256. A job has 64 queries, whose output fills two warpgroups' registers.

So each has half of the columns of Q, K, V and the output. They add up their partial scores, and both take the
softmax.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.ampere import forward as usual
from pallas_flash.backends.gpu.ampere import grid
from pallas_flash.backends.gpu.ampere.tiles import ForwardTiles
from pallas_flash.backends.gpu.common.inputs import Descales
from pallas_flash.backends.gpu.common.passes import forward_pass
from pallas_flash.backends.gpu.common.passes.forward_pass import Work
from pallas_flash.backends.gpu.common.scheduler import Job
from pallas_flash.backends.gpu.common.tile import zeros
from pallas_flash.backends.gpu.ptx import cp_async, mma, sums
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.cp_async import BlockBarrier
from pallas_flash.backends.gpu.ptx.launch import warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import Buffer, Matrix, round_up
from pallas_flash.core.config import Target
from pallas_flash.core.numerics.softmax import Running
from pallas_flash.core.problem import Problem, Result
from pallas_flash.core.tile import Index

WARPGROUPS = 2


class Scratch(NamedTuple):
    """Each has a slot for each warpgroup."""

    queries: Buffer
    keys: Buffer
    values: Buffer
    partial_scores: Ref
    barrier: BlockBarrier


def _half(size: int) -> int:
    return round_up(size, 16 * WARPGROUPS) // WARPGROUPS


def scratch(tiles: ForwardTiles, head_size: int, value_size: int, dtype: Any) -> Scratch:
    return Scratch(
        Buffer.declare(WARPGROUPS, TILE_ROWS, _half(head_size), dtype),
        Buffer.declare(WARPGROUPS, tiles.block_kv, _half(head_size), dtype),
        Buffer.declare(WARPGROUPS, tiles.block_kv, _half(value_size), dtype),
        plgpu.SMEM((WARPGROUPS, TILE_ROWS, tiles.block_kv), jnp.float32),
        BlockBarrier.declare(WARPGROUPS),
    )


def forward(problem: Problem, descales: Descales | None, tiles: ForwardTiles, target: Target) -> Result:
    schedule = forward_pass.schedule_for(problem, tiles.block_q, target, tiles.cache_bytes, parts=tiles.parts)
    schedule = schedule._replace(on_demand=False)
    shared: Any = scratch(tiles, *problem.head_sizes, problem.key.dtype)
    size = {"blocks": grid.count_blocks(schedule), "warpgroups": WARPGROUPS}
    start = _Kernel.launcher(shared, problem, tiles, schedule, name="flash_forward_wide_mma", **size)
    return forward_pass.run(start, problem, descales, tiles, schedule, stores_remainder=True)


@dataclasses.dataclass(frozen=True)
class _Kernel(usual.Kernel):
    shared: Any

    def attend(self, job: Job) -> None:
        work, shared, mine = self.plan(job), self.shared, warpgroup_index()
        queries, keys = (x[mine].columns(0, _half(self.head_size)) for x in (shared.queries, shared.keys))
        values = shared.values[mine].columns(0, _half(self.value_size))
        _load_half(self.queries(work, 0), work.rules.band.query_limit, queries)
        self.load_block(self.inputs.key, work, 0, keys)

        def visit(step: Array, state: Any) -> Any:
            self.wait_for_next_block(keys)  # The values and the partial scores before are used up.
            self.load_block(self.inputs.value, work, step, values, self.first_key(work))
            products = mma.dot(queries, keys.T)  # Half of S = Q Kᵀ
            sums.put(products, shared.partial_scores.at[mine])
            self.wait_for_next_block(values)  # These keys are used up, and both halves are written.
            self.load_block(self.inputs.key, work, step + 1, keys)
            products += sums.take(shared.partial_scores.at[1 - mine])
            running, weights, outputs = self.weigh([usual.Tile(0, work, queries)], step, [products], state)
            return running, mma.dot_each(weights, values, outputs)  # O += P V

        no_sum = self.softmax.rows.partial_sum(zeros(8))
        state = [Running(no_sum + jnp.finfo(jnp.float32).min, no_sum)], [zeros(values.num_columns)]
        [running], [total] = lax.fori_loop(0, work.walk.count, visit, state)
        cp_async.wait()  # With no keys to visit, the queries may still be arriving.
        self.conclude(work, running, total)

    def load_block(self, ref: Ref, work: Work, step: Index, target: Matrix, first: Index = 0) -> None:
        length = work.rules.band.key_limit
        pl.when(step < work.walk.count)(
            lambda: _load_half(self.block(ref, work, step), length, target, first)
        )

    def conclude(self, work: Work, running: Running, total: Array) -> None:
        normaliser, statistics = self.finish_softmax(self.softmax, running, work)
        pl.when(warpgroup_index() == 0)(lambda: self.store_statistics(work, 0, statistics))
        output = total * self.softmax.rows.spread(normaliser, total)
        self.store_columns(work, output, warpgroup_index() * total.shape[1])


def _load_half(source: Tokens, length: Index, target: Matrix, first: Index = 0) -> None:
    cp_async.load(source._replace(column=warpgroup_index() * target.num_columns), length, target, first=first)
    cp_async.commit()
