"""Compiles, checks and times the JAX contenders of one case. Lives in a worker process."""

import contextlib
import functools
import importlib.metadata
import platform
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import reference
from benchmarks.cases import KERNEL_CLOCK, Case
from benchmarks.inputs import Arrays, make_inputs
from benchmarks.peers import contenders
from pallas_flash.tools import timing

_PACKAGES = (
    "jax",
    "jaxlib",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
    "flash-attn3-jax",
    "tokamax",
    "torch",
    "triton",
    "jax-triton",
)
_STRETCHES = 15


class Bench:
    """Until the first `check`, holds programs but no arrays, so that many benches fit on one GPU."""

    def __init__(self, case: Case) -> None:
        self._case = case
        if case.dtype == "float64":  # The process serves this case alone.
            jax.config.update("jax_enable_x64", True)
        self._seed = jax.ShapeDtypeStruct((), jnp.uint32)
        self._make_inputs = lambda seed: make_inputs(case, jax.random.key(seed))
        self._shapes = jax.eval_shape(self._make_inputs, self._seed)
        self._lowered: dict[tuple[str, str], tuple[jax.stages.Lowered, float]] = {}
        self._programs: dict[tuple[str, str], jax.stages.Compiled] = {}
        self._helpers: dict[Any, jax.stages.Compiled] = {}
        self._expected: dict[Case, Arrays] = {}
        self._clock = timing.choose_clock()

    def environment(self) -> dict[str, str]:
        clock = KERNEL_CLOCK if self._clock is timing.kernel_times else "wall time"
        found = {"device": jax.devices()[0].device_kind, "clock": clock, "python": platform.python_version()}
        found |= {"sustained clock": "wall time"} if self._case.sustained else {}
        for package in _PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found[package] = importlib.metadata.version(package)
        return found

    def lower(self, contender: str, pass_name: str) -> None:
        """The part of compiling that leaves the device alone."""
        case = self._variant(contender)
        function = contenders.pass_function(self._build(contender, case), case, pass_name)
        start = time.perf_counter()
        lowered = jax.jit(function).lower(self._shapes)
        self._lowered[contender, pass_name] = lowered, time.perf_counter() - start

    def compile(self, contender: str, pass_name: str) -> dict[str, float]:
        """Compiles a pass that has been lowered, and everything its check will need."""
        # For dense attention the autotuner would take gigabytes of device memory, which others need.
        # But it gets it where it is a real rival: beside the portable backend, or our default.
        is_plain = contender == "xla" and not self._case.may_be_portable
        figures = self._finish_compiling(contender, pass_name, timing.NO_AUTOTUNING if is_plain else None)
        if not self._case.layers:
            self._prepare_check(contender, pass_name)
            contenders.warm_up(contender, self._case)
        return figures

    def check(self, contender: str, pass_name: str) -> dict[str, Any]:
        case = self._variant(contender).exact()
        if case not in self._expected:
            self._expected[case] = jax.block_until_ready(self._helpers[case](self._inputs))
        results = self._programs[contender, pass_name](self._inputs)
        errors = self._helpers[contender, pass_name](results, self._expected[case])
        return {"errors": {name: float(error) for name, error in errors.items()}}

    def time(self, contender: str, pass_name: str, calls: int) -> list[timing.Timing]:
        return self._clock(self._programs[contender, pass_name], self._inputs, calls)

    def sustain(self, contender: str, pass_name: str) -> list[timing.Timing]:
        """The mean time of a call in each of several stretches. The device always has the next waiting."""
        run, timings = functools.partial(self._programs[contender, pass_name], self._inputs), []
        running = run()
        for _ in range(_STRETCHES):
            start, calls = time.perf_counter(), 0
            while not calls or time.perf_counter() < start + self._case.sustained / _STRETCHES:
                running, earlier, calls = run(), running, calls + 1
                jax.block_until_ready(earlier)
            timings.append({"call": 1e3 * (time.perf_counter() - start) / calls})
        jax.block_until_ready(running)
        return timings

    def ping(self) -> None:
        """Raises if a fault in a kernel has left the device unusable."""
        float(jnp.ones(8).sum())

    @functools.cached_property
    def _inputs(self) -> Arrays:
        return self._helpers["inputs"](np.uint32(0))

    def _variant(self, contender: str) -> Case:
        return self._case.plain() if contender == "plain" else self._case

    def _build(self, contender: str, case: Case) -> contenders.Attend:
        return contenders.build(contender, case)

    def _finish_compiling(self, contender: str, pass_name: str, options: Any) -> dict[str, float]:
        (lowered, seconds), start = self._lowered.pop((contender, pass_name)), time.perf_counter()
        program = self._programs[contender, pass_name] = lowered.compile(options)
        figures = {"lower_seconds": seconds, "compile_seconds": seconds + time.perf_counter() - start}
        if memory := program.memory_analysis():
            figures["temporary_bytes"] = memory.temp_size_in_bytes
        return figures

    def _prepare_check(self, contender: str, pass_name: str) -> None:
        case, results = self._variant(contender).exact(), self._programs[contender, pass_name].out_info
        self._helper("inputs", self._make_inputs, self._seed)
        expected = self._helper(case, functools.partial(reference.expected_results, case), self._shapes)
        # Contenders whose results look alike share the program that compares them.
        key = case, *((name, result.shape, result.dtype) for name, result in results.items())
        compare = functools.partial(reference.relative_errors, case)
        self._helpers[contender, pass_name] = self._helper(key, compare, results, expected.out_info)

    def _helper(self, key: Any, function: Callable[..., Any], *arguments: Any) -> jax.stages.Compiled:
        if key not in self._helpers:
            shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
            self._helpers[key] = timing.compile_quickly(function, *shapes)
        return self._helpers[key]
