"""A `mask_mod` that XLA evaluates before a kernel, into one bit for each score.

That is for functions that a kernel cannot run, and for those that round. Two compilers round differently, and
the last bit of `(i - j) ** 0.5` decides whether a key is seen.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.common.user_functions import arithmetic, functions
from pallas_flash.core.features.coordinates import Coordinates
from pallas_flash.core.features.functions import equations_in, trace_function
from pallas_flash.core.features.mask_mod import FunctionMask
from pallas_flash.core.features.masks import Mask
from pallas_flash.core.operands import Capture, Shape
from pallas_flash.core.problem import Rules
from pallas_flash.core.tile import ArrayTile
from pallas_flash.core.verdicts.search import SURVEY_SIZE

MOST_BYTES = 2 << 30


def rules_for_kernel(rules: Rules, batch_shape: Shape) -> Rules:
    shape = (*batch_shape, 1, rules.band.num_queries, rules.band.num_keys)
    masks = tuple(_packed(mask, shape) if why_packed(mask) else mask for mask in rules.masks)  # type: ignore[arg-type]
    return operands.for_kernel(dataclasses.replace(rules, masks=masks))


def refusal(mask: Mask, shape: Shape) -> str | None:
    if not isinstance(mask, FunctionMask) or not (reason := why_packed(mask)):
        return None
    leading = [x.shape[:-2] for x in jax.tree.leaves(mask.coordinates)]
    size = math.prod(jnp.broadcast_shapes(*leading)) * shape[-2] * shape[-1] // 8
    if size <= MOST_BYTES:
        return None
    return f"{reason}, and a bit for each score would take {size} bytes (the most is {MOST_BYTES})"


def why_packed(mask: Mask) -> str | None:
    if not isinstance(mask, FunctionMask):
        return None
    names = list(_roundings(mask.function.program.jaxpr))
    if names and names not in (["add"], ["sub"], ["mul"]):  # IEEE 754 fixes the result of one of these.
        return f"mask_mod rounds floats in {names[-1]!r}"
    return functions.refusal(mask.function)


def _roundings(jaxpr: Any) -> Iterator[str]:
    for equation in equations_in(jaxpr):
        name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype if equation.outvars else bool
        is_narrowing = name == "convert_element_type" and dtype not in (jnp.float32, jnp.float64)
        is_sum = name in ("reduce_sum", "reduce_prod", "dot_general")
        if jnp.issubdtype(dtype, jnp.floating) and (arithmetic.rounds(name) or is_narrowing or is_sum):
            yield name


def _packed(mask: FunctionMask, shape: Shape) -> FunctionMask:
    """The same mask, as a function that looks its answer up."""
    words, batch_rank = _evaluate(mask, shape), len(shape) - 3
    capture = words[(0,) * batch_rank]  # Only its shape reaches the program.

    def look_up(b: Array, h: Array, i: Array, j: Array) -> Array:
        return (capture[h, i, j >> 5] >> (j & 31)) & 1 == 1

    scalars = [jnp.int32] * 4
    function = trace_function("mask_mod", look_up, scalars, jnp.bool_, batch_rank, contextlib.nullcontext)
    function = dataclasses.replace(function, captures=(Capture(words),))
    heads = jnp.arange(len(capture), dtype=jnp.int32).reshape(*[1] * batch_rank, -1, 1, 1)
    return FunctionMask(function, Coordinates(None, heads, None))


def _evaluate(mask: FunctionMask, shape: Shape) -> Array:
    """`[*batch or 1, N or 1, T, words]`. Key j is bit `j % 32` of word `j // 32`."""
    rank, (num_queries, num_keys) = len(shape), shape[-2:]
    count = -(-num_keys // 32)

    def row(query: Array) -> Array:
        visible = mask.visible(ArrayTile(rank, query, 1, 0, 32 * count))
        bits = jnp.broadcast_to(visible, (*visible.shape[:-1], 32 * count))
        bits = bits.reshape(*visible.shape[:-2], -1, 32)
        places = lax.broadcasted_iota(jnp.int32, bits.shape, bits.ndim - 1)
        return (bits.astype(jnp.int32) << places).sum(-1, dtype=jnp.int32)

    queries = jnp.arange(num_queries, dtype=jnp.int32)
    rows_at_once = max(1, SURVEY_SIZE // (32 * jax.eval_shape(row, queries[0]).size))
    return jnp.moveaxis(lax.map(row, queries, batch_size=min(rows_at_once, num_queries)), 0, -2)
