"""A window and a soft cap that are traced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_flash
from tests.support import harness, reference
from tests.support.backends import also_interpreted, ampere_on_hopper, kernels_only, quick
from tests.support.inputs import Case, documents, int32, normal, over

side = np.vectorize(np.int32, otypes=[np.int32])  # An array, which the harness traces.


def cap(value):
    return np.array(value, np.float32)


@ampere_on_hopper("causal-window")
@quick(hopper=["causal-window"])
@also_interpreted
@over(
    Case("causal-window", T=400, N=1, is_causal=True, local_window_size=side(70), logits_soft_cap=cap(3)),
    Case("both-sides", T=300, S=500, H=128, local_window_size=(side(30), side(150))),
    Case("empty", T=200, local_window_size=(side(-5), side(2))),
    Case("ahead", T=300, local_window_size=(side(-130), side(140)), deterministic_backward=True),
    Case("open", T=200, is_causal=True, local_window_size=side(2**31 - 1), logits_soft_cap=cap(np.inf)),
    Case("offset", B=2, T=3, S=600, query_offset=int32(590, 200), local_window_size=(side(150), side(0))),
    Case("short", T=40, local_window_size=side(5), logits_soft_cap=cap(2), wrt=["logits_soft_cap"]),
    Case("documents", T=400, segment_ids=documents(3), local_window_size=side(100)),
    Case("float32", T=200, dtype=jnp.float32, logits_soft_cap=cap(4), bias=normal("TS"), wrt=["bias"]),
)
def test_results(case, backend):
    harness.check(case, backend)


@ampere_on_hopper()
@quick()
@kernels_only
@pytest.mark.parametrize("left", [-1, 30, 1100])
def test_a_long_call_picks_its_kernels_by_the_window(left, backend):
    harness.check(Case("long", T=2176, N=1, local_window_size=(side(left), 0)), backend)


@ampere_on_hopper()
@quick()
@also_interpreted
@pytest.mark.parametrize("value", [2.0, 50.0, np.inf])
def test_the_gradient_of_the_cap(value, backend):
    """Far below the cap, it is what is left of two nearly equal terms."""
    case = Case(
        "cap",
        T=200,
        dtype=jnp.float16,
        logits_soft_cap=cap(value),
        return_residual=True,
        wrt=["logits_soft_cap"],
    )
    [results] = harness.run(harness.attention_on(backend), *case.draw(), case.wrt)
    with harness.on_cpu(), jax.enable_x64():
        arguments, cotangents = jax.tree.map(np.float64, case.draw())
        del arguments["return_residual"]
        [exact] = harness.run(
            reference.attention, arguments | {"logits_soft_cap": np.array(value)}, cotangents, case.wrt
        )
    np.testing.assert_allclose(results["d_logits_soft_cap"], exact["d_logits_soft_cap"], rtol=5e-3)


def test_one_scan_body_serves_local_and_global_layers():
    x = np.random.default_rng(0).normal(size=(1, 40, 2, 8)).astype(np.float32)
    windows, caps = int32(7, 40, 3), np.array([2, np.inf, 5], np.float32)

    def layer(x, options):
        window, cap = options
        given = {"local_window_size": (window, 0), "logits_soft_cap": cap, "precision": "highest"}
        return x + pallas_flash.dot_product_attention(x, x, x, implementation="xla", **given), None

    expected = x
    for options in zip(windows.tolist(), caps.tolist(), strict=True):
        expected, _ = layer(expected, options)
    np.testing.assert_allclose(jax.lax.scan(layer, x, (windows, caps))[0], expected, rtol=1e-4, atol=1e-4)


def test_blocks_outside_a_traced_window_are_skipped():
    x = jax.ShapeDtypeStruct((1, 2048, 1, 64), jnp.bfloat16)
    config = pallas_flash.Config(block_q=128, block_kv=128)
    known, traced = (
        pallas_flash.explain(x, x, x, local_window_size=(size, 0), config=config)
        for size in (200, jnp.int32(200))
    )
    np.testing.assert_array_equal(traced.blocks(), known.blocks())
    assert traced.flops() == known.flops()


@pytest.mark.parametrize("value", [0.0, -1.0, np.nan])
def test_a_cap_that_is_not_positive(value):
    x = jnp.ones((1, 4, 1, 8))
    attend = lambda cap: pallas_flash.dot_product_attention(x, x, x, logits_soft_cap=cap)
    assert np.isnan(jax.jit(attend)(value)).all()
    with pytest.raises(ValueError, match="logits_soft_cap must be positive"):
        attend(jnp.float32(value))
