"""The direction of imports, which docs/architecture.md describes, and where files belong."""

import ast
import graphlib
from pathlib import Path

from helpers import TESTS

import torch_modcache

PACKAGE = Path(torch_modcache.__file__).parent
# Each may import those that come after it.
LEVELS = """
    __main__ cli selftest demo __init__ api testing serving batching runtime packing text wrapper generation partial
    dispatch planning session precision executor compiler backends capture guards cache checking reporting devices
    native to_onnx passes symbolic plan operators encryption cpp options huggingface spans process plugins digests
    tensor_bytes storages packages internals errors version
""".split()  # noqa: SIM905
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports_of(path):
    """Those inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                package, *parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if package == "torch_modcache":
                    names = (parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"])
                    yield next(name for name in map(".".join, names) if name in MODULES)


def test_imports_point_down():
    def level(module):
        return LEVELS.index(module.partition(".")[0])

    pairs = [(module, other) for module, path in MODULES.items() for other in imports_of(path)]
    assert len(pairs) > 500 and [(module, other) for module, other in pairs if level(other) < level(module)] == []


def test_no_modules_import_each_other():
    graph = {module: set(imports_of(path)) for module, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_folders_of_tests_mirror_the_package():
    """A folder without `__init__.py` would put its files' bare names on the import path."""
    folders = {path.parent for path in TESTS.glob("*/**/test_*.py")}
    mirrored = {folder for folder in folders if (PACKAGE / folder.relative_to(TESTS) / "__init__.py").exists()}
    assert folders - mirrored == {TESTS / "integration"}
    assert all((folder / "__init__.py").exists() for folder in folders)
    assert {path.name for path in TESTS.glob("test_*.py")} <= {
        "test_docs.py",
        "test_layout.py",
        "test_private_names.py",
    }
