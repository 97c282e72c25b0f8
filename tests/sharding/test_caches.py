"""Caches that are sharded over batch and heads, on eight host devices."""

import functools

import jax
import numpy as np
import pytest
from jax import P

from pallas_flash import FallbackWarning, Rotary, cached_attention
from tests.support import caches
from tests.support.caches import FP8, Step
from tests.support.host_devices import collectives, make_mesh, on_eight_devices
from tests.support.ragged import Batch

TOKENS = P("batch", None, "heads")


def layout(cache, page_size):
    """A pool of pages has no batch axis, so every device along that axis holds it whole."""
    pool = P(None, None, "heads") if page_size else TOKENS
    specs = jax.tree.map(lambda x: pool if x.ndim == 4 else P("batch"), cache)
    return specs.replace(key_scale=P("heads"), value_scale=P("heads"))


@pytest.mark.parametrize(
    ("style", "page_size"), [("Explicit", 0), ("Explicit", 16), ("Auto", 0), ("Auto", 16), ("shard_map", 0)]
)
@on_eight_devices
def test_a_sharded_step(style, page_size):
    slopes = {} if style == "shard_map" else {"alibi_slopes": np.linspace(0.1, 0.4, 4, dtype=np.float32)}
    step = Step(
        "", (20, 0, 37, 5), (2, 1, 0, 2), T=2, H=16, page_size=page_size, cache_dtype=FP8, options=slopes
    )
    tokens, cache, _ = drawn = step.draw()
    mesh = make_mesh("Auto" if style == "Auto" else "Explicit", batch=2, heads=2)
    specs = [TOKENS] * 3, layout(cache, page_size), P("batch")
    given = jax.device_put(
        (tokens, cache, step.counts), jax.tree.map(functools.partial(jax.NamedSharding, mesh), specs)
    )

    def call(tokens, cache, counts):
        return cached_attention(*tokens, cache, new_lengths=counts, **slopes)

    if style == "shard_map":
        call = jax.shard_map(call, mesh=mesh, in_specs=specs, out_specs=(TOKENS, specs[1]))
    compiled = jax.jit(call, donate_argnums=1).lower(*given).compile()
    shardings = [x.sharding for x in jax.tree.leaves((given[0][0], given[1]))]
    results = compiled(*given)
    for result, sharding in zip(jax.tree.leaves(results), shardings, strict=True):
        assert result.sharding.is_equivalent_to(sharding, result.ndim)
    if not page_size:  # The copies of a pool exchange their new tokens.
        assert not collectives(compiled)
    caches.assert_right(step, drawn, *jax.device_get(results))


@on_eight_devices
def test_a_shard_map_over_only_some_axes_warns():
    tokens, cache, _ = Step("", (20, 5), (1, 1), T=1, H=16).draw()
    specs = P("batch"), jax.tree.map(lambda x: P("batch") if x.ndim and len(x) == 2 else P(), cache)
    call = lambda tokens, cache: cached_attention(*tokens, cache)[0]
    mesh = make_mesh("Auto", batch=2, heads=2)
    step = jax.shard_map(call, mesh=mesh, in_specs=specs, out_specs=P("batch"), axis_names={"batch"})
    with pytest.warns(FallbackWarning, match=r"along \('heads',\) does the same work") as caught:
        jax.eval_shape(step, tokens, cache)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("style", "layout", "key_heads"),
    [
        ("Explicit", "interleaved", 4),
        ("Auto", "latent", 1),
        pytest.param("Auto", "interleaved", 1, marks=pytest.mark.slow),
        pytest.param("Auto", "pair", 4, marks=pytest.mark.slow),
        pytest.param("shard_map", "interleaved", 4, marks=pytest.mark.slow),
    ],
)
@on_eight_devices
def test_a_ragged_step_is_sharded_over_heads(style, layout, key_heads):
    """One key head is held by every device."""
    options = {"return_residual": True}
    if style != "shard_map":
        options["sinks"] = np.arange(8, dtype=np.float32)
    drawn = Batch("", N=8, K=key_heads, H=16, layout=layout, cache_dtype=FP8, tree=3, options=options).draw()
    mesh, heads = (
        make_mesh("Auto" if style == "Auto" else "Explicit", heads=4),
        "heads" if key_heads > 1 else None,
    )
    sharded = {"query": P(None, "heads"), "key": P(None, heads), "value": P(None, heads)}
    sharded |= {"pages": P(None, None, heads), "key_scale": P(heads)}
    arguments = drawn.arguments()
    specs = {name: sharded.get(name, P()) for name in arguments}
    given = jax.device_put(arguments, jax.tree.map(functools.partial(jax.NamedSharding, mesh), specs))
    call, wanted = lambda arguments: drawn.call(None)(**arguments), (*[P(None, "heads")] * 2, specs["pages"])
    if style == "shard_map":
        call = jax.shard_map(call, mesh=mesh, in_specs=(specs,), out_specs=wanted)
    compiled = jax.jit(call).lower(given).compile()
    results = compiled(given)
    for result, spec in zip(results, wanted, strict=True):
        for x in jax.tree.leaves(result):
            assert x.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), x.ndim)
    assert not collectives(compiled)
    drawn.assert_right(jax.device_get(results))


@pytest.mark.slow
@on_eight_devices
def test_a_tree_and_its_accepted_path_on_a_mesh():
    step, tree = Step("", (20, 3), T=3, H=16), np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], bool)
    tokens, cache, _ = step.draw()

    def call(tokens, cache, tree):
        *results, grown = cached_attention(
            *tokens, cache, rotary=Rotary(), tree_mask=tree, return_residual=True
        )
        return *results, grown.keep(tree[:, 2], start=cache.lengths)

    given, mesh = (tokens, cache, np.stack([tree, tree])), make_mesh("Explicit", batch=2, heads=2)
    specs = [TOKENS] * 3, layout(cache, 0).replace(key_scale=None, value_scale=None), P("batch")
    sharded = jax.device_put(given, jax.tree.map(functools.partial(jax.NamedSharding, mesh), specs))
    for ours, alone in zip(*(jax.tree.leaves(jax.jit(call)(*x)) for x in (sharded, given)), strict=True):
        np.testing.assert_allclose(np.float32(ours), np.float32(alone), atol=2e-2)
