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
# It would magnify the absolute error of a sigmoid, or of a difference.
_LEAST_OF_A_HALF_LOGARITHM = 2**-5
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

    def write_output(self, highest_rank: int) -> None:
        writer = self._writer
        # The NPU reduces four dimensions at most.
        names = [writer.reshaped(name, [-1]) if highest_rank > 4 else name for name in self.ranges]
        sizes = [writer.reshaped(writer.add("ReduceMax", writer.add("Abs", name), keepdims=1), [1]) for name in names]
        joined = Node("Concat", sizes, RANGES, {"axis": 0}) if sizes[1:] else Node("Identity", sizes, RANGES, {})
        writer.nodes.append(joined)


def add_ranges(writer: Writer, outputs: Collection[str], masks: Collection[str], highest_rank: int) -> list[Range]:
    dialect, nodes, watcher = writer.dialect, list(writer.nodes), _Watcher(writer)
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
            least = _LEAST_OF_A_HALF_LOGARITHM if operator == "Log" and dialect.is_half else dialect.smallest
            watcher.watch(writer.add("Relu", writer.add("Sub", least, first)), most=0)  # for each element
        elif operator == "LayerNormalization":  # it makes much of a small value, and hides an infinite one
            watcher.watch(first, least=dialect.smallest)
        elif operator == "AveragePool" and dialect.is_half and node.attributes.get("count_include_pad") == 0:
            watcher.watch(first, most=dialect.largest / math.prod(node.attributes["kernel_shape"]))  # it sums in fp16
        elif operator == "Softmax":
            highest = writer.add("ReduceMax", first, writer.integers([node.attributes["axis"]]), keepdims=1)
            watcher.watch(highest, most=dialect.largest_score)
    for name in writer.assumed_zero:
        watcher.watch(name, most=0)
    for name in outputs if dialect.smallest else ():
        watcher.watch(name, least=dialect.smallest)
    if watcher.ranges:
        watcher.write_output(highest_rank)
    return list(watcher.ranges.values())


def _stand_in_for(node: Node, readers: list[Node]) -> str | None:
    """Reading a layer's result would keep the plug-in from fusing it with its one reader."""
    following = readers[0].operator if len(readers) == 1 else None
    if following == "Relu":  # which makes zero of any negative value, as it should
        return readers[0].output
    return None if (node.operator, following) == ("Conv", "BatchNormalization") else node.output
