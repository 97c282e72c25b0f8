"""How a pass divides over the devices of a mesh, and the rule that tells XLA so on an Auto mesh.

Sequences and heads are independent, so each device runs the whole pass on its share of them. Only the
gradients of what several devices share have to be summed.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning

from pallas_flash.core.operands import map_operands
from pallas_flash.core.problem import Cotangents, Gradients, Problem, Result, Wanted

type Axes = tuple[Any, ...]  # Names of mesh axes, the major one first.

# A layout is a `PartitionSpec` of roles: these, and "batch0", "batch1", ... An axis of size 1 has none.
HEADS, KEY_HEADS, QUERIES, KEYS = "heads", "key_heads", "queries", "keys"


class Split(NamedTuple):
    """The mesh axes over which a call's work is divided."""

    mesh: Any
    batch: tuple[Axes, ...]
    heads: Axes
    sequence: Axes = ()

    def axes(self, role: str | None) -> Axes:
        by_role = {HEADS: self.heads, KEY_HEADS: self.heads, QUERIES: self.sequence, KEYS: self.sequence}
        return (by_role | {f"batch{n}": axes for n, axes in enumerate(self.batch)}).get(role or "", ())

    def count(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)


def mesh_of(problem: Problem) -> Any:
    """The current mesh, else that in the type of any array, else None."""
    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(problem)),
    ]
    return next((mesh for mesh in meshes if not mesh.empty), None)


def spec_from(axes: Iterable[Axes]) -> jax.P:
    return jax.P(*(names or None for names in axes))


def axes_of(spec: jax.P, rank: int) -> list[Axes]:
    entries = [*spec.partitions, *[None] * (rank - len(spec))]
    return [() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in entries]


def layout_of(x: Any, batch_rank: int, *trailing: str | None) -> jax.P:
    roles = itertools.chain((f"batch{n}" for n in range(batch_rank)), trailing, itertools.repeat(None))
    return jax.P(*(role if size != 1 else None for size, role in zip(x.shape, roles, strict=False)))


def layouts(problem: Problem) -> Any:
    """The problem with each leaf replaced by its layout."""
    rank = len(problem.batch_shape)
    key = layout_of(problem.key, rank, KEYS, KEY_HEADS)
    operand, table = lambda x: layout_of(x, rank, HEADS, QUERIES, KEYS), lambda x: layout_of(x, rank)
    inputs: list[Any] = [layout_of(problem.query, rank, QUERIES, HEADS), key, key]
    return Problem(
        inputs[0], inputs[1], inputs[2], map_operands(operand, problem.rules, table), problem.precision
    )


def row_layouts(problem: Problem, tree: Any) -> Any:
    """The layouts of arrays that are shaped like the output, or like the statistics."""
    rank = len(problem.batch_shape)
    roles = {rank + 3: (QUERIES, HEADS), rank + 2: (HEADS, QUERIES)}
    return jax.tree.map(lambda x: layout_of(x, rank, *roles[x.ndim]), tree)


def own_key_heads(x: Array, axes: Axes, num_heads: int, group_size: int) -> Array:
    """Of the key heads that devices share along `axes`, those that this one's query heads use."""
    if not axes:
        return x
    first, step = lax.axis_index(axes) * num_heads, math.gcd(num_heads, group_size)
    if step in (num_heads, group_size):
        return lax.dynamic_slice_in_dim(x, first // group_size, num_heads // step, axis=-2)
    # The device's heads begin or end inside a group, so it repeats key heads until its groups are equal.
    return jnp.take(
        x, (first + jnp.arange(0, num_heads, step, dtype=jnp.int32)) // group_size, axis=-2, mode="clip"
    )


def forward(run: Callable[[Problem], Result], problem: Problem) -> Result:
    """`run`, as XLA can partition it."""

    def on_device(share: _Share, problem: Problem) -> Result:
        return run(share.select(problem))

    return _partitioned(run, on_device, (problem,), row_layouts(problem, jax.eval_shape(run, problem)))


def backward(
    run: Callable[..., Gradients], wanted: Wanted, problem: Problem, result: Result, cotangents: Cotangents
) -> Gradients:
    given = layouts(problem)
    operands = jax.tree.leaves(given.rules.features)
    gradient_layouts = Gradients(given.query, given.key, given.value, tuple(operands[n] for n in wanted))

    def on_device(share: _Share, problem: Problem, *rest: Any) -> Gradients:
        local = run(share.select(problem), *rest)
        key, value = share.scatter(local.key, problem.key), share.scatter(local.value, problem.value)
        return jax.tree.map(share.total, local._replace(key=key, value=value), gradient_layouts)

    return _partitioned(run, on_device, (problem, result, cotangents), gradient_layouts)


def is_needed(problem: Problem) -> bool:
    """Whether XLA may shard the call.

    Types show no mesh under `jit(in_shardings=...)`, so without one any machine with several devices counts.
    """
    mesh = mesh_of(problem)
    return jax.device_count() > 1 if mesh is None else any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


class _Share(NamedTuple):
    """One device's part of a pass on an Auto mesh."""

    split: Split
    key_axes: Axes  # Those of `split.heads` that divide the key heads too.
    num_heads: int
    group_size: int
    has_one_key_head: bool

    @classmethod
    def of(cls, mesh: Any, problem: Any) -> "_Share":
        """Follows the query's sharding. Along the sequence and within a head, XLA has to gather."""
        *batch, _, heads, _ = _even_axes(problem.query)
        split, key_axes = Split(mesh, tuple(batch), heads), _even_axes(problem.key)[-2]
        if problem.group_size == 1 or key_axes != heads[: len(key_axes)]:
            key_axes = heads if problem.num_key_heads % split.count(heads) == 0 else ()
        num_heads = problem.num_heads // split.count(heads)
        return cls(split, key_axes, num_heads, problem.group_size, problem.num_key_heads == 1)

    def axes(self, role: str | None) -> Axes:
        return self.key_axes if role == KEY_HEADS else self.split.axes(role)

    def sharding(self, layout: jax.P) -> jax.NamedSharding:
        return jax.NamedSharding(self.split.mesh, spec_from(map(self.axes, layout)))

    def select(self, problem: Problem) -> Problem:
        key, value = map(self._own, (problem.key, problem.value))
        return Problem(problem.query, key, value, problem.rules, problem.precision)

    def scatter(self, gradient: Array, like: Array) -> Array:
        return jax.vjp(self._own, like)[1](gradient)[0]

    def total(self, gradient: Array, layout: jax.P) -> Array:
        """Sums over the devices that share the array and have done different work."""
        held = [axis for role in layout for axis in self.axes(role)]
        axes = tuple(
            axis for axis in itertools.chain(*self.split.batch, self.split.heads) if axis not in held
        )
        return lax.psum(gradient, axes) if axes else gradient

    def _own(self, x: Array) -> Array:
        shared = () if self.has_one_key_head else self.split.heads[len(self.key_axes) :]
        return own_key_heads(x, shared, self.num_heads, self.group_size)


def _even_axes(x: Any) -> list[Axes]:
    """The mesh axes of each of an array's axes, where they divide it evenly."""
    if not isinstance(x.sharding, jax.NamedSharding):
        return [()] * x.ndim
    sizes = x.sharding.mesh.shape
    pairs = zip(x.shape, axes_of(x.sharding.spec, x.ndim), strict=True)
    return [() if size % math.prod(sizes[axis] for axis in axes) else axes for size, axes in pairs]


def _partitioned[T](
    run: Callable[..., T], on_device: Callable[..., T], arguments: Any, result_layouts: Any
) -> T:
    problem, *rest = arguments
    argument_layouts = (layouts(problem), *row_layouts(problem, rest))

    def partition(mesh: Any, shapes: Any, _: Any) -> Any:
        mesh = named_mesh(mesh, shapes[0].query)
        share = _Share.of(mesh, shapes[0])
        shardings = jax.tree.map(share.sharding, (result_layouts, argument_layouts))
        return mesh, without_mesh(functools.partial(on_device, share)), *shardings

    partitioned = custom_partitioning(lambda *arguments: run(*arguments))
    rule = sharding_rule(argument_layouts, result_layouts, is_grouped=problem.group_size > 1)
    partitioned.def_partition(partition, sharding_rule=rule)
    return partitioned(*arguments)


def named_mesh(mesh: Any, x: Any) -> Any:
    """XLA may name no axes, as when some are manual. Then every device of `x` does all of the work."""
    if not mesh.empty:
        return mesh
    return jax.sharding.Mesh(sorted(x.sharding.device_set, key=lambda device: device.id), ("all",))


def without_mesh[T](run: Callable[..., T]) -> Callable[..., T]:
    """`run`, for the share of one device."""

    def alone(*arguments: Any) -> T:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return run(*arguments)

    return alone


def sharding_rule(arguments: Any, results: Any, *, is_grouped: bool) -> str:
    """Axes of one name are sharded alike. Grouped key heads keep a sharding of their own."""
    unique = (f"own{n}" for n in itertools.count())

    def name(role: str | None) -> str:
        if role is None or role in (QUERIES, KEYS):
            return next(unique)
        return HEADS if role == KEY_HEADS and not is_grouped else role

    def spell(tree: Any) -> str:
        return ", ".join(" ".join(map(name, layout)) for layout in jax.tree.leaves(tree))

    return f"{spell(arguments)} -> {spell(results)}"
