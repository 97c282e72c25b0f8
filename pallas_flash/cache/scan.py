"""Scanning over a model's layers without copying their pages."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.cache.caches import PagedKVCache, with_tokens
from pallas_flash.core import checks


def scan_layers[Carry](
    layer: Callable[[Carry, PagedKVCache, Any], tuple[Carry, PagedKVCache]],
    carry: Carry,
    caches: PagedKVCache,
    xs: Any = None,
) -> tuple[Carry, PagedKVCache]:
    """Runs `carry, cache = layer(carry, cache, x)` for each layer, and returns the last carry and the caches.

    A plain `lax.scan` would copy each layer's pages out of the stack and back. Here all layers' pages are
    carried as one pool, and a layer gets a cache whose table points into its own part of that.

    Args:
        layer: It may append to its cache and cut it, but its changes to the table are not kept.
        carry: What one layer hands to the next, such as the activations.
        caches: Stacked along a first axis, as by `jax.tree.map(lambda *x: jnp.stack(x), *caches)`.
        xs: Stacked likewise, such as the layers' parameters.
    """
    if not isinstance(caches, PagedKVCache):
        raise TypeError(
            f"caches must be one PagedKVCache whose arrays are stacked, got {type(caches).__name__}. "
            "A stacked KVCache goes through lax.scan as it is."
        )
    if (shape := jnp.shape(caches.key_pages))[:1] != jnp.shape(caches.page_table)[:-2] or len(shape) != 5:
        raise ValueError(
            "caches must be stacked along one axis of layers, got key_pages of shape "
            f"{shape} and a page_table of shape {jnp.shape(caches.page_table)}"
        )
    num_layers, num_pages = shape[:2]

    def visit(state: tuple[Carry, Any], inputs: tuple[Array, PagedKVCache, Any]) -> Any:
        (carry, pools), (number, cache, x) = state, inputs
        own = checks.saturated(cache.page_table)
        table = jnp.where((own >= 0) & (own < num_pages), own + number * num_pages, -1)
        carry, grown = layer(carry, with_tokens(cache, *pools).replace(page_table=table), x)
        rest = with_tokens(grown, None, None).replace(page_table=None)
        return (carry, (grown.key_pages, grown.value_pages)), rest

    stacked = caches.key_pages, caches.value_pages
    joined = jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacked)
    inputs = jnp.arange(num_layers, dtype=jnp.int32), with_tokens(caches, None, None), xs
    (carry, joined), rest = lax.scan(visit, (carry, joined), inputs)
    pools = jax.tree.map(lambda x, like: x.reshape(like.shape), joined, stacked)
    return carry, with_tokens(rest, *pools).replace(page_table=caches.page_table)
