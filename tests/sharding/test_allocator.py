"""Caches that are made sharded stay so under the allocator, on eight host devices."""

import contextlib

import jax
import numpy as np
import pytest
from jax import NamedSharding, P

from pallas_flash import KVCache, PageAllocator, cached_attention
from tests.support.host_devices import make_mesh, on_eight_devices

TOKENS = P("batch", None, "heads")


def make(**options):
    return PageAllocator(num_pages=9, page_size=16, batch_size=2, max_length=128, **options)


def assert_lies(cache, mesh, tokens):
    for x in jax.tree.leaves(cache):
        spec = tokens if x.ndim == 4 else P("heads") if x.dtype == np.float32 else P("batch")
        assert x.sharding.is_equivalent_to(NamedSharding(mesh, spec), x.ndim)


@pytest.mark.parametrize(("kind", "is_set"), [("Explicit", True), ("Auto", False)])
@on_eight_devices
def test_a_sharded_pool_stays_so_and_gives_what_a_whole_one_does(kind, is_set):
    mesh = make_mesh(kind, batch=2, heads=2)
    tokens = np.random.default_rng(0).standard_normal((2, 24, 2, 4), np.float32)
    step = jax.jit(lambda x, cache: cached_attention(x, x, x, cache, local_window_size=4), donate_argnums=1)

    def serve(sharding):
        allocator, x = make(local_window_size=4), jax.device_put(tokens, sharding)
        cache = allocator.create_cache(2, 4, np.float32, key_scale=2.0, sharding=sharding)
        for use in (
            lambda cache: cache,
            lambda cache: step(x, allocator.reserve(cache, 24))[1],
            lambda cache: allocator.free(cache, 0),
            lambda cache: allocator.share(cache, source=1, target=0, length=22),
            lambda cache: allocator.extend(cache, 24),
        ):
            cache = use(cache)
            if sharding is not None:
                assert_lies(cache, mesh, P(None, None, "heads"))
        return np.asarray(step(x, cache)[0])

    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        sharded = serve(NamedSharding(mesh, TOKENS))
    np.testing.assert_allclose(sharded, serve(None), atol=1e-5, equal_nan=False)


@on_eight_devices
def test_layers_on_different_devices():
    allocator, devices = make(), jax.devices()[1:3]
    layers = [jax.device_put(allocator.create_cache(1, 2), device) for device in devices]
    layers[0] = allocator.reserve(layers[0], [20, 0])
    layers = allocator.extend(layers, [0, 5])
    layers[1] = allocator.reserve(layers[1], [20, 20])
    for cache, device in zip(allocator.extend(layers), devices, strict=True):
        assert cache.page_table[:, :3].tolist() == [[0, 1, -1], [2, 3, -1]]
        assert all(x.devices() == {device} for x in jax.tree.leaves(cache))


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
@on_eight_devices
def test_both_caches_are_made_sharded_inside_jit_too(kind):
    mesh = make_mesh(kind, batch=2, heads=2)
    options = {"value_scale": 2.0, "sharding": NamedSharding(mesh, TOKENS)}
    create = lambda: (KVCache.create(2, 8, 4, 4, **options), make().create_cache(4, 4, **options))
    with jax.set_mesh(mesh):
        under_the_mesh = jax.jit(create)()
    for contiguous, paged in (create(), jax.jit(create)(), under_the_mesh):
        assert_lies(contiguous, mesh, TOKENS)
        assert_lies(paged, mesh, P(None, None, "heads"))


@on_eight_devices
def test_refusals():
    mesh = make_mesh("Auto", batch=4, heads=2)
    for sharding, error, message in (
        (TOKENS, TypeError, "sharding must be None or a NamedSharding"),
        (NamedSharding(mesh, P(None, "heads")), ValueError, "only the batch and the heads"),
        (NamedSharding(mesh, P("batch")), ValueError, "divide batch_size=2 evenly, got 4 parts"),
        (NamedSharding(mesh, P(None, None, "heads")), ValueError, "divide num_kv_heads=3 evenly, got 2"),
    ):
        with pytest.raises(error, match=message):
            make().create_cache(3, 4, sharding=sharding)
