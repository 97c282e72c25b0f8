"""Trains a one-step generator with the MeanFlow loss (Geng et al., 2025), which needs `jax.jvp` of the model.

The loss differentiates the model's output and stops the gradient of its tangent. So on a GPU all of its
attention runs on kernels: the forward pass, the tangent and the backward pass. The data are sine waves.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from corpus import make_basic_parser
from flax import nnx
from training import on_gpu, train

from pallas_flash.flax import FlashAttention, Rotary

WIDTH, HEADS, DEPTH, CHANNELS = 64, 2, 2, 4


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(WIDTH, use_scale=False, rngs=rngs)
        dtype = jnp.bfloat16 if on_gpu() else jnp.float32
        self.attention = FlashAttention(HEADS, WIDTH, rotary=Rotary(), decode=False, dtype=dtype, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs), nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm(x), forward_mode=True)
        return x + self.down(nnx.gelu(self.up(self.norm(x))))


class Velocity(nnx.Module):
    """`u(z, r, t)`: the mean velocity between the times r and t, of the path that is at z at time t."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed, self.clock = nnx.Linear(CHANNELS, WIDTH, rngs=rngs), nnx.Linear(2, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(DEPTH)))
        self.head = nnx.Linear(WIDTH, CHANNELS, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, z: jax.Array, r: jax.Array, t: jax.Array) -> jax.Array:
        return self.head(self.blocks(self.embed(z) + self.clock(jnp.concatenate([t, t - r], -1))))


def mean_flow_loss(model: Velocity, batch: tuple[jax.Array, ...]) -> jax.Array:
    """The mean velocity obeys `u = v - (t - r) du/dt`, where v is the velocity at t."""
    data, noise, r, t = batch
    z, v = (1 - t) * data + t * noise, noise - data
    u, du_dt = jax.jvp(model, (z, r, t), (v, jnp.zeros_like(r), jnp.ones_like(t)))
    return jnp.mean((u - jax.lax.stop_gradient(v - (t - r) * du_dt)) ** 2)


def make_batch(rng: np.random.Generator, size: int, length: int) -> tuple[np.ndarray, ...]:
    """Data, noise, r and t. For half of the batch r equals t, which is plain flow matching."""
    angles = np.linspace(0, 4 * np.pi, length * CHANNELS).reshape(length, CHANNELS)
    data = np.sin(angles + rng.uniform(0, 2 * np.pi, (size, 1, 1)))
    r, t = np.sort(rng.random((2, size, 1, 1)), axis=0)
    r[::2] = t[::2]
    return tuple(x.astype(np.float32) for x in (data, rng.normal(size=data.shape), r, t))


def roughness(waves: jax.Array | np.ndarray) -> float:
    """The size of the steps between neighbouring values."""
    return float(np.diff(np.reshape(waves, (len(waves), -1))).std())


def main(words: Sequence[str] | None = None) -> None:
    arguments = make_basic_parser(__doc__, default_steps=400).parse_args(words)
    rng, length = np.random.default_rng(arguments.seed), 256 if on_gpu() else 32
    batches = [make_batch(rng, arguments.batch_size or 16, length) for _ in range(arguments.steps + 1)]
    model = Velocity(nnx.Rngs(arguments.seed))
    train(model, mean_flow_loss, batches[1:], peak_rate=3e-3, label="MeanFlow")
    data, noise, r, t = batches[0]
    samples = noise - nnx.jit(Velocity.__call__)(model, noise, np.zeros_like(r), np.ones_like(t))
    for name, waves in {"the noise": noise, "samples after one step": samples, "the data": data}.items():
        print(f"Roughness of {name}: {roughness(waves):.3f}")


if __name__ == "__main__":
    main()
