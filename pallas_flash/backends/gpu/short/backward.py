"""The backward kernel. A team has all of a head's scores, so it needs no workspace, and not the output.

Each warp owns whole rows of the scores, and gets delta and dQ from its registers. For dK and dV the warps
exchange P and dS through shared memory, and each then owns 16 keys.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.common import staging
from pallas_flash.backends.gpu.common.inputs import Descales, flat_batch
from pallas_flash.backends.gpu.common.passes.backward_pass import Given, Scaling, rounded, summed_over_heads
from pallas_flash.backends.gpu.common.tile import RegisterRows, zeros
from pallas_flash.backends.gpu.common.user_functions.distances import tabulated
from pallas_flash.backends.gpu.common.user_functions.packed_mask import rules_for_kernel
from pallas_flash.backends.gpu.ptx import direct, mma
from pallas_flash.backends.gpu.ptx.assembly import Ref, spread_scalar
from pallas_flash.backends.gpu.ptx.cp_async import BlockBarrier
from pallas_flash.backends.gpu.ptx.launch import launch
from pallas_flash.backends.gpu.ptx.shared import Buffer
from pallas_flash.backends.gpu.short.teams import Job, TeamKernel, Teams, constants_of
from pallas_flash.core.config import Target
from pallas_flash.core.numerics import gradient
from pallas_flash.core.numerics.gradient import RowTerms, TileGradient
from pallas_flash.core.operands import is_capture, sum_to_shape
from pallas_flash.core.problem import Problem, Rules, Wanted
from pallas_flash.core.tile import Index

_NARROW = 8  # The fewest columns of a tile.


class Inputs(NamedTuple):
    query: Ref
    key: Ref
    value: Ref
    d_output: Ref
    rules: Rules
    terms: RowTerms
    descales: Descales | None


class Outputs(NamedTuple):
    d_query: Ref
    d_key: Ref  # Of each head of the queries.
    d_value: Ref
    d_operand: Ref  # Each team's sum over its sequences.


class Scratch(NamedTuple):
    queries: Buffer
    keys: Buffer  # dQ and then dK leave through the slot that held the keys, and dV through the values'.
    values: Buffer
    d_outputs: Buffer
    exchanged: Buffer  # P, and dS.
    barrier: BlockBarrier


def scratch(problem: Problem, teams: Teams) -> Scratch:
    keys, values = (teams.buffer(teams.stages, size, problem.key.dtype) for size in problem.head_sizes)
    return Scratch(
        keys, keys, values, values, teams.buffer(2, teams.rows, problem.key.dtype), BlockBarrier.declare(1)
    )


def summed_in_passing(given: Given, wanted: Wanted) -> int | None:
    """The operand whose gradient this kernel gives too: the largest that all sequences share."""
    leaves = jax.tree.leaves(given.problem.rules.features, is_leaf=is_capture)
    operands = [n for n in wanted if not is_capture(leaves[n])]
    shared = [n for n in operands if staging.is_shared(leaves[n]) and given.descales is None]
    return max(shared, key=lambda n: leaves[n].size, default=None)


def backward(given: Given, index: int | None, finds_delta: bool, target: Target) -> Outputs:
    """If the kernel `finds_delta`, it adds that of the output to the one in the terms."""
    problem, descales = given.problem, given.descales
    teams = Teams.plan(problem, target, functools.partial(scratch, problem))
    query, key, value, d_output = map(flat_batch, (problem.query, problem.key, problem.value, given.d_output))
    rules = rules_for_kernel(tabulated(problem), problem.batch_shape)
    terms = jax.tree.map(lambda x: x[..., None], given.terms)
    dtype = query.dtype if descales is None else jnp.float32
    per_head = [
        jax.ShapeDtypeStruct((*x.shape[:2], teams.heads, x.shape[3]), dtype) for x in (query, key, value)
    ]
    sums = jax.ShapeDtypeStruct((teams.stride * teams.heads, *problem.score_shape[-2:]), jnp.float32)
    constants = constants_of(problem) if index is None else (index,)
    d_query, d_key, d_value, d_operand = launch(
        _Kernel.of(teams, problem.batch_shape, constants, finds_delta),
        Inputs(query, key, value, d_output, rules, terms, descales),
        Outputs(*per_head, None if index is None else sums),  # type: ignore[call-arg]
        scratch(problem, teams),
        name="flash_short_backward",
        blocks=teams.blocks,
        warpgroups=1,
    )
    if index is not None:
        operand = jax.tree.leaves(problem.rules.features)[index]
        by_head = d_operand.reshape(teams.stride, teams.heads, *sums.shape[1:])
        total = sum_to_shape(by_head, (1, *operand.shape[-3:]))
        d_operand = total.reshape(operand.shape).astype(operand.dtype)
    return Outputs(d_query, summed_over_heads(d_key, key), summed_over_heads(d_value, value), d_operand)


class _State(NamedTuple):
    terms: RowTerms  # Of the next job, as narrow tiles. They arrive during the job before.
    d_operands: tuple[Array, ...]


@dataclasses.dataclass(frozen=True)
class _Kernel(TeamKernel[Scratch]):
    finds_delta: bool

    @property
    def wanted(self) -> Wanted:
        return () if self.outputs.d_operand is None else self.constants

    def run(self) -> None:
        start = _State(self.read_terms(0), tuple(zeros(self.num_keys) for _ in self.wanted))
        for total in self.for_each_job(self.shared.barrier, self.differentiate, start).d_operands:
            target = self.outputs.d_operand.at[self.team]
            direct.store(total, target, -self.first_row, 0, row_stride=target.shape[1])

    def load(self, job: Job) -> None:
        inputs, shared, band = self.inputs, self.shared, job.rules.band
        self.copy_in(inputs.query, job, band.query_limit, shared.queries)
        self.copy_in(inputs.key, job, band.key_limit, shared.keys)
        self.copy_in(inputs.value, job, band.key_limit, shared.values)
        self.copy_in(inputs.d_output, job, band.query_limit, shared.d_outputs)

    def read_terms(self, number: Index) -> RowTerms:
        terms = self.tile(_NARROW).read(self.select(self.inputs.terms, self.job(number).batch))
        return jax.tree.map(lambda x: spread_scalar(x, _NARROW), terms)

    def differentiate(self, number: Array, job: Job, state: _State) -> _State:
        inputs, outputs, shared = self.inputs, self.outputs, self.shared
        next_terms = self.read_terms(number + 1)
        scaling = Scaling(job.rules, self.select(inputs.descales, job.batch))
        weights, d_scores, d_operands = self.score_gradient(job, state.terms)
        weights, d_scores = rounded(weights, d_scores, inputs.key.dtype, inputs.descales)
        exchanged = [self.matrix(shared.exchanged, slot, self.teams.rows) for slot in range(2)]
        for tile, matrix in zip((weights, d_scores), exchanged, strict=True):
            mma.write(tile, matrix.columns(0, self.num_keys))
        d_query = mma.dot(d_scores, self.tokens_of(inputs.key, job, shared.keys))  # dQ = dS K
        shared.barrier.sync()  # P and dS are written, and the keys and values are used up.
        self.copy_out(scaling.d_query(d_query), job, shared.keys, outputs.d_query)
        queries = self.tokens_of(inputs.query, job, shared.queries)
        d_outputs = self.tokens_of(inputs.d_output, job, shared.d_outputs)
        d_value = mma.dot(exchanged[0].rows(0, queries.num_rows).T, d_outputs)  # dV = Pᵀ dO
        self.copy_out(scaling.d_value(d_value), job, shared.values, outputs.d_value)
        d_key = mma.dot(exchanged[1].rows(0, queries.num_rows).T, queries)  # dK = dSᵀ Q
        self.copy_out(scaling.d_key(d_key), job, shared.keys, outputs.d_key)
        share = jnp.where(job.is_repeat, 0.0, 1.0)
        return _State(
            next_terms, tuple(x + share * d for x, d in zip(state.d_operands, d_operands, strict=True))
        )

    def score_gradient(self, job: Job, terms: RowTerms) -> TileGradient:
        inputs, shared, rules, tile = self.inputs, self.shared, job.rules, self.tile()

        def multiply(left: Buffer, right: Buffer, ref: Ref) -> Array:
            return mma.dot(self.matrix(left, job.stage, ref.shape[3]), self.tokens_of(ref, job, right).T)

        def hide(arrays: Any) -> Any:
            return rules.hide(arrays, 0.0, tile, True, tile.overhangs)

        widen = lambda x: jnp.concatenate([x] * (self.num_keys // _NARROW), axis=1)
        log2_sum, delta, maximum = jax.tree.map(widen, terms)
        products = multiply(shared.queries, shared.keys, inputs.key)  # S = Q Kᵀ
        d_weights = multiply(shared.d_outputs, shared.values, inputs.value)  # dP = dO Vᵀ
        recomputed = gradient.recompute(rules, products, tile, hide, log2_sum, maximum, self.wanted)
        if self.finds_delta:
            own = recomputed.delta(d_weights, RegisterRows())
            delta = own if delta is None else own + delta
        return recomputed.gradient(d_weights, delta)
