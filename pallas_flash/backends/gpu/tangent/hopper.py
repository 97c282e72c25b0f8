"""The tangent's loads and matmuls on Hopper. One warp loads, and each other warpgroup owns 64 queries.

K, K̇, V̇ and V pass through one pipeline, so that large blocks fit however many of them there are.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.gpu.common.limits import even_block
from pallas_flash.backends.gpu.common.passes import forward_pass
from pallas_flash.backends.gpu.common.scheduler import Job, Queue
from pallas_flash.backends.gpu.hopper.configs import SHARED_MEMORY
from pallas_flash.backends.gpu.hopper.tiles import CACHE_BYTES
from pallas_flash.backends.gpu.ptx import copies, wgmma
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.barriers import Barriers, Pipeline
from pallas_flash.backends.gpu.ptx.launch import shared_bytes, specialize, warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import Buffer, Matrix
from pallas_flash.backends.gpu.tangent import kernel
from pallas_flash.backends.gpu.tangent.kernel import Given, Sums, TangentKernel
from pallas_flash.core.config import Target
from pallas_flash.core.problem import Kind, Problem


class Tiles(NamedTuple):
    block_q: int
    block_kv: int
    stages: int = 8  # At most: as many as fit.
    query_stages: int = 1

    @property
    def warpgroups(self) -> int:
        return self.block_q // TILE_ROWS


# By the largest head size: the tiles of a plain call in bfloat16, and those that leave registers for more.
_TILES = {
    64: (Tiles(128, 128, query_stages=2), Tiles(128, 96, query_stages=2)),
    128: (Tiles(128, 128), Tiles(128, 64)),
    192: (Tiles(128, 64), Tiles(128, 48)),
    256: (Tiles(128, 48), Tiles(128, 32)),
}
_BLOCKS = (128, 96, 64, 48, 32)  # Of keys, for `tune`.


class Scratch(NamedTuple):
    queries: Buffer
    t_queries: Buffer | None
    blocks: Buffer
    query_pipeline: Pipeline
    pipeline: Pipeline
    landing: Barriers
    queue: Queue


def scratch(given: Given, tiles: Tiles) -> Scratch:
    sizes, dtype, has_tangent = (
        given.problem.head_sizes,
        given.problem.key.dtype,
        given.tangents.query is not None,
    )
    queries = Buffer.declare(tiles.query_stages, tiles.block_q, sizes[0], dtype)
    return Scratch(
        queries,
        queries if has_tangent else None,
        Buffer.declare(tiles.stages, tiles.block_kv, max(sizes), dtype),
        Pipeline.declare(tiles.query_stages, readers=tiles.warpgroups, copies=1 + has_tangent),
        Pipeline.declare(tiles.stages, readers=tiles.warpgroups),
        Barriers.declare(1, from_loader=1),
        Queue.declare(tiles.warpgroups),
    )


def choices(problem: Problem, target: Target) -> list[Tiles]:
    largest, smaller = next(row for size, row in _TILES.items() if max(problem.head_sizes) <= size)
    others = [largest._replace(block_kv=size) for size in _BLOCKS if size <= largest.block_kv]
    found = [largest if _is_plain(problem) else smaller, *others]
    return [tiles._replace(block_kv=even_block(problem.num_keys, tiles.block_kv)) for tiles in found]


def _with_stages(tiles: Tiles, given: Given) -> Tiles:
    options = (tiles._replace(stages=stages) for stages in range(tiles.stages, 1, -1))
    return next(x for x in options if shared_bytes(scratch(given, x)) <= SHARED_MEMORY)


def _is_plain(problem: Problem) -> bool:
    return problem.rules.kind is Kind.PLAIN and problem.key.dtype == jnp.bfloat16


def tangent(given: Given, tiles: Tiles, target: Target) -> tuple[Array, Array]:
    problem, tiles = given.problem, _with_stages(tiles, given)
    schedule = forward_pass.schedule_for(problem, tiles.block_q, target, CACHE_BYTES // 2)
    grid = {"name": "flash_tangent", "warpgroups": tiles.warpgroups + 1}
    start = _Kernel.launcher(scratch(given, tiles), problem, tiles, schedule, **grid)
    return kernel.run(start, given, tiles, schedule)


@dataclasses.dataclass(frozen=True)
class _Kernel(TangentKernel[Scratch, Tiles]):
    def run(self) -> None:
        """Both roles count the blocks that have passed through the pipeline, over all jobs."""

        def load() -> None:
            self.shared.queue.lead(self.schedule, self.outputs.counter, self.load, jnp.int32(0))

        def compute() -> None:
            self.shared.queue.follow(self.schedule, self.attend, jnp.int32(0))

        specialize(self.tiles.warpgroups, compute, load)

    def query_matrices(self, slot: Array) -> list[Matrix]:
        return [buffer[slot].columns(0, self.head_size) for buffer in self.shared[: len(self.query_arrays)]]  # type: ignore[index]

    def load(self, job: Job, done: Array) -> Array:
        work, shared, pipeline = self.plan(job), self.shared, self.shared.pipeline
        targets = self.query_matrices(shared.query_pipeline.acquire(job.number))
        for ref, target in zip(self.query_arrays, targets, strict=True):
            copies.load(
                self.queries(work, 0)._replace(ref=ref), target, shared.query_pipeline.ready, job.number
            )

        def load_step(step: Array, item: Array) -> Array:
            for ref in self.key_arrays:
                target = shared.blocks[pipeline.acquire(item)].columns(0, self.head_size)
                copies.load(self.block(ref, work, step), target, pipeline.ready, item)
                item += 1
            for ref in self.value_arrays:
                target, length = shared.blocks[pipeline.acquire(item)], work.rules.band.key_limit
                place = target.columns(0, self.value_size), pipeline.ready, item, shared.landing
                copies.load_within(self.block(ref, work, step), length, *place, first=self.first_key(work))
                item += 1
            return item

        return lax.fori_loop(0, work.walk.count, load_step, done)

    def attend(self, job: Job, done: Array) -> Array:
        """Warpgroups issue their matmuls as they come: taking turns was measured to cost 10 to 18%."""
        work, shared, part = self.plan(job), self.shared, warpgroup_index()
        tile, sums = self.begin(work, part)
        slot = shared.query_pipeline.wait(job.number)
        queries = [x.rows(part * TILE_ROWS, TILE_ROWS) for x in self.query_matrices(slot)]

        def visit(step: Array, state: tuple[Array, Sums]) -> tuple[Array, Sums]:
            (item, sums), count = state, len(self.key_arrays)
            keys = self.wait(item, self.head_size).T
            products = wgmma.start(queries[0], keys)  # S = Q Kᵀ
            changes = _add(None, queries[1], keys) if len(queries) > 1 else None  # Ṡ = Q̇ Kᵀ
            if count > 1:
                changes = _add(changes, queries[0], self.wait(item + 1, self.head_size).T)  # Ṡ += Q K̇ᵀ

            def finish_changes() -> Array:
                tile = wgmma.finish(changes)  # type: ignore[arg-type]
                self.release(item, count)
                return tile

            scores = wgmma.finish(products, later=len(queries) + count - 2)
            if changes is None:
                self.release(item, count)
            factors, sums = self.weigh(tile, step, scores, changes and finish_changes, sums)
            output = self.sum_values(factors, item + count, sums.output)
            return item + count + len(factors), sums._replace(output=output)

        done, sums = lax.fori_loop(0, work.walk.count, visit, (done, sums))
        shared.query_pipeline.release(job.number)
        self.finish(tile, sums)
        return done

    def sum_values(self, factors: Sequence[Array], item: Array, output: Array) -> Array:
        pending = wgmma.Pending(output, ())
        for number, factor in enumerate(factors):
            pending = _add(pending, factor, self.wait(item + number, self.value_size))
        output = wgmma.finish(pending)
        self.release(item, len(factors))
        return output

    def wait(self, item: Array, size: int) -> Matrix:
        return self.shared.blocks[self.shared.pipeline.wait(item)].columns(0, size)

    def release(self, item: Array, count: int) -> None:
        for number in range(count):
            self.shared.pipeline.release(item + number)


def _add(before: wgmma.Pending | None, a: Any, b: Matrix) -> wgmma.Pending:
    """Starts to add `a @ b` to a product that may still be running."""
    if before is None:
        return wgmma.start(a, b)
    after = wgmma.start(a, b, before.registers)
    return after._replace(operands=before.operands + after.operands)
