"""The portable backend as an accelerator gets it: in large steps over a few heads, with 16-bit matmuls."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import pallas_flash
from pallas_flash.backends.xla import configs
from pallas_flash.core.config import Target
from tests.support import absent_gpu, caches, harness, reference
from tests.support.backends import portable_only, quick
from tests.support.host_devices import collectives, make_mesh, on_eight_devices
from tests.support.inputs import Case, documents, int32, normal, over, random_key, slopes

attend = functools.partial(pallas_flash.dot_product_attention, implementation="xla")
slow = pytest.mark.slow


@pytest.fixture
def small_steps(monkeypatch):
    take_small_steps(monkeypatch)


def take_small_steps(monkeypatch):
    """An accelerator whose steps hold 2 ** 13 scores. Its name keeps these traces from other tests."""
    monkeypatch.setattr(
        "pallas_flash.dispatch.target.target_of", lambda _: Target("gpu", "one with small steps")
    )
    monkeypatch.setattr(configs, "STEP_BYTES", 2**15)
    monkeypatch.setattr(configs, "LEAST_SCORES", 1)
    monkeypatch.setattr(configs, "EFFICIENT_SIDE", 64)


def by_sequence_and_head(table, s, b, h, i, j):
    return s * table[b, h]


OPERANDS = {
    "bias": normal("1NTS"),
    "alibi_slopes": slopes(),
    "sinks": normal("N"),
    "score_mod": Partial(by_sequence_and_head, normal("BN", jnp.float32)),
}
SEQUENCES = {"query_seq_lengths": int32(*range(30, 19, -1)), "key_value_seq_lengths": int32(*range(0, 33, 3))}


ONE_KEY = {"B": 2, "T": 5, "S": 1, "N": 4, "K": 2, "H": 16}


@portable_only
@over(
    Case("hidden", **ONE_KEY, query_seq_lengths=int32(3, 5), key_value_seq_lengths=int32(1, 0)),
    Case("dropout", **ONE_KEY, dropout_rate=0.4, dropout_rng=random_key(), bias=normal("1NTS"), wrt=["bias"]),
    Case("sinks", **ONE_KEY, sinks=normal("N"), wrt=["sinks"]),
)
def test_a_single_key(case, backend):
    harness.check(case, backend)


@quick(xla=["one-step", "sequences-left-over"])
@portable_only
@over(
    Case("one-step", B=2, T=20, S=33, N=4, K=2, H=16, is_causal=True, return_residual=True),
    # Eight sequences fit in a step, so three are left over.
    Case("sequences-left-over", B=11, T=30, N=1, H=16, bias=normal("B1TS"), wrt=["bias"], **SEQUENCES),
    Case("heads-then-sequences", B=3, T=40, N=4, K=2, H=16, wrt=OPERANDS, **OPERANDS),
    Case("skipping", B=2, T=150, N=4, K=2, H=16, dtype=jnp.float16, is_causal=True, segment_ids=documents(2)),
    Case("heads-left-over", T=30, N=11, H=16, bias=normal("1NTS"), wrt=["bias"], marks=slow),
    Case("two-batch-axes", B=(2, 3), T=50, H=16, dropout_rate=0.2, dropout_rng=random_key(), marks=slow),
    Case("long-rows", T=70, S=1100, H=16, dtype=jnp.float32, precision="highest", marks=slow),
    Case("few-queries", B=2, T=3, S=900, N=4, K=1, H=16, key_value_seq_lengths=int32(800, 9), marks=slow),
)
def test_results_and_gradients(case, backend, small_steps):
    harness.check(case, backend)


@portable_only
@pytest.mark.parametrize(
    "step",
    [
        caches.Step("one-step", (20, 0), H=16),
        caches.Step("several", (300, 0, 37), (70, 31, 0), T=70, H=16, page_size=16),
    ],
    ids=lambda step: step.name,
)
def test_a_cache(step, backend, small_steps):
    caches.check(step, backend)


@slow
@pytest.mark.parametrize("length", [48, 150])
def test_second_derivatives_in_bfloat16_meet_the_accuracy_rule(length, small_steps):
    case = Case("hessian", B=3, T=length, N=4, K=2, H=16)
    arguments, (cotangent, _) = case.draw()
    point = arguments["query"], arguments["key"], arguments["value"]

    @functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_allow_excess_precision": False})
    def second_derivatives(function, point, cotangent):
        def step(*point):
            output, pull_back = jax.vjp(function, *point)
            return output, *pull_back(cotangent)

        return jax.jvp(step, point, (cotangent, point[2], point[1]))[1]

    def dense(*point):
        # The reference's own matmul has no forward-mode rule.
        matmul = lambda subscripts, a, b: jnp.einsum(subscripts, *(x.astype(point[0].dtype) for x in (a, b)))
        rounding = types.SimpleNamespace(matmul=lambda *given: matmul(*given).astype(jnp.float32))
        return reference.attention(*point, is_causal=True, rounding=rounding)[0].astype(point[0].dtype)

    ours = second_derivatives(functools.partial(attend, is_causal=True, forward_mode=True), point, cotangent)
    with harness.on_cpu():
        plain = second_derivatives(dense, point, cotangent)
        exact = second_derivatives(dense, *jax.tree.map(np.float32, (point, cotangent)))
    for name, *results in zip(("output", *case.wrt), ours, exact, plain, strict=True):
        reference.assert_accurate(name, *results, dtype=case.dtype)


@slow
@on_eight_devices
def test_derivatives_on_an_auto_mesh_stay_divided():
    sharding = jax.NamedSharding(make_mesh("Auto", data=8), jax.P("data"))
    x = jax.ShapeDtypeStruct((8, 40, 4, 16), jnp.float32, sharding=sharding)
    tangent = lambda x: jax.jvp(lambda x: attend(x, x, x, forward_mode=True), (x,), (x,))[1]
    with pytest.MonkeyPatch.context() as monkeypatch:
        take_small_steps(monkeypatch)
        assert not collectives(jax.jit(tangent).lower(x).compile())


def test_a_symbolic_batch_stays_whole(small_steps):
    case = Case("symbolic", B=3, T=40, N=4, H=16, dtype=jnp.float32)
    query = case.draw()[0]["query"]
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 40, 4, 16"), query.dtype)
    exported = jax.export.export(jax.jit(lambda x: attend(x, x, x, precision="highest")))(shape)
    np.testing.assert_allclose(exported.call(query), reference.attention(query, query, query)[0], atol=1e-4)


def test_a_cpu_keeps_small_tiles_and_an_accelerator_skips_only_in_long_rows(monkeypatch):
    def tile(platform, length):
        monkeypatch.setattr("pallas_flash.dispatch.target.target_of", lambda _: Target(platform, platform))
        x = jax.ShapeDtypeStruct((2, length, 16, 64), jnp.bfloat16)
        config = pallas_flash.explain(x, x, x, is_causal=True, implementation="xla").config
        return config.block_q, config.block_kv

    assert [tile("cpu", 2048), tile("gpu", 2048), tile("gpu", 8192)] == [
        (128, 128),
        (2048, 2048),
        (1024, 1024),
    ]


@slow
@pytest.mark.compile
@pytest.mark.parametrize(
    ("shape", "dtype", "layers"),
    [
        ((64, 1024, 16, 8), jnp.bfloat16, 1),
        ((1, 65536, 1, 8), jnp.float32, 1),
        ((1, 2048, 16, 8), jnp.bfloat16, 12),  # One step, whose scores no layer may keep.
    ],
    ids=["many-sequences", "long", "layers"],
)
def test_training_on_a_gpu_takes_under_two_gibibytes(shape, dtype, layers):
    def loss(query, key, value):
        for _ in range(layers):
            query = attend(query, key, value)
        return query.astype(jnp.float32).sum()

    x = jax.ShapeDtypeStruct(shape, dtype)
    compiled = absent_gpu.compile_for("sm_90", jax.grad(loss, (0, 1, 2)), x, x, x).compiled
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 2**30
