"""Calls whose shapes change how the tiled kernels divide their work."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_flash
from pallas_flash import Config
from pallas_flash.backends.gpu.common.passes import backward_pass, operand_pass, split_keys
from pallas_flash.backends.gpu.hopper.backward import configs as backward_configs
from pallas_flash.backends.gpu.hopper.backward import kernel, order
from tests.support import harness
from tests.support.backends import hardware_only, kernels_only, quick
from tests.support.inputs import Case, blocky_mask, documents, int32, normal, over, random_key


@quick(hopper=["plain"], ampere=["plain"])
@kernels_only
@over(
    Case("plain", T=150, S=77, N=1, H=72),
    Case(
        "lengths",
        B=2,
        T=300,
        S=100,
        N=4,
        K=2,
        query_seq_lengths=int32(70, 0),
        key_value_seq_lengths=int32(0, 9),
    ),
    Case("float32-causal", T=200, S=128, H=128, dtype=jnp.float32, is_causal=True, query_offset=-150),
)
def test_one_tile_of_keys(case, backend):
    harness.check(case, backend)


@quick(hopper=["three-tiles"])
@kernels_only
@over(
    Case("three-tiles", T=130, S=300, N=1, H=32),
    Case("72", B=2, T=256, H=72),
    Case("narrow-values", T=140, N=1, H=96, Hv=32),
    Case("window", T=600, N=4, K=1, is_causal=True, local_window_size=(127, 0)),
    Case("documents", B=2, T=500, N=2, K=1, H=128, is_causal=True, segment_ids=documents(6)),
    Case(
        "unseen-queries",
        B=2,
        T=400,
        S=260,
        N=1,
        query_seq_lengths=int32(100, 400),
        key_value_seq_lengths=int32(260, 0),
    ),
    Case("deterministic-mask", T=400, mask=blocky_mask("1NTS"), deterministic_backward=True),
    Case("float32", T=200, S=300, N=1, dtype=jnp.float32),
    Case("eight-tiles", T=1000, N=2, H=128),
)
def test_few_tiles_of_keys(case, backend, monkeypatch):
    """With a relay, as if there were heads enough for one."""
    monkeypatch.setattr(backward_configs, "_would_queue", lambda *_: False)
    harness.check(case, backend)


@quick(hopper=["groups"])
@kernels_only
@over(
    Case("groups", B=3, T=130, N=2, K=1, H=32),
    Case("deterministic", B=3, T=260, N=1, H=128, is_causal=True, deterministic_backward=True),
)
def test_heads_that_take_turns_in_the_workspace(case, backend, monkeypatch):
    """With room for one head, each has to wait for the one before."""
    if backend.name != "hopper":
        pytest.skip("has no relay")
    monkeypatch.setattr(order, "spaced", lambda problem, schedule: schedule._replace(section=1))
    monkeypatch.setattr(order, "heads_under_way", lambda schedule: 1)
    harness.check(case, backend)


@quick(hopper=["groups"])
@kernels_only
@over(
    Case("groups", T=150, N=2, K=1, is_causal=True),
    Case("128", T=130, S=300, N=2, H=128),
    Case("lengths", B=2, T=200, S=260, N=1, H=72, key_value_seq_lengths=int32(260, 0)),
    Case("documents-bias", T=304, H=32, segment_ids=documents(3), bias=normal("1NTS"), wrt=["bias"]),
)
def test_blocks_that_take_whole_heads(case, backend, monkeypatch):
    """As many short sequences run."""
    if backend.name != "hopper":
        pytest.skip("has no relay")
    monkeypatch.setattr(backward_configs, "_GAIN_OF_WHOLE_HEADS", np.inf)
    harness.check(case, backend)


@quick(hopper=["groups"])
@kernels_only
@over(
    Case("groups", T=150, N=2, K=1, H=128, is_causal=True),
    Case("deterministic-mask", T=400, mask=blocky_mask("1NTS"), deterministic_backward=True),
    Case("deterministic-bias", T=304, H=96, bias=normal("1NTS"), deterministic_backward=True),
    Case("float32-lengths", B=2, T=270, dtype=jnp.float32, key_value_seq_lengths=int32(200, 0)),
    Case("few-queries", T=100, S=400, N=1),
)
def test_without_a_relay(case, backend, monkeypatch):
    """As long rows run."""
    if backend.name != "hopper":
        pytest.skip("has no relay")
    monkeypatch.setattr(backward_configs, "_relays", lambda fitting: False)
    harness.check(case, backend)


def recycle_every_call(monkeypatch, room):
    monkeypatch.setattr(backward_configs, "_has_work_to_recycle", lambda *_: True)
    monkeypatch.setattr(backward_configs, "_has_heads_to_recycle", lambda *_: True)
    monkeypatch.setattr(backward_pass, "even_sections", lambda *_: 1)
    monkeypatch.setattr(order, "even_sections", lambda *_: 1)
    monkeypatch.setattr(order, "heads_under_way", lambda schedule: min(room, schedule.heads))


@quick(hopper=["groups", "third-warpgroup"])
@kernels_only
@over(
    Case("groups", B=3, T=150, N=2, K=1, H=128, is_causal=True),
    Case("third-warpgroup", T=270, S=130, N=3, H=40, is_causal=True, scale=np.float32(0.2)),
    Case("two-spans", T=250, S=300, N=3, H=64),
    Case("72-float16", B=2, T=203, N=2, H=72, dtype=jnp.float16, key_value_seq_lengths=int32(150, 0)),
    Case("deterministic", B=3, T=260, N=1, H=128, is_causal=True, deterministic_backward=True),
    Case("bias", T=304, N=3, H=96, bias=normal("1NTS"), wrt=["bias"]),
    Case("shared-keys", T=150, N=3, H=128, config=Config(backward_block_q=32, backward_block_kv=64)),
)
def test_recycled_sums(case, backend, monkeypatch):
    """As many long heads run. With room for two, later ones have to wait."""
    if backend.name != "hopper":
        pytest.skip("does not recycle")
    recycle_every_call(monkeypatch, room=2)
    with mock.patch.object(kernel, "initial_progress", wraps=kernel.initial_progress) as used:
        harness.check(case, backend)
    assert used.called


@hardware_only
@pytest.mark.parametrize(("length", "size", "causal"), [(4096, 128, True), (2500, 64, False)])
def test_recycling_changes_no_bit(length, size, causal, backend, monkeypatch):
    """With more heads than the workspace holds and all multiprocessors at work, against separate passes."""
    if backend.name != "hopper":
        pytest.skip("does not recycle")
    *inputs, d_output = jax.random.normal(jax.random.key(0), (4, 4, length, 16, size), jnp.bfloat16)
    options = {"implementation": "hopper", "is_causal": causal, "deterministic_backward": True}
    assert "spare warps" in str(pallas_flash.explain(*inputs, **options))

    def compiled():
        attend = functools.partial(pallas_flash.dot_product_attention, **options)
        return jax.jit(lambda inputs, d_output: jax.vjp(attend, *inputs)[1](d_output))

    recycling = compiled()
    runs = [recycling(inputs, d_output) for _ in range(backend.repeats)]
    monkeypatch.setattr(backward_configs, "_has_heads_to_recycle", lambda *_: False)
    monkeypatch.setattr(order, "count_sums", lambda *_: 1)
    jax.clear_caches()
    assert "spare warps" not in str(pallas_flash.explain(*inputs, **options))
    expected = compiled()(inputs, d_output)
    for gradients in runs:
        assert all(map(jnp.array_equal, gradients, expected))


@quick(hopper=["offsets"])
@kernels_only
@over(
    Case("offsets", B=3, T=140, S=330, N=1, local_window_size=(37, 6), query_offset=int32(190, 301, -90)),
    Case(
        "bias-lengths",
        B=2,
        T=304,
        bias=normal("1NTS"),
        local_window_size=50,
        key_value_seq_lengths=int32(304, 99),
    ),
    Case(
        "float32-dropout",
        T=333,
        dtype=jnp.float32,
        local_window_size=(127, 0),
        dropout_rate=0.2,
        dropout_rng=random_key(),
    ),
)
def test_narrow_windows(case, backend):
    harness.check(case, backend)


@hardware_only
@over(
    Case("window", T=2048, N=40, K=5, local_window_size=(127, 0)),
    Case("vit", B=40, T=197, N=12),
    Case("too-long-for-whole-heads", B=20, T=600, N=12, H=32),
    Case("documents", T=2048, N=16, K=8, H=128, is_causal=True, segment_ids=documents(25)),
)
def test_more_tiles_than_multiprocessors(case, backend):
    harness.check(case, backend)


@quick(hopper=["sinks-bias"], ampere=["idle-parts"])
@kernels_only
@over(
    Case(
        "sinks-bias",
        T=70,
        S=400,
        N=1,
        sinks=normal("N", jnp.float32),
        bias=normal("1NTS"),
        return_residual=True,
    ),
    Case("idle-parts", B=3, T=70, S=400, N=1, key_value_seq_lengths=int32(400, 5, 0), return_residual=True),
    Case("float32", T=100, S=700, N=4, K=2, H=128, dtype=jnp.float32, is_causal=True, query_offset=600),
    Case(
        "mask-dropout",
        B=2,
        T=130,
        S=600,
        mask=blocky_mask("B1TS"),
        dropout_rate=0.2,
        dropout_rng=random_key(),
    ),
    Case("cap", B=(2, 2), T=65, S=300, N=1, H=256, logits_soft_cap=4.0, scale=0.1),
)
def test_keys_in_parts(case, backend, monkeypatch):
    monkeypatch.setattr(split_keys, "count_parts", lambda *_: 3)
    harness.check(case, backend)


@quick(hopper=["one-tile"])
@kernels_only
@over(
    Case("one-tile", T=400, S=20, N=2, K=1),
    Case(
        "two-tiles", B=2, T=700, S=150, H=128, query_seq_lengths=int32(700, 130), deterministic_backward=True
    ),
)
def test_queries_in_parts(case, backend, monkeypatch):
    monkeypatch.setattr(backward_pass, "count_parts", lambda *_: 3)
    harness.check(case, backend)


@quick(hopper=["padded"])
@kernels_only
@over(
    Case("padded", B=4, T=67, N=1, H=160, bias=normal("11TS"), wrt=["bias"]),
    Case("by-head", B=4, T=200, H=32, bias=normal("1NTS"), wrt=["bias"], is_causal=True),
    Case("scalar", B=2, T=300, N=1, scale=np.float32(0.1), wrt=["scale"]),
)
def test_operand_gradient_in_parts(case, backend, monkeypatch):
    monkeypatch.setattr(operand_pass, "count_parts", lambda *_: 3)
    harness.check(case, backend)


@hardware_only
@pytest.mark.parametrize(
    "case", [Case("few-queries", T=64, S=9000), Case("few-keys", T=5000, S=77)], ids=lambda case: case.name
)
def test_parts_as_the_shapes_choose_them(case, backend):
    harness.check(case, backend)
