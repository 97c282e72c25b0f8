"""Checks one call of `dot_product_attention`, with its gradients or its tangent."""

import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_flash.api.attention import dot_product_attention
from pallas_flash.api.explanation import explain
from pallas_flash.core.sparse.block_mask import BlockMask
from pallas_flash.tools import reference
from pallas_flash.tools.check.comparison import Comparison, share, share_in_fp8

type Results = dict[str, Any]


class Case(NamedTuple):
    name: str
    shape: tuple[int, int, int, int, int, int]  # B, T, S, N, K, H
    dtype: Any = jnp.bfloat16
    options: Mapping[str, Any] = MappingProxyType({})  # A `block_mask` is given as its table.
    only: tuple[str, ...] = ()  # The backends that it is for, unless it is for all.

    def draw(self) -> list[np.ndarray]:
        """Query, key, value and their tangents, of which the first is also the output's cotangent."""
        batch, queries, keys, heads, key_heads, size = self.shape
        rng, sizes = np.random.default_rng(0), [(queries, heads), (keys, key_heads), (keys, key_heads)]
        return [rng.normal(size=(batch, *n, size)).astype(self.dtype) for n in 2 * sizes]

    def program(self, backend: str) -> tuple[Callable[..., Results], list[np.ndarray]]:
        """The function to compile, and its arguments."""
        return functools.partial(self._run, backend), self.draw()

    def prepare(self, backend: str) -> Comparison:
        run, arrays = self.program(backend)
        step = jax.jit(run).lower(*arrays).compile()
        dtype = jnp.float16 if self.dtype == jnp.float32 else self.dtype  # The kernels round to its 10 bits.
        plain, exact = (self._expected(arrays, each) for each in (dtype, np.float32))

        def errors() -> dict[str, float]:
            found, times = step(*arrays), 3 if "logits_soft_cap" in self.options else 2
            if "quantization" in self.options:
                return {"output": share_in_fp8(found["output"], exact["output"])}
            return {name: share(found[name], plain[name], exact[name], dtype, times) for name in exact}

        return Comparison(errors, " (forward pass on the decode kernel)" * self._decodes(backend, arrays))

    def _decodes(self, backend: str, arrays: list[np.ndarray]) -> bool:
        is_plain = "block_mask" not in self.options
        return is_plain and explain(*arrays[:3], implementation=backend, **self.options).decodes

    def _run(self, backend: str, *arrays: Array) -> Results:
        options = {**self.options, "implementation": backend}
        if "block_mask" in options:
            options["block_mask"] = BlockMask.from_table(options["block_mask"], block_size=reference.BLOCK)
        inputs = *arrays[:3], *([jnp.asarray(options.pop("bias"))] if "bias" in options else [])
        attend = functools.partial(dot_product_attention, **options)
        if "quantization" in options:
            return {"output": attend(*inputs)}
        if "forward_mode" in options:
            return dict(zip(("output", "tangent"), jax.jvp(attend, inputs, arrays[3:]), strict=True))
        output, pull_back = jax.vjp(attend, *inputs)
        return dict(zip(reference.RESULTS, (output, *pull_back(arrays[3])), strict=False))

    def _expected(self, arrays: list[np.ndarray], dtype: Any) -> Results:
        dense = reference.Dense(arrays[:3], self.options, dtype)
        if "forward_mode" in self.options:
            return {"output": dense.output(), "tangent": dense.tangent(arrays[3:])}
        return dict(zip(reference.RESULTS, (dense.output(), *dense.gradients(arrays[3])), strict=False))
