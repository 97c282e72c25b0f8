"""Two blocks that share every matmul of the backward kernel (two-CTA MMA).

Each has half of the left factor's rows, half of the right factor's columns, and the half of the result that
goes with its rows. The first block, the leader, issues the matmuls for both.

    result    a block's left factor        its right factor
    Sᵀ, dPᵀ   K, V: its 128 keys           Q, dO: half of the queries
    dK, dV    dSᵀ, Pᵀ: its 128 keys        Q, dO: half of the head
    dQᵀ       K: all 256, half the head    dSᵀ: all 256 keys, half of the queries

So Q, dO and K are loaded twice, halved in two ways, and the blocks swap half of their dSᵀ. In return each
reads half of every right factor, and adds to dQ half as often.
"""

import dataclasses
from typing import Any, NamedTuple

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.blackwell import backward_block, memory
from pallas_flash.backends.gpu.blackwell.backward_block import Block, QueryBuffers, Scratch, Step
from pallas_flash.backends.gpu.blackwell.tiles import LANES, BackwardTiles
from pallas_flash.backends.gpu.common.passes.backward_pass import KeyBlock
from pallas_flash.backends.gpu.common.scheduler import Job
from pallas_flash.backends.gpu.ptx.assembly import Ref
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.launch import CLUSTER
from pallas_flash.core.tile import Index

BLOCKS = 2


class PairScratch(NamedTuple):
    """The factors that are halved along the head."""

    keys: Ref
    streamed: QueryBuffers
    swapped: Ref  # A barrier: both blocks' parts of this block's dSᵀ have landed.


def scratch(tiles: BackwardTiles, head_size: int, value_size: int, dtype: Any, num_terms: int) -> Scratch:
    head_half, value_half = (n // BLOCKS for n in backward_block.padded_sizes(tiles, head_size, value_size))
    pair = PairScratch(
        backward_block.matrix(dtype, tiles.block_kv, head_half),
        backward_block.declare_queries(tiles, tiles.block_q, (head_half, value_half), dtype),
        plgpu.Barrier(num_arrivals=BLOCKS),
    )
    return backward_block.scratch(tiles, head_size, value_size, dtype, num_terms)._replace(pair=pair)


@dataclasses.dataclass(frozen=True)
class Pair(Block):
    @property
    def rank(self) -> Index:
        return lax.axis_index(CLUSTER)

    def load_keys(self, keys: KeyBlock, ready: Ref) -> None:
        super().load_keys(keys, ready)
        self.copy(self.key_tokens(self.inputs.key, keys), self.tiles.block_kv, self.shared.pair.keys, ready)

    def load_queries(self, keys: KeyBlock, step: Step) -> None:
        super().load_queries(keys, step)
        self.fill(self.shared.pair.streamed, keys, step)

    def copy(self, source: Tokens, rows: int, target: Ref, ready: Ref) -> None:
        """Each block gets the half that fits `target`. The leader's barrier counts the bytes of both."""
        halved = plgpu.CopyPartition.PARTITIONED(0 if target.shape[0] < rows else 1)
        window = memory.window(source, rows)
        plgpu.copy_gmem_to_smem(window, target, ready, collective_axes=CLUSTER, leader_tracked=halved)

    def multiply(self, job: Job, first: Array) -> Array:
        issue = super().multiply
        return lax.cond(self.rank == 0, lambda: issue(job, first), lambda: first)

    def multiply_scores(self, step: Array) -> None:
        super().multiply_scores(step)
        self.shared.streamed.pipeline.release_after_matmuls(step)

    def gradient_factors(self, step: Array) -> tuple[Ref, QueryBuffers]:
        pair = self.shared.pair
        pair.streamed.pipeline.wait(step)  # The queries and dO have arrived for the second time.
        return pair.keys, pair.streamed

    def exchange(self, d_scores: Array, scorer: Array) -> None:
        """A scorer's queries are the half that the block of the same number multiplies."""
        target, swapped = self.shared.exchanged.at[pl.ds(self.rank * LANES, LANES)], self.shared.pair.swapped
        plgpu.async_store_smem(d_scores, target, swapped, cluster_idx=scorer, cluster_dim=CLUSTER)
        plgpu.barrier_wait(swapped)  # This block's dSᵀ is complete, so its scorers may vouch for it.
