"""Turns the records of a run, as its JSON file holds them, into tables."""

import functools
import statistics
from collections.abc import Callable

from benchmarks.cases import OURS, PASSES, RIVALS
from benchmarks.figures import BEST, Record, backward_milliseconds, best_peer, figure, quotient, ratio, times
from benchmarks.suites import ablation, accuracy, decode, real, ring, step
from benchmarks.text import Rows, align, number, pair, unique

_LEGEND = (
    "Shapes are batch x length x heads x head size. Pairs are forward / training. Speeds are TFLOP/s.\n"
    f"'vs' is the speed of {OURS} over the peer's, and 'best' the fastest other library that was right.\n"
    "A speed marked 'wrong' enters no ratio. Temporary memory and compile time are for training."
)
_MAX_REASON = 160
_SUMMARIES = {"geometric mean": statistics.geometric_mean, "minimum": min}


def render(run: Record) -> str:
    parts = [", ".join(f"{name} {value}" for name, value in run["environment"].items())]
    parts += [_LEGEND] * bool(run["records"])
    beside_limit = functools.partial(real.rows, device=run["environment"].get("device", ""))
    tables: dict[str, Callable[[list[Record]], Rows]] = {
        **_TABLES,
        "real": beside_limit,
        "sweep": beside_limit,
    }
    for suite in unique(record["suite"] for record in run["records"]):
        records = [record for record in run["records"] if record["suite"] == suite]
        parts.append(align(tables.get(suite, _speed_table)(records)))
    if "decode" in run:
        parts.append(align(decode.rows(run["decode"])))
    if "accuracy" in run:
        parts.append(align(accuracy.rows(run["accuracy"])))
    if "ring" in run:
        parts.append(ring.render(run["ring"]))
    return "\n\n".join(filter(None, [*parts, _defeats(run["records"]), _notes(run["records"])]))


def progress_line(record: Record) -> str:
    speeds = (f"{contender} {_speeds(record, contender)}" for contender in record["results"])
    return f"{record['case']['name']}: {', '.join(speeds)}"


def _speed_table(records: list[Record]) -> Rows:
    peers = [peer for peer in _contenders(records) if peer != OURS]
    compared = [peer for peer in peers if any(_ratios(records, peer, name) for name in PASSES)]
    compared += [BEST] * (len(set(compared) & set(RIVALS)) > 1)
    memory_peer = ["cudnn"] if "cudnn" in compared else []
    header = [records[0]["suite"], "shape", OURS, *peers, *(f"vs {peer}" for peer in compared)]
    rows = [[*header, "temp MiB", *(f"of {peer}'s" for peer in memory_peer), "compile s"]]
    for record in records:
        row = [record["case"]["name"], record["shape"], *(_speeds(record, name) for name in (OURS, *peers))]
        row += [_summary([record], peer, min) for peer in compared]
        row.append(number(figure(record, OURS, "train", "temporary_bytes"), ".1f", unit=2**20))
        row += [number(ratio(record, peer, "train", "temporary_bytes"), ".2f") for peer in memory_peer]
        rows.append([*row, number(figure(record, OURS, "train", "compile_seconds"), ".1f")])
    if len(records) > 1 and compared:
        gap = [""] * (2 + len(peers))
        rows.append(["cases compared", *gap, *(_summary(records, peer, len, "d") for peer in compared)])
        for label, reduce in _SUMMARIES.items():
            rows.append([label, *gap, *(_summary(records, peer, reduce) for peer in compared)])
    return rows


def _deterministic_table(records: list[Record]) -> Rows:
    header = ["deterministic", "shape", OURS, "default", "backward ms", "default's"]
    rows, slowdowns = [[*header, "backward time of default's", "training time of default's"]], []
    for record in records:
        backward = [backward_milliseconds(record, name) for name in (OURS, "plain")]
        slowdowns.append((quotient(*backward), ratio(record, "plain", "train", "milliseconds")))
        rows.append(
            [record["case"]["name"], record["shape"], _speeds(record, OURS), _speeds(record, "plain")]
        )
        rows[-1] += [*(number(time, ".3f") for time in backward), *(number(x, ".2f") for x in slowdowns[-1])]
    columns = [list(filter(None, column)) for column in zip(*slowdowns, strict=True)]
    for label, reduce in (("geometric mean", statistics.geometric_mean), ("maximum", max)):
        summaries = (number(reduce(column) if column else None, ".2f") for column in columns)
        rows.append([label, *[""] * (len(header) - 1), *summaries])
    return rows


def _options_table(records: list[Record]) -> Rows:
    rows = [["options", "shape", "microseconds", "without the option", "time of that"]]
    for record in records:
        durations = (pair(times(record, name), ".0f", 1e-3) for name in (OURS, "plain"))
        slowdowns = pair((ratio(record, "plain", name, "milliseconds") for name in PASSES), ".3f")
        rows.append([record["case"]["name"], record["shape"], *durations, slowdowns])
    return rows


def _compile_table(records: list[Record]) -> Rows:
    """Seconds to trace, lower and compile a training step, and each as a multiple of the first row's."""
    contenders = _contenders(records)
    rows = [["compile", "shape", *(title for name in contenders for title in (f"{name} s", "of first"))]]
    for record in records:
        rows.append([record["case"]["name"], record["shape"]])
        for name in contenders:
            seconds, first = (figure(one, name, "train", "compile_seconds") for one in (record, records[0]))
            rows[-1] += [number(seconds, ".1f"), number(quotient(seconds, first), ".2f")]
    return rows


def _portable_table(records: list[Record]) -> Rows:
    """Times beside dense attention's. A Hessian-vector product stands in the place of training."""
    rows = [["portable", "shape", "microseconds", "xla's", "time of xla's", "temp MiB", "xla's"]]
    for record in records:
        durations = (pair(times(record, name), ".0f", 1e-3) for name in (OURS, "xla"))
        memory = (figure(record, name, "train", "temporary_bytes") for name in (OURS, "xla"))
        rows.append([record["case"]["name"], record["shape"], *durations])
        rows[-1].append(pair((ratio(record, "xla", one, "milliseconds") for one in PASSES), ".2f"))
        rows[-1] += [number(size, ".0f", unit=2**20) for size in memory]
    return rows


_TABLES = {
    "portable": _portable_table,
    "compile": _compile_table,
    "deterministic": _deterministic_table,
    "options": _options_table,
    "ablation": ablation.rows,
    "step": step.rows,
}


def _defeats(records: list[Record]) -> str:
    """Every pass of every case in which another library was right and faster than the kernels."""
    records = [record for record in records if record["suite"] != "portable"]
    contested = [(record, name) for record in records for name in PASSES if ratio(record, BEST, name)]
    rows = [
        [record["case"]["name"], record["shape"], name, str(best_peer(record, name)), f"{speed:.3f}"]
        for record, name in contested
        if (speed := ratio(record, BEST, name)) and speed < 1
    ]
    if not rows:
        return f"No peer wins any of the {len(contested)} passes compared." if contested else ""
    return align([["a peer wins", "shape", "pass", "peer", "our speed of its"], *rows])


def _notes(records: list[Record]) -> str:
    """Why cells are empty: a line for each reason, with the cases it applies to."""
    cases: dict[str, list[str]] = {}
    for record in records:
        for contender, passes in record["results"].items():
            for cell in passes.values():
                if cell["reason"]:
                    note = f"{contender} {cell['status']}: {cell['reason'][:_MAX_REASON]}"
                    cases.setdefault(note, []).append(record["case"]["name"])
    return "\n".join(f"{note} ({_some(unique(names))})" for note, names in cases.items())


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _speeds(record: Record, contender: str) -> str:
    passes = record["results"].get(contender, {})
    texts = [_speed(passes[name]) if name in passes else "-" for name in PASSES]
    return texts[0] if len(set(texts)) == 1 and not texts[0][0].isdigit() else " / ".join(texts)


def _speed(cell: Record) -> str:
    if "tflops" not in cell:
        return cell["status"]
    speed = format(cell["tflops"], ".0f" if cell["tflops"] >= 10 else ".2g")
    return speed if cell["status"] == "ok" else f"{cell['status']} ({speed})"


def _ratios(records: list[Record], peer: str, pass_name: str) -> list[float]:
    return [value for record in records if (value := ratio(record, peer, pass_name))]


def _summary(
    records: list[Record], peer: str, reduce: Callable[[list[float]], float], style: str = ".2f"
) -> str:
    ratios = [_ratios(records, peer, name) for name in PASSES]
    return " / ".join(format(reduce(some), style) if some else "-" for some in ratios) if any(ratios) else "-"


def _contenders(records: list[Record]) -> list[str]:
    return unique(contender for record in records for contender in record["results"])
