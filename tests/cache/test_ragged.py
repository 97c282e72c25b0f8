"""`ragged_paged_attention` on every backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

from pallas_flash import ragged_paged_attention
from tests.cache.test_cache import FEATURES, FUNCTIONS, over
from tests.support import caches, harness, ragged
from tests.support.backends import (
    Place,
    compute_capability,
    hardware_only,
    kernels_only,
    portable_only,
    quick,
    runs_on,
)
from tests.support.caches import FP8
from tests.support.ragged import Batch

RESIDUAL = {"return_residual": True}
LATENT = {"K": 1, "H": 576, "Hv": 512, "layout": "latent", "page_size": 64}

INTERPRETED = [
    Batch("mixed", (150, 0, 37), (1, 70, 0), N=2, K=1, options=RESIDUAL),
    Batch(
        "split-features",
        (700, 0),
        (2, 1),
        N=14,
        H=80,
        layout="pair",
        options=FEATURES | RESIDUAL | {"local_window_size": (600, 0)},
    ),
    Batch("fp8-tree-flat", (140, 3), (40, 1), K=1, cache_dtype=FP8, is_flat=True, tree=35, page_size=5),
    Batch("small-latent", (20, 70), (1, 5), K=1, H=96, Hv=64, layout="latent", appends=False),
]
WIDE = [
    Batch("latent", (530, 0), (1, 3), N=24, **LATENT, options=RESIDUAL),
    Batch("latent-fp8", (70,), (2,), K=1, H=288, Hv=208, layout="latent", cache_dtype=FP8),
    Batch("512-split", (530, 0), (1, 3), K=1, H=512, options=RESIDUAL),
    Batch("wide-values-fp8", (70,), (2,), K=1, H=48, Hv=336, layout="pair", cache_dtype=FP8),
    Batch("wide-keys", (40,), (18,), K=1, H=504, Hv=40, layout="pair"),
]
BATCHES = [
    Batch("functions", H=192, Hv=128, layout="pair", page_size=48, dtype=jnp.float16, options=FUNCTIONS),
    Batch(
        "not-causal", N=3, K=3, H=24, page_size=1, options={"is_causal": False, "local_window_size": (20, 2)}
    ),
]
ON_HARDWARE = [
    Batch("engine", (900, *range(0, 1400, 40), 0), (130, *[1] * 31, 2, 0, 17, 1, 215), N=8, H=128),
    Batch(
        "fp8-long",
        (3000, 0, 300, 77),
        (33, 260, 1, 1),
        N=8,
        H=128,
        cache_dtype=FP8,
        options=RESIDUAL,
    ),
    Batch("trees", (2000, 250, 0), (32, 20, 40), N=8, H=128, layout="pair", tree=32),
    Batch("head-256", (1500, 0, 10), (9, 200, 1), H=256, page_size=256, cache_dtype=FP8, dtype=jnp.float16),
]
WIDE_ON_HARDWARE = [
    Batch("latent-128-heads", (*range(0, 210, 3),), (1,) * 69 + (4,), N=128, **LATENT),
    Batch("latent-16-heads-fp8", (4000, 63, 0), (1, 4, 70), N=16, **LATENT, cache_dtype=FP8, tree=4),
    Batch("512-features", (3000, 0, 70), (1, 90, 2), N=14, H=512, options=FEATURES),
    Batch("512-fp8", (3000, 0, 70), (1, 90, 2), N=8, H=512, cache_dtype=FP8),
]


def skip_without_room(step, backend):
    if backend.name == "blackwell":
        pytest.skip("it runs the Ampere kernel")
    if backend.is_fused and step.H > 512 and compute_capability() in ("8.6", "8.9", "12.0", "12.1"):
        pytest.skip("this card has too little shared memory")


@quick(xla=["mixed", "split-features", "fp8-tree-flat", "small-latent", "not-causal"])
@over(INTERPRETED + BATCHES)
def test_batch(step, backend):
    ragged.check(step, backend)


@quick(hopper=["fp8-tree-flat"], ampere=["mixed"])
@runs_on(Place.INTERPRETER)
@over(INTERPRETED)
def test_batch_interpreted(step, backend):
    if backend.name == "blackwell":
        pytest.skip("it runs the Ampere kernel")
    ragged.check(step, backend)


@hardware_only
@over(ON_HARDWARE)
def test_batch_on_hardware(step, backend):
    ragged.check(step, backend)


@quick(hopper=["latent-fp8"], ampere=["wide-values-fp8"], xla=["latent-fp8"])
@runs_on(*Place)
@over(WIDE)
def test_wide_heads(step, backend):
    skip_without_room(step, backend)
    ragged.check(step, backend)


@hardware_only
@over(WIDE_ON_HARDWARE)
def test_wide_heads_on_hardware(step, backend):
    skip_without_room(step, backend)
    ragged.check(step, backend)


@pytest.mark.parametrize(
    ("cache_dtype", "window"),
    [(None, None), pytest.param(FP8, 20, marks=pytest.mark.slow)],
    ids=["plain", "fp8-window"],
)
def test_it_equals_the_reference_of_the_tpu_kernel(cache_dtype, window, backend):
    """With the changes that the manual lists. That reference multiplies whatever its pages hold."""
    caches.skip_unless_preferred(backend)
    batch = Batch("", (30, 0), (1, 19), H=128, cache_dtype=cache_dtype, appends=False, spare=(0, 0))
    arrays = batch.draw().arguments()
    arrays["pages"] = np.nan_to_num(np.float32(arrays["pages"])).astype(arrays["pages"].dtype)
    arrays["page_table"] = arrays["page_table"].clip(0, len(arrays["pages"]) - 1)
    six = [
        arrays[name] for name in ("query", "pages", "lengths", "page_table", "query_starts", "num_sequences")
    ]
    scale = 1 / 16 if cache_dtype else None
    theirs = {"sm_scale": 0.1, "sliding_window": window, "soft_cap": 8.0, "k_scale": scale, "v_scale": scale}
    ours = {"scale": 0.1, "logits_soft_cap": 8.0, "key_scale": scale, "value_scale": scale}
    ours |= {"local_window_size": window and (window - 1, 0), "implementation": backend.name}
    with harness.on_cpu():
        wide = jax.jit(lambda query, pages: ref_ragged_paged_attention(query, pages, *six[2:], **theirs))
        expected = wide(*map(np.float32, six[:2]))
    output = caches.jit(functools.partial(ragged_paged_attention, **ours))(*six)
    np.testing.assert_allclose(np.float32(output), expected, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("is_flat", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["rows", "flat"])
def test_a_sequence_that_lacks_a_page_gives_nan_and_writes_nothing(is_flat, backend):
    """The first lacks an old page, the third its new one, and the last is shorter than its queries."""
    batch = Batch("", (40, 20, 16, 5, 0), (1, 30, 3, 1, 4), is_flat=is_flat, options=RESIDUAL)
    drawn = batch.draw()
    kept = [pool.copy() for pool in drawn.after]
    for sequence in (0, 2, 4):
        pages = drawn.table[sequence, : -(-batch.lengths[sequence] // 16)]
        for pool, before in zip(kept, drawn.before, strict=True):
            pool[pages] = before[pages]
    drawn.table[0, 1], drawn.table[2, 1], drawn.after = -1, drawn.num_pages, kept
    arguments = drawn.arguments()
    arguments["lengths"][4] = 3
    results = jax.device_get(caches.jit(drawn.call(backend.name))(**arguments))
    has_failed = np.repeat([False, True, False, True, False, True, False], [2, *batch.new, 3])
    assert all(np.isnan(np.float32(x[has_failed])).all() for x in results[:2])
    drawn.assert_right(results, rows=~has_failed)


@quick("hopper")
@kernels_only
def test_queries_outside_the_range_of_float16_over_fp8(backend):
    """Each key head has queries of another size, and a `key_scale` that makes up for it."""
    drawn = Batch("", (40,), (9,), N=6, K=3, cache_dtype=FP8, appends=False).draw()
    sizes, arguments = np.float32(2.0) ** np.float32([-40, 0, 40]), drawn.arguments()
    arguments["query"] = (drawn.query * sizes.repeat(2)[:, None]).astype(jnp.bfloat16)
    arguments["key_scale"] = arguments["key_scale"] / sizes
    drawn.assert_right(jax.device_get(caches.jit(drawn.call(backend.name))(**arguments)))


def random_batch(seed):
    rng = np.random.default_rng(seed)
    pick, count = lambda *options: options[rng.integers(len(options))], rng.integers(1, 7)
    layout, key_heads = pick("interleaved", "pair", "latent"), pick(1, 2, 3)
    options = {
        "is_causal": pick(True, True, False),
        "local_window_size": pick(None, (int(rng.integers(70)), 3)),
    }
    return Batch(
        "",
        tuple(pick(0, *rng.integers(700, size=2)) for _ in range(count)),
        tuple(pick(0, 1, 1, *rng.integers(90, size=2)) for _ in range(count)),
        N=key_heads * pick(1, 2, 5),
        K=key_heads,
        H=48,
        Hv=48 if layout == "interleaved" else 32,
        layout=layout,
        page_size=pick(3, 16, 32),
        cache_dtype=pick(None, FP8),
        appends=pick(True, False),
        is_flat=pick(True, False),
        tree=pick(0, 0, 5, 40),
        spare=(pick(0, 3), pick(1, 70)),
        options=options | {"return_residual": pick(True, False), "batch_invariant": pick(False, False, True)},
    )


@quick(xla=["0", "1"])
@pytest.mark.parametrize("seed", range(4))
def test_random_batches(seed, backend):
    ragged.check(random_batch(seed), backend, seed)


@pytest.mark.slow
@portable_only
@pytest.mark.parametrize("seed", range(4, 16))
def test_more_random_batches(seed, backend):
    ragged.check(random_batch(seed), backend, seed)


def test_batch_invariant_bits(backend):
    """The first two sequences, alone in a smaller step and beside others."""
    batch = Batch(
        "", (1500, 40, 900, 0), (1, 9, 1, 150), K=1, appends=False, options={"batch_invariant": True}
    )
    drawn = batch.draw()
    call, arguments = caches.jit(drawn.call(backend.name)), drawn.arguments()
    together = np.asarray(call(**arguments))
    alone = np.asarray(call(**arguments | {"query": drawn.query[:12], "num_sequences": np.int32([2])}))
    assert alone.tobytes() == together[:12].tobytes() and np.float32(alone[2:]).all()


@portable_only
def test_no_sequence_and_no_token(backend):
    drawn = Batch("", H=8).draw()
    call, arguments = drawn.call(backend.name), drawn.arguments()
    no_tokens = {name: arguments[name][:0] for name in ("query", "key", "value")}
    for changes in ({}, no_tokens):
        output, pages = caches.jit(call)(**arguments | changes | {"num_sequences": 0})
        assert output.shape == (changes or arguments)["query"].shape and not np.asarray(output).any()
        np.testing.assert_array_equal(np.float32(pages), np.float32(arguments["pages"]))


@pytest.mark.slow
@portable_only
def test_vmap_equals_a_loop(backend):
    drawn = [Batch("", H=8, tree=4, options=RESIDUAL).draw(seed) for seed in range(2)]
    stacked = jax.tree.map(lambda *x: np.stack(x), *(one.arguments() for one in drawn))
    results = jax.device_get(caches.jit(jax.vmap(drawn[0].call(backend.name)))(**stacked))
    for number, one in enumerate(drawn):
        one.assert_right(jax.tree.map(lambda x, n=number: x[n], results))


TOKENS, POOL = np.ones((5, 2, 16), jnp.bfloat16), np.ones((3, 16, 4, 16), jnp.bfloat16)
GOOD = {
    "query": TOKENS,
    "pages": POOL,
    "lengths": [9, 4],
    "page_table": [[0], [1]],
    "query_starts": [0, 1, 5],
}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": TOKENS[None]}, ValueError, r"query must have shape \[tokens, a multiple of 2 heads, 16\]"),
        ({"pages": POOL[0]}, ValueError, r"pages must have the fixed shape .* got \(16, 4, 16\)"),
        ({"pages": POOL[:, :, :1]}, ValueError, "even number of heads.* give value_dim"),
        ({"pages": (POOL, POOL[:2])}, ValueError, "The values in pages must match the keys"),
        ({"pages": (POOL, POOL), "value_dim": 8}, ValueError, "a pair of keys and values with no value_dim"),
        ({"pages": np.int8(POOL)}, TypeError, "pages must have a dtype that is floating"),
        ({"value_dim": 17}, ValueError, "value_dim must be an int from 1 to the head size, 16"),
        ({"value_dim": 8, "value_scale": 2.0}, ValueError, "value_scale must be None in a latent cache"),
        (
            {"pages": POOL[:, :, :2], "value_dim": 8, "key": TOKENS, "value": TOKENS},
            ValueError,
            "value must be None",
        ),
        ({"key": TOKENS}, ValueError, "None for value alone"),
        ({"key": TOKENS[:4], "value": TOKENS}, ValueError, r"key must have shape \(5, 2, 16\)"),
        ({"lengths": 9}, ValueError, r"lengths must have shape \[sequences\]"),
        (
            {"page_table": [0, 1]},
            ValueError,
            r"page_table must have shape \[2, pages\].* without page_starts",
        ),
        ({"page_starts": [0, 1]}, ValueError, r"got \(2, 1\) with page_starts"),
        ({"query_starts": [0, 1]}, ValueError, r"query_starts must have shape \(3,\)"),
        ({"query_starts": [0, 2, 1]}, ValueError, "query_starts must never decrease"),
        ({"query_starts": [0, 2, 6]}, ValueError, "from 0 to query's 5 tokens"),
        ({"num_sequences": 3}, ValueError, "num_sequences must be from 0 to the 2 of lengths"),
        ({"key_scale": [1.0] * 4}, ValueError, r"key_scale must be a number or have shape \(2,\)"),
        ({"tree_mask": np.ones((4, 4), bool)}, ValueError, r"tree_mask must have shape \[5, W\]"),
        ({"tree_mask": np.ones((5, 4))}, TypeError, "tree_mask must have a dtype that is bool"),
        ({"implementation": "cudnn"}, ValueError, "cannot read a cache"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        ragged_paged_attention(**GOOD | changes)


@quick("ampere")
@runs_on(Place.HARDWARE, Place.INTERPRETER)
def test_heads_that_kernels_cannot_read_are_refused(backend):
    wide = {"query": np.ones((5, 2, 576), jnp.bfloat16), "pages": np.ones((3, 16, 2, 576), jnp.bfloat16)}
    for value_dim in (None, 576):
        call = functools.partial(ragged_paged_attention, **GOOD | wide, value_dim=value_dim)
        with pytest.raises(ValueError, match=r"head sizes up to 512, .* the head sizes are \(576, 576\)"):
            jax.eval_shape(functools.partial(call, implementation=backend.name))
