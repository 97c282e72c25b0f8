"""Makes a backend of one architecture's kernels: the calls that they refuse, and the steps around them."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.gpu.common import inputs
from pallas_flash.backends.gpu.common.float32 import slopes
from pallas_flash.backends.gpu.common.limits import Tiles, is_wide
from pallas_flash.backends.gpu.common.passes import windows
from pallas_flash.backends.gpu.common.passes.backward_pass import Given
from pallas_flash.backends.gpu.common.two_pass.chunks import Division
from pallas_flash.backends.gpu.common.user_functions import captures, functions, packed_mask
from pallas_flash.backends.gpu.ptx import private
from pallas_flash.core.config import LARGEST_HEAD, Config, Options, Target
from pallas_flash.core.features.functions import functions_in
from pallas_flash.core.numerics import gradient
from pallas_flash.core.problem import Cotangents, Gradients, Problem, Result, Wanted

# For the fields of tiles that `explain` mentions: their usual value, and the words for any other.
_REMARKS = {
    "parts": (1, "with its keys split into {} parts"),
    "relay": (False, "with dQ rounded in the kernel"),
    "recycles": (False, "with dQ rounded by spare warps"),
    "two_pass": (False, "with dS passed on through a workspace"),
    "stages_operand": (False, "with its bias in shared memory"),
}


@dataclasses.dataclass(frozen=True)
class FusedBackend[Forward: Tiles, Backward: Tiles]:
    choose_tiles: Callable[[Problem, Options], tuple[Forward, Backward]]
    run_forward: Callable[[Problem, inputs.Descales | None, Forward, Target], Result]
    run_backward: Callable[[Given, Backward, Target, bool], tuple[Array, Array, Array]]
    operand_gradient: Callable[[Given, int, Target], Array]
    run_fp8_forward: Callable[[Problem, Forward, Target], Result] | None = None
    reads_pages: bool = False  # Whether `forward` takes a `PagedProblem` too.
    largest_head: int = LARGEST_HEAD

    def refusal(self, problem: Problem, options: Options, wanted: Wanted) -> str | None:
        dtype, head_size = problem.output_dtype, max(problem.head_sizes)
        if problem.rules.quantization is not None and self.run_fp8_forward is None:
            return "it has no FP8 kernel, which quantization asks for"
        if dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
            return f"it takes bfloat16, float16 and float32, and query is {dtype}"
        if dtype == jnp.float32 and problem.precision not in (None, lax.Precision.HIGH):
            return f"it multiplies float32 with 10 bits of mantissa, and precision is {problem.precision}"
        if head_size > self.largest_head:
            return f"it takes head sizes up to {self.largest_head}, and the head size is {head_size}"
        reasons = [functions.refusal(function) for function in functions_in(problem.rules.features)]
        reasons += [packed_mask.refusal(mask, problem.score_shape) for mask in problem.rules.masks]
        reason = next(filter(None, reasons), None) or captures.gradient_refusal(problem.rules, wanted)
        return reason or self.wide_refusal(problem, options)

    def wide_refusal(self, problem: Problem, options: Options) -> str | None:
        """A wide call that the kernels have no tiles for goes on to the portable backend, which takes any."""
        try:
            if is_wide(problem):
                self.choose_tiles(problem, options)
        except ValueError as error:
            return str(error)
        return None

    def configure(self, problem: Problem, options: Options) -> Config:
        forward, backward = self.choose_tiles(problem, options)
        return dataclasses.replace(
            options.config,
            block_q=forward.block_q,
            block_kv=forward.block_kv,
            num_stages=forward.stages,
            backward_block_q=backward.block_q,
            backward_block_kv=backward.block_kv,
        )

    def remarks(self, pass_name: str, problem: Problem, options: Options) -> list[str]:
        tiles = self.choose_tiles(problem, options)[pass_name == "backward"]
        return [
            text.format(value)
            for name, (usual, text) in _REMARKS.items()
            if (value := getattr(tiles, name, usual)) != usual
        ]

    def forward(self, problem: Problem, options: Options) -> Result:
        follows_window = lambda x: getattr(self.choose_tiles(x, options)[0], "follows_window", False)
        return windows.by_width(
            problem, windows.FORWARD_WIDTH, follows_window, lambda x: self._forward(x, options)
        )

    def _forward(self, problem: Problem, options: Options) -> Result:
        tiles, _ = self.choose_tiles(problem, options)
        if problem.rules.quantization is not None and self.run_fp8_forward is not None:
            found = self.run_fp8_forward(problem, tiles, kernel_target(options))
        else:
            # Wide heads leave no registers for a tile of float32 queries.
            prepared, descales = inputs.prepare(problem, narrow_queries=is_wide(problem))
            found = self.run_forward(prepared, descales, tiles, kernel_target(options))
        return inputs.restore_result(problem, found)

    def backward(
        self, problem: Problem, result: Result, cotangents: Cotangents, options: Options, wanted: Wanted
    ) -> Gradients:
        def is_fast(problem: Problem) -> bool:
            """Two passes are, once a window or a short length leaves them few chunks."""
            tiles, band = self.choose_tiles(problem, options)[1], problem.rules.band
            if getattr(tiles, "two_pass", False):
                return None not in (band.left, band.right) or Division(problem, tiles).least_chunks == 1
            return getattr(tiles, "relay", False)

        run = lambda x: self._backward(x, result, cotangents, options, wanted)
        return windows.by_width(problem, windows.BACKWARD_WIDTH, is_fast, run)

    def _backward(
        self, problem: Problem, result: Result, cotangents: Cotangents, options: Options, wanted: Wanted
    ) -> Gradients:
        (_, tiles), target = self.choose_tiles(problem, options), kernel_target(options)
        prepared, result, cotangents, descales = inputs.prepare_backward(problem, result, cotangents)
        terms = gradient.row_terms(prepared, result, cotangents)
        given = Given(prepared, terms, cotangents.output, descales, options.deterministic)
        levelled = slopes.levelled(given, lambda given, index: self.operand_gradient(given, index, target))
        found = self.run_backward(levelled, tiles, target, options.deterministic)
        operands = tuple(self.operand_gradient(given, index, target) for index in wanted)
        return inputs.restore_gradients(problem, found, operands)


def kernel_target(options: Options) -> Target:
    """The interpreter gets one block for all tiles: it would take the atomic additions of two for a race."""
    return options.target._replace(multiprocessors=1) if private.is_interpreting() else options.target
