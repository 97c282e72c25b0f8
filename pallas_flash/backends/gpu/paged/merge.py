"""The kernel that writes the rows which jobs have left: those of split tiles, and those of no sequence."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.decode.merge import Mergers, Partials, Parts, merge_row
from pallas_flash.backends.gpu.decode.warps import THREADS, own_thread
from pallas_flash.backends.gpu.paged.plan import SPLIT_TOKENS, Division, Jobs
from pallas_flash.backends.gpu.ptx import private
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, ptx, with_twin
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.backends.gpu.ptx.launch import block_index, launch
from pallas_flash.core.operands import Shape
from pallas_flash.core.problem import Result, Rules

_BLOCKS_AT_ONCE = 8  # For each job that runs at once.
_USUAL_PARTS = 16  # Of a row that has a thread for each channel.


def merge(
    result: Result,
    partials: Partials | None,
    plan: Array,
    query_starts: Array | None,
    rules: Rules,
    batch_shape: Shape,
    division: Division,
) -> Result:
    if partials is None and query_starts is None:
        return result
    sequences, num_queries, num_heads, size = result.output.shape
    most = 1 if private.is_interpreting() else _BLOCKS_AT_ONCE * division.at_once
    mergers = Mergers.of(num_rows := sequences * num_queries * num_heads)
    blocks = min(pl.cdiv(num_rows, mergers.per_block), most)
    usual_parts = _USUAL_PARTS // pl.cdiv(size, mergers.threads)

    def kernel(inputs: Any, result: Result, _: Any) -> None:
        partials, plan, query_starts, rules = inputs
        jobs = Jobs(plan, query_starts, division)

        def merge_one(number: Array) -> None:
            number, head = divide(number, num_heads)
            share, token = jobs.find(SPLIT_TOKENS, number)
            key_head, member = divide(head, division.group_size)
            tile, row = divide(token * division.group_size + member, division.block_q)
            first_slot = share.slot(tile, key_head, division.key_heads)
            parts = Parts(first_slot, share.parts, *divide(row, TILE_ROWS))
            own = operands.select(rules, batch_shape, share.sequence, head)
            place = *divide(share.first_token + token, num_queries), head
            merge_row(partials, parts, usual_parts, mergers, own, result, place)

        if partials is not None:
            pl.loop(mergers.own(), jobs.total(SPLIT_TOKENS) * num_heads, step=blocks * mergers.per_block)(
                merge_one
            )
        if query_starts is not None:
            first, stop = query_starts[0], query_starts[division.num_sequences]
            clear = lambda n: _clear(result.output, jnp.where(n < first, n, n - first + stop))
            pl.loop(block_index(), first + num_queries - stop, step=blocks)(clear)

    inputs = partials, plan, query_starts, rules
    return launch(kernel, inputs, result, (), name="flash_paged_merge", blocks=blocks, warpgroups=1)


def _clear_twin(output: Ref, token: Array) -> None:
    output[0, token] = jnp.zeros(output.shape[2:], output.dtype)


@with_twin(_clear_twin)
def _clear(output: Ref, token: Array) -> None:
    """Writes zeros to all heads of a packed token, from a whole block."""
    num_bytes = output.shape[2] * output.shape[3] * output.dtype.itemsize
    lines = [".reg .pred p; .reg .b64 at; mad.wide.s32 at, $byte, 1, $row;"]
    for start in range(0, num_bytes, 16 * THREADS):
        lines.append(f"setp.lt.s32 p, $byte, {num_bytes - start};")
        lines.append(f"@p st.global.v4.b32 [at + {start}], {{0, 0, 0, 0}};")
    ptx("\n".join(lines), row=output.at[0, token], byte=16 * own_thread())
