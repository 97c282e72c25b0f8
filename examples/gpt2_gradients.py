"""The error of dQ in bfloat16 on GPT-2's own activations, with and without `precise_backward`.

Needs the "serving" extra. The first run downloads the model, 550 MB.
"""

import argparse
import functools
import pathlib
from collections.abc import Callable, Mapping, Sequence
from pydoc_data import topics

import generate
import jax
import jax.numpy as jnp
import numpy as np

from pallas_flash import dot_product_attention, explain

HEADS, LAYERS, CONTEXT = 12, 12, 1024


def activations(weights: Mapping[str, np.ndarray], tokens: Sequence[int], layer: int) -> list[jax.Array]:
    """The queries, keys and values of one layer, each `[T, N, H]`."""

    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def project(block: str, x: jax.Array) -> list[jax.Array]:
        projected = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        return list(projected.reshape(len(x), 3, HEADS, -1).swapaxes(0, 1))

    x = jnp.asarray(weights["wte.weight"][list(tokens)] + weights["wpe.weight"][: len(tokens)])
    for block in (f"h.{number}" for number in range(layer)):
        x += linear(f"{block}.attn.c_proj", dense(*project(block, x)).reshape(x.shape))
        x += linear(f"{block}.mlp.c_proj", jax.nn.gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
    return project(f"h.{layer}", x)


def dense(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, is_causal=True)


def errors_by_head(inputs: Sequence[jax.Array]) -> dict[str, np.ndarray]:
    """Against dense float32 attention on the same rounded inputs, for a normal cotangent."""
    arrays = [
        jnp.asarray(x, jnp.bfloat16) for x in (*inputs, np.random.default_rng(0).normal(size=inputs[2].shape))
    ]

    def d_query(attend: Callable[..., jax.Array], *arrays: jax.Array) -> np.ndarray:
        run = jax.jit(lambda *x: jax.vjp(attend, *x[:3])[1](x[3])[0])
        return np.asarray(run(*arrays), np.float32)

    with jax.default_matmul_precision("highest"):
        exact = d_query(dense, *(x.astype(jnp.float32) for x in arrays))
    ours = functools.partial(dot_product_attention, is_causal=True)
    contenders = {
        "default": ours,
        "precise_backward": functools.partial(ours, precise_backward=True),
        "dense": dense,
    }
    size = lambda x: np.sqrt((x**2).sum((0, 2)))
    return {name: size(d_query(attend, *arrays) - exact) / size(exact) for name, attend in contenders.items()}


def report(inputs: Sequence[jax.Array]) -> None:
    errors = errors_by_head(inputs)
    print(explain(*(jnp.asarray(x, jnp.bfloat16) for x in inputs), is_causal=True))
    print("head", *(f"{name:>17}" for name in errors))
    for head, row in enumerate(zip(*errors.values(), strict=True)):
        print(f"{head:4}", *(f"{error:17.2%}" for error in row))


def main(words: Sequence[str] | None = None) -> None:
    from safetensors.numpy import load_file

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=pathlib.Path, help="default: Python's language reference")
    parser.add_argument("--model", default="openai-community/gpt2", help="a folder, or a name on the hub")
    parser.add_argument("--layer", type=int, default=4, choices=range(LAYERS))
    parser.add_argument("--length", type=int, default=384)
    options = parser.parse_args(words)
    if not 1 < options.length <= CONTEXT:
        parser.error(f"needs a --length from 2 to {CONTEXT}")
    folder = generate.find_model(options.model)
    text = options.text.read_text() if options.text else "\n".join(topics.topics.values())
    tokens = generate.load_tokenizer(folder).encode(text).ids[: options.length]
    report(activations(load_file(folder / "model.safetensors"), tokens, options.layer))


if __name__ == "__main__":
    main()
