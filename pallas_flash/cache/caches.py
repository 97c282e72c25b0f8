"""The two caches. Both are immutable pytrees: a step takes one and returns the next."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding
from jax.typing import ArrayLike, DTypeLike

from pallas_flash.cache.placement import Shardings, place, zeros
from pallas_flash.core import checks
from pallas_flash.core.operands import static
from pallas_flash.core.pages import PAGE_UNIT, Pages
from pallas_flash.core.serialization import serializable

UNSHARING_ADVICE = (
    "Before appending to it, call PageAllocator.reserve or extend if it is empty, which gives it pages of "
    "its own, or else PageAllocator.share to give it the shorter prefix."
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Cache:
    lengths: Array
    overflowed: Array = None  # type: ignore[assignment]
    key_scale: Array | None = None
    value_scale: Array | None = None
    value_dim: int | None = static(default=None)

    def __post_init__(self) -> None:
        """JAX also builds caches whose leaves are shapes or shardings, so nothing is checked until a call."""
        if isinstance(self.lengths, list | tuple) and all(
            isinstance(n, int | np.integer) for n in self.lengths
        ):
            object.__setattr__(self, "lengths", jnp.asarray(checks.saturated(np.array(self.lengths))))
        for name in ("lengths", "page_table", "shared_lengths"):  # Before `jit` can wrap them into range.
            field = getattr(self, name, None)
            if isinstance(field, np.ndarray) and checks.wrapping_integers(field) is not None:
                object.__setattr__(self, name, checks.saturated(field))
        if self.overflowed is None and isinstance(self.lengths, Array | np.ndarray):
            object.__setattr__(self, "overflowed", jnp.zeros_like(self.lengths, bool))

    def replace(self, **changes: Any) -> Self:
        """The cache with some fields changed."""
        return dataclasses.replace(self, **changes)

    def truncate(self, lengths: ArrayLike) -> Self:
        """Forgets the tokens from `lengths`, an int or `[B]`, on. A sequence never grows by this.

        That takes back rejected guesses in speculative decoding. A sequence that is cut to 0 starts afresh,
        and is no longer `overflowed`. If it shares pages, it first needs `PageAllocator.reserve` or `extend`.
        """
        wanted = checks.per_sequence("lengths", lengths, self.lengths.shape[-1:], or_scalar=True)[:, 0, 0, 0]
        wanted = jnp.broadcast_to(jnp.maximum(wanted, 0), self.lengths.shape)
        kept = jnp.minimum(checks.saturated(self.lengths), wanted).astype(self.lengths.dtype)
        return self.replace(lengths=kept, overflowed=self.overflowed & (wanted > 0))

    def keep(self, accepted: ArrayLike, *, start: ArrayLike) -> Self:
        """Of the tokens from `start`, an int or `[B]`, on, keeps those that `accepted`, bool `[B, W]`, marks.

        They move up to close the gaps. That keeps one path through a tree of guesses, for which `accepted` is
        the row of `tree_mask` of the path's last token. Under `jax.jit`, a donated cache is not copied.
        """
        from pallas_flash.cache import paths  # It imports this module.

        return paths.keep(self, accepted, start)  # type: ignore[type-var]


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class KVCache(_Cache):
    """Keys and values with a fixed stretch of memory for each sequence.

    Attributes:
        keys: `[B, max_length, K, H]`. Whatever lies past the lengths is never used.
        values: `[B, max_length, K, Hv]`, or None in a latent cache.
        lengths: `[B]`, the tokens that each sequence holds.
        overflowed: `[B]`, which sequences were given tokens that did not fit. Those give NaN from then on.
        key_scale: None or `[K]`, positive. Keys are stored divided by it, to fit the range of FP8.
        value_scale: The same for values.
        value_dim: Only in a latent cache, whose values are this many leading channels of its keys.
    """

    keys: Array
    values: Array | None

    @classmethod
    def create(
        cls,
        batch_size: int,
        max_length: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: DTypeLike = jnp.bfloat16,
        *,
        value_dim: int | None = None,
        latent: bool = False,
        key_scale: ArrayLike | None = None,
        value_scale: ArrayLike | None = None,
        sharding: NamedSharding | None = None,
    ) -> "KVCache":
        """An empty cache. `dtype` may be `jnp.float8_e4m3fn`, and a scale one number or one for each head.

        With `latent`, only keys are stored, and their first `value_dim` channels are the values.

        `sharding` is that of the keys to be appended, `[B, T, K, H]`, over the batch and the heads. Each
        device then makes only its own part.
        """
        check_sizes(batch_size=batch_size, max_length=max_length, num_kv_heads=num_kv_heads)
        shardings = Shardings.of(sharding, batch_size, num_kv_heads, is_paged=False)
        shape = batch_size, max_length, num_kv_heads, head_dim
        keys, values, fields = storage(shape, dtype, value_dim, latent, key_scale, value_scale, shardings)
        return cls(keys=keys, values=values, **empty_sequences(batch_size, shardings), **fields)


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PagedKVCache(_Cache):
    """Keys and values in a pool of pages, which sequences take as they grow. See `PageAllocator`.

    Attributes:
        key_pages: `[P, page_size, K, H]`, where the page size is a multiple of 16.
        value_pages: `[P, page_size, K, Hv]`, or None in a latent cache.
        page_table: `[B, pages]`: token j of sequence b lies in page `page_table[b, j // page_size]`. An entry
            outside `[0, P)` stands for no page. Entries past the lengths may hold anything, and so may those
            of pages that lie wholly behind a call's window.
        shared_lengths: None or `[B]`: how many leading tokens lie in pages that others read too. Appending
            to a sequence that has been truncated below that counts as an overflow.
        lengths, overflowed, key_scale, value_scale, value_dim: As in `KVCache`.
    """

    key_pages: Array
    value_pages: Array | None
    page_table: Array
    shared_lengths: Array | None = None

    def truncate(self, lengths: ArrayLike) -> Self:
        """As for a `KVCache`. Outside `jit`, it warns of a cut into shared pages."""
        cut = super().truncate(lengths)
        counts = self.lengths, cut.lengths, self.shared_lengths
        if self.shared_lengths is not None and checks.is_readable(counts):
            before, after, shared = jax.device_get(counts)
            if (sequences := np.nonzero((after < before) & (after < shared))[-1]).size:
                checks.warn(
                    f"truncate cuts sequence {sequences[0]} back into shared pages, which cannot be written. "
                    + UNSHARING_ADVICE
                )
        return cut


type Cache = KVCache | PagedKVCache


def pages_of(cache: Cache) -> Pages:
    if isinstance(cache, KVCache):
        return Pages(cache.keys, cache.values, None, latent_size=cache.value_dim)
    table = checks.saturated(cache.page_table)
    return Pages(cache.key_pages, cache.value_pages, table, latent_size=cache.value_dim)


def with_tokens[C: Cache](cache: C, keys: Any, values: Any) -> C:
    if isinstance(cache, KVCache):
        return dataclasses.replace(cache, keys=keys, values=values)
    return dataclasses.replace(cache, key_pages=keys, value_pages=values)


def storage(
    shape: tuple[int, int, int, int],
    dtype: DTypeLike,
    value_dim: int | None,
    latent: bool,
    key_scale: ArrayLike | None,
    value_scale: ArrayLike | None,
    shardings: Shardings,
) -> tuple[Array, Array | None, dict[str, Any]]:
    """Empty keys of this `shape`, values, and the fields that describe them. No two share a buffer."""
    *leading, num_kv_heads, head_dim = shape
    check_sizes(head_dim=head_dim, value_dim=head_dim if value_dim is None else value_dim)
    check_dtype("dtype", dtype)
    if checks.as_flag("latent", latent):
        check_latent("value_dim", value_dim, head_dim, value_scale)
    given = {"key_scale": key_scale, "value_scale": value_scale}
    scales = {name: read_scale(name, x, num_kv_heads) for name, x in given.items() if x is not None}
    scales = {name: place(scale, shardings.per_head) for name, scale in scales.items()}
    keys = zeros(shape, dtype, shardings.tokens)
    if latent:
        return keys, None, scales | {"value_dim": checks.as_python(value_dim)}
    return keys, zeros((*leading, num_kv_heads, value_dim or head_dim), dtype, shardings.tokens), scales


def check_latent(name: str, value_dim: Any, head_dim: int, value_scale: Any) -> None:
    value_dim = checks.as_python(value_dim)
    if not isinstance(value_dim, int) or isinstance(value_dim, bool) or not 0 < value_dim <= head_dim:
        raise ValueError(
            f"{name} must be an int from 1 to the head size, {head_dim}, since a latent cache's values are "
            f"the first channels of its keys, got {value_dim!r:.80}"
        )
    if value_scale is not None:
        raise ValueError("value_scale must be None in a latent cache, where key_scale is the values' too")


def empty_sequences(batch_size: int, shardings: Shardings) -> dict[str, Any]:
    """The lengths and flags of a new cache, by name."""
    dtypes = {"lengths": jnp.int32, "overflowed": jnp.bool_}
    return {name: zeros((batch_size,), dtype, shardings.per_sequence) for name, dtype in dtypes.items()}


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if not isinstance(size := checks.as_python(size), int) or isinstance(size, bool):
            raise TypeError(f"{name} must be a positive int, got {size!r:.80}")
        if not 0 < size < checks.POSITION_LIMIT:
            raise ValueError(f"{name} must be a positive int below {checks.POSITION_LIMIT}, got {size}")


def check_page_size(name: str, size: int) -> None:
    if size % PAGE_UNIT:
        raise ValueError(f"{name} must be a multiple of {PAGE_UNIT}, got {size}")


def check_dtype(name: str, dtype: DTypeLike) -> None:
    allowed = ("float8_e4m3fn", "bfloat16", "float16", "float32", "float64")
    if jnp.dtype(dtype).name not in allowed:
        raise TypeError(f"{name} must be one of {', '.join(allowed)}, got {jnp.dtype(dtype)}")


def read_scale(name: str, scale: ArrayLike, num_heads: int) -> Array:
    array = checks.as_array(name, scale, jnp.floating, jnp.integer)
    if array.shape not in ((), (num_heads,)):
        raise ValueError(f"{name} must be a number or have shape {(num_heads,)}, got shape {array.shape}")
    if checks.is_concrete(array) and not (np.isfinite(array) & (np.asarray(array) > 0)).all():
        raise ValueError(f"{name} must be positive and finite, got {scale}")
    return jnp.ones(num_heads, jnp.float32) * array.astype(jnp.float32)
