"""Caches that are sharded over batch and heads, on eight host devices."""

import functools

import jax
import numpy as np
import pytest
from jax import P

from pallas_flash import FallbackWarning, cached_attention
from tests.support import caches
from tests.support.caches import FP8, Step
from tests.support.host_devices import collectives, make_mesh, on_eight_devices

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
