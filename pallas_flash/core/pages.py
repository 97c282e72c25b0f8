"""Attention over a cache: keys that may lie in pages, and may be narrower than the queries."""

import dataclasses
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.admission import Request
from pallas_flash.core.features.rotary import Rotation
from pallas_flash.core.operands import pytree, static
from pallas_flash.core.problem import Problem, Result, Rules
from pallas_flash.core.tile import Index

# The decode kernel copies this many tokens at once, so it reads pages that hold a multiple of it.
PAGE_UNIT = 16

type Pools = tuple[Array, Array | None]


class Side(NamedTuple):
    """The keys or the values: `pool[:, :, first::step, :size]`, which is never sliced out."""

    pool: Array
    size: int
    first: int = 0
    step: int = 1

    def head(self, number: Index) -> Index:
        return number if self.step == 1 else self.first + self.step * number


@pytree
class Pages:
    """Token j of sequence b is `keys[table[b, j // page_size], j % page_size]`.

    Without a table, sequence b has the one page b. Without `values`, those lie in `keys` too: in the first
    `latent_size` channels of each head or, if that is None, in every second head.
    """

    keys: Array  # [P, page_size, K, H]
    values: Array | None  # [P, page_size, K, Hv]
    table: Array | None  # [B, pages], or one row for all sequences
    table_starts: Array | None = None  # [B]: where each sequence's entries start in that one row.
    latent_size: int | None = static(default=None)

    @property
    def is_interleaved(self) -> bool:
        return self.values is None and self.latent_size is None

    @property
    def sides(self) -> tuple[Side, Side]:
        size = self.keys.shape[-1]
        if self.values is not None:
            return Side(self.keys, size), Side(self.values, self.values.shape[-1])
        if self.latent_size is not None:
            return Side(self.keys, size), Side(self.keys, self.latent_size)
        return Side(self.keys, size, 0, 2), Side(self.keys, size, 1, 2)

    @property
    def pools(self) -> Pools:
        return self.keys, self.values

    def with_pools(self, pools: Any) -> "Pages":
        return dataclasses.replace(self, keys=pools[0], values=pools[1])

    def with_table(self) -> "Pages":
        own = jnp.arange(len(self.keys), dtype=jnp.int32)[:, None] if self.table is None else self.table
        return dataclasses.replace(self, table=own)

    @property
    def num_heads(self) -> int:
        return self.keys.shape[2] // (2 if self.is_interleaved else 1)

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.sides[0].size, self.sides[1].size

    @property
    def page_size(self) -> int:
        return self.keys.shape[1]

    @property
    def capacity(self) -> int:
        return self.page_size * (1 if self.table is None else self.table.shape[1])

    def clamp(self, entry: Array) -> Array:
        """An entry of the table as a page that exists, whatever junk it holds."""
        return jnp.minimum(jnp.maximum(entry, 0), self.keys.shape[0] - 1)

    def page_of(self, tokens: Array, sequences: Array | None = None) -> Array:
        """For `tokens` of shape `[B, count]`, or of any shape if `sequences` says whose they are."""
        if self.table is None:
            own = jnp.arange(len(tokens), dtype=jnp.int32)[:, None] if sequences is None else sequences
            return jnp.broadcast_to(own, tokens.shape)
        columns = tokens // self.page_size
        if self.table_starts is not None:
            starts = self.table_starts[:, None] if sequences is None else self.table_starts[sequences]
            return self.clamp(self.table[0].at[starts + columns].get(mode="clip"))
        if sequences is None:
            return self.clamp(jnp.take_along_axis(self.table, columns, axis=1, mode="clip"))
        return self.clamp(self.table.at[sequences, columns].get(mode="clip"))


@pytree
class PagedProblem(Problem):
    """For a forward kernel that reads pages: `key` and `value` are the pools."""

    table: Array  # type: ignore[misc]  # mypy takes `static()` for a default.

    @property
    def num_keys(self) -> int:
        return self.rules.band.num_keys


class Places(NamedTuple):
    """For each row of the queries. They broadcast to `[B, T]`."""

    sequences: Array | None  # Whose it is. None if that is the row's place in the batch.
    positions: Array
    is_real: Array  # False for padding, and in a sequence that has failed.


@pytree
class CachedProblem:
    """A `Problem` with one batch axis and no backward pass.

    Its queries are padded, a row of the batch for each sequence, or packed: all in one row, end to end.
    """

    query: Array  # [B, T, N, H], or [1, tokens, N, H]
    pages: Pages
    rules: Rules  # Their band has no offset and no lengths: those follow from `request`.
    request: Request
    query_starts: Array | None  # [B + 1], if packed: sequence b owns the rows from the b-th to the next.
    precision: Any = static()
    batch_invariant: bool = static()
    returns_residual: bool = static()

    @property
    def num_sequences(self) -> int:
        return self.request.lengths.shape[0]

    @property
    def group_size(self) -> int:
        return self.query.shape[2] // self.pages.num_heads

    @property
    def placed_rules(self) -> Rules:
        return dataclasses.replace(self.request.place(self.rules), overflow=1 + self.request.poison())

    def without_cache(self, largest_head: int = sys.maxsize) -> Problem:
        """The call's shapes on plain arrays."""
        pages, (_, num_queries, num_heads, _) = self.pages, self.query.shape

        def tokens(length: int, heads: int, size: int) -> Any:
            shape = self.num_sequences, length, heads, min(size, largest_head)
            return jax.ShapeDtypeStruct(shape, self.query.dtype)

        key, value = (tokens(pages.capacity, pages.num_heads, size) for size in pages.head_sizes)
        return Problem(
            tokens(num_queries, num_heads, pages.head_sizes[0]), key, value, self.rules, self.precision
        )

    def only(self, sequence: Array) -> "CachedProblem":
        """The problem of one sequence. Packed queries stay as they are."""

        def take(x: Array) -> Array:
            return x if len(x) == 1 else lax.dynamic_slice_in_dim(x, sequence, 1)

        pages = self.pages.with_table()
        batched = self.query, self.rules, self.request, pages.table, pages.table_starts
        query, rules, request, table, starts = jax.tree.map(take, batched)
        pages = dataclasses.replace(pages, table=table, table_starts=starts)
        return dataclasses.replace(self, query=query, pages=pages, rules=rules, request=request)

    def by_row(self, per_sequence: Array) -> Array:
        """From an operand to each row's value. A row that no sequence owns has zero."""
        values = per_sequence[:, 0, 0, 0]
        if self.query_starts is None:
            return values[:, None]
        is_owned = (self.query_starts[0] <= self._rows) & (self._rows < self.query_starts[-1])
        return jnp.where(is_owned, values[self._owners], jnp.zeros((), values.dtype))

    def places(self) -> Places:
        admission, steps, owners = self.request.admit(), self._rows, None
        if self.query_starts is not None:
            owners = self._owners
            steps = steps - self.query_starts[owners]
        is_real = (steps >= 0) & (steps < self.by_row(admission.num_queries))
        return Places(owners, self.by_row(admission.start) + steps, is_real)

    @property
    def _rows(self) -> Array:
        return jnp.arange(self.query.shape[1], dtype=jnp.int32)[None]

    @property
    def _owners(self) -> Array:
        assert self.query_starts is not None
        starts = self.query_starts[1:-1]
        return jnp.searchsorted(starts, self._rows, side="right", method="scan_unrolled").astype(jnp.int32)


class Attended(NamedTuple):
    """What a `CachedProblem` gives. Only real rows have a meaningful log-sum-exp."""

    output: Array  # [B, T, N, Hv]
    log_sum_exp: Array | None  # [B, N, T], if the residual is asked for.

    @classmethod
    def of(cls, result: Result, problem: CachedProblem) -> "Attended":
        return cls(result.output, result.statistics.log_sum_exp if problem.returns_residual else None)


@pytree
class NewTokens:
    """What a call appends. Keys are rotated, and keys and values are stored divided by their scales."""

    key: Array  # [B, T, K, H]
    value: Array | None  # [B, T, K, Hv]. A latent cache has none.
    key_scale: Array | None  # [K]
    value_scale: Array | None
    rotation: Rotation  # Of the queries too.
