"""One call's arguments and torch's ambient modes, as keys."""

from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.cache.keys import digest
from torch_modcache.capture.structure import PLAIN, Flattened, describe, leaf_key
from torch_modcache.errors import CaptureError

ORDINARY_TENSORS = (torch.Tensor, torch.nn.Parameter)
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")


class Call:
    """`signature` is what a plan must match exactly. `layouts` may vary within a plan with dynamic sizes."""

    __slots__ = ("args", "kinds", "kwargs", "layouts", "modes", "parts", "signature", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> None:
        self.args, self.kwargs = args, kwargs
        self.modes = current_modes()
        self.parts = parts = Flattened((args, kwargs))
        self.tensors = parts.tensors
        for tensor in parts.tensors:
            require_ordinary(tensor, "an input")
            if tensor.__dict__ and not all(name.startswith("_") for name in tensor.__dict__):
                raise CaptureError("an input tensor carries attributes of its own")
        self.kinds = tuple([(t.dtype, t.device, t.ndim, t.requires_grad) for t in parts.tensors])
        self.layouts = tuple([(t.shape, t.stride()) for t in parts.tensors])
        self.signature = (parts.outline, tuple(map(leaf_key, parts.leaves)), self.kinds, self.modes, training)

    @property
    def autocast(self) -> Any:
        return self.modes[2]

    def key_parts(self) -> dict[str, str]:
        return {
            "argument structure": digest(describe(self.parts.outline)),
            "argument values": digest(describe(tuple(self.parts.leaves))),
            "input dtypes, devices or ranks": describe(self.kinds),
            **{name: describe(mode) for name, mode in zip(_MODE_NAMES, self.modes, strict=True)},
        }

    def objects(self) -> list[Any]:
        """The arguments that bring code or state of their own."""
        return [*self.parts.classes, *(leaf for leaf in self.parts.leaves if type(leaf) not in PLAIN)]

    def arguments_changed(self) -> bool:
        """Whether forward has changed a container or object that it was given, or the layout of a tensor."""
        now = Call(self.args, self.kwargs, self.signature[-1])
        same_tensors = list(map(id, now.tensors)) == list(map(id, self.tensors))
        return not (same_tensors and now.signature == self.signature and now.layouts == self.layouts)


def require_ordinary(tensor: torch.Tensor, role: str) -> None:
    if type(tensor) not in ORDINARY_TENSORS:
        raise CaptureError(f"{role} is a {type(tensor).__name__}, a tensor subclass")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise CaptureError(f"{role} is a sparse, nested, quantized or meta tensor")
    if tensor.is_conj() or tensor.is_neg():
        raise CaptureError(f"{role} is a lazily conjugated or negated view")


_MODE_NAMES = ("grad mode", "inference mode", "autocast", "default dtype", "default device", "deterministic mode")


def current_modes() -> tuple[Any, ...]:
    if internals.functorch_active() or internals.forward_ad_level() >= 0:
        raise CaptureError("a torch.func transform or forward-mode differentiation is active")
    if internals.dispatch_mode_count() or internals.jit_tracing():
        raise CaptureError("a tracer or a torch dispatch mode is active")
    if internals.global_forward_hooks or internals.global_forward_pre_hooks:
        raise CaptureError("a forward hook is registered for all modules")
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        current_autocast(),
        torch.get_default_dtype(),
        _default_device() if internals.function_mode_count() else None,
        torch.are_deterministic_algorithms_enabled(),
    )


def current_autocast() -> tuple[Any, ...] | None:
    if not internals.any_autocast_enabled():
        return None
    return tuple(
        (kind, torch.get_autocast_dtype(kind)) for kind in _AUTOCAST_DEVICES if torch.is_autocast_enabled(kind)
    )


def _default_device() -> torch.device:
    modes = internals.function_modes()
    if not all(isinstance(mode, internals.DeviceContext) for mode in modes):
        raise CaptureError("a torch function mode is active")
    return torch.device(modes[-1].device)
