"""Imports a backend when a call first needs it, so that kernels which JAX has broken cost only themselves."""

import functools
import importlib
from types import ModuleType

import jax

from pallas_flash.backends import Backend, xla
from pallas_flash.backends.gpu.ptx import private
from pallas_flash.core.config import Config, Options
from pallas_flash.core.problem import Problem
from pallas_flash.dispatch import devices

KERNELS = tuple(devices.REFUSALS)  # The families of fused kernels, best first.
BACKENDS = (*KERNELS, "xla")

# Fields of `Config` that only some backends can switch on. The others refuse the call.
_HONOURED_BY = {"software_exp2": ("hopper", "blackwell"), "two_cta": ("blackwell",)}


@functools.cache
def refusal(name: str) -> str | None:
    """Why a family of kernels cannot be imported, or None if it can."""
    try:
        private.verify()
        backend(name)
        decode()
        paged()
        short()
        tangent()
    except Exception as error:  # Importing runs JAX's code, and ours against it, which may raise anything.
        return (
            f"its kernels cannot be imported under JAX {jax.__version__} ({type(error).__name__}: {error}), "
            "so upgrade pallas_flash or install an earlier JAX"
        )
    return None


def backend(name: str) -> Backend:
    return xla if name == "xla" else importlib.import_module(f"pallas_flash.backends.gpu.{name}").BACKEND


def packed_mask() -> ModuleType:
    """How all families run a `mask_mod` that they cannot fuse."""
    return importlib.import_module("pallas_flash.backends.gpu.common.user_functions.packed_mask")


def decode() -> ModuleType:
    """The kernel for few queries, which all families share."""
    return importlib.import_module("pallas_flash.backends.gpu.decode")


def paged() -> ModuleType:
    """The kernels for any number of queries over a cache."""
    return importlib.import_module("pallas_flash.backends.gpu.paged")


def short() -> ModuleType:
    """The kernels for few queries and few keys, which all families share."""
    return importlib.import_module("pallas_flash.backends.gpu.short")


def tangent() -> ModuleType:
    """The kernels for forward mode, which all families share."""
    return importlib.import_module("pallas_flash.backends.gpu.tangent")


def configure(name: str, problem: Problem, options: Options) -> Config:
    """Completes the config, or raises ValueError if the backend cannot use it."""
    if reason := config_refusal(name, options.config):
        raise ValueError(reason)
    return backend(name).configure(problem, options)


def config_refusal(name: str, config: Config) -> str | None:
    for field, backends in _HONOURED_BY.items():
        if (value := getattr(config, field)) and name not in backends:
            return f"config.{field} is {value}, which needs {' or '.join(backends)}"
    return None
