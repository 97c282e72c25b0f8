"""How a pass divides over the devices of a mesh.

Sequences, heads and queries are independent, so each device runs the whole pass on its share of them. Only
the gradients of what several devices share have to be summed.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.operands import is_capture, map_operands
from pallas_flash.core.problem import Problem, Tangents

type Axes = tuple[Any, ...]  # Names of mesh axes, the major one first.

# A layout is a `PartitionSpec` of roles: these, and "batch0", "batch1", ... An axis of size 1 has none.
HEADS, KEY_HEADS, QUERIES, KEYS = "heads", "key_heads", "queries", "keys"


class Split(NamedTuple):
    """The mesh axes over which a call's work is divided."""

    mesh: Any
    batch: tuple[Axes, ...]
    heads: Axes
    sequence: Axes = ()  # They divide the queries.
    is_ring: bool = False  # Whether they divide the keys too. Otherwise a device works on all of them.

    @property
    def divides_queries(self) -> bool:
        return self.count(self.sequence) > 1

    @property
    def all_axes(self) -> Axes:
        return tuple(itertools.chain(*self.batch, self.sequence, self.heads))

    def axes(self, role: str | None) -> Axes:
        keys = self.sequence if self.is_ring else ()
        by_role = {HEADS: self.heads, KEY_HEADS: self.heads, QUERIES: self.sequence, KEYS: keys}
        return (by_role | {f"batch{n}": axes for n, axes in enumerate(self.batch)}).get(role or "", ())

    def count(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def shards_keys(self, key: Any, value: Any) -> bool:
        """Whether either arrives sharded over the sequence. They are types, or partitioned shapes."""
        return any(self.count(held_axes(x)[-3]) > 1 for x in (key, value))


def mesh_of(problem: Problem) -> Any:
    """The current mesh, else that in the type of any array, else None."""
    in_types = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(problem))
    meshes = [jax.sharding.get_abstract_mesh(), *in_types]
    return next((mesh for mesh in meshes if not mesh.empty), None)


def spec_from(axes: Iterable[Axes]) -> jax.P:
    return jax.P(*(names or None for names in axes))


def axes_of(spec: jax.P, rank: int) -> list[Axes]:
    entries = [*spec.partitions, *[None] * (rank - len(spec))]
    return [() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in entries]


def held_axes(x: Any) -> list[Axes]:
    """The mesh axes of each axis of a type, or of a shape that XLA has partitioned."""
    return axes_of(x.sharding.spec if isinstance(x.sharding, jax.NamedSharding) else jax.P(), x.ndim)


def layout_of(x: Any, batch_rank: int, *trailing: str | None) -> jax.P:
    roles = itertools.chain((f"batch{n}" for n in range(batch_rank)), trailing, itertools.repeat(None))
    return jax.P(*(role if size != 1 else None for size, role in zip(x.shape, roles, strict=False)))


def problem_layouts(problem: Problem) -> Any:
    """The problem with each leaf replaced by its layout."""
    rank = len(problem.batch_shape)
    query: Any = layout_of(problem.query, rank, QUERIES, HEADS)
    key: Any = layout_of(problem.key, rank, KEYS, KEY_HEADS)
    operand, capture = lambda x: layout_of(x, rank, HEADS, QUERIES, KEYS), lambda x: layout_of(x, rank)
    return Problem(query, key, key, map_operands(operand, problem.rules, capture), problem.precision)


def row_layouts(problem: Problem, tree: Any) -> Any:
    """The layouts of arrays that are shaped like the output, or like the statistics."""
    rank = len(problem.batch_shape)
    roles = {rank + 3: (QUERIES, HEADS), rank + 2: (HEADS, QUERIES)}
    return jax.tree.map(lambda x: layout_of(x, rank, *roles[x.ndim]), tree)


def layouts_beside(problem: Problem, tree: Any) -> Any:
    """Of another argument of a pass. Tangents lie as the problem's own arrays do."""
    if not isinstance(tree, Tangents):
        return row_layouts(problem, tree)
    own = problem_layouts(problem)
    operands = jax.tree.leaves(own.rules.features, is_leaf=is_capture)
    every = (
        own.query,
        own.key,
        own.value,
        {index: operands[index] for index in tree.operands},
        own.rules.sinks,
    )
    return Tangents(*(None if x is None else layout for x, layout in zip(tree, every, strict=True)))  # type: ignore[arg-type]


def own_key_heads(x: Array, axes: Axes, num_heads: int, group_size: int) -> Array:
    """Of the key heads that devices share along `axes`, those that this one's query heads use."""
    if not axes:
        return x
    first, step = lax.axis_index(axes) * num_heads, math.gcd(num_heads, group_size)
    if step in (num_heads, group_size):
        return lax.dynamic_slice_in_dim(x, first // group_size, num_heads // step, axis=-2)
    # The device's heads begin or end inside a group, so it repeats key heads until its groups are equal.
    heads = first + jnp.arange(0, num_heads, step, dtype=jnp.int32)
    return jnp.take(x, heads // group_size, axis=-2, mode="clip")
