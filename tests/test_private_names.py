"""Other libraries' private names stand in `internals.py` and `huggingface`, where an upgrade can be checked."""

import ast
import re
from pathlib import Path

import pytest
import torch

import torch_modcache
from torch_modcache import internals

PACKAGE = Path(torch_modcache.__file__).parent
SOURCES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.relative_to(PACKAGE).parts[0] not in ("internals.py", "huggingface")
}
OF_PYTHON = """
    _abc_ _asdict _at_fork_reinit _bootstrap _bootstrap_external _current_frames _exit _fields _find_and_load
    _frozen_importlib _frozen_importlib_external _getframe _getmembers _io _make _queue _random _replace _socket
""".split()  # noqa: SIM905
# Each of these files is the only one that knows its library so well.
OF_OTHER_LIBRARIES = {
    "backends/openvino.py": {"_support_dict"},
    "backends/tensorrt.py": {"_ConverterRegistry"},
    "devices/openvino.py": {"_DEVICE_TOTAL_MEM_SIZE"},
    "encryption/checkpoints.py": {"_core", "_reconstruct"},
    "guards/snapshot.py": {"_bit_generator"},
}
# Not the end of a longer name, as in a suffix of one letter or in a regular expression.
PRIVATE = re.compile(r"(?<![\w*+|)\]?])_(?:C\b|[A-Za-z]\w+)")
MODULE_OF_HUGGING_FACE = re.compile(r"(transformers|diffusers|peft|sentence_transformers)\.[\w.]*")
HOOKS_OF_TORCH = {*dir(torch.nn.Module()), *dir(torch.Tensor), *dir(internals.TorchDispatchMode)}


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr
        elif isinstance(node, ast.Assign | ast.Dict) and re.search(r"^__slots__ =|'__slots__':", ast.unparse(node)):
            yield from (one.value for one in ast.walk(node) if isinstance(one, ast.Constant))


OURS = {name for tree in SOURCES.values() for name in defined_in(tree)}


def foreign_names_in(tree):
    """Private names that the package does not define. Text may name an operator, since graphs store those."""
    # A docstring is prose, and text that follows a field in an f-string is the end of a longer name.
    skipped = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    skipped |= {id(part) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values[1:]}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_of_torch = re.match(r"(torch|aten|nn|fx)\.[\w.]*$", ast.unparse(node))
            is_hook = node.attr in HOOKS_OF_TORCH and ast.unparse(node.value) != "self"
            yield from (name for name in PRIVATE.findall(node.attr) if is_of_torch or is_hook or name not in OURS)
        elif isinstance(node, ast.Import | ast.ImportFrom) and "torch_modcache" not in ast.unparse(node):
            yield from PRIVATE.findall(" ".join([getattr(node, "module", ""), *(one.name for one in node.names)]))
        elif isinstance(node, ast.ClassDef) and re.search("Module|Tensor|Mode", " ".join(map(ast.unparse, node.bases))):
            methods = {one.name for one in node.body if isinstance(one, ast.FunctionDef)}
            yield from filter(PRIVATE.fullmatch, methods & HOOKS_OF_TORCH)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in skipped:
            is_of_torch = node.value.startswith("torch.")
            for name in PRIVATE.findall(node.value):
                if is_of_torch or not (name in OURS or hasattr(torch.ops.aten, name)):
                    yield name
            if MODULE_OF_HUGGING_FACE.fullmatch(node.value):
                yield node.value


def test_private_names_of_other_libraries_stand_in_one_place():
    found = [
        (file, name)
        for file, tree in SOURCES.items()
        for name in set(foreign_names_in(tree)) - {*OF_PYTHON, *OF_OTHER_LIBRARIES.get(file, ())}
        if not name.startswith("_modcache")
    ]
    assert len(SOURCES) > 200 and found == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("torch._C.parse_ir(text)", "_C"),
        ("from torch._dynamo import config", "_dynamo"),
        ("aten._unsafe_view.default", "_unsafe_view"),
        ("tensor._version", "_version"),
        ("self._forward_hooks.clear()", "_forward_hooks"),
        ("getattr(model, '_init_weights')", "_init_weights"),
        ("module == 'torch._tensor'", "_tensor"),
        ("sys.modules['transformers.cache_utils']", "transformers.cache_utils"),
        ("class Ours(nn.Module):\n    def _apply(self): ...", "_apply"),
    ],
)
def test_each_way_to_use_one_is_found(source, name):
    assert list(foreign_names_in(ast.parse(source))) == [name]
