"""Flax's two interfaces behind the same functions, and what else the tests of the modules share."""

import functools

import chex
import jax
import numpy as np
import pytest
from flax import linen, nnx

import pallas_flash
from pallas_flash.flax import FlashAttention, LinenFlashAttention, make_attention_fn
from pallas_flash.flax.options import LAYER_OPTIONS
from tests.support import reference

BATCH, LENGTH, FEATURES, HEADS = 2, 12, 16, 4
RNG = np.random.default_rng(0)
X = RNG.standard_normal((BATCH, LENGTH, FEATURES), np.float32)
SLOPES = np.array([0.5, 0.25, 0.125, 0.0625], np.float32)
SEGMENTS = np.array([[0] * 5 + [1] * 7, [3] * 9 + [2] * 3], np.int32)
WINDOW_MASK = np.float32(np.tri(LENGTH) - np.tri(LENGTH, k=-4))[None, None]  # Causal, three keys back.

assert_close = functools.partial(chex.assert_trees_all_close, rtol=2e-5, atol=2e-5)


@pytest.fixture(autouse=True)
def true_float32(request):
    """Tight comparisons need the portable backend and, on a GPU, float32 matmuls instead of TF32."""
    if request.node.get_closest_marker("gpu"):
        yield
        return
    with pallas_flash.use_implementation("xla"), jax.default_matmul_precision("highest"):
        yield


def random_like(tree):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: (0.3 * rng.standard_normal(x.shape)).astype(x.dtype), tree)


class NnxLayer:
    """An NNX module as pure functions, so that one test serves both of Flax's interfaces."""

    stock, flash = nnx.MultiHeadAttention, FlashAttention

    def __init__(self, cls, **arguments):
        self.build = lambda: cls(HEADS, FEATURES, **{"decode": False, "rngs": nnx.Rngs(0)} | arguments)
        self.module = nnx.eval_shape(self.build)

    def init(self, *inputs):
        return nnx.to_pure_dict(nnx.state(self.build(), nnx.Param))

    def parameters(self, *inputs):
        return random_like(nnx.to_pure_dict(nnx.state(self.module, nnx.Param)))

    def _load(self, parameters):
        module = nnx.clone(self.module)
        nnx.update(module, parameters)
        return module

    def __call__(self, parameters, *inputs, key=None, **arguments):
        rngs = None if key is None else nnx.Rngs(dropout=key)
        return self._load(parameters)(*inputs, rngs=rngs, **arguments)

    def sown(self, parameters, *inputs, name, **arguments):
        output, sown = nnx.capture(self._load(parameters), nnx.Intermediate)(*inputs, **arguments)
        return output, *sown[name].get_value()

    def weights(self, *given, **arguments):
        return self.sown(*given, name="attention_weights", sow_weights=True, **arguments)[1]

    def generate(self, parameters, chunks, capacity, calls=None):
        """Decodes the chunks in turn. Returns the outputs, and the cache after each chunk."""
        module = self._load(parameters)
        module.init_cache((*chunks[0].shape[:-2], capacity, FEATURES))
        outputs, caches = [], []
        for chunk, call in zip(chunks, calls or [{}] * len(chunks), strict=True):
            outputs.append(module(chunk, **call))
            caches.append(nnx.to_pure_dict(nnx.state(module, nnx.Cache)))
        return outputs, caches


class LinenLayer:
    """A Linen module behind the same functions."""

    stock, flash = linen.MultiHeadDotProductAttention, LinenFlashAttention

    def __init__(self, cls, **arguments):
        self.module = cls(HEADS, **arguments)

    def init(self, *inputs):
        return self.module.init(jax.random.key(0), *inputs, deterministic=True)["params"]

    def parameters(self, *inputs):
        return random_like(jax.eval_shape(self.init, *inputs))

    def __call__(self, parameters, *inputs, key=None, **arguments):
        rngs = None if key is None else {"dropout": key}
        return self.module.apply({"params": parameters}, *inputs, rngs=rngs, **arguments)

    def sown(self, parameters, *inputs, name, **arguments):
        output, sown = self(parameters, *inputs, mutable="intermediates", **arguments)
        return output, *sown["intermediates"][name]

    weights = NnxLayer.weights

    def generate(self, parameters, chunks, capacity, calls=None):
        whole = np.zeros((*chunks[0].shape[:-2], capacity, FEATURES), np.float32)
        state = jax.jit(lambda: self(parameters, whole, mutable="cache")[1])()
        outputs, caches = [], []
        for chunk, call in zip(chunks, calls or [{}] * len(chunks), strict=True):
            output, state = self.module.apply({"params": parameters, **state}, chunk, mutable="cache", **call)
            outputs.append(output)
            caches.append(state["cache"])
        return outputs, caches


@pytest.fixture(params=[NnxLayer, LinenLayer], ids=["nnx", "linen"])
def api(request):
    return request.param


def stock(api, **arguments):
    return api(api.stock, **arguments)


def flash(api, **arguments):
    return api(api.flash, **arguments)


def hooked(api, **arguments):
    """Flax's stock module on the hook."""
    options = {name: arguments.pop(name) for name in LAYER_OPTIONS if name in arguments}
    return api(api.stock, attention_fn=make_attention_fn(**options), **arguments)


module_and_hook = pytest.mark.parametrize("ours", [flash, hooked])


# Optimising these tiny programs would take most of the tests' time.
UNOPTIMISED = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
jit = functools.partial(jax.jit, compiler_options=UNOPTIMISED)


def jitted(function, *arguments, **constants):
    return jit(functools.partial(function, **constants))(*arguments)


def output_and_gradients(layer, parameters, *inputs, **arguments):
    def both(parameters, *inputs):
        output, pull_back = jax.vjp(functools.partial(layer, **arguments), parameters, *inputs)
        return output, pull_back(random_like(output))

    return jitted(both, parameters, *inputs)


def flax_rope_attention(theta=10_000.0):
    """Flax's own rotary attention, in a form that Linen passes its mask to."""

    def attention_fn(query, key, value, mask=None, **_):
        return nnx.dot_product_attention_with_rope(query, key, value, rope=nnx.RoPE(theta), mask=mask)

    return attention_fn


def reference_attention(**options):
    return lambda query, key, value, **_: reference.attention(query, key, value, **options)[0]


def generated(layer, parameters, chunks, capacity, calls=None):
    return jitted(layer.generate, parameters, chunks, capacity=capacity, calls=calls)
