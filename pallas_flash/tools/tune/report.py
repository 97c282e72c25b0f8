"""What a search shows: a progress bar on standard error, and a table of candidates for standard output."""

import contextlib
import json
import statistics
import sys
from collections.abc import Callable, Iterator

from pallas_flash.tools.tune.search import Outcome, Trial


@contextlib.contextmanager
def progress_bar(searches: int, *, quiet: bool = False) -> Iterator[Callable[[int, float], None]]:
    """Gives a function that takes the number of a search, and the share of it that is done."""
    from rich import console, progress  # Not at the top, where every user of the package would wait for it.

    screen, shares = console.Console(stderr=True), [0.0] * searches
    with progress.Progress(
        *progress.Progress.get_default_columns()[:-1],
        progress.TimeElapsedColumn(),
        console=screen,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=sys.stdout.isatty(),
        disable=quiet or not (screen.is_terminal or screen.is_jupyter),
    ) as bar:
        task = bar.add_task("Tuning", total=searches)

        def update(search: int, share: float) -> None:
            shares[search] = share
            bar.update(task, completed=sum(shares))

        yield update


def table(outcome: Outcome) -> str:
    key = outcome.key
    heading = f"{key.pass_name} pass of {_spell(key.call)}: {key.implementation} on {key.device}"
    if not outcome.trials:
        return f"{heading}\n  It runs in plain JAX, and has no tiles to tune.\n"
    clock = "kernel time" if outcome.is_kernel_time else "wall time"
    timed = sorted((trial for trial in outcome.trials if trial.failure is None), key=outcome.ratio)
    lines = [f"{heading}, {clock}", *(_row(trial, outcome) for trial in timed)]
    lines += [f"  FAILED: {_name(trial)} {trial.failure}" for trial in outcome.trials if trial.failure]
    return "\n".join(lines) + "\n"


def _row(trial: Trial, outcome: Outcome) -> str:
    mark = "*" if trial is outcome.winner else " "
    return f"{mark} {outcome.ratio(trial):6.3f} {statistics.median(trial.times):9.4f} ms  {_name(trial)}"


def _name(trial: Trial) -> str:
    return trial.candidate.tiles + " built-in" * trial.is_built_in


def _spell(stored: str) -> str:
    call = json.loads(stored)
    pairs = (("length", "kv_length"), ("heads", "kv_heads"), ("head_dim", "value_dim"))
    sizes = [f"{call[a]}" if call[a] == call[b] else f"{call[a]}/{call[b]}" for a, b in pairs]
    window = tuple(call["window"])
    band = {(None, None): [], (None, 0): ["causal"]}.get(window, [f"window={window}"])
    cache = [f"cache({', '.join(f'{a}={b}' for a, b in call['cache'].items())})"] if "cache" in call else []
    return " ".join(["x".join([str(call["batch"]), *sizes]), call["dtype"], *band, *call["features"], *cache])
