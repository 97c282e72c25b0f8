"""JAX's elementwise operations on scalars and tiles, with the results that they have outside a kernel.

Pallas alone would not do. Its lowering leaves a division by zero, a long shift and a conversion out of range
undefined, lacks most of libm, and takes the hardware's approximations for the rest.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mosaic
from jaxlib.mlir.dialects import math

from pallas_flash.backends.gpu.ptx import private
from pallas_flash.backends.gpu.ptx.assembly import absolute, hidden_zero, inline, spread_scalar

_CHEAP_EXPONENTS = (-2, -1, 0.5, 1, 2, 3, 4)
# Unless an operand is a constant, these can meet the fault of ptxas in `core/numerics/extremes.py`.
_EXTREMES = ("neg", "max", "min", "clamp")


class UnsupportedError(Exception):
    """A function does something that the kernels cannot."""


def held(dtype: Any) -> np.dtype:
    """The dtype of the registers that hold values of `dtype`. Narrow ones are widened to 32 bits."""
    if not any(jnp.issubdtype(dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating)):
        raise UnsupportedError(f"{dtype} arithmetic")
    if dtype == jnp.bool_ or dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def constant(value: Any, dtype: Any) -> Any:
    return np.asarray(value, dtype).astype(held(dtype))[()]


def has(name: str) -> bool:
    return any(name in table for table in (_BY_WIDTH, _EXACT, _ARITHMETIC, _LIBM))


def rounds(name: str) -> bool:
    """Whether the operation may round, if it is applied to floats."""
    return (name in _ARITHMETIC or name in _LIBM) and name not in (*_EXACT, "neg", "abs")


def apply(name: str, operands: Sequence[Any], given: Any, result: Any, /, **parameters: Any) -> Any:
    """The primitive `name`. `given` is the dtype of its first operand, and `result` that of its result."""
    if name == "convert_element_type" and given == result:  # A constant stays one.
        return operands[0]
    if name == "integer_pow" and parameters["y"] < 0:  # JAX rounds the power before it divides.
        power = apply(name, operands, given, result, y=-parameters["y"])
        return apply("div", [constant(1, result), power], result, result)
    with jax.enable_x64(any(x.dtype.itemsize == 8 for x in operands) or result.itemsize == 8):
        if name == "pow" and isinstance(operands[1], np.generic) and operands[1] in _CHEAP_EXPONENTS:
            name, operands, parameters = "constant_pow", operands[:1], {"y": operands[1].item()}
        is_at_risk = name in _EXTREMES and not any(isinstance(x, np.generic) for x in operands[:2])
        operands = _alike(*operands)
        if name in _BY_WIDTH:
            value = _BY_WIDTH[name](*operands, given, result)
        elif name in _EXACT:
            return _guarded(_EXACT[name](*operands, **parameters), is_at_risk)
        elif name in _ARITHMETIC:
            value = _guarded(_ARITHMETIC[name](*operands, **parameters), is_at_risk)
        else:
            value = _libm(name, *operands)
        return _narrowed(value, result)


def choose(which: Any, *cases: Any) -> Any:
    """`lax.select_n`."""
    return apply("select_n", [which, *cases], which.dtype, cases[0].dtype)


def clamp_index(index: Any, largest: int) -> Any:
    """An integer of any dtype, as an int32 from 0 to `largest`."""
    bounds = (constant(x, index.dtype) for x in (0, largest))
    clamped = apply("clamp", [next(bounds), index, next(bounds)], index.dtype, index.dtype)
    return apply("convert_element_type", [clamped], index.dtype, np.dtype(np.int32))


def from_words(low: Array, high: Array, dtype: Any) -> Array:
    """A 64-bit number from its halves."""
    with jax.enable_x64(True):
        low, high = _alike(low, high)
        bits = high.astype(jnp.uint64) << 32 | low.astype(jnp.uint64)
        return _bitcast(bits, bits.dtype, dtype)


def _alike(*values: Any) -> list[Any]:
    """Makes all tiles if one is. Mosaic GPU's selection between scalars by a tile comes out unsigned."""
    columns = next((x.shape[1] for x in values if jnp.ndim(x)), None)
    return [x if columns is None else spread_scalar(x, columns) for x in map(_as_array, values)]


def _as_array(x: Any, dtype: Any = None) -> Array:
    if isinstance(x, np.uint64) and x >= 2**63:  # Mosaic GPU has no constant that large.
        return 2 * jnp.asarray(x // 2) + x % 2
    return jnp.asarray(x, dtype)


def _where(condition: Array, x: Any, y: Any) -> Array:
    """One of `x` and `y` may be a Python number."""
    dtype = jnp.result_type(x, y)
    return lax.select(*_alike(condition, _as_array(x, dtype), _as_array(y, dtype)))


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _narrowed(x: Array, dtype: Any) -> Array:
    """Rounds or wraps a widened result to the values that `dtype` has."""
    if held(dtype) == dtype:
        return x
    if dtype in (jnp.bfloat16, jnp.float16):
        return x.astype(dtype).astype(x.dtype)
    if not jnp.issubdtype(dtype, jnp.integer):
        raise UnsupportedError(f"{dtype} arithmetic")
    return _low_bits(x, dtype, signed=jnp.issubdtype(dtype, jnp.signedinteger))


def _low_bits(x: Array, dtype: Any, *, signed: bool) -> Array:
    """Extends as many bits as `dtype` has, with their sign or with zeros."""
    spare = 8 * x.dtype.itemsize - jnp.iinfo(dtype).bits
    if not spare:
        return x
    return x << spare >> spare if signed else x & (2 ** (32 - spare) - 1)


def _guarded(x: Array, is_at_risk: bool) -> Array:
    return x + hidden_zero() if is_at_risk and x.dtype == jnp.int32 else x


def _libm(name: str, *operands: Array) -> Array:
    """From CUDA's libdevice, which is accurate to a few ulps over the whole range."""
    first, operation = operands[0], _LIBM[name]
    operands = tuple(x.astype(first.dtype) for x in operands)
    if private.is_interpreting():
        return getattr(lax, name)(*operands)

    def emit(_: Any, *arrays: mosaic.FragmentedArray) -> mosaic.FragmentedArray:
        registers = np.empty_like(arrays[0].registers)
        for place in np.ndindex(registers.shape):
            registers[place] = operation(*(array.registers[place] for array in arrays))
        return mosaic.FragmentedArray(_registers=registers, _layout=arrays[0].layout, _is_signed=None)

    return inline(emit, operands, jax.ShapeDtypeStruct(first.shape, first.dtype))


def _select(which: Array, *cases: Array) -> Array:
    chosen = cases[0]
    for index, case in enumerate(cases[1:], 1):
        chosen = lax.select(which if which.dtype == jnp.bool_ else which >= index, case, chosen)
    return chosen


def _convert(x: Array, _: Any, dtype: Any) -> Array:
    if dtype == x.dtype:
        return x
    if dtype == jnp.bool_:
        return x != 0
    if x.dtype == jnp.bool_:
        return _where(x, constant(1, dtype), constant(0, dtype))
    if not _is_float(x) or not jnp.issubdtype(dtype, jnp.integer):
        return x.astype(held(dtype))
    lowest, highest = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    fits = (x > float(lowest)) & (x < float(highest + 1))
    saturated = _where(x > 0, constant(highest, dtype), _where(x < 0, constant(lowest, dtype), 0))
    return _where(fits, _where(fits, x, 0).astype(held(dtype)), saturated)


def _bitcast(x: Array, given: Any, dtype: Any) -> Array:
    if given.itemsize != dtype.itemsize or given.itemsize < 4:
        raise UnsupportedError(f"a bitcast from {given} to {dtype}")
    # Between integers, Mosaic GPU's bitcast would keep the old signedness.
    has_float = _is_float(x) or jnp.issubdtype(dtype, jnp.floating)
    return lax.bitcast_convert_type(x, dtype) if has_float else x.astype(dtype)


def _shift(shift: Callable[[Array, Array], Array], x: Array, count: Array, dtype: Any, _: Any) -> Array:
    """A count that is negative or too large shifts every bit out."""
    bits, keeps_sign = jnp.iinfo(dtype).bits, shift is lax.shift_right_arithmetic
    fits = (count >= 0) & (count < bits)
    shifted = shift(_low_bits(x, dtype, signed=keeps_sign), _where(fits, count, bits - 1))
    return shifted if keeps_sign else _where(fits, shifted, 0)


def _safe_divisor(x: Array, y: Array) -> Array:
    """One, where LLVM would take the division for undefined, and drop the user's own guard against it."""
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        return _where(y == 0, 1, y)
    return _where((y == 0) | ((y == -1) & (x == constant(jnp.iinfo(x.dtype).min, x.dtype))), 1, y)


def _divide(x: Array, y: Array) -> Array:
    return x / y if _is_float(x) else _where(y == 0, ~constant(0, x.dtype), lax.div(x, _safe_divisor(x, y)))


def _remainder(x: Array, y: Array) -> Array:
    if _is_float(x):
        raise UnsupportedError("a floating-point remainder")
    return _where(y == 0, x, lax.rem(x, _safe_divisor(x, y)))


def _integer_power(x: Array, *, y: int) -> Array:
    if y <= 0:
        return 1 / _integer_power(x, y=-y) if y else _alike(constant(1, x.dtype), x)[0]
    return x if y == 1 else lax.integer_pow(x, y)


def _constant_power(x: Array, *, y: float) -> Array:
    """Libdevice's `pow` is so long that a tile of it spills."""
    return _where(x == -np.inf, np.inf, _libm("sqrt", x + 0)) if y == 0.5 else _integer_power(x, y=int(y))


def _polynomial(x: Array, *coefficients: Array) -> Array:
    """Horner's rule. The constant term is the first."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _round(x: Array, *, rounding_method: lax.RoundingMethod) -> Array:
    return lax.round(x, rounding_method)


def _sign(x: Array) -> Array:
    return _where(x > 0, 1, x if jnp.issubdtype(x.dtype, jnp.unsignedinteger) else _where(x < 0, -1, x))


def _ignoring_parameters(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **_: function(*operands)


def _multiply(x: Array, y: Array, *, out_dtype: Any = None) -> Array:
    return x * y if out_dtype is None else x.astype(held(out_dtype)) * y.astype(held(out_dtype))


_LIBM: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "erf", "erfc")},
    **{name: getattr(math, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    **{name: getattr(math, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{name: getattr(math, name) for name in ("sqrt", "rsqrt", "cbrt", "floor", "ceil")},
    "pow": math.powf,
}

# Their results are values of their dtype already, however narrow that is.
_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "max", "min")},
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "select_n": _select,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "sign": _sign,
    "round": _round,
    "floor": functools.partial(_libm, "floor"),
    "ceil": functools.partial(_libm, "ceil"),
    "is_finite": lambda x: abs(x) < np.inf,
    **dict.fromkeys(("copy", "stop_gradient", "name"), _ignoring_parameters(lambda x: x)),
}

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "not": operator.invert,
    "neg": operator.neg,
    "abs": lambda x: absolute(x) if x.dtype == jnp.int32 else abs(x),
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "mul": _multiply,
    "div": _divide,
    "rem": _remainder,
    "square": lambda x: x * x,
    "integer_pow": _integer_power,
    "constant_pow": _constant_power,
    "polynomial": _ignoring_parameters(_polynomial),
    "one_minus_square": _ignoring_parameters(lambda x: (1 + x) * (1 - x)),
    "logistic": _ignoring_parameters(lambda x: 1 / (1 + _libm("exp", -x))),
}

# These also take the dtypes of the operand and of the result, before widening.
_BY_WIDTH: dict[str, Callable[..., Any]] = {
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    **{
        shift.__name__: functools.partial(_shift, shift)
        for shift in (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
    },
}
