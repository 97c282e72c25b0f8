"""`score_mod` and `mask_mod`, traced once on scalars.

The arrays that a function closes over become inputs of the attention call. Left in the closure, they would be
invisible to `custom_vjp`, to `vmap` and to the kernels.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core as jax_core
from jax.interpreters import partial_eval

from pallas_flash.core import checks, unsharded
from pallas_flash.core.numerics import extremes
from pallas_flash.core.operands import Capture, pytree, static, with_leaves

type Context = Callable[[], contextlib.AbstractContextManager[Any]]


class Program:
    """A jaxpr from captures and scalar arguments to one scalar.

    Programs compare by content, so that a lambda made anew in every layer or step is compiled once.
    """

    def __init__(self, jaxpr: jax_core.Jaxpr, num_captures: int, source: object) -> None:
        self.jaxpr, self.num_captures, self.source = jaxpr, num_captures, source
        self.has_x64 = jax.enable_x64.value

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        has_rules = any(e.primitive.name.startswith("custom_") for e in equations_in(self.jaxpr))
        return self.source, _content(self.jaxpr), *(self._derivatives() if has_rules else ())

    def _derivatives(self) -> Iterator[Any]:
        """A jaxpr does not show the rule of a `custom_vjp` or `custom_jvp`, but its derivatives do."""
        floats = tuple(n for n, x in enumerate(self.inputs) if jnp.issubdtype(x.dtype, jnp.floating))
        first = jax.grad(self._as_written, floats)
        second = jax.grad(lambda *inputs: sum(x.sum(dtype=float) for x in first(*inputs)), floats)
        for derivative in (first, second):
            # A function need not have derivatives. Whoever asks for one gets the error.
            with contextlib.suppress(TypeError, ValueError, NotImplementedError):
                yield _content(unsharded.trace(derivative, *self.inputs))

    @property
    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in self.jaxpr.invars]  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __call__(self, *captures_and_arguments: Any) -> Array:
        """Evaluates it outside a kernel."""
        return jax.core.eval_jaxpr(self.guarded, [], *captures_and_arguments)[0]

    def _as_written(self, *captures_and_arguments: Any) -> Array:
        return jax.core.eval_jaxpr(self.jaxpr, [], *captures_and_arguments)[0]

    @functools.cached_property
    def guarded(self) -> jax_core.Jaxpr:
        return extremes.guarded(self.jaxpr)

    @functools.cached_property
    def used_arguments(self) -> list[bool]:
        return partial_eval.dce_jaxpr(self.jaxpr, [True])[1][self.num_captures :]

    @functools.cached_property
    def derivative(self) -> "Program":
        """The derivative by the first scalar argument."""
        return self._traced(jax.grad(self._as_written, self.num_captures), self.inputs, self.num_captures)

    def tangent(self, numbers: tuple[int, ...]) -> "Program":
        """The derivative along tangents of these captures, which it takes after its own."""
        inputs, first, stop = self.inputs, self.num_captures, self.num_captures + len(numbers)

        def along(*values: Array) -> Array:
            own = *values[:first], *values[stop:]
            varied = lambda *new: self._as_written(*with_leaves(own, dict(zip(numbers, new, strict=True))))
            return jax.jvp(varied, tuple(own[n] for n in numbers), values[first:stop])[1]

        return self._traced(along, [*inputs[:first], *(inputs[n] for n in numbers), *inputs[first:]], stop)

    def with_jaxpr(self, jaxpr: jax_core.Jaxpr, num_captures: int) -> "Program":
        with jax.enable_x64(self.has_x64):
            return Program(jaxpr, num_captures, self.source)

    def _traced(self, function: Callable[..., Array], inputs: Sequence[Any], num_captures: int) -> "Program":
        with jax.enable_x64(self.has_x64):  # Kernels ask for it while they are traced in 32 bits.
            traced = unsharded.trace(function, *inputs)
        return self.with_jaxpr(
            partial_eval.dce_jaxpr(traced.jaxpr, [True], instantiate=True)[0], num_captures
        )


@pytree
class UserFunction:
    captures: tuple[Capture, ...]
    program: Program = static()
    name: str = static()

    def along(self, tangents: Mapping[int, Capture]) -> "UserFunction":
        """The derivative along tangents of some captures, by their number."""
        return UserFunction(
            (*self.captures, *tangents.values()), self.program.tangent(tuple(tangents)), self.name
        )

    def broadcast(self, rank: int, *arguments: Array) -> Array:
        """Evaluates the function over arguments of `rank` axes that broadcast against each other."""
        return self.map(self.program, rank - 3, rank, *arguments)

    def map(self, function: Callable[..., Array], batch_rank: int, rank: int, *arguments: Array) -> Array:
        """Maps `function(*captures, *arguments)` over `rank` leading axes, the batch's first."""
        inputs = [jnp.expand_dims(capture.values, range(batch_rank, rank)) for capture in self.captures]
        inputs += [jnp.expand_dims(x, range(rank - jnp.ndim(x))) for x in arguments]
        return _map_leading_axes(function, rank, inputs)


def functions_in(tree: Any) -> list[UserFunction]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, UserFunction))
    return [node for node in nodes if isinstance(node, UserFunction)]


def trace_function(
    name: str,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    result: Any,
    batch_rank: int,
    in_pass: Context,
) -> UserFunction:
    """Traces `function` on scalars of the dtypes in `arguments`, casting what it returns to `result`.

    `in_pass` gives the context in which the program will be evaluated.
    """

    is_signed: list[bool] = []

    def checked(*scalars: Array) -> Array:
        returned = function(*scalars)
        if returned is None:
            raise ValueError(f"{name} must return one value for scalar arguments, but returned None")
        value = jnp.asarray(returned)
        if value.shape != ():
            raise ValueError(
                f"{name} must return one value for scalar arguments, but returned shape {value.shape}"
            )
        if result == jnp.bool_ and jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(
                f"{name} must return a boolean, but returned {value.dtype}; add to scores in score_mod"
            )
        if result != jnp.bool_ and value.dtype == jnp.bool_:
            checks.warn(
                f"{name} returned a boolean, so every score becomes 0 or 1. "
                "To hide keys, pass the function as mask_mod."
            )
        is_signed.append(result == jnp.bool_ and jnp.issubdtype(value.dtype, jnp.signedinteger))
        return value.astype(result)

    if not callable(function):
        raise TypeError(f"{name} must be a function, got {function!r}")
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in arguments]
    try:
        with in_pass():
            traced = jax.make_jaxpr(checked)(*scalars)
    except (TypeError, jax.errors.TracerIntegerConversionError) as error:
        raise TypeError(
            f"{name} must be a jax.numpy function of {len(scalars)} traced scalars: {error}"
        ) from error
    if any(is_signed) and any(np.any(x <= checks.ADDITIVE) for x in _literals(traced) if x.dtype.kind == "i"):
        checks.warn(
            f"{name} returns an integer, and uses one of {checks.ADDITIVE} or less. "
            "Whatever is not 0 attends: return a boolean, or add to the scores in score_mod."
        )
    captures, equations = _hoist(traced)
    inputs = [*captures, *traced.jaxpr.invars]

    def run(*values: Array) -> Array:
        known = dict(zip(inputs, values, strict=True))
        return jnp.asarray(unsharded.replay(equations, known, traced.jaxpr.outvars)[0], result)

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in captures.values()]
    with in_pass():
        closed = unsharded.trace(run, *shapes, *scalars)
    program = Program(closed.jaxpr, len(captures), getattr(function, "__code__", type(function)))
    batched = tuple(Capture(jnp.expand_dims(x, range(batch_rank))) for x in captures.values())
    return UserFunction(batched, program, name)


def _hoist(traced: jax_core.ClosedJaxpr) -> tuple[dict[Any, Array], list[jax_core.JaxprEqn]]:
    """Evaluates what does not depend on the arguments. Returns the rest, and the values that it needs."""
    known = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
    remaining = []

    def is_settled(variable: Any) -> bool:
        """The equations have not been typed for values that vary by device."""
        return variable in known and not jax.typeof(known[variable]).manual_axis_type.varying

    for equation in traced.jaxpr.eqns:
        if all(isinstance(v, jax_core.Literal) or is_settled(v) for v in equation.invars):
            values = (v.val if isinstance(v, jax_core.Literal) else known[v] for v in equation.invars)
            known.update(zip(equation.outvars, unsharded.bind(equation, *values), strict=True))
        else:
            remaining.append(equation)
    used = [*(v for equation in remaining for v in equation.invars), *traced.jaxpr.outvars]
    needed = (v for v in used if not isinstance(v, jax_core.Literal) and v in known)
    return {v: jnp.asarray(known[v]) for v in needed}, remaining


def equations_in(jaxpr: Any) -> Iterator[Any]:
    """Those of nested jaxprs too."""
    return (equation for nested in _nested(jaxpr) for equation in nested.eqns)


def _nested(jaxpr: Any) -> Iterator[Any]:
    yield jaxpr
    for parameter in jax.tree.leaves([equation.params for equation in jaxpr.eqns]):
        if isinstance(parameter, jax_core.Jaxpr | jax_core.ClosedJaxpr):
            yield from _nested(parameter)


def _content(jaxpr: Any) -> tuple[str | bytes, ...]:
    """A jaxpr's text, and the constants that the text abbreviates or leaves out."""
    constants = [x for nested in _nested(jaxpr) for x in getattr(nested, "consts", ())]
    return str(jaxpr), *(np.asarray(x).tobytes() for x in (*constants, *_literals(jaxpr)))


def _literals(jaxpr: Any) -> Iterator[np.ndarray]:
    inputs = (variable for equation in equations_in(jaxpr) for variable in equation.invars)
    return (np.asarray(variable.val) for variable in inputs if isinstance(variable, jax_core.Literal))


def _map_leading_axes(function: Callable[..., Array], count: int, inputs: Sequence[Array]) -> Array:
    """Maps over `count` leading axes, without repeating work along those of size 1."""
    if count == 0:
        return function(*inputs)
    axes = [0 if x.shape[0] != 1 else None for x in inputs]
    inputs = [x[0] if axis is None else x for x, axis in zip(inputs, axes, strict=True)]

    def inner(*slices: Array) -> Array:
        return _map_leading_axes(function, count - 1, slices)

    return jax.vmap(inner, axes)(*inputs) if 0 in axes else inner(*inputs)[None]
