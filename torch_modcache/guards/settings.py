"""What forward asks of torch, NumPy and the standard library, whose own state the walk does not enter.

A question to torch or NumPy, such as `torch.get_num_threads()`, is asked again before each call. Any other function of
the standard library must be known to depend on its arguments alone, or else forward runs as Python.
"""

import builtins
import json
import logging
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.guards.code import is_library, operands
from torch_modcache.guards.structure import PLAIN

# The modules whose functions a trace may run. It still stops at their input, output and use of the clock.
_STATELESS = frozenset(
    """
    abc ast base64 binascii bisect blake2 builtins cmath codecs collections collections_abc colorsys contextlib copy
    copyreg dataclasses difflib enum fnmatch fractions frozen_importlib functools genericpath hashlib heapq importlib
    inspect itertools json keyword logging math ntpath numbers operator os pathlib posixpath pprint re reprlib sre
    statistics string struct textwrap types typing unicodedata warnings weakref zlib
    """.split()  # noqa: SIM905
)
_HARMLESS = frozenset({"exc_info", "fspath", "intern"})
_QUESTION = re.compile(r"_?(get|is_|are_|has_|current_)|.*_(count|enabled|available|allocated|reserved)$|initial_seed")
# Each is part of the kind of a call, or tells whether another tracer is at work, and then no plan is used.
_COVERED = re.compile(
    r"_?(is|get|set|are)_(grad_enabled|inference_mode_enabled|(any_)?autocast_(cpu_)?enabled|default_(dtype|device)"
    r"|deterministic_algorithms_enabled|\w*(compiling|exporting|scripting|tracing|capturing)\w*|in_onnx_export"
    r"|torch_function\w*|tensor|storage|(cudnn|mkldnn|\w+_sdp)_enabled)$|_?has_torch_function"
)
_AUTOCAST_DEVICES = ("cpu", "cuda")
_LEVEL_TESTS = (logging.Logger.isEnabledFor.__code__, logging.Logger.getEffectiveLevel.__code__)
_NO_SETTINGS = frozenset(
    {"modules", "path", "environ", "stdin", "stdout", "stderr"}  # of sys and os
    | {"pi", "e", "tau", "inf", "nan", "newaxis", "NotImplemented", "Ellipsis"}
)
_STORABLE = (type(None), bool, int, float, str, torch.device)
_UNANSWERED = "?"

_ever_asked: set[str] = set()


class Questions:
    """Collects those of one watched call, each as "module:function[arguments]"."""

    def __init__(self, in_trace: bool) -> None:
        self.asked: set[str] = set()
        self.unwatchable: str | None = None  # the first function whose answer no guard can get
        self._in_trace, self._has_autocast = in_trace, internals.any_autocast_enabled()

    def note_c_call(self, function: Any, frame: FrameType) -> None:
        if function is warnings.warn and not is_library(frame.f_globals.get("__name__")):
            categories = _categories_named_in(frame)
            self._note(__name__, "are_warnings_repeated", categories)
            if self._in_trace and are_warnings_repeated(*categories):
                self.unwatchable = self.unwatchable or "warnings.warn, with a filter that repeats or raises it"
        if not _is_free_function(function) or _needs_no_guard(module := function.__module__, name := function.__name__):
            return
        asker = str(frame.f_globals.get("__name__"))
        if name == "get_autocast_dtype":
            if not self._has_autocast and (asker.startswith("torch.amp") or not is_library(asker)):
                self.asked.update(f"{module}:{name}{json.dumps([device])}" for device in _AUTOCAST_DEVICES)
        elif asker.startswith("torch.backends") or not is_library(asker):  # the attributes of those call into C
            self._note(module, name, [])

    def note_call(self, frame: FrameType) -> None:
        """Of a function for which `may_be_a_question` holds."""
        code, module, caller = frame.f_code, frame.f_globals["__name__"], frame.f_back
        while module == "logging" and caller and caller.f_globals is frame.f_globals:
            caller = caller.f_back
        if caller is None or is_library(caller.f_globals.get("__name__")):
            return
        arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
        if module == "logging":
            if self._in_trace:  # a message that only the first call logs does not matter
                self._note(__name__, "lowest_level", [frame.f_locals["self"].name])
        elif _is_standard(module) or all(type(one) in _STORABLE for one in arguments):  # else it asks about an argument
            self._note(module, code.co_name, arguments)

    def _note(self, module: str, name: str, arguments: list[Any]) -> None:
        can_ask = not _is_standard(module) and (module == __name__ or _QUESTION.match(name))
        if can_ask and name != "is_autocast_cache_enabled":  # a trace switches that off
            self.asked.add(f"{module}:{name}{json.dumps(arguments, default=str)}")
            _ever_asked.add(name)
        else:
            self.unwatchable = self.unwatchable or f"{module.lstrip('_')}.{name}"


def has_thread_count_been_asked() -> bool:
    """By any forward in this process. A trace must then have as many threads as the program has."""
    return "get_num_threads" in _ever_asked


def may_be_a_question(code: CodeType, module: str) -> bool:
    if code in _LEVEL_TESTS:
        return True
    is_free = code.co_qualname.isidentifier() and is_library(module)
    return is_free and not _needs_no_guard(module, code.co_name)


def has_hidden_inputs(function: Any) -> bool:
    """For a function that is called from C. No hook sees that call if the function is written in C too."""
    if not isinstance(function, BuiltinFunctionType):
        return False
    if not _is_free_function(function):
        return isinstance(function.__self__, random.Random | torch.Generator)
    return not (is_library(function.__module__) and _needs_no_guard(function.__module__, function.__name__))


def _is_free_function(function: Any) -> bool:
    """As opposed to a method, or to one of torch's operators, which the trace records."""
    return function.__module__ is not None and not function.__qualname__.startswith(internals.OPERATOR_FUNCTIONS)


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


@cache
def _needs_no_guard(module: str, name: str) -> bool:
    package = module.partition(".")[0]
    if _is_standard(module):
        return package.lstrip("_") in _STATELESS or name in _HARMLESS
    if package not in ("torch", "numpy") or _COVERED.match(name):
        return True
    return not (_QUESTION.match(name) or name.removeprefix("_").startswith("set_"))


def lowest_level(logger: str) -> int:
    one = logging.getLogger(logger)
    return logging.CRITICAL + 1 if one.disabled else max(one.getEffectiveLevel(), one.manager.disable + 1)


def are_warnings_repeated(*categories: str) -> bool:
    """By default only the first call shows a warning."""
    repeated = [kind for action, _, kind, *_ in warnings.filters if action in ("error", "always")]
    return any(getattr(kind, "__name__", "Warning") in categories for kind in repeated)


def _categories_named_in(frame: FrameType) -> list[str]:
    """With their bases. No hook shows which of them `warnings.warn` is given."""
    named = [frame.f_globals.get(name, vars(builtins).get(name)) for name in frame.f_code.co_names]
    kinds: list[Any] = [one if issubclass(type(one), type) else type(one) for one in (*named, *frame.f_locals.values())]
    bases = (base for kind in (UserWarning, *kinds) for base in kind.__mro__ if issubclass(base, Warning))
    return sorted({base.__name__ for base in bases})


def asker_of(question: str) -> Callable[[], str]:
    """It gives the answer as text, for which `is_answer` holds unless the answer is more than plain values."""
    name, _, arguments = question.partition("[")
    module, _, function = name.partition(":")
    found = getattr(sys.modules.get(module), function, None)
    return partial(_answer, found, json.loads(f"[{arguments}"))


def _answer(function: Any, arguments: list[Any]) -> str:
    try:
        answer = function(*arguments)
    except TypeError:  # it was given arguments that no hook shows
        return _UNANSWERED
    except Exception as error:
        return type(error).__name__
    return repr(answer) if _is_plain(answer) else _UNANSWERED


def is_answer(text: str) -> bool:
    return text != _UNANSWERED


def _is_plain(value: Any) -> bool:
    if type(value) in PLAIN:
        return True
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, tuple | list | dict) and all(map(_is_plain, items))


def variables_named_by(code: CodeType, namespace: dict[str, Any]) -> Iterator[str]:
    """The data in libraries' modules that the user's code can name, such as `sys.argv`, each as "module:name"."""
    names = operands(code, "LOAD_GLOBAL")
    named = [*map(namespace.get, names), *map(sys.modules.get, operands(code, "IMPORT_NAME"))]
    modules = [(one, code.co_names) for one in named if type(one) is ModuleType and is_library(one.__name__)]
    for module, attributes in [*modules, (builtins, tuple(names - namespace.keys()))]:
        for name in (vars(module).keys() & attributes) - _NO_SETTINGS:
            value = vars(module)[name]
            is_constant = name.startswith("__") or type(value) in (torch.dtype, torch.layout, torch.memory_format)
            if not (is_constant or callable(value) or issubclass(type(value), ModuleType)):
                yield f"{module.__name__}:{name}"
