"""Fused kernels for data-centre Blackwell GPUs (B200, B300). They have never run on one."""

import dataclasses

import jax.numpy as jnp

from pallas_flash.backends.gpu.ampere.operand_gradient import operand_gradient
from pallas_flash.backends.gpu.blackwell.backward import backward as run_backward
from pallas_flash.backends.gpu.blackwell.configs import LARGEST_HEAD, choose_tiles
from pallas_flash.backends.gpu.blackwell.forward import forward as run_forward
from pallas_flash.backends.gpu.blackwell.tiles import BackwardTiles, ForwardTiles
from pallas_flash.backends.gpu.common.fused import FusedBackend
from pallas_flash.backends.gpu.common.limits import WIDEST_HEAD
from pallas_flash.core.config import Config, Options
from pallas_flash.core.problem import Problem


class _Backend(FusedBackend[ForwardTiles, BackwardTiles]):
    def configure(self, problem: Problem, options: Options) -> Config:
        forward, backward = choose_tiles(problem, options)
        config = super().configure(problem, options)
        return dataclasses.replace(config, software_exp2=forward.software_exp2, two_cta=backward.two_cta)

    def wide_refusal(self, problem: Problem, options: Options) -> None:
        """That is for the backend to which it hands such calls."""

    def hand_over(self, problem: Problem, options: Options) -> str | None:
        """Why this backend leaves a call that it accepts to the Ampere-style kernels."""
        if (head_size := max(problem.head_sizes)) > LARGEST_HEAD:
            return f"it hands head sizes above {LARGEST_HEAD} to ampere, and the head size is {head_size}"
        if problem.query.dtype == jnp.float32:
            return "it hands float32 to ampere"
        if problem.rules.precise:
            return "it hands precise_backward to ampere"
        return "it hands deterministic_backward to ampere" if options.deterministic else None


BACKEND = _Backend(choose_tiles, run_forward, run_backward, operand_gradient, largest_head=WIDEST_HEAD)
