"""Arithmetic on intervals of integers, which wrap around."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.verdicts import intervals
from pallas_flash.core.verdicts.intervals import Interval, point


def width(x: Interval) -> Array:
    """`high - low`, which always fits the unsigned type."""
    return _unsigned(x.high - x.low)


def add(x: Interval, y: Interval) -> Interval:
    return _unless_torn(Interval(x.low + y.low, x.high + y.high), x, y)


def subtract(x: Interval, y: Interval) -> Interval:
    return _unless_torn(Interval(x.low - y.high, x.high - y.low), x, y)


def _unless_torn(result: Interval, x: Interval, y: Interval) -> Interval:
    """A sum's ends may wrap, so long as both do and it does not go all the way round."""
    return result.only_if((result.low <= result.high) & (width(x) <= ~width(y)))


def negate(x: Interval) -> Interval:
    return subtract(point(jnp.zeros_like(x.low)), x)


def absolute(x: Interval) -> Interval:
    if not _is_signed(x.dtype):
        return x
    return intervals.magnitude(x).only_if(x.low != intervals.anything(x.dtype).low)


def multiply(x: Interval, y: Interval) -> Interval:
    def size(z: Interval) -> Array:
        return jnp.maximum(*(jnp.abs(end.astype(jnp.float32)) for end in z))

    fits = size(x) * size(y) < 0.999 * jnp.iinfo(x.dtype).max  # The margin covers the rounding of floats.
    return intervals.at_corners(lax.mul, x, y).only_if(fits | (x.is_point & y.is_point))


def divide(x: Interval, y: Interval) -> Interval:
    """Rounds toward zero. Only the most negative number overflows, when it is divided by -1."""
    may_overflow = (x.low == intervals.anything(x.dtype).low) & (y.high < 0)
    return intervals.at_corners(lax.div, x, y).only_if(intervals.excludes_zero(y) & ~may_overflow)


def remainder(x: Interval, y: Interval) -> Interval:
    """Has the sign of `x`, and grows with it until the quotient changes."""
    zero = jnp.zeros_like(x.low)
    limit = jnp.where(y.low > 0, y.high - 1, intervals.anything(x.dtype).high)
    low = jnp.where(y.low > 0, lax.max(x.low, -limit), x.low) if _is_signed(x.dtype) else zero
    any_quotient = Interval(lax.min(low, zero), lax.max(lax.min(x.high, limit), zero))
    has_one_quotient = y.is_point & divide(x, y).is_point
    one_quotient = x.map(lambda end: lax.rem(end, y.low))
    return intervals.where(has_one_quotient, one_quotient, any_quotient).only_if(intervals.excludes_zero(y))


def shift_left(x: Interval, places: Interval) -> Interval:
    factor = lax.shift_left(jnp.ones_like(x.low), places.low)
    return multiply(x, point(factor)).only_if(places.is_point)


def shift_right(shift: Callable[[Array, Array], Array], x: Interval, places: Interval) -> Interval:
    """A shift that does not suit the type keeps the order only among numbers with the same top bit."""
    suits = (shift is lax.shift_right_arithmetic) == _is_signed(x.dtype)
    keeps_order = suits | (lax.clz(x.low ^ x.high) > 0)
    return x.map(lambda end: shift(end, places.low)).only_if(places.is_point & keeps_order)


def bitwise(operation: Callable[[Interval, Interval], Interval], x: Interval, y: Interval) -> Interval:
    """Applies an operation on intervals of booleans to every bit."""
    result = operation(_bits(x), _bits(y))
    return result.only_if(result.low <= result.high)  # Otherwise the sign is in doubt.


def _bits(x: Interval) -> Interval:
    """The bits that must be set, and those that may be. All below the first that differs may be anything."""
    in_doubt = lax.shift_right_logical(~jnp.zeros_like(x.low), lax.clz(x.low ^ x.high))
    return Interval(x.low & ~in_doubt, x.low | in_doubt)


def convert(x: Interval, dtype: Any) -> Interval:
    """To another integer type."""
    result = x.map(lambda end: end.astype(dtype))
    most = min(2 ** jnp.iinfo(own).bits - 1 for own in (x.dtype, dtype))
    return result.only_if((result.low <= result.high) & (width(x) <= jnp.array(most, width(x).dtype)))


def _is_signed(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.signedinteger)


def _unsigned(x: Array) -> Array:
    return x.astype(f"uint{jnp.iinfo(x.dtype).bits}")
