"""The call under `vmap`, `scan`, `checkpoint`, higher derivatives, export and JAX's stricter settings."""

import functools
import os
import pathlib
import subprocess
import sys
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from pallas_flash import checkpoint_policy, dot_product_attention
from tests.support import harness, reference
from tests.support.backends import portable_only
from tests.support.inputs import Case, documents, int32, normal, over, random_key, random_mask, slopes

attend = functools.partial(dot_product_attention, implementation="xla", precision="highest")
# The reference's own matmul has no forward-mode rule.
dense_attention = functools.partial(reference.attention, rounding=types.SimpleNamespace(matmul=jnp.einsum))
small = functools.partial(Case, B=2, T=12, N=4, K=2, H=8, dtype=jnp.float32)
quick = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

FEATURES = {
    "local_window_size": (150, 0),
    "query_seq_lengths": int32(131, 60),
    "key_value_seq_lengths": int32(90, 131),
    "segment_ids": documents(2),
    "logits_soft_cap": 3.0,
    "bias": normal("1NTS"),
    "alibi_slopes": slopes(),
    "sinks": normal("N"),
    "score_mod": Partial(lambda table, s, b, h, i, j: s * jnp.tanh(table[h] + b), normal("N")),
}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with harness.on_cpu():
        yield


def assert_close(actual, expected):
    for ours, exact in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, exact, rtol=1e-4, atol=1e-4 * np.abs(exact).max(initial=0))


def as_function(case, function, **options):
    """A function of the case's differentiable arguments, and their values."""
    arguments, _ = case.draw()

    def call(variables):
        given = {name: harness.as_closure(x) for name, x in (arguments | variables).items()}
        return function(**given, **options)

    return call, {name: arguments[name] for name in case.wrt}


def loss_of(function):
    def loss(variables):
        output, residual = function(variables)
        return (output**2).sum() + jnp.tanh(residual).sum()

    return loss


def passes_in(function, *arguments):
    """How often the program runs a pass, once JAX has dropped what it does not need."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    jaxpr, _ = jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))

    def count(jaxpr):
        own = sum(equation.primitive.name == "flash_attention" for equation in jaxpr.eqns)
        return own + sum(map(count, jax.extend.core.subjaxprs(jaxpr)))

    return count(jaxpr)


@pytest.mark.parametrize(
    "axes",
    [
        {"query": 0},
        {"key": 2, "value": 1},
        {"mask": 0, "query_seq_lengths": 1, "dropout_rng": 0},
        {"bias": 3, "sinks": 0},
    ],
    ids="-".join,
)
def test_vmap_equals_a_loop(axes):
    options = {"bias": normal("1NTS"), "sinks": normal("N"), "mask": random_mask("B1TS")}
    options |= {"query_seq_lengths": int32(12, 5), "dropout_rng": random_key()}
    first, second = (small(name, **options).draw()[0] for name in ("first", "second"))
    second |= {"query_seq_lengths": int32(3, 9), "dropout_rng": jax.random.key(1)}
    stacked = {name: jnp.stack([first[name], second[name]], axis) for name, axis in axes.items()}

    def step(mapped):
        given = first | mapped
        function = lambda x: attend(**given | x, dropout_rate=0.25, return_residual=True)
        return jax.value_and_grad(loss_of(function))({n: given[n] for n in ("query", "key", "bias", "sinks")})

    one = quick(step)
    looped = [one({name: each[name] for name in axes}) for each in (first, second)]
    assert_close(quick(jax.vmap(step, (axes,)))(stacked), jax.tree.map(lambda *x: np.stack(x), *looped))
    assert passes_in(jax.vmap(step, (axes,)), stacked) == 2


def test_nested_vmap_inside_grad():
    query, key, value = np.random.default_rng(0).normal(size=(3, 3, 12, 2, 8)).astype(np.float32)

    def gradients(function):
        every_pair = jax.vmap(jax.vmap(function, (0, None, None)), (None, 0, None))
        return jax.grad(lambda *arrays: (every_pair(*arrays) ** 2).sum(), (0, 1, 2))

    dense = lambda *arrays: dense_attention(*arrays)[0]
    arrays = query, key, value[0]
    assert_close(quick(gradients(attend))(*arrays), quick(gradients(dense))(*arrays))
    assert passes_in(gradients(attend), *arrays) == 2


def test_vmap_over_nothing():
    x = np.zeros((0, 12, 2, 8), np.float32)
    assert jax.vmap(attend)(x, x, x).shape == x.shape


@pytest.mark.parametrize("jacobian", [jax.jacrev, jax.jacfwd])
def test_jacobians(jacobian):
    case = small("jacobian", B=1, T=3, H=2, is_causal=True, bias=normal("TS"), wrt=("bias",))
    ours, variables = as_function(case, attend, return_residual=True, forward_mode=jacobian is jax.jacfwd)
    dense, _ = as_function(case, dense_attention)
    assert_close(quick(jacobian(ours))(variables), quick(jacobian(dense))(variables))


@pytest.mark.slow
def test_second_derivatives_through_a_scan_over_layers():
    x, weights = np.random.default_rng(0).normal(size=(2, 2, 8, 2, 8)).astype(np.float32)

    def derivatives(function):
        layer = jax.checkpoint(lambda x, w: (x + function(x * w[None], x, x), None), policy=checkpoint_policy)
        first = jax.grad(lambda weights: (jax.lax.scan(layer, x, weights)[0] ** 2).mean())
        return quick(jax.value_and_grad(lambda weights: (first(weights) ** 2).sum()))(weights)

    assert_close(derivatives(attend), derivatives(lambda *arrays: dense_attention(*arrays)[0]))


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize(("policy", "passes"), [(None, 3), (checkpoint_policy, 2)])
def test_checkpoint_policy_runs_the_forward_pass_once(policy, passes, forward_mode):
    function, variables = as_function(
        small("policy"), attend, return_residual=True, forward_mode=forward_mode
    )
    assert (
        passes_in(jax.value_and_grad(jax.checkpoint(loss_of(function), policy=policy)), variables) == passes
    )


def _gradient_of_gradient(function, variables):
    size = lambda tree: sum((x**2).sum() for x in jax.tree.leaves(tree))
    return jax.grad(lambda x: size(jax.grad(loss_of(function))(x)))(variables)


def _tangent(function, variables):
    return jax.jvp(function, (variables,), (jax.tree.map(jnp.cos, variables),))[1]


def _hessian_vector_product(function, variables):
    return _tangent(jax.grad(loss_of(function)), variables)


def _gradient_of_tangent(function, variables):
    return jax.grad(lambda x: _tangent(loss_of(function), x))(variables)


DERIVATIVES = pytest.mark.parametrize(
    ("derivative", "forward_mode"),
    [
        (_gradient_of_gradient, False),
        (_tangent, True),
        (_hessian_vector_product, True),
    ],
)


@DERIVATIVES
@over(small("features", T=131, N=2, K=1, wrt=("bias", "sinks", "alibi_slopes", "score_mod"), **FEATURES))
def test_higher_derivatives(case, derivative, forward_mode):
    ours, variables = as_function(case, attend, return_residual=True, forward_mode=forward_mode)
    dense, _ = as_function(case, dense_attention)
    assert_close(*(quick(functools.partial(derivative, f))(variables) for f in (ours, dense)))


def test_the_gradient_of_a_tangent():
    case = small("tangent", is_causal=True)
    ours, variables = as_function(case, attend, return_residual=True, forward_mode=True)
    dense, _ = as_function(case, dense_attention)
    assert_close(*(quick(functools.partial(_gradient_of_tangent, f))(variables) for f in (ours, dense)))


def test_tangents_follow_dropout_and_ignore_padding():
    case = small("dropout", dropout_rate=0.3, dropout_rng=random_key(), key_value_seq_lengths=int32(12, 0))
    function, variables = as_function(case, attend, forward_mode=True)
    variables["key"][1] = variables["value"][1] = np.nan
    along_value = {name: x if name == "value" else np.zeros_like(x) for name, x in variables.items()}
    output, tangent = quick(lambda *x: jax.jvp(function, *x))((variables,), (along_value,))
    assert np.isfinite(tangent).all()
    assert_close(tangent, output)  # The output is linear in the values.


@pytest.mark.slow
@DERIVATIVES
def test_higher_derivatives_take_linear_memory(derivative, forward_mode):
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 1, 16), jnp.float32)
        function = lambda x: attend(*x, is_causal=True, return_residual=True, forward_mode=forward_mode)
        compiled = quick(functools.partial(derivative, function)).lower([x] * 3).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**16) < 100 * 2**16 * 16 * 4  # A hundred inputs. The scores would be 4096.


def test_jvp_needs_forward_mode():
    function, variables = as_function(small("jvp"), attend)
    with pytest.raises(TypeError, match="needs forward_mode=True"):
        _tangent(function, variables)
    for transformed in (jax.jit(function), jax.checkpoint(function)):
        with pytest.raises(TypeError, match="needs forward_mode=True"):
            jax.jit(jax.jacfwd(transformed)).lower(variables)
    with pytest.raises(TypeError, match="forward_mode must be True or False"):
        attend(**variables, forward_mode="yes")
    with pytest.raises(ValueError, match="it has no forward_mode"):
        dot_product_attention(**variables, forward_mode=True, implementation="cudnn")


def test_export():
    function, variables = as_function(small("export", is_causal=True), attend, return_residual=True)
    exported = jax.export.export(jax.jit(function))(variables)
    step = lambda f: jax.jit(jax.value_and_grad(loss_of(f)))(variables)
    assert_close(step(exported.call), step(function))


@pytest.mark.slow
@portable_only
def test_strict_settings_change_nothing(backend):
    options = {name: x for name, x in FEATURES.items() if name != "score_mod"}
    case = small(
        "strict",
        T=131,
        dtype=jnp.bfloat16,
        dropout_rate=0.1,
        dropout_rng=random_key(),
        wrt=("bias",),
        **options,
    )
    function, variables = as_function(case, harness.attention_on(backend))

    def step(variables):
        output, pull_back = jax.vjp(function, variables)
        return output, pull_back(output)

    expected = quick(step)(variables)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        jax.eval_shape(lambda x: jax.jvp(step, (x,), (x,)), variables)  # Second derivatives trace too.
        chex.assert_trees_all_equal(jax.device_get(quick(step)(variables)), jax.device_get(expected))


@pytest.mark.slow
def test_the_persistent_cache_serves_a_second_process(tmp_path):
    script = (
        "import jax, numpy, pallas_flash\n"
        "jax.monitoring.register_event_listener(lambda event, **_: print(event))\n"
        "causal = lambda b, h, i, j: j <= i\n"
        "loss = lambda x: pallas_flash.dot_product_attention(x, x, x, mask_mod=causal).sum()\n"
        "print(numpy.sum(numpy.asarray(jax.jit(jax.grad(loss))(numpy.ones((8, 1, 8), 'float32')))).round())"
    )
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    run = functools.partial(
        subprocess.check_output,
        [sys.executable, "-c", script],
        cwd=pathlib.Path(__file__).parents[2],
        env=os.environ | settings | {"JAX_PLATFORMS": "cpu"},
        text=True,
    )
    first, second = run(), run()
    assert "cache_misses" in first and "cache_hits" in second and "cache_misses" not in second
    assert first.split()[-1] == second.split()[-1] == "64.0"
