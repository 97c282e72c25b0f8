"""Compiles the tangent kernels, trained tables and the training options for an absent H100."""

import jax
import jax.numpy as jnp
import pytest

import pallas_flash
from tests.backends.compiled import test_compile
from tests.backends.compiled.ampere_process import Training
from tests.backends.compiled.test_compile import CAPPED, CAUSAL, FEATURES, LENGTH, SPILL_BUDGET, array, inputs
from tests.core.test_captures import gated, swin, t5
from tests.support.absent_gpu import absent_h100s, compile_for_h100
from tests.support.host_devices import make_mesh

pytestmark = test_compile.pytestmark


class Tangent(Training):
    """All that is trained has a tangent."""

    def run(self, query, key, value, d_output, trained, traced):
        def attend(query, key, value, trained):
            options = trained | traced | self.static
            return pallas_flash.dot_product_attention(query, key, value, forward_mode=True, **options)

        primals = query, key, value, trained
        return jax.jvp(attend, primals, primals)


class Largest(Training):
    def run(self, query, key, value, d_output, trained, traced):
        return pallas_flash.dot_product_attention(query, key, value, return_max_logit=True, **self.static)


def learned(function, *shape):
    return {"trained": {"score_mod": jax.tree_util.Partial(function, array(*shape, dtype=jnp.float32))}}


SCALARS = {"local_window_size": (array(dtype=jnp.int32),) * 2, "logits_soft_cap": array(dtype=jnp.float32)}
HEAD_SIZES, PRECISE = (64, 128, 192, 256), CAUSAL | {"precise_backward": True}
CALLS = {
    **{f"tangent-{size}": Tangent(inputs(LENGTH, size), CAUSAL) for size in HEAD_SIZES},
    **{f"tangent-{size}-capped": Tangent(inputs(LENGTH, size), CAPPED) for size in HEAD_SIZES},
    **{f"tangent-{size}-float32": Tangent(inputs(1000, size, dtype=jnp.float32), {}) for size in HEAD_SIZES},
    "tangent-bias": Tangent(inputs(LENGTH, 128), FEATURES["bias"]),
    "tangent-scalars": Tangent(
        inputs(LENGTH, 64), {"trained": dict.fromkeys(("scale", "logits_soft_cap"), array(dtype=jnp.float32))}
    ),
    "tangent-t5": Tangent(inputs(LENGTH, 64), learned(t5, 16, 16)),
    "t5": Training(inputs(2048, 64), learned(t5, 16, 16)),
    "t5-deterministic": Training(inputs(2048, 128), learned(t5, 16, 16) | FEATURES["deterministic"]),
    "swin": Training(inputs(144, 32), learned(swin, 23, 23, 16)),
    "gates": Training(inputs(2048, 128), CAUSAL | learned(gated, 8, 16, 2048)),
    **{f"precise-{size}": Training(inputs(LENGTH, size), PRECISE) for size in (64, 128, 256)},
    "precise-float32": Training(inputs(LENGTH, 128, dtype=jnp.float32), PRECISE),
    **{f"largest-{size}": Largest(inputs(LENGTH, size), CAUSAL) for size in (64, 128, 256)},
    "traced": Training(inputs(LENGTH, 128), {"traced": SCALARS}),
    "trained-cap": Training(
        inputs(LENGTH, 128), {"trained": {"logits_soft_cap": SCALARS["logits_soft_cap"]}}
    ),
}
QUICK = ("hopper-tangent-128", "hopper-t5", "ampere-tangent-128")


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        pytest.param(backend, name, marks=[] if f"{backend}-{name}" in QUICK else pytest.mark.slow)
        for backend in ("hopper", "ampere")
        for name in CALLS
        if backend == "hopper" or name.startswith("tangent") or "trained" in CALLS[name].options
    ],
)
def test_it_neither_spills_nor_waits_for_each_matmul(backend, name):
    with pallas_flash.use_implementation(backend):
        report = compile_for_h100(CALLS[name].run, *CALLS[name].arguments)
    assert any("flash_tangent" in kernel for kernel in report.spill_bytes) == name.startswith("tangent")
    # The tiles of Ampere's forward kernel are for other cards, on which test_compile_ampere.py checks it.
    spills = {kernel: size for kernel, size in report.spill_bytes.items() if "forward_mma" not in kernel}
    assert not report.serialized and max(spills.values()) <= SPILL_BUDGET, spills


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_trained_table_stays_on_the_kernels_where_a_mesh_is_set(kind):
    def loss(x, table):
        score_mod = lambda s, b, h, i, j: s + jax.nn.relu(table[h, jnp.clip(j - i, -8, 8) + 8])
        output = pallas_flash.dot_product_attention(x, x, x, score_mod=score_mod, implementation="hopper")
        return output.sum(dtype=jnp.float32)

    mesh = make_mesh(kind, absent_h100s(2), batch=2)
    x = jax.ShapeDtypeStruct((2, 256, 2, 64), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("batch")))
    table = jax.ShapeDtypeStruct((2, 17), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
    with jax.set_mesh(mesh):
        program = jax.jit(jax.grad(loss, (0, 1))).trace(x, table)
        program.lower()
    assert "flash_operand_gradient" in str(program.jaxpr)
