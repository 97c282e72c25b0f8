"""What lies behind every query's window may hold anything: an engine gives those pages to others."""

import numpy as np
import pytest

from pallas_flash import cached_attention
from tests.support import caches
from tests.support.backends import also_interpreted, quick


@quick(hopper=["long-prefill-paged"], ampere=["prefill-paged"])
@also_interpreted
@pytest.mark.parametrize("page_size", [16, 0], ids=["paged", "contiguous"])
@pytest.mark.parametrize("tokens", [130, 24, 1], ids=["long-prefill", "prefill", "decode"])
def test_nan_behind_the_window(tokens, page_size, backend):
    window, before = {"local_window_size": (8, 0)}, (32, 150, 3)
    step = caches.Step("window", before=before, T=tokens, N=2, K=1, page_size=page_size, options=window)
    new, cache, meant = step.draw()
    is_behind = np.arange(meant[0].shape[1]) < np.array(before)[:, None] - 8
    spoiled = [
        np.where(is_behind[..., None, None], np.nan, x).astype(x.dtype) for x in caches.contents(cache)
    ]
    output, _ = caches.stepper(backend, **window)(
        *new, caches.make_cache(*spoiled, before, page_size, step.after)
    )
    caches.assert_attends(
        np.asarray(output), new[0].astype(np.float32), *meant, step.after, step.counts, **window
    )


@also_interpreted
@pytest.mark.parametrize("tokens", [130, 24, 1], ids=["long-prefill", "prefill", "decode"])
def test_missing_pages_behind_the_window(tokens, backend):
    """The last sequence lacks a page of which it still sees one token."""
    window, before = {"local_window_size": (8, 0)}, (24, 150, 23)
    step = caches.Step("window", before=before, T=tokens, N=2, K=1, page_size=16, options=window)
    new, cache, meant = step.draw()
    is_missing = np.arange(cache.page_table.shape[1]) < np.array([[1], [8], [1]])
    table = np.where(is_missing, -1, cache.page_table)
    output, grown = caches.stepper(backend, **window)(*new, cache.replace(page_table=table))
    np.testing.assert_array_equal(grown.overflowed, [False, False, True])
    np.testing.assert_array_equal(grown.page_table, table)
    output, *rest = (x[:2] for x in (output, new[0].astype(np.float32), *meant, step.after, step.counts))
    caches.assert_attends(np.asarray(output), *rest, **window)


@quick()
@also_interpreted
@pytest.mark.parametrize("tokens", [130, 24, 1], ids=["long-prefill", "prefill", "decode"])
def test_a_traced_window_and_cap(tokens, backend):
    options = {"local_window_size": (8, 0), "logits_soft_cap": 2.0}
    step = caches.Step("window", before=(32, 150, 3), T=tokens, N=2, K=1, page_size=16, options=options)
    new, cache, meant = step.draw()

    def attend(reach, cap):
        traced = {"local_window_size": (reach, 0), "logits_soft_cap": cap}
        return cached_attention(*new, cache, implementation=backend.name, **traced)[0]

    output = np.asarray(caches.jit(attend)(8, 2.0))
    caches.assert_attends(output, new[0].astype(np.float32), *meant, step.after, step.counts, **options)
