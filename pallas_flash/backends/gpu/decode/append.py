"""Rotating and appending a step's tokens inside the decode kernel, which saves the launches that would do it.

A block writes the new tokens that lie in its own part of the keys, and then reads them back with the rest.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_flash.backends.gpu.common import operands
from pallas_flash.backends.gpu.common.operands import Plane
from pallas_flash.backends.gpu.decode.warps import THREADS, own_thread, store_channels
from pallas_flash.backends.gpu.ptx.assembly import Ref, nothing, ptx, with_twin
from pallas_flash.core.features import rotary
from pallas_flash.core.operands import pytree, static
from pallas_flash.core.pages import NewTokens, Pages

# Reads a channel, whose index differs from thread to thread.
type Read = Callable[[Array], Array]


@pytree
class Rotator:
    """A rotary embedding as a kernel takes it: `frequencies`, or else `cos` and `sin`."""

    frequencies: Ref | None
    cos: Ref | None
    sin: Ref | None
    pairs: int = static()
    interleaved: bool = static()

    @classmethod
    def of(cls, embedding: rotary.Rotary | rotary.RotaryTables, head_size: int) -> "Rotator":
        if isinstance(embedding, rotary.Rotary):
            frequencies = jnp.asarray(rotary.frequencies(embedding, head_size, jnp.float32))
            return cls(frequencies, None, None, len(frequencies), embedding.interleaved)
        cos, sin = operands.for_kernel(rotary.checked_tables(embedding, head_size))
        return cls(None, cos, sin, cos.shape[1], embedding.interleaved)

    def apply(self, read: Read, channel: Array, position: Array) -> Array:
        pair, partner, is_second = rotary.pair_of(channel, self.pairs, self.interleaved)
        cos, sin = self._cos_and_sin(position, pair)
        own, other = read(channel), read(partner)
        return jnp.where(channel < 2 * self.pairs, own * cos + jnp.where(is_second, other, -other) * sin, own)

    def _cos_and_sin(self, position: Array, pair: Array) -> tuple[Array, Array]:
        if self.frequencies is not None:
            angle = _within_one_turn(position.astype(jnp.float32) * Plane(self.frequencies).take(pair))
            return jnp.cos(angle), jnp.sin(angle)
        tables = Plane(self.cos), Plane(self.sin)
        last = tables[0].shape[0] - 1
        cos, sin = (table.take(jnp.minimum(position, last), pair) for table in tables)
        return cos + jnp.where(position > last, jnp.nan, 0.0), sin


@pytree
class Appendix:
    """`NewTokens`, as a kernel takes them."""

    key: Ref
    value: Ref
    key_scale: Ref | None
    value_scale: Ref | None
    rotator: Rotator | None

    @classmethod
    def of(cls, new: NewTokens) -> "Appendix":
        embedding = new.rotation.embedding
        rotator = None if embedding is None else Rotator.of(embedding, new.key.shape[-1])
        return cls(new.key, new.value, *operands.for_kernel((new.key_scale, new.value_scale)), rotator)

    def write(
        self, source: tuple[Array, ...], position: Array, pages: Pages, target: tuple[Array, ...]
    ) -> None:
        """Copies one head of a token: from a (sequence, token, head) to a (page, offset, head)."""
        sides: Any = (
            (self.key, self.rotator, self.key_scale, pages.keys),
            (self.value, None, self.value_scale, pages.values),
        )
        stores = []
        for tokens, rotator, scale, pool in sides:
            size = tokens.shape[-1]
            read = functools.partial(Plane(tokens).take, *source)
            for first in range(0, size, THREADS):
                channel = jnp.minimum(first + own_thread(), size - 1)
                x = read(channel) if rotator is None else rotator.apply(read, channel, position)
                x = x.astype(tokens.dtype).astype(jnp.float32)
                x = x if scale is None else x / Plane(scale).take(source[-1])
                stores.append((x, pool.at[target], first))
        for store in stores:  # After all loads, which are then in flight together.
            store_channels(*store)


@with_twin(nothing)
def publish() -> None:
    """Shows the tokens that each thread has written to the copies of the whole block."""
    ptx("bar.sync 0;")


def _literal(value: Any) -> str:
    return f"0f{np.float32(value).view(np.uint32):08x}"


@with_twin(lambda angle: angle)
def _within_one_turn(angle: Array) -> Array:
    """The hardware's sine is accurate for small angles only. 2π is taken as the sum of two floats."""
    high = float(np.float32(2 * np.pi))
    text = f""".reg .f32 turns; mul.f32 turns, $out, {_literal(-0.5 / np.pi)}; cvt.rni.f32.f32 turns, turns;
        fma.rn.f32 $out, turns, {_literal(high)}, $out;
        fma.rn.f32 $out, turns, {_literal(2 * np.pi - high)}, $out;"""
    return ptx(text, angle)
