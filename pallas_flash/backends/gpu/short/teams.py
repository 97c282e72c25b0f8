"""A block's warps in teams of one, two or four. A team keeps to one head, and goes through the sequences.

A tile still has 64 rows, of which each team has its own. Teams multiply only what they loaded themselves, so
no NaN passes between them. What is a scalar here differs from team to team. The interpreter knows no warps,
and has one team of four.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.ampere.configs import table_for
from pallas_flash.backends.gpu.common import operands, staging
from pallas_flash.backends.gpu.common.tile import RegisterTile
from pallas_flash.backends.gpu.ptx import cp_async, direct, private
from pallas_flash.backends.gpu.ptx.assembly import (
    TILE_ROWS,
    Ref,
    spread_scalar,
    warp_index,
)
from pallas_flash.backends.gpu.ptx.barriers import WARPS, divide
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.launch import block_index, shared_bytes
from pallas_flash.backends.gpu.ptx.shared import Buffer, Matrix, round_up
from pallas_flash.core.config import Target
from pallas_flash.core.operands import Shape
from pallas_flash.core.problem import Problem, Rules
from pallas_flash.core.tile import Index

_WARP_ROWS = TILE_ROWS // WARPS
_BLOCKS_PER_MULTIPROCESSOR = 12  # A multiple of however many run at once, so that the last wave is full.
_STAGES = 2


class Teams(NamedTuple):
    rows: int  # Of a team: room for the queries, and for the keys.
    stride: int  # How many sequences all teams work on at once.
    heads: int
    stages: int  # Sequences that a team has room for. The next one arrives while it works on this one.

    @classmethod
    def plan(cls, problem: Problem, target: Target, scratch: Callable[["Teams"], Any]) -> "Teams":
        longest = TILE_ROWS if private.is_interpreting() else max(problem.num_queries, problem.num_keys)
        rows, heads = max(pl.next_power_of_2(longest), _WARP_ROWS), problem.num_heads
        in_block = TILE_ROWS // rows
        wished = pl.cdiv(_BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors * in_block, heads)
        wished = 1 if private.is_interpreting() else min(wished, math.prod(problem.batch_shape))
        teams = cls(rows, round_up(wished, in_block // math.gcd(in_block, heads)), heads, _STAGES)
        fits = shared_bytes(scratch(teams)) <= table_for(target).shared_memory
        return teams if fits else teams._replace(stages=1)

    @property
    def in_block(self) -> int:
        return TILE_ROWS // self.rows

    @property
    def blocks(self) -> int:
        return self.stride * self.heads // self.in_block

    def buffer(self, slots: int, columns: int, dtype: Any) -> Buffer:
        return Buffer.declare(slots * self.in_block, self.rows, columns, dtype)


class Job(NamedTuple):
    """One head of one sequence."""

    batch: Array
    rules: Rules
    stage: Index
    is_repeat: Array  # A team that has run out of sequences does the last again, since its block goes on.


@dataclasses.dataclass(frozen=True)
class TeamKernel[Scratch]:
    inputs: Any
    outputs: Any
    shared: Scratch
    teams: Teams
    batch_shape: Shape
    constants: tuple[int, ...]  # The operands that `read_constants` reads, by their place among the features.

    @classmethod
    def of(cls, *fields: Any) -> Callable[..., None]:
        """The function for `launch`, from the fields that come after its refs."""
        return lambda *refs: cls(*refs, *fields).run()

    def run(self) -> None:
        raise NotImplementedError

    def load(self, job: Job) -> None:
        raise NotImplementedError

    def for_each_job[T](
        self, barrier: cp_async.BlockBarrier, work: Callable[[Array, Job, T], T], state: T
    ) -> T:
        teams, constants = self.teams, self.read_constants()
        first = divide(block_index() * teams.in_block, teams.heads)[0]
        count = divide(len(self.inputs.query) - first + teams.stride - 1, teams.stride)[0]

        def start_loading(number: Index) -> None:
            pl.when(number < count)(lambda: self.load(self.job(number)))
            cp_async.commit()

        def step(number: Array, state: T) -> T:
            barrier.sync()  # The job before is done with its slots.
            start_loading(number + teams.stages - 1)
            cp_async.wait(later=teams.stages - 1)
            barrier.sync()  # This job's tokens have arrived.
            job = self.job(number)
            return work(number, job._replace(rules=job.rules.with_operands(constants)), state)

        for number in range(teams.stages - 1):
            start_loading(number)
        return lax.fori_loop(0, count, step, state)

    def job(self, number: Index) -> Job:
        wished = divide(self.team, self.teams.heads)[0] + number * self.teams.stride
        last = len(self.inputs.query) - 1
        batch, stage = jnp.minimum(wished, last), divide(number, self.teams.stages)[1]
        return Job(batch, self.select(self.inputs.rules, batch), stage, wished > last)

    def read_constants(self) -> dict[int, Array]:
        """Operands that all sequences share stay in registers, as whole tiles."""
        leaves = jax.tree.leaves(self.inputs.rules.features)
        read = lambda ref: spread_scalar(self.tile().read(self.select(ref, 0)), self.num_keys)
        return {index: read(leaves[index]) for index in self.constants}

    def select[Tree](self, tree: Tree, batch: Index) -> Tree:
        return operands.select(tree, self.batch_shape, batch, self.head)

    def tile(self, num_columns: int | None = None) -> RegisterTile:
        band = self.inputs.rules.band
        overhangs = band.overhangs(self.teams.rows, self.num_keys)
        return RegisterTile(-self.first_row, 0, num_columns or self.num_keys, overhangs)

    def matrix(self, buffer: Buffer, slot: Index, size: int) -> Matrix:
        return buffer[slot * self.teams.in_block + self.team_in_block].columns(0, round_up(size, 16))

    def copy_in(self, ref: Ref, job: Job, length: Index, buffer: Buffer) -> None:
        source = Tokens(ref, job.batch, 0, divide(self.head, self.teams.heads // ref.shape[2])[0])
        cp_async.load(source, length, self.tokens_of(ref, job, buffer), warps=self.teams.rows // _WARP_ROWS)

    def tokens_of(self, ref: Ref, job: Job, buffer: Buffer) -> Matrix:
        return self.matrix(buffer, job.stage, ref.shape[3]).rows(0, round_up(ref.shape[1], _WARP_ROWS))

    def copy_out(self, tile: Array, job: Job, through: Buffer, ref: Ref) -> None:
        """No other warp may still read the calling warp's rows of `through`."""
        if ref.dtype == jnp.float32:
            return direct.store_tokens(tile, Tokens(ref, job.batch, -self.first_row, self.head))
        cp_async.store_tile(
            tile, self.matrix(through, job.stage, ref.shape[3]), Tokens(ref, job.batch, 0, self.head)
        )

    @property
    def team_in_block(self) -> Index:
        return 0 if self.teams.in_block == 1 else divide(warp_index(), WARPS // self.teams.in_block)[0]

    @property
    def team(self) -> Array:
        return block_index() * self.teams.in_block + self.team_in_block

    @property
    def head(self) -> Array:
        return divide(self.team, self.teams.heads)[1]

    @property
    def first_row(self) -> Index:
        return self.team_in_block * self.teams.rows

    @property
    def num_keys(self) -> int:
        """With their padding."""
        return round_up(self.inputs.key.shape[1], 16)


def constants_of(problem: Problem) -> tuple[int, ...]:
    """There are registers for one."""
    return tuple(n for n, x in staging.per_score(problem).items() if staging.is_shared(x))[:1]
