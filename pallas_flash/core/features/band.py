"""The masks that follow from positions alone: causal, sliding window and lengths."""

import dataclasses
import functools
import operator

import jax.numpy as jnp
from jax import Array

from pallas_flash.core.operands import pytree, static
from pallas_flash.core.tile import Index, Tile


@pytree
class Band:
    """Query i sees key j if `-left <= j - (i + offset) <= right` and both are within their lengths.

    None stands for an open side, a zero offset or a full length. Which blocks a band touches is arithmetic,
    so kernels work it out as they go and need no table. Spans are half-open, and empty when `stop <= start`.
    """

    offset: Array | None
    query_lengths: Array | None
    key_lengths: Array | None
    left: int | None = static()
    right: int | None = static()
    num_queries: int = static()
    num_keys: int = static()
    # Where a side is traced, `left` or `right` is only what is known of it while tracing: it is no wider.
    traced_left: Array | None = None
    traced_right: Array | None = None
    is_bounded: bool = static(default=False)  # Whether the traced sides are known not to be negative either.

    @property
    def sides(self) -> tuple[Index | None, Index | None]:
        left = self.left if self.traced_left is None else self.traced_left
        return left, self.right if self.traced_right is None else self.traced_right

    @property
    def has_traced_side(self) -> bool:
        return self.traced_left is not None or self.traced_right is not None

    def bounded(self, width: int) -> "Band | None":
        """The band on the assumption that its traced sides share a window of this width, if they can."""
        known = [x for x in (self.left, self.right) if x is not None]
        if any(side is None for side in self.sides) or len(known) == 2 or sum(known) > width:
            return None
        each = (width - sum(known)) // (2 - len(known))
        left, right = (each if x is None else x for x in (self.left, self.right))
        return dataclasses.replace(self, left=left, right=right, is_bounded=True)

    def keeps_its_bounds(self) -> Array:
        """Whether that assumption holds, for all sequences."""
        pairs = (self.traced_left, self.left), (self.traced_right, self.right)
        holds = (((x >= 0) & (x <= most)).all() for x, most in pairs if x is not None and most is not None)
        return functools.reduce(operator.and_, holds)

    @property
    def query_limit(self) -> Index:
        return _within(self.query_lengths, self.num_queries)

    @property
    def key_limit(self) -> Index:
        return _within(self.key_lengths, self.num_keys)

    @property
    def is_open(self) -> bool:
        """Whether every query sees every key."""
        return all(x is None for x in (*self.sides, self.query_lengths, self.key_lengths))

    @property
    def has_edge(self) -> bool:
        return any(side is not None for side in self.sides)

    @property
    def shows_each_query_a_key(self) -> bool:
        """Whatever the values of its arrays."""
        may_be_negative = self.has_traced_side and not self.is_bounded
        if may_be_negative or any(x is not None for x in (self.offset, self.query_lengths, self.key_lengths)):
            return False
        least = self.left if self.traced_left is None else 0
        reaches_back = least is None or least >= max(self.num_queries - self.num_keys, 0)
        return reaches_back and (self.right or 0) >= 0

    @property
    def typical_keys(self) -> int:
        """Roughly how many keys a query sees, judging by what is known while tracing."""
        if self.left is not None and self.right is not None:
            return max(min(self.left + self.right + 1, self.num_keys), 0)
        hidden = min(self.num_queries, self.num_keys) // 2 if self.has_edge else 0
        return self.num_keys - hidden

    def is_padding(self) -> Array | bool:
        """Which queries lie past their lengths, `[*batch, 1, T]`."""
        if self.query_lengths is None:
            return False
        lengths = self.query_lengths[..., 0]
        positions = jnp.arange(self.num_queries, dtype=jnp.int32)
        return jnp.expand_dims(positions, range(lengths.ndim - 1)) >= lengths

    def overhangs(self, block_q: int, block_kv: int) -> tuple[bool, bool]:
        """Whether the last block reaches past the last query, and past the last key."""
        return self.num_queries % block_q != 0, self.num_keys % block_kv != 0

    def visible(self, tile: Tile, *, overhangs: tuple[bool, bool]) -> Array | None:
        """None if all is visible. `overhangs` says whether the tile may reach past the last query and key."""
        queries, keys = tile.positions()
        ahead, diagonal = keys.offsets - queries.offsets, queries.origin + self._shift - keys.origin
        conditions, (left, right) = [], self.sides
        if left is not None:
            conditions.append(ahead >= diagonal - left)
        if right is not None:
            conditions.append(ahead <= diagonal + right)
        if overhangs[0] or self.query_lengths is not None:
            conditions.append(queries.offsets < self.query_limit - queries.origin)
        if overhangs[1] or self.key_lengths is not None:
            conditions.append(keys.offsets < self.key_limit - keys.origin)
        return functools.reduce(operator.and_, conditions) if conditions else None

    def covers(self, query_start: Index, query_stop: Index, key_start: Index, key_stop: Index) -> Array:
        """Whether each of these queries sees each of these keys."""
        covered = jnp.logical_and(query_stop <= self.query_limit, key_stop <= self.key_limit)
        left, right = self.sides
        if left is not None:
            covered &= key_start >= self.first_common_key(query_stop)
        if right is not None:
            covered &= key_stop - 1 <= query_start + self._shift + right
        return covered

    def first_common_key(self, query_stop: Index) -> Index:
        """Any key before this one is too far left for some query before `query_stop`. It may be negative."""
        left, _ = self.sides
        return 0 if left is None else query_stop - 1 + self._shift - left

    def key_span(self, query_start: Index, query_stop: Index) -> tuple[Array, Array]:
        """The keys that any of these queries sees."""
        stop = jnp.minimum(query_stop, self.query_limit)
        return _reach(query_start + self._shift, stop + self._shift, *self.sides, self.key_limit)

    def query_span(self, key_start: Index, key_stop: Index) -> tuple[Array, Array]:
        """The queries that see any of these keys."""
        stop = jnp.minimum(key_stop, self.key_limit)
        return _reach(key_start - self._shift, stop - self._shift, *self.sides[::-1], self.query_limit)

    @property
    def _shift(self) -> Index:
        return 0 if self.offset is None else self.offset


def _within(lengths: Array | None, size: int) -> Index:
    return size if lengths is None else jnp.minimum(jnp.maximum(lengths, 0), size)


def _reach(
    start: Index, stop: Index, before: Index | None, after: Index | None, limit: Index
) -> tuple[Array, Array]:
    """Widens a span by `before` and `after`, and cuts it to `[0, limit)`."""
    first = jnp.int32(0) if before is None else jnp.maximum(start - before, 0)
    last = limit if after is None else jnp.maximum(jnp.minimum(stop + after, limit), 0)
    if isinstance(before, int) and isinstance(after, int):
        last = 0 if before + after < 0 else last
    elif before is not None and after is not None:
        last = jnp.where(before + after < 0, 0, last)
    return first, jnp.where(start < stop, jnp.int32(last), jnp.int32(0))
