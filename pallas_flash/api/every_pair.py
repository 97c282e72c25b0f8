"""What `explain` says of a `mask_mod` whose cost grows with the product of the lengths."""

from pallas_flash.core.config import Config
from pallas_flash.core.features.mask_mod import FunctionMask
from pallas_flash.core.problem import Problem
from pallas_flash.dispatch import loading


def why_every_pair(problem: Problem, backend: str, config: Config) -> str | None:
    """The operation that makes the call evaluate its `mask_mod` on every pair, whatever the values."""
    mask = next((mask for mask in problem.rules.masks if isinstance(mask, FunctionMask)), None)
    if mask is None:
        return None
    block = config.block_q or problem.num_queries, config.block_kv or problem.num_keys
    if obstacle := mask.search(problem.score_shape, block).obstacle():
        return f"mask_mod combines i and j through {obstacle}"
    return loading.packed_mask().why_packed(mask) if backend in loading.KERNELS else None
