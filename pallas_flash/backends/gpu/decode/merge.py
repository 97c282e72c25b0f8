"""The kernel that joins each row's parts by their log-sum-exp. A block has a row, a thread a channel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.decode.warps import ROWS, THREADS, own_thread, store_channels
from pallas_flash.backends.gpu.ptx.assembly import Ref
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.backends.gpu.ptx.launch import block_index, launch
from pallas_flash.core.numerics import softmax
from pallas_flash.core.numerics.softmax import OnlineSoftmax, Running, SummedRows
from pallas_flash.core.operands import Shape
from pallas_flash.core.problem import Result, Rules, Statistics

# Parts whose loads are in flight together. With few, a block needs few registers, and many run side by side.
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 4, 36


class Partials(NamedTuple):
    """The state of each part's online softmax, `[slots, blocks of a worker, rows, ...]`."""

    outputs: Ref
    maxima: Ref
    totals: Ref
    parts: Ref  # `[sequences, blocks of a worker, 2]`: the first slot, and the number of parts.


def rebase(maximum: Array, joint_maximum: Array, rules: Rules) -> Array:
    return softmax.rebase(maximum, joint_maximum, rules.factors[-1], rules.unbounded)


def merge(
    partials: Partials,
    rules: Rules,
    batch_shape: Shape,
    key_heads: int,
    like: jax.ShapeDtypeStruct,
    column_of: Callable[[Array], Array],
) -> Result:
    """`like` describes the output. `column_of` gives the place of a channel in the partial outputs."""
    sequences, num_queries, num_heads, size = like.shape
    group_size = num_heads // key_heads

    def kernel(inputs: tuple[Partials, Rules], result: Result, _: Any) -> None:
        rest, head = divide(block_index(), num_heads)
        sequence, token = divide(rest, num_queries)
        key_head, member = divide(head, group_size)
        tile, row = divide(token * group_size + member, ROWS)
        rules = operands.select(inputs[1], batch_shape, sequence, head)
        channels = [first + own_thread() for first in range(0, size, THREADS)]
        columns = [column_of(jnp.minimum(channel, size - 1)) for channel in channels]
        running, outputs = _join(inputs[0], sequence, tile * key_heads + key_head, row, columns, rules)
        online = OnlineSoftmax(SummedRows(), rules.unbounded)  # type: ignore[arg-type]
        normaliser, statistics = online.finish(running, rules)
        for first, output in zip(range(0, size, THREADS), outputs, strict=True):
            store_channels(output * normaliser, result.output.at[sequence, token, head], first)
        for ref, value in zip(*map(jax.tree.leaves, (result.statistics, statistics)), strict=True):
            ref[sequence, head, token] = value

    rows: Any = jax.ShapeDtypeStruct((sequences, num_heads, num_queries), jnp.float32)
    result = Result(like, Statistics.declare(rows, rules))  # type: ignore[arg-type]
    grid = {"blocks": sequences * num_queries * num_heads, "warpgroups": 1}
    return launch(kernel, (partials, rules), result, (), name="flash_decode_merge", **grid)


def _join(
    partials: Partials, sequence: Array, block: Array, row: Array, columns: list[Array], rules: Rules
) -> tuple[Running, list[Array]]:
    first, count = partials.parts[sequence, block, 0], partials.parts[sequence, block, 1]
    at_once = min(max(partials.maxima.shape[0] // partials.parts.shape[0], _FEWEST_AT_ONCE), _MOST_AT_ONCE)

    def add_parts(group: Array, state: tuple[Running, list[Array]]) -> tuple[Running, list[Array]]:
        running, outputs = state
        numbers = [group * at_once + i for i in range(at_once)]

        def read(ref: Ref, column: Any = 0) -> list[Array]:
            return [Plane(ref).take(first + jnp.minimum(n, count - 1), block, row, column) for n in numbers]

        maxima = read(partials.maxima)
        maximum = functools.reduce(jnp.maximum, maxima, running.maximum)
        weights = [
            jnp.where(n < count, rebase(m, maximum, rules), 0) for n, m in zip(numbers, maxima, strict=True)
        ]

        def add(before: Array, values: list[Array]) -> Array:
            terms = (weight * value for weight, value in zip(weights, values, strict=True))
            return sum(terms, before * rebase(running.maximum, maximum, rules))

        outputs = [add(x, read(partials.outputs, column)) for x, column in zip(outputs, columns, strict=True)]
        return Running(maximum, add(running.total, read(partials.totals))), outputs

    nothing_yet = Running(jnp.float32(jnp.finfo(jnp.float32).min), jnp.float32(0))
    state = nothing_yet, [jnp.zeros(column.shape, jnp.float32) for column in columns]
    return lax.fori_loop(0, divide(count + at_once - 1, at_once)[0], add_parts, state)
