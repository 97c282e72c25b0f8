"""Dividing a step into jobs, by its traced lengths. A kernel of one block does that before the others.

The queries that share a key head are packed into rows, token by token and within a token head by head. A job
is one tile of a sequence's rows for one key head. Where jobs are too few to fill the GPU, or one is much
longer than the rest, its keys are split into parts. Each part is a job, and leaves its result in a slot.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.decode.kernel import Call
from pallas_flash.backends.gpu.decode.requests import least
from pallas_flash.backends.gpu.decode.split import running_sum, warp_sum
from pallas_flash.backends.gpu.ptx import private
from pallas_flash.backends.gpu.ptx.assembly import Ref, lane_index, ptx, with_twin
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.backends.gpu.ptx.launch import launch
from pallas_flash.core.features.band import Band
from pallas_flash.core.operands import Shape
from pallas_flash.core.tile import Index

# The rows of a plan. Each counts up over the sequences, `[B + 1]`.
JOBS, SLOTS, SPLIT_TOKENS = range(3)

# Of parts. Tiles above 128 rows are few, so that a last wave of whole ones wastes more.
_MOST_WAVES, _MOST_WAVES_OF_TALL = 3, 8
_FEWEST_KEYS = 256  # In a part.
_OVERHEAD = 192  # Starting a job, or merging parts, takes as long as so many keys.
_UNROLLED = 4  # Sequences whose lengths a lane loads together.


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
        sequences = call.num_sequences, num_queries, call.query_starts is not None
        return cls(
            *sequences, key_heads, num_heads // key_heads, block_q, at_once, most_parts, leaves_singles
        )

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
    def most_waves(self) -> int:
        return _MOST_WAVES if self.block_q <= 128 else _MOST_WAVES_OF_TALL

    @property
    def num_slots(self) -> int:
        slots = min(self.most_waves * self.at_once, self.most_tiles * self.most_parts)
        return 0 if self.most_parts == 1 else slots

    @property
    def most_jobs(self) -> int:
        return self.most_tiles + self.num_slots


class _Demand(NamedTuple):
    """Of one sequence."""

    tokens: Array
    tiles: Array  # Of all key heads.
    keys: Array  # That a tile walks, on average.


def make(call: Call, batch_shape: Shape, division: Division) -> tuple[Array, Array]:
    """The plan, `[3, B + 1]`, and a counter of tickets at zero."""
    lanes = 1 if private.is_interpreting() else 32
    chunks = math.ceil(division.num_sequences / lanes)

    def kernel(inputs: tuple[Band, Ref | None], outputs: tuple[Ref, Ref], _: Any) -> None:
        (band, query_starts), (plan, counter) = inputs, outputs

        def demand(chunk: Array) -> _Demand:
            return _demand(band, query_starts, chunk * lanes + lane_index(), batch_shape, division)

        parts_per_key = _parts_per_key(demand, chunks, division) if division.num_slots else 0.0

        def count_up(chunk: Array, before: tuple[Array, ...]) -> tuple[Array, ...]:
            tokens, tiles, keys = demand(chunk)
            share = (keys.astype(jnp.float32) * parts_per_key).astype(jnp.int32)
            parts = jnp.maximum(jnp.minimum(share, divide(keys, _FEWEST_KEYS)[0]), 1)
            counts = tiles * parts, jnp.where(parts > 1, tiles * parts, 0), jnp.where(parts > 1, tokens, 0)
            place = jnp.minimum(chunk * lanes + lane_index() + 1, division.num_sequences)
            for row, count in enumerate(counts):
                _store(before[row] + running_sum(count), plan.at[row], place)
            return tuple(total + warp_sum(count) for total, count in zip(before, counts, strict=True))

        lax.fori_loop(0, chunks, count_up, (jnp.int32(0),) * len(plan))
        for ref in (counter, *(plan.at[row] for row in range(len(plan)))):
            _store(jnp.int32(0), ref, jnp.int32(0))

    outputs: Any = tuple(jax.ShapeDtypeStruct(x, jnp.int32) for x in ((3, division.num_sequences + 1), (1,)))
    inputs = call.rules.band, call.query_starts
    return launch(kernel, inputs, outputs, (), name="flash_paged_plan", blocks=1, warpgroups=1)


def _demand(band: Band, starts: Ref | None, number: Array, batch_shape: Shape, division: Division) -> _Demand:
    """Nothing, for a `number` past the last sequence."""
    sequence = jnp.minimum(number, division.num_sequences - 1)
    band, is_own = operands.select(band, batch_shape, sequence, 0), number < division.num_sequences
    if division.leaves_singles:
        is_own &= band.query_limit != 1
    tokens: Any = division.num_queries
    if starts is not None:
        tokens = jnp.maximum(starts[sequence + 1] - starts[sequence], 0)
    tokens, (start, stop) = jnp.where(is_own, tokens, 0), band.key_span(0, division.num_queries)
    hidden = (band.query_limit >> 1) * sum(side is not None for side in band.sides)
    keys = jnp.where(tokens > 0, jnp.maximum(stop - start - hidden, 0), 0)
    return _Demand(tokens, division.count_tiles(tokens) * division.key_heads, keys)


def _parts_per_key(demand: Callable[[Array], _Demand], chunks: int, division: Division) -> Array:
    """A sequence gets its share of the jobs of that number of waves which promises to end first."""
    at_once, unrolled = division.at_once, min(chunks, _UNROLLED)

    def add(group: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        for _, tiles, keys in [demand(group * unrolled + n) for n in range(unrolled)]:
            work = tiles.astype(jnp.float32) * keys.astype(jnp.float32)
            sums = sums[0] + tiles, sums[1] + work, jnp.maximum(sums[2], keys.astype(jnp.float32))
        return sums

    sums = lax.fori_loop(0, math.ceil(chunks / unrolled), add, (jnp.int32(0), jnp.float32(0), jnp.float32(0)))
    count, total = jnp.maximum(warp_sum(sums[0]), 1), jnp.maximum(_across_lanes(sums[1], "add"), 1.0)
    mean, longest = total / count.astype(jnp.float32), _across_lanes(sums[2], "max")

    def duration(waves: int) -> Array:
        parts = jnp.maximum(divide_by(jnp.int32(waves * at_once), count), 1)
        rounds = divide(count * parts + at_once - 1, at_once)[0].astype(jnp.float32)
        even = rounds * (mean / parts.astype(jnp.float32) + _OVERHEAD) + jnp.where(parts > 1, _OVERHEAD, 0.0)
        return even + jnp.minimum(longest - mean, total / (waves * at_once)) / 2

    def quicker(best: tuple[Any, Array], waves: int) -> tuple[Any, Array]:
        time = duration(waves)
        return jnp.where(time < best[1], float(waves), best[0]), jnp.minimum(time, best[1])

    waves, _ = functools.reduce(quicker, range(2, division.most_waves + 1), (1.0, duration(1)))
    # Half a job more keeps a whole share from being rounded down. The shares still fit the slots.
    return (waves * at_once + 0.5) / total


@with_twin(lambda value, operation: value)
def _across_lanes(value: Array, operation: str) -> Array:
    """Reduces a float32, and gives every lane the same bits."""
    step = f"shfl.sync.bfly.b32 other, $out, {{}}, 31, 0xffffffff; {operation}.f32 $out, $out, other;"
    return ptx(".reg .f32 other; " + " ".join(step.format(1 << i) for i in range(5)), value)


def _store_twin(value: Array, target: Ref, place: Array) -> None:
    target[place] = value


@with_twin(_store_twin)
def _store(value: Array, target: Ref, place: Array) -> None:
    """Each lane writes a number of its own."""
    text = ".reg .b64 at; mad.wide.s32 at, $place, 4, $target; st.global.b32 [at], $value;"
    ptx(text, value=value, target=target, place=place)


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
    """The plan inside a kernel, as the `Tickets` of a queue."""

    plan: Ref
    query_starts: Ref | None
    division: Division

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
        sequence = owner(self.plan.at[row], number)
        return self._share(sequence), number - self.plan[row, sequence]

    def _share(self, sequence: Array) -> Share:
        division, starts = self.division, self.query_starts
        first, tokens = sequence * division.num_queries, division.num_queries
        if starts is not None:
            first, tokens = starts[sequence], starts[sequence + 1] - starts[sequence]
        tiles, jobs = division.count_tiles(tokens), self.plan[JOBS, sequence + 1] - self.plan[JOBS, sequence]
        parts = divide_by(jobs, tiles * division.key_heads) if division.num_slots else 1
        return Share(sequence, first, tokens, tiles, parts, self.plan[SLOTS, sequence])


def owner(starts: Ref, number: Array) -> Array:
    """The b with `starts[b] <= number < starts[b + 1]`, or the nearest. A warp looks at 32 places at once."""
    found, last = jnp.int32(0), starts.shape[0] - 1

    def narrowed(first: Array, stride: int) -> Array:
        end = lambda n: Plane(starts).take(jnp.minimum(first + (n + 1) * stride, last))
        return first + stride * least(lambda n: jnp.where(end(n) > number, n, 31), 32)

    for level in reversed(range(math.ceil((last - 1).bit_length() / 5))):
        found = narrowed(found, 32**level)
    return jnp.minimum(found, last - 1)


def divide_by(n: Array, divisor: Index) -> Array:
    """For numbers that are not negative, and a divisor that may be traced."""
    return n if isinstance(divisor, int) and divisor == 1 else divide(n, divisor)[0]  # type: ignore[arg-type]
