"""On an Auto mesh, XLA decides the sharding. These rules tell it how a pass divides."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning

from pallas_flash.core.problem import Cotangents, Gradients, Problem, Result, Tangents, Wanted
from pallas_flash.dispatch import Route
from pallas_flash.sharding import chunks, layouts, replication
from pallas_flash.sharding.layouts import HEADS, KEY_HEADS, KEYS, Axes, Split, row_layouts
from pallas_flash.transforms.passes import Backward, Forward, FusedTangent, Placement

# The mesh axes of each role, and what one device runs.
type Division = tuple[Callable[[str | None], Axes], Callable[..., Any]]


@dataclasses.dataclass(frozen=True)
class AutoMesh(Placement):
    def run_forward(self, problem: Problem, route: Route) -> Result:
        if not is_needed(problem):
            return route.forward(problem)
        run = Forward(route)

        def on_device(share: _Share, problem: Problem) -> Result:
            return run(share.select(problem))

        def announce(split: Split, sharded: Any) -> None:  # Only this pass does, so a call warns once.
            replication.announce(replication.on_auto_mesh(split, sharded, route))

        results = row_layouts(problem, jax.eval_shape(run, problem))
        return _partitioned(run, on_device, (problem,), results, announce)

    def run_backward(
        self, problem: Problem, result: Result, cotangents: Cotangents, route: Route, wanted: Wanted
    ) -> Gradients:
        if not is_needed(problem):
            return route.backward(problem, result, cotangents, wanted)
        run, given = Backward(route, wanted), layouts.problem_layouts(problem)
        operands = jax.tree.leaves(given.rules.features)
        gradient_layouts = Gradients(given.query, given.key, given.value, tuple(operands[n] for n in wanted))

        def on_device(share: _Share, problem: Problem, *rest: Any) -> Gradients:
            own = share.select(problem)
            local = Backward(route, chunks.wanted_in(own, problem, wanted))(own, *rest)
            key, value = share.scatter(local.key, problem.key), share.scatter(local.value, problem.value)
            return jax.tree.map(share.total, local._replace(key=key, value=value), gradient_layouts)

        return _partitioned(run, on_device, (problem, result, cotangents), gradient_layouts)

    def run_tangent(self, problem: Problem, result: Result, tangents: Tangents, route: Route) -> Any:
        if not is_needed(problem):
            return route.tangent(problem, result, tangents)
        run = FusedTangent(route)

        def on_device(share: _Share, problem: Problem, result: Result, tangents: Tangents) -> list[Array]:
            own, (key, value) = share.select(problem), jax.tree.map(share.own_heads, tangents[1:3])
            places = chunks.wanted_in(own, problem, tuple(tangents.operands))
            operands = dict(zip(places, tangents.operands.values(), strict=True))
            return run(own, result, tangents._replace(key=key, value=value, operands=operands))

        results = row_layouts(problem, [result.output, result.statistics.log_sum_exp])
        return _partitioned(run, on_device, (problem, result, tangents), results)


def is_needed(problem: Problem) -> bool:
    """Whether XLA may shard the call.

    Types show no mesh under `jit(in_shardings=...)`, so without one any machine with several devices counts.
    """
    mesh = layouts.mesh_of(problem)
    return jax.device_count() > 1 if mesh is None else any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def find_split(mesh: Any, problem: Any) -> Split:
    """Follows the query's sharding. XLA gathers the keys, and whatever is sharded within a head."""
    *batch, sequence, heads, _ = _even_axes(problem.query)
    split = Split(mesh, tuple(batch), heads, sequence)
    return (
        split._replace(sequence=()) if chunks.cuts_through_scales(problem, split.count(sequence)) else split
    )


class _Share(NamedTuple):
    """One device's part of a pass on an Auto mesh."""

    split: Split
    key_axes: Axes  # Those of `split.heads` that divide the key heads too.
    num_heads: int
    group_size: int
    has_one_key_head: bool

    @classmethod
    def of(cls, mesh: Any, problem: Any) -> "_Share":
        split, key_axes = find_split(mesh, problem), _even_axes(problem.key)[-2]
        heads = split.heads
        if problem.group_size == 1 or key_axes != heads[: len(key_axes)]:
            key_axes = heads if problem.num_key_heads % split.count(heads) == 0 else ()
        num_heads = problem.num_heads // split.count(heads)
        return cls(split, key_axes, num_heads, problem.group_size, problem.num_key_heads == 1)

    def axes(self, role: str | None) -> Axes:
        return self.key_axes if role == KEY_HEADS else self.split.axes(role)

    def select(self, problem: Problem) -> Problem:
        key, value = map(self.own_heads, (problem.key, problem.value))
        return chunks.on_this_device(dataclasses.replace(problem, key=key, value=value), self.split)

    def scatter(self, gradient: Array, like: Array) -> Array:
        return jax.vjp(self.own_heads, like)[1](gradient)[0]

    def total(self, gradient: Array, layout: jax.P) -> Array:
        """Sums over the devices that share the array and have done different work."""
        held = [axis for role in layout for axis in self.axes(role)]
        axes = tuple(axis for axis in self.split.all_axes if axis not in held)
        return lax.psum(gradient, axes) if axes else gradient

    def own_heads(self, x: Array) -> Array:
        shared = () if self.has_one_key_head else self.split.heads[len(self.key_axes) :]
        return layouts.own_key_heads(x, shared, self.num_heads, self.group_size)


def _even_axes(x: Any) -> list[Axes]:
    """The mesh axes of each of an array's axes, where they divide it evenly."""
    pairs = zip(x.shape, layouts.held_axes(x), strict=True)
    return [() if size % math.prod(x.sharding.mesh.shape[a] for a in axes) else axes for size, axes in pairs]


def _partitioned[T](
    run: Callable[..., T],
    on_device: Callable[..., T],
    arguments: Any,
    results: Any,
    on_split: Callable[[Split, Any], None] = lambda split, problem: None,
) -> T:
    def divide(mesh: Any, problem: Any) -> Division:
        share = _Share.of(mesh, problem)
        on_split(share.split, problem)
        return share.axes, functools.partial(on_device, share)

    problem, *rest = arguments
    roles = (layouts.problem_layouts(problem), *(layouts.layouts_beside(problem, x) for x in rest)), results
    return partitioned(run, divide, arguments, *roles, is_grouped=problem.group_size > 1)


def partitioned[T](
    run: Callable[..., T],
    divide: Callable[[Any, Any], Division],
    arguments: Any,
    argument_layouts: Any,
    result_layouts: Any,
    *,
    is_grouped: bool,
) -> T:
    """`run(*arguments)`, as XLA can partition it. `divide` gets the mesh and the sharded problem."""

    def partition(mesh: Any, shapes: Any, _: Any) -> Any:
        if mesh.empty:  # XLA may name no axes, as when some are manual. Then every device does all the work.
            devices = sorted(shapes[0].query.sharding.device_set, key=lambda device: device.id)
            mesh = jax.sharding.Mesh(devices, ("all",))
        axes, on_device = divide(mesh, shapes[0])

        def alone(*arguments: Any) -> T:
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return on_device(*arguments)

        sharding = lambda layout: jax.NamedSharding(mesh, layouts.spec_from(map(axes, layout)))
        return mesh, alone, *jax.tree.map(sharding, (result_layouts, argument_layouts))

    call = custom_partitioning(lambda *arguments: run(*arguments))
    call.def_partition(partition, sharding_rule=_sharding_rule(argument_layouts, result_layouts, is_grouped))
    return call(*arguments)


def _sharding_rule(arguments: Any, results: Any, is_grouped: bool) -> str:
    """Axes of one name are sharded alike. Grouped key heads keep a sharding of their own."""
    unique = (f"own{n}" for n in itertools.count())

    def name(role: str | None) -> str:
        if role is None or role == KEYS:
            return next(unique)
        return HEADS if role == KEY_HEADS and not is_grouped else role

    def spell(tree: Any) -> str:
        return ", ".join(" ".join(map(name, layout)) for layout in jax.tree.leaves(tree))

    return f"{spell(arguments)} -> {spell(results)}"
