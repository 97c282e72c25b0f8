"""Finding the room that each sequence has for its new tokens, and writing those in place."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.cache.caches import Cache, pages_of
from pallas_flash.core import checks
from pallas_flash.core.admission import Request
from pallas_flash.core.numerics.fp8 import E4M3
from pallas_flash.core.numerics.quantization import LARGEST
from pallas_flash.core.pages import CachedProblem, NewTokens, Pages, Places, Pools

# Writes keys and values, already in the pools' dtype, for the problem's real rows.
type Write = Callable[[CachedProblem, Pools], Pools]


def operand(per_sequence: Array) -> Array:
    """From `[B]`."""
    return (per_sequence if per_sequence.dtype == bool else checks.saturated(per_sequence))[
        :, None, None, None
    ]


def request(
    cache: Cache,
    counts: Array | None,
    failed: Array | None,
    num_tokens: int,
    appends: bool,
    reach: int | None,
) -> Request:
    """`failed` marks sequences whose `counts` cannot be right."""
    pages, shared = pages_of(cache), getattr(cache, "shared_lengths", None)
    capacity = min(pages.capacity, jnp.iinfo(cache.lengths.dtype).max)  # What the lengths can count.
    overflowed = cache.overflowed if failed is None else cache.overflowed | failed
    arrays = jax.tree.map(operand, (cache.lengths, overflowed, counts, None, shared))
    return with_room(Request(*arrays, num_tokens, capacity, appends, reach), pages)  # type: ignore[call-arg]


def with_room(request: Request, pages: Pages) -> Request:
    """A sequence can hold the tokens before the first missing page that it needs."""
    if pages.table is None:
        return request
    first = jnp.zeros_like(request.lengths) if request.first_needed is None else request.first_needed
    first, width = jnp.maximum(first[:, 0, 0, 0], 0) // pages.page_size, pages.table.shape[1]
    columns = lax.broadcasted_iota(jnp.int32, pages.table.shape, 1)
    is_missing = pages.clamp(pages.table) != pages.table
    if (starts := pages.table_starts) is None:
        is_gap = is_missing if request.reach is None else is_missing & (columns >= first[:, None])
        room = jnp.where(is_gap, columns * pages.page_size, request.capacity).min(1, initial=request.capacity)
    else:
        next_gaps = lax.cummin(jnp.where(is_missing, columns, width)[0], reverse=True)
        count = next_gaps.at[starts + first].get(mode="fill", fill_value=width) - starts
        room = jnp.where((starts >= 0) & (starts < width), count * pages.page_size, 0)
    return dataclasses.replace(request, room=operand(room))


def advance[C: Cache](cache: C, request: Request) -> C:
    """The cache with its lengths and flags after the step."""
    _, _, length, failed = (x[:, 0, 0, 0] for x in request.admit())
    lengths = jnp.where(failed, cache.lengths, length.astype(cache.lengths.dtype))
    return cache.replace(lengths=lengths, overflowed=failed)  # type: ignore[return-value]


def scatter(pages: Pages, tokens: Pools, places: Places) -> Pools:
    """Writes the real rows, in plain JAX."""
    key, value = tokens
    if pages.is_interleaved:
        assert value is not None
        tokens = jnp.stack([key, value], axis=3).reshape(*key.shape[:2], *pages.keys.shape[2:]), None
    # Padding goes to places past the end, which the scatter drops.
    steps = lax.broadcasted_iota(jnp.int32, key.shape[:2], 1)
    offsets = jnp.where(places.is_real, places.positions % pages.page_size, pages.page_size + steps)

    def into(pool: Array, new: Array) -> Array:
        if pages.table is None and places.sequences is None:  # This form needs no exchange between devices.
            return jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop"))(pool, offsets, new)
        page = pages.page_of(places.positions, places.sequences)
        return pool.at[page, offsets].set(new, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(into, pages.pools, tokens)


def appended(problem: CachedProblem, new: NewTokens, write: Write | None = None) -> CachedProblem:
    """With the new tokens in its pages, and its queries rotated. Without a kernel to `write`, XLA does."""
    pages, places = problem.pages, problem.places()
    query, key = (new.rotation.apply(x, places.positions) for x in (problem.query, new.key))
    value = None if new.value is None else _stored(new.value, new.value_scale, pages.keys.dtype)
    tokens = _stored(key, new.key_scale, pages.keys.dtype), value
    pools = scatter(pages, tokens, places) if write is None else write(problem, tokens)
    return dataclasses.replace(problem, query=query, pages=pages.with_pools(pools))


def _stored(x: Array, scale: Array | None, dtype: jnp.dtype) -> Array:
    if scale is not None:
        x = x.astype(checks.at_least_float32(x.dtype))
        x /= scale.astype(x.dtype).reshape(1, 1, -1, 1)
    if dtype == E4M3:  # It has no infinity. `to_e4m3`'s barrier would keep this out of the scatter's kernel.
        x = jnp.clip(x, -LARGEST, LARGEST)
    return x.astype(dtype)
