"""Who attends to a cache: the decode kernel, the paged kernels, a forward kernel or the portable backend."""

import dataclasses
from typing import Any

import jax
from jax import Array, lax

from pallas_flash.backends.xla import cached
from pallas_flash.cache import append
from pallas_flash.core.config import Config, Options, Target
from pallas_flash.core.features.rotary import Rotation
from pallas_flash.core.features.tree import TreeMask
from pallas_flash.core.pages import Attended, CachedProblem, NewTokens, PagedProblem, Pools
from pallas_flash.core.problem import Problem
from pallas_flash.dispatch import Route, loading
from pallas_flash.dispatch.target import Destination
from pallas_flash.sharding import auto, caches
from pallas_flash.transforms import symbolic
from pallas_flash.transforms.primitive import Pass

_LONG_CHUNK = 129  # New tokens, from which on one head fills the tiles of a forward kernel.
_ANY_HEAD = 256  # A head size that every family of kernels takes.


def choose(problem: CachedProblem, implementation: str | None, target: Target) -> Route:
    # Left to itself, a forward kernel may choose its tiles by the size of the batch.
    options = Options(target, Config(block_q=128 if problem.batch_invariant else None), False, implementation)
    route = Route.choose(_without_cache(problem), options)
    if route.backend != "xla" and (reason := loading.paged().refusal(problem, route.backend)):
        if implementation is not None:
            raise ValueError(f"implementation={implementation!r} cannot run this call: {reason}.")
        route = Route("xla", options, refused={**route.refused, route.backend: reason})
    return route.announced()


def _without_cache(problem: CachedProblem) -> Problem:
    """The call's shapes on plain arrays, by which backends judge all but the cache and its head sizes."""
    pages, (_, num_queries, num_heads, _) = problem.pages, problem.query.shape

    def tokens(length: int, heads: int, size: int) -> Any:
        shape = problem.num_sequences, length, heads, min(size, _ANY_HEAD)
        return jax.ShapeDtypeStruct(shape, problem.query.dtype)

    key, value = (tokens(pages.capacity, pages.num_heads, size) for size in pages.head_sizes)
    query = tokens(num_queries, num_heads, pages.head_sizes[0])
    return Problem(query, key, value, problem.rules, problem.precision)


def attend(problem: CachedProblem, rotation: Rotation, route: Route) -> Attended:
    query = rotation.apply(problem.query, problem.places().positions)
    return _Step(route)(dataclasses.replace(problem, query=query), None)[0]


def append_and_attend(problem: CachedProblem, new: NewTokens, route: Route) -> tuple[Attended, Pools]:
    """Where a batch may be sharded, XLA appends: the copies of a pool have to exchange their new tokens."""
    is_divided = auto.is_needed(problem) or symbolic.is_needed(problem.query.shape[:1])  # type: ignore[arg-type]
    if problem.query_starts is None and (is_divided or route.backend == "xla"):
        problem = append.appended(problem, new)
        return _Step(route)(problem, None)[0], problem.pages.pools
    return _Step(route)(problem, new)


@dataclasses.dataclass(frozen=True)
class _Step(Pass):
    """From a `CachedProblem` and any `NewTokens` to its result, and the pools if they have changed."""

    route: Route
    is_partitioned: bool = False  # Whether the problem is already one device's share.

    def run(self, *arguments: Any) -> tuple[Attended, Pools | None]:
        problem, new = arguments
        if problem.query.ndim > 4:  # Under `vmap`.
            return lax.map(lambda one: self.run(*one), arguments)
        if symbolic.is_needed(problem.query.shape[:1]):
            return symbolic.loop(self.run, problem.query.shape[:1], problem, new)
        if auto.is_needed(problem) and not self.is_partitioned:
            return caches.partitioned(_Step(self.route, is_partitioned=True), problem, new)
        if new is None:
            return _attend(problem, self.route), None
        return _append_and_attend(problem, new, self.route)

    def off_gpu(self) -> Pass:
        return dataclasses.replace(self, route=self.route.off_gpu())

    def on_gpu(self, destination: Destination, *arguments: Any) -> Pass:
        problem = arguments[0]
        while problem.query.ndim > 4:  # Under `vmap`.
            problem = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), problem)
        route = self.route.on_gpu(destination, _without_cache(problem))
        if route != self.route and route.backend != "xla":  # The cache itself may still be refused.
            route = choose(problem, route.options.implementation, route.options.target)
        return dataclasses.replace(self, route=route)

    def shareable(self, *arguments: Any) -> list[bool]:
        return [False] * len(jax.tree.leaves(arguments))

    def smooth(self, *arguments: Any) -> list[Array]:
        raise TypeError(
            "cached_attention and ragged_paged_attention cannot be differentiated. "
            "Train with dot_product_attention instead."
        )


def _append_and_attend(problem: CachedProblem, new: NewTokens, route: Route) -> tuple[Attended, Pools]:
    target = route.options.target
    if route.backend != "xla" and loading.decode().can_append(problem, new, target):
        return loading.decode().append_and_attend(problem, new, target)
    problem = append.appended(problem, new, None if route.backend == "xla" else loading.paged().write)
    return _attend(problem, route), problem.pages.pools


def _attend(problem: CachedProblem, route: Route) -> Attended:
    pages, target = problem.pages, route.options.target
    if route.backend == "xla":
        return cached.attend_to_cache(problem, target)
    if loading.decode().suits_cache(problem):
        return loading.decode().attend_to_cache(problem, target)
    if not _suits_forward_kernel(problem, route):
        return loading.paged().attend_to_cache(problem, route.backend, target)
    fields: Any = problem.query, pages.keys, pages.values, problem.placed_rules, problem.precision
    plain = Problem(*fields) if pages.table is None else PagedProblem(*fields, pages.table)  # type: ignore[call-arg]
    options = route.options._replace(batch_invariant=problem.batch_invariant)
    return Attended.of(loading.backend(route.backend).forward(plain, options), problem)


def _suits_forward_kernel(problem: CachedProblem, route: Route) -> bool:
    """A long padded chunk over 16-bit keys and values that lie apart. Its masks can then skip blocks."""
    query, pages = problem.query, problem.pages
    is_readable = pages.table is None or getattr(loading.backend(route.backend), "reads_pages", False)
    is_plain = problem.query_starts is None and pages.values is not None and pages.keys.dtype == query.dtype
    has_tree = any(isinstance(mask, TreeMask) for mask in problem.rules.masks)
    return is_readable and is_plain and query.shape[1] >= _LONG_CHUNK and not has_tree
