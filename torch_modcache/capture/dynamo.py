"""Lets Dynamo find the graphs between a forward's awkward lines. Each is then captured like any other module."""

import re
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from itertools import groupby
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.capture.time_limit import Watchdog, limit_for
from torch_modcache.capture.watcher import TraceWatcher
from torch_modcache.errors import TraceTooSlow
from torch_modcache.guards.call import Call
from torch_modcache.guards.watcher import state
from torch_modcache.plan.plan import Layouts
from torch_modcache.process.interrupts import imports_uninterrupted
from torch_modcache.reporting.journal import Journal
from torch_modcache.reporting.torch_logs import tracer_logs_dropped
from torch_modcache.symbolic.traced import Scope

_SETTINGS = {
    # Dynamo's own versions of these are not exactly Python's, or end in operators that no plan can hold.
    "trace_numpy": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "specialize_float": True,
    "skip_nnmodule_hook_guards": False,
    "allow_unspec_int_on_nn_module": True,  # a counter must not cost a trace for each value
    "recompile_limit": 32,  # for one piece of code, which all the modules of a class share
    "suppress_errors": True,
}
_OPERATORS_ALLOWED_FOR = 2000
_STEP_OF_PATH = re.compile(r"\['(\w+)'\]|\[(\d+)\]|\.([^\W_]\w*)")


class _Thread(threading.local):
    journal: Journal | None = None  # set while Dynamo is running a forward for us
    trace: ExitStack | None = None


_thread = _Thread()


@imports_uninterrupted()
def through_dynamo(function: Callable[..., Any], backend: Callable[..., Any], journal: Journal) -> Callable[..., Any]:
    torch.compiler.list_backends()  # imports them, which the first call would do where Ctrl-C could interrupt it
    config, compiled = internals.dynamo_config, torch.compile(function, backend=backend)
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}

    def call(*args: Any, **kwargs: Any) -> Any:
        callbacks = internals.dynamo_callbacks
        if _start_trace not in callbacks.start_callbacks:  # `torch.compiler.reset` removes them
            callbacks.register_start_callback(_start_trace)
            callbacks.register_end_callback(_end_trace)
        outer, _thread.journal = _thread.journal, journal
        try:
            with config.patch(settings), tracer_logs_dropped():
                return compiled(*args, **kwargs)
        finally:
            _thread.journal = outer
            _end_trace()

    return call


def _start_trace(*_: Any) -> None:
    """When its time is up, Dynamo meets an error, and so leaves the function that it was tracing to Python."""
    if _thread.journal and not _thread.trace:
        _thread.trace = stack = ExitStack()
        stack.enter_context(imports_uninterrupted())
        stack.enter_context(_thread.journal.timing_a_trace())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        packages = ("sympy.", f"{internals.DYNAMO_VARIABLES}.")
        stack.callback(Watchdog(limit_for(_OPERATORS_ALLOWED_FOR, True), "with Dynamo", TraceTooSlow, packages).stop)


def _end_trace(*_: Any) -> None:
    stack, _thread.trace = _thread.trace, None
    if stack:
        stack.close()


class DynamoGraph:
    """One of Dynamo's graphs. Its arguments are tensors, weights among them, and numbers."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self.module = _with_scopes(graph)
        values = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
        leaves = [value for value in values if not isinstance(value, torch.Tensor)]
        codes: dict[str, int] = {}

        def code(size: Any) -> int:
            return codes.setdefault(str(size), -1 - len(codes)) if isinstance(size, torch.SymInt) else 0

        # The positions of the numbers that Dynamo has seen vary.
        self.sizes = {position: code(leaf) for position, leaf in enumerate(leaves) if code(leaf)}
        self._shapes = [list(map(code, value.shape)) for value in values if isinstance(value, torch.Tensor)]

    def foreseen(self, call: Call) -> list[Layouts]:
        """A made-up call that differs from this one wherever Dynamo has seen a size vary."""
        shapes = [*self._shapes, *([self.sizes[position]] for position in call.counters)]
        if list(map(len, shapes)) != [len(shape) for shape, _ in call.layouts]:
            return []
        pairs = zip(shapes, call.layouts, strict=True)
        return [
            [
                ([code or size for code, size in zip(codes, shape, strict=True)], strides)
                for codes, (shape, strides) in pairs
            ]
        ]


def _with_scopes(graph: fx.GraphModule) -> fx.GraphModule:
    """A copy that tells a trace which module each operator came from, for splitting at repeated blocks."""
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph.graph, {}))
    calls: dict[str, int] = {}
    computing = [node for node in copy.nodes if node.op not in ("placeholder", "output")]
    for stack, nodes in groupby(computing, key=lambda node: node.meta.get("nn_module_stack", {})):
        scope = tuple((_name(path), calls.setdefault(call, len(calls))) for call, (path, _) in stack.items())
        with copy.inserting_before(next(nodes)):
            copy.call_function(enter_scope, (tuple(call for call in scope if call[0]),))
    module = fx.GraphModule(graph, copy)
    type(module).__qualname__ = "Fragment"  # each has a class of its own
    return module


def enter_scope(scope: Scope) -> None:
    if isinstance(state.tracing, TraceWatcher):
        state.tracing.scope = scope


def _name(path: str) -> str:
    """From "L['self']._modules['layers'][0]" to "layers.0"."""
    return ".".join(["".join(step) for step in _STEP_OF_PATH.findall(path)][1:])
