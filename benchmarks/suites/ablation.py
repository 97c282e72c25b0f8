"""The suite "ablation": the Hopper kernels with one technique changed at a time, beside the shipped ones."""

from benchmarks.cases import OURS
from benchmarks.figures import Record, backward_milliseconds, figure, quotient
from benchmarks.text import Rows, number

# Each variant, and the pass in which it is timed. `ablation_bench` has what they change.
VARIANTS = {
    "no turns": "forward",
    "no overlap of softmax and PV": "forward",
    "two warpgroups": "forward",
    "a block for each tile": "forward",
    "tiles in natural order": "forward",
    "rescaling at every step": "forward",
    "no skipping on the diagonal": "forward",
    "software exp2": "forward",
    "backward steps of 64 rows": "train",
    "direct additions to dQ": "train",
    "separate passes over dQ": "train",
}


def rows(records: list[Record]) -> Rows:
    table = [["ablation: speed of the shipped kernel's", *(record["case"]["name"] for record in records)]]
    table.append(["shape", *(record["shape"] for record in records)])
    for name in ("forward", "train"):
        table.append(
            [f"shipped, {name} TFLOP/s", *(number(figure(r, OURS, name, "tflops"), ".3g") for r in records)]
        )
    return table + [[variant, *(_entry(record, variant) for record in records)] for variant in VARIANTS]


def relative_speed(record: Record, variant: str) -> float | None:
    """Of the forward or the backward pass alone. A variant of the latter has the shipped forward pass."""
    forward, changed = (
        figure(record, *cell, "milliseconds") for cell in ((OURS, "forward"), (variant, VARIANTS[variant]))
    )
    if VARIANTS[variant] == "forward":
        return quotient(forward, changed)
    return quotient(backward_milliseconds(record, OURS), changed - forward if changed and forward else None)


def _entry(record: Record, variant: str) -> str:
    status = record["results"].get(variant, {}).get(VARIANTS[variant], {}).get("status", "refused")
    return number(relative_speed(record, variant), ".3f") if status in ("ok", "refused") else status
