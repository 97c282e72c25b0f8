"""Terms of a `score_mod` that look a table up by the distance `j - i`, as T5's bias does.

XLA evaluates such a term once for each distance, however its bucket is found. A kernel then reads it at
offsets that are known at compile time, and a thread's scores on one diagonal share a load.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core as jax_core
from jax.interpreters import partial_eval

from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.core.features.functions import Program, UserFunction, equations_in
from pallas_flash.core.features.scores import ScoreFeature, ScoreFunction, Scores
from pallas_flash.core.operands import Capture, pytree, static
from pallas_flash.core.problem import Problem, Rules
from pallas_flash.core.tile import Index, Tile

_OVERHANG = 256  # The most by which a tile reaches past the last query or key.
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "convert_element_type": (1,)}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

# A term is `a i + b j`, plus what depends on neither or on the distance alone: (a, b). None for any other.
type Slopes = tuple[int, int] | None
_LEVEL = (0, 0)


@pytree
class Tables:
    terms: tuple[Capture, ...]  # `[*batch, N or 1, distances]`
    rest: Program = static()  # It takes the terms as further captures.


@pytree
class Tabulated(ScoreFunction):
    values: Tables
    # Integers that come of floats, as T5's buckets do. A kernel would round differently, and so might give
    # a derivative to another entry than XLA has read.
    buckets: Tables
    heads: Array  # An operand: each head's number.
    zero: int = static()  # Where the tables have the distance 0.

    def apply(self, scores: Scores, tile: Tile) -> Array:
        return tile.call(self._reading(self.values, tile), scores.multiplied(), *self.coordinates.of(tile))

    def with_its_reads(self, tile: Tile) -> UserFunction:
        return self._reading(self.buckets, tile)

    def _reading(self, tables: Tables, tile: Tile) -> UserFunction:
        queries, keys = tile.positions()
        place = self.heads, self.zero + keys.origin - queries.origin, keys.offsets - queries.offsets
        terms = (Capture(_Term(x.values, *place)) for x in tables.terms)  # type: ignore[arg-type]
        return UserFunction((*self.function.captures, *terms), tables.rest, self.function.name)


class _Term(NamedTuple):
    """Stands for a scalar capture, and has a value for each score."""

    table: Plane
    head: Index
    origin: Index
    ahead: Array

    def take(self) -> Array:
        return self.table.take(
            0, self.ahead, origin=(self.head if self.table.shape[0] > 1 else 0, self.origin)
        )


def tabulated(problem: Problem) -> Rules:
    """The same rules, for a kernel whose tiles have consecutive queries of one head."""
    features = (_tabulate(x, problem) if isinstance(x, ScoreFunction) else x for x in problem.rules.features)
    return dataclasses.replace(problem.rules, features=tuple(features))


def is_bias(feature: ScoreFeature) -> bool:
    """Whether a kernel is left with one operation on a score and a term, and so needs few registers."""
    if not isinstance(feature, ScoreFunction):
        return False
    terms, rest = _split(feature.function.program, find_values)
    return len(terms) == len(rest.jaxpr.eqns) == 1


def _tabulate(feature: ScoreFunction, problem: Problem) -> ScoreFunction:
    function, coordinates, rank = feature.function, feature.coordinates, len(problem.score_shape)
    if not find_values(function.program.jaxpr):
        return feature
    zero = problem.num_queries + _OVERHANG
    distances = jnp.arange(-zero, problem.num_keys + _OVERHANG, dtype=jnp.int32)
    given = coordinates.batch, coordinates.head, coordinates.query_offset
    arguments = jnp.float32(0), *(jnp.int32(0) if x is None else x for x in given), distances

    def evaluate(find: Callable[[Any], list[Any]]) -> Tables:
        terms, rest = _split(function.program, find)
        with jax.enable_x64(function.program.has_x64):
            return Tables(
                tuple(Capture(function.map(x, rank - 3, rank, *arguments)[..., 0, :]) for x in terms), rest
            )

    heads = jnp.arange(problem.num_heads, dtype=jnp.int32).reshape(*[1] * (rank - 3), -1, 1, 1)
    return Tabulated(function, coordinates, evaluate(find_values), evaluate(find_buckets), heads, zero)


@functools.lru_cache(maxsize=64)
def _split(program: Program, find: Callable[[Any], list[Any]]) -> tuple[list[Program], Program]:
    """A program for each term, and one for the rest."""
    jaxpr, first, terms = program.jaxpr, program.num_captures, find(program.jaxpr)

    def pruned(num_captures: int, **changes: Any) -> Program:
        info = jaxpr.debug_info.with_unknown_names()
        kept, _ = partial_eval.dce_jaxpr(jaxpr.replace(debug_info=info, **changes), [True], instantiate=True)
        return program.with_jaxpr(kept, num_captures)

    others = [equation for equation in jaxpr.eqns if not set(equation.outvars) & set(terms)]
    inputs = [*jaxpr.invars[:first], *terms, *jaxpr.invars[first:]]
    return [pruned(first, outvars=[x]) for x in terms], pruned(first + len(terms), invars=inputs, eqns=others)


def find_values(jaxpr: Any) -> list[Any]:
    """The float32 scalars in which lookups by the distance end."""
    inside, looked_up = list(_by_distance(jaxpr)), set[Any]()
    for equation in inside:
        looks_up = any(x.primitive.name in ("gather", "dynamic_slice") for x in _with_nested(equation))
        if looks_up or looked_up.intersection(_variables(equation.invars)):
            looked_up.update(equation.outvars)
    outside = (x for x in jaxpr.eqns if not any(x is own for own in inside))
    ends = looked_up.intersection(_variables([*jaxpr.outvars, *(v for x in outside for v in x.invars)]))
    return [x.outvars[0] for x in inside if _gives_scalar(x, jnp.float32) and x.outvars[0] in ends]


def find_buckets(jaxpr: Any) -> list[Any]:
    def takes_floats(equation: Any) -> bool:
        return any(
            jnp.issubdtype(v.aval.dtype, jnp.floating) for x in _with_nested(equation) for v in x.invars
        )

    integers = (x for x in _by_distance(jaxpr) if _gives_scalar(x, jnp.int32))
    return [equation.outvars[0] for equation in integers if takes_floats(equation)]


def _by_distance(jaxpr: Any) -> Iterator[Any]:
    """The equations whose results depend on i and j by way of `j - i` alone, and not on the score."""
    score, _, _, query, key = jaxpr.invars[-5:]
    slopes: dict[Any, Slopes] = {score: None, query: (1, 0), key: (0, 1)}
    found = set[Any]()
    for equation in jaxpr.eqns:
        own = _slopes_of(equation, slopes)
        is_level = own is not None and sum(own) == 0
        slopes.update(dict.fromkeys(equation.outvars, _LEVEL if is_level else own))
        if is_level and (own != _LEVEL or found.intersection(_variables(equation.invars))):
            found.update(equation.outvars)
            yield equation


def _slopes_of(equation: Any, slopes: dict[Any, Slopes]) -> Slopes:
    each: list[Any] = [
        _LEVEL if isinstance(v, jax_core.Literal) else slopes.get(v, _LEVEL) for v in equation.invars
    ]
    if all(x == _LEVEL for x in each):
        return _LEVEL
    if equation.primitive.name in _COMPARISONS:
        return (-1, 1) if None not in each and sum(each[0]) == sum(each[1]) else None
    signs = _SIGNS.get(equation.primitive.name)
    if signs is None or None in each or equation.outvars[0].aval.dtype not in (jnp.int32, jnp.int64):
        return None
    by_query, by_key = (sum(sign * x[axis] for sign, x in zip(signs, each, strict=True)) for axis in range(2))
    return by_query, by_key


def _gives_scalar(equation: Any, dtype: Any) -> bool:
    return [(v.aval.shape, v.aval.dtype) for v in equation.outvars] == [((), dtype)]


def _variables(atoms: Any) -> list[Any]:
    return [x for x in atoms if not isinstance(x, jax_core.Literal)]


def _with_nested(equation: Any) -> list[Any]:
    inner = [x for x in equation.params.values() if isinstance(x, jax_core.Jaxpr | jax_core.ClosedJaxpr)]
    return [equation, *(nested for jaxpr in inner for nested in equations_in(jaxpr))]
