"""What every worker imports. It leaves out the package, so that a worker for PyTorch never loads JAX."""

import importlib
import re
import traceback

from benchmarks.cases import Case


def make_bench(module: str, case: Case) -> object:
    return importlib.import_module(module).Bench(case)


def describe(error: Exception) -> tuple[str, str]:
    """A status and a reason. That lacks the folders of any path, since results are published."""
    line = re.sub(r"(?<![\w.])/(?:[\w.+-]+/)+", "", str(error).strip().partition("\n")[0])
    if isinstance(error, ModuleNotFoundError):
        return "missing", line
    if isinstance(error, NotImplementedError):
        return "refused", line
    traceback.print_exception(error, limit=-4)
    return "failed", f"{type(error).__name__}: {line}"
