"""Runs contests in waves: a whole wave compiles at once, and then its contests take the device one by one.

Starting a worker and compiling both touch the device, so neither happens during a timing. Lowering does not,
so the next wave is lowered while this one is timed.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from benchmarks.contest import Contest

Task = Callable[[], None]

# Each hang costs a timeout, so a pass that keeps hanging is not tried on the remaining cases.
_MAX_HANGS = 2


def run(contests: list[Contest], jobs: int, errands: Sequence[Task] = ()) -> Iterator[Contest]:
    """Yields each contest after its turn. One that lost a worker gets another turn in a later wave.

    `errands` run beside the first wave's compiling, and end before anything is timed.
    """
    # PyTorch cannot lower ahead, so it holds the others up least in the first wave.
    waiting = sorted((one for one in contests if one.pending), key=lambda one: not one.uses_pytorch)
    wave, following = _take_wave(waiting, jobs), _take_wave(waiting, jobs)
    try:
        first = _tasks(wave, Contest.start, Contest.lower, Contest.compile)
        _join(_begin([*errands, *first, *_tasks(following, Contest.start)]))
        while wave or following:
            lowering = _begin(_tasks(following, Contest.lower))
            for contest in sorted(wave, key=lambda one: one.needs_quiet_host):
                if contest.needs_quiet_host:
                    _join(lowering)
                contest.measure()
                contest.stop()
                _skip_hanging(contests)
                waiting += [contest] * bool(contest.pending)
                yield contest
            _join(lowering)
            wave, following = following, _take_wave(waiting, jobs)
            _join(_begin([*_tasks(wave, Contest.compile), *_tasks(following, Contest.start)]))
    finally:
        for contest in contests:
            contest.stop()


def _take_wave(waiting: list[Contest], jobs: int) -> list[Contest]:
    """Removes as many as make the remaining waves equal."""
    waves = max(math.ceil(len(waiting) / jobs), 1)
    return [waiting.pop(0) for _ in range(math.ceil(len(waiting) / waves))]


def _tasks(wave: list[Contest], *steps: Callable[[Contest, str], None]) -> list[Task]:
    """For each worker, a task that takes it through the steps."""

    def advance(contest: Contest, library: str) -> None:
        for step in steps:
            step(contest, library)

    return [functools.partial(advance, contest, library) for contest in wave for library in contest.libraries]


def _begin(tasks: list[Task]) -> list[Future[None]]:
    threads = ThreadPoolExecutor(max(len(tasks), 1))
    futures = [threads.submit(task) for task in tasks]
    threads.shutdown(wait=False)  # After Ctrl-C the threads end when their workers are stopped.
    return futures


def _join(futures: list[Future[None]]) -> None:
    for future in futures:
        future.result()


def _skip_hanging(contests: list[Contest]) -> None:
    cells = [cell for contest in contests for cell in contest.cells]
    hangs = collections.Counter((cell.contender, cell.pass_name) for cell in cells if cell.status == "hung")
    for cell in cells:
        if cell.status == "pending" and hangs[cell.contender, cell.pass_name] >= _MAX_HANGS:
            cell.status, cell.reason = "skipped", f"hung on {_MAX_HANGS} other cases"
