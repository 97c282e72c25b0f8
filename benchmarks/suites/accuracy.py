"""The suite "accuracy": the error table of the FlashAttention-3 paper, against float64."""

import dataclasses
from typing import Any

from benchmarks import cases
from benchmarks.benches.worker import Worker
from pallas_flash.tools.workers import WorkerError

Record = dict[str, Any]

CASE = cases.Case(name="accuracy", length=8192, heads=16, dtype="float16")
_SMALL_CASE = dataclasses.replace(CASE, length=512, kv_length=512, heads=2, kv_heads=2)
_SECONDS = 300


def run(device: str) -> tuple[Record, dict[str, str]]:
    """Returns the suite's record, and the environment."""
    case = CASE if device == "gpu" else _SMALL_CASE
    record: Record = {"shape": case.describe(), "status": "ok", "reason": "", "errors": {}}
    with Worker("benchmarks.benches.accuracy_bench", case, device) as worker:
        try:
            return record | {"errors": worker.call("measure", timeout=_SECONDS)}, worker.call(
                "environment", timeout=_SECONDS
            )
        except WorkerError as error:
            return record | {"status": error.status, "reason": error.reason}, {}


def rows(record: Record) -> list[list[str]]:
    title = f"accuracy, {record['shape']}"
    if record["status"] != "ok":
        return [[title, f"{record['status']}: {record['reason']}"]]
    table = [[title, "RMSE", "relative error of dQ", "dK", "dV"]]
    for name, (output, *gradients) in record["errors"].items():
        table.append([name, f"{output:.2e}", *(f"{error:.2%}" for error in gradients)])
    return table
