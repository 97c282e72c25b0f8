"""Who attends to a cache: the decode kernel, a backend's forward kernel, or the portable backend."""

import dataclasses
from typing import Any

import jax
from jax import Array, lax

from pallas_flash.backends.xla import cached
from pallas_flash.cache import append
from pallas_flash.core.config import Config, Options, Target
from pallas_flash.core.features.rotary import Rotation
from pallas_flash.core.pages import CachedProblem, NewTokens, PagedProblem
from pallas_flash.core.problem import Problem
from pallas_flash.dispatch import Route, loading
from pallas_flash.dispatch.target import Destination
from pallas_flash.sharding import auto, caches
from pallas_flash.transforms import symbolic
from pallas_flash.transforms.primitive import Pass


def choose(problem: CachedProblem, plain: Problem, implementation: str | None, target: Target) -> Route:
    """`plain` is the same call on keys that lie in one array. A backend refuses both or neither."""
    # Left to itself, a forward kernel may choose its tiles by the size of the batch.
    options = Options(target, Config(block_q=128 if problem.batch_invariant else None), False, implementation)
    route = Route.choose(plain, options)
    if route.backend != "xla" and (reason := loading.decode().cache_refusal(problem)):
        if implementation is not None:
            raise ValueError(f"implementation={implementation!r} cannot run this call: {reason}.")
        route = Route("xla", options, refused={**route.refused, route.backend: reason})
    return route.announced()


def attend(problem: CachedProblem, rotation: Rotation, route: Route) -> Array:
    query = rotation.apply(problem.query, append.admit(problem.request).start)
    return _Attend(route)(dataclasses.replace(problem, query=query))


def append_and_attend(problem: CachedProblem, new: NewTokens, route: Route) -> tuple[Array, Array, Array]:
    """Returns the output, and the cache's keys and values.

    On a mesh, XLA appends: the copies of a pool of pages have to exchange their new tokens.
    """
    if _can_fuse(problem, route) and not auto.is_needed(problem):  # type: ignore[arg-type]
        return _FusedStep(route)(problem, new)
    pages = append.write(problem.pages, new, append.admit(problem.request))
    return attend(dataclasses.replace(problem, pages=pages), new.rotation, route), pages.keys, pages.values


def _can_fuse(problem: CachedProblem, route: Route) -> bool:
    if route.backend == "xla" or symbolic.is_needed(problem.query.shape[:1]):
        return False
    return loading.decode().can_append(problem, route.options.target)


@dataclasses.dataclass(frozen=True)
class _CachePass(Pass):
    route: Route

    def off_gpu(self) -> Pass:
        return dataclasses.replace(self, route=self.route.off_gpu())

    def on_gpu(self, destination: Destination, *arguments: Any) -> Pass:
        problem, pages = arguments[0], arguments[0].pages
        plain = Problem(problem.query, pages.keys, pages.values, problem.rules, problem.precision)
        route = self.route.on_gpu(destination, plain)
        if route != self.route and route.backend != "xla":  # The cache itself may still be refused.
            route = choose(problem, plain, route.options.implementation, route.options.target)
        return dataclasses.replace(self, route=route)

    def shareable(self, *arguments: Any) -> list[bool]:
        return [False] * len(jax.tree.leaves(arguments))

    def smooth(self, *arguments: Any) -> list[Array]:
        raise TypeError(
            "cached_attention cannot be differentiated. Train with dot_product_attention instead."
        )


@dataclasses.dataclass(frozen=True)
class _Attend(_CachePass):
    """From a `CachedProblem` to its output."""

    is_partitioned: bool = False  # Whether the problem is already one device's share.

    def run(self, *arguments: Any) -> Array:
        [problem] = arguments
        if problem.query.ndim > 4:  # Under `vmap`.
            return lax.map(self.run, problem)
        if symbolic.is_needed(problem.query.shape[:1]):
            return symbolic.loop(self.run, problem.query.shape[:1], problem)
        if auto.is_needed(problem) and not self.is_partitioned:
            return caches.partitioned(_Attend(self.route, is_partitioned=True), problem)
        return _attend(problem, self.route)


class _FusedStep(_CachePass):
    """`append_and_attend`, in the decode kernel."""

    def run(self, *arguments: Any) -> tuple[Array, Array, Array]:
        problem, new = arguments
        if problem.query.ndim > 4:  # Under `vmap`.
            return lax.map(lambda one: self.run(*one), arguments)
        if not _can_fuse(problem, self.route):  # On another device than it was traced for.
            return append_and_attend(problem, new, self.route)
        return loading.decode().append_and_attend(problem, new, self.route.options.target)


def _attend(problem: CachedProblem, route: Route) -> Array:
    query, pages = problem.query, problem.pages
    if route.backend == "xla":
        return cached.attend_to_cache(problem, route.options.target)
    backend, decode = loading.backend(route.backend), loading.decode()
    group_size = query.shape[2] // pages.keys.shape[2]
    if pages.keys.dtype == query.dtype and not decode.has_few_queries(query.shape[1], group_size):
        fields = query, pages.keys, pages.values, problem.placed_rules, problem.precision
        options = route.options._replace(batch_invariant=problem.batch_invariant)
        if pages.table is None:
            return backend.forward(Problem(*fields), options).output
        if getattr(backend, "reads_pages", False):
            return backend.forward(PagedProblem(*fields, pages.table), options).output
    return decode.attend_to_cache(problem, route.options.target)
