"""Why several devices have to repeat the same work, and the warning that says so."""

import itertools
import warnings
from typing import Any

from pallas_flash.core.numerics.quantization import QUERY_BLOCK
from pallas_flash.dispatch import FallbackWarning, Route
from pallas_flash.sharding.layouts import Split, held_axes


def on_mixed_mesh(mesh: Any) -> str | None:
    """Inside a `shard_map`, which Explicit axes need too, XLA does not name the Auto axes to a pass."""
    if mesh is None or not (mesh.manual_axes or mesh.explicit_axes):
        return None
    if not (axes := tuple(axis for axis in mesh.auto_axes if mesh.shape[axis] > 1)):
        return None
    return (
        f"every device along {axes} does the same work, since a call cannot be divided over Auto axes beside "
        "manual or Explicit ones. Put all axes in the shard_map, or make them all Explicit"
    )


def on_auto_mesh(split: Split, problem: Any, route: Route) -> str | None:
    """For a problem whose query, key and value show their shardings."""
    held = (axes for x in (problem.query, problem.key, problem.value) for axes in held_axes(x))
    unused = set(itertools.chain(*held)) - set(split.all_axes)
    if axes := tuple(axis for axis, size in split.mesh.shape.items() if axis in unused and size > 1):
        blocks = f" (with FP8.scales, into multiples of {QUERY_BLOCK} tokens)"
        return (
            f"every device along {axes} does the same work, on inputs that XLA gathers. Shard query over "
            "them so that they divide its batch, its heads or its sequence evenly"
        ) + blocks * (problem.rules.quantization is not None)
    if route.options.forward_mode and split.divides_queries and route.tangent_refusal(problem):
        return (
            f"every device along {split.sequence} computes all the tangents of forward_mode, since on an "
            "Auto mesh only the kernels divide them over the sequence. Use an Explicit mesh"
        )
    return None


def announce(reason: str | None) -> None:
    if reason is not None:
        # Python shows a text once for each place that warns of it, and here the place is always the same.
        warnings.warn(f"pallas_flash replicates this call: {reason}.", FallbackWarning, stacklevel=1)
