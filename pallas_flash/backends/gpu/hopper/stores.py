"""How a warpgroup's finished tiles leave for global memory."""

from collections.abc import Sequence

from jax import Array

from pallas_flash.backends.gpu.ptx import copies, cp_async
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.shared import PANEL, Matrix


def store_tiles(tiles: Sequence[Array], through: Sequence[Matrix], targets: Sequence[Tokens]) -> int:
    """Returns how many asynchronous copies it has started.

    A head of 72 or 96 straddles lines of the cache, which triples TMA's work. The threads then spare it the
    stores, so that it keeps up with the loads.
    """
    if all(_suits_tma(target.ref.shape[-1]) for target in targets):
        copies.store_tiles(tiles, through, targets)
        return len(tiles)
    for tile, matrix, target in zip(tiles, through, targets, strict=True):
        cp_async.store_tile(tile, matrix, target)
    return 0


def _suits_tma(size: int) -> bool:
    return size <= PANEL or size % PANEL == 0
