"""Some consecutive queries and keys of a call, as a problem of their own."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.features.coordinates import Coordinates
from pallas_flash.core.numerics.quantization import QUERY_BLOCK
from pallas_flash.core.problem import Problem, Wanted
from pallas_flash.core.tile import Index
from pallas_flash.sharding.layouts import Split


def placed(chunk: Problem, query_start: Array, key_start: Index = 0) -> Problem:
    """For arrays that are already cut, and rules that still count from the start of the whole sequence.

    Features learn only how far the queries lie from the keys. So unless `key_start` is 0, all of them must
    be ones that fit a ring.
    """
    rules = chunk.rules

    def moved(offset: Array | None) -> Array:
        distance = jnp.reshape(query_start - key_start, (1,) * chunk.query.ndim)
        return distance if offset is None else offset + distance

    def move(node: Any) -> Any:
        if not _is_place(node):
            return node
        return dataclasses.replace(node, query_offset=moved(node.query_offset))

    band = dataclasses.replace(
        rules.band,
        offset=moved(rules.band.offset) if rules.band.has_edge else None,
        query_lengths=lengths_from(rules.band.query_lengths, query_start),
        key_lengths=lengths_from(rules.band.key_lengths, key_start),
        num_queries=chunk.num_queries,
        num_keys=chunk.num_keys,
    )
    masks, features = jax.tree.map(move, (rules.masks, rules.features), is_leaf=_is_place)
    return chunk.with_rules(band=band, masks=masks, features=features)


def on_this_device(share: Problem, split: Split) -> Problem:
    """Places a device's own queries among all the keys."""
    if not split.divides_queries:
        return share
    return placed(share, lax.axis_index(split.sequence) * share.num_queries)


def wanted_in(chunk: Problem, whole: Problem, wanted: Wanted) -> Wanted:
    """Where the wanted operands of `whole` are in `chunk`, whose features may have gained offsets."""
    old, new = ([path for path, _ in jax.tree.leaves_with_path(x.rules.features)] for x in (whole, chunk))
    return tuple(new.index(old[index]) for index in wanted)


def cuts_through_scales(problem: Problem, count: int) -> bool:
    """Whether `count` chunks would round queries in blocks that straddle two of the user's FP8 scales."""
    settings = problem.rules.quantization
    given = None if settings is None else settings.given
    has_scale_per_block = given is not None and given.query.shape[-2] > 1
    return has_scale_per_block and count > 1 and problem.num_queries % (count * QUERY_BLOCK) != 0


def lengths_from(lengths: Array | None, start: Index) -> Array | None:
    return None if lengths is None else jnp.maximum(lengths, start) - start


def _is_place(node: Any) -> bool:
    return isinstance(node, Coordinates)
