"""The backward pass in two: the first writes dS to a workspace in 16 bits, and the second gets dQ from it.

At head size 256 that moves a quarter of the bytes that adding to dQ in float32 does. Above that size no
registers are left for dK and dV either, so the first pass writes P too, and they become products like dQ.
No two jobs write the same sum, so the result is deterministic.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.gpu.common.limits import Tiles, is_wide
from pallas_flash.backends.gpu.common.passes import backward_pass
from pallas_flash.backends.gpu.common.passes.backward_pass import Given, Inputs, Outputs
from pallas_flash.backends.gpu.common.two_pass.chunks import Chunk, Division, Run
from pallas_flash.backends.gpu.common.two_pass.products import DKey, DQuery, DValue, Gradient
from pallas_flash.backends.gpu.ptx.assembly import nothing
from pallas_flash.backends.gpu.ptx.launch import launch
from pallas_flash.core import plan
from pallas_flash.core.config import Target


def backward(
    first_pass: Callable[[Chunk, Outputs], Outputs],
    multiply: Callable[[Gradient, Chunk, Outputs], Outputs],
    given: Given,
    tiles: Tiles,
    target: Target,
    cache_bytes: int,
) -> tuple[Array, Array, Array]:
    """The first two launch a backend's kernels."""
    problem, division = given.problem, Division(given.problem, tiles)
    schedule, (head_size, value_size) = division.schedule(target, cache_bytes), problem.head_sizes
    runs, group_size = list(division.runs(schedule)), problem.total_heads // schedule.heads
    verdicts = plan.survey(problem, tiles.block_q, tiles.block_kv) if problem.rules.masks else None
    gradients = [DKey(head_size), DValue(value_size)] * is_wide(problem) + [DQuery(head_size)]

    def differentiate(inputs: Inputs, run: Run, number: Array, outputs: Outputs) -> Outputs:
        own = run.schedule
        chunk = Chunk(problem, inputs, tiles, own, run.corner(number), group_size, verdicts, cache_bytes)
        outputs = outputs._replace(workspace=division.workspace(own.heads * group_size, own.tiles))
        outputs = first_pass(chunk, outputs)
        for gradient in gradients:
            outputs = multiply(gradient, chunk, outputs)
        return outputs._replace(workspace=None)

    def start(inputs: Inputs, outputs: Outputs) -> Outputs:
        shape, dtype = inputs.query.shape, outputs.d_key.dtype
        d_query = given.zeros(shape) if division.splits_keys else jax.ShapeDtypeStruct(shape, dtype)
        outputs = outputs._replace(d_query=d_query, counter=None)
        if len(runs) == runs[0].chunks == 1:
            outputs = differentiate(inputs, runs[0], jnp.int32(0), outputs)
        else:
            outputs = _allocated(outputs, after=inputs.terms)
            for run in runs:
                one_chunk = functools.partial(differentiate, inputs, run)
                outputs = lax.fori_loop(jnp.int32(0), jnp.int32(run.chunks), one_chunk, outputs)
        return outputs._replace(d_query=outputs.d_query.astype(dtype))

    return backward_pass.run(start, given, tiles, schedule, None, warpgroups=0, deterministic=False)


def _allocated(outputs: Outputs, after: Array) -> Outputs:
    """A loop needs arrays to start from, and XLA would fill its own with zeros.

    Without an input, XLA would make them once for all layers, and copy them.
    """
    return launch(nothing, after, outputs, None, name="flash_allocate", blocks=1, warpgroups=1)
