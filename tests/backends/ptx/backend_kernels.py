"""Tiny kernels, as in `kernels.py`, for the instructions that one backend keeps to itself.

Every warp reaches every barrier, and none waits for memory to change.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.ampere import atomics
from pallas_flash.backends.gpu.ampere.rows import NarrowRows
from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.common.tile import zeros
from pallas_flash.backends.gpu.decode import append, queries, requests, split, warps
from pallas_flash.backends.gpu.hopper.fp8 import output, quantize, rows
from pallas_flash.backends.gpu.ptx import assembly, direct
from pallas_flash.backends.gpu.ptx.barriers import WARPS
from pallas_flash.backends.gpu.ptx.launch import warpgroup_index
from tests.backends.ptx.kernels import (
    BF16,
    TILE,
    Case,
    as_tokens,
    integers,
    read,
    run_block,
    write,
)

ROWS = jax.ShapeDtypeStruct((64,), jnp.float32)
ONES = np.ones((64, 64), np.float32)


def sums_by_single_threads():
    """Each warp signals in a count of its own. The interpreter has one warp, so only the first is kept."""
    a, b = integers(0, 64, 64), integers(1, 64, 64)

    def add(inputs, outputs, _):
        total, counts = outputs
        for tile in map(read, inputs):
            atomics.add(tile, total)
            atomics.signal(counts.at[assembly.warp_index()])

    def run(*inputs):
        total, counts = run_block(
            add, inputs, [jnp.full((64, 64), 1, jnp.float32), jnp.full(WARPS, 5, jnp.int32)]
        )
        (total,) = run_block(lambda total, outputs, _: write([atomics.load(total)], outputs), total, [TILE])
        return total, counts[0]

    return Case("ampere", run, as_tokens(a, b), [a + b + 1, 7])


def row_sums_in_one_register():
    a, b = integers(0, 64, 64), integers(1, 64, 64)

    def kernel(inputs, sums, _):
        narrow = NarrowRows()
        first, second = (narrow.partial_sum(read(ref)) for ref in inputs)
        direct.store_rows(narrow.sum(first + second), sums[0])

    return Case("ampere", lambda *x: run_block(kernel, x, [ROWS]), as_tokens(a, b), [(a + b).sum(1)])


def channels_by_thread():
    """The target has 100 places, so 28 threads store nothing. In FP8, which ends at 448, two saturate."""
    x = integers(0, 128, limit=8)
    x[[3, 99]] = 1024, -1024
    dtypes = jnp.float32, BF16, jnp.float16, jnp.float8_e4m3fn

    def kernel(source, outputs, _):
        values = Plane(source).take(warps.own_thread())
        for ref in outputs:
            warps.store_channels(values, ref, 0)

    def run(x):
        return run_block(kernel, x, [jax.ShapeDtypeStruct((100,), dtype) for dtype in dtypes])

    return Case("hopper", run, [x], [x[:100]] * 3 + [x[:100].clip(-448, 448)])


def queries_by_column():
    x = integers(0, 3, 64, limit=50)

    def kernel(source, outputs, staged):
        channel = jnp.minimum(warps.own_thread(), 63)
        for row in range(3):
            queries.put(Plane(source).take(row, channel), staged, row, 0)
        write([queries.take(staged, 3)], outputs)

    expected = x[np.minimum(np.arange(64) % 16, 2)]
    return Case("ampere", lambda x: run_block(kernel, x, [TILE], queries.declare(64, BF16)), [x], [expected])


def reductions_across_warps():
    """Only the first warp gets the sum, so only its 16 rows are kept."""
    x = integers(0, 64, 64, limit=50)

    def kernel(source, outputs, scratch):
        tile, address = read(source), assembly.with_twin(assembly.nothing)(assembly.shared_address)(scratch)
        write([warps.max_across_warps(tile, address), warps.sum_into_first_warp(tile, address)], outputs)

    def run(x):
        largest, total = run_block(kernel, x, [TILE] * 2, plgpu.SMEM((64, 64), jnp.float32))
        return largest, total[:, :16]

    by_warp = x.reshape(WARPS, 16, 64)
    return Case("ampere", run, as_tokens(x), [np.tile(by_warp.max(0), (WARPS, 1)), by_warp.sum(0)])


def searches_and_flags():
    entries, flags = np.arange(100, 140, dtype=np.int32), np.array([False, True, False]).reshape(3, 1, 1, 1)
    entries[37] = -7

    def kernel(inputs, outputs, _):
        append.publish()
        least = requests.least(Plane(inputs[0]).take, 40).astype(jnp.float32)
        raised = [jnp.where(requests._flag(inputs[1], jnp.int32(n)), 1.0, 0.0) for n in (1, 2)]
        write([zeros(64) + x for x in (least, *raised)], outputs)

    expected = [-7 * ONES, ONES, 0 * ONES]
    return Case("ampere", lambda *x: run_block(kernel, x, [TILE] * 3), [entries, flags], expected)


def sums_over_lanes():
    """40 sequences take a warp two rounds. Each costs one step more than it has."""
    steps = np.abs(integers(0, 40, dtype=np.int32, limit=9))
    ends, limits = np.cumsum(steps + 1), (50, 10_000)

    def kernel(source, outputs, _):
        even = split.EvenSplit(sequences=40, workers=1)
        found = [x for limit in limits for x in even._ending_by(jnp.int32(limit), Plane(source).take)]
        write([zeros(64) + x.astype(jnp.float32) for x in found], outputs)

    expected = [x * ONES for limit in limits for x in ((ends <= limit).sum(), ends[ends <= limit][-1])]
    return Case("ampere", lambda x: run_block(kernel, x, [TILE] * 4), [steps], expected)


def maxima_of_fp8():
    """One row of `mixed` is negative throughout, and one value of `positive` is the largest of all."""
    positive = np.abs(integers(0, 64, 64, limit=50)) + 1
    positive[41, 13] = 77
    mixed = integers(1, 64, 64, limit=50)
    mixed[:, 5], mixed[27] = np.abs(mixed[:, 5]) + 1, -3

    def kernel(inputs, outputs, maxima):
        positive, mixed = map(read, inputs)
        integer_rows = rows.IntegerRows()
        bests = [integer_rows.max(tile) for tile in (positive, mixed)]
        votes = [jnp.where(rows.none_is_negative(x, warpgroup_index()), 1.0, 0.0) for x in bests]
        largest = quantize._warpgroup_max(assembly.warp_max(positive), maxima)
        write([zeros(64) + x for x in (*votes, largest)], outputs[:3])
        direct.store_rows(bests[1], outputs[3])
        direct.store_rows(output._any_column(integer_rows.spread(bests[0], zeros(8))), outputs[4])

    def run(*inputs):
        return run_block(kernel, inputs, [TILE] * 3 + [ROWS] * 2, plgpu.SMEM((WARPS,), jnp.int32))

    expected = [ONES, 0 * ONES, 77 * ONES, mixed.max(1), positive.max(1)]
    return Case("hopper", run, as_tokens(positive, mixed), expected)


CASES = {
    make.__name__: make()
    for make in (
        sums_by_single_threads,
        row_sums_in_one_register,
        channels_by_thread,
        queries_by_column,
        reductions_across_warps,
        searches_and_flags,
        sums_over_lanes,
        maxima_of_fp8,
    )
}
