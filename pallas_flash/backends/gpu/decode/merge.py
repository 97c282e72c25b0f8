"""The kernel that joins each row's parts by their log-sum-exp. A block or a warp has a row."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.decode.warps import ROWS, THREADS, Packing, own_place, store_channels
from pallas_flash.backends.gpu.ptx import private
from pallas_flash.backends.gpu.ptx.assembly import Ref, warp_index
from pallas_flash.backends.gpu.ptx.barriers import WARPS, divide
from pallas_flash.backends.gpu.ptx.launch import block_index, launch
from pallas_flash.core.numerics import softmax
from pallas_flash.core.numerics.softmax import OnlineSoftmax, Running, SummedRows
from pallas_flash.core.operands import Shape
from pallas_flash.core.problem import Result, Rules, Statistics
from pallas_flash.core.tile import Index

# Parts whose loads are in flight together. With few, a block needs few registers, and many run side by side.
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 2, 36
_MANY_ROWS = 512


class Partials(NamedTuple):
    """The state of each part's online softmax, `[slots, blocks of a worker, rows, ...]`."""

    outputs: Ref
    maxima: Ref
    totals: Ref
    parts: Ref  # `[sequences, blocks of a worker, 2]`: the first slot, and the number of parts.


class Parts(NamedTuple):
    """Where the parts of one row lie in the `Partials`."""

    first_slot: Array
    num_parts: Index
    block: Array
    row: Array


class Mergers(NamedTuple):
    """Who merges a row. All its threads work out the same weights, so of many rows each gets only a warp."""

    threads: int

    @classmethod
    def of(cls, num_rows: int) -> "Mergers":
        return cls(THREADS if num_rows < _MANY_ROWS or private.is_interpreting() else THREADS // WARPS)

    @property
    def per_block(self) -> int:
        return THREADS // self.threads

    def own(self) -> Array:
        return block_index() if self.per_block == 1 else block_index() * WARPS + warp_index()


def rebase(maximum: Array, joint_maximum: Array, rules: Rules) -> Array:
    return softmax.rebase(maximum, joint_maximum, rules.factors[-1], rules.unbounded)


def is_single(rules: Rules) -> Array:
    """Whether a packed sequence is the decode kernel's."""
    return jnp.int32(rules.band.query_limit) == 1


def place_of(query_starts: Ref | None, sequence: Array, token: Index) -> tuple[Index, Index]:
    """Of a sequence's token, on the first two axes of the queries."""
    return (sequence, token) if query_starts is None else (0, query_starts[sequence] + token)


def declare_result(like: Any, rules: Rules, with_statistics: bool = True) -> Result:
    """`like` describes the output."""
    sequences, num_queries, num_heads, _ = like.shape
    rows = jax.ShapeDtypeStruct((sequences, num_heads, num_queries), jnp.float32)
    return Result(like, Statistics.declare(rows, rules) if with_statistics else None)  # type: ignore[arg-type]


def merge(
    partials: Partials,
    rules: Rules,
    batch_shape: Shape,
    packing: Packing,
    query_starts: Array | None,
    into: Result,
    column_of: Callable[[Array], Array],
    skips_whole: bool,
) -> Result:
    """Writes the rows of packed singles, or of all sequences unless it `skips_whole` ones, of one part.

    `column_of` finds a channel in the partial outputs.
    """
    sequences, num_queries, num_heads = len(partials.parts), packing.num_queries, into.output.shape[2]
    group_size, at_once = packing.group_size, len(partials.maxima) // sequences
    mergers = Mergers.of(num_rows := sequences * num_queries * num_heads)

    def kernel(inputs: tuple[Partials, Rules, Ref | None], result: Result, scratch: Any) -> None:
        partials, rules, query_starts = inputs
        rest, head = divide(jnp.minimum(mergers.own(), num_rows - 1), num_heads)
        sequence, token = divide(rest, num_queries)
        key_head, member = divide(head, group_size)
        tile, row = divide(token * group_size + member, ROWS)
        rules = operands.select(rules, batch_shape, sequence, head)

        @pl.when(query_starts is None or is_single(rules))
        def _() -> None:
            block = tile * (num_heads // group_size) + key_head
            parts = Parts(partials.parts[sequence, block, 0], partials.parts[sequence, block, 1], block, row)
            place = *place_of(query_starts, sequence, token), head
            write = lambda: merge_row(partials, parts, at_once, mergers, rules, result, place, column_of)
            pl.when(not skips_whole or parts.num_parts > 1)(write)

    grid = {"blocks": pl.cdiv(num_rows, mergers.per_block), "warpgroups": 1}
    return launch(kernel, (partials, rules, query_starts), into, (), name="flash_decode_merge", **grid)


def merge_row(
    partials: Partials,
    parts: Parts,
    usual_count: int,
    mergers: Mergers,
    rules: Rules,
    result: Result,
    place: tuple[Index, Index, Index],
    column_of: Callable[[Array], Array] = lambda channel: channel,
) -> None:
    """Writes the row of a (sequence, token, head)."""
    (sequence, token, head), size, threads = place, result.output.shape[-1], mergers.threads
    channels = [first + own_place(threads) for first in range(0, size, threads)]
    columns = [column_of(jnp.minimum(channel, size - 1)) for channel in channels]
    at_once = max(min(usual_count, _MOST_AT_ONCE // len(columns)), _FEWEST_AT_ONCE)
    running, outputs = _join(partials, parts, at_once, columns, rules)
    online = OnlineSoftmax(SummedRows(), rules.unbounded)  # type: ignore[arg-type]
    normaliser, statistics = online.finish(running, rules)
    for first, output in zip(range(0, size, threads), outputs, strict=True):
        store_channels(output * normaliser, result.output.at[place], first, threads=threads)
    for ref, value in zip(*map(jax.tree.leaves, (result.statistics, statistics)), strict=False):
        ref[sequence, head, token] = value


def _join(
    partials: Partials, parts: Parts, at_once: int, columns: list[Array], rules: Rules
) -> tuple[Running, list[Array]]:
    first, count, block, row = parts

    def add_parts(group: Array, state: tuple[Running, list[Array]]) -> tuple[Running, list[Array]]:
        running, outputs = state
        numbers = [group * at_once + i for i in range(at_once)]

        def read(ref: Ref, column: Any = 0) -> list[Array]:
            return [Plane(ref).take(first + jnp.minimum(n, count - 1), block, row, column) for n in numbers]

        maxima = read(partials.maxima)
        maximum = functools.reduce(jnp.maximum, maxima, running.maximum)
        weights = [
            jnp.where(n < count, rebase(m, maximum, rules), 0) for n, m in zip(numbers, maxima, strict=True)
        ]

        def add(before: Array, values: list[Array]) -> Array:
            terms = (weight * value for weight, value in zip(weights, values, strict=True))
            return sum(terms, before * rebase(running.maximum, maximum, rules))

        outputs = [add(x, read(partials.outputs, column)) for x, column in zip(outputs, columns, strict=True)]
        return Running(maximum, add(running.total, read(partials.totals))), outputs

    nothing_yet = Running(jnp.float32(jnp.finfo(jnp.float32).min), jnp.float32(0))
    state = nothing_yet, [jnp.zeros(column.shape, jnp.float32) for column in columns]
    return lax.fori_loop(0, divide(count + at_once - 1, at_once)[0], add_parts, state)
