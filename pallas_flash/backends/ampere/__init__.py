"""Fused kernels for every NVIDIA GPU since Ampere (A100, A10, L4, GeForce RTX 30 and later)."""

from pallas_flash.backends.ampere.backward import backward as run_backward
from pallas_flash.backends.ampere.configs import choose_tiles
from pallas_flash.backends.ampere.forward import forward as run_forward
from pallas_flash.backends.ampere.operand_gradient import operand_gradient
from pallas_flash.backends.mosaic.fused import FusedBackend
from pallas_flash.core.config import Target


def device_refusal(target: Target) -> str | None:
    if target.compute_capability is not None and target.compute_capability >= (8, 0):
        return None
    return needs_capability("8.0 or more", target)


def needs_capability(capability: str, target: Target) -> str:
    reason = f"it needs a GPU of compute capability {capability}, and the device is {target.name}"
    # A name would not do. Mosaic GPU lowers for the default device, or else for Hopper, and LLVM aborts the
    # process when it meets Hopper's instructions in a kernel for an earlier GPU.
    if target.platform == "gpu" and target.compute_capability is None:
        return f"{reason}, whose capability is known only inside `with jax.default_device(device)`"
    return reason


BACKEND = FusedBackend(device_refusal, choose_tiles, run_forward, run_backward, operand_gradient)
