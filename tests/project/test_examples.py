"""The examples, run small, and the figures that they print."""

import dataclasses
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def figure(pattern, output):
    return float(re.search(pattern + r"\s+([\d.]+)", output, re.MULTILINE)[1])


@pytest.mark.slow
def test_both_transformers_learn_alike(example, capsys, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("abcdefgh" * 100)
    example("train_transformer").main([str(text), "--steps", "60", "--context", "32", "--batch-size", "2"])
    output = capsys.readouterr().out
    flash, stock = figure("^pallas_flash", output), figure("^Flax", output)
    assert figure("entropy of the text:", output) == pytest.approx(np.log(8), abs=1e-4)
    assert flash == pytest.approx(stock, rel=0.01) and flash < np.log(8)
    assert "(within 1%: yes)" in output and "(both runs below it: yes)" in output
    backend = re.search(r"^Backend: (\w+)$", output, re.MULTILINE)[1]
    assert output.splitlines()[-1].startswith("The kernels did not run") == (backend == "xla")


@pytest.mark.slow
def test_the_vision_transformers_learn_alike(example, capsys, monkeypatch):
    train_vit = example("train_vit")
    small = dataclasses.replace(
        train_vit.CPU_RECIPE.architecture, dtype=train_vit.GPU_RECIPE.architecture.dtype
    )
    monkeypatch.setattr(
        train_vit, "GPU_RECIPE", dataclasses.replace(train_vit.CPU_RECIPE, architecture=small)
    )
    train_vit.main(["--steps", "80"])
    output = capsys.readouterr().out
    flash, stock = figure("^pallas_flash", output), figure("^Flax", output)
    assert flash == pytest.approx(stock, abs=0.02) and flash < np.log(8) / 2


def test_the_report_says_when_the_check_fails(example, capsys):
    def run(loss):
        losses = [9.0] * 5 + [loss] * 20
        return example("training").Run(losses=losses, step_seconds=1, compile_seconds=1, temporary_bytes=0)

    example("train_transformer").report(run(2.1), run(2.0), entropy=2.05)
    output = capsys.readouterr().out
    assert "5.000% (within 1%: no)" in output and "(both runs below it: no)" in output


@pytest.mark.slow
def test_packed_training_learns_and_skips_blocks(example, capsys):
    example("packed_training").main(["--steps", "10", "--context", "512", "--batch-size", "1"])
    output = capsys.readouterr().out
    documents, mask, both = map(int, re.findall(r"(\d+) skipped", output))
    assert both >= max(documents, mask) > 0
    assert figure("Final loss:", output) < np.log(256)


def test_packing_gives_each_document_its_own_segment(example):
    documents = [b"aaaaaaa\n\n", b"bbb\n\n  b\n\n"]
    (batch,) = example("packed_training").pack_batches(b"".join(documents), 1, 1, context=50, seed=0)
    tokens, segment_ids = batch.tokens[0], batch.segment_ids[0]
    *whole, last = (bytes(tokens[segment_ids == index].tolist()) for index in np.unique(segment_ids))
    assert set(whole) == set(documents) and any(document.startswith(last) for document in documents)


@pytest.mark.parametrize("script", ["train_transformer", "packed_training"])
@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"", "is empty"), (b"short", "has only 5 bytes")]
)
def test_a_bad_text_gets_one_line(example, tmp_path, script, content, message):
    text = tmp_path / "text.txt"
    if content is not None:
        text.write_bytes(content)
    with pytest.raises(SystemExit, match=rf"^error: .*text\.txt.*{message}[^\n]*$"):
        example(script).main([str(text)])


@pytest.mark.parametrize("words", [["--steps", "0"], ["--context", "-4"], ["--seed", "x"]])
def test_a_bad_number_is_refused(example, capsys, words):
    with pytest.raises(SystemExit):
        example("train_transformer").main(words)
    assert f"argument {words[0]}: expected" in capsys.readouterr().err


def test_pictures(example):
    text_art = example("text_art")
    assert text_art.draw_blocks(np.array([[1, 0], [2, 1]])).splitlines() == [
        "  + .",
        "  # +",
        "  . 1 skipped (25%)   + 2 partial (50%)   # 1 full (25%)",
    ]
    curves = text_art.draw_curves({"a": [3, 2, 1], "b": [3, 1, np.nan]}, height=3)
    assert curves.splitlines()[:3] == ["  3.00 |*", "  2.00 | x", "  1.00 | ox"]


@pytest.mark.slow
def test_mean_flow_turns_noise_into_waves_in_one_step(example, capsys):
    example("mean_flow").main(["--steps", "200"])
    output = capsys.readouterr().out
    assert figure("after one step:", output) < figure("the noise:", output) / 2


def test_the_errors_of_d_query_are_by_head(example):
    query, key, value = np.random.default_rng(0).normal(size=(3, 128, 2, 64))
    means = 4 * np.random.default_rng(1).normal(size=(2, 1, 2, 64)) * [[0], [1]]
    errors = example("gpt2_gradients").errors_by_head([query, key + means[0], value + means[1]])
    assert errors["default"][1] > 0.05 and max(errors["default"][0], *errors["precise_backward"]) < 0.02


@pytest.mark.slow
def test_neighbourhoods_in_tiles_are_those_of_the_image_in_fewer_blocks(example, capsys):
    example("neighbourhood").main([])
    output = capsys.readouterr().out
    assert figure("from dense attention:", output) < 0.01
    assert figure("^Tile order computes", output) < 0.7 * figure("^Raster order computes", output)


@pytest.mark.slow
def test_chosen_blocks_train_as_dense_attention_does(example, capsys):
    example("top_k_blocks").main(["--blocks", "6", "--steps", "3"])
    steps = np.array(re.findall(r"loss (\S+), .* (\S+), .* (\S+)", capsys.readouterr().out), float)
    np.testing.assert_allclose(steps[:, 0], steps[:, 1], rtol=2e-3)
    assert steps[-1, 0] < steps[0, 0] and steps[:, 2].max() < 0.02
