"""The attention call."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from pallas_flash.api.arguments import Arguments
from pallas_flash.api.call import Call, then
from pallas_flash.core.config import Config
from pallas_flash.core.features.dense_mask import DenseMask
from pallas_flash.core.features.mask_mod import FunctionMask
from pallas_flash.core.features.scores import Alibi, Bias, ScoreFunction, SoftCap
from pallas_flash.core.features.segments import Segments
from pallas_flash.core.numerics.fp8 import FP8
from pallas_flash.core.sparse.block_mask import BlockMask
from pallas_flash.core.sparse.chosen import ChosenBlocks


@then(lambda call: call.tuned().run())
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | Sequence[int] | None = None,
    key_value_seq_lengths: ArrayLike | Sequence[int] | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = False,
    score_mod: Callable[[Array, Array, Array, Array, Array], ArrayLike] | None = None,
    mask_mod: Callable[[Array, Array, Array, Array], ArrayLike] | None = None,
    quantization: FP8 | None = None,
    precision: Any = None,
    deterministic_backward: bool = False,
    forward_mode: bool = False,
    config: Config | None = None,
    return_max_logit: bool = False,
    precise_backward: bool = False,
    block_mask: BlockMask | None = None,
) -> Any:
    """Computes `softmax(scale * Q Kᵀ + bias) V` exactly, in memory linear in the length.

    A drop-in for `jax.nn.dot_product_attention`, with three differences: a row that sees no key gives zeros
    and a residual of `-inf`; the residual is float32 and differentiable; and nothing past the lengths, not
    even NaN, reaches an output or a gradient.

    The steps apply in this order: scale, soft cap, bias and ALiBi, `score_mod`, all masks together, softmax
    with sinks, dropout. Below, B stands for the batch axes, T and S for the numbers of queries and keys, N
    and K for the numbers of query and key heads.

    Queries that are sharded over batch, heads or the sequence give a sharded output, on any kind of mesh.
    Keys that are sharded over the sequence pass around as in `ring_attention` where an Explicit mesh and the
    arguments allow it, and are gathered elsewhere. `explain` says which.

    Args:
        query: `[..., T, N, H]`.
        key: `[..., S, K, H]`. Query head n uses key head `n // (N // K)`.
        value: `[..., S, K, Hv]`.
        bias: Added to the scores. Broadcasts to `[B, N, T, S]`, and is never expanded in memory.
        mask: True or nonzero attends. Broadcasts like `bias`.
        scale: A scalar, by default `H ** -0.5`.
        is_causal: Query i sees the keys `j <= i + query_offset`.
        query_seq_lengths: `[B]`. Rows past a length give zeros.
        key_value_seq_lengths: `[B]`. Keys past a length are not seen.
        local_window_size: `(left, right)`: query i sees `i - left <= j <= i + right`. None leaves a side
            open, and an int stands for both sides. Either may be traced.
        implementation: None takes the best backend for the device, and warns if on a GPU that is the portable
            one. `"pallas"` (any fused kernel), `"hopper"`, `"ampere"`, `"blackwell"`, `"xla"` and `"cudnn"`
            run or raise.
        return_residual: Whether to return the log-sum-exp of each row too, `[..., T, N]`.
        query_offset: An int or `[B]`: the position of the first query, for `is_causal`, the window, ALiBi and
            user functions. `S - T` aligns the last query with the last key.
        segment_ids: `[B, T]`, or a pair for queries and keys. Equal ids attend.
        logits_soft_cap: Scores become `cap * tanh(score / cap)`. It may be traced, and `inf` means no cap.
        alibi_slopes: `[N]` or `[B, N]`. Adds `-slope * abs(i - j)`.
        sinks: `[N]` logits that join the softmax's denominator only.
        dropout_rate: The share of weights that are zeroed after the softmax.
        dropout_rng: A key from `jax.random.key`.
        broadcast_dropout: Whether all sequences and heads share one dropout pattern.
        score_mod: `score_mod(score, b, h, i, j)` gives a new score, from scalars, with `jax.numpy`.
        mask_mod: `mask_mod(b, h, i, j)` says whether i sees j. Blocks that it hides whole are skipped.
        quantization: `FP8()` runs the matmuls of the forward pass in 8 bits, which is not exact.
        precision: For float32 inputs, as in `jnp.dot`.
        deterministic_backward: Whether gradients must have the same bits on every run.
        forward_mode: Whether `jax.jvp` may be applied to the call.
        config: Tile sizes, in place of the backend's own and of those that `tune` has stored.
        return_max_logit: Whether to return each row's largest visible score too, float32 `[..., T, N]`, as
            the softmax sees it but for sinks. It is `-inf` for a row that sees no key, and has no gradient.
        precise_backward: Whether the backward pass starts from the output before it was rounded. That keeps
            16-bit gradients accurate where keys and values have large means.
        block_mask: A `BlockMask`, for blocks that the model chooses as it runs. Only those are computed.

    Returns:
        The output, `[..., T, N, Hv]`, or a tuple of it, the residual and the largest scores, as asked for.
    """
    arguments = Arguments(
        features={
            SoftCap: logits_soft_cap,
            Bias: bias,
            Alibi: alibi_slopes,
            ScoreFunction: score_mod,
            Segments: segment_ids,
            DenseMask: mask,
            FunctionMask: mask_mod,
            ChosenBlocks: block_mask,
        },
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        query_offset=query_offset,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        quantization=quantization,
        precision=precision,
        return_max_logit=return_max_logit,
        precise_backward=precise_backward,
    )
    how = implementation, config, deterministic_backward, forward_mode, return_residual
    return Call.of(query, key, value, arguments, *how)


# The same arguments give a `Call` that has not run, for `explain`, `tune` and `ring_attention`.
prepare: Callable[..., Call] = inspect.unwrap(dot_product_attention)
