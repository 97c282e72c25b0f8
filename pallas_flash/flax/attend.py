"""From projected queries, keys and values to the attention output: shared by both modules and the hook."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import ArrayLike, DTypeLike

from pallas_flash.api.attention import dot_product_attention
from pallas_flash.core import checks
from pallas_flash.flax.decoding import DecodeCache, append, decode_options
from pallas_flash.flax.options import Options, from_nnx
from pallas_flash.flax.positions import rotate_to_positions

if TYPE_CHECKING:
    from flax import nnx

type Results = tuple[Any, ...]  # The attention's output, and what else the options ask for.

_DROPOUT = ("dropout_rate", "dropout_rng", "broadcast_dropout")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlaxSettings:
    """Flax's own arguments to one attention call. A `dropout_rate` of zero stands for `deterministic`."""

    mask: ArrayLike | None
    input_positions: ArrayLike | None
    dtype: DTypeLike | None
    precision: jax.lax.PrecisionLike
    dropout_rate: float
    dropout_rng: jax.Array | None
    broadcast_dropout: bool
    sow_into: "nnx.Module | linen.Module | None"
    sow_max_logit_into: "nnx.Module | linen.Module | None" = None
    force_fp32_for_softmax: bool = False
    value_dim: int | None = None  # Of a latent layer, which gives its keys for values too.

    @classmethod
    def of(
        cls, module: Any, dropout_rng: jax.Array | None, sow_weights: bool, sow_max_logit: bool, **given: Any
    ) -> Self:
        """For a call of either module. Without a `dropout_rng` it drops nothing."""
        return cls(
            dtype=module.dtype,
            precision=module.precision,
            dropout_rate=0.0 if dropout_rng is None else module.dropout_rate,
            dropout_rng=dropout_rng,
            broadcast_dropout=module.broadcast_dropout,
            sow_into=module if sow_weights else None,
            sow_max_logit_into=module if checks.as_flag("sow_max_logit", sow_max_logit) else None,
            value_dim=module.value_dim,
            **given,
        )

    def rotate(
        self, query: jax.Array, key: jax.Array, rotary: Any, **starts: Any
    ) -> tuple[jax.Array, jax.Array]:
        return rotate_to_positions(
            query, key, rotary, self.input_positions, value_dim=self.value_dim, **starts
        )

    def result_dtype(self, dtype: DTypeLike) -> DTypeLike:
        """The softmax is always in float32. What is left of Linen's flag is the dtype of the results."""
        return checks.at_least_float32(dtype) if self.force_fp32_for_softmax else dtype


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, settings: FlaxSettings, options: Options
) -> Results:
    """Attention over the given keys and values."""
    query, key = settings.rotate(
        query, key, options.get("rotary"), query_start=options.get("query_offset", 0)
    )
    return _attend_rotated(query, key, value, settings, options)


def attend_with_cache(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cache: DecodeCache,
    settings: FlaxSettings,
    options: Options,
) -> tuple[Results, DecodeCache]:
    """Appends the rotated keys and the values, then attends. An overflowed cache gives NaN."""
    if query.shape[-3] != key.shape[-3]:
        raise ValueError(
            f"decode=True needs one key for each query, got {query.shape[-3]} queries and {key.shape[-3]} "
            "keys. Use decode=False for cross-attention."
        )
    start = cache.length
    query, key = settings.rotate(query, key, options.get("rotary"), query_start=start, key_start=start)
    grown = append(cache, key, value)
    results = _attend_rotated(query, grown.key, grown.value, settings, decode_options(options, cache, grown))
    return tuple(jnp.where(grown.overflowed, jnp.nan, x) for x in results), grown


def projected(project: Callable[[jax.Array], jax.Array], results: Results) -> Any:
    """What a module returns: its output, or a tuple that starts with that."""
    output, *rest = results
    return (project(output), *rest) if rest else project(output)


def key_and_value_inputs(
    inputs_q: jax.Array, inputs_k: jax.Array | None, inputs_v: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Flax's defaults: keys come from the queries' inputs, and values from the keys'."""
    if inputs_k is None and inputs_v is not None:
        raise ValueError(
            "inputs_v was given without inputs_k. To use one array for both, pass it as inputs_k."
        )
    inputs_k = inputs_q if inputs_k is None else inputs_k
    return inputs_k, inputs_k if inputs_v is None else inputs_v


def _attend_rotated(
    query: jax.Array, key: jax.Array, value: jax.Array, settings: FlaxSettings, options: Options
) -> Results:
    value = value if settings.value_dim is None else value[..., : settings.value_dim]
    query, key, value = linen.dtypes.promote_dtype(query, key, value, dtype=settings.dtype)
    arguments = {name: option for name, option in options.items() if name != "rotary"}
    arguments |= {"mask": settings.mask, "precision": settings.precision}
    dtype = settings.result_dtype(query.dtype)
    if settings.sow_into is not None:
        _sow(
            settings.sow_into,
            "attention_weights",
            _dense_weights(query.astype(dtype), key.astype(dtype), arguments),
        )
    if settings.dropout_rate != 0:
        arguments |= {name: getattr(settings, name) for name in _DROPOUT}
    sown: dict[str, Any] = {} if settings.sow_max_logit_into is None else {"return_max_logit": True}
    results = dot_product_attention(query, key, value, **arguments | sown)
    output, *rest = results if isinstance(results, tuple) else (results,)
    if settings.sow_max_logit_into is not None:
        largest = rest[-1] if arguments.get("return_max_logit") else rest.pop()
        _sow(settings.sow_max_logit_into, "max_logit", largest.max(range(largest.ndim - 1), initial=-jnp.inf))
    return output.astype(dtype), *rest


def _dense_weights(query: jax.Array, key: jax.Array, arguments: dict[str, Any]) -> jax.Array:
    """The weights before dropout, `[..., N, T, S]`.

    Attention over one-hot values returns its own weights, so every mask and score feature applies.
    """
    length = key.shape[-3]
    one_hot = jnp.broadcast_to(jnp.eye(length, dtype=key.dtype)[:, None], (*key.shape[:-1], length))
    portable: dict[str, Any] = {
        **arguments,
        "implementation": "xla",
        "config": None,
        "return_residual": False,
        "return_max_logit": False,
    }
    return jnp.swapaxes(dot_product_attention(query, key, one_hot, **portable), -3, -2)


def _sow(module: "nnx.Module | linen.Module", name: str, value: jax.Array) -> None:
    if isinstance(module, linen.Module):
        module.sow("intermediates", name, value)
    else:
        module.sow(from_nnx("Intermediate"), name, value)
