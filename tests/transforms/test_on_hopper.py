"""Transformations and meshes on the Hopper kernels: compiled for an absent machine, and run on one GPU."""

import dataclasses
import functools
import importlib.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import pallas_flash
from tests.sharding.sharded import over_batch_and_heads, over_queries, over_sequence
from tests.support import harness
from tests.support.absent_gpu import absent_h100s, compile_for_h100
from tests.support.backends import Backend, Place
from tests.support.host_devices import collectives, make_mesh
from tests.support.inputs import Case, documents, int32, normal, random_mask

HOPPER = Backend("hopper", Place.HARDWARE, capability="9.0")
attend = harness.attention_on(HOPPER, is_causal=True)

CAUSAL = Case("causal", B=2, T=256, N=8, K=2, is_causal=True, return_residual=True)
PACKED = Case(
    "packed",
    T=2048,
    N=4,
    K=2,
    is_causal=True,
    segment_ids=documents(3),
    logits_soft_cap=5.0,
    return_residual=True,
)
SINKS = Case(
    "sinks",
    B=2,
    T=256,
    N=8,
    is_causal=True,
    sinks=normal("N", jnp.float32),
    wrt=["sinks"],
    return_residual=True,
)
PREFIX = Case(
    "prefix",
    T=1024,
    mask=random_mask("B11S"),
    mask_mod=lambda b, h, i, j: (j <= i) | (j < 100),
    query_seq_lengths=int32(700),
    return_residual=True,
)
PROGRAMS = {
    "Explicit": (over_batch_and_heads(CAUSAL, "Explicit", key=P("data")), {"all-reduce"}),
    "Auto": (over_batch_and_heads(CAUSAL, "Auto", key=P("data")), {"all-reduce"}),
    "shard_map": (over_batch_and_heads(SINKS, "shard_map", sinks=P("heads")), {"all-reduce"}),
    "zigzag": (over_sequence(PACKED, "zigzag"), {"collective-permute"}),
    "whole-keys": (over_queries(CAUSAL, "Auto"), {"all-reduce"}),
    "gathered-keys": (over_sequence(PREFIX, "Explicit"), {"all-gather", "reduce-scatter"}),
}


def compiles(test):
    has_plugin = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    return pytest.mark.compile(pytest.mark.skipif(not has_plugin, reason="needs JAX's CUDA plugin")(test))


@pytest.fixture
def hopper():
    if reason := HOPPER.why_unavailable():
        pytest.skip(reason)
    return HOPPER


def launches(text, kernel):
    """Counts the calls of a kernel in a compiled program."""
    return len(re.findall(rf"custom-call\(.*mosaic_gpu.*{kernel}\b", text))


def checkpointed_and_mapped(query, key, value, **options):
    """Equals the plain call, whose batch axis it maps over."""
    call = functools.partial(pallas_flash.dot_product_attention, implementation="hopper", **options)
    return jax.checkpoint(jax.vmap(call), policy=pallas_flash.checkpoint_policy)(query, key, value)


def second_derivative(function, query, key, value):
    first = jax.grad(lambda query: (function(query, key, value).astype(jnp.float32) ** 2).sum() / 2)
    return jax.grad(lambda query: (first(query).astype(jnp.float32) ** 2).sum() / 2)(query)


def strictly(function):
    """Traces `function` with 64-bit defaults and without implicit promotion."""

    def strict(*arguments, **options):
        with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            return function(*arguments, **options)

    return strict


def qkv(case=CAUSAL):
    arguments, _ = case.draw()
    return [arguments[name] for name in ("query", "key", "value")]


@compiles
@pytest.mark.parametrize("name", PROGRAMS)
def test_compiles_for_eight_absent_gpus(name):
    program, expected = PROGRAMS[name]
    compiled, _, _ = program.compile(None, absent_h100s(8))
    assert launches(compiled.as_text(), "flash_forward") and launches(compiled.as_text(), "flash_backward")
    assert collectives(compiled) == expected


@compiles
def test_vmap_and_checkpoint_compile_to_one_launch():
    loss = lambda *arrays: (checkpointed_and_mapped(*arrays, is_causal=True).astype(jnp.float32) ** 2).sum()
    text = strictly(compile_for_h100)(jax.value_and_grad(loss, (0, 1, 2)), *qkv()).compiled.as_text()
    assert (launches(text, "flash_forward"), launches(text, "flash_backward")) == (1, 1)


@compiles
def test_a_program_for_the_gpu_lowers_for_the_cpu_too():
    """The two backends keep different statistics for float32."""
    mesh = make_mesh("Auto", absent_h100s(), device=1)
    x = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.float32, sharding=jax.NamedSharding(mesh, P()))
    traced = jax.jit(jax.grad(lambda x: pallas_flash.dot_product_attention(x, x, x).sum())).trace(x)
    assert "flash_backward" in str(traced.jaxpr)
    assert "mosaic" not in traced.lower(lowering_platforms=("cpu",)).as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_hopper_on_a_mesh_of_one_gpu(name, hopper):
    program = PROGRAMS[name][0]
    _, results = dataclasses.replace(program, sizes=dict.fromkeys(program.sizes, 1)).run(hopper.name)
    harness.Expectation(*program.case.draw(), program.case.wrt, hopper).assert_met(results)


@pytest.mark.gpu
def test_hopper_under_vmap_and_checkpoint(hopper):
    harness.check(CAUSAL, hopper, checkpointed_and_mapped)


@pytest.mark.gpu
def test_hopper_with_strict_settings(hopper):
    arguments, cotangents = CAUSAL.draw()
    [results] = strictly(harness.run)(harness.attention_on(hopper), arguments, cotangents, CAUSAL.wrt)
    harness.Expectation(arguments, cotangents, CAUSAL.wrt, hopper).assert_met(results)


@pytest.mark.gpu
def test_hopper_second_derivative(hopper):
    arrays = qkv()
    actual = np.asarray(jax.jit(functools.partial(second_derivative, attend))(*arrays), np.float32)
    with harness.on_cpu():
        portable = functools.partial(attend, implementation="xla")
        exact = jax.jit(functools.partial(second_derivative, portable))(
            *(x.astype(np.float32) for x in arrays)
        )
    # Six roundings to bfloat16 lie between the inputs and the result.
    assert np.linalg.norm(actual - exact) <= 6 * 2**-8 * np.linalg.norm(exact)
