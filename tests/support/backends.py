"""The backends that the suite runs over, and the markers with which a test says where it runs.

A test that takes the `backend` fixture runs on the portable backend and on every GPU backend that the machine
has. Interpreting a kernel takes seconds, so a test or a parameter opts in to that with `also_interpreted`.
`hardware_only` and `kernels_only` leave out the portable backend, for what only a kernel can get wrong.

An interpreted test is slow, and so left to `make test-all`, unless `quick` names it: `@quick("hopper")` for
all its cases, or `@quick(hopper=["causal"])` for some. Every case on the portable backend is quick, unless
`@quick(xla=[...])` names the ones that are.

To add a backend, add it to `BACKENDS`. To select one, name it: `pytest -k hopper`.
"""

import contextlib
import dataclasses
import enum
import functools

import jax
import pytest


class Place(enum.Enum):
    PORTABLE = enum.auto()
    HARDWARE = enum.auto()
    INTERPRETER = enum.auto()


DEFAULT_PLACES = (Place.PORTABLE, Place.HARDWARE)


def runs_on(*places):
    return pytest.mark.runs_on(places=places)


also_interpreted = runs_on(*Place)
portable_only = runs_on(Place.PORTABLE)
hardware_only = runs_on(Place.HARDWARE)
kernels_only = runs_on(Place.HARDWARE, Place.INTERPRETER)
# For tests that only trace a call, which costs little anywhere.
everywhere = also_interpreted
quick = pytest.mark.quick
# For what both families share: a Hopper GPU runs all cases on its own kernels, and only these on Ampere's.
ampere_on_hopper = pytest.mark.ampere_on_hopper


@functools.cache
def compute_capability():
    """That of JAX's default device, such as "9.0", or None unless it is an NVIDIA GPU."""
    device = jax.devices()[0]
    return getattr(device, "compute_capability", None) if device.platform == "gpu" else None


@dataclasses.dataclass(frozen=True)
class Backend:
    """An `implementation=` name and the place where it runs."""

    name: str
    place: Place
    capability: str | None = None
    or_later: bool = False  # Whether GPUs of a higher capability run it too.
    also: tuple[str, ...] = ()  # Other capabilities that run it.
    is_slow: bool = False

    @property
    def id(self):
        return f"{self.name}-interpreted" if self.place is Place.INTERPRETER else self.name

    @property
    def marks(self):
        by_place = {Place.HARDWARE: [pytest.mark.gpu], Place.INTERPRETER: [pytest.mark.interpret]}
        return by_place.get(self.place, []) + [pytest.mark.slow] * self.is_slow

    @property
    def is_fused(self):
        return self.place is not Place.PORTABLE

    @property
    def preferred(self):
        """The kernels that `implementation=None` chooses in this place."""
        return "hopper" if self.place is Place.INTERPRETER or compute_capability() == "9.0" else "ampere"

    @property
    def repeats(self):
        """How often to run one computation. On hardware, a race shows only now and then."""
        return 3 if self.place is Place.HARDWARE else 1

    @property
    def has_tf32_accuracy(self):
        """Whether float32 inputs at default precision may lose as much as TF32 matmuls do."""
        return self.is_fused or compute_capability() is not None

    def why_unavailable(self):
        found = compute_capability()
        is_later = self.or_later and found is not None and float(found) > float(self.capability)
        has_hardware = found in (self.capability, *self.also) or is_later
        if self.place is Place.HARDWARE and not has_hardware:
            return f"needs a GPU of compute capability {self.capability}" + " or more" * self.or_later
        if self.place is Place.INTERPRETER and found is not None:
            return "the interpreter runs on a CPU: set JAX_PLATFORMS=cpu"
        if self.place is Place.INTERPRETER and jax.__version_info__ < (0, 12):
            return "interpreting the kernels needs JAX 0.12"
        return None

    def activated(self):
        if self.place is not Place.INTERPRETER:
            return contextlib.nullcontext()
        return _interpreting_blackwell() if self.name == "blackwell" else _interpreting()


INTERPRETED_BLACKWELL = Backend(
    "blackwell", Place.INTERPRETER, capability="10.0", also=("10.3",), is_slow=True
)
BACKENDS = (
    Backend("xla", Place.PORTABLE),
    Backend("hopper", Place.HARDWARE, capability="9.0"),
    Backend("hopper", Place.INTERPRETER, capability="9.0"),
    Backend("ampere", Place.HARDWARE, capability="8.0", or_later=True),
    Backend("ampere", Place.INTERPRETER, capability="8.0", or_later=True),
    Backend("blackwell", Place.HARDWARE, capability="10.0", also=("10.3",)),
    INTERPRETED_BLACKWELL,
)


@contextlib.contextmanager
def _interpreting_blackwell():
    from tests.backends.blackwell import two_cta

    # Asynchronous operations that share one of these clocks can seem ordered when they are not.
    with _interpreting(num_tma_threads_per_device=251), two_cta.stand_ins():
        yield


@contextlib.contextmanager
def _interpreting(**options):
    from jax._src import dispatch
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import mosaic_gpu as plgpu

    parameters = plgpu.InterpretGPUParams(detect_races=True, on_race="raise", **options)
    with plgpu.force_gpu_interpret_mode(parameters):
        try:
            yield
            jax.effects_barrier()
        finally:
            # A kernel that fails leaves its simulated memory behind, and a poisoned token that orders
            # the interpreter's callbacks. Either would fail every later test.
            gpu_callbacks.reset_gpu_interpret_mode_state()
            dispatch.runtime_tokens.clear()
