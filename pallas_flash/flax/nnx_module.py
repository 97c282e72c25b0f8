"""The NNX module."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from pallas_flash.cache.caches import Cache
from pallas_flash.core.config import Config
from pallas_flash.core.features.rotary import Rotary, RotaryTables
from pallas_flash.core.numerics.fp8 import FP8
from pallas_flash.flax.attend import (
    FlaxSettings,
    Results,
    attend,
    attend_with_cache,
    key_and_value_inputs,
    projected,
)
from pallas_flash.flax.decoding import DecodeCache
from pallas_flash.flax.options import (
    Options,
    as_rotary,
    check_value_dim,
    options_for_call,
    refuse_attention_fn,
    refuses_call_options,
)
from pallas_flash.flax.serving import cache_options, serve


@refuses_call_options
class FlashAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention` on the fused kernels, with the same arguments, parameters and cache.

        layer = FlashAttention(8, 512, num_kv_heads=2, is_causal=True, rotary=Rotary(), rngs=nnx.Rngs(0))
        y = layer(x, segment_ids=ids)

    The added keywords mean what they do in `pallas_flash.dot_product_attention`. They are static, and
    add nothing to the module's state: give a learned `scale` or `alibi_slopes` to the call instead.
    `rotary` is a `Rotary` or an `nnx.RoPE`. A custom `attention_fn` is refused.

    With `value_dim` the layer is latent: it projects no values, which are its keys' first channels.
    """

    # For a layer that version 0.1.0 pickled.
    value_dim: int | None = None
    precise_backward: bool = False

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *args: int | None,
        is_causal: bool = False,
        local_window_size: int | tuple[int | None, int | None] | None = None,
        rotary: Rotary | nnx.RoPE | None = None,
        scale: float | None = None,
        logits_soft_cap: float | None = None,
        alibi_slopes: Any = None,
        score_mod: Callable[..., jax.Array] | None = None,
        mask_mod: Callable[..., jax.Array] | None = None,
        implementation: str | None = None,
        config: Config | None = None,
        deterministic_backward: bool = False,
        quantization: FP8 | None = None,
        value_dim: int | None = None,
        precise_backward: bool = False,
        **flax_arguments: Any,
    ) -> None:
        super().__init__(num_heads, in_features, *args, **flax_arguments)
        refuse_attention_fn(self.attention_fn)
        self.is_causal = is_causal
        self.local_window_size = _static("local_window_size", local_window_size)
        if isinstance(rotary, RotaryTables):
            raise TypeError("rotary tables would become part of the module's state. Give them to the call.")
        self.rotary = as_rotary(rotary)
        self.scale = _static("scale", scale)
        self.logits_soft_cap = _static("logits_soft_cap", logits_soft_cap)
        self.alibi_slopes = _static("alibi_slopes", alibi_slopes)
        self.score_mod = score_mod
        self.mask_mod = mask_mod
        self.implementation = implementation
        self.config = config
        self.deterministic_backward = deterministic_backward
        self.quantization = quantization
        self.precise_backward = precise_backward
        if value_dim is not None:
            self._make_latent(value_dim, flax_arguments)

    def _make_latent(self, value_dim: int, flax_arguments: dict[str, Any]) -> None:
        """Takes the output projection of a layer whose heads have the size of the values."""
        check_value_dim(value_dim, self.head_dim)
        self.value_dim = int(value_dim)
        sizes: dict[str, Any] = {
            "num_heads": self.num_heads,
            "in_features": 1,
            "qkv_features": self.num_heads * self.value_dim,
            "out_features": self.out_features,
        }
        self.out = nnx.MultiHeadAttention(**flax_arguments | sizes).out
        del self.value

    def __call__(
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        mask: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool | None = None,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
        input_positions: ArrayLike | None = None,
        cache: Cache | None = None,
        new_lengths: ArrayLike | None = None,
        batch_invariant: bool | None = None,
        tree_mask: ArrayLike | None = None,
        sow_max_logit: bool = False,
        **options: Any,
    ) -> Any:
        """Maps `[..., T, in_features]` to `[..., T, out_features]`, as Flax's module does.

        `input_positions`, `[..., T]`, place the rotary embeddings. With `decode=True` a call appends any
        number of tokens to the cache. `options` are keywords of `pallas_flash.dot_product_attention`
        (`segment_ids`, `bias`, `sinks`, the lengths, ...); unless `None`, they override the constructor's.

        Given a `KVCache` or a `PagedKVCache`, it runs `pallas_flash.cached_attention`, with `new_lengths`,
        `batch_invariant` and `tree_mask`, and returns the output and the next cache. Inputs may be packed.
        With `return_residual=True`, the attention's log-sum-exp, `[..., T, N]`, follows the output.
        `sow_max_logit` sows each head's largest score, `[N]`, as the intermediate `"max_logit"`.
        """
        refuse_attention_fn(self.attention_fn)
        options = options_for_call(self, {"is_causal": is_causal, **options})
        decoding = self.decode if decode is None else decode
        options |= cache_options(
            cache, decoding, new_lengths=new_lengths, batch_invariant=batch_invariant, tree_mask=tree_mask
        )
        query, key, value = self._project(inputs_q, inputs_k, inputs_v, qkv_sharding)
        dropout_rng = self._dropout_rng(deterministic, rngs)
        settings = FlaxSettings.of(
            self, dropout_rng, sow_weights, sow_max_logit, mask=mask, input_positions=input_positions
        )
        out = functools.partial(self.out, out_sharding=out_sharding)
        if cache is not None:
            return projected(out, serve(query, key, value, cache, settings, options))
        return projected(out, (self._decode if decoding else attend)(query, key, value, settings, options))

    def _project(
        self, inputs_q: jax.Array, inputs_k: jax.Array | None, inputs_v: jax.Array | None, sharding: Any
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        check_value_dim(self.value_dim, self.head_dim, inputs_v)
        inputs_k, inputs_v = key_and_value_inputs(inputs_q, inputs_k, inputs_v)
        _check_features("inputs_q", inputs_q, self.in_features)
        _check_features("inputs_k", inputs_k, self.in_kv_features)
        _check_features("inputs_v", inputs_v, self.in_kv_features)
        query = self.query(inputs_q, out_sharding=sharding)
        key = self.key(inputs_k, out_sharding=sharding)
        if self.query_ln is not None and self.key_ln is not None:
            query, key = self.query_ln(query), self.key_ln(key)
        return query, key, key if self.value_dim else self.value(inputs_v, out_sharding=sharding)

    def _dropout_rng(
        self, deterministic: bool | None, rngs: nnx.Rngs | nnx.RngStream | None
    ) -> jax.Array | None:
        """A fresh key, or `None` if this call drops nothing."""
        deterministic = self.deterministic if deterministic is None else deterministic
        if self.dropout_rate == 0 or deterministic:
            return None
        if deterministic is None:
            raise ValueError(
                f"dropout_rate={self.dropout_rate} needs deterministic to be True or False. Give it to the "
                "constructor or the call, or use the module's train() or eval()."
            )
        stream = self.rngs if rngs is None else rngs
        if stream is None:
            raise ValueError("Dropout needs a key: pass rngs to the call, or construct with keep_rngs=True.")
        return stream.dropout() if isinstance(stream, nnx.Rngs) else stream()

    def _decode(
        self, query: jax.Array, key: jax.Array, value: jax.Array, settings: FlaxSettings, options: Options
    ) -> Results:
        if self.cached_key is None or self.cached_value is None or self.cache_index is None:
            raise ValueError(
                "decode=True needs a cache: call init_cache((batch, max_length, features)) first."
            )
        cache = DecodeCache(self.cached_key[...], self.cached_value[...], self.cache_index[...])
        results, cache = attend_with_cache(query, key, value, cache, settings, options)
        self.cached_key[...], self.cached_value[...], self.cache_index[...] = cache
        return results


def _check_features(name: str, inputs: jax.Array, features: int) -> None:
    if inputs.ndim < 2 or inputs.shape[-1] != features:
        raise ValueError(f"{name} must have shape [..., length, {features}], got {inputs.shape}.")


def _static(name: str, value: Any) -> Any:
    """Arrays and lists as nested tuples. NNX would put an array in the state, and so in checkpoints."""
    if isinstance(value, jax.core.Tracer | nnx.Variable):
        raise TypeError(
            f"{name} must be a constant in the constructor, got {type(value).__name__}. "
            "Build it with NumPy, or give it to the call."
        )
    if isinstance(value, jax.Array | np.ndarray):
        value = value.tolist()
    return tuple(_static(name, item) for item in value) if isinstance(value, list | tuple) else value
