"""Which paged kernel runs a call, and with which tiles."""

import sys
from typing import Any, NamedTuple

from pallas_flash.backends.gpu.ampere import tiles as ampere_tiles
from pallas_flash.backends.gpu.ampere.configs import table_for
from pallas_flash.backends.gpu.common.fused import LARGEST_HEAD
from pallas_flash.backends.gpu.decode.kernel import Call
from pallas_flash.backends.gpu.hopper.configs import SHARED_MEMORY
from pallas_flash.backends.gpu.hopper.tiles import ForwardTiles
from pallas_flash.backends.gpu.paged import ampere, hopper, latent
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.launch import shared_bytes
from pallas_flash.backends.gpu.ptx.shared import PANEL, round_up
from pallas_flash.core.config import Target
from pallas_flash.core.problem import Kind

_INTERPRETED_MULTIPROCESSORS = 8  # Few, so that a small call has both whole and split tiles.
_HOPPER_BLOCK_KV = {64: 128, 128: 128, 192: 64, 256: 64}  # By head size.
# Widening a block of FP8 takes the same time however many rows then use it.
_TALL = ForwardTiles(192, 96, overlap=False)


class Choice(NamedTuple):
    name: str
    kernel: Any
    tiles: Any
    scratch: Any
    warpgroups: int  # To launch.
    at_once: int  # The jobs that the GPU runs side by side.
    is_persistent: bool  # Whether a block draws jobs from a counter, or has one.


def choose(call: Call, backend: str, target: Target, batch_invariant: bool = False) -> Choice:
    pages, dtype = call.pages, call.query.dtype
    count = _INTERPRETED_MULTIPROCESSORS if target.compute_capability is None else target.multiprocessors
    if max(pages.head_sizes) > LARGEST_HEAD:
        tiles: Any = latent.Tiles()
        scratch: Any = latent.scratch(tiles, pages, dtype)
        return Choice("flash_latent", latent.Kernel, tiles, scratch, tiles.warpgroups + 1, count, True)
    # The most that a sequence can have. With packed queries, that says something of the batch.
    num_rows = call.query.shape[1] * call.packing.group_size
    if batch_invariant and call.query_starts is not None:
        num_rows = sys.maxsize
    if backend == "hopper":
        tiles = _hopper_tiles(call, num_rows)
        scratch = hopper.scratch(tiles, pages, dtype)
        return Choice("flash_paged", hopper.Kernel, tiles, scratch, tiles.warpgroups + 1, count, True)
    tiles = _ampere_tiles(call, num_rows, target)
    scratch, at_once = ampere.scratch(tiles, pages, dtype), 2 // tiles.warpgroups * count
    return Choice("flash_paged_mma", ampere.Kernel, tiles, scratch, tiles.warpgroups, at_once, False)


def _head_size(call: Call) -> int:
    return round_up(max(call.pages.head_sizes), PANEL)


def _hopper_tiles(call: Call, num_rows: int) -> ForwardTiles:
    """A third stage keeps enough narrow keys in flight, and gives FP8 a step in which to be widened."""
    size, is_fp8 = _head_size(call), call.pages.keys.dtype.itemsize == 1
    tiles = ForwardTiles(TILE_ROWS if num_rows <= TILE_ROWS else 2 * TILE_ROWS, _HOPPER_BLOCK_KV[size])
    if is_fp8 and size <= 128 and num_rows > 2 * _TALL.block_q and call.rules.kind is Kind.PLAIN:
        tiles = _TALL
    depths = [(3, 2), (3, 1), (2, 2), (2, 1)] if is_fp8 or size == PANEL else [(2, 2), (2, 1)]
    options = (tiles._replace(stages=stages, query_stages=queries) for stages, queries in depths)
    fits = lambda tiles: shared_bytes(hopper.scratch(tiles, call.pages, call.query.dtype)) <= SHARED_MEMORY
    return next(filter(fits, options))


def _ampere_tiles(call: Call, num_rows: int, target: Target) -> ampere_tiles.ForwardTiles:
    tiles = table_for(target).rows[_head_size(call), call.rules.kind is not Kind.PLAIN].forward
    if num_rows > TILE_ROWS:
        return tiles
    return ampere_tiles.ForwardTiles(TILE_ROWS, 64 if _head_size(call) <= 128 else 32, 1, stages=2)
