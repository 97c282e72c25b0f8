"""One checked attention call, and what its two passes exchange."""

import dataclasses
import enum
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.features.band import Band
from pallas_flash.core.features.dropout import Dropout
from pallas_flash.core.features.functions import functions_in
from pallas_flash.core.features.masks import Mask
from pallas_flash.core.features.scores import Factor, ScoreFeature, ScoreFunction, Scores
from pallas_flash.core.numerics.fp8 import Quantization
from pallas_flash.core.operands import Capture, Shape, map_operands, pytree, static, with_leaves
from pallas_flash.core.sparse.chosen import ChosenBlocks
from pallas_flash.core.tile import Index, Tile


class Kind(enum.Enum):
    """What a tile has to do beyond the softmax, which decides how many registers it needs."""

    PLAIN = enum.auto()  # Nothing but the band.
    ARITHMETIC = enum.auto()  # Features that compute on each score.
    READING = enum.auto()  # Masks, features or dropout that read arrays for each tile, or run user functions.


@pytree
class Rules:
    """Everything that turns products of queries and keys into attention weights."""

    band: Band
    masks: tuple[Mask, ...]
    features: tuple[ScoreFeature, ...]
    sinks: Array | None
    dropout: Dropout | None
    constant_scale: float = static()  # The default, or 1.
    # Any other positive number is an input, so that layers with scales of their own share their kernels.
    # A scale that is traced or not positive is the first of the features.
    given_scale: Array | None = None
    # What 1.0 stands for in `query · key`, where a backend has scaled its inputs. Gradients leave it out.
    descale: Array | None = None
    quantization: Quantization | None = None
    value_scale: Array | None = None  # What 1.0 stands for in the values, where they are stored scaled.
    overflow: Array | None = None  # NaN for a sequence that its cache has no room for, and otherwise 1.
    keeps_largest: bool = static(default=False)  # Whether the statistics have each row's largest score.
    # Whether the backward pass gets an output in which an offset of all values cancels: one that is not
    # rounded, and whose weights are summed as they are multiplied, in the `weight_dtype` that a backend sets.
    precise: bool = static(default=False)
    weight_dtype: Any = static(default=None)

    @property
    def scale(self) -> Factor:
        return self.constant_scale if self.given_scale is None else self.given_scale

    @property
    def unbounded(self) -> bool:
        """Whether a row's maximum and sum have to be kept apart."""
        return self.descale is not None or any(feature.unbounded for feature in self.features)

    @property
    def sees_all(self) -> bool:
        """Whether every query sees every key."""
        return self.band.is_open and not self.masks

    @property
    def has_local_mask(self) -> bool:
        return any(mask.is_local for mask in self.masks)

    @property
    def computes_on_positions(self) -> bool:
        """Whether a mask does arithmetic of its own on them, such as dividing."""
        return bool(functions_in(self.masks))

    @property
    def cell(self) -> tuple[int, int] | None:
        """The queries and keys in a block of a `BlockMask`, if there is one."""
        return next((mask.cell for mask in self.masks if isinstance(mask, ChosenBlocks)), None)

    @property
    def kind(self) -> Kind:
        reads = any(operand.shape[-2:] != (1, 1) for operand in jax.tree.leaves(self.features))
        if reads or self.masks or self.dropout is not None or functions_in(self.features):
            return Kind.READING
        return Kind.ARITHMETIC if self.features else Kind.PLAIN

    @property
    def output_factor(self) -> Factor:
        """On the sum of the values. The softmax folds it into its normaliser, so it costs no pass."""
        gain: Factor = 1.0 if self.dropout is None else self.dropout.gain
        return math.prod((x for x in (self.value_scale, self.overflow) if x is not None), start=gain)

    @property
    def factors(self) -> list[Factor]:
        """The factor that the scores leave undone before the first feature, and after each."""
        factors: list[Factor] = [self.scale if self.descale is None else self.descale * self.scale]
        for feature in self.features:
            factors.append(feature.factor(factors[-1]))
        return factors

    def masks_may_hide(self, key_stop: Index) -> Array | bool:
        return functools.reduce(operator.or_, (mask.may_hide(key_stop) for mask in self.masks), False)

    def with_operands(self, changed: Mapping[int, Array]) -> "Rules":
        """Replaces leaves of the score features, by position."""
        return dataclasses.replace(self, features=with_leaves(self.features, changed))

    def map_read_by_tiles(self, function: Callable[[Any], Any]) -> "Rules":
        """Applies a function to every operand that a tile or its rows read."""
        fields = {name: getattr(self, name) for name in ("masks", "features", "dropout", "sinks")}
        return dataclasses.replace(self, **map_operands(function, fields))

    def map_read_by_rows(self, function: Callable[[Any], Any]) -> "Rules":
        """The same for those that the end of the softmax reads."""
        return self if self.sinks is None else dataclasses.replace(self, sinks=function(self.sinks))

    def scores(self, products: Array, tile: Tile) -> Scores:
        """Applies the score features."""
        values, factors = products, self.factors
        for feature, factor in zip(tile.read(self.features), factors, strict=False):
            values = feature.apply(Scores(values, factor), tile)
        return Scores(values, factors[-1])

    @property
    def score_function(self) -> tuple[ScoreFunction, int]:
        """The one feature that has captures, which is the last, and the first one's place as a leaf."""
        *before, last = self.features
        assert isinstance(last, ScoreFunction)
        return last, len(jax.tree.leaves(before))

    def along_captures(self, products: Array, tile: Tile, tangents: Mapping[int, Capture]) -> Array:
        """The derivative of the scores along tangents of captures, by their places among the leaves."""
        feature, first = self.score_function
        scores = dataclasses.replace(self, features=self.features[:-1]).scores(products, tile)
        feature = tile.read(feature)
        function = feature.with_its_reads(tile).along({index - first: x for index, x in tangents.items()})
        return tile.call(function, scores.multiplied(), *feature.coordinates.of(tile))

    def hide[T](
        self, arrays: T, fill: float, tile: Tile, partial: Array | bool, overhangs: tuple[bool, bool]
    ) -> T:
        """Fills the invisible places of arrays on a tile. Blocks that are not `partial` run no mask code."""

        def masked(arrays: T) -> T:
            conditions = [tile.read(self.band).visible(tile, overhangs=overhangs)]
            conditions += [mask.on(tile) for mask in self.masks]
            visible = functools.reduce(operator.and_, (c for c in conditions if c is not None))
            return jax.tree.map(lambda x: jnp.where(visible, x, fill), arrays)

        if self.sees_all and not any(overhangs):
            return arrays
        return lax.cond(partial, masked, lambda arrays: arrays, arrays)

    def for_softmax(self, products: Array, tile: Tile, hide: Callable[[Array], Array]) -> Scores:
        """All that comes between `Q Kᵀ` and the softmax. `hide` puts `-inf` where the masks say."""
        scores, drop = self.scores(products, tile), functools.partial(self.drop, tile=tile)
        return Scores(hide(scores.values), scores.factor, drop, self.weight_dtype, self.keeps_largest)

    def drop(self, weights: Array, tile: Tile) -> Array:
        """Zeroes the dropped weights. Dropout's gain is part of `output_factor`."""
        return weights if self.dropout is None else jnp.where(tile.read(self.dropout).keeps(), weights, 0)


@pytree
class Problem:
    """No axis is empty, and every leaf starts with one axis, full or of size 1, for each batch axis."""

    query: Array  # [*batch, T, N, H]
    key: Array  # [*batch, S, K, H]
    value: Array  # [*batch, S, K, Hv]
    rules: Rules
    precision: Any = static()

    @property
    def batch_shape(self) -> Shape:
        return self.query.shape[:-3]

    @property
    def num_queries(self) -> int:
        return self.query.shape[-3]

    @property
    def num_keys(self) -> int:
        return self.key.shape[-3]

    @property
    def num_heads(self) -> int:
        return self.query.shape[-2]

    @property
    def num_key_heads(self) -> int:
        return self.key.shape[-2]

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_key_heads

    @property
    def total_heads(self) -> int:
        """Of the queries, in all sequences."""
        return math.prod(self.batch_shape) * self.num_heads

    @property
    def head_sizes(self) -> tuple[int, int]:
        """Of the keys, and of the values."""
        return self.key.shape[-1], self.value.shape[-1]

    @property
    def score_shape(self) -> Shape:
        return (*self.batch_shape, self.num_heads, self.num_queries, self.num_keys)

    @property
    def output_shape(self) -> Shape:
        return (*self.query.shape[:-1], self.value.shape[-1])

    @property
    def output_dtype(self) -> Any:
        return self.query.dtype if self.rules.quantization is None else self.rules.quantization.output_dtype

    @property
    def keeps_remainder(self) -> bool:
        return self.rules.precise and jnp.dtype(self.output_dtype).itemsize == 2

    def with_rules(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, rules=dataclasses.replace(self.rules, **changes))


class Statistics(NamedTuple):
    """What the backward pass needs of each row's softmax, `[*batch, N, T]`."""

    log_sum_exp: Array
    # Only where scores are unbounded: their maximum, times only the `power_of_two` in `Scores.factor`, and
    # the log of the sum below it.
    maximum: Array | None = None
    log_sum: Array | None = None
    largest: Array | None = None  # The largest visible score, if the caller asks for it.
    remainder: Array | None = None  # Shaped like the output: what rounding took from it.

    @classmethod
    def declare(cls, rows: Any, rules: Rules) -> "Statistics":
        """Those of single rows that the rules need, each like `rows`."""
        apart = rows if rules.unbounded else None
        return cls(rows, apart, apart, rows if rules.keeps_largest else None)


class Result(NamedTuple):
    output: Array  # [*batch, T, N, Hv]
    statistics: Statistics


def rounded_result(problem: Problem, output: Array, statistics: Statistics) -> Result:
    """From an output that may still be wide."""
    dtype = problem.output_dtype
    if not problem.keeps_remainder or output.dtype == dtype:
        return Result(output.astype(dtype), statistics)
    rounded = lax.optimization_barrier(output.astype(dtype))  # Or XLA may skip the rounding.
    return Result(
        rounded, statistics._replace(remainder=(output - rounded.astype(output.dtype)).astype(dtype))
    )


def unrounded(result: Result) -> Array:
    """The output in the dtype of the statistics, with its remainder if that was kept."""
    dtype, remainder = result.statistics.log_sum_exp.dtype, result.statistics.remainder
    return (
        result.output.astype(dtype)
        if remainder is None
        else result.output.astype(dtype) + remainder.astype(dtype)
    )


def without_padding(statistics: Statistics, rules: Rules) -> Statistics:
    """Rows past the lengths do not see the sinks either."""
    if rules.sinks is None:
        return statistics
    is_padding = rules.band.is_padding()
    return statistics._replace(log_sum_exp=jnp.where(is_padding, -jnp.inf, statistics.log_sum_exp))


class Cotangents(NamedTuple):
    output: Array
    log_sum_exp: Array | None


class Gradients(NamedTuple):
    query: Array
    key: Array
    value: Array
    operands: tuple[Array, ...]  # One for each `Wanted` leaf.


class Tangents(NamedTuple):
    """Of a problem's arrays. None stands for zeros."""

    query: Array | None
    key: Array | None
    value: Array | None
    operands: dict[int, Any]  # Operands and captures, by their place among the leaves of the score features.
    sinks: Array | None


# The leaves of `Rules.features`, by position, whose gradients are asked for.
type Wanted = tuple[int, ...]
