"""`jax.jvp` on the fused kernels."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from tests.core.test_captures import CLIPPED, gated, weights
from tests.support import harness, reference
from tests.support.absent_gpu import absent_h100s, compile_for_h100
from tests.support.backends import ampere_on_hopper, kernels_only, quick
from tests.support.host_devices import collectives, make_mesh
from tests.support.inputs import Case, blocky_mask, int32, normal, over, random_key, slopes
from tests.transforms.test_on_hopper import HOPPER, compiles, launches


@dataclasses.dataclass(frozen=True)
class Rounding:
    """As the reference's own, with operations that round a tangent as they do its value."""

    number_format: object

    def matmul(self, subscripts, a, b):
        if self.number_format is None:
            return jnp.einsum(subscripts, a, b, precision="highest")
        rounded = functools.partial(reference.round_to, number_format=self.number_format)
        product = jnp.einsum(subscripts, rounded(a), rounded(b), precision="highest")
        return product if self.number_format == reference.TF32 else rounded(product)


def varying(case, *names):
    case.wrt = names
    return case


def tangents_of(attend, arguments, directions):
    traced, constants = harness.split(arguments)

    @functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    def run(traced, directions):
        def function(variables):
            return attend(
                **{name: harness.as_closure(x) for name, x in (traced | constants | variables).items()}
            )

        return jax.jvp(function, ({name: traced[name] for name in directions},), (directions,))[1]

    return jax.device_get(run(traced, directions))


def check(case, backend, gain=1.0):
    """The library gets NaN past the lengths, in its inputs and their tangents."""
    arguments, _ = case.draw()
    rng = np.random.default_rng(0)
    draw = lambda x: np.asarray(gain * rng.normal(size=x.shape)).astype(x.dtype)
    directions = jax.tree.map(draw, {name: arguments[name] for name in case.wrt})
    definition = {name: x for name, x in arguments.items() if name not in harness.LIBRARY_OPTIONS}
    if "dropout_rate" in arguments:
        definition["dropout_keep"] = harness.dropout_pattern_of(arguments)
    widen = lambda x: x.astype(np.float32) if getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16) else x
    wide = jax.tree.map(widen, (definition, directions))
    narrow = reference.TF32 if case.dtype == jnp.float32 else case.dtype
    with harness.on_cpu():
        dense = (functools.partial(reference.attention, rounding=Rounding(x)) for x in (None, narrow))
        exact, plain = (tangents_of(attend, *wide) for attend in dense)
    poison = lambda arrays: harness.poison(arrays, (), harness.padding_of(case, arguments))[0]
    directions = {name: poison(arguments | directions)[name] for name in directions}
    attend = harness.attention_on(backend, forward_mode=True, return_residual=True)
    actual = tangents_of(attend, poison(arguments), directions)
    for name, *results in zip(("output", "residual"), actual, exact, plain, strict=True):
        reference.assert_accurate(name, *results, dtype=case.dtype, soft_cap="logits_soft_cap" in arguments)


SCALARS = {
    "scale": np.array(0.2, np.float32),
    "logits_soft_cap": np.array(2, np.float32),
    "alibi_slopes": slopes(),
}
LENGTHS = {"B": 2, "query_seq_lengths": int32(150, 60), "key_value_seq_lengths": int32(0, 131)}


@ampere_on_hopper("causal", "ragged", "wide", "float32", "features")
@quick(hopper=["causal"], ampere=["features"])
@kernels_only
@over(
    Case("causal", T=300, N=2, K=1, H=128, is_causal=True),
    Case("ragged", T=150, S=197, H=72, Hv=40, **LENGTHS),
    Case("wide", T=130, H=256, N=1, local_window_size=(70, 3)),
    Case("short", B=3, T=17, H=32),
    Case("one-query", T=1, S=300, N=4, K=1),
    Case("blocks", T=400, mask=blocky_mask("1NTS"), dropout_rate=0.2, dropout_rng=random_key()),
    Case("float16", T=200, dtype=jnp.float16, is_causal=True),
    Case("float32", T=150, N=4, K=2, dtype=jnp.float32, **LENGTHS),
    Case(
        "features",
        T=150,
        logits_soft_cap=5.0,
        bias=normal("1NTS"),
        alibi_slopes=slopes(),
        sinks=weights("N"),
        score_mod=CLIPPED,
        wrt=["bias", "sinks", "score_mod"],
    ),
    varying(Case("query", T=200), "query"),
    varying(Case("key", T=200, dtype=jnp.float32), "key"),
    varying(Case("value", T=200), "value"),
    varying(Case("sinks", T=100, sinks=weights("N")), "sinks"),
    varying(Case("gates", T=100, score_mod=Partial(gated, weights("BNT"))), "score_mod"),
    varying(Case("scalars", T=100, **SCALARS), "query", "scale", "logits_soft_cap", "alibi_slopes"),
)
def test_tangents(case, backend):
    check(case, backend)


@ampere_on_hopper()
@quick()
@kernels_only
@pytest.mark.parametrize("gain", [1e-12, 1e12])
def test_float32_tangents_may_have_any_size(gain, backend):
    check(Case("float32", T=150, dtype=jnp.float32, bias=normal("TS"), wrt=["bias"]), backend, gain)


def stopped_tangent_loss(attend, x, direction):
    output, tangent = jax.jvp(attend, (x,), (direction,))
    return ((output - jax.lax.stop_gradient(tangent)).astype(jnp.float32) ** 2).sum()


TRANSFORMATIONS = {
    "vmap": lambda f, x, d: jax.vmap(lambda d: jax.jvp(f, (x,), (d,))[1])(jnp.stack([d, x])),
    "linearize": lambda f, x, d: jax.linearize(f, x)[1](d),
    "hessian": lambda f, x, d: jax.jvp(jax.grad(lambda x: (f(x).astype(jnp.float32) ** 2).sum()), (x,), (d,))[
        1
    ],
    "stopped": lambda f, x, d: jax.grad(stopped_tangent_loss, 1)(f, x, d),
}


@ampere_on_hopper()
@quick()
@kernels_only
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_under_other_transformations(name, backend):
    arrays = np.random.default_rng(0).normal(size=(4, 1, 100, 1, 64)).astype(jnp.bfloat16)

    def run(attend, query, key, value, direction):
        return TRANSFORMATIONS[name](lambda x: attend(x, key, value), query, direction)

    actual = jax.jit(functools.partial(run, harness.attention_on(backend, forward_mode=True)))(*arrays)
    with harness.on_cpu():
        exact = jax.jit(functools.partial(run, jax.nn.dot_product_attention))(*arrays.astype(np.float32))
    # At most six roundings to bfloat16 lie between the inputs and the result.
    assert np.linalg.norm(np.float32(actual) - np.asarray(exact)) <= 6 * 2**-8 * np.linalg.norm(exact)


def kernels_in(function):
    x = jax.ShapeDtypeStruct((2, 1024, 4, 64), jnp.bfloat16)
    report = compile_for_h100(function, x, x)
    text = report.compiled.as_text()
    assert not report.serialized and not any(report.spill_bytes.values()) and " while(" not in text
    return sorted(re.findall(r"custom-call\(.*mosaic_gpu.*flash_(forward|tangent|backward)\b", text))


@compiles
def test_a_loss_that_stops_the_tangents_gradient_runs_on_the_kernels():
    attend = lambda x: harness.attention_on(HOPPER, forward_mode=True)(x, 2 * x, 3 * x)
    assert kernels_in(jax.grad(functools.partial(stopped_tangent_loss, attend))) == [
        "backward",
        "forward",
        "tangent",
    ]


@compiles
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_devices_divide_the_tangents_of_a_sequence(kind):
    mesh = make_mesh(kind, absent_h100s(8), sequence=4, heads=2)
    place = lambda shape, dtype, *spec: jax.ShapeDtypeStruct(
        shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec))
    )
    query, key = (
        place((1, 512, 4, 64), jnp.bfloat16, None, "sequence", "heads"),
        place((1, 512, 1, 64), jnp.bfloat16),
    )

    def attend(query, key, table):
        options = {
            "is_causal": True,
            "alibi_slopes": np.ones(4),
            "score_mod": lambda s, b, h, i, j: s + table[j - i],
        }
        return harness.attention_on(HOPPER, forward_mode=True, **options)(query, key, key)

    compiled = jax.jit(lambda *x: jax.jvp(attend, x, x)).lower(query, key, place((9,), jnp.float32)).compile()
    assert launches(compiled.as_text(), "flash_tangent") == 1 and collectives(compiled) == set()
