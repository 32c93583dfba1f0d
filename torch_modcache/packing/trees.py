"""Arguments and results as JSON, since a packed model has none of the classes that they were made of."""

import collections
import inspect
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_modcache.errors import CaptureError
from torch_modcache.guards.structure import (
    KNOWN,
    LEAF,
    MAPPING,
    OBJECT,
    SEQUENCE,
    TENSOR,
    Outline,
    leaf_count,
    same_value,
)
from torch_modcache.plan.graph import decode_argument, encode_argument

Tree = dict[str, Any]


class Output(collections.OrderedDict[str, Any]):
    """Stands in for a mapping class such as those of transformers: read it by name, attribute or position."""

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, int | slice) and not (isinstance(key, int) and key in self)
        return self.to_tuple()[key] if by_position else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def literal(value: Any) -> Any:
    try:
        return encode_argument(value, id, str)
    except CaptureError:
        advice = "; pass use_cache=False if it belongs to a key/value cache"
        raise ValueError(
            f"an argument or result holds a {type(value).__name__}, which cannot be packed{advice}"
        ) from None


def value_of(data: Any) -> Any:
    return decode_argument(data, (), {})


def tree_of(outline: Outline, leaves: Sequence[Any], varying: Container[str] = ()) -> Tree:
    """`varying` has the positions of the leaves that a plan works out from the sizes."""
    numbered: Iterator[tuple[int, Any]] = enumerate(leaves)

    def convert(outline: Outline) -> Tree:
        if outline[0] == TENSOR:
            return {"tensor": outline[1]}
        if outline[0] == LEAF:
            position, leaf = next(numbered)
            return {"number": position} if str(position) in varying else {"value": literal(leaf)}
        if outline[0] == KNOWN:
            raise ValueError(
                "one list, dict or object appears twice among the arguments and the result, which cannot be packed"
            )
        kind = outline[1]
        if outline[0] == OBJECT and issubclass(kind, collections.UserDict):  # as a tokenizer's output is
            found = {name: convert(part) if name == "data" else skip(part) for name, part in outline[3]}
            return {**found["data"], "class": kind.__name__}
        if outline[0] == SEQUENCE:
            names = list(getattr(kind, "_fields", None) or getattr(kind, "__match_args__", ()))
            return {"class": kind.__name__, "names": names, "items": list(map(convert, outline[2]))}
        entries, attributes = ([[literal(key), convert(part)] for key, part in pairs] for pairs in outline[2:])
        return {
            "class": kind.__name__,
            "attributes": attributes,
            **({"entries": entries} if outline[0] == MAPPING else {}),
        }

    def skip(outline: Outline) -> Tree:
        for _ in range(leaf_count(outline)):
            next(numbered)
        return {}

    return convert(outline)


def with_numbers(tree: Any, numbers: Mapping[int, Any]) -> Any:
    """The tree of a result, with the values that its numbers have in one call."""
    if isinstance(tree, list):
        return [with_numbers(part, numbers) for part in tree]
    if not (isinstance(tree, dict) and numbers):
        return tree
    if "number" in tree:
        return {"value": literal(numbers[tree["number"]])}
    return {key: with_numbers(part, numbers) for key, part in tree.items()}


def leaves_of(tree: Tree, path: str, with_names: bool = False) -> Iterator[tuple[str, Tree]]:
    """Under paths such as "states[0]" and "batch.ids". `with_names` uses a named tuple's names for its items."""
    if "items" in tree:
        named = with_names and len(tree["names"]) == len(tree["items"])
        parts: Any = zip(tree["names"], tree["items"], strict=True) if named else enumerate(tree["items"])
    elif "attributes" in tree:
        parts = tree.get("entries", tree["attributes"])  # a mapping's attributes repeat its entries
    else:
        yield path, tree
        return
    for key, part in parts:
        yield from leaves_of(part, path_to(path, key), with_names)


def path_to(path: str, key: Any) -> str:
    return f"{path}.{key}".removeprefix(".") if isinstance(key, str) else f"{path}[{key}]"


Build = Callable[[Sequence[torch.Tensor], Mapping[int, Any]], Any]


def builder_of(tree: Tree) -> Build:
    """A function of a call's tensors and numbers that makes its result."""
    if "tensor" in tree:
        return lambda tensors, numbers: tensors[tree["tensor"]]
    if "number" in tree:
        return lambda tensors, numbers: numbers[tree["number"]]
    if "value" in tree:
        value = value_of(tree["value"])
        return lambda tensors, numbers: value
    if "items" in tree:
        items = list(map(builder_of, tree["items"]))
        make: Any = {"list": list, "Size": torch.Size}.get(tree["class"], tuple)
        if tree["names"]:
            named: Any = collections.namedtuple(tree["class"], tree["names"], rename=True)  # type: ignore[misc]
            make = named._make
        return lambda tensors, numbers: make([item(tensors, numbers) for item in items])

    entries, attributes = (
        [(value_of(key), builder_of(part)) for key, part in tree.get(name, ())] for name in ("entries", "attributes")
    )
    kind: Any = types.SimpleNamespace if "entries" not in tree else dict if tree["class"] == "dict" else Output

    def build(tensors: Sequence[torch.Tensor], numbers: Mapping[int, Any]) -> Any:
        result = kind()
        for key, part in entries:
            result[key] = part(tensors, numbers)
        for name, part in attributes:
            setattr(result, name, part(tensors, numbers))
        return result

    return build


def encode_signature(signature: inspect.Signature) -> list[dict[str, Any]]:
    parameters = []
    for name, parameter in signature.parameters.items():
        described: dict[str, Any] = {"name": name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            is_plain = parameter.default is None or type(parameter.default) in (bool, int, float, str)
            described["default"] = {"value": literal(parameter.default)} if is_plain else {}
        parameters.append(described)
    return parameters


def decode_signature(parameters: list[dict[str, Any]]) -> inspect.Signature:
    def default(described: dict[str, Any]) -> Any:
        if "default" not in described:
            return inspect.Parameter.empty
        return value_of(described["default"]["value"]) if described["default"] else ...

    kinds: Any = type(inspect.Parameter.KEYWORD_ONLY)
    return inspect.Signature(
        [inspect.Parameter(one["name"], kinds[one["kind"]], default=default(one)) for one in parameters]
    )


def by_name(
    signature: inspect.Signature,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    leaf: Callable[[Any], Any] = lambda x: x,
) -> dict[str, Any]:
    """The same for every way of spelling one call. An argument that only repeats its default is left out."""
    named: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= value
        elif parameter.kind is parameter.VAR_POSITIONAL:
            named |= {f"{name}[{position}]": item for position, item in enumerate(value)}
        elif not same_value(leaf(value), parameter.default):
            named[name] = value
    return named
