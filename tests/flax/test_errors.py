"""What the modules and the hook refuse."""

import functools
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pallas_flash.flax import FlashAttention, LinenFlashAttention, Rotary, make_attention_fn
from tests.flax import flax_layers
from tests.flax.flax_layers import (
    LENGTH,
    SEGMENTS,
    SLOPES,
    LinenLayer,
    NnxLayer,
    X,
    assert_close,
    flash,
    generated,
    jitted,
    module_and_hook,
    stock,
)

api, true_float32 = flax_layers.api, flax_layers.true_float32  # Fixtures.


@pytest.mark.parametrize(
    ("arguments", "call", "message"),
    [
        ({"attention_fn": jax.nn.dot_product_attention}, {}, "attention_fn=.* would replace"),
        ({"num_kv_heads": 3}, {}, "num_kv_heads"),
        ({"qkv_features": 18}, {}, "18"),
        ({"rotary": True}, {}, "rotary must be .* got True"),
        (
            {"rotary": Rotary()},
            {"input_positions": np.zeros((3, LENGTH))},
            r"input_positions .* got \(3, 12\)",
        ),
        ({"rotary": Rotary()}, {"input_positions": np.zeros(LENGTH), "inputs_k": X[:, :3]}, "and 3 keys"),
        ({"rotary": Rotary()}, {"query_offset": np.zeros(3, int)}, r"query_offset .* \(3,\)"),
        ({}, {"input_positions": np.zeros(LENGTH)}, "input_positions only place rotary"),
        ({}, {"segment_id": SEGMENTS}, "Unknown attention option 'segment_id'.* segment_ids"),
        ({"value_dim": 5}, {}, "value_dim must be an int from 1 to the head size, 4"),
        ({"value_dim": 4, "rotary": Rotary()}, {}, "all 4 are values"),
        ({"value_dim": 2}, {"inputs_k": X, "inputs_v": X}, "inputs_v cannot be given with value_dim=2"),
        ({}, {"inputs_v": X}, "inputs_v was given without inputs_k"),
        ({"dropout_rate": 0.1}, {}, "deterministic"),
        ({"implementation": "fast"}, {}, "fast"),
    ],
)
def test_modules_refuse_by_name(api, arguments, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer = flash(api, **arguments)
        jax.eval_shape(functools.partial(layer, **call), layer.parameters(X), X)


@pytest.mark.parametrize(
    ("chunks", "call", "message"),
    [
        ([X], {}, "room for 4 tokens, but this call needs 12"),
        ([X[:, :1], X[:1, :1]], {}, r"takes a key of shape \(2, 1, 4, 4\), got \(1, 1, 4, 4\)"),
        ([X[:, :1]], {"inputs_k": X[:, :2]}, "one key for each query"),
        ([X[:, :2]], {"query_seq_lengths": [1, 2]}, "query_seq_lengths cannot be given with decode=True"),
    ],
)
def test_decoding_refuses_by_name(api, chunks, call, message):
    with pytest.raises(ValueError, match=message):
        generated(flash(api, decode=True), stock(api).parameters(X), chunks, 4, [call] * len(chunks))


@pytest.mark.parametrize(
    ("arguments", "inputs", "message"),
    [
        ({"decode": True}, X, "call init_cache"),
        ({"dropout_rate": 0.1, "deterministic": False, "keep_rngs": False}, X, "pass rngs"),
        ({}, X[..., :3], r"inputs_q must have shape \[..., length, 16\], got \(2, 12, 3\)"),
        ({"alibi_slopes": nnx.Param(SLOPES)}, X, "alibi_slopes must be a constant"),
    ],
)
def test_nnx_refuses_by_name(arguments, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer = flash(NnxLayer, **arguments)
        jax.eval_shape(layer, layer.parameters(), inputs)


@module_and_hook
@pytest.mark.parametrize("name", ["qk_attn_weights_einsum", "attn_weights_value_einsum"])
def test_linens_custom_einsums_are_refused(ours, name):
    with pytest.raises(ValueError, match=f"{name}.* cannot be honoured"):
        ours(LinenLayer, **{f"{name}_cls": lambda: jnp.einsum}).parameters(X)


def test_linens_inputs_kv_still_works():
    layer = flash(LinenLayer)
    parameters = layer.parameters(X)
    with pytest.warns(DeprecationWarning, match="inputs_kv"):
        actual = jitted(layer, parameters, X, inputs_kv=X[:, :3])
    assert_close(actual, jitted(stock(LinenLayer), parameters, X, X[:, :3]))
    with pytest.raises(ValueError, match="inputs_kv stands for both"):
        layer(parameters, X, X, inputs_kv=X)


@pytest.mark.parametrize("name", ["dropout_rate", "mask", "causal"])
def test_the_factory_refuses_by_name(name):
    with pytest.raises(TypeError, match=name):
        make_attention_fn(**{name: 1})


@pytest.mark.parametrize("name", ["forward_mode", "segment_ids", "sinks", "mask", "batch_invariant"])
@pytest.mark.parametrize(("module", "sizes"), [(FlashAttention, (2, 8)), (LinenFlashAttention, (2,))])
def test_a_constructor_sends_the_calls_options_to_the_call(module, sizes, name):
    with pytest.raises(TypeError, match=rf"constructor of {module.__qualname__}.* layer\(x, {name}=...\)"):
        module(*sizes, **{name: True})


def test_forward_mode_works_in_the_call(api):
    layer, reference = flash(api), stock(api)
    parameters = reference.parameters(X)

    def slope(layer, **options):
        return jax.jit(lambda x: jax.jvp(lambda x: layer(parameters, x, **options), (x,), (x,))[1])(X)

    assert_close(slope(layer, forward_mode=True), slope(reference))


def test_a_subclass_may_have_a_field_named_like_an_option_of_the_call():
    class WithSinks(LinenFlashAttention, kw_only=True):
        sinks: int = 0

    assert WithSinks(2, sinks=4).sinks == 4


WITHOUT_NNX = """
import sys
sys.modules["flax.nnx"] = None  # Importing it now raises.
import jax
from flax import linen
from pallas_flash.flax import LinenFlashAttention, Rotary, make_attention_fn
hooked = linen.MultiHeadDotProductAttention(2, attention_fn=make_attention_fn(rotary=Rotary()))
for layer in LinenFlashAttention(2, rotary=Rotary()), hooked:
    run = lambda x: layer.init_with_output(jax.random.key(0), x, sow_weights=True)[0]
    print(jax.eval_shape(run, jax.ShapeDtypeStruct((1, 4, 8), "float32")).shape)
from pallas_flash.flax import FlashAttention
"""


def test_linen_works_without_nnx_and_the_nnx_module_names_the_way_out():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    command, root = [sys.executable, "-c", WITHOUT_NNX], pathlib.Path(__file__).parents[2]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=root)
    assert done.stdout.splitlines() == ["(1, 4, 8)"] * 2, done.stderr
    assert re.match(r"ImportError: FlashAttention needs flax.nnx.*pip install", done.stderr.splitlines()[-1])
