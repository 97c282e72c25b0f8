"""The benchmark counts work rightly, notices wrong results, and outlives contenders that fail."""

import collections
import json
import math
import threading
import time
import types
from unittest import mock

import jax
import numpy as np
import pytest

from benchmarks import cases, contest, figures, schedule
from benchmarks.__main__ import main
from benchmarks.benches.worker import Worker
from benchmarks.cases import OURS, Case
from benchmarks.peers import contenders, jax_bench
from benchmarks.suites import catalogue
from pallas_flash.tools import timing
from pallas_flash.tools.workers import WorkerError

SMALL = {"batch": 2, "length": 40, "heads": 4, "kv_heads": 2, "head_dim": 16, "causal": True}
SETTINGS = contest.Settings(device="cpu", passes=cases.PASSES, repeats=5, rounds=3, rest=0, timeout=120)

# A bench without JAX whose contenders behave as their names say. A call's time is its place in the order.
SCRIPTED_BENCH = """
import itertools, os, threading

class Bench:
    def __init__(self, case):
        self.clock, self.broken = itertools.count(1), False
    def environment(self):
        return {"device": "scripted"}
    def lower(self, contender, pass_name):
        if contender == "refuses":
            raise NotImplementedError("not this shape")
        if contender == "absent":
            import a_library_that_is_not_installed
    def compile(self, contender, pass_name):
        return {"compile_seconds": 1.0}
    def check(self, contender, pass_name):
        self.ping()
        if contender == "crashes":
            os._exit(3)
        if contender == "faults":
            self.broken = True
            self.ping()
        return {"errors": {"out": float("nan") if contender == "errs" else 0.0}}
    def time(self, contender, pass_name, calls):
        return [{"kernel": next(self.clock)}] * calls
    def ping(self):
        if self.broken:
            raise RuntimeError("illegal address in /home/me/lib/kernel.so")
    def hang(self):
        threading.Event().wait()
"""


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    (tmp_path / "scripted_bench.py").write_text(SCRIPTED_BENCH)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(contest, "_JAX", "scripted_bench")


def run_contest(*peers):
    only = contest.Contest("suite", Case(**SMALL), list(peers), SETTINGS)
    list(schedule.run([only], jobs=1))
    return only.record()


@pytest.mark.parametrize(
    ("fields", "pairs"),
    [
        ({}, 36),
        ({"causal": True}, 21),
        ({"causal": True, "kv_length": 2}, 11),
        ({"causal": True, "window": 2}, 11),
        ({"documents": (2, 4)}, 20),
        ({"causal": True, "documents": (2, 4)}, 13),
    ],
)
def test_only_visible_pairs_count(fields, pairs):
    case = Case(batch=2, length=6, heads=3, head_dim=8, value_dim=4, **fields)
    assert case.flops("forward") == 2 * (8 + 4) * 2 * 3 * pairs
    assert case.flops("train") == 3.5 * case.flops("forward")


def test_suites_have_distinct_names_and_keep_their_features_on_a_cpu():
    every = [case for suite in catalogue.SUITES.values() for case in suite]
    assert len({case.name for case in every}) == len(every)
    assert [catalogue.shrink(case).features for case in every] == [case.features for case in every]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"window": 9, "soft_cap": 2.0, "value_dim": 8, "sinks": True, "dense_mask": True},
        {"documents": (7, 33), "alibi_functions": True, "bias": True},
        {"dropout": 0.25},
        {"distance_table": True, "length": 300},
        {"pattern": "blocks", "length": 1024, "causal": False},
        {"documents": (7, 30, 3), "padded": True, "hessian": True, "precision": "highest"},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_reference_agrees_with_the_library_but_not_if_features_are_dropped(fields, monkeypatch):
    case = Case(**SMALL | fields)
    portable = {OURS: case, "careless": case.plain()}
    monkeypatch.setattr(
        contenders, "build", lambda name, _: contenders.ours(portable[name], implementation="xla")
    )
    monkeypatch.setattr(timing, "choose_clock", lambda: timing.wall_times)
    bench = jax_bench.Bench(case)
    cells = [(OURS, "train"), ("careless", case.passes[0])]
    for cell in cells:
        bench.lower(*cell)
        bench.compile(*cell)
    errors, careless = (bench.check(*cell)["errors"] for cell in cells)
    assert errors.keys() == {"out", "query", "key", "value"} | (
        fields.keys() & {"bias", "sinks", "distance_table"}
    )
    assert max(errors.values()) < cases.TOLERANCES[case.dtype] < careless["out"]


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_deterministic_case_asks_the_library_for_it(deterministic):
    case = Case(**SMALL, deterministic=deterministic)
    with mock.patch("pallas_flash.dot_product_attention") as attend:
        contenders.ours(case)(dict.fromkeys(["query", "key", "value"]))
    assert attend.call_args.kwargs.get("deterministic_backward", False) == deterministic
    assert not case.plain().deterministic


@pytest.mark.parametrize("in_order", [True, False])
def test_kernel_times_are_summed_by_name_for_each_call(monkeypatch, in_order):
    from jax.experimental.mosaic.gpu import profiler

    one_call = [("scale", 1.0), ("attend", 5.0), ("scale", 2.0)]
    other_order = one_call if in_order else one_call[1:] + one_call[:1]
    recordings = iter([one_call + other_order, one_call, other_order])
    cupti = types.SimpleNamespace(_cupti_init=lambda: None, _cupti_get_timings=lambda _: next(recordings))
    monkeypatch.setattr(profiler, "mosaic_gpu_lib", types.SimpleNamespace(_mosaic_gpu_ext=cupti))
    argument = np.ones(4, np.float32)
    function = jax.jit(lambda x: {"out": x + 1}).lower(argument).compile()
    assert timing.kernel_times(function, argument, 2) == [{"scale": 3.0, "attend": 5.0}] * 2


def test_contenders_are_timed_in_rotating_turns(scripted):
    results = run_contest("peer")["results"]
    assert results[OURS]["forward"]["samples"] == [1, 1, 4, 4, 5]
    assert results["peer"]["forward"]["samples"] == [2, 2, 3, 3, 6]
    assert results[OURS]["forward"]["milliseconds"] == 4


def test_a_bad_contender_costs_only_its_own_cells(scripted):
    record = run_contest("refuses", "absent", "crashes", "faults", "errs", "peer")
    statuses = {name: {cell["status"] for cell in row.values()} for name, row in record["results"].items()}
    assert statuses == {
        OURS: {"ok"},
        "refuses": {"refused"},
        "absent": {"missing"},
        "crashes": {"crashed"},
        "faults": {"failed"},
        "errs": {"wrong"},
        "peer": {"ok"},
    }
    assert record["results"]["faults"]["train"] == {
        "status": "failed",
        "reason": "RuntimeError: illegal address in kernel.so",
        "compile_seconds": 1.0,
    }
    assert figures.ratio(record, "errs", "train", "tflops") is None
    assert json.loads(json.dumps(record, allow_nan=False))["results"]["errs"]["train"]["errors"] == {
        "out": None
    }


@pytest.mark.parametrize("clock", [cases.KERNEL_CLOCK, "wall time"])
def test_only_lowering_overlaps_a_timing_and_only_if_the_clock_ignores_the_host(clock, monkeypatch):
    running, beside_timing, lock = collections.Counter(), set(), threading.Lock()

    def call(method, *_, timeout=None):
        with lock:
            running[method] += 1
            if running["time"]:
                beside_timing.update(running - collections.Counter(time=1))
        time.sleep(0.03 if method in ("errand", "lower") else 0.001)
        with lock:
            running[method] -= 1
        return {"environment": {"clock": clock}, "time": [{"kernel": 1.0}]}.get(method, {"errors": {}})

    monkeypatch.setattr(contest, "Worker", lambda *_: types.SimpleNamespace(call=call, stop=lambda: None))
    contests = [contest.Contest("suite", Case(**SMALL), [], SETTINGS) for _ in range(5)]
    assert list(schedule.run(contests, jobs=2, errands=[lambda: call("errand")])) == contests
    assert {cell.status for one in contests for cell in one.cells} == {"ok"}
    assert beside_timing == ({"lower"} if clock == cases.KERNEL_CLOCK else set())


def test_a_hung_worker_is_ended(scripted):
    worker = Worker("scripted_bench", Case(), "cpu")
    with pytest.raises(WorkerError) as caught:
        worker.call("hang", timeout=0.1)
    assert caught.value.status == "hung"
    assert not worker.is_usable(timeout=120)


def test_a_pass_that_keeps_hanging_is_given_up(scripted):
    contests = [contest.Contest("suite", Case(**SMALL), [], SETTINGS) for _ in range(3)]
    for earlier in contests[:2]:
        earlier.cells[0].fail(WorkerError("hung", "no answer"))
    list(schedule.run(contests, jobs=1))
    assert {cell.pass_name: cell.status for cell in contests[2].cells} == {
        "train": "skipped",
        "forward": "ok",
    }


@pytest.mark.slow
def test_a_run_on_the_cpu_prints_a_table_and_writes_json(tmp_path, capsys):
    path = tmp_path / "run.json"
    shape = "name=mine,length=48,heads=2,head_dim=16,causal=true,dtype=float32"
    assert main(["--device", "cpu", "--shape", shape, "--peers", "xla", "cudnn", "--json", str(path)]) == 0
    table = capsys.readouterr().out
    results = json.loads(path.read_text())["records"][0]["results"]
    for cell in (results[name][pass_name] for name in (OURS, "xla") for pass_name in cases.PASSES):
        assert (cell["status"], len(cell["samples"])) == ("ok", 11)
        assert math.isfinite(cell["tflops"]) and "temporary_bytes" in cell
    assert "vs xla" in table and "cudnn refused: needs a GPU (mine)" in table
    assert main(["--show", str(path)]) == 0
    assert capsys.readouterr().out == table


@pytest.mark.slow
def test_a_sustained_case_trains_for_that_long_and_is_checked(tmp_path):
    path, shape = tmp_path / "run.json", "length=48,heads=2,head_dim=16,dtype=float32,sustained=0.6"
    assert main(["--device", "cpu", "--shape", shape, "--peers", "xla", "--json", str(path)]) == 0
    run = json.loads(path.read_text())
    assert run["environment"]["sustained clock"] == "wall time"
    for passes in run["records"][0]["results"].values():
        assert passes.keys() == {"train"} and passes["train"]["status"] == "ok"
        assert len(passes["train"]["samples"]) == 15 and passes["train"]["errors"]["query"] < 4e-3


@pytest.mark.slow
def test_the_decode_suite_checks_its_results_and_keeps_each_kernels_time(tmp_path, capsys):
    path, options = tmp_path / "run.json", ["--device", "cpu", "--jobs", "1", "--repeats", "1"]
    assert main(["--suites", "decode", "--peers", "cudnn", "--json", str(path), *options]) == 0
    table = capsys.readouterr().out
    records = json.loads(path.read_text())["decode"]
    ours = [record for record in records if record["call"] != "cudnn"]
    assert {record["status"] for record in records if record not in ours} == {"refused"}
    calls = {"plain", "cache", "step", "ragged", "ragged step", "reserve", "free"}
    assert {record["call"] for record in ours} == calls
    for record in ours:
        is_exact = record["call"] in ("reserve", "free")
        assert record["error"] == 0 if is_exact else 0 < record["error"] < cases.TOLERANCES["bfloat16"]
        assert record["microseconds"] == pytest.approx(sum(record["kernels"].values()))
    assert main(["--show", str(path)]) == 0
    assert capsys.readouterr().out == table and "of contiguous" in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "length"], "expected name=value, got 'length'"),
        (["--shape", "size=3"], "unknown field 'size'"),
        (["--shape", "length=long"], "length must be a positive integer, got 'long'"),
        (["--shape", "heads=6,kv_heads=4"], "heads=6 must be a multiple of kv_heads=4"),
        (["--shape", "length=8,documents=3+4"], "documents=(3, 4) must add up"),
        (["--shape", "window=4"], "window needs causal=True"),
        (["--shape", "padded=true"], "padded needs documents"),
        (["--shape", "pattern=stripes"], "pattern must be one of causal, video"),
        (["--shape", "pattern=video,length=100"], "a multiple of 288, got 100"),
        (
            ["--shape", "pattern=image,causal=true"],
            "pattern needs as many keys as queries, and no other mask",
        ),
        (["--shape", "hessian=true,tangent=true"], "hessian needs a training pass"),
        (["--cases", "no-such-case"], "nothing matches"),
        (["--plot", "lengths.svg"], "it needs --show"),
        (["--repeats", "0"], "must be at least 1"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
