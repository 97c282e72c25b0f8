"""Compiles, checks and times the training steps of the suite "step". Lives in a worker process."""

import contextlib
import functools
import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.benches import transformer
from benchmarks.peers import contenders, jax_bench
from benchmarks.suites.step import StepCase
from pallas_flash.tools import timing

_CHECKED_STEPS = 3


class _Trial(NamedTuple):
    losses: np.ndarray
    gradient: np.ndarray


class Bench(jax_bench.Bench):
    def __init__(self, case: StepCase) -> None:
        super().__init__(case)
        self._initialize = functools.partial(transformer.initialize, case)
        self._trials: dict[str, _Trial] = {}

    def environment(self) -> dict[str, str]:
        """A step is timed as its user would time it, with the gaps between its kernels."""
        return super().environment() | {"step clock": "wall time"}

    def lower(self, contender: str, pass_name: str) -> None:
        step = functools.partial(transformer.train_step, self._case, contenders.build(contender, self._case))
        start = time.perf_counter()
        lowered = jax.jit(step, donate_argnums=0).lower(*jax.eval_shape(self._initialize, self._seed))
        self._lowered[contender, pass_name] = lowered, time.perf_counter() - start

    def compile(self, contender: str, pass_name: str) -> dict[str, float]:
        self._helper("inputs", self._initialize, self._seed)
        return self._finish_compiling(contender, pass_name, timing.NO_AUTOTUNING)

    def check(self, contender: str, pass_name: str) -> dict[str, Any]:
        """The losses' error is a share of how far they have fallen."""
        trial, other = self._trial(contender), self._counterpart(contender)
        errors = {
            "loss": np.abs(trial.losses - other.losses).max() / abs(other.losses[0] - other.losses[-1]),
            "gradient": np.linalg.norm(trial.gradient - other.gradient) / np.linalg.norm(other.gradient),
        }
        losses = [loss if math.isfinite(loss) else None for loss in trial.losses.tolist()]
        return {"errors": {name: float(error) for name, error in errors.items()}, "losses": losses}

    def time(self, contender: str, pass_name: str, calls: int) -> list[timing.Timing]:
        state, tokens = self._start()

        def advance(tokens: jax.Array) -> Any:
            nonlocal state
            state, loss = self._programs[contender, pass_name](state, tokens)
            return state, loss

        return timing.wall_times(advance, tokens, calls)

    def _start(self) -> tuple[transformer.State, jax.Array]:
        return self._helpers["inputs"](np.uint32(0))

    def _trial(self, contender: str) -> _Trial:
        """A few steps on one batch, from the start that all contenders share."""
        if contender not in self._trials:
            program = self._programs[contender, "train"]
            state, tokens = self._start()
            state, loss = program(state, tokens)
            losses, gradient = [loss], np.array(state.attention_gradient())
            for _ in range(_CHECKED_STEPS - 1):
                state, loss = program(state, tokens)
                losses.append(loss)
            self._trials[contender] = _Trial(np.array(losses), gradient)
        return self._trials[contender]

    def _counterpart(self, contender: str) -> _Trial:
        """Ours for a peer, and the first peer for ours. One that is alone is only checked to be finite."""
        for other in (name for name, _ in self._programs if name != contender):
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # Its own check will report that.
                return self._trial(other)
        return self._trial(contender)
