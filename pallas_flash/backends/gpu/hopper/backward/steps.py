"""What all roles of the backward kernel share: its shared memory, and the order of its steps."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.passes import query_gradient
from pallas_flash.backends.gpu.common.passes.backward_pass import BackwardKernel, Head, KeyBlock
from pallas_flash.backends.gpu.common.scheduler import Queue
from pallas_flash.backends.gpu.hopper.backward.order import Semaphore
from pallas_flash.backends.gpu.hopper.backward.relay import Relay
from pallas_flash.backends.gpu.hopper.tiles import BackwardTiles
from pallas_flash.backends.gpu.ptx.assembly import Ref
from pallas_flash.backends.gpu.ptx.barriers import Barriers, Pipeline, divide
from pallas_flash.backends.gpu.ptx.shared import PANEL, Buffer

WARPGROUPS = 2


class Scratch(NamedTuple):
    keys: Buffer  # dK and dV leave through the slots that held the keys and values.
    values: Buffer
    queries: Buffer
    d_outputs: Buffer
    terms: Ref
    d_scores: Buffer
    weights: Buffer | None
    d_queries: Ref  # On their way to the workspace.
    rounded: Buffer | None  # dQ, on its way out of a relay.
    key_pipeline: Pipeline
    query_pipeline: Pipeline
    d_output_pipeline: Pipeline
    exchanged: Barriers  # Both warpgroups have written a step's dS, and so are done with the step before.
    consumed: Barriers | None  # Both warpgroups have multiplied a step's dS, if it has but one slot.
    finished: Barriers  # Both warpgroups are done with a tile's keys and values.
    semaphore: Any  # If tiles of keys wait for each other: a `Semaphore` or a `Relay`.
    landing: Barriers
    queue: Queue


def scratch(
    tiles: BackwardTiles, head_size: int, value_size: int, dtype: Any, num_terms: int, waits: bool
) -> Scratch:
    """`waits` says whether tiles of keys wait for each other."""
    piece = d_query_pieces(head_size, tiles.block_q)[0]
    exchange = Buffer.declare(tiles.exchange_stages, tiles.block_q, tiles.block_kv, dtype)
    return Scratch(
        Buffer.declare(tiles.key_stages, tiles.block_kv, head_size, dtype),
        Buffer.declare(tiles.key_stages, tiles.block_kv, value_size, dtype),
        Buffer.declare(tiles.stages, tiles.block_q, head_size, dtype),
        Buffer.declare(tiles.stages, tiles.block_q, value_size, dtype),
        plgpu.SMEM((tiles.stages * num_terms * tiles.block_q,), jnp.int32),
        exchange,
        exchange if tiles.shares_keys else None,
        plgpu.SMEM((WARPGROUPS, PANEL, piece.num_queries), jnp.float32) if tiles.staged else None,
        Buffer.declare(1, tiles.block_q, head_size, dtype) if tiles.relay else None,
        Pipeline.declare(tiles.key_stages, readers=WARPGROUPS, copies=2),
        Pipeline.declare(tiles.stages, readers=WARPGROUPS, copies=2 + tiles.stages_operand),
        Pipeline.declare(tiles.stages, readers=WARPGROUPS),
        Barriers.declare(1, from_warpgroups=WARPGROUPS),
        Barriers.declare(1, from_warpgroups=WARPGROUPS) if tiles.exchange_stages == 1 else None,
        Barriers.declare(1, from_warpgroups=WARPGROUPS),
        (Relay if tiles.relay else Semaphore).declare(WARPGROUPS) if waits else None,
        Barriers.declare(1, from_loader=1),
        Queue.declare(WARPGROUPS, lone_warps=Semaphore.WARPS * waits),
    )


def d_query_pieces(head_size: int, block_q: int) -> list[query_gradient.Piece]:
    """At least two, so that both warpgroups have one."""
    return query_gradient.pieces(head_size, block_q, WARPGROUPS if head_size <= PANEL else 1, multiple=16)


@dataclasses.dataclass(frozen=True)
class Steps(BackwardKernel[Scratch, BackwardTiles]):
    """The steps that every role of the kernel goes through, in the same order."""

    @property
    def num_sums(self) -> int:
        return self.outputs.workspace.shape[0] // self.inputs.terms.shape[0]

    def sum_of(self, tile: KeyBlock, head: Head) -> Array:
        """The row of the workspace that a tile adds to."""
        return head.row * self.num_sums + divide(tile.job.rank, self.num_sums)[1]

    def for_each_step[T](self, tile: KeyBlock, visit: Any, done: Array, state: T) -> tuple[Array, T]:
        """Calls `visit(head, step, item, state)` for each head and each of its blocks that see the tile."""

        def visit_head(head: Head, carry: tuple[Array, T]) -> tuple[Array, T]:
            (done, state), count = carry, head.walk.count
            visit_step = lambda step, state: visit(head, step, done + step, state)
            return done + count, lax.fori_loop(0, count, visit_step, state)

        return self.for_each_head(tile, visit_head, (done, state))
