"""The pages that lie wholly behind a window. No query sees them, so a table need not name any."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.cache.caches import Cache, PagedKVCache
from pallas_flash.core import checks
from pallas_flash.sharding import caches


def reach(local_window_size: Any) -> int | None:
    """How many tokens before its own a query can see. None for all of them."""
    left, _ = checks.check_window(local_window_size)
    return None if left is None or left >= checks.POSITION_LIMIT else max(left, 0)


def fill_gaps_behind[C: Cache](
    cache: C, local_window_size: Any, counts: Array | None, num_tokens: int, *, appends: bool
) -> C:
    """The cache as one call reads it: every entry of its table that is behind the window names page 0.

    A sequence has room up to its first missing page, which the decode kernel may search for itself. Filling
    the gaps keeps them from counting as an overflow, and the window hides whatever page 0 holds.
    """
    if not isinstance(cache, PagedKVCache) or (window := reach(local_window_size)) is None:
        return cache
    cached_queries = 0 if appends else num_tokens if counts is None else counts
    fill = functools.partial(_filled, page_size=cache.key_pages.shape[1], window=window)
    table = caches.on_any_mesh(fill, cache.page_table, cache.page_table, cache.lengths, cached_queries)
    return cache.replace(page_table=table)  # type: ignore[return-value]


@functools.partial(jax.jit, static_argnames=("page_size", "window"))
def _filled(table: Array, lengths: Array, cached_queries: Array | int, page_size: int, window: int) -> Array:
    first_query = checks.saturated(lengths) - jnp.asarray(cached_queries, jnp.int32)
    ends = page_size * (lax.broadcasted_iota(jnp.int32, table.shape, 1) + 1)
    return jnp.where(ends <= (first_query - window)[:, None], 0, checks.saturated(table))
