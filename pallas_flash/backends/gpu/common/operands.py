"""Operands in global memory: their form outside a kernel, and reading them inside."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mosaic
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_flash.backends.gpu.ptx import private
from pallas_flash.backends.gpu.ptx.assembly import Ref, inline, register_type, uniform, with_twin
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.core.operands import Shape, map_operands
from pallas_flash.core.tile import Index

_READABLE = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.int8, jnp.int32, jnp.uint32)
_DYNAMIC = [-(2**31)]  # How LLVM marks an index that is not a constant.


def for_kernel[T](tree: T) -> T:
    """Gives every array in `tree` a dtype that kernels can read. A 64-bit capture becomes pairs of words."""

    def convert(x: Array) -> Array:
        if x.dtype in _READABLE:
            return x
        return x.astype(jnp.int8 if x.dtype == jnp.bool_ else widened(x.dtype))

    def convert_capture(x: Array) -> Array:
        return lax.bitcast_convert_type(x, jnp.uint32) if x.dtype.itemsize == 8 else convert(x)

    return map_operands(convert, tree, convert_capture)


def widened(dtype: Any) -> Any:
    """The dtype in which values of `dtype` are held in registers."""
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.float32
    return jnp.uint32 if dtype == jnp.uint32 else jnp.int32


@dataclasses.dataclass(frozen=True)
class Plane:
    """What one sequence and head see of an operand, `[T or 1, S or 1]`, or of a capture."""

    ref: Ref

    @property
    def shape(self) -> Shape:
        return self.ref.shape

    def take(self, *indices: Index, origin: Sequence[Index] = (), in_pairs: bool = False) -> Array:
        """The values at `origin + indices`, which must be within bounds. Indices are scalars or tiles."""
        if all(jnp.ndim(index) == 0 for index in indices):
            return self.ref[indices].astype(widened(self.ref.dtype))
        return _gather(self.ref, origin or [0] * len(indices), indices, in_pairs)


def preloaded[T](tree: T) -> T:
    """Reads those of a tree's integer operands that are one number for the whole call."""
    return map_operands(lambda ref: uniform(ref[(0,) * ref.ndim]) if ref.size == 1 else ref, tree)


def select[T](tree: T, batch_shape: Shape, batch: Index, head: Index) -> T:
    """Narrows the refs in `tree` to one sequence and head: to a `Plane`, or to its value if a scalar."""
    coordinates: list[Index] = []
    for size in reversed(batch_shape[1:]):
        batch, coordinate = divide(batch, size)
        coordinates.insert(0, coordinate)

    def narrow(ref: Ref, *indices: Index) -> Plane:
        return Plane(ref.at[tuple(i if size > 1 else 0 for i, size in zip(indices, ref.shape, strict=False))])

    def operand(ref: Ref) -> Any:
        if not ref.shape:  # It is preloaded.
            return ref
        plane = narrow(ref, batch, *coordinates, head)
        return plane.take(0, 0) if plane.shape == (1, 1) else plane

    return map_operands(operand, tree, on_capture=lambda ref: narrow(ref, batch, *coordinates))


def _gather_twin(ref: Ref, origin: Sequence[Index], indices: Sequence[Index], in_pairs: bool) -> Array:
    places = tuple(start + index for start, index in zip(origin, indices, strict=True))
    # The hardware would read elsewhere; here a stray index gives NaN or a wild integer.
    return ref[...].astype(widened(ref.dtype)).at[places].get(mode="fill", wrap_negative_indices=False)


@with_twin(_gather_twin)
def _gather(ref: Ref, origin: Sequence[Index], indices: Sequence[Index], in_pairs: bool) -> Array:
    """One load for each distinct address in a thread, so an index that varies by row alone costs two."""
    dtype, shape = widened(ref.dtype), np.broadcast_shapes(*map(jnp.shape, indices))
    strides = [math.prod(ref.shape[axis + 1 :]) for axis in range(len(indices))] * 2

    def emit(_: Any, memory: Any, *terms: mosaic.FragmentedArray) -> mosaic.FragmentedArray:
        base = llvm.addrspacecast(llvm.PointerType.get(1), private.memref_ptr(memory))
        element = ir.MemRefType(memory.type).element_type
        pair = ir.VectorType.get((2,), element)

        def address(place: tuple[int, ...], half: int) -> ir.Value:
            pointer = base
            for term, stride in zip(terms, strides, strict=True):
                index = term.registers[place] if term.shape else term.registers.item()
                index = vector.extract(index, [], [half]) if term.shape else index
                step, flags = llvm.ArrayType.get(element, stride), llvm.GEPNoWrapFlags.none
                pointer = llvm.getelementptr(base.type, pointer, [index], _DYNAMIC, step, flags)
            return pointer

        def load(place: tuple[int, ...]) -> ir.Value:
            if in_pairs:
                return llvm.load(pair, address(place, 0), invariant=True)
            halves = [llvm.load(element, address(place, i), invariant=True) for i in (0, 1)]
            return vector.from_elements(pair, halves)

        def widen(values: ir.Value) -> ir.Value:
            if ref.dtype == dtype:
                return values
            extend = arith.extf if dtype == jnp.float32 else arith.extsi
            return extend(ir.VectorType.get((2,), register_type(dtype)), values)

        like = next(term for term in terms if term.shape)
        registers = np.empty_like(like.registers)
        for place in np.ndindex(registers.shape):
            registers[place] = widen(load(place))
        is_signed = None if dtype == jnp.float32 else dtype == jnp.int32
        return mosaic.FragmentedArray(_registers=registers, _layout=like.layout, _is_signed=is_signed)

    return inline(emit, [ref, *origin, *indices], jax.ShapeDtypeStruct(shape, dtype))
