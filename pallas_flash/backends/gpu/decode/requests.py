"""Reading one sequence's `Request`, and its page table, inside a kernel."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.ptx.assembly import INT, Ref, lane_index, ptx, with_twin
from pallas_flash.backends.gpu.ptx.barriers import divide
from pallas_flash.core.admission import Request
from pallas_flash.core.operands import pytree, static
from pallas_flash.core.pages import Pages

_MOST_ENTRIES = 512  # In a row of the page table that kernels search themselves. That saves a launch.


@pytree
class Search:
    """Finds the room that a sequence has, from the first needed entry of its table that names no page."""

    table: Ref
    num_pages: int = static()
    page_size: int = static()

    @classmethod
    def of(cls, pages: Pages, request: Request) -> "Search | None":
        """None too if the table has room for more tokens than the lengths can count."""
        if pages.table is None or pages.table.shape[1] > _MOST_ENTRIES or request.capacity < pages.capacity:
            return None
        return cls(pages.table, len(pages.keys), pages.page_size)

    def room(self, sequence: Array, first_needed: Array | None) -> Array:
        """The lanes of a warp search together, so all must ask about the same sequence."""
        width = self.table.shape[1]

        def gap(place: Array) -> Array:
            entry = Plane(self.table).take(sequence, place)
            is_missing = (entry < 0) | (entry >= self.num_pages)
            if first_needed is not None:
                is_missing &= (place + 1) * self.page_size > first_needed
            return jnp.where(is_missing, place, width)

        return least(gap, width) * self.page_size


def entry(pages: Pages, sequence: Array, token: Array) -> Array:
    """What the table holds for a token's page. Any token from 0 on is safe."""
    table = pages.table
    if table is None:
        return sequence
    row, place = sequence, divide(token, pages.page_size)[0]
    if pages.table_starts is not None:
        row, place = jnp.int32(0), jnp.maximum(Plane(pages.table_starts).take(sequence) + place, 0)
    return Plane(table).take(row, jnp.minimum(place, table.shape[1] - 1))


def within_page(pages: Pages, token: Array) -> Array:
    return token if pages.table is None else divide(token, pages.page_size)[1]


def place_in_pool(pages: Pages, sequence: Array, token: Array) -> Array:
    """Counted over the first two axes."""
    return pages.clamp(entry(pages, sequence, token)) * pages.page_size + within_page(pages, token)


def select(request: Request, sequence: Array, search: Search | None = None) -> Request:
    """With a `search`, the request comes without its `room`."""
    numbers = dataclasses.replace(request, overflowed=None)  # type: ignore[arg-type]
    own = operands.select(numbers, request.lengths.shape[:1], sequence, 0)
    room = own.room if search is None else search.room(sequence, own.first_needed)
    return dataclasses.replace(own, overflowed=_flag(request.overflowed, sequence), room=room)


@with_twin(lambda value_at, count: value_at(jnp.arange(count)).min())
def least(value_at: Callable[[Array], Array], count: int) -> Array:
    """Over the places up to `count`, which the lanes of a warp divide."""
    values = [value_at(jnp.minimum(first + lane_index(), count - 1)) for first in range(0, count, 32)]
    own = functools.reduce(jnp.minimum, values)
    return ptx("redux.sync.min.s32 $out, $value, 0xffffffff;", INT, value=own)


@with_twin(lambda flags, sequence: flags[sequence, 0, 0, 0])
def _flag(flags: Ref, sequence: Array) -> Array:
    """Pallas does not load booleans, and converting them beforehand would take a launch."""
    text = ".reg .b64 at; mad.wide.s32 at, $sequence, 1, $flags; ld.global.nc.u8 $out, [at];"
    return ptx(text, INT, flags=flags, sequence=sequence) != 0
