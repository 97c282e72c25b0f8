"""A Llama-style language model on `FlashAttention`, and its weights from a Hugging Face checkpoint."""

import dataclasses
import json
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pallas_flash import PagedKVCache, Rotary
from pallas_flash.flax import FlashAttention

# Options of a checkpoint's config.json that this model has one setting of.
_FIXED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_scaling": None,
    "rope_parameters": None,
    "tie_word_embeddings": True,
}


@dataclasses.dataclass(frozen=True)
class Shape:
    """Named as in config.json. The defaults are those of SmolLM2-135M."""

    vocab_size: int = 49_152
    hidden_size: int = 576
    intermediate_size: int = 1536
    num_hidden_layers: int = 30
    num_attention_heads: int = 9
    num_key_value_heads: int = 3
    rms_norm_eps: float = 1e-5
    rope_theta: float = 100_000.0

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


class Block(nnx.Module):
    def __init__(self, shape: Shape, dtype: Any, rngs: nnx.Rngs) -> None:
        width, common = shape.hidden_size, {"dtype": dtype, "param_dtype": dtype, "rngs": rngs}
        self.attention_norm = nnx.RMSNorm(width, epsilon=shape.rms_norm_eps, **common)
        self.attention = FlashAttention(
            shape.num_attention_heads,
            width,
            num_kv_heads=shape.num_key_value_heads,
            use_bias=False,
            is_causal=True,
            rotary=Rotary(theta=shape.rope_theta),
            **common,
        )
        self.mlp_norm = nnx.RMSNorm(width, epsilon=shape.rms_norm_eps, **common)
        self.gate = nnx.Linear(width, shape.intermediate_size, use_bias=False, **common)
        self.up = nnx.Linear(width, shape.intermediate_size, use_bias=False, **common)
        self.down = nnx.Linear(shape.intermediate_size, width, use_bias=False, **common)

    def __call__(self, x: jax.Array, **options: Any) -> jax.Array:
        return self._feed_forward(x + self.attention(self.attention_norm(x), **options))

    def step(
        self, x: jax.Array, cache: PagedKVCache, new_lengths: jax.Array
    ) -> tuple[jax.Array, PagedKVCache]:
        attended, cache = self.attention(self.attention_norm(x), cache=cache, new_lengths=new_lengths)
        return self._feed_forward(x + attended), cache

    def _feed_forward(self, x: jax.Array) -> jax.Array:
        hidden = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(hidden)) * self.up(hidden))


class Llama(nnx.Module):
    def __init__(self, shape: Shape, dtype: Any, rngs: nnx.Rngs) -> None:
        common = {"dtype": dtype, "param_dtype": dtype, "rngs": rngs}
        self.shape, self.dtype = shape, dtype
        self.embedding = nnx.Embed(shape.vocab_size, shape.hidden_size, **common)
        self.blocks = nnx.List([Block(shape, dtype, rngs) for _ in range(shape.num_hidden_layers)])
        self.norm = nnx.RMSNorm(shape.hidden_size, epsilon=shape.rms_norm_eps, **common)

    def __call__(
        self, tokens: jax.Array, caches: list[PagedKVCache], new_lengths: jax.Array
    ) -> tuple[jax.Array, list[PagedKVCache]]:
        """From the sequences' new tokens, end to end, to the logits after each one's last, and the caches."""
        x, grown = self.embedding(tokens), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block.step(x, cache, new_lengths)
            grown.append(cache)
        last = x[jnp.maximum(jnp.cumsum(new_lengths) - 1, 0)]
        return self.logits(last), grown

    def logits(self, x: jax.Array) -> jax.Array:
        return self.embedding.attend(self.norm(x)).astype(jnp.float32)


def load(folder: pathlib.Path, dtype: Any) -> Llama:
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    for name, supported in _FIXED.items():
        if config.get(name, supported) != supported:
            raise ValueError(f"This example needs a model with {name}={supported!r}, got {config[name]!r}")
    shape = Shape(**{field.name: config[field.name] for field in dataclasses.fields(Shape)})
    model = nnx.eval_shape(lambda: Llama(shape, dtype, nnx.Rngs(0)))
    weights = {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}

    def fill(parameter: nnx.Param, name: str, transposed: bool = True) -> None:
        """PyTorch keeps a layer's matrix as `[outputs, inputs]`, with all heads in one axis."""
        stored = weights[f"model.{name}.weight"]
        array = (stored.T if transposed else stored).reshape(parameter.shape)
        parameter.set_value(jax.device_put(np.asarray(array, dtype)))

    fill(model.embedding.embedding, "embed_tokens", transposed=False)
    fill(model.norm.scale, "norm")
    for number, block in enumerate(model.blocks):
        for name, parameter in _parameters(block).items():
            fill(parameter, f"layers.{number}.{name}")
    return model


def _parameters(block: Block) -> dict[str, Any]:
    return {
        "input_layernorm": block.attention_norm.scale,
        "self_attn.q_proj": block.attention.query.kernel,
        "self_attn.k_proj": block.attention.key.kernel,
        "self_attn.v_proj": block.attention.value.kernel,
        "self_attn.o_proj": block.attention.out.kernel,
        "post_attention_layernorm": block.mlp_norm.scale,
        "mlp.gate_proj": block.gate.kernel,
        "mlp.up_proj": block.up.kernel,
        "mlp.down_proj": block.down.kernel,
    }
