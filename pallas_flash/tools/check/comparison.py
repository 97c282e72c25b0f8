"""The rule that every checked call is held to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

_FP8_ERROR = 0.08  # Of the output's norm.


class Comparison(NamedTuple):
    """A compiled case. Nothing has run on the device yet."""

    errors: Callable[[], dict[str, float]]  # Each result's, as a share of what is allowed, or NaN.
    note: str = ""


def share(actual: Any, plain: np.ndarray, truth: np.ndarray, dtype: Any, times: int = 2) -> float:
    """By the rule of docs/accuracy.md. `plain` is dense attention in `dtype`, and `truth` in float32."""
    allowed = times * np.abs(plain - truth).max() + float(jnp.finfo(dtype).eps) * np.abs(truth).max()
    return float(np.abs(np.asarray(actual, np.float32) - truth).max() / allowed)


def share_in_fp8(actual: Any, truth: np.ndarray) -> float:
    return float(
        np.linalg.norm(np.asarray(actual, np.float32) - truth) / (_FP8_ERROR * np.linalg.norm(truth))
    )
