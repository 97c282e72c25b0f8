"""Attention of few queries over many keys, on every GPU since Ampere. The fused backends share it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_flash.backends.gpu.common import inputs
from pallas_flash.backends.gpu.common.limits import config_of, is_wide, pick
from pallas_flash.backends.gpu.common.user_functions import packed_mask
from pallas_flash.backends.gpu.decode import configs, fp8
from pallas_flash.backends.gpu.decode.append import Appendix
from pallas_flash.backends.gpu.decode.kernel import Call, attend_in_parts
from pallas_flash.backends.gpu.decode.merge import declare_result, merge
from pallas_flash.backends.gpu.decode.requests import Search
from pallas_flash.backends.gpu.decode.split import EvenSplit
from pallas_flash.backends.gpu.decode.warps import ROWS
from pallas_flash.core.config import BUILT_IN, LARGEST_HEAD, Config, Options, Target
from pallas_flash.core.operands import Shape
from pallas_flash.core.pages import PAGE_UNIT, Attended, CachedProblem, NewTokens, Pages, Pools
from pallas_flash.core.problem import Kind, Problem, Result, without_padding

# The kernel reads the keys once for each tile of packed rows. Past these, a forward kernel is better.
MOST_QUERIES, MOST_ROWS = 16, 4 * ROWS
MOST_APPENDED = 8  # A block writes its new tokens one after another.
FEWEST_KEYS = 129  # Fewer are one block of a forward kernel, and not worth splitting.


def has_few_queries(num_queries: int, group_size: int, most_rows: int = MOST_ROWS) -> bool:
    return num_queries == 1 or (num_queries <= MOST_QUERIES and num_queries * group_size <= most_rows)


def suits(problem: Problem, config: Config) -> bool:
    """Whether a call's forward pass should run here. Tile sizes that a user sets are the forward kernel's."""
    is_tuned = any(size is not None for size in (config.block_q, config.block_kv, config.num_stages))
    is_decoding = has_few_queries(problem.num_queries, problem.group_size) and problem.num_keys >= FEWEST_KEYS
    is_usual = not is_tuned and not config.software_exp2 and problem.rules.quantization is None
    return is_decoding and is_usual and (not is_wide(problem) or is_plain(problem))


def is_plain(problem: Problem) -> bool:
    """Whether the paged kernels can take a call in this one's place."""
    return problem.query.dtype.itemsize == 2 and problem.rules.kind is not Kind.READING


def forward(problem: Problem, options: Options) -> Result:
    def run(call: Call) -> Result:
        return _run(call, problem.batch_shape, _declare(call, problem.query.dtype), options.target)[0]

    return without_cache(problem, run)


def without_cache(problem: Problem, run: Callable[[Call], Result]) -> Result:
    """A plain call's forward pass, from a kernel for caches."""
    prepared = inputs.prepare_into_rules(problem)
    query, key, value = map(inputs.flat_batch, (prepared.query, prepared.key, prepared.value))
    output, statistics = run(Call(query, Pages(key, value, None), prepared.rules))
    like = jax.ShapeDtypeStruct(problem.output_shape, problem.query.dtype)
    statistics = jax.tree.map(lambda x: x.reshape(problem.score_shape[:-1]), statistics)
    return Result(inputs.restore(output, like), without_padding(statistics, problem.rules))


def reads(pages: Pages) -> bool:
    has_whole_runs = pages.table is None or pages.page_size % PAGE_UNIT == 0
    return has_whole_runs and max(pages.head_sizes) <= LARGEST_HEAD


def suits_cache(problem: CachedProblem) -> bool:
    """Whether this kernel is better than the paged ones, which read the keys once for many rows.

    Those widen FP8 more slowly than this one reads it twice, and do not split keys under `batch_invariant`.
    """
    num_queries, is_fp8 = problem.query.shape[1], problem.pages.keys.dtype.itemsize == 1
    most_rows = MOST_ROWS if problem.batch_invariant else 2 * ROWS if is_fp8 else ROWS
    is_few = has_few_queries(num_queries, problem.group_size, most_rows)
    return problem.query_starts is None and is_few and reads(problem.pages)


def can_append(problem: CachedProblem, new: NewTokens, target: Target) -> bool:
    """A block writes the new tokens that it reads, so exactly one block must read each."""
    num_queries, pages, band = problem.query.shape[1], problem.pages, problem.rules.band
    is_short = num_queries <= MOST_APPENDED and num_queries * problem.group_size <= ROWS
    can_round = pages.keys.dtype != jnp.float8_e4m3fn or configs.converts_fp8(target)
    is_plain = pages.values is not None and new.rotation.positions is None
    sees_new_tokens = band.right == 0 and (band.left or 0) >= 0 and not band.has_traced_side
    return suits_cache(problem) and is_short and can_round and is_plain and sees_new_tokens


def choices(problem: CachedProblem, target: Target) -> list[Config]:
    """The tiles that `tune` may try, the built-in ones first."""
    return [*map(config_of, configs.choices(problem.pages, target))]


def attend_to_cache(problem: CachedProblem, options: Options) -> Attended:
    return _run_on_cache(problem, None, options)[0]


def append_and_attend(problem: CachedProblem, new: NewTokens, options: Options) -> tuple[Attended, Pools]:
    return _run_on_cache(problem, Appendix.of(new), options)


def attend_to_singles(call: Call, into: Result, target: Target) -> Result:
    """Adds to a packed result the rows of those sequences that have one query."""
    return _run(call, (call.num_sequences,), into, target)[0]


def _run_on_cache(
    problem: CachedProblem, appendix: Appendix | None, options: Options
) -> tuple[Attended, Pools]:
    query, search = problem.query, Search.of(problem.pages, problem.request)
    request = problem.request if search is None else dataclasses.replace(problem.request, room=None)
    call = Call(query, problem.pages, problem.rules, request, appendix, search)
    into = _declare(call, query.dtype)
    result, pages = _run(call, query.shape[:1], into, options.target, options.config, problem.batch_invariant)
    return Attended.of(result, problem), pages.pools


def _declare(call: Call, dtype: Any) -> Result:
    like = jax.ShapeDtypeStruct((*call.query.shape[:-1], call.pages.head_sizes[1]), dtype)
    return declare_result(like, call.rules)


def _run(
    call: Call,
    batch_shape: Shape,
    into: Result,
    target: Target,
    config: Config = BUILT_IN,
    batch_invariant: bool = False,
) -> tuple[Result, Pages]:
    call = call._replace(rules=packed_mask.rules_for_kernel(call.rules, batch_shape))
    packing, tiles = call.packing, pick(configs.choices(call.pages, target), config)
    split = configs.choose_split(call, packing, tiles, target, batch_invariant)
    is_direct = call.has_rows_of_heads and isinstance(split, EvenSplit) and split.workers <= split.sequences
    partials, begun, pages = attend_in_parts(call, batch_shape, tiles, split, into if is_direct else None)
    if begun is not None and _is_even(call) and split.sequences % split.workers == 0:
        return begun, pages
    column_of = fp8.column if pages.keys.dtype == jnp.float8_e4m3fn else lambda channel: channel
    rest = call.rules, batch_shape, packing, call.query_starts
    return merge(partials, *rest, begun or into, column_of, skips_whole=is_direct), pages


def _is_even(call: Call) -> bool:
    """Whether all sequences are known to see equally many keys."""
    return call.request is None and all(x.size == 1 for x in jax.tree.leaves(call.rules.band))
