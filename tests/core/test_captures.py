"""Gradients of the arrays that a `score_mod` closes over."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import pallas_flash
from pallas_flash.backends.gpu.common.user_functions import captures, distances
from pallas_flash.core.features.functions import trace_function
from tests.core.test_functions import alibi, relative_position, tempered, token_terms
from tests.support import harness
from tests.support.backends import also_interpreted, ampere_on_hopper, hardware_only, kernels_only, quick
from tests.support.inputs import Case, Recipe, documents, int32, normal, over, random_key, slopes

learned = functools.partial(Case, wrt=["score_mod"])
weights = functools.partial(normal, dtype=jnp.float32)


def t5(table, s, b, h, i, j):
    """Eight buckets on each side: four of one distance, and four that grow geometrically."""
    size = jnp.abs(j - i)
    far = jnp.minimum(4 + (jnp.log(jnp.maximum(size, 4) / 4 + 0.01) / np.log(16) * 4).astype(jnp.int32), 7)
    return s + table[8 * (j > i).astype(jnp.int32) + jnp.where(size < 4, size, far), h]


def swin(table, s, b, h, i, j):
    width = (len(table) + 1) // 2
    return s + table[i // width - j // width + width - 1, i % width - j % width + width - 1, h]


def gated(gates, s, b, h, i, j):
    return s * jax.nn.sigmoid(gates[b, h, i]) + gates[b, h, i] - gates[b, h, j]


def low_rank(left, right, s, b, h, i, j):
    return s + (left[i] * right[j]).sum(-1)


def by_kind(table, kinds, s, b, h, i, j):
    return s + table[kinds[b, i].astype(jnp.int32), kinds[b, j].astype(jnp.int32)]


def squashed(gates, s, b, h, i, j):
    return jax.nn.softplus(s * gates[h, j]) + jax.nn.gelu(s)


T5 = Partial(t5, weights((16, 2)))
CLIPPED = Partial(relative_position, weights((2, 33)))
KINDS = Recipe(lambda case, rng: rng.integers(0, 3, case.shape("BT")).astype(np.float32))


@ampere_on_hopper("t5", "gates")
@quick(xla=["t5", "gates"], hopper=["t5"], ampere=["gates"])
@also_interpreted
@over(
    learned("t5", B=2, T=150, score_mod=T5),
    learned("t5-offsets", B=2, T=70, S=300, query_offset=int32(230, 9), is_causal=True, score_mod=CLIPPED),
    learned("t5-float32", T=200, H=128, dtype=jnp.float32, score_mod=CLIPPED, deterministic_backward=True),
    learned("t5-short", B=3, T=24, score_mod=T5),
    learned("swin", B=5, T=49, H=32, score_mod=Partial(swin, normal((13, 13, 2)))),
    learned("slopes", N=4, K=2, T=200, is_causal=True, score_mod=Partial(alibi, slopes())),
    learned(
        "temperature", T=150, logits_soft_cap=4.0, score_mod=Partial(tempered, np.array(0.6, np.float32))
    ),
    learned("gates", B=2, T=100, score_mod=Partial(gated, weights("BNT")), deterministic_backward=True),
    learned("squashed", T=100, score_mod=Partial(squashed, weights("NS"))),
    learned("low-rank", T=100, score_mod=Partial(low_rank, weights((100, 2)), weights((100, 2)))),
    learned(
        "kinds", B=2, T=130, segment_ids=documents(2), score_mod=Partial(by_kind, weights((3, 3)), KINDS)
    ),
    learned(
        "vectors-with-lengths-and-dropout",
        T=140,
        S=200,
        score_mod=Partial(token_terms, weights("T"), weights("S")),
        query_seq_lengths=int32(100),
        key_value_seq_lengths=int32(150),
        dropout_rate=0.2,
        dropout_rng=random_key(),
    ),
)
def test_gradients(case, backend):
    harness.check(case, backend)


@ampere_on_hopper()
@hardware_only
@over(learned("many-blocks", B=3, T=1100, score_mod=T5, deterministic_backward=True))
def test_bits_repeat(case, backend):
    harness.check(case, backend)


@ampere_on_hopper()
@quick()
@kernels_only
@pytest.mark.parametrize("maps_the_table", [False, True])
def test_each_element_of_a_vmap_gets_its_own_gradient(maps_the_table, backend):
    rng = np.random.default_rng(0)
    x, tables = rng.normal(size=(2, 1, 80, 2, 64)).astype(jnp.bfloat16), rng.normal(size=(2, 16, 2))
    tables = tables.astype(np.float32) if maps_the_table else tables[0].astype(np.float32)

    def gradients(implementation, x):
        def loss(table, x):
            options = {"score_mod": functools.partial(t5, table), "implementation": implementation}
            return (pallas_flash.dot_product_attention(x / 2, x[:, ::-1], x, **options) ** 2).sum()

        return jax.jit(jax.vmap(jax.grad(loss), (0 if maps_the_table else None, 0)))(tables, x)

    with harness.on_cpu():
        exact = np.asarray(gradients("xla", x.astype(np.float32)))
    np.testing.assert_allclose(gradients(backend.name, x), exact, atol=0.02 * np.abs(exact).max())


TABLE = jnp.zeros(9, jnp.float32)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda s, b, h, i, j: s + TABLE[j - i], 1),
        (lambda s, b, h, i, j: s * TABLE[jnp.abs(-j + 3 + i) // 2] + jnp.tanh(TABLE[h + i - j]), 2),
        (functools.partial(t5, TABLE[:, None]), 1),
        (lambda s, b, h, i, j: s + TABLE[(j > -i).astype(jnp.int32)], 0),
        (lambda s, b, h, i, j: s + TABLE[h] * (j - i), 0),
        (lambda s, b, h, i, j: s + TABLE[j + i], 0),
        (lambda s, b, h, i, j: s + TABLE[j - i - i], 0),
        (lambda s, b, h, i, j: s + TABLE[j // 7 - i // 7], 0),
        (lambda s, b, h, i, j: s + TABLE[j.astype(jnp.int8) - i.astype(jnp.int8)], 0),
        (lambda s, b, h, i, j: s + TABLE[j - i + (s > 0)], 0),
    ],
)
def test_only_lookups_by_the_distance_are_tabulated(function, count):
    types = [jnp.float32, *[jnp.int32] * 4]
    traced = trace_function("score_mod", function, types, jnp.float32, 1, harness.on_cpu)
    assert len(distances.find_values(traced.program.jaxpr)) == count


@pytest.mark.parametrize(
    ("function", "depends_on"),
    [
        (lambda s, b, h, i, j: jax.nn.softplus(s * TABLE[j]), "j"),
        (lambda s, b, h, i, j: jnp.tanh(s) * jnp.exp(TABLE[h]) + jnp.log1p(i * 1.0), "h"),
        (lambda s, b, h, i, j: jnp.logaddexp(s, TABLE[jnp.abs(i - b)]), "bi"),
        (lambda s, b, h, i, j: s + TABLE[jnp.tanh(s).astype(jnp.int32)], "s"),
    ],
)
def test_the_place_of_a_read_depends_on_its_index_alone(function, depends_on):
    types = [jnp.float32, *[jnp.int32] * 4]
    program = trace_function("score_mod", function, types, jnp.float32, 1, harness.on_cpu).program
    assert captures._reads(program, 0).by_arguments == [name in depends_on for name in "sbhij"]


@ampere_on_hopper()
@quick()
@kernels_only
@pytest.mark.parametrize("length", [64, 200])
def test_the_gradient_reaches_the_bucket_that_was_read(length, backend):
    """Each of these distances lies on the edge between two buckets. Only one bucket has any weight."""
    zeros = jnp.zeros((1, length, 1, 64), jnp.bfloat16)

    def residual(table):
        bucket = lambda distance: (jnp.exp(jnp.log(1.0 + jnp.abs(distance))) / 3).astype(jnp.int32)
        attend = harness.attention_on(backend, score_mod=lambda s, b, h, i, j: s + table[bucket(j - i)])
        return attend(zeros, zeros, zeros, return_residual=True)[1][0, 0, 0]

    for gradient, table in zip(
        jax.jit(jax.vmap(jax.grad(residual)))(tables := 40 * jnp.eye(22)), tables, strict=True
    ):
        np.testing.assert_allclose(gradient, table / 40, atol=1e-3)
