"""`PageAllocator`, and the caches of a model's layers under it."""

import copy
import pickle

import jax
import numpy as np
import pytest
from jax import lax

from pallas_flash import KVCache, OutOfPagesError, PageAllocator, cached_attention
from tests.support import caches

BATCH, WIDTH = 3, 40


def make(num_pages=8, layers=2):
    allocator = PageAllocator(num_pages=num_pages, page_size=16, batch_size=BATCH, max_length=100)
    return allocator, [allocator.create_cache(1, 2, np.float32, key_scale=1.0) for _ in range(layers)]


def append_to(cache, numbers, counts):
    """Each token's key and value is its number."""
    tokens = np.ones((1, 1, 1, 2), np.float32) * numbers[..., None, None]
    return cached_attention(0 * tokens, tokens, tokens, cache, new_lengths=counts, implementation="xla")


append = caches.jit(lambda layers, *rest: [append_to(cache, *rest)[1] for cache in layers], donate_argnums=0)


def held(cache):
    values = caches.contents(cache)[1][..., 0, 0]
    return [row[:length].tolist() for row, length in zip(values, np.asarray(cache.lengths), strict=True)]


def test_random_use_matches_lists():
    """Sequences grow, end and fork at random, in a pool that often runs out."""
    (allocator, layers), expected, rng = make(), [[] for _ in range(BATCH)], np.random.default_rng(0)
    refusals = forks = 0
    for turn in range(150):
        action, (one, other) = rng.choice(["append", "append", "share", "free"]), rng.permutation(BATCH)[:2]
        free_before = allocator.num_free_pages
        try:
            if action == "append":
                counts = np.minimum(rng.integers(WIDTH, size=BATCH), [100 - len(x) for x in expected])
                numbers = np.arange(BATCH * WIDTH, dtype=np.float32).reshape(BATCH, WIDTH) + 1000 * turn
                layers = append(allocator.extend(layers, counts), numbers, counts)
                expected = [[*x, *row[:n]] for x, row, n in zip(expected, numbers, counts, strict=True)]
            elif action == "free":
                layers, expected[one] = allocator.free(layers, one), []
            elif expected[one]:
                length = rng.integers(1, len(expected[one]) + 1)
                layers = allocator.share(layers, source=one, target=other, length=length)
                expected[other], forks = expected[one][:length], forks + 1
        except OutOfPagesError:
            refusals += 1
            assert allocator.num_free_pages == free_before
        assert held(layers[0]) == held(layers[1]) == expected
        table = np.asarray(layers[0].page_table)
        assert allocator.num_free_pages == 8 - len(set(table[table >= 0]))
    assert refusals > 10 and forks > 10


def test_a_shared_prefix_costs_no_pages_and_cannot_be_overwritten():
    allocator, layers = make()
    numbers = np.arange(BATCH * WIDTH, dtype=np.float32).reshape(BATCH, WIDTH)
    layers = append(allocator.reserve(layers, [40, 0, 0]), numbers, np.array([40, 0, 0]))
    layers = allocator.share(layers, source=0, target=1, length=32)
    assert allocator.num_free_pages == 5
    with pytest.warns(UserWarning, match="sequence 0 back into shared pages"):
        layers = [cache.truncate(np.array([20, 32, 0])) for cache in layers]
    layers = append(layers, -numbers, np.array([1, 0, 0]))
    np.testing.assert_array_equal(layers[0].overflowed, [True, False, False])
    assert held(layers[0])[1] == list(range(32))
    layers = allocator.free(layers, 0)
    assert (
        allocator.num_free_pages == 6
        and not layers[0].overflowed.any()
        and not layers[0].shared_lengths.any()
    )


@pytest.mark.parametrize("method", ["reserve", "extend"])
@pytest.mark.parametrize("emptied", [[0], [1], [0, 1]], ids=["source", "target", "both"])
def test_a_sharer_that_is_truncated_to_nothing_starts_afresh(emptied, method):
    allocator, layers = make()
    numbers = np.arange(BATCH * WIDTH, dtype=np.float32).reshape(BATCH, WIDTH)
    layers = append(allocator.reserve(layers, [40, 0, 0]), numbers, np.array([40, 0, 0]))
    layers = allocator.share(layers, source=0, target=1, length=40)
    counts = 20 * np.isin(range(BATCH), emptied)
    with pytest.warns(UserWarning, match="PageAllocator.reserve or extend"):
        layers = [cache.truncate(np.where(counts, 0, 40)) for cache in layers]
    layers = append(getattr(allocator, method)(layers, counts), -numbers, counts)
    expected = [(-numbers[b, :20] if b in emptied else numbers[0]).tolist() for b in range(2)]
    assert held(layers[0]) == held(layers[1]) == [*expected, []]
    assert not layers[0].overflowed.any()


@pytest.mark.parametrize("method", ["reserve", "extend"])
def test_layers_that_are_given_one_at_a_time_all_get_pages(method):
    allocator, layers = make()
    numbers, counts = np.ones((BATCH, WIDTH), np.float32), np.array([5, 17, 0])
    layers = append([getattr(allocator, method)(cache, counts) for cache in layers], numbers, counts)
    assert held(layers[0]) == held(layers[1]) == [[1] * 5, [1] * 17, []]
    assert allocator.num_free_pages == 5


def test_a_layer_that_missed_a_free_does_not_read_pages_of_others():
    allocator, layers = make()
    counts = np.array([5, 17, 0])
    freed, missed = append(allocator.reserve(layers, counts), np.ones((BATCH, WIDTH), np.float32), counts)
    freed, missed = allocator.reserve([allocator.free(freed, 1), missed], [20, 17, 0])
    np.testing.assert_array_equal([freed.overflowed, missed.overflowed], [[0, 0, 0], [0, 1, 0]])


def test_steps_send_only_their_edits(monkeypatch):
    """The whole table goes to the device at first, and after more edits than one call carries."""
    allocator = PageAllocator(num_pages=200, page_size=16, batch_size=BATCH, max_length=1000)
    cache, uploads, device_put = allocator.create_cache(1, 2), [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, *rest: uploads.append(x.shape) or device_put(x, *rest))
    for length in range(1, 100, 9):
        cache = allocator.free(allocator.reserve(cache, length), 1)
    assert uploads == [(BATCH, 63)]
    cache = allocator.reserve(cache, 1000)
    assert len(uploads) == 2 and len(np.unique(cache.page_table)) == BATCH * 63


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_and_the_caches_of_its_time_are_a_snapshot(duplicate):
    allocator, layers = make()
    layers = allocator.reserve(layers, [20, 0, 0])
    snapshot = duplicate(allocator)
    allocator.reserve(allocator.free(layers, 0), [0, 100, 0])
    assert layers[0].page_table[0, :3].tolist() == [0, 1, -1]
    assert snapshot.reserve(layers, [0, 0, 1])[0].page_table[:, :2].tolist() == [[0, 1], [-1, -1], [2, -1]]
    assert (allocator.num_free_pages, snapshot.num_free_pages) == (1, 5)


def test_narrow_integers():
    """uint8 can hold neither the number of a page past 255 nor the -1 that stands for none."""
    sizes = {"page_size": np.uint8(16), "batch_size": np.int8(1), "max_length": np.uint16(16 * 300)}
    allocator = PageAllocator(num_pages=np.array(300), **sizes)
    cache = allocator.create_cache(np.uint8(1), np.int64(2))
    cache = allocator.reserve(cache.replace(page_table=np.zeros((1, 300), np.uint8)), np.uint16(16 * 299))
    np.testing.assert_array_equal(cache.page_table, [[*range(299), -1]])
    with pytest.raises(ValueError, match="max_length is 4800"):
        allocator.extend(cache, np.uint64(2**64 - 1))


def test_thirty_layers_are_donated_in_one_step():
    allocator, layers = make(layers=30)
    numbers, counts = np.ones((BATCH, 1), np.float32), np.array([1, 0, 1])
    for _ in range(2):
        given = allocator.extend(layers, 17 * counts)
        layers = append(given, numbers, counts)
        assert all(cache.key_pages.is_deleted() for cache in given)
    assert [held(cache) for cache in layers] == [[[1, 1], [], [1, 1]]] * 30


def test_a_scan_over_stacked_layers():
    allocator, layers = make(layers=3)
    stacked = allocator.reserve(jax.tree.map(lambda *x: jax.numpy.stack(x), *layers), [3, 20, 0])

    def layer(numbers, cache):
        return numbers + 1, append_to(cache, numbers, np.array([3, 20, 0]))[1]

    run = caches.jit(
        lambda stacked: lax.scan(layer, np.zeros((BATCH, 20), np.float32), stacked)[1], donate_argnums=0
    )
    stacked = allocator.share(run(stacked), source=1, target=2, length=18).truncate(19)
    for number in range(3):
        cache = jax.tree.map(lambda x, n=number: x[n], jax.device_get(stacked))
        assert held(cache) == [[number] * length for length in (3, 19, 18)]


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda a, c: a.reserve(c, [100, 17, 0]), OutOfPagesError, "needs 9 more pages, and 8 of 8 are free"),
        (
            lambda a, c: a.reserve(c, [0, 101, 0]),
            ValueError,
            "Sequence 1 needs room for 101 .* max_length is 100",
        ),
        (lambda a, c: a.reserve(c, [1, 2]), ValueError, "lengths must be an int or 3 ints"),
        (lambda a, c: a.extend(c, -1), ValueError, "new_lengths must be .* got -1"),
        (lambda a, c: a.free(c, 3), ValueError, "sequence must be an int from 0 to 2, got 3"),
        (lambda a, c: a.share(c, source=0, target=1, length=1), ValueError, "at most the 0 tokens"),
        (lambda a, c: a.share(c, source=1, target=1, length=1), ValueError, "source and target must differ"),
        (lambda a, c: a.reserve(make(num_pages=9)[1], 1), ValueError, "Make them with its create_cache"),
        (lambda a, c: a.reserve(KVCache.create(3, 4, 1, 2), 1), TypeError, "must be a PagedKVCache"),
        (lambda a, c: jax.eval_shape(lambda c: a.reserve(c, 1), c), TypeError, "must not be traced"),
        (
            lambda a, c: PageAllocator(num_pages=1, page_size=8, batch_size=1, max_length=1),
            ValueError,
            "of 16, got 8",
        ),
    ],
)
def test_a_refusal_changes_nothing(use, error, message):
    allocator, layers = make()
    with pytest.raises(error, match=message):
        use(allocator, layers)
    assert allocator.num_free_pages == 8
