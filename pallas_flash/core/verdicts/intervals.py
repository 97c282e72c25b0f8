"""The range in which a value lies throughout one block."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class UnboundedError(Exception):
    """An operation whose result has no useful interval. The message names it."""


class Interval(NamedTuple):
    """Both ends belong to it. Floats that may be NaN have NaN at both ends, which stands for any value."""

    low: Array
    high: Array

    @property
    def dtype(self) -> Any:
        return self.low.dtype

    @property
    def is_point(self) -> Array:
        return self.low == self.high

    def map(self, function: Callable[[Array], Array]) -> "Interval":
        """Applies a function that never decreases."""
        return Interval(function(self.low), function(self.high))

    def only_if(self, is_valid: Array) -> "Interval":
        """Elsewhere, the value may be anything."""
        return where(is_valid, self, anything(self.dtype))


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def point(value: Array) -> Interval:
    return Interval(value, value)


def anything(dtype: Any) -> Interval:
    if dtype == jnp.bool_:
        return Interval(jnp.array(False), jnp.array(True))
    if is_float(dtype):
        return point(jnp.array(jnp.nan, dtype))
    return Interval(jnp.array(jnp.iinfo(dtype).min, dtype), jnp.array(jnp.iinfo(dtype).max, dtype))


def where(condition: Array, x: Interval, y: Interval) -> Interval:
    return Interval(jnp.where(condition, x.low, y.low), jnp.where(condition, x.high, y.high))


def around(values: Sequence[Array]) -> Interval:
    return Interval(functools.reduce(lax.min, values), functools.reduce(lax.max, values))


def union(many: Interval) -> Interval:
    """Of the intervals along the first axis."""
    whole = Interval(many.low.min(0), many.high.max(0))
    return whole.only_if(~jnp.isnan(many.low).any(0)) if is_float(many.dtype) else whole


def at_corners(function: Callable[[Array, Array], Array], x: Interval, y: Interval) -> Interval:
    """For a function that moves in one direction while either operand is held still."""
    return around([function(a, b) for a in x for b in y])


def magnitude(x: Interval) -> Interval:
    """Of floats, or of signed integers other than the most negative."""
    return Interval(lax.max(lax.max(x.low, -x.high), jnp.zeros_like(x.low)), lax.max(-x.low, x.high))


def excludes_zero(x: Interval) -> Array:
    return (x.low > 0) | (x.high < 0)
