"""The warp that loads a job's keys and values, and then the queries, row terms and dO of each step."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.passes.backward_pass import BackwardKernel, Head
from pallas_flash.backends.gpu.common.scheduler import Job, Schedule
from pallas_flash.backends.gpu.hopper.tiles import BackwardTiles
from pallas_flash.backends.gpu.ptx import copies
from pallas_flash.backends.gpu.ptx.assembly import Ref, nothing
from pallas_flash.backends.gpu.ptx.barriers import Pipeline
from pallas_flash.backends.gpu.ptx.shared import Buffer

type _Kernel = BackwardKernel[Any, BackwardTiles]


def run(kernel: _Kernel, jobs: Schedule, admit: Callable[[Job], None] = nothing) -> None:
    """`admit` waits until a job may start."""
    load = functools.partial(_load, kernel, admit)
    kernel.shared.queue.lead(jobs, kernel.outputs.counter, load, jnp.int32(0))


def _load(kernel: _Kernel, admit: Callable[[Job], None], job: Job, done: Array) -> Array:
    inputs, shared, tile = kernel.inputs, kernel.shared, kernel.key_block(job)
    band = kernel.select(inputs.rules.band, tile.batch)
    sources = [kernel.key_tokens(ref, tile) for ref in (inputs.key, inputs.value)]
    if kernel.tiles.key_stages == 1:  # The slot will be busy until the previous dK and dV have left.
        for source in sources:
            copies.prefetch(source, kernel.tiles.block_kv)
    admit(job)

    def load_keys() -> None:
        slot, ready = shared.key_pipeline.acquire(job.number), shared.key_pipeline.ready
        for source, buffer in zip(sources, (shared.keys, shared.values), strict=True):
            copies.load_within(source, band.key_limit, buffer[slot], ready, job.number, shared.landing)

    def load_step(head: Head, step: Array, item: Array, _: None) -> None:
        block = head.walk.step(step)[0]

        def load_block(ref: Ref, buffer: Buffer, pipeline: Pipeline) -> Array:
            source, slot = kernel.query_tokens(ref, tile, head, block), pipeline.acquire(item)
            length = band.query_limit
            copies.load_within(source, length, buffer[slot], pipeline.ready, item, shared.landing)
            return slot

        slot = load_block(inputs.query, shared.queries, shared.query_pipeline)
        terms = kernel.terms_in(shared.terms, slot)
        copies.load_flat(inputs.terms.at[head.row, block], terms, shared.query_pipeline.ready, item)
        if inputs.staged is not None:
            corner = block * kernel.tiles.block_q, tile.key_start
            source = inputs.staged.block(kernel.batch_shape, tile.batch, head.number, *corner)
            copies.load(source, shared.d_scores[slot], shared.query_pipeline.ready, item)
        load_block(inputs.d_output, shared.d_outputs, shared.d_output_pipeline)
        if kernel.tiles.key_stages == 1:  # The first queries go ahead: their slot comes free sooner.
            pl.when(item == done)(load_keys)

    if kernel.tiles.key_stages > 1:
        load_keys()
        return kernel.for_each_step(tile, load_step, done, None)[0]
    now_done, _ = kernel.for_each_step(tile, load_step, done, None)
    pl.when(now_done == done)(load_keys)
    return now_done
