"""The calls that are checked. Between them they launch every kernel."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_flash.core.config import Config
from pallas_flash.core.numerics.fp8 import FP8
from pallas_flash.dispatch.loading import KERNELS
from pallas_flash.tools.check.serving import Step
from pallas_flash.tools.check.training import Case


def _neighbourhood(b: Any, h: Any, i: Any, j: Any) -> Any:
    return (abs(i // 24 - j // 24) <= 4) & (abs(i % 24 - j % 24) <= 4)


_CAUSAL, _OWN_KERNELS = {"is_causal": True}, ("hopper", "ampere")
_LENGTHS = {"query_seq_lengths": np.array([300, 131]), "key_value_seq_lengths": np.array([77, 300])}
_FEATURES = {
    "segment_ids": np.arange(384, dtype=np.int32)[None] // 150,
    "bias": np.sin(np.arange(384 * 384, dtype=np.float32)).reshape(1, 1, 384, 384),
    "logits_soft_cap": 5.0,
}
_SPARSE = {"mask_mod": _neighbourhood, "block_mask": np.tri(5, dtype=bool)}
_CAREFUL = {"deterministic_backward": True, "precise_backward": True}
# The likelier a case is to hang, the later it comes: those after a hang are not run.
CASES: tuple[Case | Step, ...] = (
    Case("bfloat16, head size 128", (1, 256, 768, 1, 1, 128)),
    Case("float16, causal, grouped heads", (1, 515, 515, 2, 1, 64), jnp.float16, _CAUSAL),
    Case("window and lengths", (2, 300, 300, 1, 1, 80), options={"local_window_size": (90, 20), **_LENGTHS}),
    Case("segments, a trained bias and soft cap", (1, 384, 384, 1, 1, 128), options=_FEATURES),
    Case("a neighbourhood and chosen blocks", (1, 576, 576, 1, 1, 64), options=_SPARSE, only=KERNELS),
    Case("float32, deterministic and precise", (1, 300, 300, 2, 1, 64), jnp.float32, _CAREFUL, _OWN_KERNELS),
    Case("forward mode", (1, 300, 300, 2, 1, 64), options={"forward_mode": True, **_CAUSAL}, only=KERNELS),
    Case("FP8", (1, 300, 300, 2, 1, 128), options={"quantization": FP8()}, only=("hopper",)),
    Case("one query", (2, 1, 700, 4, 1, 128), only=KERNELS),
    Case("short sequences", (9, 21, 30, 3, 3, 32), options=_CAUSAL, only=KERNELS),
    Case("keys in parts", (1, 70, 4000, 1, 1, 64), only=KERNELS),
    Case("queries in parts", (1, 4000, 77, 1, 1, 64), only=KERNELS),
    Case("head size 256", (1, 300, 300, 2, 1, 256), options=_CAUSAL, only=_OWN_KERNELS),
    Case("head size 384", (1, 300, 300, 2, 1, 384), options=_CAUSAL, only=_OWN_KERNELS),
    Step("a prompt and decodes, packed", (700, 150, 33), (1, 140, 1), (4, 2)),
    Step("decoding from FP8 pages", (700, 45), (1, 1), (4, 1), cache_dtype=jnp.float8_e4m3fn, only=KERNELS),
    Step("a chunk over FP8 pages", (400,), (256,), (8, 1), cache_dtype=jnp.float8_e4m3fn, only=KERNELS),
    Step("a chunk over pages", (400, 290), (200, 200), (2, 1), only=("hopper",)),
    Step("latent heads", (300, 77), (2, 2), (16, 1), 384, latent_size=320, only=_OWN_KERNELS),
    Case("more tiles than multiprocessors", (8, 512, 384, 24, 24, 64), only=KERNELS),
    Case("long heads on all multiprocessors", (1, 1024, 1024, 40, 40, 128), only=("hopper",)),
    Case(
        "two-CTA backward",
        (1, 520, 520, 2, 1, 128),
        options={"config": Config(two_cta=True), **_CAUSAL},
        only=("blackwell",),
    ),
)


def cases_for(backend: str) -> list[Case | Step]:
    return [case for case in CASES if backend in case.only or not case.only]
