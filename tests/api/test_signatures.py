"""The public methods, and `pallas_flash.flax`. Programs depend on these, so they may only grow."""

import dataclasses
import inspect

import pytest
from flax import linen

import pallas_flash
import pallas_flash.flax

STORAGE = (
    "num_kv_heads, head_dim, dtype=bfloat16, *, value_dim=None, latent=False, key_scale=None, "
    "value_scale=None, sharding=None"
)
CACHE = {"keep": "(self, accepted, *, start)", "replace": "(self, **changes)", "truncate": "(self, lengths)"}
METHODS = {
    "BlockMask": {
        "block_size": "(self)",
        "from_indices": "(indices, *, block_size)",
        "from_table": "(table, *, block_size)",
    },
    "Explanation": dict.fromkeys(("blocks", "context_parallelism", "flops", "replicated"), "(self)"),
    "KVCache": CACHE | {"create": f"(batch_size, max_length, {STORAGE})"},
    "PagedKVCache": CACHE,
    "PageAllocator": {
        "create_cache": f"(self, {STORAGE})",
        "extend": "(self, caches, new_lengths=1)",
        "free": "(self, caches, sequence)",
        "num_free_pages": "(self)",
        "reserve": "(self, caches, lengths)",
        "share": "(self, caches, *, source, target, length)",
    },
}
LAYER_OPTIONS = (
    "is_causal=False, local_window_size=None, rotary=None, scale=None, logits_soft_cap=None, "
    "alibi_slopes=None, score_mod=None, mask_mod=None, implementation=None, config=None, "
    "deterministic_backward=False, quantization=None, value_dim=None, precise_backward=False"
)
INPUTS = "self, inputs_q, inputs_k=None, inputs_v=None, *"
ADDED = (
    "input_positions=None, cache=None, new_lengths=None, batch_invariant=None, tree_mask=None, "
    "sow_max_logit=False, **options"
)


def signature(function):
    parameters = inspect.signature(getattr(function, "fget", function)).parameters.values()
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return text.replace("<class 'jax.numpy.bfloat16'>", "bfloat16")


@pytest.mark.parametrize("name", METHODS)
def test_methods(name):
    members = inspect.getmembers(
        getattr(pallas_flash, name), lambda x: callable(x) or isinstance(x, property)
    )
    assert {key: signature(x) for key, x in members if not key.startswith("_")} == METHODS[name]


def test_flax_exports():
    assert pallas_flash.flax.__all__ == [
        "FlashAttention",
        "LinenFlashAttention",
        "Rotary",
        "make_attention_fn",
    ]
    assert signature(pallas_flash.flax.make_attention_fn) == "(**options)"


def test_the_nnx_module():
    module = pallas_flash.flax.FlashAttention
    assert (
        signature(module.__init__)
        == f"(self, num_heads, in_features, *args, {LAYER_OPTIONS}, **flax_arguments)"
    )
    assert signature(module.__call__) == (
        f"({INPUTS}, mask=None, deterministic=None, rngs=None, sow_weights=False, decode=None, "
        f"is_causal=None, out_sharding=None, qkv_sharding=None, {ADDED})"
    )


def test_the_linen_module():
    module = pallas_flash.flax.LinenFlashAttention
    inherited = {field.name for field in dataclasses.fields(linen.MultiHeadDotProductAttention)}
    added = [p for p in inspect.signature(module).parameters.values() if p.name not in inherited]
    assert ", ".join(f"{p.name}={p.default}" for p in added) == f"num_kv_heads=None, {LAYER_OPTIONS}"
    assert {p.kind for p in added} == {inspect.Parameter.KEYWORD_ONLY}
    assert signature(module.__call__) == (
        f"({INPUTS}, inputs_kv=None, mask=None, deterministic=None, dropout_rng=None, sow_weights=False, "
        f"{ADDED})"
    )
