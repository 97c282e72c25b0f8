"""What the paged kernels have in common: where a job's rows lie, what they see, and where its result goes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.passes.forward_pass import ForwardKernel, Work
from pallas_flash.backends.gpu.common.tile import RegisterRows, RegisterTile, zeros
from pallas_flash.backends.gpu.common.walk import Walk
from pallas_flash.backends.gpu.decode.merge import Partials
from pallas_flash.backends.gpu.decode.requests import place_in_pool
from pallas_flash.backends.gpu.decode.warps import PackedTile, Packing
from pallas_flash.backends.gpu.paged import rows
from pallas_flash.backends.gpu.paged.plan import Division, Job, Jobs, divide_by
from pallas_flash.backends.gpu.paged.rows import Rows
from pallas_flash.backends.gpu.ptx import direct
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, warp_index
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.backends.gpu.ptx.shared import Matrix, round_up
from pallas_flash.core.numerics.softmax import OnlineSoftmax, Running
from pallas_flash.core.operands import pytree, static
from pallas_flash.core.pages import Pages, Side
from pallas_flash.core.problem import Result, Statistics
from pallas_flash.core.tile import Index, Positions


@pytree
class Layout:
    """What a paged kernel reads besides the usual inputs."""

    pages: Pages
    query_starts: Ref | None
    plan: Ref
    converts_fp8: bool = static()  # Whether the GPU has an instruction for that.


class Outputs(NamedTuple):
    result: Result  # Its statistics may be None.
    partials: Partials | None  # `[slots, tiles of 64 rows, 64, ...]`
    counter: Ref | None


def widened_dtype(pages: Pages, query_dtype: Any) -> Any:
    """In shared memory. FP8 widens to float16 in a quarter of the instructions, and weights fit that too."""
    return jnp.float16 if pages.keys.dtype.itemsize == 1 else query_dtype


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupTile(PackedTile):
    """64 packed rows from the row `query_start` on. Those past `last_row` repeat it."""

    last_row: Index

    def unpack(self) -> tuple[Array, Array]:
        packed = jnp.minimum(RegisterTile.positions(self)[0].indices(), self.last_row)
        tokens = lax.div(packed, self.packing.group_size)
        return tokens, packed - tokens * self.packing.group_size

    def positions(self) -> tuple[Positions, Positions]:
        return Positions(0, self.unpack()[0]), RegisterTile.positions(self)[1]


class Finished(NamedTuple):
    """A tile's softmax after its last block."""

    statistics: Statistics
    running: Running  # For a job that is one part of several.


@dataclasses.dataclass(frozen=True)
class PagedKernel(ForwardKernel[Any, Any]):
    """Comes before a family's forward kernel among the bases. `Work.query_start` counts packed rows."""

    outputs: Outputs  # type: ignore[assignment]

    @property
    def division(self) -> Division:
        return self.schedule  # type: ignore[return-value]

    @property
    def pages(self) -> Pages:
        return self.inputs.own.pages

    @functools.cached_property
    def jobs(self) -> Jobs:
        return Jobs(self.inputs.own.plan, self.inputs.own.query_starts, self.division)

    @property
    def head_size(self) -> int:
        return round_up(self.pages.head_sizes[0], 16)

    @property
    def value_size(self) -> int:
        return round_up(self.pages.head_sizes[1], 16)

    @property
    def is_fp8(self) -> bool:
        return self.pages.keys.dtype.itemsize == 1

    def plan(self, job: Job, member: Index = 0) -> Work:  # type: ignore[override]
        """Blocks start at the first key that the tile sees. An idle job visits one past the last key."""
        share, group_size, block_kv = job.share, self.division.group_size, self.tiles.block_kv
        head, start = job.key_head * group_size, job.tile * self.tiles.block_q
        rules = self.select(self.inputs.rules, share.sequence, head)
        first, stop = rules.band.key_span(*self.tokens(job, start, self.tiles.block_q))
        blocks = divide(jnp.maximum(stop - first, 0) + block_kv - 1, block_kv)[0]
        before, after = (divide_by(blocks * n, share.parts) for n in (job.part, job.part + 1))
        is_idle, count = before == after, jnp.maximum(after - before, 1)
        origin = jnp.where(is_idle, rules.band.key_limit, first + before * block_kv)
        return Work(job, share.sequence, head, start, rules, Walk(count, count - 1, None, 0), is_idle, origin)  # type: ignore[arg-type]

    def tokens(self, job: Any, first_row: Array, num_rows: int) -> tuple[Array, Array]:
        """The span of tokens that have one of these rows."""
        first = divide(first_row, self.division.group_size)[0]
        last = divide(first_row + num_rows - 1, self.division.group_size)[0]
        return first, jnp.minimum(last + 1, job.share.num_tokens)

    def first_row(self, work: Work, part: Index) -> Array:
        return work.query_start + part * TILE_ROWS

    def num_rows(self, work: Any) -> Index:
        return work.job.share.num_tokens * self.division.group_size

    def first_query(self, work: Work, part: Index) -> Array:
        return self.tokens(work.job, self.first_row(work, part), TILE_ROWS)[0]

    def tile(self, work: Work, part: Index, key_start: Index, num_columns: int) -> GroupTile:
        packing = Packing(self.division.num_queries, self.division.group_size)
        rows = {"packing": packing, "first_head": work.head, "last_row": self.num_rows(work) - 1}
        return GroupTile(self.first_row(work, part), key_start, num_columns, (False, True), **rows)  # type: ignore[arg-type]

    def locate(self, work: Work, step: Index, part: Index) -> tuple[RegisterTile, Array]:
        start, size = self.key_start(work, step), self.tiles.block_kv
        queries = self.tokens(work.job, self.first_row(work, part), TILE_ROWS)
        is_covered = work.rules.band.covers(*queries, start, start + size)
        return self.tile(work, part, start, size), ~is_covered | work.rules.masks_may_hide(start + size)

    def own_rows(self, work: Any, part: Index) -> tuple[Array, Array, Array]:
        """For a lane's row of a tile: whether it exists, its token among all sequences', and its head."""
        row = self.first_row(work, part) + rows.own(TILE_ROWS)
        token, member = divide(row, self.division.group_size)
        return row < self.num_rows(work), work.job.share.first_token + token, work.head + member

    def query_rows(self, ref: Ref, work: Work, part: Index) -> Rows:
        """Of the queries or the output."""
        exists, token, head = self.own_rows(work, part)
        return Rows(ref, jnp.where(exists, token * ref.shape[2] + head, -1), ref.shape[-1])

    def look_up(self, work: Work, start: Array, count: int) -> Array:
        """The place in a pool of a lane's token among these. Those past the length have none."""
        token = start + rows.own(count)
        return jnp.where(token < work.rules.band.key_limit, place_in_pool(self.pages, work.batch, token), -1)

    def key_rows(self, side: Side, work: Any, tokens: Array) -> Rows:
        """Of the keys or the values, for the places that `look_up` gave."""
        return Rows.of(side, tokens, work.job.key_head)

    def widen(self, block: Matrix, side: Side) -> None:
        rows.widen(block, side.size, self.inputs.own.converts_fp8)

    def finish_tile(
        self, softmax: OnlineSoftmax, running: Running, work: Any, part: Index
    ) -> tuple[Array, Finished]:
        """Also returns the factor on each row's output. A part of several leaves that to the merge."""
        normaliser, statistics = softmax.finish(running, self.tile(work, part, 0, 8).for_rows(work.rules))
        if self.division.num_slots:
            normaliser = jnp.where(work.job.share.parts > 1, 1.0, normaliser)
        return normaliser, Finished(statistics, Running(running.maximum, softmax.rows.sum(running.total)))

    def write(self, tile: Array, target: Matrix) -> None:
        target.write(tile)

    def store_output(self, work: Any, part: Index, output: Array, through: Matrix) -> None:
        """`through` is free shared memory, whose columns are the channels that `output` has."""

        @pl.when(work.job.share.parts == 1)
        def _() -> None:
            target = self.query_rows(self.outputs.result.output, work, part)
            self.write(output, through)
            size = min(through.num_columns, target.size - through.column)
            rows.scatter(through, target._replace(size=size), through.column)

        if (partials := self.outputs.partials) is not None:
            self._store_in_slot(work, part, [(output, partials.outputs)], through.column)

    def store_softmax(self, work: Any, part: Index, finished: Finished) -> None:
        if (partials := self.outputs.partials) is not None:
            tiles = (RegisterRows().spread(values, zeros(8)) for values in finished.running[:2])
            self._store_in_slot(work, part, list(zip(tiles, (partials.maxima, partials.totals), strict=True)))
        if (statistics := self.outputs.result.statistics) is None:
            return
        (exists, token, head), (_, num_heads, num_queries) = self.own_rows(work, part), statistics[0].shape
        sequence, token = divide(token, num_queries)
        place = (sequence * num_heads + head) * num_queries + token
        for values, ref in zip(*map(jax.tree.leaves, (finished.statistics, statistics)), strict=True):
            rows.scatter_numbers(values, ref, jnp.where(exists & (work.job.share.parts == 1), place, -1))

    def _store_in_slot(self, work: Any, part: Index, tiles: list[tuple[Array, Ref]], column: int = 0) -> None:
        """If the job is one part of several, from the warps that have rows."""
        job, has_rows = work.job, self.first_row(work, part) + 16 * warp_index() < self.num_rows(work)

        @pl.when((job.share.parts > 1) & has_rows)
        def _() -> None:
            slot = job.share.slot(job.tile, job.key_head, self.division.key_heads) + job.part
            for tile, ref in tiles:
                direct.store(tile, ref.at[slot, part], 0, column, row_stride=ref.shape[-1])
