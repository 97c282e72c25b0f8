"""Blocks of queries and keys, for all sequences and heads at once."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.xla.matmuls import Matmuls
from pallas_flash.core import plan
from pallas_flash.core.checks import at_least_float32
from pallas_flash.core.config import Target
from pallas_flash.core.features.masks import FULL, PARTIAL
from pallas_flash.core.operands import zero_past
from pallas_flash.core.problem import Problem
from pallas_flash.core.tile import ArrayTile


@dataclasses.dataclass(frozen=True)
class Axis:
    """The query or key axis, cut into blocks.

    Nothing is padded: a ragged last block moves back until it fits, and disowns the tokens that it repeats.
    """

    length: int
    block: int
    lengths: Array | None

    @property
    def num_blocks(self) -> int:
        return -(-self.length // self.block)

    @property
    def is_ragged(self) -> bool:
        return self.length % self.block != 0

    def start(self, index: Array) -> Array:
        return jnp.minimum(index * self.block, self.length - self.block)

    def take(self, tokens: Array, index: Array) -> Array:
        """A block of `[*batch, length, heads, size]`, with zeros past the lengths."""
        block = lax.dynamic_slice_in_dim(tokens, self.start(index), self.block, axis=-3)
        return zero_past(block, self.lengths, self.start(index))

    def indices(self) -> Array:
        return jnp.arange(self.num_blocks, dtype=jnp.int32)

    def stack(self, tokens: Array) -> Array:
        """Every block, widened, along a new first axis."""
        widened = lambda index: self.take(tokens, index).astype(at_least_float32(tokens.dtype))
        return widened(jnp.int32(0))[None] if self.num_blocks == 1 else lax.map(widened, self.indices())

    def unstack(self, blocks: Array) -> Array:
        """Undoes `stack`. Each token comes from the block that owns it."""
        whole = jnp.moveaxis(blocks[:-1], 0, -4)
        whole = whole.reshape(*whole.shape[:-4], (self.num_blocks - 1) * self.block, *whole.shape[-2:])
        return jnp.concatenate([whole, blocks[-1, ..., -self.length % self.block :, :, :]], axis=-3)

    def add(self, total: Array, block: Array, index: Array) -> Array:
        before = lax.dynamic_slice_in_dim(total, self.start(index), self.block, axis=-3)
        after = before + block.astype(total.dtype)
        return lax.dynamic_update_slice_in_dim(total, after, self.start(index), axis=-3)


@dataclasses.dataclass(frozen=True)
class Blocks:
    problem: Problem
    queries: Axis
    keys: Axis
    verdicts: Array  # [query blocks, key blocks], over all sequences and heads.
    # By rows and by columns, if a mask names few blocks. The two passes then leave the verdicts unread.
    lists: tuple[plan.BlockLists, plan.BlockLists] | None
    matmuls: Matmuls
    is_on_cpu: bool

    @classmethod
    def of(cls, problem: Problem, block_q: int, block_kv: int, target: Target) -> "Blocks":
        band = problem.rules.band
        queries = Axis(problem.num_queries, min(block_q, problem.num_queries), band.query_lengths)
        keys = Axis(problem.num_keys, min(block_kv, problem.num_keys), band.key_lengths)
        each = plan.survey(problem, queries.block, keys.block)
        leading = tuple(range(each.ndim - 2))
        verdicts = jnp.where(each.min(leading) == FULL, FULL, jnp.minimum(each.max(leading), PARTIAL))
        rows = plan.sparse_rows(problem, queries.block, keys.block)
        rows = rows and plan.united(rows, keys.num_blocks)
        lists = rows and (rows, plan.transposed(rows, keys.num_blocks))
        matmuls = Matmuls.of(problem.query.dtype, problem.precision, target)
        return cls(problem, queries, keys, verdicts, lists, matmuls, target.platform == "cpu")

    @property
    def skips(self) -> bool:
        """Whether loops follow the verdicts. An accelerator then waits for the host at every step."""
        return not self.problem.rules.sees_all and self.verdicts.size > 1

    @property
    def has_whole_rows(self) -> bool:
        return self.keys.num_blocks == 1 and not self.skips

    def for_visible[T](self, axis: int, index: Array, step: Callable[[Array, T], T], state: T) -> T:
        """Runs `step` on the index of each block that is not empty, in a row (axis 0) or in a column."""
        if not self.skips:
            return for_each(self.verdicts.shape[1 - axis], step, state)
        if self.lists is None:
            verdicts = lax.dynamic_index_in_dim(self.verdicts, index, axis).reshape(1, -1)
            lists, index = plan.list_blocks(verdicts), jnp.int32(0)
        else:
            lists = self.lists[axis]
        row, first = (index, 0) if lists.starts is None else (0, lists.starts[index, 0])
        visit = lambda n, state: step(lists.entries[row, first + n] // 2, state)
        return lax.fori_loop(jnp.int32(0), lists.counts[index, 0], visit, state)

    def tile(self, i: Array, j: Array) -> ArrayTile:
        rank = len(self.problem.score_shape)
        return ArrayTile(rank, self.queries.start(i), self.queries.block, self.keys.start(j), self.keys.block)

    def hide[T](self, arrays: T, fill: float, i: Array, j: Array) -> T:
        tile = self.tile(i, j)
        # On an accelerator a mask fuses with its neighbours, and a branch would cost a pass over the scores.
        is_partial = self.verdicts[i, j] != FULL if self.is_on_cpu and self.lists is None else True
        arrays = self.problem.rules.hide(arrays, fill, tile, is_partial, overhangs=(False, False))
        for axis, index, positions in zip((self.queries, self.keys), (i, j), tile.positions(), strict=True):
            if axis.is_ragged:
                is_owned = positions.indices() >= index * axis.block
                arrays = jax.tree.map(lambda x, is_owned=is_owned: jnp.where(is_owned, x, fill), arrays)
        return arrays


def for_each[T](count: int, step: Callable[[Array, T], T], state: T) -> T:
    if count == 1:
        return step(jnp.int32(0), state)
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), step, state)
