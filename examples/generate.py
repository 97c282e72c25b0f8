"""Answers a batch of prompts with SmolLM2-135M-Instruct, from a paged cache.

Needs the "serving" extra. The first run downloads the model, 270 MB.
"""

import argparse
import functools
import pathlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import llama
import numpy as np

import pallas_flash

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "What is the capital of France?",
    "Write a Python function that adds two numbers.",
    "In two sentences, and for a reader who has never studied physics, explain why the sky is blue.",
)
PAGE_SIZE = 16
END_OF_TURN = "<|im_end|>"


def chat(prompt: str) -> str:
    return f"<|im_start|>user\n{prompt}{END_OF_TURN}\n<|im_start|>assistant\n"


def find_model(name: str) -> pathlib.Path:
    """`name` is a folder, or a model on the Hugging Face hub."""
    if pathlib.Path(name).is_dir():
        return pathlib.Path(name)
    from huggingface_hub import hf_hub_download

    files = [hf_hub_download(name, file) for file in ("config.json", "tokenizer.json", "model.safetensors")]
    return pathlib.Path(files[0]).parent


def load_tokenizer(folder: pathlib.Path) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # A step since version 1.0.


@functools.partial(jax.jit, donate_argnames="caches")
def step(
    model: llama.Llama, tokens: jax.Array, caches: list[pallas_flash.PagedKVCache], new_lengths: jax.Array
) -> tuple[jax.Array, list[pallas_flash.PagedKVCache]]:
    """Compiles twice: for the prompts, and for one token of each sequence."""
    return model(tokens, caches, new_lengths)


def generate(
    model: llama.Llama, prompts: list[list[int]], max_new_tokens: int, stop_token: int | None = None
) -> Iterator[dict[int, np.ndarray]]:
    """Decodes greedily. Each step yields the logits of the unfinished sequences, by their number."""
    lengths, shape = np.array([len(prompt) for prompt in prompts], np.int32), model.shape
    allocator = pallas_flash.PageAllocator(
        num_pages=int((-(-(lengths + max_new_tokens) // PAGE_SIZE)).sum()),
        page_size=PAGE_SIZE,
        batch_size=len(prompts),
        max_length=int(lengths.max()) + max_new_tokens,
    )
    caches = [
        allocator.create_cache(shape.num_key_value_heads, shape.head_dim, model.dtype) for _ in model.blocks
    ]
    tokens = np.array([[*prompt, *[0] * (lengths.max() - len(prompt))] for prompt in prompts], np.int32)
    new_lengths = lengths
    for number in range(max_new_tokens):
        caches = allocator.reserve(caches, np.where(new_lengths > 0, lengths + number, 0))
        logits, caches = step(model, tokens, caches, new_lengths)
        logits, going = np.asarray(logits), np.flatnonzero(new_lengths)
        yield {int(sequence): logits[sequence] for sequence in going}
        tokens, new_lengths = logits.argmax(-1).astype(np.int32)[:, None], np.minimum(new_lengths, 1)
        for sequence in going[tokens[going, 0] == stop_token]:
            caches, new_lengths[sequence] = allocator.free(caches, sequence), 0
        if not new_lengths.any():
            return


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    options = parser.parse_args(words)
    if options.max_new_tokens < 1:
        parser.error(f"--max-new-tokens must be at least 1, got {options.max_new_tokens}")
    folder = find_model(options.model)
    tokenizer = load_tokenizer(folder)
    model = llama.load(folder, jnp.bfloat16 if jax.default_backend() == "gpu" else jnp.float32)
    prompts = [tokenizer.encode(chat(prompt)).ids for prompt in options.prompts]
    head = jax.ShapeDtypeStruct((1, 1, 1, model.shape.head_dim), model.dtype)
    backend = pallas_flash.explain(head, head, head)
    print(f"{options.model} in {jnp.dtype(model.dtype)}")
    print(f"Attention by {backend.implementation} on {backend.device}")

    answers: list[list[int]] = [[] for _ in prompts]
    times = [time.perf_counter()]
    for logits in generate(model, prompts, options.max_new_tokens, tokenizer.encode(END_OF_TURN).ids[-1]):
        times.append(time.perf_counter())
        for sequence, row in logits.items():
            answers[sequence].append(int(row.argmax()))
    for text, prompt, answer in zip(options.prompts, prompts, answers, strict=True):
        print(f"\n> {text} ({len(prompt)} tokens)\n{tokenizer.decode(answer)}")
    if len(steady := np.diff(times)[2:]):
        print(f"\n{1e3 * np.median(steady):.1f} ms a step, after the two steps that compile")


if __name__ == "__main__":
    main()
