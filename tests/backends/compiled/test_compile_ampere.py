"""Takes the Ampere kernels through ptxas for each card that they serve, none of which need be there."""

import concurrent.futures
import multiprocessing

import jax
import pytest

import pallas_flash
from pallas_flash.backends.gpu.ampere import configs
from tests.backends.compiled import ampere_process, test_compile
from tests.backends.compiled.ampere_process import CALLS, DECODING, ROWS, VARIANTS
from tests.backends.compiled.test_compile import SPILL_BUDGET, inputs
from tests.support.absent_gpu import CARDS, absent_gpus

pytestmark = test_compile.pytestmark

TABLES = {
    "sm_80": configs.LARGE,
    "sm_86": configs.SMALL,
    "sm_89": configs.SMALL,
    "sm_90": configs.LARGE,
    "sm_100": configs.LARGE_BLACKWELL,
    "sm_120": configs.SMALL,
}
# In bytes, for the kernels that are known to spill more: the first under JAX 0.12, the second under 0.11.
LARGER_BUDGETS = {("sm_90", "128", "forward_mma"): 96, ("sm_100", "decode-256", "decode"): 176}
WITH_VARIANTS = ("sm_80", "sm_86", "sm_120")
QUICK = {
    "sm_80": ("128", "64-bias", "256", "decode-paged"),
    "sm_86": ("128", "192", "384", "short-bias"),
    "sm_120": ("64",),
}


class Compiler:
    """Keeps a process for the latest architecture, because one process cannot compile for two."""

    architecture = process = None

    def run(self, function, architecture, *arguments):
        if architecture != self.architecture:
            self.close()
            context = multiprocessing.get_context("spawn")
            self.process = concurrent.futures.ProcessPoolExecutor(1, context, ampere_process.hide_gpus)
            self.architecture = architecture
        try:
            return self.process.submit(function, architecture, *arguments).result()
        except concurrent.futures.BrokenExecutor:  # LLVM aborts on an instruction that the card lacks.
            self.close()
            raise

    def close(self):
        if self.process is not None:
            self.process.shutdown()
        self.architecture = self.process = None


@pytest.fixture(scope="module")
def compiler():
    compiler = Compiler()
    yield compiler
    compiler.close()


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        pytest.param(
            architecture, name, marks=[] if name in QUICK.get(architecture, ()) else pytest.mark.slow
        )
        for architecture in TABLES
        for name in ROWS | DECODING | (VARIANTS if architecture in WITH_VARIANTS else {})
    ],
)
def test_compiles_within_the_cards_limits(architecture, name, compiler):
    kernels = compiler.run(ampere_process.compile_call, architecture, name)
    for multiplying in CALLS[name].kernels:
        assert "mma.sync" in kernels[multiplying].ptx and "cp.async.cg" in kernels[multiplying].ptx
    for label, kernel in kernels.items():
        assert f".target {architecture}" in kernel.ptx, label
        assert kernel.shared_bytes <= CARDS[architecture].shared_kilobytes * 1024, label
        # Cards that have TMA get the same instructions as those that do not.
        assert "cp.async.bulk" not in kernel.ptx and "wgmma" not in kernel.ptx, label
        assert kernel.spill_bytes <= LARGER_BUDGETS.get((architecture, name, label), SPILL_BUDGET), label


def explain_on(architecture, arrays, **options):
    with jax.default_device(absent_gpus(architecture)[0]):
        return pallas_flash.explain(*arrays[:3], **options)


@pytest.mark.parametrize("architecture", TABLES)
def test_those_calls_reach_every_row_of_the_cards_table(architecture):
    for call, (forward, backward) in zip(ROWS.values(), TABLES[architecture].rows.values(), strict=True):
        options = call.static | call.options.get("trained", {})
        assert explain_on(architecture, call.arrays, implementation="ampere", **options).config == (
            pallas_flash.Config(
                block_q=forward.block_q,
                block_kv=forward.block_kv,
                num_stages=forward.stages,
                backward_block_q=backward.block_q,
                backward_block_kv=backward.block_kv,
            )
        )


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_89", "sm_120"])
@pytest.mark.parametrize("axis_type", [None, *jax.sharding.AxisType])
def test_cards_without_wgmma_get_these_kernels_by_default(architecture, axis_type):
    mesh = jax.sharding.get_abstract_mesh()
    if axis_type is not None:
        mesh = jax.sharding.Mesh(absent_gpus(architecture, 2), ("gpu",), (axis_type,)).abstract_mesh
    with jax.sharding.use_abstract_mesh(mesh):
        explanation = explain_on(architecture, inputs(1024, 128))
    assert (explanation.implementation, explanation.device) == ("ampere", CARDS[architecture].name)


def test_tiles_are_held_to_the_shared_memory_of_the_card():
    config = pallas_flash.Config(block_kv=64, num_stages=3)
    assert explain_on("sm_80", inputs(1024, 128), config=config).config.num_stages == 3
    with pytest.raises(ValueError, match="needs 131072 bytes of shared memory"):
        explain_on("sm_86", inputs(1024, 128), config=config)


@pytest.mark.parametrize(
    ("architecture", "size", "options", "reason"),
    [
        ("sm_80", 512, {}, None),
        ("sm_86", 384, {}, None),
        ("sm_86", 392, {}, "head size 392 needs 106496 bytes of shared memory"),
        ("sm_90", 512, {"config": pallas_flash.Config(block_q=256)}, "config.block_q must be one of [64]"),
        ("sm_90", 512, {"quantization": pallas_flash.FP8()}, "FP8 kernel takes head sizes up to 256"),
    ],
)
def test_wide_calls_that_the_kernels_cannot_take_go_to_the_portable_backend(
    architecture, size, options, reason
):
    explanation = explain_on(architecture, inputs(1024, size), **options)
    assert (explanation.implementation == "xla") == (reason is not None)
    assert (reason or "through a workspace") in str(explanation)


def test_a_card_before_ampere_gets_the_portable_backend_and_one_warning(compiler):
    ptx, warnings = compiler.run(ampere_process.compile_by_default, "sm_75")
    assert ptx == ""
    [warning] = warnings
    assert "ampere: it needs a GPU of compute capability 8.0 or more, and the device is Tesla T4" in warning


def test_naming_these_kernels_on_such_a_card_raises():
    with pytest.raises(ValueError, match=r"compute capability 8\.0 or more"):
        explain_on("sm_75", inputs(256, 64), implementation="ampere")
