"""The three kinds of matmul in a step.

Each takes the queries of a group's heads as the rows of one matrix, head after head. Left to itself, XLA
orders them token after token, and then transposes the scores.
"""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.checks import at_least_float32
from pallas_flash.core.config import Target
from pallas_flash.core.features.scores import Bias
from pallas_flash.core.problem import Rules


@dataclasses.dataclass(frozen=True)
class Matmuls:
    dtype: Any  # Of the operands. Results are wide.
    precision: Any

    @classmethod
    def of(cls, dtype: Any, precision: Any, target: Target) -> Self:
        """An accelerator multiplies 16-bit inputs as they are, and rounds weights to match, as kernels do."""
        precision = precision or lax.Precision.DEFAULT
        is_narrow = dtype.itemsize == 2 and target.platform != "cpu" and precision == lax.Precision.DEFAULT
        return cls(dtype if is_narrow else at_least_float32(dtype), precision)

    def for_weights(self, rules: Rules) -> Self:
        """Wide, if the backward pass is to be precise, or a slope, scale or table may be trained.

        Such a gradient sums terms that nearly cancel along each row, so it magnifies the output's error.
        """
        operands = jax.tree.leaves([feature for feature in rules.features if not isinstance(feature, Bias)])
        may_be_trained = any(jnp.issubdtype(x.dtype, jnp.floating) for x in operands)
        if (
            rules.precise and jnp.dtype(self.dtype).itemsize == 2
        ):  # A GPU's default would still round them to 10 bits.
            return dataclasses.replace(self, dtype=jnp.dtype(jnp.float32), precision=lax.Precision.HIGHEST)
        return dataclasses.replace(self, dtype=at_least_float32(self.dtype)) if may_be_trained else self

    def between(self, queries: Array, keys: Array) -> Array:
        """`[..., t, N, H]` with `[..., s, K, H]` to `[..., N, t, s]`."""
        rows = _regroup(queries.swapaxes(-3, -2), keys.shape[-2])
        return _regroup(self.multiply("...kmh,...skh->...kms", rows, keys), queries.shape[-2])

    def over_keys(self, weights: Array, keys: Array) -> Array:
        """`[..., N, t, s]` with `[..., s, K, H]` to `[..., t, N, H]`."""
        summed = self.multiply("...kms,...skh->...kmh", _regroup(weights, keys.shape[-2]), keys)
        return _regroup(summed, weights.shape[-3]).swapaxes(-3, -2)

    def over_queries(self, weights: Array, queries: Array, key_heads: int) -> Array:
        """`[..., N, t, s]` with `[..., t, N, H]` to `[..., s, K, H]`."""
        rows = _regroup(queries.swapaxes(-3, -2), key_heads)
        return self.multiply("...kms,...kmh->...skh", _regroup(weights, key_heads), rows)

    def multiply(self, subscripts: str, a: Array, b: Array) -> Array:
        a, b, wide = a.astype(self.dtype), b.astype(self.dtype), at_least_float32(self.dtype)
        return jnp.einsum(subscripts, a, b, precision=self.precision, preferred_element_type=wide)


class DifferentiatedMatmuls(Matmuls):
    """For code that JAX differentiates, where each matmul's derivatives are several more of them.

    In bfloat16 their results are bfloat16 too, which halves the traffic. Float16 lacks the range for that.
    """

    @classmethod
    def of(cls, dtype: Any, precision: Any, target: Target) -> Self:
        dtype = jnp.dtype(jnp.float32) if dtype == jnp.float16 else dtype
        return super().of(dtype, precision, target)

    def multiply(self, subscripts: str, a: Array, b: Array) -> Array:
        plain = super().multiply
        if self.dtype != jnp.bfloat16:
            return plain(subscripts, a, b)
        narrow = functools.partial(jnp.einsum, subscripts, precision=self.precision)
        product = jax.custom_jvp(functools.partial(plain, subscripts))
        product.defjvps(
            lambda tangent, result, a, b: narrow(tangent, b).astype(result.dtype),
            lambda tangent, result, a, b: narrow(a, tangent).astype(result.dtype),
        )
        return product(a.astype(self.dtype), b.astype(self.dtype))


def _regroup(matrices: Array, count: int) -> Array:
    """The same rows, as `count` matrices."""
    *batch, heads, rows, columns = matrices.shape
    return matrices.reshape(*batch, count, heads * rows // count, columns)
