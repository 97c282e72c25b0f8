"""What is particular to the Blackwell backend. The suite at large takes it in with the `backend` fixture."""

import functools
import shutil
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash import Config, FallbackWarning, dot_product_attention, explain
from pallas_flash.backends.gpu.blackwell import atomics, halves
from pallas_flash.backends.gpu.ptx.launch import launch
from pallas_flash.dispatch.tuning import checked, file
from tests.backends.compiled import test_compile
from tests.backends.compiled.test_compile import inputs, slow
from tests.core.test_softmax import climbs, jumps, nearly_jumps, rising
from tests.dispatch.test_tuning_file import GOLDEN
from tests.support import backends, harness
from tests.support.absent_gpu import absent_gpus
from tests.support.backends import INTERPRETED_BLACKWELL
from tests.support.inputs import Case, blocky_mask, documents, int32, normal, over, random_key, slopes

PAIRS = Config(two_cta=True)
ON_HARDWARE = next(b for b in backends.BACKENDS if b.id == "blackwell")


@pytest.fixture(
    params=[
        pytest.param(ON_HARDWARE, id="hardware", marks=pytest.mark.gpu),
        pytest.param(INTERPRETED_BLACKWELL, id="interpreted", marks=pytest.mark.interpret),
    ]
)
def blackwell(request):
    """Unlike `backend`, it leaves to each case whether that is slow."""
    if reason := request.param.why_unavailable():
        pytest.skip(reason)
    with request.param.activated():
        yield request.param


def _features(name, **options):
    return Case(
        name,
        B=2,
        T=200,
        S=300,
        N=1,
        bias=normal("BNTS"),
        segment_ids=(documents(2), documents(2, "S")),
        alibi_slopes=slopes(),
        logits_soft_cap=8.0,
        sinks=normal("N", jnp.float32),
        dropout_rate=0.2,
        dropout_rng=random_key(),
        key_value_seq_lengths=int32(300, 140),
        query_seq_lengths=int32(190, 200),
        marks=slow,
        **options,
    )


# Each has several jobs for a block, and more steps than any pipeline has slots.
@over(
    Case("causal-groups", T=300, N=2, K=1, H=128, dtype=jnp.float16, is_causal=True, return_residual=True),
    Case("pairs", T=130, S=270, N=1, H=128, key_value_seq_lengths=int32(260), config=PAIRS),
    Case("64", T=400, S=650, N=1, marks=slow),
    Case("one-stage", T=300, S=200, N=1, H=24, Hv=128, config=Config(block_kv=64, num_stages=1), marks=slow),
    Case("empty-jobs", T=600, S=400, N=1, local_window_size=(20, 0), query_offset=-300, marks=slow),
    Case("block-lists", T=520, S=400, N=2, K=1, H=128, Hv=64, mask=blocky_mask("BNTS", 256), marks=slow),
    _features("features"),
    Case("pairs-causal-groups", T=520, N=2, K=1, H=128, is_causal=True, config=PAIRS, marks=slow),
    Case("pairs-small-heads", T=197, S=300, N=1, H=72, Hv=40, dtype=jnp.float16, config=PAIRS, marks=slow),
    Case("pairs-block-lists", T=300, S=600, N=1, mask=blocky_mask("BNTS", 256), config=PAIRS, marks=slow),
    _features("pairs-features", config=PAIRS),
    rising("bf16-climbs", climbs, share=0.25, T=264, S=1024, marks=slow),
    rising("bf16-jumps", jumps, share=0.375, T=264, S=640, H=64, marks=slow),
    rising("f16-nearly-jumps", nearly_jumps, share=0.25, T=264, S=640, dtype=jnp.float16, marks=slow),
)
def test_results(case, blackwell):
    harness.check(case, blackwell)


@pytest.fixture(params=["sm_100", "sm_103"])
def on_blackwell(request):
    with jax.default_device(absent_gpus(request.param)[0]):
        yield


def explain_blackwell(*shape, dtype=jnp.bfloat16, **options):
    return explain(*inputs(*shape, dtype=dtype)[:3], implementation="blackwell", **options)


@pytest.mark.usefixtures("on_blackwell")
class TestDispatch:
    pytestmark = test_compile.pytestmark

    @pytest.mark.parametrize("implementation", [None, "pallas"])
    def test_it_is_no_default(self, implementation):
        explanation = explain(*inputs(1024, 128)[:3], implementation=implementation)
        assert explanation.implementation == "ampere"
        assert "never run" in explanation.refused["blackwell"]

    def test_a_passing_check_makes_it_the_default_for_one_version(self, monkeypatch, tmp_path):
        monkeypatch.setenv(file.VARIABLE, str(shutil.copy(GOLDEN, tmp_path)))
        monkeypatch.setattr(warnings, "warn", lambda *_, **__: None)
        card, qkv = jax.config.jax_default_device.device_kind, inputs(256, 64)[:3]
        mesh = jax.sharding.AbstractMesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))

        def uses_tensor_memory():  # On a mesh, the call has a `jit` of its own around the choice.
            with jax.sharding.use_abstract_mesh(mesh):
                return "tmem" in str(jax.make_jaxpr(lambda *x: dot_product_attention(*x))(*qkv)).lower()

        assert not uses_tensor_memory()
        checked.record(card, passed=True)
        assert uses_tensor_memory()
        assert explain(*qkv, implementation="pallas").implementation == "blackwell"
        assert explain(*qkv, deterministic_backward=True).implementation == "ampere"
        with mock.patch("pallas_flash.__version__", "99"):
            assert explain(*qkv).implementation == "ampere"
        checked.record(card, passed=False)
        assert not uses_tensor_memory()
        assert file.read(file.location()) == file.read(GOLDEN) | {"checks": []}

    def test_the_default_warns_once_and_names_the_next_steps(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            for length in (64, 128):
                jax.eval_shape(dot_product_attention, *inputs(length, 64)[:3])
        [warning] = (each for each in caught if each.category is FallbackWarning)
        assert "implementation='blackwell'" in str(warning.message)
        assert "python -m pallas_flash check" in str(warning.message)
        assert "this kind of card's default" in str(warning.message)

    @pytest.mark.parametrize(
        ("implementation", "head_size"), [("ampere", 64), ("blackwell", 64), ("pallas", 64), (None, 256)]
    )
    def test_no_warning_where_there_is_no_choice_to_make(self, implementation, head_size):
        attend = functools.partial(dot_product_attention, implementation=implementation)
        with warnings.catch_warnings(action="error", category=FallbackWarning):
            assert jax.eval_shape(attend, *inputs(64, head_size)[:3]).shape[-1] == head_size

    @pytest.mark.parametrize(
        ("sizes", "options", "reason"),
        [
            ((256,), {}, "the head size is 256"),
            ((64, 136), {}, "the head size is 136"),
            ((64,), {"dtype": jnp.float32}, "float32"),
            ((64,), {"deterministic_backward": True}, "deterministic_backward"),
        ],
    )
    def test_explain_says_what_is_handed_to_ampere(self, sizes, options, reason):
        explanation = explain_blackwell(1024, *sizes, **options)
        assert explanation.implementation == "ampere"
        assert reason in explanation.refused["blackwell"] and reason in str(explanation)

    def test_explain_says_that_decoding_is_handed_over(self):
        explanation = explain(inputs(1, 128)[0], *inputs(4096, 128)[1:3], implementation="blackwell")
        assert explanation.decodes and "decode kernel" in str(explanation)

    def test_what_neither_can_run_raises(self):
        with pytest.raises(ValueError, match=r"blackwell: it hands .* ampere: config\.two_cta is True"):
            explain_blackwell(1024, 256, config=PAIRS)
        with pytest.raises(ValueError, match="blackwell: it takes head sizes up to 512"):
            explain_blackwell(1024, 520)

    def test_the_config_is_honoured(self):
        config = Config(block_kv=64, num_stages=3, software_exp2=0.5, two_cta=True)
        assert explain_blackwell(1024, 128, config=config).config == Config(
            **vars(config) | {"block_q": 256, "backward_block_q": 64, "backward_block_kv": 256}
        )

    @pytest.mark.parametrize(
        ("field", "message"),
        [
            ({"block_q": 128}, r"config\.block_q must be one of \[256\]"),
            ({"block_kv": 96}, r"config\.block_kv must be one of \[64, 128\]"),
            ({"num_stages": 3}, r"num_stages=3 needs \d+ bytes of shared memory"),
            ({"backward_block_q": 128}, r"config\.backward_block_q must be one of \[64\]"),
            ({"backward_block_kv": 256}, r"config\.backward_block_kv must be one of \[128\]"),
        ],
    )
    def test_a_config_that_cannot_be_used_raises(self, field, message):
        with pytest.raises(ValueError, match=message):
            explain_blackwell(1024, 128, config=Config(**field))


@pytest.mark.parametrize("architecture", ["sm_90", "sm_120"])
class TestOtherCards:
    pytestmark = test_compile.pytestmark

    @pytest.mark.parametrize("head_size", [128, 256])
    def test_naming_it_raises(self, architecture, head_size):
        refusal = pytest.raises(ValueError, match=r"compute capability 10\.0 or 10\.3")
        with jax.default_device(absent_gpus(architecture)[0]), refusal:
            explain_blackwell(1024, head_size)

    def test_explain_leaves_it_out(self, architecture):
        with jax.default_device(absent_gpus(architecture)[0]):
            assert "blackwell" not in explain(*inputs(1024, 320)[:3]).refused


# The interpreter runs twins in place of the following. They need no tensor memory, so Hopper can test them.


@pytest.fixture
def hopper_or_later():
    if float(backends.compute_capability()) < 9:
        pytest.skip("needs a GPU of compute capability 9.0 or more")


def run_kernel(kernel, given, outputs):
    return launch(kernel, given, outputs, None, name="test", blocks=1, warpgroups=1)


def mark_positions(x, transposed):
    """Adds to each element its query and key, and takes each row's maximum, half by half."""

    def kernel(source, outputs, _):
        parts = []
        for half, part in enumerate(halves.split(plgpu.load(source, layout=halves.WHOLE, optimized=False))):
            queries, keys = halves.HalfTile(
                3, 5, x.shape[1], (False, False), transposed, half=half
            ).positions()
            parts.append(part + (1000 * queries.indices() + keys.indices()).astype(jnp.float32))
        outputs[0][...], outputs[1][...] = halves.join(parts), halves.join([part.max(1) for part in parts])

    return run_kernel(kernel, x, [jax.ShapeDtypeStruct(shape, x.dtype) for shape in (x.shape, x.shape[:1])])


def add_atomically(total, x, paired):
    def kernel(source, total, _):
        layout = atomics.layout_of(x.shape, paired)
        atomics.add(total.at[1], plgpu.load(source, layout=layout, optimized=False), layout)

    return run_kernel(kernel, x, total)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper_or_later")
@pytest.mark.parametrize("transposed", [False, True])
def test_halves_know_their_positions(transposed):
    x = np.random.default_rng(0).integers(0, 4096, (128, 32)).astype(np.float32)
    queries, keys = np.indices(x.shape)[:: -1 if transposed else 1]
    expected = x + 1000 * (queries + 3) + keys + 5
    marked, maxima = jax.jit(mark_positions, static_argnums=1)(x, transposed)
    np.testing.assert_array_equal(marked, expected)
    np.testing.assert_array_equal(maxima, expected.max(1))


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper_or_later")
@pytest.mark.parametrize(("rows", "paired"), [(128, False), (64, False), (64, True)])
def test_atomic_additions_land_in_place(rows, paired):
    x = np.arange(rows * 64, dtype=np.float32).reshape(rows, 64)
    total = jax.jit(add_atomically, static_argnums=2)(np.ones((3, rows, 64), np.float32), x, paired)
    np.testing.assert_array_equal(total, 1 + np.stack([0 * x, x, 0 * x]))
