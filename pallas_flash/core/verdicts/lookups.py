"""The interval of `table[indices]`, from reading every entry that a block may reach."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_flash.core.unsharded import bind
from pallas_flash.core.verdicts import integers, intervals
from pallas_flash.core.verdicts.intervals import Interval, UnboundedError

NAMES = ("dynamic_slice", "gather")


def windows(equation: Any, shares: Sequence[float]) -> list[int]:
    """For each index, how many neighbouring entries to read.

    `shares` has, for each operand after the table, the part of the sequence that it varies over in a block.
    A table is taken to be spread evenly over the sequence. If it is not, some blocks stay undecided.
    """
    table, *indices = (variable.aval for variable in equation.invars)
    axes = range(table.ndim)
    if equation.primitive.name == "gather":
        axes = equation.params["dimension_numbers"].start_index_map
        if indices[0].size != len(axes):
            raise UnboundedError("a lookup of several entries at once")
        shares, indices = [*shares] * len(axes), indices * len(axes)
    return [
        min(math.ceil(table.shape[axis] * min(share, 1)) + 1, jnp.iinfo(index.dtype).max)
        for axis, share, index in zip(axes, shares, indices, strict=True)
    ]


def look_up(equation: Any, table: Interval, indices: Sequence[Interval], sizes: Sequence[int]) -> Interval:
    """`sizes` are the `windows`. The equation itself does the reading, so it clamps or fills as it would."""
    steps = np.indices(sizes).reshape(len(sizes), -1)
    # A gather has all its indices in one operand.
    by_operand = [steps.T] if equation.primitive.name == "gather" else steps
    places, fits = zip(*map(_places, indices, by_operand), strict=True)

    def read(entries: Array) -> Array:
        return jax.vmap(lambda *place: bind(equation, entries, *place)[0])(*places)

    found = intervals.point(read(table.low)) if table.low is table.high else table.map(read)
    return intervals.union(found).only_if(jnp.stack(fits).all())


def _places(index: Interval, steps: np.ndarray) -> tuple[Array, Array]:
    """The values that lie `steps` above an index's lowest, and whether they reach its highest."""
    width = integers.width(index)
    steps = steps.reshape(-1, *width.shape).astype(width.dtype)
    places = index.low[None] + jnp.minimum(steps, width[None]).astype(index.dtype)
    return places, (width <= steps.max(0)).all()
