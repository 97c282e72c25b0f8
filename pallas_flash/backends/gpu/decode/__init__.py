"""Attention of few queries over many keys, on every GPU since Ampere. The fused backends share it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.common import inputs
from pallas_flash.backends.gpu.common.user_functions import packed_mask
from pallas_flash.backends.gpu.decode import configs, fp8
from pallas_flash.backends.gpu.decode.append import Appendix
from pallas_flash.backends.gpu.decode.kernel import Call, attend_in_parts
from pallas_flash.backends.gpu.decode.merge import merge
from pallas_flash.backends.gpu.decode.requests import Search
from pallas_flash.backends.gpu.decode.warps import ROWS, Packing
from pallas_flash.core.config import Config, Options, Target
from pallas_flash.core.operands import Shape
from pallas_flash.core.pages import CachedProblem, NewTokens, Pages
from pallas_flash.core.problem import Problem, Result, without_padding

# The kernel reads the keys once for each tile of packed rows. Past these, a forward kernel is better.
MOST_QUERIES, MOST_ROWS = 16, 4 * ROWS
MOST_APPENDED = 8  # A block writes its new tokens one after another.
FEWEST_KEYS = 129  # Fewer are one block of a forward kernel, and not worth splitting.


def has_few_queries(num_queries: int, group_size: int) -> bool:
    return num_queries == 1 or (num_queries <= MOST_QUERIES and num_queries * group_size <= MOST_ROWS)


def suits(problem: Problem, config: Config) -> bool:
    """Whether a call's forward pass should run here. Tile sizes that a user sets are the forward kernel's."""
    is_tuned = any(size is not None for size in (config.block_q, config.block_kv, config.num_stages))
    is_decoding = has_few_queries(problem.num_queries, problem.group_size) and problem.num_keys >= FEWEST_KEYS
    return is_decoding and not is_tuned and not config.software_exp2 and problem.rules.quantization is None


def forward(problem: Problem, options: Options) -> Result:
    prepared = inputs.prepare_into_rules(problem)
    query, key, value = map(inputs.flat_batch, (prepared.query, prepared.key, prepared.value))
    call, dtype = Call(query, Pages(key, value, None), prepared.rules), problem.query.dtype
    (output, statistics), _ = _run(call, problem.batch_shape, dtype, options.target, False)
    like = jax.ShapeDtypeStruct(problem.output_shape, dtype)
    statistics = jax.tree.map(lambda x: x.reshape(problem.score_shape[:-1]), statistics)
    return Result(inputs.restore(output, like), without_padding(statistics, problem.rules))


def cache_refusal(problem: CachedProblem) -> str | None:
    """Why kernels cannot read this cache where it lies. Converting or padding would copy it every step."""
    keys, values = problem.pages.keys, problem.pages.values
    if problem.query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it reads a cache under bfloat16 and float16 queries, and query is {problem.query.dtype}"
    if keys.dtype not in (problem.query.dtype, jnp.float8_e4m3fn):
        return (
            f"it needs a cache of query's dtype {problem.query.dtype} or float8_e4m3fn, and got {keys.dtype}"
        )
    multiple, sizes = 16 // keys.dtype.itemsize, (keys.shape[-1], values.shape[-1])
    if any(size % multiple for size in sizes):
        return f"it reads a {keys.dtype} cache whose head sizes are multiples of {multiple}, not {sizes}"
    return None


def can_append(problem: CachedProblem, target: Target) -> bool:
    """A block writes the new tokens that it reads, so exactly one block must read each."""
    (_, num_queries, num_heads, _), keys, band = problem.query.shape, problem.pages.keys, problem.rules.band
    is_short = num_queries <= MOST_APPENDED and num_queries * num_heads // keys.shape[2] <= ROWS
    can_round = keys.dtype != jnp.float8_e4m3fn or configs.converts_fp8(target)
    return is_short and can_round and band.right == 0 and (band.left or 0) >= 0


def attend_to_cache(problem: CachedProblem, target: Target) -> Array:
    return _run_on_cache(problem, None, target)[0]


def append_and_attend(problem: CachedProblem, new: NewTokens, target: Target) -> tuple[Array, Array, Array]:
    """Returns the output, and the cache's keys and values."""
    return _run_on_cache(problem, Appendix.of(new), target)


def _run_on_cache(
    problem: CachedProblem, appendix: Appendix | None, target: Target
) -> tuple[Array, Array, Array]:
    query, search = problem.query, Search.of(problem.pages, problem.request)
    request = problem.request if search is None else dataclasses.replace(problem.request, room=None)
    call = Call(query, problem.pages, problem.rules, request, appendix, search)
    result, pages = _run(call, query.shape[:1], query.dtype, target, problem.batch_invariant)
    return result.output, pages.keys, pages.values


def _run(
    call: Call, batch_shape: Shape, dtype: Any, target: Target, batch_invariant: bool
) -> tuple[Result, Pages]:
    call = call._replace(rules=packed_mask.rules_for_kernel(call.rules, batch_shape))
    (_, num_queries, num_heads, _), pages = call.query.shape, call.pages
    key_heads = pages.keys.shape[2]
    packing, tiles = Packing(num_queries, num_heads // key_heads), configs.choose_tiles(pages, target)
    split = configs.choose_split(call, packing, tiles, target, batch_invariant)
    partials, pages = attend_in_parts(call, batch_shape, tiles, split)
    like = jax.ShapeDtypeStruct((*call.query.shape[:-1], pages.values.shape[-1]), dtype)
    column_of = fp8.column if pages.values.dtype == jnp.float8_e4m3fn else lambda channel: channel
    return merge(partials, call.rules, batch_shape, key_heads, like, column_of), pages
