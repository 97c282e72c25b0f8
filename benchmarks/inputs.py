"""The arrays of a case. Every contender gets the same ones, and takes those it needs."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import REACH, Case

Arrays = dict[str, jax.Array]


def trained_names(case: Case) -> list[str]:
    """The inputs whose gradients training takes."""
    return ["query", "key", "value", *sorted(case.features & {"bias", "distance_table", "sinks"})]


def make_inputs(case: Case, rng: jax.Array) -> Arrays:
    shapes = {
        "query": (case.batch, case.length, case.heads, case.head_dim),
        "key": (case.batch, case.kv_length, case.kv_heads, case.head_dim),
        "value": (case.batch, case.kv_length, case.kv_heads, case.value_dim),
        "d_out": (case.batch, case.length, case.heads, case.value_dim),
    }
    keys = iter(jax.random.split(rng, 8))
    inputs = {name: _normal(next(keys), shape, case.dtype) for name, shape in shapes.items()}
    if case.bias:
        # A head at a time, or the random bits would take several times the memory of the bias.
        one_head = lambda key: _normal(key, (case.length, case.kv_length), case.dtype)
        inputs["bias"] = jax.lax.map(one_head, jax.random.split(next(keys), case.heads))[None]
    if case.sinks:
        inputs["sinks"] = _normal(next(keys), (case.heads,), "float32")
    if case.dropout:
        inputs["dropout_rng"] = next(keys)
    if case.distance_table:
        inputs["distance_table"] = _normal(next(keys), (case.heads, 2 * REACH + 1), "float32")
    if case.block_mask:
        inputs["block_indices"] = jnp.asarray(case.mask().indices(), jnp.int32)
    elif case.pattern and (table := case.mask().table()) is not None:
        inputs["pattern_table"] = jnp.asarray(table)
    if case.alibi_functions:
        inputs["slopes"] = jnp.asarray(case.slopes())
    if case.traced:
        inputs |= {"reach": jnp.int32((case.window or case.length) - 1), "cap": jnp.float32(case.soft_cap)}
    if case.dense_mask:
        inputs["causal_mask"] = jnp.tri(case.length, case.kv_length, dtype=bool)[None, None]
    if case.documents:
        inputs |= _packing(case)
    return inputs


def _normal(key: jax.Array, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jax.random.normal(key, shape, jnp.float32).astype(dtype)


def _packing(case: Case) -> Arrays:
    """The same documents in the three forms that libraries take."""
    ids = jnp.broadcast_to(case.segment_ids(), (case.batch, case.length))
    if case.padded:
        ids = jnp.where(ids == len(case.documents) - 1, -1, ids)
    return {
        "segment_ids": ids,
        "document_mask": ids[:, None, :, None] == ids[:, None, None, :],
        "offsets": jnp.asarray(np.cumsum((0, *case.documents * case.batch)), jnp.int32),
    }
