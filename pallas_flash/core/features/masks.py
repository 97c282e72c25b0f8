"""What a mask that depends on data is: a predicate for each score, and a verdict for each block."""

import abc
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from pallas_flash.core.features.feature import Feature
from pallas_flash.core.operands import Shape
from pallas_flash.core.tile import Index, Tile

EMPTY, PARTIAL, FULL = 0, 1, 2


class Mask(Feature, abc.ABC):
    is_local: ClassVar[bool] = False  # Whether a query usually sees few keys, however long the sequence.

    @abc.abstractmethod
    def visible(self, tile: Tile) -> Array:
        """Which scores attend. The mask's operands have been read on `tile`."""

    @abc.abstractmethod
    def verdicts(self, shape: Shape, block: tuple[int, int]) -> Array:
        """EMPTY, PARTIAL or FULL for each block of the scores, as an operand. PARTIAL is always safe."""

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
