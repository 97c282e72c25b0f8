"""Checks of a cache, and of the arrays that come with it to a call."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_flash.cache.caches import (
    Cache,
    KVCache,
    PagedKVCache,
    check_dtype,
    check_latent,
    check_page_size,
    pages_of,
)
from pallas_flash.core import checks
from pallas_flash.core.operands import Shape
from pallas_flash.core.pages import Pages
from pallas_flash.transforms import symbolic


def check_cache(cache: Any) -> None:
    if not isinstance(cache, KVCache | PagedKVCache):
        raise TypeError(f"cache must be a KVCache or a PagedKVCache, got {type(cache).__name__}")
    is_paged = isinstance(cache, PagedKVCache)
    names = ("key_pages", "value_pages") if is_paged else ("keys", "values")
    keys = _field(cache, names[0], jnp.floating)
    values = _field(cache, names[1], jnp.floating) if cache.value_dim is None else keys
    if keys.ndim != 4 or 0 in keys.shape[1:]:
        axes = "pages, page_size" if is_paged else "batch, max_length"
        raise ValueError(f"cache.{names[0]} must have shape [{axes}, heads, head_size], got {keys.shape}")
    symbolic.check_sizes(**{f"cache.{names[0]}": keys, f"cache.{names[1]}": values})
    check_dtype(f"cache.{names[0]}'s dtype", keys.dtype)
    if (values.shape[:-1], values.dtype) != (keys.shape[:-1], keys.dtype) or not values.shape[-1]:
        raise ValueError(
            f"cache.{names[1]} must match cache.{names[0]}, {keys.dtype}{list(keys.shape)}, "
            f"in all but the last axis, got {values.dtype}{list(values.shape)}"
        )
    if cache.value_dim is not None:
        check_latent("cache.value_dim", cache.value_dim, keys.shape[-1], cache.value_scale)
        if getattr(cache, names[1]) is not None:
            raise ValueError(
                f"cache.{names[1]} must be None in a latent cache, which cache.value_dim makes it"
            )
    batch = _check_table(cache) if isinstance(cache, PagedKVCache) else keys.shape[:1]
    _field(cache, "lengths", jnp.integer, batch)
    _field(cache, "overflowed", jnp.bool_, batch)
    for name in ("key_scale", "value_scale"):
        if getattr(cache, name) is not None:
            _field(cache, name, jnp.floating, keys.shape[2:3])
    check_capacity("cache", pages_of(cache))


def check_capacity(name: str, pages: Pages) -> None:
    if pages.capacity >= checks.POSITION_LIMIT:
        raise ValueError(
            f"{name} must hold fewer than {checks.POSITION_LIMIT} tokens a sequence, got {pages.capacity}"
        )


def check_query(query: Any, cache: Cache) -> Array:
    query = checks.as_array("query", query, jnp.floating)
    if query.ndim == 3:
        return check_packed_query(query, pages_of(cache), cache.lengths.shape)
    return _check_query(query, pages_of(cache), cache.lengths.shape)


def check_packed_query(query: Any, pages: Pages, batch: Shape) -> Array:
    if symbolic.is_needed(batch):
        raise ValueError(f"Packed queries need a fixed number of sequences, got the symbolic size {batch[0]}")
    return _check_query(checks.as_array("query", query, jnp.floating), pages, ())


def _check_query(query: Array, pages: Pages, batch: Shape) -> Array:
    key_heads, (size, _) = pages.num_heads, pages.head_sizes
    symbolic.check_sizes(query=query)
    has_axes = query.ndim == len(batch) + 3
    if not has_axes or (query.shape[:-3], query.shape[-1]) != (batch, size) or query.shape[-2] % key_heads:
        axes = ", ".join(map(str, (*batch, "tokens", f"a multiple of {key_heads} heads", size)))
        raise ValueError(f"query must have shape [{axes}] to match the cache, got {query.shape}")
    if query.dtype.itemsize < 2:
        raise TypeError(f"query must have at least 16 bits, even over an FP8 cache, got {query.dtype}")
    return query


def check_tokens(query: Array, key: Any, value: Any, pages: Pages) -> tuple[Array | None, Array | None]:
    """The keys and values that are to be appended."""
    if pages.latent_size is not None and value is not None:
        raise ValueError(
            f"value must be None for a latent cache, whose values are the first {pages.latent_size} "
            "channels of key"
        )
    if pages.latent_size is None and (key is None) != (value is None):
        missing = "key" if key is None else "value"
        raise ValueError(f"key and value must both be arrays or both be None, got None for {missing} alone")

    def check(name: str, given: Any, size: int) -> Array | None:
        if given is None:
            return None
        array, shape = checks.as_array(name, given, jnp.floating), (*query.shape[:-2], pages.num_heads, size)
        if array.shape != shape:
            raise ValueError(
                f"{name} must have shape {shape} to match query and the cache, got {array.shape}"
            )
        if array.dtype != query.dtype:
            raise TypeError(f"{name} must have query's dtype {query.dtype}, got {array.dtype}")
        return array

    return check("key", key, pages.head_sizes[0]), check("value", value, pages.head_sizes[1])


def check_new_lengths(new_lengths: Any, query: Array, batch: Shape) -> Array | None:
    is_packed, num_tokens = query.ndim == 3, query.shape[-3]
    if new_lengths is None and is_packed:
        raise ValueError(
            f"new_lengths must say how many rows each sequence has in a packed query, got None. The shape "
            f"{query.shape} is packed, and [{batch[0]}, tokens, heads, head_size] would be padded."
        )
    if new_lengths is None:
        return None
    counts = checks.per_sequence("new_lengths", new_lengths, batch)[:, 0, 0, 0]
    if not checks.is_concrete(new_lengths):
        return counts
    if not all(0 <= n <= num_tokens for n in np.asarray(new_lengths)):
        raise ValueError(f"new_lengths must be between 0 and query's {num_tokens} tokens, got {new_lengths}")
    if is_packed and np.sum(np.asarray(new_lengths), dtype=np.int64) > num_tokens:
        raise ValueError(f"new_lengths must sum to at most query's {num_tokens} tokens, got {new_lengths}")
    return counts


def check_tree_mask(tree_mask: Any, rows: Shape) -> Array | None:
    """As `[B or 1, T, W]`, for queries whose leading axes are `rows`."""
    if tree_mask is None:
        return None
    mask = checks.as_array("tree_mask", tree_mask, jnp.bool_)
    if mask.shape[:-1] not in (rows, rows[-1:]) or not mask.shape[-1]:
        shapes = dict.fromkeys(f"[{', '.join(map(str, x))}, W]" for x in (rows, rows[-1:]))
        raise ValueError(
            f"tree_mask must have shape {' or '.join(shapes)}, a row of at least one column for each query, "
            f"got {mask.shape}"
        )
    return mask[None] if mask.ndim == 2 else mask


def check_positions(positions: Any, rows: Shape) -> Array | None:
    """As `[B or 1, T]`."""
    if positions is None:
        return None
    array = checks.as_array("positions", positions, jnp.integer, jnp.floating)
    if array.shape not in (rows, rows[-1:]):
        raise ValueError(f"positions must have shape {rows}, one for each query, got {array.shape}")
    return array[None] if array.ndim == 1 else array


def _check_table(cache: PagedKVCache) -> Shape:
    """Returns the batch shape."""
    check_page_size("The page size, axis 1 of cache.key_pages,", cache.key_pages.shape[1])
    table = _field(cache, "page_table", jnp.integer)
    if symbolic.is_needed((cache.key_pages.shape[0], *table.shape[1:])):
        raise ValueError(
            f"cache.key_pages and cache.page_table must have fixed numbers of pages, got the shapes "
            f"{cache.key_pages.shape} and {table.shape}. Only the batch axis may be symbolic."
        )
    if table.ndim != 2 or not table.shape[1] or not len(cache.key_pages):
        raise ValueError(
            f"cache.page_table must have shape [batch, pages], and the cache at least one page, "
            f"got {table.shape} and {len(cache.key_pages)} pages"
        )
    if cache.shared_lengths is not None:
        _field(cache, "shared_lengths", jnp.integer, table.shape[:1])
    return table.shape[:1]


def _field(cache: Cache, name: str, kind: Any, shape: Shape | None = None) -> Array:
    array = getattr(cache, name)
    if not isinstance(array, Array | np.ndarray):
        raise TypeError(f"cache.{name} must be an array, got {array!r:.80}")
    if not jnp.issubdtype(array.dtype, kind):
        raise TypeError(f"cache.{name} must have a dtype that is {kind.__name__}, got {array.dtype}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"cache.{name} must have shape {shape}, got {array.shape}")
    return array  # type: ignore[return-value]
