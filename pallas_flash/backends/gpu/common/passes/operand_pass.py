"""The gradient of one operand, such as a bias, or of one capture, in a kernel of its own.

A block of threads owns a tile of the gradient. It recomputes dS, with two matmuls, for every sequence, head
and block that the operand is broadcast over, and sums in registers. So nothing of the scores' size is
allocated unless the operand has that size, and the main kernel pays nothing.

A backend adds the loads and the matmuls, and `summands` has what is summed and where it goes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.common.inputs import flat_batch
from pallas_flash.backends.gpu.common.passes.backward_pass import Given
from pallas_flash.backends.gpu.common.passes.summands import Launch, OfCapture, OfOperand, Scored, Summand
from pallas_flash.backends.gpu.common.scheduler import count_parts
from pallas_flash.backends.gpu.common.tile import RegisterTile, zeros
from pallas_flash.backends.gpu.common.user_functions.distances import tabulated
from pallas_flash.backends.gpu.common.user_functions.packed_mask import rules_for_kernel
from pallas_flash.backends.gpu.common.walk import entry_of
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref
from pallas_flash.backends.gpu.ptx.barriers import divide, unravel
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.launch import block_index, launch, warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import round_up
from pallas_flash.core import plan
from pallas_flash.core.features.masks import EMPTY, FULL
from pallas_flash.core.numerics import gradient
from pallas_flash.core.operands import Shape, is_capture
from pallas_flash.core.problem import Rules
from pallas_flash.core.tile import Index

_OVERHEAD = 4  # Of a part of a sum, in steps.


class Inputs(NamedTuple):
    query: Ref
    key: Ref
    d_output: Ref
    value: Ref
    rules: Rules
    terms: gradient.RowTerms
    verdicts: Ref
    gain: Ref
    own: Any = None  # Whatever else the summand reads.


class Step(NamedTuple):
    batch: Index
    head: Array
    query_start: Array
    key_start: Array
    item: Array  # How many matmuls the block has done before.
    verdict: Index


class Factors(NamedTuple):
    """One of a step's two matmuls: queries with keys, or dO with values."""

    item: Array
    left: Tokens
    left_length: Index
    right: Tokens
    right_length: Index
    size: int


@dataclasses.dataclass(frozen=True)
class OperandKernel[Scratch]:
    inputs: Inputs
    output: Ref
    shared: Scratch
    summand: Summand
    block_q: int
    block_kv: int
    grid: Shape  # Of all blocks of scores: `[*batch, N, query blocks, key blocks]`.
    owned: Shape  # The same, with 1 for each axis that is summed over.
    parts: int  # Into how many jobs the sum of a tile is split.
    blocks: int

    @classmethod
    def differentiate(
        cls,
        given: Given,
        index: int,
        block: tuple[int, int],
        scratch: Scratch,
        warpgroups: int,
        most_blocks: int,
    ) -> Array:
        """The gradient of leaf `index` of the score features."""
        problem, (block_q, block_kv), inputs = given.problem, block, _inputs(given, block)
        *leading, num_queries, num_keys = problem.score_shape
        grid = (*leading, pl.cdiv(num_queries, block_q), pl.cdiv(num_keys, block_kv))
        leaf = jax.tree.leaves(problem.rules.features, is_leaf=is_capture)[index]
        summand: Summand = (OfCapture if is_capture(leaf) else OfOperand).of(problem, index)
        owned = tuple(size if varies else 1 for size, varies in zip(grid, summand.axes, strict=True))
        jobs, steps = summand.rounds * math.prod(owned), math.prod(grid) // math.prod(owned)
        parts = count_parts(jobs, most_blocks, steps, steps // _OVERHEAD, _OVERHEAD)
        blocks = min(jobs * parts, most_blocks)

        def start(summand: Summand, output: Any, own: Any = None) -> Array:
            fields = summand, block_q, block_kv, grid, owned, parts, blocks
            kernel = lambda inputs, output, shared: cls(inputs, output, shared, *fields).run()
            size: Any = {"name": "flash_operand_gradient", "blocks": blocks, "warpgroups": warpgroups}
            return launch(kernel, inputs._replace(own=own), output, scratch, **size)

        return summand.gradient(Launch(start, given, block, parts, blocks))

    def run(self) -> None:
        self.for_each_ticket(self.compute)

    def multiply(self, factors: Factors) -> Callable[[int], Array]:
        """Starts this warpgroup's rows of `left @ right.T`. The result waits for all but so many matmuls."""
        raise NotImplementedError

    def for_each_ticket(self, work: Callable[[Array, Array], Array]) -> None:
        tickets = self.parts * self.summand.rounds * math.prod(self.owned)
        count = divide(tickets - block_index() + self.blocks - 1, self.blocks)[0]
        lax.fori_loop(0, count, lambda n, item: work(block_index() + n * self.blocks, item), jnp.int32(0))

    def compute(self, ticket: Array, item: Array) -> Array:
        add_step = functools.partial(self.add_step, self.summand.begin(self, ticket))
        item, total = self.sum_over_steps(ticket, item, add_step, zeros(self.block_kv))
        self.summand.store(self, ticket, total)
        return item

    def select[Tree](self, tree: Tree, step: Step) -> Tree:
        return operands.select(tree, self.grid[:-3], step.batch, step.head)

    def tile(self, step: Step) -> RegisterTile:
        overhangs = self.inputs.rules.band.overhangs(self.block_q, self.block_kv)
        first_query = step.query_start + warpgroup_index() * TILE_ROWS
        return RegisterTile(first_query, step.key_start, self.block_kv, overhangs)

    @property
    def summed(self) -> Shape:
        return tuple(size // kept for size, kept in zip(self.grid, self.owned, strict=True))

    def step(self, ticket: Array, number: Index, item: Any) -> Step:
        places = zip(unravel(ticket, self.owned), unravel(number, self.summed), strict=True)
        *batches, head, i, j = (a + b for a, b in places)
        batch = sum(b * math.prod(self.grid[axis + 1 : -3]) for axis, b in enumerate(batches))
        verdicts = operands.select(self.inputs.verdicts, self.grid[:-3], batch, head)
        verdict = FULL if verdicts is None else entry_of(verdicts, i, j)
        return Step(batch, head, i * self.block_q, j * self.block_kv, item, verdict)

    def sum_over_steps[T](
        self, ticket: Array, item: Array, visit: Callable[[Step, T], T], state: T
    ) -> tuple[Array, T]:
        def step(number: Array, carry: tuple[Array, T]) -> tuple[Array, T]:
            here = self.step(ticket, number, carry[0])
            return lax.cond(
                here.verdict != EMPTY, lambda c: (c[0] + 2, visit(here, c[1])), lambda c: c, carry
            )

        part = divide(ticket, self.summand.rounds * math.prod(self.owned))[0]
        size, longer = divmod(math.prod(self.summed), self.parts)
        start, stop = (n * size + jnp.minimum(n, longer) for n in (part, part + 1))
        return lax.fori_loop(start, stop, step, (item, state))

    def factors(self, step: Step) -> list[Factors]:
        inputs = self.inputs
        band = self.select(inputs.rules.band, step)
        key_head = divide(step.head, inputs.query.shape[2] // inputs.key.shape[2])[0]
        return [
            Factors(
                step.item + number,
                Tokens(left, step.batch, step.query_start, step.head),
                band.query_limit,
                Tokens(right, step.batch, step.key_start, key_head),
                band.key_limit,
                round_up(left.shape[-1], 16),
            )
            for number, (left, right) in enumerate((inputs[:2], inputs[2:4]))
        ]

    def add_step(self, held: Any, step: Step, total: Array) -> Array:
        inputs, tile = self.inputs, self.tile(step)
        rules, terms, gain = self.select((inputs.rules, inputs.terms, inputs.gain), step)
        is_partial = (step.verdict != FULL) | (step.query_start + self.block_q > rules.band.num_queries)
        is_partial |= step.key_start + self.block_kv > rules.band.num_keys
        terms = tile.read(terms)
        products, d_weights = map(self.multiply, self.factors(step))
        hide = functools.partial(
            rules.hide, fill=0.0, tile=tile, partial=is_partial, overhangs=tile.overhangs
        )
        part = self.summand.term(held, Scored(rules, tile, hide, terms, products, d_weights))
        return total + (part if gain is None else part * gain)


def _inputs(given: Given, block: tuple[int, int]) -> Inputs:
    problem, descales = given.problem, given.descales
    query, key, d_output, value = map(flat_batch, (problem.query, problem.key, given.d_output, problem.value))
    rules = rules_for_kernel(tabulated(problem), problem.batch_shape)
    terms = jax.tree.map(lambda rows: rows[..., None], given.terms)
    verdicts = None if problem.rules.sees_all else plan.survey(problem, *block)
    gain = None if descales is None or descales.d_output is None else descales.value * descales.d_output
    return Inputs(query, key, d_output, value, rules, terms, verdicts, gain)
