"""The suites "real" and "sweep": attention as models call it, beside jax.nn and the card's own limit."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases import DEFAULT, OURS, PASSES, Case
from benchmarks.figures import BEST, Record, figure, quotient, ratio, times
from benchmarks.text import Rows, number, pair, unique

JAX_NN = ("cudnn", "xla")


class Card(NamedTuple):
    """What it does in a second, at best: a large matmul, its exponential units, and a copy."""

    flops: float
    exponentials: float
    bytes: float


CARDS = {"NVIDIA H100 80GB HBM3": Card(800e12, 3.9e12, 3e12), "NVIDIA H200": Card(800e12, 3.9e12, 4.3e12)}


def _case(name: str, batch: int, length: int, heads: int, head_dim: int, **more: Any) -> Case:
    shape = {"batch": batch, "length": length, "heads": heads, "head_dim": head_dim}
    peers = ("flex", "flex-mask") if "pattern" in more else JAX_NN
    return Case(name=name, implementation=DEFAULT, **shape, **{"peers": peers} | more)


def _serving(name: str, batch: int, length: int, kv_length: int, **heads: int) -> Case:
    return _case(name, batch, length, kv_length=kv_length, inference=True, **heads)


# Each pair of documents has 200 tokens.
_SHORT_DOCUMENTS = (*(size for n in range(40) for size in (25 + 37 * n % 151, 175 - 37 * n % 151)), 96, 96)

CASES = [
    _case("short-bert-128", 256, 128, 12, 64),
    _case("short-bert-512", 64, 512, 12, 64),
    _case("short-vit", 256, 197, 12, 64),
    _case("short-dit", 128, 256, 16, 72),
    _case("short-swin", 4096, 49, 6, 32, bias=True),
    _case("short-time-axis", 8192, 16, 8, 64),
    _case("short-text", 16, 4096, 10, 64, kv_length=77),
    _case("short-perceiver", 4, 64, 8, 64, kv_length=65536),
    _case("short-triangle", 384, 384, 4, 32, bias=True),
    _case("short-bias", 8, 2048, 16, 64, bias=True),
    _case("short-window", 2, 8192, 64, 64, kv_heads=8, causal=True, window=128),
    _case("short-documents", 2, 8192, 32, 128, kv_heads=8, causal=True, documents=_SHORT_DOCUMENTS),
    _serving("short-chunk", 1, 256, 131072, heads=32, kv_heads=8, head_dim=128),
    _case("derivative-t5", 8, 2048, 12, 64, distance_table=True),
    _case("derivative-jvp-1k", 16, 1024, 16, 64, tangent=True),
    _case("derivative-jvp-8k", 1, 8192, 16, 128, tangent=True),
    _case("wide-gemma", 2, 8192, 16, 256, kv_heads=8, causal=True),
    _case("wide-512", 2, 4096, 16, 512, kv_heads=2, causal=True),
    _case("wide-autoencoder", 1, 16384, 1, 512),
    _case("sparse-is-causal", 1, 32768, 8, 128, causal=True),
    _case("sparse-causal", 1, 32768, 8, 128, pattern="causal"),
    _case("sparse-video", 1, 73728, 8, 128, pattern="video"),
    _case("sparse-blocks", 1, 65536, 16, 128, pattern="blocks"),
    _case("sparse-block-mask", 1, 65536, 16, 128, pattern="blocks", block_mask=True, peers=("flex",)),
    *(
        _case(
            f"sparse-linear-{length >> 10}k", 1, length, 4, 128, pattern="blocks", block_mask=True, peers=()
        )
        for length in (2**16, 2**18, 2**20)
    ),
    _case("sparse-image", 4, 16384, 8, 64, pattern="image"),
    _case("sparse-image-tiles", 4, 16384, 8, 64, pattern="tiles"),
    _serving("serving-guesses", 16, 8, 8192, heads=32, kv_heads=8, head_dim=128),
    _serving("serving-head-64", 32, 1, 8192, heads=64, kv_heads=8, head_dim=64),
]

# Of the cases that jax.nn can run, in the picture.
TITLES = {
    "short-bert-128": "BERT, 128 tokens",
    "short-bert-512": "BERT, 512 tokens",
    "short-vit": "ViT",
    "short-dit": "DiT",
    "short-swin": "Swin, trained bias",
    "short-time-axis": "Video, time axis",
    "short-text": "Cross-attention to text",
    "short-perceiver": "Perceiver",
    "short-triangle": "Triangle attention",
    "short-bias": "Trained bias, 2k",
    "short-window": "Window of 128",
    "short-documents": "Short packed documents",
    "short-chunk": "Chunk over 128k",
    "derivative-t5": "T5, trained table",
    "derivative-jvp-1k": "jax.jvp, 1k",
    "derivative-jvp-8k": "jax.jvp, 8k",
    "wide-gemma": "Gemma, head size 256",
    "wide-512": "Head size 512",
    "wide-autoencoder": "Image autoencoder",
    "sparse-is-causal": "Causal, 32k",
    "serving-guesses": "Eight guessed tokens",
    "serving-head-64": "Decoding, head size 64",
}

_SWEEP_TOKENS, _SWEEP_HEADS = 32768, 8
SWEEP = [
    _case(f"sweep-h{size}-{length}", _SWEEP_TOKENS // length, length, _SWEEP_HEADS, size)
    for size in (32, 64, 72, 128)
    for length in (1, 2, 8, 17, 49, 77, 128, 129, 256, 512, 1023, 2048)
]


def limit(case: Case, pass_name: str, card: Card) -> float:
    """The milliseconds of the longest among the matmuls, the exponentials and the traffic.

    Training takes each exponential twice. It moves three times the bytes, and so does a tangent.
    """
    is_training = pass_name == "train"
    tokens = case.length * case.heads + case.kv_length * case.kv_heads
    elements = case.batch * tokens * (case.head_dim + case.value_dim)
    elements += case.bias * case.heads * case.length * case.kv_length
    moved = elements * np.dtype(case.dtype).itemsize * (3 if is_training or case.tangent else 1)
    exponentials = case.batch * case.heads * case.visible_pairs() * (1 + is_training)
    return 1e3 * max(case.flops(pass_name) / card.flops, exponentials / card.exponentials, moved / card.bytes)


def gains_over_jax_nn(record: Record) -> list[float | None]:
    """For each pass, our speed over that of its faster path."""
    each = ([gain for peer in JAX_NN if (gain := ratio(record, peer, name))] for name in PASSES)
    return [min(gains, default=None) for gains in each]


def rows(records: list[Record], device: str) -> Rows:
    peers = unique(name for record in records for name in record["results"] if name != OURS)
    header = ["shape", "microseconds", *(f"{x}'s" for x in peers), "time of best", "limit", "share of limit"]
    table, card = [[records[0]["suite"], *header, "temp MiB", "in fused kernels"]], CARDS.get(device)
    for record in records:
        ours, case = times(record, OURS), Case(**record["case"])
        limits = [limit(case, name, card) if card and name in case.passes else None for name in PASSES]
        row = [case.name, record["shape"], *(pair(times(record, x), ".0f", 1e-3) for x in (OURS, *peers))]
        row += [pair((ratio(record, BEST, name, "milliseconds") for name in PASSES), ".2f")]
        row += [pair(limits, ".0f", 1e-3), pair(map(quotient, limits, ours), ".0%")]
        row += [number(figure(record, OURS, "train", "temporary_bytes"), ".0f", unit=2**20)]
        table.append([*row, pair((_fused_share(record, name) for name in PASSES), ".0%")])
    return table


def _fused_share(record: Record, pass_name: str) -> float | None:
    """Of our time. It is zero where the call falls back to the portable backend."""
    kernels: Any = figure(record, OURS, pass_name, "kernels") or {}
    if kernels.keys() <= {"call"}:  # The wall clock tells no kernels apart.
        return None
    return sum(time for name, time in kernels.items() if name.startswith("flash_")) / sum(kernels.values())
