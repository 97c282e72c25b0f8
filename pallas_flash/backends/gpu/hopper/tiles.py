"""What can be tuned in the Hopper kernels."""

from typing import NamedTuple

from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS

# How much of the 50 MB L2 cache the heads that are worked on together may fill.
CACHE_BYTES = 24 << 20


class ForwardTiles(NamedTuple):
    block_q: int
    block_kv: int
    stages: int = 2
    query_stages: int = 2  # With two, a tile's queries arrive while the tile before is being computed.
    overlap: bool = True  # Whether a warpgroup's softmax overlaps its own `P V`, which takes more registers.
    software_exp2: float = 0.0
    heads: int = 1  # Of one group, whose tiles of queries share each block of keys.
    parts: int = 1  # Into how many jobs a tile's keys are split.
    follows_window: bool = False  # Whether blocks of keys start where a tile's window does.
    stages_operand: bool = False  # Whether a bias arrives in shared memory with the keys.

    @property
    def warpgroups(self) -> int:
        return self.heads * self.block_q // TILE_ROWS


class BackwardTiles(NamedTuple):
    block_q: int
    block_kv: int
    stages: int = 2
    key_stages: int = 1  # With two, a tile's keys arrive while the tile before is being computed.
    staged: bool = True  # Whether dQ is added by way of shared memory, which does not hold up the warpgroup.
    exchange_stages: int = 2  # Of dS. One takes a barrier more.
    third_warpgroup: bool = False  # Whether dQ has a warpgroup of its own.
    resident: bool = (
        False  # Whether keys and values stay in registers, which spares shared memory's bandwidth.
    )
    turns: bool = False  # Whether the warpgroups that own keys take turns at the exponentials.
    relay: bool = False  # Whether the kernel begins and rounds dQ itself.
    recycles: bool = False  # Whether spare warps do so instead, for whole heads.
    whole_heads: bool = False  # Whether one block takes all of a head's tiles, and so a relay waits for none.
    stages_operand: bool = False  # Whether a bias arrives with the queries, in the place of its dS.
    two_pass: bool = False  # Whether dS goes to a workspace, from which another kernel computes dQ.

    @property
    def shares_keys(self) -> bool:
        """Whether both warpgroups work on the same 64 keys."""
        return self.block_kv == TILE_ROWS
