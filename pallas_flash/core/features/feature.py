"""What every mask and score feature declares, and what it may ask of the call that it is part of."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from pallas_flash.core import checks
from pallas_flash.core.features.coordinates import Coordinates
from pallas_flash.core.features.functions import Context, UserFunction, trace_function
from pallas_flash.core.operands import Shape


class Feature:
    argument: ClassVar[str]  # Its name in a call, in errors and in the tuning file.
    # Whether it can run on a sequence that is spread over a ring of devices. The ring moves `Coordinates`,
    # and cuts a mask that is one operand for the queries and then one for the keys.
    fits_a_ring: ClassVar[bool] = False

    @classmethod
    def read(cls, given: Any, call: "Reader") -> Iterable[Self]:
        """Checks the argument, which is not None, and makes the feature of it."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Reader:
    shape: Shape  # Of the scores.
    dtype: Any  # Of the scores.
    key_heads: int
    query_offset: Any
    in_pass: Context  # In which a user function will be evaluated.
    # Traced booleans, for faults that cannot be raised while tracing. If one is true, all results are NaN.
    faults: list[Array] = dataclasses.field(default_factory=list)

    @property
    def batch_shape(self) -> Shape:
        return self.shape[:-3]

    def offset(self, limit: int = checks.OFFSET_LIMIT) -> Array | None:
        if isinstance(self.query_offset, int) and self.query_offset == 0:
            return None
        return checks.check_offset(self.query_offset, self.batch_shape, limit)

    def batches(self) -> Array:
        return jnp.arange(math.prod(self.batch_shape), dtype=jnp.int32).reshape(*self.batch_shape, 1, 1, 1)

    def heads(self) -> Array:
        count = self.shape[-3]
        return jnp.arange(count, dtype=jnp.int32).reshape(*[1] * len(self.batch_shape), count, 1, 1)

    def function(
        self, name: str, function: Callable[..., Any], leading: list[Any], result: Any
    ) -> tuple[UserFunction, Coordinates]:
        """Traces `function(*leading, b, h, i, j)`."""
        arguments = [*leading, *[jnp.int32] * 4]
        traced = trace_function(name, function, arguments, result, len(self.batch_shape), self.in_pass)
        uses_batch, uses_head, uses_query, _ = traced.program.used_arguments[-4:]
        return traced, Coordinates(
            self.batches() if uses_batch else None,
            self.heads() if uses_head else None,
            self.offset() if uses_query else None,
        )
