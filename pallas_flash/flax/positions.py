"""Where queries and keys sit, and their rotation to those positions."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_flash.core import checks
from pallas_flash.core.features.rotary import Rotary, RotaryTables, Rotation


def rotate_to_positions(
    query: jax.Array,
    key: jax.Array,
    rotary: Rotary | RotaryTables | None,
    input_positions: ArrayLike | None,
    *,
    query_start: ArrayLike = 0,
    key_start: ArrayLike = 0,
    value_dim: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Rotates both to `input_positions` or, without those, to consecutive positions from their starts.

    The first `value_dim` channels are a latent layer's values, and do not turn.
    """
    if rotary is None:
        if input_positions is not None:
            raise ValueError("input_positions only place rotary embeddings: set rotary, or leave them out.")
        return query, key
    if value_dim == key.shape[-1]:
        raise ValueError(
            f"rotary turns the channels after a latent layer's values, but all {value_dim} are values. "
            "Leave it out, or make value_dim smaller than the head size."
        )
    if input_positions is None:
        query_positions, key_positions = _count_from(query_start, query), _count_from(key_start, key)
    else:
        query_positions = key_positions = _checked_positions(input_positions, query, key)
    rotation = Rotation.of(rotary, value_dim or 0)
    return rotation.apply(query, query_positions), rotation.apply(key, key_positions)


def _count_from(start: ArrayLike, x: jax.Array) -> jax.Array:
    """`start` is read as the attention reads `query_offset`: one for all sequences, or one each."""
    batch = x.shape[:-3]
    first = checks.check_offset(start, batch or (1,))
    steps = jnp.expand_dims(jnp.arange(x.shape[-3], dtype=jnp.int32), range(len(batch)))
    return first.reshape(*first.shape[: len(batch)], 1) + steps


def _checked_positions(given: ArrayLike, query: jax.Array, key: jax.Array) -> jax.Array:
    positions = checks.as_array("input_positions", given, jnp.integer, jnp.floating)
    if query.shape[-3] != key.shape[-3]:
        raise ValueError(
            f"input_positions place queries and keys alike, but there are {query.shape[-3]} queries and "
            f"{key.shape[-3]} keys. Leave them out or, to decode, use FlashAttention or LinenFlashAttention, "
            "which rotate keys before caching them."
        )
    tokens = query.shape[:-2]
    if positions.shape[-1:] != tokens[-1:]:
        raise ValueError(f"input_positions must have shape {tokens} or {tokens[-1:]}, got {positions.shape}.")
    return checks.broadcastable("input_positions", positions, tokens, "batch, tokens")
