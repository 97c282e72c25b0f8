"""The work of each rank of a causal zigzag ring, on one device. Lives in a worker process.

The ring is the library's own, except that nothing is sent: a rank meets its own keys again at every step.
That is a true ring over a sequence whose shards are all equal, so the single call on that sequence checks it.
"""

import functools
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_flash
from benchmarks.cases import PASSES, Case
from benchmarks.peers import jax_bench
from benchmarks.suites.ring import RANKS
from pallas_flash.api.arguments import Arguments, make_problem
from pallas_flash.core.config import Options
from pallas_flash.core.problem import Cotangents
from pallas_flash.dispatch import Route
from pallas_flash.dispatch.target import find_target
from pallas_flash.sharding import ring_passes

Arrays = tuple[jax.Array, ...]

_REST_SECONDS = 0.3


class _Unlinked(ring_passes.Ring):
    def shift[T](self, tree: T, hops: int) -> T:
        return tree


def one_rank(implementation: str, pass_name: str, inputs: Arrays) -> Arrays:
    query, key, value, d_output, rank = inputs
    ring, problem = (
        _Unlinked((), RANKS, zigzag=True),
        make_problem(query, key, value, Arguments(is_causal=True)),
    )
    options = Options(find_target(query), pallas_flash.Config(), False, implementation)
    route = Route.choose(problem, options)
    result = ring_passes.forward(ring, rank, problem, route)
    if pass_name == "forward":
        return (result.output,)
    gradients = ring_passes.backward(ring, rank, problem, result, Cotangents(d_output, None), route, ())
    return result.output, *gradients[:3]


def single_call(implementation: str, pass_name: str, inputs: Arrays) -> Arrays:
    attend = functools.partial(
        pallas_flash.dot_product_attention, is_causal=True, implementation=implementation
    )
    if pass_name == "forward":
        return (attend(*inputs[:3]),)
    output, pull_back = jax.vjp(attend, *inputs[:3])
    return output, *pull_back(inputs[3])


class Bench(jax_bench.Bench):
    def prepare(self) -> None:
        implementation = "pallas" if jax.default_backend() == "gpu" else "xla"
        shard, whole = jax.eval_shape(lambda: _draw(self._case, jax.random.key(0)))
        rank = *shard, jax.ShapeDtypeStruct((), jnp.int32)
        for name in PASSES:
            for label, function, inputs in (("single", single_call, whole), ("ring", one_rank, rank)):
                call = jax.jit(functools.partial(function, implementation, name))
                self._programs[label, name] = call.lower(inputs).compile()

    def measure(self, rounds: int) -> dict[str, Any]:
        """For each pass: the times of the single call and of each rank, and the ring's relative error."""
        shard, whole = jax.jit(functools.partial(_draw, self._case))(jax.random.key(0))
        ranks = [(*shard, jax.device_put(np.int32(rank))) for rank in range(RANKS)]
        passes = {}
        for name in PASSES:
            single, ring = self._programs["single", name], self._programs["ring", name]
            error = float(_largest_error([ring(inputs) for inputs in ranks], single(whole)))
            calls = [(single, whole), *((ring, inputs) for inputs in ranks)]
            turns = [[self._rested(*call) for call in calls] for _ in range(rounds)]
            first, *rest = map(_medians, zip(*turns, strict=True))
            passes[name] = {"error": error if np.isfinite(error) else None, "single": first, "ranks": rest}
        return passes

    def _rested(self, program: Any, inputs: Arrays) -> dict[str, float]:
        """One call, after a rest. Under a longer load the card slows down, and by differing amounts."""
        time.sleep(_REST_SECONDS)
        return self._clock(program, inputs, 1)[0]


def _draw(case: Case, rng: jax.Array) -> tuple[Arrays, Arrays]:
    """One shard of query, key, value and the output's cotangent, and the sequence that repeats it."""
    heads = case.heads, case.kv_heads, case.kv_heads, case.heads
    shard = tuple(
        jax.random.normal(key, (case.batch, case.length // RANKS, count, case.head_dim)).astype(case.dtype)
        for key, count in zip(jax.random.split(rng, 4), heads, strict=True)
    )
    return shard, tuple(pallas_flash.from_zigzag(jnp.tile(x, (1, RANKS, 1, 1)), RANKS) for x in shard)


@jax.jit
def _largest_error(ranks: list[Arrays], single: Arrays) -> jax.Array:
    errors = []
    for index, (parts, whole) in enumerate(zip(zip(*ranks, strict=True), single, strict=True)):
        actual = jnp.stack(parts).astype(jnp.float32)
        expected = jnp.stack(jnp.split(pallas_flash.to_zigzag(whole, RANKS), RANKS, axis=1)).astype(
            jnp.float32
        )
        if index >= 2:  # dK and dV have not travelled to their ranks, so only their sums compare.
            actual, expected = actual.sum(0), expected.sum(0)
        errors.append(jnp.sqrt(jnp.square(actual - expected).sum() / jnp.square(expected).sum()))
    return jnp.stack(errors).max()


def _medians(timings: tuple[dict[str, float], ...]) -> dict[str, float]:
    """Of all the device's work, and of the attention kernels alone."""
    kernels = [sum(spent for name, spent in timing.items() if "flash_" in name) for timing in timings]
    everything = [sum(timing.values()) for timing in timings]
    return {"milliseconds": statistics.median(everything), "kernel_milliseconds": statistics.median(kernels)}
