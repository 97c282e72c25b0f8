"""What `cached_attention` and the caches refuse, and how they say so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_flash
from pallas_flash import KVCache, cached_attention
from tests.cache.test_cache import TABLES
from tests.support import caches
from tests.support.backends import Place, quick, runs_on

TOKEN = np.ones((2, 3, 2, 16), jnp.bfloat16)
PLAIN = caches.make_cache(*np.zeros((2, 2, 16, 2, 16), jnp.bfloat16), [0, 5])
PAGED = caches.make_cache(*np.zeros((2, 2, 32, 2, 16), jnp.bfloat16), [0, 5], 16, [16, 16])
PAGED.page_table[:, 1] = -1
LATENT, PACKED = PLAIN.replace(values=None, value_dim=16), dict.fromkeys(("query", "key", "value"), TOKEN[0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"cache": PLAIN.replace(lengths=[0, 14])},
            ValueError,
            "Sequence 1 .* length of 14 and room for 16 .* has 3",
        ),
        ({"cache": PAGED.replace(lengths=[15, 0])}, ValueError, "Sequence 0 .* room for 16"),
        (
            {"cache": PAGED.replace(shared_lengths=np.array([0, 16]))},
            ValueError,
            "first 16 lie in shared pages",
        ),
        ({"cache": (TOKEN, TOKEN)}, TypeError, "cache must be a KVCache or a PagedKVCache, got tuple"),
        (
            {"cache": PLAIN.replace(lengths=np.zeros(3, int))},
            ValueError,
            r"cache.lengths must have shape \(2,\)",
        ),
        (
            {"cache": PLAIN.replace(values=PLAIN.values[:, :8])},
            ValueError,
            "cache.values must match cache.keys",
        ),
        (
            {"cache": PLAIN.replace(key_scale=np.ones(3))},
            ValueError,
            r"cache.key_scale must have shape \(2,\)",
        ),
        (
            {"cache": PAGED.replace(page_table=np.zeros((2, 2)))},
            TypeError,
            "cache.page_table must .* integer",
        ),
        ({"cache": PAGED.replace(key_pages=TOKEN, value_pages=TOKEN)}, ValueError, "multiple of 16, got 3"),
        ({"query": TOKEN[:1]}, ValueError, r"query must have shape \[2, tokens"),
        ({"key": TOKEN[:, :2]}, ValueError, r"key must have shape \(2, 3, 2, 16\)"),
        ({"value": np.float16(TOKEN)}, TypeError, "value must have query's dtype bfloat16"),
        ({"value": None}, ValueError, "None for value alone"),
        ({"new_lengths": [1, 4]}, ValueError, "new_lengths must be between 0 and query's 3 tokens"),
        ({"new_lengths": [1]}, ValueError, r"new_lengths must have the batch shape \(2,\)"),
        ({"rotary": 10_000.0}, TypeError, "rotary must be"),
        ({"rotary": TABLES}, ValueError, "1 to 8 pairs"),
        ({"positions": np.zeros((2, 3))}, ValueError, "positions only place rotary embeddings"),
        ({"positions": [1, 2], "rotary": TABLES}, ValueError, r"positions must have shape \(2, 3\)"),
        (
            {"tree_mask": np.ones((2, 2), bool)},
            ValueError,
            r"tree_mask must have shape \[2, 3, W\] or \[3, W\]",
        ),
        (PACKED, ValueError, "new_lengths must say how many rows each sequence has"),
        (PACKED | {"new_lengths": [2, 2]}, ValueError, "new_lengths must sum to at most query's 3 tokens"),
        ({"cache": LATENT}, ValueError, "value must be None for a latent cache"),
        ({"cache": PLAIN.replace(value_dim=8)}, ValueError, "cache.values must be None in a latent cache"),
        ({"cache": PLAIN.replace(values=None)}, TypeError, "cache.values must be an array"),
        ({"cache": LATENT, "value": None, "rotary": TABLES}, ValueError, "all 16 are values"),
        ({"batch_invariant": 1}, TypeError, "batch_invariant must be True or False"),
        ({"implementation": "cudnn"}, ValueError, "cannot read a cache"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        cached_attention(**{"query": TOKEN, "key": TOKEN, "value": TOKEN, "cache": PLAIN} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"max_length": 0}, ValueError, "max_length must be a positive int"),
        ({"head_dim": 8.0}, TypeError, "head_dim must be a positive int"),
        ({"dtype": jnp.int8}, TypeError, "dtype must be one of .* got int8"),
        ({"latent": True}, ValueError, "value_dim must be an int from 1 to the head size, 8"),
        ({"key_scale": 0.0}, ValueError, "key_scale must be positive"),
        ({"value_scale": [1.0, 2.0]}, ValueError, r"value_scale must be a number or have shape \(1,\)"),
    ],
)
def test_bad_caches(changes, error, message):
    with pytest.raises(error, match=message):
        KVCache.create(**{"batch_size": 1, "max_length": 4, "num_kv_heads": 1, "head_dim": 8} | changes)


@quick("hopper")
@runs_on(Place.HARDWARE, Place.INTERPRETER)
def test_a_cache_that_kernels_cannot_read_is_refused_or_announced(backend):
    token = np.float32(TOKEN)
    with pytest.raises(ValueError, match="query is float32"):
        jax.eval_shape(lambda: cached_attention(token, token, token, PLAIN, implementation=backend.name))
    with pytest.warns(pallas_flash.FallbackWarning, match="query is float32"):
        jax.eval_shape(lambda: cached_attention(token, token, token, PLAIN))


def test_bad_paths_and_bad_stacks():
    with pytest.raises(ValueError, match=r"accepted must have shape \[2, W\]"):
        PLAIN.keep([True], start=0)
    with pytest.raises(TypeError, match=r"caches must be one PagedKVCache .* got list"):
        pallas_flash.scan_layers(None, 0, [PAGED])
    with pytest.raises(ValueError, match="caches must be stacked along one axis"):
        pallas_flash.scan_layers(None, 0, PAGED)


def test_there_is_no_gradient():
    loss = lambda query: cached_attention(query, TOKEN, TOKEN, PLAIN, implementation="xla")[0].sum()
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.eval_shape(jax.grad(loss), TOKEN)
