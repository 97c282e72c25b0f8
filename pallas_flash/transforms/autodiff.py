"""The one `custom_vjp`.

The forward rule saves the inputs, the output and the row statistics. The backward rule recomputes each tile.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from pallas_flash.core.config import Options
from pallas_flash.core.numerics import quantization
from pallas_flash.core.numerics.gradient import sink_gradient
from pallas_flash.core.operands import pytree, static
from pallas_flash.core.problem import Problem, Result, Wanted
from pallas_flash.dispatch import Route
from pallas_flash.transforms import passes
from pallas_flash.transforms.passes import Placement
from pallas_flash.transforms.primitive import vary, varying_axes
from pallas_flash.transforms.reverse_only import reverse_only

_SAVES_RESULTS = jax.checkpoint_policies.save_only_these_names(passes.OUTPUT_NAME, passes.STATISTICS_NAME)


def checkpoint_policy(primitive: Any, /, *types: Any, **parameters: Any) -> Any:
    """A policy for `jax.checkpoint` under which attention's forward pass runs once.

        layer = jax.checkpoint(layer, policy=pallas_flash.checkpoint_policy)

    It keeps the values named `"pallas_flash_output"` and `"pallas_flash_statistics"`, and nothing else.
    """
    return _SAVES_RESULTS(primitive, *types, **parameters)


class Returned(NamedTuple):
    """What a caller may see of a `Result`."""

    output: Array
    log_sum_exp: Array  # `[*batch, N, T]`
    largest: Array | None

    @classmethod
    def of(cls, result: Result) -> "Returned":
        return cls(result.output, result.statistics.log_sum_exp, result.statistics.largest)


def attend(problem: Problem, options: Options, placement: Placement) -> Returned:
    problem = vary(problem, varying_axes(problem) | placement.varying_axes())
    run: Any = _attend if options.forward_mode else _attend_in_reverse_mode
    if jax.sharding.get_abstract_mesh().manual_axes:  # Outside `jit`, `shard_map` cannot run these rules.
        run = jax.jit(run, static_argnums=(1, 2))
    return run(problem, options, placement)


def _attend(problem: Problem, options: Options, placement: Placement) -> Returned:
    if not options.forward_mode:  # Gradients go through `_forward_rule`.
        problem = problem.with_rules(precise=False)
        problem = problem if options.returns_residual else quantization.for_output_alone(problem)
    return Returned.of(placement.forward(problem, Route.choose(problem, options).announced()))


def _attend_in_reverse_mode(problem: Problem, options: Options, placement: Placement) -> Returned:
    return _attend_with_rules(reverse_only(problem), options, placement)


@pytree
class Saved:
    problem: Problem
    result: Result
    route: Route = static()
    wanted: Wanted = static()
    wants_sinks: bool = static()


def _forward_rule(primals: Any, options: Options, placement: Placement) -> tuple[Returned, Saved]:
    problem = custom_vjp_primal_tree_values(primals)
    leaves = enumerate(jax.tree.leaves(primals.rules.features))
    wanted = tuple(i for i, x in leaves if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating))
    route = Route.choose(problem, options, wanted).announced()
    result = placement.forward(problem, route)
    wants_sinks = primals.rules.sinks is not None and primals.rules.sinks.perturbed
    return Returned.of(result), Saved(problem, result, route, wanted, wants_sinks)


def _backward_rule(_: Options, placement: Placement, saved: Saved, given: Any) -> tuple[Problem]:
    problem, result = saved.problem, saved.result
    cotangents = passes.cotangents_from(
        result, *(None if isinstance(x, SymbolicZero) else x for x in given[:2])
    )
    gradients = placement.backward(problem, result, cotangents, saved.route, saved.wanted)
    operands = dict(zip(saved.wanted, gradients.operands, strict=True))
    structure: Any = jax.tree.structure(problem.rules.features)
    features = structure.unflatten(map(operands.get, range(structure.num_leaves)))
    sinks = sink_gradient(problem, result, cotangents) if saved.wants_sinks else None
    nothing = jax.tree.map(lambda _: None, problem.rules)
    d_problem = Problem(gradients.query, gradients.key, gradients.value, nothing, problem.precision)
    return (d_problem.with_rules(features=features, sinks=sinks),)


_attend_with_rules = jax.custom_vjp(_attend, nondiff_argnums=(1, 2))
_attend_with_rules.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
