"""`tune` for the kernels that a `Config` does not reach: the tangent's, and those over a cache."""

import functools
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_flash
from pallas_flash import Config, KVCache, PagedKVCache, tune
from pallas_flash.core.config import Target
from pallas_flash.dispatch.tuning import file, lookup
from pallas_flash.tools.tune import accuracy, shapes
from pallas_flash.tools.tune.bench import Bench
from pallas_flash.tools.tune.inputs import Inputs
from pallas_flash.tools.tune.subjects import SUBJECTS
from tests.backends.compiled import test_compile
from tests.support.absent_gpu import compile_for_h100
from tests.support.backends import ampere_on_hopper, kernels_only

pytestmark = pytest.mark.filterwarnings("ignore:The tuning file .* does not exist")

H100 = Target("gpu", "NVIDIA H100", (9, 0), 132)
STEP = "batch=2,kv_length=600,kv_heads=1,cache=bfloat16,page_size=16"
SEARCHES = {
    "tangent": "length=300,heads=1,head_dim=128,causal=true,forward_mode=true",
    "decode": f"{STEP},length=1,heads=4,head_dim=64",
    "paged": f"{STEP},length=100,heads=4,head_dim=128",
    "latent": f"{STEP},length=1,heads=16,head_dim=384,value_dim=320,latent=true",
    "prefill": f"{STEP},length=300,heads=1,head_dim=128",
}


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv(file.VARIABLE, str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


@pytest.fixture
def on_an_h100():
    with mock.patch("pallas_flash.dispatch.target.target_of", return_value=H100):
        yield


def bench_for(name, implementation):
    arguments = shapes.parse(SEARCHES[name]).arguments()
    if "cache" in arguments:
        arguments["cache"] = arguments["cache"].replace(lengths=np.array([600, 331], np.int32))
    return Bench(Inputs(**arguments, implementation=implementation), "cache" if name != "tangent" else name)


def traced(name, implementation):
    """The public call, as a user's program has it. A step over a cache appends too."""
    arguments = shapes.parse(SEARCHES[name]).arguments()
    x, cache = arguments["query"], arguments.get("cache")

    def step(x, cache):
        if cache is None:
            options = {"is_causal": True, "forward_mode": True, "implementation": implementation}
            return jax.jvp(lambda x: pallas_flash.dot_product_attention(x, x, x, **options), (x,), (x,))
        key = x[:, :, :1]
        value = None if cache.value_dim else key
        return pallas_flash.cached_attention(x, key, value, cache, implementation=implementation)

    return str(jax.make_jaxpr(step)(x, cache))


def kernels_in(name, implementation):
    """The kernels' own code, which is traced when a pass is."""
    made = []
    launch = pallas_flash.backends.gpu.ptx.launch.plgpu.kernel
    record = lambda *a, **k: made.append(repr((k["kernel_name"], k["scratch_types"]))) or launch(*a, **k)
    jax.clear_caches()
    with mock.patch("jax.experimental.pallas.mosaic_gpu.kernel", record):
        traced(name, implementation)
    return made


@pytest.mark.parametrize("implementation", ["hopper", "ampere"])
@pytest.mark.parametrize("name", SEARCHES)
@pytest.mark.filterwarnings("error:The tuning file .* cannot use")
def test_a_stored_winner_changes_the_kernel_of_the_public_call(name, implementation, path, on_an_h100):
    plan = bench_for(name, implementation).plan()
    assert 2 <= len(plan.candidates) <= 14 and plan.candidates[0].config == Config()
    built_in = kernels_in(name, implementation)
    file.save(str(path), plan.key, plan.candidates[1].config)
    lookup.forget()
    assert built_in and kernels_in(name, implementation) != built_in


@pytest.mark.parametrize("name", ["tangent", "decode", "prefill"])
def test_tiles_that_a_kernel_lacks_give_a_warning(name, path, on_an_h100):
    file.save(str(path), bench_for(name, "hopper").plan().key, Config(block_kv=7))
    lookup.forget()
    jax.clear_caches()
    with pytest.warns(UserWarning, match="which this release cannot use"):
        traced(name, "hopper")


@kernels_only
@ampere_on_hopper("tangent", "paged")
@pytest.mark.parametrize("name", [name for name in SEARCHES if name != "prefill"])
def test_every_candidate_is_right(name, backend):
    bench = bench_for(name, backend.name)
    plan = bench.plan()
    bench.prepare()
    bench.load()
    for candidate in plan.candidates:
        bench.compile(candidate.config)
        errors = bench.check(candidate.config)
        assert accuracy.finding(errors, [errors], plan.tolerance) is None, candidate.tiles


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["hopper", "ampere"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=test_compile.pytestmark) for name in SEARCHES if name != "prefill"]
)
def test_every_candidate_compiles(name, implementation, on_an_h100):
    arguments = shapes.parse(SEARCHES[name]).arguments()
    inputs, made = Inputs(**arguments, implementation=implementation), []

    def draw(source):
        made.append(SUBJECTS["cache" if name != "tangent" else name](inputs.call(source)))
        return made[0].arguments(inputs.call(source), inputs.drawing(source))

    drawn, [subject] = jax.eval_shape(draw, inputs.source), made
    for candidate in subject.plan.candidates:
        report = compile_for_h100(functools.partial(subject.run, subject.trying(candidate.config)), *drawn)
        assert not report.serialized and max(report.spill_bytes.values()) < 1024, candidate.tiles


QUERY = jax.ShapeDtypeStruct((2, 1, 2, 16), jnp.float32)
CACHE = KVCache(
    keys=np.zeros((2, 40, 1, 16), "f"), values=np.zeros((2, 40, 1, 16), "f"), lengths=np.array([40, 9])
)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key": QUERY}, ValueError, "key and value must be None with a cache"),
        ({"cache": None}, TypeError, "key must be"),
        ({"cache": {}}, TypeError, "cache must be a KVCache or a PagedKVCache"),
        ({"cache": CACHE.replace(lengths=np.zeros(2, int))}, ValueError, "cache.lengths must be those of a"),
        ({"cache": jax.eval_shape(lambda: CACHE)}, ValueError, "needs the values of all arrays of cache"),
        ({"batch_invariant": True}, ValueError, "batch_invariant must be False"),
        ({"passes": ("backward",)}, ValueError, "has only a forward pass"),
        ({"bias": np.zeros(40, "f")}, TypeError, "unexpected keyword argument 'bias'"),
    ],
)
def test_bad_arguments_with_a_cache(options, error, message, path):
    with pytest.raises(error, match=message):
        tune(
            **{"query": QUERY, "key": None, "value": None, "cache": CACHE, "implementation": "xla"} | options
        )
    assert not path.exists()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:pallas_flash.tune")
def test_tune_stores_winners_for_a_tangent_and_a_packed_step(path, monkeypatch):
    listed = pallas_flash.tools.tune.subjects.listed
    monkeypatch.setattr("pallas_flash.tools.tune.subjects.listed", lambda x: listed(x)[:2])
    monkeypatch.setattr("pallas_flash.tools.tune.candidates._proposals", lambda *_: [])
    x, pool = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((1, 256, 2, 64), (8, 64, 1, 64)))
    tune(x, x, x, passes=("forward",), forward_mode=True, quiet=True)
    assert pallas_flash.explain(x, x, x, forward_mode=True).tuned == ("forward", "tangent")
    table, lengths = np.arange(8, dtype=np.int32).reshape(2, 4), np.array([200, 90], np.int32)
    cache = PagedKVCache(key_pages=pool, value_pages=pool, page_table=table, lengths=lengths)
    tune(x.update(shape=(96, 2, 64)), None, None, cache=cache, new_lengths=[1, 90], quiet=True)
    [*_, entry] = json.loads(path.read_text())["entries"]
    assert entry["pass"] == "cache" and entry["call"]["cache"]["packed"]
