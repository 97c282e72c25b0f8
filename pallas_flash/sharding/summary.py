"""What `explain` says about a call on a mesh."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from pallas_flash.core.problem import Problem
from pallas_flash.dispatch import Route
from pallas_flash.sharding import auto, explicit, layouts, replication
from pallas_flash.sharding.layouts import Split


class Summary(NamedTuple):
    context_parallelism: str | None = None  # "whole keys", "gathered keys" or "ring".
    description: str | None = None  # The same, with its axes and its cause.
    replicated: str | None = None

    def lines(self) -> list[str]:
        texts = {"sequence": self.description, "replicated": self.replicated}
        return [f"  {label}: {text}" for label, text in texts.items() if text]


def summarize(problem: Problem, split: Split | None, route: Route, inputs: Sequence[Any]) -> Summary:
    """`inputs` are query, key and value as the user gave them, since a trace does not show Auto axes."""
    replicated = replication.on_mixed_mesh(layouts.mesh_of(problem))
    if split is not None:
        types = jax.tree.map(jax.typeof, problem)
        return _summary(split, types, explicit.ring_refusal(split, problem), replicated)
    shardings = [_named_sharding(x) for x in inputs]
    mesh = next((sharding.mesh for sharding in shardings if sharding is not None), None)
    if mesh is None or replicated:
        return Summary(replicated=replicated)
    query, key, value = map(_with_sharding, (problem.query, problem.key, problem.value), shardings)
    sharded = dataclasses.replace(problem, query=query, key=key, value=value)
    split = auto.find_split(mesh, sharded)
    return _summary(
        split, sharded, "an Auto mesh has no ring", replication.on_auto_mesh(split, sharded, route)
    )


def _summary(split: Split, sharded: Problem, why_no_ring: str | None, replicated: str | None) -> Summary:
    if not split.divides_queries:
        return Summary(replicated=replicated)
    own = f"each device along {split.sequence} does its own queries"
    if split.is_ring:
        return Summary("ring", f"{own}, and keys pass around a ring", replicated)
    if split.shards_keys(sharded.key, sharded.value):
        return Summary("gathered keys", f"{own}, and keys are gathered, as {why_no_ring}", replicated)
    return Summary("whole keys", f"{own}, and holds whole keys", replicated)


def _named_sharding(x: Any) -> jax.NamedSharding | None:
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return None
    axes = layouts.axes_of(sharding.spec, x.ndim)
    return sharding.update(spec=layouts.spec_from([()] * (x.ndim == 3) + axes))  # A call adds a batch axis.


def _with_sharding(x: jax.Array, sharding: jax.NamedSharding | None) -> Any:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
