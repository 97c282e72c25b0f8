"""The search, `pallas_flash.tune` and the command."""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_flash import FP8, Config, dot_product_attention, explain, tune
from pallas_flash.__main__ import main
from pallas_flash.backends import xla
from pallas_flash.core.config import Key, Target
from pallas_flash.dispatch.tuning import file, keys
from pallas_flash.tools.tune import accuracy, candidates, command, report, search, shapes
from pallas_flash.tools.tune.bench import Bench
from pallas_flash.tools.tune.candidates import Candidate
from pallas_flash.tools.tune.inputs import Inputs
from pallas_flash.tools.tune.subjects import Plan

SMALL = (jax.ShapeDtypeStruct((1, 160, 1, 8), jnp.float32),) * 3
SHAPE = "length=160,heads=1,head_dim=8,dtype=float32"
CALL = {"batch": 1, "dtype": "float32", "window": [None, 0], "features": ["sinks"]}
CALL |= {"length": 8, "kv_length": 9, "heads": 2, "kv_heads": 2, "head_dim": 4, "value_dim": 4}


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv(file.VARIABLE, str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


@dataclasses.dataclass
class ScriptedBench:
    """Candidate n has `block_q=n`, and 0 is the built-in choice. Times are in microseconds, and repeat."""

    times: list
    errors: dict = dataclasses.field(default_factory=dict)
    faults: dict = dataclasses.field(default_factory=dict)  # From a method and a candidate to what happens.
    log: list = dataclasses.field(default_factory=list)

    def plan(self):
        self._clocks = [itertools.cycle(np.atleast_1d(x) / 1e3) for x in self.times]
        found = [Candidate(Config(block_q=n or None), f"number {n}") for n in range(len(self.times))]
        return Plan(Key("Some GPU", "hopper", "forward", keys.canonical(CALL)), found, 0.02)

    def prepare(self):
        return True

    def compile(self, config):
        self._enter("compile", config)

    def load(self):
        self.log.append(("load", None))

    def check(self, config):
        return {"dQ": accuracy.Error(*self.errors.get(self._enter("check", config), (0.003, 0.01)))}

    def time(self, config, calls):
        return next(self._clocks[self._enter("time", config)])

    def ping(self):
        self.log.append(("ping", None))

    def _enter(self, method, config):
        self.log.append(step := (method, config.block_q or 0))
        if self.faults.get(step) == "raise":
            raise RuntimeError("out of registers")
        if self.faults.get(step) == "crash":
            os._exit(3)
        if self.faults.get(step) == "hang":
            time.sleep(600)
        return step[1]


def run(bench, device=None):
    return search.Search(device or contextlib.nullcontext(), lambda share: None).run(bench)


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ([100, 95, 90, 120], 2),
        ([100, 99.5], 0),  # Within the margin.
        ([100, [80, 80, 105]], 0),  # Often faster, but not reliably.
        ([100, [300, *[90] * 9]], 1),  # One disturbed round is forgiven.
        ([np.arange(100, 170, 10), np.arange(100, 170, 10) * 0.97], 1),  # The device slows down.
        ([200, 100], 1),
    ],
)
def test_the_built_in_choice_must_be_beaten_by_more_than_noise(times, winner):
    assert run(ScriptedBench(times)).winner.candidate.tiles == f"number {winner}"


def test_wrong_and_failing_candidates_are_reported_and_never_win():
    errors = {1: (0.5, 0.5), 2: (0.003, 0.3), 3: (np.inf, np.inf)}
    faults = dict.fromkeys([("compile", 4), ("check", 5), ("time", 6)], "raise")
    bench = ScriptedBench([100, *[10] * 6, 90], errors, faults)
    assert report.table(run(bench)).splitlines() == [
        "forward pass of 1x8/9x2x4 float32 causal sinks: hopper on Some GPU, kernel time",
        "*  0.900    0.0900 ms  number 7",
        "   1.000    0.1000 ms  number 0 built-in",
        "  FAILED: number 1 is wrong: dQ is off by 0.5 of its size, and 0.02 is allowed",
        "  FAILED: number 2 is wrong: a row of dQ is off by 0.3, and 0.06 is allowed",
        "  FAILED: number 3 is wrong: dQ is off by inf of its size, and 0.02 is allowed",
        *(f"  FAILED: number {n} failed: out of registers" for n in (4, 5, 6)),
    ]
    assert {n for method, n in bench.log if method == "time"} == {0, 6, 7}


def test_a_wrong_built_in_choice_loses_to_a_slower_right_one():
    assert run(ScriptedBench([10, 100, 90], {0: (1, 1)})).winner.candidate.tiles == "number 2"
    assert run(ScriptedBench([10], {0: (1, 1)})).winner is None


def test_the_device_is_held_only_to_check_and_to_time_in_turns():
    bench = ScriptedBench([100, 101, 200])

    @contextlib.contextmanager
    def device():
        assert bench.log == [("compile", n) for n in range(3)]
        yield
        bench.log.append(("released", None))

    run(bench, device())
    timed = [n for method, n in bench.log if method == "time"]
    assert bench.log[-1] == ("released", None) and timed[:6] == [0, 1, 2] * 2
    assert [timed.count(n) for n in range(3)] == [search.ROUNDS, search.ROUNDS, 3]


def test_a_lost_device_ends_the_search_and_names_the_candidate():
    bench = ScriptedBench([100, 90], faults={("check", 1): "raise"})
    bench.ping = mock.Mock(side_effect=RuntimeError("illegal address"))
    with pytest.raises(RuntimeError, match="number 1 failed: out of registers"):
        run(bench)


def test_one_bad_row_in_thousands_shows():
    truth = np.random.default_rng(0).normal(size=(1, 8192, 1, 8)).astype(np.float32)
    rounded = truth.astype(jnp.bfloat16)
    spoiled = np.where(np.arange(8192)[:, None, None] == 77, 0, rounded)
    good, bad = ({"dQ": accuracy.Error(*jax.jit(accuracy._error)(x, truth))} for x in (rounded, spoiled))
    assert accuracy.finding(good, [good, bad], 0.02) is None
    assert "a row of dQ" in accuracy.finding(bad, [good, bad], 0.02)


CARDS = {
    "hopper": Target("gpu", "NVIDIA H100", (9, 0), 132),
    "ampere": Target("gpu", "NVIDIA L4", (8, 9), 58),
    "blackwell": Target("gpu", "NVIDIA B200", (10, 0), 148),
    "xla": Target("cpu", "cpu"),
}


def plan_for(backend, text, pass_name):
    inputs = Inputs(**shapes.parse(text).arguments(), implementation=backend)
    with mock.patch("pallas_flash.dispatch.target.target_of", return_value=CARDS[backend]):
        return Bench(inputs, pass_name).plan()


@pytest.mark.parametrize("pass_name", keys.PASSES)
@pytest.mark.parametrize("backend", CARDS)
@pytest.mark.filterwarnings("ignore:The tuning file .* does not exist")
def test_candidates_are_few_distinct_and_accepted(backend, pass_name):
    text = "batch=4,length=4096,heads=16,head_dim=128,causal=true"
    built_in, *others = found = plan_for(backend, text, pass_name).candidates
    assert built_in.config == Config() and len({candidate.tiles for candidate in found}) == len(found)
    assert len(found) in (range(8, 15) if pass_name == "forward" else range(2, 6))
    for config, _ in others:
        assert Config(**keys.fields_of(config, pass_name)) == config
        with mock.patch("pallas_flash.dispatch.target.target_of", return_value=CARDS[backend]):
            explain(**shapes.parse(text).arguments(), implementation=backend, config=config)


@pytest.mark.parametrize(
    ("text", "kernel"),
    [
        ("length=1,kv_length=4096,heads=8,head_dim=128", "decode kernel"),
        ("length=8,kv_length=4096,heads=8,kv_heads=1,head_dim=128", "paged kernel"),
        ("length=1,kv_length=4096,heads=8,head_dim=512", "paged kernel"),
        ("length=49,heads=8,head_dim=32", "kernel for short sequences"),
    ],
)
def test_kernels_for_few_queries_compete_with_the_forward_kernel(text, kernel):
    built_in, *others = plan_for("hopper", text, "forward").candidates
    assert kernel in built_in.tiles and others and all("block_q=" in other.tiles for other in others)


def test_a_tangent_in_plain_jax_has_nothing_to_tune():
    plan = plan_for("hopper", "length=256,heads=2,head_dim=512,forward_mode=true", "tangent")
    assert "plain JAX" in report.table(search.Outcome(plan.key, plan.candidates))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"passes": "forward"}, ValueError, "passes must be .* got 'forward'"),
        ({"passes": ()}, ValueError, "passes must be"),
        ({"passes": ["train"]}, ValueError, "passes must be"),
        ({"quiet": 1}, TypeError, "quiet must be True or False"),
        ({"config": Config()}, ValueError, "config must be None"),
        ({"causal": True}, TypeError, "unexpected keyword argument 'causal'"),
        ({"logits_soft_cap": -1}, ValueError, "logits_soft_cap must be positive"),
        ({"mask": jax.ShapeDtypeStruct((160, 160), bool)}, ValueError, "needs the values of mask"),
        ({"query": jax.ShapeDtypeStruct((1, 0, 1, 8), jnp.float32)}, ValueError, "must not be empty"),
        (
            dict.fromkeys(("query", "key", "value"), SMALL[0].update(dtype=jnp.float8_e4m3fn))
            | {"quantization": FP8(scales=(1, 1, 1))},
            ValueError,
            r"passes must be \('forward',\)",
        ),
    ],
)
def test_bad_arguments(path, options, error, message):
    with pytest.raises(error, match=message):
        tune(**dict(zip(("query", "key", "value"), SMALL, strict=True)) | {"implementation": "xla"} | options)
    assert not path.exists()


def test_tune_refuses_to_be_traced():
    with pytest.raises(TypeError, match="query must not be traced"):
        jax.eval_shape(tune, *SMALL)


@pytest.mark.parametrize(("name", "message"), [("a-file/tuning.json", "cannot be written"), ("", "empty")])
def test_an_unwritable_location_shows_before_any_search(tmp_path, monkeypatch, capsys, name, message):
    (tmp_path / "a-file").touch()
    monkeypatch.setenv(file.VARIABLE, name and str(tmp_path / name))
    monkeypatch.setattr(search.Search, "run", mock.Mock(side_effect=AssertionError))
    with pytest.raises((OSError, ValueError), match=message):
        tune(*SMALL, implementation="xla")
    assert main(["tune", SHAPE]) == 1
    assert re.search(f"{file.VARIABLE}.*{message}|{message}.*{file.VARIABLE}", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "SHAPE"),
        (["4096"], "expected name=value"),
        ([f"{SHAPE},seq=3"], "a name among batch, length"),
        (["length=8,heads=2"], "lacks head_dim"),
        ([f"{SHAPE},batch=0"], "batch must be a positive integer, got '0'"),
        ([f"{SHAPE},heads=2"], "heads must be given once"),
        ([f"{SHAPE},kv_heads=2"], "multiple of kv_heads=2"),
        ([f"{SHAPE},causal=yes"], "causal must be true or false, got 'yes'"),
        ([f"{SHAPE},window=4"], "window needs causal=true"),
        ([f"{SHAPE},soft_cap=nan"], "soft_cap must be a positive number"),
        (["length=8,heads=2,head_dim=8,dtype=int8"], "dtype must be one of"),
        ([f"{SHAPE},page_size=16"], "page_size and latent need a cache"),
        ([f"{SHAPE},cache=true"], "cache must be one of bfloat16"),
        ([f"{SHAPE},cache=float32,causal=false"], "a cache is causal"),
        ([f"{SHAPE},cache=float32,kv_length=8"], "length must be at most the cache's kv_length=8"),
        ([f"{SHAPE},cache=float32", "--only", "backward"], "has only a forward pass"),
        ([SHAPE, "--jobs", "0"], "--jobs: must be a positive integer"),
        ([SHAPE, "--implementation", "cudnn"], "invalid choice"),
    ],
)
def test_bad_command_lines(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", *arguments])
    assert message in capsys.readouterr().err


def test_a_shape_spells_a_call():
    text = "batch=2,length=8,kv_length=9,heads=4,kv_heads=2,head_dim=16,value_dim=8,dtype=float16"
    text += ",causal=True,window=4,soft_cap=30,quantized=true,deterministic=true"
    assert json.loads(plan_for("xla", text, "backward").key.call) == {
        **{"batch": 2, "length": 8, "kv_length": 9, "heads": 4, "kv_heads": 2, "head_dim": 16},
        **{"value_dim": 8, "dtype": "float16", "window": [3, 0]},
        "features": ["deterministic_backward", "logits_soft_cap", "quantization"],
    }


def test_tune_stores_the_fastest_right_candidate_for_later_calls(monkeypatch, capsys):
    def forward(problem, options, real=xla.forward):
        result = real(problem, options)
        return result._replace(output=result.output * (1.1 if options.config.block_q == 40 else 1))

    monkeypatch.setattr(xla, "forward", forward)
    monkeypatch.setitem(candidates.PORTABLE_FORWARD, np.inf, [(20, 20), (40, 40)])
    monkeypatch.setattr(Bench, "time", lambda _, config, calls: 1 / (config.block_q or 1))
    with pytest.warns(UserWarning, match="left out block_q=40 .* the output is off by 0.1"):
        winners = tune(*SMALL, implementation="xla", passes=("forward",))
    assert winners == Config(block_q=20, block_kv=20)
    assert re.search(r"^\* +0.050 .* block_q=20 block_kv=20$", capsys.readouterr().out, re.MULTILINE)
    explanation = explain(*SMALL, implementation="xla")
    assert (explanation.config.block_q, explanation.tuned) == (20, ("forward",))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:pallas_flash.tune")
def test_tune_takes_features_as_values_and_as_shapes(monkeypatch, capsys):
    monkeypatch.setitem(candidates.PORTABLE_FORWARD, np.inf, [(64, 64)])
    monkeypatch.setitem(candidates.PORTABLE_BACKWARD, np.inf, [(64, 64)])
    table, x = jnp.array([0.5, 2.0]), jnp.ones((2, 100, 2, 8), jnp.bfloat16)
    options = {
        "bias": jax.ShapeDtypeStruct((2, 100, 100), jnp.float32),
        "mask": np.tri(100, dtype=bool),
        "scale": jax.ShapeDtypeStruct((), jnp.float32),
        "query_seq_lengths": [100, 0],
        "sinks": table,
        "dropout_rate": 0.1,
        "dropout_rng": jax.eval_shape(jax.random.key, 0),
        "score_mod": lambda s, b, h, i, j: s * table[h],
        "implementation": "xla",
    }
    tune(x, x, x, quiet=True, **options)
    assert explain(x, x, x, **options).tuned == keys.PASSES
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_the_command_tunes_shapes_in_workers(capsys):
    arguments = [
        SHAPE,
        f"{SHAPE},causal=true",
        "--only",
        "backward",
        "--implementation",
        "xla",
        "--jobs",
        "2",
    ]
    assert main(["tune", *arguments]) == 0
    printed = capsys.readouterr().out
    assert printed.count("built-in\n") == printed.count("\n* ") == 2 and "FAILED" not in printed
    for is_causal in (False, True):
        assert explain(*SMALL, is_causal=is_causal, implementation="xla").tuned == ("backward",)


@pytest.mark.slow
def test_the_command_fails_for_a_backend_that_cannot_run_the_call(path, capsys):
    assert main(["tune", "length=8,heads=1,head_dim=512", "--only=forward", "--implementation=hopper"]) == 1
    assert "FAILED: implementation='hopper' cannot run this call" in capsys.readouterr().out
    assert not path.exists()


class FaultyTask(command.Task):
    def make_bench(self):
        return ScriptedBench([100, 10, 10, 90], faults={("check", 1): "crash", ("time", 2): "hang"})


@pytest.mark.slow
def test_the_command_outlives_a_crash_and_a_hang(path, capsys):
    assert command.run([FaultyTask(shapes.parse(SHAPE), "forward", None)], jobs=1, time_limit=2)
    printed = capsys.readouterr().out
    assert "number 1 failed: its process ended with status 3" in printed
    assert "number 2 failed: still running at the time limit of 2 s" in printed
    assert [entry["config"] for entry in file.read(path)["entries"]] == [{"block_q": 3}]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:pallas_flash.tune", "error:The tuning file")
def test_tune_with_the_fused_kernels(monkeypatch):
    monkeypatch.setattr(
        "pallas_flash.tools.tune.subjects.candidates", lambda *x: candidates.candidates(*x)[:2]
    )
    x = np.random.default_rng(0).normal(size=(1, 128, 2, 64)).astype(jnp.bfloat16)
    tune(x, x, x, implementation="pallas")
    assert explain(x, x, x, implementation="pallas").tuned == keys.PASSES
    actual, expected = (dot_product_attention(x, x, x, implementation=name) for name in ("pallas", "xla"))
    np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=0.05)
