"""The suite "decode": attention over a cache, in bfloat16, and the allocator of pages."""

import contextlib
import dataclasses
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks import cases
from benchmarks.benches.worker import Worker
from pallas_flash.tools.workers import WorkerError

Record = dict[str, Any]

PEERS = ("cudnn", "fa3", "flashinfer")
ALLOCATOR_CALLS = ("reserve", "free")  # These are timed on the host.
_ALLOCATOR_BENCH, _FLASHINFER_BENCH = (
    "benchmarks.benches.allocator_bench",
    "benchmarks.peers.flashinfer_bench",
)
_COMPILE_SECONDS, _NVCC_SECONDS = 120, 1200
# Calls go round this many bytes of caches, and at least two caches, so that L2 serves none of them.
_ROTATED_BYTES, _MOST_CACHES = 256 * 2**20, 16
# Which peers can run a step of an engine. Neither appends, so they get less to do where we do.
_PEERS_OF = dict.fromkeys(
    [
        ("8 guesses", "contiguous"),
        ("head size 64", "contiguous"),
        ("mixed", "decodes alone"),
        ("mixed", "with a prompt and append"),
        ("mixed", "with a chunk"),
        ("chunk at 30k", "bfloat16"),
        ("one sequence", "16 tokens"),
        ("one sequence", "twice as many"),
        ("32 guesses", "chain"),
        ("pools", "two pools"),
    ],
    ("fa3", "flashinfer"),
) | dict.fromkeys(
    [
        ("latent", "128 heads"),
        ("latent", "with 16 heads"),
        ("latent", "with 4 tokens"),
        ("chunk at 30k", "FP8"),
        ("32 guesses", "tree"),
    ],
    ("flashinfer",),
)


@dataclasses.dataclass(frozen=True)
class Entry:
    """One timed call.

    `call` is "cache", "step" (which rotates and appends too), "ragged", "ragged step" (which appends too),
    "plain", a peer, or the allocator's "reserve" or "free".
    """

    shape: str
    label: str
    lengths: tuple[int, ...]
    call: str = "cache"
    queries: int = 1
    page_size: int = 0
    dtype: str = "bfloat16"
    implementation: str = "pallas"
    batch_invariant: bool = False
    against: str = ""  # The label that it is compared with.
    heads: int = 32
    key_heads: int = 8
    head_size: int = 128
    latent: int = 0  # The channels of a latent cache's values.
    new: tuple[int, ...] = ()  # Each sequence's queries, in a ragged call.
    interleaved: bool = False
    capacity: int = 0  # Of the page table, if that is more than the longest sequence needs.
    tree: bool = False  # Whether the queries are a binary tree of guesses.
    layers: int = 1  # That the allocator serves.
    stacked: bool = False  # Whether those are one stacked cache.

    @property
    def counts(self) -> tuple[int, ...]:
        return self.new or (self.queries,) * len(self.lengths)

    @property
    def cache_bytes(self) -> int:
        pools, itemsize = 1 if self.latent else 2, 2 if self.dtype == "bfloat16" else 1
        return pools * sum(self.lengths) * self.key_heads * self.head_size * itemsize

    @property
    def rotated_caches(self) -> int:
        return min(max(_ROTATED_BYTES // self.cache_bytes, 2), _MOST_CACHES)


def shuffled_table(entry: Entry) -> np.ndarray:
    if not entry.page_size:
        return np.arange(len(entry.lengths))[:, None]
    counts = -(-np.array(entry.lengths) // entry.page_size)
    table = np.full((len(counts), max(counts.max(), entry.capacity // entry.page_size)), -1, np.int32)
    table[np.arange(table.shape[1]) < counts[:, None]] = np.random.default_rng(0).permutation(counts.sum())
    return table


def binary_tree(size: int) -> np.ndarray:
    mask = np.eye(size, dtype=bool)
    for node in range(1, size):
        mask[node] |= mask[(node - 1) // 2]
    return mask


def entries(unit: int) -> list[Entry]:
    """`unit` is 1024 tokens, or fewer for a CPU."""
    found = []
    for batch, length in ((1, 8), (1, 128), (16, 8), (64, 4)):
        base = Entry(f"{batch} x {length * unit}", "contiguous", (length * unit,) * batch, against="cudnn")
        ours = dataclasses.replace(base, against="contiguous")
        found += [
            *(dataclasses.replace(base, label=peer, call=peer, against="") for peer in PEERS[:2]),
            dataclasses.replace(base, label="dot_product_attention", call="plain"),
            base,
            dataclasses.replace(ours, label="pages of 64", page_size=64),
            dataclasses.replace(ours, label="pages of 16", page_size=16),
            dataclasses.replace(ours, label="FP8", dtype="float8_e4m3fn"),
        ]
        found += _beside(found[-3], "flashinfer")
        if batch == 16 or length == 8:
            found.append(dataclasses.replace(ours, label="with rotary and append", call="step"))
        if batch == 16:
            found.append(dataclasses.replace(ours, label="ampere", implementation="ampere"))
            found.append(dataclasses.replace(ours, label="batch invariant", batch_invariant=True))
    ragged = Entry(
        f"{64 * unit} + 63 x {unit}", "ragged", (64 * unit, *[unit] * 63), page_size=64, against="even"
    )
    prefill = Entry(f"prefill 2 x {8 * unit}", "plain", (8 * unit,) * 2, call="plain", queries=8 * unit)
    paged = dataclasses.replace(prefill, call="cache", against="plain")
    return [
        *found,
        dataclasses.replace(ragged, label="even", lengths=(127 * unit // 64,) * 64, against=""),
        ragged,
        prefill,
        *(dataclasses.replace(paged, label=f"pages of {size}", page_size=size) for size in (64, 16)),
    ]


def _compared(first: Entry, **others: dict[str, Any]) -> list[Entry]:
    """`first`, and variants of it by their labels, in which an underscore stands for a space."""
    labelled = ({"label": label.replace("_", " "), "against": first.label} | x for label, x in others.items())
    return [first, *(dataclasses.replace(first, **changes) for changes in labelled)]


def _beside(ours: Entry, *peers: str) -> list[Entry]:
    """The same step from each peer. FlashAttention-3 packs no tokens over pages, so it then gets none."""

    def entry(peer: str) -> Entry:
        theirs = dataclasses.replace(ours, label=f"{peer}, {ours.label}", call=peer, against=ours.label)
        if peer == "fa3" and ours.new:
            is_even = len(set(ours.new)) == 1
            return dataclasses.replace(
                theirs, **{"new": (), "queries": ours.new[0]} if is_even else {"page_size": 0}
            )
        return dataclasses.replace(theirs, page_size=ours.page_size or 64) if peer == "flashinfer" else theirs

    return list(map(entry, peers))


def serving_entries(unit: int) -> list[Entry]:
    """The steps of an engine. `unit` is 1024 tokens, or fewer for a CPU, whose batches shrink too."""

    def batch(count: int, length: int) -> tuple[int, ...]:
        return (length * unit,) * (count if unit == 1024 else min(count, 2))

    def mixed(prompt: int, length: int, **more: Any) -> dict[str, Any]:
        return {"lengths": (*decodes.lengths, length), "new": (*decodes.new, prompt), **more}

    paged, ragged = {"page_size": min(64, unit)}, {"call": "ragged", "page_size": min(64, unit)}
    guesses = Entry("8 guesses", "contiguous", batch(16, 8), queries=8)
    narrow = Entry("head size 64", "contiguous", batch(32, 8), heads=64, head_size=64)
    latent = Entry(
        "latent", "128 heads", batch(64, 4), heads=128, key_heads=1, head_size=576, latent=512, **paged
    )
    decodes = Entry("mixed", "decodes alone", batch(128, 2), new=(1,) * len(batch(128, 2)), **ragged)
    chunk = Entry("chunk at 30k", "bfloat16", batch(1, 32), queries=2 * unit, **paged)
    few = Entry("one sequence", "16 tokens", batch(1, 32), queries=16, **paged)
    chain = Entry("32 guesses", "chain", batch(32, 4), queries=32, capacity=128 * unit, **paged)
    pools = Entry("pools", "two pools", batch(32, 4), new=(1,) * len(batch(32, 4)), **ragged)
    wide_heads = {"heads": 16, "key_heads": 2, "head_size": 512, **paged}
    wide = Entry("head size 512", "decode", batch(16, 8), **wide_heads)
    wide_chunk = Entry("head size 512, chunk at 14k", "pages", batch(1, 16), queries=2 * unit, **wide_heads)
    allocator = Entry(
        "allocator", "reserve", batch(256, 2), "reserve", page_size=16, capacity=32 * unit, layers=32
    )
    on_ampere = {"implementation": "ampere", "against": "ampere contiguous"}
    ours = [
        *_compared(guesses, dot_product_attention={"call": "plain"}),
        *_compared(narrow, cudnn={"call": "cudnn"}),
        *_compared(
            latent, with_16_heads={"heads": 16}, FP8={"dtype": "float8_e4m3fn"}, with_4_tokens={"queries": 4}
        ),
        *_compared(
            decodes,
            cached_decodes_alone={"call": "cache", "new": ()},
            cached_prompt_alone={"call": "cache", "new": (), "lengths": batch(1, 2), "queries": 2 * unit},
            with_a_prompt_and_append=mixed(2 * unit, 2 * unit, call="ragged step"),
            with_a_chunk=mixed(unit // 2, 2 * unit),
        ),
        *_compared(
            chunk,
            FP8={"dtype": "float8_e4m3fn"},
            ragged={"call": "ragged", "new": (2 * unit,)},
            ragged_FP8={"call": "ragged", "new": (2 * unit,), "dtype": "float8_e4m3fn", "against": "ragged"},
            ampere_contiguous=on_ampere | {"page_size": 0, "against": ""},
            ampere_pages=on_ampere,
        ),
        *_compared(wide, FP8={"dtype": "float8_e4m3fn"}, ampere={"implementation": "ampere"}),
        *_compared(wide_chunk, contiguous={"page_size": 0}, ragged={"call": "ragged", "new": (2 * unit,)}),
        *_compared(few, twice_as_many={"queries": 32}),
        *_compared(chain, tree={"tree": True}),
        *_compared(pools, interleaved={"interleaved": True}, cached={"call": "cache", "new": ()}),
        *_compared(
            allocator,
            free={"call": "free"},
            reserve_stacked={"stacked": True},
            free_stacked={"call": "free", "stacked": True},
        ),
    ]
    return [x for one in ours for x in (one, *_beside(one, *_PEERS_OF.get((one.shape, one.label), ())))]


def select(device: str, peers: list[str]) -> list[Entry]:
    if device == "gpu":
        found = entries(1024) + serving_entries(1024)
    else:
        few = [entry for entry in entries(16) if len(entry.lengths) == 16] + serving_entries(16)
        found = [dataclasses.replace(e, implementation="xla") for e in few if e.implementation == "pallas"]
    return [entry for entry in found if entry.call not in PEERS or entry.call in peers]


def run(
    chosen: list[Entry],
    device: str,
    jobs: int,
    repeats: int,
    timeout: float,
    module: str = "benchmarks.benches.decode_bench",
) -> tuple[list[Record], dict[str, str]]:
    """Compiles side by side and times one at a time. Returns a record for each entry, and the environment."""
    on_host = [entry for entry in chosen if entry.call in ALLOCATOR_CALLS]
    if on_host and (on_device := [entry for entry in chosen if entry not in on_host]):
        found, environment = run(on_device, device, jobs, repeats, timeout, module)
        return found + run(on_host, device, 1, repeats, timeout, _ALLOCATOR_BENCH)[0], environment
    records: dict[Entry, Record] = {
        e: {**dataclasses.asdict(e), "status": "ok", "reason": ""} for e in chosen
    }
    in_jax = [entry for entry in chosen if entry.call != "flashinfer"]
    shares = [(module, in_jax[n::jobs]) for n in range(jobs)]
    shares.append((_FLASHINFER_BENCH, [entry for entry in chosen if entry not in in_jax]))
    workers = {Worker(bench, cases.Case(), device): own for bench, own in shares if own}
    environment: dict[str, str] = {}

    def call(worker: Worker, method: str, entry: Entry, *arguments: Any, timeout: float) -> None:
        if records[entry]["status"] == "ok":
            try:
                records[entry] |= worker.call(method, entry, *arguments, timeout=timeout)
            except WorkerError as error:
                records[entry] |= {"status": error.status, "reason": error.reason}

    def prepare(worker: Worker) -> None:
        for entry in workers[worker]:
            call(worker, "compile", entry, timeout=_COMPILE_SECONDS if entry in in_jax else _NVCC_SECONDS)
        with contextlib.suppress(WorkerError):  # Its entries say what became of it.
            environment.update(worker.call("environment", timeout=timeout))

    try:
        with ThreadPoolExecutor(len(workers)) as threads:
            list(threads.map(prepare, workers))
        for entry in chosen:
            worker = next(worker for worker, own in workers.items() if entry in own)
            call(worker, "measure", entry, repeats, timeout=timeout)
    finally:
        for worker in workers:
            worker.stop()
    return [_concluded(entry, records[entry]) for entry in chosen], environment


def rows(records: list[Record]) -> list[list[str]]:
    times = {(r["shape"], r["label"]): r["microseconds"] for r in records if r["status"] == "ok"}
    table = [["decode", "", "microseconds", "GB/s", "speed"]]
    for record in records:
        row = [record["shape"], record["label"]]
        if record["status"] != "ok":
            table.append([*row, record["status"], "", record["reason"][:120]])
            continue
        time, other = record["microseconds"], times.get((record["shape"], record["against"]))
        streams = max(record.get("new") or [record["queries"]]) == 1 and record["call"] not in ALLOCATOR_CALLS
        bandwidth = f"{record['cache_bytes'] / time / 1e3:.0f}" if streams else ""
        table.append(
            [*row, f"{time:.1f}", bandwidth, f"{other / time:.3f} of {record['against']}" if other else ""]
        )
    return table


def _concluded(entry: Entry, record: Record) -> Record:
    if record["status"] != "ok":
        return record
    error, timings = record["error"], record.pop("timings")
    if not error <= cases.TOLERANCES["bfloat16"]:
        record |= {"status": "wrong", "reason": f"relative error of {error:.2g}"}
    return record | {
        "error": error if math.isfinite(error) else None,
        "cache_bytes": entry.cache_bytes,
        "microseconds": 1e3 * statistics.median(sum(timing.values()) for timing in timings),
        "kernels": {name: 1e3 * statistics.median(t.get(name, 0.0) for t in timings) for name in timings[0]},
    }
