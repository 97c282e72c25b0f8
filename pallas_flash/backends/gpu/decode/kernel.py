"""The decode kernel: few queries over many keys, at the speed of memory.

The query heads that share a key head are packed into one tile, so the cache is read once. The keys are split
among blocks, and a block's keys among its warps. Each runs an online softmax of its own; `merge` joins them.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.common.tile import RegisterRows, masked_scores, zeros
from pallas_flash.backends.gpu.decode import append, queries, requests, stream, warps
from pallas_flash.backends.gpu.decode.append import Appendix
from pallas_flash.backends.gpu.decode.merge import Partials, is_single, place_of, rebase
from pallas_flash.backends.gpu.decode.requests import entry, within_page
from pallas_flash.backends.gpu.decode.split import Part, Split
from pallas_flash.backends.gpu.decode.stream import Run, Stream
from pallas_flash.backends.gpu.decode.warps import ROWS, THREADS, PackedTile, Packing
from pallas_flash.backends.gpu.ptx import direct
from pallas_flash.backends.gpu.ptx.assembly import Ref, nothing, shared_address, with_twin
from pallas_flash.backends.gpu.ptx.barriers import WARPS, divide
from pallas_flash.backends.gpu.ptx.launch import block_index, launch
from pallas_flash.backends.gpu.ptx.shared import round_up
from pallas_flash.core.admission import Request
from pallas_flash.core.numerics.softmax import OnlineSoftmax, Running
from pallas_flash.core.operands import Shape
from pallas_flash.core.pages import PAGE_UNIT, Pages
from pallas_flash.core.problem import Result, Rules


class Tiles(NamedTuple):
    keys_per_warp: int
    stages: int
    converts_fp8: bool

    @property
    def block_kv(self) -> int:
        return WARPS * self.keys_per_warp


class Scratch(NamedTuple):
    keys: Ref
    values: Ref  # Once a part's values are done with, the warps add up their results here.
    queries: Ref


def scratch(tiles: Tiles, pages: Pages, query_dtype: Any = jnp.bfloat16) -> Scratch:
    keys, values = (
        stream.declare(tiles.stages, tiles.keys_per_warp, size, pages.keys.dtype) for size in pages.head_sizes
    )
    return Scratch(keys, values, queries.declare(pages.keys.shape[-1], query_dtype))


class Call(NamedTuple):
    query: Array  # [B, T, N, H]
    pages: Pages
    rules: Rules
    request: Request | None = None  # Over a cache, it gives the band its offset and lengths.
    appendix: Appendix | None = None
    search: requests.Search | None = None
    # Of packed queries. The kernel then takes only those sequences whose band has exactly one query.
    query_starts: Array | None = None

    @property
    def num_sequences(self) -> int:
        return len(self.query) if self.query_starts is None else len(self.query_starts) - 1

    @property
    def has_rows_of_heads(self) -> bool:
        """Whether a block's output is some neighbouring heads of one token, with their channels in order."""
        is_one_tile = self.packing.num_queries == 1 and self.packing.num_tiles == 1
        return is_one_tile and self.query_starts is None and self.pages.keys.dtype.itemsize == 2

    @property
    def packing(self) -> Packing:
        _, num_queries, num_heads, _ = self.query.shape
        return Packing(num_queries if self.query_starts is None else 1, num_heads // self.pages.num_heads)


def attend_in_parts(
    call: Call, batch_shape: Shape, tiles: Tiles, split: Split, into: Result | None
) -> tuple[Partials, Result | None, Pages]:
    """A sequence of one part goes straight `into` the result, if there is one. Pages get any new tokens."""
    query, pages, rules = call[:3]
    key_heads, packing = pages.num_heads, call.packing
    blocks = key_heads * packing.num_tiles  # Of each worker. Neighbours read neighbouring memory.

    def per_row(size: int) -> Any:
        return jax.ShapeDtypeStruct((split.slots, blocks, min(ROWS, packing.num_rows), size), jnp.float32)

    def kernel(inputs: Call, outputs: tuple[Partials, Any, Any], shared: Scratch) -> None:
        worker, block = divide(block_index(), blocks)
        tile, head = divide(block, key_heads)
        inputs = inputs._replace(pages=with_pools(inputs.pages, outputs[2]))
        state = _Block(*inputs, *outputs[:2], shared, batch_shape, tiles, packing, block, tile, head)
        split.for_each_part(worker, state.count_steps, state.attend_if_own)

    def with_pools(pages: Pages, pools: Any) -> Pages:
        return dataclasses.replace(pages, **pools)

    written = {} if call.appendix is None else {"keys": pages.keys, "values": pages.values}
    parts: Any = jax.ShapeDtypeStruct((call.num_sequences, blocks, 2), jnp.int32)
    partials = Partials(per_row(round_up(pages.head_sizes[1], 16)), per_row(1), per_row(1), parts)
    inputs = call._replace(pages=with_pools(pages, dict.fromkeys(written)), rules=warps.keep_heads(rules))
    shared, grid = scratch(tiles, pages, query.dtype), {"blocks": split.workers * blocks, "warpgroups": 1}
    outputs = partials, into, apart(written)
    partials, into, written = launch(kernel, inputs, outputs, shared, name="flash_decode", **grid)
    return partials, into, with_pools(pages, apart(written))


def apart[T](pools: T) -> T:
    """Keeps a slice of a stack, as in a scan over layers, from being fused with the kernel.

    XLA would read the slice from one stack and write it to another, though the kernel updates it in place.
    """
    return lax.optimization_barrier(pools)


type _State = tuple[Running, Array, list[Array]]  # The softmax, the output, and the next step's pages.


@dataclasses.dataclass(frozen=True)
class _Block:
    query: Ref
    pages: Pages
    rules: Rules
    request: Request | None
    appendix: Appendix | None
    search: requests.Search | None
    query_starts: Ref | None
    partials: Partials
    result: Result | None
    shared: Scratch
    batch_shape: Shape
    tiles: Tiles
    packing: Packing
    number: Array  # Among the worker's blocks.
    tile: Array
    head: Array

    def count_steps(self, sequence: Array) -> Array:
        """Without the search, a sequence that lacks a page gets steps too. It reads nothing in them."""
        rules, size = self.rules_of(sequence, None)[0], self.tiles.block_kv
        start, stop = self.span(rules)
        steps = jnp.where(start < stop, divide(stop - (start & -PAGE_UNIT) + size - 1, size)[0], 0)
        return steps if self.query_starts is None else jnp.where(is_single(rules), steps, -1)

    def attend_if_own(self, part: Part) -> None:
        pl.when(self.query_starts is None or part.stop >= 0)(lambda: self.attend(part))

    def rules_of(self, sequence: Array, search: requests.Search | None) -> tuple[Rules, Array | float]:
        """Also returns the number that the sequence's output starts from."""
        rules = operands.select(self.rules, self.batch_shape, sequence, self.first_head)
        if self.request is None:
            return rules, 0.0
        request = requests.select(self.request, sequence, search)
        return request.place(rules), request.poison()

    def span(self, rules: Rules) -> tuple[Array, Array]:
        return rules.band.key_span(*self.packing.tokens(self.tile))

    def attend(self, part: Part) -> None:
        stages, size = self.tiles.stages, self.tiles.block_kv
        rules, poison = self.rules_of(part.sequence, self.search)
        softmax = OnlineSoftmax(RegisterRows(), rules.unbounded)
        keys, values = (
            Stream(side.pool, side.head(self.head), side.size, slots, self.tiles.converts_fp8)
            for side, slots in zip(self.pages.sides, self.shared[:2], strict=True)
        )
        start, stop = self.span(rules)
        origin = (start & -PAGE_UNIT) + part.start * size
        count = jnp.maximum(jnp.minimum(stop, origin + (part.stop - part.start) * size) - start, 0)

        def look_up(step: Any) -> list[Array]:
            return [entry(self.pages, part.sequence, token) for token in self.runs(origin + step * size)]

        def load(which: Stream, step: Any, entries: list[Array]) -> None:
            places, pages = zip(entries, self.runs(origin + step * size), strict=True), self.pages
            runs = [Run(pages.clamp(page), within_page(pages, at), at - start) for page, at in places]
            which.load(divide(step, stages)[1], runs, count)

        def visit(step: Array, state: _State) -> _State:
            """A slot is refilled as soon as it has been read. The page table is read a step before that."""
            running, output, entries = state
            slot, next_entries = divide(step, stages)[1], look_up(step + stages + 1)
            stream.wait(later=2 * stages - 1)
            products = keys.products(query, slot)
            load(keys, step + stages, entries)
            scores = masked_scores(rules, products, *self.locate(rules, origin + step * size))
            running, weights, rescale = softmax.update(running, scores)
            weights = weights.astype(values.weight_dtype)
            stream.wait(later=2 * stages - 1)
            output = values.weighted_sum(weights, slot, output * softmax.rows.spread(rescale, output))
            load(values, step + stages, entries)
            return running, output, next_entries

        *first_entries, entries = map(look_up, range(stages + 1))
        if self.appendix is not None:
            self.append(self.appendix, part.sequence, rules.band.offset, origin, start + count)
        for step, early in enumerate(first_entries):
            load(keys, step, early)
            load(values, step, early)
        query = self.load_query(part.sequence, keys, rules.band.offset)
        nothing_yet = Running(softmax.rows.max(zeros(8) + jnp.finfo(jnp.float32).min), zeros(8))
        state = nothing_yet, zeros(values.width) + poison, entries
        running, output, _ = lax.fori_loop(0, part.stop - part.start, visit, state)
        stream.wait(later=0)  # The copies past the end still write zeros.
        self.store(part, running, output, rules)

    def append(self, appendix: Appendix, sequence: Array, first_new: Any, start: Array, stop: Array) -> None:
        """Writes the new tokens whose positions are in `[start, stop)`."""

        @pl.loop(jnp.maximum(start, first_new), stop)
        def _(position: Array) -> None:
            page = self.pages.clamp(entry(self.pages, sequence, position))
            target = page, within_page(self.pages, position), self.head
            appendix.write((sequence, position - first_new, self.head), position, self.pages, target)

        append.publish()

    def runs(self, key_start: Array) -> list[Array]:
        """The first token of each of this warp's runs in a step."""
        first = key_start + warps.own_warp() * self.tiles.keys_per_warp
        return [first + offset for offset in range(0, self.tiles.keys_per_warp, PAGE_UNIT)]

    def load_query(self, sequence: Array, keys: Stream, first_position: Any) -> Array:
        size, rotator = self.query.shape[-1], None if self.appendix is None else self.appendix.rotator
        num_rows, prepared = min(ROWS, self.packing.num_rows), []
        for row, first in itertools.product(range(num_rows), range(0, keys.width, THREADS)):
            token, head = self.packing.unpack(self.tile, jnp.int32(row))
            place = place_of(self.query_starts, sequence, token)
            channel = keys.channel(first + warps.own_thread())
            read = functools.partial(Plane(self.query).take, *place, self.first_head + head)
            inside = jnp.minimum(channel, size - 1)
            values = read(inside) if rotator is None else rotator.apply(read, inside, first_position + token)
            prepared.append((jnp.where(channel < size, values, 0), self.shared.queries, row, first))
        for column in prepared:  # After all loads, which are then in flight together.
            queries.put(*column)
        return queries.take(self.shared.queries, num_rows)

    def locate(self, rules: Rules, key_start: Array) -> tuple[PackedTile, Array]:
        """The tile of a step, and whether any of it may be masked."""
        packing, count = self.packing, self.tiles.keys_per_warp
        tile = PackedTile(
            self.tile, key_start, count, (False, True), packing=packing, first_head=self.first_head
        )
        is_covered = rules.band.covers(*packing.tokens(self.tile), key_start, key_start + self.tiles.block_kv)
        return tile, ~is_covered | rules.masks_may_hide(key_start + self.tiles.block_kv)

    def store(self, part: Part, running: Running, output: Array, rules: Rules) -> None:
        """Joins the four warps' results in the first."""
        rows, exchange = RegisterRows(), _address(self.shared.values)
        maximum = rows.max(warps.max_across_warps(rows.spread(running.maximum, running.total), exchange))
        rescale = rebase(running.maximum, maximum, rules)
        total = warps.sum_into_first_warp(running.total * rows.spread(rescale, running.total), exchange)
        output *= rows.spread(rescale, output)
        width = self.shared.values.size * self.shared.values.dtype.itemsize // (4 * len(output)) // 8 * 8
        pieces = [
            lax.slice(output, (0, column), (len(output), min(column + width, output.shape[1])))
            for column in range(0, output.shape[1], width)
        ]
        sums = [warps.sum_into_first_warp(piece, exchange) for piece in pieces]
        joined = Running(maximum, total), sums[0] if len(sums) == 1 else jnp.concatenate(sums, axis=1)
        if self.result is None:
            self.store_in_slot(part, *joined)
        else:
            is_whole = part.is_first & (part.num_parts == 1)
            pl.when(is_whole)(lambda: self.store_result(part.sequence, *joined, rules))
            pl.when(~is_whole)(lambda: self.store_in_slot(part, *joined))

        @pl.when(part.is_first)
        def _() -> None:
            self.partials.parts[part.sequence, self.number, 0] = part.slot
            self.partials.parts[part.sequence, self.number, 1] = part.num_parts

    def store_in_slot(self, part: Part, running: Running, output: Array) -> None:
        rows = RegisterRows()
        maxima, totals = (rows.spread(x, running.total) for x in (running.maximum, rows.sum(running.total)))
        for tile, ref in zip((output, maxima, totals), self.partials, strict=False):
            direct.store(tile, ref.at[part.slot, self.number], 0, 0, row_stride=ref.shape[-1])

    def store_result(self, sequence: Array, running: Running, output: Array, rules: Rules) -> None:
        assert self.result is not None
        rows, heads = RegisterRows(), pl.ds(self.first_head, self.packing.group_size)
        tile = PackedTile(self.tile, 0, 8, (False, True), packing=self.packing, first_head=self.first_head)
        normaliser, statistics = OnlineSoftmax(rows, rules.unbounded).finish(running, tile.for_rows(rules))
        target: Ref = self.result.output.at[sequence, 0, heads]
        direct.store(output * rows.spread(normaliser, output), target, 0, 0, row_stride=target.shape[-1])
        for values, ref in zip(*map(jax.tree.leaves, (statistics, self.result.statistics)), strict=True):
            direct.store(rows.spread(values, running.total), ref.at[sequence, heads], 0, 0, row_stride=1)

    @property
    def first_head(self) -> Array:
        return self.head * self.packing.group_size


_address = with_twin(nothing)(shared_address)
