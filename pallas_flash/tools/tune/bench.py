"""All of a search that touches the device: it compiles, checks and times the candidates of one pass."""

import statistics
from typing import Any

import jax
import jax.numpy as jnp

from pallas_flash.core.config import Config
from pallas_flash.tools import timing
from pallas_flash.tools.tune import accuracy
from pallas_flash.tools.tune.inputs import Inputs
from pallas_flash.tools.tune.subjects import SUBJECTS, Plan, Subject


class Bench:
    """Its methods are called in their order here. Until `load` it holds no arrays, so many fit on one GPU."""

    def __init__(self, inputs: Inputs, pass_name: str) -> None:
        self._inputs, self._pass_name = inputs, pass_name
        self._programs: dict[Config, jax.stages.Compiled] = {}
        self._compare: jax.stages.Compiled | None = None

    def plan(self) -> Plan:
        """Bad arguments raise what the call itself would raise."""
        made: list[Subject] = []
        inputs, make = self._inputs, SUBJECTS[self._pass_name]
        jax.eval_shape(lambda source: made.append(make(inputs.call(source))), inputs.source)
        [self._subject] = made
        return self._subject.plan

    def prepare(self) -> bool:
        """Compiles what all candidates need, and returns whether times will be those of the kernels alone."""
        inputs, subject = self._inputs, self._subject
        self._clock = timing.choose_clock()
        draw = lambda source: subject.arguments(inputs.call(source), inputs.drawing(source))
        self._draw = timing.compile_quickly(draw, inputs.source)
        expect = lambda arguments: accuracy.by_name(subject.expect(*arguments))
        self._expect = timing.compile_quickly(expect, _shapes_from(self._draw))
        return self._clock is timing.kernel_times

    def compile(self, config: Config) -> None:
        run = lambda arguments: self._subject.run(self._subject.trying(config), *arguments)
        program = timing.compile_quickly(run, _shapes_from(self._draw))
        if self._compare is None:
            shapes = _shapes_from(program), _shapes_from(self._expect)
            self._compare = timing.compile_quickly(_compare_and_poison, *shapes, donate_argnums=0)
        self._programs[config] = program

    def load(self) -> None:
        self._arguments = self._draw(self._inputs.source)
        self._expected = jax.block_until_ready(self._expect(self._arguments))

    def check(self, config: Config) -> dict[str, accuracy.Error]:
        assert self._compare is not None
        errors, _ = self._compare(self._programs[config](self._arguments), self._expected)
        return {name: accuracy.Error(*map(float, pair)) for name, pair in errors.items()}

    def time(self, config: Config, calls: int) -> float:
        """The milliseconds of one call."""
        timings = self._clock(self._programs[config], self._arguments, calls)
        return statistics.median(sum(call.values()) for call in timings)

    def ping(self) -> None:
        """Raises if a fault in a kernel has left the device unusable."""
        float(jnp.ones(8).sum())


def _compare_and_poison(results: Any, expected: accuracy.Arrays) -> Any:
    """Fills the results with NaN, or the next candidate, in the same memory, could pass without writing."""
    return accuracy.errors(results, expected), jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), results)


def _shapes_from(program: jax.stages.Compiled) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), program.out_info)
