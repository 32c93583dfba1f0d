"""Versions of a few of Python's functions that take their place in the user's code during a trace.

`len(x)`, `int(n)` and `math.sqrt(n)` would force a size into a Python number, `isinstance` would tell a symbolic
size from an int, and `getattr` reads names that the code does not spell out. `isinstance` also tells transformers 4
that a mask is being traced. Otherwise they act as the originals do, so other threads notice nothing.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.capture.builtin_uses import spaces_that_only_call
from torch_modcache.errors import CaptureError
from torch_modcache.guards.code import instructions, is_library
from torch_modcache.guards.guards import STAND_INS
from torch_modcache.guards.watcher import Watcher, state
from torch_modcache.huggingface import version_4
from torch_modcache.plan.expressions import SYMBOLIC, example
from torch_modcache.process.patches import attribute_replaced, entries_replaced

_plain_sqrt = math.sqrt


def _len(value: Any) -> Any:
    is_traced = state.tracing and isinstance(value, internals.FakeTensor) and value.ndim
    return value.shape[0] if is_traced else len(value)


def _isinstance(value: Any, kinds: Any) -> bool:
    if not state.tracing:
        return isinstance(value, kinds)
    if kinds is torch.fx.Proxy and isinstance(value, internals.FakeTensor):
        return version_4.passes_for_a_proxy(sys._getframe(1))
    return isinstance(example(value), kinds)


def _note_name(owner: Any, name: str) -> None:
    if watcher := state.tracing:
        watcher.computed_names.add(name)
        watcher.asks_tensors |= issubclass(type(owner), torch.Tensor) and not hasattr(torch.Tensor, name)


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    _note_name(owner, name)
    return getattr(owner, name, *default)


def _hasattr(owner: Any, name: str) -> bool:
    _note_name(owner, name)
    return hasattr(owner, name)


def _sqrt(number: Any) -> Any:
    return torch.sym_sqrt(torch.sym_float(number)) if isinstance(number, SYMBOLIC) else _plain_sqrt(number)


class _LikeInt(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_size = len(args) == 1 and type(args[0]) is torch.SymInt and state.tracing
        return args[0] if is_size else int(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)


class _Int(metaclass=_LikeInt):
    """Serves for calls and for `isinstance`, and for nothing else."""


_FOR_NAMES = {"getattr": _getattr, "hasattr": _hasattr}
_FOR_SIZES = {"len": _len, "isinstance": _isinstance}
STAND_INS.update(_FOR_NAMES | _FOR_SIZES | {"int": _Int})


@contextmanager
def builtins_replaced(watched: Watcher, has_dynamic_sizes: bool) -> Iterator[None]:
    """`watched` has seen the eager call, and so knows whose code the trace will run."""
    stand_ins: dict[str, Any] = {**_FOR_NAMES, **(_FOR_SIZES if has_dynamic_sizes else {})}
    with ExitStack() as stack:
        for code, space in watched.ran.values():
            if is_library(space.get("__name__")):
                continue
            if has_dynamic_sizes and _may_ask_for_a_numbers_type(code):
                raise CaptureError(f"{code.co_qualname} may ask for the exact type of a size")
            names = stand_ins.keys() & code.co_names
            if version_4.tests_for_a_proxy(space.get("__name__"), code.co_name):
                names.add("isinstance")
            if names := names - space.keys():
                stack.enter_context(entries_replaced(space, {name: STAND_INS[name] for name in names}))
        if has_dynamic_sizes:
            for space in spaces_that_only_call(watched, "int"):
                stack.enter_context(entries_replaced(space, {"int": _Int}))
            stack.enter_context(attribute_replaced(math, "sqrt", _sqrt))
        yield


def _may_ask_for_a_numbers_type(code: CodeType) -> bool:
    """As in `type(n) is int` or `case int()`, where no stand-in can help."""
    if "int" not in code.co_names and "float" not in code.co_names:
        return False
    lines: dict[Any, set[str]] = defaultdict(set)
    for op in instructions(code):
        # As attributes these words mean something else: `x.float().type(dtype)`.
        is_word = op.opname == "LOAD_GLOBAL" or op.argval == "__class__"
        lines[op.positions and op.positions.lineno].add(op.argval if is_word else op.opname)
    return any(words & {"int", "float"} and words & {"type", "__class__", "MATCH_CLASS"} for words in lines.values())
