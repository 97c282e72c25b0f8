"""The forward and the backward pass: who runs them, and what their derivatives are."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from pallas_flash.backends.xla import differentiable
from pallas_flash.core.numerics import quantization
from pallas_flash.core.numerics.gradient import sink_gradient
from pallas_flash.core.operands import Capture, is_capture, sum_to_shape
from pallas_flash.core.problem import Cotangents, Gradients, Problem, Result, Statistics, Tangents, Wanted
from pallas_flash.dispatch import Route
from pallas_flash.dispatch.target import Destination
from pallas_flash.transforms import symbolic
from pallas_flash.transforms.primitive import Pass, Positions, Tangent, as_function_of

OUTPUT_NAME, STATISTICS_NAME = "pallas_flash_output", "pallas_flash_statistics"


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a call's arrays lie: on one device, unless a subclass in `sharding` says otherwise."""

    def forward(self, problem: Problem, route: Route) -> Result:
        return Forward(route, self)(problem)

    def backward(
        self, problem: Problem, result: Result, cotangents: Cotangents, route: Route, wanted: Wanted
    ) -> Gradients:
        return Backward(route, wanted, self)(problem, result, cotangents)

    def varying_axes(self) -> frozenset[Any]:
        """The manual axes along which results differ, even for equal inputs."""
        return frozenset()

    # These run inside a pass, after every transformation has been applied to it.

    def run_forward(self, problem: Problem, route: Route) -> Result:
        return route.forward(problem)

    def run_backward(
        self, problem: Problem, result: Result, cotangents: Cotangents, route: Route, wanted: Wanted
    ) -> Gradients:
        return route.backward(problem, result, cotangents, wanted)

    def run_tangent(
        self, problem: Problem, result: Result, tangents: Tangents, route: Route
    ) -> tuple[Array, Array]:
        return route.tangent(problem, result, tangents)


@dataclasses.dataclass(frozen=True)
class Forward(Pass):
    """From a `Problem` to its `Result`."""

    route: Route
    placement: Placement = Placement()
    is_part: bool = False  # Whether the keys are only some of the row's. Then no checkpoint keeps the result.
    stands_in_for: Route | None = None  # The traced route, whose shapes the result must have.

    def __call__(self, *arguments: Any) -> Result:
        result = super().__call__(*arguments)
        return result if self.is_part else named(result)

    def run(self, *arguments: Any) -> Result:
        [problem] = arguments
        if symbolic.is_needed(problem.batch_shape):
            return symbolic.loop(self.run, problem.batch_shape, problem)
        result = self.placement.run_forward(problem, self.route)
        if self.stands_in_for is None:
            return result
        return _kept_as(result, apart=keeps_maximum(problem, self.stands_in_for))

    def off_gpu(self) -> Pass:
        return self._by(self.route.off_gpu())

    def on_gpu(self, destination: Destination, *arguments: Any) -> Pass:
        return self._by(self.route.on_gpu(destination, arguments[0]))

    def _by(self, route: Route) -> Pass:
        is_same = route == self.route
        return self if is_same else dataclasses.replace(self, route=route, stands_in_for=self.route)

    def smooth(self, *arguments: Any) -> list[Array]:
        [problem] = arguments
        if symbolic.is_needed(problem.batch_shape):
            return symbolic.loop(self.smooth, problem.batch_shape, problem)
        return list(differentiable.attend(_as_computed(problem), self.route.options))

    def shareable(self, *arguments: Any) -> list[bool]:
        return _shareable(arguments[0], ())

    def tangent(self, varied: Positions) -> Tangent:
        return ForwardTangent(self, varied)

    def pull_back(self, varied: Positions, arguments: Any, results: Any, cotangents: list[Any]) -> Any:
        """Reverse mode keeps the backend's own backward pass, even if it is reached through `jvp`."""
        [problem] = arguments
        operands = jax.tree.leaves(_positions(problem).rules.features)
        wanted = tuple(n for n, index in enumerate(operands) if index in varied)
        route = Route.choose(problem, self.route.options, wanted).announced()
        result = results if route == self.route else Forward(route, self.placement)(problem)
        given = cotangents_from(result, *(None if type(x) is ad.Zero else x for x in cotangents))
        gradients = Backward(route, wanted, self.placement)(problem, result, given)
        found = dict(zip(_gradient_positions(problem, wanted), jax.tree.leaves(gradients), strict=True))
        return [found[index] if index in found else sink_gradient(problem, result, given) for index in varied]


class ForwardTangent(Tangent):
    """On the route's kernels, which start from the forward pass's result."""

    of: Forward

    def run(self, *arguments: Any) -> list[Array]:
        [problem], result, given = arguments
        tangents = _tangents(problem, dict(zip(self.varied, given, strict=True)))
        if self.of.route.tangent_refusal(problem, tuple(tangents.operands)):
            return self.smooth(*arguments)
        run = functools.partial(self.of.placement.run_tangent, route=self.of.route)
        if symbolic.is_needed(problem.batch_shape):
            return list(symbolic.loop(run, problem.batch_shape, problem, result, tangents))
        return list(run(problem, result, tangents))

    def off_gpu(self) -> Pass:
        return dataclasses.replace(self, of=self.of.off_gpu())  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class FusedTangent(Pass):
    """One device's share of a `ForwardTangent`, which has met every transformation by then."""

    route: Route

    def smooth(self, *arguments: Any) -> list[Array]:
        return list(self.route.tangent(*arguments))

    def shareable(self, *arguments: Any) -> list[bool]:
        return [False] * len(jax.tree.leaves(arguments))


@dataclasses.dataclass(frozen=True)
class Backward(Pass):
    """From a `Problem`, a `Result` and `Cotangents` to `Gradients`."""

    route: Route
    wanted: Wanted
    placement: Placement = Placement()
    is_part: bool = False  # Whether the keys are only some of those that the result was computed over.
    stands_in: bool = False  # Whether the result has the shapes of another route's.

    def __call__(self, *arguments: Any) -> Gradients:
        problem, result, cotangents = arguments
        # A whole result only saves work: `smooth` takes its derivative from the problem.
        return super().__call__(problem, result if self.is_part else lax.stop_gradient(result), cotangents)

    def run(self, *arguments: Any) -> Gradients:
        problem, result, cotangents = arguments
        if symbolic.is_needed(problem.batch_shape):
            return self._loop(self.run, *arguments)
        if self.stands_in and keeps_maximum(problem, self.route):
            result = _kept_as(result, apart=True)
        route = dataclasses.replace(
            self.route, options=self.route.options._replace(has_all_keys=not self.is_part)
        )
        return self.placement.run_backward(problem, result, cotangents, route, self.wanted)

    def off_gpu(self) -> Pass:
        return dataclasses.replace(self, route=self.route.off_gpu())

    def on_gpu(self, destination: Destination, *arguments: Any) -> Pass:
        route = self.route.on_gpu(destination, arguments[0])
        return self if route == self.route else dataclasses.replace(self, route=route, stands_in=True)

    def _loop(self, run: Callable[..., Any], problem: Problem, *rest: Any) -> Gradients:
        """An operand that the batch shares gets the sum of its gradients."""
        query, key, value, *each = jax.tree.leaves(symbolic.loop(run, problem.batch_shape, problem, *rest))
        operands = jax.tree.leaves(problem.rules.features)
        pairs = zip(self.wanted, each, strict=True)
        return Gradients(query, key, value, tuple(sum_to_shape(x, operands[n].shape) for n, x in pairs))

    def smooth(self, *arguments: Any) -> list[Array]:
        problem, result, cotangents = arguments
        if symbolic.is_needed(problem.batch_shape):
            return jax.tree.leaves(self._loop(self.smooth, *arguments))
        objective = differentiable.part_objective if self.is_part else differentiable.objective
        function, values = as_function_of(
            _gradient_positions(problem, self.wanted),
            lambda problem: objective(_as_computed(problem), result, cotangents, self.route.options),
            problem,
        )
        return list(jax.grad(function, tuple(range(len(values))))(*values))

    def shareable(self, *arguments: Any) -> list[bool]:
        return _shareable(arguments[0], self.wanted) + [False] * len(jax.tree.leaves(arguments[1:]))


def named(result: Result) -> Result:
    """Lets a policy of `jax.checkpoint` keep the result."""
    statistics = jax.tree.map(lambda x: checkpoint_name(x, STATISTICS_NAME), result.statistics)
    return Result(checkpoint_name(result.output, OUTPUT_NAME), statistics)


def keeps_maximum(problem: Problem, route: Route) -> bool:
    """Whether the route's statistics hold a row's maximum and sum apart."""
    return jax.eval_shape(Forward(route, is_part=True), problem).statistics.maximum is not None


def statistics_from(log_sum_exp: Array, *, apart: bool) -> Statistics:
    """Statistics that any backend can read: a maximum of zero is the same in every unit."""
    return Statistics(log_sum_exp, *((jnp.zeros_like(log_sum_exp), log_sum_exp) if apart else ()))


def _kept_as(result: Result, *, apart: bool) -> Result:
    if apart == (result.statistics.maximum is not None):
        return result
    _, maximum, log_sum, *_ = statistics_from(result.statistics.log_sum_exp, apart=apart)
    return result._replace(statistics=result.statistics._replace(maximum=maximum, log_sum=log_sum))


def cotangents_from(result: Result, d_output: Array | None, d_log_sum_exp: Array | None) -> Cotangents:
    return Cotangents(jnp.zeros_like(result.output) if d_output is None else d_output, d_log_sum_exp)


def _as_computed(problem: Problem) -> Problem:
    """Under quantization, with the inputs rounded as the forward pass rounds them."""
    if problem.rules.quantization is None:
        return problem
    return quantization.straight_through(problem, problem.query.dtype)


def _positions(problem: Problem) -> Any:
    """The problem with each leaf replaced by its position."""
    structure: Any = jax.tree.structure(problem)
    return structure.unflatten(range(structure.num_leaves))


def _tangents(problem: Problem, given: dict[int, Array]) -> Tangents:
    """From the tangents of the problem's leaves, by position."""
    positions = _positions(problem)
    leaves = jax.tree.leaves(positions.rules.features, is_leaf=is_capture)
    operands = {
        index: Capture(given[at]) if is_capture(leaf) else given[at]
        for index, (leaf, at) in enumerate(zip(leaves, jax.tree.leaves(leaves), strict=True))
        if at in given
    }
    query, key, value, sinks = map(
        given.get, (positions.query, positions.key, positions.value, positions.rules.sinks)
    )
    return Tangents(query, key, value, operands, sinks)


def _gradient_positions(problem: Problem, wanted: Wanted) -> Positions:
    """The leaves of the problem to which the leaves of `Gradients` belong."""
    positions = _positions(problem)
    operands = jax.tree.leaves(positions.rules.features)
    return (positions.query, positions.key, positions.value, *(operands[n] for n in wanted))


def _shareable(problem: Problem, wanted: Wanted) -> list[bool]:
    """Operands stay shared, unless each element of the batch is owed a gradient of its own."""
    owed = _gradient_positions(problem, wanted)
    return [index not in owed for index in jax.tree.leaves(_positions(problem))]
