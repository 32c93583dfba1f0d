"""Facts about Python code: who wrote it, what it names, and a digest that ignores where it stands."""

import dis
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from types import CodeType
from typing import Any

from torch_modcache.digests import digest

_LIBRARIES = frozenset({"torch", "numpy", "sympy", "typing_extensions", "torch_modcache"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
# An environment may be layered on others, whose folders `site` does not list.
_FOLDERS_OF_PACKAGES = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_OFTEN_RUN_FROM_A_CHECKOUT = frozenset({"transformers", "diffusers"})


@cache
def is_library(module_name: str | None) -> bool:
    """Whether a module's behaviour follows from version numbers, so that its code and state need no guard."""
    package = (module_name or "").partition(".")[0]
    if package in sys.stdlib_module_names:
        # A user's own code.py or types.py is not the standard library's.
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith(_STANDARD_LIBRARY)
    return package in _LIBRARIES and module_name != "torch_modcache.demo.model"


def is_the_programs(module_name: str | None) -> bool:
    """Whether a module belongs to no installed package."""
    if is_library(module_name) or (module_name or "").partition(".")[0] in _OFTEN_RUN_FROM_A_CHECKOUT:
        return False
    file = str(getattr(sys.modules.get(module_name or ""), "__file__", None))
    return not (file.startswith(_INSTALLED) or any(folder in file for folder in _FOLDERS_OF_PACKAGES))


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


@lru_cache(maxsize=4096)
def operands(code: CodeType, *opcodes: str) -> frozenset[str]:
    """The names that the given instructions use, in the code and in the functions that it defines."""
    # Taking code apart is slow, and most of it has none of these instructions.
    numbers = {dis.opmap.get(name) for name in opcodes}
    parts = (nested for nested in with_nested(code) if not numbers.isdisjoint(nested.co_code[::2]))
    return frozenset(op.argval for nested in parts for op in instructions(nested) if op.opname in opcodes)


@lru_cache(maxsize=256)
def instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def strings_in(constants: tuple[Any, ...] | frozenset[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str) and constant.isidentifier():
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from strings_in(constant)


def code_digest(code: CodeType) -> str:
    """Covers what the code does. File names, line numbers and comments are left out."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    shape = (code.co_code, code.co_exceptiontable, code.co_names, code.co_freevars, arguments)
    return digest(repr(shape) + _constant(code.co_consts))


def _constant(value: Any) -> str:
    if isinstance(value, CodeType):
        return code_digest(value)
    if isinstance(value, tuple):
        return f"({','.join(map(_constant, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(_constant, value)))}}}"
    return repr(value)
