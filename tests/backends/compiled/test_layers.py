"""What XLA makes of many calls in one program, for an absent H100."""

import jax
import jax.numpy as jnp
import pytest

import pallas_flash
from tests.backends.compiled import test_compile
from tests.backends.compiled.test_compile import array
from tests.support.absent_gpu import lower_for

pytestmark = test_compile.pytestmark


@pytest.mark.parametrize("implementation", ["hopper", pytest.param("ampere", marks=pytest.mark.slow)])
def test_a_further_layer_takes_memory_for_its_output_and_not_for_a_workspace(implementation):
    """The XLA of JAX 0.11 fuses all plain zeros of one shape, and makes them at once."""
    x = array(1, 4096, 16, 128)

    def temporary_bytes(layers):
        def loss(x):
            for _ in range(layers):
                x = pallas_flash.dot_product_attention(x, x, x, is_causal=True, implementation=implementation)
            return x.astype(jnp.float32).sum()

        return lower_for("sm_90", jax.grad(loss), x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(5) - temporary_bytes(3) <= 2 * 1.1 * x.size * x.dtype.itemsize
