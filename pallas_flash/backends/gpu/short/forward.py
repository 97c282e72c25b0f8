"""The forward kernel. All of a row's keys are in one tile, so its softmax takes one step."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.common.inputs import flat_batch
from pallas_flash.backends.gpu.common.tile import RegisterRows, masked_scores, zeros
from pallas_flash.backends.gpu.common.user_functions.distances import tabulated
from pallas_flash.backends.gpu.common.user_functions.packed_mask import rules_for_kernel
from pallas_flash.backends.gpu.ptx import direct, mma
from pallas_flash.backends.gpu.ptx.assembly import Ref, keep_wide
from pallas_flash.backends.gpu.ptx.cp_async import BlockBarrier
from pallas_flash.backends.gpu.ptx.launch import launch
from pallas_flash.backends.gpu.ptx.shared import Buffer
from pallas_flash.backends.gpu.short.teams import Job, TeamKernel, Teams, constants_of
from pallas_flash.core.config import Target
from pallas_flash.core.numerics.softmax import OnlineSoftmax
from pallas_flash.core.problem import Problem, Result, Rules, Statistics, without_padding


class Inputs(NamedTuple):
    query: Ref
    key: Ref
    value: Ref
    rules: Rules


class Scratch(NamedTuple):
    queries: Buffer  # The output leaves through the slot that held the queries.
    keys: Buffer
    values: Buffer
    barrier: BlockBarrier


def scratch(problem: Problem, teams: Teams) -> Scratch:
    sizes = max(problem.head_sizes), *problem.head_sizes
    queries, keys, values = (teams.buffer(teams.stages, size, problem.key.dtype) for size in sizes)
    return Scratch(queries, keys, values, BlockBarrier.declare(1))


def forward(problem: Problem, dtype: Any, target: Target) -> Result:
    teams = Teams.plan(problem, target, functools.partial(scratch, problem))
    query, key, value = map(flat_batch, (problem.query, problem.key, problem.value))
    inputs = Inputs(query, key, value, rules_for_kernel(tabulated(problem), problem.batch_shape))
    rows: Any = jax.ShapeDtypeStruct((len(query), problem.num_heads, problem.num_queries, 1), jnp.float32)
    output: Any = jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), dtype)
    outputs = Result(output, Statistics.declare(rows, problem.rules))
    kernel = _Kernel.of(teams, problem.batch_shape, constants_of(problem))
    grid: Any = {"name": "flash_short_forward", "blocks": teams.blocks, "warpgroups": 1}
    output, statistics = launch(kernel, inputs, outputs, scratch(problem, teams), **grid)
    statistics = jax.tree.map(lambda x: x.reshape(problem.score_shape[:-1]), statistics)
    return Result(output, without_padding(statistics, problem.rules))


@dataclasses.dataclass(frozen=True)
class _Kernel(TeamKernel[Scratch]):
    def run(self) -> None:
        self.for_each_job(self.shared.barrier, self.attend, None)

    def load(self, job: Job) -> None:
        inputs, shared, band = self.inputs, self.shared, job.rules.band
        self.copy_in(inputs.query, job, band.query_limit, shared.queries)
        self.copy_in(inputs.key, job, band.key_limit, shared.keys)
        self.copy_in(inputs.value, job, band.key_limit, shared.values)

    def attend(self, _: Array, job: Job, state: None) -> None:
        inputs, shared, rules = self.inputs, self.shared, job.rules
        softmax = OnlineSoftmax(RegisterRows(), rules.unbounded)
        queries = self.matrix(shared.queries, job.stage, inputs.key.shape[3])
        products = mma.dot(queries, self.tokens_of(inputs.key, job, shared.keys).T)  # S = Q Kᵀ
        running, weights = softmax.first(masked_scores(rules, products, self.tile(), jnp.bool_(True)))
        weights = keep_wide(weights).astype(inputs.key.dtype)
        output = mma.dot(weights, self.tokens_of(inputs.value, job, shared.values))  # O = P V
        normaliser, statistics = softmax.finish(running, rules)
        self.copy_out(
            output * softmax.rows.spread(normaliser, output), job, shared.queries, self.outputs.output
        )
        for ref, values in zip(*map(jax.tree.leaves, (self.outputs.statistics, statistics)), strict=True):
            column = ref.at[job.batch, self.head]
            direct.store(softmax.rows.spread(values, zeros(8)), column, -self.first_row, 0, row_stride=1)
