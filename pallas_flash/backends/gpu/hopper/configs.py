"""Choosing a call's tiles from the tables, and the limits that a user's own must keep to."""

import functools
from collections.abc import Iterator
from typing import Any

from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common import staging
from pallas_flash.backends.gpu.common.limits import (
    Fitting,
    describe_backward,
    describe_forward,
    even_block,
    has_registers,
)
from pallas_flash.backends.gpu.common.passes import split_keys
from pallas_flash.backends.gpu.common.passes.backward_pass import count_terms
from pallas_flash.backends.gpu.hopper.backward.steps import WARPGROUPS, fits_three
from pallas_flash.backends.gpu.hopper.backward.steps import scratch as backward_scratch
from pallas_flash.backends.gpu.hopper.forward import scratch as forward_scratch
from pallas_flash.backends.gpu.hopper.fp8.forward import scratch as fp8_scratch
from pallas_flash.backends.gpu.hopper.tables import (
    BACKWARD,
    BRIEF_BACKWARD,
    FORWARD,
    FP8_FORWARD,
    LOPSIDED_BACKWARD,
    LOPSIDED_SIZES,
    RELAY_BACKWARD,
    Row,
)
from pallas_flash.backends.gpu.hopper.tiles import BackwardTiles, ForwardTiles
from pallas_flash.backends.gpu.ptx import sums
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.launch import register_budget
from pallas_flash.backends.gpu.ptx.shared import PANEL, round_up
from pallas_flash.core.config import Options, Target
from pallas_flash.core.numerics.fp8 import BLOCK
from pallas_flash.core.pages import PagedProblem
from pallas_flash.core.problem import Problem

SHARED_MEMORY = 226 * 1024  # A block may have 227 KB, of which Mosaic GPU takes a few bytes.
_GAIN_OF_TALL, _GAIN_OF_TALL_AT_64 = 1.06, 1.25  # In speed, over tiles of 128 queries.
_RELAY_KEYS = 640  # For a query, on average. With more, a relay costs more than the passes that it saves.
_LISTED_PAIRS = 1 << 26  # Of a head. For more, a relay is not worth a list of blocks that only it needs.
_OWN_SUMS_BYTES = 18 << 20  # Of dQ, if each block takes whole heads. More would leave the L2 cache.
_GAIN_OF_WHOLE_HEADS = 1.15  # In speed, at most, over a relay between blocks.
_FEW_QUERIES = 256  # Of all heads in a group.
_NARROW_WINDOW = 257  # In keys.
_OVERLAP_REGISTERS = 12  # What overlapping takes, beside a second tile of weights.


def choose_tiles(problem: Problem, options: Options) -> tuple[ForwardTiles, BackwardTiles]:
    """The table's tiles, with the fields that the config sets in their place."""
    config = options.config
    fitting = Fitting("hopper", SHARED_MEMORY, problem, config)
    table = FORWARD if problem.rules.quantization is None else FP8_FORWARD
    multiprocessors = _multiprocessors(options.target)
    forward = next(_forward_choices(table, fitting, multiprocessors))
    backward = next(_backward_choices(fitting, multiprocessors))
    if backward.shares_keys and sum(fitting.sizes) <= LOPSIDED_SIZES:
        backward = LOPSIDED_BACKWARD
    wished = config.block_q, config.block_kv, config.num_stages
    own = forward.block_q, _even_block_kv(forward, fitting), forward.stages
    is_amended = any(wish not in (None, size) for wish, size in zip(wished, own, strict=True))
    if is_amended or options.batch_invariant:
        # The most general row is the same for every batch. A user's sizes amend it, whatever the length.
        forward = next(row for row in _matches(table, fitting) if row == Row(row.head_size, row.tiles)).tiles
    forward = _forward_tiles(forward, fitting)
    if not options.batch_invariant and problem.rules.quantization is None:
        parts = split_keys.parts_for(problem, forward.block_q, forward.heads, multiprocessors)
        forward = forward._replace(parts=parts)
    backward = _backward_tiles(backward, fitting)
    return forward, backward._replace(whole_heads=_takes_whole_heads(backward, fitting, multiprocessors))


def _multiprocessors(target: Target) -> int:
    """The interpreter gets the tiles of an H100."""
    return target.multiprocessors if target.compute_capability == (9, 0) else 132


def _matches[Tiles](table: list[Row[Tiles]], fitting: Fitting) -> Iterator[Row[Tiles]]:
    rules, size = fitting.problem.rules, max(fitting.sizes)
    has_one_feature = len(rules.features) == 1 and not rules.masks and rules.dropout is None
    is_biased = has_one_feature and staging.find(fitting.problem) is not None
    is_banded = rules.band.has_edge and not _follows_window(fitting.problem)
    for row in table:
        is_met = (is_banded or not row.banded) and (is_biased or not row.biased)
        if size <= row.head_size and rules.kind in row.kinds and is_met:
            yield row


def _follows_window(problem: Problem) -> bool:
    """Lists of blocks, pages and FP8's scales all need blocks in fixed places."""
    rules, band = problem.rules, problem.rules.band
    is_narrow = band.left is not None and band.right is not None and band.typical_keys <= _NARROW_WINDOW
    is_fixed = bool(rules.masks) or rules.quantization is not None or isinstance(problem, PagedProblem)
    return is_narrow and not is_fixed


def _even_block_kv(tiles: ForwardTiles, fitting: Fitting) -> int:
    band, seen = fitting.problem.rules.band, fitting.problem.num_keys
    if _follows_window(fitting.problem):
        seen = min(max(round_up(band.left or 0, 8) + tiles.block_q + (band.right or 0), 1), seen)
    return even_block(seen, tiles.block_kv)


def _stages_forward(problem: Problem) -> bool:
    return staging.find(problem) is not None and problem.rules.quantization is None


def _relays(fitting: Fitting) -> bool:
    """Each warpgroup must have one piece of dQ."""
    problem, band = fitting.problem, fitting.problem.rules.band
    if max(fitting.sizes) > 128 or pl.cdiv(problem.num_keys, 128) >= sums.MOST_COUNTED:
        return False
    is_cheap = band.shows_each_query_a_key or problem.num_queries * problem.num_keys <= _LISTED_PAIRS
    is_packed = any(mask.is_local for mask in problem.rules.masks)
    return is_packed or (band.typical_keys <= _RELAY_KEYS and is_cheap)


def _takes_whole_heads(tiles: BackwardTiles, fitting: Fitting, multiprocessors: int) -> bool:
    """That needs heads enough to keep the multiprocessors about equally busy."""
    problem = fitting.problem
    heads, columns = problem.total_heads // problem.group_size, round_up(fitting.sizes[0], PANEL)
    is_even = round_up(heads, multiprocessors) <= heads * _GAIN_OF_WHOLE_HEADS
    fits = multiprocessors * problem.group_size * problem.num_queries * columns * 4 <= _OWN_SUMS_BYTES
    return tiles.relay and not tiles.staged and problem.num_keys > tiles.block_kv and is_even and fits


def _is_long_enough(row: Row[Any], fitting: Fitting) -> bool:
    return fitting.problem.rules.band.typical_keys >= row.length


def _forward_choices(
    table: list[Row[ForwardTiles]], fitting: Fitting, multiprocessors: int
) -> Iterator[ForwardTiles]:
    for row in _matches(table, fitting):
        if _gains_from_packing(row.tiles, fitting.problem, multiprocessors):
            yield row.tiles._replace(block_q=TILE_ROWS, heads=row.tiles.warpgroups)
        elif _is_long_enough(row, fitting) and _is_worth(row.tiles.block_q, fitting, multiprocessors):
            yield row.tiles


def _backward_choices(fitting: Fitting, multiprocessors: int) -> Iterator[BackwardTiles]:
    """With few tiles the longest sets the time, and then steps should line up with the diagonal."""
    problem = fitting.problem
    if _relays(fitting) and problem.num_keys > 128:
        yield from (row.tiles for row in _matches(RELAY_BACKWARD, fitting))
    if _relays(fitting) or problem.num_queries * problem.group_size <= _FEW_QUERIES:
        yield from (row.tiles for row in _matches(BRIEF_BACKWARD, fitting))
    for row in _matches(BACKWARD, fitting):
        tiles = problem.total_heads * pl.cdiv(problem.num_keys, row.tiles.block_kv)
        lines_up = row.tiles.block_kv % row.tiles.block_q == 0 or not problem.rules.band.has_edge
        is_last_resort = row.length == 0
        if is_last_resort or (_is_long_enough(row, fitting) and (lines_up or tiles >= 4 * multiprocessors)):
            yield row.tiles


def _gains_from_packing(tiles: ForwardTiles, problem: Problem, multiprocessors: int) -> bool:
    """Whether the warpgroups should take the same 64 queries of several heads that share their keys.

    That leaves no warpgroup without queries, and wastes less of a tall tile on the diagonal.
    """
    rules, count, length = problem.rules, tiles.warpgroups, problem.num_queries
    differs_by_head = bool(rules.masks) or rules.quantization is not None or _stages_forward(problem)
    if problem.group_size % count or differs_by_head:
        return False
    jobs = problem.total_heads // count * pl.cdiv(length, TILE_ROWS)
    is_fuller = 9 * round_up(length, TILE_ROWS) <= 8 * round_up(length, tiles.block_q)
    if count == 2:
        return is_fuller and 2 * jobs > multiprocessors
    return (is_fuller or rules.band.has_edge) and jobs >= 2 * multiprocessors


def _is_worth(block_q: int, fitting: Fitting, multiprocessors: int) -> bool:
    """Tall tiles need enough queries to fill them, and must be many enough to fill the GPU."""
    problem, band = fitting.problem, fitting.problem.rules.band
    heads, tiles = problem.total_heads, pl.cdiv(problem.num_queries, block_q)
    if block_q <= 128:
        return True
    if 4 * problem.num_queries < 3 * tiles * block_q or tiles * heads < 2 * multiprocessors:
        return False
    if not band.is_open and band.offset is None:
        return True
    # Tiles that may all be equally long run in waves, and the last wave costs as much as a full one.
    tall, usual = (
        n * pl.cdiv(heads * pl.cdiv(problem.num_queries, n), multiprocessors) for n in (block_q, 128)
    )
    return tall <= usual * (_GAIN_OF_TALL if max(fitting.sizes) > 64 else _GAIN_OF_TALL_AT_64)


def _forward_tiles(table: ForwardTiles, fitting: Fitting) -> ForwardTiles:
    if fitting.problem.rules.quantization is None:
        even = _even_block_kv(table, fitting)
        scratch, block_kv = forward_scratch, fitting.field("block_kv", even, range(16, 257, 16))
    else:
        scratch, block_kv = fp8_scratch, fitting.field("block_kv", BLOCK, [BLOCK])
    tiles = table._replace(
        block_q=fitting.field("block_q", table.block_q, (64, 128, 192, 256)),
        block_kv=block_kv,
        stages=fitting.field("num_stages", table.stages, range(2, 33)),
        software_exp2=fitting.config.software_exp2 or 0.0,
        follows_window=_follows_window(fitting.problem),
    )
    described, available = describe_forward(tiles), register_budget(tiles.warpgroups)[0]
    options = [tiles, tiles._replace(query_stages=1)]
    if _stages_forward(fitting.problem):
        options = [x._replace(stages_operand=True) for x in options] + options
    tiles = fitting.first_to_fit(options, scratch, described)
    in_tiles = (fitting.sizes[1] + tiles.block_kv) // 2
    fitting.check_registers(in_tiles, available, described)
    has_room = has_registers(in_tiles + tiles.block_kv // 4 + _OVERLAP_REGISTERS, available)
    return tiles._replace(overlap=tiles.overlap and has_room)


def _even_block_q(table: BackwardTiles, problem: Problem) -> int:
    """Where a job has few steps, the padding of its last one counts."""
    length, rules = problem.num_queries, problem.rules
    if table.staged or table.key_stages == 1:
        return table.block_q
    if not table.third_warpgroup or length <= table.block_q:
        return max(even_block(length, table.block_q), 32)
    if rules.band.has_edge or rules.masks:  # Steps then line up with the tiles of keys.
        return TILE_ROWS
    return min(range(table.block_q, TILE_ROWS - 1, -16), key=lambda block: round_up(length, block))


def _within_registers(tiles: BackwardTiles, sizes: tuple[int, int]) -> BackwardTiles:
    """A user's own sizes may leave none for resident keys, or for a third warpgroup."""
    two = BackwardTiles(tiles.block_q, tiles.block_kv)
    two = two._replace(key_stages=2, staged=False, relay=True) if tiles.relay else two
    options = [] if tiles.shares_keys else [tiles, tiles._replace(resident=False)]
    return next((x for x in options if fits_three(*sizes, x)), two)


def _backward_tiles(table: BackwardTiles, fitting: Fitting) -> BackwardTiles:
    problem, sizes = fitting.problem, fitting.sizes
    # Warpgroups can share keys only if each gets a panel of dK and of dV.
    block_kv = fitting.field("backward_block_kv", table.block_kv, (64, 128) if min(sizes) > 64 else (128,))
    step = 16 if block_kv == 128 else 32  # Where they divide the queries, each needs a multiple of 16.
    usual = _even_block_q(table, problem) // step * step
    block_q = fitting.field("backward_block_q", usual, range(32, 129, step))
    tiles = table._replace(block_q=block_q, block_kv=block_kv, relay=block_kv == 128 and _relays(fitting))
    if (
        problem.rules.masks and max(sizes) > 64
    ):  # Long documents lose more by brief tiles than short ones gain.
        tiles = tiles._replace(key_stages=1, exchange_stages=2, staged=not tiles.shares_keys)
    if tiles.third_warpgroup:
        tiles = _within_registers(tiles, sizes)
    stages_operand = staging.find(problem) is not None
    if tiles.shares_keys or stages_operand:
        tiles = tiles._replace(exchange_stages=tiles.stages, stages_operand=stages_operand)
    smaller = tiles._replace(key_stages=1)
    options = [tiles, smaller, smaller._replace(staged=False), smaller._replace(staged=False, relay=False)]
    scratch = functools.partial(backward_scratch, num_terms=count_terms(problem), waits=True)
    described, available = describe_backward(tiles), register_budget(WARPGROUPS)[0]
    tiles = fitting.first_to_fit(options, scratch, described)
    fitting.check_registers((sum(sizes) // 2 + block_q) * block_kv // 128, available, described)
    return tiles
