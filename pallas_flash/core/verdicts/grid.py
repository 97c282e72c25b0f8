"""The blocks into which the scores of one head are cut."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_flash.core.operands import Shape

# Samples lie about this far apart, so that they meet every entry of a table of blocks that are no smaller.
_SAMPLE_SPACING, _MOST_SAMPLES = 64, 32


class Axis(NamedTuple):
    length: int
    block: int

    @property
    def num_blocks(self) -> int:
        return -(-self.length // self.block)

    @property
    def num_samples(self) -> int:
        return min(max(-(-self.block // _SAMPLE_SPACING), 2), _MOST_SAMPLES, self.block)

    def indices(self) -> Array:
        return jnp.arange(self.num_blocks, dtype=jnp.int32)

    def tokens(self, index: Array) -> Array:
        """Those of a block. Past the end, the last token repeats."""
        return jnp.minimum(index * self.block + jnp.arange(self.block, dtype=jnp.int32), self.length - 1)

    def samples(self, index: Array, least: int) -> Array:
        """A few of a block's tokens, the first and the last among them."""
        count = min(max(self.num_samples, least), _MOST_SAMPLES, self.block)
        offsets = np.linspace(0, self.block - 1, count).round().astype(np.int32)
        return jnp.minimum(index * self.block + offsets, self.length - 1)


class Grid(NamedTuple):
    queries: Axis
    keys: Axis

    @classmethod
    def of(cls, shape: Shape, block: tuple[int, int]) -> Self:
        return cls(*(Axis(length, min(size, length)) for length, size in zip(shape[-2:], block, strict=True)))

    @property
    def num_blocks(self) -> int:
        return self.queries.num_blocks * self.keys.num_blocks

    @property
    def pairs_per_block(self) -> int:
        return self.queries.block * self.keys.block

    @property
    def samples_per_block(self) -> int:
        return self.queries.num_samples * self.keys.num_samples
