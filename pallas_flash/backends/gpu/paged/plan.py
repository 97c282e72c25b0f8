"""Dividing a step into jobs, by its traced lengths. XLA does that once, before the kernels.

The queries that share a key head are packed into rows, token by token and within a token head by head. A job
is one tile of a sequence's rows for one key head. Where those are too few to fill the GPU, or one is much longer
than the rest, its keys are split into parts. Each part is a job, and leaves its result in a slot.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.decode.kernel import Call
from pallas_flash.backends.gpu.decode.merge import is_single
from pallas_flash.backends.gpu.decode.requests import least
from pallas_flash.backends.gpu.ptx.assembly import Ref
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.core.tile import Index

# The rows of a plan. Each counts up over the sequences, `[B + 1]`.
JOBS, SLOTS, SPLIT_TOKENS = range(3)

_MOST_WAVES = 3  # Of parts.
_FEWEST_KEYS = 256  # In a part.
_OVERHEAD = 192  # Starting a job, or merging parts, takes as long as so many keys.
_FEW_SEQUENCES = 512  # Up to here, one quadratic sum is quicker than the launches of a cumulative one.


class Division(NamedTuple):
    """All that is static about the jobs."""

    num_sequences: int
    num_queries: int  # The second axis of the queries.
    is_packed: bool
    key_heads: int
    group_size: int
    block_q: int
    at_once: int  # The jobs that the GPU runs side by side.
    most_parts: int
    leaves_singles: bool  # Whether sequences with one query are left to the decode kernel.

    @classmethod
    def of(cls, call: Call, block_q: int, at_once: int, may_split: bool, leaves_singles: bool) -> "Division":
        (_, num_queries, num_heads, _), key_heads = call.query.shape, call.pages.num_heads
        most_parts = max(call.rules.band.num_keys // _FEWEST_KEYS, 1) if may_split else 1
        shape = (
            call.num_sequences,
            num_queries,
            call.query_starts is not None,
            key_heads,
            num_heads // key_heads,
        )
        return cls(*shape, block_q, at_once, most_parts, leaves_singles)

    def count_tiles(self, tokens: Index) -> Any:
        return divide(tokens * self.group_size + self.block_q - 1, self.block_q)[0]

    @property
    def most_tiles(self) -> int:
        """Of all sequences and key heads."""
        tiles = self.count_tiles(self.num_queries)
        if not self.is_packed:
            return self.key_heads * self.num_sequences * tiles
        return self.key_heads * (tiles + min(self.num_sequences, self.num_queries) - 1)

    @property
    def num_slots(self) -> int:
        return (
            0 if self.most_parts == 1 else min(_MOST_WAVES * self.at_once, self.most_tiles * self.most_parts)
        )

    @property
    def most_jobs(self) -> int:
        return self.most_tiles + self.num_slots


def make(call: Call, division: Division) -> Array:
    """The plan, `[3, B + 1]`."""
    band, shape = call.rules.band, (division.num_sequences, 1, 1, 1)
    by_sequence = lambda x: jnp.broadcast_to(x, shape).reshape(-1)
    tokens = by_sequence(division.num_queries) if call.query_starts is None else jnp.diff(call.query_starts)
    if division.leaves_singles:
        tokens = jnp.where(by_sequence(is_single(call.rules)), 0, tokens)
    tiles = division.count_tiles(tokens.clip(0)) * division.key_heads
    start, stop = band.key_span(0, division.num_queries)
    hidden = band.query_limit // 2 * sum(side is not None for side in (band.left, band.right))  # On average.
    parts = _count_parts(tiles, by_sequence(stop - start - hidden).clip(0), division)
    is_split = (parts > 1) & (tiles > 0)
    return _count_up(
        jnp.stack([tiles * parts, jnp.where(is_split, tiles * parts, 0), jnp.where(is_split, tokens, 0)])
    )


def _count_parts(tiles: Array, keys: Array, division: Division) -> Array:
    """A sequence gets its share of the jobs of one, two or three waves, whichever promises to end first."""
    if not division.num_slots:
        return jnp.ones_like(tiles)
    at_once, counts, lengths = division.at_once, tiles.astype(jnp.float32), keys.astype(jnp.float32)
    count, total = counts.sum().clip(1), (counts * lengths).sum().clip(1)
    mean, longest = total / count, jnp.where(tiles > 0, lengths, 0).max()

    def duration(waves: int) -> Array:
        parts = jnp.floor(waves * at_once / count + 1e-4).clip(1)
        even = jnp.ceil(count * parts / at_once - 1e-4) * (mean / parts + _OVERHEAD) + _OVERHEAD * jnp.sign(
            parts - 1
        )
        return even + jnp.minimum(longest - mean, total / (waves * at_once)) / 2

    def quicker(best: tuple[Any, Array], waves: int) -> tuple[Any, Array]:
        return jnp.where(duration(waves) < best[1], waves, best[0]), jnp.minimum(duration(waves), best[1])

    waves, _ = functools.reduce(quicker, range(2, _MOST_WAVES + 1), (1.0, duration(1)))
    # Half a job more keeps a whole share from being rounded down. The shares still fit the slots.
    shares = (lengths * ((waves * at_once + 0.5) / total)).clip(0, division.most_parts).astype(jnp.int32)
    return jnp.minimum(shares, keys // _FEWEST_KEYS).clip(1)


def _count_up(counts: Array) -> Array:
    """From `[3, B]` to the sums before each sequence, and after the last."""
    rows, size = counts.shape
    if size > _FEW_SEQUENCES:
        return jnp.pad(jnp.cumsum(counts, axis=1, dtype=jnp.int32), [(0, 0), (1, 0)])
    before, among = (lax.broadcasted_iota(jnp.int32, (rows, size + 1, size), axis) for axis in (1, 2))
    return jnp.where(among < before, counts[:, None], 0).sum(-1, dtype=jnp.int32)


class Share(NamedTuple):
    """One sequence's part of the plan."""

    sequence: Array
    first_token: Index  # Counted through all sequences.
    num_tokens: Index  # That it owns, padding included.
    tiles: Index  # Of each key head.
    parts: Index
    first_slot: Array

    def slot(self, tile: Index, key_head: Index, key_heads: int) -> Array:
        """Of a tile's first part."""
        return self.first_slot + (tile * key_heads + key_head) * self.parts


class Job(NamedTuple):
    number: Array  # How many jobs this block has had before.
    share: Share
    key_head: Array
    tile: Array
    part: Index


class Jobs(NamedTuple):
    """The plan inside a kernel. It stands in for a `Schedule`."""

    plan: Ref
    query_starts: Ref | None
    division: Division

    @property
    def on_demand(self) -> bool:
        return True

    @property
    def tickets(self) -> Array:
        return self.total(JOBS)

    def total(self, row: int) -> Array:
        return self.plan[row, self.division.num_sequences]

    def job(self, number: Array, ticket: Array) -> Job:
        """Key heads are neighbours, as in memory. Under a causal mask the last tile is the longest."""
        share, place = self.find(JOBS, ticket)
        place, key_head = divide(place, self.division.key_heads)
        part = divide_by(place, share.tiles)
        return Job(number, share, key_head, share.tiles - 1 - (place - part * share.tiles), part)

    def find(self, row: int, number: Array) -> tuple[Share, Array]:
        """The sequence that has this one of what a row counts, and which of its own that is."""
        sequence, last = jnp.int32(0), self.division.num_sequences

        def first_past(first: Array, stride: int) -> Array:
            ends = lambda n: Plane(self.plan).take(row, jnp.minimum(first + (n + 1) * stride, last))
            return first + stride * least(lambda n: jnp.where(ends(n) > number, n, 31), 32)

        for level in reversed(range(math.ceil((last - 1).bit_length() / 5))):  # A warp looks at 32 places.
            sequence = first_past(sequence, 32**level)
        return self._share(sequence), number - self.plan[row, sequence]

    def _share(self, sequence: Array) -> Share:
        division, starts = self.division, self.query_starts
        first, tokens = sequence * division.num_queries, division.num_queries
        if starts is not None:
            first, tokens = starts[sequence], starts[sequence + 1] - starts[sequence]
        tiles, jobs = division.count_tiles(tokens), self.plan[JOBS, sequence + 1] - self.plan[JOBS, sequence]
        parts = divide_by(jobs, tiles * division.key_heads) if division.num_slots else 1
        return Share(sequence, first, tokens, tiles, parts, self.plan[SLOTS, sequence])


def divide_by(n: Array, divisor: Index) -> Array:
    """For numbers that are not negative, and a divisor that may be traced."""
    return n if isinstance(divisor, int) and divisor == 1 else divide(n, divisor)[0]  # type: ignore[arg-type]
