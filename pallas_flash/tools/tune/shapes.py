"""A call as the command line spells it, such as `length=8192,heads=32,kv_heads=8,head_dim=128`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_flash.cache.caches import Cache, KVCache, PagedKVCache
from pallas_flash.core.numerics.fp8 import FP8

DTYPES = ("bfloat16", "float16", "float32")
_REQUIRED = ("length", "heads", "head_dim")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    text: str = dataclasses.field(compare=False)
    batch: int = 1
    length: int
    kv_length: int | None = None
    heads: int
    kv_heads: int | None = None
    head_dim: int
    value_dim: int | None = None
    dtype: str = "bfloat16"
    causal: bool = False
    window: int | None = None  # A query sees itself and the `window - 1` keys before it.
    soft_cap: float | None = None
    quantized: bool = False
    deterministic: bool = False
    forward_mode: bool = False
    cache: str | None = None  # Its dtype. The call is then a step over a full cache of `kv_length` tokens.
    page_size: int | None = None
    latent: bool = False

    def arguments(self) -> dict[str, Any]:
        """Of `dot_product_attention` or, with a cache, of `cached_attention`."""
        keys = self.batch, self.kv_length or self.length, self.kv_heads or self.heads
        shapes = {
            "query": (self.batch, self.length, self.heads, self.head_dim),
            "key": (*keys, self.head_dim),
            "value": (*keys, self.value_dim or self.head_dim),
        }
        common = {
            **{name: jax.ShapeDtypeStruct(shape, jnp.dtype(self.dtype)) for name, shape in shapes.items()},
            "local_window_size": None if self.window is None else (self.window - 1, 0),
            "logits_soft_cap": self.soft_cap,
        }
        if self.cache:
            return common | {"key": None, "value": None, "cache": self._cache(shapes["key"], shapes["value"])}
        return common | {
            "is_causal": self.causal,
            "quantization": FP8() if self.quantized else None,
            "deterministic_backward": self.deterministic,
            "forward_mode": self.forward_mode,
        }

    def _cache(self, key: tuple[int, ...], value: tuple[int, ...]) -> Cache:
        page_size = self.page_size or key[1]
        count = self.batch * -(-key[1] // page_size)
        pools: Any = [
            jax.ShapeDtypeStruct((count, page_size, *x[2:]), jnp.dtype(self.cache)) for x in (key, value)
        ]
        fields: Any = {"lengths": np.full(self.batch, key[1], np.int32)}
        if self.latent:
            pools[1], fields["value_dim"] = None, value[-1]
        if self.page_size is None:
            return KVCache(keys=pools[0], values=pools[1], **fields)
        table: Any = np.random.default_rng(0).permutation(count).astype(np.int32).reshape(self.batch, -1)
        return PagedKVCache(key_pages=pools[0], value_pages=pools[1], page_table=table, **fields)


def parse(text: str) -> Shape:
    fields: dict[str, Any] = {}
    for item in text.split(","):
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals or name not in READERS:
            raise ValueError(f"expected name=value with a name among {', '.join(READERS)}, got {item!r}")
        if name in fields:
            raise ValueError(f"{name} must be given once, got it twice in {text!r}")
        try:
            fields[name] = READERS[name](value)
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise ValueError(f"a shape needs {', '.join(_REQUIRED)}, and {text!r} lacks {', '.join(missing)}")
    shape = Shape(text=text, **fields)
    if shape.heads % (shape.kv_heads or 1):
        raise ValueError(f"heads must be a multiple of kv_heads={shape.kv_heads}, got {shape.heads}")
    if shape.window and not (shape.causal or shape.cache):
        raise ValueError(f"window needs causal=true, got {text!r}")
    _check_cache(shape, fields)
    return shape


def _check_cache(shape: Shape, fields: dict[str, Any]) -> None:
    if not shape.cache and (shape.page_size or shape.latent):
        raise ValueError(f"page_size and latent need a cache, such as cache=bfloat16, got {shape.text!r}")
    is_for_training = shape.quantized or shape.deterministic or shape.forward_mode
    if shape.cache and (is_for_training or fields.get("causal") is False):
        raise ValueError(
            f"a cache is causal, and takes no quantized, deterministic or forward_mode, got {shape.text!r}"
        )
    if shape.cache and shape.length > (shape.kv_length or shape.length):
        raise ValueError(
            f"length must be at most the cache's kv_length={shape.kv_length}, got {shape.length}"
        )


def read_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"must be a positive integer, got {text!r}")
    return int(text)


def read_number(text: str, kind: str = "number") -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"must be a positive {kind}, got {text!r}")
    return number


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"must be true or false, got {text!r}")
    return text.lower() == "true"


def _dtype(text: str, allowed: tuple[str, ...] = DTYPES) -> str:
    if text not in allowed:
        raise ValueError(f"must be one of {', '.join(allowed)}, got {text!r}")
    return text


_SIZES = ("batch", "length", "kv_length", "heads", "kv_heads", "head_dim", "value_dim")
READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(_SIZES, read_count),
    "dtype": _dtype,
    "causal": _switch,
    "window": read_count,
    "soft_cap": read_number,
    "quantized": _switch,
    "deterministic": _switch,
    "forward_mode": _switch,
    "cache": lambda text: _dtype(text, (*DTYPES, "float8_e4m3fn")),
    "page_size": read_count,
    "latent": _switch,
}
