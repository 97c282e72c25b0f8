"""`explain` says which kernel the shapes choose."""

import jax
import jax.numpy as jnp
import pytest

import pallas_flash
from tests.backends.compiled import test_compile
from tests.backends.compiled.test_compile import array
from tests.support.absent_gpu import absent_gpus

pytestmark = test_compile.pytestmark

SHORT = [f"{name} pass on the kernel for short sequences" for name in ("forward", "backward")]
RELAY = "backward pass with dQ rounded in the kernel"
RECYCLER = "backward pass with dQ rounded by spare warps"


def explain(architecture, batch, queries, keys, **options):
    with jax.default_device(absent_gpus(architecture)[0]):
        query, key = array(batch, queries, 8, 64), array(batch, keys, 8, 64)
        return pallas_flash.explain(query, key, key, **options)


@pytest.mark.parametrize(
    ("architecture", "sizes", "options", "expected"),
    [
        ("sm_90", (64, 49, 49), {}, SHORT),
        ("sm_86", (64, 2, 64), {}, SHORT),
        ("sm_90", (64, 49, 49), {"config": pallas_flash.Config(block_kv=64)}, SHORT[1:]),
        ("sm_90", (64, 197, 197), {}, [RELAY]),
        ("sm_90", (1, 1024, 1024), {}, []),
        ("sm_90", (4, 1024, 1024), {"is_causal": True}, [RELAY]),
        ("sm_90", (1, 1024, 1024), {"local_window_size": 64}, [RELAY]),
        ("sm_90", (64, 8192, 8192), {}, [RECYCLER]),
        ("sm_90", (1, 2048, 2048), {}, []),
        ("sm_90", (64, 8192, 8192), {"mask_mod": lambda b, h, i, j: j <= i}, []),
        ("sm_90", (1, 65536, 65536), {"local_window_size": 64}, [RELAY]),
        ("sm_90", (1, 65536, 65536), {"local_window_size": 64, "query_offset": 5}, []),
        ("sm_90", (4, 64, 65536), {}, ["forward pass with its keys split into 4 parts"]),
        ("sm_80", (1, 64, 65536), {}, ["forward pass with its keys split into 27 parts"]),
        (
            "sm_90",
            (8, 2048, 2048),
            {"bias": array(1, 8, 2048, 2048)},
            [f"{name} pass with its bias in shared memory" for name in ("forward", "backward")],
        ),
        ("sm_90", (8, 2048, 2048), {"bias": array(1, 8, 2048, 2048, dtype=jnp.float32)}, []),
    ],
)
def test_remarks(architecture, sizes, options, expected):
    lines = str(explain(architecture, *sizes, **options)).splitlines()
    assert [line.strip() for line in lines if " pass " in line] == expected


def test_a_single_key_is_left_to_xla_unless_kernels_are_named():
    default = explain("sm_90", 64, 3, 1)
    assert (default.implementation, default.refused) == ("xla", {})
    assert explain("sm_90", 64, 3, 1, implementation="pallas").implementation == "hopper"


@pytest.mark.parametrize(
    ("architecture", "options", "expected"),
    [
        ("sm_90", {}, "on the tangent kernel"),
        ("sm_86", {}, "on the tangent kernel"),
        ("sm_90", {"quantization": pallas_flash.FP8()}, "in plain JAX: its kernels take no FP8"),
    ],
)
def test_forward_mode(architecture, options, expected):
    assert f"forward mode {expected}" in str(explain(architecture, 1, 256, 256, forward_mode=True, **options))
