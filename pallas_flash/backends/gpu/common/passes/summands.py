"""What the operand pass sums on a tile, and where a job's sum goes: for an operand, and for a capture."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.common.passes.backward_pass import Given
from pallas_flash.backends.gpu.common.tile import RegisterTile, zeros
from pallas_flash.backends.gpu.common.user_functions import captures, scatter
from pallas_flash.backends.gpu.ptx import direct
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, spread_scalar
from pallas_flash.backends.gpu.ptx.barriers import divide, unravel
from pallas_flash.backends.gpu.ptx.launch import block_index, warpgroup_index
from pallas_flash.core.numerics import gradient
from pallas_flash.core.operands import Capture, Shape, sum_to_shape
from pallas_flash.core.problem import Problem, Rules
from pallas_flash.core.tile import Index

if TYPE_CHECKING:
    from pallas_flash.backends.gpu.common.passes.operand_pass import OperandKernel


class Launch(NamedTuple):
    start: Callable[..., Array]  # Takes a summand, the kernel's output, and any input of the summand's own.
    given: Given
    block: tuple[int, int]
    parts: int
    blocks: int


class Scored(NamedTuple):
    """A tile whose two matmuls have started. Each waits for all but so many."""

    rules: Rules
    tile: RegisterTile
    hide: gradient.Hide
    terms: gradient.RowTerms
    products: Callable[[int], Array]
    d_weights: Callable[[int], Array]


class Summand(Protocol):
    @property
    def axes(self) -> Sequence[bool]:
        """The axes of the scores along which tiles have sums of their own."""

    @property
    def rounds(self) -> int:
        """How many sums each of those tiles has."""

    def gradient(self, launch: Launch) -> Array: ...

    # In the kernel.

    def begin(self, kernel: "OperandKernel[Any]", ticket: Array) -> Any:
        """What all steps of a job share."""

    def term(self, held: Any, scored: Scored) -> Array: ...

    def store(self, kernel: "OperandKernel[Any]", ticket: Array, total: Array) -> None: ...


@dataclasses.dataclass(frozen=True)
class OfOperand:
    """A job owns a tile of the result, so the bits are the same on every run."""

    index: int
    axes: Sequence[bool]
    is_per_score: bool
    rounds = 1

    @classmethod
    def of(cls, problem: Problem, index: int) -> Self:
        shape = jax.tree.leaves(problem.rules.features)[index].shape
        if shape[-2:] == problem.score_shape[-2:]:
            return cls(index, [*(size > 1 for size in shape[:-2]), True, True], True)
        # A sum over one axis of blocks already makes the result linear in size.
        return cls(index, [*[True] * (len(shape) - 2), shape[-1] == 1, shape[-1] > 1], False)

    def gradient(self, launch: Launch) -> Array:
        problem, parts = launch.given.problem, launch.parts
        operand = jax.tree.leaves(problem.rules.features)[self.index]
        sizes = zip(self.axes, problem.score_shape, (*operand.shape[:-2], *launch.block), strict=True)
        shape = tuple(whole if is_kept else summed for is_kept, whole, summed in sizes)
        is_final = shape == operand.shape and operand.dtype in (jnp.bfloat16, jnp.float16) and parts == 1
        planes = parts * math.prod(shape[:-2]), *shape[-2:]
        total = launch.start(self, jax.ShapeDtypeStruct(planes, operand.dtype if is_final else jnp.float32))
        return sum_to_shape(total.reshape(parts, *shape).sum(0), operand.shape).astype(operand.dtype)

    def begin(self, kernel: "OperandKernel[Any]", ticket: Array) -> Array | None:
        """The operand, if it has a value for each score, and so the same tile in all steps of a job."""
        if not self.is_per_score:
            return None
        step, operand = kernel.step(ticket, 0, 0), jax.tree.leaves(kernel.inputs.rules.features)[self.index]
        return kernel.tile(step).read(kernel.select(operand, step))

    def term(self, held: Array | None, scored: Scored) -> Array:
        """Even a scalar operand gets a value for each score, so that its gradient is a tile too."""
        rules, tile, hide, (log2_sum, delta, maximum), products, d_weights = scored
        values = tile.read(jax.tree.leaves(rules.features)[self.index]) if held is None else held
        spread = rules.with_operands({self.index: spread_scalar(values, tile.num_columns)})
        recomputed = gradient.recompute(spread, products(1), tile, hide, log2_sum, maximum, (self.index,))
        return recomputed.gradient(d_weights(0), delta).d_operands[0]

    def store(self, kernel: "OperandKernel[Any]", ticket: Array, total: Array) -> None:
        output = kernel.output
        plane, i, j = unravel(ticket, (output.shape[0], *kernel.owned[-2:]))
        row = i * kernel.block_q + warpgroup_index() * TILE_ROWS
        direct.store(total, output.at[plane], row, j * kernel.block_kv, row_stride=output.shape[-1])


@dataclasses.dataclass(frozen=True)
class OfCapture:
    """A job sums the tiles in which one read of the capture falls on the same places, and adds that there."""

    index: int
    axes: Sequence[bool]
    rounds: int  # One for each read.
    shape: Shape  # Of the capture, with its batch axes.
    add: scatter.Add = scatter.add_floats

    @classmethod
    def of(cls, problem: Problem, index: int) -> Self:
        shape = jax.tree.leaves(problem.rules.features)[index].shape
        return cls(
            index,
            captures.varying_axes(problem, index),
            captures.reads_of(problem.rules, index).number,
            shape,
        )

    def gradient(self, launch: Launch) -> Array:
        capture = jax.tree.leaves(launch.given.problem.rules.features)[self.index]
        if not self.rounds:
            return jnp.zeros_like(capture)
        run = lambda add, zeros, gains: launch.start(dataclasses.replace(self, add=add), zeros, gains)
        writers = launch.blocks * launch.block[0] // TILE_ROWS
        total = scatter.total(run, capture.size, writers, exact=launch.given.deterministic)
        return total.reshape(self.shape).astype(capture.dtype)

    def begin(self, kernel: "OperandKernel[Any]", ticket: Array) -> Index:
        """The job's read."""
        return 0 if self.rounds == 1 else unravel(ticket, (self.rounds, math.prod(kernel.owned)))[0]

    def term(self, held: Index, scored: Scored) -> Array:
        rules, tile, hide, (log2_sum, delta, maximum), products, d_weights = scored
        recomputed = gradient.recompute(rules, values := products(1), tile, hide, log2_sum, maximum)
        _, slopes = self._probe(rules, values, tile, held)
        return hide(recomputed.through_softmax(d_weights(0), delta)[1] * slopes)

    def store(self, kernel: "OperandKernel[Any]", ticket: Array, total: Array) -> None:
        step, columns, output = kernel.step(ticket, 0, 0), kernel.block_kv, kernel.output
        rules, batch_shape = kernel.select(kernel.inputs.rules, step), kernel.grid[:-3]
        probe, _ = self._probe(rules, zeros(columns), kernel.tile(step), self.begin(kernel, ticket))
        coordinates = enumerate(zip(unravel(step.batch, batch_shape), self.shape, strict=False))
        first = sum(at * math.prod(self.shape[axis + 1 :]) for axis, (at, size) in coordinates if size > 1)
        writer = block_index() * (kernel.block_q // TILE_ROWS) + warpgroup_index()
        target = output.at[divide(writer, output.shape[0])[1]]
        self.add(total, spread_scalar(probe.place + first, columns), target, kernel.inputs.own)

    def _probe(self, rules: Rules, products: Array, tile: RegisterTile, read: Index) -> tuple[Any, Array]:
        probe: Any = captures.Probe(self.shape[len(self.axes) - 3 :], read)
        return probe, rules.along_captures(products, tile, {self.index: Capture(probe)})
