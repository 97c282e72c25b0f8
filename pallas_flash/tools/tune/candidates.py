"""The configs that are worth trying on each backend."""

import math
from typing import Any, NamedTuple

from pallas_flash.backends.xla.configs import even_block
from pallas_flash.core.config import Config, Options
from pallas_flash.core.problem import Problem
from pallas_flash.dispatch import Route, loading
from pallas_flash.dispatch.tuning import keys

# By the largest head size: (block_q, block_kv, num_stages) forward, and (block_q, block_kv) backward.
type Table = dict[float, list[tuple[int, ...]]]

# Hopper's tables leave out the tiles that spill registers so badly that ptxas makes their matmuls wait.
# fmt: off
HOPPER_FORWARD: Table = {
    64: [(128, 128, 3), (128, 192, 3), (128, 256, 2),
         (192, 96, 3), (192, 128, 2), (192, 128, 3), (192, 192, 2),
         (256, 64, 3), (256, 80, 3), (256, 96, 2), (256, 96, 3)],
    96: [(128, 128, 2), (128, 128, 3), (128, 160, 2), (128, 192, 2),
         (192, 80, 3), (192, 96, 3), (192, 112, 2), (192, 128, 2), (256, 64, 3)],
    128: [(128, 96, 3), (128, 128, 2), (128, 128, 3), (128, 160, 2), (128, 176, 2), (128, 192, 2),
          (192, 64, 3), (192, 80, 3), (192, 112, 2), (192, 128, 2)],
    192: [(128, 64, 3), (128, 80, 2), (128, 96, 2), (128, 112, 2), (128, 128, 2), (192, 64, 2)],
    256: [(128, 48, 2), (128, 48, 3), (128, 64, 2), (128, 80, 2)],
}
HOPPER_FP8_FORWARD: Table = {
    256: [(block_q, 128, stages) for block_q in (128, 192, 256) for stages in (2, 3, 4)],
}
HOPPER_BACKWARD: Table = {
    64: [(64, 128), (96, 128), (128, 128)],
    96: [(64, 128), (80, 128), (96, 128)],
    128: [(48, 128), (64, 128), (80, 128)],
    192: [(32, 128), (64, 64), (96, 64)],
    256: [(32, 64), (64, 64), (96, 64)],
}
AMPERE_FORWARD: Table = {
    128: [(64, 64, 1), (64, 128, 1), (128, 32, 1), (128, 32, 2), (128, 64, 1), (128, 64, 2),
          (128, 96, 1), (128, 128, 1), (128, 128, 2), (256, 64, 2)],
    256: [(64, 32, 1), (64, 32, 2), (64, 64, 1), (64, 64, 2),
          (128, 32, 1), (128, 32, 2), (128, 64, 1), (128, 64, 2)],
}
AMPERE_BACKWARD: Table = {
    128: [(32, 64), (64, 64), (32, 128), (64, 128), (128, 128)],
    256: [(16, 64), (32, 64), (48, 64), (64, 64)],
}
PORTABLE_FORWARD: Table = {
    math.inf: [(64, 64), (128, 128), (128, 512), (256, 256), (256, 1024), (512, 128), (512, 512),
               (1024, 1024)],
}
# fmt: on
PORTABLE_BACKWARD: Table = {math.inf: [(size, size) for size in (64, 128, 256, 512, 1024)]}
# A table, and the multiples to which its blocks may shrink for a short sequence, if they may.
_TABLES: dict[tuple[str, str], tuple[Table, tuple[int, ...]]] = {
    ("hopper", "forward"): (HOPPER_FORWARD, (64, 16)),
    ("hopper", "backward"): (HOPPER_BACKWARD, ()),
    ("ampere", "forward"): (AMPERE_FORWARD, (64, 16)),
    ("ampere", "backward"): (AMPERE_BACKWARD, ()),
    ("xla", "forward"): (PORTABLE_FORWARD, (1, 1)),
    ("xla", "backward"): (PORTABLE_BACKWARD, (1, 1)),
}
# Blackwell's matmuls fix most sizes.
BLACKWELL = {
    "forward": [
        Config(block_kv=block_kv, num_stages=stages, software_exp2=share)
        for block_kv, stages in ((64, 4), (128, 2), (128, 4))
        for share in (0.0, 0.25, 0.375, 0.5)
    ],
    "backward": [Config(two_cta=False), Config(two_cta=True)],
}

# Fields of a backend's tiles that a `Config` sets too, or that are the same for all of them.
_NO_DETAILS = ("block_q", "block_kv", "software_exp2", "two_cta", "cache_bytes")


class Candidate(NamedTuple):
    config: Config  # Empty for the built-in choice.
    tiles: str  # All that the backend makes of it. Candidates with equal tiles are the same kernel.


def candidates(backend: str, pass_name: str, problem: Problem, options: Options) -> list[Candidate]:
    """The built-in choice, and then each other kernel that the backend accepts."""
    found = {_describe(backend, pass_name, problem, options): Config()}
    for config in _proposals(backend, pass_name, problem):
        try:
            found.setdefault(_describe(backend, pass_name, problem, options._replace(config=config)), config)
        except ValueError:
            continue
    return [Candidate(config, tiles) for tiles, config in found.items()]


def listed(choices: list[Config]) -> list[Candidate]:
    """For a kernel that has a list of tiles, with the built-in ones first."""
    return [
        Candidate(config if number else Config(), _spell(keys.fields_of(config, "forward")))
        for number, config in enumerate(dict.fromkeys(choices))
    ]


def _proposals(backend: str, pass_name: str, problem: Problem) -> list[Config]:
    if backend == "blackwell":
        return BLACKWELL[pass_name]
    table, steps = _TABLES[backend, pass_name]
    if table is HOPPER_FORWARD and problem.rules.quantization is not None:
        table, steps = HOPPER_FP8_FORWARD, (64, 128)
    head_size = max(problem.head_sizes)
    # Wide heads have one kernel. Naming its sizes sets it against the paged kernel, for few queries.
    own = next((tiles for largest, tiles in table.items() if head_size <= largest), [(64,)])
    rows = (_evened(sizes, problem, steps) for sizes in own)
    return [Config(**dict(zip(keys.FIELDS[pass_name], sizes, strict=False))) for sizes in rows]


def _evened(sizes: tuple[int, ...], problem: Problem, steps: tuple[int, ...]) -> tuple[Any, ...]:
    """Shrinks blocks, in multiples of `steps`, while their number stays the same. The rest was padding."""
    each = zip(sizes, (problem.num_queries, problem.num_keys), steps, strict=False)
    blocks = (math.ceil(even_block(length, size) / step) * step for size, length, step in each)
    return (*blocks, *sizes[len(steps) :])


def _describe(backend: str, pass_name: str, problem: Problem, options: Options) -> str:
    """Raises ValueError if the backend refuses the config."""
    route = Route(backend, options)
    decodes = pass_name == "forward" and route.decodes(problem, options.config)
    if decodes or route.is_short(pass_name, problem, options.config):
        return ", ".join(route.remarks(pass_name, problem, options.config))
    text = _spell(keys.fields_of(loading.configure(backend, problem, options), pass_name))
    if backend not in loading.KERNELS:
        return text
    kernels: Any = loading.backend(backend)
    tiles = kernels.choose_tiles(problem, options)[keys.PASSES.index(pass_name)]._asdict()
    if pass_name == "forward":
        del tiles["stages"]  # That is `num_stages`.
    details = _spell({name: value for name, value in tiles.items() if name not in _NO_DETAILS})
    return f"{text} ({details})" if details else text


def _spell(fields: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in fields.items())
