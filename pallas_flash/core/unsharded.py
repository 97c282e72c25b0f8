"""Evaluates a jaxpr without what it knows of a mesh.

A user function is traced where it is given, so its types, its constants and the jaxprs inside it name the
caller's mesh. It runs on each device, inside a `shard_map`, where JAX refuses anything of an Explicit mesh.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core as jax_core

_NO_MESH = jax.sharding.AbstractMesh((), ())


def trace(function: Callable[..., Any], *types: Any, mesh: Any = _NO_MESH) -> jax_core.ClosedJaxpr:
    """Whatever mesh the caller has set."""
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.make_jaxpr(function)(*types)


def run(jaxpr: Any, *inputs: Any) -> list[Any]:
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))
    return replay(jaxpr.eqns, known, jaxpr.outvars)


def replay(equations: Sequence[Any], known: dict[Any, Any], wanted: Sequence[Any]) -> list[Any]:
    """`known` has the values of the variables that the equations start from."""

    def look_up(variable: Any) -> Any:
        return _constant(variable) if isinstance(variable, jax_core.Literal) else known[variable]

    for equation in equations:
        known.update(zip(equation.outvars, _apply(equation, *map(look_up, equation.invars)), strict=True))
    return [*map(look_up, wanted)]


def bind(equation: Any, *inputs: Any) -> list[Any]:
    """Evaluates an equation as it is."""
    primitive = equation.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _constant(literal: Any) -> Any:
    return np.asarray(literal.val, literal.aval.dtype) if _explicit_mesh([literal]) else literal.val


def _apply(equation: Any, *inputs: Any) -> Sequence[Any]:
    name, mesh = equation.primitive.name, _explicit_mesh([*equation.invars, *equation.outvars])
    if name == "reshard":
        return inputs
    if name in ("jit", "remat2") and any(not v.aval.sharding.mesh.empty for v in equation.outvars):
        return run(equation.params["jaxpr"], *inputs)
    if mesh and name in _WITH_RULE:
        return _WITH_RULE[name](equation, mesh)(*inputs)

    def plain(parameter: Any) -> Any:
        if mesh and isinstance(parameter, jax_core.ClosedJaxpr):  # A branch, or the body of a loop.
            types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in parameter.in_avals)
            return trace(functools.partial(run, parameter), *types)
        return None if isinstance(parameter, jax.NamedSharding) else parameter

    return bind(equation.replace(params=jax.tree.map(plain, dict(equation.params))), *inputs)


def _with_jvp(equation: Any, mesh: Any) -> Callable[..., Any]:
    """The rule can be traced only as the call was, and only when it is needed: it may call the function."""
    function = jax.custom_jvp(lambda *inputs: run(equation.params["call_jaxpr"], *inputs))

    def rule(inputs: Any, tangents: Any) -> Any:
        jvp = functools.partial(jax.jvp, functools.partial(bind, equation))
        traced = trace(jvp, _types(equation.invars), _tangent_types(equation.invars), mesh=mesh)
        results, count = run(traced, *inputs, *tangents), len(equation.outvars)
        return results[:count], results[count:]

    function.defjvp(rule)
    return function


def _with_vjp(equation: Any, mesh: Any) -> Callable[..., Any]:
    function = jax.custom_vjp(lambda *inputs: run(equation.params["call_jaxpr"], *inputs))

    def rule(inputs: Any, cotangents: Any) -> Any:
        vjp = lambda inputs, cotangents: jax.vjp(functools.partial(bind, equation), *inputs)[1](cotangents)
        traced = trace(vjp, _types(equation.invars), _tangent_types(equation.outvars), mesh=mesh)
        return tuple(run(traced, *inputs, *cotangents))

    function.defvjp(lambda *inputs: (function(*inputs), inputs), rule)
    return function


_WITH_RULE = {"custom_jvp_call": _with_jvp, "custom_vjp_call": _with_vjp}


def _explicit_mesh(variables: Sequence[Any]) -> Any:
    return next((v.aval.sharding.mesh for v in variables if v.aval.sharding.mesh.explicit_axes), None)


def _types(variables: Sequence[Any]) -> list[Any]:
    return [v.aval for v in variables]


def _tangent_types(variables: Sequence[Any]) -> list[Any]:
    return [v.aval.to_tangent_aval() for v in variables]
