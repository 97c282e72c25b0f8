"""`return_max_logit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import pallas_flash
from tests.support import harness, reference
from tests.support.backends import also_interpreted, ampere_on_hopper, quick
from tests.support.inputs import Case, Recipe, int32, normal, over, random_key


def growing(case, rng):
    """Later blocks of the walk raise the maximum a little, so that a lazy one stays behind."""
    return (rng.normal(size=case.shape("BSKH")) * np.linspace(1.5, 0.5, case.S)[:, None, None]).astype(
        case.dtype
    )


def largest_scores(attend, arguments):
    traced, constants = harness.split(arguments)
    return jax.device_get(jax.jit(lambda x: attend(**x, **constants, return_max_logit=True))(traced))


GROWING = {"key": Recipe(growing)}


@ampere_on_hopper("causal")
@quick(hopper=["causal"])
@also_interpreted
@over(
    Case("causal", T=400, N=1, is_causal=True, **GROWING),
    Case(
        "empty-rows",
        B=2,
        T=150,
        S=300,
        H=128,
        query_seq_lengths=int32(150, 9),
        key_value_seq_lengths=int32(0, 260),
    ),
    Case(
        "features", T=300, logits_soft_cap=2.0, bias=normal("1NTS"), sinks=normal("N", mean=20.0), **GROWING
    ),
    Case("dropout", T=200, dropout_rate=0.9, dropout_rng=random_key()),
    Case("short", B=3, T=20, is_causal=True),
    Case("decode", T=1, S=1000, N=4, K=1, **GROWING),
    Case("split-keys", T=70, S=4000, N=1, **GROWING),
    Case("split-float32", T=70, S=4000, N=1, dtype=jnp.float32, **GROWING),
    Case("wide", T=300, N=1, H=264, **GROWING),
    Case("no-keys", T=3, S=0),
)
def test_it_is_the_largest_visible_score(case, backend):
    arguments, _ = case.draw()
    *_, actual = largest_scores(harness.attention_on(backend), arguments)
    expected = np.full(case.shape("BTN"), -np.inf)
    if case.S:
        with harness.on_cpu():
            definition = {name: x for name, x in arguments.items() if not name.startswith("dropout")}
            *_, expected = largest_scores(reference.attention, definition)
    is_rounded = "logits_soft_cap" in arguments or (case.dtype == jnp.float32 and backend.has_tf32_accuracy)
    assert actual.dtype == jnp.float32
    np.testing.assert_allclose(actual, expected, atol=5e-3 if is_rounded else 2e-5)


@ampere_on_hopper()
@quick()
@also_interpreted
def test_it_changes_nothing_else_and_has_no_gradient(backend):
    arguments, _ = Case("same", T=300, is_causal=True, **GROWING).draw()

    def loss(query, **options):
        attend = harness.attention_on(backend, return_residual=True, deterministic_backward=True)
        output, residual, *largest = attend(**arguments | {"query": query}, **options)
        return (output.astype(jnp.float32) ** 2).sum() + residual.sum() + sum(
            x.sum() for x in largest
        ), residual

    plain, asked = (
        jax.jit(jax.grad(functools.partial(loss, return_max_logit=x), has_aux=True))(arguments["query"])
        for x in (False, True)
    )
    jax.tree.map(np.testing.assert_array_equal, *jax.device_get((plain, asked)))


def test_fp8_gives_the_score_that_it_computed():
    arguments, _ = Case("fp8", T=300, is_causal=True).draw()
    exact, rounded = (
        largest_scores(functools.partial(pallas_flash.dot_product_attention, quantization=x), arguments)[1]
        for x in (None, pallas_flash.FP8())
    )
    assert 0 < np.abs(exact - rounded).max() < 0.3
