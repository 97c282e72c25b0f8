"""User functions mean on the kernels what they mean in JAX.

Each query sees one key, so its residual is that key's score, and the bias' gradient is the score's slope.
Each head computes another expression. Set PALLAS_FLASH_TEST_ROUNDS to go through all operations more often.
"""

import contextlib
import functools
import os
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_flash
from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.common.user_functions import functions
from pallas_flash.backends.gpu.ptx import private
from pallas_flash.core.features.functions import trace_function
from pallas_flash.core.operands import map_operands
from tests.support import expressions, harness
from tests.support.backends import Place, hardware_only, kernels_only, quick
from tests.support.expressions import FLOATS, OPERATIONS

GROUPS = 10  # One call takes this share of the operations.
SEEDS = range(GROUPS * int(os.environ.get("PALLAS_FLASH_TEST_ROUNDS", "1")))
# Every operation rounds as it is written.
EXACTLY = {
    "xla_allow_excess_precision": False,
    "xla_disable_hlo_passes": "algsimp,constant_folding,fusion",
    "xla_backend_optimization_level": 0,
    "xla_cpu_experimental_ynn_fusion_type": "",  # That library's `max` and `min` drop NaN.
}
SMALL_TILES = pallas_flash.Config(block_kv=64, backward_block_kv=128)  # Without, the short kernels would run.
# Of an operation that rounds, in units of its dtype's epsilon. XLA's own functions are off by as many.
ULPS = {"float16": 2, "bfloat16": 2, "float32": 8, "float64": 64}


class Trial:
    """A share of the operations, each at the root of an expression, and the numbers to try them on."""

    def __init__(self, seed, backend=None, *, x64=False, decoding=False, through_score=False):
        operations = [o for o in OPERATIONS if not through_score or set(o.dtypes) & set(FLOATS)]
        random.Random(seed // GROUPS).shuffle(operations)
        is_interpreted = backend is not None and backend.place is Place.INTERPRETER
        generator, rng = expressions.Generator(seed, x64=x64), np.random.default_rng(seed)
        chosen = operations[seed % GROUPS :: GROUPS]
        self.expressions = [generator.rooted_in(o, through_score=through_score) for o in chosen]
        self.batch, self.keys = 1 if is_interpreted else 32, 192 if decoding else 64
        self.positions = np.arange(self.keys - (4 if decoding else 64), self.keys, dtype=np.int32)
        self.tables = {x: expressions.values_of(x, rng, (self.batch, 3, self.keys)) for x in generator.dtypes}
        self.scores = expressions.values_of("float32", rng, (self.batch, len(self.positions)))
        self.backend = backend

    def residuals(self, score_mod, bias, query=None, **options):
        """`[heads, B, T]`."""
        heads = bias.shape[1]
        query = (
            jnp.zeros((self.batch, len(self.positions), heads, 16), jnp.bfloat16) if query is None else query
        )
        key = jnp.ones((self.batch, self.keys, 1, 16), jnp.bfloat16)
        _, residual = harness.attention_on(self.backend, **options)(
            query,
            jnp.repeat(key, heads, axis=2),
            jnp.repeat(key, heads, axis=2),
            bias,
            scale=1.0,
            query_offset=int(self.positions[0]),
            local_window_size=0,
            score_mod=score_mod,
            return_residual=True,
        )
        return jnp.moveaxis(residual, 2, 0)

    def bias(self, heads):
        return np.broadcast_to(
            self.scores[:, None, :, None], (self.batch, heads, len(self.positions), self.keys)
        )

    def on_the_diagonal(self, function):
        """`[B, T]`."""
        tables, sequences = jax.tree.map(jnp.asarray, self.tables), jnp.arange(self.batch, dtype="int32")
        by_row = jax.vmap(lambda s, b, i: function(s, b, i, i, tables), (0, None, 0))
        return jax.vmap(by_row, (0, 0, None))(jnp.asarray(self.scores), sequences, self.positions)

    def reference(self, function):
        with harness.on_cpu():
            return np.asarray(jax.jit(lambda: self.on_the_diagonal(function), compiler_options=EXACTLY)())

    def check_values(self, **options):
        pieces = 4 if jax.enable_x64.value else 2

        def score_mod(s, b, h, i, j):
            tables = jax.tree.map(jnp.asarray, self.tables)
            values = [x.evaluate(lax.stop_gradient(s), b, i, j, tables) for x in self.expressions]
            return lax.select_n(h, *(p for x in values for p in (expressions.to_pieces(x) * 2)[:pieces]))

        run = jax.jit(lambda bias: self.residuals(score_mod, bias, **options))
        found = np.rint(run(self.bias(pieces * len(self.expressions))))
        for number, expression in enumerate(self.expressions):
            self.check(expression, found[pieces * number :])

    def check(self, expression, pieces):
        actual = expressions.from_pieces(pieces, expression.dtype)
        ulps = ULPS[expression.dtype] if expression.rounds else 0
        assert_agrees(expression, actual, self.reference(expression.evaluate).astype(actual.dtype), ulps)


def assert_agrees(expression, actual, expected, ulps, floor=0.0, dtype=None):
    """JAX computes some functions through an exponential, whose error grows with its argument."""
    if not ulps:
        return np.testing.assert_array_equal(actual, expected, err_msg=expression.text)
    limits = jnp.finfo(dtype or expression.dtype)
    with np.errstate(all="ignore"):
        grows = expression.text.startswith(("exp2", "sinh", "cosh", "erfc"))
        growth = np.abs(np.log(np.abs(expected))) if grows else 0
        allowed = float(limits.eps) * (ulps + np.nan_to_num(growth, posinf=0)) * np.abs(expected)
        is_close = np.abs(actual - expected) <= allowed + floor + 4 * float(limits.smallest_normal)
    is_right = (
        (is_close & np.isfinite(expected)) | (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    )
    assert is_right.all(), f"{expression.text} gave {actual[~is_right][:5]}, not {expected[~is_right][:5]}"


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 2)) for n in SEEDS])
def test_translation_outside_a_kernel(seed, monkeypatch):
    """On scalars, in every dtype. This needs no GPU, but sees nothing of Mosaic GPU."""
    monkeypatch.setattr(private, "is_interpreting", lambda: True)

    def translated(expression, s, b, i, j, tables):
        def in_pieces(s, b, h, i, j):
            return lax.select_n(h, *(expressions.to_pieces(expression.evaluate(s, b, i, j, tables)) * 2)[:4])

        function = trace_function(
            "f", in_pieces, [s.dtype, *[i.dtype] * 4], s.dtype, 0, contextlib.nullcontext
        )
        plane = lambda x: types.SimpleNamespace(take=lambda *at: x[at].astype(operands.widened(x.dtype)))
        function = map_operands(None, operands.for_kernel(function), on_capture=plane)
        return jax.vmap(lambda h: functions.call(function, s, b, h, i, j))(jnp.arange(4, dtype=i.dtype))

    with jax.enable_x64(), harness.on_cpu():
        trial = Trial(5000 + seed, x64=True, through_score=seed % 2)
        for expression in trial.expressions:
            pieces = jax.jit(lambda x=expression: trial.on_the_diagonal(functools.partial(translated, x)))
            trial.check(expression, np.moveaxis(pieces.lower().compile(EXACTLY)(), 2, 0))


@pytest.mark.parametrize("operation", [o for o in OPERATIONS if o.rounds], ids=lambda o: o.name)
def test_kernels_take_the_slope_as_this_jax_writes_it(operation):
    def score_mod(s):
        return operation.function(*[s] * operation.signature.split()[:-1].count("x"))

    function = trace_function("f", score_mod, [jnp.float32], jnp.float32, 0, contextlib.nullcontext)
    assert functions.refusal(function) is None


@quick(hopper=["0"], ampere=["0"])
@kernels_only
@pytest.mark.parametrize("seed", SEEDS)
def test_values(seed, backend):
    Trial(seed, backend, through_score=seed % 2).check_values(config=SMALL_TILES)


@hardware_only  # The interpreter cannot run a kernel under x64.
@pytest.mark.parametrize("seed", SEEDS)
def test_values_in_64_bits(seed, backend):
    with jax.enable_x64():
        Trial(1000 + seed, backend, x64=True).check_values(config=SMALL_TILES)


@hardware_only
@pytest.mark.parametrize("seed", SEEDS)
def test_values_when_decoding(seed, backend):
    if backend.name != backend.preferred:
        pytest.skip("all backends share the decode kernel")
    Trial(2000 + seed, backend, decoding=True).check_values()


@hardware_only
@pytest.mark.parametrize("seed", SEEDS[::3])
def test_values_and_slopes_in_the_short_kernels(seed, backend):
    if backend.name != backend.preferred:
        pytest.skip("all backends share these kernels")
    Trial(6000 + seed, backend).check_values()
    check_slopes(Trial(4000 + seed, backend, through_score=True))


@hardware_only
@pytest.mark.parametrize("seed", SEEDS[::3])
def test_values_in_fp8(seed, backend):
    if backend.name != "hopper":
        pytest.skip("has no FP8 kernel")
    Trial(3000 + seed, backend).check_values(quantization=pallas_flash.FP8())


@kernels_only
@pytest.mark.parametrize("seed", SEEDS)
def test_slopes(seed, backend):
    check_slopes(Trial(4000 + seed, backend, through_score=True), config=SMALL_TILES)


def check_slopes(trial, **options):
    """The kernel of an operand's gradient gives them in float32, and dQ gives them in bfloat16."""
    chosen = [x for x in trial.expressions if x.dtype in FLOATS]
    as_score = lambda x: lambda *arguments: x.evaluate(*arguments).astype("float32")

    def score_mod(s, b, h, i, j):
        tables = jax.tree.map(jnp.asarray, trial.tables)
        return lax.switch(h, [lambda x=x: as_score(x)(s, b, i, j, tables) for x in chosen])

    @jax.jit
    def slopes(bias, query):
        residuals, pull_back = jax.vjp(lambda *x: trial.residuals(score_mod, *x, **options), bias, query)
        d_bias, d_query = pull_back(jnp.ones_like(residuals))
        return jnp.diagonal(d_bias, axis1=2, axis2=3).swapaxes(0, 1), jnp.moveaxis(d_query[..., 0], 2, 0)

    results = slopes(trial.bias(len(chosen)), jnp.zeros((trial.batch, 64, len(chosen), 16), jnp.bfloat16))
    for expression, by_bias, by_query in zip(chosen, *jax.device_get(results), strict=True):
        value, slope = trial.reference(as_score(expression)), trial.reference(jax.grad(as_score(expression)))
        has_weight = np.abs(value) < 1e30  # A score that is not finite has no weight to differentiate.
        # These take their slope from their value, as in `1 - tanh ** 2`, so it inherits an absolute error.
        cancels = expression.text.startswith(("tanh", "logistic", "expm1"))
        ulps = 4 * ULPS[expression.dtype]
        floor = ulps * float(jnp.finfo(expression.dtype).eps) * cancels
        if expression.text.startswith(
            "pow("
        ):  # A CPU flushes a subnormal `x ** s`, and so `log(x) * x ** s`.
            has_weight &= (value != 0) | ~(np.abs(by_bias) < 89 * 2.0**-126)
        assert_agrees(expression, by_bias[has_weight], slope[has_weight], ulps, floor)
        assert_agrees(
            expression, by_query[has_weight].astype("float32"), by_bias[has_weight], 1, 0, "bfloat16"
        )
