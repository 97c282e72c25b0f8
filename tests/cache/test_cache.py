"""`cached_attention` on every backend: its results, and what it does with junk and with too many tokens."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_flash import KVCache, Rotary, RotaryTables, cached_attention
from pallas_flash.cache import passes
from pallas_flash.core.features.rotary import rotate
from tests.support import caches, harness
from tests.support.backends import Place, hardware_only, kernels_only, portable_only, quick, runs_on
from tests.support.caches import FP8, Step

SLOPES, SINKS = np.linspace(0.01, 0.2, 14, dtype=np.float32), np.linspace(-2, 5, 14, dtype=np.float32)
FEATURES = {"local_window_size": (70, 0), "logits_soft_cap": 3.0, "alibi_slopes": SLOPES, "sinks": SINKS}
FUNCTIONS = {
    "score_mod": lambda s, b, h, i, j: s + 0.01 * (h + b) * (j - i),
    "mask_mod": lambda b, h, i, j: (j + h) % 5 != 0,
    "scale": -0.2,
}
LONG = (3000, 0, 1, 700, 64, *range(40))  # More sequences than a warp has lanes.

INTERPRETED = [
    Step("guesses-features", (150, 0), (3, 2), T=3, N=14, H=80, page_size=16, options=FEATURES),
    Step("fp8-invariant", (150, 37), K=1, cache_dtype=FP8, options={"batch_invariant": True}),
    Step("paged-prefill", (100, 0), (70, 0), T=70, N=1, K=1, page_size=16),
]
STEPS = [
    Step("decode", N=9, K=3),
    Step("large-group", N=40, K=1, H=128, page_size=256, dtype=jnp.float16),
    Step("functions", T=2, H=192, Hv=128, page_size=48, options=FUNCTIONS),
    Step("chunk", (150, 0, 37), (200, 131, 0), T=200, N=14, options=FEATURES),
    Step("paged-chunk", (150, 0, 37), (200, 131, 0), T=200, N=14, H=128, page_size=64, options=FEATURES),
    Step("fp8-chunk", new=(40, 33, 1), T=40, N=14, H=128, page_size=32, cache_dtype=FP8, options=FEATURES),
]
ON_HARDWARE = [
    Step("many-sequences", LONG, N=9, K=3),
    Step("whole-sequences", LONG, N=14, K=7, H=72, options=FEATURES | {"local_window_size": (900, 0)}),
    Step("long-contiguous", (6000, 0, 1, 700), H=128),
    Step("head-256", LONG, H=256, page_size=64),
    Step("head-8-full", (99, 0), H=8, capacity=100),
    Step("fp8-float16", LONG, H=48, page_size=16, dtype=jnp.float16, cache_dtype=FP8),
    Step("long-invariant", (20_000, 5), options={"batch_invariant": True}),
    Step("chunk-in-parts", (6000, 0, 100), (70, 3, 0), T=70, page_size=16),
    Step(
        "fp8-prefill",
        (900, 0),
        (200, 131),
        T=200,
        N=14,
        K=1,
        H=80,
        page_size=48,
        cache_dtype=FP8,
        options=FEATURES,
    ),
    Step("head-512", (900, 0, 37), N=8, H=512, page_size=16, options={"batch_invariant": True}),
    Step("head-512-chunk", (900, 0), (260, 131), T=260, N=8, K=1, H=512, Hv=320, page_size=16),
    Step("prefill-large-pages", (300, 0), (100, 290), T=290, H=256, page_size=256),
    Step("prefill-packed-heads", (150, 0) * 4, (300, 131) * 4, T=300, N=24, K=8, H=128, page_size=16),
]


def over(steps):
    return pytest.mark.parametrize("step", steps, ids=lambda step: step.name)


@over(STEPS + INTERPRETED)
def test_step(step, backend):
    if step.T <= 16:
        caches.skip_unless_preferred(backend)
    caches.check(step, backend)


@quick(hopper=["guesses-features"], ampere=["guesses-features"])
@runs_on(Place.INTERPRETER)
@over(INTERPRETED)
def test_step_interpreted(step, backend):
    caches.skip_unless_preferred(backend)
    caches.check(step, backend)


@hardware_only
@over(ON_HARDWARE)
def test_step_on_hardware(step, backend):
    if step.T <= 16 and step.H <= 256:
        caches.skip_unless_preferred(backend)
    caches.check(step, backend)


@quick("ampere")
@kernels_only
def test_long_fp8_chunks_are_unpacked_in_turn_if_the_workspace_is_small(backend, monkeypatch):
    step = Step(
        "", (40, 0), (18, 3), T=18, N=2, K=2, H=48, cache_dtype=FP8, options={"local_window_size": (9, 0)}
    )
    for name, value in {"_LONG_CHUNK": 18, "_MANY_ROWS": 18, "_WORKSPACE": 40_000}.items():
        monkeypatch.setattr(passes, name, value)
    assert "flash_unpack" in traced(step, backend)
    caches.check(step, backend)


@quick("hopper")
@kernels_only
@pytest.mark.parametrize(
    ("changes", "kernel"),
    [
        ({"T": 32}, "flash_paged"),
        ({"T": 32, "options": FUNCTIONS}, "flash_forward"),  # It alone skips the blocks of a `mask_mod`.
        ({"T": 512, "cache_dtype": FP8}, "flash_paged"),
        ({"T": 512, "N": 8, "cache_dtype": FP8}, "flash_unpack"),
        ({"H": 512}, "flash_paged_wide"),
    ],
)
def test_the_kernel_of_a_padded_call(changes, kernel, backend):
    caches.skip_unless_preferred(backend)
    assert kernel in traced(Step("", (100,), **changes), backend)


def traced(step, backend):
    tokens, cache, _ = step.draw()
    options = step.options | {"implementation": backend.name}
    return str(jax.make_jaxpr(lambda *x: cached_attention(*x, **options))(*tokens, cache))


@portable_only
@pytest.mark.parametrize("cache_dtype", [jnp.float32, jnp.bfloat16])
def test_float32_queries(cache_dtype, backend):
    options = {"precision": "highest"}
    caches.check(
        Step("", T=5, H=6, page_size=16, dtype=jnp.float32, cache_dtype=cache_dtype, options=options), backend
    )


def test_ramp_in_a_half_filled_page(backend):
    caches.skip_unless_preferred(backend)
    values = np.full((2, 32, 2, 64), np.nan, np.float16)
    values[0, :3] = np.arange(1, 4)[:, None, None]
    cache = caches.make_cache(values, values, [3, 0], page_size=16)
    output, after = caches.stepper(backend)(np.zeros((2, 1, 2, 64), np.float16), None, None, cache)
    np.testing.assert_array_equal(output[0], 2)
    np.testing.assert_array_equal(output[1], 0)
    np.testing.assert_array_equal(after.lengths, [3, 0])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_fp8_number_is_read_exactly(dtype, backend):
    caches.skip_unless_preferred(backend)
    values = np.zeros((1, 16, 2, 128), FP8)
    values[0, 0] = np.arange(256, dtype=np.uint8).view(FP8).reshape(2, 128)
    cache = caches.make_cache(np.zeros_like(values), values, [1])
    output, _ = caches.stepper(backend)(np.zeros((1, 1, 2, 128), dtype), None, None, cache)
    np.testing.assert_array_equal(np.asarray(output[0, 0], np.float32), values[0, 0].astype(np.float32))


@portable_only
def test_fp8_saturates_and_keeps_nan(backend):
    token = np.array([1e6, -np.inf, 3, np.nan], np.float32).reshape(1, 1, 1, 4)
    _, cache = caches.stepper(backend)(token, token, token, KVCache.create(1, 2, 1, 4, FP8, value_scale=2))
    np.testing.assert_array_equal(np.asarray(cache.values[0, 0, 0], np.float32), [448, -448, 1.5, np.nan])


@pytest.mark.parametrize(
    ("page_size", "capacity", "tokens"),
    [
        (0, 48, 2),
        pytest.param(16, 64, 2, id="searched-in-the-kernel"),
        pytest.param(16, 16 * 513, 2, id="searched-before", marks=pytest.mark.slow),
        (16, 64, 20),
    ],
)
def test_overflow_touches_one_sequence_and_stays(page_size, capacity, tokens, backend):
    caches.skip_unless_preferred(backend)
    step = Step("", (10, 47, 5, 5), (tokens, 1, 1, 1), T=tokens, capacity=capacity, page_size=page_size)
    new, cache, _ = step.draw()
    if page_size:
        cache.page_table[1, 3] = -1
    call = caches.stepper(backend)
    right, filled = call(*new, cache, new_lengths=step.counts)
    output, grown = call(*new, cache, new_lengths=np.array([tokens, 2, tokens + 1, -1], np.int32))
    np.testing.assert_array_equal(grown.overflowed, [False, True, True, True])
    np.testing.assert_array_equal(grown.lengths, [10 + tokens, 47, 5, 5])
    assert np.isnan(np.asarray(output[1:], np.float32)).all()
    np.testing.assert_allclose(
        *(np.asarray(x[0], np.float32) for x in (output, right)), atol=2e-2, equal_nan=False
    )
    _, alone = call(*new, cache, new_lengths=np.array([tokens, 0, 0, 0], np.int32))
    assert all(x.tobytes() == y.tobytes() for x, y in zip(*map(caches.contents, (grown, alone)), strict=True))
    assert not np.asarray(filled.overflowed).any()

    output, later = call(*new, grown.truncate(np.array([10, 47, 0, 5])), new_lengths=np.ones(4, np.int32))
    np.testing.assert_array_equal(later.overflowed, [False, True, False, True])
    np.testing.assert_array_equal(np.isnan(np.asarray(output, np.float32)).any((1, 2, 3)), later.overflowed)


def test_batch_invariant_bits(backend):
    caches.skip_unless_preferred(backend)
    (query, _, _), cache, _ = Step("", (2500, 900, 1, 1700), K=1).draw()
    call = caches.stepper(backend, batch_invariant=True)
    together, _ = call(query, None, None, cache)
    shorter, _ = call(query, None, None, cache.truncate(np.array([2500, 3, 0, 40])))
    alone, _ = call(query[:1], None, None, jax.tree.map(lambda x: x[:1], cache))
    assert len({np.asarray(x)[0].tobytes() for x in (together, shorter, alone)}) == 1


@hardware_only
@over(
    [
        Step("taller-tiles", (800, 900, 768, 1000), T=768, N=32, capacity=2048),
        Step("taller-tiles-80", (800, 900, 768, 1000), T=768, N=32, H=80, capacity=2048),
        Step("keys-in-parts", (9000, 100) * 2, T=70, N=32),
    ]
)
def test_batch_invariant_bits_in_prefill(step, backend):
    """One sequence has so few tiles that the forward kernel would divide its work otherwise than for four."""
    (query, _, _), cache, _ = step.draw()
    call = caches.stepper(backend, batch_invariant=True)
    together, _ = call(query, None, None, cache)
    alone, _ = call(query[:1], None, None, jax.tree.map(lambda x: x[:1], cache))
    assert np.asarray(together)[0].tobytes() == np.asarray(alone)[0].tobytes()


def rotated(x, angles, interleaved):
    """`x` is `[B, T, N, H]` and `angles` `[T, pairs]`. Each pair of channels is a complex number."""
    pairs, x = angles.shape[1], np.array(x, np.float64)
    first, second = (
        (np.s_[: 2 * pairs : 2], np.s_[1 : 2 * pairs : 2])
        if interleaved
        else (np.s_[:pairs], np.s_[pairs : 2 * pairs])
    )
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)[:, None]
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


ANGLES = np.arange(48)[:, None] * 500.0 ** -np.linspace(0, 1, 32, endpoint=False)
ODD_ANGLES = np.random.default_rng(0).uniform(0, 6, (48, 12))
TABLES = RotaryTables(cos=np.float32(np.cos(ODD_ANGLES)), sin=np.float32(np.sin(ODD_ANGLES)))


@pytest.mark.parametrize(
    ("rotary", "angles", "page_size"),
    [
        pytest.param(Rotary(theta=500.0), ANGLES, 16, id="half-split"),
        pytest.param(
            Rotary(theta=500.0, interleaved=True, rotary_dim=16), ANGLES[:, ::4], 0, id="interleaved-part"
        ),
        pytest.param(TABLES, ODD_ANGLES, 0, id="tables"),
    ],
)
def test_generation_in_a_scan(rotary, angles, page_size, backend):
    """Each sequence starts from a prompt of its own length, and then takes one token at a time."""
    caches.skip_unless_preferred(backend)
    prompts, steps, rng = np.array([14, 3], np.int32), 20, np.random.default_rng(0)
    query, key, value = (rng.normal(size=(2, 48, heads, 64)).astype(jnp.bfloat16) for heads in (4, 2, 2))
    turned = [rotated(x, angles, rotary.interleaved).astype(jnp.bfloat16) for x in (query, key)]
    is_prompt = (np.arange(48) < prompts[:, None])[..., None, None]
    stored = (np.where(is_prompt, x, np.array(np.nan, x.dtype)) for x in (turned[1], value))
    cache = caches.make_cache(*stored, prompts, page_size, prompts + steps)
    later = np.arange(2)[:, None], prompts[:, None] + np.arange(steps)

    def step(cache, tokens):
        return cached_attention(*tokens, cache, rotary=rotary, implementation=backend.name)[::-1]

    tokens = [x[later].swapaxes(0, 1)[:, :, None] for x in (query, key, value)]
    cache, outputs = jax.device_get(caches.jit(lambda *state: lax.scan(step, *state))(cache, tokens))
    held = caches.contents(cache)[0][later].astype(np.float32)
    np.testing.assert_allclose(held, turned[1][later].astype(np.float32), rtol=2**-7, atol=1e-4)
    inputs = (x.astype(np.float32) for x in (turned[0][later], turned[1], value))
    caches.assert_attends(
        outputs[:, :, 0].swapaxes(0, 1), *inputs, prompts + steps, np.full(2, steps, np.int32)
    )


def fused(*arguments, id, interpreted=False):
    places = (Place.HARDWARE, Place.INTERPRETER) if interpreted else (Place.HARDWARE,)
    return pytest.param(*arguments, id=id, marks=[runs_on(*places), *[pytest.mark.slow] * interpreted])


@pytest.mark.parametrize(
    ("step", "rotary"),
    [
        fused(
            Step("", (62, 0), (3, 1), T=3, K=1, H=48, page_size=16), Rotary(), id="across", interpreted=True
        ),
        fused(Step("", (44, 7), K=1, cache_dtype=FP8), TABLES, id="fp8-tables", interpreted=True),
        fused(Step("", (130_000,), K=1, H=16), Rotary(interleaved=True, rotary_dim=8), id="far"),
        fused(Step("", (125, 700), T=8, N=4, H=256, page_size=16), Rotary(), id="eight-tokens"),
    ],
)
def test_the_decode_kernel_rotates_as_prefill_does(step, rotary, backend):
    caches.skip_unless_preferred(backend)
    (query, key, value), cache, _ = step.draw()
    call = caches.stepper(backend, rotary=rotary)
    output, grown = jax.device_get(call(query, key, value, cache, new_lengths=step.counts))
    positions = np.array(step.before)[:, None] + np.arange(step.T)
    with harness.on_cpu():
        query, key = (np.float32(rotate(jnp.asarray(x), positions, rotary)) for x in (query, key))
    keys, values = caches.meaning(grown, step)
    is_real = np.arange(step.T) < step.counts[:, None]
    appended, eps = (
        keys[np.arange(len(keys))[:, None], positions],
        jnp.finfo(step.cache_dtype or step.dtype).eps,
    )
    np.testing.assert_allclose(appended[is_real], key[is_real], rtol=float(eps), atol=1e-4)
    caches.assert_attends(output, np.nan_to_num(query), keys, values, step.after, step.counts)


def test_a_position_past_the_rotary_tables_gives_nan(backend):
    caches.skip_unless_preferred(backend)
    tokens, cache, _ = Step("", (47, 48)).draw()
    output, _ = caches.stepper(backend, rotary=TABLES)(*tokens, cache)
    np.testing.assert_array_equal(np.isnan(np.float32(output)).mean((1, 2, 3)), [0, 1])


@portable_only
def test_guesses_can_be_taken_back_without_retracing(backend):
    step = Step("", (20, 3), T=4, H=8, page_size=16, capacity=32)
    tokens, cache, _ = step.draw()
    chex.clear_trace_counter()

    @caches.jit
    @chex.assert_max_traces(n=1)
    def guess(tokens, cache, accepted):
        output, grown = cached_attention(*tokens, cache, implementation=backend.name)
        return output, grown.truncate(cache.lengths + accepted)

    first, cache = guess(tokens, cache, np.array([1, 9], np.int32))
    np.testing.assert_array_equal(cache.lengths, [21, 7])
    second, _ = guess([np.roll(x, -1, axis=1) for x in tokens], cache, np.array([0, 0], np.int32))
    np.testing.assert_array_equal(second[0, :3], first[0, 1:])


def test_vmap_equals_a_loop(backend):
    caches.skip_unless_preferred(backend)
    step = Step("", (20, 3), H=8, page_size=16)
    drawn = [step.draw(seed) for seed in range(2)]
    stacked = jax.tree.map(lambda *x: np.stack(x), *((*tokens, cache) for tokens, cache, _ in drawn))
    results = jax.device_get(
        caches.jit(jax.vmap(lambda *x: cached_attention(*x, implementation=backend.name)))(*stacked)
    )
    for number, one in enumerate(drawn):
        caches.assert_right(step, one, *jax.tree.map(lambda x, n=number: x[n], results))


@pytest.mark.parametrize("page_size", [0, 64])
@portable_only
def test_a_donated_cache_is_not_copied(page_size, backend):
    step = Step("", (8000, 5), page_size=page_size)
    tokens, cache, _ = step.draw()
    call = lambda tokens, cache: cached_attention(
        *tokens, cache, rotary=Rotary(), implementation=backend.name
    )
    # On an accelerator, the portable backend reads so small a cache in one step.
    with contextlib.nullcontext() if backend.is_fused else harness.on_cpu():
        memory = caches.jit(call, donate_argnums=1).lower(tokens, cache).compile().memory_analysis()
    size = caches.contents(cache)[0].nbytes
    assert memory.alias_size_in_bytes >= 2 * size
    assert memory.temp_size_in_bytes < size / 4


@hardware_only
def test_a_cache_on_the_cpu_of_a_gpu_machine(backend):
    caches.skip_unless_preferred(backend)
    step = Step("", (20, 3), H=8, page_size=16)
    tokens, cache, _ = drawn = step.draw()
    results = jax.jit(cached_attention)(*jax.device_put((*tokens, cache), jax.devices("cpu")[0]))
    caches.assert_right(step, drawn, *jax.device_get(results))


@hardware_only
def test_a_pool_of_more_than_two_billion_elements(backend):
    caches.skip_unless_preferred(backend)
    step = Step("", (40,), K=1, H=128, page_size=256, cache_dtype=FP8)
    tokens, cache, _ = drawn = step.draw()
    skipped = 2**16

    def run(tokens, cache):
        far = {
            name: jnp.pad(getattr(cache, name), [(skipped, 0), *[(0, 0)] * 3])
            for name in ("key_pages", "value_pages")
        }
        large = cache.replace(page_table=cache.page_table + skipped, **far)
        output, large = cached_attention(*tokens, large, implementation=backend.name)
        return output, large.replace(
            page_table=cache.page_table, **{name: getattr(large, name)[skipped:] for name in far}
        )

    caches.assert_right(step, drawn, *jax.device_get(jax.jit(run)(tokens, cache)))
