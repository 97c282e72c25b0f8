"""Neighbourhood attention over an image, with the pixels in tiles so that most blocks can be skipped.

In raster order a block of keys is a thin strip, little of which any pixel sees. A tile is a compact patch.
"""

import argparse
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import pallas_flash

TILE = 8  # In pixels, each way.

type Place = Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # A token's row and column.


def to_tiles(image: jax.Array) -> jax.Array:
    """`[B, side, side, N, H]` to `[B, tokens, N, H]`. A model does this once, before its first layer."""
    batch, side, _, *rest = image.shape
    tiles = image.reshape(batch, side // TILE, TILE, side // TILE, TILE, *rest).swapaxes(2, 3)
    return tiles.reshape(batch, side * side, *rest)


def in_tiles(side: int) -> Place:
    def place(token: jax.Array) -> tuple[jax.Array, jax.Array]:
        (down, across), (row, column) = divmod(token // TILE**2, side // TILE), divmod(token % TILE**2, TILE)
        return down * TILE + row, across * TILE + column

    return place


def neighbourhood(place: Place, side: int, radius: int) -> Callable[..., jax.Array]:
    """At an edge the square moves inward, and keeps its size."""

    def is_near(own: jax.Array, other: jax.Array) -> jax.Array:
        return abs(own.clip(radius, side - 1 - radius) - other) <= radius

    def mask_mod(b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        (row, column), (key_row, key_column) = place(i), place(j)
        return is_near(row, key_row) & is_near(column, key_column)

    return mask_mod


def dense(image: jax.Array, radius: int) -> jax.Array:
    """Attention in raster order, under a mask for every pair."""
    side, pixels = image.shape[1], jax.lax.collapse(image, 1, 3).astype(jnp.float32)
    near = np.abs(np.arange(side).clip(radius, side - 1 - radius)[:, None] - np.arange(side)) <= radius
    output = jax.nn.dot_product_attention(pixels, pixels, pixels, mask=np.kron(near, near)[None, None])
    return output.reshape(image.shape)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=64, choices=range(16, 129, TILE), help="in pixels")
    parser.add_argument("--radius", type=int, default=6, choices=range(8))
    arguments = parser.parse_args(words)
    side, radius = arguments.side, arguments.radius
    image = jax.random.normal(jax.random.key(0), (1, side, side, 2, 64), jnp.bfloat16) / 2
    tokens, mask_mod = to_tiles(image), neighbourhood(in_tiles(side), side, radius)

    output = jax.jit(lambda x: pallas_flash.dot_product_attention(x, x, x, mask_mod=mask_mod))(tokens)
    print(
        f"Largest difference from dense attention: {abs(output - to_tiles(dense(image, radius))).max():.4f}"
    )

    config = pallas_flash.Config(block_q=64, block_kv=64)
    for name, place in {"Tile": in_tiles(side), "Raster": lambda token: divmod(token, side)}.items():
        mask_mod = neighbourhood(place, side, radius)
        blocks = pallas_flash.explain(tokens, tokens, tokens, mask_mod=mask_mod, config=config).blocks()
        print(f"{name} order computes {(blocks > 0).sum()} of {blocks.size} blocks")


if __name__ == "__main__":
    main()
