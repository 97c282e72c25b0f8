"""A bench in one of the package's worker processes."""

import functools

from benchmarks.benches import loading
from benchmarks.cases import Case
from pallas_flash.tools import workers
from pallas_flash.tools.workers import WorkerError


class Worker(workers.Worker):
    """Calls the methods of `module.Bench(case)` in another process.

    The status of a `WorkerError` is "refused", "missing", "failed", "crashed" or "hung".
    """

    def __init__(self, module: str, case: Case, device: str) -> None:
        environment = {
            "JAX_PLATFORMS": "cuda,cpu" if device == "gpu" else "cpu",
            "JAX_ENABLE_COMPILATION_CACHE": "false",  # A hit would pass for a compile time.
            "TORCHINDUCTOR_COMPILE_THREADS": "4",
        }
        if case.may_be_portable:  # Or each worker of a wave would keep the autotuner's gigabytes.
            environment["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
        super().__init__(functools.partial(loading.make_bench, module, case), loading.describe, environment)

    def is_usable(self, timeout: float) -> bool:
        try:
            self.call("ping", timeout=timeout)
        except WorkerError:
            return False
        return True

    def stop(self) -> None:
        """Waits without a limit, since the next contest needs the device's memory."""
        super().stop()
        self._process.wait()

    def why_lost(self, exit_code: int | None, timeout: float) -> str:
        if exit_code is None:
            return f"no answer within {timeout:g} s"
        return f"its process ended with code {exit_code}"
