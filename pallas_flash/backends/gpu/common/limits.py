"""Choosing a call's tiles from a table and the user's config, within what a GPU has room for."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.ptx.launch import shared_bytes
from pallas_flash.backends.gpu.ptx.shared import round_up
from pallas_flash.core.config import LARGEST_HEAD, Config
from pallas_flash.core.problem import Problem

WIDEST_HEAD = 512
_SPARE_REGISTERS = 12  # The least that a thread needs beside its tiles.


class Tiles(Protocol):
    @property
    def block_q(self) -> int: ...

    @property
    def block_kv(self) -> int: ...

    @property
    def stages(self) -> int: ...


class Fitting(NamedTuple):
    """One call on one backend. A config that cannot be used raises ValueError."""

    backend: str
    shared_memory: int
    problem: Problem
    config: Config

    @property
    def sizes(self) -> tuple[int, int]:
        """Of the heads of keys and values, as the matmuls take them."""
        return round_up(self.problem.key.shape[-1], 16), round_up(self.problem.value.shape[-1], 16)

    def even_block_kv(self, largest: int) -> int:
        return even_block(self.problem.num_keys, largest)

    def field(self, name: str, default: int, allowed: Collection[int]) -> int:
        value = getattr(self.config, name)
        if value is not None and value not in allowed:
            raise ValueError(
                f"config.{name} must be one of {list(allowed)} for this call on {self.backend}, "
                f"got {name}={value}"
            )
        return self._aligned(name, default, allowed) if value is None else value

    def _aligned(self, name: str, size: int, allowed: Collection[int]) -> int:
        """A tile that straddles the blocks of a `BlockMask` would do hidden work."""
        if (cell := self.problem.rules.cell) is None or "block" not in name:
            return size
        own = cell[name.endswith("kv")]
        divisors = (n for n in allowed if n <= size and own % n == 0 and own % 64 == 0)
        return max(divisors, default=size)

    def check_fixed(self, forward: Tiles, backward: Tiles) -> None:
        """For kernels that have no other tiles."""
        self.field("block_q", forward.block_q, [forward.block_q])
        self.field("block_kv", forward.block_kv, [forward.block_kv])
        self.field("num_stages", forward.stages, [forward.stages])
        self.field("backward_block_q", backward.block_q, [backward.block_q])
        self.field("backward_block_kv", backward.block_kv, [backward.block_kv])

    def first_to_fit[T](self, options: Sequence[T], scratch: Callable[..., Any], described: str) -> T:
        for tiles in options:
            needed = shared_bytes(scratch(tiles, *self.sizes, jnp.bfloat16))
            if needed <= self.shared_memory:
                return tiles
        raise ValueError(
            f"config with {described} needs {needed} bytes of shared memory at head size {max(self.sizes)}, "
            f"and {self.backend} has {self.shared_memory}. Choose smaller blocks or fewer stages."
        )

    def check_registers(self, in_tiles: int, available: int, described: str) -> None:
        if not has_registers(in_tiles, available):
            raise ValueError(
                f"config with {described} needs {in_tiles + _SPARE_REGISTERS} registers in each thread at "
                f"head size {max(self.sizes)}, and {self.backend} has {available}. Choose smaller blocks."
            )


def config_of(tiles: Any) -> Config:
    """What names a kernel's tiles in the tuning file."""
    return Config(block_q=getattr(tiles, "block_q", None), block_kv=tiles.block_kv, num_stages=tiles.stages)


def pick[T](choices: Sequence[T], config: Config) -> T:
    """For a kernel that has a list of tiles, with the built-in choice first."""
    return next((tiles for tiles in choices if config_of(tiles) == config), choices[0])


def is_wide(problem: Problem) -> bool:
    """Whether 64 rows of its output, or of dK and dV, are too many for the usual kernels' registers."""
    return max(problem.head_sizes) > LARGEST_HEAD


def even_block(length: int, largest: int) -> int:
    """The smallest block that takes no more steps: 197 tokens go as 2 × 112, not as 2 × 192."""
    return round_up(pl.cdiv(length, pl.cdiv(length, largest)), 16)


def has_registers(in_tiles: int, available: int) -> bool:
    return in_tiles + _SPARE_REGISTERS <= available


def describe_forward(tiles: Tiles) -> str:
    return f"block_q={tiles.block_q}, block_kv={tiles.block_kv}, num_stages={tiles.stages}"


def describe_backward(tiles: Tiles) -> str:
    return f"backward_block_q={tiles.block_q}, backward_block_kv={tiles.block_kv}"
