"""Adds an output that shows whether every value has stayed in the range in which the device computes as torch does.

A device may make infinity of an overflow, or its largest number, and a later operator can hide either. So values are
watched where they arise. With finite inputs, that also leaves no way for a NaN to arise unseen.
"""

import math
from collections import defaultdict
from collections.abc import Collection

from torch_modcache.to_onnx.model import RANGES, Node, Range
from torch_modcache.to_onnx.writer import Writer

_UNBOUNDED = frozenset({"Log", "Div", "Reciprocal"})
_GROW_BEYOND_HALF = frozenset(
    "Add Sub Mul MatMul Gemm Conv ConvTranspose BatchNormalization LayerNormalization ReduceSum".split()  # noqa: SIM905
)
_PASS_A_MASK_ON = frozenset({"Add", "Where", "Reshape", "Expand", "Transpose", "Slice", "Concat", "Tile"})


def masks_among(nodes: list[Node], outputs: Collection[str]) -> set[str]:
    """The values that are only ever added to a softmax's scores. There, every very low number means the same."""
    others, masks = set(outputs), set[str]()
    for node in reversed(nodes):
        passes_on = node.operator in _PASS_A_MASK_ON and node.output not in others
        (masks if passes_on or node.operator == "Softmax" else others).update(node.inputs)
    return masks - others


class _Watcher:
    def __init__(self, writer: Writer) -> None:
        self._writer, self.ranges = writer, dict[str, Range]()

    def watch(self, name: str, least: float = 0, most: float | None = None) -> None:
        earlier = self.ranges.get(name, Range(0, float("inf")))
        most = self._writer.dialect.largest if most is None else most
        self.ranges[name] = Range(max(least, earlier.least), min(most, earlier.most))

    def write_output(self) -> None:
        writer = self._writer
        sizes = [writer.add("ReduceMax", writer.add("Abs", name), keepdims=1) for name in self.ranges]
        flat = [writer.reshaped(size, [1]) for size in sizes]
        writer.nodes.append(
            Node("Concat", flat, RANGES, {"axis": 0}) if flat[1:] else Node("Identity", flat, RANGES, {})
        )


def add_ranges(writer: Writer, outputs: Collection[str], masks: Collection[str]) -> list[Range]:
    dialect, nodes, watcher = writer.dialect, list(writer.nodes), _Watcher(writer)
    unmasked = {node.output for node in nodes if node.operator not in _PASS_A_MASK_ON}
    literals = {literal.name for literal in writer.literals}
    readers = defaultdict(list)
    for node in nodes:
        for name in node.inputs:
            readers[name].append(node)

    for node in nodes:
        operator, first, last = node.operator, node.inputs[0], node.inputs[-1]
        grows = operator in _UNBOUNDED or (dialect.is_half and operator in _GROW_BEYOND_HALF)
        adds_a_mask = operator == "Add" and node.output in masks
        if grows and not adds_a_mask and (result := _stand_in_for(node, readers[node.output])):
            watcher.watch(result)
        if operator in ("Div", "Reciprocal") and dialect.smallest and last not in literals:
            watcher.watch(last, most=1 / dialect.smallest)  # or its reciprocal would lose its digits
        if operator == "Div" and last not in literals:  # zero by zero
            watcher.watch(writer.add("Reciprocal", last))
        elif operator == "Exp":  # of which the NPU makes zero, far beyond its range
            watcher.watch(writer.add("Relu", first), most=math.log(dialect.largest))
        elif operator in ("Sqrt", "Log"):
            watcher.watch(writer.add("Relu", writer.add("Neg", first)), most=0)
        elif operator == "Softmax" and (dialect.is_half or first not in unmasked):
            highest = writer.add("ReduceMax", first, writer.integers([node.attributes["axis"]]), keepdims=1)
            watcher.watch(highest, most=dialect.largest_score)
        if dialect.smallest and operator in ("LayerNormalization", "Sqrt", "Log"):  # they make much of a small value
            watcher.watch(first, least=dialect.smallest)
    for name in outputs if dialect.smallest else ():
        watcher.watch(name, least=dialect.smallest)
    if watcher.ranges:
        watcher.write_output()
    return list(watcher.ranges.values())


def _stand_in_for(node: Node, readers: list[Node]) -> str | None:
    """Reading a layer's result would keep the plug-in from fusing it with its one reader."""
    following = readers[0].operator if len(readers) == 1 else None
    if following == "Relu":  # which makes zero of any negative value, as it should
        return readers[0].output
    return None if (node.operator, following) == ("Conv", "BatchNormalization") else node.output
