"""Records a call of a torch function by copying the nodes of an earlier call on the same layouts.

Layers repeat each other, and the way from a function through the dispatcher to its operators is most of a trace's time.
Forward itself still runs in full, so a layer that does anything else than the first gets other nodes.
"""

import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from torch_modcache import internals
from torch_modcache.capture.recorder import Recorder
from torch_modcache.process.interrupts import deliver_interrupt
from torch_modcache.symbolic.known_layouts import FakeLayout, Pattern, Unusual
from torch_modcache.symbolic.traced import VALUE

# These change nothing, draw nothing, and choose their operators by their arguments alone.
_NAMES = """
    __add__ __getitem__ __matmul__ __mul__ __neg__ __pow__ __radd__ __rmul__ __sub__ __truediv__ add addmm bmm cat chunk
    clone contiguous div expand flatten float gelu layer_norm linear matmul mean mul neg permute pow reshape rsqrt
    sigmoid silu softmax split sqrt squeeze stack sub t tanh to transpose type_as unsqueeze view
""".split()  # noqa: SIM905
_REPLAYED = {
    getattr(owner, name) for owner in (torch, torch.Tensor, functional) for name in _NAMES if name in dir(owner)
}
_PLAIN = (int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
_REAL = (torch.Tensor, torch.nn.Parameter)


class _Value(NamedTuple):
    pattern: Pattern
    layout: int  # its number
    is_inference: bool
    is_view: bool  # of the first input of its node. Otherwise it has memory of its own.


class _Step(NamedTuple):
    node: fx.Node
    value: _Value


class _Recording(NamedTuple):
    operands: dict[fx.Node, int]  # with their positions among the call's tensors
    steps: list[_Step]
    result: fx.Node | int  # a step's node, or the position of a tensor that is returned as it is


class Replays:
    """Those of one trace, if it has no gradients. What a first call assumes of the symbols holds for the others."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._mode = recorder, recorder.world.mode
        self._is_off, self._mode_count = torch.is_grad_enabled(), internals.dispatch_mode_count()
        self._recordings: dict[Hashable, _Recording] = {}
        self._numbers: dict[FakeLayout, int] = {}  # of layouts, whose symbolic sizes are slow to read and to hash
        self._layouts: dict[fx.Node, int] = {}

    def call(self, monitored: Callable[..., Any], function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`monitored` takes the other three, and makes a call that is not replayed. It counts on one frame here."""
        if function not in _REPLAYED:
            return monitored(function, args, kwargs)
        hook, tensors = sys.getprofile(), list[torch.Tensor]()
        sys.setprofile(None)  # the first call has shown the watcher all that the function runs
        try:
            key = self._key_of_call(function, args, kwargs, tensors)
            if recording := self._recordings.get(key):
                return self._replay(recording, tensors)
        finally:
            sys.setprofile(hook)
        if key is None:
            return monitored(function, args, kwargs)
        node_count = len(self._recorder.graph.nodes)
        result = monitored(function, args, kwargs)
        sys.setprofile(None)
        try:
            self._recordings[key] = self._recording_since(node_count, tensors, result)
        except Unusual:
            pass
        finally:
            sys.setprofile(hook)
        return result

    def _key_of_call(self, function: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Hashable:
        """Also collects the `tensors`. None if the call may depend on more than a key can hold."""
        has_other_modes = internals.any_autocast_enabled() or internals.dispatch_mode_count() != self._mode_count
        if self._is_off or torch.is_grad_enabled() or has_other_modes:
            return None
        try:
            arguments = self._key((*args, *kwargs.values()), tensors)
        except Unusual:
            return None
        return function, arguments, tuple(kwargs), torch.get_default_dtype(), torch.is_inference_mode_enabled()

    def _key(self, argument: Any, tensors: list[torch.Tensor]) -> Hashable:
        kind: Any = type(argument)
        if kind in _PLAIN:
            return kind, argument  # since 1 and True are equal
        if kind is float:
            return kind, argument.hex()  # and so are 0.0 and -0.0
        if kind is torch.SymInt:
            return kind, argument.node.expr
        if kind is slice:
            return kind, self._key((argument.start, argument.stop, argument.step), tensors)
        if kind in (tuple, list, torch.Size):
            return kind, *[self._key(item, tensors) for item in argument]
        # An integer tensor may be read as a size.
        if not (kind is internals.FakeTensor or kind in _REAL) or not argument.dtype.is_floating_point:
            raise Unusual
        tensors.append(argument)
        first_use = next(position for position, one in enumerate(tensors) if one is argument)
        return first_use, argument.requires_grad, argument.is_inference(), self._layout_of(argument)

    def _layout_of(self, tensor: torch.Tensor) -> Hashable:
        if type(tensor) in _REAL:
            is_usual = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg()) and tensor.ndim
            if not is_usual:
                raise Unusual
            return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device
        node = self._recorder.known_node(tensor)
        if node is None or node.meta[VALUE] is not tensor:
            raise Unusual
        if node.op == "placeholder":  # it keeps its node when it is changed in place
            return node.op, self._number_of(tensor)
        if node not in self._layouts:
            self._layouts[node] = self._number_of(tensor)
        return self._layouts[node]

    def _number_of(self, fake: Any) -> int:
        return self._numbers.setdefault(FakeLayout.of(fake), len(self._numbers))

    def _recording_since(self, node_count: int, tensors: list[torch.Tensor], result: Any) -> _Recording:
        known = ((self._recorder.known_node(tensor), position) for position, tensor in enumerate(tensors))
        operands = {node: position for node, position in known if node}
        steps: dict[fx.Node, _Step] = {}
        nodes = self._recorder.graph.nodes
        for node in reversed([*islice(reversed(nodes), len(nodes) - node_count)]):
            if node.op == "placeholder" and node in operands:  # a weight that has just been met
                continue
            # An operand that has been changed in place now has the node that changed it.
            if node in operands or not all(source in operands or source in steps for source in node.all_input_nodes):
                raise Unusual
            steps[node] = _Step(node, self._value_of(node))
        for position, tensor in enumerate(tensors):
            if tensor is result and not steps:
                return _Recording(operands, [], position)
        if not steps or (last := next(reversed(steps))).meta[VALUE] is not result or result.requires_grad:
            raise Unusual
        return _Recording(operands, list(steps.values()), last)

    def _value_of(self, node: fx.Node) -> _Value:
        if type(node.target) is not internals.OpOverload or internals.schema(node.target).is_mutable:
            raise Unusual
        fake, given = node.meta[VALUE], [source.meta[VALUE] for source in node.all_input_nodes]
        layout = self._number_of(fake)
        shares = [internals.share_memory(fake, one) for one in given]
        is_view = any(shares[:1])
        if any(one is fake for one in given) or any(shares) != is_view:
            raise Unusual
        with _inference_mode(is_inference := fake.is_inference()):
            return _Value(self._mode.pattern_of(fake), layout, is_inference, is_view)

    def _replay(self, recording: _Recording, tensors: list[torch.Tensor]) -> torch.Tensor:
        deliver_interrupt()
        recorder, copies = self._recorder, dict[fx.Node, fx.Node]()

        def counterpart(node: fx.Node) -> fx.Node:
            return copies.get(node) or recorder.node_of(tensors[recording.operands[node]])

        for node, value in recording.steps:
            copies[node] = copy = recorder.copy_of(node, counterpart)
            recorder.bind(copy, self._made(value, copy))
            self._layouts[copy] = value.layout
        result = recording.result
        return tensors[result] if isinstance(result, int) else copies[result].meta[VALUE]

    def _made(self, value: _Value, node: fx.Node) -> torch.Tensor:
        viewed = node.all_input_nodes[0].meta[VALUE] if value.is_view else None
        with _inference_mode(value.is_inference):
            return self._mode.made([value.pattern], viewed)[0]


def _inference_mode(is_on: bool) -> AbstractContextManager[Any]:
    """In inference mode, a view of an ordinary weight is ordinary too."""
    return nullcontext() if is_on == torch.is_inference_mode_enabled() else torch.inference_mode(is_on)
