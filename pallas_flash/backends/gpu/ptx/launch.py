"""Launching a kernel whose inputs and scratch are pytrees."""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.ptx import private
from pallas_flash.backends.gpu.ptx.assembly import declare_written, warp_index
from pallas_flash.backends.gpu.ptx.barriers import initialize_barriers
from pallas_flash.backends.gpu.ptx.shared import round_up

CLUSTER = "cluster"  # The axis of the blocks that are launched together.
LOADER_REGISTERS = 56  # The most that a loader has use for.

_ALIGNMENT = 1024  # Of every allocation in shared memory.
_GLOBAL_ALIGNMENT, _LARGE_VIEW = 256, 4 << 20  # In bytes.
_WORD_ALIGNMENT = 4  # Of the vectors that share one allocation: 16 bytes, as copies need.
_REGISTER_FILE = 512  # Registers for one thread of each warpgroup, together.
_FEWEST_REGISTERS = 24

_PARAMETERS = plgpu.CompilerParams(
    approx_math=True,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)


def launch[Outputs](
    body: Callable[[Any, Outputs, Any], None],
    inputs: Any,
    outputs: Outputs,
    scratch: Any,
    *,
    name: str,
    blocks: int,
    warpgroups: int,
    cluster: int = 1,
) -> Outputs:
    """Runs `body(inputs, outputs, scratch)`, with a ref for each leaf, and returns the outputs.

    An output is a `jax.ShapeDtypeStruct`, or an array to update in place. With a `cluster`, each of the
    `blocks` is that many, which share a `block_index`.
    """
    input_leaves, input_tree = jax.tree.flatten(_aligned(inputs))
    output_leaves, output_tree = jax.tree.flatten(_aligned(outputs))
    fresh = [x for x in output_leaves if isinstance(x, jax.ShapeDtypeStruct)]
    updated = [jax.new_ref(x) for x in output_leaves if not isinstance(x, jax.ShapeDtypeStruct)]
    allocations, unpack = _pack(scratch)

    def gather_outputs(fresh: Any, updated: Any) -> Any:
        sources = iter(updated), iter(fresh)
        leaves = [next(sources[isinstance(x, jax.ShapeDtypeStruct)]) for x in output_leaves]
        return jax.tree.unflatten(output_tree, leaves)

    def kernel(*refs: Any) -> None:
        remaining = iter(refs)
        input_refs, updated_refs, fresh_refs = (
            list(itertools.islice(remaining, len(x))) for x in (input_leaves, updated, fresh)
        )
        scratch_refs = unpack(list(remaining))
        declare_written([*updated_refs, *fresh_refs])
        initialize_barriers(scratch_refs)
        output_refs = gather_outputs(fresh_refs, updated_refs)
        body(jax.tree.unflatten(input_tree, input_refs), output_refs, scratch_refs)

    clustered: dict[str, Any] = {"cluster": (cluster,), "cluster_names": (CLUSTER,)} if cluster > 1 else {}
    weak_kernel = weakref.ref(kernel)  # Pallas keeps its function, which would keep our caller's tracers.
    # Kernels are written for 32-bit defaults, and for JAX's default promotion rules.
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.check_tracer_leaks(False),  # `plgpu.kernel` itself fails that check.
    ):
        results = plgpu.kernel(
            lambda *refs: weak_kernel()(*refs),  # type: ignore[misc]
            out_type=fresh,
            scratch_types=allocations,
            compiler_params=_PARAMETERS,
            grid=(blocks,),
            grid_names=("block",),
            num_threads=warpgroups,
            thread_name="warpgroup",
            kernel_name=name,
            **clustered,
        )(*input_leaves, *updated)
    return _aligned(gather_outputs(results, map(jax.freeze, updated)))


def _aligned[T](arrays: T) -> T:
    """Makes XLA copy an array that is a slice of another, unless it is large and its rows are aligned.

    XLA hands a kernel a view if the slice's size is aligned, wherever it starts, and Mosaic GPU then refuses
    it. Large views are kept, or a `scan` over layers would copy every cache and every saved array.
    """

    def guard(x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct):
            return x
        row = math.prod(x.shape[-2:] if math.prod(x.shape[:-2]) > 1 else x.shape[-1:]) * x.dtype.itemsize
        keeps_view = x.nbytes >= _LARGE_VIEW and x.nbytes > row and row % _GLOBAL_ALIGNMENT == 0
        return x if keeps_view else lax.optimization_barrier(x)

    return jax.tree.map(guard, arrays)


def block_index() -> Array:
    return lax.axis_index("block")


def warpgroup_index() -> Array:
    return lax.axis_index("warpgroup")


def register_budget(warpgroups: int, for_loader: int = _FEWEST_REGISTERS) -> tuple[int, int]:
    """The registers of a thread in each of `warpgroups` that compute, and in the one that loads."""
    compute = min(shared_registers(warpgroups, for_loader) // warpgroups // 8 * 8, 248)
    return compute, min(shared_registers(warpgroups, 0) - warpgroups * compute, LOADER_REGISTERS)


def shared_registers(warpgroups: int, for_loader: int = _FEWEST_REGISTERS) -> int:
    """What the `warpgroups` that compute can divide: the registers of one thread of each, together."""
    return _registers_at_launch(warpgroups) * (warpgroups + 1) - for_loader


def _registers_at_launch(warpgroups: int) -> int:
    return min(_REGISTER_FILE // (warpgroups + 1) // 8 * 8, 248)


def warpgroups_for(computing: int, lone_warps: int = 1) -> int:
    """How many to launch for `specialize`. The interpreter knows no warps, and gives each a warpgroup."""
    return computing + (lone_warps if private.is_interpreting() else 1)


def specialize(
    warpgroups: int,
    compute: Callable[[], None],
    *lone_warps: Callable[[], None],
    spare_warps: Callable[[], None] | None = None,
) -> None:
    """Runs `compute` on the first `warpgroups`, and each other role on one warp with few registers."""
    roles = [(warpgroups, register_budget(warpgroups)[0], compute)]
    specialize_unevenly(roles, *lone_warps, spare_warps=spare_warps)


def specialize_unevenly(
    roles: Sequence[tuple[int, int, Callable[[], None]]],
    *lone_warps: Callable[[], None],
    spare_warps: Callable[[], None] | None = None,
    loader: Callable[[], None] | None = None,
) -> None:
    """For each role of whole warpgroups: how many have it, the registers of a thread, and what they run.

    The last warpgroup has a warp for each of `lone_warps`, and its others run `spare_warps`. Or it runs
    `loader` as a whole.
    """
    warpgroups = sum(count for count, _, _ in roles)
    at_launch = _registers_at_launch(warpgroups)
    left = shared_registers(warpgroups, 0) - sum(count * registers for count, registers, _ in roles)

    def take(registers: int) -> None:
        if warpgroups > 1:
            plgpu.set_max_registers(registers, action="increase" if registers > at_launch else "decrease")

    @pl.when(warpgroup_index() >= warpgroups)
    def _() -> None:
        take(min(left, LOADER_REGISTERS))
        if loader is not None:
            return loader()
        own = warpgroup_index() - warpgroups if private.is_interpreting() else warp_index()
        for index, role in enumerate(lone_warps):
            pl.when(own == index)(role)
        if spare_warps is not None:
            pl.when(own >= len(lone_warps))(spare_warps)

    first = 0
    for count, registers, run in roles:

        @pl.when((first == 0 or warpgroup_index() >= first) & (warpgroup_index() < first + count))
        def _(registers: int = registers, run: Callable[[], None] = run) -> None:
            take(registers)
            run()

        first += count


def shared_bytes(scratch: Any) -> int:
    """The shared memory that `launch` allocates for `scratch`, apart from Pallas' own barriers."""
    leaves = [x for x in jax.tree.leaves(scratch) if _is_in_shared_memory(x)]
    sizes = [math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in leaves if not _is_words(x)]
    words = sum(round_up(x.shape[0], _WORD_ALIGNMENT) for x in leaves if _is_words(x))
    return sum(round_up(size, _ALIGNMENT) for size in [*sizes, 4 * words])


def _is_in_shared_memory(allocation: Any) -> bool:
    return getattr(allocation, "memory_space", None) == plgpu.SMEM


def _is_words(allocation: Any) -> bool:
    return _is_in_shared_memory(allocation) and (allocation.dtype, len(allocation.shape)) == (jnp.int32, 1)


def _pack(scratch: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Puts barriers and other short vectors of words into one allocation: each would be padded to 1 KB."""
    leaves, tree = jax.tree.flatten(scratch)
    if private.is_interpreting() or not any(map(_is_words, leaves)):
        return leaves, lambda refs: jax.tree.unflatten(tree, refs)
    sizes = [round_up(x.shape[0], _WORD_ALIGNMENT) if _is_words(x) else 0 for x in leaves]

    def unpack(refs: list[Any]) -> Any:
        words, others = refs[-1], iter(refs[:-1])
        view = lambda i: words.at[pl.ds(sum(sizes[:i]), leaves[i].shape[0])]
        return jax.tree.unflatten(tree, [view(i) if size else next(others) for i, size in enumerate(sizes)])

    return [*itertools.filterfalse(_is_words, leaves), plgpu.SMEM((sum(sizes),), jnp.int32)], unpack
