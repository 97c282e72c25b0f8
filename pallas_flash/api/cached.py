"""The call that appends to a cache and attends to it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_flash.api import step as steps
from pallas_flash.api.call import then
from pallas_flash.api.step import Outcome, Step
from pallas_flash.cache import append, passes
from pallas_flash.cache.caches import UNSHARING_ADVICE, Cache, pages_of, with_tokens
from pallas_flash.cache.checks import (
    check_cache,
    check_new_lengths,
    check_positions,
    check_query,
    check_tokens,
    check_tree_mask,
)
from pallas_flash.core import checks
from pallas_flash.core.admission import Request
from pallas_flash.core.features.rotary import Rotary, RotaryTables, Rotation
from pallas_flash.core.pages import CachedProblem
from pallas_flash.dispatch import Route
from pallas_flash.dispatch.target import find_target
from pallas_flash.sharding import caches


class CachedCall(NamedTuple):
    """Its arguments, checked. An empty one has no problem and no route."""

    step: Step
    cache: Cache
    rotation: Rotation
    returns_residual: bool
    problem: CachedProblem | None = None
    route: Route | None = None

    def run(self) -> tuple[Any, ...]:
        step, grown = self.step, None
        if self.problem is None:
            outcome = steps.nothing_to_do(step, self.returns_residual)
        else:
            outcome, grown = _run(self.problem, step, self.cache, self.rotation, self.route)
        return *steps.results(outcome, step.query_starts is not None), self.cache if grown is None else grown


@then(CachedCall.run)
def cached_attention(
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    cache: Cache,
    *,
    new_lengths: ArrayLike | Sequence[int] | None = None,
    rotary: Rotary | RotaryTables | None = None,
    scale: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    logits_soft_cap: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[[Array, Array, Array, Array, Array], ArrayLike] | None = None,
    mask_mod: Callable[[Array, Array, Array, Array], ArrayLike] | None = None,
    precision: Any = None,
    batch_invariant: bool = False,
    implementation: str | None = None,
    tree_mask: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    return_residual: bool = False,
) -> Any:
    """Appends `key` and `value` to a cache, and attends causally to all that it then holds.

    One call serves a prompt, a chunk of one, a single token or a few guessed ones. Lengths are traced, so one
    compilation serves a whole generation. Under `jax.jit` with the cache donated, it is updated in place.

    Tokens that do not fit raise a ValueError. Under `jax.jit`, where nothing can be raised, their sequence is
    left as it was and marked in `cache.overflowed`, and its output is NaN from then on.

    Args:
        query: `[B, T, N, H]`. Query i of sequence b sits at position `cache.lengths[b] + i`. Or packed,
            `[tokens, N, H]`: the `new_lengths` tokens of each sequence, end to end. Then all other arrays
            have `[tokens]` in the place of `[B, T]`.
        key: `[B, T, K, H]`. With None for key and value, the queries are the last tokens that are cached.
        value: `[B, T, K, Hv]`, or None for a latent cache.
        cache: A `KVCache` or a `PagedKVCache`.
        new_lengths: `[B]`, how many of the T tokens are real. The rest are not cached, and give zeros.
        rotary: Rotates queries and keys to their positions. Keys are cached rotated. In a latent cache, it
            turns the channels after the values.
        batch_invariant: Whether a sequence's bits must not depend on the rest of the batch. That gives up
            dividing the work evenly.
        tree_mask: bool `[B, T, W]` or `[T, W]`: which of its sequence's first W new tokens a query sees,
            among those up to itself. `rotary` then places a token at its depth in the tree.
        positions: `[B, T]`, the positions for `rotary`, instead of the tokens' own.
        return_residual: Whether to return each row's log-sum-exp too, float32 `[B, T, N]`.
        scale, local_window_size, logits_soft_cap, alibi_slopes, sinks, score_mod, mask_mod, precision,
            implementation: As in `dot_product_attention`, except that `"cudnn"` is refused.

    Returns:
        The output, `[B, T, N, Hv]`, then the residual if it is asked for, and then the next cache.
    """
    implementation = steps.read_implementation(implementation)
    check_cache(cache)
    pages, query = pages_of(cache), check_query(query, cache)
    is_packed, rows = query.ndim == 3, query.shape[:-2]
    given = query, *check_tokens(query, key, value, pages)
    tokens = jax.tree.map(lambda x: x[None], given) if is_packed else given
    tree = check_tree_mask(tree_mask, rows)
    counts = check_new_lengths(new_lengths, query, cache.lengths.shape)
    rotation = _read_rotation(rotary, check_positions(positions, rows), cache)
    arguments = steps.arguments_of(
        logits_soft_cap,
        alibi_slopes,
        score_mod,
        mask_mod,
        scale=scale,
        is_causal=True,
        local_window_size=local_window_size,
        sinks=sinks,
        precision=precision,
    )
    invariant = checks.as_flag("batch_invariant", batch_invariant)
    returns_residual = checks.as_flag("return_residual", return_residual)
    pack = functools.partial(_pack, rows[0])
    starts, failed = caches.on_every_device(pack, counts) if is_packed else (None, None)
    step = Step(*tokens, pages, cache.key_scale, cache.value_scale, starts, tree)  # type: ignore[call-arg]
    if 0 in (*step.query.shape, *cache.lengths.shape):
        return CachedCall(step, cache, rotation, returns_residual)
    reach = steps.known_reach(local_window_size)
    ask = functools.partial(_request, num_tokens=rows[-1], appends=key is not None, reach=reach)
    request = caches.by_sequence(ask, cache.lengths, cache, counts, failed)
    if checks.is_concrete(request):
        _check_room(request, cache.lengths.dtype)
    problem = steps.describe(step, request, arguments, invariant, returns_residual)
    route = passes.choose(problem, implementation, find_target(step.query))
    return CachedCall(step, cache, rotation, returns_residual, problem, route)


# The same arguments give a `CachedCall` that has not run, for `tune`.
prepare: Callable[..., CachedCall] = inspect.unwrap(cached_attention)

_request = jax.jit(append.request, static_argnames=("num_tokens", "appends", "reach"))


def _read_rotation(rotary: Any, positions: Array | None, cache: Cache) -> Rotation:
    if rotary is not None and not isinstance(rotary, Rotary | RotaryTables):
        raise TypeError(f"rotary must be a pallas_flash.Rotary, RotaryTables or None, got {rotary!r:.80}")
    if rotary is None and positions is not None:
        raise ValueError("positions only place rotary embeddings: give rotary too, or leave them out.")
    if rotary is not None and cache.value_dim == pages_of(cache).head_sizes[0]:
        raise ValueError(
            f"rotary turns the channels after a latent cache's values, but all {cache.value_dim} are values. "
            "Leave it out, or create the cache with a head_dim above its value_dim."
        )
    return dataclasses.replace(Rotation.of(rotary, cache.value_dim or 0), positions=positions)


def _pack(num_tokens: int, counts: Array) -> tuple[Array, Array]:
    """The row at which each sequence starts, and whether its tokens reach past the last."""
    stops = jnp.cumsum(counts.clip(0, num_tokens), dtype=jnp.int32)
    return jnp.pad(jnp.minimum(stops, num_tokens), (1, 0)), (stops > num_tokens) & (counts > 0)


@functools.partial(jax.jit, static_argnames="route")
def _run(
    problem: CachedProblem, step: Step, cache: Cache, rotation: Rotation, route: Route
) -> tuple[Outcome, Cache | None]:
    """Also returns the next cache, or None if nothing is appended."""

    def run(problem: CachedProblem, step: Step, cache: Cache, rotation: Rotation) -> Any:
        outcome = steps.run(problem, step, rotation, route)
        if outcome.pools is None:
            return outcome, None
        grown = append.advance(with_tokens(cache, *outcome.pools), problem.request)
        return outcome._replace(pools=None), grown

    like = Outcome(step.query, steps.like_residual(problem), None), None if step.key is None else cache
    return caches.on_any_mesh(run, like, problem, step, cache, rotation)


def _check_room(request: Request, lengths_dtype: Any) -> None:
    """Raises for the first sequence that fails in this call."""
    request = jax.device_get(request)
    failures = np.flatnonzero(np.asarray(request.admit().failed) & ~request.overflowed)
    if not failures.size:
        return
    sequence = failures[0]

    def own(values: Array | None, otherwise: int = 0) -> int:
        return otherwise if values is None else values[sequence].item()

    length, shared = own(request.lengths), own(request.shared_lengths)
    if 0 <= length < shared:
        raise ValueError(
            f"Sequence {sequence} of the cache has been truncated to {length} tokens, but its first {shared} "
            f"lie in shared pages, which cannot be written. {UNSHARING_ADVICE}"
        )
    count = own(request.counts, request.num_tokens)
    if length <= request.capacity == jnp.iinfo(lengths_dtype).max < length + count:
        raise ValueError(
            f"Sequence {sequence} of the cache would hold {length + count} tokens, which cache.lengths "
            f"cannot count in {lengths_dtype}. Make them int32."
        )
    room, advice = own(request.room, request.capacity), "Create a longer cache, or reserve more pages."
    if room < length <= request.capacity:
        advice = (
            f"The page of its token {room} is missing. If a PageAllocator took that back from behind a "
            "window, use no wider local_window_size than the allocator's, and do not truncate so far."
        )
    raise ValueError(
        f"Sequence {sequence} of the cache has a length of {length} and room for "
        f"{room} tokens, and this call has {count} for it. {advice}"
    )
