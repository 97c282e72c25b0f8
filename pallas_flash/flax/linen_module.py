"""The Linen module."""

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import ArrayLike

from pallas_flash.cache.caches import Cache
from pallas_flash.core.config import Config
from pallas_flash.core.features.rotary import Rotary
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
    check_value_dim,
    options_for_call,
    refuse_attention_fn,
    refuse_custom_einsums,
    refuses_call_options,
)
from pallas_flash.flax.serving import cache_options, serve

if TYPE_CHECKING:
    from flax import nnx


@refuses_call_options
class LinenFlashAttention(linen.MultiHeadDotProductAttention, kw_only=True):
    """`linen.MultiHeadDotProductAttention` on the fused kernels: same arguments, parameters and cache.

        y = LinenFlashAttention(8, num_kv_heads=2, is_causal=True, rotary=Rotary())(x, segment_ids=ids)

    `num_kv_heads` groups the query heads over fewer key and value heads, and `rotary` is a `Rotary` or an
    `nnx.RoPE`. The other added attributes mean what they do in `pallas_flash.dot_product_attention`.
    A custom `attention_fn` and the two `*_einsum_cls` attributes are refused.

    With `value_dim` the layer is latent: it projects no values, which are its keys' first channels.
    """

    num_kv_heads: int | None = None
    is_causal: bool = False
    local_window_size: int | tuple[int | None, int | None] | None = None
    rotary: "Rotary | nnx.RoPE | None" = None
    scale: ArrayLike | None = None
    logits_soft_cap: float | None = None
    alibi_slopes: Any = None
    score_mod: Callable[..., jax.Array] | None = None
    mask_mod: Callable[..., jax.Array] | None = None
    implementation: str | None = None
    config: Config | None = None
    deterministic_backward: bool = False
    quantization: FP8 | None = None
    value_dim: int | None = None
    precise_backward: bool = False

    def __post_init__(self) -> None:
        refuse_attention_fn(self.attention_fn)
        refuse_custom_einsums(
            qk_attn_weights_einsum_cls=self.qk_attn_weights_einsum_cls,
            attn_weights_value_einsum_cls=self.attn_weights_value_einsum_cls,
        )
        if self.num_kv_heads is not None and (self.num_kv_heads < 1 or self.num_heads % self.num_kv_heads):
            raise ValueError(f"num_kv_heads must divide num_heads={self.num_heads}, got {self.num_kv_heads}.")
        super().__post_init__()

    @linen.compact
    def __call__(
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        inputs_kv: jax.Array | None = None,
        mask: ArrayLike | None = None,
        deterministic: bool | None = None,
        dropout_rng: jax.Array | None = None,
        sow_weights: bool = False,
        input_positions: ArrayLike | None = None,
        cache: Cache | None = None,
        new_lengths: ArrayLike | None = None,
        batch_invariant: bool | None = None,
        tree_mask: ArrayLike | None = None,
        sow_max_logit: bool = False,
        **options: Any,
    ) -> Any:
        """Maps `[..., T, features]` to `[..., T, out_features]`, as Flax's module does.

        `input_positions`, `[..., T]`, place the rotary embeddings. With `decode=True` a call appends any
        number of tokens to the cache. `options` are keywords of `pallas_flash.dot_product_attention`
        (`segment_ids`, `bias`, `sinks`, the lengths, ...); unless `None`, they override the attributes.

        Given a `KVCache` or a `PagedKVCache`, it runs `pallas_flash.cached_attention`, with `new_lengths`,
        `batch_invariant` and `tree_mask`, and returns the output and the next cache. Inputs may be packed.
        With `return_residual=True`, the attention's log-sum-exp, `[..., T, N]`, follows the output.
        `sow_max_logit` sows each head's largest score, `[N]`, as the intermediate `"max_logit"`.
        """
        options = options_for_call(self, options)
        options |= cache_options(
            cache, self.decode, new_lengths=new_lengths, batch_invariant=batch_invariant, tree_mask=tree_mask
        )
        if inputs_kv is not None:
            _check_inputs_kv(inputs_k, inputs_v)
            inputs_k = inputs_kv
        query, key, value = self._project(inputs_q, inputs_k, inputs_v)
        settings = FlaxSettings.of(
            self,
            self._dropout_rng(deterministic, dropout_rng),
            sow_weights,
            sow_max_logit,
            mask=mask,
            input_positions=input_positions,
            force_fp32_for_softmax=self.force_fp32_for_softmax,
        )
        out = self._output_layer(self.out_features or inputs_q.shape[-1])
        if cache is not None:
            return projected(out, serve(query, key, value, cache, settings, options))
        return projected(out, (self._decode if self.decode else attend)(query, key, value, settings, options))

    @linen.nowrap
    def _project(
        self, inputs_q: jax.Array, inputs_k: jax.Array | None, inputs_v: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        features = self.qkv_features or inputs_q.shape[-1]
        if features % self.num_heads:
            raise ValueError(
                f"qkv_features must be a multiple of num_heads={self.num_heads}, got {features}."
            )
        head_size, kv_heads = features // self.num_heads, self.num_kv_heads or self.num_heads
        check_value_dim(self.value_dim, head_size, inputs_v)
        inputs_k, inputs_v = key_and_value_inputs(inputs_q, inputs_k, inputs_v)
        layer = functools.partial(
            self._dense_layer,
            kernel_init=self.kernel_init,
            bias_init=self.bias_init,
            dot_general=self.qkv_dot_general,
            dot_general_cls=self.qkv_dot_general_cls,
        )
        query = layer(name="query", features=(self.num_heads, head_size))(inputs_q)
        key = layer(name="key", features=(kv_heads, head_size))(inputs_k)
        if self.normalize_qk:
            query, key = self._norm_layer("query_ln")(query), self._norm_layer("key_ln")(key)
        if self.value_dim:
            return query, key, key
        return query, key, layer(name="value", features=(kv_heads, head_size))(inputs_v)

    @linen.nowrap
    def _output_layer(self, features: int) -> linen.DenseGeneral:
        return self._dense_layer(
            name="out",
            features=features,
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            dot_general=self.out_dot_general,
            dot_general_cls=self.out_dot_general_cls,
        )

    @linen.nowrap
    def _dense_layer(self, **arguments: Any) -> linen.DenseGeneral:
        return linen.DenseGeneral(
            use_bias=self.use_bias,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            precision=self.precision,
            **arguments,
        )

    @linen.nowrap
    def _norm_layer(self, name: str) -> linen.LayerNorm:
        return linen.LayerNorm(name=name, use_bias=False, dtype=self.dtype, param_dtype=self.param_dtype)

    @linen.nowrap
    def _dropout_rng(self, deterministic: bool | None, given: jax.Array | None) -> jax.Array | None:
        """The caller's key or a fresh one, or `None` if this call drops nothing."""
        if self.dropout_rate == 0 or linen.merge_param("deterministic", self.deterministic, deterministic):
            return None
        return self.make_rng("dropout") if given is None else given

    @linen.nowrap
    def _decode(
        self, query: jax.Array, key: jax.Array, value: jax.Array, settings: FlaxSettings, options: Options
    ) -> Results:
        names = ("cached_key", "cached_value", "cache_index")
        if self.has_variable("cache", "cached_key"):
            cache = DecodeCache(*(self.get_variable("cache", name) for name in names))
            results, cache = attend_with_cache(query, key, value, cache, settings, options)
        else:  # Linen's convention: the first call only sizes the cache, to the length of its inputs.
            cache = DecodeCache(jnp.zeros_like(key), jnp.zeros_like(value), jnp.zeros((), jnp.int32))
            results = attend(query, key, value, settings, options)
        for name, array in zip(names, cache, strict=True):
            self.put_variable("cache", name, array)
        return results


# Linen names an unnamed submodule after its class, and that name is a key in the parent's checkpoint.
LinenFlashAttention.__name__ = linen.MultiHeadDotProductAttention.__name__


def _check_inputs_kv(inputs_k: jax.Array | None, inputs_v: jax.Array | None) -> None:
    if inputs_k is not None or inputs_v is not None:
        raise ValueError("inputs_kv stands for both inputs_k and inputs_v: give it alone, or give those.")
    warnings.warn("Flax is deprecating inputs_kv: pass inputs_k instead.", DeprecationWarning, stacklevel=2)
