"""Each PTX instruction on a GPU, and its twin in the interpreter, gives what NumPy does."""

import importlib
import inspect
import pkgutil
import sys

import jax
import numpy as np
import pytest

from pallas_flash.backends import gpu
from pallas_flash.backends.gpu.ptx.assembly import nothing, with_twin
from tests.backends.compiled import test_compile
from tests.backends.ptx import backend_kernels, kernels
from tests.support.absent_gpu import compile_for_h100
from tests.support.backends import BACKENDS

CASES = kernels.CASES | backend_kernels.CASES

_BLACKWELL, _CACHE = "tests.backends.blackwell.test_blackwell", "tests.cache.test_cache"
_RAGGED = "tests.cache.test_ragged"
# The twins that no tiny kernel here uses, under the GPU test that runs their instructions.
TESTED_ELSEWHERE = {
    "tests.api.test_conformance.test_deterministic_backward": ["ampere.grid.run"],
    "tests.api.options.test_precise_backward.test_d_query_is_accurate": ["common.tile.sum_of_16_bits"],
    "tests.backends.test_schedules.test_recycled_sums": [
        "hopper.backward.recycler.Recycler._count_zeros",
        "hopper.backward.recycler.Recycler._wait_for_reports",
        "hopper.backward.recycler.Recycler.join_in",
        "hopper.backward.recycler.Recycler.report",
        "hopper.backward.recycler.Recycler.wait_for_zeros",
        "hopper.backward.strips.round_to",
        "hopper.backward.strips.zero",
    ],
    "tests.backends.test_wide.test_heads_above_256": ["ptx.sums.put", "ptx.sums.take"],
    "tests.core.test_captures.test_gradients": [
        "common.user_functions.scatter.add_floats",
        "common.user_functions.scatter.add_integers",
        "common.user_functions.scatter.raise_magnitudes",
    ],
    f"{_CACHE}.test_step": [
        "decode.stream.Stream.load",
        "decode.stream.Stream.products",
        "decode.stream.Stream.weighted_sum",
        "decode.stream.wait",
        "decode.warps.own_warp",
        "hopper.pages.load",
    ],
    f"{_CACHE}.test_the_decode_kernel_rotates_as_prefill_does": ["decode.append._within_one_turn"],
    f"{_RAGGED}.test_batch": [
        "paged.append._copy_token",
        "paged.merge._clear",
        "paged.plan._across_lanes",
        "paged.plan._store",
        "paged.rows.arrive_on_landing",
        "paged.rows.gather",
        "paged.rows.own",
        "paged.rows.scatter",
        "paged.rows.scatter_numbers",
        "paged.rows.widen",
    ],
    f"{_RAGGED}.test_wide_heads": ["ptx.shared.put_rows", "ptx.shared.take_rows"],
    f"{_BLACKWELL}.test_atomic_additions_land_in_place": ["blackwell.atomics.add"],
    f"{_BLACKWELL}.test_halves_know_their_positions": [
        "blackwell.halves._interleaved",
        "blackwell.halves.join",
        "blackwell.halves.split",
    ],
    f"{_BLACKWELL}.test_results": ["blackwell.forward._wait_for_own_loads"],  # This one needs a B200.
}


@pytest.mark.parametrize(
    ("case", "place"),
    [
        pytest.param(case, place, id=f"{name}-{place.id}", marks=place.marks)
        for name, case in CASES.items()
        for place in BACKENDS
        if place.name == case.backend
    ],
)
def test_result(case, place):
    if reason := place.why_unavailable():
        pytest.skip(reason)
    with place.activated():
        outputs = jax.device_get(jax.jit(case.run)(*case.inputs))
    for number, (output, expected) in enumerate(zip(outputs, case.expected, strict=True)):
        expected = np.asarray(expected, np.float32)
        actual = output.astype(np.float32).reshape(expected.shape)
        np.testing.assert_array_equal(actual, expected, f"output {number}")


@pytest.mark.parametrize("name", [pytest.param(name, marks=test_compile.pytestmark) for name in CASES])
def test_compiles_without_a_gpu(name):
    report = compile_for_h100(CASES[name].run, *CASES[name].inputs)
    assert set(report.spill_bytes.values()) == {0}


def twinned_instructions():
    """Every function or method of the GPU backends that has a twin."""
    wrapper = with_twin(nothing)(nothing).__code__
    for found in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}."):
        members = list(vars(importlib.import_module(found.name)).values())
        members += [method for each in members if inspect.isclass(each) for method in vars(each).values()]
        yield from (x.__wrapped__ for x in members if inspect.isfunction(x) and x.__code__ is wrapper)


def test_every_instruction_with_a_twin_is_in_some_kernel():
    called, previous = set(), sys.getprofile()
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code))
    try:
        for case in CASES.values():
            jax.eval_shape(lambda *inputs, run=case.run: run(*inputs), *case.inputs)
    finally:
        sys.setprofile(previous)
    unused = {
        f"{x.__module__.removeprefix(f'{gpu.__name__}.')}.{x.__qualname__}"
        for x in twinned_instructions()
        if x.__code__ not in called
    }
    assert unused == {name for names in TESTED_ELSEWHERE.values() for name in names}


@pytest.mark.parametrize("test", TESTED_ELSEWHERE)
def test_the_other_tests_exist(test):
    assert inspect.isfunction(pkgutil.resolve_name(test))
