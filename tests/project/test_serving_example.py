"""The example that generates text: on random weights, and on the real model against `transformers`."""

import importlib
import json
import os
import pathlib
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pallas_flash
from tests.support import caches
from tests.support.backends import hardware_only

TESTS = pathlib.Path(__file__).parent


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parents[1] / "examples")
    return importlib.import_module("generate")


def random_model(example, dtype, **sizes):
    model = nnx.eval_shape(lambda: example.llama.Llama(example.llama.Shape(**sizes), dtype, nnx.Rngs(0)))
    rng = np.random.default_rng(0)

    def draw(x):
        values = np.ones(x.shape) if x.ndim == 1 else rng.normal(size=x.shape) * model.shape.hidden_size**-0.5
        return jax.device_put(values.astype(dtype))

    return jax.tree.map(draw, model)


def logits_by_request(example, model, prompts, *arguments):
    steps = list(example.generate(model, prompts, *arguments))
    return [np.stack([step[number] for step in steps if number in step]) for number in range(len(prompts))]


@pytest.mark.slow
def test_the_engine_compiles_once_and_answers_as_for_one_request_at_a_time(example):
    """Five requests share two slots, and their prompts take up to four steps. One of them stops early."""
    sizes = {"hidden_size": 72, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 500}
    model, rng = random_model(example, jnp.float32, **sizes), np.random.default_rng(0)
    prompts = [rng.integers(500, size=length).tolist() for length in (27, 2, 9, 1, 16)]

    @jax.jit
    def without_a_cache(tokens):
        x = model.embedding(tokens[None])
        for block in model.blocks:
            x = block(x)
        return model.logits(x)[0]

    def alone(prompt):
        tokens = np.pad(prompt, (0, 32 - len(prompt)))
        for length in range(len(prompt), len(prompt) + 5):
            logits = np.asarray(without_a_cache(tokens))[len(prompt) - 1 : length]
            tokens[length] = logits[-1].argmax()
        return logits

    example.step.clear_cache()
    with pallas_flash.use_implementation("xla"), jax.default_matmul_precision("highest"):
        expected = list(map(alone, prompts))
        stop_token = expected[1][1].argmax()
        served = logits_by_request(example, model, prompts, 5, stop_token, 2, 8)
    assert example.step._cache_size() == 1 and len(served[1]) <= 2 and max(map(len, served)) == 5
    for ours, theirs in zip(served, expected, strict=True):
        assert len(ours) == 1 + [*theirs.argmax(-1)[:-1], stop_token].index(stop_token)
        np.testing.assert_array_equal(ours.argmax(-1), theirs[: len(ours)].argmax(-1))
        np.testing.assert_allclose(ours, theirs[: len(ours)], atol=1e-4)


@pytest.fixture
def tiny_download(example, monkeypatch, tmp_path):
    """Arguments for a script's `main` that get it random weights, and a token for each character."""
    sizes = {"hidden_size": 72, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 128}
    tokenizer = types.SimpleNamespace(
        encode=lambda text: types.SimpleNamespace(ids=[ord(c) % 128 for c in text]),
        decode=lambda ids: f"{len(ids)} new tokens",
    )
    monkeypatch.setattr(example.llama, "load", lambda _, dtype: random_model(example, dtype, **sizes))
    monkeypatch.setattr(example, "load_tokenizer", lambda _: tokenizer)
    with pallas_flash.use_implementation("xla"):
        yield ["--model", str(tmp_path)]


@pytest.mark.slow
def test_the_script_answers_every_prompt(example, tiny_download, capsys):
    example.main(["One?", "And two?", "--max-new-tokens", "3", *tiny_download])
    answers = re.findall(r"> (.*) \(\d+ tokens\)\n[1-3] new tokens", capsys.readouterr().out)
    assert answers == ["One?", "And two?"]


@pytest.mark.slow
def test_fp8_moves_the_perplexity_a_little(tiny_download, capsys):
    importlib.import_module("fp8_perplexity").main(["--sequences", "1", "--length", "32", *tiny_download])
    exact, *rounded = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:])
    assert rounded == pytest.approx([exact] * 3, rel=0.05) and exact not in rounded


@hardware_only
def test_kernels_agree_with_the_portable_backend(example, backend):
    """SmolLM2's layers, in bfloat16. Both are measured against float32, over a prompt and one more token."""
    caches.skip_unless_preferred(backend)
    model = random_model(example, jnp.bfloat16, num_hidden_layers=2, vocab_size=512)
    wide = nnx.eval_shape(lambda: example.llama.Llama(model.shape, jnp.float32, nnx.Rngs(0)))
    wide = jax.tree.unflatten(jax.tree.structure(wide), [np.float32(x) for x in jax.tree.leaves(model)])
    tokens, lengths = np.random.default_rng(1).integers(512, size=288), np.array([200, 1, 77], np.int32)

    def logits(model, implementation):
        allocator = pallas_flash.PageAllocator(num_pages=32, page_size=16, batch_size=3, max_length=256)
        layers = [allocator.create_cache(3, 64, model.dtype) for _ in model.blocks]
        with pallas_flash.use_implementation(implementation):
            first, layers = example.step(model, tokens, allocator.reserve(layers, lengths + 1), lengths)
            second, _ = example.step(model, tokens, layers, np.ones(3, np.int32))
        return np.stack([first, second])

    with jax.default_device(jax.devices("cpu")[0]):
        exact = logits(wide, "xla")
    fused, portable = (np.linalg.norm(logits(model, name) - exact) for name in (backend.name, "xla"))
    assert fused <= 2 * portable < 0.1 * np.linalg.norm(exact)


@pytest.mark.model
def test_the_real_model_gives_the_logits_and_tokens_of_transformers(example, tmp_path):
    """TRANSFORMERS_PYTHON names the interpreter that has torch and transformers, if this one does not."""
    folder, steps = example.find_model(example.MODEL), 20
    tokenizer = example.load_tokenizer(folder)
    prompts = [tokenizer.encode(example.chat(prompt)).ids for prompt in example.PROMPTS]
    python, saved = os.environ.get("TRANSFORMERS_PYTHON"), tmp_path / "logits.npy"
    command = [python, "-I"] if python else [sys.executable]
    script = TESTS / "transformers_reference.py"
    subprocess.run([*command, script, folder, json.dumps(prompts), str(steps), saved], check=True)
    with pallas_flash.use_implementation("xla"), jax.default_matmul_precision("highest"):
        model = example.llama.load(folder, jnp.float32)
        ours = np.stack(logits_by_request(example, model, prompts, steps))
    theirs = np.load(saved)
    print(f"Logits up to {np.abs(theirs).max():.3g} differ by at most {np.abs(ours - theirs).max():.2g}")
    np.testing.assert_array_equal(ours.argmax(-1), theirs.argmax(-1))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)
