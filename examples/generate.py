"""A small engine that answers prompts with SmolLM2-135M-Instruct, from a paged cache.

Requests arrive and leave between steps. A step packs one token of each request that is answering, and fills
its other rows with chunks of prompts. Its shapes never change, so it is compiled once.

Needs the "serving" extra. The first run downloads the model, 270 MB.
"""

import argparse
import collections
import dataclasses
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
    """From packed tokens to the logits after each slot's last."""
    return model(tokens, caches, new_lengths)


@dataclasses.dataclass
class Request:
    number: int
    tokens: list[int]  # The prompt, and then the answer so far.
    max_length: int
    num_cached: int = 0

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_cached


class Engine:
    """Decodes greedily. A request gets all its pages when it gets a slot, so none ever runs out of them."""

    def __init__(
        self, model: llama.Llama, slots: int, step_tokens: int, max_length: int, stop_token: int | None
    ) -> None:
        self.model, self.step_tokens, self.stop_token = model, step_tokens, stop_token
        self.waiting: collections.deque[Request] = collections.deque()
        self.slots: list[Request | None] = [None] * slots
        num_pages, shape = slots * -(-max_length // PAGE_SIZE), model.shape
        self.allocator = pallas_flash.PageAllocator(
            num_pages=num_pages, page_size=PAGE_SIZE, batch_size=slots, max_length=max_length
        )
        self.caches = [
            self.allocator.create_cache(shape.num_key_value_heads, shape.head_dim, model.dtype)
            for _ in model.blocks
        ]

    @property
    def running(self) -> dict[int, Request]:
        return {slot: request for slot, request in enumerate(self.slots) if request is not None}

    def run_step(self) -> dict[int, np.ndarray]:
        """Returns the logits of the requests that got a new token, by their number."""
        self._admit()
        counts, tokens = self._schedule(), []
        for slot, request in self.running.items():
            tokens += request.tokens[request.num_cached :][: counts[slot]]
            request.num_cached += int(counts[slot])
        packed = np.array(tokens + [0] * (self.step_tokens - len(tokens)), np.int32)
        logits, self.caches = step(self.model, packed, self.caches, counts)
        logits, ready = np.asarray(logits), {slot: r for slot, r in self.running.items() if not r.num_pending}
        for slot, request in ready.items():
            request.tokens.append(int(logits[slot].argmax()))
            if request.tokens[-1] == self.stop_token or len(request.tokens) == request.max_length:
                self.caches, self.slots[slot] = self.allocator.free(self.caches, slot), None
        return {request.number: logits[slot] for slot, request in ready.items()}

    def _admit(self) -> None:
        while self.waiting and None in self.slots:
            self.slots[self.slots.index(None)] = self.waiting.popleft()
            room = [0 if request is None else request.max_length for request in self.slots]
            self.caches = self.allocator.reserve(self.caches, room)

    def _schedule(self) -> np.ndarray:
        """Each slot's tokens in this step. The fewest go first, so that a long prompt holds up no answer."""
        counts = np.zeros(len(self.slots), np.int32)
        for slot, request in sorted(self.running.items(), key=lambda item: item[1].num_pending):
            counts[slot] = min(request.num_pending, self.step_tokens - counts.sum())
        return counts


def generate(
    model: llama.Llama,
    prompts: list[list[int]],
    max_new_tokens: int,
    stop_token: int | None = None,
    slots: int = 4,
    step_tokens: int = 32,
) -> Iterator[dict[int, np.ndarray]]:
    """Yields the results of `Engine.run_step`. One prompt arrives before each step."""
    engine = Engine(model, slots, step_tokens, max(map(len, prompts)) + max_new_tokens, stop_token)
    for number, prompt in enumerate(prompts):
        engine.waiting.append(Request(number, list(prompt), len(prompt) + max_new_tokens))
        yield engine.run_step()
    while engine.waiting or engine.running:
        yield engine.run_step()


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--slots", type=int, default=4, help="requests that are served at once")
    parser.add_argument("--step-tokens", type=int, default=32, help="tokens in a step, over all requests")
    options = parser.parse_args(words)
    for name in ("max_new_tokens", "slots", "step_tokens"):
        if (count := getattr(options, name)) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1, got {count}")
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
    stop_token, sizes = tokenizer.encode(END_OF_TURN).ids[-1], (options.slots, options.step_tokens)
    for logits in generate(model, prompts, options.max_new_tokens, stop_token, *sizes):
        times.append(time.perf_counter())
        for sequence, row in logits.items():
            answers[sequence].append(int(row.argmax()))
    for text, prompt, answer in zip(options.prompts, prompts, answers, strict=True):
        print(f"\n> {text} ({len(prompt)} tokens)\n{tokenizer.decode(answer)}")
    if len(steady := np.diff(times)[1:]):
        print(f"\n{1e3 * np.median(steady):.1f} ms a step, after the one that compiles")


if __name__ == "__main__":
    main()
