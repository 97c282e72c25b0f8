"""How far from the reference a candidate is, and how far it may be."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_flash.core.problem import Gradients, Problem, Result
from pallas_flash.tools.reference import widen

type Arrays = dict[str, Array]

_SMALLEST_SIZE = 1e-3  # Inputs are of size 1, so a result far below this is rounding, and has no digits.
_LARGEST_RESIDUAL = 1e4  # A row that sees no key has -inf.
# The worst row's error depends on the call too much for a fixed bound, but hardly on the tiles. So it may
# exceed the tolerance by this many times the best candidate's.
_ROW_SPREAD = 4


class Error(NamedTuple):
    """Of one result, relative to its size. Infinite if the result is not finite."""

    overall: float
    worst_row: float


def tolerance(problem: Problem) -> float:
    """Of the overall error. GPUs multiply float32 with float16's mantissa."""
    if problem.rules.quantization is not None:
        return 8e-2
    return 4e-3 if jnp.finfo(problem.query.dtype).nmant >= 10 else 2e-2


def errors(results: Result | Gradients | Arrays, truths: Arrays) -> dict[str, tuple[Array, Array]]:
    """The fields of an `Error` for each result."""
    return {name: _error(x, truths[name]) for name, x in by_name(results).items()}


def finding(own: dict[str, Error], everyone: list[dict[str, Error]], allowed: float) -> str | None:
    """What is wrong with one candidate's results, given the errors of all candidates."""
    for name, error in own.items():
        if not error.overall <= allowed:
            return f"is wrong: {name} is off by {error.overall:.2g} of its size, and {allowed:g} is allowed"
        bound = allowed + _ROW_SPREAD * min(other[name].worst_row for other in everyone)
        if not error.worst_row <= bound:
            return f"is wrong: a row of {name} is off by {error.worst_row:.2g}, and {bound:.2g} is allowed"
    return None


def by_name(results: Result | Gradients | Arrays) -> Arrays:
    if isinstance(results, dict):
        return results
    if isinstance(results, Gradients):
        return {"dQ": results.query, "dK": results.key, "dV": results.value}
    residual = jnp.maximum(results.statistics.log_sum_exp, -_LARGEST_RESIDUAL)
    return {"the output": results.output, "the residual": residual[..., None]}


def _error(actual: Array, truth: Array) -> tuple[Array, Array]:
    """Works on the mean square of each row."""
    misses, sizes = (jnp.square(x).mean(-1) for x in (widen(actual) - widen(truth), widen(truth)))
    misses = jnp.where(jnp.isnan(misses), jnp.inf, misses)
    typical = jnp.maximum(sizes.mean(), _SMALLEST_SIZE**2)
    return jnp.sqrt(misses.mean() / typical), jnp.sqrt((misses / (sizes + typical)).max())
