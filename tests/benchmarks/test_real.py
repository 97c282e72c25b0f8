"""The cases of real models count their work rightly, and their table draws the right conclusions."""

import dataclasses
import json
import pathlib

import jax
import numpy as np
import pytest

from benchmarks import reference, report
from benchmarks.__main__ import main
from benchmarks.cases import OURS, Case
from benchmarks.inputs import make_inputs
from benchmarks.patterns import PATTERNS
from benchmarks.peers import jax_bench
from benchmarks.suites import real
from pallas_flash.tools import timing

H100 = "NVIDIA H100 80GB HBM3"
CASES = {case.name: case for case in real.CASES}


def dense(name, length, heads=2):
    pattern = PATTERNS[name](length, heads)
    visible = pattern.visible(pattern.table(), *np.ogrid[:heads, :length, :length])
    return np.broadcast_to(visible, (heads, length, length))


@pytest.mark.parametrize(
    ("name", "length"), [("causal", 50), ("video", 576), ("blocks", 1536), ("image", 512), ("tiles", 1024)]
)
def test_a_pattern_counts_the_pairs_that_it_shows(name, length):
    assert dense(name, length).sum((1, 2)).tolist() == [PATTERNS[name](length, 2).pairs()] * 2


def test_a_pixel_sees_its_square_which_moves_inward_at_an_edge():
    seen = dense("image", 1024)[0].reshape(32, 32, 32, 32)
    assert seen[15, 20, 9:22, 14:27].all() and seen[0, 31, :13, 19:].all()


def test_tiles_only_reorder_the_image():
    order = np.arange(1024).reshape(4, 8, 4, 8).swapaxes(1, 2).ravel()
    np.testing.assert_array_equal(dense("tiles", 1024)[0], dense("image", 1024)[0][np.ix_(order, order)])


def test_heads_draw_blocks_of_their_own():
    first, second = dense("blocks", 512)
    assert (first != second).any() and not np.triu(first, 1).any() and first.diagonal().all()


@pytest.mark.parametrize(
    ("name", "microseconds"),
    [
        ("short-swin", [103, 308]),  # Traffic.
        ("short-bert-512", [67, 225]),  # Traffic, and in training matmuls.
        ("short-triangle", [58, 152]),  # Exponentials, and in training traffic.
        ("short-chunk", [687]),
        ("derivative-jvp-8k", [2062]),
        ("sparse-video", [2609, 9132]),
        ("sparse-blocks", [1312, 4591]),
        ("sparse-image", [89, 268]),
    ],
)
def test_the_limit_is_the_longest_of_three_times(name, microseconds):
    case = CASES[name]
    assert [round(1e3 * real.limit(case, one, real.CARDS[H100])) for one in case.passes] == microseconds


def run_of(suite, cases, device=H100):
    def cell(status="ok", **kernels):
        time = sum(kernels.values())
        return {"status": status, "reason": "", "milliseconds": time, "tflops": 1 / time, "kernels": kernels}

    results = {
        OURS: {"forward": cell(flash_forward=0.15, copy=0.05), "train": cell(fusion=1.0)},
        "cudnn": {"forward": cell(own=0.4), "train": cell("wrong", own=0.1)},
        "xla": {"forward": cell(own=0.8), "train": cell(own=0.5)},
    }
    records = [
        {"suite": suite, "case": dataclasses.asdict(x), "shape": "1", "results": results} for x in cases
    ]
    return json.loads(json.dumps({"environment": {"device": device}, "records": records}))


@pytest.mark.parametrize(("device", "limits"), [(H100, "103 / 308 51% / 31%"), ("A card", "- / - - / -")])
def test_the_table_takes_the_faster_right_path_and_shows_a_fallback(device, limits):
    text = report.render(run_of("real", [CASES["short-swin"]], device))
    row = f"short-swin 1 200 / 1000 400 / - 800 / 500 0.50 / 2.00 {limits} - 75% / 0%"
    assert row in [" ".join(line.split()) for line in text.splitlines()]


def test_the_gain_over_jax_nn_is_over_its_faster_right_path():
    [record] = run_of("real", [CASES["short-swin"]])["records"]
    assert real.gains_over_jax_nn(record) == pytest.approx([2, 0.5])
    assert real.TITLES.keys() == {case.name for case in real.CASES if case.peers == real.JAX_NN}


@pytest.mark.slow
def test_the_real_cases_of_several_runs_are_drawn_together(tmp_path):
    pytest.importorskip("matplotlib")
    paths = [str(tmp_path / name) for name in ("short-swin", "wide-512")]
    for path in map(pathlib.Path, paths):
        path.write_text(json.dumps(run_of("real", [CASES[path.name]])))
    assert main(["--show", *paths, "--plot", str(tmp_path / "real.svg")]) == 0
    assert all(x in (tmp_path / "real.svg").read_text() for x in ("Swin", "Head size 512", H100))


@pytest.mark.slow
def test_the_sweep_is_drawn_for_each_head_size(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "run.json").write_text(json.dumps(run_of("sweep", real.SWEEP)))
    assert main(["--show", str(tmp_path / "run.json"), "--plot", str(tmp_path / "sweep.svg")]) == 0
    drawn = (tmp_path / "sweep.svg").read_text()
    assert all(f"Training, head size {size}" in drawn for size in (32, 64, 72, 128)) and H100 in drawn


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "checked"),
    [
        ({"length": 40, "tangent": True}, {"out", "tangent"}),
        ({"length": 1, "batch": 2000}, {"out", "query", "key", "value"}),
        ({"length": 140, "distance_table": True}, {"out", "query", "key", "value", "distance_table"}),
    ],
    ids=["tangent", "one-key", "table"],
)
def test_we_and_dense_attention_pass_the_check(fields, checked, monkeypatch):
    monkeypatch.setattr(timing, "choose_clock", lambda: timing.wall_times)
    case = Case(**{"batch": 2, "heads": 2, "head_dim": 16, "dtype": "float32"} | fields)
    bench = jax_bench.Bench(case)
    for cell in ((contender, case.passes[-1]) for contender in (OURS, "xla")):
        bench.lower(*cell)
        bench.compile(*cell)
        errors = bench.check(*cell)["errors"]
        assert errors.keys() == checked and max(errors.values()) < 1e-4


@pytest.mark.slow
def test_the_reference_that_gathers_blocks_is_dense_attention():
    listed = Case(length=1024, heads=2, kv_heads=1, head_dim=8, pattern="blocks", block_mask=True)
    cases = listed, dataclasses.replace(listed, block_mask=False)
    found, dense = (reference.expected_results(x, make_inputs(x, jax.random.key(0))) for x in cases)
    for name, expected in dense.items():
        np.testing.assert_allclose(found[name], expected, atol=1e-4)
