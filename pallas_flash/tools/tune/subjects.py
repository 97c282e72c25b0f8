"""What a search is about: for each pass, its arguments, its candidates, how it runs, and what is right."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from pallas_flash.api.cached import CachedCall
from pallas_flash.api.call import Call
from pallas_flash.cache import passes
from pallas_flash.core.config import Config, Key, Tuning
from pallas_flash.core.features.rotary import Rotation
from pallas_flash.core.numerics.fp8 import E4M3
from pallas_flash.core.pages import CachedProblem
from pallas_flash.core.problem import Cotangents, Problem, Result, Tangents
from pallas_flash.dispatch import Route
from pallas_flash.dispatch.tuning import keys
from pallas_flash.tools import reference
from pallas_flash.tools.tune import accuracy
from pallas_flash.tools.tune.candidates import Candidate, candidates, listed
from pallas_flash.tools.tune.inputs import Draw
from pallas_flash.transforms.passes import Backward, Forward


class Plan(NamedTuple):
    key: Key
    candidates: list[Candidate]  # The built-in choice first. Empty for a pass that runs in plain JAX.
    tolerance: float


class Subject:
    """Made while the call is traced. It keeps none of the call's arrays."""

    route: Route
    plan: Plan

    def arguments(self, call: Any, draw: Draw) -> tuple[Any, ...]:
        return (call.problem,)

    def run(self, route: Route, *arguments: Any) -> Any:
        raise NotImplementedError

    def expect(self, *arguments: Any) -> Any:
        """The same results, from the portable backend in float32."""
        raise NotImplementedError

    def trying(self, config: Config) -> Route:
        """The route as it would be if this candidate had won."""
        key = self.plan.key
        winners = frozenset({(key, keys.canonical(keys.fields_of(config, key.pass_name)))})
        return dataclasses.replace(
            self.route, options=self.route.options._replace(tuning=Tuning(None, winners))
        )


class ForwardPass(Subject):
    def __init__(self, call: Call) -> None:
        self.route = _route_of(call)
        self.plan = _plan(self.route, "forward", call.problem)

    def run(self, route: Route, *arguments: Any) -> Result:
        return Forward(route)(*arguments)

    def expect(self, *arguments: Any) -> Result:
        return Forward(reference.portable(self.route))(reference.widened(*arguments))


class BackwardPass(Subject):
    def __init__(self, call: Call) -> None:
        self.route = _route_of(call)
        if call.problem.query.dtype == E4M3:
            raise ValueError("passes must be ('forward',) for float8_e4m3fn inputs, which have no gradients")
        self.plan = _plan(self.route, "backward", call.problem)

    def arguments(self, call: Call, draw: Draw) -> tuple[Problem, Result, Cotangents]:
        result = Forward(self.route)(call.problem)
        return call.problem, result, Cotangents(draw(result.output), None)

    def run(self, route: Route, *arguments: Any) -> Any:
        return Backward(route, ())(*arguments)

    def expect(self, *arguments: Any) -> Any:
        route, problem = reference.portable(self.route), reference.widened(arguments[0])
        result = Forward(route)(problem)
        return Backward(route, ())(
            problem, result, Cotangents(arguments[2].output.astype(result.output.dtype), None)
        )


class TangentPass(Subject):
    """With tangents for query, key and value."""

    def __init__(self, call: Call) -> None:
        self.route = _route_of(call)
        key = keys.key_of(self.route.backend, "tangent", call.problem, call.options)
        self.plan = Plan(
            key, listed(self.route.tangent_choices(call.problem)), accuracy.tolerance(call.problem)
        )

    def arguments(self, call: Call, draw: Draw) -> tuple[Problem, Result, Tangents]:
        problem = call.problem
        tangents = Tangents(draw(problem.query), draw(problem.key), draw(problem.value), {}, None)
        return problem, Forward(self.route)(problem), tangents

    def run(self, route: Route, *arguments: Any) -> accuracy.Arrays:
        return {"the tangent": route.tangent(*arguments)[0]}

    def expect(self, *arguments: Any) -> accuracy.Arrays:
        problem, forward = reference.widened(arguments[0]), Forward(reference.portable(self.route))
        attend = lambda q, k, v: forward(dataclasses.replace(problem, query=q, key=k, value=v)).output
        tangents = tuple(map(reference.widen, arguments[2][:3]))
        return {"the tangent": jax.jvp(attend, (problem.query, problem.key, problem.value), tangents)[1]}


class CachePass(Subject):
    def __init__(self, call: CachedCall) -> None:
        if call.problem is None or call.route is None:
            raise ValueError(f"query must not be empty, got {call.step.query.shape}")
        if call.problem.batch_invariant:
            raise ValueError("batch_invariant must be False: such calls keep to the built-in tiles")
        self.route, plain = call.route, call.problem.without_cache()
        if (choices := passes.choices(call.problem, self.route)) is None:
            found = candidates(self.route.backend, "forward", plain, self.route.options)
        else:
            found = listed(choices)
        key = keys.key_of_cache(self.route.backend, call.problem, self.route.options)
        self.plan = Plan(key, found, accuracy.tolerance(plain))

    def run(self, route: Route, *arguments: Any) -> accuracy.Arrays:
        return {"the output": passes.attend(arguments[0], Rotation.of(None, 0), route).output}

    def expect(self, *arguments: Any) -> accuracy.Arrays:
        problem: CachedProblem = arguments[0]
        wide = {"query": reference.widen(problem.query), "precision": jax.lax.Precision.HIGHEST}
        return self.run(reference.portable(self.route), dataclasses.replace(problem, **wide))  # type: ignore[arg-type]


SUBJECTS: dict[str, Any] = {
    "forward": ForwardPass,
    "backward": BackwardPass,
    "tangent": TangentPass,
    "cache": CachePass,
}


def searches_for(passes: Sequence[str], *, has_cache: bool, forward_mode: bool) -> list[str]:
    """The names of the subjects that these of the forward and the backward pass stand for."""
    if has_cache and "forward" not in passes:
        raise ValueError(f"a call over a cache has only a forward pass, got the passes {passes}")
    return ["cache"] if has_cache else [*passes, *["tangent"] * (forward_mode and "forward" in passes)]


def _route_of(call: Call) -> Route:
    problem, options = call.problem, call.options
    if options.implementation == "cudnn":
        raise ValueError("implementation must be one of this library's own backends, got 'cudnn'")
    if call.is_empty:
        raise ValueError(f"query and key must not be empty, got {problem.query.shape}, {problem.key.shape}")
    backend = Route.choose(problem, options).announced().backend
    return Route(backend, options._replace(implementation=backend))


def _plan(route: Route, pass_name: str, problem: Problem) -> Plan:
    found = candidates(route.backend, pass_name, problem, route.options)
    return Plan(
        keys.key_of(route.backend, pass_name, problem, route.options), found, accuracy.tolerance(problem)
    )
