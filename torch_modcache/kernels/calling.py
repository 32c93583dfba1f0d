"""Calls a kernel from Python, to time it or to test it."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.kernels.instructions import Instructions
from torch_modcache.kernels.library import THREADS, TORCH_FOLDER, kernel_object
from torch_modcache.kernels.operators import Kernel
from torch_modcache.kernels.toolchain import built_once, cxx_compiler, run

_C_TYPES: dict[str, Any] = {"int": ctypes.c_int64, "bool": ctypes.c_int32, "float": ctypes.c_double}
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))


def call_directly(instructions: Instructions, kernel: Kernel, *args: Any) -> torch.Tensor:
    function, handles, given = _function(kernel, instructions), [], list[Any]()
    for kind, value in zip(kernel.parameters.values(), args, strict=True):
        if isinstance(value, torch.Tensor):
            handles.append(internals.aoti.unsafe_alloc_void_ptr_from_tensor(value))
            handle = ctypes.c_void_p(_address_in(handles[-1], None))
            given.append(handle if kind == "Tensor" else ctypes.byref(handle))
        else:
            given.append(None if value is None else _C_TYPES[kind](value))
    result = ctypes.c_void_p()
    status = function(*given, ctypes.byref(result))
    internals.aoti.alloc_tensors_by_stealing_from_void_ptrs(handles)  # which frees them
    if status:
        raise RuntimeError(f"the kernel {kernel.name} has refused its operands")
    tensor: torch.Tensor = internals.aoti.alloc_tensor_by_stealing_from_void_ptr(_capsule_of(result, None, None))
    return tensor


_functions: dict[Any, Callable[..., int]] = {}


def _function(kernel: Kernel, instructions: Instructions) -> Callable[..., int]:
    def link() -> Any:
        library = (compiled := kernel_object(kernel.source, instructions)).with_suffix(".so")
        torch_library = [f"-L{TORCH_FOLDER / 'lib'}", "-ltorch_cpu"]
        run([cxx_compiler(), "-shared", *THREADS, str(compiled), *torch_library, "-o", str(library)])
        return library

    if (key := (kernel, instructions)) not in _functions:
        _functions[key] = ctypes.CDLL(str(built_once(key, link)))[kernel.function]
    return _functions[key]
