"""`BlockMask`, against the dense mask that it stands for."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from pallas_flash import FP8, BlockMask, dot_product_attention, explain
from pallas_flash.api.attention import prepare
from pallas_flash.core import plan
from pallas_flash.sharding import chunks
from tests.support import harness, reference
from tests.support.backends import also_interpreted, ampere_on_hopper, hardware_only, kernels_only, quick
from tests.support.host_devices import collectives, make_mesh, on_eight_devices
from tests.support.inputs import Case, documents, int32, normal, random_key


def draw_indices(seed, leading, lengths, size, most):
    """Some are negative, some past the end, and some repeat."""
    rows, columns = (-(-length // n) for length, n in zip(lengths, size, strict=True))
    return np.random.default_rng(seed).integers(-1, columns + 1, (*leading, rows, most))


def expand(indices, size, lengths, heads=1):
    queries, keys = (np.arange(length) // n for length, n in zip(lengths, size, strict=True))
    visible = (indices[..., queries, :, None] == keys).any(-2)
    return visible.repeat(heads // visible.shape[-3], axis=-3) if visible.shape[-3] > 1 else visible


def sparse(name, size, most, leading=(1, 2), **options):
    case = Case(name, **options)
    indices = draw_indices(0, leading, (case.T, case.S), size, most)
    case.options["mask"] = expand(indices, size, (case.T, case.S), case.N)
    return pytest.param(case, indices, size, id=name)


@ampere_on_hopper("few-of-many", "in-order", "odd-blocks", "causal-64", "head-320")
@quick(
    hopper=["few-of-many", "one-index"], ampere=["odd-blocks"], xla=["few-of-many", "odd-blocks", "tokens"]
)
@also_interpreted
@pytest.mark.parametrize(
    ("case", "indices", "size"),
    [
        sparse("few-of-many", (128, 128), 2, (1, 1), T=200, S=700, N=1),
        sparse("in-order", (128, 128), 2, (1, 1), T=900, N=1, deterministic_backward=True),
        sparse("odd-blocks", (50, 70), 2, T=140, S=200, return_residual=True),
        sparse("causal-64", (64, 64), 3, (2, 2), B=2, T=900, N=4, K=2, H=128, is_causal=True),
        sparse("documents", (64, 256), 1, T=1100, segment_ids=documents(3), key_value_seq_lengths=int32(999)),
        sparse("four-to-a-tile", (32, 64), 1, (1, 1), T=130, S=200, N=1),
        sparse("tokens", (1, 8), 5, T=70, S=130, dtype=jnp.float32),
        sparse("short", (16, 16), 2, T=40, bias=normal("1NTS"), wrt=["bias"]),
        sparse("one-query", (1, 128), 2, T=1, S=1500, dropout_rate=0.2, dropout_rng=random_key()),
        sparse("one-index", (128, 64), 1, T=100, S=200),  # Which a kernel holds as a scalar.
        sparse("one-index-of-small-blocks", (128, 2), 1, T=70, S=6),
        sparse("head-256", (128, 64), 2, T=300, S=600, H=256),
        sparse("head-320", (64, 128), 1, (1, 1), T=200, S=600, N=1, H=320),
    ],
)
def test_indices(case, indices, size, backend):
    if backend.id == "hopper-interpreted" and "deterministic_backward" in case.options:
        pytest.skip("the interpreter takes the semaphore between two short jobs for a race")
    check(case, indices, size, backend)


@hardware_only
@pytest.mark.parametrize(
    ("case", "indices", "size"),
    [
        sparse(
            "causal", (128, 128), 4, (1, 1), T=2048, N=12, H=128, is_causal=True, deterministic_backward=True
        )
    ],
)
def test_more_tiles_than_multiprocessors(case, indices, size, backend):
    check(case, indices, size, backend)


@quick()
@also_interpreted
@pytest.mark.parametrize("option", ["forward_mode", "quantization"])
def test_other_kernels_follow_it_as_they_do_the_dense_mask(option, backend):
    if option == "quantization" and backend.name not in ("hopper", "xla"):
        pytest.skip("has no FP8")
    case, indices, size = sparse("other", (128, 128), 2, (1, 1), T=256, S=700, N=1).values
    query, key, value, mask = case.draw()[0].values()
    attend = harness.attention_on(backend, **{option: True if option == "forward_mode" else FP8()})

    @jax.jit
    def run(masks):
        of_query = lambda query: attend(query, key, value, **masks)
        return jax.jvp(of_query, (query,), (query,))[1] if option == "forward_mode" else of_query(query)

    chosen = BlockMask.from_indices(indices, block_size=size)
    found, expected = run({"block_mask": chosen}), run({"mask": mask})
    np.testing.assert_allclose(found.astype(np.float32), expected.astype(np.float32), atol=4e-3, rtol=1e-2)


def check(case, indices, size, backend):
    def attend(*inputs, mask, **options):
        chosen = BlockMask.from_indices(indices, block_size=size)
        return harness.attention_on(backend)(*inputs, block_mask=chosen, **options)

    harness.check(case, backend, attend)


@pytest.mark.parametrize("shape", [(2, 4, 3, 5), (2, 1, 5), (3, 1), (5,), (2, 1, 1, 1)], ids=str)
def test_tables_broadcast(shape):
    table = np.random.default_rng(1).random(shape) < 0.6
    full = table.reshape((1,) * (4 - table.ndim) + shape)
    full = np.broadcast_to(full.repeat(4 // full.shape[1], axis=1), (2, 4, 3, 5))
    mask = full.repeat(16, axis=-2).repeat(8, axis=-1)[..., :40, :37]
    arguments = Case("tables", B=2, T=40, S=37, N=4, K=2, H=8, dtype=jnp.float32).draw()[0]
    run = jax.jit(lambda chosen: dot_product_attention(**arguments, block_mask=chosen, precision="highest"))
    output = run(BlockMask.from_table(table, block_size=(16, 8)))
    np.testing.assert_allclose(output, reference.attention(**arguments, mask=mask)[0], atol=1e-5)


def listed(lists, row):
    counts, entries, starts = (None if x is None else np.asarray(x)[0, 0] for x in lists)
    own = entries[row] if starts is None else entries[0, starts[row, 0] :]
    return own[: counts[row, 0]].tolist()


@pytest.mark.parametrize("seed", range(8))
def test_verdicts_and_lists_are_those_of_the_dense_mask(seed):
    """For any sizes of cells and of blocks, also on a device whose queries start elsewhere."""
    rng = np.random.default_rng(seed)
    size, block = (tuple(int(n) for n in rng.choice([1, 3, 4, 7, 8, 12], 2)) for _ in range(2))
    lengths, start = (int(rng.integers(20, 40)), int(rng.integers(400, 500))), seed % 2 * 9
    indices = draw_indices(seed, (1, 1), lengths, size, most=3)
    indices[..., 1] = indices[..., 0] + 1  # So that some blocks are full.
    query, key = (jnp.zeros((1, length, 1, 8)) for length in lengths)

    @jax.jit
    def find(chosen):
        problem = prepare(query, key, key, block_mask=chosen).problem
        if start:
            problem = chunks.placed(
                type(problem)(query[:, start:], *jax.tree.leaves((key, key)), problem.rules, None),
                jnp.int32(start),
            )
        rows = plan.list_rows(problem, *block)
        return plan.survey(problem, *block), rows, plan.transposed(rows, -(-lengths[1] // block[1]))

    verdicts, rows, columns = find(BlockMask.from_indices(indices, block_size=size))
    mask = expand(indices, size, lengths)[0, 0, start:]
    tiles = [
        [mask[i : i + block[0], j : j + block[1]] for j in range(0, lengths[1], block[1])]
        for i in range(0, len(mask), block[0])
    ]
    expected = np.array([[int(x.any()) + int(x.all()) for x in row] for row in tiles])
    np.testing.assert_array_equal(verdicts[0, 0], expected)
    for lists, table in ((rows, expected), (columns, expected.T)):
        for number, row in enumerate(table):
            assert row.any() or listed(lists._replace(counts=lists.counts + 1), number)[0] % 2, "unmasked"
            assert listed(lists, number) == [2 * n + (row[n] == 1) for n in np.flatnonzero(row)]


def gradients(attend, *arrays):
    return jax.grad(lambda *inputs: (attend(*inputs, *arrays[3:]) ** 2).sum(), (0, 1, 2))(*arrays[:3])


def by_indices(query, key, value, indices, **options):
    chosen = BlockMask.from_indices(indices, block_size=8)
    return dot_product_attention(query, key, value, is_causal=True, block_mask=chosen, **options)


def small_call():
    arrays = Case("small", B=2, T=64, N=4, K=2, H=8, dtype=jnp.float32).draw()[0]
    indices = draw_indices(2, (2, 2), (64, 64), (8, 8), most=3)
    mask = expand(indices, (8, 8), (64, 64), heads=4)
    dense = lambda *inputs: reference.attention(*inputs, is_causal=True, mask=mask)[0]
    return [*arrays.values(), indices.astype(np.int32)], gradients(dense, *arrays.values())


def assert_close(found, expected):
    for actual, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, exact, atol=1e-4)


def test_under_vmap_and_checkpoint():
    arrays, expected = small_call()
    attend = jax.vmap(jax.checkpoint(functools.partial(by_indices, precision="highest")))
    assert_close(jax.jit(functools.partial(gradients, attend))(*arrays), expected)


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
@pytest.mark.parametrize("over", ["heads", "queries"])
@on_eight_devices
def test_sharded(kind, over):
    arrays, expected = small_call()
    mesh, by_heads = make_mesh(kind, data=2, model=2), P("data", None, "model")
    specs = (
        [by_heads] * 3 + [P("data", "model")]
        if over == "heads"
        else [P("data", "model"), *[P("data")] * 2, by_heads]
    )
    placed = jax.device_put(arrays, [jax.NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        step = jax.jit(functools.partial(gradients, by_indices)).lower(*placed).compile()
    assert_close(step(*placed), expected)
    assert over != "heads" or not collectives(step)


def test_layers_share_the_preparation():
    def count_sorts(layers):
        def model(x, indices):
            chosen = BlockMask.from_indices(indices, block_size=128)
            for _ in range(layers):
                x = dot_product_attention(x, x, x, block_mask=chosen, implementation="xla")
            return x

        shapes = jax.ShapeDtypeStruct((1, 8192, 1, 8), jnp.float32), jax.ShapeDtypeStruct((64, 2), jnp.int32)
        return jax.jit(model).lower(*shapes).compile().as_text().count(" sort(")

    assert count_sorts(3) == count_sorts(1) > 0


@pytest.mark.slow
def test_memory_follows_the_chosen_blocks():
    def temporary(length):
        x, indices = (
            jax.ShapeDtypeStruct((1, length, 1, 8), jnp.float32),
            jax.ShapeDtypeStruct((length // 8, 2), jnp.int32),
        )
        step = jax.jit(functools.partial(gradients, functools.partial(by_indices, implementation="xla")))
        return step.lower(x, x, x, indices).compile().memory_analysis().temp_size_in_bytes

    if jax.default_backend() != "cpu":
        pytest.skip("a GPU's steps are larger than its lists")
    assert temporary(2**21) <= 4.2 * temporary(2**19)


@quick("hopper", "ampere")
@kernels_only
@pytest.mark.parametrize("head_size", [64, 128, 192])
def test_tiles_line_up_with_the_blocks(head_size, backend):
    x, table = jax.ShapeDtypeStruct((1, 1000, 2, head_size), jnp.bfloat16), np.eye(16, dtype=bool)
    chosen = BlockMask.from_table(table, block_size=64)
    blocks = explain(x, x, x, block_mask=chosen, implementation=backend.name).blocks()
    assert backend.name == "blackwell" or (1 not in blocks and blocks.mean() <= 2 / 15)


def test_it_is_a_pytree_that_can_be_stored():
    chosen = BlockMask.from_indices(int32(1, 0), block_size=(4, 2))
    x = jnp.ones((4, 1, 8))
    exported = jax.export.export(
        jax.jit(lambda m: dot_product_attention(x, x, x, block_mask=m, implementation="xla"))
    )(chosen)
    restored = pickle.loads(pickle.dumps(chosen))
    assert restored.block_size == (4, 2)
    np.testing.assert_allclose(jax.export.deserialize(exported.serialize()).call(restored), x)


def test_no_indices_give_zeros():
    x, chosen = jnp.ones((8, 1, 8)), BlockMask.from_indices(np.zeros((2, 0), int), block_size=4)
    assert not dot_product_attention(x, x, x, block_mask=chosen).any()


def attend_with(block_mask, **options):
    x = jnp.ones((2, 32, 4, 8), jnp.bfloat16)
    return jax.eval_shape(
        lambda: dot_product_attention(x, x[:, :, :2], x[:, :, :2], block_mask=block_mask, **options)
    )


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: BlockMask.from_table(np.eye(2), block_size=4),
            TypeError,
            "table must have a dtype that is bool",
        ),
        (
            lambda: BlockMask.from_indices([[True]], block_size=4),
            TypeError,
            "indices must have a dtype that is integer",
        ),
        (lambda: BlockMask.from_indices(3, block_size=4), ValueError, "indices must have shape"),
        (
            lambda: BlockMask.from_indices([0], block_size=0),
            ValueError,
            "block_size must be at least 1, got 0",
        ),
        (
            lambda: BlockMask.from_indices([0], block_size=(4, 4, 4)),
            TypeError,
            r"block_size must be an int or \(",
        ),
        (
            lambda: attend_with(np.eye(2, dtype=bool)),
            TypeError,
            "block_mask must come from BlockMask.from_table",
        ),
        (
            lambda: attend_with(BlockMask.from_table(np.eye(3, dtype=bool), block_size=16)),
            ValueError,
            r"blocks of 16 keys\] = \(2, 4, 2, 2\), got \(3, 3\)",
        ),
        (
            lambda: attend_with(BlockMask.from_indices(np.zeros((3, 2, 1), int), block_size=16)),
            ValueError,
            "heads or key heads",
        ),
        (
            lambda: attend_with(BlockMask.from_indices([0], block_size=16), implementation="cudnn"),
            ValueError,
            "block_mask",
        ),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make()
