"""dQ, which needs the dS of both warpgroups: its matmul, and its way to global memory."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.passes.backward_pass import Head, KeyBlock
from pallas_flash.backends.gpu.common.passes.query_gradient import Piece
from pallas_flash.backends.gpu.common.scheduler import Job
from pallas_flash.backends.gpu.hopper.backward.recycler import Recycler
from pallas_flash.backends.gpu.hopper.backward.semaphore import FIRST, LAST, MIDDLE, role_at
from pallas_flash.backends.gpu.hopper.backward.steps import Steps
from pallas_flash.backends.gpu.ptx import copies, direct, sums, wgmma
from pallas_flash.backends.gpu.ptx.assembly import Ref, warp_index
from pallas_flash.backends.gpu.ptx.shared import PANEL, Matrix


def start_d_query(piece: Piece, keys: Matrix, d_scores: Matrix, plus: Array | None = None) -> wgmma.Pending:
    """dQᵀ = Kᵀ dSᵀ"""
    left, right = keys.columns(piece.column, PANEL), d_scores.rows(piece.query, piece.num_queries)
    return wgmma.start(left.T, right.T, plus)


@dataclasses.dataclass(frozen=True)
class Destination:
    """Where one step's pieces of dQ go: to their sums in the workspace, or rounded to dQ itself."""

    kernel: Steps
    tile: KeyBlock
    head: Head
    block: Array
    role: Array | None  # In a relay.

    @classmethod
    def enter(cls, kernel: Steps, tile: KeyBlock, head: Head, block: Array, item: Array) -> "Destination":
        """Waits until the step may touch the sums."""
        semaphore, role = kernel.shared.semaphore, None
        if semaphore is not None:
            role = semaphore.enter(item)
        elif kernel.tiles.whole_heads:
            role = role_at(kernel.place(tile, head, block), kernel.visitors(head, block))
        return cls(kernel, tile, head, block, role)

    def earlier(self, piece: Piece) -> Array | None:
        """For a relay's last step the sum so far, and zeros for its others. It does not wait for them."""
        return None if self.role is None else sums.load_if(self._has(LAST, piece), self._sum(piece))

    def deliver(self, piece: Piece, part: Array, through: Ref | None, earlier: Array | None = None) -> None:
        if not self.kernel.tiles.relay:
            return sums.add(part, self._sum(piece), through)
        if self.role is None:  # One tile has all the keys.
            return self._send(piece, part)
        pl.when(self._has(FIRST, piece))(lambda: sums.store(part, self._sum(piece), through))
        pl.when(self._has(MIDDLE, piece))(lambda: sums.add(part, self._sum(piece), through))
        pl.when(self.role >= LAST)(lambda: self._send(piece, part if earlier is None else part + earlier))

    def discard(self, pieces: Iterable[Piece]) -> None:
        """Finished sums need not reach memory. With whole heads, the block's next head writes over them."""
        if self.role is not None and not self.kernel.tiles.whole_heads:
            for piece in pieces:
                pl.when(self._has(LAST, piece))(functools.partial(sums.discard, self._sum(piece)))

    def _has(self, role: int, piece: Piece) -> Any:
        """Each warp has 16 of a piece's columns. Those past the head's size are padding, and stay put."""
        size = self.kernel.head_size
        return (self.role == role) & (piece.column + PANEL <= size or piece.column + 16 * warp_index() < size)

    def _sum(self, piece: Piece) -> Ref:
        row = self.kernel.row_of(self.tile, self.head)
        return piece.within(self.kernel.outputs.workspace.at[row, self.block])

    def _send(self, piece: Piece, total: Array) -> None:
        kernel, rounded = self.kernel, self.kernel.shared.rounded
        target = kernel.query_tokens(kernel.outputs.d_query, self.tile, self.head, self.block)
        target = target._replace(start=target.start + piece.query)
        d_query = kernel.scaling(self.tile).d_query(total)
        if kernel.inputs.descales is not None:
            return direct.store_tokens(d_query, target, piece.column, transposed=True)
        assert rounded is not None
        piece.of(rounded[0]).T.write(d_query)
        copies.store_together(piece.of(rounded[0]), target)


class DQueryWarpgroup:
    """A third warpgroup, for all of dQ. The other two then wait neither for it nor for each other."""

    def __init__(self, kernel: Steps) -> None:
        self.kernel, self.shared = kernel, kernel.shared

    def run(self) -> None:
        self.shared.queue.follow(self.kernel.schedule, self.differentiate, jnp.int32(0))
        copies.wait_for_stores()  # Shared memory must outlive the last store.

    def differentiate(self, job: Job, done: Array) -> Array:
        """Like the other warpgroups, it releases one of two slots of keys from within the next job."""
        tile, pipeline = self.kernel.key_block(job), self.shared.key_pipeline
        if has_two_slots := self.kernel.tiles.key_stages > 1:
            pl.when(job.number > 0)(lambda: pipeline.release(job.number - 1))
        keys = self.shared.keys[pipeline.wait(job.number)]
        done, _ = self.kernel.for_each_step(tile, functools.partial(self.visit, tile, keys), done, None)
        if not has_two_slots:
            pipeline.release(job.number)
        if self.kernel.tiles.recycles:
            Recycler(self.kernel).report(job, later_stores=0)
        return done

    def visit(self, tile: KeyBlock, keys: Matrix, head: Head, step: Array, item: Array, _: None) -> None:
        kernel, shared, pieces = self.kernel, self.shared, self.kernel.pieces
        destination = Destination.enter(kernel, tile, head, head.walk.step(step)[0], item)
        earlier = [destination.earlier(piece) for piece in pieces]
        d_scores = shared.d_scores[shared.exchange.wait(item)]
        started = [start_d_query(x, keys, d_scores, plus) for x, plus in zip(pieces, earlier, strict=True)]
        if kernel.tiles.relay:
            copies.wait_for_stores()  # The last step's dQ has left, which all warps learn from the exchange.
        parts = [wgmma.finish(product) for product in started]
        shared.exchange.release(item)
        if kernel.tiles.stages_operand:  # The loader will put the next bias in the place of this dS.
            shared.query_pipeline.release(item)
        if kernel.tiles.relay:
            shared.exchange.free.wait(item)
        for piece, part in zip(pieces, parts, strict=True):
            destination.deliver(piece, part, kernel.staging(0))
        destination.discard(pieces)
        if shared.semaphore is not None:
            shared.semaphore.leave(item, kernel.tiles.staged)
