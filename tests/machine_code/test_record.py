"""Every kernel is the one in the record, and only the GPU tests can enter a card there."""

import contextlib
import functools
import types

import jax
import pytest

from tests.backends.compiled import test_compile
from tests.machine_code import __main__ as command
from tests.machine_code import compiling, record
from tests.machine_code.calls import CALLS
from tests.machine_code.record import NOT_RUN, Kernel

pinned_jax = pytest.mark.skipif(
    jax.__version__ != compiling.PINNED_JAX, reason=f"the record is of JAX {compiling.PINNED_JAX}"
)


@pytest.fixture(scope="module")
def worker_for():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda architecture: stack.enter_context(compiling.workers(1)))


@pinned_jax
@pytest.mark.parametrize("call", [pytest.param(call, marks=test_compile.pytestmark) for call in CALLS])
def test_kernels_are_as_recorded(call, worker_for):
    recorded = record.read().get(call, [])
    found = worker_for(record.architecture_of(call)).submit(compiling.kernels_of, call, recorded).result()
    if changed := record.differences(recorded, found):
        pytest.fail(
            f"The SASS of {', '.join(changed)} differs from its record, under {compiling.toolchain()}.\n"
            f"To see how: make sass-diff REV=HEAD ARGS='-k {call}'\n"
            "If that is meant: make fingerprints",
            pytrace=False,
        )


def test_the_record_has_every_call_and_no_other():
    assert record.read().keys() == CALLS.keys(), "run `make fingerprints`"


def test_no_recorded_kernel_spills_or_waits_for_each_matmul():
    kernels = [(call, kernel) for call, kernels in record.read().items() for kernel in kernels]
    assert not [(call, kernel) for call, kernel in kernels if kernel.spill_bytes > test_compile.SPILL_BUDGET]
    assert not [(call, kernel) for call, kernel in kernels if kernel.synchronous_matmuls]


ON_HOPPER, ON_AMPERE = "sm_90/hopper/float32", "sm_80/ampere/128"


@pytest.fixture
def cards_after(monkeypatch, tmp_path):
    """Refreshes a record of two calls, each of which has had one kernel renamed and one changed."""

    def kernels(*pairs, card):
        return [Kernel(name, sass, 0, 0, "", card) for name, sass in pairs]

    before = kernels(("old name", "1"), ("changed", "2"), card="earlier card")
    after = kernels(("renamed", "1"), ("changed", "3"), card=NOT_RUN)
    monkeypatch.setattr(record, "PATH", tmp_path / "record.csv")
    monkeypatch.setattr(compiling, "PINNED_JAX", jax.__version__)
    monkeypatch.setattr(compiling, "toolchain", str)
    monkeypatch.setattr(compiling, "for_each", lambda _, calls, processes: ((call, after) for call in calls))
    monkeypatch.setattr(jax, "devices", lambda: [types.SimpleNamespace(device_kind="this card")])
    record.write({ON_HOPPER: before, ON_AMPERE: before})

    def refresh(capability, status=0, words=("-n", "16")):
        monkeypatch.setattr(command.backends, "compute_capability", lambda: capability)
        monkeypatch.setattr(command, "run_gpu_tests", lambda *_: status)
        assert command.main(["refresh", "-k", f"{ON_HOPPER}$|{ON_AMPERE}$", *words]) == status
        return {call: {k.name: k.card for k in kernels} for call, kernels in record.read().items()}

    return refresh


UNTESTED = {"renamed": "earlier card", "changed": NOT_RUN}


@pytest.mark.parametrize(("capability", "status"), [(None, 0), ("9.0", 1), ("8.9", 0)])
def test_a_changed_kernel_is_not_run_until_its_own_card_passes(cards_after, capability, status):
    assert cards_after(capability, status) == {ON_HOPPER: UNTESTED, ON_AMPERE: UNTESTED}


@pytest.mark.parametrize("words", [(), ("-n", "auto", "--maxprocesses", "8"), ("-m", "", "-q", "-n16")])
def test_a_passing_run_enters_the_card_for_its_own_kernels(cards_after, words):
    tested = dict.fromkeys(UNTESTED, "this card")
    assert cards_after("9.0", words=words) == {ON_HOPPER: tested, ON_AMPERE: UNTESTED}


@pytest.mark.parametrize(
    "words", [["tests/core/test_fp8.py"], ["--lf"], ["-m", "not slow"], ["--collect-only"]]
)
def test_a_part_of_the_suite_is_refused(cards_after, words, capsys):
    with pytest.raises(SystemExit):
        cards_after("9.0", words=words)
    assert "only the whole GPU suite" in capsys.readouterr().err
