"""The paged kernel for Hopper: the forward kernel's main loop, fed by a whole warpgroup that gathers rows."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.common.passes.forward_pass import Work
from pallas_flash.backends.gpu.common.scheduler import Queue
from pallas_flash.backends.gpu.hopper import forward
from pallas_flash.backends.gpu.hopper.arithmetic import SixteenBits
from pallas_flash.backends.gpu.hopper.tiles import ForwardTiles
from pallas_flash.backends.gpu.paged.kernel import widened_dtype
from pallas_flash.backends.gpu.paged.loader import LoadingKernel, pipeline
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS
from pallas_flash.backends.gpu.ptx.barriers import PingPong
from pallas_flash.backends.gpu.ptx.shared import Buffer, Matrix
from pallas_flash.core.numerics.softmax import OnlineSoftmax, Running
from pallas_flash.core.pages import Pages


def scratch(tiles: ForwardTiles, pages: Pages, dtype: Any) -> forward.Scratch:
    (head_size, value_size), query_slots = pages.head_sizes, tiles.query_stages * tiles.warpgroups
    return forward.Scratch(
        Buffer.declare(query_slots, TILE_ROWS, max(head_size, value_size), dtype),
        Buffer.declare(tiles.stages, tiles.block_kv, head_size, widened_dtype(pages, dtype)),
        Buffer.declare(tiles.stages, tiles.block_kv, value_size, widened_dtype(pages, dtype)),
        pipeline(query_slots, readers=1),
        pipeline(tiles.stages, readers=tiles.warpgroups),
        pipeline(tiles.stages, readers=tiles.warpgroups),
        None,  # type: ignore[arg-type]
        Queue.declare(tiles.warpgroups + 1),
        None,
    )


class _Arithmetic(SixteenBits):
    def __init__(self, kernel: forward.Kernel) -> None:
        super().__init__(kernel)
        if kernel.inputs.rules.keeps_largest:  # A part leaves only one maximum to the merge.
            self.softmax = self.softmax._replace(slack=0.0)


@dataclasses.dataclass(frozen=True)
class Kernel(LoadingKernel, forward.Kernel):  # type: ignore[misc]
    make_arithmetic: Any = _Arithmetic

    def run(self) -> None:
        def compute() -> None:
            attend = functools.partial(self.attend, ping_pong=PingPong(self.warpgroup, self.tiles.warpgroups))
            self.shared.queue.follow(self.jobs, attend, jnp.int32(0))

        self.run_beside_loader(compute)

    def take_queries(self, work: Work) -> tuple[Work, Matrix]:
        return self.match_keys(*super().take_queries(work))

    def finish_softmax(self, softmax: OnlineSoftmax, running: Running, work: Work) -> tuple[Array, Any]:
        return self.finish_tile(softmax, running, work, self.part)

    def store(self, work: Work, output: Array, finished: Any) -> None:
        slot = self.shared.query_pipeline.ready.slot(self.query_item(work.job.number))
        self.store_output(work, self.part, output, self.shared.queries[slot].columns(0, self.value_size))
        self.store_softmax(work, self.part, finished)
        if self.tiles.query_stages == 1:
            self.release_queries(work.job.number)

    def release_queries(self, number: Array) -> None:
        self.shared.query_pipeline.release(self.query_item(number))
