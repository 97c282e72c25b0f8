"""Compiles, checks and times the entries of the suite "decode". Lives in a worker process."""

import collections
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_flash
from benchmarks.cases import Case
from benchmarks.peers import jax_bench
from benchmarks.suites.decode import Entry, binary_tree, shuffled_table

_FP8_SCALE = 0.75
_MULTIPROCESSORS = 132  # FlashAttention-3 leaves the number of splits to its caller.


class Bench(jax_bench.Bench):
    def __init__(self, case: Case) -> None:
        # Workers live until the suite ends, so each has to give its caches' memory back to the device.
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
        super().__init__(case)
        self._compiled: dict[Entry, tuple[jax.stages.Compiled, jax.stages.Compiled]] = {}

    def compile(self, entry: Entry) -> dict[str, Any]:
        draw = (
            jax.jit(functools.partial(_draw, entry)).lower(self._seed).compile({"xla_gpu_autotune_level": 0})
        )
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), draw.out_info[0])
        call = jax.jit(
            functools.partial(attend, entry), donate_argnums=1 if entry.call.endswith("step") else ()
        )
        self._compiled[entry] = draw, call.lower(*shapes).compile()
        return {}

    def measure(self, entry: Entry, repeats: int) -> dict[str, Any]:
        # Programs are kept, since CUPTI may name a kernel after one that has just been unloaded.
        draw, program = self._compiled[entry]
        inputs, expected = zip(*(draw(np.uint32(seed)) for seed in range(entry.rotated_caches)), strict=True)
        rotation = _Rotation(program, collections.deque(inputs))
        got, wanted = _sample(entry, np.asarray(rotation(None))).astype(np.float32), np.asarray(expected[0])
        error = float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
        timings, text = self._clock(rotation, None, repeats), program.as_text() or ""
        for name in timings[0]:
            if name.startswith("flash_") and name.removesuffix("_kernel") not in text:
                raise RuntimeError(f"CUPTI names the kernel {name}, which the program does not have")
        return {"error": error, "timings": timings}


class _Rotation(jax.stages.Wrapped):
    """Calls a program on each of several inputs in turn. The profiler takes it for a jitted function."""

    def __init__(self, program: jax.stages.Compiled, inputs: collections.deque) -> None:
        self._program, self._inputs, self.out_info = program, inputs, program.out_info[0]

    def __call__(self, _: None) -> jax.Array:
        tokens, cache = self._inputs.popleft()
        output, grown = self._program(tokens, cache)
        self._inputs.append((tokens, cache if grown is None else grown))
        return output


def attend(entry: Entry, tokens: tuple[Any, ...], cache: Any) -> tuple[jax.Array, Any]:
    (query, key, value, tree), ours = tokens, {"implementation": entry.implementation}
    if entry.call == "step":
        return pallas_flash.cached_attention(query, key, value, cache, rotary=pallas_flash.Rotary(), **ours)
    if entry.call == "cache":
        ours["batch_invariant"] = entry.batch_invariant
        return pallas_flash.cached_attention(query, None, None, cache, tree_mask=tree, **ours)[0], None
    if entry.call == "ragged":
        scales = dict.fromkeys(("key_scale", "value_scale"), _FP8_SCALE) if entry.dtype != "bfloat16" else {}
        return pallas_flash.ragged_paged_attention(query, *cache, **scales, **ours), None
    if entry.call == "ragged step":
        output, pages = pallas_flash.ragged_paged_attention(query, *cache, key=key, value=value, **ours)
        return output, (pages, *cache[1:])
    is_causal = entry.queries > 1
    if entry.call == "plain":
        ours |= {"is_causal": is_causal, "query_offset": entry.lengths[0] - entry.queries if is_causal else 0}
        return pallas_flash.dot_product_attention(query, cache.keys, cache.values, **ours), None
    if jax.default_backend() != "gpu":
        raise NotImplementedError("needs a GPU")
    if entry.call == "cudnn":
        return jax.nn.dot_product_attention(query, cache.keys, cache.values, implementation="cudnn"), None
    return _flash_attention_3(entry, query, cache), None


def _flash_attention_3(entry: Entry, query: jax.Array, cache: Any) -> jax.Array:
    import flash_attn3_jax

    if entry.new:
        pools, lengths, _, starts = cache
        keys, values = (x.reshape(-1, *x.shape[2:]) for x in pools)
        sizes = {"max_seqlen_q": max(entry.new), "max_seqlen_k": max(entry.lengths), "is_causal": True}
        key_starts = np.arange(len(lengths) + 1, dtype=np.int32) * max(entry.lengths)
        return flash_attn3_jax.flash_mha_varlen(query, keys, values, starts, key_starts, **sizes)
    tiles = len(query) * entry.key_heads * -(-entry.queries * entry.heads // entry.key_heads // 128)
    options = {"num_splits": max(_MULTIPROCESSORS // tiles, 1), "is_causal": entry.queries > 1}
    if not entry.page_size:
        return flash_attn3_jax.flash_mha_with_kvcache(query, cache.keys, cache.values, **options)
    options |= {"cache_seqlens": cache.lengths, "page_table": cache.page_table}
    return flash_attn3_jax.flash_mha_with_kvcache(query, cache.key_pages, cache.value_pages, **options)


def _draw(entry: Entry, seed: jax.Array) -> tuple[Any, jax.Array]:
    """The new tokens and the cache, and the right output at the places of `_sample`."""
    rngs, size = iter(jax.random.split(jax.random.key(seed, impl="rbg"), 5)), entry.head_size

    def noise(*shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
        return jax.random.uniform(next(rngs), (*shape, size), minval=-2, maxval=2).astype(dtype)

    lengths, table = np.array(entry.lengths, np.int32), shuffled_table(entry)
    pool = table.max() + 1, entry.page_size or int(lengths.max()), entry.key_heads
    keys = noise(*pool, dtype=entry.dtype)
    values = keys if entry.latent else noise(*pool, dtype=entry.dtype)
    rows = (sum(entry.new),) if entry.new else (len(lengths), entry.queries)
    query, key, value = (noise(*rows, heads) for heads in (entry.heads, entry.key_heads, entry.key_heads))
    if entry.call == "step":  # Each timed call adds a token.
        lengths -= min(32, lengths.min() // 2)
    tree, scale = (
        binary_tree(entry.queries) if entry.tree else None,
        1.0 if entry.dtype == "bfloat16" else _FP8_SCALE,
    )

    def expected(sequence: int, token: int) -> jax.Array:
        first_row, first_new = sum(entry.counts[:sequence]), lengths[sequence] - entry.counts[sequence]
        length, new_rows = first_new + token + 1, slice(first_row, first_row + token + 1)
        pages = table[sequence, : -(-length // pool[1])]
        k, v = (
            scale * x[pages, :, -1].reshape(-1, size)[:length].astype(jnp.float32) for x in (keys, values)
        )
        q, new_k, new_v = (
            x[..., -1, :].reshape(-1, size)[new_rows].astype(k.dtype) for x in (query, key, value)
        )
        if entry.call == "step":
            q, k, v = (
                _rotated(q[0], length)[None],
                jnp.vstack([k, _rotated(new_k[0], length)]),
                jnp.vstack([v, new_v]),
            )
        if entry.call == "ragged step":
            k, v = jnp.vstack([k[:first_new], new_k]), jnp.vstack([v[:first_new], new_v])
        is_seen = (
            None if tree is None else np.concatenate([np.ones(first_new, bool), tree[token, : token + 1]])
        )
        weights = jax.nn.softmax((k * q[-1]).sum(1) * size**-0.5, where=is_seen)
        return (weights[:, None] * v).sum(0)[: entry.latent or size]

    inputs = (query, key, value, tree), _cache(entry, keys, values, lengths, table, scale)
    return inputs, jnp.stack([expected(*place) for place in _places(entry)])


def _cache(
    entry: Entry, keys: jax.Array, values: jax.Array, lengths: np.ndarray, table: np.ndarray, scale: float
) -> Any:
    """For a ragged call, its arguments after the query."""
    if entry.new:
        pages = jnp.stack([keys, values], 3).reshape(*keys.shape[:2], -1, keys.shape[3])
        return (
            pages if entry.interleaved else (keys, values),
            lengths,
            table,
            np.cumsum([0, *entry.new], dtype="i4"),
        )
    fields: dict[str, Any] = {"lengths": lengths, "value_dim": entry.latent or None}
    if scale != 1:
        names = ["key_scale"] if entry.latent else ["key_scale", "value_scale"]
        fields |= {name: np.full(entry.key_heads, scale, np.float32) for name in names}
    if not entry.page_size:
        return pallas_flash.KVCache(keys=keys, values=values, **fields)
    stored = None if entry.latent else values
    return pallas_flash.PagedKVCache(key_pages=keys, value_pages=stored, page_table=table, **fields)


def _places(entry: Entry) -> list[tuple[int, int]]:
    return sorted({(0, entry.counts[0] // 3), (len(entry.lengths) - 1, entry.counts[-1] - 1)})


def _sample(entry: Entry, output: np.ndarray) -> np.ndarray:
    """The last head, at a token of the first sequence and one of the last."""
    rows = output.reshape(-1, *output.shape[-2:])
    return np.stack([rows[sum(entry.counts[:sequence]) + token, -1] for sequence, token in _places(entry)])


def _rotated(x: jax.Array, position: int) -> jax.Array:
    angles = position / 10_000.0 ** np.linspace(0, 1, len(x) // 2, endpoint=False)
    first, second = jnp.split(x.astype(jnp.float32), 2)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin])
