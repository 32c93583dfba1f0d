"""An accelerator written in Python. Its tensors are of their own device type, and refuse to mix with the CPU's.

A process can register only one, and for good, so only scripts import this.
"""

import weakref
from typing import ClassVar

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten


class Card:
    name = "toy:0"
    lost = False
    full = False
    uploads = downloads = 0
    tensors: ClassVar = weakref.WeakValueDictionary()


class _Module:
    is_initialized = is_available = staticmethod(lambda: True)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    _is_in_bad_fork = staticmethod(lambda: False)
    manual_seed_all = staticmethod(lambda seed: None)


_setup_privateuseone_for_python_backend("toy", _Module())


class ToyTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, contents):
        layout = {"strides": contents.stride(), "storage_offset": contents.storage_offset(), "dtype": contents.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, contents.shape, device=Card.name, **layout)
        tensor._contents = contents
        Card.tensors[id(tensor)] = tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return compute(func, args, kwargs or {})


def compute(func, args, kwargs):
    if Card.lost:
        raise RuntimeError("toy error: the device is gone")
    if Card.full and (func is aten.addmm.default or kwargs.get("dtype") is torch.uint8):  # the second is a probe
        raise torch.OutOfMemoryError("toy is out of memory")
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_host = [tensor for tensor in tensors if not isinstance(tensor, ToyTensor) and tensor.ndim]
    if on_host and func is not aten.copy_.default:
        raise RuntimeError(f"{func}: expected all tensors to be on the same device")
    leaves = kwargs.get("device") == torch.device("cpu")
    Card.uploads += bool(on_host)
    Card.downloads += leaves
    plain_args, plain_kwargs = tree_map(lambda x: x._contents if isinstance(x, ToyTensor) else x, (args, kwargs))
    if "device" in plain_kwargs:
        plain_kwargs["device"] = "cpu"
    result = func(*plain_args, **plain_kwargs)
    if func._schema.is_mutable:
        return kwargs.get("out", args[0])
    return result if leaves else tree_map(lambda x: ToyTensor(x) if isinstance(x, torch.Tensor) else x, result)


_library = torch.library.Library("aten", "IMPL")
for _operator in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start):
    _library.impl(_operator, lambda *args, func=_operator, **kwargs: compute(func, args, kwargs), "PrivateUse1")
