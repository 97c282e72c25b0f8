"""Compiles functions through ptxas for a GPU that this machine does not have."""

import contextlib
import itertools
import os
import pathlib
import re
import tempfile
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.experimental.pallas import mosaic_gpu as plgpu

_COMPILATIONS = itertools.count()


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_kilobytes: int  # For one block.


CARDS = {
    "sm_75": Card("Tesla T4", (7, 5), 40, 64),
    "sm_80": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163),
    "sm_86": Card("NVIDIA A10", (8, 6), 72, 99),
    "sm_89": Card("NVIDIA L4", (8, 9), 58, 99),
    "sm_90": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 227),
    "sm_100": Card("NVIDIA B200", (10, 0), 148, 227),
    "sm_103": Card("NVIDIA B300 SXM6 AC", (10, 3), 148, 227),
    "sm_120": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 99),
}


def absent_gpus(architecture, count=1):
    card = CARDS[architecture]
    major, minor = card.capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    description = {
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "threads_per_core_limit": 2048,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": card.shared_kilobytes * 1024,
        "shared_memory_per_core": (card.shared_kilobytes + 1) * 1024,
        "core_count": card.multiprocessors,
        "fpus_per_core": 128,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "memory_bandwidth": 3 * 10**12,
        "l2_cache_size": 50 * 2**20,
        "clock_rate_ghz": 1.75,
        "device_memory_size": 80 * 2**30,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {extension} }}",
    }
    fields = " ".join(f"{name}: {value}" for name, value in description.items())
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "{card.name}"'
    return topologies.get_topology_desc(
        "absent", "cuda", target_config=config, topology=f"1x1x{count}"
    ).devices


def absent_h100s(count=1):
    return absent_gpus("sm_90", count)


class Report(NamedTuple):
    compiled: jax.stages.Compiled
    spill_bytes: dict  # By kernel.
    serialized: bool  # Whether ptxas made any wgmma synchronous.
    ptx: str


@contextlib.contextmanager
def fresh_kernels():
    """Gives kernels new names. JAX 0.12 reports nothing on one that the process has compiled before."""
    kernel, prefix = plgpu.kernel, f"n{next(_COMPILATIONS)}_"
    jax.clear_caches()
    with mock.patch.object(
        plgpu, "kernel", lambda *a, kernel_name, **k: kernel(*a, kernel_name=prefix + kernel_name, **k)
    ):
        yield


def compile_for_h100(function, *arguments, dump=None):
    with fresh_kernels():
        return compile_for("sm_90", function, *arguments, dump=dump)


def lower_for(architecture, function, *arguments):
    [device] = absent_gpus(architecture)
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), ("device",)), jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    # Mosaic GPU lowers for the default device and, if that is no GPU, for Hopper.
    with jax.default_device(device) if architecture != "sm_90" else contextlib.nullcontext():
        return jax.jit(function).lower(*shapes)


def compile_for(architecture, function, *arguments, dump=None):
    """`arguments` need only shapes and dtypes. `dump` names a folder in which to keep the compiler's output.

    One process can compile for one architecture: the CUDA plugin assembles every kernel for the first it saw.
    """
    with contextlib.nullcontext(dump) if dump else tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
            compiled = lower_for(architecture, function, *arguments).compile()
        log, ptx = (
            "".join(path.read_text() for path in pathlib.Path(folder).glob(f"*.{kind}"))
            for kind in ("ptxas", "ptx")
        )
    spills = re.findall(r"Function properties for (\w+)\s.*? (\d+) bytes spill stores", log, re.DOTALL)
    return Report(compiled, {name: int(size) for name, size in spills}, "serialized" in log, ptx)
