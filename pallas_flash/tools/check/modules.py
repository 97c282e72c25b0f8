"""The Flax modules, each against Flax's own attention with the same parameters.

Each imports only what it needs, since a release of JAX may break one half of Flax and not the other.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from pallas_flash.dispatch import use_implementation
from pallas_flash.tools.check.comparison import Comparison

_INPUT = np.random.default_rng(0).normal(size=(2, 24, 32)).astype(np.float32)
_HEADS = 2
_TOLERANCE = 1e-4  # Of the largest output, in float32.


def _nnx() -> tuple[Array, Array]:
    from flax import nnx

    from pallas_flash.flax import FlashAttention

    stock = nnx.MultiHeadAttention(_HEADS, _INPUT.shape[-1], decode=False, rngs=nnx.Rngs(0))
    ours = FlashAttention(_HEADS, _INPUT.shape[-1], decode=False, rngs=nnx.Rngs(1))
    nnx.update(ours, nnx.state(stock, nnx.Param))
    return ours(_INPUT), stock(_INPUT)  # type: ignore[arg-type]


def _linen() -> tuple[Array, Array]:
    from pallas_flash.flax import LinenFlashAttention

    return _beside_stock_linen(LinenFlashAttention(num_heads=_HEADS))


def _hook() -> tuple[Array, Array]:
    from flax import linen

    from pallas_flash.flax import make_attention_fn

    return _beside_stock_linen(linen.MultiHeadDotProductAttention(_HEADS, attention_fn=make_attention_fn()))


def _beside_stock_linen(ours: Any) -> tuple[Array, Any]:
    from flax import linen

    expected, variables = linen.MultiHeadDotProductAttention(_HEADS).init_with_output(
        jax.random.key(0), _INPUT
    )
    return ours.apply(variables, _INPUT), expected


LAYERS = {"FlashAttention": _nnx, "LinenFlashAttention": _linen, "make_attention_fn": _hook}


def prepare(name: str) -> Comparison:
    """On the portable backend, since the kernels have cases of their own."""
    with use_implementation("xla"), jax.default_matmul_precision("highest"):
        run = jax.jit(lambda: LAYERS[name]()).lower().compile()

    def errors() -> dict[str, float]:
        actual, expected = map(np.asarray, run())
        return {"output": float(np.abs(actual - expected).max() / (_TOLERANCE * np.abs(expected).max()))}

    return Comparison(errors)
