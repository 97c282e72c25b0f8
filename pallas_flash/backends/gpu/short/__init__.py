"""Sequences of up to 64 tokens, on every GPU since Ampere. The fused backends share these kernels.

One tile holds all the scores of a head, and of up to four if they are short. So each array is read once.
"""

import jax.numpy as jnp

from pallas_flash.backends.gpu.ampere.operand_gradient import operand_gradient
from pallas_flash.backends.gpu.common import inputs
from pallas_flash.backends.gpu.common.float32 import slopes
from pallas_flash.backends.gpu.common.fused import kernel_target
from pallas_flash.backends.gpu.common.passes.backward_pass import Given
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.short.backward import backward as run_backward
from pallas_flash.backends.gpu.short.backward import summed_in_passing
from pallas_flash.backends.gpu.short.forward import forward as run_forward
from pallas_flash.core.config import Options
from pallas_flash.core.numerics import gradient
from pallas_flash.core.problem import Cotangents, Gradients, Problem, Result, Wanted

LONGEST, LARGEST_HEAD = TILE_ROWS, 128


def suits(problem: Problem) -> bool:
    fits = max(problem.num_queries, problem.num_keys) <= LONGEST and max(problem.head_sizes) <= LARGEST_HEAD
    return fits and problem.rules.quantization is None


def forward(problem: Problem, options: Options) -> Result:
    prepared, dtype = (
        inputs.prepare_into_rules(problem),
        jnp.float32 if problem.rules.precise else problem.query.dtype,
    )
    return inputs.restore_result(problem, run_forward(prepared, dtype, kernel_target(options)))


def backward(
    problem: Problem, result: Result, cotangents: Cotangents, options: Options, wanted: Wanted
) -> Gradients:
    prepared, result, cotangents, descales = inputs.prepare_backward(problem, result, cotangents)
    terms = gradient.row_terms(prepared, result, cotangents)
    given = Given(prepared, terms, cotangents.output, descales, options.deterministic)
    target, index = kernel_target(options), summed_in_passing(given, wanted)
    levelled = slopes.levelled(given, lambda given, index: operand_gradient(given, index, target))
    if finds_delta := options.has_all_keys and not problem.rules.precise:
        levelled = levelled._replace(terms=gradient.without_output(given.terms, result, cotangents))
    *found, d_operand = run_backward(levelled, index, finds_delta, target)
    operands = tuple(d_operand if n == index else operand_gradient(given, n, target) for n in wanted)
    return inputs.restore_gradients(problem, found, operands)
