"""Comparisons and choices on intervals. A boolean's `low` is true if it must hold, and `high` if it may."""

import jax.numpy as jnp

from pallas_flash.core.verdicts import intervals
from pallas_flash.core.verdicts.intervals import Interval

# Each end comes from a comparison that proves it. So NaN, which fails them all, proves nothing.


def less(x: Interval, y: Interval) -> Interval:
    return Interval(x.high < y.low, ~(x.low >= y.high))


def at_most(x: Interval, y: Interval) -> Interval:
    return Interval(x.high <= y.low, ~(x.low > y.high))


def equal(x: Interval, y: Interval) -> Interval:
    return both(at_most(x, y), at_most(y, x))


def unequal(x: Interval, y: Interval) -> Interval:
    return invert(equal(x, y))


def invert(x: Interval) -> Interval:
    return Interval(~x.high, ~x.low)


def both(x: Interval, y: Interval) -> Interval:
    return Interval(x.low & y.low, x.high & y.high)


def either(x: Interval, y: Interval) -> Interval:
    return Interval(x.low | y.low, x.high | y.high)


def just_one(x: Interval, y: Interval) -> Interval:
    return both(either(x, y), invert(both(x, y)))


def select(which: Interval, *cases: Interval) -> Interval:
    """Covers all the cases that `which` may choose. An index out of range chooses the nearest."""
    first, last = which.map(lambda end: end.astype(jnp.int32))
    result = cases[0]
    for index, case in enumerate(cases[1:], 1):
        with_earlier = intervals.where(last >= index, intervals.around([*result, *case]), result)
        result = intervals.where(first >= index, case, with_earlier)
    return result
