"""Output, residual and gradients against the reference, for the arguments that plain transformers use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_flash
from pallas_flash.backends.gpu.hopper import configs as hopper_configs
from pallas_flash.backends.gpu.hopper.backward import configs as backward_configs
from pallas_flash.backends.gpu.hopper.backward import order
from tests.support import harness
from tests.support.backends import (
    also_interpreted,
    everywhere,
    hardware_only,
    kernels_only,
    portable_only,
    quick,
)
from tests.support.inputs import Case, int32, over, slopes

Config = pallas_flash.Config


@quick(hopper=["bf16-64"], ampere=["bf16-64"])
@over(
    Case("bf16-64", T=256, N=1, marks=also_interpreted),
    Case("bf16-128", B=2, T=384, H=128, marks=hardware_only),
    Case("bf16-256", T=384, H=256, marks=hardware_only),
    Case("f16-64-causal", B=2, T=640, dtype=jnp.float16, is_causal=True),
    Case("f16-128-causal", T=256, N=1, H=128, dtype=jnp.float16, is_causal=True, marks=kernels_only),
    Case("f16-256-causal", T=200, N=1, H=256, dtype=jnp.float16, is_causal=True, marks=kernels_only),
)
def test_dtypes_and_head_sizes(case, backend):
    harness.check(case, backend)


@quick(xla=["1", "197"], hopper=["1"])
@over(
    # With one key the weights are constant, and only the residual gives queries and keys a gradient.
    Case("1", T=1, return_residual=True, marks=also_interpreted),
    Case("197", B=2, T=197, N=3),
    Case("4097-causal", T=4097, N=1, H=128, is_causal=True, marks=pytest.mark.slow),
    Case("1-by-4097", T=1, S=4097),
    Case("4097-by-1", T=4097, S=1, return_residual=True),
    Case("many-key-tiles", T=70, S=900, N=1, H=128, marks=kernels_only),
    Case("many-query-tiles", T=650, S=70, N=1, H=128, marks=kernels_only),
)
def test_any_length(case, backend):
    harness.check(case, backend)


@quick(xla=["more-keys", "more-queries"], hopper=["bottom-right"])
@over(
    Case("more-keys", T=130, S=400, is_causal=True, marks=portable_only),
    Case("more-queries", T=400, S=130, H=128, is_causal=True),
    Case("bottom-right", T=100, S=333, N=1, is_causal=True, query_offset=233, marks=also_interpreted),
    Case("negative-offset", T=400, S=130, is_causal=True, query_offset=-270, return_residual=True),
    Case(
        "offset-per-sequence",
        B=3,
        T=100,
        S=260,
        N=1,
        is_causal=True,
        query_offset=int32(160, -200, 27),
        marks=also_interpreted,
    ),
)
def test_causal(case, backend):
    harness.check(case, backend)


@quick(xla=["both-sides", "int"], hopper=["both-sides"])
@over(
    Case("both-sides", T=520, N=1, local_window_size=(70, 30), marks=also_interpreted),
    Case("int", T=700, H=128, local_window_size=128, marks=portable_only),
    Case("causal", T=900, H=128, is_causal=True, local_window_size=(300, 50)),
    Case("open-left", T=300, local_window_size=(None, 17), marks=portable_only),
    Case("open-right", T=500, local_window_size=(127, None)),
    Case("open-both", T=70, local_window_size=(None, None), marks=portable_only),
    Case("diagonal", T=300, local_window_size=0, return_residual=True),
    Case("wider-than-int32", T=200, local_window_size=(2**31 - 1, 2**31 - 1), query_offset=5),
    Case("runs-out-of-keys", T=600, S=150, H=256, local_window_size=(40, 0), return_residual=True),
    Case("offset", B=2, T=200, S=700, local_window_size=(130, 5), query_offset=int32(500, 129)),
)
def test_window(case, backend):
    harness.check(case, backend)


@quick(xla=["both", "queries-only"], hopper=["both"])
@over(
    Case(
        "both",
        B=3,
        T=200,
        N=1,
        query_seq_lengths=int32(131, 0, 70),
        key_value_seq_lengths=int32(5, 77, 129),
        return_residual=True,
        marks=also_interpreted,
    ),
    Case("queries-only", B=3, T=300, H=128, query_seq_lengths=int32(300, 128, 1)),
    Case("keys-only", B=3, T=300, H=256, key_value_seq_lengths=int32(299, 256, 2)),
    Case("lists", B=2, query_seq_lengths=[100, 3], key_value_seq_lengths=[64, 128], marks=portable_only),
    Case(
        "beyond-the-arrays",
        B=2,
        T=150,
        query_seq_lengths=int32(999, 9),
        key_value_seq_lengths=int32(9, 999),
        marks=portable_only,
    ),
    Case(
        "causal-window-groups",
        B=4,
        T=500,
        N=4,
        K=2,
        H=128,
        dtype=jnp.float16,
        is_causal=True,
        local_window_size=(150, 0),
        query_seq_lengths=int32(500, 257, 400, 63),
        key_value_seq_lengths=int32(500, 257, 100, 300),
    ),
)
def test_lengths_hide_nan(case, backend):
    harness.check(case, backend)


@quick(xla=["ratio-3", "ratio-7-causal"], hopper=["ratio-3"])
@over(
    Case("ratio-3", T=100, N=6, K=2, marks=also_interpreted),
    Case("ratio-7-causal", B=2, T=260, N=14, K=2, H=128, is_causal=True),
    Case("one-key-head", B=2, T=150, S=300, N=4, K=1, H=256),
    Case("one-query-many-heads", B=2, T=1, S=300, N=160, K=1),
)
def test_grouped_heads(case, backend):
    harness.check(case, backend)


@quick(hopper=["two"])
@over(
    Case("two", B=2, T=50, S=300, N=4, K=2, H=128, is_causal=True, query_offset=250, marks=also_interpreted),
    Case("three", T=150, N=6, K=2, H=128, is_causal=True, return_residual=True, marks=also_interpreted),
    Case("four", B=2, T=200, N=4, K=1, is_causal=True, query_seq_lengths=int32(200, 70), marks=kernels_only),
    Case(
        "float32-alibi", T=40, S=200, N=4, K=1, dtype=jnp.float32, alibi_slopes=slopes(), marks=kernels_only
    ),
)
def test_heads_packed_into_one_tile(case, backend, monkeypatch):
    """Heads are packed only where that leaves enough tiles for the GPU, so here it has one multiprocessor."""
    if backend.name != "hopper":
        pytest.skip("packs heads only to decode")
    monkeypatch.setattr(hopper_configs, "_multiprocessors", lambda target: 1)
    assert pallas_flash.explain(**case.draw()[0], implementation="hopper").config.block_q == 64
    harness.check(case, backend)


@over(
    Case("no-batch-axis", B=(), T=70, is_causal=True, return_residual=True, marks=portable_only),
    Case(
        "two-batch-axes",
        B=(2, 3),
        T=70,
        is_causal=True,
        query_offset=int32(0, 1, 2, -3, 4, 50).reshape(2, 3),
        key_value_seq_lengths=int32(70, 1, 33, 64, 0, 69).reshape(2, 3),
        return_residual=True,
    ),
)
def test_ranks(case, backend):
    harness.check(case, backend)


@quick(xla=["batch", "queries"], hopper=["batch"])
@everywhere
@over(Case("batch", B=0), Case("queries", T=0, S=8), Case("keys", T=8, S=0), Case("heads", N=0, K=1))
def test_zero_size_axis(case, backend):
    arguments, cotangents = case.draw()
    (results,) = harness.run(
        harness.attention_on(backend, return_residual=True), arguments, cotangents, case.wrt
    )
    np.testing.assert_array_equal(results["residual"], np.full(case.shape("BTN"), -np.inf, "f4"), strict=True)
    for name, axes in {"output": "BTNV", "d_query": "BTNH", "d_key": "BSKH", "d_value": "BSKV"}.items():
        np.testing.assert_array_equal(results[name], np.zeros(case.shape(axes), case.dtype), strict=True)


@quick(xla=["zero", "negative"], hopper=["negative"])
@over(
    Case("zero", T=150, scale=0.0, is_causal=True),
    Case("negative", T=150, N=1, scale=-0.2, is_causal=True, marks=also_interpreted),
    Case("traced-negative", T=150, scale=np.array(-0.2, np.float32), is_causal=True),
    Case(
        "differentiated",
        T=150,
        N=1,
        scale=np.array(0.2, np.float32),
        key_value_seq_lengths=int32(140),
        query_seq_lengths=int32(135),
        return_residual=True,
        wrt=["scale"],
        marks=also_interpreted,
    ),
    Case("differentiated-at-zero", T=150, scale=np.array(0, np.float32), is_causal=True, wrt=["scale"]),
)
def test_scale(case, backend):
    harness.check(case, backend)


@quick(hopper=["causal"])
@over(
    Case(
        "causal", B=2, T=300, N=1, H=128, is_causal=True, deterministic_backward=True, marks=also_interpreted
    ),
    Case(
        "many-tiles",
        B=2,
        T=300,
        N=2,
        is_causal=True,
        query_offset=int32(-70, 40),
        query_seq_lengths=int32(300, 150),
        deterministic_backward=True,
        marks=kernels_only,
    ),
    Case(
        "groups", B=2, T=700, N=6, K=2, deterministic_backward=True, return_residual=True, marks=hardware_only
    ),
    Case(
        "window-lengths",
        B=2,
        T=700,
        H=256,
        local_window_size=(200, 40),
        key_value_seq_lengths=int32(700, 300),
        query_seq_lengths=int32(450, 700),
        deterministic_backward=True,
        marks=hardware_only,
    ),
)
def test_deterministic_backward(case, backend):
    harness.check(case, backend)


@quick(hopper=["window"])
@over(
    Case("window", T=650, N=1, local_window_size=(300, 20), deterministic_backward=True, marks=kernels_only),
    Case(
        "float32-256", T=300, N=1, H=256, dtype=jnp.float32, deterministic_backward=True, marks=hardware_only
    ),
)
def test_deterministic_backward_in_several_sums(case, backend, monkeypatch):
    if backend.name != "hopper":
        pytest.skip("has one sum for dQ")
    monkeypatch.setattr(backward_configs, "_relays", lambda fitting: False)
    monkeypatch.setattr(order, "count_sums", lambda problem, schedule: 3)
    harness.check(case, backend)


@quick(hopper=["192x80"])
@over(
    Case("192x80", T=400, N=1, is_causal=True, config=Config(block_q=192, block_kv=80), marks=kernels_only),
    Case(
        "128x16",
        T=200,
        H=128,
        local_window_size=(50, 9),
        config=Config(block_q=128, block_kv=16),
        marks=hardware_only,
    ),
    Case("128x256", T=700, is_causal=True, config=Config(block_q=128, block_kv=256), marks=hardware_only),
    Case("3-stages", T=130, S=1100, config=Config(num_stages=3), marks=hardware_only),
    Case(
        "odd-tiles",
        T=45,
        S=38,
        local_window_size=(11, 3),
        config=Config(block_q=7, block_kv=5, backward_block_q=3, backward_block_kv=13),
        marks=portable_only,
    ),
    Case("1x1", T=9, is_causal=True, config=Config(block_q=1, block_kv=1), marks=portable_only),
)
def test_tile_sizes(case, backend):
    if backend.name == "blackwell":
        pytest.skip("has tile sizes of its own")
    harness.check(case, backend)


@portable_only
def test_float64(backend):
    with jax.enable_x64():
        harness.check(Case("float64", T=150, N=4, K=2, dtype=jnp.float64, is_causal=True), backend)


@hardware_only
@over(
    Case("plain", B=2, T=197, S=131, N=3),
    Case(
        "causal-lengths",
        B=3,
        T=259,
        S=333,
        N=3,
        K=1,
        H=128,
        is_causal=True,
        query_seq_lengths=int32(259, 1, 130),
        key_value_seq_lengths=int32(333, 200, 0),
    ),
    Case("window", T=65, S=1, N=1, H=200, Hv=72, local_window_size=(9, 2), return_residual=True),
)
def test_ragged_shapes(case, backend):
    """Small enough for compute-sanitizer, and no size is a multiple of a tile."""
    harness.check(case, backend)
