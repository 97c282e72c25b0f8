"""The Flax modules with `cache=`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pallas_flash import Config, KVCache, PageAllocator, Rotary, RotaryTables
from pallas_flash.flax import FlashAttention, LinenFlashAttention, make_attention_fn
from tests.support import caches

OPTIONS = {
    "num_kv_heads": 2,
    "is_causal": True,
    "local_window_size": (9, 0),
    "logits_soft_cap": 5.0,
    "rotary": Rotary(),
    "precision": "highest",
    "implementation": "xla",
}
X = np.random.default_rng(0).standard_normal((2, 20, 32), np.float32)
ANGLES = np.float32(np.arange(20)[:, None] * [0.3, 0.1])


def nnx_layer(**changes):
    return FlashAttention(4, 32, rngs=nnx.Rngs(0), **OPTIONS | changes)


def linen_layer(**changes):
    module = LinenFlashAttention(4, **OPTIONS | changes)
    variables = caches.jit(LinenFlashAttention(4, **OPTIONS).init)(jax.random.key(0), X[:, :1])
    return lambda *args, **kwargs: module.apply(variables, *args, **kwargs)


def paged():
    allocator = PageAllocator(num_pages=4, page_size=16, batch_size=2, max_length=20)
    return allocator.reserve(allocator.create_cache(2, 8, np.float32), 20)


def contiguous():
    return KVCache.create(2, 20, 2, 8, np.float32)


@pytest.mark.parametrize(
    ("make_layer", "make_cache", "options"),
    [
        (nnx_layer, paged, {"sinks": np.arange(4.0)}),
        (linen_layer, contiguous, {"rotary": RotaryTables(cos=np.cos(ANGLES), sin=np.sin(ANGLES))}),
    ],
)
def test_ragged_prefill_and_a_step_equal_the_whole_call(make_layer, make_cache, options):
    layer, lengths, rows = make_layer(), np.array([17, 4]), np.arange(2)

    @caches.jit
    def run(cache):
        prompt, cache = layer(X[:, :18], cache=cache, new_lengths=lengths, **options)
        token, cache = layer(X[rows, lengths][:, None], cache=cache, batch_invariant=True, **options)
        return layer(X, **options), prompt, token, cache

    whole, prompt, token, cache = jax.device_get(run(make_cache()))
    for row, length in enumerate(lengths):
        np.testing.assert_allclose(prompt[row, :length], whole[row, :length], atol=1e-5)
    np.testing.assert_allclose(token[:, 0], whole[rows, lengths], atol=1e-5)
    np.testing.assert_array_equal(cache.lengths, lengths + 1)


def test_input_positions_place_the_rotation():
    layer, positions = nnx_layer(), 3 * np.arange(20)
    run = lambda cache: (
        layer(X, cache=cache, input_positions=positions)[0],
        layer(X, input_positions=positions),
    )
    np.testing.assert_allclose(*caches.jit(run)(contiguous()), atol=1e-5)


@pytest.mark.parametrize(
    ("attributes", "arguments", "message"),
    [
        ({}, {"mask": np.ones((20, 20))}, "mask cannot be given with a cache"),
        ({}, {"segment_ids": np.ones((2, 20), int)}, "segment_ids cannot be given with a cache"),
        ({}, {"sow_weights": True}, "sow_weights"),
        ({}, {"sow_max_logit": True}, "sow_max_logit"),
        ({}, {"cache": None, "new_lengths": [1, 1]}, "new_lengths needs a cache"),
        ({"config": Config(block_q=64)}, {}, "config cannot be given with a cache"),
        ({"decode": True}, {}, "cache cannot be given with decode=True"),
        ({"dropout_rate": 0.5, "deterministic": False}, {}, "Set deterministic=True"),
    ],
)
def test_what_a_cache_cannot_honour_is_refused(attributes, arguments, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: nnx_layer(**attributes)(X, **{"cache": contiguous()} | arguments))


@pytest.mark.parametrize("make_layer", [nnx_layer, pytest.param(linen_layer, marks=pytest.mark.slow)])
def test_a_packed_tree_equals_the_whole_call_on_each_path(make_layer):
    """The first sequence has a root with two children, and the second a chain of two."""
    layer, tree = make_layer(), np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1], [1, 0, 0], [1, 1, 0]], bool)

    @caches.jit
    def run(cache):
        packed, _ = layer(X[0, :5], cache=cache, new_lengths=np.array([3, 2]), tree_mask=tree)
        return packed[paths], layer(X[0, paths])

    paths = np.array([[0, 1], [0, 2], [3, 4]])
    np.testing.assert_allclose(*run(paged()), atol=1e-5)


@pytest.mark.parametrize(
    ("value_dim", "cache", "message"),
    [
        (None, {"value_dim": 4, "latent": True}, "must not be latent.* build the layer with value_dim=4"),
        (4, {"value_dim": 4}, "latent=True and value_dim=4.* is not latent"),
        (4, {"value_dim": 6, "latent": True}, "latent=True and value_dim=4.* latent with value_dim=6"),
    ],
)
def test_a_cache_must_be_as_latent_as_its_layer(value_dim, cache, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: nnx_layer(value_dim=value_dim)(X, cache=KVCache.create(2, 20, 2, 8, **cache)))


def latent_attention(parameters):
    """The output and the residual of a layer with `OPTIONS` and four values, in NumPy."""
    project = lambda name: (
        np.einsum("btf,fnh->btnh", X, parameters[name]["kernel"]) + parameters[name]["bias"]
    )
    angles = np.arange(20)[:, None, None] * np.array([1, 0.01])
    cos, sin = np.cos(angles), np.sin(angles)

    def turned(x):
        first, second = x[..., 4:6], x[..., 6:]
        return np.concatenate([x[..., :4], first * cos - second * sin, second * cos + first * sin], -1)

    query, key = turned(project("query")), turned(project("key")).repeat(2, axis=2)
    is_seen = np.tri(20) - np.tri(20, k=-10)
    weights = np.exp(5 * np.tanh(np.einsum("btnh,bsnh->btns", query, key) / 8**0.5 / 5)) * is_seen[:, None]
    heads = np.einsum("btns,bsnh->btnh", weights / weights.sum(-1, keepdims=True), key[..., :4])
    output = np.einsum("btnh,nhf->btf", heads, parameters["out"]["kernel"]) + parameters["out"]["bias"]
    return output, np.log(weights.sum(-1))


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_a_latent_layer_and_its_residual_with_and_without_a_cache(api):
    if api == "nnx":
        layer = nnx_layer(value_dim=4)
        parameters = nnx.to_pure_dict(nnx.state(layer))
    else:
        module = LinenFlashAttention(4, value_dim=4, **OPTIONS)
        parameters = caches.jit(module.init)(jax.random.key(0), X[:, :1])["params"]
        layer = functools.partial(module.apply, {"params": parameters})

    @caches.jit
    def run(cache):
        *prompt, cache = layer(X[:, :19], cache=cache, return_residual=True)
        *token, cache = layer(X[:, 19:], cache=cache, input_positions=np.array([19]), return_residual=True)
        return layer(X, return_residual=True), [
            jnp.concatenate(x, 1) for x in zip(prompt, token, strict=True)
        ]

    assert set(parameters) == {"query", "key", "out"}
    for results in run(KVCache.create(2, 20, 2, 8, np.float32, value_dim=4, latent=True)):
        for actual, wanted in zip(results, latent_attention(jax.device_get(parameters)), strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5)


def test_a_latent_layer_decodes_with_its_residual():
    layer = nnx_layer(value_dim=4)
    expected = latent_attention(jax.device_get(nnx.to_pure_dict(nnx.state(layer))))
    layer.init_cache(X.shape)
    results = nnx.jit(lambda layer: layer(X[:, :7], decode=True, return_residual=True))(layer)
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted[:, :7], atol=1e-5)


@pytest.mark.parametrize("name", ["return_residual", "return_max_logit"])
def test_the_hook_refuses_a_second_result(name):
    with pytest.raises(TypeError, match=f"{name} cannot be given to an attention_fn"):
        make_attention_fn(**{name: True})
