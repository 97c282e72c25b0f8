"""What all forward kernels have in common: their arguments, their jobs, and what happens to a tile."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common import staging
from pallas_flash.backends.gpu.common.float32 import rounding
from pallas_flash.backends.gpu.common.inputs import Descales, flat_batch
from pallas_flash.backends.gpu.common.kernel import Kernel
from pallas_flash.backends.gpu.common.limits import Tiles
from pallas_flash.backends.gpu.common.passes import split_keys
from pallas_flash.backends.gpu.common.scheduler import Job, Schedule
from pallas_flash.backends.gpu.common.staging import Staged
from pallas_flash.backends.gpu.common.tile import RegisterTile
from pallas_flash.backends.gpu.common.user_functions.distances import tabulated
from pallas_flash.backends.gpu.common.user_functions.packed_mask import rules_for_kernel
from pallas_flash.backends.gpu.common.walk import Walk
from pallas_flash.backends.gpu.ptx import direct
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, keep_wide
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.shared import round_up
from pallas_flash.core import plan
from pallas_flash.core.config import Target
from pallas_flash.core.numerics.softmax import OnlineSoftmax, Running
from pallas_flash.core.problem import Problem, Result, Rules, Statistics, without_padding
from pallas_flash.core.tile import Index


class Inputs(NamedTuple):
    query: Ref
    key: Ref
    value: Ref
    rules: Rules
    lists: plan.BlockLists | None
    descales: Descales | None
    staged: Staged | None = None
    own: Any = None  # Whatever else one kernel reads.


class Outputs(NamedTuple):
    output: Ref
    statistics: Statistics | Running  # The latter where keys are split.
    counter: Ref
    remainder: Ref = None


def schedule_for(
    problem: Problem, block_q: int, target: Target, cache_bytes: int, heads_per_job: int = 1, parts: int = 1
) -> Schedule:
    """`cache_bytes` is how much of the L2 cache the heads that are worked on together may fill."""
    heads, is_even = problem.total_heads // heads_per_job, problem.rules.sees_all
    num_tiles, group = pl.cdiv(problem.num_queries, block_q), problem.group_size // heads_per_job
    head_bytes = problem.num_keys * sum(problem.head_sizes) * 2
    section = 1 if is_even else min(max(cache_bytes // head_bytes, 1) * group, heads)
    on_demand = not is_even and heads * num_tiles * parts > target.multiprocessors
    schedule = Schedule(heads, num_tiles, section, target.multiprocessors, on_demand)
    return schedule._replace(parts=parts, sequences=staging.sequences_that_share(problem))


def run(
    start: Callable[[Inputs, Outputs], Outputs],
    problem: Problem,
    descales: Descales | None,
    tiles: Tiles,
    schedule: Schedule,
    dtype: Any = None,
    stores_remainder: bool = False,
    **inputs: Any,
) -> Result:
    """`start` launches the kernel, with these `inputs` for the usual ones. `dtype` is that of the output.

    Where the output's remainder is kept, a kernel that does not store it writes float32.
    """
    query, key, value = map(flat_batch, (problem.query, problem.key, problem.value))
    rules, parts = problem.rules, schedule.parts
    lists = plan.list_rows(problem, tiles.block_q, tiles.block_kv) if rules.masks else None
    is_narrow = descales is None and parts == 1 and (stores_remainder or not problem.keeps_remainder)
    dtype = dtype or (query.dtype if is_narrow else jnp.float32)
    rows: Any = jax.ShapeDtypeStruct(
        (problem.total_heads * parts, schedule.tiles * tiles.block_q), jnp.float32
    )
    output = jax.ShapeDtypeStruct(
        (*query.shape[:2], problem.num_heads * parts, round_up(value.shape[-1], 8)), dtype
    )
    usual = Inputs(
        query, key, value, rules_for_kernel(tabulated(problem), problem.batch_shape), lists, descales
    )
    statistics = Statistics.declare(rows, rules) if parts == 1 else split_keys.declare(rows, rules)
    outputs = Outputs(
        output, statistics, schedule.counter(), output if is_narrow and problem.keeps_remainder else None
    )
    written: Any = start(usual._replace(**inputs), outputs)
    if parts == 1:
        trim = lambda x: x[:, : problem.num_queries].reshape(problem.score_shape[:-1])
        result = Result(
            written.output, jax.tree.map(trim, written.statistics)._replace(remainder=written.remainder)
        )
    else:
        result = split_keys.join(problem, written.output, written.statistics, parts)
    return result._replace(statistics=without_padding(result.statistics, rules))


class Work(NamedTuple):
    """One block of queries, and the blocks of keys that it meets."""

    job: Job
    batch: Array
    head: Array
    query_start: Array
    rules: Rules
    walk: Walk
    is_idle: Array  # Whether it meets none.
    key_origin: Index  # Where block 0 starts.

    def with_descale(self, descale: Array | None) -> "Work":
        return self._replace(rules=dataclasses.replace(self.rules, descale=descale))


@dataclasses.dataclass(frozen=True)
class ForwardKernel[Scratch, T: Tiles](Kernel[Scratch, T]):
    """A block of queries has several tiles of 64. Methods take the index of one as `part`."""

    inputs: Inputs
    outputs: Outputs

    @property
    def spare_queries(self) -> int:
        """By how many queries the blocks begin early. The first one then has the padding past the end."""
        return 0

    @property
    def follows_window(self) -> bool:
        """Whether blocks of keys start with a tile's window, at a multiple of 8, and so are fewer."""
        return False

    def plan(self, job: Job) -> Work:
        batch, head = divide(job.head, self.inputs.query.shape[2])
        rules, lists = self.select((self.inputs.rules, self.inputs.lists), batch, head)
        tile = self.schedule.tiles - 1 - job.rank  # Under a causal mask the last tile is the longest.
        start = tile * self.tiles.block_q - self.spare_queries
        first, stop = rules.band.key_span(start, start + self.tiles.block_q)
        origin = jnp.minimum(first, rules.band.num_keys - 1) & -8 if self.follows_window else 0
        walk = Walk.over((first - origin, stop - origin), self.tiles.block_kv, lists, tile)
        walk = walk.part(job.part, self.schedule.parts)
        return Work(job, batch, head, start, rules, walk, walk.count == 0, origin)

    def key_start(self, work: Work, step: Index) -> Array:
        return work.key_origin + work.walk.step(step)[0] * self.tiles.block_kv

    def first_query(self, work: Work, part: Index) -> Array:
        start = work.query_start + part * TILE_ROWS
        if not self.spare_queries:
            return start
        return jnp.where(start < 0, start + self.schedule.tiles * self.tiles.block_q, start)

    def queries(self, work: Work, part: Index) -> Tokens:
        return Tokens(self.inputs.query, work.batch, self.first_query(work, part), work.head)

    def output(self, work: Work, part: Index) -> Tokens:
        head = work.head * self.schedule.parts + work.job.part
        return Tokens(self.outputs.output, work.batch, self.first_query(work, part), head)

    def block(self, ref: Ref, work: Work, step: Index) -> Tokens:
        """Of the keys or the values."""
        key_head = divide(work.head, self.inputs.query.shape[2] // self.inputs.key.shape[2])[0]
        return Tokens(ref, work.batch, self.key_start(work, step), key_head)

    def first_key(self, work: Work) -> Index:
        """Earlier keys lie behind every query's window. An engine reuses their pages, so they may be NaN."""
        band = work.rules.band
        return 0 if band.sides[0] is None or band.offset is None else band.key_span(0, band.num_queries)[0]

    def narrow_queries(self, work: Work, part: Index) -> tuple[Work, Array]:
        """Loads a tile of float32 queries as float16, and adds its descale to the rules."""
        source = self.queries(work, part)
        tile, descale = rounding.narrow_tile(source, self.head_size, work.rules.band.query_limit)
        assert work.rules.descale is not None
        return work.with_descale(work.rules.descale * descale), tile

    def locate(self, work: Work, step: Index, part: Index) -> tuple[RegisterTile, Array]:
        """A tile of a step, and whether any of it is masked."""
        band, is_listed_partial = work.rules.band, work.walk.step(step)[1]
        query_start, key_start = self.first_query(work, part), self.key_start(work, step)
        query_stop = jnp.minimum(query_start + TILE_ROWS, band.num_queries)
        is_covered = band.covers(query_start, query_stop, key_start, key_start + self.tiles.block_kv)
        overhangs = band.overhangs(self.tiles.block_q, self.tiles.block_kv)
        overhangs = overhangs[0], overhangs[1] or self.follows_window
        tile = RegisterTile(
            query_start,
            key_start,
            self.tiles.block_kv,
            overhangs,
            shows_bits=work.rules.computes_on_positions,
        )
        return tile, ~is_covered | is_listed_partial

    def finish_softmax(self, softmax: OnlineSoftmax, running: Running, work: Work) -> tuple[Array, Any]:
        """The factor on each row's output, and the statistics to store."""
        if self.schedule.parts == 1:
            return softmax.finish(running, work.rules)
        return split_keys.pause(softmax, running, work.rules, work.is_idle)

    @property
    def writes_float32(self) -> bool:
        return self.outputs.output.dtype == jnp.float32

    def store_float32(self, work: Work, part: Index, output: Array) -> None:
        self.store_columns(work, output, 0, part)

    def store_columns(self, work: Work, output: Array, column: Index, part: Index = 0) -> None:
        """Straight from the registers, in any dtype."""
        if self.inputs.descales is not None:
            output *= self.select(self.inputs.descales.value, work.batch, work.head)
        direct.store_tokens(output, self.output(work, part), column)
        self.store_remainder(work, part, output, column)

    def store_remainder(self, work: Work, part: Index, output: Array, column: Index = 0) -> None:
        if (ref := self.outputs.remainder) is not None:
            direct.store_tokens(self.remainder(output), self.output(work, part)._replace(ref=ref), column)

    def remainder(self, output: Array) -> Array:
        return output - keep_wide(output.astype(self.outputs.remainder.dtype)).astype(output.dtype)

    def store_statistics(self, work: Work, part: Index, statistics: Any) -> None:
        head = work.job.head * self.schedule.parts + work.job.part
        rows = head, pl.ds(self.first_query(work, part), TILE_ROWS)
        for ref, values in zip(*map(jax.tree.leaves, (self.outputs.statistics, statistics)), strict=True):
            direct.store_rows(values, ref.at[rows])
