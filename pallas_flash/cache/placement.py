"""Where the arrays of a new cache lie on a mesh."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, NamedSharding
from jax.typing import DTypeLike

from pallas_flash.core.checks import is_concrete


class Shardings(NamedTuple):
    """All None for a cache on the default device."""

    tokens: NamedSharding | None = None  # Of keys and values, or of their pools.
    per_sequence: NamedSharding | None = None
    per_head: NamedSharding | None = None

    @classmethod
    def of(cls, sharding: Any, batch_size: int, num_kv_heads: int, *, is_paged: bool) -> "Shardings":
        """From the sharding of the keys that will be appended, `[B, T, K, H]`. A pool has no batch axis."""
        if sharding is None:
            return cls()
        batch, heads = _batch_and_head_axes(sharding)
        _check_divides(sharding, batch, "batch_size", batch_size)
        _check_divides(sharding, heads, "num_kv_heads", num_kv_heads)
        specs = jax.P(None if is_paged else batch, None, heads), jax.P(batch), jax.P(heads)
        return cls(*(sharding.update(spec=spec) for spec in specs))


def zeros(shape: tuple[int, ...], dtype: DTypeLike, sharding: NamedSharding | None) -> Array:
    """No device ever holds more of them than its part."""
    return place(jnp.zeros(shape, dtype, device=sharding), sharding)


def place(array: Array, sharding: NamedSharding | None) -> Array:
    if sharding is None:
        return array
    array = jax.device_put(array, sharding)
    if is_concrete(array):
        return array
    return jax.jit(lambda x: x, out_shardings=sharding)(array)  # In a trace, `device_put` ignores Auto axes.


def _batch_and_head_axes(sharding: Any) -> tuple[Any, Any]:
    example = "jax.NamedSharding(mesh, jax.P('batch', None, 'heads'))"
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"sharding must be None or a NamedSharding, like {example}, got {sharding!r:.80}")
    batch, tokens, heads, channels = [*sharding.spec, None, None, None, None][:4]
    if tokens or channels or len(sharding.spec) > 4:
        raise ValueError(
            f"sharding may divide only the batch and the heads of [batch, tokens, heads, head_size], "
            f"like {example}, got {sharding.spec}"
        )
    return batch, heads


def _check_divides(sharding: NamedSharding, axes: Any, name: str, size: int) -> None:
    names = (axes,) if isinstance(axes, str) else axes or ()
    if size % (parts := math.prod(sharding.mesh.shape[axis] for axis in names)):
        raise ValueError(
            f"sharding must divide {name}={size} evenly, got {parts} parts along {axes!r}. "
            "Use fewer devices for that axis, or None to give each device all of it."
        )
