"""FlashInfer on the entries of the suite "decode". Lives in a worker process.

Its `plan` runs on the host before the clock starts. Of its two families of kernels, the faster counts.
"""

import collections
import itertools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import flashinfer
import torch

from benchmarks.cases import Case
from benchmarks.suites.decode import Entry, binary_tree, shuffled_table

_WORKSPACE_BYTES = 256 * 2**20


class _Inputs(NamedTuple):
    query: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor


type _Attend = Callable[[_Inputs], torch.Tensor]


class Bench:
    def __init__(self, case: Case) -> None:
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
        self._planned: dict[Entry, dict[str, _Attend]] = {}

    def environment(self) -> dict[str, str]:
        return {"flashinfer-python": flashinfer.__version__}

    def compile(self, entry: Entry) -> dict[str, Any]:
        """The first plan of a kind runs nvcc, for minutes."""
        plan = self._plan_latent if entry.latent else self._plan
        self._planned[entry] = {family: plan(entry, family) for family in _families(entry)}
        return {}

    def measure(self, entry: Entry, repeats: int) -> dict[str, Any]:
        inputs = [_draw(entry) for _ in range(entry.rotated_caches)]
        expected, results = _last_row(entry, inputs[0]), []
        for family, attend in self._planned.pop(entry).items():
            error = float((attend(inputs[0])[-1, -1] - expected).norm() / expected.norm())
            results.append({"family": family, "error": error, "timings": _time(attend, inputs, repeats)})
        del inputs
        torch.cuda.empty_cache()
        return min(results, key=lambda result: statistics.median(sum(t.values()) for t in result["timings"]))

    def _plan(self, entry: Entry, family: str) -> _Attend:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, "NHD", backend=family)
        in_last_page = _integers([(length - 1) % entry.page_size + 1 for length in entry.lengths])
        wrapper.plan(
            *_layout(entry),
            in_last_page,
            entry.heads,
            entry.key_heads,
            entry.head_size,
            entry.page_size,
            custom_mask=torch.cat([_visible(entry, n).ravel() for n in entry.lengths])
            if entry.tree
            else None,
            causal=max(entry.counts) > 1,
            q_data_type=torch.bfloat16,
            kv_data_type=getattr(torch, entry.dtype),
        )
        return lambda x: wrapper.run(x.query, (x.keys, x.values))

    def _plan_latent(self, entry: Entry, family: str) -> _Attend:
        wrapper = flashinfer.BatchMLAPagedAttentionWrapper(self._workspace, backend=family)
        sizes = entry.latent, entry.head_size - entry.latent
        shape = _integers(entry.lengths), entry.heads, *sizes, entry.page_size
        wrapper.plan(*_layout(entry), *shape, entry.queries > 1, entry.head_size**-0.5, *[torch.bfloat16] * 2)
        return lambda x: wrapper.run(*x.query.split(sizes, -1), *x.keys[:, :, 0].split(sizes, -1))


def _families(entry: Entry) -> list[str]:
    """FlashInfer gives single tokens, FP8 under 16-bit queries and masks of the user's own to "fa2"."""
    if entry.latent:
        return ["fa3"]
    return ["fa2"] if max(entry.counts) == 1 or entry.dtype != "bfloat16" or entry.tree else ["fa2", "fa3"]


def _integers(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def _layout(entry: Entry) -> list[torch.Tensor]:
    """Where each sequence's queries start, where its pages do, and the pages."""
    table = shuffled_table(entry)
    starts = ([0, *itertools.accumulate(x)] for x in (entry.counts, (table >= 0).sum(1).tolist()))
    return [*map(_integers, starts), _integers(table[table >= 0])]


def _visible(entry: Entry, length: int) -> torch.Tensor:
    """Which keys each guess of a tree sees."""
    visible = torch.ones(entry.queries, length, dtype=torch.bool, device="cuda")
    visible[:, -entry.queries :] = torch.tensor(binary_tree(entry.queries))
    return visible


def _draw(entry: Entry) -> _Inputs:
    def noise(*shape: int) -> torch.Tensor:
        return torch.empty(*shape, entry.head_size, dtype=torch.bfloat16, device="cuda").uniform_(-2, 2)

    pool, dtype = (
        (shuffled_table(entry).max() + 1, entry.page_size, entry.key_heads),
        getattr(torch, entry.dtype),
    )
    keys = noise(*pool).to(dtype)
    return _Inputs(
        noise(sum(entry.counts), entry.heads), keys, keys if entry.latent else noise(*pool).to(dtype)
    )


def _last_row(entry: Entry, inputs: _Inputs) -> torch.Tensor:
    """The right output at the last head of the last token."""
    pages, length = shuffled_table(entry)[-1], entry.lengths[-1]
    own = torch.tensor(pages[pages >= 0], device="cuda")
    keys, values = (pool[:, :, -1].float()[own].flatten(0, 1)[:length] for pool in inputs[1:])
    scores = (keys * inputs.query[-1, -1].float()).sum(1) * entry.head_size**-0.5
    if entry.tree:
        scores = scores.masked_fill(~_visible(entry, length)[-1], -torch.inf)
    return (scores.softmax(0)[:, None] * values).sum(0)[: entry.latent or None]


def _time(attend: _Attend, inputs: list[_Inputs], repeats: int) -> list[dict[str, float]]:
    """The milliseconds of each kernel in each call, by CUPTI. One more call comes first, to warm up."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for one in itertools.islice(itertools.cycle(inputs), 1, repeats + 2):
            attend(one)
        torch.cuda.synchronize()
    times = collections.defaultdict(list)
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name.partition("<")[0]].append(event.time_range.elapsed_us() / 1e3)
    if not times or any(len(each) != repeats + 1 for each in times.values()):
        raise RuntimeError(f"CUPTI did not record each kernel once a call: {list(map(len, times.values()))}")
    return [{name: each[call] for name, each in times.items()} for call in range(1, repeats + 1)]
