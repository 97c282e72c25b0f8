"""The forward kernel with both matmuls in FP8: the same pipeline, with other arithmetic.

Hopper sums FP8 products with only some 14 bits. So each block's `P V` starts from zero, and is added to the
float32 output afterwards, by the same instruction that lets that output shrink.

Keys and values are rounded by a pass of their own. Queries are used once, and are rounded here.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.hopper import forward as pipeline
from pallas_flash.backends.hopper.quantize import (
    packed_size,
    quantize,
    rotated,
    rotation_panel,
    warpgroup_max,
)
from pallas_flash.backends.hopper.rows import IntegerRows
from pallas_flash.backends.hopper.tiles import CACHE_BYTES, ForwardTiles
from pallas_flash.backends.mosaic import copies, forward_pass, wgmma, words
from pallas_flash.backends.mosaic.assembly import TILE_ROWS, Ref, shrink_and_add, warp_max
from pallas_flash.backends.mosaic.barriers import WARPS, Barriers, Ring, divide
from pallas_flash.backends.mosaic.copies import Tokens
from pallas_flash.backends.mosaic.forward_pass import Inputs, Outputs, Work
from pallas_flash.backends.mosaic.inputs import flat_batch, pad_heads
from pallas_flash.backends.mosaic.launch import launch, warpgroup_index
from pallas_flash.backends.mosaic.shared import PANEL, Buffer, Matrix, round_up
from pallas_flash.backends.mosaic.tile import token_positions, zeros
from pallas_flash.core import quantization
from pallas_flash.core.config import Target
from pallas_flash.core.fp8 import BLOCK
from pallas_flash.core.problem import Problem, Result, Rules
from pallas_flash.core.softmax import OnlineSoftmax
from pallas_flash.core.tile import Index

_SCALARS = _KEYS, _VALUES, _INVERSE = range(3)  # For each slot: two units, and one over that of the values.


class _Rounding(NamedTuple):
    """The units of each block, and what it takes to round the queries."""

    query: Ref | None  # Unless they are the kernel's to find.
    key: Ref
    value: Ref
    rotation: Ref | None


class _Scratch(NamedTuple):
    units: Ref  # Of the keys and values in each slot.
    maxima: Ref  # Of each warp's queries.
    rotation: Buffer | None
    rotation_loaded: Barriers | None


def scratch(
    tiles: ForwardTiles, head_size: int, value_size: int, dtype: Any, rotate: bool = True
) -> pipeline.Scratch:
    """Values are transposed: a row holds one channel of a block."""
    size, value_size = quantization.rotated_size(head_size), round_up(value_size, PANEL)
    own = _Scratch(
        plgpu.SMEM((len(_SCALARS) * tiles.stages,), jnp.int32),
        plgpu.SMEM((WARPS * tiles.warpgroups,), jnp.int32),
        Buffer.declare(1, size, PANEL, dtype) if rotate else None,
        Barriers.declare(1, from_loader=1) if rotate else None,
    )
    return pipeline.scratch(tiles, head_size, value_size, dtype)._replace(
        keys=Buffer.declare(tiles.stages, BLOCK, size // 2, dtype),
        values=Buffer.declare(tiles.stages, value_size, BLOCK // 2, dtype),
        fp8=own,
    )


def forward(problem: Problem, tiles: ForwardTiles, target: Target) -> Result:
    settings, (queries, keys, values) = quantization.settings_of(problem), quantization.sources(problem)
    dtype = jnp.float16 if settings.output_dtype == jnp.float16 else jnp.bfloat16
    key, value = (quantize(x, settings.block_scales, dtype, transpose=x is values) for x in (keys, values))
    is_rounded = settings.given is not None
    query = flat_batch(pad_heads(queries.tokens, 16 if is_rounded else 8))
    query_units = (
        None if settings.block_scales else queries.units(False).reshape(len(query), -1, problem.num_heads)
    )
    rounding = _Rounding(query_units, key.units, value.units, rotation_panel(queries))
    schedule = forward_pass.schedule_for(problem, tiles.block_q, target, 2 * CACHE_BYTES)

    def kernel(given: tuple[Inputs, _Rounding], outputs: Outputs, shared: pipeline.Scratch) -> None:
        place = schedule, problem.batch_shape, warpgroup_index(), None
        _Kernel(given[0], outputs, shared, tiles, *place, given[1], is_rounded).run()

    def start(inputs: Inputs, outputs: Outputs) -> Outputs:
        carried = words.to_words(query, dtype) if is_rounded else query
        given = inputs._replace(query=carried, key=key.words, value=value.words), rounding
        shared = scratch(tiles, problem.key.shape[-1], packed_size(values), dtype, settings.rotate)
        blocks, groups = schedule.blocks, tiles.warpgroups + 1
        return launch(
            kernel, given, outputs, shared, name="flash_forward_fp8", blocks=blocks, warpgroups=groups
        )

    return forward_pass.run(start, problem.with_rules(quantization=None), None, tiles, schedule, dtype)


class _Output(NamedTuple):
    """`tile` with each row times its factor. The tile keeps the unit of the values that it last met."""

    tile: Array
    factors: Array


@dataclasses.dataclass(frozen=True)
class _Kernel(pipeline.Kernel):
    rounding: _Rounding
    queries_are_rounded: bool

    @property
    def value_size(self) -> int:
        return self.shared.values.ref.shape[1]

    @property
    def softmax(self) -> OnlineSoftmax:
        """Without slack: a row's largest weight is a power of two, and loses nothing when rounded."""
        return super().softmax._replace(rows=IntegerRows(), slack=0.0, boost=quantization.WEIGHT_BITS)

    def load_keys(self, work: Work, step: Index, item: Array) -> None:
        source = self.block(self.inputs.key, work, step)
        units = {_KEYS: self.unit_of(self.rounding.key, source)}
        self.load_block(source, self.shared.keys, self.shared.key_ring, item, units)

    def load_values(self, work: Work, step: Index, item: Array) -> None:
        keys = self.block(self.inputs.key, work, step)
        row, block = keys.batch * keys.ref.shape[2] + keys.head, divide(keys.start, BLOCK)[0]
        source = Tokens(self.inputs.value, row, block * self.value_size, 0)
        unit = self.unit_of(self.rounding.value, keys)
        units = {_VALUES: unit, _INVERSE: 1 / unit}
        self.load_block(source, self.shared.values, self.shared.value_ring, item, units)

    def load_block(
        self, source: Tokens, buffer: Buffer, ring: Ring, item: Array, units: dict[int, Array]
    ) -> None:
        """Units go along through shared memory, so that no matmul waits for global memory."""
        slot = ring.acquire(item)
        for which, unit in units.items():
            self.shared.fp8.units[len(_SCALARS) * slot + which] = lax.bitcast_convert_type(unit, jnp.int32)
        copies.load(source, buffer[slot], ring.ready, item)

    def load_queries(self, work: Work) -> None:
        if (own := self.shared.fp8).rotation is not None:
            source = Tokens(self.rounding.rotation, 0, 0, 0)
            pl.when(work.job.number == 0)(
                lambda: copies.load(source, own.rotation[0], own.rotation_loaded, 0)
            )
        super().load_queries(work)

    def take_queries(self, work: Work) -> tuple[Work, Matrix]:
        (work, query), unit = super().take_queries(work), None
        tokens = self.tokens(self.inputs.query, work, self.part)
        if self.rounding.query is not None:
            unit = self.unit_of(self.rounding.query, tokens, quantization.QUERY_BLOCK)
        if not self.queries_are_rounded:
            unit = self.round_queries(work, tokens, query, unit)
        return work._replace(rules=dataclasses.replace(work.rules, unit=unit)), query

    def round_queries(self, work: Work, tokens: Tokens, query: Matrix, unit: Array | None) -> Array:
        """In their own slot. Returns their unit."""
        own, band, gain = self.shared.fp8, work.rules.band, 1.0
        if own.rotation is not None:
            pl.when(work.job.number == 0)(lambda: own.rotation_loaded.wait(0))
            gain = own.rotation[0].num_rows ** -0.5
        tile = rotated(query.columns(0, round_up(tokens.ref.shape[-1], PANEL)), own.rotation)
        if band.query_lengths is not None:
            tile = jnp.where(token_positions(tokens.start, tile.shape[1]) < band.query_limit, tile, 0)
        if unit is None:
            maxima = own.maxima.at[pl.ds(WARPS * self.warpgroup, WARPS)]
            unit = quantization.unit_for(warpgroup_max(warp_max(jnp.abs(tile)), maxima) * gain)
        query.write(words.pack(tile * (gain / unit), query.dtype))
        plgpu.commit_smem()  # The matmuls may now read the queries.
        return unit

    def rules_for(self, work: Work, key_slot: Index) -> Rules:
        assert work.rules.unit is not None
        unit = quantization.product_unit(work.rules.unit, self.unit_in(key_slot, _KEYS), work.rules)
        return dataclasses.replace(work.rules, unit=unit)

    def multiply(self, query: Matrix, keys: Matrix) -> wgmma.Pending:
        return wgmma.start(query, keys.T, fp8=True)

    def narrow(self, weights: Array) -> Array:
        return words.pack(weights, self.inputs.key.dtype)

    def no_output(self) -> _Output:
        return _Output(zeros(self.value_size), self.softmax.rows.sum(zeros(8)))

    def mix(self, weights: Array, output: _Output, values: Matrix) -> Callable[[], tuple[Array, Array]]:
        """Wide heads go in pieces, two at a time, so that one is added while the next runs."""
        width = self.value_size if self.value_size <= 2 * PANEL else PANEL
        starts = range(0, self.value_size, width)

        def start(first: int) -> wgmma.Pending:
            return wgmma.start(weights, values.rows(first, width).T, fp8=True)

        started = [start(first) for first in starts[:2]]
        unit = self.unit_in(values.slot, _VALUES)
        factors = output.factors * self.unit_in(values.slot, _INVERSE)

        def finish() -> tuple[Array, Array]:
            sums = []
            for number, first in enumerate(starts):
                product = wgmma.finish(started[number], later=len(started) - number - 1)
                piece = lax.slice(output.tile, (0, first), (TILE_ROWS, first + width))
                sums.append(shrink_and_add(piece, factors, product))
                started.extend(map(start, starts[len(started) :][:1]))
            return jnp.concatenate(sums, axis=1), unit

        return finish

    def shrink(self, output: tuple[Array, Array], factors: Array) -> _Output:
        tile, unit = output
        return _Output(tile, factors * unit)

    def normalise(self, output: tuple[Array, Array], factors: Array) -> Array:
        return super().normalise(*self.shrink(output, factors))

    def unit_of(self, units: Ref, tokens: Tokens, size: int = BLOCK) -> Array:
        block = jnp.minimum(divide(tokens.start, size)[0], units.shape[1] - 1)
        return units[tokens.batch, block, tokens.head]

    def unit_in(self, slot: Index, which: int) -> Array:
        return lax.bitcast_convert_type(self.shared.fp8.units[len(_SCALARS) * slot + which], jnp.float32)
