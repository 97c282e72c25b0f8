"""The allocator's ledger, against a dictionary of pages for each sequence."""

import collections
import pickle

import numpy as np
import pytest

from pallas_flash.cache.ledger import NO_PAGE, Ledger

BATCH, WIDTH, PAGES = 5, 12, 30


def edit(ledger, rows, rng):
    """Makes one random edit to the ledger, and returns `rows`, a `{column: page}` for each, after it."""
    rows, (one, other) = [dict(row) for row in rows], rng.permutation(BATCH)[:2]
    action = rng.choice(["grow", "grow", "drop", "share", "share", "clear"])
    if action == "grow":
        starts, stops = ledger.stops.copy(), np.minimum(ledger.stops + rng.integers(-1, 3, BATCH), WIDTH)
        if np.maximum(stops - starts, 0).sum() <= ledger.num_free:
            ledger.grow(stops)
            for sequence, row in enumerate(rows):
                for column in range(starts[sequence], stops[sequence]):
                    page = ledger.table[sequence, column]
                    assert 0 <= page < PAGES and not any(page in row.values() for row in rows)
                    row[column] = page
    elif action == "drop":
        columns = rng.integers(5, size=BATCH)
        ledger.drop_before(columns)
        rows = [{c: page for c, page in row.items() if c >= columns[b]} for b, row in enumerate(rows)]
    else:
        ledger.clear(other)
        rows[other] = {}
        if action == "share" and rows[one]:
            start, last = sorted(rng.choice(list(rows[one]), 2))
            ledger.share(one, other, start, last + 1)
            rows[other] = {column: rows[one][column] for column in range(start, last + 1)}
    return rows


def assert_agrees(ledger, rows):
    users = collections.Counter(page for row in rows for page in row.values())
    assert ledger.table.tolist() == [[row.get(column, NO_PAGE) for column in range(WIDTH)] for row in rows]
    assert ledger.num_free == PAGES - len(users)
    for sequence, row in enumerate(rows):
        shared = [column for column, page in row.items() if users[page] > 1]
        assert list(range(ledger.starts[sequence], ledger.stops[sequence])) == sorted(row)
        assert ledger.shared_stops[sequence] == max(shared, default=-1) + 1
        assert ledger.num_unshared(sequence) == len(row) - len(shared)


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_that_are_kept_taken_back_and_pickled(seed):
    ledger, rows = Ledger(np.full((BATCH, WIDTH), NO_PAGE, np.int32), PAGES), [{}] * BATCH
    rng, mirror = np.random.default_rng(seed), ledger.table.copy()
    for turn in range(300):
        if turn % 7 == 0:
            with pytest.raises(KeyboardInterrupt), ledger.transaction():
                edit(ledger, edit(ledger, rows, rng), rng)
                raise KeyboardInterrupt
        elif turn % 31 == 0:
            ledger = pickle.loads(pickle.dumps(ledger))
        else:
            with ledger.transaction():
                rows = edit(ledger, edit(ledger, rows, rng), rng)
                edited = tuple(ledger.edited())
                mirror[edited] = ledger.table[edited]
        assert_agrees(ledger, rows)
        np.testing.assert_array_equal(mirror, ledger.table)
