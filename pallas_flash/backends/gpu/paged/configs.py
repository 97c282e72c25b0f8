"""Which paged kernel runs a call, and with which tiles."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_flash.backends.gpu.ampere import tiles as ampere_tiles
from pallas_flash.backends.gpu.ampere.configs import table_for
from pallas_flash.backends.gpu.decode.kernel import Call
from pallas_flash.backends.gpu.hopper.configs import SHARED_MEMORY
from pallas_flash.backends.gpu.hopper.tiles import ForwardTiles
from pallas_flash.backends.gpu.paged import ampere, hopper, wide
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.launch import shared_bytes
from pallas_flash.backends.gpu.ptx.shared import PANEL, round_up
from pallas_flash.core.config import LARGEST_HEAD, Target
from pallas_flash.core.pages import Pages
from pallas_flash.core.problem import Kind

WIDEST_LATENT = 576  # Of the keys. The values are no wider than any others.

_INTERPRETED_MULTIPROCESSORS = 8  # Few, so that a small call has both whole and split tiles.
_WIDE_BLOCKS = (64, 32, 16)  # Of keys, at head sizes above 128. The largest that fits is taken.
# Widening a block of FP8 takes the same time however many rows then use it.
_TALL = ForwardTiles(192, 96, overlap=False)
_READING = ForwardTiles(128, 96)  # Leaves registers for masks and user functions.


class Choice(NamedTuple):
    name: str
    kernel: Any
    tiles: Any
    scratch: Any
    warpgroups: int  # To launch.
    at_once: int  # The jobs that the GPU runs side by side.
    is_persistent: bool  # Whether a block draws jobs from a counter, or has one.


def choices(call: Call, backend: str, target: Target, batch_invariant: bool = False) -> list[Any]:
    """The tiles that fit, the built-in ones first."""
    # The most that a sequence can have. With packed queries, that says something of the batch.
    num_rows = call.query.shape[1] * call.packing.group_size
    if batch_invariant and call.query_starts is not None:
        num_rows = sys.maxsize
    if backend != "hopper":
        is_wide = _head_size(call) > LARGEST_HEAD
        return wide_ampere_tiles(call.pages, target) if is_wide else _ampere_tiles(call, num_rows, target)
    if _suits_wide_kernel(call.pages):
        return _fitting(map(wide.Tiles, _WIDE_BLOCKS), wide.scratch, call.pages, SHARED_MEMORY)
    return _hopper_tiles(call, num_rows)


def kernel_for(call: Call, tiles: Any, backend: str, target: Target) -> Choice:
    count = _INTERPRETED_MULTIPROCESSORS if target.compute_capability is None else target.multiprocessors
    return (_for_hopper if backend == "hopper" else _for_ampere)(call, tiles, count)


def _for_hopper(call: Call, tiles: Any, multiprocessors: int) -> Choice:
    family: Any = wide if _suits_wide_kernel(call.pages) else hopper
    name = "flash_paged_wide" if family is wide else "flash_paged"
    scratch = family.scratch(tiles, call.pages, call.query.dtype)
    return Choice(name, family.Kernel, tiles, scratch, tiles.warpgroups + 1, multiprocessors, True)


def _for_ampere(call: Call, tiles: Any, multiprocessors: int) -> Choice:
    pages, dtype, is_wide = call.pages, call.query.dtype, _head_size(call) > LARGEST_HEAD
    at_once = multiprocessors * (1 if is_wide else 2 // tiles.warpgroups)
    if pages.head_sizes[1] > LARGEST_HEAD:
        scratch = ampere.wide_scratch(tiles, pages, dtype)
        return Choice("flash_paged_wide_mma", ampere.WideKernel, tiles, scratch, 2, at_once, False)
    scratch = ampere.scratch(tiles, pages, dtype)
    return Choice("flash_paged_mma", ampere.Kernel, tiles, scratch, tiles.warpgroups, at_once, False)


def _suits_wide_kernel(pages: Pages) -> bool:
    """It divides the values between two warpgroups, and keeps a latent cache's only once."""
    (head_size, value_size), is_latent = pages.head_sizes, pages.latent_size is not None
    return value_size > (PANEL if is_latent and head_size > LARGEST_HEAD else LARGEST_HEAD)


def wide_ampere_tiles(pages: Pages, target: Target) -> list[ampere_tiles.ForwardTiles]:
    """There are none if the GPU has too little shared memory."""
    options = (ampere_tiles.ForwardTiles(TILE_ROWS, size, 1) for size in _WIDE_BLOCKS)
    return _fitting(options, ampere.scratch, pages, table_for(target).shared_memory)


def _fitting[T](options: Iterable[T], scratch: Callable[..., Any], pages: Pages, limit: int) -> list[T]:
    return [x for x in options if shared_bytes(scratch(x, pages, jnp.bfloat16)) <= limit]


def _head_size(call: Call) -> int:
    return round_up(max(call.pages.head_sizes), PANEL)


def _hopper_tiles(call: Call, num_rows: int) -> list[ForwardTiles]:
    """A third stage keeps enough small blocks in flight, and gives FP8 a step in which to be widened."""
    shapes, is_fp8 = _hopper_shapes(call, num_rows), call.pages.keys.dtype.itemsize == 1
    stages = (3, 2) if is_fp8 or _head_size(call) == PANEL or shapes[0] == _READING else (2, 3)
    options = (
        x._replace(stages=n, query_stages=queries) for x in shapes for n in stages for queries in (2, 1)
    )
    return _fitting(options, hopper.scratch, call.pages, SHARED_MEMORY)


def _hopper_shapes(call: Call, num_rows: int) -> list[ForwardTiles]:
    """The best first."""
    size, kind, is_fp8 = _head_size(call), call.rules.kind, call.pages.keys.dtype.itemsize == 1
    heights = [TILE_ROWS] if num_rows <= TILE_ROWS else [2 * TILE_ROWS, TILE_ROWS]
    usual = [ForwardTiles(q, kv) for q in heights for kv in ((128, 96) if size <= 128 else _WIDE_BLOCKS[:2])]
    if size == 128 and num_rows > TILE_ROWS and kind is Kind.READING:
        return [_READING, *usual]
    if size <= 128 and num_rows > 2 * _TALL.block_q and kind is Kind.PLAIN:
        return [_TALL, *usual] if is_fp8 else [*usual, _TALL]
    return usual


def _ampere_tiles(call: Call, num_rows: int, target: Target) -> list[ampere_tiles.ForwardTiles]:
    table, size = table_for(target), _head_size(call)
    tall = table.rows[size, call.rules.kind is not Kind.PLAIN].forward
    low = ampere_tiles.ForwardTiles(TILE_ROWS, 64 if size <= 128 else 32, 1, stages=2)
    shapes = [tall, low] if num_rows > TILE_ROWS else [low]
    others = (x._replace(block_kv=kv, stages=n) for x in shapes for kv in (32, 64) for n in (1, 2))
    return [shapes[0], *_fitting(others, ampere.scratch, call.pages, table.shared_memory)]
