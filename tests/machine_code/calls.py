"""The calls whose kernels are fingerprinted, named `architecture/implementation/what`.

They use the public interface alone, so that they compile against an earlier revision of the package too.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import pallas_flash
from tests.backends.compiled import test_compile_training
from tests.backends.compiled.ampere_process import Training
from tests.backends.compiled.test_compile import CAPPED, CAUSAL, FEATURES, LENGTH, TABLE_CASES, array, inputs

E4M3 = jnp.float8_e4m3fn


class Forward(Training):
    def run(self, query, key, value, d_output, trained, traced):
        return pallas_flash.dot_product_attention(query, key, value, **traced, **self.static)


class Chosen(Training):
    def run(self, query, key, value, d_output, trained, traced):
        indices = query[:, ::128, :, :8].astype(jnp.int32).swapaxes(1, 2)
        chosen = pallas_flash.BlockMask.from_indices(indices, block_size=128)
        return super().run(query, key, value, d_output, trained, {"block_mask": chosen})


class Serving(NamedTuple):
    """`tokens` new tokens for each of 8 sequences."""

    tokens: int
    options: dict
    head_size: int = 128
    page_size: int = 0
    cache_dtype: type = jnp.bfloat16

    @property
    def arguments(self):
        leading = (512, self.page_size) if self.page_size else (8, LENGTH)
        stored = array(*leading, 4, self.head_size, dtype=self.cache_dtype)
        table = array(8, LENGTH // self.page_size, dtype=jnp.int32) if self.page_size else None
        return inputs(self.tokens, self.head_size)[:3], stored, stored, table, array(8, dtype=jnp.int32)

    def run(self, tokens, keys, values, table, lengths):
        if self.page_size:
            pages = {"key_pages": keys, "value_pages": values, "page_table": table}
            cache = pallas_flash.PagedKVCache(**pages, lengths=lengths)
        else:
            cache = pallas_flash.KVCache(keys=keys, values=values, lengths=lengths)
        return pallas_flash.cached_attention(*tokens, cache, **self.options)


class Ragged(NamedTuple):
    """A step of 8 sequences that appends, to an interleaved pool or to a latent one."""

    options: dict
    tokens: int = 512
    cache_dtype: type = jnp.bfloat16
    is_latent: bool = False
    head_size: int = 128

    @property
    def arguments(self):
        heads, key_heads, size = (128, 1, 576) if self.is_latent else (16, 4, self.head_size)
        pages = array(512, 64, key_heads * (2 - self.is_latent), size, dtype=self.cache_dtype)
        places = [array(*shape, dtype=jnp.int32) for shape in ((8,), (8, LENGTH // 64), (9,))]
        return array(self.tokens, heads, size), pages, places, array(self.tokens, key_heads, size)

    def run(self, query, pages, places, key):
        given = {"value_dim": 512} if self.is_latent else {"value": key}
        return pallas_flash.ragged_paged_attention(query, pages, *places, key=key, **given, **self.options)


def with_features(*names, head_size=128):
    options = dict(CAUSAL)
    for name in names:
        for key, value in FEATURES[name].items():
            options[key] = options.get(key, {}) | value if isinstance(value, dict) else value
    return Training(inputs(LENGTH, head_size), options)


def fp8(length, head_size, options, dtype=jnp.bfloat16, **fields):
    return Forward(
        inputs(length, head_size, dtype=dtype), options | {"quantization": pallas_flash.FP8(**fields)}
    )


def many_operations(score, batch, head, i, j):
    slope = jnp.where(head == 0, 1, 4 // head)
    return jnp.log1p(jnp.exp(score)) + slope * jnp.where(j <= i, 0, i - j)


ROTARY = {"rotary": pallas_flash.Rotary()}
FLOAT32 = Training(inputs(LENGTH, 128, dtype=jnp.float32), CAUSAL)


def crossed(queries, keys, head_size, batch=1):
    query, key = (array(batch, length, 4, head_size) for length in (queries, keys))
    return [query, key, key, query]


SHORT = {
    "short-16": Training(inputs(16, 64), CAUSAL),
    "short-49-bias": Training(inputs(49, 32), {"trained": {"bias": array(1, 16, 49, 49)}}),
    "few-keys": Training(crossed(4096, 77, 64), {}),
    "few-queries": Training(crossed(64, 16384, 64), {}),
}

# The table's rows cover the forward kernel's three schedules: overlapped ("128-window"), waiting early
# ("64-long") and, under "paged-prefill", waiting late.
HOPPER = {
    **{name: Training(*case) for name, case in TABLE_CASES.items()},
    **{name: with_features(name) for name in ("deterministic", "bias", "dropout", "score_mod")},
    "lengths-alibi-sinks": with_features("lengths", "alibi-sinks"),
    "segments-mask": with_features("segments", "mask"),
    "many-operations": Training(inputs(LENGTH, 64), {"score_mod": many_operations}),
    "float32": FLOAT32,
    "block-mask": Chosen(inputs(4 * LENGTH, 128), CAUSAL),
    "256-one-pass": Training(inputs(LENGTH, 256), {"traced": {"bias": array(1, 16, LENGTH, LENGTH)}}),
    "whole-heads": Training(crossed(197, 197, 64, batch=64), {}),
    "reused-workspace": Training(crossed(512, 512, 128, batch=128), {}),
    "few-heads": Training(crossed(8192, 8192, 128), CAUSAL),
    "packed-heads": Forward(inputs(1000, 128, heads=12), CAUSAL),
    "software-exp2": Forward(inputs(LENGTH, 64), {"config": pallas_flash.Config(software_exp2=0.25)}),
    "paged-prefill": Serving(2048, {}, page_size=16),
    "paged-prefill-window": Serving(256, {"local_window_size": (512, 0)}, page_size=256),
    "fp8": fp8(8192, 128, CAUSAL),
    "fp8-capped": fp8(1000, 64, CAPPED | {"return_residual": True}, block_scales=False, rotate=False),
    "fp8-inputs": fp8(LENGTH, 256, {}, dtype=E4M3, scales=(1.0, 1.0, 1.0)),
}
RECIPES = {
    name: test_compile_training.CALLS[name] for name in ("tangent-128", "t5-deterministic", "precise-128")
}
MORE_RECIPES = {
    name: test_compile_training.CALLS[name] for name in ("tangent-64-float32", "t5", "largest-128", "traced")
}
DECODE = {
    "decode": Serving(1, ROTARY),
    "decode-fp8-pages": Serving(1, {}, page_size=16, cache_dtype=E4M3),
}
RAGGED = {
    "ragged": Ragged({}),
    "ragged-fp8": Ragged({"key_scale": 0.5, "return_residual": True}, cache_dtype=E4M3),
}
WIDE = {
    "512": Training(inputs(LENGTH, 512), CAUSAL),
    "ragged-512": Ragged({}, head_size=512),
}
SERVING = RAGGED | {
    "ragged-tree": Ragged({"tree_mask": np.tri(16, dtype=bool)}, tokens=16),
    "unpacked": Serving(2048, {}, page_size=16, cache_dtype=E4M3),
    "latent": Ragged({}, tokens=8, is_latent=True),
    "latent-fp8": Ragged({}, tokens=8, is_latent=True, cache_dtype=E4M3),
}
MORE_DECODE = {
    "decode-invariant": Serving(
        4, {"batch_invariant": True, "logits_soft_cap": 30.0}, head_size=64, page_size=64
    ),
    "decode-without-cache": Forward([*inputs(1, 128)[:1], *inputs(LENGTH, 128)[1:]], FEATURES["score_mod"]),
}
AMPERE = {
    "128": Training(inputs(LENGTH, 128), CAUSAL),
    "64-bias-deterministic": with_features("bias", "deterministic", head_size=64),
}
MORE_AMPERE = {
    "256-ragged": Training(inputs(LENGTH + 1, 256, dtype=jnp.float16), {}),
    "64-features": with_features("lengths", "segments", "dropout", "score_mod", head_size=64),
    "float32": FLOAT32,
}
BLACKWELL = {
    "128": Training(inputs(LENGTH, 128), CAUSAL),
    "128-pairs": Training(inputs(LENGTH, 128), {"config": pallas_flash.Config(two_cta=True)}),
    "64-bias": with_features("bias", head_size=64),
}

CALLS = {
    f"{place}/{name}": call
    for place, calls in {
        "sm_90/hopper": HOPPER | RECIPES | MORE_RECIPES | DECODE | MORE_DECODE | SERVING | SHORT | WIDE,
        "sm_90/ampere": AMPERE | RECIPES | MORE_AMPERE | {n: SHORT[n] for n in ("few-keys", "few-queries")},
        "sm_80/ampere": AMPERE | DECODE | RAGGED | WIDE | {"short-49-bias": SHORT["short-49-bias"]},
        "sm_100/blackwell": BLACKWELL,
    }.items()
    for name, call in calls.items()
}
