"""An `attention_fn` for Flax's stock modules."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import ArrayLike, DTypeLike

from pallas_flash.flax.attend import FlaxSettings, attend
from pallas_flash.flax.options import Options, checked_options, refuse_custom_einsums

if TYPE_CHECKING:
    from flax import nnx

_POSITIONAL_OPTIONS = ("local_window_size", "rotary", "alibi_slopes", "score_mod", "mask_mod")


def make_attention_fn(**options: Any) -> Callable[..., jax.Array]:
    """Makes an `attention_fn` for `nnx.MultiHeadAttention` or `linen.MultiHeadDotProductAttention`.

        nnx.MultiHeadAttention(8, 512, attention_fn=make_attention_fn(is_causal=True), ...)

    Flax does not tell its hook that it is decoding. So a single query over several keys, with a mask, is
    taken for a decode step and placed at the last key that the mask shows. `query_offset` overrides that.

    Args:
        **options: `rotary`, and any keyword of `pallas_flash.dot_product_attention` that the module does
            not supply itself (it supplies the mask, the dropout arguments and `precision`).

    Returns:
        A function with the arguments of Flax's `dot_product_attention`, NNX's and Linen's together. It
        takes options too, which override those given here; `is_causal` holds if either sets it.
    """
    return functools.partial(_attention_fn, _checked(options))


# Linen passes only the keywords that this signature names, so each of Flax's is spelled out.
def _attention_fn(
    bound: Options,
    /,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: "nnx.Module | linen.Module | None" = None,
    *,
    is_causal: bool = False,
    input_positions: ArrayLike | None = None,
    promote_dtype: Callable[..., Any] | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., jax.Array] | None = None,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    **overrides: Any,
) -> jax.Array:
    refuse_custom_einsums(
        einsum_dot_general=einsum_dot_general,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )
    if promote_dtype is not None:
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
        dtype = query.dtype
    options = {**bound, **_checked({"bias": bias, **overrides})}
    if mask is not None and _is_decode_step(query, key) and _needs_position(options):
        options["query_offset"] = _last_visible_key(mask, query, key)
    # NNX passes is_causal on every call, False unless its caller says otherwise.
    options["is_causal"] = is_causal or options.get("is_causal", False)
    settings = FlaxSettings(
        mask=mask,
        input_positions=input_positions,
        dtype=dtype,
        precision=precision,
        dropout_rate=0.0 if deterministic else dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        sow_into=module,
        force_fp32_for_softmax=force_fp32_for_softmax,
    )
    return attend(query, key, value, settings, options)[0]


def _checked(options: Options) -> dict[str, Any]:
    for name in ("return_residual", "return_max_logit"):
        if options.get(name):
            raise TypeError(
                f"{name} cannot be given to an attention_fn, of which Flax takes one array. "
                "Give it to the call of FlashAttention or LinenFlashAttention."
            )
    return checked_options(options)


def _is_decode_step(query: jax.Array, key: jax.Array) -> bool:
    return min(query.ndim, key.ndim) >= 3 and query.shape[-3] == 1 < key.shape[-3]


def _needs_position(options: Options) -> bool:
    depends_on_it = options.get("is_causal") or any(name in options for name in _POSITIONAL_OPTIONS)
    return bool(depends_on_it) and "query_offset" not in options


def _last_visible_key(mask: ArrayLike, query: jax.Array, key: jax.Array) -> jax.Array:
    """Recovers the cache index of each sequence from the mask that Flax puts over the unfilled slots."""
    batch, heads, length = query.shape[:-3], query.shape[-2], key.shape[-3]
    visible = jnp.broadcast_to(jnp.asarray(mask) != 0, (*batch, heads, 1, length))
    return jnp.max(jnp.where(visible, jnp.arange(length, dtype=jnp.int32), 0), axis=(-3, -2, -1))
