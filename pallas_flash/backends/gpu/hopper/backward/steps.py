"""What all roles of the backward kernel share: its shared memory, and the order of its steps."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.passes import query_gradient
from pallas_flash.backends.gpu.common.passes.backward_pass import BackwardKernel, Head, KeyBlock
from pallas_flash.backends.gpu.common.scheduler import Queue
from pallas_flash.backends.gpu.hopper.backward.semaphore import Semaphore
from pallas_flash.backends.gpu.hopper.tiles import BackwardTiles
from pallas_flash.backends.gpu.ptx.assembly import Ref
from pallas_flash.backends.gpu.ptx.barriers import Barriers, Pipeline, divide
from pallas_flash.backends.gpu.ptx.launch import block_index, shared_registers
from pallas_flash.backends.gpu.ptx.shared import PANEL, Buffer

WARPGROUPS = 2  # That own keys.
_SPARE_REGISTERS = 32  # Of each warpgroup beside its tiles, where there are three.
_REGISTERS = shared_registers(3)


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
    exchange: Pipeline  # Ready when both warpgroups have written a step's dS, and free once dQ has read it.
    finished: Barriers  # Both warpgroups are done with a tile's keys and values.
    semaphore: Semaphore | None  # If tiles of keys wait for each other.
    landing: Barriers
    queue: Queue
    heads: Any = None  # For the recycler's twins: a `Pipeline` of the heads in the workspace.


def scratch(
    tiles: BackwardTiles, head_size: int, value_size: int, dtype: Any, num_terms: int, waits: bool
) -> Scratch:
    """`waits` says whether tiles of keys wait for each other."""
    piece, third = d_query_pieces(head_size, tiles)[0], int(tiles.third_warpgroup)
    for_d_query, stages, has_operand = d_query_warpgroups(tiles), tiles.stages, tiles.stages_operand
    exchange = Buffer.declare(tiles.exchange_stages, tiles.block_q, tiles.block_kv, dtype)
    return Scratch(
        Buffer.declare(tiles.key_stages, tiles.block_kv, head_size, dtype),
        Buffer.declare(tiles.key_stages, tiles.block_kv, max(value_size, head_size * third), dtype),
        Buffer.declare(tiles.stages, tiles.block_q, head_size, dtype),
        Buffer.declare(tiles.stages, tiles.block_q, value_size, dtype),
        plgpu.SMEM((tiles.stages * num_terms * tiles.block_q,), jnp.int32),
        exchange,
        exchange if tiles.shares_keys else None,
        plgpu.SMEM((for_d_query, PANEL, piece.num_queries), jnp.float32) if tiles.staged else None,
        Buffer.declare(1, tiles.block_q, head_size, dtype) if tiles.relay else None,
        Pipeline.declare(tiles.key_stages, readers=WARPGROUPS + third, copies=2),
        Pipeline.declare(stages, readers=WARPGROUPS + third * has_operand, copies=2 + has_operand),
        Pipeline.declare(stages, readers=WARPGROUPS),
        Pipeline(
            *(Barriers.declare(tiles.exchange_stages, from_warpgroups=n) for n in (WARPGROUPS, for_d_query))
        ),
        Barriers.declare(1, from_warpgroups=WARPGROUPS),
        Semaphore.declare(for_d_query, tiles.relay) if waits else None,
        Barriers.declare(1, from_loader=1),
        Queue.declare(WARPGROUPS + third, lone_warps=Semaphore.WARPS * waits),
    )


def d_query_warpgroups(tiles: BackwardTiles) -> int:
    return 1 if tiles.third_warpgroup else WARPGROUPS


def d_query_pieces(head_size: int, tiles: BackwardTiles) -> list[query_gradient.Piece]:
    """Warpgroups that share dQ must each have one."""
    splits = WARPGROUPS if head_size <= PANEL and not tiles.third_warpgroup else 1
    return query_gradient.pieces(head_size, tiles.block_q, splits, multiple=16)


def registers_of_three(head_size: int, tiles: BackwardTiles) -> tuple[int, int]:
    """For a thread of the warpgroups that own keys, and for one of the third."""
    needed = len(d_query_pieces(head_size, tiles)) * tiles.block_q // 2 + _SPARE_REGISTERS
    for_keys = (_REGISTERS - needed) // WARPGROUPS // 8 * 8
    return for_keys, _REGISTERS - WARPGROUPS * for_keys


def fits_three(head_size: int, value_size: int, tiles: BackwardTiles) -> bool:
    """Whether dK, dV, S and dP still fit the registers, and K and V if they are resident."""
    in_tiles = (head_size + value_size) * (2 + tiles.resident) // 4 + tiles.block_q
    return in_tiles + _SPARE_REGISTERS <= registers_of_three(head_size, tiles)[0]


@dataclasses.dataclass(frozen=True)
class Steps(BackwardKernel[Scratch, BackwardTiles]):
    """The steps that every role of the kernel goes through, in the same order."""

    @property
    def pieces(self) -> list[query_gradient.Piece]:
        return d_query_pieces(self.head_size, self.tiles)

    def staging(self, warpgroup: int) -> Ref | None:
        """Where a piece of dQ waits to be added, among those of the warpgroups that compute it."""
        return self.shared.d_queries.at[warpgroup] if self.tiles.staged else None

    @property
    def num_sums(self) -> int:
        return max(self.outputs.workspace.shape[0] // self.inputs.terms.shape[0], 1)

    def sum_of(self, tile: KeyBlock, head: Head) -> Array:
        """Which of the sums of dQ a tile adds to."""
        return head.row * self.num_sums + divide(tile.job.rank, self.num_sums)[1]

    @property
    def reuses_rows(self) -> bool:
        return self.outputs.workspace.shape[0] < self.inputs.terms.shape[0]

    def row_of(self, tile: KeyBlock, head: Head) -> Array:
        """Where the workspace has that sum. Later heads may take the rows of finished ones."""
        if self.tiles.whole_heads:
            return block_index() * self.group_size + head.number - self.first_head(tile)
        number = self.sum_of(tile, head)
        return divide(number, self.outputs.workspace.shape[0])[1] if self.reuses_rows else number
