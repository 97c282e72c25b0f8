"""Unusual head sizes, and float32 inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_flash
from tests.support import harness
from tests.support.backends import also_interpreted, hardware_only, kernels_only, portable_only, quick
from tests.support.inputs import Case, int32, normal, over


@quick(xla=["1", "192-128"], hopper=["72"])
@over(
    Case("1", T=150, H=1),
    Case("72", T=140, N=1, H=72, marks=kernels_only),
    Case("96", B=2, T=300, N=4, K=2, H=96, is_causal=True, marks=hardware_only),
    Case("192", T=300, H=192, is_causal=True, marks=hardware_only),
    Case("255", T=150, H=255, marks=hardware_only),
    Case("192-128", T=140, N=1, H=192, Hv=128, is_causal=True, marks=also_interpreted),
    Case("32-256", T=300, N=4, K=1, H=32, Hv=256, marks=hardware_only),
    Case("64-300", T=70, Hv=300, marks=portable_only),
)
def test_head_sizes(case, backend):
    harness.check(case, backend)


def _scaled_case(query, key, value, cotangent, **options):
    """Float32 inputs scaled by these powers of two, with a `scale` that keeps the logits moderate."""
    scaled = lambda axes, exponent: normal(axes, deviation=2.0**exponent)
    return Case(
        f"scaled_{query}_{key}_{value}_{cotangent}",
        T=150,
        dtype=jnp.float32,
        query=scaled("BTNH", query),
        key=scaled("BSKH", key),
        value=scaled("BSKV", value),
        cotangent=scaled("BTNV", cotangent),
        scale=2.0 ** (-3 - query - key),
        **options,
    )


@quick(xla=["plain", "causal-groups"], hopper=["scaled_40_-40_40_-40"])
@over(
    Case("plain", B=2, T=300, dtype=jnp.float32, return_residual=True),
    Case("causal-groups", T=600, N=4, K=2, H=128, dtype=jnp.float32, is_causal=True),
    _scaled_case(40, -40, 40, -40, N=1, marks=also_interpreted),
    _scaled_case(40, 40, 40, 40),
    _scaled_case(-40, -40, -40, -40),
    _scaled_case(-40, 40, -40, 0),
    Case(
        "tiny-logits",
        dtype=jnp.float32,
        query=normal("BTNH", deviation=2.0**-40),
        key=normal("BSKH", deviation=2.0**-40),
    ),
    Case("all-zero-query", dtype=jnp.float32, query=normal("BTNH", deviation=0.0)),
    Case(
        "nan-past-the-lengths",
        B=2,
        T=100,
        N=1,
        dtype=jnp.float32,
        query_seq_lengths=int32(70, 100),
        key_value_seq_lengths=int32(50, 0),
        marks=also_interpreted,
    ),
)
def test_float32_at_default_precision(case, backend):
    harness.check(case, backend)


def _steep_case(name, **options):
    """Queries and keys of about unit length, as where a model normalises them and learns a temperature."""
    unit_length = {"query": normal("BTNH", deviation=0.125), "key": normal("BSKH", deviation=0.125)}
    return Case(name, **{"T": 512, "is_causal": True, "dtype": jnp.float32} | unit_length | options)


@quick(xla=["traced-tiny", "by-head"])
@over(
    _steep_case("traced-300", scale=np.array(300, np.float32), T=130, N=1, marks=kernels_only),
    _steep_case("traced-negative", scale=np.array(-300, np.float32), K=1, marks=hardware_only),
    _steep_case("traced-tiny", scale=np.array(1e-9, np.float32), logits_soft_cap=20.0),
    _steep_case("by-head", score_mod=lambda s, b, h, i, j: s * jnp.array([2400, 1e-7])[h]),
    _steep_case("varying", score_mod=lambda s, b, h, i, j: 20 * jnp.tanh(200 * s), marks=hardware_only),
    _steep_case("flat", score_mod=lambda s, b, h, i, j: 1e-9 * s * j, T=130, N=1, marks=also_interpreted),
)
def test_float32_gradients_under_any_slope(case, backend):
    harness.check(case, backend)


@quick(xla=["values-1e-12-cotangent-1", "values-1-cotangent-1e-12"])
@over(
    *(
        Case(
            f"values-{size}-cotangent-{cotangent}",
            dtype=jnp.float32,
            value=normal("BSKV", deviation=size),
            cotangent=normal("BTNV", deviation=cotangent),
            return_residual=True,
            N=1,
            marks=also_interpreted,
        )
        for size, cotangent in [(1e-12, 1), (1, 1e-12), (1e12, 0)]
    )
)
def test_float32_cotangents_of_different_sizes(case, backend):
    harness.check(case, backend)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_one_key_gets_no_gradient(dtype, backend):
    """The cotangent is computed in float32 right before, so that XLA could leave out its rounding."""
    q, k, v, weights = jax.random.normal(jax.random.key(0), (4, 1, 256, 2, 64))
    attend = harness.attention_on(backend, key_value_seq_lengths=int32(1))
    loss = lambda k: (attend(q.astype(dtype), k, v.astype(dtype)).astype(jnp.float32) * weights).sum()
    assert np.abs(jax.jit(jax.grad(loss))(k.astype(dtype))).max() < 1e-3


_IS_REAL = np.arange(150) % 50 < 40
_HIDINGS = {
    "mask": {"mask": _IS_REAL},
    "square-mask": {"mask": _IS_REAL & _IS_REAL[:, None], "is_causal": True},
    "segments": {"segment_ids": (np.ones(150, np.int32), _IS_REAL.astype(np.int32))},
    "mask_mod": {"mask_mod": lambda b, h, i, j: j % 50 < 40},
    "bias": {"bias": np.where(_IS_REAL, 0, -1e4).astype(np.float32)},
}


def _with_junk(x, junk=np.finfo(np.float32).max):  # noqa: B008
    return np.where(_IS_REAL[:, None, None], x, junk)


@also_interpreted
@pytest.mark.parametrize("hiding", _HIDINGS)
def test_hidden_float32_tokens_set_no_scale(hiding, backend):
    # Values this small are rounded a second time.
    case = Case(
        hiding, T=150, N=1, dtype=jnp.float32, value=normal("BSKV", deviation=1e-3), **_HIDINGS[hiding]
    )
    arguments, cotangents = case.draw()
    expectation = harness.Expectation(arguments, cotangents, case.wrt, backend)
    # The portable backend multiplies what is hidden by zero, so there its products must stay finite.
    arguments["value"] = _with_junk(arguments["value"], 3e38 if backend.is_fused else 1e30)
    if hiding != "bias":
        arguments["key"] = _with_junk(arguments["key"], 1e15)
    if hiding == "square-mask":
        arguments["query"] = _with_junk(arguments["query"], 1e15)
    expectation.assert_met(harness.run(harness.attention_on(backend), arguments, cotangents, case.wrt)[0])


@kernels_only
def test_float32_tokens_that_no_scale_can_hold_give_nan(backend):
    x = np.ones((1, 150, 1, 64), np.float32)
    hide = lambda s, b, h, i, j: jnp.where(j % 50 < 40, s, -jnp.inf)
    assert np.isnan(harness.attention_on(backend, score_mod=hide)(x, x, _with_junk(x))).all()


@portable_only
@pytest.mark.parametrize("precision", ["highest", jax.lax.Precision.HIGHEST], ids=["string", "enum"])
def test_highest_precision_is_true_float32(precision, backend):
    harness.check(Case("highest", T=200, dtype=jnp.float32, is_causal=True, precision=precision), backend)


@kernels_only
@pytest.mark.parametrize(
    ("cause", "case"),
    [
        ("precision", Case("highest", dtype=jnp.float32, precision="highest")),
        ("float64", Case("float64", dtype=jnp.float64)),
        ("520", Case("head-size", H=520)),
    ],
    ids=["highest", "float64", "head-size-520"],
)
def test_what_the_kernels_lack_is_refused_or_falls_back(cause, case, backend):
    with jax.enable_x64(case.dtype == jnp.float64):
        with pytest.raises(ValueError, match=cause):
            harness.run(harness.attention_on(backend), *case.draw(), case.wrt)
        with pytest.warns(pallas_flash.FallbackWarning, match=cause):
            harness.check(case, backend, pallas_flash.dot_product_attention)
