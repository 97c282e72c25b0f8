"""What `cached_attention` shares with the ragged call: packed tokens, trees, latent caches, residuals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_flash import KVCache, PageAllocator, Rotary, cached_attention
from pallas_flash.core.features.rotary import rotate
from tests.cache.test_cache import rotated
from tests.support import caches, harness, reference
from tests.support.backends import also_interpreted, portable_only
from tests.support.caches import FP8, Step

# Node 0 is the root. Its children are 1 and 2, and the longest path is 0, 2, 4, 5.
PARENTS = (None, 0, 0, 1, 2, 4)
TREE = np.eye(len(PARENTS), dtype=bool)
for node, parent in enumerate(PARENTS[1:], 1):
    TREE[node] |= TREE[parent]


@pytest.mark.parametrize(
    "step",
    [
        Step("contiguous", (150, 0, 37), (1, 20, 0), T=20),
        Step("fp8-pages", (150, 0, 37), (20, 1, 3), T=20, page_size=16, cache_dtype=FP8),
    ],
    ids=lambda step: step.name,
)
def test_packed_tokens(step, backend):
    tokens, cache, _ = drawn = step.draw()
    is_real = np.arange(step.T) < step.counts[:, None]
    packed = [np.concatenate([x[is_real], np.full_like(x[0, :2], np.nan)]) for x in tokens]
    output, grown = jax.device_get(caches.stepper(backend)(*packed, cache, new_lengths=step.counts))
    padded = np.zeros_like(tokens[0])
    padded[is_real] = output[:-2]
    caches.assert_right(step, drawn, padded, grown)
    assert not output[-2:].any()


@portable_only
def test_packed_tokens_past_the_last_row_overflow(backend):
    tokens, cache, _ = Step("", (5, 5, 5), T=4, H=8).draw()
    output, grown = caches.stepper(backend)(*(x[0] for x in tokens), cache, new_lengths=np.array([3, 2, 0]))
    np.testing.assert_array_equal(grown.lengths, [8, 5, 5])
    np.testing.assert_array_equal(grown.overflowed, [False, True, False])
    np.testing.assert_array_equal(np.isnan(np.float32(output)).mean((1, 2)), [0, 0, 0, 1])


@also_interpreted
@pytest.mark.parametrize(("heads", "page_size"), [(4, 16), (8, 0)], ids=["few-rows", "many-rows"])
def test_a_tree_with_rotary_equals_each_of_its_paths(heads, page_size, backend):
    """Then one path is kept, and the cache is as if only that had been appended."""
    caches.skip_unless_preferred(backend)
    step, rotary = Step("", (29, 3), T=len(TREE), N=heads, page_size=page_size), Rotary(theta=500.0)
    (query, key, value), cache, meant = step.draw()
    before, leaves = np.array(step.before, np.int32), [5, 3]

    def guess(cache):
        options = {"rotary": rotary, "tree_mask": TREE, "implementation": backend.name}
        output, grown = cached_attention(query, key, value, cache, **options)
        return output, grown.keep(TREE[leaves], start=before)

    output, kept = jax.device_get(caches.jit(guess)(cache))
    np.testing.assert_array_equal(kept.lengths, before + np.array([4, 3]))
    assert not kept.overflowed.any()
    for sequence, (start, leaf) in enumerate(zip(before, leaves, strict=True)):
        path, stop = np.flatnonzero(TREE[leaf]), kept.lengths[sequence]
        angles = np.arange(start, stop)[:, None] * 500.0 ** -np.linspace(0, 1, 32, endpoint=False)
        queries, keys = (
            rotated(x[sequence, path][None], angles, False).astype(x.dtype) for x in (query, key)
        )
        stored = [np.float32(x[sequence, None, :stop]) for x in caches.contents(kept)]
        np.testing.assert_allclose(stored[0][:, start:], np.float32(keys), rtol=2**-7, atol=1e-4)
        np.testing.assert_array_equal(stored[0][0, :start], meant[0][sequence, :start])
        np.testing.assert_array_equal(stored[1][0, start:], np.float32(value[sequence, path]))
        counts = np.int32([stop]), np.int32([len(path)])
        caches.assert_attends(output[sequence, path][None], np.float32(queries), *stored, *counts)


def test_keeping_a_path_moves_nothing_into_shared_pages():
    _, cache, _ = Step("", (20, 20, 20), H=8, page_size=16).draw()
    cache = cache.replace(shared_lengths=np.array([16, 16, 0]))
    accepted = np.array([[True, False, True], [True, True, False], [False, True, True]])
    kept = cache.keep(accepted, start=np.array([14, 14, 18]))
    np.testing.assert_array_equal(kept.overflowed, [True, False, False])
    np.testing.assert_array_equal(kept.lengths, [20, 16, 19])
    before, after = (np.float32(caches.contents(x)[0]) for x in (cache, kept))
    np.testing.assert_array_equal(after[:2, :20], before[:2, :20])
    np.testing.assert_array_equal(after[2, 18], before[2, 19])


@pytest.mark.parametrize("tokens", [2, pytest.param(130, marks=pytest.mark.slow)])
def test_positions_and_the_residual(tokens, backend):
    caches.skip_unless_preferred(backend)
    step, sinks = Step("", (20, 0), (tokens, 1), T=tokens, page_size=16), np.float32([0, 1, 2, 3])
    (query, key, value), cache, _ = step.draw()
    positions = np.random.default_rng(0).integers(1000, size=(2, tokens))
    call = caches.stepper(backend, rotary=Rotary(), sinks=sinks, return_residual=True)
    output, residual, grown = jax.device_get(
        call(query, key, value, cache, new_lengths=step.counts, positions=positions)
    )
    with harness.on_cpu():
        query, key = (
            np.nan_to_num(np.float32(rotate(jnp.asarray(x), positions, Rotary()))) for x in (query, key)
        )
        held = caches.meaning(grown, step)
        places = {"query_offset": np.int32(step.before), "query_seq_lengths": step.counts}
        _, expected = reference.attention(query, *held, is_causal=True, sinks=sinks, **places)
    np.testing.assert_allclose(held[0][0, 20 : 20 + tokens], key[0], rtol=2**-7, atol=1e-3)
    caches.assert_attends(output, query, *held, step.after, step.counts, sinks=sinks)
    np.testing.assert_allclose(residual, expected, atol=2e-2)


@pytest.mark.parametrize(
    ("size", "value_dim", "is_paged"),
    [(96, 64, False), pytest.param(576, 512, True, marks=pytest.mark.slow)],
    ids=["small", "wide"],
)
def test_a_latent_cache_rotates_the_channels_after_its_values(size, value_dim, is_paged, backend):
    caches.skip_unless_preferred(backend)
    if size > 256 and backend.name not in ("hopper", "xla"):
        pytest.skip("only Hopper has a kernel for wide latent heads")
    rng, layout = np.random.default_rng(0), {"value_dim": value_dim, "latent": True}
    query, key = (rng.normal(size=(2, 21, heads, size)).astype(jnp.bfloat16) for heads in (4, 1))
    allocator = PageAllocator(num_pages=5, page_size=16, batch_size=2, max_length=32)
    cache = KVCache.create(2, 32, 1, size, **layout)
    if is_paged:
        cache = allocator.reserve(allocator.create_cache(1, size, **layout), 21)
    call = caches.stepper(backend, rotary=Rotary(theta=500.0))
    prompt, cache = call(query[:, :20], key[:, :20], None, cache)
    token, cache = call(query[:, 20:], key[:, 20:], None, cache)
    assert sum(x.ndim == 4 for x in jax.tree.leaves(cache)) == 1
    angles = np.arange(21)[:, None] * 500.0 ** -np.linspace(0, 1, (size - value_dim) // 2, endpoint=False)
    for x in (query, key):
        x[..., value_dim:] = rotated(x[..., value_dim:], angles, False)
    inputs = map(np.float32, (query, key, key[..., :value_dim]))
    caches.assert_attends(np.concatenate([prompt, token], axis=1), *inputs, *np.full((2, 2), 21, np.int32))
    if is_paged:
        shared = allocator.share(cache, source=0, target=1, length=18)
        first, second = np.float32(shared.key_pages)[np.asarray(shared.page_table)[:, 1]]
        np.testing.assert_array_equal(first, second)
