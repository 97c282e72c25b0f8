"""Rotary position embeddings (RoFormer, arXiv:2104.09864)."""

import dataclasses
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_flash.core import checks
from pallas_flash.core.operands import pytree, static
from pallas_flash.core.serialization import serializable


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rotary:
    """How to rotate queries and keys by their positions.

    The first `d` channels of a head form `d / 2` pairs. At position `p`, pair `c` turns by the angle
    `p * theta ** (-2 * c / d)`, so a score depends on the distance between its query and key alone.
    The defaults compute what `flax.nnx.RoPE()` does.

    Attributes:
        theta: Base of the wavelengths.
        interleaved: Pair channel `2c` with `2c + 1` (GPT-J) instead of `c` with `c + d / 2` (Llama).
        rotary_dim: The number `d` of channels to rotate; the rest pass through. `None` rotates all.
    """

    theta: float = 10_000.0
    interleaved: bool = False
    rotary_dim: int | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, checks.as_python(getattr(self, field.name)))
        if not isinstance(self.theta, numbers.Real) or not 0 < float(self.theta) < math.inf:
            raise ValueError(f"theta must be a positive, finite number, got {self.theta!r}.")
        if not isinstance(self.interleaved, bool):
            raise TypeError(f"interleaved must be True or False, got {self.interleaved!r}.")
        if self.rotary_dim is not None and not _is_positive_and_even(self.rotary_dim):
            raise ValueError(f"rotary_dim must be a positive, even integer or None, got {self.rotary_dim!r}.")


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RotaryTables:
    """Rotary embeddings whose angles the caller has worked out, as for YaRN or Llama 3. A pytree.

    Attributes:
        cos: `[positions, d / 2]`, for the first `d` channels of a head. A position past the end gives NaN.
        sin: Of the same shape.
        interleaved: As in `Rotary`.
    """

    cos: jax.Array
    sin: jax.Array
    interleaved: bool = static(default=False)


@pytree
class Rotation:
    """Takes either kind of rotary embedding, or none, through `jit`."""

    tables: RotaryTables | None
    positions: jax.Array | None  # `[B, T]`, where they differ from the tokens' places in a cache.
    formula: Rotary | None = static()
    first_channel: int = static()  # Those before it are a latent cache's values, and do not turn.

    @classmethod
    def of(cls, rotary: Rotary | RotaryTables | None, first_channel: int = 0) -> "Rotation":
        tables, formula = (None, rotary) if isinstance(rotary, Rotary) else (rotary, None)
        return cls(tables, None, formula, first_channel)

    @property
    def embedding(self) -> Rotary | RotaryTables | None:
        return self.formula or self.tables

    def apply(self, x: jax.Array, places: jax.Array) -> jax.Array:
        """Rotates `x`, `[B, T, N, H]`, to its `positions` or else to its `places`."""
        if self.embedding is None:
            return x
        positions = places if self.positions is None else self.positions
        turned = rotate(x[..., self.first_channel :], positions, self.embedding)
        return jnp.concatenate([x[..., : self.first_channel], turned], axis=-1)


def rotate(x: jax.Array, positions: jax.Array, rotary: Rotary | RotaryTables) -> jax.Array:
    """Rotates `x`, `[..., T, N, H]`, to `positions`, which broadcast to `[..., T]`.

    The arithmetic is in at least float32, and the result has the dtype of `x`.
    """
    dtype = checks.at_least_float32(x.dtype)
    cos, sin = (table[..., None, :] for table in cos_and_sin(positions, rotary, x.shape[-1], dtype))
    width = 2 * cos.shape[-1]
    first, second = _split_pairs(x[..., :width].astype(dtype), rotary.interleaved)
    turned = _join_pairs(first * cos - second * sin, second * cos + first * sin, rotary.interleaved)
    return jnp.concatenate([turned.astype(x.dtype), x[..., width:]], axis=-1)


def cos_and_sin(
    positions: jax.Array, rotary: Rotary | RotaryTables, head_size: int, dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """Of the angle of each pair of channels, `[*positions.shape, d / 2]`."""
    if isinstance(rotary, Rotary):
        rates = frequencies(rotary, head_size, dtype)
        angles = positions.astype(dtype)[..., None] * np.expand_dims(rates, tuple(range(positions.ndim)))
        return jnp.cos(angles), jnp.sin(angles)
    cos, sin = checked_tables(rotary, head_size)
    rows = checks.saturated(checks.as_array("the positions of RotaryTables", positions, jnp.integer))

    def look_up(table: jax.Array) -> jax.Array:
        return table.at[rows].get(mode="fill", wrap_negative_indices=False).astype(dtype)

    return look_up(cos), look_up(sin)


def frequencies(rotary: Rotary, head_size: int, dtype: DTypeLike) -> np.ndarray:
    """The angle by which each pair turns from one position to the next."""
    width = _rotated_channels(rotary, head_size)
    return 1 / float(rotary.theta) ** (np.arange(0, width, 2, dtype=jnp.dtype(dtype)) / width)


def checked_tables(rotary: RotaryTables, head_size: int) -> tuple[jax.Array, jax.Array]:
    cos, sin = (
        checks.as_array(f"rotary.{name}", getattr(rotary, name), jnp.floating) for name in ("cos", "sin")
    )
    checks.as_flag("rotary.interleaved", rotary.interleaved)
    if cos.ndim != 2 or cos.shape != sin.shape or 0 in cos.shape or 2 * cos.shape[1] > head_size:
        raise ValueError(
            "rotary.cos and rotary.sin must both have shape [positions, pairs], "
            f"with 1 to {head_size // 2} pairs for a head size of {head_size}, "
            f"got {cos.shape} and {sin.shape}."
        )
    return cos, sin


def pair_of(channel: jax.Array, pairs: int, interleaved: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A channel's pair, the pair's other channel, and whether it is the second of the two.

    This is for kernels, which cannot slice a head. A channel that does not turn counts as the last that does.
    """
    channel = jnp.minimum(channel, 2 * pairs - 1)
    if interleaved:
        return channel >> 1, channel ^ 1, channel & 1 == 1
    is_second = channel >= pairs
    pair = jnp.where(is_second, channel - pairs, channel)
    return pair, jnp.where(is_second, pair, channel + pairs), is_second


def _rotated_channels(rotary: Rotary, head_size: int) -> int:
    """The number of leading channels that `rotary` turns in a head of this size."""
    if rotary.rotary_dim is None:
        if head_size % 2:
            raise ValueError(
                f"rotary turns pairs of channels, but the head size is {head_size}. "
                "Use an even head size, or an even rotary_dim below it."
            )
        return head_size
    if rotary.rotary_dim > head_size:
        raise ValueError(f"rotary_dim must be at most the head size, {head_size}, got {rotary.rotary_dim}.")
    return rotary.rotary_dim


def _is_positive_and_even(value: object) -> bool:
    return isinstance(value, numbers.Integral) and int(value) > 0 and int(value) % 2 == 0


def _split_pairs(x: jax.Array, interleaved: bool) -> tuple[jax.Array, jax.Array]:
    half = x.shape[-1] // 2
    if interleaved:
        pairs = x.reshape(*x.shape[:-1], half, 2)
        return pairs[..., 0], pairs[..., 1]
    return x[..., :half], x[..., half:]


def _join_pairs(first: jax.Array, second: jax.Array, interleaved: bool) -> jax.Array:
    if interleaved:
        return jnp.stack([first, second], axis=-1).reshape(*first.shape[:-1], 2 * first.shape[-1])
    return jnp.concatenate([first, second], axis=-1)
