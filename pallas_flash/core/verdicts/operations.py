"""The interval of an equation's result, from those of its operands."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.unsharded import bind
from pallas_flash.core.verdicts import floats, integers, intervals, logic
from pallas_flash.core.verdicts.intervals import Interval, UnboundedError, is_float

type Rule = Callable[..., Interval]

_MOST_TERMS = 8  # Of a sum or a power. The margins on floats cover any order of adding so many.

# No result of these falls when an operand rises, so they are applied to each end.
_ORDER_KEEPING = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "copy", "stop_gradient"),
    *("concatenate", "stack", "unstack", "split", "reduce_min", "reduce_max"),
    *("min", "max", "sign", "floor", "ceil", "round", "guard"),
}
_ORDER_KEEPING_ON_BOOLEANS = {"reduce_and", "reduce_or"}

_ON_ALL: dict[str, Rule] = {
    "lt": logic.less,
    "le": logic.at_most,
    "gt": lambda x, y: logic.less(y, x),
    "ge": lambda x, y: logic.at_most(y, x),
    "eq": logic.equal,
    "ne": logic.unequal,
    "select_n": logic.select,
    "clamp": lambda least, x, most: Interval(*map(lax.min, map(lax.max, x, least), most)),
}
_ON_BOOLEANS: dict[str, Rule] = {
    "not": logic.invert,
    "and": logic.both,
    "or": logic.either,
    "xor": logic.just_one,
}
_ON_INTEGERS: dict[str, Rule] = {
    "add": integers.add,
    "sub": integers.subtract,
    "neg": integers.negate,
    "abs": integers.absolute,
    "mul": integers.multiply,
    "div": integers.divide,
    "rem": integers.remainder,
    "shift_left": integers.shift_left,
    "shift_right_logical": functools.partial(integers.shift_right, lax.shift_right_logical),
    "shift_right_arithmetic": functools.partial(integers.shift_right, lax.shift_right_arithmetic),
    "not": logic.invert,
    **{name: functools.partial(integers.bitwise, _ON_BOOLEANS[name]) for name in ("and", "or", "xor")},
}
_ON_FLOATS: dict[str, Rule] = {
    "add": floats.add,
    "sub": floats.subtract,
    "neg": floats.negate,
    "abs": intervals.magnitude,
    "mul": floats.multiply,
    "div": floats.divide,
    "sqrt": floats.square_root,
}
_ARITHMETIC: dict[str, dict[str, Rule]] = {
    "bool": _ON_BOOLEANS,
    **{f"{kind}{bits}": _ON_INTEGERS for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("bfloat16", "float16", "float32", "float64"), _ON_FLOATS),
}


def check_types(equation: Any) -> None:
    for variable in (*equation.invars, *equation.outvars):
        if variable.aval.dtype.name not in _ARITHMETIC:
            raise UnboundedError(f"the operation {equation.primitive.name!r} on {variable.aval.dtype}")


def apply(equation: Any, operands: Sequence[Interval]) -> list[Interval]:
    name, is_boolean = equation.primitive.name, operands[0].dtype == jnp.bool_
    if name in _ORDER_KEEPING or (name in _ORDER_KEEPING_ON_BOOLEANS and is_boolean):
        lows, highs = (bind(equation, *ends) for ends in zip(*operands, strict=True))
        return [*map(Interval, lows, highs)]
    if name == "reduce_sum":
        return [_sum(operands[0], equation.params["axes"])]
    return [_elementwise(equation, operands)]


def _elementwise(equation: Any, operands: Sequence[Interval]) -> Interval:
    name, result = equation.primitive.name, equation.outvars[0].aval
    given = operands[0]
    if name == "convert_element_type":
        return _convert(given, result.dtype)
    if name == "integer_pow":
        return _power(given, equation.params["y"])
    if name not in _ON_ALL and result.dtype != given.dtype:
        raise UnboundedError(f"the operation {name!r} on {given.dtype}")
    if name == "square" or (name == "mul" and equation.invars[0] is equation.invars[1]):
        return _power(given, 2)
    rule = _ON_ALL.get(name) or _rule(name, given)
    return rule(*(x.map(lambda end: jnp.broadcast_to(end, result.shape)) for x in operands))


def _rule(name: str, x: Interval) -> Rule:
    if name not in _ARITHMETIC[x.dtype.name]:
        raise UnboundedError(f"the operation {name!r} on {x.dtype}")
    return _ARITHMETIC[x.dtype.name][name]


def _convert(x: Interval, dtype: Any) -> Interval:
    if dtype == jnp.bool_:
        return logic.unequal(x, x.map(jnp.zeros_like))
    if jnp.issubdtype(x.dtype, jnp.integer) and jnp.issubdtype(dtype, jnp.integer):
        return integers.convert(x, dtype)
    result = x.map(lambda end: end.astype(dtype))
    if not is_float(dtype):
        return result.only_if(~jnp.isnan(x.low))
    may_skip_rounding = dtype != x.dtype and (dtype.itemsize == 2 or x.dtype == jnp.float64)
    return floats.widen(result) if may_skip_rounding else result


def _power(x: Interval, exponent: int) -> Interval:
    if not 0 < exponent <= _MOST_TERMS:
        raise UnboundedError(f"a power of {exponent}")
    base = x if exponent % 2 else _rule("abs", x)(x)
    return functools.reduce(_rule("mul", x), [base] * exponent)


def _sum(x: Interval, axes: Sequence[int]) -> Interval:
    count = math.prod(x.low.shape[axis] for axis in axes)
    if not 0 < count <= _MOST_TERMS:
        raise UnboundedError(f"a sum of {count} terms")

    def terms(end: Array) -> Array:
        leading = jnp.moveaxis(end, axes, range(len(axes)))
        return leading.reshape(count, *leading.shape[len(axes) :])

    return functools.reduce(_rule("add", x), map(Interval, *x.map(terms)))
