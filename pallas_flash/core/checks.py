"""Checks that turn single arguments into operands.

Each error names the argument, what came and what would do.
"""

import numbers
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_flash.core.operands import Shape

# Lengths and offsets stay below this, so that positions and window edges fit in 32 bits.
POSITION_LIMIT = 1 << 29
# A mask with such an entry was meant to be added to the scores. This is -10,000 as bfloat16 rounds it.
ADDITIVE = -9984
OFFSET_LIMIT = 3 * POSITION_LIMIT  # The most that can be added to any position.

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn(message: str) -> None:
    """Points at the caller's line."""
    warnings.warn(message, skip_file_prefixes=(_PACKAGE,))


def as_array(name: str, value: Any, *kinds: Any) -> Array:
    """`value` as an array whose dtype is of one of `kinds`."""
    if (wide := wrapping_integers(value)) is not None:
        raise ValueError(
            f"{name} must fit in 32 bits unless jax_enable_x64 is set, got {wide.min()} to {wide.max()}"
        )
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an array, got {value!r:.80}") from error
    if not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{name} must have a dtype that is {expected}, got {array.dtype}")
    return array


def host_integers(value: Any) -> np.ndarray | None:
    """`value` as an array, if it consists of Python's or NumPy's integers."""
    if not all(isinstance(leaf, int | np.ndarray | np.generic) for leaf in jax.tree.leaves(value)):
        return None
    try:
        array = np.asarray(value)
    except ValueError:  # Ragged.
        return None
    return array if array.dtype.kind in "iu" else None


def fits(array: np.ndarray, dtype: Any) -> bool:
    limits = np.iinfo(dtype)
    return np.can_cast(array.dtype, dtype) or bool(((limits.min <= array) & (array <= limits.max)).all())


def wrapping_integers(value: Any) -> np.ndarray | None:
    """`value` as an array, if JAX would silently drop the upper half of some of its 64-bit integers."""
    array = host_integers(value)
    return None if array is None or fits(array, jax.dtypes.canonicalize_dtype(array.dtype)) else array


def saturated(integers: Any) -> Any:
    """As int32, with the nearest value for those that it cannot hold. A NumPy array stays one."""
    if not np.can_cast(integers.dtype, np.int32):
        low = max(jnp.iinfo(integers.dtype).min, -(2**31))
        integers = integers.clip(low, 2**31 - 1)
    return integers.astype(np.int32)


def as_python(value: Any) -> Any:
    """A scalar of NumPy's as Python's own, and anything else as it is."""
    return value.item() if isinstance(value, np.ndarray | np.generic) and value.shape == () else value


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(as_python(value), bool):
        raise TypeError(f"{name} must be True or False (and not traced), got {value!r:.80}")
    return bool(value)


def is_concrete(tree: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_readable(tree: Any) -> bool:
    """Whether this process can see the values now."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array)]
    return is_concrete(tree) and all(array.is_fully_addressable for array in arrays)


def is_number(value: Any) -> bool:
    """Whether `value` is a real scalar that is known while tracing."""
    value = as_python(value)
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def at_least_float32(dtype: Any) -> Any:
    """Unlike `jnp.promote_types`, this is allowed under strict dtype promotion."""
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def as_number(name: str, value: Any) -> float:
    if not is_number(value):
        raise TypeError(f"{name} must be a Python number (and not traced), got {value!r:.80}")
    return float(value)


def check_inputs(query: Any, key: Any, value: Any) -> tuple[Array, Array, Array]:
    """Returns the three arrays with the same batch axes, at least one."""
    given = {"query": query, "key": key, "value": value}
    named = {name: as_array(name, x, jnp.floating) for name, x in given.items()}
    for name, array in named.items():
        if array.ndim < 3:
            raise ValueError(f"{name} must have shape [..., length, heads, head_size], got {array.shape}")
        if array.dtype != named["query"].dtype:
            raise TypeError(f"{name} must have query's dtype {named['query'].dtype}, got {array.dtype}")
        if array.shape[-3] >= POSITION_LIMIT:
            raise ValueError(f"{name} must have fewer than {POSITION_LIMIT} tokens, got shape {array.shape}")
    shapes = {name: array.shape for name, array in named.items()}
    q, k, v = (array[None] if array.ndim == 3 else array for array in named.values())
    if k.shape[:-3] != q.shape[:-3] or k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"key must have the batch axes and head size of query {shapes['query']}, got {shapes['key']}"
        )
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"value must match key {shapes['key']} in all but the last axis, got {shapes['value']}"
        )
    heads, key_heads = q.shape[-2], k.shape[-2]
    if heads and (key_heads == 0 or heads % key_heads):
        raise ValueError(f"query's heads ({heads}) must be a multiple of key's heads ({key_heads})")
    return q, k, v


def score_operand(name: str, array: Array, score_shape: Shape) -> Array:
    """A bias or a mask, padded on the left to the rank of the scores."""
    return broadcastable(name, array, score_shape, "batch, heads, queries, keys")


def broadcastable(name: str, array: Array, full: Shape, axes: str) -> Array:
    """Pads `array` on the left to the rank of `full`, whose `axes` the error names."""
    shape = (1,) * (len(full) - array.ndim) + array.shape
    if len(shape) != len(full) or any(n not in (1, size) for n, size in zip(shape, full, strict=True)):
        raise ValueError(f"{name} must broadcast to [{axes}] = {full}, got {array.shape}")
    return array.reshape(shape)


def per_sequence(name: str, value: Any, batch_shape: Shape, *, or_scalar: bool = False) -> Array:
    """An int32 operand. A length that is too large for that still passes every token."""
    on_host = host_integers(value)
    array = as_array(name, value if on_host is None else saturated(on_host), jnp.integer)
    if array.shape == () and or_scalar:
        array = array.reshape((1,) * len(batch_shape))
    elif array.shape != batch_shape:
        expected = f"{'be an int or ' * or_scalar}have the batch shape {batch_shape}"
        raise ValueError(f"{name} must {expected}, got shape {array.shape}")
    return saturated(array)[..., None, None, None]


def check_offset(offset: Any, batch_shape: Shape, limit: int = OFFSET_LIMIT) -> Array:
    """`query_offset`. A traced one is held within `limit`, so that adding a position to it cannot wrap."""
    operand = per_sequence("query_offset", offset, batch_shape, or_scalar=True)
    if not is_readable(offset):
        return operand.clip(-limit, limit)
    if (np.abs(np.asarray(offset, np.float64)) >= POSITION_LIMIT).any():
        raise ValueError(f"query_offset must be less than {POSITION_LIMIT} in size, got {offset}")
    return operand


def per_head(name: str, value: Any, score_shape: Shape, *, or_per_sequence: bool = False) -> Array:
    array = as_array(name, value, jnp.floating, jnp.integer)
    shapes = [score_shape[-3:-2], *[score_shape[:-2]] * or_per_sequence]
    if array.shape not in shapes:
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, one per head, got {array.shape}"
        )
    return score_operand(name, array[..., None, None], score_shape)


def per_token(name: str, value: Any, batch_shape: Shape, length: int) -> Array:
    """`[*batch, 1, length]`, from an array with or without the batch axes."""
    array = as_array(name, value, jnp.integer)
    if array.shape not in ((*batch_shape, length), (*[1] * len(batch_shape), length), (length,)):
        raise ValueError(f"{name} must have shape {(*batch_shape, length)}, one per token, got {array.shape}")
    return jnp.expand_dims(array, range(len(batch_shape) + 1 - array.ndim))[..., None, :]


def check_window(window: Any) -> tuple[int | None, int | None]:
    sides = window if isinstance(window, tuple | list) else (window, window)
    is_side = lambda x: x is None or (is_number(x) and np.asarray(x).dtype.kind in "iuO")
    if len(sides) != 2 or not all(map(is_side, sides)):
        raise TypeError(
            f"local_window_size must be an int or a pair (left, right) of ints or None, got {window!r}"
        )
    limit = 2 * POSITION_LIMIT
    left, right = (None if x is None or x >= limit else max(int(x), -limit) for x in sides)
    return left, right


def split_window(window: Any, rank: int) -> tuple[tuple[int | None, int | None], list[Array | None]]:
    """The sides that are known while tracing, and the others as operands of this `rank`."""
    sides = window if isinstance(window, tuple | list) else (window, window)
    is_traced = [
        isinstance(x, Array) and x.shape == () and jnp.issubdtype(x.dtype, jnp.integer) for x in sides
    ]
    known = [None if traced else x for x, traced in zip(sides, is_traced, strict=True)]
    limit = 2 * POSITION_LIMIT - 1  # That is past every key.
    return check_window(known if any(is_traced) else window), [
        saturated(x).clip(-limit, limit).reshape((1,) * rank) if traced else None
        for x, traced in zip(sides, is_traced, strict=True)
    ]


def window_reach(window: Any) -> int | None:
    """How many tokens before its own a query can see. None for all of them."""
    left, _ = check_window(window)
    return None if left is None or left >= POSITION_LIMIT else max(left, 0)


def check_key(name: str, key: Any) -> Array:
    """A typed PRNG key, from a typed or a raw one."""
    if isinstance(key, Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return key  # type: ignore[return-value]
        if key.dtype == jnp.uint32 and key.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape:
            return jax.random.wrap_key_data(jnp.asarray(key))
    raise TypeError(f"{name} must be one key from jax.random.key, got {key!r:.80}")


def check_precision(precision: Any) -> lax.Precision | lax.DotAlgorithmPreset | None:
    """Reads `precision` as `jnp.dot` does. None stands for the default."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision
    if isinstance(precision, tuple | list) and len(precision) == 2:
        first, second = map(check_precision, precision)
        return first if first == second else lax.Precision.HIGHEST
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        precision = lax.DotAlgorithmPreset[precision]
    if isinstance(precision, lax.DotAlgorithmPreset):
        return None if precision == lax.DotAlgorithmPreset.DEFAULT else precision
    try:
        level = lax.Precision(precision)
    except (ValueError, TypeError):
        expected = "None, 'default', 'high', 'highest', a lax.Precision or a lax.DotAlgorithmPreset"
        raise ValueError(f"precision must be {expected}, got {precision!r}") from None
    return None if level == lax.Precision.DEFAULT else level
