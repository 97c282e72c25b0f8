"""The call for engines that keep their own pages."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_flash.api import step as steps
from pallas_flash.api.step import Outcome, Step
from pallas_flash.cache import append, passes
from pallas_flash.cache.caches import check_dtype, check_latent, read_scale
from pallas_flash.cache.checks import check_capacity, check_packed_query, check_tokens, check_tree_mask
from pallas_flash.core import checks
from pallas_flash.core.admission import Request
from pallas_flash.core.features.rotary import Rotation
from pallas_flash.core.pages import CachedProblem, Pages, Pools
from pallas_flash.dispatch import Route
from pallas_flash.dispatch.target import find_target
from pallas_flash.sharding import caches
from pallas_flash.transforms import symbolic

type Integers = ArrayLike | Sequence[int]


def ragged_paged_attention(
    query: ArrayLike,
    pages: ArrayLike | tuple[ArrayLike, ArrayLike],
    lengths: Integers,
    page_table: Integers | Sequence[Sequence[int]],
    query_starts: Integers,
    num_sequences: Integers | None = None,
    *,
    key: ArrayLike | None = None,
    value: ArrayLike | None = None,
    value_dim: int | None = None,
    page_starts: Integers | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    is_causal: bool = True,
    tree_mask: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    logits_soft_cap: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[[Array, Array, Array, Array, Array], ArrayLike] | None = None,
    mask_mod: Callable[[Array, Array, Array, Array], ArrayLike] | None = None,
    return_residual: bool = False,
    batch_invariant: bool = False,
    implementation: str | None = None,
) -> Any:
    """Attention of the new tokens of many sequences, packed end to end, over a pool of pages.

    All but the shapes may be traced, so one compilation serves any mix of prompts, chunks and single tokens.
    Rows that no sequence owns give zeros. A sequence that lacks a page which it needs, or whose length is
    less than its number of rows, gives NaN, and nothing is written for it.

    Args:
        query: `[tokens, N, H]`. A sequence's queries are its last tokens.
        pages: `[P, page_size, 2K, H]`, with keys in the even heads and values in the odd ones. Or a pair of
            keys `[P, page_size, K, H]` and values `[P, page_size, K, Hv]`. Or see `value_dim`.
        lengths: `[B]`, each sequence's tokens, with those of this step.
        page_table: `[B, pages]`: token j of sequence b lies in page `page_table[b, j // page_size]`. An entry
            outside `[0, P)` stands for no page. Those past a length or wholly behind the window are ignored.
        query_starts: `[B + 1]`, never decreasing: sequence b owns the rows from the b-th to the next.
        num_sequences: An int, or an array of one. Sequences from this one on are ignored.
        key: `[tokens, K, H]`, to be written to the pages first. Donate those, and that is in place.
        value: `[tokens, K, Hv]`, likewise.
        value_dim: Makes `pages` a latent pool, `[P, page_size, K, H]`, whose first `value_dim` channels are
            the values. Then `value` and `value_scale` are None.
        page_starts: `[B]`, where each sequence's entries start in a `page_table` that has one axis.
        key_scale: One number or `[K]`. The pages hold the keys divided by it, as FP8 needs.
        value_scale: The same for values.
        tree_mask: bool `[tokens, W]`: which of its own sequence's first W new tokens a query sees, among
            those that the other masks show. The older tokens stay visible.
        return_residual: Whether to return each row's log-sum-exp too, float32 `[tokens, N]`.
        batch_invariant: Whether a sequence's bits must not depend on the other sequences.
        is_causal, scale, local_window_size, logits_soft_cap, alibi_slopes, sinks, score_mod, mask_mod,
            implementation: As in `dot_product_attention`, with positions counted from the start of the
            sequence. `"cudnn"` is refused.

    Returns:
        The output, `[tokens, N, Hv]`. Or a tuple, in which the residual follows if it is asked for, and then
        the new pages if `key` is given.
    """
    implementation = steps.read_implementation(implementation)
    batch = _read_batch(lengths)
    lengths = _integers("lengths", lengths, batch)
    table = _read_table(page_table, page_starts, batch)
    pool = Pages(*_read_pools(pages, value_dim, value_scale), *table, checks.as_python(value_dim))
    check_capacity("page_table", pool)
    query = check_packed_query(query, pool, batch)
    tokens = jax.tree.map(lambda x: x[None], (query, *check_tokens(query, key, value, pool)))
    named = {"key_scale": key_scale, "value_scale": value_scale}
    scales = [None if x is None else read_scale(name, x, pool.num_heads) for name, x in named.items()]
    bounds = _read_bounds(query_starts, num_sequences, batch, len(query))
    tree = check_tree_mask(tree_mask, query.shape[:1])
    arguments = steps.arguments_of(
        logits_soft_cap,
        alibi_slopes,
        score_mod,
        mask_mod,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        sinks=sinks,
    )
    invariant = checks.as_flag("batch_invariant", batch_invariant)
    returns_residual = checks.as_flag("return_residual", return_residual)
    ask = functools.partial(_request, num_tokens=len(query), reach=steps.known_reach(local_window_size))
    request, starts = caches.on_every_device(ask, pool, lengths, *bounds)
    step = Step(*tokens, pool, *scales, starts, tree)  # type: ignore[call-arg]
    if 0 in (*query.shape, *batch):
        outcome = steps.nothing_to_do(step, returns_residual)
    else:
        problem = steps.describe(step, request, arguments, invariant, returns_residual)
        outcome = _run(problem, step, passes.choose(problem, implementation, find_target(query)))
    results: tuple[Any, ...] = steps.results(outcome, is_packed=True)
    if key is not None:
        keys, values = outcome.pools or pool.pools
        results += (keys if values is None else (keys, values),)
    return results if len(results) > 1 else results[0]


@functools.partial(jax.jit, static_argnames=("num_tokens", "reach"))
def _request(
    pages: Pages,
    lengths: Array,
    starts: Array,
    num_sequences: Array | None,
    num_tokens: int,
    reach: int | None,
) -> tuple[Request, Array]:
    """Also returns `query_starts`, within the rows and with no rows for the sequences that are ignored."""
    if num_sequences is not None:
        last = num_sequences.clip(0, len(lengths))
        starts = jnp.where(jnp.arange(len(starts), dtype=jnp.int32) < last, starts, starts[last])
    counts, is_outside = jnp.diff(starts), (starts[:-1] < 0) | (starts[1:] > num_tokens)
    arrays = jax.tree.map(append.operand, (lengths - counts, is_outside, counts, None, None))
    request = Request(*arrays, num_tokens, pages.capacity, True, reach)  # type: ignore[call-arg]
    return append.with_room(request, pages), starts.clip(0, num_tokens)


@functools.partial(jax.jit, static_argnames="route")
def _run(problem: CachedProblem, step: Step, route: Route) -> Outcome:
    like = Outcome(step.query, steps.like_residual(problem), None if step.key is None else step.pages.pools)
    run = functools.partial(steps.run, rotation=Rotation.of(None), route=route)
    return caches.on_any_mesh(run, like, problem, step)


def _read_batch(lengths: Any) -> tuple[int]:
    shape: Any = np.shape(lengths) if isinstance(lengths, Sequence) else getattr(lengths, "shape", ())
    if len(shape) != 1:
        raise ValueError(f"lengths must have shape [sequences], got shape {shape}")
    return (shape[0],)


def _integers(name: str, given: Any, *shapes: tuple[int, ...]) -> Array:
    """As int32. With no `shapes`, any will do."""
    on_host = checks.host_integers(given)
    array = checks.as_array(name, given if on_host is None else checks.saturated(on_host), jnp.integer)
    if shapes and array.shape not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, got {array.shape}")
    return checks.saturated(array)


def _read_pools(pages: Any, value_dim: Any, value_scale: Any) -> Pools:
    is_pair = isinstance(pages, tuple | list)
    if is_pair and (len(pages) != 2 or value_dim is not None):
        raise ValueError(
            "pages must be one array, or a pair of keys and values with no value_dim, got "
            f"{len(pages)} arrays and value_dim={value_dim}"
        )
    keys, *values = (checks.as_array("pages", x, jnp.floating) for x in (pages if is_pair else [pages]))
    for pool in (keys, *values):
        if pool.ndim != 4 or symbolic.is_needed(pool.shape) or 0 in pool.shape:
            raise ValueError(
                f"pages must have the fixed shape [pages, page_size, heads, head_size], got {pool.shape}"
            )
    check_dtype("The dtype of pages", keys.dtype)
    if values and (values[0].shape[:-1], values[0].dtype) != (keys.shape[:-1], keys.dtype):
        raise ValueError(
            f"The values in pages must match the keys, {keys.dtype}{list(keys.shape)}, in all but the last "
            f"axis, got {values[0].dtype}{list(values[0].shape)}"
        )
    if value_dim is not None:
        check_latent("value_dim", value_dim, keys.shape[-1], value_scale)
    elif not values and keys.shape[2] % 2:
        raise ValueError(
            f"pages must have an even number of heads, keys and values in turn, got the shape {keys.shape}. "
            "For a latent pool give value_dim, and for separate pools a pair."
        )
    return keys, values[0] if values else None


def _read_table(page_table: Any, page_starts: Any, batch: tuple[int]) -> tuple[Array, Array | None]:
    table = _integers("page_table", page_table)
    leading = batch if page_starts is None else ()
    if table.shape[:-1] != leading or not table.ndim or not table.shape[-1]:
        raise ValueError(
            f"page_table must have shape [{batch[0]}, pages], or [pages] with page_starts, "
            f"got {table.shape} with{'out' * (page_starts is None)} page_starts"
        )
    if page_starts is None:
        return table, None
    return table[None], _integers("page_starts", page_starts, batch)


def _read_bounds(
    query_starts: Any, num_sequences: Any, batch: tuple[int], num_tokens: int
) -> tuple[Array, Array | None]:
    starts = _integers("query_starts", query_starts, (batch[0] + 1,))
    count = None if num_sequences is None else _integers("num_sequences", num_sequences, (), (1,)).reshape(())
    if not checks.is_readable(num_sequences):
        return starts, count
    used = batch[0] if num_sequences is None else np.asarray(num_sequences).item()
    if not 0 <= used <= batch[0]:
        raise ValueError(f"num_sequences must be from 0 to the {batch[0]} of lengths, got {used}")
    if checks.is_readable(query_starts):
        given = np.asarray(query_starts)[: used + 1]
        if given[0] < 0 or given[-1] > num_tokens or (given[1:] < given[:-1]).any():
            raise ValueError(
                f"query_starts must never decrease, and lie from 0 to query's {num_tokens} tokens, "
                f"got {given}"
            )
    return starts, count
