"""A function's bounds on a block hold every value that it takes there."""

import contextlib
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_flash.core.features.functions import trace_function
from pallas_flash.core.verdicts.grid import Grid
from pallas_flash.core.verdicts.interpreter import Interpreter
from tests.support.expressions import values_of

UNOPTIMISED = {"xla_backend_optimization_level": 0}

ON_ALL = {
    "lt": lax.lt,
    "le": lax.le,
    "gt": lax.gt,
    "ge": lax.ge,
    "eq": lax.eq,
    "ne": lax.ne,
    "min": lax.min,
    "max": lax.max,
    "where": lambda x, y: jnp.where(x < y, y, x),
}
ON_BITS = {"and": lax.bitwise_and, "or": lax.bitwise_or, "xor": lax.bitwise_xor, "not": lambda x, y: ~(x | y)}
ON_NUMBERS = {
    "add": lax.add,
    "sub": lax.sub,
    "mul": lax.mul,
    "div": lax.div,
    "neg": lambda x, y: -lax.min(x, y),
    "abs": lambda x, y: abs(lax.min(x, y)),
    "sign": lambda x, y: lax.sign(lax.max(x, y)),
    "square": lambda x, y: jnp.square(x - y),
    "cube": lambda x, y: lax.max(x, y) ** 3,
    "clip": lambda x, y: jnp.clip(x, y, y + 5),
    "sum": lambda x, y: jnp.stack([x, y, x]).sum(dtype=x.dtype),
    "largest": lambda x, y: jnp.stack([x, y]).max(),
    "cond": lambda x, y: lax.cond(x > y, lambda: x, lambda: -y),
}
ON_INTEGERS = {
    "rem": lax.rem,
    "floor_divide": jnp.floor_divide,
    "remainder": jnp.remainder,
    "shift_left": lax.shift_left,
    "shift_right_logical": lax.shift_right_logical,
    "shift_right_arithmetic": lax.shift_right_arithmetic,
    "switch": lambda x, y: lax.switch(y, [lambda: x, lambda: y, lambda: ~x]),
}
ON_FLOATS = {
    "sqrt": lambda x, y: jnp.sqrt(x + y),
    "floor": lambda x, y: jnp.floor(x * y),
    "product_and_sum": lambda x, y: x * x - y,
}


def operations_on(dtype):
    if dtype == "bool":
        return ON_ALL | ON_BITS
    return ON_ALL | ON_NUMBERS | (ON_FLOATS if "float" in dtype else ON_INTEGERS | ON_BITS)


def clustered(dtype, rng, axis):
    """A value for each token. Those of a block are equal, or close, or unrelated."""
    shape = axis.num_blocks, axis.block
    centres = values_of(dtype, rng, (axis.num_blocks, 1))
    with np.errstate(all="ignore"):
        close = centres + rng.integers(-2, 3, shape).astype(centres.dtype)
    kind = rng.integers(0, 5, (axis.num_blocks, 1))
    values = np.where(kind < 2, centres, np.where(kind < 4, close, values_of(dtype, rng, shape)))
    return jnp.asarray(values.ravel()[: axis.length])


def bounds_and_values(function, grid):
    """`function(i, j)` on each block: its bounds, and its values along a last axis."""
    dtype = jax.eval_shape(function, jnp.int32(0), jnp.int32(0)).dtype
    traced = trace_function("f", function, [jnp.int32] * 2, dtype, 0, contextlib.nullcontext)

    def on_block(captures, row, column):
        tokens = grid.queries.tokens(row), grid.keys.tokens(column)
        values = jax.vmap(jax.vmap(lambda i, j: traced.program(*captures, i, j), (None, 0)), (0, None))
        return *Interpreter(grid).bound(traced.program, captures, *tokens), values(*tokens).ravel()

    on_all = jax.vmap(jax.vmap(on_block, (None, None, 0)), (None, 0, None))
    captures = [capture.values for capture in traced.captures]
    run = jax.jit(on_all, compiler_options=UNOPTIMISED)
    return map(np.asarray, run(captures, grid.queries.indices(), grid.keys.indices()))


def check(function, grid, name):
    """Returns the part of the blocks on which the bounds say something."""
    low, high, values = bounds_and_values(function, grid)
    with np.errstate(invalid="ignore"):
        is_within = ((low[..., None] <= values) & (values <= high[..., None])).all(-1)
    is_unknown = (low != low) & (high != high)
    wrong = np.argwhere(~is_within & ~is_unknown)
    assert not len(wrong), f"{name}: {[x[*wrong[0]] for x in (low, high, values)]}"
    if jnp.issubdtype(low.dtype, jnp.integer):
        is_unknown = (low == np.iinfo(low.dtype).min) & (high == np.iinfo(low.dtype).max)
    return np.mean(low == high if low.dtype == bool else ~is_unknown)


def check_on_tables(operations, dtype):
    grid, rng = Grid.of((450, 450), (3, 3)), np.random.default_rng(0)
    with jax.enable_x64(dtype.endswith("64")):
        x, y = (clustered(dtype, rng, axis) for axis in grid)
        for name, operation in operations.items():
            informative = check(lambda i, j, operation=operation: operation(x[i], y[j]), grid, name)
            assert informative > 0.05, name


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


OTHER_TYPES = slow("bool", "int8", "uint32", "int64", "bfloat16")


@pytest.mark.parametrize("dtype", ["int32", "float32", *OTHER_TYPES])
def test_each_operation(dtype):
    check_on_tables(operations_on(dtype), dtype)


@pytest.mark.parametrize("dtype", ["int32", "float32", *OTHER_TYPES])
def test_each_conversion(dtype):
    targets = ["bool", "int8", "uint16", "int32", "uint32", "bfloat16", "float16", "float32"]
    targets += ["int64", "uint64"] * dtype.endswith("64")
    check_on_tables({to: lambda x, y, to=to: lax.max(x, y).astype(to) for to in targets}, dtype)


class RandomMask:
    """Builds a predicate of `i` and `j`. The same seed builds the same one, however often it is traced."""

    GRID = Grid.of((250, 230), (12, 10))
    CONSTANTS = (-64, -7, -1, 0, 1, 2, 3, 16, 50, 2**24 + 1, 2**31 - 100, -(2**31))

    def __init__(self, seed, i, j):
        self.choose, self.numbers = random.Random(seed).choice, np.random.default_rng(seed)
        self.i, self.j = i, j

    def predicate(self, depth):
        if depth > 2 and self.choose([True, False]):
            combine = self.choose([lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor])
            return combine(self.predicate(depth - 1), self.predicate(depth - 1))
        compare = self.choose([lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne])
        dtype = self.choose(["int32", "int32", "float32"])
        return compare(self.number(dtype, depth - 1), self.number(dtype, 1))

    def number(self, dtype, depth):
        kind = self.choose(["arithmetic"] * 3 + ["lookup", "conversion"]) if depth else "leaf"
        return getattr(self, kind)(dtype, depth - 1)

    def arithmetic(self, dtype, depth):
        operations = ON_NUMBERS | (ON_FLOATS if dtype == "float32" else ON_INTEGERS | ON_BITS)
        return self.choose(list(operations.values()))(self.number(dtype, depth), self.number(dtype, depth))

    def conversion(self, dtype, depth):
        return self.number("int32" if dtype == "float32" else "float32", depth).astype(dtype)

    def lookup(self, dtype, depth):
        """Indices may be negative or past the end."""
        table = jnp.asarray(values_of(dtype, self.numbers, (19, 17)))
        row, column = (x // self.choose([-20, 14, 30]) for x in (self.i, self.j))
        index = (self.number("int32", depth) + self.choose([self.i, self.j])) // 40
        ways = [
            lambda: table[row, column],
            lambda: table[row][column],
            lambda: table[index, column],
            lambda: table.at[row, index].get(mode="fill"),
            lambda: jnp.take(table[0], index),
        ]
        return self.choose(ways)()

    def leaf(self, dtype, _):
        token, axis = self.choose([(self.i, self.GRID.queries), (self.j, self.GRID.keys)])
        ways = [
            lambda: jnp.asarray(self.choose(self.CONSTANTS), dtype),
            lambda: (token - self.choose([0, 100])).astype(dtype),
            lambda: (self.i - self.j).astype(dtype),
            lambda: clustered(dtype, self.numbers, axis)[token],
        ]
        return self.choose(ways)()


@pytest.mark.parametrize("first_seed", [0, *slow(12)])
def test_random_masks(first_seed):
    decided = [
        check(lambda i, j, seed=seed: RandomMask(seed, i, j).predicate(3), RandomMask.GRID, f"seed {seed}")
        for seed in range(first_seed, first_seed + 12)
    ]
    assert np.mean(decided) > 0.3
