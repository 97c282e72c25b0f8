"""Takes the Hopper kernels through ptxas, for a GPU that need not be there."""

import functools
import importlib.util
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_flash
from pallas_flash.backends.gpu.hopper import configs, tables
from pallas_flash.backends.gpu.hopper.backward import configs as backward_configs
from tests.support.absent_gpu import absent_h100s, compile_for_h100, lower_for
from tests.support.ptxas import lost_negations

pytestmark = [
    pytest.mark.compile,
    pytest.mark.skipif(
        sys.platform != "linux" or importlib.util.find_spec("jax_plugins") is None,
        reason="needs JAX's CUDA plugin",
    ),
]

# A hundred spilled bytes in the inner loop cost about 15%. A few words outside it cost nothing.
SPILL_BUDGET = 64

slow = pytest.mark.slow


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def inputs(length, head_size, value_size=None, dtype=jnp.bfloat16, heads=16, keys=None):
    value_size, keys = value_size or head_size, keys or length
    shapes = (
        (length, heads, head_size),
        (keys, 4, head_size),
        (keys, 4, value_size),
        (length, heads, value_size),
    )
    return [array(8, *shape, dtype=dtype) for shape in shapes]


def compile_training(arrays, trained=None, traced=None, **options):
    def step(query, key, value, d_output, trained, traced):
        def attend(query, key, value, trained):
            return pallas_flash.dot_product_attention(
                query, key, value, implementation="hopper", **trained, **traced, **options
            )

        output, pull_back = jax.vjp(attend, query, key, value, trained)
        return output, pull_back(d_output)

    return compile_for_h100(step, *arrays, trained or {}, traced or {})


def assert_clean(report, kernels=("forward", "backward")):
    assert all(any(f"flash_{kernel}" in name for name in report.spill_bytes) for kernel in kernels)
    assert "wgmma.mma_async" in report.ptx and "cp.async.bulk.tensor" in report.ptx
    assert not report.serialized, "ptxas made a wgmma synchronous"
    assert not lost_negations(report.ptx)
    assert max(report.spill_bytes.values()) <= SPILL_BUDGET, report.spill_bytes


CAUSAL, CAPPED = {"is_causal": True}, {"is_causal": True, "logits_soft_cap": 30.0}
# Groups of five heads are not packed into a tile.
TABLE_CASES = {
    "64-long": (inputs(8192, 64, heads=20), CAUSAL),
    "64-short": (inputs(1000, 64, dtype=jnp.float16), {}),
    "64-short-causal": (inputs(1000, 64, heads=20), CAUSAL),
    "64-tiny": (inputs(197, 64, heads=20), {}),
    "64-capped": (inputs(4096, 64), CAPPED),
    "64-function": (inputs(2048, 64), {"mask_mod": lambda b, h, i, j: (i - j) % 512 < 256}),
    "64-grid": (
        inputs(4096, 64),
        {"mask_mod": lambda b, h, i, j: abs(i // 64 - j // 64) + abs(i % 64 - j % 64) < 7},
    ),
    "64-bias": (inputs(2048, 64), {"trained": {"bias": array(1, 16, 2048, 2048)}}),
    "32-bias": (inputs(384, 32, heads=64), {"trained": {"bias": array(1, 64, 384, 384)}}),
    "72-short": (inputs(256, 72, heads=64), {}),
    "128-short": (inputs(256, 128), {}),
    "128-long": (inputs(8192, 128), CAUSAL),
    "128-window": (inputs(4097, 128), {"local_window_size": (1024, 0)}),
    "128-capped": (inputs(4096, 128), CAPPED),
    "192-128": (inputs(4096, 192, 128), CAUSAL),
    "256": (inputs(4096, 256), CAUSAL),
}
# The cases above have fingerprints too.
EVERY_ROW = TABLE_CASES | {
    "64-short-capped": (inputs(512, 64), CAPPED),
    "64-one-tile-capped": (inputs(100, 64), CAPPED),
    "64-one-tile-bias": (inputs(128, 64), {"trained": {"bias": array(1, 16, 128, 128)}}),
    "64-one-tile": (inputs(128, 64), {}),
    # Too long for the two-pass backward's workspace.
    "192-128-one-pass": (inputs(2**17, 192, 128, heads=4), CAUSAL),
    "256-one-pass": (inputs(2**17, 256, heads=4), CAUSAL),
}


@pytest.mark.parametrize("name", EVERY_ROW)
def test_table_row(name):
    arrays, options = EVERY_ROW[name]
    assert_clean(compile_training(arrays, **options))


def test_those_cases_reach_every_row(monkeypatch):
    reached = set()
    for module, name in ((configs, "_forward_tiles"), (backward_configs, "_fitted")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda row, *rest, f=original: reached.add(row) or f(row, *rest))
    for arrays, options in EVERY_ROW.values():
        with jax.sharding.use_abstract_mesh(jax.sharding.Mesh(absent_h100s(), ("gpu",)).abstract_mesh):
            static = {name: x for name, x in options.items() if name != "trained"}
            pallas_flash.explain(*arrays[:3], implementation="hopper", **static, **options.get("trained", {}))
    short_rows = [*tables.RELAY_BACKWARD, *tables.BRIEF_BACKWARD]
    rows = {row.tiles for row in [*tables.FORWARD, *tables.BACKWARD, *short_rows]}
    assert reached == rows | {tables.LOPSIDED_BACKWARD}


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("head_size", [32, 64])
@pytest.mark.parametrize("length", [384, 4096])
def test_steps_too_large_for_three_warpgroups_go_to_two(length, head_size, biased):
    bias = {"bias": array(1, 16, length, length)} if biased else {}
    with jax.sharding.use_abstract_mesh(jax.sharding.Mesh(absent_h100s(), ("gpu",)).abstract_mesh):
        for block_q in range(32, 129, 16):
            options = {"implementation": "hopper", "config": pallas_flash.Config(backward_block_q=block_q)}
            explained = pallas_flash.explain(*inputs(length, head_size)[:3], **options, **bias)
            assert explained.config.backward_block_q == block_q


LENGTH = 4096
LENGTHS = {name: array(8, dtype=jnp.int32) for name in ("query_seq_lengths", "key_value_seq_lengths")}
FEATURES = {
    "lengths": {"traced": LENGTHS | {"query_offset": array(8, dtype=jnp.int32)}},
    "deterministic": {"deterministic_backward": True},
    "segments": {"traced": {"segment_ids": array(8, LENGTH, dtype=jnp.int32)}},
    "mask": {"traced": {"mask": array(8, 1, LENGTH, LENGTH, dtype=bool)}},
    "bias": {"trained": {"bias": array(1, 16, LENGTH, LENGTH)}},
    "alibi-sinks": {"traced": {"alibi_slopes": array(16)}, "trained": {"sinks": array(16)}},
    "dropout": {"traced": {"dropout_rng": array(2, dtype=jnp.uint32)}, "dropout_rate": 0.1},
    "score_mod": {"score_mod": lambda s, b, h, i, j: s - jnp.linspace(0.1, 1, 16)[h] * (i - j)},
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "bias" else slow) for name in FEATURES]
)
def test_feature(name):
    assert_clean(compile_training(inputs(LENGTH, 128), is_causal=True, **FEATURES[name]))


@pytest.mark.parametrize(
    "arrays",
    [
        pytest.param(inputs(2048, 64, dtype=jnp.float32, heads=20), id="float32", marks=slow),
        pytest.param(inputs(LENGTH, 128, dtype=jnp.float32), id="float32-128", marks=slow),
        pytest.param(inputs(LENGTH, 72), id="72", marks=slow),
        pytest.param(inputs(LENGTH, 192), id="192", marks=slow),
        pytest.param(inputs(LENGTH, 32, 256), id="32-256", marks=slow),
        pytest.param(inputs(LENGTH, 256, 64), id="256-64", marks=slow),
        pytest.param(inputs(LENGTH, 160), id="160", marks=slow),
        pytest.param(inputs(LENGTH, 512), id="512"),
        pytest.param(inputs(LENGTH, 320, 512, dtype=jnp.float32), id="float32-320-512", marks=slow),
    ],
)
def test_format(arrays):
    assert_clean(compile_training(arrays, is_causal=True))


@slow
@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        pytest.param(inputs(64, 128, heads=32, keys=512), CAUSAL, id="two"),
        pytest.param(inputs(1000, 128, heads=12), CAUSAL, id="three"),
        pytest.param(inputs(1000, 128, heads=12), CAPPED, id="three-capped"),
        pytest.param(inputs(1000, 64, heads=12), CAPPED, id="three-64-capped"),
        pytest.param(inputs(1000, 64, heads=16), CAUSAL, id="four"),
        pytest.param(inputs(1000, 64, dtype=jnp.float32, heads=16), CAUSAL, id="four-float32"),
    ],
)
def test_packed_heads(arrays, options):
    with jax.sharding.use_abstract_mesh(jax.sharding.Mesh(absent_h100s(), ("gpu",)).abstract_mesh):
        assert pallas_flash.explain(*arrays[:3], implementation="hopper", **options).config.block_q == 64
    assert_clean(compile_training(arrays, **options))


@pytest.mark.parametrize(
    ("length", "head_size", "options"),
    [
        (8192, 128, CAUSAL),
        pytest.param(8192, 128, CAUSAL | {"return_residual": True}, marks=slow),
        pytest.param(8192, 128, {"local_window_size": (4000, 0)}, marks=slow),
        pytest.param(8192, 256, {}, marks=slow),
        pytest.param(8192, 64, CAUSAL, marks=slow),
        pytest.param(1000, 64, {}, marks=slow),
        pytest.param(4096, 128, CAPPED, marks=slow),
    ],
)
def test_fp8(length, head_size, options):
    def attend(*arrays):
        fp8 = {"quantization": pallas_flash.FP8(), "implementation": "hopper"}
        return pallas_flash.dot_product_attention(*arrays, **fp8, **options)

    report = compile_for_h100(attend, *inputs(length, head_size)[:3])
    assert_clean(report, ["forward_fp8", "quantize"])
    assert "f32.e4m3.e4m3" in report.ptx


def test_unsigned_64_bit_constants_lower():
    def score_mod(s, b, h, i, j):
        return s + (s.astype(jnp.uint64) // j.astype(jnp.uint64) > np.uint64(2**63 + 1))

    attend = functools.partial(
        pallas_flash.dot_product_attention, score_mod=score_mod, implementation="hopper"
    )
    with jax.enable_x64():
        assert "mosaic_gpu" in lower_for("sm_90", attend, *inputs(256, 64)[:3]).as_text()


def test_features_are_differentiated_when_only_the_inputs_have_a_mesh():
    def loss(query, slopes):
        options = {"alibi_slopes": slopes, "score_mod": lambda s, b, h, i, j: jnp.tanh(s / (1 + h))}
        return pallas_flash.dot_product_attention(
            query, query, query, implementation="hopper", **options
        ).sum()

    assert "mosaic_gpu" in lower_for("sm_90", jax.grad(loss), array(1, 128, 2, 64), array(2)).as_text()


@pytest.mark.parametrize("shape", [(1001, 17, 128, 16), (256, 128, 12, 64)])
def test_one_tile_of_keys_needs_no_workspace(shape):
    arrays = [array(*shape)] * 4
    assert compile_training(arrays).compiled.memory_analysis().temp_size_in_bytes <= arrays[0].size // 2


@slow
@pytest.mark.parametrize(("length", "head_size"), [(2**14, 256), (2**17, 512)])
def test_the_workspace_of_wide_heads_is_bounded(length, head_size):
    """Beside it there is at most dQ in float32."""
    arrays = [array(1, length, 8, head_size)] * 4
    temporary = compile_training(arrays).compiled.memory_analysis().temp_size_in_bytes
    assert temporary <= 2**30 + 1.1 * 4 * arrays[0].size


def test_inputs_reach_the_kernels_without_copies():
    """The only large temporary is the float32 sum of dQ, also for grouped heads and ragged lengths."""
    arrays = inputs(4097, 128)
    temporary = compile_training(arrays, is_causal=True).compiled.memory_analysis().temp_size_in_bytes
    assert temporary <= 1.1 * 4 * arrays[0].size
