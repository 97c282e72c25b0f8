"""A call whose arguments have been checked, and its way to a result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_flash.api.arguments import Arguments, make_problem
from pallas_flash.backends import cudnn
from pallas_flash.core import checks
from pallas_flash.core.config import Config, Options
from pallas_flash.core.operands import Shape
from pallas_flash.core.problem import Problem
from pallas_flash.dispatch.implementation import resolve_implementation
from pallas_flash.dispatch.route import is_proven
from pallas_flash.dispatch.target import find_target
from pallas_flash.dispatch.tuning import lookup
from pallas_flash.sharding import explicit, replication
from pallas_flash.sharding.auto import AutoMesh
from pallas_flash.sharding.layouts import Split, mesh_of
from pallas_flash.transforms import autodiff, symbolic
from pallas_flash.transforms.autodiff import Returned
from pallas_flash.transforms.passes import Placement


@dataclasses.dataclass(frozen=True)
class Call:
    arguments: Arguments
    problem: Problem
    options: Options
    output_shape: Shape  # As the user's query and value have it.
    split: Split | None  # How it divides over the Explicit axes of its mesh, if there are any.
    placement: Placement = dataclasses.field(default_factory=AutoMesh)

    @classmethod
    def of(
        cls,
        query: Any,
        key: Any,
        value: Any,
        arguments: Arguments,
        implementation: str | None,
        config: Config | None,
        deterministic_backward: bool,
        forward_mode: bool,
        return_residual: bool,
    ) -> "Call":
        implementation = resolve_implementation(implementation)
        if config is not None and not isinstance(config, Config):
            raise TypeError(f"config must be a pallas_flash.Config or None, got {config!r}")
        symbolic.check_sizes(query=query, key=key, value=value)
        problem = _without_empty_heads(make_problem(*checks.check_inputs(query, key, value), arguments))
        target = find_target(problem.query)
        options = Options(
            target,
            config or Config(),
            checks.as_flag("deterministic_backward", deterministic_backward),
            implementation,
            checks.as_flag("forward_mode", forward_mode),
            checks.as_flag("return_residual", return_residual),
            is_proven=is_proven(target),
        )
        if implementation == "cudnn" and (reason := cudnn.refusal(problem, arguments.given(), options)):
            raise ValueError(f"implementation='cudnn' cannot run this call: {reason}.")
        output_shape = (*np.shape(query)[:-1], np.shape(value)[-1])
        return cls(arguments, problem, options, output_shape, explicit.find_split(problem))

    @property
    def is_empty(self) -> bool:
        return 0 in self.problem.score_shape

    def tuned(self) -> "Call":
        """With the tuning file's winners, among which each pass looks for its own. A ring takes none."""
        is_ring = self.split is not None and self.split.is_ring
        if is_ring or self.options.implementation == "cudnn":
            return self
        tuning = lookup.load(self.options.target.name)
        return dataclasses.replace(self, options=self.options._replace(tuning=tuning))

    def run(self) -> Any:
        """Returns what the user asked for."""
        output, residual, largest = self._attend()
        output = output[..., : self.output_shape[-1]].reshape(self.output_shape)
        asked = residual if self.options.returns_residual else None, lax.stop_gradient(largest)
        rows = [x.mT.astype(jnp.float32).reshape(self.output_shape[:-1]) for x in asked if x is not None]
        return (output, *rows) if rows else output

    def _attend(self) -> Returned:
        problem, options = self.problem, self.options
        if self.is_empty:
            return _attend_to_nothing(problem)
        if options.implementation == "cudnn":
            output, residual = cudnn.attend(problem, self.arguments.given(), options.returns_residual)
            return Returned(output, jax.tree.map(jnp.matrix_transpose, residual), None)
        replication.announce(replication.on_mixed_mesh(mesh_of(problem)))
        if self.split is None:
            return autodiff.attend(problem, options, self.placement)
        return explicit.attend(problem, options, self.placement, self.split)


def _attend_to_nothing(problem: Problem) -> Returned:
    sinks, nothing = problem.rules.sinks, jnp.full(problem.score_shape[:-1], -jnp.inf, jnp.float32)
    alone = nothing if sinks is None else jnp.broadcast_to(sinks[..., 0], nothing.shape)
    residual = jnp.where(problem.rules.band.is_padding(), -jnp.inf, alone)
    output = jnp.zeros(problem.output_shape, problem.output_dtype)
    return Returned(output, residual, nothing if problem.rules.keeps_largest else None)


def _without_empty_heads(problem: Problem) -> Problem:
    """A head of size 0 acts as one that holds a single zero."""
    inputs = problem.query, problem.key, problem.value
    query, key, value = (x if x.shape[-1] else jnp.zeros((*x.shape[:-1], 1), x.dtype) for x in inputs)
    return dataclasses.replace(problem, query=query, key=key, value=value)


def then[**P](finish: Callable[[Any], Any]) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """The decorated function only reads its arguments. Tools reach that step with `inspect.unwrap`."""

    def decorate(prepare: Callable[P, Any]) -> Callable[P, Any]:
        @functools.wraps(prepare)
        def run(*args: P.args, **kwargs: P.kwargs) -> Any:
            return finish(prepare(*args, **kwargs))

        return run

    return decorate
