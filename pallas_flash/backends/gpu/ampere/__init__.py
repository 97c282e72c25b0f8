"""Fused kernels for every NVIDIA GPU since Ampere (A100, A10, L4, GeForce RTX 30 and later)."""

from jax import Array

from pallas_flash.backends.gpu.ampere.backward import backward as one_pass
from pallas_flash.backends.gpu.ampere.configs import choose_tiles
from pallas_flash.backends.gpu.ampere.forward import forward as usual_forward
from pallas_flash.backends.gpu.ampere.operand_gradient import operand_gradient
from pallas_flash.backends.gpu.ampere.tiles import BackwardTiles, ForwardTiles
from pallas_flash.backends.gpu.ampere.wide import matmul, scores
from pallas_flash.backends.gpu.ampere.wide.forward import forward as wide_forward
from pallas_flash.backends.gpu.common.fused import FusedBackend
from pallas_flash.backends.gpu.common.inputs import Descales
from pallas_flash.backends.gpu.common.limits import WIDEST_HEAD, is_wide
from pallas_flash.backends.gpu.common.passes.backward_pass import Given
from pallas_flash.backends.gpu.common.two_pass import backward as two_pass
from pallas_flash.core.config import Target
from pallas_flash.core.problem import Problem, Result


def _forward(problem: Problem, descales: Descales | None, tiles: ForwardTiles, target: Target) -> Result:
    return (wide_forward if is_wide(problem) else usual_forward)(problem, descales, tiles, target)


def _backward(
    given: Given, tiles: BackwardTiles, target: Target, deterministic: bool
) -> tuple[Array, Array, Array]:
    if tiles.two_pass:
        return two_pass.backward(scores.run, matmul.run, given, tiles, target, tiles.cache_bytes)
    return one_pass(given, tiles, target, deterministic)


BACKEND = FusedBackend(choose_tiles, _forward, _backward, operand_gradient, largest_head=WIDEST_HEAD)
