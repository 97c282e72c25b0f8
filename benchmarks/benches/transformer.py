"""The model of the suite "step": RMS norms, rotary positions, grouped heads and a gated perceptron.

Parameters and AdamW's moments are float32, and the activations have the case's dtype.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.inputs import Arrays
from benchmarks.peers.contenders import Attend
from benchmarks.suites.step import StepCase

_OPTIMIZER = optax.adamw(3e-5, b2=0.95)


class State(NamedTuple):
    parameters: Any
    moments: Any

    def attention_gradient(self) -> jax.Array:
        """After the first step: a multiple of the gradient of the first layer's projection to Q, K and V."""
        return optax.tree_utils.tree_get(self.moments, "mu")["layers"][0]["qkv"]


def initialize(case: StepCase, seed: jax.Array) -> tuple[State, jax.Array]:
    """Returns the state, and one batch of tokens."""
    keys = iter(jax.random.split(jax.random.key(seed, impl="rbg"), 3 + case.depth * len(case.layer_shapes)))

    def matrix(inputs: int, outputs: int) -> jax.Array:
        return jax.random.uniform(next(keys), (inputs, outputs), minval=-1) * (3 / inputs) ** 0.5

    parameters = {
        "embed": matrix(case.vocabulary, case.width) * case.vocabulary**0.5,
        "layers": [
            {name: matrix(*shape) for name, shape in case.layer_shapes.items()} for _ in range(case.depth)
        ],
        "unembed": matrix(case.width, case.vocabulary),
    }
    tokens = jax.random.randint(next(keys), (case.batch, case.length + 1), 0, case.vocabulary)
    return State(parameters, _OPTIMIZER.init(parameters)), tokens


def train_step(case: StepCase, attend: Attend, state: State, tokens: jax.Array) -> tuple[State, jax.Array]:
    loss, gradients = jax.value_and_grad(lambda weights: _loss(case, attend, weights, tokens))(
        state.parameters
    )
    updates, moments = _OPTIMIZER.update(gradients, state.moments, state.parameters)
    return State(optax.apply_updates(state.parameters, updates), moments), loss


def _loss(case: StepCase, attend: Attend, parameters: Any, tokens: jax.Array) -> jax.Array:
    x = parameters["embed"][tokens[:, :-1]].astype(case.dtype)
    for layer in parameters["layers"]:
        x += _attention(case, attend, layer, _normalize(x))
        gate, up = jnp.split(_project(_normalize(x), layer["gate_and_up"]), 2, axis=-1)
        x += _project(jax.nn.silu(gate) * up, layer["down"])
    logits = _project(_normalize(x), parameters["unembed"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def _attention(case: StepCase, attend: Attend, layer: Arrays, x: jax.Array) -> jax.Array:
    heads = _project(x, layer["qkv"]).reshape(case.batch, case.length, -1, case.head_dim)
    query, key, value = jnp.split(heads, [case.heads, case.heads + case.kv_heads], axis=2)
    mixed = attend({"query": _rotate(query), "key": _rotate(key), "value": value})
    return _project(mixed.reshape(x.shape), layer["out"])


def _project(x: jax.Array, weights: jax.Array) -> jax.Array:
    return x @ weights.astype(x.dtype)


def _normalize(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def _rotate(x: jax.Array) -> jax.Array:
    frequencies = 10_000.0 ** -np.linspace(0, 1, x.shape[-1] // 2, endpoint=False, dtype=np.float32)
    # Behind a barrier the table is computed once, and not again for each head.
    angles = jnp.arange(x.shape[1], dtype=jnp.float32)[:, None, None] * frequencies
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
