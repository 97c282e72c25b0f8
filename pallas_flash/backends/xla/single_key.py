"""A call with one key. Nothing is left of its matmuls, and XLA fuses the rest, so it needs no kernel."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.core.config import Options
from pallas_flash.core.problem import Cotangents, Gradients, Problem, Result, Wanted
from pallas_flash.core.tile import ArrayTile


def suits(problem: Problem) -> bool:
    return problem.rules.band.num_keys == 1


def ignores_score(problem: Problem, cotangents: Cotangents, options: Options) -> bool:
    """Whether the key has all the weight, and nothing but the output is differentiated."""
    is_alone = suits(problem) and problem.rules.sinks is None and options.has_all_keys
    return is_alone and cotangents.log_sum_exp is None


def backward(problem: Problem, result: Result, d_output: Array, wanted: Wanted) -> Gradients:
    """Its weight is 1 whatever its score, so only its value has a gradient, and only dO has to be read."""
    rules, log_sum_exp = problem.rules, result.statistics.log_sum_exp[..., None]
    is_seen, tile = log_sum_exp != -jnp.inf, ArrayTile(log_sum_exp.ndim, 0, problem.num_queries, 0, 1)
    weights = rules.drop(jnp.where(jnp.isnan(log_sum_exp), log_sum_exp, is_seen), tile) * rules.output_factor
    terms = jnp.where(is_seen.swapaxes(-3, -2), weights.swapaxes(-3, -2) * d_output, 0)
    grouped = terms.reshape(*terms.shape[:-2], problem.num_key_heads, problem.group_size, -1)
    d_value = grouped.sum((-4, -2))[..., None, :, :].astype(problem.value.dtype)
    operands = tuple(jnp.zeros_like(jax.tree.leaves(rules.features)[index]) for index in wanted)
    return Gradients(jnp.zeros_like(problem.query), jnp.zeros_like(problem.key), d_value, operands)
