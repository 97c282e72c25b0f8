"""The workspace in which dQ is summed over all blocks of keys, and the kernel that turns it into dQ."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.inputs import flat_batch
from pallas_flash.backends.gpu.common.passes.backward_pass import Given
from pallas_flash.backends.gpu.ptx import direct
from pallas_flash.backends.gpu.ptx.assembly import Ref
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.launch import block_index, launch
from pallas_flash.backends.gpu.ptx.shared import PANEL, Buffer, Matrix, round_up


class Piece(NamedTuple):
    """A part of one block of dQ: 64 of its columns, which one matmul computes transposed."""

    number: int
    column: int
    query: int
    num_queries: int

    def within(self, block: Ref) -> Ref:
        """Its sum, among those of a block in the workspace."""
        return block.at[self.number, :, pl.ds(0, self.num_queries)]

    def of(self, matrix: Matrix) -> Matrix:
        return matrix.rows(self.query, self.num_queries).columns(self.column, PANEL)


def pieces(head_size: int, block_q: int, splits: int, multiple: int = 8) -> list[Piece]:
    """For each of `splits` spans of a block's queries, a piece for each panel. The last may be shorter."""
    count = round_up(block_q // splits, multiple)
    corners = [(column, query) for query in range(0, block_q, count) for column in range(0, head_size, PANEL)]
    return [Piece(n, column, query, min(count, block_q - query)) for n, (column, query) in enumerate(corners)]


class Workspace(NamedTuple):
    """`[sequences × heads × sums, blocks, pieces, 64, queries of a piece]`, in a backend's own order."""

    given: Given
    block_q: int
    pieces: list[Piece]
    load: Callable[[Ref], Array]  # Reads a piece as a tile.
    write: Callable[[Array, Matrix], None]  # Puts a tile into shared memory.
    send: Callable[[Matrix, Tokens], None]  # Copies from there, once every warp has written.
    sums: int = 1  # Into how many parts each head's sum is divided.

    def shape(self) -> jax.ShapeDtypeStruct:
        problem = self.given.problem
        blocks = problem.total_heads * self.sums, pl.cdiv(problem.num_queries, self.block_q)
        return jax.ShapeDtypeStruct(
            (*blocks, len(self.pieces), PANEL, self.pieces[0].num_queries), jnp.float32
        )

    def zeros(self) -> Array:
        return self.given.zeros(self.shape().shape)

    def finish(self, total: Array) -> Array:
        """Scales the sums and gives them the layout of the queries."""
        query, descales = flat_batch(self.given.problem.query), self.given.descales
        return launch(  # type: ignore[return-value]
            self._kernel,
            (total, *jax.tree.map(jnp.ravel, (descales, self.given.problem.rules.given_scale))),
            jax.ShapeDtypeStruct(query.shape, query.dtype if descales is None else jnp.float32),
            Buffer.declare(1, self.block_q, query.shape[-1], query.dtype),
            name="flash_query_gradient",
            blocks=total.shape[0] // self.sums * total.shape[1],
            warpgroups=1,
        )

    def _kernel(self, inputs: tuple[Ref, Any, Ref | None], result: Ref, buffer: Buffer) -> None:
        total, descales, given_scale = inputs
        scale = self.given.problem.rules.constant_scale if given_scale is None else given_scale[0]
        row, block = divide(block_index(), total.shape[1])
        batch, head = divide(row, result.shape[2])
        target = Tokens(result, batch, block * self.block_q, head)
        tiles = [self._sum(total, row, block, piece) * scale for piece in self.pieces]
        for piece, tile in zip(self.pieces, tiles, strict=True):
            if descales is None:
                self.write(tile, piece.of(buffer[0]).T)
            else:
                tile = tile * (descales.value[row] * descales.d_output[row]) * descales.key[row]
                tokens = target._replace(start=target.start + piece.query)
                direct.store_tokens(tile, tokens, piece.column, transposed=True)
        if descales is None:
            self.send(buffer[0], target)

    def _sum(self, total: Ref, row: Array, block: Array, piece: Piece) -> Array:
        parts = (self.load(piece.within(total.at[row * self.sums + n, block])) for n in range(self.sums))
        return functools.reduce(jnp.add, parts)
