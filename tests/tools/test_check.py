"""`python -m pallas_flash check` passes what is right, and reports wrong results, crashes and hangs."""

import functools
import importlib
import itertools
import os
import re
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_flash
from pallas_flash.__main__ import main
from pallas_flash.core.config import Target
from pallas_flash.dispatch.tuning import checked, file
from pallas_flash.tools.check import cases, modules, serving, training, worker
from tests.machine_code import record
from tests.project.test_packaging import pip, source  # noqa: F401 (a fixture)
from tests.support import backends

SMALL = training.Case("small", (1, 20, 24, 2, 1, 8), options={"is_causal": True})

# Has three backends, the last in a round of its own. Case b does as it is told, and all others pass.
JOB = """
import atexit, os, sys, time
passed = dict(passed=True, detail="fine")

class Job:
    def __init__(self, backend=None, case=None):
        self.case = case
        self.note("start")
    def note(self, event):
        if self.case:
            print(event, self.case, file=open({log!r}, "a"), flush=True)
    def run(self):
        if self.case is None:
            rounds = [dict(first=["a", "b", "c"], second=["d"]), dict(last=["e"])]
            fields = dict(device="a card")
            return dict(fields=fields, rounds=rounds, workers=3, broken={broken}, blackwell={card!r})
        self.note("run")
        answer = passed
        if self.case == "b":
            {then}
        self.note("end")
        return answer
"""


@pytest.fixture
def use_job(monkeypatch, tmp_path):
    """Puts a `Job` that needs no JAX in place of the real one."""
    monkeypatch.syspath_prepend(tmp_path)
    numbers = itertools.count()

    def use(text):
        name = f"scripted_job_{next(numbers)}"
        (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        sys.modules.pop(name, None)
        monkeypatch.setattr(worker, "Job", importlib.import_module(name).Job)

    return use


@pytest.fixture
def report_with(use_job, capsys, tmp_path):
    def report(then, *arguments, broken=(), card=None):
        use_job(JOB.format(log=str(tmp_path / "log"), then=then, broken=broken, card=card))
        return main(["check", *arguments]), capsys.readouterr().out

    return report


def test_workers_start_early_but_run_in_turn(report_with, tmp_path):
    wait = f"while 'start d' not in open({str(tmp_path / 'log')!r}).read(): time.sleep(0.01)"
    status, report = report_with(wait, "--timeout", "60")
    assert status == 0 and report.endswith("All passed.\n")
    events = (tmp_path / "log").read_text().splitlines()
    turns = [f"{event} {case}" for case in "abcde" for event in ("run", "end")]
    assert [event for event in events if not event.startswith("start")] == turns
    assert events.index("end a") < events.index("start d") < events.index("end b")
    assert events.index("end d") < events.index("start e")


def test_a_hang_is_a_failure_and_later_backends_still_run(report_with, tmp_path):
    start = time.monotonic()
    status, report = report_with("time.sleep(600)", "--timeout", "3")
    assert status == 1 and time.monotonic() - start < 60
    assert report.endswith(
        "first\n  ok      a: fine\n  FAILED  b: still running at the time limit\n  not run c\n\n"
        "second\n  ok      d: fine\n\nlast\n  ok      e: fine\n\nFAILED: first\n"
    )
    assert "run c" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        (
            "print('last words', flush=True); os.kill(os.getpid(), 9)",
            "the process was ended by signal 9\n    | last words",
        ),
        ("sys.exit(os.path.expanduser('~/file'))", "the process exited with 1\n    | ~/file"),
        ("answer = dict(passed=False, detail='wrong')", "wrong"),
        ("atexit.register(os._exit, 3)", "the process exited with 3"),
        ("sys.exit()", "the process exited without an answer"),
    ],
)
def test_other_failures(then, expected, report_with, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    status, report = report_with(then)
    assert f"  FAILED  b: {expected}\n  ok      c: fine" in report
    assert status == 1 and report.endswith("FAILED: first\n")


@pytest.mark.parametrize(
    ("platform", "modes", "free", "expected"),
    [
        ("gpu", ["Default"], ["81000"], 8),
        ("gpu", ["Default", "Default"], ["81000", "7000"], 3),
        ("gpu", ["Default"], ["[N/A]"], 1),
        ("gpu", ["Exclusive_Process"], ["81000"], 1),
        ("gpu", [], [], 1),
        ("tpu", [], [], 1),
    ],
)
def test_only_as_many_workers_as_the_device_admits(platform, modes, free, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(worker, "_ask_driver", {"compute_mode": modes, "memory.free": free}.get)
    assert worker._room_for_workers(platform) == expected


def test_kernels_that_have_never_run_come_last_and_alone(monkeypatch):
    monkeypatch.setattr(worker, "_is_supported", lambda name: name != "hopper")
    assert [list(names) for names in worker._rounds()] == [["ampere", "xla", "flax"], ["blackwell"]]


def test_a_pass_is_recorded_for_the_card_and_a_failure_withdraws_it(report_with, monkeypatch, tmp_path):
    monkeypatch.setenv(file.VARIABLE, str(tmp_path / "tuning.json"))
    status, report = report_with("pass", card="NVIDIA B200")
    assert status == 0 and "now the default on NVIDIA B200" in report
    assert checked.has_passed("NVIDIA B200") and not checked.has_passed("NVIDIA B300")
    status, report = report_with("sys.exit(1)", card="NVIDIA B200")
    assert status == 1 and "not the default on NVIDIA B200" in report
    assert not checked.has_passed("NVIDIA B200")


def test_a_pass_that_cannot_be_recorded_says_so(report_with):
    status, report = report_with("pass", card="NVIDIA B200")
    assert status == 1 and f"cannot be recorded. {file.VARIABLE} must name a file" in report


def test_kernels_that_this_card_should_have_but_cannot_import_are_a_failure(report_with):
    status, report = report_with("pass", broken=["hopper"])
    assert status == 1 and report.endswith("FAILED: hopper\n")


@pytest.mark.slow
@pytest.mark.parametrize("name", modules.LAYERS)
def test_the_flax_modules_pass(name):
    verdict = worker.Job("flax", name).run()
    assert verdict["passed"], verdict


@pytest.mark.parametrize("name", modules.LAYERS)
def test_flax_modules_that_cannot_be_imported_fail(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "flax", None)
    monkeypatch.setitem(sys.modules, "pallas_flash.flax", None)
    verdict = worker.Job("flax", name).run()
    assert not verdict["passed"] and "flax" in verdict["detail"]


def test_a_device_that_cannot_start_is_reported(use_job, capsys):
    use_job("def Job(): raise RuntimeError('no driver')")
    assert main(["check"]) == 1
    report = capsys.readouterr().out
    assert f"jax {jax.__version__}" in report and "RuntimeError: no driver" in report


@pytest.mark.parametrize(
    "arguments", [[], ["other"], *(["check", "--timeout", x] for x in ("0", "nan", "soon"))]
)
def test_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert re.search("command|--timeout: must be a positive number", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("spoil", "passed"),
    [
        pytest.param(lambda x: x, True, id="right"),
        pytest.param(lambda x: jax.lax.stop_gradient(x), False, id="no-gradient"),
        pytest.param(lambda x: x.at[0, 3, 1, 2].set(jnp.nan), False, id="nan"),
        pytest.param(lambda x: 1 / 0, False, id="raises"),
    ],
)
def test_verdict(spoil, passed, monkeypatch):
    attend = pallas_flash.dot_product_attention
    monkeypatch.setattr(
        training, "dot_product_attention", lambda *args, **options: spoil(attend(*args, **options))
    )
    assert worker.prepare(SMALL.prepare, "xla")()["passed"] is passed


@pytest.mark.parametrize(
    ("spoil", "passed"),
    [
        pytest.param(lambda output, cache: (output, cache), True, id="right"),
        pytest.param(lambda output, cache: (output.at[-1].set(0), cache), False, id="a-row"),
        pytest.param(lambda y, cache: (y, cache.replace(value_pages=cache.key_pages)), False, id="the-cache"),
    ],
)
def test_verdict_on_a_step(spoil, passed, monkeypatch):
    attend, step = pallas_flash.cached_attention, serving.Step("small", (40, 9), (1, 5), (2, 1), 16)
    monkeypatch.setattr(
        serving, "cached_attention", lambda *args, **options: spoil(*attend(*args, **options))
    )
    assert worker.prepare(step.prepare, "xla")()["passed"] is passed


@pytest.mark.slow
@pytest.mark.parametrize("case", cases.CASES[:-1], ids=lambda case: case.name)
def test_the_portable_backend_passes_every_case(case):
    verdict = worker.prepare(case.prepare, "xla")()
    assert verdict["passed"], verdict


CARDS = {
    "hopper": ("sm_90/hopper/", Target("gpu", "NVIDIA H100", (9, 0), 132)),
    "ampere": ("sm_80/ampere/", Target("gpu", "NVIDIA A100", (8, 0), 108)),
    "blackwell": ("sm_100/blackwell/", Target("gpu", "NVIDIA B200", (10, 0), 148)),
}


@pytest.mark.parametrize("backend", CARDS)
def test_the_cases_launch_every_kernel_that_has_a_fingerprint(backend, monkeypatch):
    prefix, target = CARDS[backend]
    monkeypatch.setattr("pallas_flash.dispatch.target.target_of", lambda _: target)
    launched = set()
    monkeypatch.setattr(plgpu, "kernel", functools.partial(noting, launched, plgpu.kernel))
    jax.clear_caches()
    for case in cases.cases_for(backend):
        run, arguments = case.program(backend)
        jax.eval_shape(run, *arguments)
    recorded = {x.name for call, kernels in record.read().items() for x in kernels if call.startswith(prefix)}
    # That one is empty, and only reserves a workspace of more than 1 GiB.
    assert recorded and recorded - {"flash_allocate"} <= launched


def test_the_cases_round_d_query_in_the_relay_and_in_the_recycler(monkeypatch):
    monkeypatch.setattr("pallas_flash.dispatch.target.target_of", lambda _: CARDS["hopper"][1])
    plain = [case for case in cases.cases_for("hopper") if isinstance(case, cases.Case) and not case.options]
    explained = "".join(str(pallas_flash.explain(*case.draw()[:3])) for case in plain)
    assert "dQ rounded in the kernel" in explained and "dQ rounded by spare warps" in explained


def noting(names, kernel, *args, kernel_name, **options):
    names.add(kernel_name)
    return kernel(*args, kernel_name=kernel_name, **options)


@pytest.mark.slow
@pytest.mark.interpret
@pytest.mark.parametrize(
    ("place", "name"),
    [
        pytest.param(place, case.name, id=f"{place.name}-{case.name}")
        for place in backends.BACKENDS
        for case in cases.cases_for(place.name)
        if place.place is backends.Place.INTERPRETER and "multiprocessors" not in case.name
    ],
)
def test_interpreted_kernels_pass(place, name):
    if reason := place.why_unavailable():
        pytest.skip(reason)
    with place.activated():
        verdict = worker.Job(place.name, name).run()
    assert verdict["passed"], verdict


@pytest.mark.slow
def test_the_installed_package_checks_every_backend_of_this_machine(source, tmp_path):  # noqa: F811
    pip("install", "--target", tmp_path / "site", source)
    done = subprocess.run(
        [sys.executable, "-m", "pallas_flash", "check"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site"), file.VARIABLE: str(tmp_path / "tuning.json")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and done.stdout.endswith("All passed.\n"), done.stdout + done.stderr
    assert jax.devices()[0].device_kind in done.stdout and f"jax {jax.__version__}" in done.stdout
    here = [b.name for b in backends.BACKENDS if b.id == b.name and b.why_unavailable() is None]
    assert sorted(re.findall(r"\n\n(\w+)\n", done.stdout)) == sorted([*here, "flax"])
    assert done.stdout.count("\n  ok ") == sum(len(cases.cases_for(name)) for name in here) + len(
        modules.LAYERS
    )
