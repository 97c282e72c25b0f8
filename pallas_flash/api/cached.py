"""The call that appends to a cache and attends to it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_flash.api.arguments import Arguments, make_problem
from pallas_flash.cache import append, passes, window
from pallas_flash.cache.caches import UNSHARING_ADVICE, Cache, pages_of, with_tokens
from pallas_flash.cache.checks import check_cache, check_new_lengths, check_tokens
from pallas_flash.core import checks
from pallas_flash.core.admission import Request
from pallas_flash.core.features.mask_mod import FunctionMask
from pallas_flash.core.features.rotary import Rotary, RotaryTables, Rotation
from pallas_flash.core.features.scores import Alibi, ScoreFunction, SoftCap
from pallas_flash.core.pages import CachedProblem, NewTokens
from pallas_flash.core.problem import Problem
from pallas_flash.dispatch import Route
from pallas_flash.dispatch.implementation import resolve_implementation
from pallas_flash.dispatch.target import find_target
from pallas_flash.sharding import caches


def cached_attention[C: Cache](
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    cache: C,
    *,
    new_lengths: ArrayLike | Sequence[int] | None = None,
    rotary: Rotary | RotaryTables | None = None,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[[Array, Array, Array, Array, Array], ArrayLike] | None = None,
    mask_mod: Callable[[Array, Array, Array, Array], ArrayLike] | None = None,
    precision: Any = None,
    batch_invariant: bool = False,
    implementation: str | None = None,
) -> tuple[Array, C]:
    """Appends `key` and `value` to a cache, and attends causally to all that it then holds.

    One call serves a prompt, a chunk of one, a single token or a few guessed ones. Lengths are traced, so one
    compilation serves a whole generation. Under `jax.jit` with the cache donated, it is updated in place.

    Tokens that do not fit raise a ValueError. Under `jax.jit`, where nothing can be raised, their sequence is
    left as it was and marked in `cache.overflowed`, and its output is NaN from then on.

    Args:
        query: `[B, T, N, H]`. Query i of sequence b sits at position `cache.lengths[b] + i`.
        key: `[B, T, K, H]`. With None for key and value, the queries are the last tokens that are cached.
        value: `[B, T, K, Hv]`.
        cache: A `KVCache` or a `PagedKVCache`.
        new_lengths: `[B]`, how many of the T tokens are real. The rest are not cached, and give zeros.
        rotary: Rotates queries and keys to their positions. Keys are cached rotated.
        batch_invariant: Whether a sequence's bits must not depend on the rest of the batch. That gives up
            dividing the work evenly.
        scale, local_window_size, logits_soft_cap, alibi_slopes, sinks, score_mod, mask_mod, precision,
            implementation: As in `dot_product_attention`, except that `"cudnn"` is refused.

    Returns:
        The output, `[B, T, N, Hv]`, and the next cache.
    """
    implementation = resolve_implementation(implementation)
    if implementation == "cudnn":
        raise ValueError("implementation='cudnn' cannot read a cache. Use None, 'pallas' or 'xla'.")
    if rotary is not None and not isinstance(rotary, Rotary | RotaryTables):
        raise TypeError(f"rotary must be a pallas_flash.Rotary, RotaryTables or None, got {rotary!r:.80}")
    check_cache(cache)
    query, key, value = check_tokens(query, key, value, cache)
    counts = check_new_lengths(new_lengths, query)
    arguments = Arguments(
        features={
            SoftCap: logits_soft_cap,
            Alibi: alibi_slopes,
            ScoreFunction: score_mod,
            FunctionMask: mask_mod,
        },
        scale=scale,
        local_window_size=local_window_size,
        sinks=sinks,
        precision=precision,
    )
    invariant = checks.as_flag("batch_invariant", batch_invariant)
    if 0 in query.shape:
        return jnp.zeros((*query.shape[:-1], pages_of(cache).values.shape[-1]), query.dtype), cache
    ask = functools.partial(_request, num_tokens=query.shape[1], appends=key is not None)
    seen = window.fill_gaps_behind(cache, local_window_size, counts, query.shape[1], appends=key is not None)
    request = caches.by_sequence(ask, cache.lengths, seen, counts)
    if checks.is_concrete(request):
        _check_room(request, cache.lengths.dtype)
    problem, plain = _describe(query, seen, request, arguments, invariant)
    chosen = passes.choose(problem, plain, implementation, find_target(query))
    output, grown = _step(problem, key, value, cache, Rotation.of(rotary), chosen)
    return output, cache if grown is None else grown


_request = jax.jit(append.request, static_argnames=("num_tokens", "appends"))


@functools.partial(jax.jit, static_argnames="chosen")
def _step(
    problem: CachedProblem,
    key: Array | None,
    value: Array | None,
    cache: Cache,
    rotation: Rotation,
    chosen: Route,
) -> tuple[Array, Any]:
    """Returns the output and the next cache, or None if nothing is appended."""

    def run(problem: CachedProblem, key: Any, value: Any, cache: Cache, rotation: Rotation) -> Any:
        if key is None:
            return passes.attend(problem, rotation, chosen), None
        new = NewTokens(key, value, cache.key_scale, cache.value_scale, rotation)
        output, keys, values = passes.append_and_attend(problem, new, chosen)
        return output, append.advance(with_tokens(cache, keys, values), append.admit(problem.request))

    like = problem.query, None if key is None else cache
    return caches.on_any_mesh(run, like, problem, key, value, cache, rotation)


def _describe(
    query: Array, cache: Cache, request: Request, arguments: Arguments, batch_invariant: bool
) -> tuple[CachedProblem, Problem]:
    """The call over the cache, and over the shapes of plain arrays that could hold the same tokens."""
    pages, dtype = pages_of(cache), checks.at_least_float32(query.dtype)
    admission = append.admit(request)
    key, value = (
        jax.ShapeDtypeStruct((query.shape[0], pages.capacity, *x.shape[2:]), query.dtype)
        for x in (pages.keys, pages.values)
    )
    arguments = dataclasses.replace(
        arguments,
        is_causal=True,
        query_offset=admission.start,
        query_seq_lengths=admission.num_queries,
        key_value_seq_lengths=admission.length,
    )
    plain = make_problem(query, key, value, arguments)  # type: ignore[arg-type]

    def per_head(scale: Array | None) -> Array | None:
        if scale is None:
            return None
        heads = jnp.broadcast_to(scale[:, None], (len(scale), plain.group_size))
        return heads.astype(dtype).reshape(-1)[None, :, None, None]

    band = dataclasses.replace(plain.rules.band, offset=None, query_lengths=None, key_lengths=None)
    descale, value_scale = per_head(cache.key_scale), per_head(cache.value_scale)
    rules = dataclasses.replace(plain.rules, band=band, descale=descale, value_scale=value_scale)
    return CachedProblem(query, pages, rules, request, plain.precision, batch_invariant), plain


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
