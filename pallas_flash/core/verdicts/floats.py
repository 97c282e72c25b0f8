"""Arithmetic on intervals of floats.

A compiler may fuse a product into a sum, or keep more bits than a type has. So whatever rounds gets a margin,
on its operands and on its result.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.verdicts import intervals
from pallas_flash.core.verdicts.intervals import Interval

_MARGIN = 4  # In units of the type's epsilon.


def widen(x: Interval) -> Interval:
    """Gives up on infinities, from which arithmetic can make NaN."""
    limits = jnp.finfo(x.dtype)

    def margin(end: Array) -> Array:
        return jnp.abs(end) * (_MARGIN * float(limits.eps)) + float(limits.tiny)

    wider = Interval(x.low - margin(x.low), x.high + margin(x.high))
    return wider.only_if(jnp.isfinite(wider.low) & jnp.isfinite(wider.high))


def _rounding(operation: Callable[..., Interval]) -> Callable[..., Interval]:
    @functools.wraps(operation)
    def with_margins(*operands: Interval) -> Interval:
        return widen(operation(*map(widen, operands)))

    return with_margins


@_rounding
def add(x: Interval, y: Interval) -> Interval:
    return Interval(x.low + y.low, x.high + y.high)


def subtract(x: Interval, y: Interval) -> Interval:
    return add(x, negate(y))


def negate(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


@_rounding
def multiply(x: Interval, y: Interval) -> Interval:
    return intervals.at_corners(lax.mul, x, y)


@_rounding
def divide(x: Interval, y: Interval) -> Interval:
    """XLA may multiply by the reciprocal instead, which is zero if it is subnormal."""
    has_reciprocal = intervals.magnitude(y).high < 1 / float(jnp.finfo(y.dtype).tiny)
    return intervals.at_corners(lax.div, x, y).only_if(intervals.excludes_zero(y) & has_reciprocal)


@_rounding
def square_root(x: Interval) -> Interval:
    return x.map(lax.sqrt)
