"""What a forward can read, as plain data worked out from the code that it ran."""

import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from torch_modcache.digests import digest_json
from torch_modcache.guards.code import is_library, operands, strings_in, with_nested
from torch_modcache.guards.watcher import Watcher

# The trace notes what `getattr` and `hasattr` read. With these, nobody can tell.
_READ_ANY_NAME = frozenset(
    {"vars", "dir", "__dict__", "__getattribute__", "attrgetter", "methodcaller", "asdict", "astuple", "getmembers"}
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
        computed_names = any_name = False
        for code, namespace in (ran for watcher in watchers for ran in watcher.ran.values()):
            module = str(namespace.get("__name__"))
            if module.startswith("torch_modcache") and is_library(module):
                continue
            attributes.update(code.co_names, strings_in(code.co_consts))
            if is_library(module):
                continue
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
            computed_names,
            any_name,
        )
