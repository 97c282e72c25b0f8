"""From the arguments of an attention call to a checked `Problem`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.ptx import private
from pallas_flash.core import checks
from pallas_flash.core.features.band import Band
from pallas_flash.core.features.dropout import read_dropout
from pallas_flash.core.features.feature import Feature, Reader
from pallas_flash.core.features.masks import Mask
from pallas_flash.core.features.scores import Rescale, ScoreFeature
from pallas_flash.core.numerics.fp8 import check_quantization
from pallas_flash.core.problem import Problem, Rules

# The arguments that place queries and keys, and so decide what the band hides.
POSITIONS = ("query_offset", "query_seq_lengths", "key_value_seq_lengths", "local_window_size")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """The arguments that say what to compute, as the user gave them. See `dot_product_attention`."""

    features: Mapping[type[Feature], Any] = dataclasses.field(default_factory=dict)  # As they apply.
    scale: Any = None
    is_causal: Any = False
    query_seq_lengths: Any = None
    key_value_seq_lengths: Any = None
    local_window_size: Any = None
    query_offset: Any = 0
    sinks: Any = None
    dropout_rate: Any = 0.0
    dropout_rng: Any = None
    broadcast_dropout: Any = False
    quantization: Any = None
    precision: Any = None
    return_max_logit: Any = False
    precise_backward: Any = False

    def given(self) -> dict[str, Any]:
        """By name, those that differ from their defaults."""
        own = ((f.name, getattr(self, f.name), f.default) for f in dataclasses.fields(self)[1:])
        features = ((kind.argument, value, None) for kind, value in self.features.items())
        return {name: value for name, value, default in (*features, *own) if not _is_default(value, default)}


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, int | float) and value == default)


def decides_blocks(name: str) -> bool:
    """Whether an argument's values, and not only its shape, decide which blocks are skipped."""
    return name in (*POSITIONS, *(mask.argument for mask in Mask.__subclasses__()))


def make_problem(query: Array, key: Array, value: Array, given: Arguments) -> Problem:
    """For inputs that have been checked. Only their shapes and dtypes are read."""
    *batch_shape, num_queries, num_heads, head_size = query.shape
    shape = (*batch_shape, num_heads, num_queries, key.shape[-3])
    call = Reader(
        shape,
        checks.at_least_float32(query.dtype),
        key.shape[-2],
        given.query_offset,
        private.unchecked_variance,
    )
    constant_scale, given_scale, other_scale = _read_scale(given.scale, head_size, call)
    arguments: dict[type[Feature], Any] = {Rescale: other_scale, **given.features}
    features = [x for kind, value in arguments.items() if value is not None for x in kind.read(value, call)]
    rules = Rules(
        _read_band(given, call),
        tuple(x for x in features if isinstance(x, Mask)),
        tuple(x for x in features if isinstance(x, ScoreFeature)),
        None if given.sinks is None else checks.per_head("sinks", given.sinks, shape).astype(call.dtype),
        read_dropout(given.dropout_rate, given.dropout_rng, given.broadcast_dropout, call),
        constant_scale,
        given_scale,
        quantization=check_quantization(given.quantization, query, key, given.precision),
        keeps_largest=checks.as_flag("return_max_logit", given.return_max_logit),
        precise=checks.as_flag("precise_backward", given.precise_backward),
    )
    if rules.precise and rules.quantization is not None:
        raise ValueError(f"precise_backward=True needs quantization=None, got {given.quantization}")
    for fault in call.faults:
        query = query * jnp.where(fault, jnp.nan, 1).astype(query.dtype)
    precision = None if rules.quantization else checks.check_precision(given.precision)
    return Problem(query, key, value, rules, precision)


def _read_scale(scale: Any, head_size: int, call: Reader) -> tuple[float, Array | None, Any]:
    """`Rules.constant_scale`, `Rules.given_scale`, and any scale that has to be a feature."""
    default = max(head_size, 1) ** -0.5
    if scale is not None and not (checks.is_number(scale) and 0 < scale < math.inf):
        return 1.0, None, scale
    if scale is None or math.isclose(scale, default, rel_tol=1e-15):
        return default, None, None
    return 1.0, None if scale == 1 else jnp.full((1,) * len(call.shape), float(scale), call.dtype), None


def _read_band(given: Arguments, call: Reader) -> Band:
    def lengths(name: str, lengths: Any) -> Array | None:
        return None if lengths is None else checks.per_sequence(name, lengths, call.batch_shape)

    (left, right), (traced_left, traced_right) = checks.split_window(given.local_window_size, len(call.shape))
    if checks.as_flag("is_causal", given.is_causal):
        right = 0 if right is None else min(right, 0)
        traced_right = None if traced_right is None else jnp.minimum(traced_right, 0)
    has_edge = any(side is not None for side in (left, right, traced_left, traced_right))
    offset = call.offset(limit=checks.POSITION_LIMIT)  # That is past every key.
    return Band(
        offset if has_edge else None,
        lengths("query_seq_lengths", given.query_seq_lengths),
        lengths("key_value_seq_lengths", given.key_value_seq_lengths),
        left,
        right,
        call.shape[-2],
        call.shape[-1],
        traced_left,
        traced_right,
    )
