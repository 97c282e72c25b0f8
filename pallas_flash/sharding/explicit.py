"""A call on an Explicit mesh becomes a `shard_map` of the same call."""

import functools
import itertools

import jax
from jax import Array, lax

from pallas_flash.backends.gpu.ptx import private
from pallas_flash.core.config import Options
from pallas_flash.core.numerics.quantization import QUERY_BLOCK
from pallas_flash.core.problem import Problem
from pallas_flash.sharding import chunks, layouts
from pallas_flash.sharding.layouts import KEY_HEADS, Axes, Split, axes_of, held_axes, spec_from
from pallas_flash.sharding.ring_passes import Ring
from pallas_flash.transforms import autodiff
from pallas_flash.transforms.autodiff import Returned
from pallas_flash.transforms.passes import Placement


def find_split(problem: Problem) -> Split | None:
    """Reads the division of work from the types of query, key and value. None without Explicit axes."""
    mesh = layouts.mesh_of(problem)
    if mesh is None or not mesh.explicit_axes:
        return None
    inputs = {"query": problem.query, "key": problem.key, "value": problem.value}
    specs = ", ".join(f"{name} {jax.typeof(x).sharding.spec}" for name, x in inputs.items())
    columns = list(zip(*(held_axes(jax.typeof(x)) for x in inputs.values()), strict=True))
    *batch, sequence, heads, within = finest = [max(column, key=len) for column in columns]
    used = list(itertools.chain(*finest))
    if within:
        raise ValueError(
            f"The last axis (within a head) cannot be sharded, got {specs}. Shard the heads instead."
        )
    agree = all(_starts(axes, part) for axes, column in zip(finest, columns, strict=True) for part in column)
    if not agree or len(set(used)) < len(used):
        raise ValueError(
            f"query, key and value must use the same mesh axes for batch, sequence and heads, got {specs}. "
            "Use jax.reshard to give key and value the sharding of query, or to replicate them."
        )
    split = Split(mesh, tuple(batch), heads, sequence)
    if not split.divides_queries:
        return split
    _check_queries(split, problem)
    shards_keys = split.shards_keys(jax.typeof(problem.key), jax.typeof(problem.value))
    return split._replace(is_ring=shards_keys and ring_refusal(split, problem) is None)


def _check_queries(split: Split, problem: Problem) -> None:
    count = split.count(split.sequence)
    if problem.num_queries % count:
        raise ValueError(
            f"On a sequence that is sharded over {split.sequence}, query needs a length that is a multiple "
            f"of {count}, got {problem.num_queries}. Pad it and give query_seq_lengths, or shard over batch "
            "and heads only."
        )
    if chunks.cuts_through_scales(problem, count):
        raise ValueError(
            f"FP8.scales with a scale for each block of queries needs a multiple of {QUERY_BLOCK} queries on "
            f"each device along {split.sequence}, got {problem.num_queries // count}."
        )


def ring_refusal(split: Split, problem: Problem) -> str | None:
    """Why keys that are sharded over the sequence have to be gathered."""
    rules = problem.rules
    unfit = [x.argument for x in (*rules.features, *rules.masks) if not x.fits_a_ring]
    unfit += ["quantization"] * (rules.quantization is not None)
    if unfit:
        return f"a ring cannot carry {', '.join(unfit)}"
    if problem.num_keys % (count := split.count(split.sequence)):
        return f"a ring of {count} cannot divide {problem.num_keys} keys"
    return None


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def attend(problem: Problem, options: Options, placement: Placement, split: Split) -> Returned:
    """Arrays enter as they lie, and a device cuts its share out of those that are replicated.

    So nothing moves on the way in, and on the way back a replicated array's gradient is one sum. Only what
    is sharded along the keys, in a call that is no ring, is gathered first.
    """
    roles, group_size = layouts.problem_layouts(problem), problem.group_size
    specs = jax.tree.map(functools.partial(_entry_spec, split), problem, roles)
    num_heads = problem.num_heads // split.count(split.heads)
    if split.is_ring:
        placement = Ring(split.sequence, split.count(split.sequence), zigzag=False)

    def own_share(x: Array, layout: jax.P, spec: jax.P) -> Array:
        for axis, (role, held) in enumerate(zip(layout, axes_of(spec, x.ndim), strict=True)):
            shared = split.axes(role)[len(held) :]
            if role == KEY_HEADS:
                x = layouts.own_key_heads(x, shared, num_heads, group_size)
            elif shared:
                size = x.shape[axis] // split.count(shared)
                x = lax.dynamic_slice_in_dim(x, lax.axis_index(shared) * size, size, axis)
        return x

    def on_device(problem: Problem) -> Returned:
        share = jax.tree.map(own_share, problem, roles, specs)
        if not split.is_ring:  # A ring places each pair of chunks itself.
            share = chunks.on_this_device(share, split)
        return autodiff.attend(share, options, placement)

    axes = frozenset(split.mesh.explicit_axes) - private.mapped_mesh_axes()
    if not axes:
        return autodiff.attend(problem, options, placement)
    results = (*split.batch, split.sequence, split.heads, ()), (*split.batch, split.heads, split.sequence)
    output, rows = map(spec_from, results)
    out_specs = Returned(output, rows, rows if problem.rules.keeps_largest else None)  # type: ignore[arg-type]
    with jax.sharding.use_abstract_mesh(split.mesh):
        run = jax.shard_map(on_device, in_specs=(specs,), out_specs=out_specs, axis_names=axes)
        return run(jax.reshard(problem, specs))


def _entry_spec(split: Split, x: Array, layout: jax.P) -> jax.P:
    """An array's own sharding, except where that cuts across the division of work."""
    pairs = zip(held_axes(jax.typeof(x)), map(split.axes, layout), strict=True)
    return spec_from(held if _starts(needed, held) else needed for held, needed in pairs)


def _starts(axes: Axes, prefix: Axes) -> bool:
    return axes[: len(prefix)] == prefix
