"""The back ends, and how to find one by name."""

import pkgutil

from torch_modcache.backends.base import BaseBackend, with_defaults
from torch_modcache.backends.protocol import Backend, Code
from torch_modcache.plan.graph import Graph
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.plugins import load_plugin, plugin_names
from torch_modcache.process.forking import fork_delayed

__all__ = [
    "Backend",
    "BaseBackend",
    "Code",
    "Graph",
    "Interpreter",
    "backend_names",
    "find_backend",
    "register_backend",
    "resolve_backend",
]

ENTRY_POINTS = "torch_modcache.backends"
_BUILT_IN = {
    "native": "torch_modcache.backends.native:NativeBackend",
    "inductor": "torch_modcache.backends.inductor:InductorBackend",
    "inductor-avx2": "torch_modcache.backends.inductor:InductorAvx2Backend",
    "compile": "torch_modcache.backends.torch_compile:TorchCompileBackend",
    "torchscript": "torch_modcache.backends.torchscript:TorchScriptBackend",
    "eager": "torch_modcache.backends.eager:EagerBackend",
    "openvino": "torch_modcache.backends.openvino:OpenVINOBackend",
    "openvino-cpu": "torch_modcache.backends.openvino:OpenVINOOnCpuBackend",
    "onnxruntime": "torch_modcache.backends.onnx:OnnxRuntimeBackend",
    "tensorrt": "torch_modcache.backends.tensorrt:TensorRTBackend",
}
_backends: dict[str, Backend] = {}


def register_backend(backend: Backend) -> None:
    """Makes `wrap(model, backend=backend.name)` work."""
    if isinstance(backend, type) or not isinstance(backend, Backend):
        raise TypeError(f"{backend!r} is not an object with the members of torch_modcache.backends.Backend")
    if backend.name in _BUILT_IN or backend.name == "auto":
        raise ValueError(f"the name {backend.name!r} is taken by a built-in back end")
    _backends[backend.name] = backend


def find_backend(name: str) -> Backend:
    if name not in _backends:
        with fork_delayed(brief=True):  # a child would wait for ever for an import that another thread had begun
            backend = pkgutil.resolve_name(_BUILT_IN[name])() if name in _BUILT_IN else load_plugin(ENTRY_POINTS, name)
        if backend is None:
            raise ValueError(f"unknown back end {name!r}; choose from auto, {', '.join(backend_names())}")
        _backends[name] = backend
    return _backends[name]


def resolve_backend(name: str) -> BaseBackend:
    """As `find_backend`, with every optional member present."""
    return with_defaults(find_backend(name))


def backend_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *plugin_names(ENTRY_POINTS), *_backends]))
