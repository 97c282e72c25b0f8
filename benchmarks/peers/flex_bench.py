"""PyTorch's FlexAttention."""

import functools
from collections.abc import Callable

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.cases import Case
from benchmarks.peers.torch_bench import DEVICE, TorchBench, make_inputs


class Bench(TorchBench):
    def __init__(self, case: Case) -> None:
        if lacking := case.features - {"alibi_functions", "documents", "pattern", "block_mask"}:
            raise NotImplementedError(f"not set up for {', '.join(sorted(lacking))}")
        self._score_mod, self._mask_mod = _user_functions(case)
        sizes = None, case.heads if case.pattern == "blocks" else None, case.length, case.kv_length
        # The option leaves the sorting of blocks to PyTorch's own kernel. Triton's takes minutes to compile.
        options = {"triton.persistent_reductions": False}
        build = torch.compile(create_block_mask, dynamic=False, options=options)
        block = 64 if case.pattern == "tiles" else 128
        self._build = functools.partial(build, self._mask_mod, *sizes, device=DEVICE, BLOCK_SIZE=block)
        # The default tiles are for large blocks that are mostly visible, and cannot take blocks of 64.
        mode = "max-autotune-no-cudagraphs" if case.pattern in ("image", "tiles") else None
        attend = functools.partial(
            torch.compile(flex_attention, dynamic=False, mode=mode),
            score_mod=self._score_mod,
            enable_gqa=case.heads != case.kv_heads,
        )
        super().__init__(case, attend, make_inputs(case))

    @functools.cached_property
    def _built(self) -> object:
        return self._build()

    def function_of(self, contender: str) -> Callable[..., torch.Tensor]:
        blocks = self._build if contender == "flex-mask" else lambda: self._built
        return lambda *inputs: self._attend(*inputs, block_mask=blocks())

    def environment(self) -> dict[str, str]:
        return {"flex clock": "CUDA events"}

    def adjust(self, scores: torch.Tensor, *position: torch.Tensor | int) -> torch.Tensor:
        if self._score_mod:
            scores = self._score_mod(scores, *position)
        return scores.masked_fill(~self._mask_mod(*position), -torch.inf)


def _user_functions(case: Case) -> tuple[Callable[..., torch.Tensor] | None, Callable[..., torch.Tensor]]:
    slopes = torch.as_tensor(case.slopes(), device=DEVICE)
    ids = torch.as_tensor(case.segment_ids(), device=DEVICE)
    alibi = (lambda score, b, h, i, j: score + slopes[h] * (j - i)) if case.alibi_functions else None
    if case.pattern:
        pattern = case.mask()
        table = None if pattern.table() is None else torch.as_tensor(pattern.table(), device=DEVICE)
        return alibi, lambda b, h, i, j: pattern.visible(table, h, i, j)
    if not case.documents:
        return alibi, lambda b, h, i, j: j <= i
    if case.causal:
        return alibi, lambda b, h, i, j: (j <= i) & (ids[i] == ids[j])
    return alibi, lambda b, h, i, j: ids[i] == ids[j]
