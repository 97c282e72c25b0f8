"""The public names, and how the call behaves under JAX: dispatch, retracing, residuals and memory."""

import dataclasses
import functools
import inspect
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_flash
from pallas_flash import Config, dot_product_attention, explain, use_implementation
from tests.support import harness, reference
from tests.support.backends import compute_capability, everywhere, kernels_only, portable_only, quick
from tests.support.inputs import (
    Case,
    blocky_mask,
    documents,
    int32,
    normal,
    over,
    random_key,
    random_mask,
    slopes,
)

ATTENTION_SIGNATURE = (
    "(query, key, value, bias=None, mask=None, *, scale=None, is_causal=False, query_seq_lengths=None, "
    "key_value_seq_lengths=None, local_window_size=None, implementation=None, return_residual=False, "
    "query_offset=0, segment_ids=None, logits_soft_cap=None, alibi_slopes=None, sinks=None, "
    "dropout_rate=0.0, dropout_rng=None, broadcast_dropout=False, score_mod=None, mask_mod=None, "
    "quantization=None, precision=None, deterministic_backward=False, forward_mode=False, config=None, "
    "return_max_logit=False, precise_backward=False, block_mask=None)"
)
CACHE_FIELDS = "lengths, overflowed=None, key_scale=None, value_scale=None, value_dim=None"
SIGNATURES = {
    "BlockMask": "(_indices, _block_q, _block_kv, _is_table)",
    "Config": (
        "(*, block_q=None, block_kv=None, num_stages=None, backward_block_q=None, backward_block_kv=None, "
        "software_exp2=None, two_cta=None)"
    ),
    "FP8": "(*, block_scales=None, rotate=None, scales=None, output_dtype=None)",
    "KVCache": f"(*, {CACHE_FIELDS}, keys, values)",
    "PageAllocator": "(*, num_pages, page_size, batch_size, max_length, local_window_size=None)",
    "PagedKVCache": f"(*, {CACHE_FIELDS}, key_pages, value_pages, page_table, shared_lengths=None)",
    "Rotary": "(*, theta=10000.0, interleaved=False, rotary_dim=None)",
    "RotaryTables": "(*, cos, sin, interleaved=False)",
    "cached_attention": (
        "(query, key, value, cache, *, new_lengths=None, rotary=None, scale=None, local_window_size=None, "
        "logits_soft_cap=None, alibi_slopes=None, sinks=None, score_mod=None, mask_mod=None, precision=None, "
        "batch_invariant=False, implementation=None, tree_mask=None, positions=None, return_residual=False)"
    ),
    "checkpoint_policy": "(primitive, /, *types, **parameters)",
    "dot_product_attention": ATTENTION_SIGNATURE,
    "explain": "(query, key, value, bias=None, mask=None, **options)",
    "from_zigzag": "(x, num_devices, *, axis=1)",
    "merge_attention": "(outputs, residuals)",
    "ragged_paged_attention": (
        "(query, pages, lengths, page_table, query_starts, num_sequences=None, *, key=None, value=None, "
        "value_dim=None, page_starts=None, key_scale=None, value_scale=None, is_causal=True, tree_mask=None, "
        "scale=None, local_window_size=None, logits_soft_cap=None, alibi_slopes=None, sinks=None, "
        "score_mod=None, mask_mod=None, return_residual=False, batch_invariant=False, implementation=None)"
    ),
    "ring_attention": (
        "(query, key, value, *, axis_name, order='contiguous', scale=None, is_causal=False, "
        "query_seq_lengths=None, key_value_seq_lengths=None, local_window_size=None, implementation=None, "
        "return_residual=False, query_offset=0, segment_ids=None, logits_soft_cap=None, alibi_slopes=None, "
        "sinks=None, precision=None, deterministic_backward=False, forward_mode=False, config=None, "
        "return_max_logit=False, precise_backward=False)"
    ),
    "scan_layers": "(layer, carry, caches, xs=None)",
    "segment_ids_from_offsets": "(cumulative_lengths, length)",
    "to_zigzag": "(x, num_devices, *, axis=1)",
    "tune": (
        "(query, key, value, bias=None, mask=None, *, passes=('forward', 'backward'), quiet=False, **options)"
    ),
    "use_implementation": "(implementation)",
}


def shapes(B=1, T=256, N=2, H=64, dtype=jnp.bfloat16):
    return (jax.ShapeDtypeStruct((B, T, N, H), dtype),) * 3


def parameters(function):
    return [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]


def test_exports():
    without_signature = "Explanation", "FallbackWarning", "OutOfPagesError"
    assert sorted(pallas_flash.__all__) == sorted([*SIGNATURES, *without_signature])
    assert all(getattr(pallas_flash, name).__doc__ for name in pallas_flash.__all__)
    assert issubclass(pallas_flash.FallbackWarning, Warning)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert str(inspect.Signature(parameters(getattr(pallas_flash, name)))) == SIGNATURES[name]


def test_signature_extends_that_of_jax_nn():
    theirs = parameters(jax.nn.dot_product_attention)
    assert parameters(dot_product_attention)[: len(theirs)] == theirs


def test_config_is_a_frozen_value():
    assert len({Config(block_q=128), Config(block_q=128), Config()}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().block_q = 64


def _small(name, **options):
    return Case(name, **{"B": 2, "T": 20, "S": 24, "N": 4, "H": 8, "dtype": jnp.float32} | options)


@over(
    _small("plain"),
    _small("causal-groups", K=2, is_causal=True, scale=0.5),
    _small("window", local_window_size=(3, 2)),
    _small("int-window-and-causal", local_window_size=3, is_causal=True),
    _small("rank-3-bias-and-mask", B=4, bias=normal("NTS"), mask=random_mask("NTS")),
    _small("integer-bias", bias=np.arange(24, dtype=np.int32) % 3),
    _small("lengths", query_seq_lengths=[20, 7], key_value_seq_lengths=int32(3, 24)),
    _small("no-batch-axis", B=(), bias=normal("1NTS"), key_value_seq_lengths=int32(9)),
)
def test_agrees_with_jax_nn(case):
    arguments, cotangents = case.draw()
    ours = functools.partial(dot_product_attention, implementation="xla", precision="highest")
    with harness.on_cpu():
        (actual,) = harness.run(ours, arguments, cotangents, case.wrt)
        (expected,) = harness.run(jax.nn.dot_product_attention, arguments, cotangents, case.wrt)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for name in expected:
        reference.assert_accurate(name, actual[name], expected[name], expected[name], dtype=jnp.float32)


def test_runs_outside_jit_on_numpy_arrays(backend):
    arguments, _ = Case("eager", T=20).draw()
    attend = harness.attention_on(backend)
    np.testing.assert_array_equal(attend(*arguments.values()), jax.jit(attend)(*arguments.values()))


@pytest.mark.gpu
def test_arrays_on_the_cpu_of_a_gpu_machine():
    arguments, _ = Case("cpu", T=20).draw()
    qkv = jax.device_put(list(arguments.values()), jax.devices("cpu")[0])
    output = jax.jit(dot_product_attention)(*qkv)
    assert output.devices() == qkv[0].devices()
    np.testing.assert_array_equal(output, dot_product_attention(*qkv, implementation="xla"))


@quick("hopper", "ampere")
@everywhere
def test_explain_names_the_backend_and_its_tiles(backend):
    explanation = explain(*shapes(), implementation=backend.name, config=Config(block_kv=64))
    assert isinstance(explanation, pallas_flash.Explanation)
    assert explanation.implementation == backend.name
    assert explanation.config.block_kv == 64
    assert explanation.config.block_q > 0
    assert backend.name in str(explanation)


@quick("hopper", "ampere")
@kernels_only
@pytest.mark.parametrize("implementation", [None, "pallas"])
def test_kernels_are_preferred(implementation, backend):
    assert explain(*shapes(), implementation=implementation).implementation == backend.preferred


@quick("hopper", "ampere")
@kernels_only
def test_explain_says_why_a_kernel_was_refused(backend):
    explanation = explain(*shapes(H=520))
    assert explanation.implementation == "xla"
    assert "520" in explanation.refused[backend.name]
    assert explanation.refused[backend.name] in str(explanation)


def test_without_a_gpu_the_default_is_portable_and_silent():
    if compute_capability() is not None:
        pytest.skip("this machine has a GPU")
    assert jax.eval_shape(dot_product_attention, *shapes()).shape == shapes()[0].shape
    explanation = explain(*shapes())
    assert explanation.implementation == "xla"
    assert explanation.refused["hopper"]
    for name in ("hopper", "pallas"):
        with pytest.raises(ValueError, match=name):
            jax.eval_shape(functools.partial(dot_product_attention, implementation=name), *shapes())


@quick(xla=["unmasked", "causal"])
@portable_only
@over(
    Case("unmasked", T=512),
    Case("causal", T=512, S=640, is_causal=True),
    Case("offset", B=2, T=256, S=512, is_causal=True, query_offset=int32(256, -100)),
    Case("window", T=1024, local_window_size=(300, 10)),
    Case("lengths", B=2, T=512, key_value_seq_lengths=int32(256, 130)),
    Case("segments", B=2, T=1024, segment_ids=documents(3)),
    Case("mask", B=2, T=512, mask=blocky_mask("BNTS")),
    Case("mask_mod", T=512, mask_mod=lambda b, h, i, j: (j // 128 == h) | (i == j)),
)
def test_block_plan_skips_what_is_invisible(case, backend):
    arguments, _ = case.draw()
    qkv = [arguments.pop(name) for name in ("query", "key", "value")]
    config = Config(block_q=128, block_kv=128)
    blocks = np.asarray(explain(*qkv, **arguments, implementation=backend.name, config=config).blocks())

    visible = np.asarray(reference.visibility(case.batch, case.N, case.T, case.S, **arguments))
    visible = visible.reshape(*case.batch, case.N, case.T // 128, 128, case.S // 128, 128)
    expected = visible.any(axis=(3, 5)).astype(int) + visible.all(axis=(3, 5))
    assert blocks.ndim == 4
    np.testing.assert_array_equal(np.broadcast_to(blocks, expected.shape), expected)


@over(
    Case("unmasked", B=2, T=20, S=30),
    Case("causal", B=(2, 3), T=20, S=30, N=4, K=2, is_causal=True, query_offset=10),
    Case("window", B=2, T=40, local_window_size=(5, 2), query_offset=int32(3, -9)),
    Case("lengths", B=2, T=40, query_seq_lengths=int32(7, 99), key_value_seq_lengths=int32(0, 13)),
)
def test_explain_counts_the_operations_of_the_visible_pairs(case):
    arguments, _ = case.draw()
    qkv = [arguments.pop(name) for name in ("query", "key", "value")]
    visible = reference.visibility(case.batch, case.N, case.T, case.S, **arguments)
    pairs = np.broadcast_to(visible, (*case.batch, case.N, case.T, case.S)).sum()
    assert explain(*qkv, **arguments).flops() == 2 * pairs * (qkv[1].shape[-1] + qkv[2].shape[-1])


@pytest.mark.parametrize(("kind", "architecture"), [("AMD Instinct MI300X", "gfx942"), ("Radeon", "gfx1100")])
def test_an_amd_gpu_is_told_what_runs_on_it(kind, architecture, monkeypatch):
    device = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=architecture)
    monkeypatch.setattr(jax.extend.backend, "get_default_device", lambda: device)
    with pytest.warns(
        pallas_flash.FallbackWarning, match="only on NVIDIA GPUs.*implementation='xla'"
    ) as caught:
        jax.eval_shape(lambda *qkv: dot_product_attention(*qkv), *shapes())
    assert "default_device" not in str(caught[0].message)
    with pytest.raises(ValueError, match="only 'xla' runs"):
        explain(*shapes(), implementation="pallas")


@quick("hopper", "ampere")
@kernels_only
def test_use_implementation_is_part_of_the_key_of_jit(backend):
    chosen = []

    @jax.jit
    def layer(*qkv):
        chosen.append(explain(*qkv).implementation)
        return dot_product_attention(*qkv)

    def runs_a_kernel():
        return "smem" in str(layer.trace(*shapes()).jaxpr)

    assert runs_a_kernel()
    with use_implementation("xla"):
        assert not runs_a_kernel()
        with use_implementation(backend.name):
            assert runs_a_kernel()
        assert not runs_a_kernel()
    assert runs_a_kernel()
    assert chosen == [backend.preferred, "xla", backend.name]


def test_use_implementation_binds_like_a_named_one():
    """A function that was already traced raises once a backend that cannot run it is asked for."""
    layer = jax.jit(functools.partial(dot_product_attention, precision="highest"))
    qkv = shapes(dtype=jnp.float32)
    with use_implementation("xla"):
        layer.trace(*qkv)
        with pytest.raises(ValueError, match="hopper"), use_implementation("hopper"):
            layer.trace(*qkv)
        assert explain(*qkv).implementation == "xla"
    with use_implementation("hopper"):
        assert explain(*qkv, implementation="xla").implementation == "xla"


def test_new_values_never_retrace(backend):
    def draw(seed):
        arguments, _ = Case(
            f"values-{seed}",
            B=2,
            T=40,
            bias=normal("TS"),
            mask=random_mask("B1TS"),
            scale=np.float32(0.1 + seed),
            query_seq_lengths=int32(40, 30 + seed),
            key_value_seq_lengths=int32(30 + seed, 40),
            query_offset=int32(seed, 0),
            segment_ids=documents(2),
            alibi_slopes=slopes(),
            sinks=normal("N", jnp.float32),
            dropout_rng=random_key(seed),
        ).draw()
        return arguments

    chex.clear_trace_counter()
    attend = harness.attention_on(backend, is_causal=True, dropout_rate=0.1)
    step = jax.jit(chex.assert_max_traces(lambda arguments: attend(**arguments), n=1))
    assert not np.array_equal(step(draw(0)), step(draw(1)))


def test_new_values_never_recompile_outside_jit(caplog):
    def call(seed):
        arguments, _ = Case(f"eager-{seed}", T=24, key_value_seq_lengths=int32(9 + seed)).draw()
        return dot_product_attention(**arguments, is_causal=True, implementation="xla")

    call(0)
    with jax.log_compiles():
        call(1)
    assert "Compiling" not in caplog.text


@quick("hopper", "ampere")
@everywhere
@pytest.mark.parametrize(
    ("bias", "statistics"), [(None, 1), (np.zeros(384, np.float32), 3)], ids=["plain", "bias"]
)
def test_backward_keeps_only_inputs_output_and_row_statistics(bias, statistics, backend):
    """With a bias, a row's maximum and sum may be kept beside its log-sum-exp."""
    case = Case("saved", B=2, T=256, S=384, N=4, K=1)
    qkv = [jax.ShapeDtypeStruct(case.shape(axes), case.dtype) for axes in ("BTNH", "BSKH", "BSKV")]
    attend = harness.attention_on(backend, bias=bias, is_causal=True)
    output, backward = jax.eval_shape(functools.partial(jax.vjp, attend), *qkv)

    size = lambda *tree: sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
    rows, scalars = np.prod(case.shape("BTN")), 64
    assert size(qkv) < size(backward) <= size(qkv, bias, output) + 4 * statistics * rows + scalars


def _temporary_bytes(backend, length, options):
    def loss(query, key, value):
        attend = harness.attention_on(backend, **options(key[0, :, 0, 0]))
        return attend(query, key, value).astype(jnp.float32).sum()

    compiled = jax.jit(jax.grad(loss, argnums=(0, 1, 2))).lower(*shapes(T=length)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(lambda per_key: {"is_causal": True}, id="causal"),
        pytest.param(
            lambda per_key: {
                "bias": per_key,
                "mask": per_key != 0,
                "segment_ids": per_key[None].astype(jnp.int32),
                "mask_mod": lambda b, h, i, j: (i - j) % 4096 < 1024,
                "dropout_rate": 0.1,
                "dropout_rng": jax.random.key(0),
            },
            id="features",
        ),
    ],
)
def test_temporary_memory_is_linear_in_the_length(options, backend):
    """Four times the length takes four times the memory, plus the block plans; T × S would take sixteen."""
    short, long = (_temporary_bytes(backend, length, options) for length in (2**16, 2**18))
    assert long < 5 * short
    assert long < 16 * 2**18 * 2 * 64 * 4, "more than sixteen float32 copies of the queries"
