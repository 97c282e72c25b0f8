"""Tiny kernels that between them use every instruction that has a twin, each with its result in NumPy.

All numbers are small integers, so every result is exact. A kernel is one block, and spins on nothing but
its own barriers.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common import scheduler
from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.common.tile import RegisterTile, per_column, zeros
from pallas_flash.backends.gpu.hopper.backward import semaphore
from pallas_flash.backends.gpu.ptx import assembly, copies, cp_async, direct, mma, sums, wgmma, words
from pallas_flash.backends.gpu.ptx.barriers import Barriers
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.launch import launch, specialize, warpgroups_for
from pallas_flash.backends.gpu.ptx.shared import Buffer

BF16 = jnp.bfloat16
TILE = jax.ShapeDtypeStruct((1, 64, 1, 64), jnp.float32)
UNTOUCHED = 99


class Case(NamedTuple):
    backend: str  # The earliest that has these instructions.
    run: Callable
    inputs: list
    expected: list  # For each output, in any shape of its size.


def integers(seed, *shape, dtype=np.float32, limit=4):
    return np.random.default_rng(seed).integers(-limit, limit + 1, shape).astype(dtype)


def as_tokens(*matrices):
    return [x[None, :, None] for x in matrices]


def read(ref):
    return direct.load_tokens(Tokens(ref, 0, 0, 0), ref.shape[-1])


def write(tiles, refs):
    for tile, ref in zip(tiles, refs, strict=True):
        direct.store_tokens(tile.astype(jnp.float32), Tokens(ref, 0, 0, 0))


def run_block(kernel, inputs, outputs, scratch=(), warpgroups=1):
    return launch(kernel, inputs, outputs, scratch, name="instructions", blocks=1, warpgroups=warpgroups)


def last_tokens(x, count, columns):
    """What a tile at `Tokens(x, 1, 64, 2)` holds, if `count` tokens are there."""
    return np.pad(x[1, 64 : 64 + count, 2].astype(np.float32), ((0, 64 - count), (0, columns - x.shape[-1])))


def with_last_tokens(tile, like):
    """An `UNTOUCHED` array after a store to `Tokens(array, 1, 64, 2)`."""
    array = np.full(like.shape, UNTOUCHED, np.float32)
    array[1, 64:, 2] = tile[: like.shape[1] - 64, : like.shape[-1]]
    return array


def direct_loads_and_stores():
    x = integers(0, 2, 100, 3, 40, limit=50)

    def kernel(source, outputs, _):
        whole, transposed, cut, row_maxima = outputs
        tile = direct.load_tokens(Tokens(source, 1, 64, 2), 64)
        write([tile], [whole])
        direct.store_tokens(tile, Tokens(transposed, 0, 0, 0), transposed=True)
        direct.store_tokens(tile, Tokens(cut, 1, 64, 2))
        direct.store_rows(tile.max(1), row_maxima)

    def run(x):
        rows = jax.ShapeDtypeStruct((64,), jnp.float32)
        return run_block(kernel, x, [TILE, TILE, jnp.full(x.shape, UNTOUCHED, BF16), rows])

    tile = last_tokens(x, 36, 64)
    return Case("ampere", run, [x], [tile, tile.T, with_last_tokens(tile, x), tile.max(1)])


def registers_and_votes():
    """A twin sees the whole tile and an instruction one warp's 16 rows, so each warp has a largest value."""
    x, ones = np.abs(integers(0, 64, 64)), np.ones((64, 64), np.float32)
    peaks = ([3, 28, 39, 63], [0, 21, 42, 63])
    x[peaks], nearly_ones = 32, ones.copy()
    nearly_ones[peaks] = 2

    def kernel(inputs, outputs, _):
        tile, *others = map(read, inputs)
        assembly.compute_now(tile)
        largest = assembly.warp_max(tile)
        votes = [jnp.where(assembly.any_in_warp_differs_from_one(x.max(1)), 1.0, 0.0) for x in others]
        scalars = [largest, assembly.reciprocal(largest), *votes]
        write([assembly.in_order(assembly.opaque(tile)), *(zeros(64) + x for x in scalars)], outputs)

    expected = [x, *(value * ones for value in (32, 1 / 32, 0, 1))]
    return Case(
        "ampere", lambda *x: run_block(kernel, x, [TILE] * 5), as_tokens(x, ones, nearly_ones), expected
    )


def integer_magnitudes():
    x = integers(0, 64, 64, limit=50)
    x[5, 9] = -(2**31)

    def kernel(source, outputs, _):
        tile = read(source).astype(jnp.int32) + assembly.hidden_zero()
        size = assembly.absolute(assembly.hidden_zero() - 7).astype(jnp.float32)
        write([assembly.absolute(tile), zeros(64) + size], outputs)

    expected = [np.abs(x.astype(np.int32)), np.full_like(x, 7)]
    return Case("ampere", lambda x: run_block(kernel, x, [TILE] * 2), as_tokens(x), expected)


def positions_and_gathers():
    floats, octets = integers(0, 80, 96, dtype=BF16, limit=50), integers(1, 96, 80, dtype=np.int8, limit=50)

    def kernel(inputs, outputs, _):
        rows, columns = RegisterTile(jnp.int32(5), jnp.int32(32), 64, (False, False)).positions()
        origin = rows.origin, columns.origin
        in_pairs = Plane(inputs[0]).take(rows.offsets, columns.offsets, origin=origin, in_pairs=True)
        singly = Plane(inputs[1]).take(columns.indices(), rows.indices())
        write([rows.indices(), columns.indices(), in_pairs, singly], outputs)

    rows, columns = np.mgrid[5:69, 32:96]
    expected = [rows, columns, floats[rows, columns], octets[columns, rows]]
    return Case("ampere", lambda *x: run_block(kernel, x, [TILE] * 4), [floats, octets], expected)


def copies_by_threads():
    x, flat = integers(0, 2, 100, 3, 40, dtype=BF16, limit=50), integers(1, 64, limit=50)

    def kernel(inputs, outputs, scratch):
        buffer, vector, block = scratch
        cp_async.load(Tokens(inputs[0], 1, 64, 2), 90, buffer[0])
        cp_async.load_flat(inputs[1], vector)
        cp_async.commit()
        cp_async.wait()
        block.sync()
        write([buffer[0].read(), per_column(vector)], outputs[:2])
        cp_async.store(buffer[0], Tokens(outputs[2], 1, 64, 2))
        cp_async.store_tile(buffer[0].read(), buffer[1], Tokens(outputs[3], 1, 64, 2))

    def run(x, flat):
        scratch = (
            Buffer.declare(2, 64, 64, BF16),
            plgpu.SMEM((64,), jnp.int32),
            cp_async.BlockBarrier.declare(1),
        )
        return run_block(kernel, (x, flat), [TILE, TILE, *[jnp.full_like(x, UNTOUCHED)] * 2], scratch)

    tile = last_tokens(x, 26, 64)
    expected = [tile, np.tile(flat, (64, 1)), *[with_last_tokens(tile, x)] * 2]
    return Case("ampere", run, [x, flat.view(np.int32)], expected)


def matmuls_by_warps():
    a, b, c = (integers(seed, 64, 64) for seed in range(3))

    def kernel(inputs, outputs, scratch):
        (a, b, c), (buffer, block) = map(read, inputs), scratch
        mma.write(a, buffer[0])
        mma.write(b, buffer[1].T)  # So the slot holds the transpose.
        block.sync()
        both = mma.dot_each([buffer[0], buffer[0].T], buffer[1].T)
        write([*both, mma.dot(a.astype(BF16), buffer[1], c)], outputs)

    def run(*inputs):
        scratch = Buffer.declare(2, 64, 64, BF16), cp_async.BlockBarrier.declare(1)
        return run_block(kernel, inputs, [TILE] * 3, scratch)

    return Case("ampere", run, as_tokens(a, b, c), [a @ b, a.T @ b, a @ b.T + c])


def matmuls_by_a_warpgroup():
    a, b, c = (integers(seed, 64, 64) for seed in range(3))

    def kernel(inputs, outputs, scratch):
        (a, b, c), (buffer, written) = map(read, inputs), scratch
        buffer[0].write(a)
        buffer[1].T.write(b)  # So the slot holds the transpose.
        written.publish(0)
        written.wait(0)
        first, second = wgmma.start(buffer[0], buffer[1].T), wgmma.start(buffer[0].T, buffer[1].T)
        products = [wgmma.finish(first, later=1), wgmma.finish(second)]
        products.append(wgmma.finish(wgmma.start(a.astype(BF16), buffer[1], c)))
        write([*products, buffer[0].T.read()], outputs)

    def run(*inputs):
        scratch = Buffer.declare(2, 64, 64, BF16), Barriers.declare(1, from_warpgroups=1)
        return run_block(kernel, inputs, [TILE] * 4, scratch)

    return Case("hopper", run, as_tokens(a, b, c), [a @ b, a.T @ b, a @ b.T + c, a.T])


def a_matmul_in_fp8():
    a, b = integers(0, 64, 128, limit=2), integers(1, 64, 128, limit=2)

    def kernel(inputs, outputs, scratch):
        (a, b), (buffer, written) = (words.pack(read(ref), BF16) for ref in inputs), scratch
        buffer[0].write(b)
        written.publish(0)
        written.wait(0)
        write([wgmma.finish(wgmma.start(a, buffer[0].T, fp8=True))], outputs)

    def run(*inputs):
        scratch = Buffer.declare(1, 64, 64, BF16), Barriers.declare(1, from_warpgroups=1)
        return run_block(kernel, inputs, [TILE], scratch)

    # Rounding to the nearest takes both back to the integers.
    return Case("hopper", run, as_tokens(a * np.float32(1.02), b * np.float32(0.98)), [a @ b.T])


def copies_by_tma():
    x, flat = integers(0, 2, 100, 3, 40, dtype=BF16, limit=50), integers(1, 64, limit=50)

    def kernel(inputs, outputs, scratch):
        (x, flat, length), (buffer, vector, ready, landing) = inputs, scratch

        def load():
            source = Tokens(x, 1, 64, 2)
            copies.prefetch(source, 64)
            copies.load(source, buffer[0], ready, 0)
            copies.load_flat(flat, vector, ready, 0)
            copies.load_within(source, length[0], buffer[1], ready, 0, landing)

        def compute():
            ready.wait(0)
            write([buffer[0].read(), buffer[1].read(), per_column(vector)], outputs[:3])
            copies.store_tiles([buffer[0].read()], [buffer[2]], [Tokens(outputs[3], 1, 64, 2)])
            copies.wait_for_stores()

        specialize(1, compute, load)

    def run(*inputs):
        barriers = Barriers.declare(1, from_loader=3), Barriers.declare(1, from_loader=1)
        scratch = Buffer.declare(3, 64, 64, BF16), plgpu.SMEM((64,), jnp.int32), *barriers
        outputs = [TILE, TILE, TILE, jnp.full_like(inputs[0], UNTOUCHED)]
        return run_block(kernel, inputs, outputs, scratch, warpgroups_for(1))

    tile = last_tokens(x, 36, 64)
    expected = [tile, last_tokens(x, 26, 64), np.tile(flat, (64, 1)), with_last_tokens(tile, x)]
    return Case("hopper", run, [x, flat.view(np.int32), np.array([90], np.int32)], expected)


def sums_in_global_memory():
    a, b = integers(0, 64, 64), integers(1, 64, 64)

    def add(inputs, totals, through):
        for tile in map(read, inputs):
            sums.add(tile, totals[0], through)
            sums.add(tile, totals[1], None)
        sums.wait_for_additions(0)

    def run(*inputs):
        totals = [jnp.full((64, 64), start, jnp.float32) for start in (1, 2)]
        totals = run_block(add, inputs, totals, plgpu.SMEM((64, 64), jnp.float32))
        return run_block(
            lambda totals, outputs, _: write(map(sums.load, totals), outputs), totals, [TILE] * 2
        )

    return Case("hopper", run, as_tokens(a, b), [a + b + 1, a + b + 2])


def a_sum_that_is_handed_on():
    a, b = integers(0, 64, 64), integers(1, 64, 64)

    def kernel(inputs, outputs, through):
        total, staged, *tiles = outputs
        sums.store(read(inputs[0]), total, None)
        sums.add(read(inputs[1]), total, None)
        sums.store(read(inputs[1]), staged, through)
        sums.wait_for_additions(0)
        loads = [(True, total), (False, total), (True, staged)]
        write([sums.load_if(jnp.bool_(wanted), source) for wanted, source in loads], tiles)
        assembly.sync_warp()
        sums.discard(total)

    def run(*inputs):
        totals = [jnp.full((64, 64), UNTOUCHED + n, jnp.float32) for n in range(2)]
        return run_block(kernel, inputs, [*totals, TILE, TILE, TILE], plgpu.SMEM((64, 64), jnp.float32))[2:]

    return Case("hopper", run, as_tokens(a, b), [a + b, 0 * a, b])


def places_drawn():
    def kernel(_, outputs, word):
        counts, seen = outputs

        def draw():
            seen[0] = sums.draw(counts)[0]
            sums.signal(counts.at[0])
            place, counted = sums.draw(counts)
            sums.wait_for_at_least(counts.at[0], place, counted)
            semaphore._put(word.at[0], place + 7)
            seen[1] = assembly.uniform(word[0])

        specialize(1, lambda: None, draw)

    def run(counts):
        outputs = [counts, jax.ShapeDtypeStruct((2,), jnp.int32)]
        return run_block(kernel, (), outputs, plgpu.SMEM((1,), jnp.int32), warpgroups_for(1))[1:]

    return Case("hopper", run, [np.zeros(2, np.int32)], [[0, 8]])


def counters():
    def kernel(_, outputs, no_scratch):
        counter, turns, seen = outputs

        def count():
            seen[0] = scheduler.increment(counter)
            seen[1] = scheduler.increment(counter)
            seen[2] = sums._acquire(turns.at[0])
            sums.signal(turns.at[1])

        specialize(1, lambda: None, count)

    def run(counter, turns):
        outputs = [counter, turns, jax.ShapeDtypeStruct((3,), jnp.int32)]
        return run_block(kernel, (), outputs, warpgroups=warpgroups_for(1))

    return Case(
        "hopper", run, [np.array([7], np.int32), np.array([3, 5], np.int32)], [[9], [3, 6], [7, 8, 3]]
    )


CASES = {
    make.__name__: make()
    for make in (
        direct_loads_and_stores,
        registers_and_votes,
        integer_magnitudes,
        positions_and_gathers,
        copies_by_threads,
        matmuls_by_warps,
        matmuls_by_a_warpgroup,
        a_matmul_in_fp8,
        copies_by_tma,
        sums_in_global_memory,
        a_sum_that_is_handed_on,
        places_drawn,
        counters,
    )
}
