"""Checks and times a peer from PyTorch, in a worker process that never loads JAX."""

import functools
import time
from collections.abc import Callable

import torch
from torch.utils.checkpoint import checkpoint

from benchmarks.cases import Case

Tensors = dict[str, torch.Tensor]

DEVICE = "cuda"
_ROWS = 2048  # Of the reference at a time, so that it fits in memory at any length.
_TRAINED = ("query", "key", "value")


class TorchBench:
    """The interface of `jax_bench.Bench`. Tensors have PyTorch's axes, [B, N, T, H]."""

    def __init__(self, case: Case, attend: Callable[..., torch.Tensor], inputs: Tensors) -> None:
        self._case, self._attend, self._inputs = case, attend, inputs

    def function_of(self, contender: str) -> Callable[..., torch.Tensor]:
        return self._attend

    def adjust(self, scores: torch.Tensor, *position: torch.Tensor | int) -> torch.Tensor:
        """The reference's scores at `(b, h, i, j)`, after the case's masks and features."""
        raise NotImplementedError

    def lower(self, contender: str, pass_name: str) -> None:
        """PyTorch compiles by running, so it can do nothing without the device."""

    def compile(self, contender: str, pass_name: str) -> dict[str, float]:
        start = time.perf_counter()
        _run(self.function_of(contender), self._inputs, pass_name)
        self.ping()
        return {"compile_seconds": time.perf_counter() - start}

    def check(self, contender: str, pass_name: str) -> dict[str, dict[str, float]]:
        results = self._sample(_run(self.function_of(contender), self._inputs, pass_name))
        expected = _run(self._dense_attention, self._sample(self._inputs), pass_name)
        errors = {name: float((results[name] - want).norm() / want.norm()) for name, want in expected.items()}
        return {"errors": errors}

    def time(self, contender: str, pass_name: str, calls: int) -> list[dict[str, float]]:
        """Nothing waits between calls, so the warm-up call hides the host's work for those after it."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(calls + 1)]
        for event in events:
            _run(self.function_of(contender), self._inputs, pass_name)
            event.record()
        self.ping()
        return [{"call": events[call].elapsed_time(events[call + 1])} for call in range(calls)]

    def ping(self) -> None:
        torch.cuda.synchronize()

    def _sample(self, tensors: Tensors) -> Tensors:
        """The first sequence, and the query heads of the first key head, in float32."""
        group = self._case.heads // self._case.kv_heads
        return {
            name: x[:1, : 1 if name in ("key", "value") else group].float() for name, x in tensors.items()
        }

    def _dense_attention(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        def attend(start: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            scores = query @ key.mT * query.shape[-1] ** -0.5
            h, i, j = (torch.arange(size, device=DEVICE) for size in scores.shape[1:])
            return self.adjust(scores, 0, h[:, None, None], start + i[:, None], j).softmax(-1) @ value

        again = functools.partial(checkpoint, attend, use_reentrant=False)
        starts = range(0, query.shape[2], _ROWS)
        return torch.cat([again(n, query[:, :, n : n + _ROWS], key, value) for n in starts], dim=2)


def make_inputs(case: Case) -> Tensors:
    torch.manual_seed(0)
    shapes = {
        "query": (case.batch, case.heads, case.length, case.head_dim),
        "key": (case.batch, case.kv_heads, case.kv_length, case.head_dim),
        "value": (case.batch, case.kv_heads, case.kv_length, case.value_dim),
        "d_out": (case.batch, case.heads, case.length, case.value_dim),
    }
    dtype = getattr(torch, case.dtype)
    return {name: torch.randn(shape, dtype=dtype, device=DEVICE) for name, shape in shapes.items()}


def _run(attend: Callable[..., torch.Tensor], inputs: Tensors, pass_name: str) -> Tensors:
    if pass_name == "forward":
        with torch.no_grad():
            return {"out": attend(*(inputs[name] for name in _TRAINED))}
    trained = [inputs[name].detach().requires_grad_() for name in _TRAINED]
    out = attend(*trained)
    gradients = torch.autograd.grad(out, trained, inputs["d_out"])
    return {"out": out.detach(), **dict(zip(_TRAINED, gradients, strict=True))}
