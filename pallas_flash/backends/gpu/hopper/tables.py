"""The tables of tile sizes for Hopper.

The plain rows for long sequences are the winners of `python -m pallas_flash tune` on an H100.
"""

from collections.abc import Collection
from typing import NamedTuple

from pallas_flash.backends.gpu.hopper.tiles import BackwardTiles, ForwardTiles
from pallas_flash.core.numerics.fp8 import BLOCK
from pallas_flash.core.problem import Kind


class Row[Tiles](NamedTuple):
    """The first row whose conditions a call meets gives its tiles. All dtypes are 16 bits wide by then."""

    head_size: int  # At most this, for keys and values alike.
    tiles: Tiles
    kinds: Collection[Kind] = tuple(Kind)
    length: int = 0  # A query sees at least this many keys, on average.
    banded: bool = False  # Only for calls that are causal or have a wide window.
    biased: bool = False  # Only for calls with one feature, whose operand arrives in shared memory.


PLAIN, LIGHT = [Kind.PLAIN], [Kind.PLAIN, Kind.ARITHMETIC]

# More warpgroups hide more of the softmax, but leave each fewer registers and waste more on the diagonal.
FORWARD = [
    Row(64, ForwardTiles(256, 96, stages=3, overlap=False), PLAIN, length=1024),
    Row(64, ForwardTiles(256, 64, stages=3, overlap=False), PLAIN, banded=True),
    Row(64, ForwardTiles(256, 96, stages=3, overlap=False), PLAIN),
    Row(64, ForwardTiles(256, 64, stages=3, overlap=False), biased=True),
    Row(64, ForwardTiles(192, 128, overlap=False), biased=True),
    Row(64, ForwardTiles(192, 96, stages=3), LIGHT),
    Row(64, ForwardTiles(128, 128, stages=3)),
    Row(128, ForwardTiles(192, 128, overlap=False), PLAIN, length=1280),
    Row(96, ForwardTiles(256, 64, overlap=False), PLAIN),
    Row(128, ForwardTiles(192, 80, stages=3), [Kind.ARITHMETIC], length=1024),
    Row(128, ForwardTiles(128, 128)),
    Row(192, ForwardTiles(128, 80)),
    Row(256, ForwardTiles(128, 64, query_stages=1)),
]
FP8_FORWARD = [
    Row(64, ForwardTiles(192, BLOCK, stages=4, overlap=False), PLAIN, length=1024),
    Row(64, ForwardTiles(128, BLOCK, stages=4, overlap=False)),
    Row(128, ForwardTiles(192, BLOCK, stages=3, overlap=False), PLAIN, length=2048),
    Row(128, ForwardTiles(128, BLOCK, stages=3, overlap=False)),
    Row(256, ForwardTiles(128, BLOCK, query_stages=1, overlap=False)),
]
_APART = BackwardTiles(
    64, 128, 4, key_stages=2, staged=False, third_warpgroup=True, resident=True, turns=True
)
BACKWARD = [
    Row(64, _APART._replace(block_q=96, stages=3, staged=True, resident=False), PLAIN, length=512),
    Row(64, _APART),
    Row(128, BackwardTiles(80, 128), PLAIN, length=2560),
    Row(128, BackwardTiles(64, 128)),
    Row(256, BackwardTiles(64, 64, staged=False)),
]
# For a relay between several tiles of keys. A third warpgroup keeps its waits from holding the others up.
RELAY_BACKWARD = [
    Row(32, _APART._replace(block_q=96, stages=3)),
    Row(64, _APART._replace(block_q=80, turns=False), PLAIN),
    Row(64, _APART),
    Row(96, _APART._replace(stages=2, exchange_stages=1, resident=False), PLAIN),
]
# For other relays, and for few queries. A job has few steps, so the next one's keys must arrive meanwhile.
BRIEF_BACKWARD = [
    Row(64, BackwardTiles(128, 128, key_stages=2, staged=False), PLAIN),
    Row(64, BackwardTiles(128, 128, key_stages=2, staged=False), biased=True),
    Row(64, BackwardTiles(96, 128, key_stages=2, staged=False)),
    Row(128, BackwardTiles(64, 128, key_stages=2, staged=False, exchange_stages=1)),
]
# Wherever dK and dV of 128 keys fit the registers, that halves the additions to dQ, which limit large heads.
LOPSIDED_BACKWARD, LOPSIDED_SIZES = BackwardTiles(32, 128), 192 + 128
