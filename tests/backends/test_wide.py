"""Heads above 256, and the backward pass that hands dS on through a workspace."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from pallas_flash.backends.gpu.common.passes import backward_pass, split_keys
from pallas_flash.backends.gpu.common.two_pass import chunks
from pallas_flash.backends.gpu.hopper.wide import configs
from tests.sharding.test_sharding import tilt
from tests.support import harness
from tests.support.backends import hardware_only, kernels_only, quick
from tests.support.inputs import Case, blocky_mask, documents, int32, normal, over, random_key

_LENGTHS = {"query_seq_lengths": int32(200, 70), "key_value_seq_lengths": int32(130, 0)}
_DROPOUT = {"dropout_rate": 0.2, "dropout_rng": random_key()}


def only_on_hopper(backend):
    if backend.name != "hopper":
        pytest.skip("takes such heads in one pass")


@quick(hopper=["causal"], ampere=["narrow-keys"])
@kernels_only
@over(
    Case("causal", T=140, N=2, K=1, H=320, is_causal=True),
    Case("narrow-keys", T=70, S=130, N=1, H=40, Hv=264),
    Case("lengths", B=2, T=200, N=1, H=512, sinks=normal("N", jnp.float32), return_residual=True, **_LENGTHS),
    Case(
        "narrow-values", T=400, N=1, H=392, Hv=24, local_window_size=(70, 10), logits_soft_cap=5.0, **_DROPOUT
    ),
    Case("float32", T=300, N=2, K=1, H=500, Hv=512, dtype=jnp.float32, segment_ids=documents(3)),
    Case("bias", B=2, T=136, N=1, H=448, dtype=jnp.float16, bias=normal("11TS"), wrt=["bias"]),
    Case(
        "recipes",
        T=200,
        N=1,
        H=288,
        local_window_size=(np.array(50, np.int32), np.array(0, np.int32)),
        score_mod=Partial(tilt, normal("N", jnp.float32)),
        precise_backward=True,
        wrt=["score_mod"],
    ),
)
def test_heads_above_256(case, backend):
    harness.check(case, backend)


@quick(hopper=["256", "192-128"])
@kernels_only
@over(
    Case("256", T=140, N=2, K=1, H=256, is_causal=True, deterministic_backward=True),
    Case("192-128", T=70, S=140, N=1, H=192, Hv=128),
    Case("lengths", B=2, T=200, N=1, H=200, Hv=104, is_causal=True, query_offset=int32(-70, 3), **_LENGTHS),
    Case("float32-mask", T=300, H=160, dtype=jnp.float32, mask=blocky_mask("1NTS"), **_DROPOUT),
)
def test_two_passes_up_to_256(case, backend):
    only_on_hopper(backend)
    harness.check(case, backend)


@quick(hopper=["keys-of-documents"])
@kernels_only
@pytest.mark.parametrize(
    ("case", "tiles"),
    [
        pytest.param(case, tiles, id=case.name)
        for case, tiles in [
            (Case("heads", B=3, T=130, N=2, K=1, H=256, is_causal=True), 12),
            (Case("keys-of-documents", T=150, N=2, K=1, H=136, Hv=256, segment_ids=documents(2)), 2),
            (Case("wide-heads", B=3, T=130, N=1, H=264, dtype=jnp.float32), 4),
            (Case("wide-keys", T=600, N=2, K=1, H=320, local_window_size=(100, 0)), 2),
        ]
    ],
)
def test_chunks(case, tiles, backend, monkeypatch):
    """With room for so many tiles of keys, which leaves chunks of two sizes."""
    if case.H <= 256:
        only_on_hopper(backend)
    monkeypatch.setattr(chunks.Division, "capacity", tiles)
    monkeypatch.setattr(configs, "_is_worth", lambda *_: True)
    harness.check(case, backend)


@quick()
@kernels_only
@over(Case("wide", B=2, T=390, S=400, N=1, H=272, key_value_seq_lengths=int32(400, 5), return_residual=True))
def test_walks_in_parts(case, backend, monkeypatch):
    for module in (split_keys, backward_pass):
        monkeypatch.setattr(module, "count_parts", lambda *_: 3)
    harness.check(case, backend)


@hardware_only
@over(
    Case("256", B=5, T=600, N=8, K=4, H=256, is_causal=True),
    Case("192-128", B=8, T=600, N=8, H=192, Hv=128, is_causal=True),
    Case("512", B=4, T=600, N=8, K=2, H=512, is_causal=True),
)
def test_more_jobs_than_multiprocessors(case, backend):
    if case.H <= 256:
        only_on_hopper(backend)
    harness.check(case, backend)
