"""Bad input raises a ValueError or TypeError that names the argument and its value."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_flash
from pallas_flash import Config
from tests.support import harness
from tests.support.backends import everywhere, kernels_only, quick


def array(*shape, dtype=jnp.bfloat16):
    return np.zeros(shape, dtype)


integers = functools.partial(array, dtype=np.int32)
GOOD = {"query": array(2, 10, 4, 16), "key": array(2, 12, 2, 16), "value": array(2, 12, 2, 16)}
KEY = np.zeros(2, np.uint32)


@contextlib.contextmanager
def raises_naming(*fragments):
    with pytest.raises((ValueError, TypeError)) as caught:
        yield
    # JAX's own errors derive from these two, and speak of tracers instead of arguments.
    assert not caught.type.__module__.startswith("jax"), caught.value
    for fragment in fragments:
        assert fragment in str(caught.value)


def trace(attend, **arguments):
    return jax.eval_shape(lambda: attend(**GOOD | arguments))


def bad(name, fragments, **arguments):
    return pytest.param(arguments, fragments, id=name)


def same_dtype(dtype):
    return {name: x.astype(dtype) for name, x in GOOD.items()}


BAD_CALLS = [
    bad("rank", ["query", "(10, 16)"], query=array(10, 16), key=array(12, 16), value=array(12, 16)),
    bad("ranks-differ", ["key", "(12, 2, 16)"], key=array(12, 2, 16)),
    bad("not-an-array", ["value", "None"], value=None),
    bad("integer-inputs", ["query", "int32"], **same_dtype(np.int32)),
    bad("complex-inputs", ["query", "complex64"], **same_dtype(np.complex64)),
    bad("dtypes-differ", ["value", "float16"], value=array(2, 12, 2, 16, dtype=np.float16)),
    bad("heads-do-not-divide", ["heads", "5", "2"], query=array(2, 10, 5, 16)),
    bad("no-key-heads", ["heads", "0"], key=array(2, 12, 0, 16), value=array(2, 12, 0, 16)),
    bad("batches-differ", ["query", "3"], query=array(3, 10, 4, 16)),
    bad("head-sizes-differ", ["key", "24"], key=array(2, 12, 2, 24)),
    bad("value-length", ["value", "13"], value=array(2, 13, 2, 16)),
    bad("value-heads", ["value", "(2, 12, 4, 16)"], value=array(2, 12, 4, 16)),
    bad("bias-shape", ["bias", "(12, 10)"], bias=array(12, 10)),
    bad("bias-by-key-head", ["bias", "(2, 10, 12)"], bias=array(2, 10, 12)),
    bad("bias-rank", ["bias", "(3, 2, 4, 10, 12)"], bias=array(3, 2, 4, 10, 12)),
    bad("bias-complex", ["bias", "complex64"], bias=array(12, dtype=np.complex64)),
    bad("mask-shape", ["mask", "(2, 12)"], mask=array(2, 12, dtype=bool)),
    bad("scale-vector", ["scale", "(4,)"], scale=np.ones(4, np.float32)),
    bad("scale-string", ["scale", "auto"], scale="auto"),
    bad("causal-string", ["is_causal", "no"], is_causal="no"),
    bad("lengths-shape", ["query_seq_lengths", "(3,)"], query_seq_lengths=integers(3)),
    bad("lengths-dtype", ["key_value_seq_lengths", "float32"], key_value_seq_lengths=np.ones(2, np.float32)),
    bad("window-triple", ["local_window_size", "(1, 2, 3)"], local_window_size=(1, 2, 3)),
    bad("window-float", ["local_window_size", "1.5"], local_window_size=(1.5, 2)),
    bad("offset-shape", ["query_offset", "(3,)"], query_offset=integers(3)),
    bad("offset-float", ["query_offset"], query_offset=1.5),
    bad("segments-for-unequal-lengths", ["segment_ids", "10", "12"], segment_ids=integers(2, 10)),
    bad("segments-shape", ["segment_ids", "(2, 11)"], segment_ids=(integers(2, 10), integers(2, 11))),
    bad("segments-dtype", ["segment_ids", "bfloat16"], segment_ids=(array(2, 10), array(2, 12))),
    bad("segments-triple", ["segment_ids"], segment_ids=(integers(2, 10), integers(2, 12), integers(2, 12))),
    bad("cap-zero", ["logits_soft_cap", "0"], logits_soft_cap=0.0),
    bad("cap-negative", ["logits_soft_cap", "-3"], logits_soft_cap=-3.0),
    bad("cap-nan", ["logits_soft_cap", "nan"], logits_soft_cap=float("nan")),
    bad("slopes-shape", ["alibi_slopes", "(2,)"], alibi_slopes=array(2)),
    bad("sinks-shape", ["sinks", "(2,)"], sinks=array(2)),
    bad("dropout-without-key", ["dropout_rng"], dropout_rate=0.1),
    bad("dropout-negative", ["dropout_rate", "-0.1"], dropout_rate=-0.1, dropout_rng=KEY),
    bad("dropout-above-one", ["dropout_rate", "1.5"], dropout_rate=1.5, dropout_rng=KEY),
    bad("dropout-seed-for-key", ["dropout_rng"], dropout_rate=0.1, dropout_rng=7),
    bad("dropout-many-keys", ["dropout_rng"], dropout_rate=0.1, dropout_rng=np.zeros((3, 2), np.uint32)),
    bad("score_mod-not-callable", ["score_mod", "alibi"], score_mod="alibi"),
    bad("score_mod-arity", ["score_mod"], score_mod=lambda s: s),
    bad("score_mod-shape", ["score_mod"], score_mod=lambda s, b, h, i, j: jnp.stack([s, s, s])),
    bad("mask_mod-arity", ["mask_mod"], mask_mod=lambda i, j: i >= j),
    bad("mask_mod-returns-nothing", ["mask_mod"], mask_mod=lambda b, h, i, j: None),
    bad("mask_mod-python-branch", ["mask_mod"], mask_mod=lambda b, h, i, j: i > j and j > 0),
    bad("precision", ["precision", "best"], precision="best"),
    bad("config-type", ["config", "block_q"], config={"block_q": 128}),
    bad("implementation", ["implementation", "triton", "xla"], implementation="triton"),
]


@pytest.mark.parametrize("call", [pallas_flash.dot_product_attention, pallas_flash.explain])
@pytest.mark.parametrize(("arguments", "fragments"), BAD_CALLS)
def test_bad_argument(arguments, fragments, call):
    with raises_naming(*fragments):
        trace(call, **{"implementation": "xla"} | arguments)


@quick("hopper", "ampere")
@everywhere
def test_the_call_that_the_bad_ones_start_from_is_good(backend):
    assert trace(harness.attention_on(backend)).shape == GOOD["query"].shape


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("is_causal", True),
        ("local_window_size", 1.5),
        ("dropout_rate", 0.1),
        ("return_max_logit", True),
        ("precise_backward", True),
    ],
)
def test_traced_static_option(name, value):
    attend = functools.partial(
        pallas_flash.dot_product_attention, **GOOD, dropout_rng=KEY, implementation="xla"
    )
    with raises_naming(name):
        jax.jit(attend).trace(**{name: value})


@pytest.mark.parametrize(
    "field", ["block_q", "block_kv", "num_stages", "backward_block_q", "backward_block_kv"]
)
@pytest.mark.parametrize("value", [0, -64, 64.5, "64"])
def test_bad_config_field(field, value):
    with raises_naming(field, str(value)):
        Config(**{field: value})


@quick("hopper", "ampere")
@kernels_only
@pytest.mark.parametrize(
    ("config", "fragments"),
    [
        pytest.param({"block_q": 100}, ["block_q", "100"], id="block_q"),
        pytest.param({"block_kv": 72}, ["block_kv", "72"], id="block_kv"),
        pytest.param({"block_kv": 512}, ["block_kv", "512"], id="block_kv-too-large"),
        pytest.param({"backward_block_q": 7}, ["backward_block_q", "7"], id="backward_block_q"),
        pytest.param({"backward_block_kv": 7}, ["backward_block_kv", "7"], id="backward_block_kv"),
        pytest.param({"block_kv": 128, "num_stages": 8}, ["shared memory", "8"], id="shared-memory"),
    ],
)
def test_config_that_a_kernel_cannot_run(config, fragments, backend):
    attend = harness.attention_on(backend, config=Config(**config))
    x = array(1, 2048, 1, 128)
    with raises_naming(*fragments):
        jax.eval_shape(jax.grad(lambda x: attend(x, x, x).sum()), x)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sinks", array(4)),
        ("logits_soft_cap", 30.0),
        ("query_offset", 2),
        ("mask_mod", lambda b, h, i, j: j < i),
    ],
    ids=["sinks", "logits_soft_cap", "query_offset", "mask_mod"],
)
def test_cudnn_refuses_what_it_lacks_by_name(name, value):
    with raises_naming("cudnn", name):
        trace(pallas_flash.dot_product_attention, implementation="cudnn", is_causal=True, **{name: value})


def test_use_unknown_implementation():
    with raises_naming("implementation", "triton"), pallas_flash.use_implementation("triton"):
        pass


@pytest.mark.parametrize(
    ("outputs", "residuals", "fragments"),
    [
        pytest.param([], [], ["outputs"], id="nothing"),
        pytest.param([array(5, 2, 8)] * 2, [array(5, 2)], ["residuals"], id="counts-differ"),
        pytest.param(
            [array(5, 2, 8), array(1, 2, 8)], [array(5, 2)] * 2, ["outputs", "1, 2, 8"], id="outputs-differ"
        ),
        pytest.param([array(5, 2, 8)] * 2, [array(2, 5)] * 2, ["residual", "(2, 5)"], id="residual-shape"),
    ],
)
def test_bad_merge(outputs, residuals, fragments):
    with raises_naming(*fragments):
        pallas_flash.merge_attention(outputs, residuals)


@pytest.mark.parametrize(
    ("offsets", "length", "fragments"),
    [
        pytest.param(np.float32([0, 2.5]), 4, ["cumulative_lengths", "float32"], id="dtype"),
        pytest.param(np.int32(3), 4, ["cumulative_lengths", "()"], id="rank"),
        pytest.param(np.int32([0, 3]), -1, ["length", "-1"], id="length"),
    ],
)
def test_bad_offsets(offsets, length, fragments):
    with raises_naming(*fragments):
        pallas_flash.segment_ids_from_offsets(offsets, length)
