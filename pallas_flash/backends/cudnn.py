"""`implementation="cudnn"`: the call is handed to `jax.nn.dot_product_attention`, conventions and all."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.core import checks
from pallas_flash.core.config import Config, Options
from pallas_flash.core.problem import Problem

_SHARED = {"bias", "mask", "scale", "is_causal", "local_window_size"}
_SHARED |= {"query_seq_lengths", "key_value_seq_lengths"}


def refusal(problem: Problem, given: Mapping[str, Any], options: Options) -> str | None:
    """`given` are the arguments that differ from their defaults."""
    lacking = [name for name in given if name not in _SHARED] + ["forward_mode"] * options.forward_mode
    lacking += ["config"] * (options.config != Config()) + ["deterministic_backward"] * options.deterministic
    band = problem.rules.band
    if lacking:
        return f"it has no {', '.join(lacking)}"
    if not checks.is_number(given.get("scale", 1)):
        return "its scale must be a Python number"
    if band.has_traced_side:
        return "its local_window_size must consist of Python numbers"
    if band.right not in (None, 0) or (band.left is not None and band.right is None):
        return f"its local_window_size must end at the query, got {given['local_window_size']}"
    if len(problem.batch_shape) > 1 or problem.value.shape != problem.key.shape:
        shapes = f"{problem.key.shape} and {problem.value.shape}"
        return f"it takes a key and a value of one shape, with one batch axis, and got {shapes}"
    if problem.query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 and float16, and query is {problem.query.dtype}"
    if options.target.compute_capability is None:
        return f"it needs an NVIDIA GPU, and the device is {options.target.name}"
    return None


def attend(problem: Problem, given: Mapping[str, Any], return_residual: bool) -> tuple[Array, Array | None]:
    band = problem.rules.band
    query_lengths, key_lengths = jax.tree.map(jnp.ravel, (band.query_lengths, band.key_lengths))
    call: Any = jax.nn.dot_product_attention
    result = call(
        problem.query,
        problem.key,
        problem.value,
        given.get("bias"),
        jnp.asarray(given["mask"], bool) if "mask" in given else None,
        scale=float(given["scale"]) if "scale" in given else None,
        is_causal=band.right == 0,
        query_seq_lengths=query_lengths,
        key_value_seq_lengths=key_lengths,
        local_window_size=None if band.left is None else (band.left, 0),
        implementation="cudnn",
        return_residual=return_residual,
    )
    return result if return_residual else (result, None)
