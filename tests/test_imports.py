"""What importing the package does, and which of its modules may import which."""

import ast
import importlib.util
import pathlib
import subprocess
import sys

import pytest

import pallas_flash

PACKAGE = pathlib.Path(pallas_flash.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}

# From the top down. A module imports from its own layer and from those below it.
LAYERS = (
    ("__main__", "check", "flax", "tuning"),
    ("attention", "cache", "explanation", "merge", "packing", "ring"),
    ("sharding",),
    ("autodiff",),
    ("partitioning",),
    ("tuning.file", "tuning.keys", "tuning.lookup"),
    ("dispatch",),
    ("backends",),
    ("backends.mosaic",),
    ("core",),
)


def is_within(module, parent):
    return f"{module}.".startswith(f"{parent}.")


def depth(module):
    if module == "pallas_flash":
        return -1
    matches = [
        n for n, layer in enumerate(LAYERS) for name in layer if is_within(module, f"pallas_flash.{name}")
    ]
    assert matches, f"{module} belongs to no layer"
    return max(matches)


def imports_of(module):
    """The full names that a module imports, inside functions too."""
    path = MODULES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                name = f"{source}.{alias.name}"
                yield source if source in MODULES and name not in MODULES else name


def test_imports_point_down():
    upward = [
        f"{module} imports {imported}"
        for module in MODULES
        for imported in imports_of(module)
        if imported in MODULES and depth(imported) < depth(module)
    ]
    assert not upward


def test_one_module_holds_the_private_jax_imports():
    importers = [m for m in MODULES if any(is_within(name, "jax._src") for name in imports_of(m))]
    assert len(importers) <= 1, importers
    assert all(is_within(module, "pallas_flash.backends.mosaic") for module in importers), importers


@pytest.mark.slow
def test_import_neither_imports_flax_nor_starts_a_device():
    script = (
        "import sys, pallas_flash\n"
        "from jax._src import xla_bridge\n"
        "print('flax' in sys.modules, xla_bridge.backends_are_initialized())"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, text=True
    )
    assert result.stdout.split() == ["False", "False"], result.stderr
