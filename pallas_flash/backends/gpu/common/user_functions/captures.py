"""Derivatives by the arrays that a `score_mod` closes over.

The function's tangent is linear in the entries that it reads of a capture's tangent. So with 1 for one of
those reads and 0 for the others, it gives the factor with which a score's cotangent reaches that entry.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.common.user_functions import arithmetic, functions
from pallas_flash.core.features.functions import Program
from pallas_flash.core.operands import Shape, is_capture
from pallas_flash.core.problem import Problem, Rules, Wanted
from pallas_flash.core.tile import Index


@dataclasses.dataclass(eq=False)
class Probe:
    """Stands for a capture's tangent. It gives 1 to one read, and notes the place of every read."""

    shape: Shape
    chosen: Index
    places: list[Any] = dataclasses.field(default_factory=list)

    def take(self, *at: Any) -> Array:
        self.places.append(sum(index * math.prod(self.shape[axis + 1 :]) for axis, index in enumerate(at)))
        return jnp.asarray(self.chosen == len(self.places) - 1, jnp.float32)

    @property
    def place(self) -> Any:
        """Of the chosen read."""
        return arithmetic.choose(jnp.int32(self.chosen), *(jnp.asarray(x, jnp.int32) for x in self.places))


class Reads(NamedTuple):
    """Those of one capture, for each score."""

    number: int
    # Whether their places depend on each capture, and on the score, b, h, i and j.
    by_captures: Sequence[bool]
    by_arguments: Sequence[bool]


def reads_of(rules: Rules, index: int) -> Reads:
    """`index` is the capture's among the leaves of the score features."""
    feature, first = rules.score_function
    return _reads(feature.function.program, index - first)


def varying_axes(problem: Problem, index: int) -> list[bool]:
    """Along which axes of the scores the places of a capture's reads may differ."""
    (feature, first), reads = problem.rules.score_function, reads_of(problem.rules, index)
    _, by_batch, by_head, by_query, by_key = reads.by_arguments
    captures, coordinates = feature.function.captures, feature.coordinates
    arrays: list[Array | None] = [
        x.values for x, used in zip(captures, reads.by_captures, strict=True) if used
    ]
    arrays += [
        captures[index - first].values,
        *[coordinates.batch] * by_batch,
        *[coordinates.query_offset] * by_query,
    ]
    batch = [
        any(x is not None and x.shape[axis] != 1 for x in arrays) for axis in range(len(problem.batch_shape))
    ]
    return [*batch, by_head, by_query, by_key]


def tangent_refusal(rules: Rules, varied: Wanted) -> str | None:
    if not (indices := _captures_among(rules, varied)):
        return None
    feature, first = rules.score_function
    tangent = feature.function.program.tangent(tuple(index - first for index in indices))
    return functions.attempt(tangent, "the derivative of score_mod by an array that it closes over")


def gradient_refusal(rules: Rules, wanted: Wanted) -> str | None:
    for index in _captures_among(rules, wanted):
        if (dtype := jax.tree.leaves(rules.features)[index].dtype).itemsize == 8:
            return f"it gives no gradient for a {dtype} array that score_mod closes over"
        if reason := tangent_refusal(rules, (index,)):
            return reason
        if reads_of(rules, index).by_arguments[0]:
            return "it gives no gradient for an array that score_mod indexes by the score itself"
    return None


def _captures_among(rules: Rules, indices: Wanted) -> list[int]:
    leaves = jax.tree.leaves(rules.features, is_leaf=is_capture)
    return [index for index in indices if is_capture(leaves[index])]


@functools.lru_cache(maxsize=64)
def _reads(program: Program, number: int) -> Reads:
    """Runs the tangent on scalars, with one for each capture on which all its entries depend."""
    count, types = program.num_captures, program.inputs

    def entry(scalar: Array, dtype: Any, *at: Any) -> Array:
        return (scalar + sum(at)).astype(jnp.uint32 if dtype.itemsize == 8 else arithmetic.held(dtype))

    def places(*scalars: Array) -> list[Array]:
        probe = Probe(types[number].shape, 0)
        takes = [
            functools.partial(entry, x, like.dtype) for x, like in zip(scalars[:count], types, strict=False)
        ]
        functions.run_program(program.tangent((number,)), [*takes, probe.take], scalars[count:])
        return [jnp.asarray(x, jnp.int32) for x in probe.places]

    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
        jaxpr = jax.make_jaxpr(places)(*[jax.ShapeDtypeStruct((), jnp.int32)] * count, *types[count:]).jaxpr
    used = _reach_outputs(jaxpr)
    return Reads(len(jaxpr.outvars), used[:count], used[count:])


def _reach_outputs(jaxpr: Any) -> list[bool]:
    """For each input. JAX's own `dce_jaxpr` would also keep all that leads to a PTX instruction."""
    needed = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
    return [id(variable) in needed for variable in jaxpr.invars]
