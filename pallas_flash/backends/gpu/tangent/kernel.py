"""All of the tangent's pass but its loads and matmuls. Jobs and walks are those of the forward pass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.common.inputs import flat_batch
from pallas_flash.backends.gpu.common.limits import Tiles
from pallas_flash.backends.gpu.common.passes.forward_pass import ForwardKernel, Inputs, Outputs, Work
from pallas_flash.backends.gpu.common.scheduler import Schedule
from pallas_flash.backends.gpu.common.tile import RegisterRows, RegisterTile, rescale_rows, zeros
from pallas_flash.backends.gpu.common.user_functions.distances import tabulated
from pallas_flash.backends.gpu.common.user_functions.packed_mask import rules_for_kernel
from pallas_flash.backends.gpu.ptx import direct
from pallas_flash.backends.gpu.ptx.assembly import Ref, keep_wide
from pallas_flash.core import plan
from pallas_flash.core.numerics import tangent
from pallas_flash.core.numerics.gradient import RowTerms
from pallas_flash.core.problem import Problem, Tangents
from pallas_flash.core.tile import Index

_ROWS = RegisterRows()


class Gains(NamedTuple):
    """For tangents that were float32, as operands: the factors on `Q̇ Kᵀ + Q K̇ᵀ`, and on P in `P V̇`."""

    products: Array | None = None
    weights: Array | None = None


class Given(NamedTuple):
    problem: Problem
    tangents: Tangents
    gains: Gains
    terms: RowTerms
    output: tuple[Array, Array | None]  # With its remainder.


class Own(NamedTuple):
    """What the kernel reads beyond the inputs of a forward pass."""

    tangents: Tangents
    gains: Gains
    terms: RowTerms
    output: tuple[Ref, Ref]  # `[sequences, T, N × Hv]`


def run(start: Callable[[Inputs, Outputs], Outputs], given: Given, tiles: Tiles, schedule: Schedule) -> Any:
    """`start` launches the kernel. Returns the output's tangent, and the keys' share of r."""
    problem, tangents, gains, terms, output = given
    query, key, value = map(flat_batch, (problem.query, problem.key, problem.value))
    lists = plan.list_rows(problem, tiles.block_q, tiles.block_kv) if problem.rules.masks else None
    own = Own(
        Tangents(*jax.tree.map(flat_batch, tangents[:3]), operands.for_kernel(tangents.operands), None),  # type: ignore[call-arg]
        gains,
        jax.tree.map(lambda rows: rows[..., None], terms),
        jax.tree.map(lambda x: x.reshape(*query.shape[:2], -1), output),
    )
    rules = rules_for_kernel(tabulated(problem), problem.batch_shape)
    t_output: Any = jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), output[0].dtype)
    sums: Any = jax.ShapeDtypeStruct((problem.total_heads, schedule.tiles * tiles.block_q), jnp.float32)
    t_output, sums, *_ = start(
        Inputs(query, key, value, rules, lists, None, own=own), Outputs(t_output, sums, schedule.counter())
    )
    return t_output, sums[:, : problem.num_queries].reshape(problem.score_shape[:-1])


class Sums(NamedTuple):
    output: Array  # (P Ṡ) V + P V̇
    total: Array  # r, as a partial sum.
    descale: Array | None  # In float16: what 1.0 stands for in each row of the output.


class Tile(NamedTuple):
    """64 queries, and what stays the same along their walk."""

    work: Work
    part: Index
    terms: RowTerms
    t_operands: Any
    gains: Gains


@dataclasses.dataclass(frozen=True)
class TangentKernel[Scratch, T: Tiles](ForwardKernel[Scratch, T]):
    """An array whose tangent is absent is neither loaded nor multiplied."""

    @property
    def tangents(self) -> Tangents:
        return self.inputs.own.tangents

    @property
    def query_arrays(self) -> list[Ref]:
        return _present(self.inputs.query, self.tangents.query)

    @property
    def key_arrays(self) -> list[Ref]:
        return _present(self.inputs.key, self.tangents.key)

    @property
    def value_arrays(self) -> list[Ref]:
        """In the order of the tiles that `weigh` gives."""
        query, key, value, operands, _ = self.tangents
        changes_scores = query is not None or key is not None or bool(operands)
        return _present(value, self.inputs.value if changes_scores else None)

    def begin(self, work: Work, part: Index) -> tuple[Tile, Sums]:
        own = self.inputs.own
        terms, t_operands, gains = self.select(
            (own.terms, own.tangents.operands, own.gains), work.batch, work.head
        )
        terms = self._rows(work, part, self.tiles.block_kv).read(terms._replace(delta=None))
        is_narrow = self.inputs.key.dtype == jnp.float16
        descale = _ROWS.max(zeros(8) + tangent.SMALLEST_DESCALE) if is_narrow else None
        return Tile(work, part, terms, t_operands, gains), Sums(zeros(self.value_size), zeros(8), descale)

    def weigh(
        self, own: Tile, step: Array, products: Array, t_products: Callable[[], Array] | None, sums: Sums
    ) -> tuple[list[Array], Sums]:
        """The left factors of `value_arrays`: P for V̇, and P Ṡ for V."""
        rules, gains, (tile, is_partial) = own.work.rules, own.gains, self.locate(own.work, step, own.part)
        gain = gains.products
        scaled = t_products if gain is None or t_products is None else lambda: t_products() * gain
        found = tangent.on_tile(rules, products, scaled, own.t_operands, tile, own.terms)
        weights, changes = rules.hide(found, 0.0, tile, is_partial, (False, tile.overhangs[1]))
        if changes is not None:
            # Summed as they are multiplied, they leave the mean of the values out of the tangent.
            summed = changes.astype(jnp.bfloat16) if rules.weight_dtype == jnp.bfloat16 else changes
            sums = sums._replace(total=sums.total + _ROWS.partial_sum(summed))
        if gains.weights is not None:
            weights *= gains.weights
        needed = _present(None if self.tangents.value is None else weights, changes)
        factors = [rules.drop(x, tile) for x in needed]
        if factors and sums.descale is not None:
            factors, descale = tangent.fit_float16(factors, sums.descale, _ROWS)
            sums = Sums(rescale_rows(sums.output, sums.descale / descale), sums.total, descale)
        return [keep_wide(x).astype(self.inputs.key.dtype) for x in factors], sums

    def finish(self, own: Tile, sums: Sums) -> None:
        work, part, total = own.work, own.part, _ROWS.sum(sums.total)
        self.store_statistics(work, part, total)
        tile, summed = self._rows(work, part, self.value_size), sums.output
        r = _ROWS.spread(total, summed)
        if (rest := self.inputs.own.terms.delta) is not None:
            r += tile.read(self.select(rest, work.batch, work.head))
        if sums.descale is not None:
            summed *= _ROWS.spread(sums.descale, summed)
        saved = (self._read(ref, work, tile) for ref in _present(*self.inputs.own.output))
        output = functools.reduce(jnp.add, saved)
        direct.store_tokens(summed * work.rules.output_factor - r * output, self.output(work, part))

    def _rows(self, work: Work, part: Index, num_columns: int) -> RegisterTile:
        overhangs = work.rules.band.overhangs(self.tiles.block_q, 1)
        return RegisterTile(self.first_query(work, part), 0, num_columns, overhangs)

    def _read(self, ref: Ref, work: Work, tile: RegisterTile) -> Array:
        """A tile of the saved output."""
        (rows, columns), size = tile.positions(), self.inputs.value.shape[-1]
        tokens = jnp.minimum(rows.indices(), ref.shape[1] - 1)
        channels = columns.offsets
        if size < self.value_size:  # The columns that pad the head repeat some of its own.
            channels = jnp.where(channels < size, channels, channels - 8)
        origin = work.batch, 0, work.head * size + columns.origin
        return operands.Plane(ref).take(0, tokens, channels, origin=origin, in_pairs=True)


def _present(*arrays: Any) -> list[Any]:
    return [x for x in arrays if x is not None]
