"""The suite "step" trains the same model on each attention, and notices one that differs."""

import dataclasses
import math

import jax
import numpy as np
import pytest

from benchmarks.benches import step_bench, transformer
from benchmarks.cases import OURS
from benchmarks.peers import contenders
from benchmarks.suites.step import StepCase

CASE = StepCase(length=64, heads=4, kv_heads=2, head_dim=16, causal=True, depth=2)


def test_flops_count_every_matrix_that_is_multiplied_and_each_layers_attention():
    state, _ = jax.eval_shape(lambda: transformer.initialize(CASE, np.uint32(0)))
    matrices = jax.tree.leaves(state.parameters | {"embed": None})
    attention = 3.5 * 4 * 16 * 4 * math.comb(65, 2)
    assert CASE.flops("train") == 6 * 64 * sum(matrix.size for matrix in matrices) + 2 * attention


@pytest.mark.slow
def test_steps_agree_unless_the_attention_differs(monkeypatch):
    build, unmasked = contenders.build, dataclasses.replace(CASE, causal=False)
    monkeypatch.setattr(
        contenders,
        "build",
        lambda name, case: build("xla", unmasked) if name == "careless" else build(name, case),
    )
    bench, names = step_bench.Bench(CASE), (OURS, "xla", "careless")
    for name in names:
        bench.lower(name, "train")
        assert bench.compile(name, "train")["temporary_bytes"] > 0
    ours, dense, careless = (bench.check(name, "train") for name in names)
    assert ours["losses"] == sorted(ours["losses"], reverse=True)
    for result in (ours, dense):
        assert 0 < max(result["errors"].values()) < CASE.tolerance < min(careless["errors"].values())
    assert len(bench.time(OURS, "train", 2)) == 2
