"""Runs the native runtime without a wrapper, so that no check can put torch's answer in the place of a wrong one."""

import math
from typing import NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.backends.native import NativeBackend
from torch_modcache.native.lowering.lower import lower
from torch_modcache.native.program import VERSION, Program
from torch_modcache.passes import lowering
from torch_modcache.passes.rewriting import Transcript
from torch_modcache.plan.graph import GETITEM, Graph, Node, TensorSpec

NARROW_FLOATS = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *NARROW_FLOATS)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)


class Variant(NamedTuple):
    name: str

    @property
    def has_bf16(self):
        return "bf16" in self.name or "amx" in self.name

    @property
    def largest_byte(self):
        """Of an int8 layer's input. Without VNNI, a sum of two larger products would saturate."""
        return 127 if self.name in ("avx2", "avx512") else 255


class _Transcript(Transcript):
    def note(self, result, value):
        if isinstance(result, torch.Tensor):
            return super().note(result, value)
        for position, item in enumerate(result):
            super().note(item, self._add(Node(GETITEM, [{"value": value}, position], {})))
        return result


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def graph_of(function, examples):
    nodes = []
    transcript = _Transcript(lambda node: nodes.append(node) or len(examples) + len(nodes) - 1)
    given = [transcript.note(example, position) for position, example in enumerate(examples)]
    with transcript:
        results = as_list(function(*given))
    inputs, specs = (list(map(TensorSpec.of, tensors)) for tensors in (examples, results))
    return Graph([], inputs, nodes, list(map(transcript.value_of, results)), specs)


def _run(lines, operators, results, shapes, tensors):
    """Only the last line of a program knows shapes, so with a new one it takes tensors of any."""
    words = ["return"]
    for result, shape in zip(results, shapes, strict=True):
        words += [result, str(list(shape)), str([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])]
    program = Program("\n".join([*lines, " ".join(words).replace(",", "")]), operators)
    return NativeBackend().load(program.encode(), Graph([], [], [], [], []), "cpu")(list(tensors))


def _with_precision(graph, weights, precision):
    positions = (position for position, node in enumerate(graph.nodes) if node.operator in lowering._OPERANDS)
    sites = {}
    for position, weight in zip(positions, weights, strict=False):
        operands = lowering._OPERANDS[graph.nodes[position].operator]
        site = lowering.Site("", position, operands, lowering.by_feature(weight.to("meta"), operands.role))
        sites[position] = site, precision
    return lowering._lowered_graph(graph, sites)


class Lowered:
    """A function of tensors as a program."""

    def __init__(self, function, *examples, frozen=(), precision=None, layers=1, left_to_torch=()):
        """`frozen` has positions among the examples. The first of them are the weights of `layers` in `precision`."""
        self.function, graph = function, graph_of(function, examples)
        if precision:
            graph = _with_precision(graph, [examples[position] for position in frozen[:layers]], precision)
        self.program, self._preparation = lower(graph, {}, frozen)
        self.steps = [line.split("= ")[1].split()[0] for line in self.program.text.splitlines()[1:-1]]
        assert [node.operator for node in self.program.operators] == list(left_to_torch), self.program.text

    def run(self, tensors, like):
        """`like` has tensors with the shapes of the results."""
        if self._preparation:
            prepared = self._preparation.prepare([tensors[position] for position in self._preparation.reads])
            tensors = [*(tensors[position] for position in self._preparation.keeps), *prepared]
        *lines, last = self.program.text.splitlines()
        results = [word for word in last.split() if word.startswith("%")]
        return _run(lines, self.program.operators, results, [one.shape for one in like], tensors)

    def both(self, *tensors):
        """The program's results and torch's."""
        expected = as_list(self.function(*tensors))
        return self.run(tensors, expected), expected

    def check(self, *tensors, **tolerances):
        actual, expected = self.both(*tensors)
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
        return actual


def run_step(step, operands, settings, shape):
    """One step by itself, which costs no lowering. An operand may be None."""
    tensors = [one for one in operands if one is not None]
    numbers = iter(range(len(tensors)))
    words = ["_" if one is None else f"%{next(numbers)}" for one in operands]
    heading, result = f"program {VERSION} symbols 0 inputs {len(tensors)}", f"%{len(tensors)}"
    return _run([heading, " ".join([result, "=", step, *words, *map(str, settings)])], [], [result], [shape], tensors)[
        0
    ]


def batch_norm(x, *statistics):
    """As a trace has it."""
    return internals.batch_norm_in_eval(x, *statistics, 0.1, 1e-5)[0]


def assert_near(actual, expected, tolerance):
    """The tolerance is a share of the largest finite value. NaN and infinities must be in the same places."""
    assert actual.shape == expected.shape
    actual, expected = actual.float(), expected.float()
    allowed = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max())
    if not actual.isclose(expected, 0, allowed, equal_nan=True).all():  # much quicker than the call below
        torch.testing.assert_close(actual, expected, rtol=0, atol=allowed, equal_nan=True)


def drawn(shape, dtype):
    if dtype.is_floating_point:
        return (torch.randn(shape) * 3).to(dtype)
    return torch.randint(0, 2, shape).bool() if dtype is torch.bool else torch.randint(-100, 100, shape).to(dtype)


def in_any_layout(tensor, rng):
    """The same shape, with its dimensions in any order, and perhaps with gaps, an offset or a repeated dimension."""
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    steps = [rng.choice([1, 1, 1, 2, 3]) for _ in order]
    start = rng.choice([0, 0, 1])
    room = tensor.new_zeros([tensor.shape[dim] * step + start for dim, step in zip(order, steps, strict=True)])
    placed = room[tuple(slice(start, None, step) for step in steps)]
    placed = placed.permute([order.index(dim) for dim in range(tensor.ndim)]).copy_(tensor)
    if tensor.numel() and tensor.ndim and rng.random() < 0.2:
        return placed.narrow(rng.randrange(tensor.ndim), 0, 1).expand(tensor.shape)
    return placed
