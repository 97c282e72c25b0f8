"""Programs whose sizes or device are settled only after tracing."""

import dataclasses
import functools
import pathlib
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import make_single_device_sharding

from pallas_flash import (
    Config,
    FallbackWarning,
    KVCache,
    PagedKVCache,
    cached_attention,
    dot_product_attention,
    explain,
)
from pallas_flash.backends import xla
from pallas_flash.sharding.auto import AutoMesh
from pallas_flash.transforms import passes
from tests.support import harness
from tests.support.absent_gpu import absent_gpus, absent_h100s
from tests.support.backends import kernels_only
from tests.support.host_devices import make_mesh
from tests.support.inputs import Case, int32, normal, over
from tests.transforms.test_on_hopper import compiles, launches


def shape(*sizes, dtype=jnp.bfloat16, sharding=None):
    return jax.ShapeDtypeStruct(sizes, dtype, sharding=sharding)


def training_step(**options):
    """A new function each time, so that no trace or lowering is cached."""
    return jax.grad(lambda x: dot_product_attention(x, x, x, **options).astype(jnp.float32).sum())


def kernels_in(lowered):
    return lowered.as_text().count("@mosaic_gpu")


@over(
    Case(
        "shared-bias",
        B=3,
        T=40,
        K=1,
        bias=normal("NTS"),
        key_value_seq_lengths=int32(40, 3, 17),
        wrt=["bias"],
    ),
)
def test_a_symbolic_batch(case, backend):
    arguments, cotangents = case.draw()
    [batch] = export.symbolic_shape("batch")
    shapes = {
        name: shape(*(x.shape if name == "bias" else (batch, *x.shape[1:])), dtype=x.dtype)
        for name, x in arguments.items()
    }
    attend = harness.attention_on(backend)
    step = jax.jit(
        lambda arguments, cotangents: harness._differentiate(attend, arguments, cotangents, case.wrt)
    )
    d_shapes = jax.tree.map(lambda x: shape(batch, *x.shape[1:], dtype=x.dtype), cotangents)
    results = jax.device_get(export.export(step)(shapes, d_shapes).call(arguments, cotangents))
    harness.Expectation(arguments, cotangents, case.wrt, backend).assert_met(results)


@pytest.mark.slow
def test_a_second_derivative_with_two_symbolic_axes_of_which_one_is_mapped():
    def tangent(attend, x):
        return jax.jvp(jax.grad(lambda x: (attend(x, x, x) ** 2).sum()), (x,), (jnp.cos(x),))[1]

    x = np.random.default_rng(0).normal(size=(2, 3, 12, 2, 8)).astype(np.float32)
    ours = jax.vmap(functools.partial(dot_product_attention, forward_mode=True))
    with harness.on_cpu():
        open_shape = shape(*export.symbolic_shape("a, b, 12, 2, 8"), dtype=x.dtype)
        actual = export.export(jax.jit(functools.partial(tangent, ours)), platforms=["cpu"])(open_shape).call(
            x
        )
        expected = jax.jit(functools.partial(tangent, jax.vmap(jax.nn.dot_product_attention)))(x)
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("sizes", "axis"), [("1, n, 2, 8", "length"), ("1, 8, n, 8", "number of heads"), ("8, 2, n", "head size")]
)
def test_other_symbolic_sizes_are_refused_by_name(sizes, axis):
    with pytest.raises(ValueError, match=f"query must have a fixed {axis}, got the symbolic size n"):
        export.export(jax.jit(training_step()))(shape(*export.symbolic_shape(sizes)))


def decode_step(x, keys, lengths, table=None, **options):
    if table is None:
        cache = KVCache(keys=keys, values=keys, lengths=lengths)
    else:
        cache = PagedKVCache(key_pages=keys, value_pages=keys, lengths=lengths, page_table=table)
    return cached_attention(x, x, x, cache, **options)[0]


@pytest.mark.parametrize("table", [None, int32(2, 0, 1)[:, None]], ids=["contiguous", "paged"])
def test_a_cache_with_a_symbolic_batch(table):
    [batch], lengths = export.symbolic_shape("batch"), int32(3, 0, 15)
    x, keys = (np.random.default_rng(n).normal(size=(3, n, 2, 8)).astype(np.float32) for n in (1, 16))
    opened = [
        None if a is None else shape(batch, *a.shape[1:], dtype=a.dtype) for a in (x, keys, lengths, table)
    ]
    opened[1] = opened[1] if table is None else keys
    held = keys.copy() if table is None else keys[table[:, 0]]
    held[np.arange(3), lengths] = x[:, 0]
    with harness.on_cpu():
        actual = export.export(jax.jit(decode_step), platforms=["cpu"])(*opened).call(x, keys, lengths, table)
        expected = jax.nn.dot_product_attention(x, held, held, key_value_seq_lengths=lengths + 1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_cache_of_symbolic_length_is_refused_by_name():
    keys = shape(*export.symbolic_shape("1, n, 2, 8"))
    with pytest.raises(ValueError, match=r"cache\.keys must have a fixed length"):
        export.export(jax.jit(decode_step))(shape(1, 1, 2, 8), keys, int32(0))


@compiles
def test_a_symbolic_batch_keeps_the_kernels():
    [device], x = absent_h100s(), shape(*export.symbolic_shape("batch, 128, 2, 64"))
    with jax.default_device(device):
        assert explain(x, x, x).implementation == "hopper"
        exported = export.export(jax.jit(training_step()), platforms=["cuda"])(x)
    text = (
        jax.jit(exported.call)
        .lower(shape(5, 128, 2, 64, sharding=make_single_device_sharding(device)))
        .compile()
        .as_text()
    )
    assert launches(text, "flash_forward") and launches(text, "flash_backward")


@compiles
class TestTracedForTheCpu:
    @pytest.fixture(autouse=True)
    def gpu(self):
        with harness.on_cpu():
            yield make_single_device_sharding(*absent_h100s())

    def test_a_shape_on_a_gpu_gets_the_kernels(self, gpu):
        x = shape(1, 128, 1, 64, dtype=jnp.float32, sharding=gpu)
        assert explain(x, x, x).implementation == "hopper"
        assert kernels_in(jax.jit(training_step()).lower(x)) >= 2

    def test_in_shardings_get_the_kernels(self, gpu):
        attend = jax.jit(lambda x: dot_product_attention(x, x, x), in_shardings=gpu)
        assert kernels_in(attend.lower(shape(1, 128, 1, 64))) == 1

    def test_a_cache_gets_the_kernels_if_they_can_read_it(self, gpu):
        step = jax.jit(decode_step, in_shardings=gpu)
        assert kernels_in(step.lower(shape(1, 1, 2, 64), shape(1, 256, 2, 64), int32(0)))
        with pytest.warns(FallbackWarning, match="needs a cache of query's dtype"):
            assert not kernels_in(
                step.lower(shape(1, 1, 2, 64), shape(1, 256, 2, 64, dtype=jnp.float32), int32(0))
            )

    def test_both_passes_fall_back_if_only_the_backward_pass_must(self, gpu):
        def loss(table, x):
            score_mod = lambda s, b, h, i, j: s + table[s.astype(jnp.int32)]
            return dot_product_attention(x, x, x, score_mod=score_mod).sum()

        step = jax.jit(jax.value_and_grad(loss))
        with pytest.warns(
            FallbackWarning, match="no gradient for an array that score_mod indexes by the score"
        ):
            assert not kernels_in(step.lower(shape(128), shape(1, 128, 1, 64, sharding=gpu)))

    @pytest.mark.parametrize("kind", ["export", "config", "several"])
    def test_where_kernels_cannot_be_had_it_gets_a_gpus_tiles_and_the_way_out(self, kind, gpu):
        step, x = training_step(config=Config(block_q=40) if kind == "config" else None), shape(2, 72, 1, 8)
        if kind == "several":
            if jax.device_count() > 1:
                pytest.skip("on a machine of several devices, this gets the kernels")
            gpu = jax.NamedSharding(make_mesh("Auto", absent_h100s(2), data=2), jax.P("data"))
        with (
            pytest.warns(FallbackWarning, match=r"traced for cpu .* jax.default_device\(gpu\)"),
            mock.patch.object(xla, "forward", wraps=xla.forward) as forward,
        ):
            if kind == "export":
                export.export(jax.jit(step), platforms=["cuda"])(x)
            else:
                jax.jit(step, in_shardings=gpu).lower(x)
        assert forward.call_args.args[1].target.platform == "gpu"

    def test_a_named_kernel_gives_the_way_out(self, gpu):
        with pytest.raises(ValueError, match=r"jax.default_device\(gpu\)"):
            jax.jit(training_step(implementation="pallas"), in_shardings=gpu).lower(shape(1, 128, 1, 64))


@kernels_only
@over(Case("float32", T=72, dtype=jnp.float32, is_causal=True, query_offset=-5, marks=pytest.mark.slow))
def test_kernels_stand_in_for_the_portable_backend(case, backend):
    """In float32 the two keep different statistics."""
    if backend.name == "blackwell":
        pytest.skip("it hands float32 to ampere")

    def forward(problem, route):
        result = passes.Forward(dataclasses.replace(route, backend=backend.name), stands_in_for=route)(
            problem
        )
        assert result.statistics.maximum is None
        return result

    def backward(problem, result, cotangents, route, wanted):
        on_kernels = passes.Backward(dataclasses.replace(route, backend=backend.name), wanted, stands_in=True)
        return on_kernels(problem, result, cotangents)

    stand_ins = {"forward": mock.Mock(wraps=forward), "backward": mock.Mock(wraps=backward)}
    with mock.patch.multiple(AutoMesh, **stand_ins):
        harness.check(case, backend, functools.partial(dot_product_attention, implementation="xla"))
    assert all(stand_in.called for stand_in in stand_ins.values())


@pytest.mark.gpu
def test_arrays_on_the_gpu_while_the_default_device_is_the_cpu():
    x = jax.device_put(np.ones((1, 128, 1, 64), jnp.bfloat16), jax.devices()[0])
    with jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(lambda x: dot_product_attention(x, x, x)).lower(x)
        assert kernels_in(lowered) == 1
        np.testing.assert_array_equal(lowered.compile()(x), x)
        np.testing.assert_array_equal(dot_product_attention(x, x, x, implementation="pallas"), x)


def _compile_for_a100s():
    devices = absent_gpus("sm_80", 2)
    sharding = jax.NamedSharding(make_mesh("Auto", devices, data=2), jax.P("data"))
    with jax.default_device(devices[0]):
        programs = [jax.jit(training_step()).lower(shape(2, 128, 1, 64, sharding=sharding))]
    x = shape(1, 128, 1, 64, sharding=make_single_device_sharding(devices[0]))
    with jax.default_device(*absent_h100s()):
        traced_for_hopper = jax.jit(training_step()).trace(x)
    for lowered in (*programs, traced_for_hopper.lower(), jax.jit(training_step()).lower(x)):
        assert "mosaic_gpu" in lowered.compile().as_text()


@compiles
@pytest.mark.slow
def test_absent_a100s_need_no_default_device_when_compiling():
    """In a process of its own, which LLVM would abort, and which compiles for one architecture only."""
    script = "from tests.transforms.test_export import _compile_for_a100s; _compile_for_a100s()"
    root = pathlib.Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
