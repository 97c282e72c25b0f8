"""The blocks that one tile meets, from the last to the first."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.core.plan import BlockLists
from pallas_flash.core.tile import Index


@dataclasses.dataclass(frozen=True)
class Walk:
    """Over the span that the band allows or, where other masks hide blocks too, over a list."""

    count: Array
    last: Array  # A block, or a place in the list.
    entries: Any
    tile: Index
    is_reversed: bool = False

    @classmethod
    def over(cls, span: tuple[Array, Array], block: int, lists: BlockLists | None, tile: Index) -> "Walk":
        if lists is not None:
            count = entry_of(lists.counts, tile, 0)
            last = jnp.maximum(count - 1, 0)
            return cls(
                count,
                last if lists.starts is None else entry_of(lists.starts, tile, 0) + last,
                lists.entries,
                tile,
            )
        start, stop = span
        last = divide(jnp.maximum(stop - 1, 0), block)[0]
        return cls(jnp.where(start < stop, last + 1 - divide(start, block)[0], 0), last, None, tile)

    def part(self, number: Index, parts: int) -> "Walk":
        """One of `parts` stretches, whose lengths differ by at most one."""
        if parts == 1:
            return self
        start, stop = (divide(self.count * n, parts)[0] for n in (number, number + 1))
        return dataclasses.replace(self, count=stop - start, last=self.last - start)

    def reversed(self) -> "Walk":
        return dataclasses.replace(self, is_reversed=not self.is_reversed)

    def step(self, number: Index) -> tuple[Array, Array | bool]:
        """The block, and whether the list marks it as partial. Step 0 is safe even if there is none."""
        place = self.last - (jnp.maximum(self.count - 1, 0) - number if self.is_reversed else number)
        if self.entries is None:
            return place, False
        entry = entry_of(self.entries, self.tile, place)
        return entry >> 1, (entry & 1) == 1


def entry_of(operand: Plane | Array, row: Index, column: Index) -> Array:
    if not isinstance(operand, Plane):
        return operand
    return operand.take(*(i if n > 1 else 0 for i, n in zip((row, column), operand.shape, strict=True)))
