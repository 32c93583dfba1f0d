"""Generated inputs for a subgraph. They follow from its shapes alone, so making them needs no weight."""

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.operators.families import POSITIONS, SOFTMAXES, aten_name
from torch_modcache.passes.operators import named_arguments
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.graph import GETITEM, Graph, TensorSpec, find_operator, values_in
from torch_modcache.spans import repeated_to, span_length

_BLOCK_LENGTH = 65537  # a prime, so that repeats of it line up with no dimension
_TINY, _LARGE, _LARGE_IN_FLOAT16 = 1e-9, 1e6, 16
_TYPICAL_INTEGER = 5  # in size, of those from -9 to 9
_PASS_A_MASK_ON = ("add", "_to_copy", "clone", "constant_pad_nd", "_unsafe_view")


class Kind(enum.Enum):
    """The values of a sample, in words that complete "with ..."."""

    ORDINARY = "ordinary values"
    FRACTIONS = "values between 0 and 1"
    TINY = "tiny values"
    LARGE = "large values"
    OFFSET = "values that are far from zero"
    ZEROS = "regions of exact zeros"
    EMPTY_ROWS = "ties, and masks with empty rows"
    NAN = "a NaN"
    INFINITE = "infinite values"


class Forward(NamedTuple):
    """The subgraph that saved a backward subgraph's inputs. They belong together, so only it can make them."""

    graph: Graph
    sizes: dict[str, str | int]  # for each of its symbols: the backward graph's name for it, or a value
    weights: list[int]
    feeds: list[int | None]  # for each input of the backward graph: a position among these inputs, then outputs


@dataclass(frozen=True)
class Origins:
    """Where a subgraph's inputs come from, which decides what values make sense for them."""

    weights: list[int] = field(default_factory=list)  # positions among the graph's inputs
    forward: Forward | None = None

    def to_json(self) -> dict[str, Any]:
        forward = self.forward and {**self.forward._asdict(), "graph": self.forward.graph.to_json()}
        return {"weights": self.weights, "forward": forward}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Origins":
        forward = data["forward"] and Forward(**{**data["forward"], "graph": Graph.from_json(data["forward"]["graph"])})
        return cls(data["weights"], forward)


def other_sizes(examples: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Small ones first, where kernels have their special cases. Moving all alike keeps most relations between them."""
    if not examples:
        return
    smallest = min(examples.values())
    candidates = [{name: size - smallest + least for name, size in examples.items()} for least in (2, 5, 3, 4)]
    candidates.insert(2, {name: size + 1 for name, size in examples.items()})
    candidates += [{name: max(2, int(size * factor)) for name, size in examples.items()} for factor in (0.5, 2)]
    yield from {tuple(sizes.values()): sizes for sizes in candidates if sizes != examples}.values()


def bytes_needed(graph: Graph, sizes: Mapping[str, int]) -> int:
    return sum(
        math.prod(evaluate(size, sizes) for size in spec.shape) * getattr(torch, spec.dtype).itemsize
        for spec in (*graph.inputs, *graph.output_specs)
    )


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


class Sampler:
    """Makes inputs for one graph. It has a generator of its own, so the user's draws are not disturbed."""

    def __init__(self, graph: Graph, weights: list[int], given: Mapping[int, torch.Tensor]) -> None:
        """`given` has inputs that are used as they are, by position."""
        self._graph, self._weights, self._made = graph, set(weights), dict(given)
        self._generator = torch.Generator().manual_seed(0)
        # Products of several such values stay finite. Once they overflow, no two right kernels agree.
        self._large = _LARGE_IN_FLOAT16 if "float16" in graph.dtypes() else _LARGE
        self._masks = _additive_masks(graph)
        self._scaled = {mark.scales: mark.numbers for mark in graph.lowered if mark.numbers < len(graph.inputs)}
        # Some kernels trust their indices, so there only the two that are nearly always valid are used.
        narrow = [range(2), range(1, 2), range(1)]
        self.integer_ranges = narrow if _takes_indices(graph) else [range(-9, 10), *narrow]

    def inputs(self, kind: Kind, sizes: Mapping[str, int], integers: range) -> list[torch.Tensor]:
        return [self.input(position, kind, sizes, integers) for position in range(len(self._graph.inputs))]

    def input(self, position: int, kind: Kind, sizes: Mapping[str, int], integers: range) -> torch.Tensor:
        if position in self._made:
            return self._made[position]
        spec = self._graph.inputs[position]
        shape, dtype = [evaluate(size, sizes) for size in spec.shape], getattr(torch, spec.dtype)
        if not (dtype.is_floating_point or dtype.is_complex):
            return self._integers(spec, sizes, kind, range(2) if dtype is torch.bool else integers)
        if position not in self._weights:
            return self._activation(spec, sizes, kind, position in self._masks)
        # Like trained weights: a layer keeps the size of what passes through it, and a variance is positive.
        block = self._normal(dtype) / math.sqrt(math.prod(shape[1:]) or 1) if shape[1:] else self._uniform() + 0.5
        if position in self._scaled:  # a packed model's weight comes as integers, which its scales must make as small
            integers_shape = self._graph.inputs[self._scaled[position]].shape[1:]
            depth = math.prod(evaluate(size, sizes) for size in integers_shape)
            block = (self._uniform() + 0.5) / (_TYPICAL_INTEGER * math.sqrt(depth or 1))
        self._made[position] = _filled(spec, sizes, block)
        return self._made[position]

    def _integers(self, spec: TensorSpec, sizes: Mapping[str, int], kind: Kind, integers: range) -> torch.Tensor:
        block = (self._uniform() * len(integers)).long() + integers.start
        tensor = _filled(spec, sizes, block if getattr(torch, spec.dtype).is_signed else block.abs())
        if kind is Kind.EMPTY_ROWS and 0 in integers:
            _fill_rows(tensor, 0, 1)
        return tensor

    def _activation(self, spec: TensorSpec, sizes: Mapping[str, int], kind: Kind, is_mask: bool) -> torch.Tensor:
        block = self._normal(getattr(torch, spec.dtype))
        if kind is Kind.FRACTIONS:
            block = self._uniform() * 0.9 + 0.05
        elif kind is Kind.TINY:
            block = block * _TINY
        elif kind is Kind.LARGE:
            block = block * self._large
        elif kind is Kind.OFFSET:
            block = block + math.sqrt(self._large)
        elif kind is Kind.EMPTY_ROWS:
            block = (block.real * 2).round() / 2
        tensor = _filled(spec, sizes, block)
        if kind is Kind.ZEROS:
            _clear_regions(tensor)
        elif kind is Kind.EMPTY_ROWS and is_mask:
            _fill_rows(tensor, -torch.inf, torch.finfo(tensor.dtype).min)
        elif kind in (Kind.NAN, Kind.INFINITE) and tensor.numel():
            tensor[tuple(size // 3 for size in tensor.shape)] = torch.nan if kind is Kind.NAN else torch.inf
            if kind is Kind.INFINITE:
                tensor[(-1,) * tensor.ndim] = -torch.inf
        return tensor

    def _normal(self, dtype: torch.dtype) -> torch.Tensor:
        drawn = torch.complex64 if dtype.is_complex else torch.float32
        return torch.randn(_BLOCK_LENGTH, generator=self._generator, dtype=drawn, device="cpu")

    def _uniform(self) -> torch.Tensor:
        return torch.rand(_BLOCK_LENGTH, generator=self._generator, dtype=torch.float32, device="cpu")


def _filled(spec: TensorSpec, sizes: Mapping[str, int], block: torch.Tensor) -> torch.Tensor:
    shape, strides = ([evaluate(number, sizes) for number in part] for part in (spec.shape, spec.strides))
    length = span_length(shape, strides)
    span = repeated_to(block[: max(length, 1)].to(getattr(torch, spec.dtype)), length)
    return span.to(spec.device).as_strided(shape, strides)


def _fill_rows(tensor: torch.Tensor, first: float, last: float) -> None:
    """Fills the first row, and the last if there is another. A row runs along the last dimension."""
    if tensor.ndim and tensor.numel() and tensor.stride(-1):
        tensor[(-1,) * (tensor.ndim - 1)] = last
        tensor[(0,) * (tensor.ndim - 1)] = first


def _clear_regions(tensor: torch.Tensor) -> None:
    """Clears the middle third of the rows and of the columns, which in an image makes holes through all channels."""
    for dim in range(tensor.ndim)[-2:]:
        if tensor.stride(dim):
            tensor.narrow(dim, tensor.shape[dim] // 3, tensor.shape[dim] // 3).zero_()


def _takes_indices(graph: Graph) -> bool:
    """In a tensor. A plain number under such a name, as `select` takes, is no part of a sample."""
    for number, operator in _aten_operators(graph).items():
        node = graph.nodes[number - len(graph.inputs)]
        given = named_arguments(operator, node.args, node.kwargs)
        if values_in([given[name] for name in POSITIONS & given.keys()]):
            return True
    return False


def _additive_masks(graph: Graph) -> set[int]:
    """The values that are added to attention's scores, or to what a softmax reads."""
    masks: set[int] = set()
    for number, operator in reversed(_aten_operators(graph).items()):
        node = graph.nodes[number - len(graph.inputs)]
        name, given = aten_name(node.operator), named_arguments(operator, node.args, node.kwargs)
        masks.update(values_in([given.get("attn_mask"), given.get("attn_bias")]))
        if name in SOFTMAXES or (number in masks and (operator.is_view or name in _PASS_A_MASK_ON)):
            masks.update(values_in(node.args))
    return masks


def _aten_operators(graph: Graph) -> dict[int, Any]:
    """By the number of the value that each makes."""
    nodes = enumerate(graph.nodes, len(graph.inputs))
    found = {number: find_operator(node.operator) for number, node in nodes if node.operator != GETITEM}
    return {number: operator for number, operator in found.items() if isinstance(operator, internals.OpOverload)}
