"""Choices that Inductor does not make well for a subgraph."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.operators.families import SCATTERED_SUMS, aten_name
from torch_modcache.plan.expressions import example
from torch_modcache.plan.graph import Graph
from torch_modcache.process.patches import attribute_replaced

aten = torch.ops.aten
_SCATTERS_THAT_REDUCE = ("aten.scatter.reduce", "aten.scatter.value_reduce")
_MOST_STEPS_FOR_ONE_THREAD = 2**13


def options_for(module: torch.fx.GraphModule, frozen: bool) -> dict[str, Any]:
    """Channels-last convolutions copy live weights on every call, which pays only if activations are far larger."""
    convolutions = module.graph.find_nodes(op="call_function", target=aten.convolution.default)
    weights = sum(example(node.args[1].meta["val"].numel()) for node in convolutions)
    activations = sum(example(node.meta["val"].numel()) for node in convolutions)
    on_cpu = all(node.meta["val"].is_cpu for node in convolutions)
    return {"layout_optimization": False} if on_cpu and not frozen and activations < 2 * weights else {}


def may_accumulate(operator: str) -> bool:
    """Every backward kernel counts, since each release of torch decomposes other ones into scattered sums."""
    name = aten_name(operator).rstrip("_")
    return name in SCATTERED_SUMS or operator in _SCATTERS_THAT_REDUCE or "backward" in name.split("_")


@contextlib.contextmanager
def sums_in_eagers_order(graph: Graph, device: str) -> Iterator[None]:
    """Generated code would add into one place from several threads, so that no two runs agree.

    On a GPU eager does so too, unless the user has asked for deterministic algorithms.
    """
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    accumulates = any(may_accumulate(node.operator) for node in graph.nodes)
    torch.use_deterministic_algorithms(graph.deterministic or (accumulates and device == "cpu"), warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def small_loops_on_one_thread() -> Iterator[None]:
    """For code that serves any number of threads, Inductor shares out even a loop that is over before they have met."""
    decide = internals.CppKernel.decide_parallel_depth

    def decide_for_small_loops(kernel: Any, *args: Any) -> Any:
        depth, steps = decide(kernel, *args), math.prod(kernel.call_ranges)
        is_small = (isinstance(steps, int) or steps.is_Integer) and steps <= _MOST_STEPS_FOR_ONE_THREAD
        return dataclasses.replace(depth, parallel_depth=0) if is_small else depth

    with attribute_replaced(internals.CppKernel, "decide_parallel_depth", decide_for_small_loops):
        yield


def call_in_one_layout(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Generated code trusts the strides foretold for batch norm's result, which holds only for plain layouts."""
    count = {internals.batch_norm_functional: 1, aten.native_batch_norm_backward.default: 2}.get(operator, 0)
    if not count:
        return operator(*args, **kwargs)
    if count == 2:  # the dispatcher's caller cannot take a result that is None
        args = [*args[:-1], [True] * 3]
    x = args[count - 1]
    layout = torch.channels_last if x.ndim == 4 and example(x.stride(1)) == 1 else torch.contiguous_format
    return operator(*(tensor.contiguous(memory_format=layout) for tensor in args[:count]), *args[count:], **kwargs)
