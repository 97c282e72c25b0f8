"""The reference that `check` and `tune` hold results to, in two steps.

`Dense` is attention as it is defined, and shares no code with any backend. `check` holds every backend to
it, the portable one included. The calls of `tune` are held to that backend on a `widened` problem: they may
be too long for a matrix of scores, and have any feature, even FP8's rounding.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pallas_flash.core.checks import at_least_float32
from pallas_flash.core.config import Config, Options
from pallas_flash.core.problem import Problem
from pallas_flash.dispatch import Route

RESULTS = ("output", "dQ", "dK", "dV", "dBias")
BLOCK = 128  # The queries and the keys of an entry in the table that `Dense` takes for a `block_mask`.


def portable(route: Route) -> Route:
    """On the same device, at that backend's own tile sizes."""
    options = Options(
        route.options.target, Config(), deterministic=False, implementation="xla", forward_mode=True
    )
    return Route("xla", options)


def widened(problem: Problem) -> Problem:
    if problem.rules.quantization is not None:
        return problem
    query, key, value = map(widen, (problem.query, problem.key, problem.value))
    return dataclasses.replace(
        problem, query=query, key=key, value=value, precision=jax.lax.Precision.HIGHEST
    )


def widen(x: jax.Array) -> jax.Array:
    return x.astype(at_least_float32(x.dtype))


class Dense:
    """In NumPy, so with nothing to compile. Matmuls round their inputs and results to `dtype`."""

    def __init__(self, arrays: Sequence[np.ndarray], options: Mapping[str, Any], dtype: Any) -> None:
        self._dtype, self._heads, self._key_heads = dtype, arrays[0].shape[2], arrays[1].shape[2]
        self._query, self._key, self._value = query, key, _ = [*map(self._by_head, arrays)]
        scores, self._slope = _scores(self._matmul(query, key.mT), query.shape[-1] ** -0.5, options)
        self._weights = _softmax(scores, _visible(query.shape[2], key.shape[2], options))
        self._has_bias = "bias" in options

    def output(self) -> np.ndarray:
        return self._matmul(self._weights, self._value).swapaxes(1, 2)

    def gradients(self, d_output: np.ndarray) -> list[np.ndarray]:
        """dQ, dK, dV and, if there is one, the gradient of a bias that all sequences and heads share."""
        d_output = self._by_head(d_output)
        d_scores = self._through_softmax(self._matmul(d_output, self._value.mT))
        d_query = self._matmul(self._slope * d_scores, self._key)
        d_key = self._sum_of_group(self._matmul((self._slope * d_scores).mT, self._query))
        d_value = self._sum_of_group(self._matmul(self._weights.mT, d_output))
        d_bias = [d_scores.sum((0, 1), keepdims=True)] * self._has_bias
        return [x.swapaxes(1, 2) for x in (d_query, d_key, d_value)] + d_bias

    def tangent(self, tangents: Sequence[np.ndarray]) -> np.ndarray:
        """Of the output, from those of query, key and value."""
        t_query, t_key, t_value = map(self._by_head, tangents)
        t_products = self._matmul(t_query, self._key.mT) + self._matmul(self._query, t_key.mT)
        t_weights = self._through_softmax(self._slope * t_products)
        return (self._matmul(t_weights, self._value) + self._matmul(self._weights, t_value)).swapaxes(1, 2)

    def _through_softmax(self, change: np.ndarray) -> np.ndarray:
        """Its Jacobian is symmetric, so this serves both directions."""
        return self._weights * (change - (self._weights * change).sum(axis=-1, keepdims=True))

    def _by_head(self, x: np.ndarray) -> np.ndarray:
        """`[B, N, T, H]` in float32."""
        return np.repeat(x.astype(np.float32).swapaxes(1, 2), self._heads // x.shape[2], axis=1)

    def _sum_of_group(self, x: np.ndarray) -> np.ndarray:
        return self._rounded(x.reshape(len(x), self._key_heads, -1, *x.shape[2:]).sum(axis=2))

    def _matmul(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return self._rounded(
            np.ascontiguousarray(self._rounded(left)) @ np.ascontiguousarray(self._rounded(right))
        )

    def _rounded(self, x: np.ndarray) -> np.ndarray:
        return x.astype(self._dtype, copy=False).astype(np.float32, copy=False)


def _scores(products: np.ndarray, scale: float, options: Mapping[str, Any]) -> tuple[np.ndarray, Any]:
    """The scores, and their derivative by the products."""
    scores, slope = products * scale, scale
    if cap := options.get("logits_soft_cap"):
        squashed = np.tanh(scores / cap)
        scores, slope = cap * squashed, scale * (1 - squashed**2)
    return scores + options.get("bias", 0), slope


def _softmax(scores: np.ndarray, visible: np.ndarray) -> np.ndarray:
    scores = np.where(visible, scores, -1e30)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) * visible


def _visible(queries: int, keys: int, options: Mapping[str, Any]) -> np.ndarray:
    i, j = np.ogrid[:queries, :keys]
    left, right = options.get("local_window_size", (np.inf, 0 if options.get("is_causal") else np.inf))
    ahead = j - i - options.get("query_offset", 0)
    visible = (-left <= ahead) & (ahead <= right)
    if "mask_mod" in options:
        visible = visible & options["mask_mod"](0, 0, i, j)
    if "block_mask" in options:
        visible = visible & options["block_mask"][i // BLOCK, j // BLOCK]
    for index, name in ((i, "query_seq_lengths"), (j, "key_value_seq_lengths")):
        if name in options:
            visible = visible & (index < options[name][:, None, None, None])
    if (ids := options.get("segment_ids")) is not None:
        visible = visible & (ids[:, None, :, None] == ids[:, None, None, :])
    return visible
