"""TensorRT needs a GPU. Without one, our calls are checked against the source in Torch-TensorRT's real wheel."""

import ast
import contextlib
import subprocess
import sys
import types
import zipfile

import pytest
import torch
from helpers import check, stack, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.backends import tensorrt
from torch_modcache.backends.tensorrt import TensorRTBackend

aten = torch.ops.aten


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    release = ".".join(torch.__version__.split(".")[:2])
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "-d", str(folder)]
    if subprocess.run([*command, f"torch-tensorrt=={release}.*"], capture_output=True).returncode:
        pytest.skip(f"no wheel of torch-tensorrt {release} can be had")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        yield lambda path: ast.parse(wheel.read(f"torch_tensorrt/{path}"))


def function(tree, name):
    return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == name).args


def imported(tree):
    return {alias.name for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names}


@pytest.fixture
def calls(monkeypatch):
    """Stands in for the library on the CPU, and runs the program that it is given."""
    seen = []

    def compile_program(program, **options):
        seen.append((program, options))
        program.run_decompositions()
        return program.module()

    modules = {
        "torch_tensorrt": types.SimpleNamespace(dynamo=types.SimpleNamespace(compile=compile_program)),
        "torch_tensorrt.dynamo.conversion._ConverterRegistry": types.SimpleNamespace(
            DYNAMO_CONVERTERS={aten.relu.default}
        ),
        "torch_tensorrt.dynamo.lowering": types.SimpleNamespace(get_decompositions=lambda: {aten.addmm.default: None}),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(TensorRTBackend, "serves", lambda *_: True)
    monkeypatch.setattr(TensorRTBackend, "unavailable", lambda *_: None)
    return seen


@pytest.mark.slow
def test_our_calls_fit_the_real_signatures(source, calls, cache):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 4), nn.ReLU())
    fast = wrap(model, backend="tensorrt", strict=True)
    for size in (2, 3, 4):
        check(fast, model, torch.randint(10, (size,)), share=0.85)  # it lacks the embedding
    assert [subgraph.backend for subgraph in modcache.report(fast).subgraphs] == ["eager", "tensorrt"]
    assert len(calls) == 3 and not list(cache.glob("code-*"))
    program, options = calls[-1]
    assert len(program.state_dict) == 2 and [tuple(example.shape) for example in options["arg_inputs"]] == [(4, 8)]

    # It swallows keywords that it does not know, so each of ours must be declared.
    declared = function(source("dynamo/_compiler.py"), "compile")
    assert declared.args[0].arg == "exported_program"
    assert options.keys() - {"attn_bias_is_causal"} <= (keywords := {argument.arg for argument in declared.kwonlyargs})
    assert options["attn_bias_is_causal"] is False and not any("causal" in name for name in keywords - options.keys())
    reloading = function(source("dynamo/runtime/_TorchTensorRTModule.py"), "__init__")
    assert "settings" in {argument.arg for argument in reloading.kwonlyargs}
    assert "CompilationSettings" in imported(source("dynamo/__init__.py")) and "Device" in imported(
        source("__init__.py")
    )
    assert "compile" in imported(source("dynamo/__init__.py"))
    assert "get_decompositions" in imported(source("dynamo/lowering/__init__.py"))
    decompositions = function(source("dynamo/lowering/_decompositions.py"), "get_decompositions")
    assert len(decompositions.args) == len(decompositions.defaults)
    registry = source("dynamo/conversion/_ConverterRegistry.py")
    assert "DYNAMO_CONVERTERS" in {node.id for node in ast.walk(registry) if isinstance(node, ast.Name)}
    assert "Target" in ast.unparse(function(registry, "__contains__").args[1].annotation)


@pytest.mark.parametrize(("precision", "disabled"), [("tf32", False), ("ieee", True)])
def test_torchs_new_precision_setting(calls, set_precision, precision, disabled):
    set_precision(torch.backends.cuda.matmul, precision)
    set_precision(torch.backends.cudnn.conv, precision)
    check(wrap(model := nn.Linear(8, 4), backend="tensorrt", strict=True), model, torch.randn(2, 8))
    assert calls[-1][1]["disable_tf32"] is disabled


def test_a_build_leaves_is_compiling_false(calls, monkeypatch):
    flags, forward = [], tensorrt._WithWeights.forward

    def noting(self, *inputs):
        flags.append((torch.compiler.is_compiling(), torch.compiler.is_exporting()))  # which all threads share
        return forward(self, *inputs)

    monkeypatch.setattr(tensorrt._WithWeights, "forward", noting)
    check(wrap(model := nn.Linear(8, 4), backend="tensorrt", strict=True), model, torch.randn(2, 8))
    assert set(flags) == {(False, False)} and type(torch.compiler) is types.ModuleType


def test_an_engine_is_reloaded_and_run_on_its_own_gpu(calls, monkeypatch):
    current, seen = [], []

    @contextlib.contextmanager
    def device(name):
        current.append(name)
        yield
        current.pop()

    def module(data, inputs, outputs, *, settings):
        seen.append((*current, settings))
        return lambda x: (seen.append(tuple(current)), x)[1]

    monkeypatch.setattr(torch.cuda, "device", device)
    library = sys.modules["torch_tensorrt"]
    library.Device, library.dynamo.CompilationSettings = dict, dict
    library.dynamo.runtime = types.SimpleNamespace(TorchTensorRTModule=module)
    saved = b'{"inputs": ["x"], "outputs": ["y"], "fed": [0], "order": [0]}\nengine'
    TensorRTBackend().load(b"", None, "cuda:1")({}, {}, saved)([torch.ones(1)])
    assert seen == [("cuda:1", {"device": {"gpu_id": 1}}), ("cuda:1",)]


@pytest.mark.cuda
def test_on_a_gpu():
    pytest.importorskip("torch_tensorrt")
    check(fast := wrap(model := stack().cuda(), backend="tensorrt", strict=True), model, torch.randn(3, 8).cuda())
    assert "tensorrt" in {subgraph.backend for subgraph in modcache.report(fast).subgraphs}
