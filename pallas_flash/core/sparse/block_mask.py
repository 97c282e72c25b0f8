"""`BlockMask`: which blocks of keys each block of queries sees, as a model chooses them while it runs."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_flash.core import checks
from pallas_flash.core.features.masks import NO_BLOCK
from pallas_flash.core.operands import pytree, static
from pallas_flash.core.serialization import serializable


@serializable
@pytree
class BlockMask:
    """The blocks of keys that each block of queries sees. Make one with `from_table` or `from_indices`.

    Its array may be traced. It is padded on the left to `[B, N, query blocks, ...]`, axes of size 1
    broadcast, and the head axis may also be K. A last block may be short. `block_size` is an int or
    `(queries, keys)`: any is correct, and multiples of 64 skip the hidden work.
    """

    _indices: Array  # Ascending in each row, with `NO_BLOCK` for none.
    _block_q: int = static()
    _block_kv: int = static()
    _is_table: bool = static()

    @classmethod
    def from_table(cls, table: ArrayLike, *, block_size: int | tuple[int, int]) -> Self:
        """From booleans `[B, N, query blocks, key blocks]`."""
        table = _with_rows("table", checks.as_array("table", table, jnp.bool_))
        blocks = jnp.expand_dims(jnp.arange(table.shape[-1], dtype=jnp.int32), range(table.ndim - 1))
        return cls(jnp.where(table, blocks, NO_BLOCK).sort(stable=False), *_read_size(block_size), True)

    @classmethod
    def from_indices(cls, indices: ArrayLike, *, block_size: int | tuple[int, int]) -> Self:
        """From integers `[B, N, query blocks, most]`, which name blocks of keys in any order.

        One that is negative or past the end stands for none, and a repeated one counts once.
        """
        on_host = checks.host_integers(indices)
        given = indices if on_host is None else checks.saturated(on_host)
        named = _with_rows("indices", checks.saturated(checks.as_array("indices", given, jnp.integer)))
        return cls(jnp.where(named < 0, NO_BLOCK, named).sort(stable=False), *_read_size(block_size), False)

    @property
    def block_size(self) -> tuple[int, int]:
        """In queries and keys."""
        return self._block_q, self._block_kv


def _with_rows(name: str, array: Array) -> Array:
    if array.ndim == 0:
        raise ValueError(f"{name} must have shape [..., query blocks, key blocks], got a scalar")
    return jnp.atleast_2d(array)


def _read_size(block_size: Any) -> tuple[int, int]:
    sizes = [*map(checks.as_python, block_size if isinstance(block_size, tuple | list) else [block_size] * 2)]
    if len(sizes) != 2 or any(type(size) is not int for size in sizes):
        raise TypeError(
            f"block_size must be an int or (queries, keys), and not traced, got {block_size!r:.80}"
        )
    if min(sizes) < 1:
        raise ValueError(f"block_size must be at least 1, got {block_size}")
    return sizes[0], sizes[1]
