"""The features that change scores. Each is an elementwise function; the backward pass takes its `jax.vjp`."""

import abc
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_flash.core import checks
from pallas_flash.core.features.coordinates import Coordinates
from pallas_flash.core.features.feature import Feature, Reader
from pallas_flash.core.features.functions import UserFunction
from pallas_flash.core.operands import pytree, static
from pallas_flash.core.tile import Tile

type Factor = Array | float

_NO_CAP = 2.0**36  # Stands for an infinite one: it changes no score that the softmax can take.
# Of `(tanh(u) - u tanh'(u)) / u³`, in u².
_SERIES: Any = 2 / 3, -8 / 15, 34 / 105, -496 / 2835, 2764 / 31185, -87376 / 2027025
_SERIES_LIMIT = 0.5  # Up to this u, the series is within 1e-5.


class Scores(NamedTuple):
    """The scores `values * factor`, for a positive factor.

    The product is left undone, because the softmax can fold it into a multiplication that it needs anyway.
    """

    values: Array
    factor: Factor
    drop: Callable[[Array], Array] = lambda weights: weights  # For the weights that they become.
    weight_dtype: Any = None  # If given, the softmax sums the weights as they will be rounded, to this.
    keeps_largest: bool = False  # Whether each row's true maximum is asked for.

    def multiplied(self) -> Array:
        is_one = isinstance(self.factor, float) and self.factor == 1
        return self.values if is_one else self.values * self.factor


class ScoreFeature(Feature, abc.ABC):
    # Whether the feature can push a whole row so far from zero that float32 cannot hold `max + log(sum)`.
    unbounded: ClassVar[bool] = False
    has_any_slope: ClassVar[bool] = False  # Whether its slope can be far from 1 throughout.

    @abc.abstractmethod
    def apply(self, scores: Scores, tile: Tile) -> Array:
        """The new scores, divided by `factor`. The feature's operands have been read on `tile`."""

    def trained(self, scores: Scores, tile: Tile, factor: Factor) -> Array:
        """`apply`, under a first derivative by operands. `factor` is the feature's own, held constant."""
        return self.apply(scores, tile)

    def factor(self, before: Factor) -> Factor:
        return 1.0


@pytree
class Rescale(ScoreFeature):
    """A scale that is traced, zero or negative, and so cannot wait until after the row maximum is taken."""

    scale: Array
    has_any_slope = True
    argument = "scale"
    fits_a_ring = True

    @classmethod
    def read(cls, given: Any, call: Reader) -> Iterator[Self]:
        scale = checks.as_array("scale", given, jnp.floating, jnp.integer)
        if scale.size != 1:
            raise ValueError(f"scale must be a scalar, got shape {scale.shape}")
        yield cls(scale.astype(call.dtype).reshape((1,) * len(call.shape)))

    def apply(self, scores: Scores, tile: Tile) -> Array:
        return scores.values * self.scale

    def factor(self, before: Factor) -> Factor:
        return before


@pytree
class SoftCap(ScoreFeature):
    known: float | None = static()
    traced: Array | None = None
    argument = "logits_soft_cap"
    fits_a_ring = True

    @classmethod
    def read(cls, given: Any, call: Reader) -> Iterator[Self]:
        if not checks.is_number(given):
            yield cls(None, _traced_cap(given, call))
        elif not given > 0:
            raise ValueError(f"logits_soft_cap must be positive, or None, got {given}")
        elif given < math.inf:
            yield cls(float(given))

    @property
    def cap(self) -> Any:
        return self.known if self.traced is None else self.traced

    def apply(self, scores: Scores, tile: Tile) -> Array:
        return jnp.tanh(scores.values * (scores.factor / self.cap))

    def trained(self, scores: Scores, tile: Tile, factor: Factor) -> Array:
        if self.traced is None:
            return self.apply(scores, tile)
        return _capped(scores.values * (scores.factor / factor), self.traced * (1 / factor))

    def factor(self, before: Factor) -> Factor:
        return self.cap


@jax.custom_jvp
def _capped(u: Array, cap: Array) -> Array:
    """`cap * tanh(u / cap)`, at a cap of 1."""
    return jnp.tanh(u)


@_capped.defjvp
def _capped_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """For small u, the two terms of the derivative by the cap agree to within the error of tanh."""
    u, capped = primals[0], jnp.tanh(primals[0])
    slope, is_small = 1 - capped * capped, jnp.abs(u) < _SERIES_LIMIT
    series = functools.reduce(lambda total, term: total * (u * u) + term, _SERIES[::-1])
    by_cap = jnp.where(is_small, u * u * u * series, capped - u * slope)
    return capped, slope * tangents[0] + by_cap * tangents[1]


def _traced_cap(given: Any, call: Reader) -> Array:
    """One that turns out not to be positive makes every score NaN."""
    cap = checks.as_array("logits_soft_cap", given, jnp.floating, jnp.integer)
    if cap.shape != ():
        raise ValueError(f"logits_soft_cap must be a scalar, got shape {cap.shape}")
    if checks.is_readable(given) and not float(np.asarray(given)) > 0:
        raise ValueError(f"logits_soft_cap must be positive, or None, got {given}")
    cap = cap.astype(call.dtype)
    return jnp.where(cap > 0, jnp.minimum(cap, _NO_CAP), jnp.nan).reshape((1,) * len(call.shape))


@pytree
class Bias(ScoreFeature):
    values: Array
    unbounded = True
    argument = "bias"

    @classmethod
    def read(cls, given: Any, call: Reader) -> Iterator[Self]:
        bias = checks.as_array("bias", given, jnp.floating, jnp.integer, jnp.bool_)
        if bias.dtype == jnp.bool_:
            checks.warn(
                "bias is boolean, so it adds 1 to the scores where it is true, and hides nothing. "
                "To hide keys, pass it as mask, which is the argument after bias."
            )
        bias = bias.astype(call.dtype) if bias.itemsize == 8 else bias
        yield cls(checks.score_operand("bias", bias, call.shape))

    def apply(self, scores: Scores, tile: Tile) -> Array:
        return scores.multiplied() + self.values.astype(scores.values.dtype)


@pytree
class Alibi(ScoreFeature):
    slopes: Array
    coordinates: Coordinates
    argument = "alibi_slopes"
    fits_a_ring = True

    @classmethod
    def read(cls, given: Any, call: Reader) -> Iterator[Self]:
        slopes = checks.per_head("alibi_slopes", given, call.shape, or_per_sequence=True)
        yield cls(slopes.astype(call.dtype), Coordinates(None, None, call.offset()))

    def apply(self, scores: Scores, tile: Tile) -> Array:
        _, _, queries, keys = self.coordinates.of(tile)
        return scores.multiplied() - self.slopes * jnp.abs((queries - keys).astype(scores.values.dtype))


@pytree
class ScoreFunction(ScoreFeature):
    """`score_mod(s, b, h, i, j)`."""

    function: UserFunction
    coordinates: Coordinates
    unbounded = True
    has_any_slope = True
    argument = "score_mod"

    @classmethod
    def read(cls, given: Any, call: Reader) -> Iterator[Self]:
        yield cls(*call.function("score_mod", given, [call.dtype], call.dtype))

    def apply(self, scores: Scores, tile: Tile) -> Array:
        return tile.call(self.function, scores.multiplied(), *self.coordinates.of(tile))

    def with_its_reads(self, tile: Tile) -> UserFunction:
        """The function, in a form that reads its captures itself, and so has derivatives by them."""
        return self.function
