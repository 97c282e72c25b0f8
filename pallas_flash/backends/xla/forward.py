"""The forward pass in plain JAX: for each block of queries, an online softmax over the visible keys."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.xla.blocks import Blocks, for_each
from pallas_flash.backends.xla.configs import configure, heads_at_once, step_scores
from pallas_flash.backends.xla.parts import in_parts
from pallas_flash.core.checks import at_least_float32
from pallas_flash.core.config import Options, Target
from pallas_flash.core.features.scores import Scores
from pallas_flash.core.numerics import quantization
from pallas_flash.core.numerics.softmax import OnlineSoftmax, Running
from pallas_flash.core.problem import Problem, Result, Statistics, rounded_result, without_padding


class ArrayRows:
    """Values per row keep a last axis of size 1."""

    def max(self, tile: Array) -> Array:
        return tile.max(-1, keepdims=True)

    def sum(self, tile: Array) -> Array:
        return tile.sum(-1, keepdims=True)

    partial_sum = sum

    def spread(self, row_values: Array, like: Array) -> Array:
        return row_values


def forward(problem: Problem, options: Options) -> Result:
    config, target = configure(problem, options), options.target
    assert config.block_q is not None and config.block_kv is not None
    tile = config.block_q, config.block_kv
    heads = heads_at_once(problem, target, step_scores(problem.query.dtype), *tile)
    result = in_parts(lambda part, _: (_forward(part, tile, target), ()), problem, (), heads)[0]
    return rounded_result(problem, *result)


def _forward(problem: Problem, tile: tuple[int, int], target: Target) -> Result:
    dtype, descales = jnp.float32 if problem.keeps_remainder else problem.output_dtype, None
    if problem.rules.quantization is not None:
        problem, descales = _quantized(problem)
    blocks = Blocks.of(problem, *tile, target)
    queries = blocks.queries

    def write_block(countdown: Array, result: Result) -> Result:
        i = queries.num_blocks - 1 - countdown  # Last to first, so that a block overwrites the rows it owns.
        output, statistics = _attend(blocks, i, descales)

        def write(axis: int, whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part.astype(whole.dtype), queries.start(i), axis)

        rows = jax.tree.map(lambda whole, part: write(-1, whole, part[..., 0]), result.statistics, statistics)
        return Result(write(-3, result.output, output), rows)

    output = jnp.zeros(problem.output_shape, dtype)
    rows = jnp.zeros(problem.score_shape[:-1], at_least_float32(output.dtype))
    statistics = Statistics.declare(rows, problem.rules)
    output, statistics = for_each(queries.num_blocks, write_block, Result(output, statistics))
    return Result(output, without_padding(statistics, problem.rules))


def _quantized(problem: Problem) -> tuple[Problem, tuple[Array, Array]]:
    """The problem on rounded inputs, and the descales of its queries and keys as operands."""
    block_scales = quantization.settings_of(problem).block_scales
    query, key, value = (source.quantize(block_scales) for source in quantization.sources(problem))
    key_descales = jnp.repeat(jnp.moveaxis(key.token_descales(), -3, -1), problem.group_size, axis=-3)
    values = value.values.astype(jnp.float32) * value.token_descales()
    rounded = dataclasses.replace(problem, query=query.values, key=key.values, value=values)
    return rounded, (query.token_descales().swapaxes(-3, -2), key_descales)


def _attend(blocks: Blocks, i: Array, descales: tuple[Array, Array] | None) -> tuple[Array, Statistics]:
    problem, rules = blocks.problem, blocks.problem.rules
    boost = 0 if descales is None else quantization.WEIGHT_BITS
    softmax = OnlineSoftmax(ArrayRows(), rules.unbounded, boost=boost)
    query, matmuls = blocks.queries.take(problem.query, i), blocks.matmuls.for_weights(rules)

    def scores(j: Array) -> Scores:
        tile, products = blocks.tile(i, j), blocks.matmuls.between(query, blocks.keys.take(problem.key, j))
        if problem.group_size > 1 and not blocks.is_on_cpu:
            # Or XLA fuses the mask with the reshape of a group's rows, and then cannot with the softmax.
            products = lax.optimization_barrier(products)
        if descales is not None:
            products *= quantization.product_descale(*tile.read(descales), rules)
        return rules.for_softmax(products, tile, lambda scores: blocks.hide(scores, -jnp.inf, i, j))

    def weighted_sum(weights: Array, j: Array) -> Array:
        return matmuls.over_keys(weights, blocks.keys.take(problem.value, j))

    def visit(j: Array, state: tuple[Running, Array]) -> tuple[Running, Array]:
        before, output = state
        running, weights, rescale = softmax.update(before, scores(j))
        if rules.quantization is not None:
            weights = quantization.to_e4m3(weights).astype(weights.dtype)
            if rules.quantization.sums_rounded:
                running = running._replace(total=before.total * rescale + softmax.rows.sum(weights))
        return running, output * rescale.swapaxes(-3, -2) + weighted_sum(weights, j)

    if blocks.has_whole_rows and rules.quantization is None:
        # XLA knows a softmax that is divided before its matmul, and gives it one pass over the scores.
        running, weights = softmax.first(scores(jnp.int32(0)))
        normaliser, statistics = softmax.finish(running, rules)
        return weighted_sum(weights * normaliser, jnp.int32(0)), statistics
    rows = jnp.zeros((*problem.score_shape[:-2], blocks.queries.block, 1), at_least_float32(query.dtype))
    output = jnp.zeros((*query.shape[:-1], problem.value.shape[-1]), rows.dtype)
    start = Running(rows + jnp.finfo(rows.dtype).min, rows), output
    running, output = blocks.for_visible(0, i, visit, start)
    normaliser, statistics = softmax.finish(running, rules)
    return output * normaliser.swapaxes(-3, -2), statistics
