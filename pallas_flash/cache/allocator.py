"""Handing out pages, on the host, between the steps of a model."""

import copy
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, lax
from jax.typing import ArrayLike, DTypeLike

from pallas_flash.cache.caches import (
    PagedKVCache,
    check_page_size,
    check_sizes,
    empty_sequences,
    storage,
    with_tokens,
)
from pallas_flash.cache.layers import CONTINUES, Assignment, DeviceTables, Layers
from pallas_flash.cache.ledger import NO_PAGE, Ledger
from pallas_flash.cache.placement import Shardings, place
from pallas_flash.core.checks import as_python, saturated, window_reach


class OutOfPagesError(RuntimeError):
    """A `PageAllocator` has too few free pages. It and the caches are as they were."""


class PageAllocator:
    """One assignment of pages to the sequences of a batch, for all layers of a model.

        allocator = PageAllocator(num_pages=512, page_size=16, batch_size=8, max_length=2048)
        caches = [allocator.create_cache(num_kv_heads=3, head_dim=64) for _ in range(30)]
        caches = allocator.reserve(caches, prompt_lengths)

    A method takes the caches of all layers, as any pytree or stacked along leading axes, and returns them
    with the new assignment. Use only those from then on. Each has its own table, so all can be donated.

    With `local_window_size`, the widest window of those layers, `reserve` and `extend` take back the pages
    that lie wholly behind it.
    """

    def __init__(
        self,
        *,
        num_pages: int,
        page_size: int,
        batch_size: int,
        max_length: int,
        local_window_size: int | tuple[int | None, int | None] | None = None,
    ) -> None:
        check_sizes(num_pages=num_pages, page_size=page_size, batch_size=batch_size, max_length=max_length)
        page_size, max_length = int(page_size), int(max_length)
        check_page_size("page_size", page_size)
        self._page_size, self._max_length = page_size, max_length
        self._window = window_reach(local_window_size)
        table = np.full((batch_size, -(-max_length // page_size)), NO_PAGE, np.int32)
        self._ledger = Ledger(table, int(num_pages))
        self._device_tables: DeviceTables = {}
        self._has_shared = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has a ledger of its own, and nothing on a device."""
        return vars(self) | {"_ledger": copy.copy(self._ledger), "_device_tables": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 0.1.0 had neither a window nor tables on the devices."""
        vars(self).update({"_window": None, "_device_tables": {}, "_has_shared": True} | state)

    @property
    def num_free_pages(self) -> int:
        """The number of pages that no sequence holds."""
        return self._ledger.num_free

    def create_cache(
        self,
        num_kv_heads: int,
        head_dim: int,
        dtype: DTypeLike = jnp.bfloat16,
        *,
        value_dim: int | None = None,
        latent: bool = False,
        key_scale: ArrayLike | None = None,
        value_scale: ArrayLike | None = None,
        sharding: NamedSharding | None = None,
    ) -> PagedKVCache:
        """An empty cache for one layer. The arguments are those of `KVCache.create`.

        The pools follow only the heads of `sharding`, and the table and the lengths only its batch.
        """
        check_sizes(num_kv_heads=num_kv_heads)
        pool, table = (self._ledger.num_pages, self._page_size), self._ledger.table
        shardings = Shardings.of(sharding, len(table), num_kv_heads, is_paged=True)
        keys, values, fields = storage(
            (*pool, num_kv_heads, head_dim), dtype, value_dim, latent, key_scale, value_scale, shardings
        )
        return PagedKVCache(
            key_pages=keys,
            value_pages=values,
            page_table=place(jnp.array(table.copy()), shardings.per_sequence),
            shared_lengths=place(jnp.array(self._shared_lengths()), shardings.per_sequence),
            **empty_sequences(len(table), shardings),
            **fields,
        )

    def reserve[T](self, caches: T, lengths: ArrayLike) -> T:
        """Makes room for `lengths` tokens in all, an int or `[B]`.

        It takes no pages away, but for those behind the window, and the shared ones of a sequence that has
        been truncated to 0. To find those, it waits for the device if there is a window or a shared page.
        """
        layers, wanted = self._layers(caches), self._per_sequence("lengths", lengths)
        with self._ledger.transaction():
            if self._window is not None or self._ledger.shared_stops.any():
                self._take_back(*layers.length_range(), wanted)
            self._make_room(wanted)
            return self._commit(layers)

    def extend[T](self, caches: T, new_lengths: ArrayLike = 1) -> T:
        """Makes room for `new_lengths` more tokens. It waits for the device to count the cached ones."""
        layers = self._layers(caches)
        fewest, most = layers.length_range()
        wanted = most + self._per_sequence("new_lengths", new_lengths)
        with self._ledger.transaction():
            self._take_back(fewest, most, wanted)
            self._make_room(wanted)
            return self._commit(layers)

    def free[T](self, caches: T, sequence: int) -> T:
        """Empties a sequence, and takes back the pages that it alone holds."""
        layers, sequence = self._layers(caches), self._sequence("sequence", sequence)
        with self._ledger.transaction():
            self._ledger.clear(sequence)
            return self._commit(layers, restarted=sequence)

    def share[T](self, caches: T, *, source: int, target: int, length: int) -> T:
        """Makes `target` a sequence of the first `length` tokens of `source`, in place of what it was.

        Whole pages are shared. A last, partly filled one is copied, so that neither sequence's writes reach
        the other. For that copy the caches are donated.
        """
        source, target = self._sequence("source", source), self._sequence("target", target)
        if source == target:
            raise ValueError(
                f"source and target must differ, got {source} for both. Use cache.truncate to shorten it."
            )
        check_sizes(length=length)
        layers, ledger, length = self._layers(caches), self._ledger, int(length)
        self._check_prefix(layers, source, length)
        whole, rest = divmod(length, self._page_size)
        self._has_shared = True
        with ledger.transaction():
            ledger.clear(target)
            ledger.share(source, target, int(self._pages_behind(length)), whole)
            if rest:
                self._make_room(self._only(target, length))
                pages = ledger.table[source, whole], ledger.table[target, whole]
                layers = dataclasses.replace(layers, caches=[_copy_page(x, *pages) for x in layers.caches])
            return self._commit(layers, restarted=target, length=length)

    def _check_prefix(self, layers: Layers, source: int, length: int) -> None:
        start, stop = self._ledger.starts[source], self._ledger.stops[source]
        if length > (held := min(layers.length_range()[0][source], stop * self._page_size)):
            raise ValueError(
                f"length must be at most the {held} tokens that sequence {source} holds, got {length}"
            )
        if self._pages_behind(length) < start:
            dropped = start * self._page_size
            raise ValueError(
                f"length must be at least {dropped + self._window}, since the first {dropped} tokens of "
                f"sequence {source} have left its window and their pages were taken back, got {length}"
            )

    def _take_back(self, fewest: np.ndarray, most: np.ndarray, wanted: np.ndarray) -> None:
        """`fewest` and `most` are the tokens that the layers hold of each sequence."""
        ledger = self._ledger
        if self._window is not None:
            ledger.drop_before(self._pages_behind(fewest))
        cannot_start = (ledger.starts > 0) | (ledger.shared_stops > 0)
        for sequence in np.flatnonzero(cannot_start & (most == 0) & (wanted > 0)).tolist():
            room = ledger.num_unshared(sequence) * self._page_size
            ledger.clear(sequence)
            self._make_room(self._only(sequence, room))

    def _make_room(self, lengths: np.ndarray) -> None:
        if lengths.max() > self._max_length:
            raise ValueError(
                f"Sequence {lengths.argmax()} needs room for {lengths.max()} tokens, "
                f"but max_length is {self._max_length}"
            )
        ledger, stops = self._ledger, -(-lengths // self._page_size)
        if (count := np.maximum(stops - ledger.stops, 0).sum()) > ledger.num_free:
            raise OutOfPagesError(
                f"This needs {count} more pages, and {ledger.num_free} of {ledger.num_pages} are free. "
                "Free a sequence, or create the allocator with more pages."
            )
        ledger.grow(stops)

    def _commit(self, layers: Layers, restarted: int | None = None, length: int = 0) -> Any:
        """The caches, in their pytree, with what the ledger now says."""
        ledger, restarts = self._ledger, np.full(len(self._ledger.table), CONTINUES)
        if restarted is not None:
            restarts[restarted] = length
        shared = self._shared_lengths(), self._has_shared
        assignment = Assignment(
            ledger.table, ledger.edited(), *shared, restarts, self._page_size, self._window
        )
        caches, self._device_tables = layers.assign(assignment, self._device_tables)
        return caches

    def _pages_behind(self, lengths: np.ndarray | int) -> np.ndarray:
        """How many leading pages no query from position `lengths` on can see."""
        if self._window is None:
            return np.zeros_like(lengths)
        return np.maximum(lengths - self._window, 0) // self._page_size

    def _shared_lengths(self) -> np.ndarray:
        return (self._ledger.shared_stops * self._page_size).astype(np.int32)

    def _only(self, sequence: int, length: int) -> np.ndarray:
        """Lengths that are 0 for all other sequences."""
        return np.where(np.arange(len(self._ledger.table)) == sequence, length, 0)

    def _layers(self, caches: Any) -> Layers:
        layers = Layers.of(caches)
        expected = (self._ledger.num_pages, self._page_size), self._ledger.table.shape
        for pool, table in {(layer.key_pages.shape, layer.page_table.shape) for layer in layers.caches}:
            if (found := (pool[-4:-2], table[-2:])) != expected:
                raise ValueError(
                    f"caches must have this allocator's (pages, page size) and table shape, {expected}, "
                    f"got {found}. Make them with its create_cache."
                )
        return layers

    def _per_sequence(self, name: str, value: Any) -> np.ndarray:
        array, shape = np.asarray(value), self._ledger.table.shape[:1]
        if array.dtype.kind not in "iu" or array.shape not in ((), shape) or (array < 0).any():
            raise ValueError(
                f"{name} must be an int or {shape[0]} ints, none of them negative, got {value!r:.80}"
            )
        return np.full(shape, saturated(array), np.int64)

    def _sequence(self, name: str, value: Any) -> int:
        if not isinstance(as_python(value), int) or not 0 <= int(value) < len(self._ledger.table):
            raise ValueError(
                f"{name} must be an int from 0 to {len(self._ledger.table) - 1}, got {value!r:.80}"
            )
        return int(value)


def _copy_page(cache: PagedKVCache, source: Any, target: Any) -> PagedKVCache:
    copy_within = lambda pages: _with_page_copied(pages, source, target)
    return with_tokens(cache, *jax.tree.map(copy_within, (cache.key_pages, cache.value_pages)))


@functools.partial(jax.jit, donate_argnums=0)
def _with_page_copied(pages: Array, source: Array, target: Array) -> Array:
    axis = pages.ndim - 4
    page = lax.dynamic_slice_in_dim(pages, source, 1, axis)
    return lax.dynamic_update_slice_in_dim(pages, page, target, axis)
