"""Takes the Blackwell kernels through ptxas for sm_100a and sm_103a."""

import pathlib
import re
import tempfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

import pallas_flash
from pallas_flash.backends.gpu.blackwell import configs
from tests.backends.compiled import test_compile
from tests.backends.compiled.ampere_process import Training
from tests.backends.compiled.test_compile import FEATURES, LENGTH, SPILL_BUDGET, inputs, slow
from tests.backends.compiled.test_compile_ampere import compiler  # noqa: F401 (a fixture)
from tests.support.absent_gpu import CARDS, absent_gpus, compile_for

pytestmark = test_compile.pytestmark

TMEM_COLUMNS = 512
CAUSAL, PAIRS = {"is_causal": True}, {"config": pallas_flash.Config(two_cta=True)}
ROWS = {
    f"{size}{suffix}": Training(inputs(LENGTH, size), options)
    for size in (64, 128)
    for suffix, options in (("", CAUSAL), ("-bias", CAUSAL | FEATURES["bias"]))
}
IN_PAIRS = {"128-pairs": Training(inputs(LENGTH, 128), PAIRS)}
VARIANTS = {
    "64-full": Training(inputs(LENGTH, 64), {}),
    "72-ragged": Training(inputs(LENGTH + 1, 72, 40, dtype=jnp.float16), {"local_window_size": (1024, 0)}),
    "64-pairs-segments": Training(inputs(LENGTH, 64), PAIRS | FEATURES["segments"]),
    **{
        name: Training(inputs(LENGTH, 128), CAUSAL | FEATURES[name])
        for name in ("lengths", "mask", "dropout")
    },
    **{name: Training(inputs(LENGTH, 64), FEATURES[name]) for name in ("alibi-sinks", "score_mod")},
}
CALLS = ROWS | IN_PAIRS | VARIANTS
QUICK = ("sm_100", "128-pairs")


class Kernel(NamedTuple):
    ptx: str
    spill_bytes: int
    shared_bytes: int
    tmem_columns: int


def compile_call(architecture, name):
    """Runs in a process of its own. Returns the forward and the backward kernel."""
    with tempfile.TemporaryDirectory() as folder, pallas_flash.use_implementation("blackwell"):
        compile_for(architecture, CALLS[name].run, *CALLS[name].arguments, dump=folder)
        return [_read(*pathlib.Path(folder).glob(f"flash_{x}_tcgen05*.ptx")) for x in ("forward", "backward")]


def _read(path):
    def total(pattern, suffix):
        numbers = re.findall(pattern, path.with_suffix(suffix).read_text())
        assert numbers, pattern
        return sum(map(int, numbers))

    ptx = path.read_text()
    return Kernel(
        ptx,
        total(r"frame, (\d+) bytes spill", ".ptxas"),
        total(r"smem\w*=(\d+)", ".resources.txt") + 8 * ptx.count("mbarrier.init"),
        total(r"tmem\w*cols=(\d+)", ".resources.txt"),
    )


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        pytest.param(architecture, name, marks=[] if (architecture, name) == QUICK else slow)
        for architecture, names in (("sm_100", CALLS), ("sm_103", ROWS | IN_PAIRS))
        for name in names
    ],
)
def test_compiles_within_the_cards_limits(architecture, name, compiler):  # noqa: F811
    kernels = compiler.run(compile_call, architecture, name)
    for kernel, blocks in zip(kernels, (1, 2 if "pairs" in name else 1), strict=True):
        assert f".target {architecture}a" in kernel.ptx
        assert kernel.shared_bytes <= CARDS[architecture].shared_kilobytes * 1024
        assert 0 < kernel.tmem_columns <= TMEM_COLUMNS
        assert kernel.spill_bytes <= SPILL_BUDGET
        # PTX wants one `cta_group` throughout a kernel.
        assert set(re.findall(r"tcgen05\.\w+\.cta_group::(\d)", kernel.ptx)) == {str(blocks)}
        assert all(f"tcgen05.{name}" in kernel.ptx for name in ("mma", "ld", "st", "commit"))
        assert "wgmma" not in kernel.ptx and "mma.sync" not in kernel.ptx


@pytest.mark.parametrize("architecture", ["sm_100", "sm_103"])
def test_those_calls_reach_every_row_of_the_table(architecture):
    for call, (forward, backward) in zip(ROWS.values(), configs.TABLE.values(), strict=True):
        options = call.static | call.options.get("trained", {})
        with jax.default_device(absent_gpus(architecture)[0]):
            config = pallas_flash.explain(*call.arrays[:3], implementation="blackwell", **options).config
        share = forward.software_exp2 if architecture == "sm_100" else 0
        assert (config.block_kv, config.num_stages, config.software_exp2) == (*forward[:2], share)
        assert config.two_cta == backward.two_cta
