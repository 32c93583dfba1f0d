"""Sums and norms over other dimensions than the last. A step makes the statistics, and the rest is fused."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.native.lowering.fusion import is_plain
from torch_modcache.native.lowering.kernel_steps import KernelStep, add_step_with_results, replace_results
from torch_modcache.native.lowering.typed_graph import recorded
from torch_modcache.passes.operators import named_arguments
from torch_modcache.symbolic.traced import VALUE

aten = torch.ops.aten
_FEWEST_COLUMNS = 16


class _Columns(NamedTuple):
    """A tensor that is to be reduced from one dimension to another."""

    x: fx.Node
    first: int
    last: int

    def add_step(self, before: fx.Node, name: str, operands: list[Any], results: int, *settings: int) -> list[fx.Node]:
        """Before those results comes the count."""
        x = self.x.meta[VALUE]
        shapes = [(), *[x.shape[: self.first] + x.shape[self.last + 1 :]] * results]
        step = KernelStep(name, (self.first, self.last, *settings))
        return add_step_with_results(before, step, [self.x, *operands], list(map(x.new_empty, shapes)))


def lower_columns(graph: fx.Graph, constant: Collection[fx.Node]) -> None:
    for node in list(graph.nodes):
        if (lower := _WAYS.get(node.target)) and node not in constant:
            examples = [source.meta[VALUE] for source in node.all_input_nodes]
            if all(is_plain(example, (torch.float32,)) and example.numel() for example in examples):
                lower(node, named_arguments(node.target, node.args, node.kwargs))


def _has_channels(x: fx.Node) -> bool:
    return bool(x.meta[VALUE].ndim >= 2 and x.meta[VALUE].shape[1] >= _FEWEST_COLUMNS)


def _by_channel(before: fx.Node, x: fx.Node, first: int) -> _Columns:
    return _Columns(recorded(lambda given: given.movedim(1, -1), before, x), first, x.meta[VALUE].ndim - 2)


def _for_each_pixel(by_channel: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    for _ in range(x.ndim - 2):
        by_channel = by_channel.unsqueeze(-1)
    return by_channel


def _lower_sum(node: fx.Node, given: dict[str, Any]) -> None:
    x, shape = given["self"], given["self"].meta[VALUE].shape
    dims = sorted(dim % len(shape) for dim in given["dim"] or () if shape)
    if not dims or given["dtype"]:
        return
    if dims == list(range(dims[0], dims[-1] + 1)) and shape[dims[-1] + 1 :].numel() >= _FEWEST_COLUMNS:
        columns = _Columns(x, dims[0], dims[-1])
    elif len(shape) == 4 and dims in ([2, 3], [0, 2, 3]) and _has_channels(x):
        columns = _by_channel(node, x, 0 if 0 in dims else 1)
    else:
        return

    def finished(count: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
        result = sums / count if node.target is aten.mean.dim else sums
        for dim in dims if given["keepdim"] else ():
            result = result.unsqueeze(dim)
        return result

    node.replace_all_uses_with(recorded(finished, node, *columns.add_step(node, "sums", [None, None], 1)))


def _normalized(x: torch.Tensor, mean: torch.Tensor, inverse_deviation: torch.Tensor, gain: Any, shift: Any) -> Any:
    factors = inverse_deviation if gain is None else inverse_deviation * gain
    scaled = (x - _for_each_pixel(mean, x)) * _for_each_pixel(factors, x)
    return scaled if shift is None else scaled + _for_each_pixel(shift, x)


def _lower_batch_norm(node: fx.Node, given: dict[str, Any]) -> None:
    def results(x: Any, gain: Any, shift: Any, old_mean: Any, old_variance: Any, *moments: Any) -> Any:
        (count, mean, variance), share = moments, given["momentum"]
        inverse_deviation = (variance + given["eps"]).rsqrt()
        new_mean = mean * share + old_mean * (1 - share)
        new_variance = variance * (count / (count - 1)) * share + old_variance * (1 - share)
        return _normalized(x, mean, inverse_deviation, gain, shift), mean, inverse_deviation, new_mean, new_variance

    if given["training"] and _has_channels(given["input"]):
        moments = _by_channel(node, given["input"], 0).add_step(node, "moments", [], 2, 1)
        replace_results(node, recorded(results, node, *node.args[:5], *moments))


def _lower_batch_norm_gradients(node: fx.Node, given: dict[str, Any]) -> None:
    def results(tangent: Any, x: Any, gain: Any, mean: Any, inverse_deviation: Any, *sums: Any) -> Any:
        count, of_shift, products = sums
        of_gain = products * inverse_deviation
        factors = inverse_deviation if gain is None else inverse_deviation * gain
        by_channel = mean, of_gain * inverse_deviation / count, of_shift / count, factors
        centres, slopes, offsets, factors = (_for_each_pixel(one, x) for one in by_channel)
        return (tangent - offsets - (x - centres) * slopes) * factors, of_gain, of_shift

    if given["train"] and _has_channels(given["input"]):
        operands = [_by_channel(node, given["input"], 0).x, given["save_mean"]]
        sums = _by_channel(node, given["grad_out"], 0).add_step(node, "sums", operands, 2)
        replace_results(node, recorded(results, node, *node.args[:3], *node.args[5:7], *sums))


def _lower_group_norm(node: fx.Node, given: dict[str, Any]) -> None:
    def results(x: Any, gain: Any, shift: Any, _: Any, mean: Any, variance: Any) -> Any:
        inverse_deviation = (variance + given["eps"]).rsqrt()
        return _normalized(x, mean, inverse_deviation, gain, shift), mean[:, ::group], inverse_deviation[:, ::group]

    if given["input"].meta[VALUE].ndim >= 3 and _has_channels(given["input"]) and type(given["C"]) is int:
        group = given["C"] // given["group"]
        moments = _by_channel(node, given["input"], 1).add_step(node, "moments", [], 2, group)
        replace_results(node, recorded(results, node, *node.args[:3], *moments))


_WAYS: dict[Any, Any] = {
    aten.sum.dim_IntList: _lower_sum,
    aten.mean.dim: _lower_sum,
    internals.batch_norm_functional: _lower_batch_norm,
    aten.native_batch_norm_backward.default: _lower_batch_norm_gradients,
    aten.native_group_norm.default: _lower_group_norm,
}
