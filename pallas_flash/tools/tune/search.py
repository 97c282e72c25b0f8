"""The search for one pass of one call: compile every candidate, check it, time the right ones."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from pallas_flash.core.config import Config, Key
from pallas_flash.tools.tune import accuracy
from pallas_flash.tools.tune.bench import Bench
from pallas_flash.tools.tune.candidates import Candidate

ROUNDS = 7
# After this many rounds, a candidate whose quickest time is above this multiple of the best median cannot
# win, so it is timed no further.
_ROUNDS_BEFORE_PRUNING, _PRUNING_RATIO = 3, 1.08
# In each round a candidate is timed over as many calls as fill this time, but at most so many.
_BURST_MILLISECONDS, _MOST_CALLS = 2.0, 5
_LONGEST_REST = 0.05  # Seconds.
# By how much a winner has to beat the built-in choice, in kernel time and by the wall clock.
_KERNEL_MARGIN, _WALL_MARGIN = 0.01, 0.05
_LONGEST_ERROR = 300


class DeviceLostError(RuntimeError):
    """A candidate ended its process, or left the device unusable in that process."""


@dataclasses.dataclass
class Trial:
    candidate: Candidate
    failure: str | None = None
    times: list[float] = dataclasses.field(default_factory=list)  # Milliseconds, one for each round.

    @property
    def is_built_in(self) -> bool:
        return self.candidate.config == Config()

    def ratios(self, other: "Trial") -> list[float]:
        """Round by round, so that a drift of the device's clock cancels."""
        return [own / theirs for own, theirs in zip(self.times, other.times, strict=False)]


class Outcome(NamedTuple):
    key: Key
    trials: list[Trial]  # The built-in choice first. Empty for a pass that runs in plain JAX.
    is_kernel_time: bool = False

    @property
    def baseline(self) -> Trial | None:
        """The built-in choice, unless that failed."""
        return max(_working(self.trials), key=lambda trial: len(trial.times), default=None)

    @property
    def winner(self) -> Trial | None:
        """To beat the built-in choice takes a margin, and being faster in all rounds but one."""
        if (baseline := self.baseline) is None:
            return None
        margin = _KERNEL_MARGIN if self.is_kernel_time else _WALL_MARGIN
        better = [
            trial
            for trial in _working(self.trials)
            if self.ratio(trial) <= 1 - margin and sum(x < 1 for x in trial.ratios(baseline)) >= ROUNDS - 1
        ]
        return min(better, key=self.ratio, default=baseline)

    def ratio(self, trial: Trial) -> float:
        assert self.baseline is not None
        return statistics.median(trial.ratios(self.baseline))


@dataclasses.dataclass
class Search:
    """After a `DeviceLostError`, `run` can be given a new bench. It then leaves out those that failed."""

    device: AbstractContextManager[object]  # Held while anything is checked or timed.
    on_progress: Callable[[float], None]  # Hears the share that is done.
    failures: dict[Config, str] = dataclasses.field(default_factory=dict)

    def run(self, bench: Bench) -> Outcome:
        plan = bench.plan()
        trials = [Trial(candidate, self.failures.get(candidate.config)) for candidate in plan.candidates]
        if not _working(trials):
            return Outcome(plan.key, trials)
        is_kernel_time = bench.prepare()
        for number, trial in enumerate(_working(trials), 1):
            self.on_progress(number / (len(trials) + 2))
            with self._recording_failure(trial, bench):
                bench.compile(trial.candidate.config)
        self.on_progress((len(trials) + 1) / (len(trials) + 2))
        with self.device:
            bench.load()
            self._check(trials, bench, plan.tolerance)
            self._time(trials, bench)
        return Outcome(plan.key, trials, is_kernel_time)

    def _check(self, trials: list[Trial], bench: Bench, tolerance: float) -> None:
        checked = []
        for trial in _working(trials):
            with self._recording_failure(trial, bench):
                checked.append((trial, bench.check(trial.candidate.config)))
        for trial, errors in checked:
            trial.failure = accuracy.finding(errors, [others for _, others in checked], tolerance)

    def _time(self, trials: list[Trial], bench: Bench) -> None:
        """Candidates take turns at short bursts, in an order that changes with each round."""
        for number in range(ROUNDS):
            timed = [trial for trial in _working(trials) if len(trial.times) == number]
            if number == _ROUNDS_BEFORE_PRUNING:
                timed = _pruned(timed)
            start = number * len(timed) // ROUNDS
            for trial in timed[start:] + timed[:start]:
                with self._recording_failure(trial, bench):
                    _burst(trial, bench)

    @contextlib.contextmanager
    def _recording_failure(self, trial: Trial, bench: Bench) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Any error rules out the candidate, and not the search.
            trial.failure = self.failures[trial.candidate.config] = f"failed: {summary_of(error)}"
            try:
                bench.ping()
            except Exception:
                message = (
                    f"The candidate {trial.candidate.tiles} {trial.failure}. The device is lost with it."
                )
                raise DeviceLostError(message) from error


def summary_of(error: BaseException) -> str:
    return " ".join(str(error).split())[:_LONGEST_ERROR] or type(error).__name__


def _working(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.failure is None]


def _pruned(trials: list[Trial]) -> list[Trial]:
    best = min((statistics.median(trial.times) for trial in trials), default=0.0)
    return [trial for trial in trials if trial.is_built_in or min(trial.times) <= _PRUNING_RATIO * best]


def _burst(trial: Trial, bench: Bench) -> None:
    """Times a few calls, and then rests for as long, because a sustained load makes a GPU lower its clock."""
    calls = min(max(int(_BURST_MILLISECONDS / trial.times[0]), 1), _MOST_CALLS) if trial.times else 1
    trial.times.append(bench.time(trial.candidate.config, calls))
    time.sleep(min((calls + 1) * trial.times[-1] / 1e3, _LONGEST_REST))  # One more call warmed up.
