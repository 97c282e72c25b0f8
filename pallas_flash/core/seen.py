"""Which tokens take part in a call. The others may hold anything, so they must not set a scale."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core import plan
from pallas_flash.core.features.functions import functions_in
from pallas_flash.core.features.masks import EMPTY
from pallas_flash.core.features.scores import Bias
from pallas_flash.core.problem import Problem
from pallas_flash.core.tile import Index

_STRIPS = 16  # Masks are judged together on this many strips of the other axis, which keeps memory linear.
# A key is taken for padding if its bias is always this far below the best key's, and it is outsized as well.
# Other keys are left alone, since a row whose bias hides every key does see them.
_HIDING_BIAS, _OUTSIZED = 9e3, 2.0**15


def queries(problem: Problem) -> Array:
    """Those that may see a key, as booleans that broadcast to `[*batch, T, N, 1]`."""
    seen = _within(problem.query, *problem.rules.band.query_span(0, problem.num_keys))
    if not problem.rules.masks:
        return seen
    verdicts = plan.survey(problem, 1, -(-problem.num_keys // _STRIPS))
    return seen & (verdicts != EMPTY).any(-1).mT[..., None]


def can_hide_queries(problem: Problem) -> bool:
    """Whether a query within its length may see no key while its neighbour does."""
    band, masks = problem.rules.band, problem.rules.masks
    by_mask = (
        functions_in(masks) or problem.rules.cell or any(x.shape[-2] > 1 for x in jax.tree.leaves(masks))
    )
    return bool(by_mask) or (band.has_edge and (band.offset is not None or bool(masks)))


def keys(problem: Problem, tokens: Array) -> Array:
    """Those of `tokens`, the keys or the values, that a query may see. Broadcasts to `[*batch, S, K, 1]`."""

    def by_group(operand: Array) -> Array:
        *batch, heads, _, length = operand.shape
        return operand.reshape(*batch, min(heads, problem.num_key_heads), -1, length).any(-2).mT[..., None]

    seen = in_band(problem)
    if problem.rules.masks:
        seen &= by_group(plan.survey(problem, -(-problem.num_queries // _STRIPS), 1) != EMPTY)
    for bias in (feature.values for feature in problem.rules.features if isinstance(feature, Bias)):
        best = bias.astype(jnp.float32).max(-2, keepdims=True)
        is_likely = ~(best.max(-1, keepdims=True) - best >= _HIDING_BIAS)
        seen &= by_group(is_likely) | (jnp.abs(tokens).max(-1, keepdims=True) < _OUTSIZED)
    return seen


def in_band(problem: Problem) -> Array:
    """The keys that the lengths, the window and `is_causal` leave to some query."""
    return _within(problem.key, *problem.rules.band.key_span(0, problem.num_queries))


def _within(tokens: Array, start: Index, stop: Index) -> Array:
    shape = (*[1] * (tokens.ndim - 3), tokens.shape[-3], 1, 1)
    positions = lax.broadcasted_iota(jnp.int32, shape, tokens.ndim - 3)
    return (start <= positions) & (positions < stop)
