"""Times pallas_flash beside other attention kernels, forward and in training.

examples:
  python -m benchmarks --suites grid --peers cudnn
  python -m benchmarks --suites real --cases 'short-*'
  python -m benchmarks --suites off-grid deterministic
  python -m benchmarks --suites all --json benchmark.json
  python -m benchmarks --show benchmark.json --plot lengths.svg
  python -m benchmarks --suites ablation step sustained
  python -m benchmarks --suites portable
  python -m benchmarks --suites ring fp8 accuracy
  python -m benchmarks --suites decode --peers cudnn fa3 flashinfer
  python -m benchmarks --suites grid --implementation ampere --peers fa2
  python -m benchmarks --cases packed 'h128-*-causal'
  python -m benchmarks --shape batch=4,length=4096,heads=32,kv_heads=8,head_dim=128,causal=true

peers:
  cudnn, xla  jax.nn.dot_product_attention; xla's matmuls go to cuBLAS without autotuning,
              except in the suites portable, real and sweep
  fa3         FlashAttention-3 (pip install flash-attn3-jax); its workspace is not in its temporary memory
  fa2         FlashAttention-2, as PyTorch's flash backend (pip install torch); runs only if named
  tokamax     Tokamax with its default tiles (pip install tokamax)
  triton      the forward kernel in benchmarks/peers/triton_kernel.py, autotuned (pip install '.[triton]')
  flex        PyTorch's FlexAttention (pip install torch)
  flex-mask   the same, with the time to build its block mask
  plain       pallas_flash on the same shape without the feature

Every result is checked against float32 attention before it is timed. A wrong one enters no ratio. The exit
status is 1 unless pallas_flash ran and was right in every case. Cases compile side by side, so take compile
times from `--suites compile` alone. On a CPU the suites shrink and the portable backend is timed.
"""

import argparse
import dataclasses
import fnmatch
import importlib.util
import json
import os
import pathlib
import shutil
import sys

from benchmarks import cases, plot, report, runner
from benchmarks.contest import Contest, Settings
from benchmarks.figures import Record
from benchmarks.suites import catalogue
from pallas_flash.__main__ import argument_type

# Two waves of workers live at once. Each holds a CUDA context, about half a gigabyte of device memory.
_MAX_JOBS = 20
# "fa2" takes a process of its own for each case.
_USUAL_PEERS = tuple(peer for peer in cases.PEERS if peer != "fa2")


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.show:
        return _show([json.loads(path.read_text()) for path in options.show], options.plot, parser)
    if options.plot:
        parser.error("--plot draws an earlier run, so it needs --show")
    settings = Settings(
        **{field.name: getattr(options, field.name) for field in dataclasses.fields(Settings)}
    )
    contests = [Contest(suite, case, _peers(case, options), settings) for suite, case in _select(options)]
    others = [suite for suite in runner.OTHER_SUITES if _is_selected(options, suite, suite)]
    if not others and not any(contest.cells for contest in contests):
        parser.error("nothing matches --suites, --cases and --passes")
    named = {"implementation": options.implementation} if options.implementation else {}
    run = runner.Run(contests, settings, options.json, named)
    run.measure(others, options.peers, options.jobs)
    print(report.render(run.record()))
    return int(not run.succeeded())


def _show(runs: list[Record], path: pathlib.Path | None, parser: argparse.ArgumentParser) -> int:
    if path:
        if len(devices := {str(run["environment"].get("device")) for run in runs}) > 1:
            parser.error(f"--plot needs runs on one kind of device, got {', '.join(sorted(devices))}")
        run = runs[0] | {"records": [record for run in runs for record in run["records"]]}
        if (suite := plot.suite_to_draw(run)) is None:
            parser.error("--plot needs a run with the forward pass of --suites lengths, sweep or real")
        if not importlib.util.find_spec("matplotlib"):
            parser.error("--plot needs matplotlib: pip install '.[plot]'")
        plot.draw(run, suite, path)
    print("\n\n".join(map(report.render, runs)))
    return 0


def _peers(case: cases.Case, options: argparse.Namespace) -> list[str]:
    """The variants of an ablation are not for --peers to choose."""
    return [peer for peer in case.peers if peer in options.peers or peer not in cases.PEERS] + options.config


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    fields = ", ".join(field.name for field in dataclasses.fields(cases.Case) if field.name != "peers")
    add(
        "--suites",
        nargs="+",
        choices=[*catalogue.SUITES, *runner.OTHER_SUITES, "all"],
        help="default: grid and models (CPU: models)",
    )
    add("--cases", nargs="+", metavar="PATTERN", help="only the cases with these names")
    add("--shape", action="append", default=[], type=argument_type(cases.parse_case), help=f"from: {fields}")
    add(
        "--peers",
        nargs="*",
        choices=(*cases.PEERS, "flashinfer"),
        default=_USUAL_PEERS,
        help="default: all that suit a case, but fa2 and flashinfer",
    )
    add("--implementation", metavar="NAME", help="of pallas_flash; default: the best for the device")
    add(
        "--config", action="append", default=[], type=argument_type(_config), help="a peer such as block_q=64"
    )
    add("--passes", nargs="+", choices=cases.PASSES, default=cases.PASSES)
    add("--json", type=pathlib.Path, metavar="FILE", help="rewritten after every case")
    add("--show", type=pathlib.Path, nargs="+", metavar="FILE", help="print the tables of earlier runs")
    add(
        "--plot",
        type=pathlib.Path,
        metavar="FILE",
        help="with --show: draw its suite 'lengths', 'sweep' or 'real', as SVG or PNG",
    )
    add("--device", choices=("gpu", "cpu"), default=_likely_device())
    add("--jobs", type=argument_type(_positive), default=_default_jobs(), help="cases that compile at once")
    add(
        "--repeats", type=argument_type(_positive), default=11, help="timed calls, of which the median counts"
    )
    add("--rounds", type=argument_type(_positive), default=3, help="turns over which those calls are spread")
    add("--rest", type=float, default=0.03, help="seconds before each turn")
    add("--timeout", type=float, default=30.0, help="seconds after which a check or a turn counts as hung")
    return parser


def _config(text: str) -> str:
    cases.parse_fields(text)
    return text


def _positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(f"must be at least 1, got {text}")
    return int(text)


def _likely_device() -> str:
    """Decided without JAX: this process stays off the device."""
    has_driver = shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl")
    return "gpu" if has_driver and os.environ.get("JAX_PLATFORMS") != "cpu" else "cpu"


def _default_jobs() -> int:
    """A few more than there are cores: that is quicker than a second wave."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores + cores // 4, _MAX_JOBS)


def _is_selected(options: argparse.Namespace, suite: str, name: str) -> bool:
    usual = ["models"] if options.device == "cpu" else ["grid", "models"]
    wanted = options.suites or (["all"] if options.cases else [] if options.shape else usual)
    is_named = any(fnmatch.fnmatchcase(name, pattern) for pattern in options.cases or ["*"])
    return is_named and (suite in wanted or "all" in wanted)


def _select(options: argparse.Namespace) -> list[tuple[str, cases.Case]]:
    chosen = [
        (suite, catalogue.shrink(case) if options.device == "cpu" else case)
        for suite, members in catalogue.SUITES.items()
        for case in members
        if _is_selected(options, suite, case.name)
    ]
    chosen += [("shapes", case) for case in options.shape]
    named = {"implementation": options.implementation} if options.implementation else {}
    return [(suite, dataclasses.replace(case, **named)) for suite, case in chosen]


if __name__ == "__main__":
    sys.exit(main())
