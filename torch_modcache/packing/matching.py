"""Checks a call against what was packed, and says how it differs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torch_modcache.errors import InputMismatchError
from torch_modcache.guards.call import ORDINARY_TENSORS
from torch_modcache.guards.structure import same_value
from torch_modcache.packing.packed_plan import PackedPlan
from torch_modcache.packing.trees import Tree, leaves_of, value_of
from torch_modcache.plan.expressions import Expression, evaluate, shown, symbols_in
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.plan.plan import Plan, hold


class Mismatch(Exception):
    def __init__(self, argument: str, expected: str, came: str, closeness: int) -> None:
        """The plan that the call came closest to is the one worth describing."""
        self.argument, self.expected, self.came, self.closeness = argument, expected, came, closeness


class Match:
    """The call's tensors in the plan's order, and the plan's sizes."""

    def __init__(self, plan: Plan, trees: Mapping[str, Tree], arguments: Mapping[str, Any]) -> None:
        self._plan = plan
        self._found: dict[int, tuple[str, torch.Tensor]] = {}
        self._visit_named("", trees, arguments)
        self.tensors = [self._found[position][1] for position in range(len(plan.inputs))]
        sizes = self._sizes()
        if sizes is None and not self._shares_memory_with_caller():
            self.tensors = list(map(_laid_out_for, self.tensors, plan.inputs))
            sizes = self._sizes()
        if sizes is None:
            raise self._size_mismatch()
        self.sizes = sizes

    def _sizes(self) -> dict[str, int] | None:
        return self._plan.sizes_for([(tensor.shape, tensor.stride()) for tensor in self.tensors])

    def _shares_memory_with_caller(self) -> bool:
        plan = self._plan
        touched = [*(target for target, _ in plan.updates), *(output.value for output in plan.outputs)]
        return any(value < len(plan.inputs) for value in touched)

    def _visit_named(self, prefix: str, trees: Mapping[Any, Tree], values: Mapping[Any, Any]) -> None:
        for name in {**trees, **values}:
            path = f"{prefix}[{name!r}]" if prefix else name
            if name not in trees:
                raise Mismatch(path, "it to be left out", _describe(values[name]), 0)
            if name not in values:
                raise Mismatch(path, self._expectation(trees[name]), "nothing", 0)
        for name, tree in trees.items():
            self._visit(f"{prefix}[{name!r}]" if prefix else name, tree, values[name])

    def _visit(self, path: str, tree: Tree, value: Any) -> None:
        if "tensor" in tree and type(value) in ORDINARY_TENSORS and value.layout is torch.strided:
            self._take_tensor(path, tree["tensor"], value)
        elif "items" in tree and isinstance(value, list | tuple) and len(value) == len(tree["items"]):
            self._visit_named(path, dict(enumerate(tree["items"])), dict(enumerate(value)))
        elif "entries" in tree and isinstance(value, Mapping):
            self._visit_named(path, {value_of(key): part for key, part in tree["entries"]}, value)
        elif (
            "attributes" in tree
            and "entries" not in tree
            and all(hasattr(value, name) for name, _ in tree["attributes"])
        ):
            for name, part in tree["attributes"]:
                self._visit(f"{path}.{name}", part, getattr(value, name))
        elif not ("value" in tree and same_value(value, value_of(tree["value"]))):
            raise Mismatch(path, self._expectation(tree), _describe(value), 1)

    def _take_tensor(self, path: str, position: int, tensor: torch.Tensor) -> None:
        spec = self._plan.inputs[position]
        if (tensor.dtype, str(tensor.device), tensor.ndim) != (
            getattr(torch, spec.dtype),
            spec.device,
            len(spec.shape),
        ):
            raise Mismatch(path, _describe_spec(spec), _describe(tensor), 2)
        # Forward may have asked whether two arguments are one tensor.
        for other, (name, known) in self._found.items():
            if (other == position) != (known is tensor):
                relation = "the same tensor as" if other == position else "another tensor than"
                raise Mismatch(path, f"{relation} {name}", "the opposite", 2)
        self._found[position] = path, tensor

    def _size_mismatch(self) -> Mismatch:
        plan = self._plan
        sizes: dict[str, int] = {}
        for position, (spec, tensor) in enumerate(zip(plan.inputs, self.tensors, strict=True)):
            pairs = zip(spec.shape, tensor.shape, strict=True)
            agree = [size == (sizes.setdefault(want, size) if isinstance(want, str) else want) for want, size in pairs]
            broken = [c for c in plan.conditions if symbols_in(c) <= sizes.keys() and not hold([c], sizes)]
            if broken or not all(agree):
                shared = [
                    ["==", name, sizes[name]]
                    for name, ok in zip(spec.shape, agree, strict=True)
                    if not ok and name in sizes
                ]
                return Mismatch(self._found[position][0], _describe_spec(spec, broken + shared), _describe(tensor), 3)
        names = ", ".join(name for name, _ in self._found.values())
        strides = " ".join(str(list(map(shown, spec.strides))) for spec in plan.inputs)
        return Mismatch(names, f"the strides {strides}", " ".join(str(list(t.stride())) for t in self.tensors), 3)

    def _expectation(self, tree: Tree) -> str:
        if "tensor" in tree:
            return _describe_spec(self._plan.inputs[tree["tensor"]])
        if "value" in tree:
            return repr(value_of(tree["value"]))
        return f"a {tree['class']}" + (f" of {len(tree['items'])}" if "items" in tree else "")


def closest_match(
    tries: Iterable[tuple[PackedPlan, Mapping[str, Tree], Mapping[str, Any]]], autocast: str
) -> tuple[PackedPlan, Match]:
    """Each try is a plan, what it takes and what it is given. The first that fits wins."""
    mismatches = []
    for entry, trees, arguments in tries:
        try:
            match = Match(entry.router.plan, trees, arguments)
        except Mismatch as mismatch:
            mismatches.append(mismatch.with_traceback(None))
            continue
        if entry.autocast == autocast:
            return entry, match
        mismatches.append(Mismatch("autocast", entry.autocast, autocast, 4))
    closest = max(mismatches, key=lambda mismatch: mismatch.closeness)
    alike = (one for one in mismatches if (one.argument, one.closeness) == (closest.argument, closest.closeness))
    expected = ", or ".join(dict.fromkeys(one.expected for one in alike))
    raise InputMismatchError(f"{closest.argument}: expected {expected}; got {closest.came}")


def signature_of(plan: Plan, trees: Mapping[str, Tree]) -> str:
    parts = [
        f"{path}: {_describe_spec(plan.inputs[leaf['tensor']]) if 'tensor' in leaf else repr(value_of(leaf['value']))}"
        for name, tree in trees.items()
        for path, leaf in leaves_of(tree, name)
    ]
    positions = [
        leaf["tensor"] for name, tree in trees.items() for _, leaf in leaves_of(tree, name) if "tensor" in leaf
    ]
    named = {symbol for position in positions for size in plan.inputs[position].shape for symbol in symbols_in(size)}
    conditions = [shown(one) for one in plan.conditions if symbols_in(one) <= named]
    return ", ".join(parts) + (f"; {' and '.join(conditions)}" if conditions else "")


def _laid_out_for(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """A dense copy with its dimensions in the order that the plan has them."""
    any_sizes: Any = defaultdict(lambda: 1000)  # all give the same order
    order = sorted(range(tensor.ndim), key=lambda dim: -evaluate(spec.strides[dim], any_sizes))
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.ndim)])


def _describe_spec(spec: TensorSpec, conditions: list[Expression] | None = None) -> str:
    where = f" with {' and '.join(map(shown, conditions))}" if conditions else ""
    return f"{spec.dtype}[{', '.join(map(shown, spec.shape))}] on {spec.device}{where}"


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return _describe_spec(TensorSpec.of(value)) if value.layout is torch.strided else "a sparse tensor"
    if value is None or isinstance(value, bool | int | float | torch.dtype):
        return repr(value)
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, list | tuple) else "")
