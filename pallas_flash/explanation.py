"""What a call would do, without running it."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_flash import attention, dispatch
from pallas_flash.core import plan
from pallas_flash.core.config import Config, completed
from pallas_flash.core.problem import Problem
from pallas_flash.tuning import keys, lookup


@dataclasses.dataclass(frozen=True, kw_only=True)
class Explanation:
    """The answer of `explain`.

    Attributes:
        implementation: The backend that would run.
        device: The name of the device that it would be compiled for.
        config: Its tile sizes. Fields that the backend has no use for are None.
        refused: For each backend that would have been preferred, why it cannot run the call.
        decodes: Whether the forward pass runs on the decode kernel, in place of `config`'s forward tiles.
        tuned: Those of `"forward"` and `"backward"` for which the tuning file has decided.
    """

    implementation: str
    device: str
    config: Config
    refused: Mapping[str, str]
    _survey: Callable[[], jax.Array] = dataclasses.field(repr=False, compare=False)
    decodes: bool = False
    tuned: tuple[str, ...] = ()
    _tuning_file: str | None = dataclasses.field(default=None, repr=False, compare=False)

    def blocks(self) -> np.ndarray:
        """The forward pass's blocks, `[B or 1, N or 1, query blocks, key blocks]`.

        0 is skipped, 1 masked and 2 whole. This needs the values of the masks, offsets and lengths, not just
        their shapes.
        """
        return np.asarray(self._survey())

    def __str__(self) -> str:
        tiles = ", ".join(f"{name}={size}" for name, size in dataclasses.asdict(self.config).items() if size)
        lines = [f"{self.implementation} on {self.device}" + f" ({tiles})" * bool(tiles)]
        lines += ["  forward pass on the decode kernel"] * self.decodes
        lines += [f"  {' and '.join(self.tuned)} pass as tuned in {self._tuning_file}"] * bool(self.tuned)
        return "\n".join(lines + [f"  not {name}: {reason}" for name, reason in self.refused.items()])


def explain(
    query: Any, key: Any, value: Any, bias: Any = None, mask: Any = None, **options: Any
) -> Explanation:
    """Says which backend `dot_product_attention` would take for these arguments, with which tiles, and why.

    Any array may be given as a `jax.ShapeDtypeStruct`. Bad arguments raise what the call itself would raise.
    """
    bound = inspect.signature(attention.dot_product_attention).bind(query, key, value, bias, mask, **options)
    bound.apply_defaults()
    inputs = {name: _shape_of(bound.arguments[name]) for name in ("query", "key", "value")}
    structure: Any
    leaves, structure = jax.tree.flatten({**bound.arguments, **inputs})
    shapes = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}

    def prepare(arrays: dict[int, jax.Array]) -> attention.Call:
        return attention.prepare(
            **structure.unflatten(arrays.get(index, leaf) for index, leaf in enumerate(leaves))
        )

    def survey() -> jax.Array:
        config = explanation.config
        if config.block_q is None or config.block_kv is None:
            raise ValueError(f"blocks() needs a call that is tiled here, got one for {explanation}")
        block = config.block_q, config.block_kv

        def run() -> jax.Array:  # Under `jit`, the arrays that the plan does not read are never made.
            return plan.survey(prepare(jax.tree.map(jnp.zeros_like, shapes)).problem, *block)

        for name in plan.DECIDED_BY:
            if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(bound.arguments[name])):
                raise ValueError(f"blocks() needs the values of {name}, got {bound.arguments[name]}")
        return jax.jit(run)()

    answers: list[Explanation] = []
    jax.eval_shape(lambda arrays: answers.append(_explain(prepare(arrays).tuned(), survey)), shapes)
    [explanation] = answers
    return explanation


def _explain(call: attention.Call, survey: Callable[[], jax.Array]) -> Explanation:
    implementation, options = call.method.implementation, call.method.options
    device = options.target.name
    if implementation == "cudnn" or call.is_empty:
        return Explanation(
            implementation=implementation or "xla", device=device, config=Config(), refused={}, _survey=survey
        )
    name, refused, _ = dispatch.choose(implementation, call.problem, options)
    share = _share_of_a_device(call)
    found = {pass_name: lookup.find(name, pass_name, share, options) for pass_name in keys.PASSES}
    winners = {pass_name: winner for pass_name, winner in found.items() if winner is not None}
    options = options._replace(config=functools.reduce(completed, winners.values(), options.config))
    config, decodes = dispatch.configure(name, share, options), dispatch.decodes(name, share, options)
    return Explanation(
        implementation=name,
        device=device,
        config=config,
        refused=refused,
        decodes=decodes,
        tuned=tuple(winners),
        _survey=survey,
        _tuning_file=options.tuning.path,
    )


def _share_of_a_device(call: attention.Call) -> Problem:
    """Over the batch and heads of an Explicit mesh. On an Auto mesh, only the compiler will know."""
    problem, split = call.problem, call.split
    if split is None:
        return problem
    batch = [size // split.count(axes) for size, axes in zip(problem.batch_shape, split.batch, strict=True)]
    heads = problem.num_heads // split.count(split.heads)
    key_heads = heads // math.gcd(heads, problem.group_size)

    def share(x: jax.Array, heads: int) -> Any:
        return jax.ShapeDtypeStruct((*batch, x.shape[-3], heads, x.shape[-1]), x.dtype)

    key, value = share(problem.key, key_heads), share(problem.value, key_heads)
    return dataclasses.replace(problem, query=share(problem.query, heads), key=key, value=value)


def _shape_of(x: Any) -> Any:
    if not isinstance(x, jax.Array | np.ndarray):
        return x
    return jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype, sharding=_named_sharding(x))


def _named_sharding(x: Any) -> Any:
    sharding = jax.typeof(x).sharding
    return None if sharding.mesh.empty else sharding
