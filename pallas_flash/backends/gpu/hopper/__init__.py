"""Fused kernels for Hopper GPUs (H100, H200)."""

from jax import Array

from pallas_flash.backends.gpu.common.fused import FusedBackend
from pallas_flash.backends.gpu.common.inputs import Descales
from pallas_flash.backends.gpu.common.limits import WIDEST_HEAD, is_wide
from pallas_flash.backends.gpu.common.passes.backward_pass import Given
from pallas_flash.backends.gpu.common.two_pass import backward as two_pass
from pallas_flash.backends.gpu.hopper.backward.kernel import backward as one_pass
from pallas_flash.backends.gpu.hopper.configs import choose_tiles
from pallas_flash.backends.gpu.hopper.forward import forward as usual_forward
from pallas_flash.backends.gpu.hopper.fp8.forward import forward as run_fp8_forward
from pallas_flash.backends.gpu.hopper.operand_gradient import operand_gradient
from pallas_flash.backends.gpu.hopper.tiles import CACHE_BYTES, BackwardTiles, ForwardTiles
from pallas_flash.backends.gpu.hopper.wide import keys, matmul, scores
from pallas_flash.backends.gpu.hopper.wide.forward import forward as wide_forward
from pallas_flash.core.config import Target
from pallas_flash.core.problem import Problem, Result


def _forward(problem: Problem, descales: Descales | None, tiles: ForwardTiles, target: Target) -> Result:
    return (wide_forward if is_wide(problem) else usual_forward)(problem, descales, tiles, target)


def _backward(
    given: Given, tiles: BackwardTiles, target: Target, deterministic: bool
) -> tuple[Array, Array, Array]:
    if not tiles.two_pass:
        return one_pass(given, tiles, target, deterministic)
    first_pass = scores.run if is_wide(given.problem) else keys.run
    return two_pass.backward(first_pass, matmul.run, given, tiles, target, CACHE_BYTES)


BACKEND = FusedBackend(
    choose_tiles,
    _forward,
    _backward,
    operand_gradient,
    run_fp8_forward,
    reads_pages=True,
    largest_head=WIDEST_HEAD,
)
