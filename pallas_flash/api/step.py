"""What `cached_attention` and `ragged_paged_attention` share: a step's problem, and its way to a result."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.api.arguments import Arguments, make_problem
from pallas_flash.cache import append, passes
from pallas_flash.core import checks
from pallas_flash.core.admission import Request
from pallas_flash.core.features import tree
from pallas_flash.core.features.mask_mod import FunctionMask
from pallas_flash.core.features.rotary import Rotation
from pallas_flash.core.features.scores import Alibi, ScoreFunction, SoftCap
from pallas_flash.core.pages import CachedProblem, NewTokens, Pages, Pools
from pallas_flash.dispatch import Route
from pallas_flash.dispatch.implementation import resolve_implementation


class Step(NamedTuple):
    """The arrays of a call, checked. Packed tokens have a batch axis of size 1."""

    query: Array
    key: Array | None
    value: Array | None
    pages: Pages
    key_scale: Array | None
    value_scale: Array | None
    query_starts: Array | None
    tree_mask: Array | None


class Outcome(NamedTuple):
    output: Array
    residual: Array | None
    pools: Pools | None  # None if nothing was appended.


def read_implementation(implementation: str | None) -> str | None:
    if (implementation := resolve_implementation(implementation)) == "cudnn":
        raise ValueError("implementation='cudnn' cannot read a cache. Use None, 'pallas' or 'xla'.")
    return implementation


def arguments_of(logits_soft_cap: Any, alibi_slopes: Any, score_mod: Any, mask_mod: Any, **rest: Any) -> Any:
    features = {
        SoftCap: logits_soft_cap,
        Alibi: alibi_slopes,
        ScoreFunction: score_mod,
        FunctionMask: mask_mod,
    }
    return Arguments(features=features, **rest)  # type: ignore[arg-type]


def known_reach(window: Any) -> int | None:
    """Under a traced window, a call needs the pages of all tokens."""
    return checks.window_reach(checks.split_window(window, 0)[0])


def describe(
    step: Step, request: Request, arguments: Arguments, batch_invariant: bool, returns_residual: bool
) -> CachedProblem:
    """The rules are those of the same call on plain arrays that could hold the cache's tokens."""
    query, pages, dtype = step.query, step.pages, checks.at_least_float32(step.query.dtype)
    start, count, length, _ = (x[:, 0, 0, 0] for x in request.admit())
    shapes = query.shape[1:], *((pages.capacity, pages.num_heads, size) for size in pages.head_sizes)
    arrays: Any = (jax.ShapeDtypeStruct((start.shape[0], *shape), query.dtype) for shape in shapes)
    places = {"query_offset": start, "query_seq_lengths": count, "key_value_seq_lengths": length}
    plain = make_problem(*arrays, dataclasses.replace(arguments, **places))  # type: ignore[call-arg, arg-type]

    def per_head(scale: Array | None) -> Array | None:
        if scale is None:
            return None
        heads = jnp.broadcast_to(scale[:, None], (len(scale), plain.group_size))
        return heads.astype(dtype).reshape(-1)[None, :, None, None]

    masks, scale = plain.rules.masks, plain.rules.given_scale
    if (key_scale := per_head(step.key_scale)) is not None:
        scale = key_scale * plain.rules.scale
    if step.tree_mask is not None:
        first_rows = None if step.query_starts is None else append.operand(step.query_starts[:-1])
        masks = (*masks, tree.TreeMask.of(step.tree_mask, append.operand(start), first_rows))
    rules = dataclasses.replace(
        plain.rules,
        band=dataclasses.replace(plain.rules.band, offset=None, query_lengths=None, key_lengths=None),
        masks=masks,
        given_scale=scale,
        value_scale=per_head(step.value_scale if pages.latent_size is None else step.key_scale),
    )
    flags = plain.precision, batch_invariant, returns_residual
    return CachedProblem(query, pages, rules, request, step.query_starts, *flags)


def run(problem: CachedProblem, step: Step, rotation: Rotation, route: Route) -> Outcome:
    if step.tree_mask is not None and rotation.embedding is not None and rotation.positions is None:
        first = problem.by_row(problem.request.admit().start)
        positions = first + tree.depths(step.tree_mask, problem.places().positions - first)
        rotation = dataclasses.replace(rotation, positions=positions)
    if step.key is None:
        (output, log_sum_exp), pools = passes.attend(problem, rotation, route), None
    else:
        new = NewTokens(step.key, step.value, step.key_scale, step.value_scale, rotation)
        (output, log_sum_exp), pools = passes.append_and_attend(problem, new, route)
    if log_sum_exp is None:
        return Outcome(output, None, pools)
    residual = jnp.where(problem.places().is_real[..., None], log_sum_exp.mT.astype(jnp.float32), -jnp.inf)
    return Outcome(output, residual + problem.by_row(problem.request.poison())[..., None], pools)


def like_residual(problem: CachedProblem) -> Array | None:
    """An array that is sharded as the residual is to be."""
    return problem.query[..., 0] if problem.returns_residual else None


def nothing_to_do(step: Step, returns_residual: bool) -> Outcome:
    """For queries with an empty axis."""
    rows = step.query.shape[:-1]
    output = jnp.zeros((*rows, step.pages.head_sizes[1]), step.query.dtype)
    return Outcome(output, jnp.zeros(rows, jnp.float32) if returns_residual else None, None)


def results(outcome: Outcome, is_packed: bool) -> tuple[Array, ...]:
    """The output, and any residual, in the shapes of the user's query."""
    return tuple(x[0] if is_packed else x for x in outcome[:2] if x is not None)
