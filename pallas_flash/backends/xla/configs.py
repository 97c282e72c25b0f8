"""Tile sizes of the portable backend."""

import dataclasses
import math

from pallas_flash.core.config import Config, Options, completed
from pallas_flash.core.problem import Problem, Wanted

# A CPU wants a tile in its cache; an accelerator wants few, large steps.
CPU_BLOCK, ACCELERATOR_BLOCK = 128, 512


def refusal(problem: Problem, options: Options, wanted: Wanted) -> None:
    return None


def configure(problem: Problem, options: Options) -> Config:
    """There are no stages here, so `num_stages` comes back as None."""
    block = CPU_BLOCK if options.target.platform == "cpu" else ACCELERATOR_BLOCK
    block_q, block_kv = even_block(problem.num_queries, block), even_block(problem.num_keys, block)
    defaults = Config(
        block_q=block_q, block_kv=block_kv, backward_block_q=block_q, backward_block_kv=block_kv
    )
    return dataclasses.replace(completed(options.config, defaults), num_stages=None)


def even_block(length: int, largest: int) -> int:
    """The smallest block that needs no more steps than `largest` does."""
    return math.ceil(length / math.ceil(length / largest))
