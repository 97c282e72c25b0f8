"""`return_max_logit` and `precise_backward` where devices divide a sequence."""

import jax
import numpy as np
import pytest
from jax import P

from pallas_flash import dot_product_attention
from tests.api.options.test_precise_backward import with_means
from tests.sharding.sharded import PORTABLE, over_sequence
from tests.sharding.test_sharding import assert_close, inputs
from tests.support.host_devices import make_mesh, on_eight_devices


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@on_eight_devices
def test_the_largest_score_is_of_all_keys(kind):
    """The Explicit mesh makes a ring."""
    arrays, placed = inputs(make_mesh(kind, sequence=4), P(None, "sequence"))
    options = {"local_window_size": (6, -1), "return_residual": True, "return_max_logit": True}
    attend = jax.jit(lambda *x: dot_product_attention(*x, implementation=PORTABLE.name, **options))
    assert_close(attend(*placed), attend(*arrays))


@pytest.mark.parametrize("style", ["Auto", "zigzag"])
@on_eight_devices
def test_d_query_is_accurate(style):
    case = with_means("precise", T=128, N=1, is_causal=True, return_residual=True, precise_backward=True)
    sharded = over_sequence(case, style, {"sequence": 2})
    actual, exact = sharded.run(PORTABLE.name)[1]["d_query"], sharded.expectation().exact["d_query"]
    assert np.linalg.norm(actual.astype(np.float32) - exact) < 0.02 * np.linalg.norm(exact)
