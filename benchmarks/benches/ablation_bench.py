"""Patches one technique of the Hopper kernels while a variant is lowered. Lives in a worker process.

No variant can deadlock. The turns protect no data, so a kernel without them only waits less. Without
skipping, every warpgroup takes each block and each turn, as in full attention. Blocks of the forward pass
never wait for each other, whatever their number and order. The other variants change only arithmetic, or
choose tiles of a kind that the table has too.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax

from benchmarks.cases import OURS, Case
from benchmarks.peers import contenders, jax_bench
from pallas_flash.backends.gpu import hopper
from pallas_flash.backends.gpu.common.passes import forward_pass
from pallas_flash.backends.gpu.common.scheduler import Job, Schedule
from pallas_flash.backends.gpu.hopper import arithmetic, mainloop
from pallas_flash.backends.gpu.ptx.barriers import PingPong, divide

Patch = contextlib.AbstractContextManager[Any]

_SOFTWARE_SHARE = 0.25


class Bench(jax_bench.Bench):
    def lower(self, contender: str, pass_name: str) -> None:
        if jax.default_backend() != "gpu":
            raise NotImplementedError("needs a GPU")
        with applied(contender, self._case):
            super().lower(contender, pass_name)

    def _build(self, contender: str, case: Case) -> contenders.Attend:
        return contenders.build(OURS, dataclasses.replace(case, implementation="hopper"))


@contextlib.contextmanager
def applied(variant: str, case: Case) -> Iterator[None]:
    """Raises NotImplementedError, here or during the lowering, if the case's kernel would stay as it is."""
    _require(case.causal or variant not in _CAUSAL_ONLY)
    jax.clear_caches()  # JAX would reuse the kernel that it traced last.
    try:
        with _PATCHES[variant]():
            yield
    finally:
        jax.clear_caches()


def _require(makes_a_difference: bool) -> None:
    if not makes_a_difference:
        raise NotImplementedError("the shipped kernel for this shape is no different")


def _choosing(choose: Callable[..., Any]) -> Patch:
    """Has `choose(shipped tiles, problem, options)` give the tiles of both passes."""
    shipped = hopper.BACKEND.choose_tiles

    def choose_tiles(problem: Any, options: Any) -> Any:
        usual = shipped(problem, options)
        tiles = choose(usual, problem, options)
        _require(tiles != usual)
        return tiles

    return mock.patch.dict(vars(hopper.BACKEND), choose_tiles=choose_tiles)  # The backend is frozen.


def _forward_tiles(**fields: Any) -> Patch:
    return _choosing(lambda usual, *_: (usual[0]._replace(**fields), usual[1]))


def _two_warpgroups() -> Patch:
    """With the keys, stages and overlap that the table has for two."""
    shipped = hopper.BACKEND.choose_tiles

    def choose(usual: Any, problem: Any, options: Any) -> Any:
        _require(usual[0].warpgroups > 2)
        config = dataclasses.replace(options.config, block_q=128)
        return shipped(problem, options._replace(config=config))[0], usual[1]

    return _choosing(choose)


def _steps_of_64_rows() -> Patch:
    def choose(usual: Any, *_: Any) -> Any:
        _require(usual[1].block_q == 80)
        return usual[0], usual[1]._replace(block_q=64)

    return _choosing(choose)


def _block_for_each_tile() -> Patch:
    """The hardware starts blocks in the order of the tickets, so the longest still go first."""
    shipped = forward_pass.schedule_for

    def schedule_for(*arguments: Any) -> Schedule:
        schedule = shipped(*arguments)
        return schedule._replace(multiprocessors=schedule.tickets, on_demand=False)

    return mock.patch.object(forward_pass, "schedule_for", schedule_for)


def _natural_job(schedule: Schedule, number: jax.Array, ticket: jax.Array) -> Job:
    """One head after another, each from its first tile of queries, which is its shortest."""
    head, tile = divide(ticket, schedule.tiles)
    return Job(number, head, schedule.tiles - 1 - tile)


@contextlib.contextmanager
def _always_rescaling() -> Iterator[None]:
    def rescale(own: arithmetic.SixteenBits, output: jax.Array, factors: jax.Array, _: None) -> jax.Array:
        return output * own.softmax.rows.spread(factors, output)  # Whether or not any factor differs from 1.

    with (
        mock.patch.object(arithmetic, "LAZY_SLACK", 0.0),
        mock.patch.object(arithmetic.SixteenBits, "rescale", rescale),
    ):
        yield


_PATCHES: dict[str, Callable[[], Patch]] = {
    "no turns": lambda: mock.patch.multiple(PingPong, wait=lambda _: None, hand_on=lambda _: None),
    "no overlap of softmax and PV": lambda: _forward_tiles(overlap=False),
    "two warpgroups": _two_warpgroups,
    "a block for each tile": _block_for_each_tile,
    "tiles in natural order": lambda: mock.patch.object(Schedule, "job", _natural_job),
    "rescaling at every step": _always_rescaling,
    "no skipping on the diagonal": lambda: mock.patch.object(mainloop.Mainloop, "skip_unseen", lambda *_: 0),
    "software exp2": lambda: _forward_tiles(software_exp2=_SOFTWARE_SHARE),
    "backward steps of 64 rows": _steps_of_64_rows,
    "direct additions to dQ": lambda: _choosing(
        lambda usual, *_: (usual[0], usual[1]._replace(staged=False))
    ),
    "separate passes over dQ": lambda: _choosing(
        lambda usual, *_: (usual[0], usual[1]._replace(recycles=False))
    ),
}
_CAUSAL_ONLY = ("tiles in natural order", "no skipping on the diagonal")
