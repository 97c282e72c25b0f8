"""One pass over the keys and the values of the FP8 kernel: rotation or transposition, scaling and rounding.

A block of threads takes 128 keys or values of one head. It goes through them twice, in shared memory: for
their largest magnitude, and to round them. The rotation is a matmul within each 64 columns, and additions
across.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.inputs import flat_batch, pad_heads
from pallas_flash.backends.gpu.common.tile import zeros
from pallas_flash.backends.gpu.ptx import copies, wgmma, words
from pallas_flash.backends.gpu.ptx.assembly import TILE_ROWS, Ref, ptx, warp_index, warp_max, with_twin
from pallas_flash.backends.gpu.ptx.barriers import WARPS, Barriers, divide
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.launch import block_index, launch
from pallas_flash.backends.gpu.ptx.shared import PANEL, Buffer, Matrix, round_up
from pallas_flash.core.numerics import quantization
from pallas_flash.core.numerics.fp8 import BLOCK
from pallas_flash.core.numerics.quantization import Source
from pallas_flash.core.operands import zero_past

KEY, VALUE = range(2)


class Packed(NamedTuple):
    keys: Any  # Words, `[sequences, length, heads, size / 2]`.
    values: Any  # Words, `[sequences × heads, blocks × size, 1, 64]`.
    descales: Any  # `[sequences, heads, blocks, 2]`, of `KEY` and `VALUE`.


def packed_size(source: Source) -> int:
    """The head size after the pass."""
    size = source.tokens.shape[-1]
    return quantization.rotated_size(size) if source.rotate else round_up(size, PANEL)


def packed_values(values: Ref, tokens: Tokens, block: Array, size: int) -> Tokens:
    """Where `Packed.values` holds a block of the sequence and the head of `tokens`."""
    return Tokens(values, tokens.batch * tokens.ref.shape[2] + tokens.head, block * size, 0)


def quantize(keys: Source, values: Source, block_scales: bool, dtype: Any) -> Packed:
    """`dtype` is the 16-bit type that carries the words. One launch for both saves some microseconds."""
    lengths = None
    if not isinstance(keys.length, int):
        lengths = jnp.broadcast_to(keys.length, (*keys.tokens.shape[:-3], 1, 1, 1)).ravel()

    def inputs_of(source: Source) -> _Inputs:
        descales = None if block_scales else descales_by_head(source)
        return _Inputs(flat_batch(pad_heads(source.tokens)), rotation_panel(source), lengths, descales)

    key, value = inputs_of(keys), inputs_of(values)
    key_size, value_size = packed_size(keys), packed_size(values)
    if keys.given is not None:  # Keys stay where they are.
        return Packed(
            words.to_words(pad_heads(key.tokens, 16), dtype),
            words.to_words(_transposed(value.tokens, lengths, value_size), dtype),
            jnp.stack([descales_by_head(keys), descales_by_head(values)], axis=-1),
        )
    (batch, length, heads, _), blocks = key.tokens.shape, pl.cdiv(key.tokens.shape[1], BLOCK)
    outputs = Packed(
        jax.ShapeDtypeStruct((batch, length, heads, key_size // 2), dtype),
        jax.ShapeDtypeStruct((batch * heads, blocks * value_size, 1, BLOCK // 2), dtype),
        jax.ShapeDtypeStruct((batch, heads, blocks, 2), jnp.float32),
    )

    def kernel(inputs: tuple[_Inputs, _Inputs], outputs: Packed, shared: _Scratch) -> None:
        which, index = divide(block_index(), batch * heads * blocks)
        pl.when(which == KEY)(lambda: _Kernel(KEY, inputs[KEY], outputs, shared, key_size).run(index))
        pl.when(which == VALUE)(lambda: _Kernel(VALUE, inputs[VALUE], outputs, shared, value_size).run(index))

    shared = _Scratch(
        Buffer.declare(1, BLOCK, max(x.tokens.shape[-1] for x in (key, value)), key.tokens.dtype),
        Buffer.declare(1, max(key_size, value_size), PANEL, dtype),
        plgpu.SMEM((WARPS,), jnp.int32),
        *(Barriers.declare(1, from_loader=1) for _ in range(3)),
    )
    grid = {"blocks": outputs.descales.size, "warpgroups": 1}
    return launch(kernel, (key, value), outputs, shared, name="flash_quantize", **grid)


def descales_by_head(source: Source) -> Array:
    """Those that no kernel has to find: given ones, or one for a whole sequence."""
    descales = source.descales(block_scales=False)
    return descales.reshape(-1, *descales.shape[-2:]).mT


def rotation_panel(source: Source) -> Array | None:
    """The first 64 columns of the rotation, shaped like tokens."""
    if not source.rotate:
        return None
    return jnp.asarray(quantization.rotation(packed_size(source))[None, :, None, :PANEL], source.tokens.dtype)


def _transposed(tokens: Array, lengths: Array | None, size: int) -> Array:
    """Values that are FP8 already."""
    batch, length, heads, head_size = tokens.shape
    tokens = zero_past(tokens, None if lengths is None else lengths[:, None, None, None])
    tokens = jnp.pad(tokens, [(0, 0), (0, -length % BLOCK), (0, 0), (0, size - head_size)])
    transposed = tokens.reshape(batch, -1, BLOCK, heads, size).transpose(0, 3, 1, 4, 2)
    return words.shuffle(transposed).reshape(batch * heads, -1, 1, BLOCK)


class _Inputs(NamedTuple):
    tokens: Ref
    matrix: Ref | None  # The first 64 columns of the rotation.
    lengths: Ref | None
    descales: Ref | None  # If they are not the block's to find.


class _Scratch(NamedTuple):
    tokens: Buffer  # Keys leave through the rows that held them.
    spare: Buffer  # Holds the matrix, or lets values leave.
    maxima: Ref
    loaded: Barriers
    matrix_loaded: Barriers
    landing: Barriers


@dataclasses.dataclass(frozen=True)
class _Kernel:
    which: int
    inputs: _Inputs
    outputs: Packed
    shared: _Scratch
    size: int

    def run(self, index: Array) -> None:
        _, heads, blocks, _ = self.outputs.descales.shape
        rest, head = divide(index, heads)
        batch, block = divide(rest, blocks)
        source = Tokens(self.inputs.tokens, batch, block * BLOCK, head)
        pl.when(warp_index() == 0)(lambda: self.load(source))
        if self.inputs.matrix is not None:
            self.shared.matrix_loaded.wait(0)
        self.shared.loaded.wait(0)
        if self.inputs.descales is None:
            raised = lambda _, tile, largest: jnp.maximum(largest, warp_max(jnp.abs(tile)))
            descale = find_descale(self.for_each_tile(raised, jnp.float32(0)), self.panel, self.shared.maxima)
        else:
            descale = self.inputs.descales[batch, head, block]
        self.outputs.descales[batch, head, block, self.which] = descale
        store = lambda start, tile, _: self.store(scaled(tile, self.panel, descale), source, start)
        self.for_each_tile(store, None)
        copies.wait_for_stores()  # Shared memory must outlive the last store.

    @property
    def tokens(self) -> Matrix:
        return self.shared.tokens[0].columns(0, round_up(self.inputs.tokens.shape[-1], PANEL))

    @property
    def spare(self) -> Matrix:
        return self.shared.spare[0].rows(0, self.size)

    @property
    def panel(self) -> Matrix | None:
        return None if self.inputs.matrix is None else self.spare

    def load(self, source: Tokens) -> None:
        inputs, shared = self.inputs, self.shared
        if inputs.matrix is not None:
            copies.load(Tokens(inputs.matrix, 0, 0, 0), self.spare, shared.matrix_loaded, 0)
        length = source.extent if inputs.lengths is None else inputs.lengths[source.batch]
        copies.load_within(source, length, self.tokens, shared.loaded, 0, shared.landing)

    def for_each_tile[T](self, visit: Callable[[Any, Array, T], T], state: T) -> T:
        """A tile's rows are 64 tokens or, if the result is transposed, 64 channels."""
        if self.which == KEY:
            visit_keys = lambda n, state: visit(n * TILE_ROWS, self.tile(n * TILE_ROWS), state)
            return lax.fori_loop(0, BLOCK // TILE_ROWS, visit_keys, state)
        for start in range(0, self.size, TILE_ROWS):
            state = visit(start, self.tile(start), state)
        return state

    def tile(self, start: Any) -> Array:
        if self.which == VALUE:
            return self.tokens.columns(start, PANEL).T.read().astype(jnp.float32)
        return rotated(self.tokens.rows(start, TILE_ROWS), self.panel)

    def store(self, tile: Array, source: Tokens, start: Any) -> None:
        packed = words.pack(tile, self.outputs.keys.dtype)
        if self.which == VALUE:
            block = divide(source.start, BLOCK)[0]
            through, target = self.spare, packed_values(self.outputs.values, source, block, self.size)
        else:
            through, target = self.tokens, source._replace(ref=self.outputs.keys)
        through = through.rows(start, TILE_ROWS).columns(0, packed.shape[1])
        copies.store_tiles([packed], [through], [target._replace(start=target.start + start)])


def rotated(tokens: Matrix, panel: Matrix | None) -> Array:
    """64 tokens in float32. With the `rotation_panel`, they are rotated, but not normalised."""
    if panel is None:
        return tokens.read().astype(jnp.float32)
    columns = range(0, tokens.num_columns, PANEL)
    started = [wgmma.start(tokens.columns(c, PANEL), panel.rows(c, PANEL)) for c in columns]
    missing = [zeros(PANEL)] * (panel.num_rows // PANEL - len(started))
    return jnp.concatenate(_hadamard([*map(wgmma.finish, started), *missing]), axis=1)


def find_descale(largest: Array, panel: Matrix | None, maxima: Ref) -> Array:
    """`largest` is each warp's own, of tiles from `rotated`."""
    return quantization.descale_for(_warpgroup_max(largest, maxima) * _gain(panel))


def scaled(tile: Array, panel: Matrix | None, descale: Array) -> Array:
    """A tile from `rotated`, ready to be rounded."""
    return tile * (_gain(panel) / descale)


def _gain(panel: Matrix | None) -> float:
    return 1.0 if panel is None else panel.num_rows**-0.5


def _hadamard(parts: list[Array]) -> list[Array]:
    """The fast transform, over whole tiles."""
    if len(parts) == 1:
        return parts
    first, second = _hadamard(parts[: len(parts) // 2]), _hadamard(parts[len(parts) // 2 :])
    return [*map(lax.add, first, second), *map(lax.sub, first, second)]


@with_twin(lambda value, _: value)
def _warpgroup_max(value: Array, maxima: Ref) -> Array:
    """The largest of four warps' values."""
    text = ".reg .b32 at; mad.lo.s32 at, $warp, 4, $maxima; st.shared.f32 [at], $value;"
    ptx(text, value=value, maxima=maxima, warp=warp_index())
    plgpu.commit_smem()  # Every warp has written its own.
    text = """.reg .f32 a, b, c, d; ld.shared.v4.f32 {a, b, c, d}, [$maxima];
        max.f32 a, a, b; max.f32 c, c, d; max.f32 $out, a, c;"""
    return ptx(text, jax.ShapeDtypeStruct((), jnp.float32), maxima=maxima)
