"""Measures errors on normal inputs, of which 0.1% have an added normal of deviation 10. Lives in a worker."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_flash
from benchmarks.peers import jax_bench
from pallas_flash import FP8

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class Bench(jax_bench.Bench):
    def measure(self) -> dict[str, list[float]]:
        """For each contender, the output's RMSE and then, for some, the relative error of each gradient."""
        rng, shape = np.random.default_rng(0), (self._case.length, self._case.heads, self._case.head_dim)
        inputs = [_with_outliers(rng, shape) for _ in range(3)]
        d_output = rng.normal(size=shape).astype(np.float16)
        with jax.enable_x64():
            exact = _results(_by_head(_dense), *(x.astype(np.float64) for x in (*inputs, d_output)))
        implementation = "pallas" if jax.default_backend() == "gpu" else "xla"
        ours = functools.partial(
            functools.partial, pallas_flash.dot_product_attention, implementation=implementation
        )
        contenders = {
            "plain float16": (_by_head(_dense), None),
            "pallas_flash, float16": (ours(), d_output),
            "plain FP8, a scale for each tensor": (_per_tensor_fp8, None),
            "pallas_flash, FP8()": (ours(quantization=FP8()), None),
            "  in training": (ours(quantization=FP8()), d_output),
            "  without block scales": (ours(quantization=FP8(block_scales=False)), None),
            "  without rotation": (ours(quantization=FP8(rotate=False)), None),
        }
        return {
            name: _errors(_results(attend, *inputs, d), exact) for name, (attend, d) in contenders.items()
        }


def _with_outliers(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    outliers = 10 * rng.standard_normal(shape, np.float32) * (rng.random(shape, np.float32) < 1e-3)
    return (rng.standard_normal(shape, np.float32) + outliers).astype(np.float16)


def _results(attend: Attend, query: Any, key: Any, value: Any, d_output: Any) -> list[np.ndarray]:
    def run(query: Any, key: Any, value: Any, d_output: Any) -> list[jax.Array]:
        if d_output is None:
            return [attend(query, key, value)]
        output, pull_back = jax.vjp(attend, query, key, value)
        return [output, *pull_back(d_output)]

    options = {"xla_allow_excess_precision": False, "xla_gpu_autotune_level": 0}
    return [
        np.asarray(x, np.float64) for x in jax.jit(run, compiler_options=options)(query, key, value, d_output)
    ]


def _errors(results: list[np.ndarray], exact: list[np.ndarray]) -> list[float]:
    gradients = [
        np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in zip(results[1:], exact[1:], strict=False)
    ]
    return list(map(float, [np.sqrt(np.mean((results[0] - exact[0]) ** 2)), *gradients]))


def _by_head(attend: Attend) -> Attend:
    def run(*inputs: jax.Array) -> jax.Array:
        return jax.lax.map(
            lambda head: jax.checkpoint(attend)(*head), [x.swapaxes(0, 1) for x in inputs]
        ).swapaxes(0, 1)

    return run


def _dense(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """Keeps scores and weights in the dtype of the inputs."""
    return jax.nn.softmax(query @ key.T * query.shape[-1] ** -0.5) @ value


def _per_tensor_fp8(*inputs: jax.Array) -> jax.Array:
    """The paper's baseline: sums in float32, and the softmax in float16."""

    def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        scores = jnp.dot(query, key.T, precision="highest") * query.shape[-1] ** -0.5
        return jnp.dot(_rounded(jax.nn.softmax(scores.astype(jnp.float16))), value, precision="highest")

    return _by_head(attend)(*map(_rounded, inputs))


def _rounded(x: jax.Array) -> jax.Array:
    scale = jnp.abs(x).max().astype(jnp.float32) / 448
    return jnp.clip(x / scale, -448, 448).astype(jnp.float8_e4m3fn).astype(jnp.float32) * scale
