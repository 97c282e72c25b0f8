"""The paged kernel for every GPU since Ampere: the forward kernel's loop, over gathered rows."""

import dataclasses
from typing import Any

from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.ampere import forward, grid
from pallas_flash.backends.gpu.ampere.forward import Tile
from pallas_flash.backends.gpu.ampere.tiles import ForwardTiles
from pallas_flash.backends.gpu.common.passes.forward_pass import Work
from pallas_flash.backends.gpu.paged import rows
from pallas_flash.backends.gpu.paged.kernel import PagedKernel, value_dtype
from pallas_flash.backends.gpu.ptx import cp_async
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.backends.gpu.ptx.launch import block_index, warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import Buffer, Matrix
from pallas_flash.core.numerics.softmax import Running
from pallas_flash.core.pages import Pages, Side
from pallas_flash.core.tile import Index


def scratch(tiles: ForwardTiles, pages: Pages, dtype: Any) -> forward.Scratch:
    values = Buffer.declare(tiles.stages, tiles.block_kv, pages.head_sizes[1], value_dtype(pages, dtype))
    return forward.scratch(tiles, *pages.head_sizes, dtype)._replace(values=values)


@dataclasses.dataclass(frozen=True)
class Kernel(PagedKernel, forward.Kernel):
    """There is a block for as many jobs as there could be, and those past the last end at once."""

    def run(self) -> None:
        jobs: Any = self.jobs
        pl.when(block_index() < jobs.tickets)(lambda: grid.run(self.attend, jobs, self.shared.barrier))

    def load_queries(self, work: Work, part: Index) -> Tile:
        target = self.shared.queries[part].columns(0, self.head_size)
        rows.gather(self.query_rows(self.inputs.query, work, part), target)
        return Tile(part, work, target)

    def load_keys(self, work: Work, step: Index) -> None:
        self._gather(self.pages.sides[0], self.shared.keys, work, step)

    def load_values(self, work: Work, step: Index) -> None:
        self._gather(self.pages.sides[1], self.shared.values, work, step)

    def _gather(self, side: Side, buffer: Buffer, work: Work, step: Index) -> None:
        @pl.when(step < work.walk.count)
        def _() -> None:
            target = self._own_share(buffer[divide(step, self.tiles.stages)[1]])
            tokens = self.look_up(work, self.key_start(work, step) + target.row, target.num_rows)
            rows.gather(self.key_rows(side, work, tokens), target)

        cp_async.commit()

    def _own_share(self, block: Matrix) -> Matrix:
        count = block.num_rows // self.tiles.warpgroups
        return block if self.tiles.warpgroups == 1 else block.rows(count * warpgroup_index(), count)

    def prepare(self, block: Matrix) -> None:
        if self.is_fp8:
            self.widen(self._own_share(block), self.pages.sides[block.ref is self.shared.values.ref])

    def finish(self, tiles: list[Tile], states: list[Running], sums: list[Array]) -> None:
        for (part, work, _), running, total in zip(tiles, states, sums, strict=True):
            normaliser, finished = self.finish_tile(self.softmax, running, work, part)
            output = total * self.softmax.rows.spread(normaliser, total)
            self.store_output(work, part, output, self.shared.queries[part].columns(0, self.value_size))
            self.store_softmax(work, part, finished)
