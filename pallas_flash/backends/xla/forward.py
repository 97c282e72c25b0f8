"""The forward pass in plain JAX: for each block of queries, an online softmax over the visible keys."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.xla.blocks import Blocks, for_each, for_visible, wide
from pallas_flash.backends.xla.configs import configure
from pallas_flash.core import quantization
from pallas_flash.core.config import Options
from pallas_flash.core.problem import Problem, Result, Statistics, without_padding
from pallas_flash.core.scores import Scores
from pallas_flash.core.softmax import OnlineSoftmax, Running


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
    config, dtype, units = configure(problem, options), problem.output_dtype, None
    if problem.rules.quantization is not None:
        problem, units = _quantized(problem)
    blocks = Blocks.of(problem, config.block_q, config.block_kv)
    queries = blocks.queries

    def write_block(countdown: Array, result: Result) -> Result:
        i = queries.num_blocks - 1 - countdown  # Last to first, so that a block overwrites the rows it owns.
        output, statistics = _attend(blocks, i, units)

        def write(axis: int, whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part.astype(whole.dtype), queries.start(i), axis)

        statistics = jax.tree.map(
            lambda whole, part: write(-1, whole, part[..., 0]), result.statistics, statistics
        )
        return Result(write(-3, result.output, output), statistics)

    output = jnp.zeros((*problem.query.shape[:-1], problem.value.shape[-1]), dtype)
    rows = jnp.zeros(problem.score_shape[:-1], wide(output.dtype))
    statistics = Statistics(rows, rows, rows) if problem.rules.unbounded else Statistics(rows)
    output, statistics = for_each(queries.num_blocks, write_block, Result(output, statistics))
    return Result(output, without_padding(statistics, problem.rules))


def _quantized(problem: Problem) -> tuple[Problem, tuple[Array, Array]]:
    """The problem on rounded inputs, and the units of its queries and keys as operands."""
    block_scales = quantization.settings_of(problem).block_scales
    query, key, value = (source.quantize(block_scales) for source in quantization.sources(problem))
    key_units = jnp.repeat(jnp.moveaxis(key.token_units(), -3, -1), problem.group_size, axis=-3)
    values = value.values.astype(jnp.float32) * value.token_units()
    rounded = dataclasses.replace(problem, query=query.values, key=key.values, value=values)
    return rounded, (query.token_units().swapaxes(-3, -2), key_units)


def _attend(blocks: Blocks, i: Array, units: tuple[Array, Array] | None) -> tuple[Array, Statistics]:
    problem, rules = blocks.problem, blocks.problem.rules
    softmax = OnlineSoftmax(
        ArrayRows(), rules.unbounded, boost=0 if units is None else quantization.WEIGHT_BITS
    )
    query = blocks.queries.take(problem.query, i)

    def visit(j: Array, state: tuple[Running, Array]) -> tuple[Running, Array]:
        before, output = state
        tile, products = blocks.tile(i, j), blocks.between(query, blocks.keys.take(problem.key, j))
        if units is not None:
            products *= quantization.product_unit(*tile.read(units), rules)
        values, factor = rules.scores(products, tile)
        running, weights, shrink = softmax.update(before, Scores(blocks.hide(values, -jnp.inf, i, j), factor))
        if rules.quantization is not None:
            weights = quantization.to_e4m3(weights).astype(weights.dtype)
            if rules.quantization.sums_rounded:
                running = running._replace(total=before.total * shrink + softmax.rows.sum(weights))
        mixed = blocks.over_keys(rules.drop(weights, tile), blocks.keys.take(problem.value, j))
        return running, output * shrink.swapaxes(-3, -2) + mixed

    rows = jnp.zeros((*problem.score_shape[:-2], blocks.queries.block, 1), query.dtype)
    output = jnp.zeros((*query.shape[:-1], problem.value.shape[-1]), query.dtype)
    running, output = for_visible(
        blocks.verdicts[i], visit, (Running(rows + jnp.finfo(rows.dtype).min, rows), output)
    )
    normaliser, statistics = softmax.finish(running, rules.factors[-1], rules.sinks)
    return output * (normaliser * rules.dropout_gain).swapaxes(-3, -2), statistics
