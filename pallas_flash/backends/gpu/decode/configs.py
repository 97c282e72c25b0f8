"""Tile sizes of the decode kernel and the split of its keys, from what fits a multiprocessor."""

from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.decode.kernel import Call, Tiles, scratch
from pallas_flash.backends.gpu.decode.split import EvenSplit, FixedSplit, Split
from pallas_flash.backends.gpu.decode.warps import Packing
from pallas_flash.backends.gpu.ptx.launch import shared_bytes
from pallas_flash.core.config import Target
from pallas_flash.core.pages import PAGE_UNIT, Pages
from pallas_flash.core.problem import Kind

SHARED_MEMORY = 99 * 1024  # For one block. Every GPU since Ampere has this much.
STAGES = 2
BLOCKS_PER_MULTIPROCESSOR = 2
SLOT_BYTES = 4096  # What a warp copies at once.
FIXED_PART = 1024  # Keys in a part of a batch-invariant call, for each tile of queries.

_LONG = 2048  # Keys, beside which starting and finishing a sequence take little time.
_FEW_PARTS = 4  # For one block. Its copies pause between them.
_FEW_STEPS = 16  # For one block.
_SPARE_WORKERS = 16  # One in so many. The others still keep the memory busy.
_RESERVED = 1024  # By CUDA, for each block.
_PER_MULTIPROCESSOR = {(8, 0): 164 * 1024, (9, 0): 228 * 1024, (10, 0): 228 * 1024, (10, 3): 228 * 1024}


def _available(target: Target) -> int:
    return _PER_MULTIPROCESSOR.get(target.compute_capability or (0, 0), SHARED_MEMORY + _RESERVED)


def converts_fp8(target: Target) -> bool:
    return (target.compute_capability or (0, 0)) >= (8, 9)


def choices(pages: Pages, target: Target) -> list[Tiles]:
    """The built-in choice first."""
    row_bytes = max(pages.head_sizes) * pages.keys.dtype.itemsize
    sizes = (2 * PAGE_UNIT, PAGE_UNIT) if 2 * PAGE_UNIT * row_bytes <= SLOT_BYTES else (PAGE_UNIT,)
    options = (Tiles(size, n, converts_fp8(target)) for size in sizes for n in (STAGES, 1, STAGES + 1))
    limit = max(SHARED_MEMORY, _available(target) // BLOCKS_PER_MULTIPROCESSOR - _RESERVED)
    return [tiles for tiles in options if shared_bytes(scratch(tiles, pages)) <= limit]


def choose_split(call: Call, packing: Packing, tiles: Tiles, target: Target, batch_invariant: bool) -> Split:
    sequences, pages = call.num_sequences, call.pages
    steps = pl.cdiv(pages.capacity, tiles.block_kv)
    if batch_invariant:
        size = FIXED_PART // tiles.block_kv * packing.num_tiles
        return FixedSplit(sequences, size, pl.cdiv(steps, size))
    blocks = pages.num_heads * packing.num_tiles  # Of a worker.
    fills_gpu = 10 * (target.multiprocessors % blocks) <= target.multiprocessors
    has_few_parts = sequences * blocks <= _FEW_PARTS * target.multiprocessors
    is_brief = sequences * steps * blocks <= _FEW_STEPS * target.multiprocessors
    # A second block hides the page table's latency, but a brief call loses more by merging twice the parts.
    needs_one = _only_streams(call, packing, tiles) and (pages.table is None or is_brief)
    wanted = 1 if fills_gpu and has_few_parts and needs_one else BLOCKS_PER_MULTIPROCESSOR
    resident = min(_available(target) // (shared_bytes(scratch(tiles, pages)) + _RESERVED), wanted)
    workers = min(max(resident * target.multiprocessors // blocks, 1), sequences * steps)
    # Over pages, leaving blocks out was measured to cost more than merging does.
    may_stay_whole = call.has_rows_of_heads and pages.table is None
    return EvenSplit(sequences, _aligned(workers, sequences) if may_stay_whole else workers)


def _aligned(workers: int, sequences: int) -> int:
    """A few workers fewer, if equally long sequences then stay whole and need no merging."""
    fewer = range(workers, workers - workers // _SPARE_WORKERS - 1, -1)
    return next((n for n in fewer if sequences % n == 0), workers)


def _only_streams(call: Call, packing: Packing, tiles: Tiles) -> bool:
    """Whether one block on each multiprocessor keeps the memory busy. More copies in flight then slow it.

    A second block hides what else there is to wait for: widening FP8, features, short sequences.
    """
    keys, rules = call.pages.keys, call.rules
    slot_bytes = tiles.keys_per_warp * keys.shape[-1] * keys.dtype.itemsize
    fills_slots = tiles.stages >= STAGES and slot_bytes >= SLOT_BYTES
    is_light = rules.kind is Kind.PLAIN and packing.num_tiles == 1 and rules.band.typical_keys >= _LONG
    return keys.dtype.itemsize == 2 and fills_slots and is_light
