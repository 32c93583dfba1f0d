"""Loads the prebuilt library. src/interface.h describes its functions."""

import ctypes
import enum
import os
from array import array
from collections.abc import Iterable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint64, c_void_p
from functools import cache
from itertools import count, takewhile
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.errors import ModcacheError
from torch_modcache.native import build

FILE = build.LIBRARY
VARIANT_VARIABLE = "TORCH_MODCACHE_KERNELS"
_INTERFACE_VERSION = 3
_NOT_BUILT = (
    "torch-modcache was installed without its native library. Install its manylinux wheel, or install it again with "
    "GCC or clang on PATH; `pip install --verbose --no-cache-dir` shows why a build fails"
)
_STALE = "the native library was built from other sources. Run `make library`, or install torch-modcache again"


class Status(enum.IntEnum):
    DONE = 0
    FAILED = 1
    PAUSED = 2
    NEEDS_OPERATOR = 3


class Stop(ctypes.Structure):
    _fields_ = (
        ("call", c_void_p),
        ("stage", c_int64),
        ("number", c_int64),
        ("sizes", POINTER(c_int64)),
        ("operand_count", c_int64),
        ("operands", POINTER(c_void_p)),
    )


class NativeError(RuntimeError):
    """The library has refused a program, or a step has refused its operands."""


class MissingLibrary(ModcacheError):
    pass


_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "error": (c_char_p, []),
    "open": (c_int, []),
    "variant": (c_char_p, [c_int64]),
    "use_variant": (c_int, [c_char_p]),
    "load_program": (c_void_p, [c_char_p, c_int64]),
    "operand_count": (c_int64, [c_void_p, c_int64]),
    "bind_operator": (c_int, [c_void_p, c_int64, c_char_p]),
    "free_program": (None, [c_void_p]),
    "join": (c_void_p, [c_void_p, c_int64, c_int64, c_int64, c_int64, c_void_p, c_int64]),
    "free_sequence": (None, [c_void_p]),
    "run": (c_int, [c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_int, POINTER(Stop)]),
    "resume": (c_int, [POINTER(Stop), c_void_p, c_int64]),
    "abandon": (None, [POINTER(Stop)]),
    "new_cache": (c_void_p, [c_void_p, c_int64, c_int64]),
    "append_rows": (c_int, [c_void_p, c_void_p, c_int64]),
    "view_of_cache": (c_void_p, [c_void_p]),
    "free_cache": (None, [c_void_p]),
    "add_cache": (c_int, [c_void_p, c_void_p, c_void_p, c_int64]),
    "run_on_caches": (c_int, [*[c_void_p] * 3, c_int64, *[c_void_p] * 4, c_int, POINTER(Stop)]),
    "keep_rows": (c_int, [c_void_p, c_int64]),
    "best_tokens": (c_int, [c_void_p, c_void_p, c_int64]),
    "adjust_scores": (c_int, [c_void_p, c_void_p, c_int64, c_void_p, c_int64]),
    "draw_mask": (c_int64, [c_void_p, c_int64, c_uint64, c_void_p, c_int64]),
    "read_words": (None, [c_void_p, c_int64, c_void_p]),
    "words_are": (c_int, [c_void_p, c_int64, c_char_p]),
}
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_void_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_address_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class Library:
    def __init__(self) -> None:
        if not FILE.exists():
            raise MissingLibrary(build.unsupported_system() or _NOT_BUILT)
        self.c = ctypes.CDLL(str(FILE))
        if _is_stale(self.c):
            raise MissingLibrary(_STALE)
        if self.c.modcache_interface_version() != _INTERFACE_VERSION:
            raise MissingLibrary("the native library is of another release; install torch-modcache again")
        for name, (result, parameters) in _SIGNATURES.items():
            function = getattr(self.c, f"modcache_{name}")
            function.restype, function.argtypes = result, parameters
        if self.c.modcache_open():
            raise self.error()
        if not _tensors_are_single_pointers():
            raise MissingLibrary("the native library does not know how this torch holds its tensors")
        self.variants = [name.decode() for name in takewhile(bool, map(self.c.modcache_variant, count()))]
        if not self.variants:
            raise MissingLibrary("the native library needs a processor with AVX2")
        self.use_variant(os.environ.get(VARIANT_VARIABLE) or _best_of(self.variants))

    def use_variant(self, name: str) -> None:
        """Weights that are prepared already serve only the variant that prepared them."""
        if self.c.modcache_use_variant(name.encode()):
            problem = "cannot run here" if any(name in names for names in build.VARIANTS.values()) else "are unknown"
            choices = ", ".join(self.variants)
            raise ValueError(f"the kernels {name!r} {problem}; unset ${VARIANT_VARIABLE}, or choose from {choices}")
        self.variant = name

    def error(self) -> NativeError:
        return NativeError(self.c.modcache_error().decode(errors="replace"))


def _is_stale(loaded: ctypes.CDLL) -> bool:
    """As in a checkout that has changed since it was built. A bundled program may have no sources to compare with."""
    if not hasattr(loaded, "modcache_sources_digest"):
        return True
    loaded.modcache_sources_digest.restype = c_char_p
    sources = build.read_sources()
    return bool(sources) and loaded.modcache_sources_digest().decode() != build.sources_digest(sources)


def _best_of(variants: list[str]) -> str:
    """They keep to AVX2 where torch does, as it can be told to with ATEN_CPU_CAPABILITY."""
    narrow = [name for name in variants if name in ("avx2", "avx2_vnni")]
    return (variants if torch.backends.cpu.get_cpu_capability() == "AVX512" else narrow or variants)[-1]


@cache
def _opened() -> Library | str:
    try:
        return Library()
    except MissingLibrary as missing:
        return str(missing)
    except (OSError, NativeError) as error:
        return f"the native library does not load: {error}"


def library() -> Library:
    if isinstance(opened := _opened(), str):
        raise MissingLibrary(opened)
    return opened


def why_missing() -> str | None:
    return opened if isinstance(opened := _opened(), str) else None


def tensor_array(tensors: Iterable[torch.Tensor]) -> "array[int]":
    """As C++ holds an array of tensors. The caller keeps them alive."""
    return array("Q", list(map(internals.tensor_impl, tensors)))


def take_tensors(handles: Iterable[int]) -> list[torch.Tensor]:
    capsules = [_new_capsule(handle, None, None) for handle in handles]
    tensors: list[torch.Tensor] = internals.aoti.alloc_tensors_by_stealing_from_void_ptrs(capsules)
    return tensors


def _tensors_are_single_pointers() -> bool:
    """Torch's own way to get a handle is ten times slower than `tensor_array`, which this checks against it."""
    with internals.no_modes():
        tensor = torch.empty(1, device="cpu")
        capsule = internals.aoti.unsafe_alloc_void_ptr_from_tensor(tensor)
        pointer = c_void_p.from_address(_address_in(capsule, None)).value
        internals.aoti.alloc_tensor_by_stealing_from_void_ptr(capsule)  # which frees it
    return bool(pointer == internals.tensor_impl(tensor))
