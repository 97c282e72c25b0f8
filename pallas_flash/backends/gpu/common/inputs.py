"""Brings inputs into the form that the kernels take: 16 bits, and a head size that is a multiple of 8."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.gpu.common.float32 import rounding
from pallas_flash.backends.gpu.common.float32.rounding import Narrowed
from pallas_flash.core import seen
from pallas_flash.core.problem import Cotangents, Gradients, Problem, Result, rounded_result

# In the backward pass, values and dO are scaled to stay small. dS is at most `Hv / 2` times their product,
# and has to fit float16 too.
_VALUE_BITS, _PRODUCT_BITS = 5, 16

# Weights are multiplied by this before they are rounded for dV, or those of long rows would be subnormal.
WEIGHT_BOOST = 256.0


class Descales(NamedTuple):
    """What 1.0 stands for in arrays that were float32, as operands. A kernel given these writes float32."""

    query: Array | None
    key: Array
    value: Array
    d_output: Array | None = None


def prepare(problem: Problem, *, narrow_queries: bool = True) -> tuple[Problem, Descales | None]:
    """A kernel that calls `float32.narrow_tile` on its queries can ask to get them as they are."""
    problem = _padded(problem)
    if problem.rules.precise:
        problem = problem.with_rules(
            weight_dtype=jnp.bfloat16 if problem.query.dtype == jnp.bfloat16 else jnp.float16
        )
    if problem.query.dtype != jnp.float32:
        return problem, None
    value = rounding.narrow_in_one_pass(problem.value, seen.keys(problem, problem.value))
    return _narrowed(problem, value, narrow_queries)


def prepare_into_rules(problem: Problem) -> Problem:
    """For a forward kernel that knows nothing of descales. The values' joins the factor on the output."""
    prepared, descales = prepare(problem)
    return prepared if descales is None else prepared.with_rules(value_scale=descales.value)


def prepare_backward(
    problem: Problem, result: Result, cotangents: Cotangents
) -> tuple[Problem, Result, Cotangents, Descales | None]:
    problem, output, d_output = _padded(problem), pad_heads(result.output), pad_heads(cotangents.output)
    d_log_sum_exp, descales = cotangents.log_sum_exp, None
    if problem.query.dtype == jnp.float32:
        value, (d_output, descale) = _narrow_factors_of_d_scores(problem, d_output, d_log_sum_exp)
        problem, descales = _narrowed(problem, value, narrow_queries=True)
        output /= rounding.by_token(value.descale, problem.num_heads)
        descales = descales._replace(d_output=_operand(problem, descale))
        if d_log_sum_exp is not None:
            d_log_sum_exp = d_log_sum_exp / descales.value[..., 0] / _operand(problem, descale)[..., 0]
    # Delta must see the dO that the kernel sees. Without the barrier, XLA may skip its last rounding there.
    cotangents = Cotangents(lax.optimization_barrier(d_output), d_log_sum_exp)
    remainder = jax.tree.map(pad_heads, result.statistics.remainder)
    return problem, Result(output, result.statistics._replace(remainder=remainder)), cotangents, descales


def _narrow_factors_of_d_scores(
    problem: Problem, d_output: Array, d_log_sum_exp: Array | None
) -> tuple[Narrowed, Narrowed]:
    """V and dO. The residual's cotangent adds to their product, so it must fit the product of their descales.

    Where it does not, V's descale grows. dO's cannot, since dV needs all of dO's bits. Unless dO is zero.
    """
    groups, size_bits = problem.num_key_heads, (d_output.shape[-1] - 1).bit_length()
    bits = min(_PRODUCT_BITS - _VALUE_BITS - size_bits, rounding.ROOMY_BITS)
    keys, queries = seen.keys(problem, problem.value), seen.queries(problem)
    largest_value = rounding.largest_seen(problem.value, keys, groups)
    largest = rounding.largest_seen(d_output, queries, groups)
    if d_log_sum_exp is not None:
        added = rounding.largest_seen(d_log_sum_exp.mT[..., None], queries, groups) / 2**size_bits
        alone = added / rounding.descale_for(largest_value, _VALUE_BITS) / 2**_VALUE_BITS
        largest = jnp.where(largest == 0, alone, largest)
        largest_value = jnp.maximum(largest_value, added / rounding.descale_for(largest, bits) / 2**bits)
    value = rounding.narrow(problem.value, keys, largest_value, _VALUE_BITS)
    return value, rounding.narrow(d_output, queries, largest, bits)


def flat_batch(x: Array) -> Array:
    return x.reshape(-1, *x.shape[-3:])


def restore(x: Array, like: Array | jax.ShapeDtypeStruct) -> Array:
    """Undoes `flat_batch` and the padding."""
    return x[..., : like.shape[-1]].reshape(like.shape)


def restore_result(problem: Problem, found: Result) -> Result:
    like = jax.ShapeDtypeStruct(problem.output_shape, problem.output_dtype)
    output, remainder = jax.tree.map(lambda x: restore(x, like), (found.output, found.statistics.remainder))
    return rounded_result(problem, output, found.statistics._replace(remainder=remainder))


def restore_gradients(problem: Problem, found: Sequence[Array], operands: tuple[Array, ...]) -> Gradients:
    """`found` are dQ, dK and dV."""
    d_query, d_key, d_value = map(restore, found, (problem.query, problem.key, problem.value))
    return Gradients(d_query, d_key, d_value, operands)


def _narrowed(problem: Problem, value: Narrowed, narrow_queries: bool) -> tuple[Problem, Descales]:
    key, query = rounding.narrow_in_one_pass(problem.key, seen.keys(problem, problem.key)), problem.query
    descales = Descales(None, _operand(problem, key.descale), _operand(problem, value.descale))
    if narrow_queries:
        queries, groups = seen.queries(problem), problem.num_key_heads
        query, descale = rounding.narrow(query, queries, rounding.largest_seen(query, queries, groups))
        descales = descales._replace(query=_operand(problem, descale))
    elif seen.can_hide_queries(problem):  # The kernel leaves out only those past the lengths.
        query = jnp.where(seen.queries(problem), query, 0)
    problem = problem.with_rules(
        descale=descales.key if descales.query is None else descales.key * descales.query
    )
    return dataclasses.replace(problem, query=query, key=key.values, value=value.values), descales


def _operand(problem: Problem, per_group: Array) -> Array:
    return rounding.as_operand(per_group, problem.num_heads)


def _padded(problem: Problem) -> Problem:
    query, key, value = map(pad_heads, (problem.query, problem.key, problem.value))
    return dataclasses.replace(problem, query=query, key=key, value=value)


def pad_heads(x: Array, multiple: int = 8) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)])
