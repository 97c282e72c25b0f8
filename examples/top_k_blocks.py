"""Each block of queries attends to the few blocks of keys that look best, chosen inside the training step.

The choice comes from the means of blocks of queries and keys. It is traced, so it changes with every step
without a new compilation, and only the chosen blocks are computed.
"""

import argparse
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

import pallas_flash

BLOCK, HEADS, HEAD_SIZE = 128, 2, 64

type Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def choose_blocks(query: jax.Array, key: jax.Array, count: int) -> jax.Array:
    """`[B, N, blocks, count]`: each block's own, and the best of the earlier ones. -1 stands for none."""
    query, key = (x.reshape(len(x), -1, BLOCK, *x.shape[2:]).mean(2) for x in (query, key))
    scores, blocks = jnp.einsum("bqnh,bknh->bnqk", query, key), jnp.arange(query.shape[1])
    scores = jnp.where(
        blocks < blocks[:, None], scores, jnp.where(blocks == blocks[:, None], jnp.inf, -jnp.inf)
    )
    best, indices = jax.lax.top_k(scores, min(count, len(blocks)))
    return jnp.where(best == -jnp.inf, -1, indices)


def sparse(query: jax.Array, key: jax.Array, value: jax.Array, indices: jax.Array) -> jax.Array:
    chosen = pallas_flash.BlockMask.from_indices(indices, block_size=BLOCK)
    return pallas_flash.dot_product_attention(query, key, value, is_causal=True, block_mask=chosen)


def dense(query: jax.Array, key: jax.Array, value: jax.Array, indices: jax.Array) -> jax.Array:
    table = (indices[..., None] == jnp.arange(indices.shape[-2])).any(-2)
    mask = table.repeat(BLOCK, axis=-2).repeat(BLOCK, axis=-1)
    return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def train_step(attend: Attend, count: int, weights: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One layer learns to give its input back."""

    def loss_of(weights: jax.Array) -> jax.Array:
        query, key, value = jnp.einsum("btd,pdnh->pbtnh", x, weights).astype(jnp.bfloat16)
        output = attend(query, key, value, choose_blocks(query, key, count))
        return jnp.square(output.reshape(x.shape) - x).sum(-1).mean()

    loss, gradient = jax.value_and_grad(loss_of)(weights)
    return loss, weights - gradient


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=16, help=f"of {BLOCK} tokens, in the sequence")
    parser.add_argument("--count", type=int, default=3, help="how many of them a query sees")
    parser.add_argument("--steps", type=int, default=8)
    arguments, width = parser.parse_args(words), HEADS * HEAD_SIZE
    x = jax.random.normal(jax.random.key(0), (1, arguments.blocks * BLOCK, width))
    weights = jax.random.normal(jax.random.key(1), (3, width, HEADS, HEAD_SIZE)) * width**-0.5
    for step in range(arguments.steps):
        expected, after = train_step(dense, arguments.count, weights, x)
        loss, updated = train_step(sparse, arguments.count, weights, x)
        error = jnp.linalg.norm(updated - after) / jnp.linalg.norm(after - weights)
        print(f"Step {step}: loss {loss:.2f}, dense {expected:.2f}, gradients apart by {error:.4f}")
        weights = updated


if __name__ == "__main__":
    main()
