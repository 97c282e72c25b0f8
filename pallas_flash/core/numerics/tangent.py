"""Forward mode on one tile, apart from its matmuls.

With P the weights and Ṡ the tangent of the scores, `r = rowsum(P Ṡ)` is the tangent of the log-sum-exp, and
`Ȯ = (P Ṡ) V + P V̇ - r O`. P is recomputed from the saved statistics, and O is the saved output.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.core.features.scores import Scores
from pallas_flash.core.numerics.gradient import RowTerms, recomputed_weights, sink_weights, softmax_terms
from pallas_flash.core.numerics.softmax import Rows, power_of_two
from pallas_flash.core.operands import is_capture, with_leaves
from pallas_flash.core.problem import Problem, Result, Rules, Tangents
from pallas_flash.core.tile import Tile

SMALLEST_DESCALE = 2.0**-126
_FLOAT16_BITS = 14  # A row's largest magnitude is kept between 2 to this power and twice that.


def row_terms(problem: Problem, result: Result, tangents: Tangents) -> RowTerms:
    """Their `delta` is the share of the sinks in r, if they have a tangent."""
    terms = softmax_terms(problem, result)
    if tangents.sinks is None:
        return terms
    return terms._replace(delta=sink_weights(problem, result) * tangents.sinks[..., 0])


def on_tile(
    rules: Rules,
    products: Array,
    t_products: Callable[[], Array] | None,
    t_operands: Mapping[int, Any],
    tile: Tile,
    terms: RowTerms,
) -> tuple[Array, Array | None]:
    """P and P Ṡ, before masks and dropout. `t_products` is called as late as can be."""
    scores = rules.scores(products, tile)
    weights = recomputed_weights(rules, scores, terms.log2_sum, terms.maximum)
    captures = {index: x for index, x in t_operands.items() if is_capture(x)}
    parts = [rules.along_captures(products, tile, captures)] if captures else []
    # One input at a time: Mosaic GPU cannot lower the sum that JAX makes of two tangents.
    rules = dataclasses.replace(rules, features=tile.read(rules.features))
    parts += [_along_operand(rules, products, tile, n, x) for n, x in t_operands.items() if n not in captures]
    if t_products is not None:
        parts.append(jax.jvp(lambda x: rules.scores(x, tile).multiplied(), (products,), (t_products(),))[1])
    return weights, weights * functools.reduce(jnp.add, parts) if parts else None


def _along_operand(rules: Rules, products: Array, tile: Tile, index: int, tangent: Array) -> Array:
    """The features' operands have been read."""
    factors = rules.factors

    def scores(operand: Array) -> Array:
        values = products
        for number, feature in enumerate(with_leaves(rules.features, {index: operand})):
            if any(leaf is operand for leaf in jax.tree.leaves(feature)):
                values = feature.trained(Scores(values, factors[number]), tile, factors[number + 1])
            else:
                values = feature.apply(Scores(values, factors[number]), tile)
        return Scores(values, factors[-1]).multiplied()

    return jax.jvp(scores, (jax.tree.leaves(rules.features)[index],), (tile.read(tangent),))[1]


def fit_float16(tiles: Sequence[Array], descale: Array, rows: Rows) -> tuple[list[Array], Array]:
    """Divides each row by its descale, which grows as needed. Unlike P, a tangent may have any size."""
    largest = rows.max(functools.reduce(jnp.maximum, map(jnp.abs, tiles)))
    descale = jnp.maximum(descale, power_of_two(largest) * 2.0**-_FLOAT16_BITS)
    return [x * rows.spread(1 / descale, x) for x in tiles], descale
