"""User functions that hold functions of their own, on an Explicit mesh, against one device."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from tests.sharding.test_sharding import assert_close, attend, inputs
from tests.support.host_devices import make_mesh, on_eight_devices


@jax.custom_vjp
def halved_cotangent(x, count):
    return x + jnp.zeros_like(x)


halved_cotangent.defvjp(
    lambda x, count: (x, count), lambda count, g: (g * jnp.full_like(g, 0.5) + 0 * count, None)
)


@jax.custom_jvp
def squared_tangent(x, count):
    return x + jnp.zeros_like(x)


squared_tangent.defjvp(lambda x, dx: (squared_tangent(*x), x[0] ** 2 * dx[0] / (1 + x[1])))

FUNCTIONS = {
    "softplus": lambda t, s, b, h, i, j: jax.nn.softplus(s * t[h, j]) + jax.nn.relu(t[b, i]),
    "cond": lambda t, s, b, h, i, j: lax.cond(i > j, lambda: s + t[h, i - j], lambda: jnp.zeros_like(s)),
    "custom_vjp": lambda t, s, b, h, i, j: halved_cotangent(s + t[h, j], j),
    "custom_jvp": lambda t, s, b, h, i, j: squared_tangent(s + t[h, j], j),
    "checkpoint": lambda t, s, b, h, i, j: jax.checkpoint(lambda s: jnp.where(s > 0, s, 0) * t[h, j])(s),
    "loop": lambda t, s, b, h, i, j: lax.fori_loop(0, 2, lambda n, s: s + jnp.ones_like(s) * t[n, j], s),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "is_set", "order"),
    [
        *((name, True, 1) for name in ("softplus", "cond", "custom_vjp")),
        *(slow(name, True, 1) for name in ("custom_jvp", "checkpoint", "loop")),
        *(slow(name, False, 1) for name in FUNCTIONS),
        *(slow(name, True, 2) for name in ("softplus", "custom_jvp")),
    ],
)
@on_eight_devices
def test_derivatives(name, is_set, order):
    mesh = make_mesh("Explicit", data=2, heads=2)
    arrays, placed = inputs(mesh)
    table = np.random.default_rng(1).normal(size=(4, 16)).astype(np.float32)

    def loss(table, *arrays):
        return (attend(*arrays, score_mod=lambda *x: FUNCTIONS[name](table, *x)) ** 2).sum()

    of_gradient = lambda *x: (jax.grad(loss)(*x) ** 2).sum() / 100
    step = jax.jit(jax.value_and_grad(loss if order == 1 else of_gradient, (0, 1)))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        found = step(jax.device_put(table, jax.NamedSharding(mesh, P())), *placed)
    assert_close(found, step(table, *arrays))
