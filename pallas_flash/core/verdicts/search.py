"""A function's exact verdicts, each by the cheapest means that settles it.

1. Its bounds on a block prove the block empty or full.
2. A few samples that disagree prove it partial.
3. The blocks that are left are evaluated pair by pair.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.features.coordinates import Coordinates
from pallas_flash.core.features.functions import Program, UserFunction
from pallas_flash.core.features.masks import PARTIAL, verdict
from pallas_flash.core.operands import Shape
from pallas_flash.core.verdicts.grid import Grid
from pallas_flash.core.verdicts.interpreter import Interpreter
from pallas_flash.core.verdicts.intervals import UnboundedError

UNDECIDED = -1

# On how many scores a function is evaluated at once, outside a kernel.
SURVEY_SIZE = 1 << 26
# The same for undecided blocks. They are few, and a step costs as much however few it has.
_STEP_SIZE = 1 << 24
# So many samples in all take no longer than a launch, and often leave no block undecided.
_FREE_SAMPLES = 1 << 22
# Blocks cost more one by one than in whole rows. If a larger part is undecided, every pair is evaluated.
_MOST_UNDECIDED = 1 / 4
# The fewest queries, keys and pairs in a block for which bounds are less work than the pairs themselves.
_FEWEST = 256


class Head(NamedTuple):
    """The function, for one head of one sequence."""

    program: Program
    shared: list[Array]  # The captures, `b` and `h`.
    query_offset: Array

    def classify(self, queries: Array, keys: Array) -> Array:
        """The verdict on all pairs of these tokens."""
        on_pair = functools.partial(self.program, *self.shared)
        visible = jax.vmap(jax.vmap(on_pair, (None, 0)), (0, None))(queries + self.query_offset, keys)
        return verdict(visible.any(), visible.all())


@dataclasses.dataclass(frozen=True)
class Search:
    function: UserFunction
    coordinates: Coordinates
    shape: Shape  # Of the scores.
    grid: Grid

    def is_worthwhile(self) -> bool:
        """A call that is small enough to evaluate at once takes fewer launches that way."""
        lengths = self.shape[-2:]
        is_large = self._num_heads * math.prod(lengths) > SURVEY_SIZE
        return is_large and min(*lengths, self.grid.pairs_per_block) >= _FEWEST

    def obstacle(self) -> str | None:
        """The operation, if any, for which there are no bounds."""
        try:
            _ = self._row_size
        except UnboundedError as error:
            return str(error)
        return None

    def verdicts(self, on_every_pair: Callable[[], Array]) -> Array:
        """The same as `on_every_pair` gives. There must be no `obstacle`."""
        found = self.first_verdicts()
        count = _largest((found == UNDECIDED).sum((-2, -1), dtype=jnp.int32))
        is_many = count > int(_MOST_UNDECIDED * self.grid.num_blocks)
        settle = lambda: self._for_each_head(functools.partial(self._settle, count), found)
        way = (count > 0).astype(jnp.int32) + is_many.astype(jnp.int32)
        return lax.switch(way, [lambda: found, settle, on_every_pair])

    def first_verdicts(self) -> Array:
        """What bounds and samples tell, and otherwise UNDECIDED."""
        rows, columns = (axis.indices() for axis in self.grid)
        rows_at_once = max(1, SURVEY_SIZE // (self._num_heads * self._row_size))

        def judge_head(head: Head) -> Array:
            judge_row = lambda row: jax.vmap(functools.partial(self._judge, head, row))(columns)
            return lax.map(judge_row, rows, batch_size=min(rows_at_once, len(rows)))

        return self._for_each_head(judge_head)

    def _judge(self, head: Head, row: Array, column: Array) -> Array:
        queries, keys = self.grid
        positions = queries.tokens(row) + head.query_offset, keys.tokens(column)
        bounds = Interpreter(self.grid).bound(head.program, head.shared, *positions)
        least = math.isqrt(_FREE_SAMPLES // (self._num_heads * self.grid.num_blocks))
        is_mixed = head.classify(queries.samples(row, least), keys.samples(column, least)) == PARTIAL
        return jnp.where(bounds.is_point | is_mixed, verdict(bounds.high, bounds.low), UNDECIDED)

    def _settle(self, count: Array, head: Head, found: Array) -> Array:
        """Evaluates a head's undecided blocks, of which there are `count` at most."""
        (queries, keys), num_blocks = self.grid, self.grid.num_blocks
        at_once = _STEP_SIZE // (self._num_heads * self.grid.pairs_per_block)
        at_once = max(1, min(at_once, int(_MOST_UNDECIDED * num_blocks)))
        is_open, most = found.ravel() == UNDECIDED, int(_MOST_UNDECIDED * num_blocks) + at_once
        ranks = jnp.where(is_open, jnp.cumsum(is_open, dtype=jnp.int32) - 1, most)
        # When none are left, the first block stands in.
        every = jnp.zeros(most, jnp.int32).at[ranks].set(jnp.arange(num_blocks, dtype=jnp.int32), mode="drop")

        def evaluate(place: Array) -> Array:
            row, column = jnp.divmod(place, keys.num_blocks)
            return head.classify(queries.tokens(row), keys.tokens(column))

        def step(index: Array, verdicts: Array) -> Array:
            places = lax.dynamic_slice_in_dim(every, index * at_once, at_once)
            return verdicts.at[places].set(jax.vmap(evaluate)(places))

        return lax.fori_loop(jnp.int32(0), -(-count // at_once), step, found.ravel()).reshape(found.shape)

    def _for_each_head(self, function: Callable[..., Array], *operands: Array) -> Array:
        """Calls `function(head, *operands)`, once for all heads and sequences that nothing tells apart."""
        program, given = self.function.program, self.coordinates
        scalars = [0 if x is None else x[..., 0, 0] for x in (given.batch, given.head, given.query_offset)]
        num_shared = program.num_captures + 2

        def on_one(*inputs: Array) -> Array:
            head = Head(program, [*inputs[:num_shared]], inputs[num_shared])
            return function(head, *inputs[num_shared + 1 :])

        coordinates, batch_rank = [jnp.asarray(x, jnp.int32) for x in scalars], len(self.shape) - 3
        return self.function.map(on_one, batch_rank, batch_rank + 1, *coordinates, *operands)

    @functools.cached_property
    def _num_heads(self) -> int:
        """Those that are told apart, in all sequences."""
        return jax.eval_shape(lambda: self._for_each_head(lambda head: head.query_offset)).size

    @functools.cached_property
    def _row_size(self) -> int:
        """About the most elements that judging a row of blocks holds at once. Raises an `UnboundedError`."""
        program, interpreter = self.function.program, Interpreter(self.grid)
        tokens = [jax.ShapeDtypeStruct((axis.block,), jnp.int32) for axis in self.grid]
        jax.eval_shape(functools.partial(interpreter.bound, program), program.inputs[:-2], *tokens)
        per_block = max(interpreter.most_per_block, self.grid.samples_per_block)
        return max(interpreter.most_per_row, self.grid.keys.num_blocks * per_block)


@jax.custom_batching.custom_vmap
def _largest(counts: Array) -> Array:
    """Over the axes of `vmap` too, under which a branch that differs along them would run every way."""
    return counts.max()


_largest.def_vmap(lambda size, is_batched, counts: (_largest(counts), False))
