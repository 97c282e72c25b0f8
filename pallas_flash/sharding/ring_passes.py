"""Ring attention (Liu, Zaharia and Abbeel, 2023): keys and values circulate, queries stay.

Each step starts sending its keys on before it attends to them, so that the link works while the kernels do.
In the backward pass the sums of dK and dV follow their keys, one step behind.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.checks import at_least_float32
from pallas_flash.core.features.band import Band
from pallas_flash.core.numerics import gradient
from pallas_flash.core.numerics.merge import join
from pallas_flash.core.problem import (
    Cotangents,
    Gradients,
    Problem,
    Result,
    Statistics,
    Wanted,
    rounded_result,
    unrounded,
)
from pallas_flash.dispatch import Route
from pallas_flash.sharding import ring_schedule
from pallas_flash.sharding.auto import AutoMesh
from pallas_flash.sharding.chunks import lengths_from, placed
from pallas_flash.sharding.layouts import Axes
from pallas_flash.transforms import passes
from pallas_flash.transforms.primitive import vary, varying_axes


@dataclasses.dataclass(frozen=True)
class Ring(AutoMesh):
    axes: Axes
    size: int
    zigzag: bool

    def forward(self, problem: Problem, route: Route) -> Result:
        return passes.named(forward(self, self._rank(), problem, route))

    def backward(
        self, problem: Problem, result: Result, cotangents: Cotangents, route: Route, wanted: Wanted
    ) -> Gradients:
        return backward(self, self._rank(), problem, result, cotangents, route, wanted)

    def varying_axes(self) -> frozenset[Any]:
        return varying_axes(self._rank())

    def shift[T](self, tree: T, hops: int) -> T:
        """Sends `tree` to the device that is `hops` further on."""
        if hops % self.size == 0:
            return tree
        return lax.ppermute(tree, self.axes, [(rank, (rank + hops) % self.size) for rank in range(self.size)])

    def cut(self, x: Array, axis: int) -> list[Array]:
        return jnp.split(x, 2, axis) if self.zigzag else [x]

    def _rank(self) -> Array:
        return lax.axis_index(self.axes)


class _KeyChunk(NamedTuple):
    """What circulates."""

    key: Array
    value: Array
    operands: list[Array]


class _Device:
    """One device's chunks, and the problems that they form with the chunks that pass by."""

    def __init__(self, ring: Ring, rank: Array, problem: Problem) -> None:
        self.ring, self.rank, self.problem = ring, rank, problem
        self.axes = varying_axes(problem)
        # Segments and dropout each hold an operand for the queries, then one for the keys.
        self._structure: Any
        operands, self._structure = jax.tree.flatten((problem.rules.masks, problem.rules.dropout))
        cuts = [ring.cut(problem.query, -3), *(ring.cut(x, -2) for x in operands[::2])]
        self._queries = list(zip(*cuts, strict=True))
        cuts = [ring.cut(x, -3) for x in (problem.key, problem.value)]
        cuts += [ring.cut(x, -1) for x in operands[1::2]]
        self.keys = [_KeyChunk(key, value, rest) for key, value, *rest in zip(*cuts, strict=True)]
        self._lengths = self._queries[0][0].shape[-3], self.keys[0].key.shape[-3]
        self.schedule = ring_schedule.plan(problem.rules.band, ring.size, ring.zigzag, self._lengths)

    def circulate[T](self, visit: Callable[[Array, list[_KeyChunk], T], T], state: T) -> T:
        """Calls `visit(step, keys, state)` for each step of the schedule."""

        def advance(step: Array, carried: tuple[list[_KeyChunk], T]) -> tuple[list[_KeyChunk], T]:
            keys, state = carried
            return self.ring.shift(keys, 1), visit(step, keys, state)

        steps = self.schedule.steps
        carried = self.ring.shift(self.keys, steps[0]), vary(state, self.axes)
        if len(steps) > 1:
            carried = lax.fori_loop(steps[0], steps[-1], advance, carried)
        return visit(jnp.int32(steps[-1]), *carried)

    def part(self, step: Array, pair: tuple[int, int], keys: list[_KeyChunk]) -> Problem:
        """The problem of one chunk of queries and one of keys, in their own coordinates."""
        ring, rules = self.ring, self.problem.rules
        (query, *operands), chunk = self._queries[pair[0]], keys[pair[1]]
        ranks = self.rank, (self.rank - step.astype(jnp.int32)) % ring.size
        query_start, key_start = (
            ring_schedule.chunks_of(rank, ring.size, ring.zigzag)[index] * length
            for rank, index, length in zip(ranks, pair, self._lengths, strict=True)
        )
        masks, dropout = self._structure.unflatten(
            x for both in zip(operands, chunk.operands, strict=True) for x in both
        )
        part = Problem(query, chunk.key, chunk.value, rules, self.problem.precision)
        part = part.with_rules(masks=masks, sinks=None, dropout=dropout)
        return vary(placed(part, query_start, key_start), self.axes)


@functools.partial(jax.jit, static_argnames=("ring", "route"))
def forward(ring: Ring, rank: Array, problem: Problem, route: Route) -> Result:
    device, dtype = _Device(ring, rank, problem), at_least_float32(problem.query.dtype)

    def attend(part: Problem) -> Result:
        output, statistics = passes.Forward(route, AutoMesh(), is_part=True)(part)
        return Result(output, statistics._replace(maximum=None, log_sum=None))

    def skip(part: Problem) -> Result:
        output = jnp.zeros(part.output_shape, part.query.dtype)
        rows = jnp.full(part.score_shape[:-1], -jnp.inf, dtype)
        extras = rows if part.rules.keeps_largest else None, output if part.keeps_remainder else None
        return vary(Result(output, Statistics(rows, None, None, *extras)), device.axes)

    def visit(step: Array, keys: list[_KeyChunk], results: list[Any]) -> list[Any]:
        results = list(results)
        for a, b in device.schedule.pairs:
            part, (output, log_sum_exp, largest) = device.part(step, (a, b), keys), results[a]
            # Sums stay outside the branches, where XLA would copy them.
            found = lax.cond(_sees_anything(part), attend, skip, part)
            joined = join((output, unrounded(found)), (log_sum_exp, found.statistics.log_sum_exp))
            results[a] = *joined, jax.tree.map(jnp.maximum, largest, found.statistics.largest)
        return results

    rows, sinks = problem.score_shape[:-1], problem.rules.sinks
    output = jnp.zeros(problem.output_shape, dtype)
    log_sum_exp = jnp.full(rows, -jnp.inf, dtype) if sinks is None else jnp.broadcast_to(sinks[..., 0], rows)
    chunks = zip(
        ring.cut(log_sum_exp, -1), ring_schedule.chunks_of(rank, ring.size, ring.zigzag), strict=True
    )
    alone = [_without_padding(x, problem.rules.band, index) for x, index in chunks]
    lowest = [jnp.full_like(x, -jnp.inf) if problem.rules.keeps_largest else None for x in alone]
    start = list(zip(ring.cut(output, -3), alone, lowest, strict=True))
    outputs, logs, maxima = zip(*device.circulate(visit, start), strict=True)
    largest = jnp.concatenate(maxima, -1) if problem.rules.keeps_largest else None
    return rounded_result(
        problem, jnp.concatenate(outputs, -3), Statistics(jnp.concatenate(logs, -1), largest=largest)
    )


@functools.partial(jax.jit, static_argnames=("ring", "route", "wanted"))
def backward(
    ring: Ring,
    rank: Array,
    problem: Problem,
    result: Result,
    cotangents: Cotangents,
    route: Route,
    wanted: Wanted,
) -> Gradients:
    device, dtype = _Device(ring, rank, problem), at_least_float32(problem.query.dtype)
    delta = gradient.row_terms(problem, result, cotangents).delta
    cuts = ring.cut(cotangents.output, -3), ring.cut(result.statistics.log_sum_exp, -1), ring.cut(delta, -1)
    rows = list(zip(*cuts, strict=True))
    leaves = jax.tree.leaves(problem.rules.features)
    operands = tuple(leaves[index] for index in wanted)

    def zeros(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, dtype), tree)

    def attend(part: Problem, row: Any) -> Gradients:
        d_output, log_sum_exp, delta = row
        return _part_gradients(part, d_output, log_sum_exp, delta, route, wanted)

    def skip(part: Problem, row: Any) -> Gradients:
        return jax.tree.map(jnp.zeros_like, Gradients(part.query, part.key, part.value, operands))

    def visit(step: Array, keys: list[_KeyChunk], sums: Any) -> Any:
        d_queries, d_operands, d_keys = list(sums[0]), sums[1], list(ring.shift(sums[2], 1))
        for a, b in device.schedule.pairs:
            part = device.part(step, (a, b), keys)
            found = lax.cond(_sees_anything(part), attend, skip, part, rows[a])
            d_queries[a], d_operands = _add((d_queries[a], d_operands), (found.query, found.operands))
            d_keys[b] = _add(d_keys[b], (found.key, found.value))
        return d_queries, d_operands, d_keys

    start = zeros((ring.cut(problem.query, -3), operands, [chunk[:2] for chunk in device.keys]))
    d_queries, d_operands, d_keys = device.circulate(visit, start)
    d_key, d_value = (_joined(chunks, problem.key) for chunks in zip(*d_keys, strict=True))
    d_key, d_value = ring.shift((d_key, d_value), -device.schedule.steps[-1])
    d_operands = tuple(d.astype(x.dtype) for d, x in zip(d_operands, operands, strict=True))
    return Gradients(_joined(d_queries, problem.query), d_key, d_value, d_operands)


def _part_gradients(
    part: Problem, d_output: Array, log_sum_exp: Array, delta: Array, route: Route, wanted: Wanted
) -> Gradients:
    """The output matters only through `delta`, which is known. So it goes in as a cotangent, beside zeros."""
    apart = passes.keeps_maximum(part, route)
    result = Result(jnp.zeros_like(d_output), passes.statistics_from(log_sum_exp, apart=apart))
    run = passes.Backward(route, wanted, AutoMesh(), is_part=True)
    return run(part, result, Cotangents(d_output, -delta))


def _without_padding(log_sum_exp: Array, band: Band, chunk: Array) -> Array:
    """Rows past the lengths do not see the sinks."""
    size = log_sum_exp.shape[-1]
    lengths = lengths_from(band.query_lengths, chunk * size)
    band = dataclasses.replace(band, query_lengths=lengths, num_queries=size)
    return jnp.where(band.is_padding(), -jnp.inf, log_sum_exp)


def _sees_anything(part: Problem) -> Array:
    start, stop = part.rules.band.key_span(0, part.num_queries)
    return jnp.any(start < stop)


def _add[T](totals: T, parts: Any) -> T:
    return jax.tree.map(lambda total, part: total + part.astype(total.dtype), totals, parts)


def _joined(chunks: Any, like: Array) -> Array:
    return jnp.concatenate([chunk.astype(like.dtype) for chunk in chunks], -3)
