"""Estimates an operator's arithmetic: two operations for each term of a product, and else one for each result."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from torch_modcache.operators.families import ATTENTION_BACKWARDS, ATTENTIONS, UNINITIALIZED, aten_name
from torch_modcache.passes.operators import is_view
from torch_modcache.plan.expressions import Expression, example, from_number
from torch_modcache.symbolic.traced import VALUE

# Sizes whose product is the number of operations. They are left apart, because multiplying symbols is slow.
Factors = list[Any]
Formula = Callable[[Sequence[Any], torch.Tensor], Factors]


def _product(args: Sequence[Any], result: torch.Tensor) -> Factors:
    return [2, *result.shape, args[0].shape[-1]]


def _added_product(args: Sequence[Any], result: torch.Tensor) -> Factors:
    return _product(args[1:], result)


def _einsum(args: Sequence[Any], result: torch.Tensor) -> Factors:
    return _product(args[1], result)


def _convolution(args: Sequence[Any], result: torch.Tensor) -> Factors:
    is_transposed = len(args) > 7 and args[6] is True
    return _transposed_convolution(args, result) if is_transposed else [2, *result.shape, *args[1].shape[1:]]


def _transposed_convolution(args: Sequence[Any], result: torch.Tensor) -> Factors:
    return [2, *args[0].shape, *args[1].shape[1:]]


def _attention(args: Sequence[Any], result: torch.Tensor) -> Factors:
    return [4, *args[0].shape, args[1].shape[-2]]


def _whole_layer(args: Sequence[Any], result: torch.Tensor) -> Factors:
    """Each row of the input meets each of the layer's matrices."""
    matrices = [one for one in _tensors_in(args[1:]) if one.ndim == 2 and one.is_floating_point()]
    rows = [args[0].numel() // args[0].size(-1)] if args[0].is_nested else args[0].shape[:-1]
    return [2, *rows, sum(example(matrix.numel()) for matrix in matrices)]


_FORMULAS: dict[str, Formula] = {
    name: formula
    for formula, names in {
        _product: "mm bmm mv dot matmul linear _grouped_mm _int_mm",
        _added_product: "addmm baddbmm addbmm addmv",
        _einsum: "einsum",
        _convolution: "convolution _convolution conv1d conv2d conv3d",
        _transposed_convolution: "conv_transpose1d conv_transpose2d conv_transpose3d",
        _whole_layer: "gru lstm rnn_tanh rnn_relu mkldnn_rnn_layer _cudnn_rnn _transformer_encoder_layer_fwd "
        "_native_multi_head_attention",
    }.items()
    for name in names.split()
} | dict.fromkeys(ATTENTIONS | ATTENTION_BACKWARDS, _attention)


def _formula_for(operator: Any) -> Formula | None:
    return _FORMULAS.get(aten_name(operator))


def is_product(operator: Any) -> bool:
    """Whether it is a matrix product, or is built on one."""
    return _formula_for(operator) is not None


def factors_of(operator: Any, args: Sequence[Any], results: Any) -> Factors:
    result = next(iter(_tensors_in([results])), None)
    if result is None or operator.is_view or aten_name(operator) in UNINITIALIZED:
        return [0]
    formula = _formula_for(operator)
    if formula and (formula is _whole_layer or not result.is_nested):
        return formula(args, result)
    return [result.numel()] if result.is_nested else list(result.shape)


def arithmetic_of(nodes: Iterable[fx.Node], rename: Callable[[str], str]) -> Expression:
    """That of traced nodes, in terms of their symbols."""
    coefficients: Counter[str] = Counter()
    terms: dict[str, list[Expression]] = {}
    for node in nodes:
        if not hasattr(node.target, "namespace") or is_view(node):
            continue
        args: Any = fx.node.map_arg(node.args, lambda source: source.meta[VALUE])
        coefficient, varying = 1, []
        for factor in (from_number(factor, rename) for factor in factors_of(node.target, args, node.meta[VALUE])):
            if isinstance(factor, int):
                coefficient *= factor
            else:
                varying.append(factor)
        terms[repr(varying)] = varying
        coefficients[repr(varying)] += coefficient
    return ["+", 0, *(["*", coefficients[key], *varying] for key, varying in terms.items())]


def _tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in items if isinstance(item, torch.Tensor)]
