"""Attention over a cache in plain JAX. It gathers one block of keys at a time from their pages."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.xla.configs import cache_tile
from pallas_flash.backends.xla.forward import ArrayRows
from pallas_flash.backends.xla.matmuls import Matmuls
from pallas_flash.core.checks import at_least_float32
from pallas_flash.core.config import Target
from pallas_flash.core.numerics.softmax import OnlineSoftmax, Running
from pallas_flash.core.pages import Attended, CachedProblem, Pages, Side
from pallas_flash.core.tile import ArrayTile

type _Rows = tuple[Array, Array]  # The output, `[B, T, N, Hv]`, and the log-sum-exp, `[B, T, N]`.

_PACKED_BLOCK = 256  # Queries. A sequence with fewer pays for this many.


def attend_to_cache(problem: CachedProblem, target: Target) -> Attended:
    problem = dataclasses.replace(problem, pages=problem.pages.with_table(), rules=problem.placed_rules)
    output, log_sum_exp = (_attend_padded if problem.query_starts is None else _attend_packed)(
        problem, target
    )
    return Attended(output, log_sum_exp.mT if problem.returns_residual else None)


def _attend_padded(problem: CachedProblem, target: Target) -> _Rows:
    # XLA orders a matmul's sums by its shape, so bits stay the same only if each sequence has its own.
    if not problem.batch_invariant:
        return _attend(problem, target)
    sequences = jnp.arange(len(problem.query), dtype=jnp.int32)
    rows = lax.map(lambda sequence: _attend(problem.only(sequence), target), sequences)
    return jax.tree.map(lambda x: x[:, 0], rows)


def _attend_packed(problem: CachedProblem, target: Target) -> _Rows:
    """Sequences with one row go together. The others go one block of queries after another."""
    assert problem.query_starts is not None
    query, starts, counts = problem.query, problem.query_starts[:-1], jnp.diff(problem.query_starts)
    num_tokens, is_single = query.shape[1], counts == 1
    band = problem.rules.band
    only_singles = jnp.where(is_single[:, None, None, None], band.query_lengths, 0)  # type: ignore[arg-type]
    rules = dataclasses.replace(problem.rules, band=dataclasses.replace(band, query_lengths=only_singles))
    firsts = query[0].at[starts].get(mode="clip")[:, None]
    singles = _attend_padded(dataclasses.replace(problem, query=firsts, rules=rules), target)

    def put(whole: Array, part: Array, rows: Array, is_kept: Array) -> Array:
        return whole.at[0, jnp.where(is_kept, rows, num_tokens)].set(part, mode="drop")

    nothing = lambda x: jnp.zeros((1, num_tokens, *x.shape[2:]), x.dtype)
    results = jax.tree.map(lambda x: put(nothing(x), x[:, 0], starts, is_single), singles)
    block_q, block_kv = cache_tile(dataclasses.replace(problem, query=query[:, :_PACKED_BLOCK]), target)
    blocks = jnp.where(counts > 1, -(-counts // block_q), 0)
    ends = jnp.cumsum(blocks, dtype=jnp.int32)

    def visit(number: Array, results: _Rows) -> _Rows:
        sequence = (ends <= number).sum(dtype=jnp.int32)
        first = (number - ends[sequence] + blocks[sequence]) * block_q
        steps = first + jnp.arange(block_q, dtype=jnp.int32)
        rows, is_kept = starts[sequence] + steps, steps < counts[sequence]
        queries = query.at[:, rows].get(mode="clip")
        block = _attend_block(problem.only(sequence), queries, first, block_kv, target)
        return jax.tree.map(lambda whole, part: put(whole, part[0], rows, is_kept), results, block)

    return lax.fori_loop(jnp.int32(0), ends[-1], visit, results)


def _attend(problem: CachedProblem, target: Target) -> _Rows:
    query = problem.query
    sequences, num_queries = query.shape[:2]
    block_q, block_kv = cache_tile(problem, target)
    padded = jnp.pad(query, [(0, 0), (0, -num_queries % block_q), (0, 0), (0, 0)])

    def attend_block(start: Array) -> _Rows:
        queries = lax.dynamic_slice_in_dim(padded, start, block_q, axis=1)
        return _attend_block(problem, queries, start, block_kv, target)

    def join(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(sequences, padded.shape[1], *x.shape[3:])[:, :num_queries]

    return jax.tree.map(join, lax.map(attend_block, jnp.arange(0, num_queries, block_q, dtype=jnp.int32)))


def _attend_block(
    problem: CachedProblem, query: Array, query_start: Array, block_kv: int, target: Target
) -> _Rows:
    rules, pages = problem.rules, problem.pages
    sequences, block_q, num_heads, _ = query.shape
    softmax = OnlineSoftmax(ArrayRows(), rules.unbounded)
    matmuls = Matmuls.of(query.dtype, problem.precision, target)
    start, stop = rules.band.key_span(query_start, query_start + block_q)

    def visit(block: Array, state: tuple[Running, Array]) -> tuple[Running, Array]:
        running, output = state
        tile = ArrayTile(4, query_start, block_q, block * block_kv, block_kv)
        tokens = tile.key_start + lax.broadcasted_iota(jnp.int32, (sequences, block_kv), 1)
        keys, values = (_gather(pages, side, tokens, start, stop) for side in pages.sides)
        hide = lambda scores: rules.hide(scores, -jnp.inf, tile, True, (False, True))
        scores = rules.for_softmax(matmuls.between(query, keys), tile, hide)
        running, weights, rescale = softmax.update(running, scores)
        return running, output * rescale + matmuls.over_keys(weights, values).swapaxes(1, 2)

    rows = jnp.zeros((sequences, num_heads, block_q, 1), at_least_float32(query.dtype))
    output = jnp.zeros((*rows.shape[:-1], pages.head_sizes[1]), rows.dtype)
    first = jnp.where(start < stop, start, pages.capacity).min() // block_kv
    state = Running(rows + jnp.finfo(rows.dtype).min, rows), output
    if block_kv == pages.capacity:
        running, output = visit(jnp.int32(0), state)
    else:
        running, output = lax.fori_loop(first, -(-stop.max() // block_kv), visit, state)
    normaliser, statistics = softmax.finish(running, rules)
    return (output * normaliser).swapaxes(1, 2).astype(query.dtype), statistics.log_sum_exp[..., 0].mT


def _gather(pages: Pages, side: Side, tokens: Array, start: Any, stop: Any) -> Array:
    """`[B, count, K, size]`, with zeros outside each sequence's span."""
    rows = side.pool[pages.page_of(tokens), tokens % pages.page_size]
    is_seen = (start <= tokens[..., None, None]) & (tokens[..., None, None] < stop)
    return jnp.where(is_seen, rows[:, :, side.first :: side.step, : side.size], jnp.zeros((), rows.dtype))
