"""One call's arguments and torch's ambient modes, as keys."""

import contextlib
from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from torch_modcache import huggingface, internals
from torch_modcache.digests import digest
from torch_modcache.errors import CaptureError, NeedsInterpreter
from torch_modcache.guards.packed_sequences import batch_carrier, positions_of_batch_sizes
from torch_modcache.guards.reads import Reads
from torch_modcache.guards.repeats import Repeat, Unrepeatable
from torch_modcache.guards.structure import PLAIN, Flattened, Unread, builder, describe, leaf_key
from torch_modcache.plan.graph import size_carrier
from torch_modcache.symbolic.symbols import SMALLEST_DYNAMIC_SIZE

ORDINARY_TENSORS = (torch.Tensor, torch.nn.Parameter)
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_MOST_MISSES_IN_A_ROW = 4
_shape_of, _strides_of = attrgetter("shape"), torch.Tensor.stride


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[Any, ...] | None
    default_dtype: torch.dtype
    default_device: torch.device | None
    deterministic: bool
    allowed_kernels: tuple[bool, ...]
    generating: bool


class Call:
    """`signature` is what a plan must match exactly. `layouts` may vary within a plan with dynamic sizes."""

    __slots__ = (
        "args",
        "attributes",
        "batch_carriers",
        "counters",
        "is_repeat",
        "kinds",
        "kwargs",
        "layouts",
        "modes",
        "parts",
        "signature",
        "tensors",
        "training",
    )

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool, in_generate: bool) -> None:
        self.is_repeat = False
        self.args, self.kwargs, self.training = args, kwargs, training
        self.modes = current_modes(in_generate)
        self.parts = parts = Flattened((args, kwargs))
        self.counters: Sequence[int] = ()
        self.attributes: tuple[str, ...] = ()  # the names of those that the tensors carry, which a trace does not see
        for tensor in parts.tensors:
            require_ordinary(tensor, "an input")
            if tensor.__dict__:
                self.attributes += _own_attributes(tensor)
        self.batch_carriers: list[tuple[int, int]] = []  # positions: of a packed sequence's sizes, and of its carrier
        for position in positions_of_batch_sizes(parts.outline) if PackedSequence in parts.classes else ():
            self.batch_carriers.append((position, len(parts.tensors)))
            parts.tensors.append(batch_carrier(parts.tensors[position]))
        self._describe(parts.tensors, parts.leaves)

    def _describe(self, tensors: list[torch.Tensor], leaves: list[Any]) -> None:
        self.tensors = tensors
        self.kinds = tuple([(t.dtype, t.device, t.ndim, t.requires_grad) for t in tensors])
        self.layouts = tuple([(t.shape, t.stride()) for t in tensors])
        values = tuple(map(leaf_key, leaves))
        self.signature = (self.parts.outline, values, self.kinds, self.modes, self.training, self.attributes)

    def treat_as_sizes(self, positions: Sequence[int]) -> None:
        """Makes these leaves, if they are counts, the sizes of further inputs, so that a plan may let them vary."""
        leaves = self.parts.leaves
        self.counters = [n for n in positions if type(leaves[n]) is int and leaves[n] >= SMALLEST_DYNAMIC_SIZE]
        carriers = [size_carrier([leaves[position]]) for position in self.counters]
        self._describe(self.parts.tensors + carriers, self._leaves_with([...] * len(carriers)))

    def _leaves_with(self, counts: Sequence[Any]) -> list[Any]:
        replaced = dict(zip(self.counters, counts, strict=True))
        return [replaced.get(position, leaf) for position, leaf in enumerate(self.parts.leaves)]

    def rebuilt(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, Any, list[Any]]:
        """Fresh args and kwargs around these tensors, as they were before forward ran, and their containers."""
        containers: list[Any] = []
        leaves = self._leaves_with([carrier.shape[0] for carrier in tensors[len(self.parts.tensors) :]])
        args, kwargs = builder(self.parts.outline)(tensors, leaves, containers)
        return args, kwargs, containers

    @property
    def autocast(self) -> Any:
        return self.modes.autocast

    def key_parts(self) -> dict[str, str]:
        return {
            "argument structure": digest(describe((self.parts.outline, *self.attributes))),
            "argument values": digest(describe(tuple(self._leaves_with([...] * len(self.counters))))),
            "input dtypes, devices or ranks": describe(self.kinds),
            **{name: describe(mode) for name, mode in zip(_MODE_NAMES, self.modes, strict=True)},
        }

    def objects(self) -> list[Any]:
        """The arguments that bring code or state of their own."""
        return [
            *self.parts.classes,
            *(leaf for leaf in self.parts.leaves if type(leaf) not in PLAIN and type(leaf) is not Unread),
        ]

    def require_undisturbed(self) -> None:
        """After forward has run."""
        if tuple((tensor.shape, tensor.stride()) for tensor in self.tensors) != self.layouts:
            raise CaptureError("forward changes the layout of a tensor that it is given")
        if current_modes(self.modes.generating) != self.modes:
            raise CaptureError("forward leaves one of torch's modes changed")
        if tuple(name for tensor in self.parts.tensors for name in _own_attributes(tensor)) != self.attributes:
            raise NeedsInterpreter("forward gives an input tensor attributes of its own, or takes them away")

    def require_attributes_unread(self, reads: Reads) -> None:
        if self.attributes and (reads.any_name or not set(self.attributes).isdisjoint(reads.attributes)):
            raise NeedsInterpreter("an input tensor carries attributes of its own, which forward can read")


class _Earlier:
    """A call that later ones may repeat, without its tensors."""

    def __init__(self, call: Call) -> None:
        self._repeat = Repeat(call.args, call.kwargs, call.parts)
        self._leaves, self._kinds, self._signature = call.parts.leaves, call.kinds, call.signature
        self._modes, self._training = call.modes, call.training

    def repeated_by(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> Call | None:
        if current_modes(True) != self._modes or training != self._training:
            return None
        if not (parts := self._repeat.parts_of(args, kwargs)):
            return None
        call = Call.__new__(Call)
        call.args, call.kwargs, call.training, call.modes, call.parts = args, kwargs, training, self._modes, parts
        call.is_repeat, call.counters, call.attributes, call.batch_carriers = True, (), (), []
        call.tensors, call.kinds, call.signature = parts.tensors, self._kinds, self._signature
        call.layouts = tuple(zip(map(_shape_of, parts.tensors), map(_strides_of, parts.tensors), strict=True))
        if not all(map(is_, parts.leaves, self._leaves)):
            call.signature = (parts.outline, tuple(map(leaf_key, parts.leaves)), *self._signature[2:])
        return call


class EarlierCalls:
    """The latest call of each module in one `generate`, by which the next is taken apart more quickly."""

    def __init__(self) -> None:
        self._latest: dict[object, _Earlier] = {}
        self._misses: dict[object, int] = {}

    def call_of(self, callee: object, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> Call:
        if (earlier := self._latest.get(callee)) and (call := earlier.repeated_by(args, kwargs, training)):
            self._misses[callee] = 0
            return call
        self._latest.pop(callee, None)
        call = Call(args, kwargs, training, in_generate=True)
        self._misses[callee] = self._misses.get(callee, 0) + 1
        if self._misses[callee] <= _MOST_MISSES_IN_A_ROW and not (call.attributes or call.batch_carriers):
            with contextlib.suppress(Unrepeatable):
                self._latest[callee] = _Earlier(call)
        return call

    def clear(self) -> None:
        self._latest.clear()


def _own_attributes(tensor: torch.Tensor) -> tuple[str, ...]:
    return tuple([name for name in tensor.__dict__ if not huggingface.is_compiler_hint(name)])


def require_ordinary(tensor: torch.Tensor, role: str) -> None:
    if type(tensor) not in ORDINARY_TENSORS:
        raise CaptureError(f"{role} is a {type(tensor).__name__}, a tensor subclass")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise CaptureError(f"{role} is a sparse, nested, quantized or meta tensor")
    if tensor.is_conj() or tensor.is_neg():
        raise CaptureError(f"{role} is a lazily conjugated or negated view")


_MODE_NAMES = (
    *("grad mode", "inference mode", "autocast", "default dtype", "default device", "deterministic mode"),
    *("choice of kernels", "being called by generate"),
)


def current_modes(in_generate: bool) -> Modes:
    if internals.functorch_active() or internals.forward_ad_level() >= 0:
        raise CaptureError("a torch.func transform or forward-mode differentiation is active")
    if internals.dispatch_mode_count() or internals.jit_tracing():
        raise CaptureError("a tracer or a torch dispatch mode is active")
    if internals.global_forward_hooks or internals.global_forward_pre_hooks:
        raise CaptureError("a forward hook is registered for all modules")
    if gradients := torch.is_grad_enabled():
        if internals.global_backward_hooks or internals.global_backward_pre_hooks:
            raise CaptureError("a backward hook is registered for all modules")
        # A checkpoint's two runs must save the same tensors, and a switch to compiled code could fall between them.
        if internals.saved_tensor_hooks(False):
            raise CaptureError("the call is inside a checkpoint or saved-tensor hooks; wrap the module around them")
    return Modes(
        gradients,
        torch.is_inference_mode_enabled(),
        current_autocast(),
        torch.get_default_dtype(),
        _default_device() if internals.function_mode_count() else None,
        torch.are_deterministic_algorithms_enabled(),
        _allowed_kernels(),
        in_generate and not gradients,
    )


def _allowed_kernels() -> tuple[bool, ...]:
    """The switches by which attention, recurrent layers and norms choose the operator that a trace records."""
    return (
        internals.flash_attention_enabled(),
        internals.efficient_attention_enabled(),
        internals.cudnn_attention_enabled(),
        internals.math_attention_enabled(),
        internals.math_attention_keeps_half(),
        internals.mkldnn_enabled(),
        internals.cudnn_enabled(),
        torch.backends.mha.get_fastpath_enabled(),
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
