"""The kernel that copies new tokens into their pages, 16 bytes to a thread."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.decode.kernel import apart
from pallas_flash.backends.gpu.decode.requests import place_in_pool
from pallas_flash.backends.gpu.decode.warps import THREADS, own_thread
from pallas_flash.backends.gpu.paged.plan import owner
from pallas_flash.backends.gpu.ptx import private
from pallas_flash.backends.gpu.ptx.assembly import Ref, ptx, with_twin
from pallas_flash.backends.gpu.ptx.barriers import divide, unravel
from pallas_flash.backends.gpu.ptx.launch import block_index, launch
from pallas_flash.core.pages import CachedProblem, Pools, Side


def write(problem: CachedProblem, tokens: Pools) -> Pools:
    """A block has one token."""
    pages, (num_rows, num_queries) = problem.pages, problem.query.shape[:2]
    count = num_rows * num_queries

    def kernel(inputs: Any, pools: Pools, _: Any) -> None:
        tokens, tables, bands, query_starts = inputs
        pages = tables.with_pools(pools)
        sides = [(new, side) for new, side in zip(tokens, pages.sides, strict=True) if new is not None]

        def copy(token: Array) -> None:
            sequence, step = divide(token, num_queries)
            if query_starts is not None:
                sequence = owner(query_starts, token)
                step = token - query_starts[sequence]
            band = operands.select(bands, (problem.num_sequences,), sequence, 0)
            place = place_in_pool(pages, sequence, jnp.maximum(band.offset + step, 0))
            _copy_token(sides, token, jnp.where((step >= 0) & (step < band.query_limit), place, -1))

        pl.loop(0, count)(copy) if private.is_interpreting() else copy(block_index())

    inputs = tokens, pages.with_pools((None, None)), problem.placed_rules.band, problem.query_starts
    grid = {"blocks": 1 if private.is_interpreting() else count, "warpgroups": 1}
    return apart(launch(kernel, inputs, apart(pages.pools), (), name="flash_append", **grid))


def _copy_token_twin(sides: list[tuple[Ref, Side]], token: Array, place: Array) -> None:
    @pl.when(place >= 0)
    def _() -> None:
        for source, side in sides:
            values = source[*unravel(token, source.shape[:2])]
            for head in range(len(values)):
                side.pool[*unravel(place, side.pool.shape[:2]), side.head(head)] = values[head]


@with_twin(_copy_token_twin)
def _copy_token(sides: list[tuple[Ref, Side]], token: Array, place: Array) -> None:
    """From a whole block. All loads come before any store, so that they are in flight together."""
    loads: list[str] = []
    stores, inputs = [], {"token": token, "place": place}
    for source, side in sides:
        row_bytes = side.size * source.dtype.itemsize
        token_bytes, pool_bytes = (x.shape[2] * row_bytes for x in (source, side.pool))
        for first in range(0, token_bytes, 16 * THREADS):
            n, byte = len(loads), jnp.minimum(first + 16 * own_thread(), token_bytes - 16)
            head, within = divide(byte, row_bytes)
            inputs |= {f"source{n}": source, f"pool{n}": side.pool, f"from{n}": byte}
            inputs[f"to{n}"] = side.head(head) * row_bytes + within
            registers = ", ".join(f"x{4 * n + i}" for i in range(4))
            loads.append(f"""mad.wide.s32 at, $token, {token_bytes}, $source{n};
                mad.wide.s32 at, $from{n}, 1, at; ld.global.nc.v4.b32 {{{registers}}}, [at];""")
            stores.append(f"""mad.wide.s32 at, $place, {pool_bytes}, $pool{n}; mad.wide.s32 at, $to{n}, 1, at;
                @p st.global.v4.b32 [at], {{{registers}}};""")
    start = f".reg .pred p; .reg .b64 at; .reg .b32 x<{4 * len(loads)}>; setp.ge.s32 p, $place, 0;"
    ptx("\n".join([start, *loads, *stores]), **inputs)
