"""One pass over the keys or the values of the FP8 kernel: rotation or transposition, scaling and rounding.

A block of threads takes 128 tokens of one head. It goes through them twice, in shared memory: for their
largest magnitude, and to round them. The rotation is a matmul within each 64 columns, and additions across.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.mosaic import copies, wgmma, words
from pallas_flash.backends.mosaic.assembly import TILE_ROWS, Ref, ptx, warp_index, warp_max, with_twin
from pallas_flash.backends.mosaic.barriers import WARPS, Barriers, divide
from pallas_flash.backends.mosaic.copies import Tokens
from pallas_flash.backends.mosaic.inputs import flat_batch, pad_heads
from pallas_flash.backends.mosaic.launch import block_index, launch
from pallas_flash.backends.mosaic.shared import PANEL, Buffer, Matrix, round_up
from pallas_flash.backends.mosaic.tile import zeros
from pallas_flash.core import quantization
from pallas_flash.core.fp8 import BLOCK
from pallas_flash.core.quantization import Source


class Packed(NamedTuple):
    # `[sequences, length, heads, size / 2]` or, if transposed, `[sequences × heads, blocks × size, 1, 64]`.
    words: Any
    units: Any  # `[sequences, blocks, heads]`.


def packed_size(source: Source) -> int:
    """The head size after the pass."""
    size = source.tokens.shape[-1]
    return quantization.rotated_size(size) if source.rotate else round_up(size, PANEL)


def quantize(source: Source, block_scales: bool, dtype: Any, *, transpose: bool) -> Packed:
    """`dtype` is the 16-bit type that carries the words."""
    tokens, size = flat_batch(pad_heads(source.tokens)), packed_size(source)
    (batch, length, heads, _), blocks = tokens.shape, pl.cdiv(tokens.shape[1], BLOCK)
    units = None if block_scales else source.units(block_scales).reshape(batch, blocks, heads)
    lengths = None
    if not isinstance(source.length, int):
        lengths = jnp.broadcast_to(source.length, (*source.tokens.shape[:-3], 1, 1, 1)).ravel()
    if source.given is not None:
        return Packed(words.to_words(_arranged(tokens, lengths, size, transpose), dtype), units)
    shape = (batch * heads, blocks * size, 1, BLOCK // 2) if transpose else (batch, length, heads, size // 2)
    return launch(
        lambda inputs, outputs, shared: _Kernel(inputs, outputs, shared, size).run(),
        _Inputs(tokens, rotation_panel(source), lengths, units),
        Packed(jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct((batch, blocks, heads), jnp.float32)),
        _Scratch(
            Buffer.declare(1, BLOCK, tokens.shape[-1], tokens.dtype),
            Buffer.declare(1, size, PANEL if source.rotate else BLOCK // 2, dtype)
            if source.rotate or transpose
            else None,
            plgpu.SMEM((WARPS,), jnp.int32),
            Barriers.declare(1, from_loader=1 + source.rotate),
            Barriers.declare(1, from_loader=1),
        ),
        name="flash_quantize_values" if transpose else "flash_quantize",
        blocks=batch * blocks * heads,
        warpgroups=1,
    )


def rotation_panel(source: Source) -> Array | None:
    """The first 64 columns of the rotation, shaped like tokens."""
    if not source.rotate:
        return None
    return jnp.asarray(quantization.rotation(packed_size(source))[None, :, None, :PANEL], source.tokens.dtype)


def _arranged(tokens: Array, lengths: Array | None, size: int, transpose: bool) -> Array:
    """Inputs that are FP8 already. Queries and keys stay where they are, but values have to be turned."""
    batch, length, heads, head_size = tokens.shape
    if not transpose:
        return pad_heads(tokens, 16)
    if lengths is not None:
        tokens = jnp.where(
            (jnp.arange(length)[None] < lengths[:, None])[..., None, None], tokens, jnp.zeros_like(tokens)
        )
    tokens = jnp.pad(tokens, [(0, 0), (0, -length % BLOCK), (0, 0), (0, size - head_size)])
    turned = tokens.reshape(batch, -1, BLOCK, heads, size).transpose(0, 3, 1, 4, 2)
    return words.shuffle(turned).reshape(batch * heads, -1, 1, BLOCK)


class _Inputs(NamedTuple):
    tokens: Ref
    matrix: Ref | None  # The first 64 columns of the rotation.
    lengths: Ref | None
    units: Ref | None  # If they are not the block's to find.


class _Scratch(NamedTuple):
    tokens: Buffer  # Queries and keys leave through the rows that held them.
    spare: Buffer | None  # Holds the matrix, or lets values leave.
    maxima: Ref
    loaded: Barriers
    landing: Barriers


@dataclasses.dataclass(frozen=True)
class _Kernel:
    inputs: _Inputs
    outputs: Packed
    shared: _Scratch
    size: int

    def run(self) -> None:
        _, blocks, heads = self.outputs.units.shape
        rest, head = divide(block_index(), heads)
        batch, block = divide(rest, blocks)
        source = Tokens(self.inputs.tokens, batch, block * BLOCK, head)
        pl.when(warp_index() == 0)(lambda: self.load(source))
        self.shared.loaded.wait(0)
        gain = 1.0 if self.inputs.matrix is None else self.size**-0.5
        if self.inputs.units is None:
            largest = self.for_each_tile(
                lambda _, tile, x: jnp.maximum(x, warp_max(jnp.abs(tile))), jnp.float32(0)
            )
            unit = quantization.unit_for(warpgroup_max(largest, self.shared.maxima) * gain)
        else:
            unit = self.inputs.units[batch, block, head]
        self.outputs.units[batch, block, head] = unit
        self.for_each_tile(lambda start, tile, _: self.store(tile * (gain / unit), source, start), None)
        copies.wait_for_stores()  # Shared memory must outlive the last store.

    def load(self, source: Tokens) -> None:
        inputs, shared = self.inputs, self.shared
        if inputs.matrix is not None and shared.spare is not None:
            copies.load(Tokens(inputs.matrix, 0, 0, 0), shared.spare[0], shared.loaded, 0)
        length = source.extent if inputs.lengths is None else inputs.lengths[source.batch]
        copies.load_within(source, length, shared.tokens[0], shared.loaded, 0, shared.landing)

    @property
    def transposes(self) -> bool:
        return self.shared.spare is not None and self.inputs.matrix is None

    def for_each_tile[T](self, visit: Callable[[Any, Array, T], T], state: T) -> T:
        """A tile's rows are 64 tokens or, if the result is transposed, 64 channels."""
        if not self.transposes:
            return lax.fori_loop(
                0, BLOCK // TILE_ROWS, lambda n, x: visit(n * TILE_ROWS, self.tile(n * TILE_ROWS), x), state
            )
        for start in range(0, self.size, TILE_ROWS):
            state = visit(start, self.tile(start), state)
        return state

    def tile(self, start: Any) -> Array:
        tokens = self.shared.tokens[0]
        if self.transposes:
            return tokens.columns(start, PANEL).T.read().astype(jnp.float32)
        return rotated(tokens.rows(start, TILE_ROWS), self.shared.spare)

    def store(self, tile: Array, source: Tokens, start: Any) -> None:
        packed = words.pack(tile, self.outputs.words.dtype)
        if self.transposes and self.shared.spare is not None:
            row, first = (
                source.batch * source.ref.shape[2] + source.head,
                divide(source.start, BLOCK)[0] * self.size,
            )
            through, target = self.shared.spare[0], Tokens(self.outputs.words, row, first, 0)
        else:
            through, target = self.shared.tokens[0], source._replace(ref=self.outputs.words)
        through = through.rows(start, TILE_ROWS).columns(0, packed.shape[1])
        copies.store_tile(packed, through, target._replace(start=target.start + start))


def rotated(tokens: Matrix, panel: Buffer | None) -> Array:
    """64 tokens in float32. With the `rotation_panel`, they are rotated, but not normalised."""
    if panel is None:
        return tokens.read().astype(jnp.float32)
    matrix, columns = panel[0], range(0, tokens.num_columns, PANEL)
    started = [wgmma.start(tokens.columns(c, PANEL), matrix.rows(c, PANEL)) for c in columns]
    missing = [zeros(PANEL)] * (matrix.num_rows // PANEL - len(started))
    return jnp.concatenate(_hadamard([*map(wgmma.finish, started), *missing]), axis=1)


def _hadamard(parts: list[Array]) -> list[Array]:
    """The fast transform, over whole tiles."""
    if len(parts) == 1:
        return parts
    first, second = _hadamard(parts[: len(parts) // 2]), _hadamard(parts[len(parts) // 2 :])
    return [*map(lax.add, first, second), *map(lax.sub, first, second)]


@with_twin(lambda value, _: value)
def warpgroup_max(value: Array, maxima: Ref) -> Array:
    """The largest of four warps' values."""
    ptx(
        ".reg .b32 at; mad.lo.s32 at, $warp, 4, $maxima; st.shared.f32 [at], $value;",
        value=value,
        maxima=maxima,
        warp=warp_index(),
    )
    plgpu.commit_smem()  # Every warp has written its own.
    text = """.reg .f32 a, b, c, d; ld.shared.v4.f32 {a, b, c, d}, [$maxima];
        max.f32 a, a, b; max.f32 c, c, d; max.f32 $out, a, c;"""
    return ptx(text, jax.ShapeDtypeStruct((), jnp.float32), maxima=maxima)
