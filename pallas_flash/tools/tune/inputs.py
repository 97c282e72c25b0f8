"""From the arguments of `tune` to the arrays that candidates run on."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_flash.api import attention, cached
from pallas_flash.api.arguments import decides_blocks
from pallas_flash.api.call import Call
from pallas_flash.cache.caches import KVCache, PagedKVCache, with_tokens

type Draw = Callable[[Any], Array]

_DRAWN = ("query", "key", "value")
_LARGE = ("bias", "mask")  # As constants of a program, they would slow its compilation down.


class Inputs:
    """Query, key and value are random, and so is any other float array of which only the shape is given.

    With a `cache`, they are the arguments of `cached_attention`, and its keys and values are random.
    """

    def __init__(self, **arguments: Any) -> None:
        self._prepare: Callable[..., Any] = cached.prepare if "cache" in arguments else attention.prepare
        bound = inspect.signature(self._prepare).bind(**arguments)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            _check(name, value)
        given = bound.arguments
        large = {name: np.asarray(given[name]) for name in _LARGE if _is_array(given.get(name))}
        shapes = {name: _shape_of(given[name]) for name in _DRAWN if _is_array(given[name])}
        if "cache" in given:
            shapes["cache"] = _without_tokens(given["cache"], given["key"], given["value"])
        self._arguments = {**given, **shapes}
        self.source = np.uint32(0), large  # What `call` and `drawing` take.

    def call(self, source: Any) -> Call | cached.CachedCall:
        seed, large = source
        random_key, count = jax.random.key(seed), itertools.count(1)

        def fill(x: Any, is_signed: bool) -> Any:
            if not isinstance(x, jax.ShapeDtypeStruct):
                return x
            return _random(jax.random.fold_in(random_key, next(count)), x, is_signed)

        filled = {
            name: jax.tree.map(lambda x, name=name: fill(x, name in (*_DRAWN, "bias", "cache")), value)
            for name, value in self._arguments.items()
        }
        return self._prepare(**filled | large)

    def drawing(self, source: Any) -> Draw:
        """A function from an array to a new random one like it."""
        random_key, count = jax.random.fold_in(jax.random.key(source[0]), 0), itertools.count()
        return lambda like: _random(jax.random.fold_in(random_key, next(count)), like, True)


def _without_tokens(cache: Any, key: Any, value: Any) -> Any:
    """The cache, with shapes in the place of its keys and values."""
    if key is not None or value is not None:
        raise ValueError(
            "key and value must be None with a cache: the queries are the last tokens that it holds"
        )
    if not isinstance(cache, KVCache | PagedKVCache):
        raise TypeError(f"cache must be a KVCache or a PagedKVCache, got {cache!r:.80}")
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(with_tokens(cache, None, None))):
        raise ValueError("tune needs the values of all arrays of cache but its keys and values")
    if not np.any(cache.lengths):
        raise ValueError("cache.lengths must be those of a typical step, got only zeros")
    pools = (cache.keys, cache.values) if isinstance(cache, KVCache) else (cache.key_pages, cache.value_pages)
    return with_tokens(cache, *jax.tree.map(_shape_of, pools))


def _random(random_key: Array, like: jax.ShapeDtypeStruct, is_signed: bool) -> Array:
    if not jnp.issubdtype(like.dtype, jnp.floating):
        return jnp.zeros(like.shape, like.dtype)
    if is_signed:
        return jax.random.normal(random_key, like.shape, jnp.float32).astype(like.dtype)
    return jax.random.uniform(random_key, like.shape, jnp.float32, 0.05, 0.15).astype(like.dtype)


def _check(name: str, value: Any) -> None:
    if name == "config" and value is not None:
        raise ValueError(f"config must be None, since it is what tune searches for, got {value!r}")
    for x in jax.tree.leaves(value):
        if isinstance(x, jax.core.Tracer):
            raise TypeError(f"{name} must not be traced: call tune outside jit, grad and vmap. Got {x!r:.80}")
        if (decides_blocks(name) or name == "new_lengths") and isinstance(x, jax.ShapeDtypeStruct):
            raise ValueError(f"tune needs the values of {name}, which decide what is skipped, got {x}")
        sharding = getattr(x, "sharding", None)
        if sharding is not None and (share := sharding.shard_shape(x.shape)) != x.shape:
            raise ValueError(
                f"tune takes one device's share of a call, and {name} of shape {x.shape} is sharded. "
                f"Give it the shape {share}."
            )


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype)
