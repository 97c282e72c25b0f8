"""`dot_product_attention` with few queries, whose forward pass fused backends give to the decode kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_flash
from tests.support import caches, harness, reference
from tests.support.backends import Place, hardware_only, kernels_only, quick, runs_on
from tests.support.inputs import Case, int32, normal, over, random_key, random_mask

RAGGED = {"query_seq_lengths": int32(3, 2), "key_value_seq_lengths": int32(333, 140)}
EVERYTHING = Case(
    "everything",
    B=2,
    T=3,
    S=333,
    N=6,
    K=1,
    H=36,
    bias=normal("BNTS"),
    mask=random_mask("TS"),
    sinks=normal("N"),
    dropout_rate=0.25,
    dropout_rng=random_key(),
    return_residual=True,
    **RAGGED,
)
# Each sequence goes to one block for each key head, and nothing is left to merge.
WHOLE = Case("whole", B=32, T=1, S=150, N=24, K=8, H=24, sinks=normal("N"), return_residual=True)


@hardware_only
@over(
    EVERYTHING,
    Case("float32", B=2, T=3, S=333, N=4, K=2, dtype=jnp.float32, is_causal=True, query_offset=137, **RAGGED),
    Case(
        "many-rows",
        B=2,
        T=7,
        S=1333,
        N=7,
        K=1,
        H=36,
        is_causal=True,
        query_offset=130,
        sinks=normal("N"),
        return_residual=True,
        **RAGGED,
    ),
    WHOLE,
    Case("whole-float32", B=32, T=1, S=150, N=8, H=40, dtype=jnp.float32, return_residual=True),
    Case("head-512", B=2, T=3, S=1333, N=4, K=2, H=512, is_causal=True, query_offset=130, **RAGGED),
    Case("one-query", T=1, S=5000, N=7, K=1, H=128, dtype=jnp.float16, return_residual=True),
)
def test_few_queries(case, backend):
    if case.H <= 256:
        caches.skip_unless_preferred(backend)
    harness.check(case, backend)


@runs_on(Place.INTERPRETER)
@pytest.mark.slow
def test_few_queries_interpreted(backend):
    caches.skip_unless_preferred(backend)
    harness.check(EVERYTHING, backend)


@quick("hopper")
@runs_on(Place.INTERPRETER)
def test_whole_sequences_are_merged_only_if_their_lengths_may_differ(backend):
    caches.skip_unless_preferred(backend)
    shape = {"B": 2, "T": 1, "S": 150, "N": 6, "K": 2, "H": 24, "sinks": normal("N")}
    for lengths in ({}, {"key_value_seq_lengths": int32(150, 9)}):
        arguments, _ = Case("", **shape, **lengths).draw()
        attend = jax.jit(harness.attention_on(backend, return_residual=True))
        assert ("flash_decode_merge" in str(jax.make_jaxpr(attend)(**arguments))) == bool(lengths)
        for actual, exact in zip(attend(**arguments), reference.attention(**arguments), strict=True):
            np.testing.assert_allclose(np.float32(actual), exact, atol=2**-7)


@quick()
@kernels_only
def test_the_largest_logit_of_a_split_tile(backend):
    """Scores grow slowly along a walk, so that a lazy maximum stays behind in each part."""
    caches.skip_unless_preferred(backend)
    query = np.ones((1, 3, 8, 16), jnp.bfloat16)
    key = np.broadcast_to(np.linspace(1, 0, 1024)[:, None, None], (1, 1024, 1, 16)).astype(jnp.bfloat16)
    _, largest = jax.jit(harness.attention_on(backend, return_max_logit=True))(query, key, key)
    np.testing.assert_allclose(largest, 4, atol=2e-5)


@quick(hopper=["1-4096-None-True"], ampere=["1-4096-None-True"])
@kernels_only
@pytest.mark.parametrize(
    ("queries", "keys", "config", "decodes"),
    [
        (1, 4096, None, True),
        (4, 300, None, True),
        (64, 4096, None, False),
        (1, 64, None, False),
        (1, 4096, pallas_flash.Config(block_kv=64), False),
    ],
)
def test_explain_names_the_kernel_that_runs(queries, keys, config, decodes, backend):
    query, key = (jax.ShapeDtypeStruct((1, length, 2, 64), jnp.bfloat16) for length in (queries, keys))
    assert (
        pallas_flash.explain(query, key, key, implementation=backend.name, config=config).decodes == decodes
    )
    program = jax.make_jaxpr(harness.attention_on(backend, config=config))(query, key, key)
    assert ("flash_decode" in str(program)) == decodes
