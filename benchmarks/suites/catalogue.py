"""The cases that are measured, by suite."""

import dataclasses
from typing import Any

from benchmarks.cases import FP8, Case
from benchmarks.suites import real
from benchmarks.suites.ablation import VARIANTS
from benchmarks.suites.step import StepCase


def shrink(case: Case) -> Case:
    """The same kind of call at a size for a CPU."""
    if isinstance(case, StepCase):
        case = dataclasses.replace(case, depth=2, head_dim=16, value_dim=16)
    documents = tuple(max(size // 32, 1) for size in case.documents)
    length, kv_length = (
        sum(documents) or (size // 32 if size >= 1024 else size) for size in (case.length, case.kv_length)
    )
    heads = min(case.heads, 4)
    return dataclasses.replace(
        case,
        batch=min(case.batch, 2),
        length=length,
        kv_length=kv_length,
        heads=heads,
        kv_heads=heads if case.kv_heads == case.heads else heads // 2,
        window=case.window // 32,
        documents=documents,
        sustained=case.sustained / 100,
    )


def _grid_case(head_dim: int, length: int, causal: bool) -> Case:
    name = f"h{head_dim}-{length // 1024}k" + ("-causal" if causal else "")
    batch, heads = 16384 // length, 2048 // head_dim
    return Case(name=name, batch=batch, length=length, heads=heads, head_dim=head_dim, causal=causal)


def _fp8_case(head_dim: int, length: int, causal: bool, *, given: bool = False) -> Case:
    case = _grid_case(head_dim, length, causal)
    if given:
        return dataclasses.replace(case, name=f"fp8-inputs-{case.name}", dtype=FP8, peers=("cudnn",))
    return dataclasses.replace(case, name=f"fp8-{case.name}", quantized=True, peers=("plain",))


def _model(name: str, *peers: str, **changes: Any) -> Case:
    """A layer of an 8-billion-parameter language model, with changes."""
    shape = {"batch": 2, "length": 8192, "heads": 32, "kv_heads": 8, "causal": True}
    return Case(name=name, peers=peers, **(shape | changes))


def _off_grid(name: str, **shape: Any) -> list[Case]:
    peers = ("cudnn", "fa3", "tokamax")
    return [
        Case(name=name, peers=peers, **shape),
        Case(name=f"{name}-causal", causal=True, peers=peers, **shape),
    ]


def _length_case(length: int) -> Case:
    """Short sequences come in batches, so that they fill the GPU too."""
    batch, peers = max(2**16 // length, 1), ("cudnn", "fa3", "triton", "xla")
    return Case(
        name=f"length-{length // 1024}k", batch=batch, length=length, heads=4, causal=True, peers=peers
    )


def _deterministic(case: Case) -> Case:
    return dataclasses.replace(case, name=f"deterministic-{case.name}", deterministic=True, peers=("plain",))


def _option(field: str, case: Case) -> Case:
    name = f"{field.replace('_', '-')}-{case.name}"
    return dataclasses.replace(case, name=name, peers=("plain",), **{field: True})  # type: ignore[arg-type]


def _ablation(case: Case) -> Case:
    return dataclasses.replace(case, name=f"ablation-{case.name}", peers=tuple(VARIANTS))


def _step(length: int, *peers: str) -> Case:
    return StepCase(
        name=f"step-{length // 1024}k", length=length, heads=16, kv_heads=4, causal=True, peers=peers
    )


def _portable(name: str, batch: int, length: int, heads: int, head_dim: int, **more: Any) -> Case:
    shape = {"batch": batch, "length": length, "heads": heads, "head_dim": head_dim, "peers": ("xla",)}
    return Case(name=f"portable-{name}", implementation="xla", **(shape | more))


_WITHOUT_FEATURES = ("cudnn", "fa3", "fa2", "tokamax", "triton", "xla")  # The peers for plain attention.
_DOCUMENTS = (300, 1700, 900, 2500, 120, 1400, 672, 600)
_PADDED_DOCUMENTS = (*(4 * _DOCUMENTS)[:-1], 550, 50)

SUITES: dict[str, list[Case]] = {
    "grid": [
        _grid_case(head_dim, length, causal)
        for head_dim in (64, 128, 256)
        for length in (1024, 4096, 16384)
        for causal in (False, True)
    ],
    "models": [
        _model("gqa", *_WITHOUT_FEATURES),
        _model("window", "cudnn", "fa3", "tokamax", "xla", window=1024),
        Case(name="vit", batch=256, length=197, heads=12, head_dim=64, peers=_WITHOUT_FEATURES),
    ],
    "sustained": [_model("sustained", "cudnn", "fa3", sustained=30.0)],
    "real": real.CASES,
    "sweep": real.SWEEP,
    "off-grid": [
        *_off_grid("tokens-3000", batch=5, length=3000),
        *_off_grid("tokens-12345", length=12345),
        *_off_grid("four-heads", length=8192, heads=4),
        *_off_grid("28-over-4", batch=2, length=4096, heads=28, kv_heads=4),
        *_off_grid("float16", batch=4, length=4096, dtype="float16"),
    ],
    "one-sequence": [
        case for size in (1, 2, 4, 16) for case in _off_grid(f"one-{size}k", length=1024 * size, heads=4)
    ],
    "deterministic": [
        _deterministic(_grid_case(64, 1024, causal=True)),
        _deterministic(_grid_case(64, 16384, causal=False)),
        _deterministic(_grid_case(128, 1024, causal=False)),
        _deterministic(_grid_case(128, 4096, causal=True)),
        _deterministic(_grid_case(128, 16384, causal=False)),
        _deterministic(_grid_case(256, 4096, causal=True)),
        _deterministic(_grid_case(256, 16384, causal=True)),
        _deterministic(_model("gqa")),
        *map(_deterministic, _off_grid("four-heads", length=8192, heads=4)),
    ],
    "options": [
        *(
            _option(field, _grid_case(head_dim, length, causal))
            for field in ("max_logit", "precise")
            for head_dim, length, causal in ((64, 4096, True), (128, 4096, True), (128, 16384, False))
        ),
        _option("traced", _model("gemma-2-local", heads=16, head_dim=256, window=4096, soft_cap=50.0)),
        _option("traced", _model("gemma-3-local", kv_heads=16, window=1024)),
        _option("traced", _model("gemma-3-local-256", heads=16, head_dim=256, window=1024)),
        _option("traced", _model("gemma-3-global", kv_heads=16)),
        _option("traced", _model("window-128", heads=64, head_dim=64, window=128)),
    ],
    "features": [
        _model("packed", "cudnn", "fa3", "flex", documents=_DOCUMENTS),
        _model("packed-padded", "fa3", batch=1, length=32768, documents=_PADDED_DOCUMENTS, padded=True),
        _model("soft-cap", "tokamax", soft_cap=50.0),
        _model("alibi-functions", "flex", alibi_functions=True),
        _model("dense-mask", "plain", dense_mask=True),
        _model("sinks", "plain", sinks=True),
        _model("dropout", "plain", dropout=0.1),
        _model("bias", "cudnn", bias=True),
        _model("bias-2k-full", "cudnn", bias=True, batch=8, length=2048, causal=False),
        _model(
            "float32", "tokamax", dtype="float32", batch=8, length=2048, heads=16, kv_heads=16, head_dim=64
        ),
    ],
    "heads": [
        *(_model(f"head-{size}", "cudnn", head_dim=size) for size in (72, 80, 96, 192)),
        _model("head-192-128", "cudnn", "tokamax", head_dim=192, value_dim=128),
    ],
    "lengths": [_length_case(1024 * 2**power) for power in range(8)],
    "fp8": [
        *(
            _fp8_case(head_dim, 16384, causal, given=given)
            for given in (True, False)
            for head_dim in (128, 256)
            for causal in (False, True)
        ),
        *(_fp8_case(128, length, causal) for length in (1024, 2048, 4096) for causal in (False, True)),
        *(_fp8_case(64, 16384, causal) for causal in (False, True)),
    ],
    "ablation": [
        _ablation(_grid_case(64, 4096, causal=False)),
        _ablation(_grid_case(128, 1024, causal=True)),
        _ablation(_model("gqa")),
    ],
    "portable": [
        _portable("16-tokens", 8192, 16, 8, 64),
        _portable("vit", 256, 197, 12, 64),
        _portable("causal", 2, 2048, 32, 128, kv_heads=8, causal=True),
        _portable("bias", 4, 2048, 16, 64, bias=True),
        _portable("one-query", 32, 1, 32, 128, kv_length=8192, kv_heads=8),
        _portable("head-512", 1, 16384, 1, 512),
        _portable("highest", 4, 2048, 16, 64, dtype="float32", precision="highest"),
        _portable("float64", 2, 2048, 16, 64, dtype="float64"),
        _portable("hessian-2k", 2, 2048, 16, 64, hessian=True),
        _portable("hessian-8k", 1, 8192, 16, 128, hessian=True, peers=()),
    ],
    "step": [_step(8192, "cudnn", "xla"), _step(32768, "cudnn")],
    "compile": [_model(f"layers-{count}", "cudnn", layers=count) for count in (1, 24)],
}
