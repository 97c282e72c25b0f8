"""`segment_ids`: documents that are packed into one sequence."""

from collections.abc import Iterator
from itertools import product
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_flash.core import checks
from pallas_flash.core.features.feature import Reader
from pallas_flash.core.features.masks import Mask, verdict
from pallas_flash.core.operands import Shape, pytree
from pallas_flash.core.tile import Tile


@pytree
class Segments(Mask):
    """Equal ids attend."""

    query_ids: Array
    key_ids: Array
    argument = "segment_ids"
    fits_a_ring = True
    is_local = True

    @classmethod
    def read(cls, given: Any, call: Reader) -> Iterator[Self]:
        num_queries, num_keys = call.shape[-2:]
        is_pair = isinstance(given, tuple) or (
            isinstance(given, list) and len(given) == 2 and hasattr(given[0], "shape")
        )
        if is_pair and len(given) != 2:
            raise ValueError(
                f"segment_ids must be one array or a pair (query ids, key ids), got {len(given)} items"
            )
        if not is_pair and num_queries != num_keys:
            raise ValueError(
                f"segment_ids must be a pair (query ids, key ids) for {num_queries} queries and "
                f"{num_keys} keys, got one array"
            )
        for query_ids, key_ids in _words(*map(_as_ids, given if is_pair else (given, given))):
            query_ids = checks.per_token("segment_ids", query_ids, call.batch_shape, num_queries)
            key_ids = checks.per_token("segment_ids", key_ids, call.batch_shape, num_keys)
            yield cls(query_ids[..., None], key_ids[..., None, :])

    def visible(self, tile: Tile) -> Array:
        return self.query_ids == self.key_ids

    def verdicts(self, shape: Shape, block: tuple[int, int]) -> Array:
        # The barrier keeps XLA from working through constant ids while it compiles, which is slow.
        query_ids, key_ids = lax.optimization_barrier((self.query_ids, self.key_ids))
        queries = [(low.mT, high.mT) for low, high in _id_ranges(query_ids.mT, block[0])]
        some, every = jnp.bool_(False), jnp.bool_(True)
        for (query_low, query_high), (key_low, key_high) in product(queries, _id_ranges(key_ids, block[1])):
            some |= (query_low <= key_high) & (key_low <= query_high)
            every &= (query_high <= key_low) & (key_high <= query_low)
        return verdict(some, every)


def _id_ranges(ids: Array, size: int) -> list[tuple[Array, Array]]:
    """Ranges that hold the ids of each block of the last axis: its first, its last, and all that differ.

    One range would reach from a block's last document to the id of its padding, and so meet all documents.
    """
    size, limits = min(size, ids.shape[-1]), jnp.iinfo(ids.dtype)
    padded = jnp.pad(ids, [(0, 0)] * (ids.ndim - 1) + [(0, -ids.shape[-1] % size)], mode="edge")
    blocks = padded.reshape(*ids.shape[:-1], -1, size)
    first, last = blocks[..., 0], blocks[..., -1]
    differs = (blocks != first[..., None]) & (blocks != last[..., None])
    least = blocks.min(-1, where=differs, initial=limits.max)
    return [(first, first), (last, last), (least, blocks.max(-1, where=differs, initial=limits.min))]


def _as_ids(ids: Any) -> Any:
    """Ids that are on the host stay there, where they keep all of their bits."""
    on_host = checks.host_integers(ids)
    if on_host is None:
        return checks.as_array("segment_ids", ids, jnp.integer)
    return on_host.astype(np.int32) if checks.fits(on_host, np.int32) else on_host


def _words(query_ids: Any, key_ids: Any) -> Iterator[tuple[Any, Any]]:
    """Kernels compare 32 bits. Wider ids are equal if their lower words are, and their upper words too."""

    def upper(ids: Any) -> Any:
        return (ids >> 32).astype(np.int32) if ids.itemsize == 8 else -(ids < 0).astype(np.int32)

    yield query_ids.astype(np.int32), key_ids.astype(np.int32)
    if np.promote_types(query_ids.dtype, key_ids.dtype).itemsize == 8:
        yield upper(query_ids), upper(key_ids)
