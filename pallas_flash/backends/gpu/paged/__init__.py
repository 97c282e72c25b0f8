"""Attention of any number of queries over a cache, packed or padded, in 16 bits or FP8.

These are each family's forward kernel, with the heads of a group packed into rows and with gathered keys.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_flash.backends.gpu import decode
from pallas_flash.backends.gpu.common.limits import WIDEST_HEAD, config_of, is_wide, pick
from pallas_flash.backends.gpu.common.passes.forward_pass import Inputs
from pallas_flash.backends.gpu.common.user_functions.packed_mask import rules_for_kernel
from pallas_flash.backends.gpu.decode.configs import converts_fp8
from pallas_flash.backends.gpu.decode.kernel import Call
from pallas_flash.backends.gpu.decode.merge import Partials, declare_result
from pallas_flash.backends.gpu.decode.warps import ROWS, keep_heads
from pallas_flash.backends.gpu.paged import configs, plan
from pallas_flash.backends.gpu.paged.append import write
from pallas_flash.backends.gpu.paged.kernel import Layout, Outputs
from pallas_flash.backends.gpu.paged.merge import merge
from pallas_flash.backends.gpu.paged.plan import Division
from pallas_flash.backends.gpu.paged.unpack import unpack
from pallas_flash.backends.gpu.ptx import private
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.launch import launch
from pallas_flash.backends.gpu.ptx.shared import round_up
from pallas_flash.core.config import Config, Options, Target
from pallas_flash.core.operands import Shape
from pallas_flash.core.pages import Attended, CachedProblem
from pallas_flash.core.problem import Problem, Result

__all__ = ["attend_to_cache", "choices", "forward", "refusal", "suits", "unpack", "write"]


def refusal(problem: CachedProblem, backend: str, target: Target) -> str | None:
    """Why kernels cannot read this cache where it lies. Converting or padding would copy it every step."""
    pages, dtype = problem.pages, problem.query.dtype
    stored, sizes = pages.keys.dtype, pages.head_sizes
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"it reads a cache under bfloat16 and float16 queries, and query is {dtype}"
    if stored not in (dtype, jnp.float8_e4m3fn):
        return f"it needs a cache of query's dtype {dtype} or float8_e4m3fn, and got {stored}"
    if any(size % (multiple := 16 // stored.itemsize) for size in sizes):
        return f"it reads a {stored} cache whose head sizes are multiples of {multiple}, not {sizes}"
    if isinstance(num_rows := math.prod(pages.keys.shape[:-1]), int) and num_rows >= 2**31:
        return f"it counts a cache's tokens times its heads in 31 bits, and those are {num_rows}"
    widest = WIDEST_HEAD if pages.latent_size is None else configs.WIDEST_LATENT
    if sizes[0] > widest or sizes[1] > WIDEST_HEAD:
        return (
            f"it takes head sizes up to {WIDEST_HEAD}, or latent heads up to {configs.WIDEST_LATENT} "
            f"with up to {WIDEST_HEAD} values, and the head sizes are {sizes}"
        )
    if backend != "hopper" and not configs.wide_ampere_tiles(pages, target):
        return f"{target.name} has too little shared memory for the head sizes {sizes}"
    return None


def suits(problem: Problem, backend: str) -> bool:
    """Of the calls with few queries and no cache, those that the decode kernel cannot take in one read."""
    has_many_rows = backend == "hopper" and problem.num_queries * problem.group_size > ROWS
    return decode.is_plain(problem) and (has_many_rows or is_wide(problem))


def forward(problem: Problem, options: Options) -> Result:
    """With each sequence's keys as one page."""
    has_wgmma = options.target.compute_capability in ((9, 0), None)
    backend = "hopper" if has_wgmma and options.implementation not in ("ampere", "blackwell") else "ampere"

    def run(call: Call) -> Result:
        tiles = configs.choices(call, backend, options.target)[0]
        choice = configs.kernel_for(call, tiles, backend, options.target)
        division = Division.of(
            call, choice.tiles.block_q, choice.at_once, may_split=True, leaves_singles=False
        )
        return _run(call, problem.batch_shape, choice, division, True, options.target)

    return decode.without_cache(problem, run)


def leaves_singles(problem: CachedProblem, backend: str) -> bool:
    """Whether the decode kernel takes the packed sequences that have one query.

    Hopper's kernel streams 16-bit keys as fast, and in one launch their loads overlap the prompts' matmuls.
    """
    streams = backend == "hopper" and problem.pages.keys.dtype.itemsize == 2
    can_leave = problem.query_starts is not None and decode.reads(problem.pages)
    return can_leave and not streams and not problem.batch_invariant


def choices(problem: CachedProblem, backend: str, target: Target) -> list[Config]:
    """The tiles that `tune` may try, the built-in ones first."""
    call = Call(problem.query, problem.pages, problem.rules, query_starts=problem.query_starts)
    return [*map(config_of, configs.choices(call, backend, target))]


def attend_to_cache(problem: CachedProblem, backend: str, options: Options) -> Attended:
    call = Call(problem.query, problem.pages, problem.placed_rules, query_starts=problem.query_starts)
    target = options.target
    tiles = pick(configs.choices(call, backend, target, problem.batch_invariant), options.config)
    choice = configs.kernel_for(call, tiles, backend, target)
    leaves = leaves_singles(problem, backend)
    division = Division.of(call, choice.tiles.block_q, choice.at_once, not problem.batch_invariant, leaves)
    result = _run(call, (call.num_sequences,), choice, division, problem.returns_residual, target)
    return Attended.of(decode.attend_to_singles(call, result, target) if leaves else result, problem)


def _run(
    call: Call,
    batch_shape: Shape,
    choice: configs.Choice,
    division: Division,
    with_statistics: bool,
    target: Target,
) -> Result:
    query, pages, rules = call.query, call.pages, rules_for_kernel(call.rules, batch_shape)
    (jobs, counter), value_size = plan.make(call, batch_shape, division), pages.head_sizes[1]

    def per_row(size: int) -> Any:
        shape = division.num_slots, division.block_q // TILE_ROWS, TILE_ROWS, size
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def kernel(*refs: Any) -> None:
        choice.kernel(*refs, choice.tiles, division, batch_shape).run()

    layout = Layout(pages, call.query_starts, jobs, converts_fp8(target))
    inputs = Inputs(query, None, None, keep_heads(rules), None, None, own=layout)
    like = jax.ShapeDtypeStruct((*query.shape[:-1], value_size), query.dtype)
    partials = Partials(per_row(round_up(value_size, 16)), per_row(1), per_row(1), None)
    outputs = Outputs(
        declare_result(like, rules, with_statistics),
        partials if division.num_slots else None,
        counter if choice.is_persistent else None,
    )
    blocks = min(division.most_jobs, division.at_once) if choice.is_persistent else division.most_jobs
    grid = {"blocks": 1 if private.is_interpreting() else blocks, "warpgroups": choice.warpgroups}
    result, parts, _ = launch(kernel, inputs, outputs, choice.scratch, name=choice.name, **grid)
    rest = dataclasses.replace(rules, masks=())
    return merge(result, parts, jobs, call.query_starts, rest, batch_shape, division)
