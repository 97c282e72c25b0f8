"""The backward pass: the arrays around its kernel, which runs on single blocks or on pairs."""

import dataclasses
from typing import Any

from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.blackwell import backward_block, backward_pair, memory, roles
from pallas_flash.backends.gpu.blackwell.backward_block import Scratch
from pallas_flash.backends.gpu.blackwell.tiles import CACHE_BYTES, BackwardTiles
from pallas_flash.backends.gpu.common.inputs import flat_batch
from pallas_flash.backends.gpu.common.passes import backward_pass
from pallas_flash.backends.gpu.common.passes.backward_pass import Given
from pallas_flash.core.config import Target
from pallas_flash.core.operands import zero_past


def scratch(tiles: BackwardTiles, head_size: int, value_size: int, dtype: Any, num_terms: int) -> Scratch:
    declare = backward_pair.scratch if tiles.two_cta else backward_block.scratch
    return declare(tiles, head_size, value_size, dtype, num_terms)


def backward(
    given: Given, tiles: BackwardTiles, target: Target, deterministic: bool
) -> tuple[Array, Array, Array]:
    problem, cluster = given.problem, backward_pair.BLOCKS if tiles.two_cta else 1
    target = target._replace(multiprocessors=max(target.multiprocessors // cluster, 1))
    schedule = backward_pass.schedule_for(problem, tiles.block_kv, target, CACHE_BYTES, deterministic)
    schedule = roles.without_counter(schedule)
    head_size, value_size = backward_block.padded_sizes(tiles, *problem.head_sizes)
    shared = scratch(tiles, head_size, value_size, problem.key.dtype, backward_pass.count_terms(problem))
    kind = backward_pair.Pair if tiles.two_cta else backward_block.Block
    grid = {"name": "flash_backward_tcgen05", "warpgroups": roles.WARPGROUPS, "cluster": cluster}
    launcher = kind.launcher(shared, problem, tiles, schedule, **grid)
    start = memory.on_padded_arrays(launcher, head_size, value_size)
    blocks = problem.total_heads, pl.cdiv(problem.num_queries, tiles.block_q)
    workspace = given.zeros((*blocks, head_size, tiles.block_q))
    total, d_key, d_value = backward_pass.run(
        start, _without_nan(given), tiles, schedule, workspace, roles.WARPGROUPS, deterministic
    )
    return _d_query(total, given), d_key, d_value


def _without_nan(given: Given) -> Given:
    """The values need no clearing: they reach only dP, which is masked."""
    problem, band = given.problem, given.problem.rules.band
    query, d_output = (zero_past(x, band.query_lengths) for x in (problem.query, given.d_output))
    key = zero_past(problem.key, band.key_lengths)
    return given._replace(problem=dataclasses.replace(problem, query=query, key=key), d_output=d_output)


def _d_query(total: Array, given: Given) -> Array:
    """From `[sequences × heads, blocks, head size, queries of a block]`."""
    query = flat_batch(given.problem.query)
    batch, length, heads, size = query.shape
    by_token = total.reshape(batch, heads, *total.shape[1:]).transpose(0, 2, 4, 1, 3)
    d_query = by_token.reshape(batch, -1, heads, total.shape[2])[:, :length, :, :size]
    return (d_query * given.problem.rules.scale).astype(query.dtype)
