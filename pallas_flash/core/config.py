"""Tile sizes, and the device that they are chosen for."""

import dataclasses
import math
from typing import Any, NamedTuple

from pallas_flash.core.checks import as_python

LARGEST_HEAD = 256  # That every kernel takes. Wider heads have kernels of their own.

# What each field of a `Config` takes that is not a size: in words, its types, and its range.
_FIELDS: dict[str, tuple[str, Any, float, float]] = {
    "software_exp2": ("a number from 0 to 1", int | float, 0, 1),
    "two_cta": ("True, False", bool, False, True),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Tile sizes and other tuning. A field left at None comes from the backend's table.

    A pass for which no field is set takes its winner from the tuning file, if `tune` has stored one.

    Attributes:
        block_q: Queries in a tile of the forward pass.
        block_kv: Keys in a tile of the forward pass.
        num_stages: Tiles that a kernel keeps in flight between global and shared memory.
        backward_block_q: Queries in a tile of the backward pass.
        backward_block_kv: Keys in a tile of the backward pass.
        software_exp2: The share, from 0 to 1, of the forward pass's exponentials that come from a polynomial
            instead of the hardware's own unit. Only for "hopper" and "blackwell".
        two_cta: Whether pairs of blocks share the matmuls of the backward pass. Only for "blackwell".
    """

    block_q: int | None = None
    block_kv: int | None = None
    num_stages: int | None = None
    backward_block_q: int | None = None
    backward_block_kv: int | None = None
    software_exp2: float | None = None
    two_cta: bool | None = None

    def __post_init__(self) -> None:
        for name, given in dataclasses.asdict(self).items():
            if (value := as_python(given)) is not None:
                object.__setattr__(self, name, value)
                _check_field(name, value)


def _check_field(name: str, value: Any) -> None:
    wanted, kinds, least, most = _FIELDS.get(name, ("a positive int", int, 1, math.inf))
    is_of_kind = isinstance(value, kinds) and isinstance(value, bool) == (kinds is bool)
    if not is_of_kind or not least <= value <= most:
        error = ValueError if is_of_kind else TypeError
        raise error(f"Config.{name} must be {wanted} or None, got {value!r}")


BUILT_IN = Config()


def completed(config: Config, defaults: Config) -> Config:
    chosen = {name: value for name, value in dataclasses.asdict(config).items() if value is not None}
    return dataclasses.replace(defaults, **chosen)


class Target(NamedTuple):
    """The device that a call is compiled for."""

    platform: str
    name: str
    compute_capability: tuple[int, int] | None = None
    multiprocessors: int = 1


class Key(NamedTuple):
    """What a winner in the tuning file is for."""

    device: str
    implementation: str
    pass_name: str
    call: str  # As JSON.


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The tuning file's winners for one device, each with its config as JSON.

    They are part of every pass, and so of `jit`'s key for it: new winners are never hidden by an old trace.
    """

    path: str | None = None
    winners: frozenset[tuple[Key, str]] = dataclasses.field(default=frozenset(), repr=False)


class Options(NamedTuple):
    """How to run a call, as opposed to what it computes."""

    target: Target
    config: Config
    deterministic: bool
    implementation: str | None = None  # As the user named it.
    forward_mode: bool = False
    returns_residual: bool = True
    tuning: Tuning = Tuning()
    is_proven: bool = False  # Whether `check` has passed on this kind of card, which `jit` must see too.
    batch_invariant: bool = False  # Whether a sequence's sums may not depend on the rest of the batch.
    has_all_keys: bool = True  # Not in a ring's backward pass, whose result is of other devices' keys too.
