"""The workspace through which dS goes from one kernel to the next, and the chunks that keep it small.

A chunk is some heads, or some of one head's keys. The kernels run once for each chunk, in the same memory.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.limits import Tiles, is_wide
from pallas_flash.backends.gpu.common.passes import backward_pass
from pallas_flash.backends.gpu.common.passes.backward_pass import BackwardKernel, Inputs, KeyBlock, Outputs
from pallas_flash.backends.gpu.common.scheduler import Job, Schedule, even_sections
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.launch import launch
from pallas_flash.core.config import Target
from pallas_flash.core.features.band import Band
from pallas_flash.core.problem import Problem
from pallas_flash.core.tile import Index

WORKSPACE_BYTES = 1 << 30  # At most, unless a single tile of keys needs more.


class Workspace(NamedTuple):
    """Transposed tiles: `[query heads × keys / 64, blocks of queries × 64 keys, 1, block_q]`."""

    d_scores: Ref
    weights: Ref | None  # Above head size 256, where dV too is left to a later kernel.


class Run(NamedTuple):
    """Chunks of one size, one after another."""

    schedule: Schedule  # Of one chunk.
    chunks: int
    first: int  # The first one's first head of the schedule or, if keys are split, its first tile of keys.
    along_keys: int = 0  # If they are: how many of the chunks each head has.

    def corner(self, number: Array) -> Array:
        """A chunk's first head and first tile."""
        if not self.along_keys:
            return jnp.array([self.first + number * self.schedule.heads, 0], jnp.int32)
        head, place = divide(number, self.along_keys)
        return jnp.array([head, self.first + place * self.schedule.tiles], jnp.int32)


class Division(NamedTuple):
    """Of one call into chunks."""

    problem: Problem
    tiles: Tiles

    @property
    def blocks(self) -> int:
        """The most blocks of queries that see one tile of keys."""
        band, (block_q, block_kv) = self.problem.rules.band, (self.tiles.block_q, self.tiles.block_kv)
        every = pl.cdiv(self.problem.num_queries, block_q)
        if not isinstance(band.left, int) or not isinstance(band.right, int):
            return every
        return min(pl.cdiv(max(band.left + band.right, 0) + block_kv, block_q) + 1, every)

    @property
    def capacity(self) -> int:
        """How many tiles of keys the workspace holds, counting each query head's."""
        tile_bytes = self.blocks * self.tiles.block_q * self.tiles.block_kv * 2
        return max(WORKSPACE_BYTES // (tile_bytes * (1 + is_wide(self.problem))), 1)

    @property
    def key_tiles(self) -> int:
        return pl.cdiv(self.problem.num_keys, self.tiles.block_kv)

    @property
    def least_chunks(self) -> int:
        return pl.cdiv(self.problem.total_heads * self.key_tiles, self.capacity)

    @property
    def splits_keys(self) -> bool:
        """dQ is then summed in float32."""
        return self.capacity < self.key_tiles

    def schedule(self, target: Target, cache_bytes: int) -> Schedule:
        """Of the whole pass. Groups of heads are split until they fit, and every chunk has jobs enough."""
        problem, block_kv = self.problem, self.tiles.block_kv
        larger = target._replace(multiprocessors=self.least_chunks * target.multiprocessors)
        schedule = backward_pass.schedule_for(problem, block_kv, larger, cache_bytes, False)
        if problem.total_heads // schedule.heads * self.key_tiles > self.capacity:
            schedule = backward_pass.schedule_for(problem, block_kv, larger, cache_bytes, False, True)
        return schedule._replace(multiprocessors=target.multiprocessors, sequences=1)

    def runs(self, whole: Schedule) -> Iterator[Run]:
        if self.splits_keys:
            for first, size, count in _even_runs(whole.tiles, self.capacity):
                yield Run(whole._replace(heads=1, tiles=size, section=1), whole.heads * count, first, count)
            return
        most = self.capacity // (self.problem.total_heads // whole.heads * whole.tiles)
        for first, size, count in _even_runs(whole.heads, most):
            yield Run(whole._replace(heads=size, section=even_sections(size, whole.section)), count, first)

    def workspace(self, query_heads: int, key_tiles: int) -> Workspace:
        rows = query_heads * key_tiles * self.tiles.block_kv // TILE_ROWS
        shape = rows, self.blocks * TILE_ROWS, 1, self.tiles.block_q
        tiles = jax.ShapeDtypeStruct(shape, self.problem.key.dtype)
        return Workspace(tiles, tiles if is_wide(self.problem) else None)


def _even_runs(total: int, most: int) -> list[tuple[int, int, int]]:
    """The fewest pieces, in at most two sizes: for each size, its first place, the size and the count."""
    pieces = pl.cdiv(total, most)
    size, larger = divmod(total, pieces)
    return [run for run in [(0, size + 1, larger), (larger * (size + 1), size, pieces - larger)] if run[2]]


class Chunk(NamedTuple):
    """What a kernel needs to run on one."""

    problem: Problem
    inputs: Inputs
    tiles: Any
    schedule: Schedule
    corner: Array
    group_size: int  # How many query heads each head of the schedule stands for.
    verdicts: Array | None  # If the first kernel follows lists of blocks.
    cache_bytes: int


@dataclasses.dataclass(frozen=True)
class ChunkKernel[Scratch, T: Tiles](BackwardKernel[Scratch, T]):
    """Its schedule is one chunk's, and its arrays are whole. Every kernel passes all outputs on, in place."""

    corner: Ref
    own: Any  # Whatever else one kernel reads.
    jobs: Schedule  # What its blocks go through.

    @classmethod
    def start(
        cls,
        chunk: Chunk,
        outputs: Outputs,
        shared: Scratch,
        jobs: Schedule,
        *more: Any,
        own: Any = None,
        blocks: int | None = None,
        **grid: Any,
    ) -> Outputs:
        """`more` are further fields. Blocks are persistent, unless their number is given."""
        is_uneven = blocks is None and not chunk.problem.rules.sees_all
        jobs = jobs._replace(on_demand=is_uneven and jobs.tickets > jobs.blocks)

        def body(inputs: tuple[Inputs, Ref, Any], outputs: Outputs, shared: Scratch) -> None:
            usual = inputs[0], outputs, shared, chunk.tiles, chunk.schedule, chunk.problem.batch_shape
            fields: Any = *usual, *inputs[1:], jobs, *more
            cls(*fields).run()

        inputs, outputs = (chunk.inputs, chunk.corner, own), outputs._replace(counter=jobs.counter())
        written = launch(body, inputs, outputs, shared, blocks=blocks or jobs.blocks, **grid)
        return written._replace(counter=None)

    def key_block(self, job: Job) -> KeyBlock:
        return super().key_block(job._replace(head=self.corner[0] + job.head, rank=self.corner[1] + job.rank))

    def stored_span(self, band: Band, key_start: Index) -> tuple[Array, Array]:
        """The first block of queries that sees these keys' tile, and the end of the queries that do."""
        tile_start = divide(key_start, self.tiles.block_kv)[0] * self.tiles.block_kv
        start, stop = band.query_span(tile_start, tile_start + self.tiles.block_kv)
        return divide(start, self.tiles.block_q)[0], jnp.where(start < stop, stop, 0)

    def stored(self, ref: Ref, band: Band, row: Array, key_start: Index, query_start: Array) -> Tokens:
        """Where the workspace has 64 keys of a query head, which `row` counts through all sequences."""
        tile = (row - self.corner[0] * self.group_size) * self.schedule.tiles - self.corner[1]
        keys = tile * (self.tiles.block_kv // TILE_ROWS) + divide(key_start, TILE_ROWS)[0]
        block, column = divide(query_start, self.tiles.block_q)
        start = (block - self.stored_span(band, key_start)[0]) * TILE_ROWS
        return Tokens(ref, keys, start, 0, column if self.tiles.block_q > TILE_ROWS else 0)
