"""Choosing the backward kernel's tiles and schedule, and the limits that a user's own tiles must keep to."""

import functools
from collections.abc import Iterator

import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common import staging
from pallas_flash.backends.gpu.common.limits import Fitting, describe_backward, even_block
from pallas_flash.backends.gpu.common.passes import backward_pass
from pallas_flash.backends.gpu.hopper import tables
from pallas_flash.backends.gpu.hopper.backward.steps import WARPGROUPS, d_query_pieces, fits_three, scratch
from pallas_flash.backends.gpu.hopper.tiles import CACHE_BYTES, BackwardTiles
from pallas_flash.backends.gpu.ptx import sums
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.launch import register_budget
from pallas_flash.backends.gpu.ptx.shared import round_up
from pallas_flash.core.config import Target
from pallas_flash.core.problem import Problem

_RELAY_KEYS = 1024  # For a query, on average. With more, a relay costs more than the passes that it saves.
_SHORT_QUEUE = 3  # Tiles of keys. Waiting for so few costs no more than another launch.
_LISTED_PAIRS = 1 << 26  # Of a head. For more, a relay is not worth a list of blocks that only it needs.
_OWN_SUMS_BYTES = 8 << 20  # Of dQ, if each block takes whole heads. More would leave the L2 cache.
_GAIN_OF_WHOLE_HEADS = 1.15  # In speed, over a relay between blocks.
_MOST_PADDED = 1.02  # Over the number of queries. Padding costs time, and memory in dQ's workspace.
_FEW_QUERIES = 256  # Of all heads in a group.


def choose(fitting: Fitting, target: Target, deterministic: bool) -> BackwardTiles:
    recycles = _has_work_to_recycle(fitting, deterministic) and _has_heads_to_recycle(fitting.problem, target)
    relays = _relays(fitting) and not recycles and not _would_queue(fitting.problem, target)
    table = next(_choices(fitting, target.multiprocessors, relays))
    if table.shares_keys and sum(fitting.sizes) <= tables.LOPSIDED_SIZES:
        table = tables.LOPSIDED_BACKWARD
    tiles = _fitted(table, fitting, relays)
    recycles &= len({piece.num_queries for piece in d_query_pieces(fitting.sizes[0], tiles)}) == 1
    whole_heads = _takes_whole_heads(tiles, fitting, target.multiprocessors)
    return tiles._replace(recycles=recycles, whole_heads=whole_heads)


def _choices(fitting: Fitting, multiprocessors: int, relays: bool) -> Iterator[BackwardTiles]:
    """With few tiles the longest sets the time, and then steps should line up with the diagonal."""
    problem = fitting.problem
    if relays and problem.num_keys > 128:
        yield from (row.tiles for row in tables.matches(tables.RELAY_BACKWARD, fitting))
    if relays or problem.num_queries * problem.group_size <= _FEW_QUERIES:
        yield from (row.tiles for row in tables.matches(tables.BRIEF_BACKWARD, fitting))
    for row in tables.matches(tables.BACKWARD, fitting):
        tiles = problem.total_heads * pl.cdiv(problem.num_keys, row.tiles.block_kv)
        lines_up = row.tiles.block_kv % row.tiles.block_q == 0 or not problem.rules.band.has_edge
        pads_little = round_up(problem.num_queries, row.tiles.block_q) <= _MOST_PADDED * problem.num_queries
        suits = row.is_long_enough(problem) and pads_little and (lines_up or tiles >= 4 * multiprocessors)
        if suits or row.length == 0:  # The latter rows are the last resort.
            yield row.tiles


def _relays(fitting: Fitting) -> bool:
    """A warpgroup that owns keys has registers for one piece of dQ, and the sum that it adds to."""
    problem, band = fitting.problem, fitting.problem.rules.band
    if max(fitting.sizes) > 128 or pl.cdiv(problem.num_keys, 128) >= sums.MOST_COUNTED:
        return False
    is_cheap = band.shows_each_query_a_key or problem.num_queries * problem.num_keys <= _LISTED_PAIRS
    return problem.rules.has_local_mask or (band.typical_keys <= _RELAY_KEYS and is_cheap)


def _would_queue(problem: Problem, target: Target) -> bool:
    """If all tiles start together, and at the same queries, a relay makes them wait at every step."""
    if problem.rules.band.sides[0] is not None or problem.rules.has_local_mask:
        return False
    tiles, blocks = pl.cdiv(problem.num_keys, 128), pl.cdiv(problem.num_queries, 128)
    return tiles > _SHORT_QUEUE and problem.total_heads * max(tiles, blocks) <= target.multiprocessors


def _has_work_to_recycle(fitting: Fitting, deterministic: bool) -> bool:
    """The spare warps keep up only if dQ takes long enough. The semaphores leave one of the three."""
    problem, rules, size = fitting.problem, fitting.problem.rules, max(fitting.sizes)
    if size > 128 or problem.query.dtype == jnp.float32 or problem.num_queries < _RELAY_KEYS:
        return False
    if rules.masks:  # They may hide nearly all of the work.
        return False
    if deterministic:
        return rules.band.typical_keys >= 2 * _RELAY_KEYS
    # A relay without a third warpgroup loses from an earlier length on.
    least = _RELAY_KEYS if size > 96 and rules.band.left is None else _RELAY_KEYS + 1
    return rules.band.typical_keys >= least


def _has_heads_to_recycle(problem: Problem, target: Target) -> bool:
    """Nothing overlaps the zeroing of the heads that start together, nor the rounding of the last."""
    schedule = backward_pass.schedule_for(problem, 128, target, CACHE_BYTES, True)
    together = max(schedule.section, pl.cdiv(schedule.blocks, schedule.tiles))
    return schedule.sequences == 1 and schedule.heads >= 2 * together


def _takes_whole_heads(tiles: BackwardTiles, fitting: Fitting, multiprocessors: int) -> bool:
    """That needs heads enough to keep the multiprocessors about equally busy."""
    problem = fitting.problem
    heads, columns = problem.total_heads // problem.group_size, fitting.sizes[0]
    is_even = round_up(heads, multiprocessors) <= heads * _GAIN_OF_WHOLE_HEADS
    fits = multiprocessors * problem.group_size * problem.num_queries * columns * 4 <= _OWN_SUMS_BYTES
    return tiles.relay and not tiles.staged and problem.num_keys > tiles.block_kv and is_even and fits


def _fitted(table: BackwardTiles, fitting: Fitting, relays: bool) -> BackwardTiles:
    problem, sizes = fitting.problem, fitting.sizes
    # Warpgroups can share keys only if each gets a panel of dK and of dV.
    block_kv = fitting.field("backward_block_kv", table.block_kv, (64, 128) if min(sizes) > 64 else (128,))
    step = 16 if block_kv == 128 else 32  # Where they divide the queries, each needs a multiple of 16.
    usual = _even_block_q(table, problem) // step * step
    block_q = fitting.field("backward_block_q", usual, range(32, 129, step))
    tiles = table._replace(block_q=block_q, block_kv=block_kv, relay=block_kv == 128 and relays)
    # Long documents lose more by the tiles for brief jobs than short ones gain.
    if problem.rules.masks and max(sizes) > 64:
        tiles = tiles._replace(key_stages=1, exchange_stages=2, staged=not tiles.shares_keys)
    options = [_with_exchange(x, problem) for x in _ever_smaller(tiles, sizes)]
    described, available = describe_backward(tiles), register_budget(WARPGROUPS)[0]
    shared = functools.partial(scratch, num_terms=backward_pass.count_terms(problem), waits=True)
    tiles = fitting.first_to_fit(options, shared, described)
    fitting.check_registers((sum(sizes) // 2 + block_q) * block_kv // 128, available, described)
    return tiles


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


def _ever_smaller(tiles: BackwardTiles, sizes: tuple[int, int]) -> Iterator[BackwardTiles]:
    """The same sizes, in fewer registers and less shared memory. A user's own sizes may need that."""
    if tiles.third_warpgroup:
        options = [] if tiles.shares_keys else [tiles, tiles._replace(resident=False)]
        yield from (x for x in options if fits_three(*sizes, x))
        tiles = BackwardTiles(*tiles[:2], key_stages=2, staged=not tiles.relay, relay=tiles.relay)
    yield tiles
    yield (tiles := tiles._replace(key_stages=1))
    yield (tiles := tiles._replace(staged=False))
    yield tiles._replace(relay=False)


def _with_exchange(tiles: BackwardTiles, problem: Problem) -> BackwardTiles:
    """dS needs a slot for each stage if a bias arrives in it, or if dK reads it too."""
    stages_operand = staging.find(problem) is not None
    if tiles.shares_keys or stages_operand:
        return tiles._replace(exchange_stages=tiles.stages, stages_operand=stages_operand)
    return tiles
