"""Checks results against float32 attention on a sample: the last sequences, and the heads of one group.

The reference takes a few query rows at a time, so it fits in memory at any length.
"""

import functools
import math

import jax
import jax.numpy as jnp

from benchmarks.cases import FP8, FP8_OUTPUT_GAIN, REACH, Case
from benchmarks.inputs import Arrays, trained_names
from benchmarks.peers import contenders

_ROWS, _BLOCK_ROWS = 1024, 128
_LEAST_KEYS = 1024  # Of a sample, over all of its sequences. The error of a few would be a matter of luck.


def expected_results(case: Case, inputs: Arrays) -> Arrays:
    """The sample's output and, if the case has a training pass, its gradients."""
    if case.dropout:  # Only the library knows its pattern, so its portable backend stands in.
        attend = contenders.ours(case, implementation="xla", precision="highest")
    else:
        attend = functools.partial(_attention_to_blocks if case.block_mask else _dense_attention, case)
    return contenders.pass_function(attend, case, case.passes[-1])(_sample(case, inputs))


def relative_errors(case: Case, results: Arrays, expected: Arrays) -> Arrays:
    """The error of each result on the sample, or infinity if it is not finite everywhere."""
    errors = {}
    if results["out"].dtype == FP8:
        results = {"out": _widen(results["out"]) / FP8_OUTPUT_GAIN}
    for name, sample in _sample(case, results).items():
        # With a single key these gradients are zero, so their error is relative to the inputs' size of 1.
        is_zero = case.kv_length == 1 and name in ("query", "key")
        size = math.sqrt(sample.size) if is_zero else jnp.maximum(_norm(expected[name]), 1e-30)
        error = _norm(sample - expected[name]) / size
        errors[name] = jnp.where(jnp.isfinite(results[name]).all(), error, jnp.inf)
    return errors


def _norm(array: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(array).sum())


def _sample(case: Case, arrays: Arrays) -> Arrays:
    """The last sequences and key head; with dropout the first, whose indices and pattern a slice keeps."""
    key_head, group = 0 if case.dropout else case.kv_heads - 1, case.heads // case.kv_heads
    # The gradients of all but query, key and value are sums over the whole batch.
    count = case.batch if len(trained_names(case)) > 3 else -(-_LEAST_KEYS // case.kv_length)
    batch = slice(count) if case.dropout else slice(-count, None)
    heads = slice(key_head * group, (key_head + 1) * group)
    indices = {
        **dict.fromkeys(("query", "out", "d_out", "tangent"), (batch, slice(None), heads)),
        **dict.fromkeys(("key", "value"), (batch, slice(None), slice(key_head, key_head + 1))),
        **dict.fromkeys(("sinks", "slopes", "distance_table", "block_indices"), (heads,)),
        "bias": (slice(None), heads),
        "segment_ids": (batch,),
    }
    sample = {name: array[indices[name]] if name in indices else array for name, array in arrays.items()}
    return {name: _widen(array) for name, array in sample.items()}


def _widen(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array


def _dense_attention(case: Case, sample: Arrays) -> jax.Array:
    """Attention over one key head, as a loop over chunks of query rows."""
    rows = {"position": jnp.arange(case.length), "query": jnp.moveaxis(sample["query"], 1, 0)}
    if case.bias:
        rows["bias"] = jnp.moveaxis(sample["bias"], 2, 0)
    one_row = jax.checkpoint(functools.partial(_attend_row, case, sample))
    return jnp.moveaxis(jax.lax.map(one_row, rows, batch_size=min(_ROWS, case.length)), 0, 1)


def _attention_to_blocks(case: Case, sample: Arrays) -> jax.Array:
    """Gathers the keys that each block of queries sees, so that it takes linear time."""
    size, (batch, _, heads, _) = case.mask().block, sample["query"].shape
    within = jnp.arange(size)

    def attend(row: jax.Array, query: jax.Array, chosen: jax.Array) -> jax.Array:
        keys = (chosen[..., None] * size + within).reshape(heads, -1)
        is_first = (jnp.diff(chosen, prepend=-1) > 0).repeat(size, axis=-1)
        key, value = (
            sample[name][:, :, 0].reshape(batch, -1, size, sample[name].shape[-1])
            for name in ("key", "value")
        )
        key, value = (jax.lax.collapse(x[:, chosen], 2, 4) for x in (key, value))
        scores = jnp.einsum("btnh,bnsh->btns", query, key, precision="highest") / math.sqrt(case.head_dim)
        weights = jax.nn.softmax(scores, where=is_first & (keys <= (row * size + within)[:, None, None]))
        return jnp.einsum("btns,bnsh->btnh", weights, value, precision="highest")

    queries = sample["query"].reshape(batch, -1, size, heads, case.head_dim).swapaxes(0, 1)
    rows = jnp.arange(len(queries)), queries, sample["block_indices"].swapaxes(0, 1)
    blocks = jax.lax.map(jax.checkpoint(lambda row: attend(*row)), rows, batch_size=_BLOCK_ROWS)
    return jax.lax.collapse(blocks.swapaxes(0, 1), 1, 3)


def _attend_row(case: Case, sample: Arrays, row: Arrays) -> jax.Array:
    distance = row["position"] - jnp.arange(case.kv_length)
    scores = jnp.einsum("bnh,bsh->bns", row["query"], sample["key"][:, :, 0], precision="highest")
    scores /= math.sqrt(case.head_dim)
    if case.soft_cap:
        scores = case.soft_cap * jnp.tanh(scores / case.soft_cap)
    if case.bias:
        scores += row["bias"]
    if case.distance_table:
        scores += sample["distance_table"][:, jnp.clip(-distance, -REACH, REACH) + REACH]
    if case.alibi_functions:
        scores -= sample["slopes"][:, None] * distance
    visible = _visible(case, sample, row["position"], distance)
    scores = jnp.where(visible, scores, -1e30)
    log_total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    if case.sinks:
        log_total = jnp.logaddexp(log_total, sample["sinks"][:, None])
    weights = jnp.where(visible, jnp.exp(scores - log_total), 0)
    return jnp.einsum("bns,bsh->bnh", weights, sample["value"][:, :, 0], precision="highest")


def _visible(case: Case, sample: Arrays, position: jax.Array, distance: jax.Array) -> jax.Array:
    if case.pattern:
        heads = jnp.arange(case.heads - case.heads // case.kv_heads, case.heads)[:, None]
        table, tokens = sample.get("pattern_table"), (position, position - distance)
        # In floats where it can be: ptxas can lose the sign in an integer `abs`.
        return case.mask().visible(table, heads, *(map(jnp.float32, tokens) if table is None else tokens))
    visible = distance >= 0 if case.causal else jnp.ones_like(distance, bool)
    if case.window:
        visible &= distance < case.window
    if case.documents:
        ids = sample["segment_ids"][0]
        visible &= ids == ids[position]
    return visible
