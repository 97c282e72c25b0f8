"""What a mask that depends on data is: a predicate for each score, and a verdict for each block."""

import abc
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.core.features.feature import Feature
from pallas_flash.core.operands import Shape
from pallas_flash.core.tile import Index, Tile

EMPTY, PARTIAL, FULL = 0, 1, 2
NO_BLOCK = 2**31 - 1  # In a list of blocks.


class Mask(Feature, abc.ABC):
    @property
    def is_local(self) -> bool:
        """Whether a query usually sees few keys, however long the sequence."""
        return self.is_grid

    @property
    def is_grid(self) -> bool:
        """Whether it takes tokens for the pixels of an image. Most visible blocks are then partial."""
        return False

    def on(self, tile: Tile) -> Array:
        """Which of a tile's scores attend."""
        return tile.read(self).visible(tile)

    def visible(self, tile: Tile) -> Array:
        """The same, once the mask's operands have been read on `tile`. A mask has this or its own `on`."""
        raise NotImplementedError

    @abc.abstractmethod
    def verdicts(self, shape: Shape, block: tuple[int, int]) -> Array:
        """EMPTY, PARTIAL or FULL for each block of the scores, as an operand. PARTIAL is always safe."""

    def candidates(self, shape: Shape, block: tuple[int, int]) -> tuple[Array, Array] | None:
        """For each block of queries a few blocks of keys and their verdicts, if all others are empty."""
        return None

    def may_hide(self, key_stop: Index) -> Array | bool:
        """Whether it may hide any key before this one. Kernels that have no verdicts ask. True is safe."""
        return True


def verdict(some: Array, every: Array) -> Array:
    return jnp.where(every, FULL, jnp.where(some, PARTIAL, EMPTY)).astype(jnp.int32)


def classify(visible: Array, block: tuple[int, int]) -> Array:
    every, some = extremes(visible, block)
    return verdict(some, every)


def extremes(operand: Array, block: tuple[int, int]) -> tuple[Array, Array]:
    """The least and the greatest value in each block."""
    *leading, rows, columns = operand.shape
    height, width = min(block[0], rows), min(block[1], columns)
    padding = [(0, 0)] * len(leading) + [(0, -rows % height), (0, -columns % width)]
    padded = jnp.pad(operand, padding, mode="edge")
    blocks = padded.reshape(*leading, -1, height, padded.shape[-1] // width, width)
    return blocks.min((-3, -1)), blocks.max((-3, -1))


def tally(blocks: Array, num_blocks: int) -> Array:
    """How often each list, along the last axis, names each block."""
    count = lambda one: jnp.zeros(num_blocks, jnp.int32).at[one].add(1, mode="drop")
    return functools.reduce(lambda f, _: jax.vmap(f), range(blocks.ndim - 1), count)(blocks)


def count_below(
    take: Callable[[Array], Array], most: int, value: Array, length: Index | None = None
) -> Array:
    """A binary search without branches, in an ascending list of `length` entries, or else of `most`."""
    found, length = jnp.int32(0), most if length is None else length
    for bit in reversed(range(most.bit_length())):
        further = found + (1 << bit)
        is_below = (further <= length) & (take(jnp.minimum(further, most) - 1) < value)
        found = jnp.where(is_below, further, found)
    return found
