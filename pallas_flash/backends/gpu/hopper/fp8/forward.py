"""The forward kernel with both matmuls in FP8: the same mainloop, with other arithmetic.

Keys and values are rounded by a pass of their own. Queries are used once, and are rounded here.

While a matmul runs, other instructions issue at half their rate. So this kernel's time goes with the number
of instructions in a step, and most steps run in a loop that has as few as can be.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.inputs import flat_batch, pad_heads
from pallas_flash.backends.gpu.common.passes import forward_pass
from pallas_flash.backends.gpu.common.passes.forward_pass import Work
from pallas_flash.backends.gpu.common.tile import RegisterRows, token_positions, zeros
from pallas_flash.backends.gpu.hopper import forward as base
from pallas_flash.backends.gpu.hopper.arithmetic import Arithmetic
from pallas_flash.backends.gpu.hopper.fp8 import quantize
from pallas_flash.backends.gpu.hopper.fp8.output import ONES, Output
from pallas_flash.backends.gpu.hopper.fp8.rows import IntegerRows, none_is_negative
from pallas_flash.backends.gpu.hopper.mainloop import Mainloop, State
from pallas_flash.backends.gpu.hopper.tiles import CACHE_BYTES, ForwardTiles
from pallas_flash.backends.gpu.ptx import copies, wgmma, words
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, opaque, warp_max
from pallas_flash.backends.gpu.ptx.barriers import WARPS, Barriers, divide
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.shared import PANEL, Buffer, Matrix, round_up
from pallas_flash.core.config import Target
from pallas_flash.core.numerics import quantization
from pallas_flash.core.numerics.fp8 import BLOCK, Quantization
from pallas_flash.core.numerics.softmax import OnlineSoftmax, Running
from pallas_flash.core.problem import Problem, Result, Rules, Statistics
from pallas_flash.core.tile import Index


class _Rounding(NamedTuple):
    """The descales, and what it takes to round the queries."""

    query: Ref | None  # Unless they are the kernel's to find.
    blocks: Ref  # Of keys and values.
    rotation: Ref | None


class _Scratch(NamedTuple):
    maxima: Ref  # Of each warp's queries.
    rotation: Buffer | None
    constants: Barriers  # The rotation and the ones are in place.


def scratch(
    tiles: ForwardTiles, head_size: int, value_size: int, dtype: Any, settings: Quantization | None = None
) -> base.Scratch:
    """Values are transposed: a row holds one channel of a block. Without settings, the most that any need."""
    size, value_size = quantization.rotated_size(head_size), round_up(value_size, PANEL)
    rotate = settings is None or settings.rotate
    has_ones = value_size <= quantization.WIDEST_SUMMED if settings is None else settings.sums_rounded
    own = _Scratch(
        plgpu.SMEM((WARPS * tiles.warpgroups,), jnp.int32),
        Buffer.declare(1, size, PANEL, dtype) if rotate else None,
        Barriers.declare(1, from_loader=1 + rotate),
    )
    return base.scratch(tiles, head_size, value_size, dtype)._replace(
        keys=Buffer.declare(tiles.stages, BLOCK, size // 2, dtype),
        values=Buffer.declare(tiles.stages, value_size + ONES * has_ones, BLOCK // 2, dtype),
        fp8=own,
    )


def forward(problem: Problem, tiles: ForwardTiles, target: Target) -> Result:
    settings, (queries, keys, values) = quantization.settings_of(problem), quantization.sources(problem)
    dtype = jnp.float16 if settings.output_dtype == jnp.float16 else jnp.bfloat16
    packed = quantize.quantize(keys, values, settings.block_scales, dtype)
    is_rounded = settings.given is not None
    query = flat_batch(pad_heads(queries.tokens, 16 if is_rounded else 8))
    query_descales = None if settings.block_scales else quantize.descales_by_head(queries)
    rounding = _Rounding(query_descales, packed.descales, quantize.rotation_panel(queries))
    schedule = base.schedule_for(problem, tiles, target, 2 * CACHE_BYTES)
    arithmetic = functools.partial(_EightBits, queries_are_rounded=is_rounded, has_ones=settings.sums_rounded)
    shared = scratch(tiles, problem.key.shape[-1], quantize.packed_size(values), dtype, settings)
    grid = {"name": "flash_forward_fp8", "warpgroups": tiles.warpgroups + 1}
    start = base.Kernel.launcher(shared, problem, tiles, schedule, arithmetic, **grid)
    query = words.to_words(query, dtype) if is_rounded else query
    inputs = {"query": query, "key": packed.keys, "value": packed.values, "own": rounding}
    return forward_pass.run(
        start, problem.with_rules(quantization=None), None, tiles, schedule, dtype, **inputs
    )


class _EightBits(Arithmetic[Output]):
    reads_pages = False

    def __init__(self, kernel: base.Kernel, *, queries_are_rounded: bool, has_ones: bool) -> None:
        self.kernel, self.queries_are_rounded, self.has_ones = kernel, queries_are_rounded, has_ones
        self.rounding: _Rounding = kernel.inputs.own
        self.value_size = kernel.shared.values.ref.shape[1] - ONES * has_ones
        self.spare_queries = _spare_queries(kernel)
        # Without slack: a row's largest weight is then a power of two, and loses nothing when it is rounded.
        unbounded, software_exp2 = kernel.inputs.rules.unbounded, kernel.tiles.software_exp2
        self.softmax = OnlineSoftmax(RegisterRows(), unbounded, 0.0, software_exp2, quantization.WEIGHT_BITS)

    def load_constants(self, work: Work) -> None:
        @pl.when(work.job.number == 0)
        def _() -> None:
            shared, own = self.kernel.shared, self.kernel.shared.fp8
            if own.rotation is not None:
                copies.load(Tokens(self.rounding.rotation, 0, 0, 0), own.rotation[0], own.constants, 0)
            for slot in range(self.kernel.tiles.stages * self.has_ones):
                copies.fill_rows(shared.values[slot].rows(self.value_size, ONES), 0, words.ONE)
            own.constants.publish(0)

    def find(self, ref: Ref, work: Work, step: Index) -> tuple[Any, Any]:
        return copies.load, self.kernel.block(ref, work, step)

    def load_values(self, work: Work, step: Index, item: Array) -> None:
        kernel, pipeline = self.kernel, self.kernel.shared.value_pipeline
        keys = kernel.block(kernel.inputs.key, work, step)
        source = quantize.packed_values(kernel.inputs.value, keys, work.walk.step(step)[0], self.value_size)
        target = kernel.shared.values[pipeline.acquire(item)].rows(0, self.value_size)
        copies.load(source, target, pipeline.ready, item)

    def prepare_queries(self, work: Work, query: Matrix) -> Work:
        kernel, descale = self.kernel, None
        pl.when(work.job.number == 0)(lambda: kernel.shared.fp8.constants.wait(0))
        tokens = kernel.queries(work, kernel.part)
        if self.rounding.query is not None:
            descales, block = self.rounding.query, divide(tokens.start, quantization.QUERY_BLOCK)[0]
            descale = descales[tokens.batch, tokens.head, jnp.minimum(block, descales.shape[2] - 1)]
        if not self.queries_are_rounded:
            descale = self.round_queries(work, tokens, query, descale)
        return work.with_descale(descale)

    def round_queries(self, work: Work, tokens: Tokens, query: Matrix, descale: Array | None) -> Array:
        """In their own slot. Returns their descale."""
        own, band = self.kernel.shared.fp8, work.rules.band
        panel = None if own.rotation is None else own.rotation[0]
        tile = quantize.rotated(query.columns(0, round_up(tokens.ref.shape[-1], PANEL)), panel)
        if band.query_lengths is not None:
            tile = jnp.where(token_positions(tokens.start, tile.shape[1]) < band.query_limit, tile, 0)
        if descale is None:
            maxima = own.maxima.at[pl.ds(WARPS * self.kernel.warpgroup, WARPS)]
            descale = quantize.find_descale(warp_max(jnp.abs(tile)), panel, maxima)
        query.write(words.pack(quantize.scaled(tile, panel, descale), query.dtype))
        plgpu.commit_smem()  # The matmuls may now read the queries.
        return descale

    def later_steps(self, loop: Mainloop, step: Index, state: State) -> State:
        """Alternates between one general step and a run of steps that have no branch.

        Those apply no mask, and take row maxima as integers. So a run ends at the next masked block, and is
        left out while any row's maximum is negative. A list of blocks could be masked anywhere, and has none.
        """
        walk = loop.work.walk
        if walk.entries is not None:
            return loop.steps_from(step, state)
        plain = dataclasses.replace(loop, softmax=self.softmax._replace(rows=IntegerRows()), may_mask=False)

        def advance(carry: tuple[Array, State]) -> tuple[Array, State]:
            step, state = carry[0] + 1, loop.step(*carry)
            is_safe = none_is_negative(state.running.maximum, self.kernel.warpgroup)
            stop = jnp.where(is_safe, self.next_masked(loop.work, step), step)
            return stop, lax.fori_loop(step, stop, lambda step, x: plain.step(opaque(step), x), state)

        return lax.while_loop(lambda carry: carry[0] < walk.count, advance, (jnp.int32(step), state))[1]

    def next_masked(self, work: Work, step: Array) -> Array:
        """The first step from this one on that needs a mask, or the end of a walk over the band."""
        kernel = self.kernel
        first_key = work.rules.band.first_common_key(kernel.first_query(work, kernel.part) + TILE_ROWS)
        first_block = divide(jnp.maximum(first_key, 0) + BLOCK - 1, BLOCK)[0]
        stop = jnp.minimum(work.walk.last + 1 - first_block, work.walk.count)
        return jnp.where(kernel.locate(work, step, kernel.part)[1], step, jnp.maximum(stop, step))

    def start_qk(self, query: Matrix, keys: Matrix) -> wgmma.Pending:
        return wgmma.start(query, keys.T, fp8=True)

    def descales_of(self, work: Work, step: Index) -> tuple[Rules, Array]:
        assert work.rules.descale is not None
        keys = self.kernel.block(self.kernel.inputs.key, work, step)
        descales = self.rounding.blocks.at[keys.batch, keys.head, divide(keys.start, BLOCK)[0]]
        descale = quantization.product_descale(work.rules.descale, descales[quantize.KEY], work.rules)
        return dataclasses.replace(work.rules, descale=descale), descales[quantize.VALUE]

    def round(self, weights: Array) -> Array:
        return words.pack(weights, self.kernel.inputs.key.dtype)

    def no_output(self, value_descale: Array) -> Output:
        return Output.empty(self.value_size, value_descale, self.has_ones)

    def start_pv(self, weights: Array, output: Output, values: Matrix) -> Callable[[], Output]:
        return output.start_pv(weights, values)

    def rescale(self, output: Output, factors: Array, value_descale: Array) -> Output:
        return output.rescale(factors, value_descale)

    def conclude(
        self, work: Work, running: Running, finish_pv: Callable[[], Output]
    ) -> tuple[Array, Statistics]:
        """Where the matmuls have summed the weights, the softmax's own sum is unused and never computed."""
        output, spread = finish_pv(), self.softmax.rows.spread
        if output.total is not None:
            running = running._replace(total=spread(output.total / ONES, zeros(ONES)))
        normaliser, statistics = self.softmax.finish(running, work.rules)
        return output.tile * spread(normaliser * output.descale, output.tile), statistics


def _spare_queries(kernel: base.Kernel) -> int:
    """Under a causal mask, starts the tiles early, so that the partly filled one is the first and shortest.

    That tile is slow: some warpgroups have no queries, so nobody's matmuls overlap the others' softmax.
    """
    band, block_q = kernel.inputs.rules.band, kernel.tiles.block_q
    if band.right is None or kernel.inputs.lists is not None or block_q % BLOCK == 0:
        return 0
    return kernel.schedule.tiles * block_q - round_up(band.num_queries, TILE_ROWS)
