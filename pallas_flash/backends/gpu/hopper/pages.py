"""Loading a block of keys or values from pages: one TMA copy for each run of tokens within a page."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.ptx import copies
from pallas_flash.backends.gpu.ptx.assembly import INT, Ref, lane_index, opaque, ptx, with_twin
from pallas_flash.backends.gpu.ptx.barriers import Barriers, divide
from pallas_flash.backends.gpu.ptx.copies import Tokens
from pallas_flash.backends.gpu.ptx.shared import Matrix
from pallas_flash.core.pages import Pages
from pallas_flash.core.tile import Index


class PagedTokens(NamedTuple):
    """One head of a block of a sequence."""

    pages: Pages  # Its `keys` are the array to read.
    start: Index
    head: Index
    length: Index  # Of the sequence. Pages past it are not read.
    entries: Array  # Lane n holds the table's entry for run n.

    @property
    def extent(self) -> int:
        return self.pages.capacity


def look_up(block: Tokens, table: Ref, length: Index, num_rows: int) -> PagedTokens:
    """Reads the page table. Call it before waiting for a slot, and the wait hides its latency."""
    pages = Pages(block.ref, block.ref, table)
    run = math.gcd(pages.page_size, num_rows)
    places = divide(block.start + run * jnp.minimum(_lanes(), num_rows // run - 1), pages.page_size)[0]
    entries = Plane(table).take(block.batch, jnp.minimum(places, table.shape[1] - 1))
    return PagedTokens(pages, block.start, block.head, length, entries)


def _load_twin(source: PagedTokens, target: Matrix, done: Barriers, event: Index) -> None:
    pages, rows = source.pages, jnp.arange(target.num_rows)
    run = math.gcd(pages.page_size, target.num_rows)
    page, tokens = pages.clamp(source.entries[rows // run]), source.start + rows
    values = pages.keys[:, :, source.head, :][page, tokens % pages.page_size]
    values = jnp.where((tokens - rows % run < source.length)[:, None], values, 0)
    target.write(jnp.pad(values, [(0, 0), (0, target.num_columns - values.shape[1])]))
    done.publish(event)


@with_twin(_load_twin)
def load(source: PagedTokens, target: Matrix, done: Barriers, event: Index) -> None:
    """Like `copies.load`."""
    pages, barrier = source.pages, copies.expect(target, done, event)
    run = math.gcd(pages.page_size, target.num_rows)

    # Unrolled, this loop would not fit the loader's few registers. So its length is hidden.
    @pl.loop(0, opaque(jnp.int32(target.num_rows // run)))
    def _(number: Array) -> None:
        text = '.pragma "nounroll"; shfl.sync.idx.b32 $out, $entries, $lane, 31, 0xffffffff;'
        token = source.start + run * number
        page = pages.clamp(ptx(text, INT, entries=source.entries, lane=number))
        # A copy from past the end of its page reads nothing, and gives zeros.
        offset = jnp.where(token < source.length, divide(token, pages.page_size)[1], pages.page_size)
        copies.start(Tokens(pages.keys, page, offset, source.head), target.rows(run * number, run), barrier)


_lanes = with_twin(lambda: jnp.arange(32))(lane_index)
