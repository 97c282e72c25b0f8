"""What a block of the backward kernel does. One pass, five matmuls for each block of 64 queries.

Every matrix has columns of its own in tensor memory: Sᵀ, dPᵀ, Pᵀ, dSᵀ, dQᵀ, dK and dV. So the tensor cores
compute the next step's Sᵀ and dPᵀ, and the last step's gradients, while two warpgroups, the scorers, work on
this step's.

A *step* is one block of queries of one head, counted through all of a block's jobs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.blackwell import atomics, halves, memory
from pallas_flash.backends.gpu.blackwell.halves import HALVES, HalfTile
from pallas_flash.backends.gpu.blackwell.memory import columns, transposed
from pallas_flash.backends.gpu.blackwell.pipelines import MATMULS, Party, Pipeline, copies
from pallas_flash.backends.gpu.blackwell.roles import SCORERS, Roles, count_steps
from pallas_flash.backends.gpu.blackwell.tiles import LANES, BackwardTiles
from pallas_flash.backends.gpu.common.passes.backward_pass import (
    BackwardKernel,
    Head,
    KeyBlock,
    Scaling,
    Share,
)
from pallas_flash.backends.gpu.common.scheduler import Job
from pallas_flash.backends.gpu.ptx.assembly import Ref
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.launch import CLUSTER, warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import PANEL, round_up
from pallas_flash.core.tile import Index

# The queries of a step that one warpgroup has. They are also a panel of dSᵀ in shared memory, and since the
# two factors of a matmul have panels of one width, all matrices have it.
SHARE = 32


class QueryBuffers(NamedTuple):
    """Blocks of queries and of dO."""

    queries: Ref
    d_outputs: Ref
    pipeline: Pipeline  # By step, from the loader to the matmuls.


class Pipelines(NamedTuple):
    keys: Pipeline  # Protects K and V. By job, from the loader to the matmuls.
    terms: Pipeline  # Protects the row terms. By step, from the loader to the scorers.
    products: Pipeline  # Protects Sᵀ and dPᵀ. By step, from the matmuls to the scorers.
    weights: Pipeline  # Protects Pᵀ and both copies of dSᵀ. By step, from the scorers to the matmuls.
    d_queries: Pipeline  # Protects dQᵀ. By step, from the matmuls to the finisher.
    d_keys: Pipeline  # Protects dK and dV. By job, from the matmuls to the finisher.


class Scratch(NamedTuple):
    terms: Ref
    keys: Ref
    values: Ref
    streamed: QueryBuffers
    exchanged: Ref  # dSᵀ again, as dQ's matmul takes it from shared memory only.
    staging: Ref
    products: Ref
    d_weights: Ref
    weights: Ref
    d_scores: Ref
    d_query: Ref
    d_key: Ref
    d_value: Ref
    pipelines: Pipelines
    pair: Any  # What only a pair of blocks needs.


class Step(NamedTuple):
    number: Array
    head: Head
    block: Array
    is_listed_partial: Any


def padded_sizes(tiles: BackwardTiles, head_size: int, value_size: int) -> tuple[int, int]:
    """The key's head size is the height of dQᵀ, of which a block cannot have less than 64."""
    return round_up(head_size, PANEL * (1 + tiles.two_cta)), round_up(value_size, PANEL)


def matrix(dtype: Any, *shape: int) -> Any:
    return memory.in_shared_memory(shape, dtype, SHARE)


def declare_queries(tiles: BackwardTiles, rows: int, sizes: tuple[int, int], dtype: Any) -> QueryBuffers:
    queries, d_outputs = (matrix(dtype, tiles.stages, rows, size) for size in sizes)
    axis = CLUSTER if tiles.two_cta else None
    return QueryBuffers(queries, d_outputs, Pipeline.declare(tiles.stages, copies(2), MATMULS, axis=axis))


def scratch(tiles: BackwardTiles, head_size: int, value_size: int, dtype: Any, num_terms: int) -> Scratch:
    head_size, value_size = sizes = padded_sizes(tiles, head_size, value_size)
    paired, blocks, block_q = tiles.two_cta, 1 + tiles.two_cta, tiles.block_q
    tensor = functools.partial(memory.in_tensor_memory, paired=paired)
    pipeline = functools.partial(Pipeline.declare, 1, axis=CLUSTER if paired else None)
    scorers, finisher = (Party(n, uses_tensor_memory=True, reports_to_leader=paired) for n in (SCORERS, 1))
    return Scratch(
        terms=plgpu.SMEM((tiles.stages * num_terms * block_q,), jnp.int32),
        keys=matrix(dtype, LANES, head_size),
        values=matrix(dtype, LANES, value_size),
        streamed=declare_queries(tiles, block_q // blocks, sizes, dtype),
        exchanged=matrix(dtype, tiles.block_kv, block_q // blocks),
        staging=memory.staging(dtype),
        products=tensor(block_q),
        d_weights=tensor(block_q),
        weights=tensor(block_q, dtype),
        d_scores=tensor(block_q, dtype),
        d_query=tensor(block_q, rows=head_size // blocks),
        d_key=tensor(head_size),
        d_value=tensor(value_size),
        pipelines=Pipelines(
            keys=pipeline(copies(2 + paired), MATMULS),
            terms=Pipeline.declare(tiles.stages, copies(1), Party(SCORERS, uses_tensor_memory=False)),
            products=pipeline(MATMULS, scorers),
            weights=pipeline(scorers, MATMULS),
            d_queries=pipeline(MATMULS, finisher),
            d_keys=pipeline(MATMULS, finisher),
        ),
        pair=None,
    )


@dataclasses.dataclass(frozen=True)
class Block(BackwardKernel[Scratch, BackwardTiles]):
    def run(self) -> None:
        Roles(self.load, self.multiply, self.score, self.finish).run(self.schedule)

    def visit_steps(self, keys: KeyBlock, first: Array, visit: Callable[[Step], None]) -> Array:
        """Returns the number of the next job's first step."""

        def visit_head(head: Head, start: Array) -> Array:
            count = count_steps(head.walk)
            pl.loop(0, count)(lambda n: visit(Step(start + n, head, *head.walk.step(n))))
            return start + count

        return self.for_each_head(keys, visit_head, first)

    # The loading warp.

    def load(self, job: Job, first: Array) -> Array:
        keys, terms = self.key_block(job), self.shared.pipelines.terms
        self.shared.pipelines.keys.acquire(job.number)  # The last job's matmuls are done.
        self.load_keys(keys, self.shared.pipelines.keys.ready_for(job.number))

        def visit(step: Step) -> None:
            slot = terms.acquire(step.number)  # The scorers have read the terms that were here.
            source = self.inputs.terms.at[step.head.row, step.block]
            target = self.terms_in(self.shared.terms, slot)
            plgpu.copy_gmem_to_smem(source, target, terms.ready_for(step.number))
            self.load_queries(keys, step)

        return self.visit_steps(keys, first, visit)

    def load_keys(self, keys: KeyBlock, ready: Ref) -> None:
        for ref, buffer in ((self.inputs.key, self.shared.keys), (self.inputs.value, self.shared.values)):
            self.copy(self.key_tokens(ref, keys), self.tiles.block_kv, buffer, ready)

    def load_queries(self, keys: KeyBlock, step: Step) -> None:
        self.fill(self.shared.streamed, keys, step)

    def fill(self, streamed: QueryBuffers, keys: KeyBlock, step: Step) -> None:
        slot = streamed.pipeline.acquire(step.number)  # The matmuls are done with the queries that were here.
        inputs = self.inputs
        for ref, buffer in ((inputs.query, streamed.queries), (inputs.d_output, streamed.d_outputs)):
            source = self.query_tokens(ref, keys, step.head, step.block)
            self.copy(source, self.tiles.block_q, buffer.at[slot], streamed.pipeline.ready_for(step.number))

    def copy(self, source: Tokens, rows: int, target: Ref, ready: Ref) -> None:
        plgpu.copy_gmem_to_smem(memory.window(source, rows), target, ready)

    # The matmul warp.

    def multiply(self, job: Job, first: Array) -> Array:
        """The scores run one step ahead of the gradients."""
        pipelines = self.shared.pipelines
        end = self.for_each_head(self.key_block(job), lambda head, n: n + count_steps(head.walk), first)
        pipelines.keys.wait(job.number)  # The keys and values have arrived.
        self.multiply_scores(first)
        pipelines.d_keys.acquire(job.number)  # The last job's dK and dV have been stored.

        @pl.loop(first, end)
        def _(step: Array) -> None:
            pl.when(step + 1 < end)(lambda: self.multiply_scores(step + 1))
            self.multiply_gradients(step, accumulate=step > first)

        pipelines.keys.release_after_matmuls(job.number)
        pipelines.d_keys.publish_after_matmuls(job.number)
        return end

    def multiply_scores(self, step: Array) -> None:
        shared, streamed = self.shared, self.shared.streamed
        slot = streamed.pipeline.wait(step)  # The queries and dO have arrived.
        shared.pipelines.products.acquire(step)  # The scorers have the last Sᵀ and dPᵀ in registers.
        self.dot(shared.products, shared.keys, transposed(streamed.queries.at[slot]))  # Sᵀ = K Qᵀ
        self.dot(shared.d_weights, shared.values, transposed(streamed.d_outputs.at[slot]))  # dPᵀ = V dOᵀ
        shared.pipelines.products.publish_after_matmuls(step)

    def multiply_gradients(self, step: Array, accumulate: Array) -> None:
        shared, pipelines = self.shared, self.shared.pipelines
        keys, streamed = self.gradient_factors(step)
        slot = streamed.pipeline.slot(step)
        pipelines.weights.wait(step)  # Pᵀ and dSᵀ have been written.
        self.dot(shared.d_value, shared.weights, streamed.d_outputs.at[slot], accumulate)  # dV += Pᵀ dO
        self.dot(shared.d_key, shared.d_scores, streamed.queries.at[slot], accumulate)  # dK += dSᵀ Q
        streamed.pipeline.release_after_matmuls(step)
        pipelines.d_queries.acquire(step)  # The finisher has the last dQᵀ in registers.
        self.dot(shared.d_query, transposed(keys), shared.exchanged)  # dQᵀ = Kᵀ dSᵀ
        pipelines.d_queries.publish_after_matmuls(step)
        pipelines.weights.release_after_matmuls(step)

    def gradient_factors(self, step: Array) -> tuple[Ref, QueryBuffers]:
        """The keys for dQ, and the queries and dO for dK and dV."""
        return self.shared.keys, self.shared.streamed

    def dot(self, total: Ref, left: Ref, right: Ref, accumulate: Array | bool = False) -> None:
        axis = CLUSTER if self.tiles.two_cta else None
        plgpu.tcgen05_mma(total, left, right, accumulate=accumulate, collective_axis=axis)

    # The scorers. Each has half of a step's queries.

    def score(self, job: Job, first: Array) -> Array:
        keys, scorer = self.key_block(job), warpgroup_index()
        shared, pipelines = self.shared, self.shared.pipelines

        def visit(step: Step) -> None:
            pipelines.products.wait(step.number)  # Sᵀ and dPᵀ have been computed.
            products = memory.load_halves(columns(shared.products, scorer, SHARE))
            d_weights = memory.load_halves(columns(shared.d_weights, scorer, SHARE))
            plgpu.wait_load_tmem()  # Both are in registers.
            pipelines.products.release(step.number)
            slot = pipelines.terms.wait(step.number)  # The row terms have arrived.
            terms = self.terms_in(shared.terms, slot)
            by_half = map(
                functools.partial(self.differentiate, keys, step, terms), HALVES, products, d_weights
            )
            weights, d_scores = map(halves.join, zip(*by_half, strict=True))
            pipelines.weights.acquire(step.number)  # The last step's matmuls are done with Pᵀ and dSᵀ.
            plgpu.async_store_tmem(columns(shared.weights, scorer, SHARE), weights)
            plgpu.async_store_tmem(columns(shared.d_scores, scorer, SHARE), d_scores)
            self.exchange(d_scores, scorer)
            plgpu.commit_smem()  # The matmuls see dSᵀ, and the next copy of terms follows these reads.
            plgpu.commit_tmem()  # Pᵀ and dSᵀ have been written.
            pipelines.weights.publish(step.number)
            pipelines.terms.release(step.number)

        return self.visit_steps(keys, first, visit)

    def differentiate(
        self, keys: KeyBlock, step: Step, terms: Ref, half: int, products: Array, d_weights: Array
    ) -> tuple[Array, Array]:
        """Half of a scorer's Pᵀ and dSᵀ."""
        rules, share = step.head.rules, Share(self.rank * LANES, warpgroup_index() * SHARE, SHARE)
        upper, _ = self.locate(keys, rules, step.block, step.is_listed_partial, share)
        tile, query, key = HalfTile(**vars(upper), half=half), upper.query_start, upper.key_start
        is_partial = ~rules.band.covers(query, query + SHARE, key, key + LANES) | step.is_listed_partial
        hide = lambda arrays: rules.hide(arrays, 0.0, tile, is_partial, tile.overhangs)
        return self.score_gradient(rules, (tile, hide), terms, share, products, lambda: d_weights)

    def exchange(self, d_scores: Array, scorer: Array) -> None:
        columns(self.shared.exchanged, scorer, SHARE)[...] = d_scores

    # The finisher.

    def finish(self, job: Job, first: Array) -> Array:
        keys, shared, pipelines = self.key_block(job), self.shared, self.shared.pipelines
        layout = atomics.layout_of(shared.d_query.shape, self.tiles.two_cta)

        def add_d_query(step: Step) -> None:
            pipelines.d_queries.wait(step.number)  # dQᵀ has been computed.
            tile = plgpu.async_load_tmem(shared.d_query, layout=layout)
            plgpu.wait_load_tmem()  # It is in registers.
            pipelines.d_queries.release(step.number)
            rows = pl.ds(self.rank * len(tile), len(tile))
            atomics.add(self.outputs.workspace.at[step.head.row, step.block, rows], tile, layout)

        def store(total: Ref, finished: Callable[[Scaling, Array], Array], ref: Ref) -> None:
            target = keys.tokens(ref, self.rank * LANES)
            memory.store_accumulator(
                total, lambda tile, _: finished(self.scaling(keys), tile), shared.staging, target
            )

        end = self.visit_steps(keys, first, add_d_query)
        pipelines.d_keys.wait(job.number)  # dK and dV are complete. Implied by the last dQᵀ, after them.
        store(shared.d_key, Scaling.d_key, self.outputs.d_key)
        store(shared.d_value, Scaling.d_value, self.outputs.d_value)
        pipelines.d_keys.release(job.number)
        return end

    @property
    def rank(self) -> Index:
        """Which of a job's blocks this is."""
        return 0
