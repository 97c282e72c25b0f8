"""What runs in `check`'s workers. One describes the machine, or checks one case on one backend."""

import functools
import os
import subprocess
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_flash.api.explanation import explain
from pallas_flash.dispatch import devices, loading
from pallas_flash.dispatch.target import target_of
from pallas_flash.dispatch.tuning import file
from pallas_flash.tools.check import cases, modules
from pallas_flash.tools.check.comparison import Comparison

_TYPICAL = (jax.ShapeDtypeStruct((1, 1024, 8, 128), jnp.bfloat16),) * 3
_LONGEST_ERROR = 600
_MOST_WORKERS = 8
_MIB_FOR_A_WORKER = 2048  # Of a GPU's memory: a CUDA context, and the largest case.


type Verdict = dict[str, Any]  # Whether it "passed", and the "detail" for the report.


class Job:
    """One case of a backend or of "flax", compiled at once and judged by `run`. Without one, the machine."""

    def __init__(self, backend: str | None = None, name: str = "") -> None:
        self.run: Callable[[], dict[str, Any]] = describe_machine
        if backend == "flax":
            self.run = prepare(modules.prepare, name)
        elif backend is not None:
            [case] = (case for case in cases.CASES if case.name == name)
            self.run = prepare(case.prepare, backend)


def describe_machine() -> dict[str, Any]:
    device = jax.devices()[0]
    fields = {"device": f"{jax.device_count()} x {device.device_kind}"}
    if device.platform == "gpu":
        fields["device"] += f", compute capability {getattr(device, 'compute_capability', 'unknown')}"
        [version, *_] = _ask_driver("driver_version") or ["unknown"]
        fields["driver"] = f"{version}, {' '.join(device.client.platform_version.split())}"
    with warnings.catch_warnings(record=True, action="always") as caught:
        fields["default"] = str(explain(*_TYPICAL)).replace("\n", "\n" + " " * 8)
    if flaws := [text for x in caught if file.VARIABLE in (text := str(x.message))]:
        fields["tuning"] = " ".join(flaws)
    broken = {name: reason for name in loading.KERNELS if (reason := loading.refusal(name))}
    fields |= broken
    target = target_of(device)
    suited = [name for name, refusal in devices.REFUSALS.items() if refusal(target) is None]
    return {
        "fields": fields,
        "rounds": _rounds(),
        "workers": _room_for_workers(device.platform),
        "broken": [name for name in suited if name in broken],
        "blackwell": target.name if "blackwell" in suited else None,
    }


def prepare(compile_case: Callable[..., Comparison], *arguments: Any) -> Callable[[], Verdict]:
    """Compiles now, and gives the function that runs and judges. Any exception in either is a finding."""
    try:
        return functools.partial(_judge, compile_case(*arguments))
    except Exception as error:
        return functools.partial(_failure, error)


def _judge(comparison: Comparison) -> Verdict:
    try:
        errors = comparison.errors()
    except Exception as error:
        return _failure(error)
    shares = ", ".join(f"{name} {share:.0%}" for name, share in errors.items())
    passed = all(share <= 1 for share in errors.values())
    return {"passed": passed, "detail": f"{shares} of the allowed error{comparison.note}"}


def _failure(error: Exception) -> Verdict:
    return {"passed": False, "detail": f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]}


def _rounds() -> list[dict[str, list[str]]]:
    """Kernels that have never run on hardware come last and alone, in case a hang leaves the GPU unusable."""
    backends = filter(_is_supported, loading.BACKENDS)
    proven = {name: [case.name for case in cases.cases_for(name)] for name in backends}
    unproven = {"blackwell": proven.pop("blackwell")} if "blackwell" in proven else {}
    return [proven | {"flax": list(modules.LAYERS)}, unproven]


def _is_supported(backend: str) -> bool:
    try:
        return explain(*_TYPICAL, implementation=backend).implementation == backend
    except ValueError:
        return False


def _room_for_workers(platform: str) -> int:
    """A TPU admits one process at a time, and so does a GPU in an exclusive compute mode."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if platform == "cpu":
        return min(cores, _MOST_WORKERS)
    if platform != "gpu" or set(_ask_driver("compute_mode")) != {"Default"}:
        return 1
    free = min((int(mib) for mib in _ask_driver("memory.free") if mib.isdigit()), default=0)
    return max(1, min(cores, _MOST_WORKERS, free // _MIB_FOR_A_WORKER))


def _ask_driver(field: str) -> list[str]:
    """The value for each GPU, or nothing if `nvidia-smi` cannot tell."""
    query = "nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
