"""The calls that test_compile_ampere.py compiles, and what it runs in a process for each architecture."""

import collections
import pathlib
import re
import tempfile
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp

import pallas_flash
from tests.backends.compiled.test_compile import FEATURES, LENGTH, array, inputs
from tests.support.absent_gpu import compile_for


class Training(NamedTuple):
    """A forward and a backward pass. `options` are static, except those under "traced" and "trained"."""

    arrays: list
    options: dict

    @property
    def arguments(self):
        return *self.arrays, self.options.get("trained", {}), self.options.get("traced", {})

    @property
    def static(self):
        return {name: value for name, value in self.options.items() if name not in ("trained", "traced")}

    @property
    def kernels(self):
        """Those that multiply."""
        if self.arrays[0].shape[1] <= 64:
            return ["short_forward", "short_backward"]
        operand = ["operand_gradient"] * ("bias" in self.options.get("trained", {}))
        return ["forward_mma", "backward_mma", *operand]

    def run(self, query, key, value, d_output, trained, traced):
        def attend(query, key, value, trained):
            return pallas_flash.dot_product_attention(query, key, value, **trained, **traced, **self.static)

        output, pull_back = jax.vjp(attend, query, key, value, trained)
        return output, pull_back(d_output)


class Decoding(NamedTuple):
    """New tokens for each of 8 sequences."""

    head_size: int
    paged: bool = False
    cache_dtype: type = jnp.bfloat16
    tokens: int = 1

    @property
    def kernels(self):
        return ("decode",) if self.tokens == 1 else ("paged_mma",)

    @property
    def arguments(self):
        stored = array(*((512, 64) if self.paged else (8, LENGTH)), 4, self.head_size, dtype=self.cache_dtype)
        table, lengths = array(8, LENGTH // 64, dtype=jnp.int32), array(8, dtype=jnp.int32)
        return *inputs(self.tokens, self.head_size)[:3], stored, stored, table, lengths

    def run(self, query, key, value, keys, values, table, lengths):
        if self.paged:
            cache = pallas_flash.PagedKVCache(
                key_pages=keys, value_pages=values, page_table=table, lengths=lengths
            )
        else:
            cache = pallas_flash.KVCache(keys=keys, values=values, lengths=lengths)
        return pallas_flash.cached_attention(query, key, value, cache)


class WideTraining(Training):
    kernels = ("forward_wide_mma", "backward_scores_mma", "backward_d_query_mma")


CAUSAL, HEAD_SIZES = {"is_causal": True}, (64, 128, 192, 256)
ROWS = {
    f"{size}{suffix}": Training(inputs(LENGTH, size), options)
    for size in HEAD_SIZES
    for suffix, options in (("", CAUSAL), ("-bias", CAUSAL | FEATURES["bias"]))
}
DECODING = {
    "decode-paged": Decoding(128, paged=True),
    "decode-64": Decoding(64),
    "decode-256": Decoding(256),
    "decode-fp8": Decoding(128, paged=True, cache_dtype=jnp.float8_e4m3fn),
    "paged-chunk": Decoding(128, paged=True, tokens=512),
    "paged-guesses-256-fp8": Decoding(256, paged=True, cache_dtype=jnp.float8_e4m3fn, tokens=16),
}
VARIANTS = {
    **{f"{size}-full": Training(inputs(LENGTH, size), {}) for size in HEAD_SIZES},
    **{
        f"{size}-ragged": Training(inputs(LENGTH + 1, size, dtype=jnp.float16), CAUSAL) for size in HEAD_SIZES
    },
    **{f"128-{name}": Training(inputs(LENGTH, 128), CAUSAL | FEATURES[name]) for name in FEATURES},
    # At a length of its own, because JAX 0.12 neither compiles nor dumps the same forward kernel twice.
    "128-deterministic": Training(inputs(LENGTH // 2, 128), CAUSAL | FEATURES["deterministic"]),
    "128-window": Training(inputs(LENGTH, 128), {"local_window_size": (1024, 0)}),
    "128-capped": Training(inputs(LENGTH, 128), CAUSAL | {"logits_soft_cap": 30.0}),
    "128-float32": Training(inputs(LENGTH, 128, dtype=jnp.float32), CAUSAL),
    "72": Training(inputs(LENGTH, 72), CAUSAL),
    "192-128": Training(inputs(LENGTH, 192, 128), CAUSAL),
    "32-256": Training(inputs(LENGTH, 32, 256), CAUSAL),
    "384": WideTraining(inputs(LENGTH, 384), CAUSAL),
    "384-bias": WideTraining(inputs(LENGTH, 384), FEATURES["bias"]),
    "one-tile": Training(inputs(128, 64), {}),
    "short-2": Training(inputs(2, 128), CAUSAL),
    "short-bias": Training(inputs(49, 128), {"trained": {"bias": array(1, 16, 49, 49)}}),
}
CALLS = ROWS | DECODING | VARIANTS


class Kernel(NamedTuple):
    spill_bytes: int
    shared_bytes: int
    ptx: str


def hide_gpus():
    """A GPU that is there would decide the architecture."""
    jax.config.update("jax_platforms", "cpu")


def compile_call(architecture, name):
    """Returns a call's kernels by name. Those of one name count as one, with the largest of each size."""
    call = CALLS[name]
    with tempfile.TemporaryDirectory() as folder, pallas_flash.use_implementation("ampere"):
        compile_for(architecture, call.run, *call.arguments, dump=folder)
        dumps = collections.defaultdict(str)
        for path in pathlib.Path(folder).iterdir():
            # Files are numbered, and JAX 0.12 may give those of one kernel different numbers.
            if match := re.fullmatch(r"flash_(\w+)_\d+\.(ptx|ptxas|resources\.txt)", path.name):
                dumps[match.groups()] += path.read_text()
    return {label: _read_kernel(dumps, label) for label, kind in list(dumps) if kind == "ptx"}


def _read_kernel(dumps, label):
    def largest(pattern, kind, **default):
        return max(map(int, re.findall(pattern, dumps[label, kind])), **default)

    scratch = largest(r"smem_scratch_bytes=(\d+)", "resources.txt")
    static = largest(r"(\d+) bytes smem", "ptxas", default=0)
    return Kernel(largest(r"(\d+) bytes spill stores", "ptxas"), scratch + static, dumps[label, "ptx"])


def compile_by_default(architecture):
    """Trains at two sizes with `implementation=None`. Returns the kernels' PTX, and the warnings shown."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        calls = (Training(inputs(256, size), CAUSAL) for size in (64, 128))
        ptx = "".join(compile_for(architecture, call.run, *call.arguments).ptx for call in calls)
    return ptx, [str(each.message) for each in caught if each.category is pallas_flash.FallbackWarning]
