"""Times the page allocator on the host, for the suite "decode". Lives in a worker process.

It has one of its own, because the others' devices give every buffer back to the driver, which is slow.
"""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_flash
from benchmarks.peers import jax_bench
from benchmarks.suites.decode import Entry


class Bench(jax_bench.Bench):
    def compile(self, entry: Entry) -> dict[str, Any]:
        return {}

    def measure(self, entry: Entry, repeats: int) -> dict[str, Any]:
        """Every sequence grows by a token a step. The error is the share of pages that the table lacks."""
        batch, size, frees = len(entry.lengths), entry.page_size, entry.call == "free"
        lengths = np.array(entry.lengths) - np.arange(batch) % size
        num_pages = int(lengths.sum() + batch * repeats) // size + 2 * batch
        allocator = pallas_flash.PageAllocator(
            num_pages=num_pages, page_size=size, batch_size=batch, max_length=entry.capacity
        )
        caches: Any = [allocator.create_cache(1, 1) for _ in range(entry.layers)]
        caches, seconds = jax.tree.map(lambda *x: jnp.stack(x), *caches) if entry.stacked else caches, []
        for _ in range(repeats + 1):
            lengths += 1
            caches = jax.block_until_ready(allocator.reserve(caches, lengths) if frees else caches)
            start = time.perf_counter()
            caches = allocator.free(caches, 0) if frees else allocator.reserve(caches, lengths)
            seconds.append(time.perf_counter() - start)
        wanted = (-(-lengths // size))[frees:].sum()
        table = np.asarray(caches.page_table[-1] if entry.stacked else caches[-1].page_table)
        error = abs(len(np.unique(table[table >= 0])) - wanted) / wanted
        return {"error": float(error), "timings": [{"host": 1e3 * x} for x in seconds[1:]]}
