"""Who attends to a cache: the decode kernel, the paged kernels, a forward kernel or the portable backend."""

import dataclasses
from typing import Any

import jax
from jax import Array, lax

from pallas_flash.backends.xla import cached
from pallas_flash.cache import append
from pallas_flash.core.config import BUILT_IN, LARGEST_HEAD, Config, Options, Target
from pallas_flash.core.features.rotary import Rotation
from pallas_flash.core.features.tree import TreeMask
from pallas_flash.core.pages import Attended, CachedProblem, NewTokens, PagedProblem, Pages, Pools
from pallas_flash.core.problem import Problem
from pallas_flash.dispatch import Route, loading
from pallas_flash.dispatch.target import Destination
from pallas_flash.dispatch.tuning import keys, lookup
from pallas_flash.sharding import auto, caches
from pallas_flash.transforms import symbolic
from pallas_flash.transforms.primitive import Pass

_LONG_CHUNK = 129  # New tokens, from which on one head fills the tiles of a forward kernel.
_MASKED_CHUNK = 17  # And from which on skipping blocks gains more than packing heads does.
_MANY_ROWS = 2048  # For each key head. Copying their keys out once then costs less than it saves.
_WORKSPACE = 512 << 20  # The most bytes of keys and values that are unpacked at once.


def choose(problem: CachedProblem, implementation: str | None, target: Target) -> Route:
    # Left to itself, a forward kernel may choose its tiles by the size of the batch.
    config = Config(block_q=128 if problem.batch_invariant else None)
    options = Options(target, config, False, implementation, tuning=lookup.load(target.name))
    route = Route.choose(problem.without_cache(LARGEST_HEAD), options)  # Head sizes are judged below.
    if route.backend != "xla" and (reason := loading.paged().refusal(problem, route.backend, target)):
        if implementation is not None:
            raise ValueError(f"implementation={implementation!r} cannot run this call: {reason}.")
        route = Route("xla", options, refused={**route.refused, route.backend: reason})
    return route.announced()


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
        route = _tuned(problem, self.route)
        return (_attend(problem, route), None) if new is None else _append_and_attend(problem, new, route)

    def off_gpu(self) -> Pass:
        return dataclasses.replace(self, route=self.route.off_gpu())

    def on_gpu(self, destination: Destination, *arguments: Any) -> Pass:
        problem = arguments[0]
        while problem.query.ndim > 4:  # Under `vmap`.
            problem = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), problem)
        route = self.route.on_gpu(destination, problem.without_cache(LARGEST_HEAD))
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


def choices(problem: CachedProblem, route: Route) -> list[Config] | None:
    """The tiles that `tune` may try, the built-in ones first. None stands for all of the forward kernel's."""
    if route.backend == "xla":
        return []
    if loading.decode().suits_cache(problem):
        return loading.decode().choices(problem, route.options.target)
    if _takes_forward_kernel(problem, route):
        return None
    return loading.paged().choices(problem, route.backend, route.options.target)


def _tuned(problem: CachedProblem, route: Route) -> Route:
    """A winner depends on the size of the batch, so a batch-invariant call takes none."""
    options = route.options
    if problem.batch_invariant or not options.tuning.winners:
        return route
    key = keys.key_of_cache(route.backend, problem, options)
    if (listed := choices(problem, route)) is not None:
        winner = lookup.among(key, options.tuning, lambda: listed)
    else:
        verify = lambda x: loading.configure(
            route.backend, problem.without_cache(), options._replace(config=x)
        )
        winner = lookup.stored_for(key, options.tuning, verify)
    return dataclasses.replace(route, options=options._replace(config=winner or BUILT_IN))


def _append_and_attend(problem: CachedProblem, new: NewTokens, route: Route) -> tuple[Attended, Pools]:
    target = route.options.target
    if route.backend != "xla" and loading.decode().can_append(problem, new, target):
        return loading.decode().append_and_attend(problem, new, route.options)
    problem = append.appended(problem, new, None if route.backend == "xla" else loading.paged().write)
    return _attend(problem, route), problem.pages.pools


def _attend(problem: CachedProblem, route: Route) -> Attended:
    if route.backend == "xla":
        return cached.attend_to_cache(problem, route.options.target)
    if loading.decode().suits_cache(problem):
        return loading.decode().attend_to_cache(problem, route.options)
    if not _takes_forward_kernel(problem, route):
        return loading.paged().attend_to_cache(problem, route.backend, route.options)
    if _is_readable(problem, route):
        return _forward(problem, problem.pages, route)
    return _unpack_and_forward(problem, route)


def _takes_forward_kernel(problem: CachedProblem, route: Route) -> bool:
    return _suits_forward_kernel(problem, route) and (
        _is_readable(problem, route) or _is_worth_unpacking(problem, route)
    )


def _suits_forward_kernel(problem: CachedProblem, route: Route) -> bool:
    """A padded chunk that is long, or has masks whose hidden blocks only that kernel can skip."""
    pages, masks = problem.pages, problem.rules.masks
    is_plain = problem.query_starts is None and pages.values is not None
    is_long = problem.query.shape[1] >= (_MASKED_CHUNK if masks else _LONG_CHUNK)
    has_tree = any(isinstance(mask, TreeMask) for mask in masks)
    if not is_plain or not is_long or has_tree:
        return False
    return _kernels(route).refusal(problem.without_cache(), route.options, ()) is None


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
