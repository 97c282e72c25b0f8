"""Whether a cache takes a call's tokens, and where they then sit."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_flash.core.operands import pytree, static
from pallas_flash.core.problem import Rules


class Admission(NamedTuple):
    """A sequence that `failed` has no tokens at all."""

    start: Array  # The position of its first query.
    num_queries: Array
    length: Array  # With the new tokens.
    failed: Array


@pytree
class Request:
    """What a cache holds and what a call brings, as operands with a number for each sequence.

    Its methods are elementwise. So a kernel applies them to its own sequence, which saves a launch before it.
    """

    lengths: Array
    overflowed: Array
    counts: Array | None  # None if all tokens are real.
    room: Array | None  # The tokens before the first needed page that is missing. None for the capacity.
    shared_lengths: Array | None
    num_tokens: int = static()
    capacity: int = static()
    appends: bool = static()
    reach: int | None = static()  # How many tokens before its own a query can see. None for all of them.

    @property
    def first_needed(self) -> Array | None:
        """No query sees an earlier token, so the pages of those may be missing. It may be negative."""
        if self.reach is None:
            return None
        cached_queries = 0 if self.appends else self.num_tokens if self.counts is None else self.counts
        return self.lengths - cached_queries - self.reach

    def admit(self) -> Admission:
        before = self.lengths
        count = jnp.int32(self.num_tokens) if self.counts is None else self.counts
        length = before + count if self.appends else before
        failed = (count < 0) | (count > self.num_tokens) | (before < 0) | (length < before)
        failed |= self.overflowed | (length > (self.capacity if self.room is None else self.room))
        if self.appends and self.shared_lengths is not None:
            failed |= (count > 0) & (before < self.shared_lengths)
        start, count, length = (jnp.where(failed, 0, x) for x in (length - count, count, length))
        return Admission(start, count, length, failed)

    def place[R: Rules](self, rules: R) -> R:
        """Puts the queries after the tokens that are cached."""
        start, count, length, _ = self.admit()
        band = dataclasses.replace(rules.band, offset=start, query_lengths=count, key_lengths=length)
        return dataclasses.replace(rules, band=band)

    def poison(self) -> Array:
        """NaN for a sequence that failed, which its output must then be, and otherwise zero."""
        return jnp.where(self.admit().failed, jnp.float32(jnp.nan), jnp.float32(0))
