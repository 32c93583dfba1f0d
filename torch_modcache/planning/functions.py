"""Lets a function be served as a module is."""

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torch_modcache.guards.code import is_library, operands
from torch_modcache.guards.structure import instance_dict

_HOLDERS_DEEP, _MOST_ITEMS = 2, 64  # how far the search for modules goes, since some calls repeat it


class FunctionModule(torch.nn.Module):
    """Its forward is the function. Its children are the modules that the function names, or was last given."""

    # A slot, which no guard watches. Plans must not depend on when it was filled.
    __slots__ = ("_modcache_found",)

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.training, self.forward = False, function

    def find_modules(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For their names, hooks and buffers. The guards find the modules' state by themselves."""
        given = [*((f"argument{position}", value) for position, value in enumerate(args)), *kwargs.items()]
        named = list(_named_by(self.forward))
        found = {name: one for name, one in (*named, *given) if isinstance(one, torch.nn.Module)}
        self._modcache_found = found or dict(_modules_held_by(named, _HOLDERS_DEEP))

    def named_children(self) -> Iterator[tuple[str, torch.nn.Module]]:
        return iter(self._modcache_found.items())

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Any:
        yield prefix, self
        memo = set() if memo is None else memo
        for name, child in self.named_children():
            yield from child.named_modules(memo, f"{prefix}.{name}".lstrip("."), remove_duplicate)

    def get_submodule(self, target: str) -> torch.nn.Module:
        name, _, rest = target.partition(".")
        if name not in self._modcache_found:
            raise AttributeError(name)
        return self._modcache_found[name].get_submodule(rest)


def module_for(function: Callable[..., Any]) -> FunctionModule:
    """Of a class with the function's name, since plans are filed under that."""
    name = getattr(function, "__qualname__", type(function).__qualname__)
    module: FunctionModule = type(name, (FunctionModule,), {"__module__": __name__})(function)
    module.find_modules((), {})
    return module


def is_training(model: torch.nn.Module) -> bool:
    return any(child.training for child in model.children()) if isinstance(model, FunctionModule) else model.training


def _modules_held_by(named: Iterable[tuple[str, Any]], depth: int) -> Iterator[tuple[str, torch.nn.Module]]:
    """Such as the model of a pipeline, or those in a dict. A child's name cannot have dots."""
    for name, value in named:
        if isinstance(value, torch.nn.Module):
            yield name.replace(".", "_"), value
        elif depth:
            members = list(itertools.islice(_members_of(value), _MOST_ITEMS))
            inside = [(f"{name}_{key}", member) for key, member in members if type(key) in (str, int)]
            yield from _modules_held_by(inside, depth - 1)


def _members_of(value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if kind is list or kind is tuple:
        return enumerate(value)
    if kind is dict:
        return value.items()
    is_holder = kind is types.SimpleNamespace or not (isinstance(value, type) or is_library(kind.__module__))
    return (instance_dict(value) or {}).items() if is_holder else ()


def _named_by(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        yield from _named_by(function.func)
        yield from ((f"bound{position}", value) for position, value in enumerate(function.args))
        yield from function.keywords.items()
    elif isinstance(function, types.MethodType):
        yield "self", function.__self__
        if not isinstance(function.__self__, torch.nn.Module):
            yield from getattr(function.__self__, "__dict__", {}).items()
    elif isinstance(function := inspect.unwrap(function), types.FunctionType):
        yield from (
            (name, function.__globals__.get(name)) for name in sorted(operands(function.__code__, "LOAD_GLOBAL"))
        )
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                yield name, cell.cell_contents
    else:
        yield from getattr(function, "__dict__", {}).items()
