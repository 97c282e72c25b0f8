"""Carrying the allocator's page table to the caches of all layers, with one call for each set of devices.

The devices keep a copy of the table, so the host sends only the entries that changed. Every layer then gets
the whole of that copy, since nothing on the host can tell which table a cache came back with.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Sharding

from pallas_flash.cache.caches import PagedKVCache
from pallas_flash.cache.ledger import NO_PAGE
from pallas_flash.core.checks import saturated

CONTINUES = -1  # In place of the length at which a sequence restarts.

_counters = operator.attrgetter("page_table", "lengths", "overflowed")


class Placement(NamedTuple):
    """Where a cache's arrays lie. None for one that is not committed to its devices."""

    page_table: Sharding | None
    lengths: Sharding | None
    overflowed: Sharding | None


type Counters = tuple[Array, Array, Array]  # A cache's `page_table`, `lengths` and `overflowed`.
type DeviceTables = dict[Placement, Array]


class Assignment(NamedTuple):
    """What the caches are to be told."""

    table: np.ndarray
    edited: np.ndarray  # [2, count]: the entries that differ from the devices' copies.
    shared_lengths: np.ndarray
    has_shared: bool  # Whether those have ever been other than zero.
    restarts: np.ndarray  # [B]: a sequence's new length, or CONTINUES.
    page_size: int
    window: int | None


@dataclasses.dataclass(frozen=True)
class Layers:
    """The caches in a pytree. Each may be a stack of layers."""

    caches: list[PagedKVCache]
    counters: list[Counters]
    structure: Any
    groups: dict[Placement, list[int]]  # The numbers of the caches that lie alike.

    @classmethod
    def of(cls, tree: Any) -> "Layers":
        caches, structure = jax.tree.flatten(tree, is_leaf=_is_cache)
        if not caches or not all(map(_is_cache, caches)):
            kinds = sorted({type(cache).__name__ for cache in caches})
            raise TypeError(
                f"caches must be a PagedKVCache or a pytree of them, got {type(tree).__name__} of {kinds}"
            )
        fields = itertools.chain.from_iterable([vars(cache).values() for cache in caches])
        if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, fields))):
            raise TypeError(
                "caches must not be traced: use the allocator between jitted steps, not inside one"
            )
        counters, groups = list(map(_counters, caches)), collections.defaultdict(list)
        shardings = [x.sharding if getattr(x, "committed", False) else None for own in counters for x in own]
        for number, placement in enumerate(itertools.batched(shardings, len(Placement._fields))):
            groups[placement].append(number)
        return cls(caches, counters, structure, {Placement(*key): group for key, group in groups.items()})

    def length_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The fewest and the most tokens that a layer holds of each sequence. This waits for the devices."""
        with _eagerly():
            found = [_extremes([self.caches[n].lengths for n in group]) for group in self.groups.values()]
        extremes = np.concatenate(jax.device_get(found)).astype(np.int64)
        return extremes.min(0), extremes.max(0)

    def assign(self, assignment: Assignment, tables: DeviceTables) -> tuple[Any, DeviceTables]:
        """Returns the pytree with the new assignment, and the devices' copies that are now up to date."""
        caches, (news, can_edit) = list(self.caches), _news(assignment)
        current = {} if assignment.edited.size else dict(tables)
        names = self._changing(assignment)
        with _eagerly():
            for placement, group in self.groups.items():
                table = tables.get(placement) if can_edit else None
                if table is None:
                    table = _upload(assignment.table, placement)
                update = _updater(placement, names, assignment.page_size, assignment.window)
                current[placement], columns = update(table, news, [self.counters[number] for number in group])
                for number, values in zip(group, zip(*columns, strict=True), strict=True):
                    caches[number] = _with_fields(caches[number], zip(names, values, strict=True))
        return self.structure.unflatten(caches), current

    def _changing(self, assignment: Assignment) -> tuple[str, ...]:
        """The fields to replace. Each costs the host a new array for every cache."""
        shares = assignment.has_shared or any(cache.shared_lengths is None for cache in self.caches)
        restarts = bool((assignment.restarts != CONTINUES).any())
        return ("page_table", "overflowed") + ("shared_lengths",) * shares + ("lengths",) * restarts


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """Outside the caller's trace and mesh. A mesh would claim results even of caches that lie elsewhere."""
    with jax.core.eval_context(), jax.set_mesh(None), jax.transfer_guard_host_to_device("allow"):
        yield


def _with_fields(cache: PagedKVCache, fields: Iterable[tuple[str, Array]]) -> PagedKVCache:
    """`cache.replace` without its checks, which take longer than the rest of the work on a layer."""
    changed = object.__new__(type(cache))
    own = vars(changed)
    own.update(vars(cache))
    own.update(fields)
    return changed


def _is_cache(node: Any) -> bool:
    return isinstance(node, PagedKVCache)


def _whole_table_sharding(placement: Placement) -> Sharding | None:
    """Every device of the caches holds all of the table."""
    sharding = next((sharding for sharding in placement if sharding is not None), None)
    return sharding.update(spec=jax.P()) if isinstance(sharding, jax.NamedSharding) else sharding


def _upload(table: np.ndarray, placement: Placement) -> Array:
    """From a copy, since the transfer may still be reading it when the table is next edited."""
    return jax.device_put(table.copy(), _whole_table_sharding(placement))


def _news(assignment: Assignment) -> tuple[np.ndarray, bool]:
    """All that goes to the devices, as one array, and whether that has room for all edits.

    Its rows start with the shared lengths and the restarts. The sequences, columns and pages of the edits
    follow, padded with places outside the table, so that no step compiles anew. There is room for one whole
    sequence and two entries of every other.
    """
    batch_size, width = assignment.table.shape
    news = np.full((3, width + 3 * batch_size), batch_size, np.int32)
    news[0, :batch_size], news[1, :batch_size] = assignment.shared_lengths, assignment.restarts
    edits = news[:, batch_size:]
    sequences, columns = assignment.edited[:, : edits.shape[1]]
    edits[:, : len(columns)] = sequences, columns, assignment.table[sequences, columns]
    return news, len(columns) == assignment.edited.shape[1]


@jax.jit
def _extremes(lengths: list[Array]) -> Array:
    """`[2, B]`: the least and the greatest over all caches, and over their leading axes."""
    fewest = jnp.stack([saturated(own).min(range(own.ndim - 1)) for own in lengths]).min(0)
    most = jnp.stack([saturated(own).max(range(own.ndim - 1)) for own in lengths]).max(0)
    return jnp.stack([fewest, most])


@functools.lru_cache(maxsize=256)
def _updater(
    placement: Placement, names: tuple[str, ...], page_size: int, window: int | None
) -> Callable[..., tuple[Array, list[list[Array]]]]:
    """A function that edits the devices' table, and gives these fields of each cache, where the old lay."""
    shardings = placement._asdict() | {"shared_lengths": placement.lengths}

    def update_tables(table: Array, news: Array, counters: list[Counters]) -> Any:
        per_sequence, edits = news[:2, : len(table)], news[:, len(table) :]
        table = table.at[edits[0], edits[1]].set(edits[2], mode="drop")
        changes = [_new_fields(table, per_sequence, own, page_size, window) for own in counters]
        return table, [[fields[name] for fields in changes] for name in names]

    results = _whole_table_sharding(placement), [shardings[name] for name in names]
    return jax.jit(update_tables, out_shardings=results)


def _new_fields(
    table: Array, per_sequence: Array, counters: Counters, page_size: int, window: int | None
) -> dict[str, Array]:
    old_table, lengths, overflowed = counters
    table = jnp.broadcast_to(table, old_table.shape)
    shared_lengths, restarts = (jnp.broadcast_to(row, lengths.shape) for row in per_sequence)
    overflowed |= _loses_tokens(saturated(old_table), table, saturated(lengths), page_size, window)
    return {
        "page_table": _own_copy(table, saturated(old_table)),
        "shared_lengths": _own_copy(shared_lengths, saturated(lengths)),
        "lengths": jnp.where(restarts == CONTINUES, lengths, restarts.astype(lengths.dtype)),
        "overflowed": overflowed & (restarts == CONTINUES),
    }


def _own_copy(new: Array, own: Array) -> Array:
    """`new`, computed from an array of one cache. XLA fuses many of these, but launches each plain copy."""
    return new | own & new


def _loses_tokens(old: Array, new: Array, lengths: Array, page_size: int, window: int | None) -> Array:
    """A cache that was left out of a `free` or a `share` still counts tokens in pages that it now loses."""
    firsts = page_size * lax.broadcasted_iota(jnp.int32, new.shape, new.ndim - 1)
    is_lost = (old >= 0) & (old != new) & (firsts < lengths[..., None])
    if window is not None:  # Pages that were taken back from behind the window are no loss.
        is_lost &= (new != NO_PAGE) | (firsts + page_size > lengths[..., None] - window)
    return is_lost.any(-1)
