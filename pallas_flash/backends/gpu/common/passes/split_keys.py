"""A forward pass with too few tiles to fill the GPU. Each walks its keys in parts, which XLA then joins."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.scheduler import count_parts
from pallas_flash.core.numerics.softmax import OnlineSoftmax, Running, SummedRows, power_of_two, rebase
from pallas_flash.core.problem import Problem, Result, Rules

_OVERHEAD = 640  # In keys.


def parts_for(problem: Problem, block_q: int, heads_per_job: int, at_once: int) -> int:
    jobs = problem.total_heads // heads_per_job * pl.cdiv(problem.num_queries, block_q)
    keys = problem.rules.band.typical_keys
    return count_parts(jobs, at_once, keys, keys // _OVERHEAD, _OVERHEAD)


def pause(softmax: OnlineSoftmax, running: Running, rules: Rules, is_idle: Array) -> tuple[Array, Running]:
    """In place of `softmax.finish`. The maximum takes the descale that a tile of float32 queries has."""
    total = softmax.rows.sum(running.total) * jnp.where(is_idle, 0.0, 1.0)

    def descaled(maximum: Array) -> Array:
        if not rules.unbounded:
            return maximum
        return jnp.maximum(maximum * power_of_two(rules.factors[-1]), jnp.finfo(jnp.float32).min)

    paused = Running(
        descaled(running.maximum), total, descaled(running.true_maximum) if rules.keeps_largest else None
    )
    return (total != 0).astype(jnp.float32), paused


def declare(rows: Any, rules: Rules) -> Running:
    """What `pause` gives, each like `rows`."""
    return Running(rows, rows, rows if rules.keeps_largest else None)


def join(problem: Problem, outputs: Array, paused: Running, parts: int) -> Result:
    """From `[sequences, T, N × parts, Hv]` and `[sequences × N × parts, padded T]`."""
    rules, (*heads, num_queries, _) = problem.rules, problem.score_shape
    maxima, totals, largest = jax.tree.map(
        lambda x: x[:, :num_queries].reshape(*heads, parts, num_queries).mT, paused
    )
    factor: Any = rules.factors[-1]
    rest = dataclasses.replace(rules, features=(), descale=None, given_scale=factor / power_of_two(factor))
    maximum = maxima.max(-1, keepdims=True)
    weights = rebase(maxima, maximum, rest.scale, rules.unbounded)
    largest = None if largest is None else jnp.where(totals == 0, -jnp.inf, largest).max(-1, keepdims=True)
    running = Running(maximum, (weights * totals).sum(-1, keepdims=True), largest)
    normaliser, statistics = OnlineSoftmax(SummedRows(), rules.unbounded).finish(running, rest)  # type: ignore[arg-type]
    by_token = (weights * normaliser).reshape(len(outputs), -1, num_queries, parts, 1).swapaxes(1, 2)
    output = (outputs.reshape(*by_token.shape[:-1], -1) * by_token).sum(-2)
    return Result(output, jax.tree.map(lambda x: x[..., 0], statistics))
