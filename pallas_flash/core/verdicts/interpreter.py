"""Bounds a `mask_mod` on one block.

A term of `i` alone, or of `j` alone, is evaluated for each token. Intervals begin only where the two meet.
Under `vmap` over the blocks, such a term is computed once for a whole row or column of them.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core as jax_core
from jax.interpreters import partial_eval

from pallas_flash.core.features.functions import Program
from pallas_flash.core.unsharded import bind
from pallas_flash.core.verdicts import floats, intervals, logic, lookups, operations
from pallas_flash.core.verdicts.grid import Grid
from pallas_flash.core.verdicts.intervals import Interval, UnboundedError

# Primitives that only call a jaxpr.
_CALLS = ("jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call")
# A lookup may read one entry for this many of a block's pairs. Beyond that, visiting the pairs is as quick.
_PAIRS_PER_ENTRY = 8


class Side(enum.Enum):
    NEITHER = enum.auto()
    QUERY = enum.auto()
    KEY = enum.auto()


class Exact(NamedTuple):
    """A term that depends on one side at most. If it does, its first axis runs over that side's tokens."""

    values: Any
    side: Side = Side.NEITHER


type Term = Exact | Interval


@dataclasses.dataclass
class Interpreter:
    grid: Grid
    # The elements of the largest array that a row of blocks needs, and of the largest for a single block.
    most_per_row: int = 1
    most_per_block: int = 1

    def bound(self, program: Program, shared: Sequence[Array], queries: Array, keys: Array) -> Interval:
        """`shared` are the captures, `b` and `h`. Raises an `UnboundedError`."""
        jaxpr, _ = partial_eval.dce_jaxpr(program.guarded, [True], instantiate=True)
        [result] = self._run(jaxpr, [*map(Exact, shared), Exact(queries, Side.QUERY), Exact(keys, Side.KEY)])
        return _interval(result, jaxpr.outvars[0])

    def _run(self, closed: Any, inputs: Sequence[Term]) -> list[Term]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), map(Exact, getattr(closed, "consts", ()))
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

        def look_up(variable: Any) -> Term:
            return Exact(variable.val) if isinstance(variable, jax_core.Literal) else known[variable]

        for equation in jaxpr.eqns:
            results = self._apply(equation, [*map(look_up, equation.invars)])
            self._note_sizes(results)
            known.update(zip(equation.outvars, results, strict=True))
        return [*map(look_up, jaxpr.outvars)]

    def _apply(self, equation: Any, terms: Sequence[Term]) -> Sequence[Term]:
        name, parameters = equation.primitive.name, equation.params
        if name in _CALLS:
            return self._run(parameters["jaxpr" if "jaxpr" in parameters else "call_jaxpr"], terms)
        exact = [term for term in terms if isinstance(term, Exact)]
        if len(exact) == len(terms) and not {Side.QUERY, Side.KEY} <= {term.side for term in exact}:
            return _evaluate(equation, exact)
        operations.check_types(equation)
        if name == "cond":
            return self._branch(equation, terms)
        operands = [*map(_interval, terms, equation.invars)]
        if name in lookups.NAMES:
            return [lookups.look_up(equation, operands[0], operands[1:], self._windows(equation, terms[1:]))]
        return operations.apply(equation, operands)

    def _branch(self, equation: Any, terms: Sequence[Term]) -> list[Interval]:
        which = _interval(terms[0], equation.invars[0])
        results = [self._run(branch, terms[1:]) for branch in equation.params["branches"]]
        by_branch = [map(_interval, result, equation.outvars) for result in results]
        return [logic.select(which, *cases) for cases in zip(*by_branch, strict=True)]

    def _windows(self, equation: Any, indices: Sequence[Term]) -> list[int]:
        sizes = lookups.windows(equation, [*map(self._share, indices)])
        entries = math.prod(sizes)
        if entries * _PAIRS_PER_ENTRY > self.grid.pairs_per_block:
            raise UnboundedError(f"a lookup of up to {entries} entries in each block")
        self.most_per_block = max(self.most_per_block, entries * equation.outvars[0].aval.size)
        return sizes

    def _share(self, term: Term) -> float:
        """The part of the sequence over which a term varies within a block."""
        queries, keys = ((axis.block - 1) / axis.length for axis in self.grid)
        if isinstance(term, Interval):
            return queries + keys
        return {Side.NEITHER: 0.0, Side.QUERY: queries, Side.KEY: keys}[term.side]

    def _note_sizes(self, terms: Sequence[Term]) -> None:
        for term in terms:
            if isinstance(term, Interval):
                self.most_per_block = max(self.most_per_block, term.low.size * self.grid.samples_per_block)
            elif term.side is Side.QUERY:
                self.most_per_row = max(self.most_per_row, term.values.size)


def _evaluate(equation: Any, terms: Sequence[Exact]) -> list[Exact]:
    side = next((term.side for term in terms if term.side is not Side.NEITHER), Side.NEITHER)
    evaluate = functools.partial(bind, equation)
    if side is not Side.NEITHER:
        evaluate = jax.vmap(evaluate, [0 if term.side is side else None for term in terms])
    return [Exact(values, side) for values in evaluate(*(term.values for term in terms))]


def _interval(term: Term, variable: Any) -> Interval:
    if isinstance(term, Interval):
        return term
    points = intervals.point(jnp.asarray(term.values, variable.aval.dtype))
    if term.side is Side.NEITHER:
        return points
    # Where XLA fuses a 16-bit float into its use, it may not round it.
    may_skip_rounding = points.dtype in (jnp.bfloat16, jnp.float16)
    return floats.widen(intervals.union(points)) if may_skip_rounding else intervals.union(points)
