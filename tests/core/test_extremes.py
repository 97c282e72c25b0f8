"""ptxas can lose a minus inside an integer `max`. No user function may meet that, in a kernel or in XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_flash
from tests.backends.compiled import test_compile
from tests.support import ptxas
from tests.support.absent_gpu import absent_h100s
from tests.support.backends import ampere_on_hopper, hardware_only
from tests.support.harness import on_cpu

LENGTH = 66 * 128  # Long enough for a mask's blocks to be searched.


def neighbourhood(table, b, h, i, j):
    """In an image whose pixels lie in tiles of 8 × 8."""
    place = lambda x: (8 * (x // 1024) + x // 8 % 8, 8 * (x // 64 % 16) + x % 8)
    (row, column), (key_row, key_column) = place(i), place(j)
    return (abs(row.clip(6, 65) - key_row) <= 6) & (abs(column.clip(6, 121) - key_column) <= 6)


def square(table, b, h, i, j):
    return jnp.maximum(abs(table[i] - table[j]), abs(i % 128 - j % 128)) <= 6


def spelled_out(table, b, h, i, j):
    ahead = table[j] - table[i]
    sizes = jnp.maximum(ahead, 0 - ahead), jnp.where(ahead < 0, -ahead, ahead) // 2
    return functools.reduce(jnp.maximum, sizes, i % 128 - j % 128) <= 6


def in_a_branch(table, b, h, i, j):
    smallest = jax.jit(lambda x, y, z: jnp.minimum(jnp.minimum(x, -y), z))
    return lax.cond(table[0] == 0, smallest, lambda *x: x[0], table[i], table[j], i - j) > -9


MASKS = {mask.__name__: mask for mask in (neighbourhood, square, spelled_out, in_a_branch)}
TABLE = np.arange(LENGTH, dtype=np.int32) // 128


def attend(implementation, mask, x, table, offset):
    options = {"mask_mod": functools.partial(mask, table), "query_offset": offset, "scale": 0.0}
    return pallas_flash.dot_product_attention(x, x, x, implementation=implementation, **options)


@pytest.mark.parametrize(
    ("operands", "expected"), [("%r2, %r3", ["kernel"]), ("%r2, 0", []), ("%r0, %r3", [])]
)
def test_the_pattern_is_found(operands, expected):
    ptx = f".entry kernel() {{ neg.s32 %r1, %r0; max.s32 %r2, %r0, %r1; max.s32 %r4, {operands}; }}"
    assert ptxas.lost_negations(ptx) == expected


class TestCompiled:
    pytestmark = test_compile.pytestmark

    @pytest.mark.parametrize("implementation", ["hopper", "xla"])
    @pytest.mark.parametrize(
        "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "square")) for name in MASKS]
    )
    def test_no_negation_is_at_risk(self, name, implementation):
        x, offset = test_compile.array(1, LENGTH, 1, 64), test_compile.array(1, dtype=jnp.int32)
        ptx = ptxas.all_ptx(functools.partial(attend, implementation, MASKS[name]), x, TABLE, offset)
        assert ptx.count(".entry") > 10 and ptxas.lost_negations(ptx) == []

    @pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
    @pytest.mark.slow
    def test_the_guard_compiles_on_a_mesh(self, kind):
        mesh = jax.sharding.Mesh(np.reshape(absent_h100s(4), (2, 2)), ("a", "b"), axis_types=(kind,) * 2)
        x = jax.ShapeDtypeStruct(
            (2, 512, 1, 64), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("a", "b"))
        )
        table = jax.ShapeDtypeStruct((512,), jnp.int32, sharding=jax.NamedSharding(mesh, jax.P()))
        loss = lambda x, table: attend("hopper", square, x, table, 0).sum(dtype=jnp.float32)
        assert "flash_backward" in jax.jit(jax.grad(loss)).lower(x, table).compile().as_text()


@hardware_only
@ampere_on_hopper("square")
@pytest.mark.parametrize("name", MASKS)
def test_masks_on_a_gpu(name, backend):
    """With equal scores, a row is the mean of the values that it sees. The host knows which those are."""
    tokens, rows = np.arange(LENGTH, dtype=np.int32), np.arange(0, LENGTH, 7, dtype=np.int32)
    with on_cpu():
        on_pair = functools.partial(MASKS[name], jnp.asarray(TABLE), 0, 0)
        visible = np.asarray(jax.vmap(jax.vmap(on_pair, (None, 0)), (0, None))(rows, tokens), np.float32)
    value = np.random.default_rng(0).normal(size=(LENGTH, 64)).astype(np.float16)
    expected = visible @ value / np.maximum(visible.sum(1, keepdims=True), 1)
    for implementation in (backend.name, "xla"):
        means = jax.jit(functools.partial(attend, implementation, MASKS[name]))
        actual = np.asarray(means(value[None, :, None], TABLE, np.zeros(1, np.int32)))
        np.testing.assert_allclose(actual[0, rows, 0], expected, atol=2e-3, rtol=2e-3)
