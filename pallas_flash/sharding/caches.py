"""A cache on a mesh. Each device attends to its own sequences and key heads."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from pallas_flash.core.operands import map_operands
from pallas_flash.core.pages import Attended, CachedProblem, NewTokens, Pages
from pallas_flash.sharding import auto, replication
from pallas_flash.sharding.layouts import HEADS, KEY_HEADS, Axes, Split, held_axes, layout_of, mesh_of

# The role of the heads of new keys and values. An interleaved pool has twice as many, so it needs another.
_NEW_HEADS = "new_heads"


def on_any_mesh[T](step: Callable[..., T], results_like: Any, *arguments: Any) -> T:
    """Runs `step` with Explicit axes made Auto, and gives its results the shardings of `results_like`."""
    return _with_specs(step, lambda: jax.tree.map(_spec, results_like), arguments)


def by_sequence[T](step: Callable[..., T], lengths: Array, *arguments: Any) -> T:
    """Like `on_any_mesh`, for results whose first axis is sharded like `lengths`."""
    return _with_specs(step, lambda: _spec(lengths), arguments)


def on_every_device[T](step: Callable[..., T], *arguments: Any) -> T:
    """Like `on_any_mesh`, for results that every device holds whole."""
    return _with_specs(step, jax.P, arguments)


def _with_specs[T](step: Callable[..., T], specs: Callable[[], Any], arguments: Any) -> T:
    mesh = mesh_of(arguments)
    if mesh is None or not mesh.explicit_axes:
        return step(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(step, axes=mesh.explicit_axes, out_sharding=specs())(*arguments)


def _spec(x: Array) -> jax.P:
    return jax.typeof(x).sharding.spec


def partitioned[T](run: Callable[..., T], problem: CachedProblem, new: NewTokens | None) -> T:
    """`run`, which returns the result and any new pools, as XLA can partition it."""
    replication.announce(replication.on_mixed_mesh(mesh_of(problem)))  # type: ignore[arg-type]
    layouts = _layouts(problem)
    batch, _, heads, _ = layouts.query
    attended = Attended(layouts.query, jax.P(batch, heads, None) if problem.returns_residual else None)  # type: ignore[arg-type]
    results = attended, None if new is None else layouts.pages.pools
    divide = lambda mesh, sharded: (_divide(sharded, mesh, can_divide_batch=new is None), run)
    arguments = layouts, None if new is None else _new_layouts(new)
    return auto.partitioned(run, divide, (problem, new), arguments, results, is_grouped=True)


def _whole(x: Array) -> jax.P:
    return layout_of(x, 0)


def _layouts(problem: CachedProblem) -> Any:
    """The problem with each leaf replaced by the roles of its axes."""
    pages, by_sequence = problem.pages, functools.partial(layout_of, batch_rank=1)
    heads = KEY_HEADS if pages.num_heads > 1 else None
    pool = layout_of(pages.keys, 1, None, heads) if pages.table is None else jax.P(None, None, heads, None)
    tables = jax.tree.map(by_sequence, (pages.table, pages.table_starts))
    return dataclasses.replace(
        problem,
        query=layout_of(problem.query, 1, None, HEADS),  # type: ignore[arg-type]
        pages=Pages(*jax.tree.map(lambda _: pool, pages.pools), *tables, latent_size=pages.latent_size),  # type: ignore[misc]
        rules=map_operands(lambda x: layout_of(x, 1, HEADS), problem.rules, by_sequence),
        request=jax.tree.map(by_sequence, problem.request),
        query_starts=jax.tree.map(_whole, problem.query_starts),
    )


def _new_layouts(new: NewTokens) -> Any:
    tokens = jax.tree.map(lambda x: layout_of(x, 0, None, None, _NEW_HEADS), (new.key, new.value))
    scales = jax.tree.map(lambda x: layout_of(x, 0, _NEW_HEADS), (new.key_scale, new.value_scale))
    return NewTokens(*tokens, *scales, jax.tree.map(_whole, new.rotation))  # type: ignore[call-arg]


def _divide(problem: Any, mesh: Any, can_divide_batch: bool) -> Callable[[str | None], Axes]:
    """The mesh axes of each role. The cache is the large array, so its sharding counts before the query's."""
    query, pages = problem.query, problem.pages

    def first_even(size: int, taken: Axes, *candidates: Axes) -> Axes:
        is_even = lambda axes: size % math.prod(mesh.shape[axis] for axis in axes) == 0
        return next((axes for axes in candidates if axes and is_even(axes) and not {*axes} & {*taken}), ())

    num_heads = query.shape[2] if pages.num_heads == 1 else pages.num_heads
    heads = first_even(num_heads, (), held_axes(pages.keys)[2], held_axes(query)[2])
    owner = pages.keys if pages.table is None else pages.table
    batch = first_even(query.shape[0], heads, held_axes(owner)[0], held_axes(query)[0])
    split = Split(mesh, (batch if can_divide_batch and problem.query_starts is None else (),), heads)
    return lambda role: split.axes(KEY_HEADS if role == _NEW_HEADS else role)
