"""Caches in a scan over layers, and in an exported program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_flash
from pallas_flash import FP8, KVCache, PagedKVCache, RotaryTables
from tests.support import caches


def all_layers(stacked, gains):
    """Each layer appends its gain as keys and values, and adds its output to the carry."""

    def layer(total, cache, gain):
        token = jnp.full((2, 1, 2, 64), gain, jnp.bfloat16)
        output, cache = pallas_flash.cached_attention(0 * token, token, token, cache, implementation="xla")
        return total + jnp.float32(output[:, 0, 0, 0]), cache

    return pallas_flash.scan_layers(layer, jnp.zeros(2, jnp.float32), stacked, gains)


def stack(entry):
    pool = lambda: jnp.zeros((3, 4, 16, 2, 64), jnp.bfloat16)
    table, lengths = np.tile(np.int32([[0, entry], [1, 2]]), (3, 1, 1)), np.full((3, 2), 16, np.int32)
    return PagedKVCache(key_pages=pool(), value_pages=pool(), page_table=table, lengths=lengths)


@pytest.mark.parametrize("entry", [4, *(pytest.param(n, marks=pytest.mark.slow) for n in (2**31 - 1, -1))])
def test_scanning_over_layers_keeps_to_each_layers_pages(entry):
    total, grown = caches.jit(all_layers)(stack(entry), np.float32([17, 34, 68]))
    np.testing.assert_array_equal(total, [np.nan, 1 + 2 + 4])
    np.testing.assert_array_equal(grown.overflowed, [[True, False]] * 3)
    np.testing.assert_array_equal(grown.page_table, stack(entry).page_table)
    written = np.float32(grown.value_pages).max((2, 3, 4))
    np.testing.assert_array_equal(written, [[0, 0, gain, 0] for gain in (17, 34, 68)])


def through_bytes(function, *arguments):
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*arguments).serialize()).call


@pytest.mark.parametrize("page_size", [0, pytest.param(16, marks=pytest.mark.slow)])
def test_a_serialized_step(page_size):
    step = caches.Step("", (20, 3), page_size=page_size)
    tokens, cache, _ = drawn = step.draw()
    unturned = RotaryTables(cos=np.ones((32, 4), "f4"), sin=np.zeros((32, 4), "f4"), interleaved=True)

    def run(tokens, cache, rotary):
        return pallas_flash.cached_attention(*tokens, cache, rotary=rotary, implementation="xla")

    caches.assert_right(step, drawn, *through_bytes(run, tokens, cache, unturned)(tokens, cache, unturned))


@pytest.mark.parametrize(
    "make",
    [
        lambda: FP8(rotate=np.False_),
        lambda: FP8(scales=(1.0, 2.0, 3.0), output_dtype=jnp.float16),
        lambda: FP8(scales=(1.0, 2.0, 3.0), output_dtype="bfloat16"),
        lambda: KVCache.create(1, 2, 1, 2, caches.FP8, key_scale=2.0),
        lambda: KVCache.create(1, 2, 1, 2, value_dim=1, latent=True),
    ],
)
def test_public_pytrees_survive_serialization(make):
    tree = make()
    assert jax.tree.structure(through_bytes(lambda x: x, tree)(tree)) == jax.tree.structure(tree)
