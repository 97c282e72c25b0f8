"""Forward mode: the tangent of the output, in five matmuls a step. The fused backends share these kernels.

The output itself comes from the forward pass, so `jax.linearize` and `jax.grad` can still part the two.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.common import inputs
from pallas_flash.backends.gpu.common.float32 import rounding
from pallas_flash.backends.gpu.common.fused import kernel_target
from pallas_flash.backends.gpu.common.limits import config_of, pick
from pallas_flash.backends.gpu.common.user_functions import captures
from pallas_flash.backends.gpu.tangent import ampere, hopper
from pallas_flash.backends.gpu.tangent.kernel import Gains, Given
from pallas_flash.core import seen
from pallas_flash.core.config import LARGEST_HEAD, Config, Options, Target
from pallas_flash.core.numerics import tangent as numerics
from pallas_flash.core.problem import Problem, Result, Tangents, Wanted


def refusal(problem: Problem, varied: Wanted) -> str | None:
    """For a call that a fused backend takes. `varied` are the operands that have tangents."""
    if problem.rules.quantization is not None:
        return "its kernels take no FP8"
    if (head_size := max(problem.head_sizes)) > LARGEST_HEAD:
        return f"its kernels take head sizes up to {LARGEST_HEAD}, and the head size is {head_size}"
    return captures.tangent_refusal(problem.rules, varied)


def choices(problem: Problem, backend: str, target: Target) -> list[Config]:
    """The tiles that `tune` may try, the built-in ones first."""
    prepared = jax.eval_shape(lambda problem: inputs.prepare(problem)[0], problem)
    return [*map(config_of, _family(backend).choices(prepared, target))]


def _family(backend: str) -> Any:
    return hopper if backend == "hopper" else ampere


def tangent(
    problem: Problem, result: Result, tangents: Tangents, options: Options, backend: str
) -> tuple[Array, Array]:
    """Those of the output and of the log-sum-exp. The config is empty, or one of the `choices`."""
    prepared, descales = inputs.prepare(problem)
    query, key, value = jax.tree.map(inputs.pad_heads, tangents[:3])
    tangents, gains = tangents._replace(query=query, key=key, value=value), Gains()
    if descales is not None:
        tangents, gains = _narrowed(prepared, tangents, descales)
        prepared = prepared.with_rules(value_scale=descales.value)
    terms = numerics.row_terms(prepared, result, tangents)
    output = jax.tree.map(inputs.pad_heads, (result.output, result.statistics.remainder))
    family, target = _family(backend), kernel_target(options)
    tiles = pick(family.choices(prepared, target), options.config)
    t_output, sums = family.tangent(Given(prepared, tangents, gains, terms, output), tiles, target)
    return inputs.restore(t_output, result.output), sums if terms.delta is None else sums + terms.delta


def _narrowed(problem: Problem, tangents: Tangents, descales: inputs.Descales) -> tuple[Tangents, Gains]:
    """`Q̇ Kᵀ` and `Q K̇ᵀ` share a sum. So Q̇ and K̇ take the descales of Q and K, times one that is common."""
    groups = problem.num_key_heads

    def relative(x: Array | None, descale: Array | None, is_seen: Array) -> list[tuple[Array, Array]]:
        if x is None or descale is None:
            return []
        per_group = descale[..., :: problem.group_size, 0, 0]
        return [(x / rounding.by_token(per_group, x.shape[-2]), is_seen)]

    def narrow(arrays: list[tuple[Array, Array]]) -> tuple[list[Array], Array | None]:
        if not arrays:
            return [], None
        largest = jnp.stack([rounding.largest_seen(*x, groups) for x in arrays]).max(0)
        narrowed = [rounding.narrow(*x, largest) for x in arrays]
        return [x.values for x in narrowed], rounding.as_operand(narrowed[0].descale, problem.num_heads)

    keys = seen.keys(problem, problem.key)
    factors, products = narrow(
        relative(tangents.query, descales.query, seen.queries(problem))
        + relative(tangents.key, descales.key, keys)
    )
    values, weights = narrow(relative(tangents.value, descales.value, keys))
    remaining = iter(factors + values)
    query, key, value = (None if x is None else next(remaining) for x in tangents[:3])
    return tangents._replace(query=query, key=key, value=value), Gains(products, weights)
