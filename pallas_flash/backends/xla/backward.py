"""The backward pass in plain JAX: for each block of keys, five matmuls per visible block of queries."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.xla import single_key
from pallas_flash.backends.xla.blocks import Blocks, for_each
from pallas_flash.backends.xla.configs import configure, heads_at_once, step_scores
from pallas_flash.backends.xla.parts import in_parts
from pallas_flash.core.checks import at_least_float32
from pallas_flash.core.config import Options
from pallas_flash.core.numerics import gradient
from pallas_flash.core.operands import Capture, is_capture
from pallas_flash.core.problem import Cotangents, Gradients, Problem, Result, Wanted
from pallas_flash.core.tile import ArrayTile


def backward(
    problem: Problem, result: Result, cotangents: Cotangents, options: Options, wanted: Wanted
) -> Gradients:
    if single_key.ignores_score(problem, cotangents, options):
        return single_key.backward(problem, result, cotangents.output, wanted)
    config, target = configure(problem, options), options.target
    assert config.backward_block_q is not None and config.backward_block_kv is not None
    tile = config.backward_block_q, config.backward_block_kv
    # Or else, in a call of one step, XLA would keep the forward pass's scores until now, in every layer.
    query, result, cotangents = lax.optimization_barrier((problem.query, result, cotangents))
    problem = dataclasses.replace(problem, query=query)

    def run(part: Problem, given: tuple[Result, Cotangents]) -> tuple[list[Array], tuple[Array, ...]]:
        *inputs, operands = _backward(Blocks.of(part, *tile, target), *given, wanted)
        return inputs, operands

    heads = heads_at_once(problem, target, step_scores(problem.query.dtype), *tile)
    (query, key, value), operands = in_parts(run, problem, (result, cotangents), heads, wanted)
    leaves = jax.tree.leaves(problem.rules.features)
    operands = tuple(d.astype(leaves[n].dtype) for d, n in zip(operands, wanted, strict=True))
    return Gradients(query, key, value, operands)


def _backward(blocks: Blocks, result: Result, cotangents: Cotangents, wanted: Wanted) -> Gradients:
    """The operands' gradients stay wide."""
    problem, matmuls = blocks.problem, blocks.matmuls
    terms = jax.tree.map(lambda rows: rows[..., None], gradient.row_terms(problem, result, cotangents))
    rules, dtype = problem.rules, at_least_float32(problem.query.dtype)
    leaves = jax.tree.leaves(rules.features, is_leaf=is_capture)
    targets = [leaves[index] for index in wanted]
    # The scale goes ahead of the matmuls, whose terms might underflow without it. But float16 has too little
    # range for the scaled dS, and its terms cannot underflow.
    early, late = (1.0, rules.scale) if matmuls.dtype == jnp.float16 else (rules.scale, 1.0)

    def visit_keys(j: Array, total: Gradients) -> Gradients:
        key, value = blocks.keys.take(problem.key, j), blocks.keys.take(problem.value, j)

        def visit(i: Array, sums: Gradients) -> Gradients:
            query, d_output = blocks.queries.take(problem.query, i), blocks.queries.take(cotangents.output, i)
            tile = blocks.tile(i, j)
            log2_sum, delta, maximum = tile.read(terms)
            products, hide = matmuls.between(query, key), lambda arrays: blocks.hide(arrays, 0.0, i, j)
            recomputed = gradient.recompute(rules, products, tile, hide, log2_sum, maximum, wanted)
            weights, d_products, d_operands = recomputed.gradient(matmuls.between(d_output, value), delta)
            d_products *= early
            return Gradients(
                blocks.queries.add(sums.query, matmuls.over_keys(d_products, key), i),
                sums.key + matmuls.over_queries(d_products, query, problem.num_key_heads),
                sums.value + matmuls.over_queries(weights, d_output, problem.num_key_heads),
                tuple(map(functools.partial(_add_on_tile, tile), targets, sums.operands, d_operands)),
            )

        start = total._replace(key=jnp.zeros_like(key, dtype), value=jnp.zeros_like(value, dtype))
        sums = blocks.for_visible(1, j, visit, start)
        return sums._replace(
            key=blocks.keys.add(total.key, sums.key * late, j),
            value=blocks.keys.add(total.value, sums.value * rules.output_factor, j),
        )

    operands = tuple(jnp.zeros(array.shape, dtype) for array in jax.tree.leaves(targets))
    d_query = jnp.zeros(problem.query.shape, dtype)
    zeros = Gradients(d_query, jnp.zeros_like(problem.key), jnp.zeros_like(problem.value), operands)
    total = for_each(blocks.keys.num_blocks, visit_keys, zeros)
    return total._replace(query=(total.query * late).astype(problem.query.dtype))


def _add_on_tile(tile: ArrayTile, target: Array | Capture, total: Array, part: Array) -> Array:
    if is_capture(target):
        return total + part
    return lax.dynamic_update_slice(total, tile.read(total) + part, tile.origin(total))
