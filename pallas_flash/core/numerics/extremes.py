"""Keeps a user function's integer arithmetic from a fault in NVIDIA's assembler.

For Hopper and Blackwell, ptxas (seen in 13.0) joins `max(max(a, -b), c)` into one instruction and loses the
minus, and likewise with `min`. LLVM writes `abs(a)` as `max(a, -a)`, and `(x <= r) & (y <= r)` as
`max(x, y) <= r`, so the usual mask of a neighbourhood is enough to meet it. The cure is to add a zero that no
compiler can see, to whatever may become the inner `max` or its negation.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core as jax_core
from jax.interpreters import batching, mlir

_AT_RISK = ("abs", "neg", "max", "min", "clamp")


def _add_hidden_zero(x: Array) -> Array:
    return x + lax.optimization_barrier(jnp.zeros((), x.dtype))


_guard = jax_core.Primitive("guard")
_guard.def_impl(lambda x: x)
_guard.def_abstract_eval(lambda x: x)
batching.defvectorized(_guard)
mlir.register_lowering(_guard, lambda context, x: [x])
mlir.register_lowering(_guard, mlir.lower_fun(_add_hidden_zero, multiple_results=False), platform="cuda")


def guarded(jaxpr: Any) -> Any:
    """The same function, for XLA to compile. The kernels have a guard of their own."""
    if hasattr(jaxpr, "jaxpr") and jaxpr.jaxpr is not jaxpr:
        return jaxpr.replace(jaxpr=guarded(jaxpr.jaxpr))
    return jaxpr.replace(eqns=[each for equation in jaxpr.eqns for each in _with_guard(equation)])


def _with_guard(equation: Any) -> list[Any]:
    if equation.primitive.name not in _AT_RISK:
        nested = lambda x: guarded(x) if isinstance(x, jax_core.Jaxpr | jax_core.ClosedJaxpr) else x
        return [equation.replace(params=jax.tree.map(nested, dict(equation.params)))]
    [result] = equation.outvars
    if not jnp.issubdtype(result.aval.dtype, jnp.signedinteger):
        return [equation]
    bare = jax_core.Var(result.aval)
    return [equation.replace(outvars=[bare]), equation.replace(primitive=_guard, invars=[bare], params={})]
