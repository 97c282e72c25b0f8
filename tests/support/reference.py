"""Dense attention and the accuracy rule. Nothing here imports the package under test.

`attention` is the definition, written out on the whole score matrix and differentiated by JAX. It also
serves as the yardstick: a `Rounding` makes its two matmuls lose what plain attention would lose in a narrower
format, and `assert_accurate` allows a small multiple of that loss.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

TF32 = "tf32"


def round_to(x, number_format):
    if number_format == TF32:
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)
    return x.astype(number_format).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _round_passes(x, enabled, forward_format, backward_format):
    """Rounds a value to one format and its cotangent to another; None leaves that pass alone."""
    return x if forward_format is None else jnp.where(enabled, round_to(x, forward_format), x)


_round_passes.defvjp(
    lambda x, enabled, *formats: (_round_passes(x, enabled, *formats), enabled),
    lambda _, backward_format, enabled, g: (_round_passes(g, enabled, backward_format, None), None),
)


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The arithmetic of a matmul and of its two transposes in the backward pass.

    In a 16-bit dtype, operands and results are rounded. In `TF32`, only operands are. `enabled` may be
    traced, so that one compilation gives both the exact and the rounded answer.
    """

    number_format: object = None
    enabled: object = True

    def matmul(self, subscripts, a, b):
        operands = self.number_format
        results = None if operands == TF32 else operands
        a, b = (_round_passes(x, self.enabled, operands, results) for x in (a, b))
        product = jnp.einsum(subscripts, a, b, precision="highest")
        return _round_passes(product, self.enabled, results, operands)


EXACT = Rounding()


def visibility(
    batch,
    heads,
    queries,
    keys,
    *,
    mask=None,
    is_causal=False,
    local_window_size=None,
    query_offset=0,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    segment_ids=None,
    mask_mod=None,
):
    """Whether each query may attend to each key, as booleans of shape `[*batch, heads, queries, keys]`."""
    b, h, i, j = _coordinates(batch, heads, queries, keys, query_offset)
    conditions = []
    if mask is not None:
        conditions.append(jnp.asarray(mask) != 0)
    if is_causal:
        conditions.append(j <= i)
    if local_window_size is not None:
        left, right = (
            local_window_size if isinstance(local_window_size, tuple | list) else (local_window_size,) * 2
        )
        if left is not None:
            conditions.append(i - j <= left)
        if right is not None:
            conditions.append(j - i <= right)
    if query_seq_lengths is not None:
        conditions.append(jnp.arange(queries)[:, None] < _per_sequence(query_seq_lengths))
    if key_value_seq_lengths is not None:
        conditions.append(j < _per_sequence(key_value_seq_lengths))
    if segment_ids is not None:
        query_ids, key_ids = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        conditions.append(query_ids[..., None, :, None] == key_ids[..., None, None, :])
    if mask_mod is not None:
        conditions.append(mask_mod(b, h, i, j))
    return functools.reduce(jnp.logical_and, conditions, jnp.ones((*batch, heads, queries, keys), bool))


def attention(
    query,
    key,
    value,
    bias=None,
    *,
    scale=None,
    query_offset=0,
    logits_soft_cap=None,
    alibi_slopes=None,
    score_mod=None,
    sinks=None,
    dropout_rate=0.0,
    dropout_keep=None,
    rounding=EXACT,
    return_max_logit=False,
    **masks,
):
    """Returns the output, the log-sum-exp and any largest scores, in float32 (float64 for float64 inputs).

    `masks` are the arguments of `visibility`. `dropout_keep` says which weights survive dropout.
    """
    dtype = jnp.promote_types(query.dtype, jnp.float32)
    *batch, queries, heads, head_dim = query.shape
    keys, key_heads = key.shape[-3:-1]
    b, h, i, j = _coordinates(batch, heads, queries, keys, query_offset)
    key_head = np.arange(heads) // (heads // key_heads)
    key, value = (x.astype(dtype)[..., key_head, :] for x in (key, value))

    scores = rounding.matmul("...tnh,...snh->...nts", query.astype(dtype), key)
    scores *= head_dim**-0.5 if scale is None else scale
    if logits_soft_cap is not None:
        cap = jnp.where(jnp.isinf(logits_soft_cap), 1, logits_soft_cap).astype(dtype)
        scores = jnp.where(jnp.isinf(logits_soft_cap), scores, cap * jnp.tanh(scores / cap))
    if bias is not None:
        scores += bias.astype(dtype)
    if alibi_slopes is not None:
        scores -= alibi_slopes[..., None, None] * jnp.abs(i - j).astype(dtype)
    if score_mod is not None:
        scores = score_mod(scores, b, h, i, j)
    visible = visibility(batch, heads, queries, keys, query_offset=query_offset, **masks)
    scores = jnp.where(visible, scores, -jnp.inf)
    largest = [jnp.swapaxes(scores.max(-1), -1, -2)] if return_max_logit else []

    # A sink is one more column of the softmax, which has no value. Padding rows do not see it.
    sink = jnp.full((heads,), -jnp.inf) if sinks is None else sinks.astype(dtype)
    real_rows = visibility(batch, heads, queries, 1, query_seq_lengths=masks.get("query_seq_lengths"))
    scores = jnp.concatenate([scores, jnp.where(real_rows, sink[:, None, None], -jnp.inf)], axis=-1)
    weights, log_sum_exp = _softmax(scores)
    weights = weights[..., :keys]

    if dropout_keep is not None:
        weights = jnp.where(dropout_keep, weights / (1 - dropout_rate), 0)
    output = rounding.matmul("...nts,...snh->...tnh", weights, value)
    return output, jnp.swapaxes(log_sum_exp, -1, -2), *largest


def _per_sequence(values):
    return jnp.asarray(values)[..., None, None, None]


def _coordinates(batch, heads, queries, keys, query_offset):
    b = _per_sequence(jnp.arange(math.prod(batch)).reshape(batch))
    h = jnp.arange(heads)[:, None, None]
    i = jnp.arange(queries)[:, None] + _per_sequence(query_offset)
    return b, h, i, jnp.arange(keys)


def _softmax(scores):
    """Softmax and log-sum-exp over the last axis; a row of `-inf` gives zeros and `-inf`."""
    maximum = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    empty = maximum == -jnp.inf
    exponentials = jnp.exp(scores - jnp.where(empty, 0, maximum))
    total = jnp.where(empty, 1, exponentials.sum(axis=-1, keepdims=True))
    return exponentials / total, jnp.where(empty, -jnp.inf, maximum + jnp.log(total))[..., 0]


def assert_accurate(name, actual, exact, plain, *, dtype, soft_cap=False):
    """The accuracy rule, for one output or gradient.

    The largest error of `actual` against `exact` may be twice that of `plain` (three times with a soft cap),
    plus the largest magnitude of `exact` times the epsilon of `dtype` (32 epsilons from float32 up).
    Where `exact` is `-inf`, as the residual of an empty row is, `actual` must be too.
    """
    actual, exact, plain = (np.asarray(x).astype(np.float64) for x in (actual, exact, plain))
    assert actual.shape == exact.shape, f"{name} has shape {actual.shape}, not {exact.shape}"
    empty = np.isneginf(exact)
    assert np.array_equal(np.isneginf(actual), empty), f"{name} is -inf in other places than the reference"
    actual, exact, plain = (np.where(empty, 0, x) for x in (actual, exact, plain))
    assert np.isfinite(exact).all() and np.isfinite(plain).all(), f"the reference's {name} is not finite"

    epsilon = float(jnp.finfo(dtype).eps) * (32 if jnp.finfo(dtype).bits >= 32 else 1)
    plain_error = np.abs(plain - exact).max(initial=0)
    allowed = (3 if soft_cap else 2) * plain_error + epsilon * np.abs(exact).max(initial=0)
    error = np.abs(actual - exact)
    wrong = np.argwhere(~(error <= allowed))
    assert len(wrong) == 0, (
        f"{name} is off by {error.max():.3g}, but at most {allowed:.3g} is allowed (plain attention is off "
        f"by {plain_error:.3g}). Wrong: {len(wrong)} of {error.size} elements of shape {error.shape}, "
        f"between indices {wrong.min(axis=0).tolist()} and {wrong.max(axis=0).tolist()}."
    )
