"""A module's call with `cache=`: which of its arguments reach `cached_attention`, and which are refused."""

import inspect
from typing import Any

import jax
from flax import linen

from pallas_flash.api.cached import cached_attention
from pallas_flash.cache.caches import Cache
from pallas_flash.flax.attend import FlaxSettings, Results
from pallas_flash.flax.options import Options

_TAKEN = frozenset(inspect.signature(cached_attention).parameters)
# A cache is causal whatever the layer says, as with `decode=True`, and has no backward pass.
_WITHOUT_MEANING = ("is_causal", "deterministic_backward", "precise_backward")


def serve(
    query: jax.Array, key: jax.Array, value: jax.Array, cache: Cache, settings: FlaxSettings, options: Options
) -> Results:
    """The next cache comes last."""
    _refuse_flax_settings(settings)
    _check_latent(cache, settings.value_dim)
    arguments = {name: option for name, option in options.items() if name not in _WITHOUT_MEANING}
    if "quantization" in arguments:
        raise ValueError(
            f"quantization={arguments['quantization']} cannot apply with a cache. Build the layer without "
            "it, and create the cache with dtype=jnp.float8_e4m3fn."
        )
    if refused := sorted(arguments.keys() - _TAKEN):
        raise ValueError(
            f"{', '.join(refused)} cannot be given with a cache, which places and masks the tokens itself. "
            "Pad on the right and give new_lengths."
        )
    if settings.input_positions is not None:
        query, key = settings.rotate(query, key, arguments.pop("rotary", None))
    query, key, value = linen.dtypes.promote_dtype(query, key, value, dtype=settings.dtype)
    stored = value if settings.value_dim is None else None
    output, *rest = cached_attention(query, key, stored, cache, precision=settings.precision, **arguments)
    return output.astype(settings.result_dtype(output.dtype)), *rest


def cache_options(cache: Any, decode: bool | None, **given: Any) -> dict[str, Any]:
    """The keywords of a call that only a cache gives a meaning to, where they are not None."""
    given = {name: value for name, value in given.items() if value is not None}
    if cache is None and given:
        raise ValueError(
            f"{', '.join(given)} needs a cache: pass cache=KVCache.create(...), or leave it out."
        )
    if cache is not None and decode:
        raise ValueError("cache cannot be given with decode=True, which uses Flax's own cache. Choose one.")
    return given


def _check_latent(cache: Any, value_dim: int | None) -> None:
    if (found := getattr(cache, "value_dim", value_dim)) == value_dim:
        return
    if value_dim is None:
        raise ValueError(
            "cache must not be latent, since this layer projects values of its own. Create it without "
            f"latent=True, or build the layer with value_dim={found}."
        )
    raise ValueError(
        f"cache must be created with latent=True and value_dim={value_dim}, as this layer's values are, "
        f"got one that is {'not latent' if found is None else f'latent with value_dim={found}'}."
    )


def _refuse_flax_settings(settings: FlaxSettings) -> None:
    if settings.mask is not None:
        raise ValueError("mask cannot be given with a cache. Pad on the right and give new_lengths.")
    if settings.dropout_rate:
        raise ValueError(
            f"dropout_rate={settings.dropout_rate} cannot apply with a cache. Set deterministic=True."
        )
    for name, module in {
        "sow_weights": settings.sow_into,
        "sow_max_logit": settings.sow_max_logit_into,
    }.items():
        if module is not None:
            raise ValueError(f"{name}=True cannot be given with a cache. Call the layer without one.")
