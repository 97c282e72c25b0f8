"""The tables of tile sizes for Hopper, and which of their rows a call meets.

The plain rows for long sequences were timed against their neighbours on an H100 or an H200.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from pallas_flash.backends.gpu.common import staging
from pallas_flash.backends.gpu.common.limits import Fitting
from pallas_flash.backends.gpu.common.user_functions import distances
from pallas_flash.backends.gpu.hopper.tiles import BackwardTiles, ForwardTiles
from pallas_flash.core.numerics.fp8 import BLOCK
from pallas_flash.core.pages import PagedProblem
from pallas_flash.core.problem import Kind, Problem

_NARROW_WINDOW = 257  # In keys.


class Row[Tiles](NamedTuple):
    """The first row whose conditions a call meets gives its tiles. All dtypes are 16 bits wide by then."""

    head_size: int  # At most this, for keys and values alike.
    tiles: Tiles
    kinds: Collection[Kind] = tuple(Kind)
    length: int = 0  # A query sees at least this many keys, on average.
    banded: bool = False  # Only for calls that are causal or have a wide window.
    biased: bool = False  # Only for calls with one feature, a bias in shared memory or by the distance.
    grid: bool = False  # Only for a mask over the pixels of an image.

    def is_long_enough(self, problem: Problem) -> bool:
        return problem.rules.band.typical_keys >= self.length


PLAIN, LIGHT = [Kind.PLAIN], [Kind.PLAIN, Kind.ARITHMETIC]

# More warpgroups hide more of the softmax, but leave each fewer registers and waste more on the diagonal.
FORWARD = [
    Row(64, ForwardTiles(256, 96, stages=3, overlap=False), PLAIN, length=1024),
    Row(64, ForwardTiles(256, 64, stages=3, overlap=False), PLAIN, banded=True),
    Row(64, ForwardTiles(256, 96, stages=3, overlap=False), PLAIN),
    Row(64, ForwardTiles(256, 64, stages=3, overlap=False), biased=True),
    Row(64, ForwardTiles(192, 128, overlap=False), biased=True),
    Row(64, ForwardTiles(192, 96, stages=3), LIGHT),
    Row(64, ForwardTiles(128, 64, stages=4), grid=True),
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
    Row(64, _APART, banded=True),
    Row(64, BackwardTiles(128, 128, key_stages=2, staged=False), PLAIN),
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


def matches[Tiles](table: list[Row[Tiles]], fitting: Fitting) -> Iterator[Row[Tiles]]:
    rules, size = fitting.problem.rules, max(fitting.sizes)
    has_one_feature = len(rules.features) == 1 and not rules.masks and rules.dropout is None
    is_biased = has_one_feature and staging.find(fitting.problem) is not None
    is_biased |= has_one_feature and table is FORWARD and distances.is_bias(rules.features[0])
    is_banded = rules.band.has_edge and not follows_window(fitting.problem)
    for row in table:
        is_met = (is_banded or not row.banded) and (is_biased or not row.biased)
        is_met &= any(mask.is_grid for mask in rules.masks) or not row.grid
        if size <= row.head_size and rules.kind in row.kinds and is_met:
            yield row


def follows_window(problem: Problem) -> bool:
    """Lists of blocks, pages and FP8's scales all need blocks in fixed places."""
    rules, band = problem.rules, problem.rules.band
    is_narrow = band.left is not None and band.right is not None and band.typical_keys <= _NARROW_WINDOW
    is_fixed = bool(rules.masks) or rules.quantization is not None or isinstance(problem, PagedProblem)
    return is_narrow and not is_fixed
