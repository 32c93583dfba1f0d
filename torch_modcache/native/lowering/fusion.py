"""Gathers neighbouring operators that have formulas into fused steps.

A group stays open, and is not written, until something outside it needs one of its values. So all that a group reads
has been written before it, and no two groups can wait for each other.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.native.lowering.formulas import FORMULAS, Formula, Shape
from torch_modcache.native.lowering.operands import Operands
from torch_modcache.native.lowering.terms import (
    FUSED_DTYPES,
    INTEGERS,
    Stored,
    Term,
    fit_in_one_step,
    instructions_for,
    loaded,
    rounded,
)
from torch_modcache.native.lowering.typed_graph import used_items
from torch_modcache.native.lowering.writer import Unsupported, Writer
from torch_modcache.passes.operators import named_arguments
from torch_modcache.plan.expressions import SymbolicArgument
from torch_modcache.symbolic.traced import VALUE

# A shorter row spends its time on decoding instructions, and a longer one leaves even the second-level cache.
_ROW_LENGTHS = range(16, 2**18 + 1)


@dataclass(eq=False)
class _Group:
    shape: torch.Size
    members: dict[fx.Node, Stored] = field(default_factory=dict)
    absorbed: set[fx.Node] = field(default_factory=set)  # the operators whose work it does

    def needed(self) -> dict[fx.Node, Stored]:
        return {node: stored for node, stored in self.members.items() if not self.absorbed.issuperset(node.users)}


class _Candidate(NamedTuple):
    node: fx.Node
    formula: Formula
    arguments: dict[str, Any]
    dtype: torch.dtype  # that it computes in
    shape: torch.Size  # that it goes through
    results: dict[fx.Node, int]  # each with its position among the formula's terms


class Values:
    """Where each node's value is: in a slot, or still in an open group."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.slots: dict[fx.Node, Any] = {}  # a list of slots, for an operator with several results
        self._groups: dict[fx.Node, _Group] = {}

    def __contains__(self, node: fx.Node) -> bool:
        return node in self.slots or node in self._groups

    def __getitem__(self, node: Any) -> Any:
        if group := self._groups.get(node):
            self._close(group)
        return None if node is None else self.slots[node]

    def fuse(self, node: fx.Node) -> None:
        """Or raises Unsupported."""
        candidate = _candidate(node)
        group = self._group_for(candidate)
        if not fit_in_one_step(list(group.needed().values())):
            for source in node.all_input_nodes:
                self[source]
            group = self._group_for(candidate)
        self._groups |= dict.fromkeys(group.members, group)
        for result in candidate.results:
            example = result.meta[VALUE]
            if example.ndim < len(group.shape):  # a reduction that does not keep its dimension
                self.slots[result] = self.writer.step("squeeze", self[result], example.ndim)
            elif example.dtype in INTEGERS[:-1]:  # only storing it makes it wrap round
                self[result]

    def _group_for(self, candidate: _Candidate) -> _Group:
        """A new one, of the candidate and of the open groups that it can join."""
        node, formula, shape = candidate.node, candidate.formula, candidate.shape
        theirs = {source: self._groups[source] for source in node.all_input_nodes if source in self._groups}
        if formula.shape is not Shape.ALONG_ROWS:
            of_rows = [group.shape for source, group in theirs.items() if group.members[source].is_per_row]
            shape = next((whole for whole in of_rows if shape == (*whole[:-1], 1)), shape)
        joined = [group for group in dict.fromkeys(theirs.values()) if group.shape == shape]
        group = _Group(shape, absorbed={node})
        for other in joined:
            group.members |= other.members
            group.absorbed |= other.absorbed

        def term_of(source: fx.Node) -> Term:
            member = group.members.get(source)
            return member.term if member else loaded(self[source], source.meta[VALUE].dtype)

        terms = formula.terms(Operands(candidate.arguments, candidate.dtype, term_of))
        for result, position in candidate.results.items():
            term, example = terms if result is node else terms[position], result.meta[VALUE]
            term = term if formula.is_exact else rounded(term, example.dtype)
            group.members[result] = Stored(term, example.dtype, is_per_row=example.shape != shape)
        return group

    def _close(self, group: _Group) -> None:
        needed = group.needed()
        slots = self.writer.step_with_results(len(needed), "fused", " ; ".join(instructions_for(needed.values())))
        self.slots |= zip(needed, slots, strict=True)
        for member in group.members:
            del self._groups[member]


def is_plain(example: Any, dtypes: tuple[torch.dtype, ...]) -> bool:
    """Whether its memory holds its values, in one of these dtypes."""
    is_tensor = isinstance(example, torch.Tensor) and example.dtype in dtypes
    return is_tensor and not (example.is_neg() or example.is_conj() or internals.is_zero_tensor(example))


def _candidate(node: fx.Node) -> _Candidate:
    if (formula := FORMULAS.get(node.target)) is None:
        raise Unsupported
    arguments, value = named_arguments(node.target, node.args, node.kwargs), node.meta[VALUE]
    results = {node: 0}
    if not isinstance(value, torch.Tensor):
        results = {item: position for position, items in used_items(node).items() for item in items}
    examples = [one.meta[VALUE] for one in (*node.all_input_nodes, *results)]
    if not all(is_plain(example, FUSED_DTYPES) and example.numel() for example in examples):
        raise Unsupported
    if formula.shape is Shape.ALONG_ROWS:
        dtype, shape = examples[0].dtype, examples[0].shape
        if not (_goes_along_rows(arguments, shape) and (value if node in results else value[0]).dtype is dtype):
            raise Unsupported
    else:
        dtype, shape = _compared_dtype(node) if formula.shape is Shape.COMPARISON else value.dtype, value.shape
    if dtype not in formula.dtypes:
        raise Unsupported
    return _Candidate(node, formula, arguments, dtype, shape, results)


def _goes_along_rows(arguments: dict[str, Any], shape: torch.Size) -> bool:
    if not shape or shape[-1] not in _ROW_LENGTHS:
        return False
    if "normalized_shape" in arguments:
        return len(arguments["normalized_shape"]) == 1
    dims = arguments["dim"]
    return dims in (-1, len(shape) - 1, [-1], [len(shape) - 1])


def _compared_dtype(node: fx.Node) -> torch.dtype:
    def example(argument: Any) -> Any:
        if isinstance(argument, SymbolicArgument):
            return 1  # one that is no integer is refused later
        return argument.meta[VALUE] if isinstance(argument, fx.Node) else argument

    return torch.result_type(example(node.args[0]), example(node.args[-1]))
