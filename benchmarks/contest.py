"""One case, measured: its contenders are compiled, then checked, then timed in turns."""

import collections
import dataclasses
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.benches.worker import Worker
from benchmarks.cases import KERNEL_CLOCK, OURS, PASSES, Case
from benchmarks.suites.ablation import VARIANTS
from benchmarks.suites.step import StepCase
from pallas_flash.tools.workers import WorkerError

_JAX, _ABLATION, _STEP = (
    "benchmarks.peers.jax_bench",
    "benchmarks.benches.ablation_bench",
    "benchmarks.benches.step_bench",
)
_FLEX = "benchmarks.peers.flex_bench"
_IN_PYTORCH = {"flex": _FLEX, "flex-mask": _FLEX, "fa2": "benchmarks.peers.fa2_bench"}
_COMPILE_TIMEOUT = 300.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    device: str
    passes: tuple[str, ...]
    repeats: int
    rounds: int
    rest: float
    timeout: float


@dataclasses.dataclass
class Cell:
    """One pass of one contender. `status` is "pending", "ok", "wrong" or that of a WorkerError."""

    contender: str
    pass_name: str
    status: str = "pending"
    reason: str = ""
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    timings: list[dict[str, float]] = dataclasses.field(default_factory=list)

    def fail(self, error: WorkerError) -> None:
        self.status, self.reason = error.status, error.reason


class Contest:
    """If a cell takes its worker down, the others stay pending, and the contest can run again."""

    def __init__(self, suite: str, case: Case, peers: list[str], settings: Settings) -> None:
        self.suite, self.case, self._settings = suite, case, settings
        # Training comes first, so that its compile time reuses nothing from the forward pass.
        passes = [name for name in reversed(case.passes) if name in settings.passes]
        self.cells = [
            Cell(contender, name)
            for contender in (OURS, *peers)
            for name in passes
            if name in _passes_of(contender)
        ]
        self.environment: dict[str, str] = {}
        self._workers: dict[str, Worker] = {}

    @property
    def pending(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.status == "pending"]

    @property
    def libraries(self) -> list[str]:
        """The modules that serve the pending cells. Each gets a worker."""
        return sorted({self._library(cell) for cell in self.pending})

    @property
    def uses_pytorch(self) -> bool:
        return any(cell.contender in _IN_PYTORCH for cell in self.pending)

    @property
    def needs_quiet_host(self) -> bool:
        """Whether any of its clocks counts the host's delays."""
        return any(
            name.endswith("clock") and clock != KERNEL_CLOCK for name, clock in self.environment.items()
        )

    # Each worker goes through these three steps. Many may run at once, but only `lower` during a timing.

    def start(self, library: str) -> None:
        try:
            if library in _IN_PYTORCH.values() and self._settings.device != "gpu":
                raise WorkerError("refused", "needs a GPU")
            worker = self._workers[library] = Worker(library, self.case, self._settings.device)
            self.environment.update(worker.call("environment", timeout=_COMPILE_TIMEOUT))
        except WorkerError as error:
            for cell in self._served_by(library):
                cell.fail(error)

    def lower(self, library: str) -> None:
        for cell in self._served_by(library):
            self._call(cell, "lower", timeout=_COMPILE_TIMEOUT)

    def compile(self, library: str) -> None:
        for cell in self._served_by(library):
            cell.figures.update(self._call(cell, "compile", timeout=_COMPILE_TIMEOUT) or {})

    def measure(self) -> None:
        """Checks and times the cells. Nothing else may use the device meanwhile."""
        if not self.case.layers:
            for cell in self._runnable():
                cell.timings.clear()
                cell.figures.update(self._call(cell, "check", timeout=self._settings.timeout) or {})
            (self._time_under_load if self.case.sustained else self._time_in_turns)()
        for cell in self._runnable():
            self._conclude(cell)

    def stop(self) -> None:
        while self._workers:
            self._workers.popitem()[1].stop()

    def record(self) -> dict[str, Any]:
        results: dict[str, dict[str, Any]] = {}
        for cell in self.cells:
            entry = {"status": cell.status, "reason": cell.reason, **cell.figures}
            results.setdefault(cell.contender, {})[cell.pass_name] = entry
        case = dataclasses.asdict(self.case)
        return {"suite": self.suite, "case": case, "shape": self.case.describe(), "results": results}

    def _library(self, cell: Cell) -> str:
        if isinstance(self.case, StepCase):
            return _STEP
        return _ABLATION if cell.contender in VARIANTS else _IN_PYTORCH.get(cell.contender, _JAX)

    def _served_by(self, library: str) -> list[Cell]:
        return [cell for cell in self.pending if self._library(cell) == library]

    def _runnable(self) -> Iterator[Cell]:
        """The pending cells whose worker is still alive when their turn comes."""
        return (cell for cell in self.pending if self._library(cell) in self._workers)

    def _time_in_turns(self) -> None:
        """Short bursts in rotating order: a card at its power limit slows down as it warms up."""
        repeats, rounds = self._settings.repeats, min(self._settings.rounds, self._settings.repeats)
        for pass_name in self.case.passes:
            for turn in range(rounds):
                cells = collections.deque(cell for cell in self._runnable() if cell.pass_name == pass_name)
                cells.rotate(turn)
                for cell in cells:
                    time.sleep(self._settings.rest)
                    calls = len(range(turn, repeats, rounds))
                    cell.timings += self._call(cell, "time", calls, timeout=self._settings.timeout) or []

    def _time_under_load(self) -> None:
        for cell in self._runnable():
            cell.timings += (
                self._call(cell, "sustain", timeout=self.case.sustained + self._settings.timeout) or []
            )

    def _call(self, cell: Cell, method: str, *arguments: Any, timeout: float) -> Any:
        """Gives None if the call fails, which settles the cell, or if the cell's worker is gone."""
        worker = self._workers.get(self._library(cell))
        if worker is None:
            return None
        try:
            return worker.call(method, cell.contender, cell.pass_name, *arguments, timeout=timeout)
        except WorkerError as error:
            cell.fail(error)
            if error.status not in ("refused", "missing") and not worker.is_usable(self._settings.timeout):
                self._workers.pop(self._library(cell)).stop()
            return None

    def _conclude(self, cell: Cell) -> None:
        cell.status = "ok"
        if self.case.layers:
            return
        cell.figures |= _speed(cell.timings, self.case.flops(cell.pass_name))
        errors = cell.figures["errors"]
        if wrong := [name for name, error in errors.items() if not error <= self.case.tolerance]:
            cell.status = "wrong"
            cell.reason = "relative error of " + ", ".join(f"{name} {errors[name]:.2g}" for name in wrong)
        # JSON has neither infinity nor NaN.
        cell.figures["errors"] = {name: x if math.isfinite(x) else None for name, x in errors.items()}


def _passes_of(contender: str) -> tuple[str, ...]:
    if contender in VARIANTS:
        return (VARIANTS[contender],)
    return ("forward",) if contender == "triton" else PASSES


def _speed(timings: list[dict[str, float]], flops: float) -> dict[str, Any]:
    totals = [sum(timing.values()) for timing in timings]
    median = statistics.median(totals)
    kernels = {name: statistics.median(timing.get(name, 0.0) for timing in timings) for name in timings[0]}
    return {"milliseconds": median, "tflops": flops / median / 1e9, "samples": totals, "kernels": kernels}
