"""Calls on eight host devices, against the same call on one."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.tree_util import Partial

from pallas_flash import FallbackWarning, dot_product_attention, explain
from tests.sharding.sharded import over_batch_and_heads
from tests.support.host_devices import collectives, make_mesh, on_eight_devices
from tests.support.inputs import Case, documents, int32, normal, random_key, random_mask, slopes

small = functools.partial(Case, B=2, T=24, N=8, H=8, dtype=jnp.float32)
attend = functools.partial(dot_product_attention, implementation="xla", is_causal=True)
SPEC = P("data", None, "heads")


def tilt(table, s, b, h, i, j):
    return jnp.where(i > j + b, s + table[h] * (i - j) / 8, s)


def inputs(mesh, spec=SPEC, shape=(2, 16, 4, 8)):
    arrays = list(np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32))
    return arrays, jax.device_put(arrays, jax.NamedSharding(mesh, spec))


def gradient_of(function):
    return jax.grad(lambda *arrays: (function(*arrays) ** 2).sum(), (0, 1, 2))


def assert_close(actual, expected):
    chex.assert_trees_all_close(jax.device_get(actual), jax.device_get(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("style", ["Explicit", "Auto", "in_shardings", "shard_map"])
@on_eight_devices
def test_batch_and_heads_need_no_communication(style):
    case = small("plain", K=4, is_causal=True, segment_ids=documents(2), key_value_seq_lengths=int32(24, 9))
    sharded = over_batch_and_heads(case, style, segment_ids=P("data"), key_value_seq_lengths=P("data"))
    assert collectives(sharded.check_against_one_device()) == set()


@pytest.mark.parametrize(
    ("style", "heads", "key_heads"),
    [("Explicit", 8, 2), ("Explicit", 12, 3), ("Auto", 12, 3), ("in_shardings", 8, 2), ("shard_map", 8, 1)],
)
@on_eight_devices
def test_gradients_of_shared_arrays_are_summed(style, heads, key_heads):
    options = {"bias": normal("1NTS"), "sinks": normal("N"), "scale": np.asarray(0.4, np.float32)}
    case = small("shared", N=heads, K=key_heads, wrt=tuple(options), **options)
    specs = {"bias": P(None, "heads"), "sinks": P() if style == "Explicit" else P("heads")}
    sharded = over_batch_and_heads(case, style, key=P("data"), **specs)
    assert collectives(sharded.check_against_one_device()) == {"all-reduce"}


@pytest.mark.parametrize("style", ["Explicit", "Auto"])
@on_eight_devices
def test_features_see_global_indices(style):
    case = small(
        "indices",
        dropout_rate=0.3,
        dropout_rng=random_key(),
        alibi_slopes=slopes(),
        mask=random_mask("B1TS"),
        score_mod=Partial(tilt, normal("N")),
        mask_mod=lambda b, h, i, j: (i + j + b + h) % 3 > 0,
        wrt=("score_mod",),
    )
    compiled = over_batch_and_heads(case, style, mask=P("data")).check_against_one_device()
    assert collectives(compiled) == {"all-reduce"}


@on_eight_devices
def test_a_function_closes_over_a_shard():
    score_mod = Partial(
        lambda table, s, b, h, i, j: jnp.where(i > j, jax.nn.relu(s + table[h]), s), normal("N")
    )
    case = small("closure", score_mod=score_mod, wrt=("score_mod",))
    compiled = over_batch_and_heads(case, "shard_map", score_mod=P("heads")).check_against_one_device()
    assert collectives(compiled) == {"all-reduce"}


@pytest.mark.parametrize(("kind", "heads"), [("Explicit", "heads"), ("Explicit", None), ("Auto", "heads")])
@on_eight_devices
def test_vmap_over_a_sharded_axis(kind, heads):
    mesh = make_mesh(kind, data=2, **{"heads": 4} if heads else {})
    arrays, placed = inputs(mesh, P("data", None, None, heads), (2, 1, 16, 4, 8))
    step = jax.jit(gradient_of(jax.vmap(attend)))
    with jax.set_mesh(mesh):
        compiled = step.lower(*placed).compile()
    assert_close(compiled(*placed), step(*arrays))
    assert collectives(compiled) == set()


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
@on_eight_devices
def test_outside_jit(kind):
    arrays, placed = inputs(make_mesh(kind, data=2, heads=4))
    output = attend(*placed)
    assert output.sharding.is_equivalent_to(placed[0].sharding, 4)
    assert_close(output, attend(*arrays))


@pytest.mark.parametrize("first", ["Explicit", "Manual"])
@on_eight_devices
def test_a_mesh_with_two_kinds_of_axes(first):
    types = jax.sharding.AxisType
    mesh = jax.make_mesh((2, 4), ("data", "heads"), (types.Explicit, types.Auto))
    arrays, placed = inputs(mesh)
    reasons = []

    def function(*arrays):
        reasons.append(explain(*arrays).replicated)
        return attend(*arrays)

    if first == "Manual":
        function = jax.shard_map(function, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    with (
        jax.set_mesh(mesh),
        pytest.warns(FallbackWarning, match=r"along \('heads',\) does the same") as caught,
    ):
        gradients = jax.jit(gradient_of(function))(*placed)
    assert_close(gradients, jax.jit(gradient_of(attend))(*arrays))
    assert len(caught) == 1
    assert reasons[0] in str(caught[0].message)


@pytest.mark.slow
@on_eight_devices
def test_second_derivatives_on_an_explicit_mesh():
    arrays, placed = inputs(make_mesh("Explicit", data=2, heads=4))
    step = jax.jit(gradient_of(lambda *arrays: gradient_of(attend)(*arrays)[1] / 8))
    with jax.set_mesh(placed[0].sharding.mesh):
        compiled = step.lower(*placed).compile()
    assert_close(compiled(*placed), step(*arrays))
    assert collectives(compiled) == set()


@pytest.mark.parametrize("spec", [SPEC, P("data", "heads")], ids=["heads", "sequence"])
@on_eight_devices
def test_export_for_several_devices(spec):
    arrays, placed = inputs(make_mesh("Explicit", data=2, heads=4), spec)
    exported = jax.export.export(jax.jit(attend))(*placed)
    assert exported.nr_devices == 8
    assert_close(exported.call(*placed), attend(*arrays))


@on_eight_devices
def test_shardings_that_cannot_work():
    mesh = make_mesh("Explicit", data=2, heads=4)

    def array(*spec, length=16):
        return jax.ShapeDtypeStruct(
            (4, length, 4, 8), jnp.float32, sharding=jax.NamedSharding(mesh, P(*spec))
        )

    def refused(message, query, key, **options):
        with pytest.raises(ValueError, match=re.escape(message)):
            explain(query, key, key, **options)

    refused("Shard the heads instead", array(None, None, None, "heads"), array())
    refused("Use jax.reshard", array("data"), array("heads"))
    refused("Use jax.reshard", array("data"), array(None, None, "data"))
    refused("query needs a length that is a multiple of 4, got 1", array(length=1), array(None, "heads"))
