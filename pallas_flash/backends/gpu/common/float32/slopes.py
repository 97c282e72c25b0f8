"""Keeps dS within float16's range when score features are steep or flat.

For float32 inputs, the descales of V and dO bound dS before it meets the features' slope. So the slope's size
is divided out before dS is rounded, and multiplied back into dQ and dK.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.common.float32 import rounding
from pallas_flash.backends.gpu.common.passes.backward_pass import Given
from pallas_flash.core.features.functions import functions_in
from pallas_flash.core.features.scores import Factor, ScoreFeature, Scores
from pallas_flash.core.operands import pytree
from pallas_flash.core.problem import Problem
from pallas_flash.core.tile import ArrayTile, Tile

_LARGEST_BITS = 15  # Of a float16.


@pytree
class GradientGain(ScoreFeature):
    """Leaves the scores alone, and multiplies their gradient. Its own "gradient" is the size of theirs."""

    gain: Array

    def apply(self, scores: Scores, tile: Tile) -> Array:
        return _with_gain(scores.values, self.gain)

    def factor(self, before: Factor) -> Factor:
        return before


@jax.custom_vjp
def _with_gain(values: Array, gain: Array) -> Array:
    return values


def _gain_backward(gain: Array, d: Array) -> tuple[Array, Array | None]:
    return d * gain, jnp.abs(d) if gain.ndim else None


_with_gain.defvjp(lambda values, gain: (values, gain), _gain_backward)


def levelled(given: Given, operand_gradient: Callable[[Given, int], Array]) -> Given:
    """A backward pass with the same dQ, dK and dV."""
    problem, descales = given.problem, given.descales
    if descales is None or not any(feature.has_any_slope for feature in problem.rules.features):
        return given
    if any(_has_varying_slope(function) for function in functions_in(problem.rules.features)):
        descale = _descale(problem, _measured(given, operand_gradient), _LARGEST_BITS)
    else:
        descale = _descale(problem, _slope_at_zero(problem), 0)
    assert descales.query is not None
    descales = descales._replace(query=descales.query * descale, key=descales.key * descale)
    return given._replace(problem=_with_first(problem, GradientGain(1 / descale)), descales=descales)


def _has_varying_slope(function: Any) -> bool:
    by_score, _, _, by_query, by_key = function.program.derivative.used_arguments
    return by_score or by_query or by_key


def _slope_at_zero(problem: Problem) -> Array:
    """For each sequence and head. A soft cap is nowhere steeper."""
    rules = dataclasses.replace(problem.rules, descale=None, constant_scale=1.0, given_scale=None)
    zeros = jnp.zeros((*problem.score_shape[:-2], 1, 1), jnp.float32)
    tile = ArrayTile(zeros.ndim, 0, 1, 0, 1)
    return jnp.abs(jax.grad(lambda products: rules.scores(products, tile).multiplied().sum())(zeros))


def _measured(given: Given, operand_gradient: Callable[[Given, int], Array]) -> Array:
    """For each query, the sum of the sizes of what would be rounded. It takes a pass of its own."""
    problem = given.problem
    probe = GradientGain(jnp.ones((*problem.score_shape[:-1], 1), jnp.float32))
    probed = given._replace(problem=_with_first(problem, probe), descales=None)
    return operand_gradient(probed, 0) / problem.rules.factors[0]


def _descale(problem: Problem, sizes: Array, bits: int) -> Array:
    """One for each group of heads, since a group shares its dK."""
    finite = jnp.where(jnp.isfinite(sizes), sizes, 0)
    largest = finite.reshape(*problem.batch_shape, problem.num_key_heads, -1).max(-1)
    return rounding.as_operand(rounding.descale_for(largest, bits), problem.num_heads)


def _with_first(problem: Problem, feature: ScoreFeature) -> Problem:
    return problem.with_rules(features=(feature, *problem.rules.features))
