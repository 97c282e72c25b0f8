"""Instructions that Pallas has no primitive for, written as PTX.

The interpreter cannot run PTX, so each such instruction has a twin in plain Pallas that runs in its place.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_flash.backends.gpu.ptx import private

type Ref = Any

# A tile's 64 rows go 16 to a warp. Of each 8 columns, a thread holds two neighbours in two rows, 8 apart.
TILE = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = TILE.reduce(1), TILE.reduce(0)
TILE_ROWS = 64
INT = jax.ShapeDtypeStruct((), jnp.int32)

# JAX 0.12 refuses a kernel that may write to an input. So only `declare_written` admits to writing.
_REF = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()

# Runs the rest of an instruction in one thread of each warp.
ONE_LANE = ".reg .pred elected; elect.sync _|elected, 0xffffffff; @elected"
# ptxas moves nothing across this instruction, which only signals to a profiler.
SCHEDULING_FENCE = "pmevent 0;"


def with_twin[**P, R](twin: Callable[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Runs `twin` instead of the decorated function in the interpreter."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def either(*args: P.args, **kwargs: P.kwargs) -> R:
            return (twin if private.is_interpreting() else function)(*args, **kwargs)

        return either

    return decorate


def nothing(*_: Any, **__: Any) -> None:
    """The twin of an instruction that changes speed and not results."""


def inline(function: Callable[..., Any], arguments: Sequence[Any], result: Any = None) -> Any:
    """Calls `function(context, *arguments)` while the kernel is lowered, on refs, scalars and tiles."""
    arguments = [x if private.is_ref(x) else _laid_out(jnp.asarray(x)) for x in arguments]
    types = [_REF if private.is_ref(x) else _layout(x.shape) for x in arguments]
    if result is not None:
        result = plgpu.ShapeDtypeStruct(result.shape, result.dtype, layout=_layout(result.shape))
    return plgpu.inline_mgpu(arg_types=types, return_type=result)(function)(*arguments)


@with_twin(nothing)
def declare_written(refs: Sequence[Ref]) -> None:
    plgpu.inline_mgpu(arg_types=[plgpu.RefType()] * len(refs))(nothing)(*refs)


def ptx(text: str, out: Array | jax.ShapeDtypeStruct | None = None, **inputs: Any) -> Any:
    """Emits PTX, in order with all other instructions that have effects.

    In `text`, `$name` stands for an input: the address of a ref, a scalar, or all registers of a tile, of
    which `$name[i]` and `$name[i:j]` pick some. `$out` is the result; an array is updated in place.
    """
    updated = [] if out is None or isinstance(out, jax.ShapeDtypeStruct) else [out]

    def emit(_: Any, *values: Any) -> Any:
        out_types = [] if out is None else [register_type(out.dtype)] * _register_count(out)
        operands = [_registers(value) for value in values]
        names, position = {"out": range(len(out_types))}, len(out_types)
        for name, registers in zip(inputs, operands, strict=False):
            names[name], position = range(position, position + len(registers)), position + len(registers)
        constraints = [f"={_constraint(t)}" for t in out_types]
        constraints += [_constraint(r.type) for registers in operands[: len(inputs)] for r in registers]
        constraints += [str(i) for i in range(len(out_types) * len(updated))]
        flat = [register for registers in operands for register in registers]
        results = _assemble(_substitute(f"{{ {text} }}", names), out_types, flat, [*constraints, "~{memory}"])
        return None if out is None else _from_registers(results, out)

    result = None if out is None else jax.ShapeDtypeStruct(out.shape, out.dtype)
    return inline(emit, [*inputs.values(), *updated], result)


def shared_address(ref: Ref) -> Array:
    return inline(lambda _, ref: _from_registers(_registers(ref), INT), [ref], INT)


def thread_index() -> Array:
    return inline(lambda _: _from_registers([mosaic.thread_idx()], INT), [], INT)


@with_twin(lambda: jnp.int32(0))
def lane_index() -> Array:
    return thread_index() & 31


@with_twin(lambda: jnp.int32(0))
def warp_index() -> Array:
    """The warp's index in its warpgroup, which the compiler knows to be the same in all of its threads."""
    return inline(lambda _: _from_registers([mosaic.warp_idx(sync=True)], INT), [], INT) & 3


@with_twin(lambda value: value)
def uniform(value: Array) -> Any:
    """Lane 0's value. What derives from it may live in the registers that a warp's threads share."""
    return ptx("shfl.sync.idx.b32 $out, $value, 0, 31, 0xffffffff;", INT, value=value)


@with_twin(nothing)
def sync_warp() -> None:
    """Orders what all lanes have done before what any does next. A fence would wait for stores to land."""
    ptx("bar.warp.sync 0xffffffff;")


def first_element(thread: Array | None = None) -> tuple[Array, Array]:
    """The row and column of the first element that this thread holds of any tile."""
    thread = thread_index() if thread is None else thread
    return (thread >> 1 & 48) + (thread >> 2 & 7), 2 * (thread & 3)


def row_of(register: int) -> int:
    """To which of a thread's two rows a register of a float32 tile belongs."""
    return register // 2 % 2


def spread_scalar(value: Any, num_columns: int) -> Array:
    """A tile full of `value`, unless that is a tile already."""
    if jnp.ndim(value):
        return value
    return plgpu.layout_cast(lax.broadcast(jnp.asarray(value), (TILE_ROWS, num_columns)), TILE)


def constant_tile(registers: Sequence[int]) -> Array:
    """The tile of which every thread holds these values."""
    like = jax.ShapeDtypeStruct((TILE_ROWS, 2 * len(registers)), jnp.int32)
    constant = lambda x: mosaic.c(x, register_type(jnp.int32))
    return inline(lambda _: _from_registers([constant(x) for x in registers], like), [], like)


@with_twin(lambda value: value)
def opaque(value: Array) -> Array:
    """Hides where a value came from. Of a loop's index, LLVM then keeps no multiples in registers."""
    return ptx("", value)


@with_twin(lambda: jnp.int32(0))
def hidden_zero() -> Array:
    """A zero that not even ptxas can see."""
    return ptx("mov.u32 $out, %dynamic_smem_size; shr.u32 $out, $out, 30;", INT)


@with_twin(abs)
def absolute(values: Array) -> Array:
    """Of int32. LLVM's own is `max(x, -x)`, whose minus ptxas can lose. Having no effects, this can move."""

    def emit(_: Any, array: Any) -> Any:
        one = lambda x: llvm.inline_asm(x.type, [x], "abs.s32 $0, $1;", "=r,r", has_side_effects=False)
        return _from_registers([*map(one, _registers(array))], values)

    return inline(emit, [values], values)


@with_twin(lambda value: 1 / value)
def reciprocal(value: Array) -> Array:
    """In one instruction. It is exact for a power of two."""
    return ptx("rcp.approx.ftz.f32 $out, $out;", value)


def keep_wide(tile: Array) -> Array:
    """Stops a later rounding from moving up into a selection, which on 16-bit halves takes twice the work."""
    return opaque(tile)


@with_twin(lambda tile: tile)
def in_order(tile: Array) -> Array:
    """Keeps the arithmetic that gives `tile` ahead of all later instructions."""
    return ptx(SCHEDULING_FENCE, tile)


@with_twin(nothing)
def compute_now(tile: Array) -> None:
    """Finishes computing a tile that has no negative numbers, before any later instruction.

    Left alone, ptxas moves a wait for a matmul up above the arithmetic that was meant to overlap it. It does
    not move it above a store, so here is one that needs the arithmetic's result and never happens.
    """
    bits = " ".join(f"mov.b32 one, $tile[{i}]; or.b32 all, all, one;" for i in range(_register_count(tile)))
    text = f""".reg .pred p; .reg .b32 one, all; mov.b32 all, 0; {bits}
        setp.eq.b32 p, all, 0x80000000; @p st.shared.b32 [all], one;"""
    ptx(text, tile=tile)


@with_twin(lambda values: (values != 1).any())
def any_in_warp_differs_from_one(values: Array) -> Array:
    text = """.reg .pred p; setp.neu.f32 p, $x[0], 1.0; setp.neu.or.f32 p, $x[1], 1.0, p;
        vote.sync.any.pred p, p, 0xffffffff; selp.b32 $out, 1, 0, p;"""
    return ptx(text, INT, x=values) != 0


@with_twin(lambda tile: jnp.nanmax(tile, initial=0))
def warp_max(tile: Array) -> Array:
    """The largest of a warp's values, none of which is negative. NaN is passed over."""
    own = " ".join(f"max.f32 $out, $out, $tile[{i}];" for i in range(_register_count(tile)))
    text = f""".reg .b32 bits; mov.f32 $out, 0.0; {own} mov.b32 bits, $out;
        redux.sync.max.s32 bits, bits, 0xffffffff; mov.b32 $out, bits;"""
    return ptx(text, jax.ShapeDtypeStruct((), jnp.float32), tile=tile)


def _layout(shape: tuple[int, ...]) -> Any:
    return (plgpu.Layout.WG_SPLAT(()), PER_ROW, TILE)[len(shape)]


def _laid_out(x: Array) -> Array:
    return plgpu.layout_cast(x, _layout(x.shape)) if x.shape else x


def _substitute(text: str, names: dict[str, range]) -> str:
    def operands(match: re.Match[str]) -> str:
        name, start, stop = match.groups()
        picked = names[name][int(start) : int(stop or int(start) + 1)] if start else names[name]
        return ", ".join(f"${i}" for i in picked)

    return re.sub(r"\$(\w+)(?:\[(\d+)(?::(\d+))?\])?", operands, text)


def _assemble(
    text: str, out_types: list[ir.Type], operands: list[ir.Value], constraints: list[str]
) -> list[ir.Value]:
    def call(result: ir.Type) -> Any:
        return llvm.inline_asm(result, operands, text, ",".join(constraints), has_side_effects=True)

    if len(out_types) < 2:
        return [call(out_types[0] if out_types else ir.Type.parse("!llvm.void"))]
    packed = call(llvm.StructType.get_literal(out_types))
    return [llvm.extractvalue(t, packed, [i]) for i, t in enumerate(out_types)]


def _constraint(register_type: ir.Type) -> str:
    return {"f32": "f", "i32": "r"}.get(str(register_type), "l")


def register_type(dtype: Any) -> ir.Type:
    return ir.F32Type.get() if dtype == jnp.float32 else ir.IntegerType.get_signless(32)


def _register_count(like: Any) -> int:
    return like.size * like.dtype.itemsize // (4 * 128) if len(like.shape) == 2 else 1 + len(like.shape)


def _registers(value: Any) -> list[ir.Value]:
    """The 32-bit registers of an array, with two 16-bit numbers in each, or the address of a ref."""
    int32 = ir.IntegerType.get_signless(32)
    if not isinstance(value, mosaic.FragmentedArray):
        pointer = private.memref_ptr(value)
        return [llvm.ptrtoint(int32, pointer) if private.is_smem_ref(value) else pointer]
    if not value.shape:
        return [value.registers.item()]
    if mosaic.bitwidth(value.mlir_dtype) == 16:
        return [llvm.bitcast(int32, pair) for pair in value.registers.flat]
    return [vector.extract(v, [], [i]) for v in value.registers.flat for i in range(v.type.shape[0])]


def _from_registers(registers: list[ir.Value], like: Any) -> mosaic.FragmentedArray:
    is_signed = True if like.dtype == jnp.int32 else None
    if not like.shape:
        return mosaic.FragmentedArray.splat(registers[0], (), is_signed=is_signed)
    if len(like.shape) == 1:
        pairs = [vector.broadcast(ir.VectorType.get((1,), x.type), x) for x in registers]
    elif like.dtype.itemsize == 2:
        pair = ir.VectorType.get((2,), jax.interpreters.mlir.dtype_to_ir_type(like.dtype))
        pairs = [llvm.bitcast(pair, register) for register in registers]
    else:
        pair = ir.VectorType.get((2,), registers[0].type)
        pairs = [vector.from_elements(pair, registers[i : i + 2]) for i in range(0, len(registers), 2)]
    layout, array = _layout(like.shape).to_mgpu(), np.empty(len(pairs), object)
    array[:] = pairs
    shaped = array.reshape(layout.registers_shape(like.shape))
    return mosaic.FragmentedArray(_registers=shaped, _layout=layout, _is_signed=is_signed)
