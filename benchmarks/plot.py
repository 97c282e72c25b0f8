"""Draws the suite "lengths" or "sweep" against the length of a sequence, or "real" beside jax.nn."""

import pathlib
from typing import Any, NamedTuple

from benchmarks.cases import OURS
from benchmarks.figures import Record, figure
from benchmarks.suites import real


class Line(NamedTuple):
    label: str
    color: str
    marker: str


# The background is transparent, so every color has to show on white and on black.
_INK = "#768390"
_LINES = {
    OURS: Line("pallas_flash", "#e8590c", "o"),
    "cudnn": Line("cuDNN", "#2f9e44", "s"),
    "fa3": Line("FlashAttention-3", "#228be6", "^"),
    "triton": Line("Triton", "#ae6be0", "D"),
    "xla": Line("XLA (dense)", _INK, "v"),
}
_BARS = (("Forward", "#228be6"), ("Training", "#e8590c"))
_STYLE = {
    **dict.fromkeys(("text.color", "axes.edgecolor", "xtick.color", "ytick.color", "axes.labelcolor"), _INK),
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "svg.fonttype": "none",  # Text stays text, which halves the file.
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": _INK,
    "grid.alpha": 0.25,
    "svg.hashsalt": "pallas_flash",  # Otherwise the names in an SVG are random.
}
# A peer's markers are large and hollow, so that they show where its figures are the same as ours.
_OUR_STYLE = {"linewidth": 2.2, "markersize": 3.5, "zorder": 3}
_PEER_STYLE = {"linewidth": 1.3, "markersize": 6, "fillstyle": "none"}
_VERSIONS = {
    "jax": "JAX",
    "nvidia-cudnn-cu12": "cuDNN",
    "nvidia-cudnn-cu13": "cuDNN",
    "flash-attn3-jax": "flash-attn3-jax",
    "triton": "Triton",
}
_UNSEEN_MEMORY = ("fa3",)  # It takes its workspace behind XLA's back.

Points = dict[int, float]


def lengths_in(run: Record, suite: str = "lengths") -> list[Record]:
    return [record for record in run["records"] if record["suite"] == suite]


def suite_to_draw(run: Record) -> str | None:
    return next((name for name in _DRAWINGS if speeds(lengths_in(run, name), OURS, "forward")), None)


def speeds(records: list[Record], contender: str, pass_name: str, name: str = "tflops") -> Points:
    """By length, where the result was right."""
    return {r["case"]["length"]: x for r in records if (x := figure(r, contender, pass_name, name))}


def memories(records: list[Record], contender: str) -> Points:
    """MiB in training, for one sequence of the batch."""
    return {
        record["case"]["length"]: size / record["case"]["batch"] / 2**20
        for record in records
        if contender not in _UNSEEN_MEMORY and (size := figure(record, contender, "train", "temporary_bytes"))
    }


def draw(run: Record, suite: str, path: pathlib.Path) -> None:
    """The path's suffix gives the format."""
    import matplotlib.style
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]):
        draw_panels, height = _DRAWINGS[suite]
        canvas = Figure(figsize=(10, height), layout="constrained")
        shapes = draw_panels(canvas, lengths_in(run, suite))
        handles, _ = canvas.axes[0].get_legend_handles_labels()
        canvas.legend(handles=handles, loc="outside upper center", ncols=len(_LINES), frameon=False)
        canvas.supxlabel(f"{shapes}\n{_machine(run['environment'])}", fontsize=9)
        canvas.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def _draw_lengths(canvas: Any, records: list[Record]) -> str:
    """Returns what the shapes have in common."""
    forward, training, memory = canvas.subplots(1, 3)
    _panel(forward, "Forward, TFLOP/s", {name: speeds(records, name, "forward") for name in _LINES})
    _panel(training, "Training, TFLOP/s", {name: speeds(records, name, "train") for name in _LINES})
    _panel(memory, "Temporary MiB a sequence, training", {name: memories(records, name) for name in _LINES})
    training.sharey(forward)
    forward.set_ylim(0, 1.08 * max(panel.dataLim.y1 for panel in (forward, training)))
    _logarithmic(memory)
    case = records[0]["case"]
    return (
        f"Causal attention in {case['dtype']}, {case['heads']} heads of size {case['head_dim']}, "
        f"at least {case['batch'] * case['length']:,} tokens a batch."
    )


def _draw_sweep(canvas: Any, records: list[Record]) -> str:
    """Times, with a row for each pass and a column for each head size."""
    from matplotlib.ticker import LogLocator

    sizes = sorted({record["case"]["head_dim"] for record in records})
    rows = canvas.subplots(2, len(sizes), sharey="row", squeeze=False)
    for row, (pass_name, title) in zip(rows, (("forward", "Forward"), ("train", "Training")), strict=True):
        for axes, size in zip(row, sizes, strict=True):
            own = [record for record in records if record["case"]["head_dim"] == size]
            curves = {name: speeds(own, name, pass_name, "milliseconds") for name in _LINES}
            _panel(axes, f"{title}, head size {size}", curves, ticks=[1, 8, 64, 512])
            _logarithmic(axes)
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        row[0].set_ylabel("Milliseconds")
    case = records[0]["case"]
    tokens = case["batch"] * case["length"]
    return f"Full attention in {case['dtype']}, {case['heads']} heads, about {tokens:,} tokens a batch."


def _draw_real(canvas: Any, records: list[Record]) -> str:
    """A bar for each pass of each case that jax.nn gets right: our speed over that of its faster path."""
    gains = {
        real.TITLES.get(r["case"]["name"], r["case"]["name"]): gain
        for r in records
        if any(gain := real.gains_over_jax_nn(r))
    }
    columns, count = canvas.subplots(1, 2, sharex=True), -(-len(gains) // 2)
    for axes, own in zip(columns, ([*gains][:count], [*gains][count:]), strict=True):
        for number, (label, color) in enumerate(_BARS):
            bars = {
                row + 0.38 * number - 0.19: gains[x][number] for row, x in enumerate(own) if gains[x][number]
            }
            axes.barh([*bars], [x - 1 for x in bars.values()], 0.34, left=1, color=color, label=label)
            for row, gain in bars.items():
                axes.text(max(gain, 1), row, f" {gain:.{1 + (gain < 2)}f}×", va="center", fontsize=8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.set_yticks(range(len(own)), own)
        axes.set_ylim(count - 0.5, -0.5)
        axes.grid(axis="y", visible=False)
        axes.grid(axis="x")
    every = [x for pair in gains.values() for x in pair if x]
    columns[0].set_xlim(min([1, *every]), 1.5 * max([1, *every]))
    return "Speed over that of jax.nn.dot_product_attention on its faster right path, cuDNN or dense."


_DRAWINGS = {"lengths": (_draw_lengths, 3.7), "sweep": (_draw_sweep, 5.6), "real": (_draw_real, 4.8)}


def _logarithmic(axes: Any) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.minorticks_off()


def _panel(axes: Any, title: str, curves: dict[str, Points], ticks: list[int] | None = None) -> None:
    for contender, points in curves.items():
        if points:
            style = _LINES[contender]._asdict() | (_OUR_STYLE if contender == OURS else _PEER_STYLE)
            axes.plot(*zip(*sorted(points.items()), strict=True), **style)
    lengths = ticks or sorted({length for points in curves.values() for length in points})
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [f"{length // 1024}k" if length >= 1024 else str(length) for length in lengths])
    axes.set(title=title, xlabel="Sequence length")


def _machine(environment: dict[str, str]) -> str:
    versions = (f"{label} {environment[name]}" for name, label in _VERSIONS.items() if name in environment)
    return f"{environment['device']}; {', '.join(versions)}."
