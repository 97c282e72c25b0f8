"""Exact FlashAttention for JAX, in Pallas. The Flax modules are in `pallas_flash.flax`."""

from pallas_flash import _moved
from pallas_flash.api.attention import dot_product_attention
from pallas_flash.api.cached import cached_attention
from pallas_flash.api.explanation import Explanation, explain
from pallas_flash.api.merge import merge_attention
from pallas_flash.api.packing import segment_ids_from_offsets
from pallas_flash.api.ragged import ragged_paged_attention
from pallas_flash.api.ring import from_zigzag, ring_attention, to_zigzag
from pallas_flash.cache.allocator import OutOfPagesError, PageAllocator
from pallas_flash.cache.caches import KVCache, PagedKVCache
from pallas_flash.cache.scan import scan_layers
from pallas_flash.core.config import Config
from pallas_flash.core.features.rotary import Rotary, RotaryTables
from pallas_flash.core.numerics.fp8 import FP8
from pallas_flash.core.sparse.block_mask import BlockMask
from pallas_flash.dispatch import FallbackWarning, use_implementation
from pallas_flash.tools.tune.function import tune
from pallas_flash.transforms.autodiff import checkpoint_policy

__version__ = "0.1.0"

_moved.keep_old_names()

__all__ = [
    "FP8",
    "BlockMask",
    "Config",
    "Explanation",
    "FallbackWarning",
    "KVCache",
    "OutOfPagesError",
    "PageAllocator",
    "PagedKVCache",
    "Rotary",
    "RotaryTables",
    "cached_attention",
    "checkpoint_policy",
    "dot_product_attention",
    "explain",
    "from_zigzag",
    "merge_attention",
    "ragged_paged_attention",
    "ring_attention",
    "scan_layers",
    "segment_ids_from_offsets",
    "to_zigzag",
    "tune",
    "use_implementation",
]
