"""Attention over a sequence that is spread over devices."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_flash.api import attention
from pallas_flash.core import checks
from pallas_flash.core.config import Config
from pallas_flash.sharding.ring_passes import Ring
from pallas_flash.sharding.ring_schedule import chunks_of

_ORDERS = ("contiguous", "zigzag")


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    order: str = "contiguous",
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | Sequence[int] | None = None,
    key_value_seq_lengths: ArrayLike | Sequence[int] | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    precision: Any = None,
    deterministic_backward: bool = False,
    forward_mode: bool = False,
    config: Config | None = None,
    return_max_logit: bool = False,
    precise_backward: bool = False,
) -> Any:
    """`dot_product_attention` inside `jax.shard_map`, over a sequence that is sharded along `axis_name`.

    Keys and values pass from device to device, so each needs memory for its own shard only. `query`, `key`,
    `value` and `segment_ids` are this device's shards. Lengths, offsets and windows speak of the whole
    sequence.

    Args:
        axis_name: The mesh axis, or a tuple of them, that the sequence is sharded over.
        order: `"contiguous"`, or `"zigzag"` for tokens that `to_zigzag` has reordered. Under a causal mask,
            zigzag gives every device the same amount of work.

    The other arguments and the result are those of `dot_product_attention`.
    """
    ring = _ring(axis_name, order)
    call = attention.prepare(
        query,
        key,
        value,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        return_residual=return_residual,
        query_offset=query_offset,
        segment_ids=segment_ids,
        logits_soft_cap=logits_soft_cap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        precision=precision,
        return_max_logit=return_max_logit,
        precise_backward=precise_backward,
        deterministic_backward=deterministic_backward,
        forward_mode=forward_mode,
        config=config,
    )
    if call.options.implementation == "cudnn":
        raise ValueError("implementation='cudnn' cannot run ring_attention. Use None, 'pallas' or 'xla'.")
    lengths = call.problem.num_queries, call.problem.num_keys
    if ring.zigzag and any(length % 2 for length in lengths):
        raise ValueError(
            f"order='zigzag' needs an even number of queries and keys on each device, got {lengths}"
        )
    if max(lengths) * ring.size >= checks.POSITION_LIMIT:
        raise ValueError(
            f"query and key must have fewer than {checks.POSITION_LIMIT} tokens in the whole ring"
        )
    if call.split is not None and call.split.sequence:
        raise ValueError(f"query and key are sharded over {call.split.sequence} too: add that to axis_name")
    return dataclasses.replace(call, placement=ring).run()


def to_zigzag(x: ArrayLike, num_devices: int, *, axis: int = 1) -> Array:
    """Reorders the tokens along `axis` for `ring_attention(order="zigzag")`.

    Of `2 * num_devices` equal chunks, shard r of the result holds chunk r and the r-th from the end. Apply it
    to the tokens, targets, positions and segment ids before they are sharded: no other layer depends on the
    order.
    """
    return _reorder(x, _zigzag_chunks(num_devices), axis)


def from_zigzag(x: ArrayLike, num_devices: int, *, axis: int = 1) -> Array:
    """Undoes `to_zigzag`."""
    return _reorder(x, np.argsort(_zigzag_chunks(num_devices)), axis)


def _ring(axis_name: Any, order: str) -> Ring:
    if order not in _ORDERS:
        raise ValueError(f"order must be one of {_ORDERS}, got {order!r}")
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    try:
        size = lax.axis_size(axes)
    except (NameError, TypeError):
        manual = jax.sharding.get_abstract_mesh().manual_axes
        raise ValueError(
            f"axis_name must be an axis of an enclosing jax.shard_map (here: {manual or 'none'}), got "
            f"{axis_name!r}. Outside shard_map, give dot_product_attention inputs on an Explicit mesh."
        ) from None
    return Ring(axes, size, zigzag=order == "zigzag")


def _zigzag_chunks(num_devices: int) -> np.ndarray:
    if not isinstance(num_devices, int | np.integer) or isinstance(num_devices, bool) or num_devices < 1:
        raise ValueError(f"num_devices must be a positive int, got {num_devices!r}")
    return np.stack(chunks_of(np.arange(num_devices), num_devices, zigzag=True), axis=-1).ravel()


def _reorder(x: ArrayLike, chunks: np.ndarray, axis: int) -> Array:
    array = checks.as_array("x", x, jnp.number, jnp.bool_)
    axis = checks.as_python(axis)
    if not isinstance(axis, int) or not -array.ndim <= axis < array.ndim:
        raise ValueError(f"axis must be an axis of x, whose shape is {array.shape}, got {axis!r}")
    if array.shape[axis] % len(chunks):
        raise ValueError(
            f"x must have a multiple of 2 * num_devices = {len(chunks)} tokens along axis {axis}, "
            f"got shape {array.shape}"
        )
    indices = np.arange(array.shape[axis], dtype=np.int32).reshape(len(chunks), -1)[chunks].ravel()
    sharding = jax.typeof(array).sharding
    tokens = array.at[(slice(None),) * (axis % array.ndim) + (indices,)]
    return tokens.get(unique_indices=True, out_sharding=sharding if sharding.mesh.explicit_axes else None)
