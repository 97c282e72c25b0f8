"""The backward pass of one tile, apart from its matmuls.

With P the weights, O the output and dO its cotangent, `dV = Pᵀ dO`, `dP = dO Vᵀ` and `dS = P (dP - delta)`,
where `delta = rowsum(O dO)` less the cotangent of the log-sum-exp. P is recomputed from the saved statistics.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.features.scores import Scores
from pallas_flash.core.numerics.softmax import LOG2E, Rows, power_of_two
from pallas_flash.core.operands import sum_to_shape, with_leaves
from pallas_flash.core.problem import Cotangents, Problem, Result, Rules, Wanted, unrounded
from pallas_flash.core.tile import Tile

type Hide = Callable[[Any], Any]  # Zeroes the masked places of arrays on a tile.
type PullBack = Callable[[Array], tuple[Array, tuple[Array, ...]]]  # To the products and wanted operands.


class RowTerms(NamedTuple):
    """For each query, `[*batch, N, T]`. A row that sees nothing has an infinite `log2_sum` and no `delta`."""

    log2_sum: Array
    delta: Any
    maximum: Array | None


def softmax_terms(problem: Problem, result: Result) -> RowTerms:
    """Without `delta`."""
    statistics = result.statistics
    log_sum = statistics.log_sum_exp if statistics.log_sum is None else statistics.log_sum
    is_empty, maximum = log_sum == -jnp.inf, statistics.maximum
    if maximum is not None:
        descale = jnp.asarray(power_of_two(problem.rules.factors[-1]), maximum.dtype)
        maximum /= descale[..., 0] if descale.ndim else descale
    return RowTerms(jnp.where(is_empty, jnp.inf, log_sum * LOG2E), None, maximum)


def row_terms(problem: Problem, result: Result, cotangents: Cotangents) -> RowTerms:
    return softmax_terms(problem, result)._replace(delta=_delta(result, cotangents))


def without_output(terms: RowTerms, result: Result, cotangents: Cotangents) -> RowTerms:
    """Leaves the output's share of delta to `Recomputed.delta`. What remains, if any, is the residual's."""
    if cotangents.log_sum_exp is None:
        return terms._replace(delta=None)
    is_empty = result.statistics.log_sum_exp == -jnp.inf
    return terms._replace(delta=jnp.where(is_empty, 0, -cotangents.log_sum_exp))


def sink_weights(problem: Problem, result: Result) -> Array:
    sinks, log_sum_exp = problem.rules.sinks, result.statistics.log_sum_exp
    assert sinks is not None
    return jnp.exp(jnp.where(log_sum_exp == -jnp.inf, -jnp.inf, sinks[..., 0] - log_sum_exp))


def sink_gradient(problem: Problem, result: Result, cotangents: Cotangents) -> Array:
    """A sink is a key whose value is zero, so `dS = -P delta`."""
    d_scores = -sink_weights(problem, result) * _delta(result, cotangents)
    return sum_to_shape(d_scores[..., None], jnp.shape(problem.rules.sinks))  # type: ignore[arg-type]


class TileGradient(NamedTuple):
    weights: Array  # After dropout, but without its gain.
    d_products: Array  # Without `Rules.scale`.
    d_operands: tuple[Array, ...]


class Recomputed(NamedTuple):
    """The part of a tile's gradient that does not need dP, and so can overlap dP's matmul."""

    rules: Rules
    tile: Tile
    hide: Hide
    weights: Array
    through_features: PullBack

    def delta(self, d_weights: Array, rows: Rows) -> Array:
        """`rowsum(P dP)`, for a tile with all the keys. It equals `rowsum(O dO)` before O is rounded."""
        dropout = self.tile.read(self.rules.dropout)
        if dropout is not None:
            d_weights = jnp.where(dropout.keeps(), d_weights * dropout.gain, 0)
        weights, products = self.hide((self.weights, self.weights * d_weights))
        delta = rows.sum(rows.partial_sum(products))
        if self.rules.sinks is None:  # The weights would then sum to 1, but for the log-sum-exp's rounding.
            total = rows.sum(rows.partial_sum(weights))
            delta = jnp.where(total == 0, 0, delta / total)
        return rows.spread(delta, d_weights)

    def through_softmax(self, d_weights: Array, delta: Array) -> tuple[Array, Array]:
        """The weights after dropout, and the cotangent of the last feature's scores. Neither is masked."""
        weights, dropout = self.weights, self.tile.read(self.rules.dropout)
        if dropout is None:
            return weights, weights * (d_weights - delta)
        weights = jnp.where(dropout.keeps(), weights, 0)
        return weights, weights * (d_weights * dropout.gain) - self.weights * delta

    def gradient(self, d_weights: Array, delta: Array) -> TileGradient:
        """The mask comes last, so nothing that a feature makes of a hidden score survives."""
        weights, d_scores = self.through_softmax(d_weights, delta)
        d_products, d_operands = self.through_features(d_scores)
        return TileGradient(*self.hide((weights, d_products)), d_operands)  # type: ignore[call-arg]


def recompute(
    rules: Rules, products: Array, tile: Tile, hide: Hide, log2_sum: Array, maximum: Any, wanted: Wanted = ()
) -> Recomputed:
    """Recomputes a tile's weights from its products of queries and keys."""
    # An operand's gradient sums over scores, where a NaN in a hidden one's value or slope would spread.
    guard = hide if wanted else lambda x: x
    scores, through_features = _differentiate_features(rules, products, tile, wanted, guard)
    return Recomputed(
        rules, tile, hide, recomputed_weights(rules, scores, log2_sum, maximum), through_features
    )


def recomputed_weights(rules: Rules, scores: Scores, log2_sum: Array, maximum: Any) -> Array:
    values, factor = scores.values, scores.factor
    exponents = (values if maximum is None else values - maximum) * (factor * LOG2E) - log2_sum
    if rules.quantization is not None:  # FP8 matmuls sum with fewer bits, which shows in very large scores.
        exponents = jnp.minimum(exponents, 0)
    return jnp.exp2(exponents)


def _differentiate_features(
    rules: Rules, values: Array, tile: Tile, wanted: Wanted, guard: Hide
) -> tuple[Scores, PullBack]:
    """`guard` is applied to all that passes from one feature to the next, in either direction."""
    if not rules.features:
        return rules.scores(values, tile), lambda d_scores: (d_scores, ())
    on_tile, factors, vjps = tile.read(rules.features), rules.factors, list[PullBack]()
    operands = tuple(jax.tree.leaves(on_tile)[index].astype(values.dtype) for index in wanted)

    def apply(number: int, values: Array, operands: tuple[Array, ...]) -> Array:
        feature = with_leaves(on_tile, dict(zip(wanted, operands, strict=True)))[number]
        scores = Scores(values, factors[number])
        return feature.trained(scores, tile, factors[number + 1]) if wanted else feature.apply(scores, tile)

    for number in range(len(on_tile)):
        values, vjp = jax.vjp(functools.partial(apply, number), guard(values) if vjps else values, operands)
        vjps.append(vjp)

    def pull_back(d_values: Array) -> tuple[Array, tuple[Array, ...]]:
        d_values, totals = vjps[-1](guard(d_values))
        for vjp in reversed(vjps[:-1]):
            d_values, d_operands = vjp(guard(d_values))
            totals = jax.tree.map(jnp.add, totals, d_operands)
        return d_values * (factors[-1] / factors[0]), tuple(d * factors[-1] for d in totals)

    return Scores(values, factors[-1]), pull_back


def _delta(result: Result, cotangents: Cotangents) -> Array:
    dtype = result.statistics.log_sum_exp.dtype
    delta = (unrounded(result) * cotangents.output.astype(dtype)).sum(-1)
    # Without the barrier, XLA fuses this sum into whatever uses it, where it runs six times slower.
    delta = lax.optimization_barrier(delta).mT
    delta = delta if cotangents.log_sum_exp is None else delta - cotangents.log_sum_exp
    return jnp.where(result.statistics.log_sum_exp == -jnp.inf, 0, delta)
