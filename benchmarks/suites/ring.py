"""The suite "ring": how evenly and how fast the ranks of a zigzag ring work, and the link that they need."""

import dataclasses
from typing import Any

from benchmarks import cases
from benchmarks.benches.worker import Worker
from pallas_flash.tools.workers import WorkerError

Record = dict[str, Any]

RANKS = 8
CASE = cases.Case(name="ring", length=2**17, heads=16, kv_heads=4, causal=True)
_SMALL_CASE = cases.Case(name="ring", length=512, heads=2, kv_heads=1, head_dim=32, causal=True)
_COMPILE_SECONDS = 300


class Trial:
    """`prepare` may run beside other compiling. `measure` needs the device to itself, and ends the worker."""

    def __init__(self, device: str) -> None:
        case = CASE if device == "gpu" else _SMALL_CASE
        self._record: Record = {"case": dataclasses.asdict(case), "status": "ok", "reason": "", "passes": {}}
        self._worker = Worker("benchmarks.benches.ring_bench", case, device)
        self._environment: dict[str, str] = {}

    def prepare(self) -> None:
        self._environment = self._call("environment", timeout=_COMPILE_SECONDS)
        self._call("prepare", timeout=_COMPILE_SECONDS)

    def measure(self, rounds: int, timeout: float) -> tuple[Record, dict[str, str]]:
        """Returns the suite's record, and the environment."""
        record = self._record
        with self._worker:
            record["passes"] = self._call("measure", rounds, timeout=_COMPILE_SECONDS + timeout)
        errors = [figures["error"] for figures in record["passes"].values()]
        if any(error is None or error > cases.TOLERANCES[record["case"]["dtype"]] for error in errors):
            record |= {"status": "wrong", "reason": f"relative errors of {errors} against the single call"}
        return record, self._environment

    def _call(self, method: str, *arguments: Any, timeout: float) -> dict[str, Any]:
        """Gives nothing once a call has failed."""
        try:
            return (
                self._worker.call(method, *arguments, timeout=timeout)
                if self._record["status"] == "ok"
                else {}
            )
        except WorkerError as error:
            self._record |= {"status": error.status, "reason": error.reason}
            return {}


def link_speeds(case: cases.Case, forward_ms: float, train_ms: float) -> tuple[float, float]:
    """The GB/s, in one direction, at which a step's sending takes as long as its work, in each pass."""
    elements = case.batch * case.length // RANKS * case.kv_heads * (case.head_dim + case.value_dim)
    size = 4 if case.dtype == "float32" else 2
    forward_bytes, backward_bytes = elements * size, elements * (size + 4)  # dK and dV are sent in float32.
    return RANKS * forward_bytes / forward_ms / 1e6, RANKS * backward_bytes / (train_ms - forward_ms) / 1e6


def render(record: Record) -> str:
    case = cases.Case(**record["case"])
    title = f"ring: {case.describe()}, causal, {RANKS} ranks in zigzag order, each timed alone on one device"
    if record["status"] != "ok":
        return f"{title}\n{record['status']}: {record['reason']}"
    lines, quickest = [title], []
    for name, figures in record["passes"].items():
        for label, clock in (("all work", "milliseconds"), ("attention kernels", "kernel_milliseconds")):
            times = [rank[clock] for rank in figures["ranks"]]
            if min(times) > 0:
                lines.append(
                    f"{name}, {label}: {_comparison(case.flops(name), figures['single'][clock], times)}"
                )
        quickest.append(min(rank["milliseconds"] for rank in figures["ranks"]))
    forward, backward = link_speeds(case, *quickest)
    lines.append(f"Sending is hidden from {forward:.3g} GB/s forward and {backward:.3g} GB/s backward.")
    return "\n".join(lines)


def _comparison(flops: float, single: float, ranks: list[float]) -> str:
    """A ring is as fast as its slowest rank."""
    ours, theirs = flops / RANKS / max(ranks) / 1e9, flops / single / 1e9
    return (
        f"{' '.join(f'{time:.2f}' for time in ranks)} ms, spread {max(ranks) / min(ranks) - 1:.1%}; "
        f"slowest {ours:.3g} TFLOP/s, {ours / theirs:.2f} of the single call's {theirs:.3g}"
    )
