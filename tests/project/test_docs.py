"""Runs the Python snippets of the manual, and holds its tables and recipes to the code."""

import contextlib
import functools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_flash
from tests.backends.compiled import test_compile
from tests.support.absent_gpu import absent_gpus
from tests.support.backends import also_interpreted
from tests.support.harness import on_cpu
from tests.support.host_devices import on_eight_devices

ROOT = pathlib.Path(__file__).parents[2]
PAGES = {page.name: page for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])}
QUICK = ("README.md", "interface.md", "training.md", "serving.md")


def snippets(name):
    return re.findall(r"```python\n(.*?)```", PAGES[name].read_text(), re.DOTALL)


@functools.cache
def run(name):
    """The snippets of one page share their variables."""
    variables = {"__name__": __name__}
    for snippet in snippets(name):
        exec(snippet, variables)
    return variables


def assert_runs_without_nan(name):
    arrays = {key: x for key, x in run(name).items() if isinstance(x, jax.Array)}
    floating = {key: x for key, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    assert [key for key, x in floating.items() if not np.isfinite(np.asarray(x, np.float32)).all()] == []


def pages_with_snippets(with_mesh):
    names = [
        name for name in PAGES if snippets(name) and ("make_mesh" in "".join(snippets(name))) == with_mesh
    ]
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", pages_with_snippets(with_mesh=False))
def test_snippets_run(name, monkeypatch, tmp_path):
    with contextlib.ExitStack() as stack:
        if "tune(" in "".join(snippets(name)):  # On a GPU, it would compile every candidate's kernel.
            monkeypatch.setenv("PALLAS_FLASH_TUNING_FILE", str(tmp_path / "tuning.json"))
            stack.enter_context(on_cpu())
        assert_runs_without_nan(name)


@pytest.mark.parametrize("name", pages_with_snippets(with_mesh=True))
@on_eight_devices
def test_snippets_with_a_mesh_run(name):
    assert_runs_without_nan(name)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    def leads_somewhere(path, heading):
        target = PAGES[name].parent / path if path else PAGES[name]
        if not heading or not target.exists():
            return target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[name].read_text())
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w.]+)\)", PAGES["README.md"].read_text())
    assert PAGES.keys() - {"README.md", *listed} == set()


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2)])
@pytest.mark.parametrize(
    ("causal", "left", "right"),
    [(True, -1, -1), (True, 1, 3), (False, -1, 1), (False, 0, -1), (False, -1, -1)],
)
def test_the_stand_in_for_flash_attn_has_its_conventions(queries, keys, causal, left, right):
    """Scores are zero but for ALiBi, and one-hot values give the weights back."""
    ahead = np.arange(keys) - (np.arange(queries)[:, None] + keys - queries)
    visible = (
        ((ahead <= 0) | (not causal)) & ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    )
    weights = visible * np.exp(-0.5 * np.abs(ahead))
    query, value = np.zeros((1, queries, 1, keys), np.float32), np.eye(keys, dtype=np.float32)[None, :, None]
    options = {"alibi_slopes": np.array([0.5]), "implementation": "xla", "precision": "highest"}
    attend = run("migrating.md")["flash_attn_func"]
    actual = attend(query, value, value, causal=causal, window_size=(left, right), **options)[0, :, 0]
    np.testing.assert_allclose(actual, weights / np.maximum(weights.sum(1, keepdims=True), 1e-9), atol=1e-5)


@pytest.mark.slow
@also_interpreted
def test_the_recipe_for_a_mask(backend, monkeypatch):
    """The queries see whole, partial and empty blocks."""
    rng, first = np.random.default_rng(0), np.arange(264, dtype=np.int32).reshape(1, 1, -1, 1)
    query, key = (rng.normal(size=(1, length, 1, 64)).astype(np.float16) for length in (264, 392))

    def train(**options):
        attend = functools.partial(pallas_flash.dot_product_attention, implementation=backend.name, **options)
        output, pull_back = jax.vjp(attend, query, key, key)
        return output, *pull_back(output)

    expected = jax.jit(lambda: train(mask=np.arange(392) >= first))()
    monkeypatch.setattr("pallas_flash.api.attention.DenseMask", run("architecture.md")["FirstKeys"])
    for ours, dense in zip(jax.jit(lambda: train(mask=first[..., 0, :, 0]))(), expected, strict=True):
        np.testing.assert_allclose(np.float32(ours), np.float32(dense), rtol=2e-3, atol=1e-4)


def call(size=64, value_size=None, dtype=jnp.bfloat16, batch=(1,), **options):
    sizes = size, size, value_size or size
    return [jax.ShapeDtypeStruct((*batch, 256, 2, n), dtype) for n in sizes], options


PER_HEAD, SCORES = np.ones(2, np.float32), np.ones((256, 256), bool)
# By how a row of the table in docs/backends.md starts.
FEATURES = {
    "bfloat16": [call(), call(dtype=jnp.float16)],
    "float32, with": [call(dtype=jnp.float32)],
    "float32 at": [call(dtype=jnp.float32, precision="highest")],
    "Head sizes up to 128": [call(128)],
    "Head sizes up to 512": [call(256), call(512)],
    "Larger heads": [call(520)],
    "Values with": [call(value_size=32)],
    "Several batch axes": [call(batch=(2, 2))],
    "Causal": [
        call(is_causal=True, query_seq_lengths=[9], bias=SCORES, mask=SCORES, local_window_size=(9, 0))
    ],
    "Any window": [call(local_window_size=9), call(query_offset=1), call(segment_ids=np.arange(256))],
    "Soft cap": [
        call(logits_soft_cap=9.0),
        call(alibi_slopes=PER_HEAD),
        call(sinks=PER_HEAD),
        call(dropout_rate=0.5, dropout_rng=np.zeros(2, np.uint32)),
        call(scale=jax.ShapeDtypeStruct((), jnp.float32)),
    ],
    "[User": [call(score_mod=lambda s, *_: 2 * s), call(mask_mod=lambda b, h, i, j: i != j)],
    "[`block_mask": [call(block_mask=pallas_flash.BlockMask.from_indices([0], block_size=64))],
    "`return_max": [
        call(return_max_logit=True),
        call(local_window_size=(jax.ShapeDtypeStruct((), jnp.int32), 0)),
        call(logits_soft_cap=jax.ShapeDtypeStruct((), jnp.float32)),
    ],
    "`deterministic": [call(deterministic_backward=True), call(precise_backward=True)],
    "`forward_mode": [call(forward_mode=True)],
    "[`quantization": [call(quantization=pallas_flash.FP8())],
}


def support(implementation, arrays, options):
    try:
        chosen = pallas_flash.explain(*arrays, implementation=implementation, **options).implementation
    except ValueError as error:
        assert "cannot run this call" in str(error)
        return "no"
    return "yes" if chosen == implementation else chosen


@pytest.mark.slow
class TestFeaturesByBackend:
    pytestmark = test_compile.pytestmark

    @pytest.mark.parametrize("implementation", ["hopper", "ampere", "blackwell", "xla", "cudnn"])
    def test_column(self, implementation):
        table = (
            PAGES["backends.md"].read_text().partition("## Features by backend\n\n")[2].partition("\n\n")[0]
        )
        names, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        with jax.default_device(absent_gpus("sm_100" if implementation == "blackwell" else "sm_90")[0]):
            for row, (start, calls) in zip(rows, FEATURES.items(), strict=True):
                cell = row[names.index(implementation)]
                expected = "yes" if cell in ("simulated", "its own limit") else cell
                assert row[0].startswith(start)
                assert {support(implementation, *each) for each in calls} == {expected}, row[0]
