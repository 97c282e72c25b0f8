"""Runs a user function, which was traced on scalars, on tiles in registers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core as jax_core

from pallas_flash.backends.gpu.common.user_functions import arithmetic, arrays
from pallas_flash.backends.gpu.common.user_functions.arithmetic import UnsupportedError
from pallas_flash.backends.gpu.common.user_functions.arrays import Lazy
from pallas_flash.backends.gpu.ptx import private
from pallas_flash.backends.gpu.ptx.assembly import spread_scalar
from pallas_flash.core.features.functions import Program, UserFunction

# Primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def call(function: UserFunction, *arguments: Any) -> Array:
    """Each argument is a scalar or a tile. The first may be differentiated."""
    captures, score = [capture.values.take for capture in function.captures], arguments[0]
    if not private.is_differentiated(score):  # Mosaic GPU cannot lower the call that `custom_jvp` leaves.
        return run_program(function.program, captures, arguments)

    def run(program: Program, score: Array) -> Array:
        return spread_scalar(run_program(program, captures, [score, *arguments[1:]]), score.shape[1])

    differentiable = jax.custom_jvp(functools.partial(run, function.program))
    differentiable.defjvp(
        lambda s, ds: (run(function.program, *s), run(function.program.derivative, *s) * ds[0])
    )
    return differentiable(score)


def refusal(function: UserFunction) -> str | None:
    """Why kernels cannot run the function, or its derivative."""
    program = function.program
    reason = attempt(program, function.name)
    if reason is None and jnp.issubdtype(program.inputs[program.num_captures].dtype, jnp.floating):
        return attempt(program.derivative, f"the derivative of {function.name}")
    return reason


def attempt(program: Program, subject: str) -> str | None:
    """Why kernels cannot run the program."""
    types, count = program.inputs, program.num_captures
    captures = [functools.partial(_any_value, x.dtype) for x in types[:count]]
    try:
        with jax.numpy_dtype_promotion("standard"):
            jax.eval_shape(functools.partial(run_program, program, captures), types[count:])
    except UnsupportedError as error:
        return f"{subject} uses {error}, which kernels cannot run"
    return None


def _any_value(dtype: Any, *indices: Any) -> Array:
    return jnp.zeros((), jnp.uint32 if dtype.itemsize == 8 else arithmetic.held(dtype))


def run_program(
    program: Program, captures: Sequence[Callable[..., Array]], arguments: Sequence[Any]
) -> Array:
    types: list[Any] = [variable.aval for variable in program.jaxpr.invars]
    scalars = [arrays.scalar(x, x.dtype) for x in arguments]
    return _run(program.jaxpr, [*map(_capture, types, captures), *scalars])[0]()


def _capture(like: Any, take: Callable[..., Array]) -> Lazy:
    """Undoes `operands.for_kernel`."""

    def element(*at: Any) -> Array:
        if like.dtype.itemsize == 8:
            return arithmetic.from_words(take(*at, 0), take(*at, 1), arithmetic.held(like.dtype))
        return take(*at) != 0 if like.dtype == jnp.bool_ else take(*at)

    return Lazy(like.shape, like.dtype, element)


def _run(jaxpr: Any, inputs: Sequence[Lazy]) -> list[Lazy]:
    constants = [arrays.from_constant(np.asarray(x)) for x in getattr(jaxpr, "consts", ())]
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

    def look_up(variable: Any) -> Lazy:
        if isinstance(variable, jax_core.Literal):
            return arrays.from_constant(np.asarray(variable.val, variable.aval.dtype))  # type: ignore[attr-defined]
        return known[variable]

    for equation in jaxpr.eqns:
        results = _apply(equation, [*map(look_up, equation.invars)])
        for result in results:
            if not result.shape:  # At once: a long chain of lazy scalars would overflow Python's stack.
                result()
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(look_up, jaxpr.outvars)]


def _apply(equation: Any, inputs: list[Lazy]) -> list[Lazy]:
    name, parameters = equation.primitive.name, equation.params
    types = [variable.aval for variable in equation.outvars]
    if name in _CALLS:
        return _call(equation, inputs)
    if name == "reshard":  # JAX puts it into the derivative of a function that was traced on an Auto mesh.
        return inputs
    if name == "cond":  # Neighbouring scores take different branches, so all are computed.
        branches = [_run(branch, inputs[1:]) for branch in parameters["branches"]]
        elements = [_elementwise("select_n", [inputs[0], *x], x[0]) for x in zip(*branches, strict=True)]
    elif name in arrays.MANY_RESULTS:
        elements = arrays.MANY_RESULTS[name](*inputs, **parameters)
    elif name in arrays.ONE_RESULT:
        elements = [arrays.ONE_RESULT[name](*inputs, types[0], **parameters)]
    elif arithmetic.has(name):
        elements = [_elementwise(name, inputs, types[0], **parameters)]
    else:
        raise UnsupportedError(f"the operation {name!r}")
    return [Lazy(x.shape, x.dtype, element) for x, element in zip(types, elements, strict=True)]


def _call(equation: Any, inputs: list[Lazy]) -> list[Lazy]:
    """An error names the outermost function too, which is the one that the user wrote."""
    try:
        return _run(equation.params[_CALLS[equation.primitive.name]], inputs)
    except UnsupportedError as error:
        cause, name = error.args[0].partition(", in ")[0], equation.params.get("name")
        raise UnsupportedError(
            cause if name is None or repr(name) in cause else f"{cause}, in {name}"
        ) from None


def _elementwise(primitive: str, inputs: list[Lazy], result: Any, /, **parameters: Any) -> arrays.Element:
    def element(*at: Any) -> Any:
        operands = [x.broadcast(*at) for x in inputs]
        return arithmetic.apply(primitive, operands, inputs[0].dtype, result.dtype, **parameters)

    return element
