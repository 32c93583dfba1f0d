"""Modules that the user has given to `torch.compile`. They are left to it, since Dynamo would trace our tracer."""

from collections.abc import Iterator

import torch

from torch_modcache import internals

REASON = "it is left to torch.compile, which the program has applied to it; remove that to have its code cached"


def is_torch_compiled(module: torch.nn.Module) -> bool:
    return has_compiled_call(module) or has_compiled_forward(module)


def has_compiled_call(module: torch.nn.Module) -> bool:
    """As after `module.compile()`."""
    return hasattr(vars(module).get(internals.CALL_OVERRIDE), internals.MARK_OF_COMPILED)


def has_compiled_forward(module: torch.nn.Module) -> bool:
    return hasattr(getattr(module, "forward", None), internals.MARK_OF_COMPILED)


def torch_compiled_below(model: torch.nn.Module) -> Iterator[str]:
    return (name for name, module in model.named_modules() if name and is_torch_compiled(module))
