"""The forward kernel, after FlashAttention-4.

A block has two tiles of 128 queries, each with a softmax warpgroup of its own. While those work, the tensor
cores compute the next S and the last `P V` in tensor memory. A third warpgroup rescales O when needed.

A *step* is one block of keys, counted through all of a block's jobs. An *item* is one tile's share of a step.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.blackwell import halves, memory, roles
from pallas_flash.backends.gpu.blackwell.halves import HALVES, HalfTile
from pallas_flash.backends.gpu.blackwell.memory import CHUNK, columns, transposed
from pallas_flash.backends.gpu.blackwell.pipelines import MATMULS, Party, Pipeline, copies
from pallas_flash.backends.gpu.blackwell.roles import SCORERS, Roles, count_steps
from pallas_flash.backends.gpu.blackwell.tiles import CACHE_BYTES, LANES, ForwardTiles
from pallas_flash.backends.gpu.common.inputs import Descales
from pallas_flash.backends.gpu.common.passes import forward_pass
from pallas_flash.backends.gpu.common.passes.forward_pass import ForwardKernel, Work
from pallas_flash.backends.gpu.common.scheduler import Job
from pallas_flash.backends.gpu.common.tile import RegisterRows, masked_scores, zeros
from pallas_flash.backends.gpu.ptx import assembly
from pallas_flash.backends.gpu.ptx.assembly import PER_ROW, TILE_ROWS, Ref, keep_wide, ptx, with_twin
from pallas_flash.backends.gpu.ptx.launch import warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import PANEL, round_up
from pallas_flash.core import seen
from pallas_flash.core.config import Target
from pallas_flash.core.numerics.softmax import LAZY_SLACK, OnlineSoftmax, Running
from pallas_flash.core.problem import Problem, Result
from pallas_flash.core.tile import Index


class Pipelines(NamedTuple):
    """Each protects the buffer of the same name."""

    queries: Pipeline  # By job, from the loader to the matmuls.
    keys: Pipeline  # By step, likewise.
    values: Pipeline
    products: Pipeline  # By step and tile, from the matmuls to the softmax.
    weights: Pipeline  # By step and tile, from the softmax to the matmuls.
    factors: Pipeline  # By step and tile, from the softmax to the correction.
    outputs: Pipeline  # By step and tile, from the matmuls to the correction.


class Scratch(NamedTuple):
    queries: Ref
    keys: Ref
    values: Ref
    factors: Ref  # What to multiply O by after a `P V`: the next step's rescale, or at the end `1 / sum`.
    staging: Ref
    products: Ref  # S. The tiles share it, as a softmax takes all of it into registers at once.
    weights: Ref  # P, for each tile.
    outputs: Ref  # O, for each tile.
    pipelines: Pipelines


def padded_sizes(head_size: int, value_size: int) -> tuple[int, int]:
    return round_up(head_size, PANEL), round_up(value_size, PANEL)


def scratch(tiles: ForwardTiles, head_size: int, value_size: int, dtype: Any) -> Scratch:
    head_size, value_size = padded_sizes(head_size, value_size)
    warpgroup, outside_tensor_memory = Party(1, uses_tensor_memory=True), Party(1, uses_tensor_memory=False)
    return Scratch(
        queries=memory.in_shared_memory((SCORERS, LANES, head_size), dtype),
        keys=memory.in_shared_memory((tiles.stages, tiles.block_kv, head_size), dtype),
        values=memory.in_shared_memory((tiles.stages, tiles.block_kv, value_size), dtype),
        factors=plgpu.SMEM((SCORERS, len(HALVES), TILE_ROWS), jnp.float32),
        staging=memory.staging(dtype),
        products=memory.in_tensor_memory(tiles.block_kv),
        weights=memory.in_tensor_memory(SCORERS * tiles.block_kv, dtype),
        outputs=memory.in_tensor_memory(SCORERS * value_size),
        pipelines=Pipelines(
            queries=Pipeline.declare(1, copies(SCORERS), MATMULS),
            keys=Pipeline.declare(tiles.stages, copies(1), MATMULS),
            values=Pipeline.declare(tiles.stages, copies(1), MATMULS),
            products=Pipeline.declare(SCORERS, MATMULS, warpgroup, depth=1),
            weights=Pipeline.declare(SCORERS, warpgroup, MATMULS),
            factors=Pipeline.declare(SCORERS, outside_tensor_memory, outside_tensor_memory),
            outputs=Pipeline.declare(SCORERS, MATMULS, warpgroup),
        ),
    )


def forward(problem: Problem, descales: Descales | None, tiles: ForwardTiles, target: Target) -> Result:
    schedule = roles.without_counter(forward_pass.schedule_for(problem, tiles.block_q, target, CACHE_BYTES))
    shared = scratch(tiles, *problem.head_sizes, problem.key.dtype)
    grid = {"name": "flash_forward_tcgen05", "warpgroups": roles.WARPGROUPS}
    launcher = _Kernel.launcher(shared, problem, tiles, schedule, **grid)
    start = memory.on_padded_arrays(launcher, *padded_sizes(*problem.head_sizes))
    band, value = problem.rules.band, problem.value
    if band.key_lengths is not None or (band.left is not None and band.offset is not None):
        value = jnp.where(seen.in_band(problem), value, 0)  # A weight of zero does not cancel a NaN.
    return forward_pass.run(start, dataclasses.replace(problem, value=value), descales, tiles, schedule)


def _item(step: Array, tile: Index) -> Array:
    return SCORERS * step + tile


def _scaled(factors: Sequence[Array], outputs: Array, half: int) -> Array:
    return outputs * RegisterRows().spread(factors[half], outputs)


@with_twin(lambda: plgpu.wait_load_tmem())
def _wait_for_own_loads() -> None:
    """`plgpu.wait_load_tmem` for one warp, where the others may have taken another branch."""
    ptx("tcgen05.wait::ld.sync.aligned;")


@dataclasses.dataclass(frozen=True)
class _Kernel(ForwardKernel[Scratch, ForwardTiles]):
    def run(self) -> None:
        Roles(self.load, self.multiply, self.weigh, self.correct).run(self.schedule)

    # The loading warp.

    def load(self, job: Job, first: Array) -> Array:
        work, shared, pipelines = self.plan(job), self.shared, self.shared.pipelines
        pipelines.queries.acquire(job.number)  # The last job's `Q Kᵀ` are done.
        for tile in range(SCORERS):
            source = memory.window(self.queries(work, len(HALVES) * tile), LANES)
            plgpu.copy_gmem_to_smem(source, shared.queries.at[tile], pipelines.queries.ready_for(job.number))

        @pl.loop(0, count_steps(work.walk))
        def _(number: Array) -> None:
            def load_block(ref: Ref, buffer: Ref, pipeline: Pipeline) -> None:
                slot = pipeline.acquire(step)  # Both tiles have been multiplied by the block that was here.
                source = memory.window(self.block(ref, work, number), self.tiles.block_kv)
                plgpu.copy_gmem_to_smem(source, buffer.at[slot], pipeline.ready_for(step))

            step = first + number
            load_block(self.inputs.key, shared.keys, pipelines.keys)
            load_block(self.inputs.value, shared.values, pipelines.values)

        return first + count_steps(work.walk)

    # The matmul warp.

    def multiply(self, job: Job, first: Array) -> Array:
        """`Q Kᵀ` runs one step ahead of `P V`, so a softmax has four matmuls' time for its own work."""
        end, queries = first + count_steps(self.plan(job).walk), self.shared.pipelines.queries
        queries.wait(job.number)  # The queries have arrived.

        @pl.loop(first, end + 1)
        def _(step: Array) -> None:
            for tile in range(SCORERS):
                pl.when(step < end)(functools.partial(self.multiply_keys, step, tile))
                pl.when(step > first)(functools.partial(self.multiply_values, step - 1, tile, first))
            pl.when(step == end - 1)(lambda: queries.release_after_matmuls(job.number))

        return end

    def multiply_keys(self, step: Array, tile: int) -> None:
        """S = Q Kᵀ"""
        shared, pipelines = self.shared, self.shared.pipelines
        if tile == 0:
            pipelines.keys.wait(step)  # The keys have arrived.
        pipelines.products.acquire(_item(step, tile))  # The other tile's softmax has its S in registers.
        keys = transposed(shared.keys.at[pipelines.keys.slot(step)])
        plgpu.tcgen05_mma(shared.products, shared.queries.at[tile], keys, accumulate=False)
        pipelines.products.publish_after_matmuls(_item(step, tile))
        if tile == SCORERS - 1:
            pipelines.keys.release_after_matmuls(step)

    def multiply_values(self, step: Array, tile: int, first: Array) -> None:
        """O += P V"""
        shared, pipelines, item = self.shared, self.shared.pipelines, _item(step, tile)
        if tile == 0:
            pipelines.values.wait(step)  # The values have arrived.
        pipelines.weights.wait(item)  # P has been written.
        pipelines.outputs.acquire(item)  # O has been rescaled or, before a job's first step, stored.
        values = shared.values.at[pipelines.values.slot(step)]
        plgpu.tcgen05_mma(self.output_of(tile), self.weights_of(tile), values, accumulate=step > first)
        pipelines.weights.release_after_matmuls(item)
        if tile == SCORERS - 1:
            pipelines.values.release_after_matmuls(step)
        pipelines.outputs.publish_after_matmuls(item)

    # The softmax warpgroups.

    def weigh(self, job: Job, first: Array) -> Array:
        work, tile, pipelines = self.plan(job), warpgroup_index(), self.shared.pipelines

        def visit(number: Array, states: list[Running]) -> list[Running]:
            item = _item(first + number, tile)
            pipelines.products.wait(item)  # S has been computed.
            products = memory.load_halves(self.shared.products)
            plgpu.wait_load_tmem()  # S is in registers.
            pipelines.products.release(item)
            update = functools.partial(self.update, work, number, tile)
            updated, weights, rescales = zip(*map(update, HALVES, states, products), strict=True)
            pl.when(number > 0)(lambda: self.send_factors(item - SCORERS, rescales))
            pipelines.weights.acquire(item)  # The last `P V` is done with P.
            plgpu.async_store_tmem(self.weights_of(tile), halves.join(weights))
            plgpu.commit_tmem()  # P has been written.
            pipelines.weights.publish(item)
            return list(updated)

        lowest = plgpu.layout_cast(jnp.full(TILE_ROWS, jnp.finfo(jnp.float32).min), PER_ROW)
        count = count_steps(work.walk)
        states = lax.fori_loop(0, count, visit, [Running(lowest, zeros(8)) for _ in HALVES])
        self.normalise(work, tile, _item(first + count - 1, tile), states)
        return first + count

    @property
    def softmax(self) -> OnlineSoftmax:
        unbounded = self.inputs.rules.unbounded
        return OnlineSoftmax(RegisterRows(), unbounded, LAZY_SLACK, self.tiles.software_exp2)

    def update(
        self, work: Work, number: Array, tile: Array, half: int, state: Running, products: Array
    ) -> tuple[Running, Array, Array]:
        """Returns a half's new state, its weights in 16 bits, and the factors that rescale its output."""
        (upper, is_partial), (_, is_lower_partial) = (
            self.locate(work, number, len(HALVES) * tile + part) for part in HALVES
        )
        place = HalfTile(**vars(upper), half=half)
        scores = masked_scores(work.rules, products, place, is_partial | is_lower_partial)
        state, weights, rescale = self.softmax.update(state, scores)
        return state, keep_wide(weights).astype(self.inputs.key.dtype), rescale

    def normalise(self, work: Work, tile: Array, item: Array, states: list[Running]) -> None:
        normalisers, statistics = zip(*(self.softmax.finish(x, work.rules) for x in states), strict=True)
        self.send_factors(item, normalisers)
        rows = work.job.head, pl.ds(work.query_start + tile * LANES, LANES)
        for ref, *parts in zip(*map(jax.tree.leaves, (self.outputs.statistics, *statistics)), strict=True):
            ref[rows] = halves.join(parts)

    def send_factors(self, item: Array, factors: Sequence[Array]) -> None:
        tile = self.shared.pipelines.factors.acquire(item)  # The correction has read the last ones.
        for half in HALVES:
            self.shared.factors[tile, half] = factors[half]
        self.shared.pipelines.factors.publish(item)

    # The correction warpgroup.

    def correct(self, job: Job, first: Array) -> Array:
        work, outputs = self.plan(job), self.shared.pipelines.outputs
        last = first + count_steps(work.walk) - 1

        @pl.loop(_item(first, 0), _item(last, 0))
        def _(item: Array) -> None:
            factors = self.receive_factors(item)
            has_grown = operator.or_(*map(assembly.any_in_warp_differs_from_one, factors))
            pl.when(has_grown)(lambda: self.rescale(self.output_of(outputs.slot(item)), factors))
            plgpu.commit_tmem()  # O has been written back.
            outputs.release(item)

        @pl.loop(0, SCORERS)
        def _(tile: Array) -> None:
            normalise = functools.partial(_scaled, self.receive_factors(_item(last, tile)))
            target = self.output(work, len(HALVES) * tile)
            memory.store_accumulator(self.output_of(tile), normalise, self.shared.staging, target)
            outputs.release(_item(last, tile))

        return last + 1

    def receive_factors(self, item: Array) -> list[Array]:
        """Returns them once the O that they apply to is complete."""
        pipelines = self.shared.pipelines
        tile = pipelines.factors.wait(item)  # The softmax has written them.
        factors = [plgpu.load(self.shared.factors.at[tile, half], layout=PER_ROW) for half in HALVES]
        pipelines.factors.release(item)
        pipelines.outputs.wait(item)  # `P V` has been added to O.
        return factors

    def rescale(self, output: Ref, factors: list[Array]) -> None:
        for chunk in range(self.value_size // CHUNK):
            part = columns(output, chunk, CHUNK)
            scaled = [_scaled(factors, x, half) for half, x in enumerate(memory.load_halves(part))]
            _wait_for_own_loads()  # These columns have been read.
            plgpu.async_store_tmem(part, halves.join(scaled))

    def weights_of(self, tile: Index) -> Ref:
        return columns(self.shared.weights, tile, self.tiles.block_kv)

    def output_of(self, tile: Index) -> Ref:
        return columns(self.shared.outputs, tile, self.value_size)
