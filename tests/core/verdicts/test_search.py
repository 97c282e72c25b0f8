"""A large call finds a `mask_mod`'s exact verdicts, and visits few pairs to do so."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_flash
from benchmarks.patterns import PATTERNS
from pallas_flash.core.features.feature import Reader
from pallas_flash.core.features.mask_mod import FunctionMask
from pallas_flash.core.features.masks import EMPTY, FULL, PARTIAL
from pallas_flash.core.verdicts import search
from tests.core.verdicts.test_bounds import UNOPTIMISED, RandomMask, slow
from tests.support.backends import kernels_only, quick
from tests.support.host_devices import make_mesh, on_eight_devices

compiled = functools.partial(jax.jit, compiler_options=UNOPTIMISED)


@pytest.fixture(autouse=True)
def without_spare_samples(monkeypatch):
    """In calls as small as these, they would leave nothing to the bounds and to the later steps."""
    monkeypatch.setattr(search, "_FREE_SAMPLES", 0)


def read(function, shape, query_offset=0):
    [mask] = FunctionMask.read(function, Reader(shape, jnp.float32, 1, query_offset, contextlib.nullcontext))
    return mask


def check(mask, shape, block):
    """Returns the verdicts, and the number that took a visit to every pair of their block."""

    def run(mask):
        finder = mask.search(shape, block)
        on_every_pair = functools.partial(mask.verdicts_from_every_pair, shape, block)
        return finder.first_verdicts(), finder.verdicts(on_every_pair), on_every_pair()

    first, found, exact = compiled(run)(mask)
    np.testing.assert_array_equal(found, exact)
    return np.asarray(found), int((first == search.UNDECIDED).sum())


@contextlib.contextmanager
def small_calls_search():
    """Also makes sure that one did."""
    searches = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search.Search, "is_worthwhile", lambda self: searches.append(self) or True)
        yield
    assert searches and all(x.obstacle() is None for x in searches)


@pytest.mark.parametrize("block", [(192, 80), *slow((128, 128), (64, 64), (256, 96))], ids=str)
@pytest.mark.parametrize(
    "name, length",
    [("causal", 32768), ("video", 73728), ("blocks", 65536), ("image", 16384), ("tiles", 16384)],
)
def test_the_benchmarks_patterns_leave_no_more_undecided_than_is_visible(name, length, block):
    pattern, shape = PATTERNS[name](length, 1), (1, 1, length, length)
    table = jax.tree.map(jnp.asarray, pattern.table())
    mask = read(lambda b, h, i, j: pattern.visible(table, h, i, j), shape)
    first = np.asarray(compiled(lambda mask: mask.search(shape, block).first_verdicts())(mask))[0, 0]
    exact = {row: exact_row(pattern, row, block) for row in (0, 1, len(first) // 2, len(first) - 1)}
    for row, verdicts in exact.items():
        assert ((first[row] == verdicts) | (first[row] == search.UNDECIDED)).all()
    most_visible = max((verdicts != EMPTY).sum() for verdicts in exact.values())
    assert (first == search.UNDECIDED).sum(-1).mean() <= (most_visible if name in ("image", "tiles") else 0)


def exact_row(pattern, row, block):
    queries = np.arange(pattern.length)[row * block[0] :][: block[0], None]
    visible = pattern.visible(pattern.table(), 0, queries, np.arange(pattern.length))
    starts = np.arange(0, pattern.length, block[1])
    some, every = (
        np.logical_or.reduceat(visible.any(0), starts),
        np.logical_and.reduceat(visible.all(0), starts),
    )
    return np.where(every, FULL, np.where(some, PARTIAL, EMPTY))


def prefix(b, h, i, j):
    return (j < jnp.array([70, 300])[b] + 9 * h) | (j <= i)


def documents(b, h, i, j):
    ids = jnp.asarray(np.sort(np.random.default_rng(0).integers(0, 5, (2, 700))))
    return ids[b, i] == ids[b, j]


def chosen_blocks(b, h, i, j):
    chosen = jnp.asarray(np.random.default_rng(0).integers(0, 11, (3, 11, 2)))
    return (chosen[h, i // 64] == j // 64).any()


def only_keys(b, h, i, j):
    return j < 100


@pytest.mark.parametrize("function", [prefix, documents, *slow(chosen_blocks, only_keys)])
def test_sequences_heads_and_offsets_leave_nothing_undecided(function):
    shape = (2, 3, 500, 650)
    verdicts, undecided = check(read(function, shape, jnp.array([0, 128])), shape, (32, 16))
    assert set(verdicts.flat) >= {EMPTY, FULL} and undecided == 0


def test_spare_samples_settle_a_neighbourhood(monkeypatch):
    shape, pattern = (1, 1, 4096, 4096), PATTERNS["tiles"](4096, 1)
    mask = read(lambda b, h, i, j: pattern.visible(None, h, i, j), shape)
    assert mask.is_grid and check(mask, shape, (128, 64))[1] > 0
    monkeypatch.undo()
    assert search.UNDECIDED not in np.asarray(jax.jit(mask.search(shape, (128, 64)).first_verdicts)())


def test_few_undecided_blocks_are_evaluated_in_steps(monkeypatch):
    monkeypatch.setattr(search, "_STEP_SIZE", 5 * 3 * 32 * 16)  # Five blocks of each head.
    shape = (1, 3, 500, 650)
    mask = read(lambda b, h, i, j: (abs(i - j) < 20 * h) & (i - j == j - i + 6), shape)
    verdicts, undecided = check(mask, shape, (32, 16))
    assert 3 * 5 < undecided < verdicts.size / 3 / 4


def test_many_undecided_blocks_take_the_pass_over_every_pair():
    shape = (1, 1, 500, 650)
    mask = read(lambda b, h, i, j: i % 4 + j % 4 * 4 == 5, shape)
    verdicts = compiled(
        lambda mask: mask.search(shape, (32, 16)).verdicts(lambda: jnp.full((1, 1, 16, 41), 7))
    )
    assert (verdicts(mask) == 7).all()


@pytest.mark.parametrize("seed", [100, *slow(101, 102, 103)])
def test_random_masks(seed):
    shape, block = (1, 1, *(x.length for x in RandomMask.GRID)), tuple(x.block for x in RandomMask.GRID)
    check(
        read(lambda b, h, i, j: RandomMask(seed, i, j).predicate(3) & (abs(i - j) < 20), shape), shape, block
    )


def test_a_large_call_does_not_visit_every_pair():
    """That would take hours."""
    x = jax.ShapeDtypeStruct((1, 1 << 22, 1, 8), jnp.float32)
    options = {"implementation": "xla", "config": pallas_flash.Config(block_q=4096, block_kv=4096)}
    blocks = pallas_flash.explain(x, x, x, mask_mod=lambda b, h, i, j: j <= i, **options).blocks()
    np.testing.assert_array_equal(blocks[0, 0], 2 * np.tri(1024, k=-1) + np.eye(1024))


def attend(x, times, offset):
    """Reads traced floats, and leaves a few blocks undecided."""

    def is_recent(b, h, i, j):
        return (abs(times[i] - times[j]) < 4 + h + b) & (i - j != 3)

    config = pallas_flash.Config(block_q=16, block_kv=16, backward_block_q=16, backward_block_kv=16)
    options = {"implementation": "xla", "config": config, "query_offset": offset}
    return pallas_flash.dot_product_attention(x, x, x, mask_mod=is_recent, **options)


def attend_densely(x, times, offset):
    b, h, i, j = np.ogrid[: x.shape[0], : x.shape[2], : x.shape[1], : x.shape[1]]
    mask = (abs(times[i + offset] - times[j]) < 4 + h + b) & (i + offset - j != 3)
    return pallas_flash.dot_product_attention(x, x, x, mask=mask, implementation="xla")


def inputs():
    rng = np.random.default_rng(0)
    return jnp.asarray(rng.normal(size=(2, 330, 2, 4)), float), jnp.asarray(rng.random((2, 340)).cumsum(-1))


def mapped_gradient(attention):
    gradient = jax.grad(lambda x, times: jnp.square(attention(x, times, 5)).sum())
    return jax.vmap(gradient, (None, 0))


def mapped_second_derivative(attention):
    def size_of_gradient(x, times):
        return jnp.square(jax.grad(lambda x: jnp.square(attention(x, times, 5)).sum())(x)).mean()

    return jax.vmap(jax.grad(size_of_gradient), (None, 0))


@pytest.mark.parametrize("transform", [mapped_gradient, *slow(mapped_second_derivative)])
def test_under_transformations_in_64_bits(transform):
    with jax.enable_x64(True):
        expected = np.asarray(compiled(transform(attend_densely))(*inputs()))
        with small_calls_search(), jax.numpy_rank_promotion("raise"):
            found = compiled(transform(attend))(*inputs())
    np.testing.assert_allclose(found, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
@on_eight_devices
def test_sharded_over_batch_and_heads(kind):
    x, times = inputs()
    expected, mesh = attend_densely(x, times[0], 5), make_mesh(kind, data=2, model=2)
    with small_calls_search(), jax.set_mesh(mesh):
        sharded = jax.device_put(x, NamedSharding(mesh, P("data", None, "model")))
        found = jax.jit(attend)(sharded, np.asarray(times[0]), 5)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def explanation(function, implementation="xla"):
    x = jax.ShapeDtypeStruct((1, 4096, 2, 64), jnp.bfloat16)
    return str(pallas_flash.explain(x, x, x, mask_mod=function, implementation=implementation))


@pytest.mark.parametrize(
    "function, cause",
    [
        (lambda b, h, i, j: jnp.sin(i - j) > 0, "the operation 'sin' on float32"),
        (lambda b, h, i, j: jnp.sort(jnp.stack([i, j]))[0] > 5, "the operation 'sort' on int32"),
        (lambda b, h, i, j: jnp.ones((4096, 4096), bool)[i, j], "a lookup of up to"),
    ],
)
def test_explain_names_the_operation_that_needs_every_pair(function, cause):
    assert f"evaluated on every pair: mask_mod combines i and j through {cause}" in explanation(function)


def test_any_operation_may_act_on_one_side():
    assert "every pair" not in explanation(lambda b, h, i, j: jnp.sin(i) > jnp.sort(jnp.stack([j, h]))[0])


@quick("hopper")
@kernels_only
def test_explain_says_when_the_kernels_need_every_pair(backend):
    rounds_twice = lambda b, h, i, j: jnp.sqrt(abs(i - j) * 0.3) < 5
    assert "every pair: mask_mod rounds floats in 'sqrt'" in explanation(rounds_twice, backend.name)
    assert "every pair" not in explanation(rounds_twice)
    assert "every pair" not in explanation(prefix, backend.name)
