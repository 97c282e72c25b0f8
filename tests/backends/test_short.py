"""The kernels for up to 64 tokens, in which several heads or sequences share a tile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import harness
from tests.support.backends import hardware_only, kernels_only, quick
from tests.support.inputs import Case, documents, int32, normal, over, random_key, random_mask, slopes


@pytest.fixture(autouse=True)
def _once(backend):
    if backend.name != backend.preferred:
        pytest.skip("all families share these kernels")


@quick(hopper=["17-by-30"])
@kernels_only
@over(
    Case("2", B=5, T=2, N=3, H=32),
    Case("16", B=3, T=16, N=2, H=128, dtype=jnp.float16, is_causal=True),
    Case("17-by-30", B=3, T=17, S=30, N=2, H=72, Hv=24, return_residual=True),
    Case("3-by-64", B=2, T=3, S=64, N=6, K=2, H=16),
    Case("64-by-5", B=2, T=64, S=5, N=1, H=96),
    Case("33", B=(2, 2), T=33, N=1, H=20, local_window_size=(4, 9)),
    Case("float32-9", B=3, T=9, N=4, K=2, dtype=jnp.float32, return_residual=True),
    Case("float32-30", B=2, T=30, N=3, dtype=jnp.float32, bias=normal("1NTS"), wrt=["bias"]),
)
def test_shapes(case, backend):
    harness.check(case, backend)


@hardware_only
@over(
    Case("one-warp", B=2601, T=7, N=5, H=32, bias=normal("1NTS"), wrt=["bias"]),
    Case("two-warps", B=1501, T=21, N=3, H=40, is_causal=True),
    Case("four-warps", B=701, T=49, N=6, H=32, bias=normal("1NTS"), wrt=["bias"]),
)
def test_more_sequences_than_teams(case, backend):
    harness.check(case, backend)


def each(*values):
    return np.resize(int32(*values), 5)


@quick(hopper=["shared-bias", "cap-on-one-token"])
@kernels_only
@over(
    Case(
        "shared-bias",
        B=3,
        T=49,
        N=2,
        H=32,
        bias=normal("1NTS"),
        wrt=["bias"],
        key_value_seq_lengths=int32(49, 0, 7),
    ),
    Case("bias-of-all-heads", B=3, T=12, N=3, bias=normal("11TS", jnp.float32), wrt=["bias"]),
    Case("own-bias", B=3, T=20, N=3, bias=normal("BNTS"), mask=random_mask("B1TS"), wrt=["bias"]),
    Case(
        "lengths",
        B=5,
        T=13,
        N=3,
        is_causal=True,
        query_offset=each(0, -4, 3),
        query_seq_lengths=each(13, 5, 0, 9),
        key_value_seq_lengths=each(2, 13, 8),
        return_residual=True,
    ),
    Case(
        "slopes-sinks-cap",
        B=3,
        T=25,
        N=3,
        alibi_slopes=slopes(),
        sinks=normal("N", jnp.float32),
        logits_soft_cap=5.0,
        scale=np.float32(0.2),
        wrt=["alibi_slopes", "sinks", "scale"],
    ),
    Case(
        "scalars-on-one-token",
        B=3,
        T=1,
        logits_soft_cap=np.array(2, np.float32),
        bias=normal("1NTS"),
        return_residual=True,
        wrt=["bias"],
    ),
    Case("cap-on-one-token", B=3, T=1, logits_soft_cap=np.array(2, np.float32), return_residual=True),
    Case("dropout", B=3, T=16, N=3, dropout_rate=0.3, dropout_rng=random_key(), segment_ids=documents(3)),
    Case(
        "functions",
        B=3,
        T=11,
        N=3,
        score_mod=lambda s, b, h, i, j: s * (1 + h) + 0.1 * b * (i - j),
        mask_mod=lambda b, h, i, j: (i + j + b + h) % 3 != 0,
    ),
)
def test_features(case, backend):
    harness.check(case, backend)


@hardware_only
@pytest.mark.parametrize("length", [2, 16, 20, 49])
def test_nan_stays_in_its_sequence_and_head(length, backend):
    case = Case("nan", B=6, T=length, N=3)
    arguments, cotangents = case.draw()
    attend = harness.attention_on(backend)
    [clean] = harness.run(attend, arguments, cotangents, case.wrt)
    is_spoilt = (np.arange(6)[:, None] == 2) & (np.arange(3) == 1)
    spoil = lambda x: np.where(is_spoilt[:, None, :, None], np.nan, x).astype(x.dtype)
    [spoilt] = harness.run(
        attend, jax.tree.map(spoil, arguments), (spoil(cotangents[0]), cotangents[1]), case.wrt
    )
    for name, values in spoilt.items():
        assert np.isnan(values[2, :, 1].astype(np.float32)).all(), name
        assert (
            values.swapaxes(1, 2)[~is_spoilt].tobytes() == clean[name].swapaxes(1, 2)[~is_spoilt].tobytes()
        ), name
