"""The calls that are checked, and the rule that they are held to."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_flash.api.attention import dot_product_attention
from pallas_flash.api.explanation import explain
from pallas_flash.core.config import Config
from pallas_flash.dispatch.loading import KERNELS
from pallas_flash.tools import reference

RESULTS = ("output", "dQ", "dK", "dV")


class Case(NamedTuple):
    name: str
    shape: tuple[int, int, int, int, int, int]  # B, T, S, N, K, H
    dtype: Any = jnp.bfloat16
    options: Mapping[str, Any] = MappingProxyType({})
    only: tuple[str, ...] = ()  # The backends that it is for, unless it is for all.


class Comparison(NamedTuple):
    """A compiled case. Nothing has run on the device yet."""

    errors: Callable[[], dict[str, float]]  # Each result's largest, as a share of what is allowed, or NaN.
    note: str = ""


_LENGTHS = {"query_seq_lengths": np.array([300, 131]), "key_value_seq_lengths": np.array([77, 300])}
_FEATURES = {
    "segment_ids": np.arange(384, dtype=np.int32)[None] // 150,
    "bias": np.sin(np.arange(384 * 384, dtype=np.float32)).reshape(1, 1, 384, 384),
    "logits_soft_cap": 5.0,
}
# The likelier a case is to hang, the later it comes: those after a hang are not run.
CASES = (
    Case("bfloat16, head size 128", (1, 256, 768, 1, 1, 128)),
    Case("float16, causal, grouped heads", (1, 515, 515, 2, 1, 64), jnp.float16, {"is_causal": True}),
    Case("window and lengths", (2, 300, 300, 1, 1, 80), options={"local_window_size": (90, 20), **_LENGTHS}),
    Case("segments, bias and soft cap", (1, 384, 384, 1, 1, 128), options=_FEATURES),
    Case("one query", (2, 1, 700, 4, 1, 128), only=KERNELS),
    Case("short sequences", (9, 21, 30, 3, 3, 32), options={"is_causal": True}, only=KERNELS),
    Case("keys in parts", (1, 70, 4000, 1, 1, 64), only=KERNELS),
    Case("queries in parts", (1, 4000, 77, 1, 1, 64), only=KERNELS),
    Case("head size 256", (1, 300, 300, 2, 1, 256), options={"is_causal": True}, only=("hopper", "ampere")),
    Case("head size 384", (1, 300, 300, 2, 1, 384), options={"is_causal": True}, only=("hopper", "ampere")),
    Case("more tiles than multiprocessors", (8, 512, 384, 24, 24, 64), only=KERNELS),
    Case(
        "two-CTA backward",
        (1, 520, 520, 2, 1, 128),
        options={"is_causal": True, "config": Config(two_cta=True)},
        only=("blackwell",),
    ),
)


def cases_for(backend: str) -> list[Case]:
    return [case for case in CASES if backend in case.only or not case.only]


def draw(case: Case) -> list[np.ndarray]:
    """Query, key, value and the output's cotangent."""
    batch, queries, keys, heads, key_heads, size = case.shape
    rng, sizes = np.random.default_rng(0), [(queries, heads), (keys, key_heads), (keys, key_heads)]
    return [rng.normal(size=(batch, *n, size)).astype(case.dtype) for n in [*sizes, sizes[0]]]


def prepare(case: Case, backend: str) -> Comparison:
    """Allows the errors that docs/accuracy.md does."""
    arrays = draw(case)
    decodes = explain(*arrays[:3], implementation=backend, **case.options).decodes
    step = _training_step(case, backend).lower(*arrays).compile()
    plain, exact = (reference.dense(arrays, case.options, dtype) for dtype in (case.dtype, np.float32))
    times, epsilon = 3 if "logits_soft_cap" in case.options else 2, float(jnp.finfo(case.dtype).eps)

    def share(actual: Array, plain: np.ndarray, truth: np.ndarray) -> float:
        allowed = times * np.abs(plain - truth).max() + epsilon * np.abs(truth).max()
        return float(np.abs(np.asarray(actual, np.float32) - truth).max() / allowed)

    def errors() -> dict[str, float]:
        return dict(zip(RESULTS, map(share, step(*arrays), plain, exact), strict=True))

    return Comparison(errors, " (forward pass on the decode kernel)" * decodes)


def _training_step(case: Case, backend: str) -> jax.stages.Wrapped:
    def step(query: Array, key: Array, value: Array, d_output: Array) -> tuple[Array, ...]:
        attend = lambda *inputs: dot_product_attention(*inputs, implementation=backend, **case.options)
        output, pull_back = jax.vjp(attend, query, key, value)
        return output, *pull_back(d_output)

    return jax.jit(step)
