"""The second pass: gradients as plain matmuls, whose left factors are the tiles in the workspace.

A job sums some rows of a gradient, and some of its columns. A step takes 64 tokens of the right factor, and
a tile for each 64 rows.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.passes.backward_pass import Head, Scaling
from pallas_flash.backends.gpu.common.scheduler import Job, Schedule
from pallas_flash.backends.gpu.common.two_pass.chunks import Chunk, ChunkKernel
from pallas_flash.backends.gpu.common.walk import Walk, entry_of
from pallas_flash.backends.gpu.ptx import direct
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.shared import PANEL, round_up
from pallas_flash.core import plan
from pallas_flash.core.features.masks import EMPTY
from pallas_flash.core.tile import Index

ROWS = 128  # Of a job.


class Factors(NamedTuple):
    """Of one step."""

    left: list[Tokens]
    right: Tokens
    length: Index  # Of the right factor.


# Takes the function that finds a step's factors, how many steps the block has had, and a state.
type Visit = Callable[[Callable[[], Factors], Array, Any], Any]


@dataclasses.dataclass(frozen=True)
class ProductKernel[Scratch](ChunkKernel[Scratch, Any]):
    gradient: "Gradient"
    width: int  # How many columns a job has.

    def split(self, job: Job) -> tuple[Job, Index]:
        """A job without the columns among its parts, and its first column."""
        part, span = divide(job.part, pl.cdiv(self.gradient.size, self.width))
        return job._replace(part=part), span * self.width

    def store_directly(self, gradient: Array, target: Tokens, column: Index) -> None:
        direct.store_tokens(gradient, target, column, adds=self.gradient.adds(self))


@dataclasses.dataclass(frozen=True)
class Gradient(abc.ABC):
    size: int  # Of its heads.

    name = ""
    is_transposed = False  # Whether its rows are queries, where those of the tiles are keys.

    def width(self, most: int) -> int:
        """How many columns a job has."""
        splits = pl.cdiv(self.size, most)
        return round_up(self.size, 16) if splits == 1 else round_up(pl.cdiv(self.size, splits), PANEL)

    def plan(self, chunk: Chunk, width: int) -> tuple[Schedule, Any]:
        """The kernel's jobs, and what it reads besides the usual."""
        jobs, own = self.tiles(chunk)
        return jobs._replace(parts=jobs.parts * pl.cdiv(self.size, width)), own

    def tiles(self, chunk: Chunk) -> tuple[Schedule, Any]:
        return chunk.schedule, None

    def adds(self, kernel: ProductKernel[Any]) -> bool:
        """To what earlier chunks have summed."""
        return False

    @abc.abstractmethod
    def for_each_step(
        self, kernel: ProductKernel[Any], job: Job, visit: Visit, done: Array, state: Any
    ) -> tuple[Array, Any]:
        """`done` goes from job to job."""

    @abc.abstractmethod
    def conclude(
        self, kernel: ProductKernel[Any], job: Job, row: Index, total: Array
    ) -> tuple[Array, Tokens]:
        """The finished gradient from one of a job's rows on, and where it goes."""


class DKey(Gradient):
    """dK = dSᵀ Q, over the steps of the first pass."""

    name = "d_key"

    def factors(self, kernel: ProductKernel[Any]) -> tuple[Ref, Ref]:
        return kernel.outputs.workspace.d_scores, kernel.inputs.query

    def for_each_step(
        self, kernel: ProductKernel[Any], job: Job, visit: Visit, done: Array, state: Any
    ) -> tuple[Array, Any]:
        tile, (left, right), block_q = kernel.key_block(job), self.factors(kernel), kernel.tiles.block_q

        def factors(head: Head, query_start: Array) -> Factors:
            band, starts = head.rules.band, (tile.key_start + row for row in range(0, ROWS, TILE_ROWS))
            tiles = [kernel.stored(left, band, head.row, start, query_start) for start in starts]
            return Factors(tiles, Tokens(right, tile.batch, query_start, head.number), band.query_limit)

        def visit_block(head: Head, step: Array, item: Array, state: Any) -> Any:
            for number in range(count := block_q // TILE_ROWS):
                these = lambda n=number: factors(head, head.walk.step(step)[0] * block_q + n * TILE_ROWS)
                state = visit(these, item * count + number, state)
            return state

        return kernel.for_each_step(tile, visit_block, done, state)

    def conclude(
        self, kernel: ProductKernel[Any], job: Job, row: Index, total: Array
    ) -> tuple[Array, Tokens]:
        tile = kernel.key_block(job)
        return kernel.scaling(tile).d_key(total), tile.tokens(kernel.outputs.d_key, row)


class DValue(DKey):
    """dV = Pᵀ dO"""

    name = "d_value"

    def factors(self, kernel: ProductKernel[Any]) -> tuple[Ref, Ref]:
        return kernel.outputs.workspace.weights, kernel.inputs.d_output

    def conclude(
        self, kernel: ProductKernel[Any], job: Job, row: Index, total: Array
    ) -> tuple[Array, Tokens]:
        tile = kernel.key_block(job)
        return kernel.scaling(tile).d_value(total), tile.tokens(kernel.outputs.d_value, row)


class DQuery(Gradient):
    """dQ = dS K"""

    name, is_transposed = "d_query", True

    def tiles(self, chunk: Chunk) -> tuple[Schedule, Any]:
        problem, heads = chunk.problem, chunk.schedule.heads * chunk.group_size
        in_cache = max(chunk.cache_bytes // (problem.num_keys * self.size * 2), 1) * problem.group_size
        section, tiles = (
            1 if problem.rules.sees_all else min(in_cache, heads),
            pl.cdiv(problem.num_queries, ROWS),
        )
        jobs = Schedule(heads, tiles, section, chunk.schedule.multiprocessors, False, mirrored=True)
        return jobs, (chunk.verdicts, None if chunk.verdicts is None else _list_steps(chunk, chunk.verdicts))

    def adds(self, kernel: ProductKernel[Any]) -> bool:
        return kernel.schedule.tiles * kernel.tiles.block_kv < kernel.inputs.key.shape[1]

    def for_each_step(
        self, kernel: ProductKernel[Any], job: Job, visit: Visit, done: Array, state: Any
    ) -> tuple[Array, Any]:
        (row, batch, head), inputs, first_query = _head_of(kernel, job), kernel.inputs, job.rank * ROWS
        band, (verdicts, lists) = kernel.select((inputs.rules.band, kernel.own), batch, head)
        start, stop = band.key_span(first_query, first_query + ROWS)
        first, end = ((kernel.corner[1] + n) * kernel.tiles.block_kv for n in (0, kernel.schedule.tiles))
        walk = Walk.over((jnp.maximum(start, first), jnp.minimum(stop, end)), TILE_ROWS, lists, job.rank)
        key_head = divide(head, inputs.query.shape[2] // inputs.key.shape[2])[0]

        def tile_or_zeros(key_start: Array, query_start: Array) -> Tokens:
            """The first pass skips tiles that are wholly hidden. A copy from past the end gives zeros."""
            source = kernel.stored(kernel.outputs.workspace.d_scores, band, row, key_start, query_start)
            first_block, last_query = kernel.stored_span(band, key_start)
            block = divide(query_start, kernel.tiles.block_q)[0]
            is_written = (first_block <= block) & (query_start < last_query)
            if verdicts is not None:
                place = (
                    jnp.minimum(block, inputs.terms.shape[1] - 1),
                    divide(key_start, kernel.tiles.block_kv)[0],
                )
                is_written &= entry_of(verdicts, *place) != EMPTY
            return source._replace(start=jnp.where(is_written, source.start, source.extent))

        def factors(step: Array) -> Factors:
            key_start = walk.step(step)[0] * TILE_ROWS
            left = [tile_or_zeros(key_start, first_query + n) for n in range(0, ROWS, TILE_ROWS)]
            return Factors(left, Tokens(inputs.key, batch, key_start, key_head), band.key_limit)

        visit_step = lambda step, state: visit(lambda: factors(step), done + step, state)
        return done + walk.count, lax.fori_loop(0, walk.count, visit_step, state)

    def conclude(
        self, kernel: ProductKernel[Any], job: Job, row: Index, total: Array
    ) -> tuple[Array, Tokens]:
        _, batch, head = _head_of(kernel, job)
        scaling = Scaling(*kernel.select((kernel.inputs.rules, kernel.inputs.descales), batch, head))
        return scaling.d_query(total), Tokens(kernel.outputs.d_query, batch, job.rank * ROWS + row, head)


def _head_of(kernel: ProductKernel[Any], job: Job) -> tuple[Array, Array, Array]:
    """A job of dQ's head, counted through all sequences, and then its sequence and its number in that."""
    row = kernel.corner[0] * kernel.group_size + job.head
    return row, *divide(row, kernel.inputs.query.shape[2])


def _list_steps(chunk: Chunk, verdicts: Array) -> plan.BlockLists:
    """For each job of dQ, the steps among the chunk's keys for which any of its tiles was written."""
    tiles, first, together = chunk.tiles, chunk.corner[1], ROWS // TILE_ROWS
    places = lax.broadcasted_iota(jnp.int32, verdicts.shape, verdicts.ndim - 1)
    fine = jnp.where((first <= places) & (places < first + chunk.schedule.tiles), verdicts, EMPTY)
    fine = fine.repeat(tiles.block_q // TILE_ROWS, axis=-2).repeat(tiles.block_kv // TILE_ROWS, axis=-1)
    *others, rows, columns = fine.shape
    fine = jnp.pad(fine, [(0, 0)] * len(others) + [(0, -rows % together), (0, 0)], constant_values=EMPTY)
    return plan.list_blocks(fine.reshape(*others, -1, together, columns).max(-2))
