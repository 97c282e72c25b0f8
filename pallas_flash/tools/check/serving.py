"""Checks one step over shuffled pages: its output, and what it appends."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_flash.api.cached import cached_attention
from pallas_flash.cache.caches import PagedKVCache
from pallas_flash.tools import reference
from pallas_flash.tools.check.comparison import Comparison, share

_PAGE_SIZE = 16


class Step(NamedTuple):
    """Its tokens are padded if all sequences have equally many new ones, and otherwise packed."""

    name: str
    lengths: tuple[int, ...]  # With the new tokens.
    new: tuple[int, ...]
    heads: tuple[int, int]  # N, K
    head_size: int = 128
    latent_size: int | None = None
    cache_dtype: Any = jnp.bfloat16
    only: tuple[str, ...] = ()

    def program(self, backend: str) -> tuple[Callable[..., Any], list[Any]]:
        """The function to compile, and its arguments. Where the new tokens will go, the pools hold zeros."""
        query, pools = self._draw()
        places = self._places(
            [range(stop - count, stop) for stop, count in zip(self.lengths, self.new, strict=True)]
        )
        tokens = [query, *(pool[places].astype(query.dtype) for pool in pools)]
        if len(set(self.new)) == 1:
            tokens = [x.reshape(len(self.new), -1, *x.shape[1:]) for x in tokens]
        for pool in pools:
            pool[places] = 0
        return functools.partial(self._run, backend), [tokens, pools]

    def prepare(self, backend: str) -> Comparison:
        run, arguments = self.program(backend)
        step, (query, pools) = jax.jit(run).lower(*arguments).compile(), self._draw()
        plain, exact = (self._expected(query, pools, dtype) for dtype in (query.dtype, np.float32))

        def errors() -> dict[str, float]:
            output, written = step(*arguments)
            is_written = all(map(np.array_equal, written, pools))
            return {
                "output": share(output.reshape(exact.shape), plain, exact, query.dtype),
                "cache": 0 if is_written else np.inf,
            }

        return Comparison(errors)

    def _table(self) -> np.ndarray:
        shape = len(self.lengths), -(-max(self.lengths) // _PAGE_SIZE)
        return np.random.default_rng(0).permutation(np.prod(shape)).astype(np.int32).reshape(shape)

    def _places(self, tokens: list[range]) -> tuple[np.ndarray, np.ndarray]:
        """The page and the slot of each sequence's tokens, end to end."""
        owners, positions = (
            np.repeat(range(len(tokens)), [*map(len, tokens)]),
            np.concatenate(tokens).astype(int),
        )
        return self._table()[owners, positions // _PAGE_SIZE], positions % _PAGE_SIZE

    def _draw(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The packed queries, and the pools as they should be after the step."""
        rng, shape = np.random.default_rng(1), (self._table().size, _PAGE_SIZE, self.heads[1], self.head_size)
        pools = [rng.normal(size=shape).astype(self.cache_dtype) for _ in range(1 if self.latent_size else 2)]
        return rng.normal(size=(sum(self.new), self.heads[0], self.head_size)).astype(jnp.bfloat16), pools

    def _run(self, backend: str, tokens: list[Array], pools: list[Array]) -> tuple[Array, list[Array]]:
        (query, key, value, *_), (keys, values, *_) = (*tokens, None), (*pools, None)
        fields: Any = {"key_pages": keys, "value_pages": values, "page_table": jnp.asarray(self._table())}
        cache = PagedKVCache(
            **fields, lengths=jnp.array(self.lengths) - jnp.array(self.new), value_dim=self.latent_size
        )
        output, cache = cached_attention(
            query, key, value, cache, new_lengths=self.new, implementation=backend
        )
        return output, [cache.key_pages, cache.value_pages][: len(pools)]

    def _expected(self, query: np.ndarray, pools: list[np.ndarray], dtype: Any) -> np.ndarray:
        outputs = []
        for number, own in enumerate(np.split(query, np.cumsum(self.new)[:-1])):
            seen = self._places([range(length * (n == number)) for n, length in enumerate(self.lengths)])
            key, value = pools[0][seen], pools[-1][seen][..., : self.latent_size]
            options = {"is_causal": True, "query_offset": len(key) - len(own)}
            outputs.append(reference.Dense([own[None], key[None], value[None]], options, dtype).output()[0])
        return np.concatenate(outputs)
