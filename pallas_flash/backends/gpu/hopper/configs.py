"""Choosing a call's tiles from the tables, and the limits that a user's own must keep to.

Those of the backward pass are chosen in `backward/configs.py`.
"""

from collections.abc import Iterator

from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common import staging
from pallas_flash.backends.gpu.common.limits import (
    Fitting,
    describe_forward,
    even_block,
    has_registers,
    is_wide,
)
from pallas_flash.backends.gpu.common.passes import split_keys
from pallas_flash.backends.gpu.hopper.backward import configs as backward_configs
from pallas_flash.backends.gpu.hopper.forward import scratch as forward_scratch
from pallas_flash.backends.gpu.hopper.fp8.forward import scratch as fp8_scratch
from pallas_flash.backends.gpu.hopper.tables import (
    FORWARD,
    FP8_FORWARD,
    Row,
    follows_window,
    matches,
)
from pallas_flash.backends.gpu.hopper.tiles import BackwardTiles, ForwardTiles
from pallas_flash.backends.gpu.hopper.wide import configs as wide
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.launch import register_budget
from pallas_flash.backends.gpu.ptx.shared import round_up
from pallas_flash.core.config import Options, Target
from pallas_flash.core.numerics.fp8 import BLOCK
from pallas_flash.core.problem import Problem

SHARED_MEMORY = 226 * 1024  # A block may have 227 KB, of which Mosaic GPU takes a few bytes.
_GAIN_OF_TALL, _GAIN_OF_TALL_AT_64 = 1.06, 1.25  # In speed, over tiles of 128 queries.
_OVERLAP_REGISTERS = 12  # What overlapping takes, beside a second tile of weights.


def choose_tiles(problem: Problem, options: Options) -> tuple[ForwardTiles, BackwardTiles]:
    """The table's tiles, with the fields that the config sets in their place."""
    config, multiprocessors = options.config, _multiprocessors(options.target)
    fitting = Fitting("hopper", SHARED_MEMORY, problem, config)
    if is_wide(problem):
        return wide.choose(fitting, multiprocessors, may_split=not options.batch_invariant)
    table = FORWARD if problem.rules.quantization is None else FP8_FORWARD
    forward = next(_forward_choices(table, fitting, multiprocessors))
    wished = config.block_q, config.block_kv, config.num_stages
    own = forward.block_q, _even_block_kv(forward, fitting), forward.stages
    is_amended = any(wish not in (None, size) for wish, size in zip(wished, own, strict=True))
    if is_amended or options.batch_invariant:
        # The most general row is the same for every batch. A user's sizes amend it, whatever the length.
        forward = next(row for row in matches(table, fitting) if row == Row(row.head_size, row.tiles)).tiles
    forward = _forward_tiles(forward, fitting)
    if not options.batch_invariant and problem.rules.quantization is None:
        parts = split_keys.parts_for(problem, forward.block_q, forward.heads, multiprocessors)
        forward = forward._replace(parts=parts)
    backward = wide.two_pass_tiles(fitting, multiprocessors)
    target = options.target._replace(multiprocessors=multiprocessors)
    return forward, backward or backward_configs.choose(fitting, target, options.deterministic)


def _multiprocessors(target: Target) -> int:
    """The interpreter gets the tiles of an H100."""
    return target.multiprocessors if target.compute_capability == (9, 0) else 132


def _even_block_kv(tiles: ForwardTiles, fitting: Fitting) -> int:
    band, seen = fitting.problem.rules.band, fitting.problem.num_keys
    if follows_window(fitting.problem):
        seen = min(max(round_up(band.left or 0, 8) + tiles.block_q + (band.right or 0), 1), seen)
    return even_block(seen, tiles.block_kv)


def _stages_forward(problem: Problem) -> bool:
    return staging.find(problem) is not None and problem.rules.quantization is None


def _forward_choices(
    table: list[Row[ForwardTiles]], fitting: Fitting, multiprocessors: int
) -> Iterator[ForwardTiles]:
    for row in matches(table, fitting):
        if _gains_from_packing(row.tiles, fitting.problem, multiprocessors):
            yield row.tiles._replace(block_q=TILE_ROWS, heads=row.tiles.warpgroups)
        elif row.is_long_enough(fitting.problem) and _is_worth(row.tiles.block_q, fitting, multiprocessors):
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
        follows_window=follows_window(fitting.problem),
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
