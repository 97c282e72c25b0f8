"""Runs every test that takes the `backend` fixture over the backends of `tests/support/backends.py`."""

import os
import shutil
import sysconfig

# These are read when JAX starts a device. Parallel workers share one GPU, and tuning XLA's matmuls would
# take longer than the tests that use them.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}".strip()
# An interpreted warpgroup that waits on a barrier blocks a thread of XLA's CPU pool. The pool has one thread
# per core by default, and a pair of Blackwell blocks can hold 17, so the rest might never get to run.
os.environ["PJRT_NPROC"] = str(max(20, os.cpu_count() or 1))
# Tests neither read nor write the developer's own tuning file.
os.environ["PALLAS_FLASH_TUNING_FILE"] = ""
# Without a driver, JAX's CUDA plugin loads only if it is not asked for a device. Then it can still compile.
if not shutil.which("nvidia-smi") and not os.path.exists("/dev/nvidiactl"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # Spills depend on the version of ptxas, so the pinned one goes first.
    os.environ["PATH"] = f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin{os.pathsep}{os.environ['PATH']}"

import jax
import pytest

from tests.support import backends

# On a GPU these take longest. They start first, so that no worker is left with them at the end.
LONGEST = ("tests/tools/", "tests/api/test_large.py", "tests/core/test_expressions.py")


def pytest_configure(config):
    config.addinivalue_line("markers", "runs_on(places): where a test that takes `backend` runs")
    config.addinivalue_line("markers", "quick(*backends, **cases): what `make test` runs without a GPU")
    config.addinivalue_line(
        "markers", "ampere_on_hopper(*cases): those that Hopper runs on Ampere's kernels too"
    )
    config.addinivalue_line("filterwarnings", "error::pallas_flash.FallbackWarning")
    if config.getoption("markexpr") == "gpu":
        config.option.maxschedchunk = 1  # Or xdist gives one worker a whole run of neighbouring tests.


def pytest_collection_modifyitems(config, items):
    if config.getoption("markexpr") == "gpu":
        items.sort(key=lambda item: [not item.nodeid.startswith(path) for path in LONGEST])


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Sees all the cases of one test function, whichever of them the command line selects."""
    items = yield
    if isinstance(items, list):
        items = [item for item in items if _is_meant_for_its_backend(item)]
        _leave_only_the_named_quick(items)
    return items


def _leave_only_the_named_quick(items):
    """Marks as slow what `backends.quick` leaves out, and refuses a name that matches no test."""
    marker = items[0].get_closest_marker("quick") if items else None
    every_case, by_name = (marker.args, marker.kwargs) if marker else ((), {})
    wanted = {(name, None) for name in every_case}
    wanted |= {(name, case) for name, cases in by_name.items() for case in cases}
    found = set()
    for item in items:
        backend = _backend_of(item)
        if backend is None or backend.place is backends.Place.HARDWARE or item.get_closest_marker("slow"):
            continue
        matches = wanted & {(backend.name, None), (backend.name, _case_of(item))}
        found |= matches
        if not matches and (backend.place is backends.Place.INTERPRETER or backend.name in by_name):
            item.add_marker(pytest.mark.slow)
    if missing := wanted - found:
        raise pytest.Collector.CollectError(
            f"{items[0].originalname}: `quick` names {sorted(missing, key=str)}, but no such case runs "
            "without a GPU, or it is marked slow"
        )


def _case_of(item):
    """What stands between the brackets of the test's name, less the backend."""
    return f"-{item.callspec.id}-".replace(f"-{_backend_of(item).id}-", "-", 1)[1:-1]


def _backend_of(item):
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return backend if isinstance(backend, backends.Backend) else None


def _is_meant_for_its_backend(item):
    if (backend := _backend_of(item)) is None:
        return True
    sample = item.get_closest_marker("ampere_on_hopper")
    is_second_family = backend.id == "ampere" and backends.compute_capability() == "9.0"
    if sample and is_second_family and _case_of(item) not in sample.args:
        return False
    marker = item.get_closest_marker("runs_on")
    return backend.place in (marker.kwargs["places"] if marker else backends.DEFAULT_PLACES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("model") and item.config.getoption("markexpr") != "model":
        pytest.skip("downloads a model: select it with -m model")
    if item.get_closest_marker("gpu") and backends.compute_capability() is None:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=[pytest.param(b, id=b.id, marks=b.marks) for b in backends.BACKENDS])
def backend(request):
    if reason := request.param.why_unavailable():
        pytest.skip(reason)
    # JAX keeps a pass's trace for equal shapes, so a patch would go unseen, or outlive its test.
    forget = jax.clear_caches if "monkeypatch" in request.fixturenames else lambda: None
    forget()
    request.addfinalizer(forget)
    with request.param.activated():
        yield request.param
