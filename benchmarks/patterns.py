"""The sparse patterns of real models, each a `mask_mod` that scales with the length.

`visible` takes the arrays of NumPy, JAX and PyTorch alike, so all contenders and references share it.
"""

import math
from typing import Any

import numpy as np


class Pattern:
    """Causal attention, unless a subclass says otherwise."""

    def __init__(self, length: int, heads: int) -> None:
        self.length, self.heads = length, heads

    def table(self) -> np.ndarray | None:
        """The array that `visible` reads."""
        return None

    def visible(self, table: Any, head: Any, query: Any, key: Any) -> Any:
        return key <= query

    def pairs(self) -> int:
        """The visible ones of one head."""
        return self.length * (self.length + 1) // 2

    def _part(self, count: int) -> int:
        if self.length % count:
            raise ValueError(f"this pattern needs a length that is a multiple of {count}, got {self.length}")
        return self.length // count


class Video(Pattern):
    """Tokens lie tile by tile, and a tile sees its 3 × 3 × 3 nearest ones."""

    TILES = (6, 6, 8)  # In time, height and width.

    def __init__(self, length: int, heads: int) -> None:
        super().__init__(length, heads)
        self.tile = self._part(math.prod(self.TILES))

    def table(self) -> np.ndarray:
        places = np.indices(self.TILES).reshape(len(self.TILES), -1)
        near = [_is_near(x[:, None], x, size, 1) for x, size in zip(places, self.TILES, strict=True)]
        return np.logical_and.reduce(near)

    def visible(self, table: Any, head: Any, query: Any, key: Any) -> Any:
        return table[query // self.tile, key // self.tile]

    def pairs(self) -> int:
        return self.length * 27 * self.tile


class RandomBlocks(Pattern):
    """Causal. Each block of queries of each head sees its own block, and a few random earlier ones."""

    EARLIER = 15

    def __init__(self, length: int, heads: int) -> None:
        super().__init__(length, heads)
        self.count = max(length // 128, 512)
        self.block = self._part(self.count)

    def indices(self) -> np.ndarray:
        """`[heads, blocks, 16]`. The first rows see all earlier blocks, and repeat their own."""
        own = np.arange(self.count)[:, None]
        lots = np.random.default_rng(0).random((self.heads, self.count, self.EARLIER))
        earlier = np.sort(lots * np.maximum(own - self.EARLIER + 1, 0)).astype(int) + np.arange(self.EARLIER)
        return np.minimum(np.pad(earlier, [(0, 0), (0, 0), (0, 1)], constant_values=self.count), own)

    def table(self) -> np.ndarray:
        table = np.zeros((self.heads, self.count, self.count), bool)
        np.put_along_axis(table, self.indices(), True, axis=-1)
        return table

    def visible(self, table: Any, head: Any, query: Any, key: Any) -> Any:
        return table[head, query // self.block, key // self.block] & (key <= query)

    def pairs(self) -> int:
        whole = sum(min(row, self.EARLIER) for row in range(self.count))
        return whole * self.block**2 + self.length * (self.block + 1) // 2


class Image(Pattern):
    """Pixels in raster order. Each sees the 13 × 13 nearest ones."""

    RADIUS = 6

    def __init__(self, length: int, heads: int) -> None:
        super().__init__(length, heads)
        self.width = max(2 ** (length.bit_length() // 2), 16)
        self.height = 16 * self._part(16 * self.width)

    def place(self, token: Any) -> tuple[Any, Any]:
        """Its row and its column."""
        return token // self.width, token % self.width

    def visible(self, table: Any, head: Any, query: Any, key: Any) -> Any:
        (row, column), (key_row, key_column) = self.place(query), self.place(key)
        is_in_rows = _is_near(row, key_row, self.height, self.RADIUS)
        return is_in_rows & _is_near(column, key_column, self.width, self.RADIUS)

    def pairs(self) -> int:
        return self.length * (2 * self.RADIUS + 1) ** 2


class TiledImage(Image):
    """The same, with the pixels in tiles of 8 × 8."""

    def place(self, token: Any) -> tuple[Any, Any]:
        tile, across = token // 64, self.width // 8
        return 8 * (tile // across) + token // 8 % 8, 8 * (tile % across) + token % 8


PATTERNS = {"causal": Pattern, "video": Video, "blocks": RandomBlocks, "image": Image, "tiles": TiledImage}


def _is_near(own: Any, other: Any, size: int, radius: int) -> Any:
    """At an edge the neighbourhood moves inward, and keeps its size."""
    return abs(own.clip(radius, size - 1 - radius) - other) <= radius
