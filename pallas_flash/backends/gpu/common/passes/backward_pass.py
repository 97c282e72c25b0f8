"""What all backward kernels have in common: their arguments, their jobs, and what happens to a tile.

A job is one block of keys and values. It streams over the queries that see it, for every head of a group.
Scores are computed transposed, so that dK and dV accumulate in registers, while dQ is added to a workspace.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common import staging
from pallas_flash.backends.gpu.common.inputs import WEIGHT_BOOST, Descales, flat_batch
from pallas_flash.backends.gpu.common.kernel import Kernel
from pallas_flash.backends.gpu.common.limits import Tiles
from pallas_flash.backends.gpu.common.scheduler import Job, Schedule, count_parts, even_sections
from pallas_flash.backends.gpu.common.staging import Staged
from pallas_flash.backends.gpu.common.tile import RegisterTile, per_column
from pallas_flash.backends.gpu.common.user_functions.distances import tabulated
from pallas_flash.backends.gpu.common.user_functions.packed_mask import rules_for_kernel
from pallas_flash.backends.gpu.common.walk import Walk, entry_of
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref
from pallas_flash.backends.gpu.ptx.barriers import WARPS, divide
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.core import plan
from pallas_flash.core.config import Target
from pallas_flash.core.features.masks import EMPTY, count_below
from pallas_flash.core.numerics import gradient
from pallas_flash.core.problem import Problem, Rules
from pallas_flash.core.tile import Index

_QUERIES_PER_KEY = 4  # In each part of a split walk, so that the parts' dK and dV stay smaller than dQ.
_PART_OVERHEAD = 192  # In queries.


class Given(NamedTuple):
    """What the kernels of a backward pass start from."""

    problem: Problem
    terms: gradient.RowTerms
    d_output: Array
    descales: Descales | None
    deterministic: bool = False

    def zeros(self, shape: tuple[int, ...]) -> Array:
        """In float32, for a workspace. XLA would make all layers' plain zeros at once, and keep them all.

        To XLA these depend on dO, and LLVM sees that they do not. A broadcast would take a launch more.
        """
        entry = self.d_output[(0,) * self.d_output.ndim].reshape([1] * len(shape))
        return lax.pad((entry < entry).astype(jnp.float32), jnp.float32(0), [(0, n - 1, 0) for n in shape])


class Inputs(NamedTuple):
    query: Ref
    key: Ref
    value: Ref
    d_output: Ref
    terms: Ref  # `RowTerms`, stacked for each block of queries.
    rules: Rules
    descales: Descales | None
    lists: plan.BlockLists | None
    # With lists, if deterministic: how many tiles of keys add to a block of dQ before this one. Where lists
    # are sparse, each block's own list of them.
    places: Ref
    visitors: Ref  # With lists, if the kernel rounds dQ: how many add to a block in all.
    staged: Staged | None = None


class Outputs(NamedTuple):
    workspace: Ref  # The float32 sums of dQ.
    d_query: Ref  # If the kernel rounds them itself.
    d_key: Ref
    d_value: Ref
    counter: Ref
    counts: Ref  # For each block of dQ and each warp, how many tiles have added to it, if any waits for that.
    progress: Ref = None  # Of whole heads, if the kernel rounds and zeroes their sums on the side.


def count_terms(problem: Problem) -> int:
    return 2 + problem.rules.unbounded


def schedule_for(
    problem: Problem,
    block_kv: int,
    target: Target,
    cache_bytes: int,
    waits: bool,
    single_heads: bool = False,
) -> Schedule:
    """If it takes that to fill the GPU, a group's heads and then the queries are split into parts."""
    num_tiles, group = pl.cdiv(problem.num_keys, block_kv), problem.group_size
    heads, is_even = problem.total_heads // group, problem.rules.sees_all
    divisors = (n for n in range(1, group) if group % n == 0 and not single_heads)
    heads *= next((n for n in divisors if n * heads * num_tiles >= 2 * target.multiprocessors), group)
    head_bytes = problem.num_queries * (6 * problem.query.shape[-1] + 2 * problem.value.shape[-1])
    # Under a sparse mask, tiles meet queries all over a head, and two long heads would not share the cache.
    is_scattered = (
        any(not mask.is_local for mask in problem.rules.masks) and num_tiles >= target.multiprocessors
    )
    section = 1 if is_even else even_sections(heads, max(cache_bytes // head_bytes, 1 if is_scattered else 2))
    # A tile that `waits` for earlier tiles must be able to count on their having started.
    on_demand = waits or (not is_even and heads * num_tiles > target.multiprocessors)
    queries = problem.num_queries * problem.total_heads // heads
    most = problem.num_queries // (_QUERIES_PER_KEY * problem.num_keys)
    parts = count_parts(heads * num_tiles, target.multiprocessors, queries, most, _PART_OVERHEAD)
    schedule = Schedule(heads, num_tiles, section, target.multiprocessors, on_demand)
    return schedule._replace(parts=parts, sequences=staging.sequences_that_share(problem))


def run(
    start: Callable[[Inputs, Outputs], Outputs],
    given: Given,
    tiles: Tiles,
    schedule: Schedule,
    workspace: Any,
    warpgroups: int,
    deterministic: bool,
    rounds: bool = False,
    staged: Staged | None = None,
    progress: Array | None = None,
) -> tuple[Array, Array, Array]:
    """`start` launches the kernel, of which `warpgroups` add to dQ.

    Returns dQ, or the workspace where `start` gives none, and then dK and dV. The kernel gets a dQ to write
    if its steps round it (`rounds`), or if it keeps `progress`.
    """
    problem, descales = given.problem, given.descales
    query, key, value, d_output = map(flat_batch, (problem.query, problem.key, problem.value, given.d_output))
    terms, dtype = _stack_terms(given.terms, tiles.block_q), query.dtype if descales is None else jnp.float32
    rules, is_shared = rules_for_kernel(tabulated(problem), problem.batch_shape), workspace is not None
    lists, places, visitors = _list_blocks(problem, tiles, rounds)

    def partial_sums(x: Array) -> jax.ShapeDtypeStruct:
        heads = schedule.heads // len(x) * schedule.parts
        return jax.ShapeDtypeStruct((*x.shape[:2], heads, x.shape[3]), dtype)

    waits = is_shared and (deterministic or rounds) and schedule.run == 1
    num_sums = max(len(workspace), len(terms)) if waits else 0  # They may take turns in the workspace.
    counts = jnp.zeros((num_sums, terms.shape[1], warpgroups * WARPS), jnp.int32) if waits else None
    places, visitors = (
        places if is_shared and deterministic else None,
        visitors if is_shared and rounds else None,
    )
    d_query = jax.ShapeDtypeStruct(query.shape, dtype) if rounds or progress is not None else None
    gradients = d_query, partial_sums(key), partial_sums(value)
    workspace, d_query, d_key, d_value, *_ = start(
        Inputs(query, key, value, d_output, terms, rules, descales, lists, places, visitors, staged),
        Outputs(workspace, *gradients, schedule.counter(), counts, progress),
    )
    d_query = workspace if d_query is None else d_query
    return d_query, summed_over_heads(d_key, key), summed_over_heads(d_value, value)


def summed_over_heads(x: Array, like: Array) -> Array:
    """Joins the partial sums of dK or dV that several jobs have written for each head."""
    return x.reshape(*like.shape[:-1], -1, like.shape[-1]).sum(-2, dtype=jnp.float32).astype(x.dtype)


def _list_blocks(problem: Problem, tiles: Tiles, rounds: bool) -> tuple[Any, Any, Any]:
    """The lists, places and visitors of `Inputs`. A kernel that rounds dQ must visit all of it."""
    if not problem.rules.masks and (not rounds or problem.rules.band.shows_each_query_a_key):
        return None, None, None
    if (rows := plan.sparse_rows(problem, tiles.block_q, tiles.block_kv)) is not None:
        rows = rows._replace(counts=jnp.maximum(rows.counts, int(rounds)))
        return plan.transposed(rows, pl.cdiv(problem.num_keys, tiles.block_kv)), rows, rows.counts.mT
    verdicts = plan.survey(problem, tiles.block_q, tiles.block_kv)
    verdicts = (plan.with_every_row_visited(verdicts) if rounds else verdicts).mT
    counted = jnp.cumsum(verdicts != EMPTY, axis=-2, dtype=jnp.int32)
    return plan.list_blocks(verdicts), counted - 1, (verdicts != EMPTY).sum(-2, jnp.int32, keepdims=True)


def _stack_terms(terms: gradient.RowTerms, block_q: int) -> Array:
    """`[sequences × heads, blocks, terms × block_q]`, as 32-bit words."""
    length = terms.delta.shape[-1]
    rows = [jnp.pad(x.reshape(-1, length), ((0, 0), (0, -length % block_q))) for x in terms if x is not None]
    return jnp.concatenate([x.reshape(len(x), -1, block_q) for x in rows], axis=2).view(jnp.int32)


def rounded(weights: Array, d_scores: Array, dtype: Any, descales: Descales | None) -> tuple[Array, Array]:
    return (weights if descales is None else weights * WEIGHT_BOOST).astype(dtype), d_scores.astype(dtype)


class Scaling(NamedTuple):
    """The factors that one head's matmuls leave out of its gradients."""

    rules: Rules
    descales: Any

    def d_query(self, total: Array) -> Array:
        total, descales = total * self.rules.scale, self.descales
        return total if descales is None else total * (descales.value * descales.d_output) * descales.key

    def d_key(self, total: Array) -> Array:
        total, descales = total * self.rules.scale, self.descales
        return total if descales is None else total * (descales.value * descales.d_output) * descales.query

    def d_value(self, total: Array) -> Array:
        total, descales = total * self.rules.output_factor, self.descales
        return total if descales is None else total * (descales.d_output / WEIGHT_BOOST)


class KeyBlock(NamedTuple):
    job: Job
    batch: Array
    head: Array  # Of dK and dV.
    key_start: Array

    def tokens(self, gradient: Ref, first_key: Index) -> Tokens:
        """Where this block's dK or dV goes, from one of its keys on."""
        return Tokens(gradient, self.batch, self.key_start + first_key, self.head)


class Head(NamedTuple):
    """One query head, and the blocks of its queries that see a block of keys."""

    number: Array
    row: Array  # Counted through all sequences.
    rules: Rules
    walk: Walk
    places: Any
    visitors: Any


class Share(NamedTuple):
    """A tile of a step's transposed scores: 64 of its keys, and some of its queries."""

    first_key: Any
    first_query: Index
    num_queries: int


@dataclasses.dataclass(frozen=True)
class BackwardKernel[Scratch, T: Tiles](Kernel[Scratch, T]):
    inputs: Inputs
    outputs: Outputs

    @property
    def group_size(self) -> int:
        """How many query heads a job sums over."""
        return self.inputs.query.shape[2] * self.schedule.parts // self.outputs.d_key.shape[2]

    def key_block(self, job: Job) -> KeyBlock:
        batch, head = divide(job.head * self.schedule.parts + job.part, self.outputs.d_key.shape[2])
        return KeyBlock(job, batch, head, job.rank * self.tiles.block_kv)

    def first_head(self, keys: KeyBlock) -> Array:
        """Of the queries."""
        return divide(keys.head, self.schedule.parts)[0] * self.group_size

    def key_tokens(self, ref: Ref, keys: KeyBlock) -> Tokens:
        key_head = divide(keys.head, self.outputs.d_key.shape[2] // self.inputs.key.shape[2])[0]
        return Tokens(ref, keys.batch, keys.key_start, key_head)

    def query_tokens(self, ref: Ref, keys: KeyBlock, head: Head, block: Array) -> Tokens:
        return Tokens(ref, keys.batch, block * self.tiles.block_q, head.number)

    def terms_in(self, words: Ref, slot: Index) -> Ref:
        """Where shared memory keeps the row terms of a block of queries."""
        size = self.inputs.terms.shape[-1]
        return words.at[pl.ds(slot * size, size)]

    def for_each_head[S](self, keys: KeyBlock, visit: Callable[[Head, S], S], state: S) -> S:
        inputs = self.inputs

        def visit_member(member: Index, state: S) -> S:
            number = self.first_head(keys) + member
            rules, lists, places, visitors = self.select(
                (inputs.rules, inputs.lists, inputs.places, inputs.visitors), keys.batch, number
            )
            span = rules.band.query_span(keys.key_start, keys.key_start + self.tiles.block_kv)
            walk = Walk.over(span, self.tiles.block_q, lists, keys.job.rank)
            walk = walk.part(keys.job.part, self.schedule.parts)
            walk = walk.reversed() if self.schedule.mirrored else walk
            row = keys.batch * inputs.query.shape[2] + number
            return visit(Head(number, row, rules, walk, places, visitors), state)

        if self.group_size == 1:
            return visit_member(0, state)
        return lax.fori_loop(0, self.group_size, visit_member, state)

    def for_each_step[S](self, tile: KeyBlock, visit: Any, done: Array, state: S) -> tuple[Array, S]:
        """Calls `visit(head, step, item, state)` for each head and each of its blocks that see the tile."""

        def visit_head(head: Head, carry: tuple[Array, S]) -> tuple[Array, S]:
            (done, state), count = carry, head.walk.count
            visit_step = lambda step, state: visit(head, step, done + step, state)
            return done + count, lax.fori_loop(0, count, visit_step, state)

        return self.for_each_head(tile, visit_head, (done, state))

    def locate(
        self, keys: KeyBlock, rules: Rules, block: Array, is_listed_partial: Any, share: Share
    ) -> tuple[RegisterTile, gradient.Hide]:
        """A tile of a step, and the function that masks it."""
        band, (first_key, first_query, count) = rules.band, share
        query_start, key_start = block * self.tiles.block_q + first_query, keys.key_start + first_key
        is_covered = band.covers(query_start, query_start + count, key_start, key_start + TILE_ROWS)
        overhangs = band.overhangs(self.tiles.block_q, self.tiles.block_kv)
        tile = RegisterTile(query_start, key_start, count, overhangs, True, rules.computes_on_positions)
        return tile, lambda arrays: rules.hide(arrays, 0.0, tile, ~is_covered | is_listed_partial, overhangs)

    def score_gradient(
        self,
        rules: Rules,
        located: tuple[RegisterTile, gradient.Hide],
        terms: Ref,
        share: Share,
        products: Array,
        d_weights: Callable[[], Array],
    ) -> tuple[Array, Array]:
        """Pᵀ and dSᵀ in 16 bits. `d_weights` gives dPᵀ, and is called as late as can be."""

        def term(index: int) -> Array:
            first = index * self.tiles.block_q + share.first_query
            return per_column(terms.at[pl.ds(first, share.num_queries)])

        log2_sum, maximum, dtype = term(0), term(2) if rules.unbounded else None, self.inputs.key.dtype
        recomputed = gradient.recompute(rules, products, *located, log2_sum, maximum)
        weights, d_scores, _ = recomputed.gradient(d_weights(), term(1))
        return rounded(weights, d_scores, dtype, self.inputs.descales)

    def place(self, keys: KeyBlock, head: Head, block: Array) -> Array:
        """How many blocks of keys before this one add to a block of dQ."""
        if isinstance(rows := head.places, plan.BlockLists):
            take, most = functools.partial(entry_of, rows.entries, block), (1, *rows.entries.shape)[-1]
            return count_below(take, most, 2 * keys.job.rank, entry_of(rows.counts, block, 0))
        if head.places is not None:
            return entry_of(head.places, keys.job.rank, block)
        start, stop = head.rules.band.key_span(block * self.tiles.block_q, (block + 1) * self.tiles.block_q)
        if self.schedule.mirrored:
            return divide(stop - 1, self.tiles.block_kv)[0] - keys.job.rank
        return keys.job.rank - divide(start, self.tiles.block_kv)[0]

    def visitors(self, head: Head, block: Array) -> Array:
        """How many blocks of keys add to a block of dQ."""
        if head.visitors is not None:
            return entry_of(head.visitors, 0, block)
        span = head.rules.band.key_span(block * self.tiles.block_q, (block + 1) * self.tiles.block_q)
        return Walk.over(span, self.tiles.block_kv, None, block).count

    def scaling(self, keys: KeyBlock) -> Scaling:
        return Scaling(
            *self.select((self.inputs.rules, self.inputs.descales), keys.batch, self.first_head(keys))
        )
