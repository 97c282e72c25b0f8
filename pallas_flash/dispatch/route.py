"""What runs a call: the best backend that takes it, or the one that the user names."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array

from pallas_flash.backends.gpu.ptx import private
from pallas_flash.backends.xla import single_key
from pallas_flash.core.config import BUILT_IN, Config, Options, Target, Tuning
from pallas_flash.core.numerics import quantization
from pallas_flash.core.operands import is_capture
from pallas_flash.core.problem import Cotangents, Gradients, Problem, Result, Tangents, Wanted
from pallas_flash.dispatch import devices, loading
from pallas_flash.dispatch.loading import BACKENDS, KERNELS
from pallas_flash.dispatch.target import Destination, target_of
from pallas_flash.dispatch.tuning import checked, keys, lookup

_UNPROVEN = (
    "its kernels have never run on this kind of card, so they run only when named, or once "
    "`python -m pallas_flash check` has passed on one"
)

_NAME_THE_GPU = "trace the call inside `with jax.default_device(gpu)`"


class FallbackWarning(UserWarning):
    """A call on a GPU runs on other code than was written for that GPU, or devices repeat the same work."""


@dataclasses.dataclass(frozen=True)
class Route:
    """Both passes take the same route, since only a backend can read its own statistics."""

    backend: str
    options: Options
    # The wanted gradients that can decide the backend, so that both passes agree if `on_gpu` chooses again.
    wanted_captures: Wanted = ()
    # Why each backend that was tried first cannot run the call.
    refused: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def choose(cls, problem: Problem, options: Options, wanted: Wanted = ()) -> "Route":
        """Only a call that names no implementation may end at the portable backend. Others run or raise."""
        refused: dict[str, str] = {}
        for name in _candidates(problem, options, wanted):
            if reason := _refusal(name, problem, options, wanted) or _passed_over(name, problem, options):
                refused[name] = reason
                continue
            leaves = jax.tree.leaves(problem.rules.features, is_leaf=is_capture)
            return cls(name, options, tuple(n for n in wanted if is_capture(leaves[n])), refused)
        advice = f" For a GPU that is not JAX's default device, {_NAME_THE_GPU}."
        raise ValueError(
            f"implementation={options.implementation!r} cannot run this call. {_reasons(refused)}"
            + advice * (options.target.platform == "cpu")
        )

    def announced(self) -> "Route":
        """Warns if a GPU gets less than it could."""
        target = self.options.target
        is_gpu = target.platform in ("gpu", "rocm") or private.is_interpreting()
        if self.backend == "xla" and self.refused and is_gpu:
            message = (
                f"pallas_flash runs this call on its portable backend, which is slower. "
                f"{_reasons(self.refused)} Pass implementation='xla' to choose that without this warning."
            )
        elif self.options.implementation is None and self.refused.get("blackwell") == _UNPROVEN:
            message = (
                f"pallas_flash runs its Ampere-style kernels on {target.name}. Those written for this GPU, "
                "implementation='blackwell', are untested on it. Run `python -m pallas_flash check`: if that "
                "passes, they become this kind of card's default. Or pass implementation='ampere' to go on "
                "without this warning."
            )
        else:
            return self
        # Python shows a text once for each place that warns of it, and here the place is always the same.
        warnings.warn(message, FallbackWarning, stacklevel=1)
        return self

    def decodes(self, problem: Problem, config: Config) -> bool:
        """Whether the backend leaves the forward pass to a kernel for few queries: decode, or paged.

        Those keep nothing of the output but its rounded value.
        """
        return (
            self._may_hand_over(problem)
            and not problem.rules.precise
            and loading.decode().suits(problem, config)
        )

    def is_short(self, pass_name: str, problem: Problem, config: Config) -> bool:
        """Whether it leaves a pass to the kernels for short sequences. Tile sizes are for its own kernels."""
        return (
            self._may_hand_over(problem)
            and loading.short().suits(problem)
            and not keys.fields_of(config, pass_name)
        )

    def _may_hand_over(self, problem: Problem) -> bool:
        """Only a backend's own kernels follow a `BlockMask`."""
        return self.backend in KERNELS and problem.rules.cell is None

    def remarks(self, pass_name: str, problem: Problem, config: Config) -> list[str]:
        """How a pass runs, beyond the sizes of its tiles."""
        if self.backend not in KERNELS:
            return []
        if pass_name == "forward" and self.decodes(problem, config):
            return [f"on the {'paged' if loading.paged().suits(problem, self.backend) else 'decode'} kernel"]
        if self.is_short(pass_name, problem, config):
            return ["on the kernel for short sequences"]
        backend: Any = loading.backend(self.backend)
        return backend.remarks(pass_name, problem, self.options._replace(config=config))

    def tangent_remarks(self, problem: Problem) -> list[str]:
        if self.backend not in KERNELS or not self.options.forward_mode:
            return []
        reason = self.tangent_refusal(problem)
        return ["forward mode " + ("on the tangent kernel" if reason is None else f"in plain JAX: {reason}")]

    def _kernels(self, pass_name: str, problem: Problem, config: Config) -> Any:
        if pass_name == "forward" and self.decodes(problem, config):
            return loading.paged() if loading.paged().suits(problem, self.backend) else loading.decode()
        return loading.short() if self.is_short(pass_name, problem, config) else loading.backend(self.backend)

    # In these two, `problem` is one device's share, for which the tuning file may have a winner.

    def forward(self, problem: Problem) -> Result:
        options = lookup.tuned(self.backend, "forward", problem, self.options)
        return self._kernels("forward", problem, options.config).forward(problem, options)

    def backward(self, problem: Problem, result: Result, cotangents: Cotangents, wanted: Wanted) -> Gradients:
        options = lookup.tuned(self.backend, "backward", problem, self.options)
        kernels = self._kernels("backward", problem, options.config)
        run = functools.partial(kernels.backward, options=options, wanted=wanted)
        if problem.rules.quantization is None:
            return run(problem, result, cotangents)
        return quantization.backward(run, problem, result, cotangents)

    def tangent_refusal(self, problem: Problem, varied: Wanted = ()) -> str | None:
        """Why forward mode runs in plain JAX. `varied` are the operands that have tangents."""
        if self.backend not in KERNELS:
            return "the portable backend has no kernels"
        return loading.tangent().refusal(problem, varied)

    def tangent(self, problem: Problem, result: Result, tangents: Tangents) -> tuple[Array, Array]:
        options = self.options._replace(config=self.tuned_tangent(problem) or BUILT_IN)
        return loading.tangent().tangent(problem, result, tangents, options, self.backend)

    def tangent_choices(self, problem: Problem) -> list[Config]:
        if self.tangent_refusal(problem):
            return []
        return loading.tangent().choices(problem, self.backend, self.options.target)

    def tuned_tangent(self, problem: Problem) -> Config | None:
        key = keys.key_of(self.backend, "tangent", problem, self.options)
        return lookup.among(key, self.options.tuning, lambda: self.tangent_choices(problem))

    def off_gpu(self) -> "Route":
        """For a program that turns out to be compiled for anything but a GPU."""
        if self.options.implementation is not None or self.options.target.compute_capability is None:
            return self
        return Route("xla", self.options._replace(target=Target("cpu", "cpu")))

    def on_gpu(self, destination: Destination, problem: Problem) -> "Route":
        """Chooses again, if the trace was for another device."""
        traced, gpus = self.options.target, destination.gpus
        if traced.platform == "gpu" and (traced.name in gpus or not gpus):
            return self
        target = target_of(*gpus.values()) if len(gpus) == 1 else Target("gpu", "a GPU")
        is_known = target.compute_capability is not None
        tuning = lookup.load(target.name) if is_known else Tuning()
        options = self.options._replace(target=target, tuning=tuning)
        # A user's own tiles were accepted by the backend of the trace, and may fit no other.
        can_choose = is_known and destination.can_partition and options.config == Config()
        if can_choose or options.implementation is not None:
            return Route.choose(problem, options, self.wanted_captures).announced()
        reason = (
            f"the call was traced for {traced.name} and is compiled for {target.name}, so {_NAME_THE_GPU}"
        )
        return Route("xla", options, self.wanted_captures, {"pallas": reason}).announced()


def is_proven(target: Target) -> bool:
    """Whether the Blackwell kernels are this device's default."""
    return devices.blackwell_refusal(target) is None and checked.has_passed(target.name)


def _candidates(problem: Problem, options: Options, wanted: Wanted) -> list[str]:
    named = options.implementation
    if named is None and single_key.suits(problem):
        return ["xla"]
    if named is None or named == "pallas":
        # Other GPUs' users need not hear why those kernels are passed over.
        is_blackwell = devices.blackwell_refusal(options.target) is None or private.is_interpreting()
        return [name for name in (KERNELS if named else BACKENDS) if name != "blackwell" or is_blackwell]
    if named == "blackwell" and _refusal(named, problem, options, wanted) is None:
        return ["blackwell", "ampere"]  # The second gets what the first hands over.
    return [named]


def _refusal(name: str, problem: Problem, options: Options, wanted: Wanted) -> str | None:
    if name in KERNELS:
        unsuited = None if private.is_interpreting() else devices.REFUSALS[name](options.target)
        if unsuited and options.implementation is None:  # Nobody wants them, so they are not imported.
            return unsuited
        if reasons := list(filter(None, (unsuited, loading.refusal(name)))):
            return ", and ".join(reasons)
    reason = loading.backend(name).refusal(problem, options, wanted)
    return reason or loading.config_refusal(name, options.config)


def _passed_over(name: str, problem: Problem, options: Options) -> str | None:
    """Why the Blackwell kernels leave a call that they accept to the next backend."""
    if name != "blackwell":
        return None
    kernels: Any = loading.backend(name)
    is_allowed = options.implementation == name or is_proven(options.target)
    return kernels.hand_over(problem, options) or (None if is_allowed else _UNPROVEN)


def _reasons(refused: Mapping[str, str]) -> str:
    """Backends that have the same reason share a sentence."""
    names = {reason: [name for name in refused if refused[name] == reason] for reason in refused.values()}
    return " ".join(f"{', '.join(names[reason])}: {reason}." for reason in names)
