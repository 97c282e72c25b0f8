"""The kernel that copies the tokens which a call sees out of their pages, and widens them if they are FP8."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.decode.configs import converts_fp8
from pallas_flash.backends.gpu.decode.requests import place_in_pool
from pallas_flash.backends.gpu.paged import rows
from pallas_flash.backends.gpu.paged.rows import Rows
from pallas_flash.backends.gpu.ptx import cp_async, private
from pallas_flash.backends.gpu.ptx.assembly import Ref
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.backends.gpu.ptx.launch import block_index, launch
from pallas_flash.backends.gpu.ptx.shared import Buffer
from pallas_flash.core.config import Target
from pallas_flash.core.features.band import Band
from pallas_flash.core.pages import Pages

_ROWS = 32  # Heads of tokens, that a block moves at once.
_BLOCKS_AT_ONCE = 8  # On a multiprocessor.


def unpack(pages: Pages, band: Band, dtype: Any, target: Target) -> tuple[Array, Array]:
    """Keys and values, `[B, capacity, K, size]`. Tokens outside a sequence's band are left unwritten."""
    sequences, heads = len(band.key_lengths), pages.num_heads  # type: ignore[arg-type]
    most = 1 if private.is_interpreting() else _BLOCKS_AT_ONCE * target.multiprocessors
    each = min(pl.cdiv(pages.capacity * heads, _ROWS), most)

    def kernel(inputs: tuple[Pages, Band], outputs: tuple[Ref, Ref], buffers: list[Buffer]) -> None:
        (pages, bands), (sequence, block) = inputs, divide(block_index(), each)
        start, stop = operands.select(bands, (sequences,), sequence, 0).key_span(0, band.num_queries)
        matrices = [buffer[0] for buffer in buffers]

        @pl.loop(start * heads + block * _ROWS, stop * heads, step=each * _ROWS)
        def _(first: Array) -> None:
            row = first + rows.own(_ROWS)
            token, head = divide(row, heads)
            source = jnp.where(token < stop, place_in_pool(pages, sequence, token), -1)
            for side, matrix in zip(pages.sides, matrices, strict=True):
                rows.gather(Rows.of(side, source, head), matrix)
            cp_async.commit()
            cp_async.wait()
            places = jnp.where(token < stop, sequence * pages.capacity * heads + row, -1)
            for side, matrix, output in zip(pages.sides, matrices, outputs, strict=True):
                if side.pool.dtype != dtype:
                    rows.widen(matrix, side.size, converts_fp8(target))
                rows.scatter(matrix, Rows(output, places, side.size))

    shapes = [(sequences, pages.capacity, heads, size) for size in pages.head_sizes]
    outputs: Any = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    buffers = [Buffer.declare(1, _ROWS, size, dtype) for size in pages.head_sizes]
    grid = {"blocks": sequences * each, "warpgroups": 1}
    return launch(kernel, (pages, band), outputs, buffers, name="flash_unpack", **grid)
