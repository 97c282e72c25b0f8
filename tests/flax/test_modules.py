"""The Flax modules and the hook, against Flax's stock modules on the same parameters."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import pallas_flash
from pallas_flash.flax import FlashAttention, Rotary
from tests.flax import flax_layers
from tests.flax.flax_layers import (
    BATCH,
    FEATURES,
    HEADS,
    RNG,
    SLOPES,
    WINDOW_MASK,
    LinenLayer,
    X,
    assert_close,
    flash,
    flax_rope_attention,
    jit,
    jitted,
    module_and_hook,
    output_and_gradients,
    random_like,
    stock,
)

api, true_float32 = flax_layers.api, flax_layers.true_float32  # Fixtures.


@pytest.mark.slow
@module_and_hook
def test_cross_attention_with_extra_batch_axes_and_a_float_mask_matches_flax(api, ours):
    arguments = {"qkv_features": 32, "out_features": 6, "normalize_qk": True, "precision": "highest"}
    inputs = random_like([np.empty((2, 3, length, FEATURES), np.float32) for length in (5, 7, 7)])
    mask = linen.make_attention_mask(np.ones((2, 3, 5)), np.arange(7) < np.arange(2, 8).reshape(2, 3, 1))
    parameters = stock(api, **arguments).parameters(*inputs)
    assert_close(
        output_and_gradients(ours(api, **arguments), parameters, *inputs, mask=mask),
        output_and_gradients(stock(api, **arguments), parameters, *inputs, mask=mask),
    )


def test_unbatched_input_matches_flax(api):
    parameters = stock(api, use_bias=False).parameters(X[0])
    actual = jitted(flash(api, use_bias=False, is_causal=True), parameters, X[0])
    mask = linen.make_causal_mask(X[0, :, 0])
    assert_close(actual, jitted(stock(api, use_bias=False), parameters, X[0], mask=mask))


@module_and_hook
@pytest.mark.parametrize("arguments", [{"dtype": jnp.bfloat16}, {"param_dtype": jnp.bfloat16}], ids=str)
def test_dtypes_match_flax(api, ours, arguments):
    parameters = stock(api, **arguments).parameters(X)
    layers = ours(api, rotary=Rotary(), **arguments), stock(api, **arguments)
    results = [[jax.eval_shape(f, parameters, X) for f in (layer, layer.weights)] for layer in layers]
    chex.assert_trees_all_equal_shapes_and_dtypes(*results)


@module_and_hook
def test_force_fp32_for_softmax_gives_flaxs_dtypes(ours):
    arguments, x = {"param_dtype": jnp.bfloat16, "force_fp32_for_softmax": True}, X.astype(jnp.bfloat16)
    layers = ours(LinenLayer, **arguments), stock(LinenLayer, **arguments)
    parameters = layers[1].parameters(x)
    results = [[jax.eval_shape(f, parameters, x) for f in (layer, layer.weights)] for layer in layers]
    chex.assert_trees_all_equal_shapes_and_dtypes(*results)


@module_and_hook
def test_options_reach_the_library(api, ours, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "pallas_flash.flax.attend.dot_product_attention", lambda q, k, v, **given: calls.append(given) or q
    )
    options = {
        "implementation": "hopper",
        "config": pallas_flash.Config(block_q=128, block_kv=128),
        "deterministic_backward": True,
        "precise_backward": False,
        "quantization": pallas_flash.FP8(rotate=False),
        "precision": "highest",
    }
    jax.eval_shape(ours(api, **options), stock(api).parameters(X), X)
    (given,) = calls
    assert {name: given[name] for name in options} == options


@module_and_hook
def test_sown_weights_match_flax(api, ours):
    parameters = stock(api).parameters(X)
    actual = jitted(ours(api, is_causal=True, local_window_size=3).weights, parameters, X)
    assert_close(actual, jitted(stock(api).weights, parameters, X, mask=WINDOW_MASK))


def test_the_sown_max_logit_is_of_each_head(api):
    parameters, layer = stock(api).parameters(X), flash(api, is_causal=True, precise_backward=True)
    output, rows = jitted(layer, parameters, X, return_max_logit=True)
    same, sown = jitted(layer.sown, parameters, X, name="max_logit", sow_max_logit=True)
    assert rows.shape == (*X.shape[:-1], len(sown))
    assert_close((same, sown), (output, rows.max((0, 1))))


def test_nnx_train_eval_and_jit():
    layer = FlashAttention(HEADS, FEATURES, dropout_rate=0.5, alibi_slopes=SLOPES, rngs=nnx.Rngs(0))
    call = nnx.jit(lambda layer: layer(X))
    layer.train()
    assert not np.allclose(call(layer), call(layer))
    layer.eval()
    np.testing.assert_array_equal(call(layer), call(layer))


# Dropout


@module_and_hook
@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout(api, ours, broadcast):
    layer, twins = ours(api, dropout_rate=0.5, broadcast_dropout=broadcast), np.stack([X[0], X[0]])
    parameters = layer.parameters(twins)
    drop = jit(lambda seed: layer(parameters, twins, deterministic=False, key=jax.random.key(seed)))
    assert not np.allclose(drop(0), drop(1))
    np.testing.assert_array_equal(drop(0), drop(0))
    assert np.allclose(*drop(0), atol=1e-5) == broadcast


@module_and_hook
def test_deterministic_turns_dropout_off(api, ours):
    parameters = stock(api).parameters(X)
    actual = jitted(ours(api, dropout_rate=0.5), parameters, X, deterministic=True)
    assert_close(actual, jitted(stock(api), parameters, X))


def test_linen_prefers_an_explicit_dropout_key():
    layer = flash(LinenLayer, dropout_rate=0.5, deterministic=False)
    parameters = stock(LinenLayer).parameters(X)
    drop = jit(lambda given, stream: layer(parameters, X, dropout_rng=given, key=stream))
    a, b = jax.random.key(0), jax.random.key(1)
    np.testing.assert_array_equal(drop(a, a), drop(a, b))
    assert not np.allclose(drop(a, a), drop(b, a))


# On the fused kernels


@pytest.mark.gpu
@module_and_hook
def test_bfloat16_training_on_the_kernels_follows_flax(api, ours):
    sizes = {"qkv_features": 64 * HEADS, "dtype": jnp.bfloat16, "normalize_qk": True}
    x = RNG.standard_normal((BATCH, 300, FEATURES), np.float32)
    targets = np.cumsum(x, axis=1) / np.sqrt(np.arange(1, 301))[:, None]
    theirs = stock(api, attention_fn=flax_rope_attention(), **sizes)
    start, optimizer = jitted(theirs.init, x), optax.adam(3e-3)

    def losses(layer, **call):
        def loss_of(parameters):
            return jnp.mean((layer(parameters, x, **call) - targets) ** 2)

        def step(state, _):
            loss, gradients = jax.value_and_grad(loss_of)(state[0])
            updates, moments = optimizer.update(gradients, state[1])
            return (optax.apply_updates(state[0], updates), moments), loss

        return jax.lax.scan(step, (start, optimizer.init(start)), length=20)[1]

    actual = losses(ours(api, is_causal=True, rotary=Rotary(), implementation="pallas", **sizes))
    np.testing.assert_allclose(actual, losses(theirs, mask=linen.make_causal_mask(x[..., 0])), rtol=0.02)
    assert actual[-1] < 0.9 * actual[0]
