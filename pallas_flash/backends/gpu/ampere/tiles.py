"""What can be tuned in the Ampere kernels."""

from typing import NamedTuple

from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS


class ForwardTiles(NamedTuple):
    block_q: int
    block_kv: int
    warpgroups: int
    stages: int = 1  # Blocks of keys, and as many of values, that shared memory holds.
    cache_bytes: int = 16 << 20  # How much of the L2 cache the heads that are worked on together may fill.
    parts: int = 1  # Into how many jobs a tile's keys are split.

    @property
    def tiles_each(self) -> int:
        """How many tiles of 64 queries a warpgroup has. They share each load of keys and values."""
        return self.block_q // TILE_ROWS // self.warpgroups


class BackwardTiles(NamedTuple):
    block_q: int
    block_kv: int
    warpgroups: int
    stages: int = 2  # Blocks of queries and of dO that shared memory holds.
    cache_bytes: int = 16 << 20
    two_pass: bool = False  # Whether dS and P go to a workspace, for other kernels to multiply.

    @property
    def shares_keys(self) -> bool:
        """Whether two warpgroups work on the same 64 keys."""
        return self.block_kv < self.warpgroups * TILE_ROWS

    @property
    def tiles_each(self) -> int:
        """How many tiles of 64 keys a warpgroup has."""
        return max(self.block_kv // TILE_ROWS // self.warpgroups, 1)
