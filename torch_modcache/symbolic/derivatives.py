"""Derivatives for the pure forms of in-place operators, where torch has them only for the original."""

from typing import Any

import torch

from torch_modcache import internals

aten = torch.ops.aten


def call_differentiably(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if operator is internals.batch_norm_functional:
        return _BatchNorm.apply(*args)
    if operator is aten.copy.default:
        return _Copy.apply(args[0].detach(), args[1])
    return operator(*args, **kwargs)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *args: Any) -> Any:
        x, weight, _, mean, variance, context.training, _, context.epsilon = args
        results = internals.batch_norm_functional(*args)
        context.save_for_backward(x, weight, *((None, None) if context.training else (mean, variance)), *results[1:3])
        context.mark_non_differentiable(*results[1:])
        context.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(context: Any, tangent: torch.Tensor, *_: Any) -> Any:
        x, weight, mean, variance, *statistics = context.saved_tensors
        wanted = list(context.needs_input_grad[:3])
        settings = context.training, context.epsilon, wanted
        gradients = aten.native_batch_norm_backward(tangent, x, weight, mean, variance, *statistics, *settings)
        return *(gradient if flag else None for gradient, flag in zip(gradients, wanted, strict=True)), *[None] * 5


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, target: torch.Tensor, source: torch.Tensor) -> Any:
        return aten.copy(target, source)

    @staticmethod
    def backward(context: Any, tangent: torch.Tensor) -> Any:
        return None, tangent  # autograd sums and casts it to fit the source
