"""One attention call to measure, and the work that it counts for."""

import ast
import dataclasses
from typing import Any

import numpy as np

from benchmarks.patterns import PATTERNS

OURS = "pallas_flash"
# The peers that are other libraries. "flex-mask" is FlexAttention with the time to build its block mask.
RIVALS = ("cudnn", "fa3", "fa2", "tokamax", "triton", "flex", "flex-mask", "xla")
PEERS = (*RIVALS, "plain")
PASSES = ("forward", "train")
DEFAULT = "default"  # As our implementation: what a call that names none gets, be that the portable backend.
REACH = 128  # The largest distance that has an entry of its own in a `distance_table`.
KERNEL_CLOCK = "CUPTI kernel time"  # The one clock that a busy host does not disturb.
# The largest accepted |result - reference| / |reference|. GPUs multiply float32 with float16's mantissa.
TOLERANCES = {"bfloat16": 2e-2, "float16": 4e-3, "float32": 4e-3, "float64": 4e-3, "float8_e4m3fn": 8e-2}
FP8 = "float8_e4m3fn"
# cuDNN's FP8 output is FP8 too. It is multiplied by this, or most of it would be subnormal.
FP8_OUTPUT_GAIN = 32.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    """One attention call. A `kv_length`, `kv_heads` or `value_dim` of 0 means the same as the query's."""

    name: str = "shape"
    batch: int = 1
    length: int = 4096
    kv_length: int = 0
    heads: int = 16
    kv_heads: int = 0
    head_dim: int = 128
    value_dim: int = 0
    dtype: str = "bfloat16"
    causal: bool = False
    window: int = 0  # A query sees itself and the `window - 1` keys before it.
    soft_cap: float = 0.0
    documents: tuple[int, ...] = ()  # The lengths of the documents packed into every sequence.
    padded: bool = False  # The last of the documents is padding, whose id is -1.
    alibi_functions: bool = False  # The causal mask and ALiBi are given as user functions.
    dense_mask: bool = False  # The causal mask is given as an array.
    bias: bool = False  # A trained [1, N, T, S] bias.
    distance_table: bool = (
        False  # A trained bias for each head and distance, as in T5, given as a `score_mod`.
    )
    pattern: str = ""  # One of `PATTERNS`, given as a `mask_mod`.
    block_mask: bool = False  # The pattern "blocks" is given as a `BlockMask` of traced indices instead.
    sinks: bool = False
    dropout: float = 0.0
    quantized: bool = False  # The call rounds its inputs to FP8. With that as the dtype, they are so already.
    deterministic: bool = False  # Of the backward pass.
    max_logit: bool = False  # The call returns each row's largest score too.
    precise: bool = False  # The backward pass starts from the unrounded output.
    traced: bool = False  # The window and the soft cap are arrays. Without a window, one that hides nothing.
    precision: str = ""  # Of the matmuls, such as "highest".
    hessian: bool = False  # Training is differentiated once more, in forward mode.
    tangent: bool = False  # The one pass is `jax.jvp`, with tangents for query, key and value.
    inference: bool = False  # There is no training pass.
    sustained: float = 0.0  # Training runs for so many seconds without a pause, and the wall clock times it.
    layers: int = 0  # If set, this many calls are chained and compiled for training, and nothing runs.
    implementation: str = ""  # Ours. By default the best fused kernel on a GPU, and "xla" on a CPU.
    peers: tuple[str, ...] = ("cudnn", "fa3", "fa2", "tokamax", "triton")

    def __post_init__(self) -> None:
        for field, default in (("kv_length", "length"), ("kv_heads", "heads"), ("value_dim", "head_dim")):
            object.__setattr__(self, field, getattr(self, field) or getattr(self, default))
        for field in ("batch", "length", "kv_length", "heads", "kv_heads", "head_dim", "value_dim"):
            if not isinstance(size := getattr(self, field), int) or size < 1:
                raise ValueError(f"{field} must be a positive integer, got {size!r}")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads={self.heads} must be a multiple of kv_heads={self.kv_heads}")
        if self.dtype not in TOLERANCES:
            raise ValueError(f"dtype must be one of {', '.join(TOLERANCES)}, got {self.dtype!r}")
        if self.documents and not sum(self.documents) == self.length == self.kv_length:
            raise ValueError(f"documents={self.documents} must add up to both lengths")
        if self.padded and not self.documents:
            raise ValueError("padded needs documents")
        for field in ("hessian", "tangent"):
            if getattr(self, field) and self.value_dim != self.head_dim:
                raise ValueError(f"{field} needs value_dim to equal head_dim")
        if self.hessian and (self.tangent or self.inference):
            raise ValueError("hessian needs a training pass, which tangent and inference leave out")
        if self.alibi_functions and self.distance_table:
            raise ValueError("alibi_functions and distance_table each need the score_mod to themselves")
        if self.block_mask and self.pattern != "blocks":
            raise ValueError("block_mask needs pattern=blocks")
        if self.pattern:
            self._check_pattern()
        for field in ("window", "alibi_functions", "dense_mask", "traced"):
            if getattr(self, field) and not self.causal:
                raise ValueError(f"{field} needs causal=True")

    def _check_pattern(self) -> None:
        if self.pattern not in PATTERNS:
            raise ValueError(f"pattern must be one of {', '.join(PATTERNS)}, got {self.pattern!r}")
        if self.causal or self.documents or self.length != self.kv_length:
            raise ValueError("pattern needs as many keys as queries, and no other mask")
        self.mask()

    def mask(self) -> Any:
        return PATTERNS[self.pattern](self.length, self.heads)

    @property
    def passes(self) -> tuple[str, ...]:
        if self.layers or self.hessian or self.sustained:
            return ("train",)
        return ("forward",) if self.is_fp8 or self.tangent or self.inference else PASSES

    @property
    def may_be_portable(self) -> bool:
        return self.implementation in ("xla", DEFAULT)

    @property
    def is_fp8(self) -> bool:
        return self.quantized or self.dtype == FP8

    @property
    def tolerance(self) -> float:
        return TOLERANCES[FP8 if self.is_fp8 else self.dtype]

    @property
    def features(self) -> set[str]:
        """What the case asks for beyond `causal`."""
        return {name for name in _NO_FEATURES if getattr(self, name)}

    def plain(self) -> "Case":
        """Without the options that should cost next to nothing, if it has any, and else without features."""
        if self.features & {*_OPTIONS}:
            return dataclasses.replace(self, **_OPTIONS)
        return dataclasses.replace(self, padded=False, **_NO_FEATURES)

    def exact(self) -> "Case":
        """Without what changes only the arithmetic, and so has the same right answer."""
        return dataclasses.replace(self, quantized=False, deterministic=False, **_OPTIONS)

    def describe(self) -> str:
        sizes = [
            (self.length, self.kv_length),
            (self.heads, self.kv_heads),
            (self.head_dim, self.value_dim),
        ]
        return "x".join([str(self.batch), *(str(a) if a == b else f"{a}/{b}" for a, b in sizes)])

    def segment_ids(self) -> np.ndarray:
        """The document of each token of one sequence."""
        return np.repeat(np.arange(len(self.documents), dtype=np.int32), self.documents)

    def slopes(self) -> np.ndarray:
        return np.exp2(-8 * np.arange(1, self.heads + 1) / self.heads).astype(np.float32)

    def visible_pairs(self) -> int:
        """The (query, key) pairs that one head of one sequence attends."""
        if self.pattern:
            return self.mask().pairs()
        row = np.arange(self.length, dtype=np.int64)
        first, end = np.zeros_like(row), np.full_like(row, self.kv_length)
        if self.documents:
            offsets = np.cumsum((0, *self.documents))
            first, end = offsets[self.segment_ids()], offsets[self.segment_ids() + 1]
        if self.causal:
            end = np.minimum(end, row + 1)
        if self.window:
            first = np.maximum(first, row + 1 - self.window)
        return int(np.maximum(end - first, 0).sum())

    def flops(self, pass_name: str) -> float:
        """Two matmuls over the visible pairs; training counts 3.5 times that, and a tangent 3 times."""
        forward = 2 * (self.head_dim + self.value_dim) * self.batch * self.heads * self.visible_pairs()
        return forward * (3.5 if pass_name == "train" else 3.0 if self.tangent else 1.0)


_OPTIONS: dict[str, Any] = {"max_logit": False, "precise": False, "traced": False}
_NO_FEATURES: dict[str, Any] = {
    "window": 0,
    "soft_cap": 0.0,
    "documents": (),
    "alibi_functions": False,
    "dense_mask": False,
    "bias": False,
    "distance_table": False,
    "pattern": "",
    "block_mask": False,
    "sinks": False,
    "dropout": 0.0,
    "quantized": False,
    "deterministic": False,
    **_OPTIONS,
}


def parse_fields(text: str) -> dict[str, Any]:
    """Reads `a=1,b=True,c=float16,d=3+4` as `{"a": 1, "b": True, "c": "float16", "d": (3, 4)}`."""
    fields = {}
    for item in text.split(","):
        name, equals, value = item.strip().partition("=")
        if not equals:
            raise ValueError(f"expected name=value, got {item!r}")
        fields[name] = tuple(map(_parse_value, value.split("+"))) if "+" in value else _parse_value(value)
    return fields


def _parse_value(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize())
    except (ValueError, SyntaxError):
        return text


def parse_case(text: str) -> Case:
    fields = parse_fields(text)
    known = [field.name for field in dataclasses.fields(Case) if field.name != "peers"]
    if unknown := sorted(fields.keys() - known):
        raise ValueError(f"unknown field {unknown[0]!r}; the fields are {', '.join(known)}")
    case = Case(**fields)
    wanted = {
        "flex": case.alibi_functions or bool(case.documents or case.pattern),
        "plain": bool(case.features),
    }
    wanted["flex-mask"] = wanted["flex"]
    return dataclasses.replace(case, peers=tuple(peer for peer in PEERS if wanted.get(peer, True)))
