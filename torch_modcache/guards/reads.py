"""What a forward can read, as plain data worked out from the code that it ran."""

import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from torch_modcache.digests import digest_json
from torch_modcache.guards.code import is_library, operands, strings_in, with_nested
from torch_modcache.guards.settings import variables_named_by
from torch_modcache.guards.watcher import Watcher

# The trace notes what `getattr` and `hasattr` read. With these, nobody can tell.
_READ_ANY_NAME = frozenset({"vars", "dir", "__dict__", "__getattribute__", "attrgetter", "methodcaller"})
_LIBRARIES_THAT_READ_ANY_NAME = frozenset(
    {
        *(("dataclasses", "asdict"), ("dataclasses", "astuple"), ("inspect", "_getmembers")),
        *(("argparse", "__eq__"), ("argparse", "__contains__"), ("argparse", "__repr__"), ("string", "get_field")),
    }
)
_COMPUTE_NAMES = _READ_ANY_NAME | {"getattr", "hasattr", "format"}
_GLOBAL_ACCESS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")


@dataclass(frozen=True)
class Reads:
    attributes: list[str]
    functions: dict[str, list[str]]  # each function that ran, with the globals that it names
    modules: dict[str, list[str]]  # globals that nothing reachable from the model leads to
    imports: list[str]
    environment: list[str]
    computed_names: bool  # whether attributes that the code never spells out can be read too
    any_name: bool  # whether that goes for the attributes of classes, and of what such attributes hold
    tensor_attributes: bool  # whether forward can tell that a tensor lacks an attribute
    questions: list[str]  # to libraries, about their settings
    variables: list[str]  # in libraries' modules
    memoized: list[str]  # calls that `functools.lru_cache` has answered from its store

    @cached_property
    def digest(self) -> str:
        return digest_json(self.to_json())

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def of(
        cls, watchers: Sequence[Watcher], reached: Container[int] | None = None, names: Iterable[str] = ()
    ) -> "Reads":
        """`reached` has the ids of the code that a walk from the model finds. Other code is found by its module."""
        attributes, imports = {"forward", "training", *names}, set()
        attributes.update(name for watcher in watchers for name in watcher.computed_names)
        functions: dict[str, set[str]] = defaultdict(set)
        modules: dict[str, set[str]] = defaultdict(set)
        variables: set[str] = set()
        computed_names = any_name = False
        tensor_attributes = any(watcher.asks_tensors for watcher in watchers)
        for code, namespace in (ran for watcher in watchers for ran in watcher.ran.values()):
            module = str(namespace.get("__name__"))
            if module.startswith("torch_modcache") and is_library(module):
                continue
            attributes.update(code.co_names, strings_in(code.co_consts))
            if is_library(module):
                any_name |= (module, code.co_name) in _LIBRARIES_THAT_READ_ANY_NAME
                continue
            variables.update(variables_named_by(code, namespace))
            tensor_attributes |= "AttributeError" in code.co_names
            attributes.update(name for nested in with_nested(code) for name in nested.co_names)
            computed_names |= not _COMPUTE_NAMES.isdisjoint(code.co_names)
            # A special method, comprehensions included, is mostly handed a name that its caller has spelled out.
            is_special = any(part.startswith("__") and part.endswith("__") for part in code.co_qualname.split("."))
            any_name |= not (_READ_ANY_NAME.isdisjoint(code.co_names) or is_special)
            functions[code.co_qualname] |= operands(code, *_GLOBAL_ACCESS)
            for name in operands(code, "IMPORT_NAME"):
                imports |= {name, f"{namespace.get('__package__')}.{name}".rstrip(".")} & sys.modules.keys()
            if reached is not None and id(code) not in reached and module in sys.modules:
                outermost, *inner = code.co_qualname.split(".")
                modules[module] |= {outermost, *operands(code, *_GLOBAL_ACCESS)}
                attributes.update(inner)
        return cls(
            sorted(attributes),
            {name: sorted(names) for name, names in functions.items()},
            {name: sorted(names) for name, names in sorted(modules.items())},
            sorted(name for name in imports if not is_library(name)),
            sorted({name for watcher in watchers for name in watcher.environment}),
            computed_names or any_name,
            any_name,
            tensor_attributes or any_name,
            sorted({question for watcher in watchers for question in watcher.questions.asked}),
            sorted(variables),
            sorted({name for watcher in watchers for name in watcher.memoized}),
        )
