"""One JAX primitive for every pass over the scores, closed under `vmap`, `jvp` and transposition.

A pass is a black box to JAX, so its loops and kernels never meet a transformation. Each rule answers with
another pass: under `vmap` the same one with one more batch axis, and under differentiation a `Tangent` or a
`Cotangent` of it.
"""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core as jax_core
from jax.interpreters import ad, batching, mlir

from pallas_flash.backends.gpu.ptx import private
from pallas_flash.core.operands import with_leaves
from pallas_flash.dispatch.target import Destination

# Leaves of a pass's arguments, by position.
type Positions = tuple[int, ...]


class Pass(abc.ABC):
    """A hashable function of pytrees, all of whose leaves start with the same batch axes."""

    def __call__(self, *arguments: Any) -> Any:
        return _call(self, *arguments)

    @abc.abstractmethod
    def smooth(self, *arguments: Any) -> list[Array]:
        """The leading leaves of the result, in code that JAX can differentiate. The rest are constants."""

    @abc.abstractmethod
    def shareable(self, *arguments: Any) -> list[bool]:
        """For each leaf, whether a batch axis of size 1 may stand for the whole batch."""

    def run(self, *arguments: Any) -> Any:
        return self.smooth(*arguments)

    def off_gpu(self) -> "Pass":
        """What runs instead, if the program turns out to be compiled for anything but a GPU."""
        return self

    def on_gpu(self, destination: Destination, *arguments: Any) -> "Pass":
        """What runs instead, if the program turns out to be compiled for a GPU that it was not traced for."""
        return self

    def tangent(self, varied: Positions) -> "Tangent":
        return Tangent(self, varied)

    def pull_back(self, varied: Positions, arguments: Any, results: Any, cotangents: list[Any]) -> Any:
        """The cotangents of the `varied` leaves. Those given may be `ad.Zero`."""
        return Cotangent(self, varied)(arguments, [ad.instantiate_zeros(x) for x in cotangents])


@dataclasses.dataclass(frozen=True)
class _Derivative(Pass):
    of: Pass
    varied: Positions

    def shareable(self, *arguments: Any) -> list[bool]:
        own = [may and index not in self.varied for index, may in enumerate(self.of.shareable(*arguments[0]))]
        return own + [False] * len(jax.tree.leaves(arguments[1:]))

    def on_gpu(self, destination: Destination, *arguments: Any) -> Pass:
        return dataclasses.replace(self, of=self.of.on_gpu(destination, *arguments[0]))

    def _function(self, arguments: Any) -> tuple[Callable[..., list[Array]], list[Array]]:
        return as_function_of(self.varied, lambda arguments: self.of.smooth(*arguments), arguments)


class Tangent(_Derivative):
    """Takes the arguments of a pass, its results (which only its transpose reads) and the tangents."""

    def smooth(self, *arguments: Any) -> list[Array]:
        primals, _, tangents = arguments
        function, values = self._function(primals)
        return jax.jvp(function, values, tangents)[1]


class Cotangent(_Derivative):
    """Takes the arguments of a pass and the cotangents of its results."""

    def smooth(self, *arguments: Any) -> list[Array]:
        primals, cotangents = arguments
        function, values = self._function(primals)
        return list(jax.vjp(function, *values)[1](cotangents))


def as_function_of[T](
    positions: Positions, function: Callable[[Any], T], tree: Any
) -> tuple[Callable[..., T], list[Array]]:
    """`function` with only the leaves at `positions` left open, and their present values."""
    leaves = jax.tree.leaves(tree)

    def restricted(*values: Array) -> T:
        return function(with_leaves(tree, dict(zip(positions, values, strict=True))))

    return restricted, [leaves[index] for index in positions]


def varying_axes(tree: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which any leaf differs between devices."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def vary[T](tree: T, axes: frozenset[Any]) -> T:
    """Marks every leaf as varying along `axes`. The transpose sums the gradients of those that did not."""

    def cast(x: Array) -> Array:
        missing = axes - varying_axes(x)
        return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(cast, tree)


_primitive = jax_core.Primitive("flash_attention")
_primitive.multiple_results = True
# A user function may hold operations that JAX expands late, such as `searchsorted`. `_lower` expands them.
_primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]


# `jit` makes identical layers share one trace and one lowering of each pass.
@functools.partial(jax.jit, static_argnums=0)
def _call(operation: Pass, *arguments: Any) -> Any:
    leaves, inputs = jax.tree.flatten(vary(arguments, varying_axes(arguments)))
    jaxpr, outputs = _trace(operation, inputs, [jax.typeof(x) for x in leaves])
    results = _primitive.bind(*leaves, operation=operation, jaxpr=jaxpr, inputs=inputs, outputs=outputs)
    return outputs.unflatten(results)


def _trace(operation: Pass, inputs: Any, types: Sequence[Any]) -> tuple[jax_core.ClosedJaxpr, Any]:
    """A pass has no collectives over manual axes, so inside it nothing needs to know what varies."""
    mesh, shapes = jax.sharding.get_abstract_mesh(), list(map(_plain, types))
    if any(x.sharding.mesh.explicit_axes for x in types):  # Under `vmap`, whose rule traces the pass anew.
        mesh = jax.sharding.AbstractMesh((), ())
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
    elif mesh.empty:  # A kernel cannot differentiate a mix of values with a mesh and without.
        mesh = next((x.sharding.mesh for x in types if x.sharding.mesh.size == 1), mesh)
    with private.unchecked_variance(), jax.sharding.use_abstract_mesh(mesh):
        jaxpr, shapes = jax.make_jaxpr(operation.run, return_shape=True)(*inputs.unflatten(shapes))
    return jaxpr, jax.tree.structure(shapes)


def _plain(aval: Any) -> Any:
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType())


def _evaluate(*leaves: Array, jaxpr: jax_core.ClosedJaxpr, **_: Any) -> Any:
    with private.unchecked_variance():
        return jax_core.jaxpr_as_fun(jaxpr)(*leaves)


def _result_types(first: Any, *_: Any, jaxpr: jax_core.ClosedJaxpr, **__: Any) -> tuple[list[Any], Any]:
    like = functools.partial(first.update, sharding=first.sharding.update(spec=jax.P()), weak_type=False)
    return [like(shape=x.shape, dtype=x.dtype) for x in jaxpr.out_avals], private.effects_of(jaxpr)


def _lower(context: Any, *values: Any, jaxpr: jax_core.ClosedJaxpr, **_: Any) -> Any:
    inner = context.replace(avals_in=jaxpr.in_avals, avals_out=jaxpr.out_avals)
    with private.unchecked_variance():
        lowered = mlir.lower_fun(_evaluate, multiple_results=True)(inner, *values, jaxpr=jaxpr)
    if inner.tokens_out is not None:
        context.set_tokens_out(inner.tokens_out)
    return lowered


def _lower_off_gpu(context: Any, *values: Any, operation: Pass, jaxpr: Any, inputs: Any, **_: Any) -> Any:
    if operation.off_gpu() != operation:
        jaxpr = _trace(operation.off_gpu(), inputs, context.avals_in)[0]
    return _lower(context, *values, jaxpr=jaxpr)


def _lower_on_gpu(context: Any, *values: Any, operation: Pass, jaxpr: Any, inputs: Any, **_: Any) -> Any:
    destination = _destination(context.module_context)
    if (suited := operation.on_gpu(destination, *inputs.unflatten(context.avals_in))) != operation:
        jaxpr = _trace(suited, inputs, context.avals_in)[0]
    # Mosaic GPU lowers for the default device, or else for Hopper, and LLVM aborts the process when it meets
    # Hopper's instructions in a kernel for an earlier GPU. On an Auto mesh this runs as late as `compile()`.
    gpus = list(destination.gpus.values())
    with jax.default_device(gpus[0]) if len(gpus) == 1 else contextlib.nullcontext():
        return _lower(context, *values, jaxpr=jaxpr)


def _destination(module: Any) -> Destination:
    devices = [] if module.backend is None else module.backend.local_devices() or module.backend.devices()
    gpus = {device.device_kind: device for device in reversed(devices) if device.platform == "gpu"}
    # JAX names a program's devices only if the trace has a partitioning rule already.
    axes = module.axis_context
    return Destination(gpus, getattr(axes, "num_devices", 1) == 1 or axes.device_assignment is not None)


def _batch(axis: Any, leaves: Any, mapped: Any, *, operation: Pass, inputs: Any, jaxpr: Any, **_: Any) -> Any:
    """The mapped axis becomes one more batch axis of a single call."""

    def call(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(_call(operation, *inputs.unflatten(leaves)))

    def call_with_axis(*leaves: Array) -> list[Array]:
        size = next(x.shape[0] for x, position in zip(leaves, mapped, strict=True) if position is not None)
        sizes = [1 if may else size for may in operation.shareable(*inputs.unflatten(leaves))]
        each = zip(leaves, mapped, sizes, strict=True)
        return call(*(jnp.broadcast_to(x, (n, *x.shape)) if at is None else x for x, at, n in each))

    if all(position is None for position in mapped):
        return call(*leaves), [None] * len(jaxpr.out_avals)
    leaves = [x if at is None else jnp.moveaxis(x, at, 0) for x, at in zip(leaves, mapped, strict=True)]
    if axis.size == 0:
        results = [jnp.zeros((0, *x.shape), x.dtype) for x in jaxpr.out_avals]
    elif names := axis.explicit_mesh_axis:
        specs = tuple(jax.P() if position is None else jax.P(names) for position in mapped)
        mesh = next(jax.typeof(x).sharding.mesh for x, spec in zip(leaves, specs, strict=True) if spec)
        with jax.sharding.use_abstract_mesh(mesh):
            run = jax.shard_map(call_with_axis, in_specs=specs, out_specs=jax.P(names), axis_names={*names})
            results = run(*leaves)
    else:
        results = call_with_axis(*leaves)
    return results, [0] * len(results)


def _differentiate(leaves: Any, tangents: Any, *, operation: Pass, inputs: Any, **_: Any) -> Any:
    arguments = inputs.unflatten(leaves)
    results = operation(*arguments)
    varied = tuple(i for i, x in enumerate(tangents) if type(x) is not ad.Zero and x.dtype != jax.float0)
    changes = operation.tangent(varied)(arguments, results, [tangents[i] for i in varied]) if varied else []
    flat = jax.tree.leaves(results)
    return flat, [*changes, *(ad.Zero(jax.typeof(x).to_tangent_aval()) for x in flat[len(changes) :])]


def _transpose(cotangents: Any, *leaves: Any, operation: Pass, inputs: Any, **_: Any) -> list[Any]:
    if not isinstance(operation, Tangent):
        raise NotImplementedError("Attention's passes cannot be transposed. Use jax.vjp or jax.jvp instead.")
    if all(type(x) is ad.Zero for x in cotangents):
        return [None] * len(leaves)
    arguments, results, tangents = inputs.unflatten(leaves)
    pulled = operation.of.pull_back(operation.varied, arguments, results, list(cotangents))
    linear = [d if ad.is_undefined_primal(x) else None for x, d in zip(tangents, pulled, strict=True)]
    return [None] * (len(leaves) - len(linear)) + linear


_primitive.def_impl(_evaluate)
_primitive.def_effectful_abstract_eval(_result_types)
mlir.register_lowering(_primitive, _lower_off_gpu)
mlir.register_lowering(_primitive, _lower_on_gpu, platform="cuda")
batching.fancy_primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
