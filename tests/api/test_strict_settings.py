"""Every public entry point traces under strict dtype promotion and without rank promotion."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pallas_flash
from pallas_flash import FP8, KVCache, PageAllocator, Rotary, RotaryTables
from pallas_flash.flax import FlashAttention, LinenFlashAttention, make_attention_fn
from tests.support import caches, harness
from tests.support.backends import everywhere, quick

X = np.ones((2, 32, 2, 64), jnp.bfloat16)
FEATURES = np.ones((2, 32, 128), np.float32)
TABLES = RotaryTables(cos=np.ones((64, 8), jnp.bfloat16), sin=np.ones((64, 8), jnp.bfloat16))
PER_HEAD, PER_SEQUENCE = np.ones(2, np.float16), np.ones(2, np.uint8)
SCORE_OPTIONS = {"scale": np.array([2]), "alibi_slopes": PER_HEAD, "sinks": PER_HEAD}
RING_OPTIONS = SCORE_OPTIONS | {
    "query_seq_lengths": PER_SEQUENCE,
    "key_value_seq_lengths": np.ones(2, np.uint32),
    "query_offset": PER_SEQUENCE,
    "segment_ids": (np.ones(32, np.int16), np.ones((2, 32), np.int64)),
}
STATIC_OPTIONS = {"local_window_size": (9, 0), "logits_soft_cap": 9.0}
FUNCTIONS = {"score_mod": lambda s, b, h, i, j: 2 * s, "mask_mod": lambda b, h, i, j: j != i + h}


@pytest.fixture(autouse=True, params=["x32", pytest.param("x64", marks=pytest.mark.slow)])
def strict_settings(request):
    with (
        jax.enable_x64(request.param == "x64"),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        yield


def assert_trains(attend, x, **arrays):
    def loss(x, arrays):
        return sum(y.astype(jnp.float32).sum() for y in jax.tree.leaves(attend(x, x, x, **arrays)))

    gradient, _ = jax.eval_shape(jax.grad(loss, (0, 1), allow_int=True), x, arrays)
    assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)


@quick(hopper=["x32-bfloat16"], ampere=["x32-bfloat16"])
@everywhere
@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float32, marks=pytest.mark.slow)])
def test_a_call_with_every_option(dtype, backend):
    dropout = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
    attend = harness.attention_on(backend, return_residual=True, **STATIC_OPTIONS, **FUNCTIONS, **dropout)
    dense = {"bias": np.ones(32, np.float16), "mask": np.ones((32, 32), np.float32)}
    assert_trains(attend, X.astype(dtype), **RING_OPTIONS, **dense)


@everywhere
def test_fp8(backend):
    if backend.name not in ("xla", "hopper"):
        pytest.skip("has no FP8 kernel")
    assert_trains(harness.attention_on(backend, quantization=FP8()), X, key_value_seq_lengths=PER_SEQUENCE)
    x, given = X.astype(caches.FP8), FP8(scales=(1, PER_HEAD, 0.5))
    assert jax.eval_shape(harness.attention_on(backend), x, x, x, quantization=given).dtype == jnp.bfloat16


def test_a_ring():
    def attend(*arrays, **options):
        ring = functools.partial(pallas_flash.ring_attention, axis_name="ring", order="zigzag", **options)
        ring = functools.partial(ring, implementation="xla", **STATIC_OPTIONS)
        mesh, spec = (
            jax.sharding.AbstractMesh((2,), ("ring",), (jax.sharding.AxisType.Auto,)),
            jax.P(None, "ring"),
        )
        reordered = (pallas_flash.to_zigzag(x, 2) for x in arrays)
        return pallas_flash.from_zigzag(
            jax.shard_map(ring, mesh=mesh, in_specs=spec, out_specs=spec)(*reordered), 2
        )

    assert_trains(attend, np.concatenate([X, X], 1), **RING_OPTIONS)


@everywhere
@pytest.mark.parametrize(
    ("tokens", "dtype", "rotary"),
    [(1, caches.FP8, TABLES), (32, jnp.bfloat16, Rotary())],
    ids=["decode", "prefill"],
)
def test_caches(tokens, dtype, rotary, backend):
    caches.skip_unless_preferred(backend)
    allocator = PageAllocator(num_pages=8, page_size=16, batch_size=2, max_length=64)
    paged = allocator.reserve(allocator.create_cache(2, 64, dtype, key_scale=2, value_scale=PER_HEAD), 40)
    paged = allocator.share(paged.replace(lengths=20 * PER_SEQUENCE), source=0, target=1, length=20)
    paged = allocator.extend(allocator.free(paged, 0))

    def step(x, cache, options):
        options |= {"rotary": rotary, "implementation": backend.name, **STATIC_OPTIONS, **FUNCTIONS}
        return pallas_flash.cached_attention(x, x, x, cache.truncate(PER_SEQUENCE), **options)[1]

    for cache in (paged, KVCache.create(2, 64, 2, 64, dtype)):
        grown = jax.eval_shape(step, X[:, :tokens], cache, SCORE_OPTIONS | {"new_lengths": PER_SEQUENCE})
        assert [x.dtype for x in jax.tree.leaves(grown)] == [x.dtype for x in jax.tree.leaves(cache)]


@everywhere
def test_packed_steps(backend):
    x, tree, table = X[0], np.ones((32, 40), bool), np.zeros((2, 4), np.uint8)
    static = {"return_residual": True, "implementation": backend.name, **STATIC_OPTIONS, **FUNCTIONS}

    def ragged(pages, options):
        batch = PER_SEQUENCE, table[0], np.zeros(3, np.int16), np.uint8(2)
        given = {"key": x, "value": x, "page_starts": PER_SEQUENCE, "key_scale": PER_HEAD, "value_scale": 2}
        return pallas_flash.ragged_paged_attention(x, pages, *batch, **given, **options, **static)

    def cached(cache, options):
        given = {"new_lengths": PER_SEQUENCE, "rotary": Rotary()}
        *results, grown = pallas_flash.cached_attention(
            x, x[:, :1], None, cache, **given, **options, **static
        )
        return *results, grown.keep(tree[:2], start=PER_SEQUENCE).keys

    latent = KVCache.create(2, 64, 1, 64, caches.FP8, value_dim=32, latent=True)
    for step, stored in ((ragged, np.zeros((4, 16, 4, 64), caches.FP8)), (cached, latent)):
        results = jax.eval_shape(step, stored, SCORE_OPTIONS | {"tree_mask": tree})
        assert [result.dtype for result in results] == [jnp.bfloat16, jnp.float32, caches.FP8]


def test_helpers():
    assert_trains(lambda *parts: pallas_flash.merge_attention(parts, [x[..., 0] for x in parts]), X)
    assert pallas_flash.segment_ids_from_offsets(np.uint8([[0, 2, 3]]), 3).tolist() == [[0, 0, 1]]
    explanation = pallas_flash.explain(X, X, X, implementation="xla", **RING_OPTIONS, **STATIC_OPTIONS)
    assert explanation.blocks().ndim == 4


class TestFlax:
    """The layers have no biases, which Flax's own projections add by rank promotion."""

    def options(self):
        return {"dtype": jnp.bfloat16, "use_bias": False, "rotary": Rotary(), "implementation": "xla"}

    def test_nnx(self):
        def run(x, positions, cache):
            layer = FlashAttention(2, 128, decode=False, rngs=nnx.Rngs(0), **self.options())
            outputs = [
                layer(x),
                layer(x[0], rotary=TABLES),
                layer(x, input_positions=positions),
                layer(x, cache=cache)[0],
            ]
            layer.init_cache(x.shape, jnp.bfloat16)
            return [*outputs, layer(x[:, :1], decode=True)]

        outputs = jax.eval_shape(run, FEATURES, np.arange(32, dtype=np.uint8), KVCache.create(2, 64, 2, 64))
        assert {y.dtype for y in outputs} == {jnp.dtype(jnp.bfloat16)}

    def test_linen(self):
        layer = LinenFlashAttention(2, decode=True, force_fp32_for_softmax=True, **self.options())

        def run(x):
            variables = layer.init(jax.random.key(0), x)
            return layer.apply(variables, x[:, :1], sow_weights=True, mutable=True)[0]

        assert jax.eval_shape(run, FEATURES).shape == (2, 1, 128)

    def test_the_hook_in_a_decode_step(self):
        hook = make_attention_fn(rotary=Rotary(), implementation="xla")
        assert jax.eval_shape(hook, X[:, :1], X, X, mask=np.ones(32, np.float32)).shape == X[:, :1].shape
