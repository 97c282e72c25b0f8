"""The modules in which version 0.1.0 had its exports. Pickles name them, so they stay importable."""

import importlib
import sys

_NEW_HOMES = {
    "attention": "api.attention",
    "autodiff": "transforms.autodiff",
    "cache.attention": "api.cached",
    "core.fp8": "core.numerics.fp8",
    "core.rotary": "core.features.rotary",
    "explanation": "api.explanation",
    "merge": "api.merge",
    "packing": "api.packing",
    "ring": "api.ring",
    "tuning": "tools.tune",
    "tuning.function": "tools.tune.function",
}


def keep_old_names() -> None:
    for old, new in _NEW_HOMES.items():
        sys.modules[f"pallas_flash.{old}"] = importlib.import_module(f"pallas_flash.{new}")
    for name in ("KVCache", "OutOfPagesError", "PageAllocator", "PagedKVCache", "cached_attention"):
        setattr(sys.modules["pallas_flash.cache"], name, getattr(sys.modules["pallas_flash"], name))
    ledger = sys.modules["pallas_flash.cache.ledger"].Ledger
    vars(sys.modules["pallas_flash.cache.allocator"])["_Ledger"] = ledger
