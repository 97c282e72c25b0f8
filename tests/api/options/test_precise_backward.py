"""`precise_backward`, on keys and values that have large means."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_flash
from tests.support import harness
from tests.support.backends import also_interpreted, ampere_on_hopper, kernels_only, quick
from tests.support.inputs import Case, Recipe, int32, normal, over, random_key


def shifted(axes, size):
    """One vector is added to all tokens."""

    def make(case, rng):
        shape = case.shape(axes)
        return (rng.normal(size=shape) + size * rng.normal(size=shape[-1])).astype(case.dtype)

    return Recipe(make)


def with_means(name, size=4, **options):
    return Case(name, key=shifted("BSKH", size), value=shifted("BSKV", size), **options)


def error_of_d_query(case, backend, results):
    exact = harness.Expectation(*case.draw(), case.wrt, backend).exact["d_query"]
    return np.linalg.norm(results["d_query"].astype(np.float32) - exact) / np.linalg.norm(exact)


@ampere_on_hopper("causal")
@quick(hopper=["causal"])
@also_interpreted
@over(
    with_means("causal", T=256, is_causal=True),
    with_means("grouped", T=700, N=4, K=2, H=128, is_causal=True),
    with_means("odd-heads", T=200, H=36),
    with_means("short", B=2, T=40),
    with_means("few-queries", T=4, S=300, N=4),
    with_means("split-keys", T=70, S=4000, N=1),
)
def test_d_query_is_accurate(case, backend):
    precise = harness.attention_on(backend, precise_backward=True)
    [results] = harness.run(precise, *case.draw(), case.wrt)
    assert error_of_d_query(case, backend, results) < 0.02


@ampere_on_hopper()
@over(with_means("causal", T=256, is_causal=True))
def test_these_inputs_need_it(case, backend):
    [results] = harness.run(harness.attention_on(backend), *case.draw(), case.wrt)
    assert error_of_d_query(case, backend, results) > 0.08


@ampere_on_hopper("float16")
@quick()
@also_interpreted
@over(
    Case("lengths", B=2, T=150, query_seq_lengths=int32(150, 9), key_value_seq_lengths=int32(0, 100)),
    Case(
        "features",
        T=200,
        bias=normal("1NTS"),
        sinks=normal("N"),
        dropout_rate=0.2,
        dropout_rng=random_key(),
        wrt=["sinks"],
    ),
    Case("float32", T=150, dtype=jnp.float32, return_residual=True),
    Case("float16", T=150, H=256, dtype=jnp.float16, return_residual=True),
)
def test_with_other_features(case, backend):
    harness.check(case, backend, harness.attention_on(backend, precise_backward=True))


def test_a_call_that_is_not_differentiated_pays_nothing():
    x = jnp.zeros((1, 128, 1, 64), jnp.bfloat16)
    plain, precise = (
        jax.jit(
            lambda x, flag=flag: pallas_flash.dot_product_attention(x, x, x, precise_backward=flag)
        ).lower(x)
        for flag in (False, True)
    )
    assert plain.as_text() == precise.as_text()


def test_fp8_is_refused():
    x = jnp.zeros((1, 128, 1, 64), jnp.bfloat16)
    with pytest.raises(ValueError, match="precise_backward=True needs quantization=None"):
        pallas_flash.dot_product_attention(x, x, x, precise_backward=True, quantization=pallas_flash.FP8())


@ampere_on_hopper()
@quick()
@kernels_only
def test_tangents_are_accurate_too(backend):
    arguments, (direction, _) = with_means("tangent", T=256).draw()

    def tangent(attend, direction, query, key, value):
        return jax.jvp(lambda query: attend(query, key, value), (query,), (direction,))[1]

    precise = harness.attention_on(backend, precise_backward=True, forward_mode=True)
    actual = jax.jit(tangent, static_argnums=0)(precise, direction, **arguments)
    with harness.on_cpu():
        wide = jax.tree.map(np.float32, arguments)
        exact = np.asarray(tangent(jax.nn.dot_product_attention, np.float32(direction), **wide))
    assert np.linalg.norm(np.float32(actual) - exact) < 0.015 * np.linalg.norm(exact)
