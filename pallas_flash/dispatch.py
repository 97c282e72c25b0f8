"""From the device and the user's wishes to a backend."""

import contextlib
import warnings
from typing import Any, NamedTuple

import jax
import jax.extend.backend
from jax import Array

from pallas_flash.backends import Backend, ampere, blackwell, decode, hopper, xla
from pallas_flash.backends.mosaic import private
from pallas_flash.core.config import Config, Options, Target
from pallas_flash.core.problem import Problem, Result, Wanted

# The fused kernels, best first.
KERNELS: dict[str, Backend] = {
    "hopper": hopper.BACKEND,
    "blackwell": blackwell.BACKEND,
    "ampere": ampere.BACKEND,
}
BACKENDS: dict[str, Backend] = {**KERNELS, "xla": xla}
IMPLEMENTATIONS = ("pallas", *BACKENDS, "cudnn")

# Fields of `Config` that only some backends can switch on. The others refuse the call.
_HONOURED_BY = {"software_exp2": ("hopper", "blackwell"), "two_cta": ("blackwell",)}

# Kernels that have never run on hardware are no default.
_UNPROVEN = "its kernels have never run on this hardware, so they run only when named"

# A mesh names its devices but does not give their compute capability.
_CAPABILITY_BY_NAME = {"H100": (9, 0), "H200": (9, 0), "H800": (9, 0), "H20": (9, 0)}

_default_implementation = jax.make_user_context(None)


class FallbackWarning(UserWarning):
    """A call on a GPU runs on the portable backend, or on other kernels than those written for that GPU."""


def use_implementation(implementation: str | None) -> contextlib.AbstractContextManager[Any]:
    """Sets the implementation of every call inside the `with` block that does not name its own.

    The setting is part of `jax.jit`'s cache key, so a jitted function is traced again under a new one.
    """
    return _default_implementation(_checked(implementation))


def resolve_implementation(implementation: str | None) -> str | None:
    return _checked(implementation) or _default_implementation.value


def find_target(array: Array) -> Target:
    """The device being compiled for: that of the array's mesh, else of the current one, else the default."""
    default = jax.extend.backend.get_default_device()
    if isinstance(default, str):
        default = jax.devices(default)[0]
    meshes = jax.typeof(array).sharding.mesh, jax.sharding.get_abstract_mesh()
    device = next((mesh.abstract_device for mesh in meshes if mesh.abstract_device is not None), None)
    if device is not None and device.device_kind != default.device_kind:
        capability = next((c for name, c in _CAPABILITY_BY_NAME.items() if name in device.device_kind), None)
        return Target(device.platform, device.device_kind, capability, device.num_cores or 1)
    major, dot, minor = getattr(default, "compute_capability", "").partition(".")
    capability = (int(major), int(minor)) if dot else None
    return Target(default.platform, default.device_kind, capability, getattr(default, "core_count", 1))


class Choice(NamedTuple):
    name: str
    refused: dict[str, str]  # Why each backend that was tried first cannot run the call.
    is_default: bool = False  # Whether the user named no implementation.


def choose(implementation: str | None, problem: Problem, options: Options, wanted: Wanted = ()) -> Choice:
    """Only `None` may end at the portable backend; a named implementation runs or raises."""
    refused: dict[str, str] = {}
    for name in _candidates(implementation, problem, options, wanted):
        reason = BACKENDS[name].refusal(problem, options, wanted) or _config_refusal(name, options.config)
        if name == "blackwell" and reason is None:
            reason = blackwell.hand_over(problem, options) or (None if implementation == name else _UNPROVEN)
        if reason is None:
            return Choice(name, refused, implementation is None)
        refused[name] = reason
    raise ValueError(f"implementation={implementation!r} cannot run this call. {_reasons(refused)}")


def _candidates(implementation: str | None, problem: Problem, options: Options, wanted: Wanted) -> list[str]:
    if implementation is None or implementation == "pallas":
        # Other GPUs' users need not hear why those kernels are passed over.
        is_blackwell = blackwell.device_refusal(options.target) is None or private.is_interpreting()
        return [n for n in (KERNELS if implementation else BACKENDS) if n != "blackwell" or is_blackwell]
    if implementation == "blackwell" and blackwell.BACKEND.refusal(problem, options, wanted) is None:
        return ["blackwell", "ampere"]  # The second gets what the first hands over.
    return [implementation]


def configure(name: str, problem: Problem, options: Options) -> Config:
    """Completes the config, or raises ValueError if the backend cannot use it."""
    if reason := _config_refusal(name, options.config):
        raise ValueError(reason)
    return BACKENDS[name].configure(problem, options)


def decodes(name: str, problem: Problem, options: Options) -> bool:
    """Whether a backend leaves this call's forward pass to the decode kernel."""
    return name in KERNELS and decode.suits(problem, options.config)


def forward(name: str, problem: Problem, options: Options) -> Result:
    run = decode.forward if decodes(name, problem, options) else BACKENDS[name].forward
    return run(problem, options)


def warn_of_fallback(choice: Choice, target: Target) -> None:
    if choice.name == "xla" and choice.refused and (target.platform == "gpu" or private.is_interpreting()):
        message = (
            f"pallas_flash runs this call on its portable backend, which is slower. "
            f"{_reasons(choice.refused)} Pass implementation='xla' to choose that without this warning."
        )
    elif choice.is_default and choice.refused.get("blackwell") == _UNPROVEN:
        message = (
            f"pallas_flash runs its Ampere-style kernels on {target.name}. Those written for this GPU, "
            "implementation='blackwell', have never run on one. Test them with "
            "`python -m pallas_flash check`, or pass implementation='ampere' to go on without this warning."
        )
    else:
        return
    # Python shows a text once for each place that warns of it, and here the place is always the same.
    warnings.warn(message, FallbackWarning, stacklevel=1)


def _config_refusal(name: str, config: Config) -> str | None:
    for field, backends in _HONOURED_BY.items():
        if (value := getattr(config, field)) and name not in backends:
            return f"config.{field} is {value}, which needs {' or '.join(backends)}"
    return None


def _reasons(refused: dict[str, str]) -> str:
    return " ".join(f"{name}: {reason}." for name, reason in refused.items())


def _checked(implementation: str | None) -> str | None:
    if implementation is not None and (
        not isinstance(implementation, str) or implementation not in IMPLEMENTATIONS
    ):
        raise ValueError(f"implementation must be None or one of {IMPLEMENTATIONS}, got {implementation!r}")
    return implementation
