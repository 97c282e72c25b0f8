"""A `PageAllocator` with a window takes back the pages behind it."""

import functools

import numpy as np
import pytest

from pallas_flash import OutOfPagesError, PageAllocator, cached_attention
from tests.support import caches

BATCH, WIDTH, WINDOW = 3, 24, 20


def make(num_pages=9, window=WINDOW):
    allocator = PageAllocator(
        num_pages=num_pages, page_size=16, batch_size=BATCH, max_length=2000, local_window_size=window
    )
    return allocator, allocator.create_cache(1, 1, np.float32)


@functools.partial(caches.jit, static_argnames="window")
def average(cache, numbers, counts, window=WINDOW):
    """Queries are zero, so each gives the mean of the numbers that it sees."""
    tokens = numbers[..., None, None]
    output, cache = cached_attention(
        0 * tokens, tokens, tokens, cache, new_lengths=counts, local_window_size=window, implementation="xla"
    )
    return output[..., 0, 0], cache


def feed(allocator, cache, *steps):
    for counts in map(np.array, steps):
        _, cache = average(allocator.extend(cache, counts), np.ones((BATCH, WIDTH), np.float32), counts)
    return cache


@pytest.mark.parametrize("seed", range(2))
def test_random_use_matches_lists(seed):
    """Sequences grow, take back guesses, end and fork, in a pool that holds a fraction of them."""
    (allocator, cache), lists, rng = make(), [[] for _ in range(BATCH)], np.random.default_rng(seed)
    refusals = longest = 0
    for _ in range(200):
        action, (one, other) = rng.choice(["append"] * 6 + ["share", "free"]), rng.permutation(BATCH)[:2]
        free_before = allocator.num_free_pages
        try:
            if action == "append":
                counts = rng.integers(WIDTH + 1, size=BATCH)
                numbers = rng.standard_normal((BATCH, WIDTH), np.float32)
                output, cache = average(allocator.extend(cache, counts), numbers, counts)
                for tokens, new, count, means in zip(lists, numbers, counts, np.asarray(output), strict=True):
                    seen = [[*tokens, *new[: i + 1]][-WINDOW - 1 :] for i in range(count)]
                    np.testing.assert_allclose(means[:count], [np.mean(x) for x in seen], atol=1e-5)
                    tokens.extend(new[: max(count - rng.integers(3), 0)])
                cache = cache.replace(lengths=np.array([len(tokens) for tokens in lists], np.int32))
            elif action == "free":
                cache, lists[one] = allocator.free(cache, one), []
            elif lists[one]:
                cache = allocator.share(cache, source=one, target=other, length=len(lists[one]))
                lists[other] = list(lists[one])
        except OutOfPagesError:
            refusals += 1
            assert allocator.num_free_pages == free_before
        table, longest = np.asarray(cache.page_table), max(longest, *map(len, lists))
        assert allocator.num_free_pages == 9 - len(set(table[table >= 0]))
        assert not np.asarray(cache.overflowed).any()
    assert refusals > 5 and longest > 9 * 16


@pytest.mark.parametrize(("length", "held"), [(35, [0, 1, 2]), (36, [1, 2])])
@pytest.mark.parametrize("method", ["reserve", "extend"])
def test_a_page_goes_when_its_last_token_leaves_the_window(method, length, held):
    allocator, cache = make(window=(WINDOW, 0))
    cache = getattr(allocator, method)(feed(allocator, cache, [24, 0, 0], [length - 24, 0, 0]), 0)
    assert np.flatnonzero(cache.page_table[0] >= 0).tolist() == held


def test_a_shared_page_stays_until_it_is_behind_every_window():
    allocator, cache = make()
    cache = allocator.share(feed(allocator, cache, [16, 0, 0]), source=0, target=1, length=16)
    shared = int(cache.page_table[0, 0])
    cache = feed(allocator, cache, [24, 0, 0], [0, 0, 0])
    assert cache.page_table[:2, 0].tolist() == [-1, shared] and allocator.num_free_pages == 6
    cache = feed(allocator, cache, [0, 24, 0], [0, 0, 0])
    assert cache.page_table[:2, 0].tolist() == [-1, -1] and allocator.num_free_pages == 5


@pytest.mark.parametrize(("length", "window"), [(48, None), (48, 33), (35, WINDOW)])
def test_a_call_that_needs_a_page_that_went_overflows(length, window):
    allocator, cache = make()
    cache = allocator.extend(feed(allocator, cache, [24, 5, 0], [24, 0, 0])).truncate(length)
    output, cache = average(cache, np.ones((BATCH, WIDTH), np.float32), np.array([1, 1, 0]), window)
    assert cache.overflowed.tolist() == [True, False, False]
    np.testing.assert_allclose(output[:, 0], [np.nan, 1, 0], rtol=1e-6)


def test_cached_tokens_as_queries_need_the_pages_of_their_own_windows():
    allocator, cache = make()
    cache = allocator.extend(feed(allocator, cache, [24, 24, 24], [24, 24, 24]), 0)
    attend = caches.jit(functools.partial(cached_attention, local_window_size=WINDOW, implementation="xla"))
    output, _ = attend(np.zeros((BATCH, 13, 1, 1), np.float32), None, None, cache, new_lengths=[1, 12, 13])
    np.testing.assert_allclose(output[:, 0, 0, 0], [1, 1, np.nan], rtol=1e-6)


def test_a_sequence_that_is_truncated_to_nothing_starts_afresh():
    allocator, cache = make()
    cache = feed(allocator, cache, [24, 0, 0], [24, 0, 0], [1, 0, 0]).truncate(0)
    cache = feed(allocator, cache, [24, 0, 0])
    assert cache.lengths.tolist() == [24, 0, 0] and not cache.overflowed.any()


def test_refusals():
    allocator, cache = make()
    cache = feed(allocator, cache, [24, 0, 0], [24, 0, 0], [1, 0, 0])
    with pytest.raises(ValueError, match=r"length must be at least 36, since the first 16 tokens .* got 35"):
        allocator.share(cache, source=0, target=1, length=35)
    with pytest.raises(ValueError, match=r"The page of its token 0 is missing.* no wider local_window_size"):
        cached_attention(*np.zeros((3, BATCH, 1, 1, 1), np.float32), cache, new_lengths=[1, 0, 0])
    with pytest.raises(TypeError, match=r"local_window_size must be an int or a pair .* got 2\.5"):
        make(window=2.5)
