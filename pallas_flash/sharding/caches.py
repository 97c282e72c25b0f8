"""A cache on a mesh. Each device attends to its own sequences and key heads."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from pallas_flash.core.operands import map_operands
from pallas_flash.core.pages import CachedProblem, Pages
from pallas_flash.sharding import auto, replication
from pallas_flash.sharding.layouts import HEADS, KEY_HEADS, Axes, Split, held_axes, layout_of, mesh_of


def on_any_mesh[T](step: Callable[..., T], results_like: Any, *arguments: Any) -> T:
    """Runs `step` with Explicit axes made Auto, and gives its results the shardings of `results_like`."""
    return _with_specs(step, lambda: jax.tree.map(_spec, results_like), arguments)


def by_sequence[T](step: Callable[..., T], lengths: Array, *arguments: Any) -> T:
    """Like `on_any_mesh`, for results whose first axis is sharded like `lengths`."""
    return _with_specs(step, lambda: _spec(lengths), arguments)


def _with_specs[T](step: Callable[..., T], specs: Callable[[], Any], arguments: Any) -> T:
    mesh = mesh_of(arguments)
    if mesh is None or not mesh.explicit_axes:
        return step(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(step, axes=mesh.explicit_axes, out_sharding=specs())(*arguments)


def _spec(x: Array) -> jax.P:
    return jax.typeof(x).sharding.spec


def partitioned(run: Callable[[CachedProblem], Array], problem: CachedProblem) -> Array:
    """`run`, as XLA can partition it."""
    replication.announce(replication.on_mixed_mesh(mesh_of(problem)))  # type: ignore[arg-type]
    layouts = _layouts(problem)
    divide = lambda mesh, sharded: (_divide(sharded, mesh), run)
    return auto.partitioned(run, divide, (problem,), (layouts,), layouts.query, is_grouped=True)


def _layouts(problem: CachedProblem) -> Any:
    """The problem with each leaf replaced by the roles of its axes."""
    pages, by_sequence = problem.pages, functools.partial(layout_of, batch_rank=1)
    if pages.table is None:
        keys: Any = layout_of(pages.keys, 1, None, KEY_HEADS)
    else:
        keys = layout_of(pages.keys, 0, None, None, KEY_HEADS)
    return CachedProblem(
        layout_of(problem.query, 1, None, HEADS),  # type: ignore[arg-type]
        Pages(keys, keys, jax.tree.map(by_sequence, pages.table)),
        map_operands(lambda x: layout_of(x, 1, HEADS), problem.rules, by_sequence),
        jax.tree.map(by_sequence, problem.request),
        problem.precision,
        problem.batch_invariant,
    )


def _divide(problem: Any, mesh: Any) -> Callable[[str | None], Axes]:
    """The mesh axes of each role. The cache is the large array, so its sharding counts before the query's."""
    query, pages = problem.query, problem.pages

    def first_even(size: int, taken: Axes, *candidates: Axes) -> Axes:
        is_even = lambda axes: size % math.prod(mesh.shape[axis] for axis in axes) == 0
        return next((axes for axes in candidates if axes and is_even(axes) and not {*axes} & {*taken}), ())

    num_heads = query.shape[2] if pages.keys.shape[2] == 1 else pages.keys.shape[2]
    heads = first_even(num_heads, (), held_axes(pages.keys)[2], held_axes(query)[2])
    owner = pages.keys if pages.table is None else pages.table
    batch = first_even(query.shape[0], heads, held_axes(owner)[0], held_axes(query)[0])
    return Split(mesh, (batch,), heads).axes
