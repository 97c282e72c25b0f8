"""The online softmax: a row's weights, one block of keys at a time.

With m the largest score so far and l the sum of `exp(s - m)`, a new block raises m to m', and everything
accumulated before it is rescaled by `exp(m - m')`. The division by l waits until the end.
"""

import math
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.features.scores import Scores
from pallas_flash.core.problem import Rules, Statistics

LOG2E = math.log2(math.e)
LAZY_SLACK = 8.0  # The `slack` that kernels use: weights up to 256 still fit float16.
_ROUNDER = 1.5 * 2**23
_CUBIC = (0.69328293, 0.24221097, 0.05500893)  # The minimax fit to `2 ** x - 1` on [-1/2, 1/2].


class Rows(Protocol):
    """How a backend reduces and broadcasts along the keys of a tile."""

    def max(self, tile: Array) -> Array: ...

    def partial_sum(self, tile: Array) -> Array:
        """Sums as far as is cheap, leaving a narrow tile for `sum` to finish. Kernels take 16 bits too."""

    def sum(self, tile: Array) -> Array: ...

    def spread(self, row_values: Array, like: Array) -> Array: ...


class SummedRows:
    """For `OnlineSoftmax.finish` alone, where each row's sum is complete."""

    def sum(self, total: Array) -> Array:
        return total


class Running(NamedTuple):
    maximum: Array
    total: Array
    largest: Array | None = None  # The true maximum, where that is asked for and `maximum` may lag.

    @property
    def true_maximum(self) -> Array:
        return self.maximum if self.largest is None else self.largest


class OnlineSoftmax(NamedTuple):
    rows: Rows
    # Unbounded scores are subtracted from their maximum before they are scaled. Others take one fused
    # multiply-add, and keep their maximum in units of log2.
    unbounded: bool
    # The maximum is left where it is until it has grown by this many factors of two (FlashAttention-4),
    # so that most blocks rescale nothing. Weights then reach `2 ** slack` rather than 1, to the same result.
    slack: float = 0.0
    # The share of each block whose exponentials come from `polynomial_exp2` instead of the hardware.
    software_exp2: float = 0.0
    boost: int = 0  # Weights come out 2 to this power times as large, to the same result.

    def first(self, scores: Scores) -> tuple[Running, Array]:
        """Returns the state after a row's first block, and that block's weights."""
        # Starting from the lowest float rather than -inf keeps `-inf - -inf` out of rows that see nothing.
        maximum = jnp.maximum(self._row_max(scores), jnp.finfo(scores.values.dtype).min)
        weights = self._weights(scores, maximum)
        largest = maximum if scores.keeps_largest and self.slack else None
        return Running(maximum, self._partial_sum(weights, scores), largest), scores.drop(weights)

    def update(self, state: Running, scores: Scores) -> tuple[Running, Array, Array]:
        """Returns the new state, the block's weights, and the factor that rescales earlier blocks."""
        to_log2 = scores.factor * LOG2E if self.unbounded else 1.0
        maximum = jnp.maximum(state.true_maximum, self._row_max(scores))
        largest = None if state.largest is None else maximum
        if self.slack and (largest is not None or not scores.keeps_largest):
            maximum = jnp.where((maximum - state.maximum) * to_log2 <= self.slack, state.maximum, maximum)
        rescale = jnp.exp2((state.maximum - maximum) * to_log2)
        weights = self._weights(scores, maximum)
        total = state.total * self.rows.spread(rescale, state.total) + self._partial_sum(weights, scores)
        return Running(maximum, total, largest), scores.drop(weights), rescale

    def finish(self, state: Running, rules: Rules) -> tuple[Array, Statistics]:
        """Returns the factor that gives each row its output, and the statistics to save."""
        factor, sink, total = rules.factors[-1], rules.sinks, self.rows.sum(state.total)
        log_sum = jnp.log(total * 2.0**-self.boost)
        log_sum_exp = state.maximum * (factor if self.unbounded else 1 / LOG2E) + log_sum
        is_empty = total == 0
        if sink is not None:
            lead = jnp.where(is_empty, jnp.inf, sink - log_sum_exp)
            tail = jnp.log(1 + jnp.exp(-jnp.abs(lead)))
            total, log_sum = total * (1 + jnp.exp(lead)), log_sum + jnp.maximum(lead, 0) + tail
            log_sum_exp = jnp.maximum(log_sum_exp, sink) + tail
        apart = (
            (state.maximum * power_of_two(factor), jnp.where(is_empty, -jnp.inf, log_sum))
            if self.unbounded
            else ()
        )
        statistics = Statistics(log_sum_exp, *apart)
        if rules.keeps_largest:
            largest = state.true_maximum * (factor if self.unbounded else 1 / LOG2E)
            statistics = statistics._replace(largest=jnp.where(is_empty, -jnp.inf, largest))
        return jnp.where(is_empty, 0, 1 / total) * rules.output_factor, statistics

    def _partial_sum(self, weights: Array, scores: Scores) -> Array:
        if scores.weight_dtype is None:
            return self.rows.partial_sum(weights)
        return self.rows.partial_sum(weights.astype(scores.weight_dtype))

    def _row_max(self, scores: Scores) -> Array:
        maximum = self.rows.max(scores.values)
        return maximum if self.unbounded else maximum * (scores.factor * LOG2E)

    def _weights(self, scores: Scores, maximum: Array) -> Array:
        values, to_log2 = scores.values, scores.factor * LOG2E
        if self.unbounded:
            exponents = (values - self.rows.spread(maximum, values)) * to_log2
            return self._exp2(exponents + self.boost if self.boost else exponents)
        return self._exp2(values * to_log2 - self.rows.spread(maximum - self.boost, values))

    def _exp2(self, exponents: Array) -> Array:
        """The software's share is rounded up to 8 keys, the narrowest slice of a tile in registers."""
        split = 8 * math.ceil(exponents.shape[-1] * self.software_exp2 / 8)
        if split == 0:
            return jnp.exp2(exponents)
        if split >= exponents.shape[-1]:
            return polynomial_exp2(exponents)
        head = lax.slice(exponents, (0, 0), (len(exponents), split))
        tail = lax.slice(exponents, (0, split), exponents.shape)
        return jnp.concatenate([polynomial_exp2(head), jnp.exp2(tail)], axis=-1)


def rebase(maximum: Array, joint_maximum: Array, factor: Array | float, unbounded: bool) -> Array:
    """What rescales the sums of a part of a row to a larger maximum. `factor` is that of the scores."""
    return jnp.exp2((maximum - joint_maximum) * (factor * LOG2E if unbounded else 1.0))


def power_of_two(factor: Array | float) -> Array | float:
    """The part of a factor by which a multiplication is exact."""
    if isinstance(factor, float):
        return 2.0 ** (math.frexp(factor)[1] - 1)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(factor, jnp.int32) & 0x7F800000, jnp.float32)


def polynomial_exp2(x: Array) -> Array:
    """`2 ** x` in float32 from additions and multiplications, within a relative error of 1.1e-4."""
    x = jnp.maximum(x, -127.0)  # Whose power comes out as exactly zero.
    shifted = x + _ROUNDER  # The nearest integer now sits in the lowest bits.
    fraction = x - (shifted - _ROUNDER)
    power = 1.0 + fraction * (_CUBIC[0] + fraction * (_CUBIC[1] + fraction * _CUBIC[2]))
    exponent = lax.bitcast_convert_type(shifted, jnp.int32) << 23
    return lax.bitcast_convert_type(lax.bitcast_convert_type(power, jnp.int32) + exponent, jnp.float32)
