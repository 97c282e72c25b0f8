"""Seeded random shapes and combinations of features.

Set PALLAS_FLASH_TEST_SEEDS to a larger count for a longer search, on every backend that needs no interpreter.
"""

import os
import random

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from tests.core import test_block_mask
from tests.core.test_captures import squashed, t5
from tests.support import harness
from tests.support.backends import Place, also_interpreted, ampere_on_hopper, quick, runs_on
from tests.support.inputs import (
    Case,
    blocky_mask,
    documents,
    int32,
    normal,
    over,
    random_key,
    random_mask,
    slopes,
)

SEEDS = int(os.environ.get("PALLAS_FLASH_TEST_SEEDS", "24"))
# On the portable backend. See "Precise gradients" in docs/accuracy.md.
KNOWN = {"seed-22": "two keys: delta's rounding gives dK 1.02 times the allowed error"}


def random_shape(rng, max_length, max_rows):
    near_a_tile_edge = lambda: min(max_length, 64 * rng.randint(1, 8) + rng.randint(-1, 1))
    length = lambda: rng.choice(
        [rng.randint(2, 20), near_a_tile_edge(), *rng.sample(range(2, max_length), 2)]
    )
    head_size = lambda: rng.choice([64, 128, 8 * rng.randint(1, 32), rng.randint(1, 256)])
    while True:
        B, K, group = rng.randint(1, 3), rng.randint(1, 3), rng.choice([1, 1, 2, 3])
        T, H = length(), head_size()
        if B * K * group * max(T, 128) <= max_rows:
            S, Hv = rng.choice([T, length()]), rng.choice([H, H, head_size()])
            return {"B": B, "T": T, "S": S, "N": K * group, "K": K, "H": H, "Hv": Hv}


def random_features(rng, B, T, S):
    per_sequence = lambda low, high: int32(*(rng.randint(low, high) for _ in range(B)))
    side = lambda: rng.choice([None, rng.randint(1, 40), rng.randint(1, S)])
    broadcast = lambda axes: "".join(rng.choice([axis, axis, "1"]) for axis in axes)
    period = rng.randint(2, 200)
    score_mods = [
        lambda s, b, h, i, j: s * 0.75 + jnp.where((i + j + h) % period < 2, 1.0, 0.0),
        lambda s, b, h, i, j: s + jnp.where(j % period <= i, 0, -3) + (j > i) * jnp.clip(i - j, -2),
        lambda s, b, h, i, j: 4 * jnp.tanh(s / (1 + h)) - jnp.log1p(jnp.abs(i - j) * 1.0),
    ]
    mask_mods = [
        lambda b, h, i, j: (i // period + j // period + b) % 3 != 1,
        lambda b, h, i, j: jnp.where(j < 4, 0, i - j + period) >= 0,
        lambda b, h, i, j: jnp.floor(jnp.abs(i - j) / 4 + 0.5 * h) % 3 != 1,
    ]
    features = [
        {"is_causal": True},
        {"local_window_size": (side(), side())},
        {"query_offset": rng.choice([S - T, per_sequence(-T // 2, S)])},
        {"query_seq_lengths": per_sequence(1, T)},
        {"key_value_seq_lengths": per_sequence(0, S)},
        {"segment_ids": (documents(3), documents(3, "S"))},
        {"mask": rng.choice([random_mask, blocky_mask])(broadcast("BNTS"))},
        {"bias": normal(broadcast("BNT") + "S", rng.choice([None, jnp.float32]))},
        {"scale": rng.choice([float, np.float32, np.asarray])(np.float32(rng.uniform(-0.2, 0.2)))},
        {"logits_soft_cap": rng.uniform(1, 30)},
        {"alibi_slopes": slopes(rng.choice(["N", "BN"]))},
        {"sinks": normal("N", jnp.float32, mean=2.0)},
        {"dropout_rate": rng.uniform(0.05, 0.6), "dropout_rng": random_key(rng.randrange(1000))},
        {"score_mod": rng.choice(score_mods)},
        {"mask_mod": rng.choice(mask_mods)},
        {"deterministic_backward": True},
    ]
    return {
        name: value for feature in rng.sample(features, rng.randint(2, 6)) for name, value in feature.items()
    }


def random_case(seed, marks, max_length=600, max_rows=4096, decodes=0.25):
    rng = random.Random(seed)
    shape = random_shape(rng, max_length, max_rows)
    if rng.random() < decodes:  # For the decode kernel.
        shape |= {"T": rng.randint(2, 8), "S": max(shape["S"], 140)}
    options = random_features(rng, shape["B"], shape["T"], shape["S"])
    return Case(
        f"seed-{seed}",
        **shape,
        **options,
        dtype=rng.choice([jnp.bfloat16, jnp.bfloat16, jnp.float16, jnp.float32]),
        # The residual keeps the exact gradients away from zero where every row sees a single key.
        return_residual=True,
        # The rule compares largest errors. For a lone head's sink those are one number each, and so luck.
        wrt=[name for name in ("bias", "sinks")[: 1 + (shape["N"] > 1)] if name in options],
        marks=marks,
    )


@quick(xla=["seed-0", "seed-1"], hopper=["seed-small-0"], ampere=["seed-small-0"])
@over(
    *(random_case(seed, ()) for seed in range(SEEDS)),
    *(random_case(f"short-{seed}", (), max_length=64, decodes=0) for seed in range(SEEDS // 3)),
    *(
        random_case(f"small-{seed}", runs_on(Place.INTERPRETER), max_length=260, max_rows=384)
        for seed in range(2)
    ),
)
def test_random_case(case, backend, request):
    if case.name in KNOWN and not backend.is_fused:
        request.applymarker(pytest.mark.xfail(reason=KNOWN[case.name]))
    print(case)
    harness.check(case, backend)


def random_sparse_case(seed):
    """A `BlockMask`, with a trained table or a traced window and cap, and other features."""
    rng = random.Random(f"sparse-{seed}")
    T, S, N = rng.randint(20, 260), rng.randint(70, 260), rng.choice([1, 2])
    traced = lambda value: np.array(value, np.float32 if isinstance(value, float) else np.int32)
    options = random_features(rng, 1, T, S) | rng.choice(
        [
            {"score_mod": Partial(t5, normal((16, N), jnp.float32)), "wrt": ["score_mod"]},
            {"score_mod": Partial(squashed, normal("NS", jnp.float32, deviation=0.3)), "wrt": ["score_mod"]},
            {"local_window_size": traced(rng.randint(20, S)), "logits_soft_cap": traced(rng.uniform(1, 30))},
        ]
    )
    options |= {"precise_backward": rng.random() < 0.5, "return_residual": True}
    size, H = (
        (rng.choice([50, 64, 256]), rng.choice([16, 64, 70])),
        rng.choice([64, 128, 8 * rng.randint(1, 64)]),
    )
    return test_block_mask.sparse(
        f"seed-{seed}", size, rng.randint(1, 4), (1, N), T=T, S=S, N=N, K=1, H=H, **options
    )


@ampere_on_hopper("seed-0")
@quick(xla=["seed-0"])
@also_interpreted
@pytest.mark.parametrize(
    ("case", "indices", "size"), [random_sparse_case(seed) for seed in range(SEEDS // 4)]
)
def test_random_sparse_case(case, indices, size, backend):
    print(case)
    test_block_mask.check(case, indices, size, backend)
