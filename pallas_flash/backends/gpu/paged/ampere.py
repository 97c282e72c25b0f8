"""The paged kernel for every GPU since Ampere: the forward kernel's loop, over gathered rows."""

import dataclasses
import functools
from typing import Any

from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.ampere import forward, grid
from pallas_flash.backends.gpu.ampere.forward import Tile
from pallas_flash.backends.gpu.ampere.tiles import ForwardTiles
from pallas_flash.backends.gpu.common.passes.forward_pass import Work
from pallas_flash.backends.gpu.paged import rows
from pallas_flash.backends.gpu.paged.kernel import Finished, PagedKernel, widened_dtype
from pallas_flash.backends.gpu.ptx import cp_async, mma
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.backends.gpu.ptx.cp_async import BlockBarrier
from pallas_flash.backends.gpu.ptx.launch import block_index, warpgroup_index
from pallas_flash.backends.gpu.ptx.shared import Buffer, Matrix, half
from pallas_flash.core.numerics.softmax import Running
from pallas_flash.core.operands import pytree, static
from pallas_flash.core.pages import Pages, Side
from pallas_flash.core.tile import Index


def scratch(tiles: ForwardTiles, pages: Pages, dtype: Any) -> forward.Scratch:
    values = Buffer.declare(tiles.stages, tiles.block_kv, pages.head_sizes[1], widened_dtype(pages, dtype))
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

    def write(self, tile: Array, target: Matrix) -> None:
        mma.write(tile, target)

    def finish(self, tiles: list[Tile], states: list[Running], sums: list[Array]) -> None:
        for (part, work, _), running, total in zip(tiles, states, sums, strict=True):
            normaliser, finished = self.finish_tile(self.softmax, running, work, part)
            output = total * self.softmax.rows.spread(normaliser, total)
            self.store_tile(work, part, output, finished)

    def store_tile(self, work: Work, part: Index, output: Array, finished: Finished) -> None:
        self.store_output(work, part, output, self.shared.queries[part].columns(0, self.value_size))
        self.store_softmax(work, part, finished)


def wide_scratch(tiles: ForwardTiles, pages: Pages, dtype: Any) -> forward.Scratch:
    return scratch(tiles, pages, dtype)._replace(barrier=BlockBarrier.declare(2))


class WideKernel(Kernel):
    """For values too wide for one warpgroup's registers. Two compute the same scores, and half the output."""

    def attend(self, job: Any) -> None:
        fields = [getattr(self, field.name) for field in dataclasses.fields(self)]
        for which in range(2):
            values = _Channels(self.shared.values.ref, half(self.value_size, which))
            own = dataclasses.replace(_Half(*fields), shared=self.shared._replace(values=values))
            pl.when(warpgroup_index() == which)(functools.partial(own.attend, job))


@pytree
class _Channels(Buffer):
    """Shows only some columns of each slot."""

    span: tuple[int, int] = static()

    def __getitem__(self, slot: Index) -> Matrix:
        return super().__getitem__(slot).columns(*self.span)


class _Half(Kernel):
    """One warpgroup of a `WideKernel`. The first loads the queries and the keys, the second the values."""

    @property
    def is_first(self) -> bool:
        return self.shared.values.span[0] == 0  # type: ignore[attr-defined]

    @property
    def value_size(self) -> int:
        return self.shared.values[0].num_columns

    def load_queries(self, work: Work, part: Index) -> Tile:
        if self.is_first:
            return super().load_queries(work, part)
        return Tile(part, work, self.shared.queries[part].columns(0, self.head_size))

    def load_keys(self, work: Work, step: Index) -> None:
        super().load_keys(work, step) if self.is_first else cp_async.commit()

    def load_values(self, work: Work, step: Index) -> None:
        whole = Buffer(self.shared.values.ref)
        cp_async.commit() if self.is_first else self._gather(self.pages.sides[1], whole, work, step)

    def prepare(self, block: Matrix) -> None:
        if self.is_first == (block.ref is self.shared.keys.ref):
            super().prepare(Buffer(block.ref)[block.slot])

    def store_tile(self, work: Work, part: Index, output: Array, finished: Finished) -> None:
        through = _Channels(self.shared.queries.ref, self.shared.values.span)[part]  # type: ignore[attr-defined]
        self.store_output(work, part, output, through)
        if self.is_first:
            self.store_softmax(work, part, finished)
