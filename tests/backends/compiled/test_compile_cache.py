"""Takes the kernels that read caches through ptxas, for a GPU that need not be there."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_flash import Rotary, cached_attention, scan_layers
from tests.backends.compiled import test_compile
from tests.cache import test_cache, test_ragged
from tests.cache.test_cache import FEATURES, FUNCTIONS, TABLES
from tests.support.absent_gpu import absent_h100s, compile_for_h100
from tests.support.caches import FP8, Step
from tests.support.ragged import Batch

pytestmark = test_compile.pytestmark

DECODING = [
    Step("contiguous", N=32, K=8, H=128),
    Step("fp8-pages", N=32, K=8, H=128, page_size=16, cache_dtype=FP8, options={"rotary": Rotary()}),
    Step("features", T=2, N=14, page_size=64, options=FEATURES | {"rotary": TABLES}),
    Step("head-256", T=8, H=256, page_size=256, options={"rotary": Rotary(), "batch_invariant": True}),
    Step("functions", T=8, H=192, Hv=128, dtype=jnp.float16, options=FUNCTIONS),
]
PREFILL = [Step(f"pages-of-{size}", T=2048, N=32, K=8, H=128, page_size=size) for size in (16, 256)]


def compile_step(step, implementation="hopper"):
    def call(tokens, cache, counts):
        options = step.options | {"implementation": implementation}
        return cached_attention(*tokens, cache, new_lengths=counts, **options)

    return compile_for_h100(call, *step.draw()[:2], step.counts)


@test_cache.over(DECODING)
def test_decode_kernel(step):
    report = compile_step(step)
    assert len(report.spill_bytes) == 2 and all("flash_decode" in name for name in report.spill_bytes)
    assert max(report.spill_bytes.values()) <= test_compile.SPILL_BUDGET, report.spill_bytes


@test_cache.over(PREFILL)
def test_paged_prefill(step):
    report = compile_step(step)
    test_compile.assert_clean(report, ["forward"])
    assert "gather" not in re.findall(r"= bf16\S* (\w+)\(", report.compiled.as_text())


@pytest.mark.slow
@pytest.mark.parametrize("page_size", [0, 64])
def test_a_generation_appends_in_place_and_inside_the_kernel(page_size):
    tokens, cache, _ = Step("", (8000, 5), page_size=page_size).draw()

    def generate(cache, tokens):
        def step(cache, _):
            return cached_attention(*tokens, cache, rotary=Rotary(), implementation="hopper")[::-1]

        return lax.scan(step, cache, length=4)

    compiled = compile_for_h100(generate, cache, tokens).compiled
    donated = jax.jit(generate, donate_argnums=0).lower(*placed_like(compiled)).compile()
    size = max(x.nbytes for x in jax.tree.leaves(cache))
    assert donated.memory_analysis().alias_size_in_bytes >= 2 * size
    assert donated.memory_analysis().temp_size_in_bytes < size / 2
    assert not re.search(r" (scatter|cosine)\(", donated.as_text())


def test_a_scan_over_layers_does_not_slice_the_pools_inside_the_kernel():
    """Fused with its slices, the kernel would append to an empty stack instead of the cache."""
    layers = jax.tree.map(lambda x: np.stack([x] * 3), Step("", (20, 3), page_size=16).draw()[:2])
    layer = lambda inputs: cached_attention(*inputs[0], inputs[1], implementation="hopper")
    text = compile_for_h100(lambda layers: lax.map(layer, layers), layers).compiled.as_text()
    [kernel] = [body for body in text.split("\n\n") if "flash_decode_mosaic" in body]
    stack = ",".join(map(str, layers[1].key_pages.shape))
    assert not (kernel.lstrip().startswith("%dynamic-slice-fusion") and f"[{stack}]" in kernel)


ENGINE = {"before": (3000, 70), "new": (1, 500), "N": 32, "K": 8, "H": 128}


def kernels_in(report):
    return sorted(re.search(r"flash_(\w+?)_mosaic", name)[1] for name in report.spill_bytes)


@pytest.mark.parametrize(
    ("batch", "implementation", "kernels"),
    [
        pytest.param(Batch("", **ENGINE), "hopper", ["paged"], id="interleaved"),
        pytest.param(
            Batch("", **ENGINE, layout="pair", cache_dtype=FP8),
            "hopper",
            ["decode", "decode_merge", "paged"],
            id="fp8",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            Batch("", **ENGINE),
            "ampere",
            ["decode", "decode_merge", "paged_mma"],
            id="ampere",
            marks=pytest.mark.slow,
        ),
        pytest.param(Batch("", **ENGINE, tree=32), "hopper", ["paged"], id="tree", marks=pytest.mark.slow),
        pytest.param(
            Batch("", (3000, 70), (1, 4), N=128, **test_ragged.LATENT), "hopper", ["paged_wide"], id="latent"
        ),
        pytest.param(
            Batch("", **ENGINE | {"H": 512}), "hopper", ["paged_wide"], id="512", marks=pytest.mark.slow
        ),
        pytest.param(
            Batch("", **ENGINE | {"H": 512}),
            "ampere",
            ["paged_wide_mma"],
            id="512-ampere",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_ragged_step_runs_on_kernels_and_leaves_its_pages_where_they_are(batch, implementation, kernels):
    drawn = batch.draw()
    arguments = drawn.arguments()
    pages = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((8192, *x.shape[1:]), x.dtype), arguments.pop("pages")
    )
    call = lambda pages, arguments: drawn.call(implementation)(pages=pages, **arguments)
    report = compile_for_h100(call, pages, arguments)
    assert kernels_in(report) == sorted(["append", "paged_merge", "paged_plan", *kernels])
    assert max(report.spill_bytes.values()) <= test_compile.SPILL_BUDGET and not report.serialized
    donated = jax.jit(call, donate_argnums=0).lower(*placed_like(report.compiled)).compile()
    sizes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(pages)]
    assert donated.memory_analysis().alias_size_in_bytes == sum(sizes)
    assert donated.memory_analysis().temp_size_in_bytes < min(sizes)
    assert " scatter(" not in donated.as_text()


@pytest.mark.slow
def test_a_ragged_step_on_two_gpus_appends_in_a_kernel_and_exchanges_nothing():
    drawn, mesh = Batch("", **ENGINE).draw(), jax.sharding.Mesh(np.array(absent_h100s(2)), ("heads",))

    def placed(x):
        spec = jax.P(*[None] * (x.ndim - 2), "heads") if x.ndim > 2 else jax.P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    call = jax.jit(lambda arguments: drawn.call("hopper")(**arguments))
    text = call.lower(jax.tree.map(placed, drawn.arguments())).compile().as_text()
    assert "flash_append" in text and not re.search(r" (scatter|all-\w+|collective-\w+)(-start)?\(", text)


@pytest.mark.slow
def test_scan_layers_copies_no_pool():
    stacked = jax.tree.map(lambda x: np.stack([x] * 3), Step("", (8000, 5), page_size=64).draw()[:2])
    layer = lambda total, cache, tokens: (total, cached_attention(*tokens, cache, implementation="hopper")[1])
    scan = lambda tokens, caches: scan_layers(layer, 0, caches, tokens)
    compiled = compile_for_h100(scan, *stacked).compiled
    donated = jax.jit(scan, donate_argnums=1).lower(*placed_like(compiled)).compile()
    assert donated.memory_analysis().temp_size_in_bytes < stacked[1].key_pages[0].nbytes / 2


def placed_like(compiled):
    shape = lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    sharding = jax.tree.leaves(compiled.input_shardings)[0]
    return jax.tree.map(lambda x: shape(x, sharding), compiled.in_avals[0])
