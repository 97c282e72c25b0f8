"""An operand with a value for each score, such as a bias, which is as large as many blocks of keys.

Read from global memory where a tile needs it, it holds the tile up. So a kernel may have its loader copy it
to shared memory ahead, like the keys.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.common.inputs import pad_heads
from pallas_flash.backends.gpu.ptx.assembly import Ref
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.core.operands import Shape, is_capture, pytree, static
from pallas_flash.core.problem import Problem, Rules
from pallas_flash.core.tile import Index


def per_score(problem: Problem) -> dict[int, Array]:
    """Such operands, by their place among the leaves of the score features."""
    if problem.score_shape[-2:] == (1, 1):  # Every scalar would pass for one.
        return {}
    leaves = enumerate(jax.tree.leaves(problem.rules.features, is_leaf=is_capture))
    return {n: x for n, x in leaves if not is_capture(x) and x.shape[-2:] == problem.score_shape[-2:]}


def is_shared(operand: Array) -> bool:
    """By all sequences."""
    return math.prod(operand.shape[:-3]) == 1


def sequences_that_share(problem: Problem) -> int:
    """If heads have their own values, taking one head of all sequences together keeps those in the cache."""
    shared = (is_shared(x) and x.shape[-3] > 1 for x in per_score(problem).values())
    return math.prod(problem.batch_shape) if any(shared) else 1


def find(problem: Problem) -> int | None:
    """The operand that can be staged. Rows must be whole 16 bytes, for which only a small one is copied."""
    for index, x in per_score(problem).items():
        is_aligned = problem.num_keys % 8 == 0 or 8 * math.prod(x.shape) <= math.prod(problem.query.shape)
        if x.dtype == problem.key.dtype and x.dtype.itemsize == 2 and is_aligned:
            return index
    return None


@pytree
class Staged:
    values: Ref  # `[planes, T, 1, S]`, which is what copies take.
    planes: Ref  # An operand: the plane of each sequence and head.
    index: int = static()

    @classmethod
    def of(cls, problem: Problem) -> "Staged":
        index = find(problem)
        assert index is not None
        values = pad_heads(per_score(problem)[index])
        *leading, rows, columns = values.shape
        planes = np.arange(math.prod(leading), dtype=np.int32).reshape(*leading, 1, 1)
        return cls(values.reshape(-1, rows, 1, columns), jnp.asarray(planes), index)

    def block(self, batch_shape: Shape, batch: Index, head: Index, query: Index, key: Index) -> Tokens:
        return Tokens(self.values, operands.select(self.planes, batch_shape, batch, head), query, 0, key)

    def into(self, rules: Rules, tile: Array) -> Rules:
        """The rules for the tile on which the operand has these values."""
        return rules.with_operands({self.index: tile.astype(jnp.float32)})
