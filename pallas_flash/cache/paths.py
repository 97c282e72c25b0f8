"""Keeping some of a cache's last tokens: the accepted path through a tree of guesses."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.cache import append
from pallas_flash.cache.caches import Cache, pages_of, with_tokens
from pallas_flash.cache.checks import check_cache
from pallas_flash.core import checks
from pallas_flash.core.pages import Places
from pallas_flash.sharding import caches


def keep[C: Cache](cache: C, accepted: Any, start: Any) -> C:
    check_cache(cache)
    batch = cache.lengths.shape
    mask = checks.as_array("accepted", accepted, jnp.bool_)
    if mask.shape[:-1] != batch or not mask.shape[-1]:
        raise ValueError(f"accepted must have shape [{batch[0]}, W], with W at least 1, got {mask.shape}")
    first = checks.per_sequence("start", start, batch, or_scalar=True)[:, 0, 0, 0]
    return _keep(cache, mask, first)


@jax.jit
def _keep[C: Cache](cache: C, accepted: Array, start: Array) -> C:
    return caches.on_any_mesh(_close_gaps, cache, cache, accepted, start)


def _close_gaps[C: Cache](cache: C, accepted: Array, start: Array) -> C:
    """A sequence overflows, and stays as it is, if a token would move into a shared or a missing page."""
    pages, lengths = pages_of(cache), checks.saturated(cache.lengths)
    start = jnp.minimum(jnp.maximum(start, 0), lengths)
    sources = start[:, None] + jnp.arange(accepted.shape[1], dtype=jnp.int32)[None]
    is_kept = accepted & (sources < lengths[:, None])
    targets = start[:, None] + jnp.cumsum(is_kept, axis=1, dtype=jnp.int32) - 1
    moves = (is_kept & (targets != sources)).any(1)
    # As if the tokens from `start` on were being appended.
    rewound = cache.replace(lengths=start)
    request = append.request(rewound, jnp.where(moves, lengths - start, 0), None, pages.capacity, True, 0)
    failed = cache.overflowed | (moves & request.admit().failed[:, 0, 0, 0])

    def read(pool: Array) -> Array:
        if pages.table is None:
            return jax.vmap(lambda row, at: row.at[at].get(mode="clip"))(pool, sources)
        return pool[pages.page_of(sources), sources % pages.page_size]

    places = Places(None, targets, is_kept & (targets != sources) & ~failed[:, None])
    pools = append.scatter(pages, jax.tree.map(read, pages.pools), places)
    kept = (start + is_kept.sum(1, dtype=jnp.int32)).astype(cache.lengths.dtype)
    fields = {"lengths": jnp.where(failed, cache.lengths, kept), "overflowed": failed}
    return with_tokens(cache, *pools).replace(**fields)  # type: ignore[return-value]
