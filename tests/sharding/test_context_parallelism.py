"""Queries that are sharded over the sequence, with keys that are whole or gathered."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.tree_util import Partial

from pallas_flash import FP8, FallbackWarning, checkpoint_policy, explain
from tests.sharding.sharded import over_queries, over_sequence
from tests.sharding.test_ring import ALL_THREE
from tests.sharding.test_sharding import assert_close, attend, gradient_of, inputs, tilt
from tests.support import reference
from tests.support.host_devices import collectives, make_mesh, on_eight_devices
from tests.support.inputs import Case, documents, int32, normal, random_key, random_mask, slopes

small = functools.partial(Case, B=2, T=24, N=4, K=2, H=8, dtype=jnp.float32, return_residual=True)
TOKENS, WHOLE, WITHIN = P(None, "sequence"), P(), P(None, None, None, "sequence")
both_meshes = pytest.mark.parametrize("kind", ["Explicit", "Auto"])

# ALiBi has no offset here, so a device gains an operand ahead of the table whose gradient is wanted.
EVERYTHING = small(
    "everything",
    is_causal=True,
    query_seq_lengths=int32(24, 7),
    key_value_seq_lengths=int32(19, 24),
    mask=random_mask("B1TS", 0.9),
    bias=normal("1NTS"),
    segment_ids=documents(2),
    alibi_slopes=slopes(),
    sinks=normal("N"),
    score_mod=Partial(tilt, normal("N")),
    mask_mod=lambda b, h, i, j: (i + 2 * j + b + h) % 5 > 0,
    dropout_rate=0.2,
    dropout_rng=random_key(),
    deterministic_backward=True,
    wrt=("bias", "alibi_slopes", "sinks", "score_mod"),
)
OFFSET = small(
    "offset",
    S=37,
    K=1,
    local_window_size=(9, 2),
    query_offset=int32(13, -5),
    bias=normal("B11S"),
    mask_mod=lambda b, h, i, j: (i + j) % 4 > 0,
    wrt=("bias",),
)
PREFIX = small(
    "prefix", dtype=jnp.bfloat16, mask=random_mask("B11S"), mask_mod=lambda b, h, i, j: (j <= i) | (j < 5)
)


def shape(kind, spec, length=16, dtype=jnp.float32):
    sharding = jax.NamedSharding(make_mesh(kind, sequence=4), spec)
    return jax.ShapeDtypeStruct((2, length, 2, 8), dtype, sharding=sharding)


def with_whole_keys(mesh, spec=TOKENS, shape=(2, 16, 4, 8)):
    arrays, placed = inputs(mesh, spec, shape)
    whole = P(*(None if axis == "sequence" else axis for axis in spec))
    return arrays, [placed[0], *jax.device_put(arrays[1:], jax.NamedSharding(mesh, whole))]


def dense(query, key, value):
    return reference.attention(query, key, value, is_causal=True)[0]


@both_meshes
@on_eight_devices
def test_every_feature_with_whole_keys(kind):
    by_head = dict.fromkeys(("alibi_slopes", "sinks"), P("heads"))
    sharded = over_queries(EVERYTHING, kind, ALL_THREE, bias=P(None, "heads", "sequence"), **by_head)
    assert collectives(sharded.check_against_the_reference()) == {"all-reduce"}
    assert collectives(sharded.forward()) == set()


@pytest.mark.slow
@both_meshes
@on_eight_devices
def test_every_feature_with_gathered_keys(kind):
    sharded = over_sequence(
        EVERYTHING, kind, {"sequence": 4, "heads": 2}, mask=P(None, None, None, "sequence")
    )
    assert "all-gather" in collectives(sharded.check_against_the_reference())


@pytest.mark.parametrize("style", ["Explicit", "in_shardings"])
@on_eight_devices
def test_offsets_and_windows_count_in_the_whole_sequence(style):
    """Under JAX's strictest settings, with a sequence that two axes divide."""
    sharded = over_queries(OFFSET, style, {"x": 2, "y": 4}, query=P(None, ("x", "y")))
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        compiled, results = sharded.run("xla")
    sharded.expectation().assert_met(results)
    assert collectives(compiled) == {"all-reduce"}


@both_meshes
@on_eight_devices
def test_keys_are_gathered_for_a_padding_mask_and_a_prefix(kind):
    sharded = over_sequence(PREFIX, kind, mask=P(None, None, None, "sequence"))
    assert collectives(sharded.check_against_the_reference()) == {"all-gather", "all-reduce"}


@both_meshes
@on_eight_devices
def test_vmap_and_checkpoint(kind):
    mesh = make_mesh(kind, data=2, sequence=4)
    arrays, placed = with_whole_keys(mesh, P("data", None, "sequence"), (2, 1, 16, 4, 8))
    layer = jax.checkpoint(jax.vmap(attend), policy=checkpoint_policy)
    with jax.set_mesh(mesh):
        compiled = jax.jit(gradient_of(layer)).lower(*placed).compile()
    assert_close(compiled(*placed), jax.jit(gradient_of(dense))(*arrays))
    assert collectives(compiled) == {"all-reduce"}


@on_eight_devices
def test_a_shard_map_leaves_an_explicit_sequence_divided():
    mesh = make_mesh("Explicit", data=2, sequence=4)
    arrays, placed = with_whole_keys(mesh, P("data", "sequence"))
    # With `check_vma`, JAX gives the residuals of one `shard_map` inside another the wrong shapes.
    by_batch = jax.shard_map(
        attend, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}, check_vma=False
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(gradient_of(by_batch)).lower(*placed).compile()
    assert_close(compiled(*placed), jax.jit(gradient_of(dense))(*arrays))
    assert collectives(compiled) == {"all-reduce"}


@pytest.mark.slow
@on_eight_devices
def test_tangents_are_divided_on_an_explicit_mesh_only():
    tangent = lambda f: jax.jit(lambda *arrays: jax.jvp(f, arrays, arrays))
    ours = tangent(functools.partial(attend, forward_mode=True))
    arrays, placed = with_whole_keys(make_mesh("Explicit", sequence=4))
    compiled = ours.lower(*placed).compile()
    expected = tangent(functools.partial(jax.nn.dot_product_attention, is_causal=True))(*arrays)
    assert_close(compiled(*placed), expected)
    assert collectives(compiled) == set()
    _, placed = with_whole_keys(make_mesh("Auto", sequence=4))
    with pytest.warns(FallbackWarning, match="computes all the tangents of forward_mode"):
        assert_close(ours(*placed), expected)


@both_meshes
@on_eight_devices
def test_explain_says_what_happens_to_the_keys(kind):
    tokens, whole = shape(kind, TOKENS), shape(kind, WHOLE)
    assert explain(whole, whole, whole).context_parallelism is None
    assert explain(tokens, whole, whole).context_parallelism == "whole keys"
    plain, masked = (explain(tokens, tokens, tokens, mask=mask) for mask in (None, np.tri(16)))
    assert plain.context_parallelism == {"Explicit": "ring", "Auto": "gathered keys"}[kind]
    assert (masked.context_parallelism, masked.replicated) == ("gathered keys", None)
    cause = {"Explicit": "a ring cannot carry mask", "Auto": "an Auto mesh has no ring"}[kind]
    assert f"along ('sequence',) does its own queries, and keys are gathered, as {cause}" in str(masked)


@on_eight_devices
def test_explain_gives_the_tiles_of_one_devices_queries():
    query, key = shape("Explicit", TOKENS, 64), shape("Explicit", WHOLE, 64)
    assert explain(query, key, key).config == explain(shape("Explicit", WHOLE, 16), key, key).config
    assert explain(query, key, key).config != explain(key, key, key).config


@pytest.mark.parametrize(
    ("query", "key"),
    [((WITHIN, 16), (WITHIN, 16)), ((WHOLE, 1), (TOKENS, 16))],
    ids=["within a head", "keys alone"],
)
@on_eight_devices
def test_repeated_work_on_an_auto_mesh_gives_one_warning(query, key):
    query, key = (shape("Auto", spec, length) for spec, length in (query, key))
    explanation = explain(query, key, key)
    assert "every device along ('sequence',) does the same work" in explanation.replicated
    assert f"replicated: {explanation.replicated}" in str(explanation)
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.jit(gradient_of(attend)).lower(query, key, key).compile()
    [warning] = caught
    assert warning.category is FallbackWarning and explanation.replicated in str(warning.message)


@pytest.mark.slow
@both_meshes
@on_eight_devices
def test_fp8_inputs_keep_their_scales(kind):
    """Each device has half of a block that shares a scale."""
    arrays, placed = with_whole_keys(make_mesh(kind, sequence=4), shape=(1, 256, 1, 64))

    @jax.jit
    def rounded(*arrays):
        option = FP8(scales=(np.array([[0.25], [1.0]], np.float32), 1.0, 1.0))
        return attend(*(x.astype(jnp.float8_e4m3fn) for x in arrays), quantization=option)

    assert_close(rounded(*placed), rounded(*arrays))
    assert collectives(rounded.lower(*placed).compile()) == set()


@on_eight_devices
def test_shards_that_would_cut_through_fp8_scales():
    option = FP8(scales=(np.ones((2, 1), np.float32), 1.0, 1.0))
    explained = lambda kind: explain(*[shape(kind, TOKENS, 192, jnp.float8_e4m3fn)] * 3, quantization=option)
    with pytest.raises(ValueError, match=r"FP8\.scales .* a multiple of 64 queries on each device .* got 48"):
        explained("Explicit")
    assert "with FP8.scales, into multiples of 64 tokens" in explained("Auto").replicated
