"""How each JAX library is called on a case.

A builder returns a function from the case's inputs to the attention output. It raises NotImplementedError
for a case that its library cannot express, and ImportError if the library is not installed.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import DEFAULT, FP8, FP8_OUTPUT_GAIN, OURS, REACH, Case, parse_fields
from benchmarks.inputs import Arrays, trained_names

Attend = Callable[[Arrays], jax.Array]

# Dense attention keeps several arrays of this size at once.
_MAX_DENSE_SCORE_BYTES = 8 * 2**30
_16_BIT = ("bfloat16", "float16")
_JAX_NN_FEATURES = ("window", "documents", "dense_mask", "bias", "distance_table")


def build(contender: str, case: Case) -> Attend:
    """`contender` is pallas_flash, a peer, or the fields of a `pallas_flash.Config`."""
    peers = {
        "cudnn": _cudnn,
        "xla": _dense_xla,
        "fa3": _flash_attention_3,
        "tokamax": _tokamax,
        "triton": _triton,
    }
    if contender in peers:
        return peers[contender](case)
    import pallas_flash

    config = None if contender in (OURS, "plain") else pallas_flash.Config(**parse_fields(contender))
    # A named implementation raises instead of falling back. Under the default, a fallback is reported.
    implementation = case.implementation or ("pallas" if _on_gpu() else "xla")
    return ours(case, implementation=None if implementation == DEFAULT else implementation, config=config)


def warm_up(contender: str, case: Case) -> None:
    """Does what a contender would leave to its first call, and may use the device for that."""
    if contender == "triton":
        from benchmarks.peers import triton_peer

        triton_peer.assemble(case)


def pass_function(attend: Attend, case: Case, pass_name: str) -> Callable[[Arrays], Arrays]:
    """A function that gives "out" and, in training, each gradient under the name of its input."""

    def model(inputs: Arrays) -> jax.Array:
        with jax.default_matmul_precision(case.precision or None):
            for _ in range(case.layers - 1):
                inputs = inputs | {"query": attend(inputs)}
            return attend(inputs)

    def forward(inputs: Arrays) -> Arrays:
        return {"out": model(inputs)}

    def train(inputs: Arrays) -> Arrays:
        trained = {name: inputs[name] for name in trained_names(case)}
        out, pull_back = jax.vjp(lambda trained: model(inputs | trained), trained)
        return {"out": out, **pull_back(inputs["d_out"])[0]}

    def along_direction(function: Callable[[Arrays], Arrays], inputs: Arrays) -> tuple[Arrays, Arrays]:
        """The direction is made of other inputs that have the right shapes."""
        direction = {"query": inputs["d_out"], "key": inputs["value"], "value": inputs["key"]}
        point = {name: inputs[name] for name in direction}
        return jax.jvp(lambda point: function(inputs | point), (point,), (direction,))

    def with_tangent(inputs: Arrays) -> Arrays:
        results, tangents = along_direction(forward, inputs)
        return results | {"tangent": tangents["out"]}

    if pass_name == "forward":
        return with_tangent if case.tangent else forward
    return (lambda inputs: along_direction(train, inputs)[1]) if case.hessian else train


def ours(case: Case, **settings: Any) -> Attend:
    import pallas_flash

    if case.is_fp8:
        settings["quantization"] = pallas_flash.FP8(scales=(1.0, 1.0, 1.0) if case.dtype == FP8 else None)

    def attend(inputs: Arrays) -> jax.Array:
        result = pallas_flash.dot_product_attention(*_qkv(inputs), **_our_options(case, inputs), **settings)
        return result[0] if case.max_logit else result

    return attend


def _our_options(case: Case, inputs: Arrays) -> dict[str, Any]:
    options = _common_options(case, inputs)
    if case.soft_cap:
        options["logits_soft_cap"] = inputs["cap"] if case.traced else case.soft_cap
    if case.traced:
        options["local_window_size"] = inputs["reach"], 0
    if case.max_logit:
        options["return_max_logit"] = True
    if case.precise:
        options["precise_backward"] = True
    if case.documents:
        options["segment_ids"] = inputs["segment_ids"]
    if case.sinks:
        options["sinks"] = inputs["sinks"]
    if case.dropout:
        options |= {"dropout_rate": case.dropout, "dropout_rng": inputs["dropout_rng"]}
    if case.hessian or case.tangent:
        options["forward_mode"] = True
    if case.deterministic:
        options["deterministic_backward"] = True
    if case.distance_table:
        table = inputs["distance_table"]
        options["score_mod"] = lambda score, b, h, i, j: score + table[h, _entry_for(j - i)]
    if case.block_mask:
        from pallas_flash import BlockMask

        chosen = BlockMask.from_indices(inputs["block_indices"], block_size=case.mask().block)
        options |= {"is_causal": True, "block_mask": chosen}
    elif case.pattern:
        visible, pattern_table = case.mask().visible, inputs.get("pattern_table")
        options["mask_mod"] = lambda b, h, i, j: visible(pattern_table, h, i, j)
    if case.alibi_functions:
        slopes = inputs["slopes"]
        options |= {
            "is_causal": False,
            "score_mod": lambda score, b, h, i, j: score + slopes[h] * (j - i),
            "mask_mod": lambda b, h, i, j: j <= i,
        }
    return options


def _entry_for(distance: jax.Array) -> jax.Array:
    return jnp.clip(distance, -REACH, REACH) + REACH


def _common_options(case: Case, inputs: Arrays) -> dict[str, Any]:
    """The options that pallas_flash and Tokamax share with jax.nn."""
    return {
        "is_causal": case.causal and not case.dense_mask,
        "mask": inputs["causal_mask"] if case.dense_mask else None,
        "bias": inputs["bias"] if case.bias else None,
        "local_window_size": (case.window - 1, 0) if case.window else None,
    }


def _like_jax_nn(function: Callable[..., jax.Array], case: Case, inputs: Arrays) -> jax.Array:
    """Calls a function with jax.nn's signature, where documents are a dense mask and a table a dense bias."""
    options = _common_options(case, inputs)
    if case.documents:
        mask = inputs["document_mask"]
        options["mask"] = mask & options["mask"] if case.dense_mask else mask
    if case.distance_table:
        distances = jnp.arange(case.kv_length) - jnp.arange(case.length)[:, None]
        bias = inputs["distance_table"][None, :, _entry_for(distances)].astype(case.dtype)
        options["bias"] = bias + options["bias"] if case.bias else bias
    return function(*_qkv(inputs), **options)


def _cudnn(case: Case) -> Attend:
    _require_gpu()
    if case.tangent:
        raise NotImplementedError("has no forward mode")
    if case.dtype == FP8:
        return _cudnn_fp8(case)
    return _cudnn_packed(case) if len(case.documents) > 1 else _jax_nn(case, "cudnn")


def _cudnn_packed(case: Case) -> Attend:
    """JAX offers this only in a private module. The offsets are constants, which XLA prepares for free."""
    _require_only(case, "documents", "window")
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    starts = [*np.cumsum((0, *case.documents[:-1])), -1]
    lengths, offsets = (np.array([row] * case.batch, np.int32) for row in (case.documents, starts))
    attend = functools.partial(
        cudnn.dot_product_attention,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=case.head_dim**-0.5,
        mask_type=cudnn.MaskType.PADDING_CAUSAL if case.causal else cudnn.MaskType.PADDING,
        sliding_window_length=case.window or None,
    )
    return lambda inputs: attend(*_qkv(inputs))


def _cudnn_fp8(case: Case) -> Attend:
    """JAX offers this only in a private module."""
    _require_only(case)
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    scales = dict.fromkeys(cudnn.fp8_params_keys, 1.0)
    scales |= {"scale_s": 256.0, "descale_s": 1 / 256, "scale_o": FP8_OUTPUT_GAIN}
    attend = functools.partial(
        cudnn.dot_product_attention,
        fp8_params={name: np.full((1, 1, 1, 1), scale, np.float32) for name, scale in scales.items()},
        scale=case.head_dim**-0.5,
        mask_type=cudnn.MaskType.CAUSAL if case.causal else cudnn.MaskType.NO_MASK,
        use_fp8=True,
    )
    return lambda inputs: attend(*_qkv(inputs))[0]


def _dense_xla(case: Case) -> Attend:
    if 4 * case.batch * case.heads * case.length * case.kv_length > _MAX_DENSE_SCORE_BYTES:
        raise NotImplementedError(f"not run where the scores exceed {_MAX_DENSE_SCORE_BYTES >> 30} GiB")
    return _jax_nn(case, "xla")


def _jax_nn(case: Case, implementation: Any) -> Attend:
    _require_only(case, *_JAX_NN_FEATURES)
    if case.value_dim != case.head_dim:
        raise NotImplementedError("jax.nn needs the same head size for keys and values")
    function = functools.partial(jax.nn.dot_product_attention, implementation=implementation)
    return functools.partial(_like_jax_nn, function, case)


def _tokamax(case: Case) -> Attend:
    _require_gpu()
    _require_only(case, *_JAX_NN_FEATURES, "soft_cap")
    import tokamax

    logging.getLogger("absl").setLevel(logging.ERROR)  # It logs a page for every shape it has not tuned.
    function = functools.partial(
        tokamax.dot_product_attention,
        logits_soft_cap=case.soft_cap or None,
        # Its Mosaic kernels take 16-bit matmuls only.
        implementation="triton" if case.dtype == "float32" else "mosaic",
    )
    return functools.partial(_like_jax_nn, function, case)


def _triton(case: Case) -> Attend:
    _require_gpu()
    _require_only(case)
    from benchmarks.peers import triton_peer

    if (
        case.head_dim not in triton_peer.TILINGS
        or case.value_dim != case.head_dim
        or case.dtype not in _16_BIT
    ):
        raise NotImplementedError(f"has 16-bit heads of the sizes {list(triton_peer.TILINGS)} only")
    return lambda inputs: triton_peer.attend(*_qkv(inputs), causal=case.causal)


def _flash_attention_3(case: Case) -> Attend:
    _require_gpu()
    _require_only(case, "window", "documents")
    if (case.head_dim, case.value_dim) != (128, 128) or case.dtype not in _16_BIT:
        raise NotImplementedError("the published wheel has 16-bit heads of size 128 only")
    if case.causal and case.length != case.kv_length:
        raise NotImplementedError("its causal mask is aligned to the bottom right")
    import flash_attn3_jax

    options = {"is_causal": case.causal, "window_size": (case.window - 1, 0) if case.window else (-1, -1)}
    if not case.documents:
        return lambda inputs: flash_attn3_jax.flash_mha(*_qkv(inputs), **options)

    def variable_length(inputs: Arrays) -> jax.Array:
        tokens = [array.reshape(-1, *array.shape[2:]) for array in _qkv(inputs)]
        longest = max(case.documents)
        out = flash_attn3_jax.flash_mha_varlen(
            *tokens, inputs["offsets"], max_seqlen_q=longest, max_seqlen_k=longest, **options
        )
        return out.reshape(inputs["query"].shape)

    return variable_length


def _qkv(inputs: Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
    return inputs["query"], inputs["key"], inputs["value"]


def _on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _require_gpu() -> None:
    if not _on_gpu():
        raise NotImplementedError("needs a GPU")


def _require_only(case: Case, *supported: str) -> None:
    if lacking := case.features.difference(supported):
        raise NotImplementedError(f"has no {', '.join(sorted(lacking))}")
