"""What a call would do, without running it."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_flash.api import attention
from pallas_flash.api.arguments import POSITIONS, decides_blocks
from pallas_flash.api.call import Call
from pallas_flash.api.every_pair import why_every_pair
from pallas_flash.core import checks, plan
from pallas_flash.core.config import Config, completed
from pallas_flash.core.features.band import Band
from pallas_flash.core.operands import Shape, with_leaves
from pallas_flash.core.problem import Problem
from pallas_flash.dispatch import Route, loading
from pallas_flash.dispatch.tuning import keys, lookup
from pallas_flash.sharding import chunks
from pallas_flash.sharding.layouts import Split
from pallas_flash.sharding.summary import Summary, summarize


@dataclasses.dataclass(frozen=True, kw_only=True)
class Explanation:
    """The answer of `explain`.

    Attributes:
        implementation: The backend that would run.
        device: The name of the device that it would be compiled for.
        config: Its tile sizes. Fields that the backend has no use for are None.
        refused: For each backend that would have been preferred, why it cannot run the call.
        decodes: Whether the forward pass runs on a kernel for few queries, in place of `config`'s tiles.
        tuned: Those of `"forward"`, `"backward"` and `"tangent"` for which the tuning file has decided.
    """

    implementation: str
    device: str
    config: Config
    refused: Mapping[str, str]
    _survey: Callable[[], jax.Array] = dataclasses.field(repr=False, compare=False)
    decodes: bool = False
    tuned: tuple[str, ...] = ()
    _tuning_file: str | None = dataclasses.field(default=None, repr=False, compare=False)
    _count: Callable[[], int] = dataclasses.field(default=int, repr=False, compare=False)
    _remarks: tuple[str, ...] = dataclasses.field(default=(), repr=False, compare=False)
    _why_every_pair: str | None = dataclasses.field(default=None, repr=False, compare=False)
    _sharding: Summary = dataclasses.field(default=Summary(), repr=False)

    @property
    def context_parallelism(self) -> str | None:
        """Where devices divide the queries of a sequence: `"whole keys"`, `"gathered keys"` or `"ring"`."""
        return self._sharding.context_parallelism

    @property
    def replicated(self) -> str | None:
        """Which devices have to repeat each other's work, and why. The call warns of the same."""
        return self._sharding.replicated

    def flops(self) -> int:
        """The operations of the forward pass's two matmuls, which XLA's `cost_analysis` leaves out.

        It counts the pairs of query and key that `is_causal`, the window and the lengths leave visible, so it
        needs the values of the offsets and lengths. Other masks are not subtracted.
        """
        return self._count()

    def blocks(self) -> np.ndarray:
        """The forward pass's blocks, `[B or 1, N or 1, query blocks, key blocks]`.

        0 is skipped, 1 masked and 2 whole. This needs the values of the masks, offsets and lengths, not just
        their shapes.
        """
        return np.asarray(self._survey())

    def __str__(self) -> str:
        tiles = ", ".join(f"{name}={size}" for name, size in dataclasses.asdict(self.config).items() if size)
        lines = [f"{self.implementation} on {self.device}" + f" ({tiles})" * bool(tiles)]
        lines += [f"  {remark}" for remark in self._remarks]
        lines += [f"  {' and '.join(self.tuned)} pass as tuned in {self._tuning_file}"] * bool(self.tuned)
        lines += self._sharding.lines()
        lines += [f"  evaluated on every pair: {self._why_every_pair}"] * bool(self._why_every_pair)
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
    arguments = {**bound.arguments, **inputs}
    shapes = {i: x for i, x in enumerate(jax.tree.leaves(arguments)) if isinstance(x, jax.ShapeDtypeStruct)}

    def prepare(arrays: dict[int, jax.Array]) -> Call:
        return attention.prepare(**with_leaves(arguments, arrays))

    def survey() -> jax.Array:
        config = explanation.config
        if config.block_q is None or config.block_kv is None:
            raise ValueError(f"blocks() needs a call that is tiled here, got one for {explanation}")
        block = config.block_q, config.block_kv

        def run() -> jax.Array:  # Under `jit`, the arrays that the plan does not read are never made.
            return plan.survey(prepare(jax.tree.map(jnp.zeros_like, shapes)).problem, *block)

        need_values("blocks", filter(decides_blocks, bound.arguments))
        return jax.jit(run)()

    def count() -> int:
        need_values("flops", POSITIONS)
        band = jax.jit(lambda: prepare(jax.tree.map(jnp.zeros_like, shapes)).problem.rules.band)()
        return _flops(band, np.shape(inputs["query"]), np.shape(inputs["value"]))

    def need_values(method: str, names: Iterable[str]) -> None:
        for name in names:
            if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(bound.arguments[name])):
                raise ValueError(f"{method}() needs the values of {name}, got {bound.arguments[name]}")

    answers: list[Explanation] = []
    with _on_device_of(query):
        given = query, key, value
        jax.eval_shape(
            lambda arrays: answers.append(_explain(prepare(arrays).tuned(), survey, given)), shapes
        )
    [explanation] = answers
    return dataclasses.replace(explanation, _count=count)


def _on_device_of(x: Any) -> contextlib.AbstractContextManager[Any]:
    """A call runs on the device that its query is committed to, which a trace does not show."""
    is_committed = isinstance(x, jax.Array) and checks.is_concrete(x) and x.committed
    sharding = x.sharding if is_committed or isinstance(x, jax.ShapeDtypeStruct) else None
    if sharding is not None and not isinstance(sharding, jax.NamedSharding) and sharding.num_devices == 1:
        return jax.default_device(*sharding.device_set)
    return contextlib.nullcontext()


def _flops(band: Band, query: Shape, value: Shape) -> int:
    """Each visible pair takes a multiplication and an addition for each channel of key and value."""

    def per_sequence(x: Any, default: int) -> np.ndarray:
        return np.asarray([default] if x is None else x[..., 0, 0], np.int64)

    rows, num_keys = np.arange(query[-3]), value[-3]
    positions = rows + per_sequence(band.offset, 0)
    left, right = (None if side is None else np.asarray(side, np.int64).item() for side in band.sides)
    first = 0 if left is None else np.maximum(positions - left, 0)
    end = np.minimum(per_sequence(band.key_lengths, num_keys), num_keys)
    if right is not None:
        end = np.minimum(end, positions + right + 1)
    keys = np.maximum(end - first, 0) * (rows < per_sequence(band.query_lengths, len(rows)))
    pairs = int(np.broadcast_to(keys, (*(query[:-3] or (1,)), len(rows))).sum())
    return 2 * pairs * query[-2] * (query[-1] + value[-1])


def _explain(call: Call, survey: Callable[[], jax.Array], inputs: tuple[Any, ...]) -> Explanation:
    implementation, options = call.options.implementation, call.options
    device = options.target.name
    if implementation == "cudnn" or call.is_empty:
        return Explanation(
            implementation=implementation or "xla", device=device, config=Config(), refused={}, _survey=survey
        )
    route, share = Route.choose(call.problem, options), _share_of_a_device(call)
    found = {pass_name: lookup.find(route.backend, pass_name, share, options) for pass_name in keys.PASSES}
    winners = {pass_name: winner for pass_name, winner in found.items() if winner is not None}
    options = options._replace(config=functools.reduce(completed, winners.values(), options.config))
    config = loading.configure(route.backend, share, options)
    return Explanation(
        implementation=route.backend,
        device=device,
        config=config,
        refused=route.refused,
        decodes=route.decodes(share, options.config),
        tuned=(*winners, *["tangent"] * (options.forward_mode and route.tuned_tangent(share) is not None)),
        _survey=survey,
        _tuning_file=options.tuning.path,
        _sharding=summarize(call.problem, call.split, route, inputs),
        _remarks=(
            *(f"{name} pass {x}" for name in keys.PASSES for x in route.remarks(name, share, options.config)),
            *route.tangent_remarks(share),
        ),
        _why_every_pair=why_every_pair(call.problem, route.backend, config),
    )


def _share_of_a_device(call: Call) -> Problem:
    """What one launch gets of an Explicit mesh or a symbolic batch. On an Auto mesh, only XLA will know."""
    problem = call.problem
    split = call.split or Split(None, ((),) * len(problem.batch_shape), ())
    sizes = zip(problem.batch_shape, split.batch, strict=True)
    batch = [1 if jax.export.is_symbolic_dim(size) else size // split.count(axes) for size, axes in sizes]
    if call.split is None and tuple(batch) == problem.batch_shape:
        return problem
    heads = problem.num_heads // split.count(split.heads)
    key_heads = heads // math.gcd(heads, problem.group_size)

    def share(x: jax.Array, heads: int, parts: int = 1) -> Any:
        return jax.ShapeDtypeStruct((*batch, x.shape[-3] // parts, heads, x.shape[-1]), x.dtype)

    parts = 1 if split.is_ring else split.count(split.sequence)
    key, value = share(problem.key, key_heads), share(problem.value, key_heads)
    problem = dataclasses.replace(problem, query=share(problem.query, heads, parts), key=key, value=value)
    return problem if parts == 1 else chunks.placed(problem, jnp.int32(0))


def _shape_of(x: Any) -> Any:
    if not isinstance(x, jax.Array | np.ndarray):
        return x
    dtype, sharding = jax.typeof(x).dtype, jax.typeof(x).sharding
    return jax.ShapeDtypeStruct(x.shape, dtype, sharding=None if sharding.mesh.empty else sharding)
