"""`tree_mask`: which of its sequence's new tokens a query sees. It hides none of the older ones."""

import contextlib
import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.features.functions import UserFunction, trace_function
from pallas_flash.core.features.masks import Mask, verdict
from pallas_flash.core.operands import Capture, Shape, pytree
from pallas_flash.core.tile import Index, Tile

_WORD = 32


@pytree
class TreeMask(Mask):
    look_up: UserFunction  # From a row of the mask, and a key's place among the new tokens.
    first_new: Array  # An operand: the position of each sequence's first query.
    first_row: Array | None  # An operand, where sequences are packed into one mask.
    argument = "tree_mask"

    @classmethod
    def of(cls, mask: Array, first_new: Array, first_row: Array | None) -> "TreeMask":
        """`mask` is boolean, `[B or 1, rows, width]`."""
        words, width = _as_words(~mask), mask.shape[-1]
        # With one word for a row, a kernel loads that once instead of once for each score.
        words = words[..., 0] if width <= _WORD else words
        placeholder = jnp.zeros(words.shape[1:], jnp.int32)

        def is_seen(row: Array, place: Array) -> Array:
            if width <= _WORD:  # A shift by a negative place, or one past the word, leaves no bit.
                return lax.shift_right_logical(placeholder[row], place) & 1 == 0
            is_hidden = (placeholder[row, place >> 5] >> (place & _WORD - 1)) & 1 == 1
            return (place < 0) | (place >= width) | ~is_hidden

        scalars = [jnp.int32] * 2
        function = trace_function(cls.argument, is_seen, scalars, jnp.bool_, 1, contextlib.nullcontext)
        return cls(dataclasses.replace(function, captures=(Capture(words),)), first_new, first_row)

    def visible(self, tile: Tile) -> Array:
        queries, keys = tile.positions()
        rows = queries.indices() if self.first_row is None else self.first_row + queries.indices()
        return tile.call(self.look_up, rows, keys.indices() - self.first_new)

    def may_hide(self, key_stop: Index) -> Array:
        return key_stop > self.first_new

    def verdicts(self, shape: Shape, block: tuple[int, int]) -> Array:
        stops = block[1] + jnp.arange(0, shape[-1], block[1], dtype=jnp.int32)
        return verdict(some=jnp.bool_(True), every=~self.may_hide(stops[None, None, None]))


def depths(mask: Array, steps: Array) -> Array:
    """How many earlier new tokens each query sees, for queries that are so many `steps` after the first."""
    is_earlier = lax.broadcasted_iota(jnp.int32, (1, 1, mask.shape[-1]), 2) < steps[..., None]
    return steps - (is_earlier & ~mask).sum(-1, dtype=jnp.int32)


def _as_words(mask: Array) -> Array:
    """Column j is bit `j % 32` of word `j // 32`."""
    padded = jnp.pad(mask, [(0, 0), (0, 0), (0, -mask.shape[-1] % _WORD)])
    bits = padded.reshape(*mask.shape[:2], padded.shape[-1] // _WORD, _WORD).astype(jnp.int32)
    return (bits << jnp.arange(_WORD, dtype=jnp.int32)[None, None, None]).sum(-1, dtype=jnp.int32)
