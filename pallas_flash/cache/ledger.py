"""Which sequence holds which page. This is NumPy on the host, and an edit costs what it touches."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

NO_PAGE = -1


class Entries(NamedTuple):
    """Places in the page table, as an index into it."""

    sequences: np.ndarray
    columns: np.ndarray

    @classmethod
    def between(cls, starts: np.ndarray, stops: np.ndarray) -> "Entries":
        """The columns from `starts[b]` up to `stops[b]` of every sequence b."""
        counts = np.maximum(stops - starts, 0)
        sequences = np.repeat(np.arange(len(counts)), counts)
        earlier = counts.cumsum() - counts
        return cls(sequences, np.arange(len(sequences)) + (starts - earlier)[sequences])

    @classmethod
    def of(cls, sequence: int, start: int, stop: int) -> "Entries":
        columns = np.arange(start, stop)
        return cls(np.full_like(columns, sequence), columns)


class Ledger:
    """Sequence b holds the pages `table[b, starts[b] : stops[b]]`. Edit it inside a `transaction`."""

    num_free: int

    def __init__(self, table: np.ndarray, num_pages: int) -> None:
        self.table, self.num_pages = table, num_pages
        self._journal: list[tuple[Entries, np.ndarray]] = []  # What each edit overwrote.
        self._count()

    def __getstate__(self) -> dict[str, Any]:
        return {"table": self.table, "users": self._users, "starts": self.starts, "stops": self.stops}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 0.1.0 saved only `table` and `users`."""
        Ledger.__init__(self, state["table"].copy(), len(state["users"]))
        if "starts" in state:
            self.starts, self.stops = state["starts"].copy(), state["stops"].copy()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """An exception takes back all edits that were made inside."""
        spans = self.starts.copy(), self.stops.copy()
        try:
            yield
        except BaseException:
            for entries, pages in reversed(self._journal):
                self.table[entries] = pages
            if self._journal:
                self._count()
            self.starts, self.stops = spans
            raise
        finally:
            self._journal = []

    def edited(self) -> np.ndarray:
        """`[2, count]`: the sequence and the column of each entry that this transaction has written."""
        return np.concatenate([np.zeros((2, 0), int), *(entries for entries, _ in self._journal)], axis=1)

    def grow(self, stops: np.ndarray) -> None:
        """Gives free pages to each sequence b up to column `stops[b]`. There must be enough."""
        entries = Entries.between(self.stops, stops)
        left = self.num_free - len(entries.columns)
        self._hold(entries, self._free[left : self.num_free][::-1])
        self.num_free, self.stops = left, np.maximum(self.stops, stops)

    def drop_before(self, columns: np.ndarray) -> None:
        """Each sequence b lets go of its pages before column `columns[b]`."""
        starts = np.clip(columns, self.starts, self.stops)
        entries, self.starts = Entries.between(self.starts, starts), starts
        self._release(entries)

    def clear(self, sequence: int) -> None:
        self._release(Entries.of(sequence, self.starts[sequence], self.stops[sequence]))
        self.starts[sequence] = self.stops[sequence] = 0

    def share(self, source: int, target: int, start: int, stop: int) -> None:
        """Gives the empty `target` the pages that `source` has in the columns from `start` up to `stop`."""
        self._hold(Entries.of(target, start, stop), self.table[source, start:stop])
        self.starts[target], self.stops[target] = start, stop
        self._find_shared_stops([source, target])

    def num_unshared(self, sequence: int) -> int:
        return int((self._users[self._pages(sequence)] == 1).sum())

    def _pages(self, sequence: int) -> np.ndarray:
        return self.table[sequence, self.starts[sequence] : self.stops[sequence]]

    def _hold(self, entries: Entries, pages: np.ndarray) -> None:
        """No page comes twice."""
        self._write(entries, pages)
        self._users[pages] += 1
        self._holder_sums[pages] += entries.sequences

    def _release(self, entries: Entries) -> None:
        if not len(entries.columns):
            return
        pages = self.table[entries]
        was_shared = self._users[pages] > 1
        self._write(entries, NO_PAGE)
        np.subtract.at(self._users, pages, 1)
        np.subtract.at(self._holder_sums, pages, entries.sequences)
        self._push_free(pages[~was_shared])
        if was_shared.any():
            shared = np.unique(pages[was_shared])
            self._push_free(shared[self._users[shared] == 0])
            sole_holders = self._holder_sums[shared[self._users[shared] == 1]]
            self._find_shared_stops(np.union1d(entries.sequences[was_shared], sole_holders).tolist())

    def _write(self, entries: Entries, pages: np.ndarray | int) -> None:
        if len(entries.columns):
            self._journal.append((entries, self.table[entries]))
            self.table[entries] = pages

    def _push_free(self, pages: np.ndarray) -> None:
        """The first of them is the next to be handed out."""
        self._free[self.num_free : self.num_free + len(pages)] = pages[::-1]
        self.num_free += len(pages)

    def _find_shared_stops(self, sequences: list[int]) -> None:
        for sequence in sequences:
            pages = self.table[sequence, : self.stops[sequence]]
            columns = np.flatnonzero((pages != NO_PAGE) & (self._users[pages] > 1))
            self.shared_stops[sequence] = columns[-1] + 1 if len(columns) else 0

    def _count(self) -> None:
        """Works out from the whole table what edits then keep up to date."""
        is_held = self.table != NO_PAGE
        sequences, pages = np.nonzero(is_held)[0], self.table[is_held]
        self.starts = is_held.argmax(1)
        self.stops = self.starts + is_held.sum(1)
        self._users = np.bincount(pages, minlength=self.num_pages)  # The reference count of each page.
        # The sum of the sequences that hold a page. When one is left, this names it without a search.
        self._holder_sums = np.zeros(self.num_pages, int)
        np.add.at(self._holder_sums, pages, sequences)
        self._free = np.zeros(self.num_pages, np.int32)  # A stack, of height `num_free`.
        self.num_free = 0
        self._push_free(np.flatnonzero(self._users == 0))
        self.shared_stops = np.zeros_like(self.stops)  # The column after each sequence's last shared page.
        self._find_shared_stops(np.unique(sequences[self._users[pages] > 1]).tolist())
