"""The tables of tile sizes, by a GPU's shared memory, and the limits that a user's own must keep to."""

import functools
from typing import NamedTuple

import jax.numpy as jnp

from pallas_flash.backends.gpu.ampere.backward import scratch as backward_scratch
from pallas_flash.backends.gpu.ampere.forward import scratch as forward_scratch
from pallas_flash.backends.gpu.ampere.tiles import BackwardTiles, ForwardTiles
from pallas_flash.backends.gpu.ampere.wide.forward import scratch as wide_scratch
from pallas_flash.backends.gpu.common.limits import (
    Fitting,
    describe_backward,
    describe_forward,
    has_registers,
    is_wide,
)
from pallas_flash.backends.gpu.common.passes import split_keys
from pallas_flash.backends.gpu.common.passes.backward_pass import count_terms
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.launch import shared_bytes
from pallas_flash.backends.gpu.ptx.shared import PANEL, round_up
from pallas_flash.core.config import Options, Target
from pallas_flash.core.problem import Kind, Problem

_RESIDENT_WARPGROUPS = 2  # On a multiprocessor, with all the registers that a thread can have.


class Row(NamedTuple):
    forward: ForwardTiles
    backward: BackwardTiles


class Table(NamedTuple):
    shared_memory: int  # For one block: a KB less than the GPU allows, as Mosaic GPU takes a few bytes.
    cache_bytes: int
    # By the largest head size, and by whether a call has features or masks beyond the band.
    rows: dict[tuple[int, bool], Row]


LARGE = Table(
    shared_memory=162 << 10,
    cache_bytes=16 << 20,
    rows={
        (64, False): Row(ForwardTiles(128, 128, 1), BackwardTiles(32, 128, 1)),
        (64, True): Row(ForwardTiles(128, 64, 1), BackwardTiles(64, 128, 2)),
        (128, False): Row(ForwardTiles(128, 64, 1), BackwardTiles(64, 128, 2)),
        (128, True): Row(ForwardTiles(128, 32, 1), BackwardTiles(32, 128, 2)),
        (192, False): Row(ForwardTiles(128, 64, 2), BackwardTiles(64, 64, 2)),
        (192, True): Row(ForwardTiles(128, 64, 2), BackwardTiles(64, 64, 2)),
        (256, False): Row(ForwardTiles(128, 64, 2), BackwardTiles(64, 64, 2, stages=1)),
        (256, True): Row(ForwardTiles(128, 64, 2), BackwardTiles(32, 64, 2)),
    },
)
SMALL = Table(
    shared_memory=98 << 10,
    cache_bytes=3 << 20,
    rows={
        (64, False): Row(ForwardTiles(128, 96, 1), BackwardTiles(32, 128, 1, stages=1)),
        (64, True): Row(ForwardTiles(128, 64, 1), BackwardTiles(64, 128, 2)),
        (128, False): Row(ForwardTiles(128, 32, 1), BackwardTiles(32, 128, 2, stages=1)),
        (128, True): Row(ForwardTiles(128, 32, 1), BackwardTiles(32, 128, 2, stages=1)),
        (192, False): Row(ForwardTiles(128, 64, 2), BackwardTiles(32, 64, 2, stages=1)),
        (192, True): Row(ForwardTiles(128, 64, 2), BackwardTiles(32, 64, 2, stages=1)),
        (256, False): Row(ForwardTiles(128, 32, 2), BackwardTiles(16, 64, 2, stages=1)),
        (256, True): Row(ForwardTiles(128, 32, 2), BackwardTiles(16, 64, 2, stages=1)),
    },
)
# On Blackwell, ptxas needs more registers for the same code, and the two largest forward tiles would spill.
LARGE_BLACKWELL = LARGE._replace(
    rows={
        **LARGE.rows,
        (64, False): LARGE.rows[64, False]._replace(forward=ForwardTiles(128, 96, 1)),
        (128, False): LARGE.rows[128, False]._replace(forward=ForwardTiles(128, 64, 2)),
    }
)
# For heads above 256: the first that fits.
_WIDE_FORWARD = [ForwardTiles(64, block_kv, warpgroups=2) for block_kv in (32, 16)]
_WIDE_BACKWARD = BackwardTiles(64, 128, warpgroups=1, two_pass=True)
# By compute capability. Any other GPU gets the table that fits them all.
_TABLES = {(8, 0): LARGE, (8, 7): LARGE, (9, 0): LARGE, (10, 0): LARGE_BLACKWELL, (10, 3): LARGE_BLACKWELL}


def table_for(target: Target) -> Table:
    """The interpreter, whose target is no GPU, stands in for an A100."""
    return _TABLES.get(target.compute_capability or (8, 0), SMALL)


def choose_tiles(problem: Problem, options: Options) -> tuple[ForwardTiles, BackwardTiles]:
    """The table's tiles, with the fields that the config sets in their place."""
    table = table_for(options.target)
    fitting = Fitting("ampere", table.shared_memory, problem, options.config)
    if is_wide(problem):
        forward, backward = _wide_tiles(fitting)
    else:
        row = table.rows[round_up(max(fitting.sizes), PANEL), problem.rules.kind is not Kind.PLAIN]
        forward, backward = _forward_tiles(row.forward, fitting), _backward_tiles(row.backward, fitting)
    if not options.batch_invariant:
        at_once = _RESIDENT_WARPGROUPS // min(forward.warpgroups, 2) * options.target.multiprocessors
        forward = forward._replace(parts=split_keys.parts_for(problem, forward.block_q, 1, at_once))
    return forward._replace(cache_bytes=table.cache_bytes), backward._replace(cache_bytes=table.cache_bytes)


def _wide_tiles(fitting: Fitting) -> Row:
    for forward in _WIDE_FORWARD:
        if (
            needed := shared_bytes(wide_scratch(forward, *fitting.sizes, jnp.bfloat16))
        ) <= fitting.shared_memory:
            fitting.check_fixed(forward, _WIDE_BACKWARD)
            return Row(forward, _WIDE_BACKWARD)
    raise ValueError(
        f"head size {max(fitting.problem.head_sizes)} needs {needed} bytes of shared memory, "
        f"and the card has {fitting.shared_memory}"
    )


def _forward_tiles(table: ForwardTiles, fitting: Fitting) -> ForwardTiles:
    block_q = fitting.field("block_q", table.block_q, (64, 128, 192, 256))
    block_kv = fitting.field("block_kv", fitting.even_block_kv(table.block_kv), range(16, 257, 16))
    stages = fitting.field("num_stages", table.stages, range(1, 9))
    parts, for_a_tile = block_q // TILE_ROWS, (fitting.sizes[1] + block_kv) // 2
    can_pair = table.tiles_each == 2 and parts % 2 == 0
    in_pairs = can_pair and has_registers(2 * for_a_tile, _registers(parts // 2))
    tiles = ForwardTiles(block_q, block_kv, parts // 2 if in_pairs else parts, stages)
    described = describe_forward(tiles)
    fitting.first_to_fit([tiles], forward_scratch, described)
    fitting.check_registers(tiles.tiles_each * for_a_tile, _registers(tiles.warpgroups), described)
    return tiles


def _backward_tiles(table: BackwardTiles, fitting: Fitting) -> BackwardTiles:
    block_q = fitting.field("backward_block_q", table.block_q, range(16, 129, 16))
    block_kv = fitting.field("backward_block_kv", table.block_kv, (64, 128))
    tiles = table if (block_q, block_kv) == table[:2] else BackwardTiles(block_q, block_kv, warpgroups=2)
    described = describe_backward(tiles)
    scratch = functools.partial(backward_scratch, num_terms=count_terms(fitting.problem))
    tiles = fitting.first_to_fit([tiles, tiles._replace(stages=1)], scratch, described)
    in_tiles = (sum(fitting.sizes) // 2 + block_q) * block_kv // TILE_ROWS // tiles.warpgroups
    fitting.check_registers(in_tiles, _registers(tiles.warpgroups), described)
    return tiles


def _registers(warpgroups: int) -> int:
    """Of a thread, when one block has all 65,536 of a multiprocessor."""
    return min(512 // warpgroups // 8 * 8, 255)
