"""A translated graph. It holds no weights, and serves any sizes. Every tensor in it is float32, truth values too."""

import json
from typing import Any, NamedTuple, Self

from torch_modcache.plan.expressions import Expression

OPSET = 20
RANGES = "ranges"  # the name of the last output, which has the largest size of each watched value


class Dialect(NamedTuple):
    """What one kind of device can compute."""

    operators: frozenset[str]
    highest_rank: int
    is_half: bool  # whether it computes in fp16
    largest: float  # a value may have up to this size
    masked: float  # stands for anything lower than `-largest` in attention's mask, and outweighs any score
    largest_score: float  # of a row of a softmax
    smallest: float  # a tensor whose largest value is smaller has lost too many digits


class Node(NamedTuple):
    operator: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class Literal(NamedTuple):
    """A small tensor that follows from the sizes."""

    name: str
    kind: str  # "integers", "number", "scalar", or "causal" for attention's mask with so many rows and columns
    numbers: list[Expression]


class Feed(NamedTuple):
    """A value of the graph that torch supplies: an input, or what it makes of inputs without arithmetic to speak of."""

    name: str
    value: int
    sources: list[int]  # the inputs that it is made of
    is_sized: bool
    is_mask: bool = False
    is_variance: bool = False  # of a batch norm, which is folded into factors before it reaches the device


class Range(NamedTuple):
    """What the largest size of a watched value must lie in."""

    least: float
    most: float


class Model(NamedTuple):
    nodes: list[Node]
    literals: list[Literal]
    feeds: list[Feed]
    outputs: list[str | None]  # for each of the graph's. None: torch supplies it.
    shapes: dict[str, list[Expression]]  # of the feeds, the outputs and most other values
    ranges: list[Range]

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        nodes, literals, feeds, outputs, shapes, ranges = json.loads(data)
        return cls(
            [Node(*one) for one in nodes],
            [Literal(*one) for one in literals],
            [Feed(*one) for one in feeds],
            outputs,
            shapes,
            [Range(*one) for one in ranges],
        )
