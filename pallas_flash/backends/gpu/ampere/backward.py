"""The backward kernel, after FlashAttention-2: one pass, five matmuls for each block.

Each warp owns whole rows of the transposed scores, so Pᵀ and dSᵀ go from its registers straight into dV and
dK. Only dQ needs the dS of all warps, which they exchange through shared memory.

Large heads leave a warpgroup registers for dK or for dV, but not for both. Then two warpgroups share 64 keys:
they divide the queries to compute the scores, exchange P as well, and accumulate one gradient each.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.ampere import atomics, grid
from pallas_flash.backends.gpu.ampere.tiles import BackwardTiles
from pallas_flash.backends.gpu.common.passes import backward_pass, query_gradient
from pallas_flash.backends.gpu.common.passes.backward_pass import (
    BackwardKernel,
    Given,
    Head,
    KeyBlock,
    Scaling,
    Share,
)
from pallas_flash.backends.gpu.common.scheduler import Job
from pallas_flash.backends.gpu.common.tile import zeros
from pallas_flash.backends.gpu.ptx import cp_async, direct, mma, sums
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, nothing, ptx, warp_index, with_twin
from pallas_flash.backends.gpu.ptx.barriers import WARPS, divide
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.cp_async import BlockBarrier
from pallas_flash.backends.gpu.ptx.launch import warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import PANEL, Buffer, Matrix
from pallas_flash.core.config import Target
from pallas_flash.core.tile import Index


class Scratch(NamedTuple):
    keys: Buffer  # dK and dV leave through the slots that held the keys and values.
    values: Buffer
    streamed: Buffer  # For each stage: queries, then dO.
    terms: Ref
    exchanged: Buffer  # For each stage: dS, then P if keys are shared.
    ticket: Ref
    barrier: BlockBarrier


def scratch(tiles: BackwardTiles, head_size: int, value_size: int, dtype: Any, num_terms: int) -> Scratch:
    return Scratch(
        Buffer.declare(1, tiles.block_kv, head_size, dtype),
        Buffer.declare(1, tiles.block_kv, value_size, dtype),
        Buffer.declare(2 * tiles.stages, tiles.block_q, max(head_size, value_size), dtype),
        plgpu.SMEM((tiles.stages * num_terms * tiles.block_q,), jnp.int32),
        Buffer.declare(tiles.stages * (1 + tiles.shares_keys), tiles.block_q, tiles.block_kv, dtype),
        plgpu.SMEM((1,), jnp.int32),
        BlockBarrier.declare(tiles.warpgroups),
    )


def backward(
    given: Given, tiles: BackwardTiles, target: Target, deterministic: bool
) -> tuple[Array, Array, Array]:
    problem = given.problem
    schedule = backward_pass.schedule_for(problem, tiles.block_kv, target, tiles.cache_bytes, deterministic)
    schedule = schedule._replace(on_demand=deterministic)
    shared = scratch(tiles, *problem.head_sizes, problem.key.dtype, backward_pass.count_terms(problem))
    size = {"blocks": grid.count_blocks(schedule), "warpgroups": tiles.warpgroups}
    kind = _SharedKeys if tiles.shares_keys else _OwnKeys
    start = kind.launcher(shared, problem, tiles, schedule, name="flash_backward_mma", **size)
    if schedule.tiles == 1:  # Then dQ is complete after each step.
        return backward_pass.run(
            start, given, tiles, schedule, None, tiles.warpgroups, deterministic, rounds=True
        )
    pieces = query_gradient.pieces(problem.key.shape[-1], tiles.block_q, tiles.warpgroups)
    workspace = query_gradient.Workspace(given, tiles.block_q, pieces, atomics.load, mma.write, _send)
    total, d_key, d_value = backward_pass.run(
        start, given, tiles, schedule, workspace.zeros(), tiles.warpgroups, deterministic
    )
    return workspace.finish(total), d_key, d_value


def _send(source: Matrix, target: Tokens) -> None:
    with_twin(nothing)(ptx)("bar.sync 0;")  # Every warp of the one warpgroup has written its columns.
    cp_async.store(source, target)


type _Sums = list[list[Array]]


@dataclasses.dataclass(frozen=True)
class _Kernel(BackwardKernel[Scratch, BackwardTiles]):
    """All but dK and dV, which the subclasses divide among the warpgroups in their own ways."""

    def run(self) -> None:
        barrier, ticket = self.shared.barrier, self.shared.ticket
        grid.run(self.differentiate, self.schedule, barrier, self.outputs.counter, ticket)

    def differentiate(self, job: Job) -> None:
        keys, inputs, shared = self.key_block(job), self.inputs, self.shared
        length = self.select(inputs.rules.band, keys.batch).key_limit
        for ref, buffer in ((inputs.key, shared.keys), (inputs.value, shared.values)):
            cp_async.load(self.key_tokens(ref, keys), length, buffer[0], WARPS * self.tiles.warpgroups)
        self.store(keys, self.for_each_head(keys, functools.partial(self.visit_head, keys), self.no_sums()))

    def visit_head(self, keys: KeyBlock, head: Head, totals: _Sums) -> _Sums:
        stages = self.tiles.stages

        def visit(step: Array, totals: _Sums) -> _Sums:
            if stages == 1:
                self.wait_for_loads()  # This step's queries have arrived, and the last step's dS is used up.
            weights, d_scores = self.score_gradients(keys, head, step)
            totals = self.accumulate(step, weights, d_scores, totals)
            self.load_queries(keys, head, step + stages)
            self.add_d_queries(keys, head, step)
            return totals

        for step in range(stages):
            self.load_queries(keys, head, step)
        if stages > 1:  # The first step's queries have arrived, and the last head's dS is used up.
            self.wait_for_loads(later=1)
        return lax.fori_loop(0, head.walk.count, visit, totals)

    def load_queries(self, keys: KeyBlock, head: Head, step: Index) -> None:
        """With dO and the row terms, as one group of copies. The first group has the keys and values too."""

        @pl.when(step < head.walk.count)
        def _() -> None:
            block, inputs = head.walk.step(step)[0], self.inputs
            for index, ref in enumerate((inputs.query, inputs.d_output)):
                source, target = self.query_tokens(ref, keys, head, block), self.streamed(step, index)
                cp_async.load(source, head.rules.band.query_limit, target, WARPS * self.tiles.warpgroups)
            terms = inputs.terms.at[head.row, block], self.terms_in(self.shared.terms, self.slot(step))
            pl.when(self.warpgroup == 0)(lambda: cp_async.load_flat(*terms))

        cp_async.commit()

    def wait_for_loads(self, later: int = 0) -> None:
        cp_async.wait(later)
        self.shared.barrier.sync()

    def score_gradients(self, keys: KeyBlock, head: Head, step: Array) -> tuple[list[Array], list[Array]]:
        """Pᵀ and dSᵀ, for each of this warpgroup's shares."""
        shares, terms = self.shares(), self.terms_in(self.shared.terms, self.slot(step))

        def multiply(kept: Buffer, index: int, size: int) -> list[Array]:
            lefts = [kept[0].rows(share.first_key, TILE_ROWS).columns(0, size) for share in shares]
            return mma.dot_each(lefts, self.streamed(step, index).rows(*shares[0][1:]).columns(0, size).T)

        def one(share: Share, products: Array, d_weights: Array) -> tuple[Array, Array]:
            located = self.locate(keys, head.rules, *head.walk.step(step), share)
            return self.score_gradient(head.rules, located, terms, share, products, lambda: d_weights)

        products = multiply(self.shared.keys, 0, self.head_size)  # Sᵀ = K Qᵀ
        d_weights = multiply(self.shared.values, 1, self.value_size)  # dPᵀ = V dOᵀ
        weights, d_scores = zip(*map(one, shares, products, d_weights), strict=True)
        return list(weights), list(d_scores)

    def add_d_queries(self, keys: KeyBlock, head: Head, step: Array) -> None:
        """dQᵀ += Kᵀ dSᵀ, for this warpgroup's span of the queries."""
        block, count = head.walk.step(step)[0], self.tiles.block_q // self.tiles.warpgroups
        panels = [self.shared.keys[0].columns(c, PANEL).T for c in range(0, self.head_size, PANEL)]
        pieces = mma.dot_each(panels, self.exchanged(step).rows(self.warpgroup * count, count).T)
        if self.outputs.workspace is None:
            target = self.query_tokens(self.outputs.d_query, keys, head, block)
            target = target._replace(start=target.start + self.warpgroup * count)
            for number, piece in enumerate(pieces):
                direct.store_tokens(
                    self.scaling(keys).d_query(piece), target, number * PANEL, transposed=True
                )
            return
        if self.outputs.counts is not None:
            added = self.outputs.counts.at[head.row, block, WARPS * self.warpgroup + warp_index()]
            sums.wait_for_count(added, self.place(keys, head, block))
        for number, piece in enumerate(pieces):
            place = head.row, block, self.warpgroup * len(pieces) + number
            atomics.add(piece, self.outputs.workspace.at[place])
        if self.outputs.counts is not None:
            atomics.signal(added)

    def exchange(self, tiles: list[Array], target: Matrix) -> None:
        """Writes transposed tiles to their places in a `[queries, keys]` matrix."""
        for tile, (first_key, first_query, count) in zip(tiles, self.shares(), strict=True):
            mma.write(tile, target.rows(first_query, count).columns(first_key, TILE_ROWS).T)

    def store(self, keys: KeyBlock, totals: _Sums) -> None:
        def for_each_tile(act: Any) -> None:
            gradients = (
                (Scaling.d_key, self.shared.keys, self.head_size, self.outputs.d_key),
                (Scaling.d_value, self.shared.values, self.value_size, self.outputs.d_value),
            )
            for index, (finished, buffer, size, ref) in enumerate(gradients):
                is_mine, tiles = self.sums_of(index, totals)
                for share, total in zip(self.shares(), tiles, strict=True):
                    tile = finished(self.scaling(keys), lax.slice(total, (0, 0), (TILE_ROWS, size)))
                    through = buffer[0].rows(share.first_key, TILE_ROWS).columns(0, size)
                    pl.when(is_mine)(functools.partial(act, tile, through, keys.tokens(ref, share.first_key)))

        self.wait_for_loads()  # The keys are used up or, if no query sees them, have at least arrived.
        if self.inputs.descales is not None:
            return for_each_tile(lambda tile, _, tokens: direct.store_tokens(tile, tokens))
        for_each_tile(lambda tile, matrix, _: mma.write(tile, matrix))
        self.shared.barrier.sync()  # Every warp has written its rows.
        for_each_tile(lambda _, matrix, tokens: cp_async.store(matrix, tokens))

    @property
    def warpgroup(self) -> Index:
        return warpgroup_index() if self.tiles.warpgroups > 1 else 0

    def slot(self, step: Index) -> Index:
        return divide(step, self.tiles.stages)[1]

    def streamed(self, step: Index, index: Index) -> Matrix:
        return self.shared.streamed[2 * self.slot(step) + index]

    def exchanged(self, step: Index, index: Index = 0) -> Matrix:
        return self.shared.exchanged[(1 + self.tiles.shares_keys) * self.slot(step) + index]

    def shares(self) -> list[Share]:
        """This warpgroup's tiles of a step's scores."""
        raise NotImplementedError

    def no_sums(self) -> _Sums:
        raise NotImplementedError

    def accumulate(self, step: Array, weights: list[Array], d_scores: list[Array], totals: _Sums) -> _Sums:
        """Adds to dK and dV. Afterwards all of dS is in shared memory and this step's queries are used up.

        With two stages, the next step's queries have arrived too.
        """
        raise NotImplementedError

    def sums_of(self, index: int, totals: _Sums) -> tuple[Any, list[Array]]:
        """Whether this warpgroup has tiles of dK (index 0) or of dV (index 1), and those tiles."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class _OwnKeys(_Kernel):
    def shares(self) -> list[Share]:
        count = self.tiles.tiles_each
        return [Share((self.warpgroup * count + i) * TILE_ROWS, 0, self.tiles.block_q) for i in range(count)]

    def no_sums(self) -> _Sums:
        return [[zeros(size)] * self.tiles.tiles_each for size in (self.head_size, self.value_size)]

    def accumulate(self, step: Array, weights: list[Array], d_scores: list[Array], totals: _Sums) -> _Sums:
        self.exchange(d_scores, self.exchanged(step))
        queries, d_output = self.streamed(step, 0), self.streamed(step, 1)
        d_value = mma.dot_each(weights, d_output.columns(0, self.value_size), totals[1])  # Pᵀ dO
        d_key = mma.dot_each(d_scores, queries.columns(0, self.head_size), totals[0])  # dSᵀ Q
        self.wait_for_loads()
        return [d_key, d_value]

    def sums_of(self, index: int, totals: _Sums) -> tuple[Any, list[Array]]:
        return True, totals[index]


@dataclasses.dataclass(frozen=True)
class _SharedKeys(_Kernel):
    def shares(self) -> list[Share]:
        half = self.tiles.block_q // 2
        return [Share(0, self.warpgroup * half, half)]

    def no_sums(self) -> _Sums:
        return [[zeros(max(self.head_size, self.value_size))]]

    def accumulate(self, step: Array, weights: list[Array], d_scores: list[Array], totals: _Sums) -> _Sums:
        self.exchange(d_scores, self.exchanged(step, 0))
        self.exchange(weights, self.exchanged(step, 1))
        self.shared.barrier.sync()  # Both warpgroups have written their halves of dS and P.
        [[total]] = totals
        streamed = self.streamed(step, self.warpgroup).columns(0, total.shape[1])
        # dSᵀ Q in one warpgroup, and Pᵀ dO in the other.
        total = mma.dot(self.exchanged(step, self.warpgroup).T, streamed, total)
        self.wait_for_loads()
        return [[total]]

    def sums_of(self, index: int, totals: _Sums) -> tuple[Any, list[Array]]:
        return self.warpgroup == index, totals[0]
