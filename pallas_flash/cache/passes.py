"""Who attends to a cache: the decode kernel, the paged kernels, a forward kernel or the portable backend."""

import dataclasses
from typing import Any

import jax
from jax import Array, lax

from pallas_flash.backends.xla import cached
from pallas_flash.cache import append
from pallas_flash.core.config import LARGEST_HEAD, Config, Options, Target
from pallas_flash.core.features.rotary import Rotation
from pallas_flash.core.features.tree import TreeMask
from pallas_flash.core.pages import Attended, CachedProblem, NewTokens, PagedProblem, Pages, Pools
from pallas_flash.core.problem import Problem
from pallas_flash.dispatch import Route, loading
from pallas_flash.dispatch.target import Destination
from pallas_flash.sharding import auto, caches
from pallas_flash.transforms import symbolic
from pallas_flash.transforms.primitive import Pass

_LONG_CHUNK = 129  # New tokens, from which on one head fills the tiles of a forward kernel.
_MASKED_CHUNK = 17  # And from which on skipping blocks gains more than packing heads does.
_MANY_ROWS = 2048  # For each key head. Copying their keys out once then costs less than it saves.
_WORKSPACE = 512 << 20  # The most bytes of keys and values that are unpacked at once.


def choose(problem: CachedProblem, implementation: str | None, target: Target) -> Route:
    # Left to itself, a forward kernel may choose its tiles by the size of the batch.
    options = Options(target, Config(block_q=128 if problem.batch_invariant else None), False, implementation)
    route = Route.choose(_without_cache(problem), options)
    if route.backend != "xla" and (reason := loading.paged().refusal(problem, route.backend, target)):
        if implementation is not None:
            raise ValueError(f"implementation={implementation!r} cannot run this call: {reason}.")
        route = Route("xla", options, refused={**route.refused, route.backend: reason})
    return route.announced()


def _without_cache(problem: CachedProblem, largest_head: int = LARGEST_HEAD) -> Problem:
    """The call's shapes on plain arrays, by which backends judge all but the cache and its head sizes."""
    pages, (_, num_queries, num_heads, _) = problem.pages, problem.query.shape

    def tokens(length: int, heads: int, size: int) -> Any:
        shape = problem.num_sequences, length, heads, min(size, largest_head)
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
    if _suits_forward_kernel(problem, route):
        if _is_readable(problem, route):
            return _forward(problem, pages, route)
        if _is_worth_unpacking(problem, route):
            return _unpack_and_forward(problem, route)
    return loading.paged().attend_to_cache(problem, route.backend, target)


def _suits_forward_kernel(problem: CachedProblem, route: Route) -> bool:
    """A padded chunk that is long, or has masks whose hidden blocks only that kernel can skip."""
    pages, masks = problem.pages, problem.rules.masks
    is_plain = problem.query_starts is None and pages.values is not None
    is_long = problem.query.shape[1] >= (_MASKED_CHUNK if masks else _LONG_CHUNK)
    has_tree = any(isinstance(mask, TreeMask) for mask in masks)
    if not is_plain or not is_long or has_tree:
        return False
    return _kernels(route).refusal(_without_cache(problem, max(pages.head_sizes)), route.options, ()) is None


def _is_readable(problem: CachedProblem, route: Route) -> bool:
    """By the forward kernel, where the cache lies."""
    pages = problem.pages
    reads_pages = _kernels(route).reads_pages and max(pages.head_sizes) <= LARGEST_HEAD
    return pages.keys.dtype == problem.query.dtype and (pages.table is None or reads_pages)


def _is_worth_unpacking(problem: CachedProblem, route: Route) -> bool:
    """The paged kernels widen FP8 again for each tile of rows. Hopper's gathers wide heads too slowly."""
    pages, has_many_rows = problem.pages, problem.query.shape[1] * problem.group_size >= _MANY_ROWS
    is_wide = route.backend == "hopper" and max(pages.head_sizes) > LARGEST_HEAD
    gains = pages.keys.dtype.itemsize == 1 or is_wide
    return gains and has_many_rows and _unpacked_bytes(problem) <= _WORKSPACE


def _unpacked_bytes(problem: CachedProblem) -> int:
    """Of one sequence."""
    pages = problem.pages
    return pages.capacity * pages.num_heads * sum(pages.head_sizes) * problem.query.dtype.itemsize


def _unpack_and_forward(problem: CachedProblem, route: Route) -> Attended:
    """One sequence after another, if the workspace cannot hold them all."""
    if problem.num_sequences * _unpacked_bytes(problem) > _WORKSPACE:
        attend_one = lambda sequence: _unpack_and_forward(problem.only(sequence), route)
        each = lax.map(attend_one, lax.iota("int32", problem.num_sequences))
        return jax.tree.map(lambda x: x[:, 0], each)
    band, dtype = problem.placed_rules.band, problem.query.dtype
    keys, values = loading.paged().unpack(problem.pages, band, dtype, route.options.target)
    return _forward(problem, Pages(keys, values, None), route)


def _forward(problem: CachedProblem, pages: Pages, route: Route) -> Attended:
    fields: Any = problem.query, pages.keys, pages.values, problem.placed_rules, problem.precision
    plain = Problem(*fields) if pages.table is None else PagedProblem(*fields, pages.table)  # type: ignore[call-arg]
    options = route.options._replace(batch_invariant=problem.batch_invariant)
    return Attended.of(_kernels(route).forward(plain, options), problem)


def _kernels(route: Route) -> Any:
    return loading.backend(route.backend)
