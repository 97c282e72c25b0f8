"""`ragged_paged_attention` on every backend."""

import jax.numpy as jnp
import pytest

from tests.cache.test_cache import FEATURES, FUNCTIONS, over
from tests.support import ragged
from tests.support.backends import Place, hardware_only, quick, runs_on
from tests.support.caches import FP8
from tests.support.ragged import Batch

RESIDUAL = {"return_residual": True}
LATENT = {"K": 1, "H": 576, "Hv": 512, "layout": "latent", "page_size": 64}

INTERPRETED = [
    Batch("mixed", (150, 0, 37), (1, 70, 0), N=2, K=1, options=RESIDUAL),
    Batch(
        "split-features",
        (700, 0),
        (2, 1),
        N=14,
        H=80,
        layout="pair",
        options=FEATURES | RESIDUAL | {"local_window_size": (600, 0)},
    ),
    Batch("fp8-tree-flat", (140, 3), (40, 1), K=1, cache_dtype=FP8, is_flat=True, tree=35, page_size=5),
    Batch("small-latent", (20, 70), (1, 5), K=1, H=96, Hv=64, layout="latent", appends=False),
]
INTERPRETED_LATENT = [
    Batch("latent", (530, 0), (1, 3), N=24, **LATENT, options=RESIDUAL),
    Batch("latent-fp8", (70,), (2,), K=1, H=288, Hv=208, layout="latent", cache_dtype=FP8),
]
BATCHES = [
    Batch("functions", H=192, Hv=128, layout="pair", page_size=48, dtype=jnp.float16, options=FUNCTIONS),
    Batch(
        "not-causal", N=3, K=3, H=24, page_size=1, options={"is_causal": False, "local_window_size": (20, 2)}
    ),
]
ON_HARDWARE = [
    Batch("engine", (900, *range(0, 2800, 40), 0), (300, *[1] * 66, 2, 0, 17, 1, 515), N=8, H=128),
    Batch(
        "fp8-long",
        (5000, 0, 300, 77),
        (33, 260, 1, 1),
        N=8,
        H=128,
        cache_dtype=FP8,
        tree=32,
        options=RESIDUAL,
    ),
    Batch("head-256", (1500, 0, 10), (9, 200, 1), H=256, page_size=256, cache_dtype=FP8, dtype=jnp.float16),
]
LATENT_ON_HARDWARE = [
    Batch("latent-128-heads", (*range(0, 1400, 20),), (1,) * 69 + (4,), N=128, **LATENT),
    Batch("latent-16-heads-fp8", (4000, 63, 0), (1, 4, 70), N=16, **LATENT, cache_dtype=FP8, tree=4),
]


def skip_unless_wide(backend):
    if backend.name not in ("hopper", "xla"):
        pytest.skip("only Hopper has a kernel for wide latent heads")


@quick(xla=["mixed", "split-features", "fp8-tree-flat", "small-latent", "not-causal"])
@over(INTERPRETED + BATCHES)
def test_batch(step, backend):
    ragged.check(step, backend)


@quick(hopper=["fp8-tree-flat"], ampere=["mixed"])
@runs_on(Place.INTERPRETER)
@over(INTERPRETED)
def test_batch_interpreted(step, backend):
    if backend.name == "blackwell":
        pytest.skip("it runs the Ampere kernel")
    ragged.check(step, backend)


@hardware_only
@over(ON_HARDWARE)
def test_batch_on_hardware(step, backend):
    ragged.check(step, backend)


@quick(hopper=["latent-fp8"], xla=["latent-fp8"])
@runs_on(*Place)
@over(INTERPRETED_LATENT)
def test_wide_latent_heads(step, backend):
    skip_unless_wide(backend)
    ragged.check(step, backend)


@hardware_only
@over(LATENT_ON_HARDWARE)
def test_wide_latent_heads_on_hardware(step, backend):
    skip_unless_wide(backend)
    ragged.check(step, backend)
