"""What FP8 attention does to the perplexity of SmolLM2-135M. On a CPU its arithmetic is simulated.

Needs the "serving" extra. The first run downloads the model, 270 MB.
"""

import argparse
import functools
import pathlib
from collections.abc import Sequence
from pydoc_data import topics

import generate
import jax
import jax.numpy as jnp
import llama
import numpy as np
from flax import nnx

from pallas_flash import FP8

SETTINGS = {
    "exact": None,
    "FP8()": FP8(),
    "FP8(block_scales=False)": FP8(block_scales=False),
    "FP8(rotate=False)": FP8(rotate=False),
}


@functools.partial(nnx.jit, static_argnames="quantization")
def run_block(block: llama.Block, x: jax.Array, quantization: FP8 | None) -> jax.Array:
    return block(x, quantization=quantization)


def loss(model: llama.Llama, tokens: np.ndarray, quantization: FP8 | None) -> float:
    """Of one sequence, in nats a token."""
    x = model.embedding(tokens[None, :-1])
    for block in model.blocks:
        x = run_block(block, x, quantization)
    log_weights = jax.nn.log_softmax(model.logits(x[0]))
    return -float(log_weights[np.arange(len(log_weights)), tokens[1:]].mean())


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=pathlib.Path, help="default: Python's language reference")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a folder, or a name on the hub"
    )
    parser.add_argument("--sequences", type=int, default=4)
    parser.add_argument("--length", type=int, default=1024)
    options = parser.parse_args(words)
    folder = generate.find_model(options.model)
    text = options.text.read_text() if options.text else "\n".join(topics.topics.values())
    tokens = np.array(generate.load_tokenizer(folder).encode(text).ids)
    if options.sequences < 1 or not 0 < options.length < len(tokens):
        parser.error(
            f"needs --sequences of 1 or more, and a --length from 1 to {len(tokens) - 1} for this text"
        )
    starts = np.linspace(0, len(tokens) - options.length - 1, options.sequences).astype(int)
    model = llama.load(folder, jnp.float32)
    print(f"{options.model}: perplexity over {options.sequences} x {options.length} tokens")
    for name, quantization in SETTINGS.items():
        losses = [loss(model, tokens[start : start + options.length + 1], quantization) for start in starts]
        print(f"{name:24} {np.exp(np.mean(losses)):.3f}", flush=True)


if __name__ == "__main__":
    main()
