"""Fused kernels for Hopper GPUs (H100, H200)."""

from pallas_flash.backends.gpu.common.fused import FusedBackend
from pallas_flash.backends.gpu.hopper.backward.kernel import backward as run_backward
from pallas_flash.backends.gpu.hopper.configs import choose_tiles
from pallas_flash.backends.gpu.hopper.forward import forward as run_forward
from pallas_flash.backends.gpu.hopper.fp8.forward import forward as run_fp8_forward
from pallas_flash.backends.gpu.hopper.operand_gradient import operand_gradient

BACKEND = FusedBackend(
    choose_tiles, run_forward, run_backward, operand_gradient, run_fp8_forward, reads_pages=True
)
