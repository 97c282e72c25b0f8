"""Steps of an engine, with junk wherever the call must not look, and their check against dense attention."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import pallas_flash
from tests.support import caches, harness, reference
from tests.support.caches import FP8


@dataclasses.dataclass(frozen=True)
class Batch:
    """Sequence b has `before[b]` tokens and gets `new[b]`. `layout` is "interleaved", "pair" or "latent"."""

    name: str
    before: tuple = (150, 0, 37, 9)
    new: tuple = (1, 40, 0, 3)
    N: int = 4
    K: int = 2
    H: int = 64
    Hv: int = 0
    layout: str = "interleaved"
    page_size: int = 16
    dtype: object = jnp.bfloat16
    cache_dtype: object = None
    appends: bool = True
    is_flat: bool = False
    tree: int = 0  # The width of a random `tree_mask`.
    spare: tuple = (2, 3)  # The rows that no sequence owns, before the first and after the last.
    options: dict = dataclasses.field(default_factory=dict)

    @property
    def lengths(self):
        return np.add(self.before, self.new)

    @property
    def starts(self):
        return self.spare[0] + np.cumsum([0, *self.new])

    @property
    def value_size(self):
        return self.Hv or self.H

    @property
    def scales(self):
        """Powers of two, so that no device's division can round a quotient another way."""
        if self.cache_dtype != FP8:
            return {}
        scales = {"key_scale": np.float32(2.0) ** -(3 + np.arange(self.K, dtype=np.float32) % 3)}
        return scales if self.layout == "latent" else scales | {"value_scale": np.float32(1 / 16)}

    def draw(self, seed=0):
        return Drawn(self, np.random.default_rng(seed))


class Drawn:
    """Two more sequences than `num_sequences` hold junk, and so do the pages and entries that none needs."""

    def __init__(self, batch, rng):
        self.batch, count, lengths = batch, len(batch.new), batch.lengths
        tokens, stored_dtype = batch.starts[-1] + batch.spare[1], batch.cache_dtype or batch.dtype
        self.query = rng.standard_normal((tokens, batch.N, batch.H), np.float32).astype(batch.dtype)
        self.query[: batch.starts[0]] = self.query[batch.starts[-1] :] = np.nan
        self.tree = rng.random((tokens, batch.tree)) < 0.6 if batch.tree else None
        self._draw_table(rng)
        sizes = [batch.H] if batch.layout == "latent" else [batch.H, batch.value_size]
        self.meant, self.new, self.before, self.after = [], [], [], []
        for size, name in zip(sizes, ("key_scale", "value_scale"), strict=False):
            whole = rng.standard_normal((count, max(lengths.max(), 1), batch.K, size), np.float32)
            whole, scale = (
                whole.astype(batch.dtype),
                np.reshape(batch.scales.get(name, np.float32(1)), (-1, 1)),
            )
            stored = (whole.astype(np.float32) / scale).astype(stored_dtype)
            self.meant.append(stored.astype(np.float32) * scale)
            self.new.append(self.packed(whole, np.nan))
            self.before.append(self._pool(stored, batch.before))
            self.after.append(self._pool(stored, lengths))

    def _draw_table(self, rng):
        batch, size = self.batch, self.batch.page_size
        window = batch.options.get("local_window_size")
        self.first_needed = np.maximum(np.array(batch.before) - window[0], 0) if window else 0 * batch.lengths
        self.num_pages = int((-(-batch.lengths // size)).sum()) + 2
        shape, order = (
            (len(batch.new) + 2, -(-batch.lengths.max() // size) + 1),
            iter(rng.permutation(self.num_pages)),
        )
        self.table = rng.choice([-1, 0, self.num_pages, 2**31 - 1, -(2**31)], shape).astype(np.int32)
        for row, first, length in zip(self.table, self.first_needed, batch.lengths, strict=False):
            for column in range(first // size, -(-length // size)):
                row[column] = next(order)

    def _pool(self, stored, lengths):
        size = self.batch.page_size
        pool = np.full((self.num_pages, size, *stored.shape[2:]), np.nan, stored.dtype)
        for row, whole, first, length in zip(self.table, stored, self.first_needed, lengths, strict=False):
            tokens = np.arange(first, length)
            pool[row[tokens // size], tokens % size] = whole[tokens]
        return pool

    def packed(self, whole, fill):
        """The new tokens of `[B, length, ...]`, in the rows of the queries."""
        rows = np.full((len(self.query), *whole.shape[2:]), fill, whole.dtype)
        for start, own, before, new in zip(
            self.batch.starts, whole, self.batch.before, self.batch.new, strict=False
        ):
            rows[start : start + new] = own[before : before + new]
        return rows

    def pages(self, pools):
        if self.batch.layout == "interleaved":
            return np.stack(pools, axis=3).reshape(*pools[0].shape[:2], -1, self.batch.H)
        return pools[0] if self.batch.layout == "latent" else tuple(pools)

    def arguments(self):
        """The arrays of the call, by name."""
        batch = self.batch
        arrays = {
            "query": self.query,
            "pages": self.pages(self.before if batch.appends else self.after),
            "lengths": np.int32([*batch.lengths, -5, 2**31 - 1]),
            "page_table": self.table,
            "query_starts": np.int32([*batch.starts, 0, 2**31 - 1]),
            "num_sequences": np.int32([len(batch.new)]),
            "tree_mask": self.tree,
        }
        if batch.is_flat:
            rows = [
                row[: -(-n // batch.page_size)] for row, n in zip(self.table, batch.lengths, strict=False)
            ]
            starts = np.cumsum([1, *map(len, rows)])[:-1]
            arrays |= {
                "page_table": np.int32([-1, *np.concatenate(rows)]),
                "page_starts": np.int32([*starts, -9, 2**30]),
            }
        return (
            arrays
            | batch.scales
            | dict(zip(("key", "value"), self.new if batch.appends else (), strict=False))
        )

    def call(self, implementation):
        latent = {"value_dim": self.batch.value_size} if self.batch.layout == "latent" else {}
        options = self.batch.options | latent | {"implementation": implementation}
        return functools.partial(pallas_flash.ragged_paged_attention, **options)

    def expected(self):
        """The exact output and residual, and those of plain attention in the queries' dtype, as rows."""
        batch, longest = self.batch, max(*self.batch.new, 1)
        rows = np.minimum(batch.starts[:-1, None] + np.arange(longest), len(self.query) - 1)
        keys, values = self.meant[0], self.meant[-1][..., : batch.value_size]
        options = {"is_causal": True} | batch.options
        options = {
            name: x for name, x in options.items() if name not in ("batch_invariant", "return_residual")
        }
        if self.tree is not None:
            options["mask"] = np.ones((len(rows), 1, longest, keys.shape[1] + batch.tree), bool)
            for mask, own, before in zip(options["mask"], rows, batch.before, strict=True):
                mask[0, :, before : before + batch.tree] = self.tree[own]
            options["mask"] = options["mask"][..., : keys.shape[1]]
        places = {
            "query_offset": batch.before,
            "query_seq_lengths": batch.new,
            "key_value_seq_lengths": batch.lengths,
        }
        options |= {name: np.int32(x) for name, x in places.items()}

        def dense(query, keys, values, rounded):
            rounding = reference.Rounding(batch.dtype if self.query.itemsize == 2 else None, rounded)
            return reference.attention(query, keys, values, rounding=rounding, **options)

        def as_rows(padded, fill):
            result = np.full((len(self.query), *padded.shape[2:]), fill, np.float32)
            is_real = np.arange(longest) < np.array(batch.new)[:, None]
            result[rows[is_real]] = np.asarray(padded)[is_real]
            return result

        with harness.on_cpu():
            quick = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 0}
            evaluate, query = (
                jax.jit(dense, compiler_options=quick),
                np.nan_to_num(np.float32(self.query))[rows],
            )
            results = [evaluate(query, keys, values, rounded) for rounded in (False, True)]
        return [(as_rows(output, 0), as_rows(residual, -np.inf)) for output, residual in results]

    def assert_right(self, results, rows=slice(None)):
        batch, results = self.batch, list(results) if isinstance(results, tuple) else [results]
        if batch.appends:
            for pool, wanted in zip(
                *map(jax.tree.leaves, (results.pop(), self.pages(self.after))), strict=True
            ):
                np.testing.assert_array_equal(np.float32(pool), np.float32(wanted))
        self.assert_attends(results, rows)

    def assert_attends(self, results, rows=slice(None)):
        """`results` are the output and any residual."""
        assert len(results) == 1 + self.batch.options.get("return_residual", False)
        soft_cap = "logits_soft_cap" in self.batch.options
        for name, actual, exact, plain in zip(
            ("output", "residual"), results, *self.expected(), strict=False
        ):
            assert actual.dtype == (self.query.dtype if name == "output" else np.float32)
            arrays = (x[rows] for x in (actual, exact, plain.astype(actual.dtype)))
            reference.assert_accurate(name, *arrays, dtype=actual.dtype, soft_cap=soft_cap)
        assert not results[0][: self.batch.starts[0]].any() and not results[0][self.batch.starts[-1] :].any()


def check(batch, backend, seed=0):
    drawn = batch.draw(seed)
    call, arguments = caches.jit(drawn.call(backend.name)), drawn.arguments()
    runs = [jax.device_get(call(**arguments)) for _ in range(backend.repeats)]
    assert len({jax.tree.leaves(run)[0].tobytes() for run in runs}) == 1, (
        "the output differs between two runs"
    )
    drawn.assert_right(runs[0])
