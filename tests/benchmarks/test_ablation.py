"""Each variant of the ablation is a different kernel, which compiles as cleanly as the shipped one."""

import functools
import re

import jax
import pytest

from benchmarks.benches import ablation_bench
from benchmarks.inputs import make_inputs
from benchmarks.peers import contenders
from benchmarks.suites import catalogue
from benchmarks.suites.ablation import VARIANTS
from pallas_flash.backends.gpu import hopper
from tests.support.absent_gpu import compile_for_h100

CASES = catalogue.SUITES["ablation"]


def compile_pass(case, pass_name):
    function = contenders.pass_function(contenders.ours(case, implementation="hopper"), case, pass_name)
    return compile_for_h100(function, jax.eval_shape(lambda: make_inputs(case, jax.random.key(0))))


def instructions(report):
    """Without operands, among which are the kernels' names."""
    return sorted(re.findall(r"^\s*(?:@!?%?\w+\s+)?([a-z][\w.:]*)\s", report.ptx, re.MULTILINE))


shipped = functools.cache(compile_pass)


@pytest.mark.slow
@pytest.mark.compile
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_changes_the_kernel_of_every_case_that_it_does_not_refuse(variant):
    changed = []
    for case in CASES:
        try:
            with ablation_bench.applied(variant, case):
                report = compile_pass(case, VARIANTS[variant])
        except NotImplementedError:
            continue
        assert instructions(report) != instructions(shipped(case, VARIANTS[variant])), case.name
        assert not report.serialized and max(report.spill_bytes.values()) <= 64, case.name
        changed.append(case.name)
    assert changed


@pytest.mark.slow
@pytest.mark.compile
def test_the_shipped_kernel_is_back_after_a_variant():
    before = shipped(CASES[0], "forward")
    with ablation_bench.applied("no turns", CASES[0]):
        assert "bar.arrive" in before.ptx and "bar.arrive" not in compile_pass(CASES[0], "forward").ptx
    assert instructions(compile_pass(CASES[0], "forward")) == instructions(before)


def test_every_variant_has_a_patch_that_finds_its_target_and_is_undone(monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # Other tests would have to compile again.
    before = dict(vars(hopper.BACKEND))
    for variant in VARIANTS:
        with ablation_bench.applied(variant, CASES[-1]):
            pass
    assert vars(hopper.BACKEND) == before


def test_a_variant_for_causal_masks_refuses_full_attention():
    full = next(case for case in CASES if not case.causal)
    with (
        pytest.raises(NotImplementedError, match="no different"),
        ablation_bench.applied("tiles in natural order", full),
    ):
        pass
