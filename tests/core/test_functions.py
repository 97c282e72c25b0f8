"""`score_mod` and `mask_mod`: what runs fused, and what goes to the portable backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import pallas_flash
from tests.support import harness
from tests.support.backends import also_interpreted, kernels_only, portable_only, quick
from tests.support.inputs import Case, documents, int32, normal, over, slopes


def causal(b, h, i, j):
    return j <= i


def prefix_lm(prefix_lengths, b, h, i, j):
    return (j < prefix_lengths[b]) | (j <= i)


def same_document(ids, b, h, i, j):
    return ids[0][i] == ids[0][j]


def same_document_in_batch(ids, b, h, i, j):
    return ids[b, i] == ids[b, j]


def alibi(head_slopes, s, b, h, i, j):
    return s + head_slopes[h] * (j - i)


def tempered(temperature, s, b, h, i, j):
    return s / temperature


def token_terms(query_gain, key_shift, s, b, h, i, j):
    return s * query_gain[i] + key_shift[j]


@functools.partial(jnp.vectorize, excluded={0})  # The reference calls it on arrays.
def many_operations(table, s, b, h, i, j):
    s = jax.nn.gelu(s, approximate=False) + jax.nn.softplus(s) + jax.nn.sigmoid(s) ** 2
    s = jax.lax.cond(i > j, lambda: s, lambda: -s) * 2 ** (-(h + 1) / 2)
    waves = jnp.sin(jnp.round(i / 4)) + jnp.log1p(jnp.floor(j / 8)) / jnp.sqrt(1.0 + i)
    return s + waves + jnp.take(table[h], (i - j) % 33) + ((i >> 2) ^ j) // 64


def relative_position(table, s, b, h, i, j):
    return s + table[h, jnp.clip(j - i, -16, 16) + 16]


@quick(xla=["identity", "ignores-the-score"], hopper=["alibi-and-causal"], ampere=["alibi-and-causal"])
@over(
    Case("identity", T=70, score_mod=lambda s, b, h, i, j: s, marks=portable_only),
    Case("ignores-the-score", T=70, score_mod=lambda s, b, h, i, j: jnp.cos(0.1 * j), marks=portable_only),
    Case("nonlinear", T=197, H=128, score_mod=lambda s, b, h, i, j: 3 * jnp.tanh(s) + 0.1 * s * s),
    Case(
        "every-coordinate",
        B=(2, 2),
        T=150,
        N=4,
        K=2,
        query_offset=5,
        score_mod=lambda s, b, h, i, j: jnp.where((i + 2 * j) % 5 == (b + 2 * h) % 5, 2 * s, s - 1),
    ),
    Case("masks-with-infinity", T=300, score_mod=lambda s, b, h, i, j: jnp.where(j > i + 9, s, -jnp.inf)),
    Case("traced-scalar", T=150, score_mod=Partial(tempered, np.array(0.6, np.float32))),
    Case(
        "alibi-and-causal",
        T=260,
        score_mod=Partial(alibi, slopes()),
        mask_mod=causal,
        marks=also_interpreted,
    ),
    Case(
        "vectors-by-query-and-key",
        T=140,
        S=200,
        N=1,
        score_mod=Partial(token_terms, normal("T", jnp.float32), normal("S", jnp.float32)),
        marks=also_interpreted,
    ),
    Case("many-operations", T=150, score_mod=Partial(many_operations, normal((2, 33)))),
    Case("constant-vector", T=150, score_mod=lambda s, b, h, i, j: s * jnp.array([0.5, 1.5])[h]),
)
def test_score_mod(case, backend):
    harness.check(case, backend)


@quick("hopper")
@also_interpreted
def test_a_slope_of_nan_at_hidden_scores_stays_out_of_the_gradients(backend):
    x, bias = np.random.default_rng(0).normal(size=(2, 1, 64, 1, 64)).astype(jnp.bfloat16)

    def gradients(distance):
        score_mod = lambda s, b, h, i, j: s * jnp.sqrt(distance(i - j) / 64)
        attend = harness.attention_on(backend, is_causal=True, score_mod=score_mod)
        loss = lambda bias, scale: attend(x, x, x, bias, scale=scale).astype(jnp.float32).sum()
        return jax.jit(jax.grad(loss, (0, 1)))(bias[0, :, 0].astype(np.float32), np.float32(0.1))

    for found, expected in zip(gradients(lambda d: d), gradients(jnp.abs), strict=True):
        assert np.isfinite(expected).all() and np.any(expected)
        np.testing.assert_array_equal(found, expected)


@quick(xla=["prefix-lm", "documents"], hopper=["prefix-lm"])
@over(
    Case("prefix-lm", B=2, T=260, N=1, mask_mod=Partial(prefix_lm, int32(150, 7)), marks=also_interpreted),
    Case("documents", T=700, H=128, mask_mod=Partial(same_document, documents(4)), is_causal=True),
    Case("documents-per-sequence", B=2, T=400, mask_mod=Partial(same_document_in_batch, documents(3))),
    Case("block-sparse", T=900, N=4, K=2, mask_mod=lambda b, h, i, j: (i // 128 + j // 128 + h) % 3 == 0),
    # Neither of these shows at the corners of a block.
    Case("one-key", T=400, mask_mod=lambda b, h, i, j: (j == 200) | (j == i), marks=portable_only),
    Case("all-but-one-key", T=400, mask_mod=lambda b, h, i, j: j != 200, marks=portable_only),
    Case("traced-offset", B=2, T=200, S=500, mask_mod=causal, query_offset=int32(300, -150)),
    Case("hides-everything", T=70, mask_mod=lambda b, h, i, j: j < 0, marks=portable_only),
    Case("by-head-only", T=70, mask_mod=lambda b, h, i, j: h == 1, marks=portable_only),
)
def test_mask_mod(case, backend):
    harness.check(case, backend)


def sorted_noise(s, b, h, i, j):
    return s + jnp.sort(jnp.stack(jnp.broadcast_arrays(i % 3, j % 4, h), axis=-1))[..., 1]


def interpolated(s, b, h, i, j):
    return jnp.interp(s, jnp.array([-9.0, 0.0, 9.0]), jnp.array([-4.0, 0.0, 4.0])) + jnp.ldexp(s, -(j % 3))


def stepped(gains, s, b, h, i, j):
    return s * gains[(s > 0).astype(jnp.int32)]


def turned(s, b, h, i, j):
    return (s.astype(jnp.complex64) * jnp.exp(0.1j * (i - j))).real


# By what the warning or the error must name.
PORTABLE_CASES = {
    "indexes by the score itself": Case(
        "learned-steps", T=150, score_mod=Partial(stepped, normal((2,), jnp.float32)), wrt=["score_mod"]
    ),
    "score_mod uses the operation 'sort'": Case("sort", T=150, score_mod=sorted_noise),
    "score_mod uses .*interp": Case("interpolated", T=70, score_mod=interpolated),
    "score_mod uses complex64": Case("complex", T=70, score_mod=turned),
}


@quick(xla=["learned-steps", "sort", "interpolated"])
@portable_only
@over(*PORTABLE_CASES.values())
def test_portable_backend_takes_any_function(case, backend):
    harness.check(case, backend)


@kernels_only
@pytest.mark.parametrize("cause", PORTABLE_CASES, ids=lambda cause: PORTABLE_CASES[cause].name)
def test_default_implementation_falls_back_with_one_warning(cause, backend):
    with pytest.warns(pallas_flash.FallbackWarning, match=cause) as caught:
        harness.check(PORTABLE_CASES[cause], backend, pallas_flash.dot_product_attention)
    assert [w.category for w in caught].count(pallas_flash.FallbackWarning) == 1


@kernels_only
@pytest.mark.parametrize("cause", PORTABLE_CASES, ids=lambda cause: PORTABLE_CASES[cause].name)
@pytest.mark.parametrize("generic", [False, True], ids=["by-name", "pallas"])
def test_named_kernel_refuses(generic, cause, backend):
    case = PORTABLE_CASES[cause]
    name = "pallas" if generic else backend.name
    attend = functools.partial(pallas_flash.dot_product_attention, implementation=name)
    with pytest.raises(ValueError, match=cause):
        harness.run(attend, *case.draw(), case.wrt)


def first_row_of_a_ramp(backend, **options):
    """Equal scores, and `value[j] = j`: a row's output is the mean of the keys that it sees."""
    zeros = jnp.zeros((1, 128, 2, 64), jnp.bfloat16)
    ramp = zeros + jnp.arange(128, dtype=jnp.bfloat16).reshape(1, -1, 1, 1)
    return float(harness.attention_on(backend, **options)(zeros, zeros, ramp)[0, 0, 0, 0])


@pytest.mark.parametrize(
    ("name", "function", "expected"),
    [
        ("score_mod", lambda s, b, h, i, j: s + jnp.where(j <= i, 0, -10000), 0),
        ("score_mod", lambda s, b, h, i, j: s + (j > i) * (i - j), 0.582),
        ("score_mod", lambda s, b, h, i, j: (s - j) * jnp.where(h == 0, 1, 4 // h), 0.582),
        ("mask_mod", lambda b, h, i, j: jnp.where(j < 16, 0, i - j) >= 0, 7.5),
        ("mask_mod", lambda b, h, i, j: (i - j) ** 2.0 < 25, 2),
        ("mask_mod", lambda b, h, i, j: abs(i - j) ** 0.5 >= 6, 81.5),
    ],
)
def test_ramp(name, function, expected, backend):
    assert first_row_of_a_ramp(backend, **{name: function}) == pytest.approx(expected, rel=2**-8)


ROUNDING_MASKS = {
    "octaves": lambda b, h, i, j: jnp.floor(jnp.log2(abs(i - j) + 1.0)) % 2 == h % 2,
    "thirds": lambda b, h, i, j: (jnp.floor(i / 3) == jnp.floor(j / 3 + b)) | (jnp.cbrt(i * j) == 6),
    "search": lambda b, h, i, j: (
        jnp.searchsorted(jnp.array([9, 70]), i) == jnp.searchsorted(jnp.array([9, 70]), j)
    ),
}


@kernels_only
@pytest.mark.parametrize("queries", [150, 2])
@pytest.mark.parametrize("name", ROUNDING_MASKS)
def test_mask_equals_the_portable_backends(name, queries, backend):
    def pattern(implementation):
        attend = functools.partial(pallas_flash.dot_product_attention, implementation=implementation)
        options = {"mask_mod": ROUNDING_MASKS[name], "query_offset": int32(150 - queries, 7)}
        return harness.dropout_pattern(attend, (2,), 2, queries, 150, jnp.bfloat16, **options)

    expected = pattern("xla")
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(pattern(backend.name), expected)


@kernels_only
def test_mask_whose_bits_would_be_too_many_is_refused(backend):
    x = jax.ShapeDtypeStruct((1, 2**17, 2, 64), jnp.bfloat16)
    with pytest.raises(ValueError, match=r"mask_mod rounds floats in .* 4294967296 bytes"):
        pallas_flash.explain(x, x, x, mask_mod=ROUNDING_MASKS["octaves"], implementation=backend.name)


def on_scalars(function):
    """For the reference, which calls a function on arrays."""
    return lambda table, *arguments: jnp.vectorize(functools.partial(function, table))(*arguments)


@quick(xla=["tails", "bfloat16-slopes"])
@over(
    Case(
        "tails",
        T=70,
        score_mod=lambda s, b, h, i, j: jnp.log(jax.nn.softplus(s - 19)) + jnp.cos(65535.0 + i * j),
    ),
    Case("erf", T=70, score_mod=lambda s, b, h, i, j: jax.nn.gelu(s, approximate=False) + jax.lax.erf(s)),
    Case(
        "bfloat16-slopes",
        T=70,
        score_mod=Partial(lambda x, s, b, h, i, j: s + x[h] * (j - i), np.array([0.25, 0.5], jnp.bfloat16)),
    ),
    Case(
        "small-arrays",
        T=70,
        score_mod=Partial(
            on_scalars(lambda x, s, b, h, i, j: jnp.select([i > j, i == j], [s, 0.0], s * (x[i] @ x[j]))),
            normal((70, 3), jnp.float32, deviation=0.5),
        ),
        mask_mod=Partial(
            on_scalars(lambda x, b, h, i, j: jnp.any(j == x) | (jnp.sum(i >= x) == jnp.sum(j >= x))),
            int32(3, 20, 41),
        ),
        marks=also_interpreted,
    ),
)
def test_functions_that_stay_on_the_kernels(case, backend):
    harness.check(case, backend)


def test_tables_of_64_bits(backend):
    with jax.enable_x64():
        times, gains = 2**40 + jnp.arange(128) ** 2, jnp.array([1e-3, 2e-3])
        functions = {
            "mask_mod": lambda b, h, i, j: times[j] - times[i] <= 100,
            "score_mod": lambda s, b, h, i, j: s - gains[h] * (times[j] - 2**40),
        }
        expected = np.average(np.arange(11), weights=np.exp(-1e-3 * np.arange(11) ** 2))
        assert first_row_of_a_ramp(backend, **functions) == pytest.approx(expected, rel=2**-8)


@pytest.mark.parametrize("rule", ["custom_vjp", "custom_jvp"])
def test_functions_that_differ_only_in_their_derivative(rule, backend):
    def damped(gain):
        identity = getattr(jax, rule)(lambda s: s)
        if rule == "custom_vjp":
            identity.defvjp(lambda s: (s, None), lambda _, d: (gain * d,))
        else:
            identity.defjvp(lambda s, ds: (s[0], gain * ds[0]))
        return harness.attention_on(backend, score_mod=lambda s, b, h, i, j: identity(s))

    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 64, 1, 64), jnp.bfloat16)
    whole, half, none = (jax.grad(lambda q, g=g: damped(g)(q, k, v).sum())(q) for g in (1.0, 0.5, 0.0))
    assert whole.any() and not none.any()
    np.testing.assert_array_equal(2 * half, whole)


@pytest.mark.parametrize(
    ("name", "function", "advice"),
    [
        ("score_mod", lambda s, b, h, i, j: j <= i, "returned a boolean.*mask_mod"),
        ("mask_mod", lambda b, h, i, j: jnp.where(j <= i, 0, -10000), "returns an integer.*score_mod"),
    ],
)
def test_function_of_the_other_kind_warns(name, function, advice):
    x = jnp.ones((1, 4, 1, 8))
    with pytest.warns(UserWarning, match=f"{name} {advice}"):
        pallas_flash.dot_product_attention(x, x, x, implementation="xla", **{name: function})
