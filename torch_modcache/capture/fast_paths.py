"""Leads a trace through torch's attention modules the way that eager goes, without reading a mask's values."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_modcache import internals
from torch_modcache.capture import fused_layers
from torch_modcache.capture.watcher import TraceWatcher
from torch_modcache.guards.watcher import state
from torch_modcache.process.patches import attribute_replaced

_ENCODER = nn.TransformerEncoder.forward.__code__
_LAYER = nn.TransformerEncoderLayer.forward.__code__
_ATTENTION = nn.MultiheadAttention.forward.__code__
_NESTS = "forward packs padded rows into a nested tensor for layers of its own"


class _Padding(NamedTuple):
    tensor: Tensor  # kept, so that its id is not used again
    hidden: Tensor  # [batch, length]: what attention leaves out
    absent: Tensor  # [batch, length, 1]: what eager's nested tensor does not have


class FastPaths:
    """Eager's encoder drops the padding if it all lies at the ends, and otherwise masks it. Both give the same values
    where there is no padding. So the trace masks it, and the graph itself decides whether to put zeros there."""

    def __init__(self, watcher: TraceWatcher) -> None:
        self._watcher = watcher
        self._nested: dict[int, _Padding] = {}  # by the id of a tensor that eager may have nested
        self.versions: dict[Any, Callable[..., Any]] = {
            internals.fused_attention: _only_from(_ATTENTION, fused_layers.multi_head_attention),
            internals.fused_encoder_layer: _only_from(_LAYER, self._layer),
            internals.is_left_aligned: _only_from(_ENCODER, lambda *_: True),
            internals.nested_from_mask: _only_from(_ENCODER, self._nest),
            Tensor.to_padded_tensor: _only_from(_ENCODER, self._pad),
        }

    def require_no_nested(self, func: Any, args: Any) -> None:
        """A layer may leave its fast path, and what it then does with a nested tensor is not followed."""
        if not self._nested:
            return
        is_followed = getattr(func, "__name__", "") in ("__get__", "dim", "size") or func in _TAKE_NESTED
        if not is_followed and any(id(arg) in self._nested for arg in args):
            self._watcher.refuse(_NESTS)

    def _nest(self, x: Tensor, present: Tensor, mask_check: bool) -> Tensor:
        encoder = _caller().f_locals["self"]
        if not all(map(_is_torchs_own, encoder.layers)):
            self._watcher.refuse(_NESTS)
        leading = torch.arange(x.shape[1], device=x.device) < present.sum(1, keepdim=True)
        present = present if getattr(encoder, "mask_check", True) else leading
        absent = (~present & (present == leading).all())[:, :, None]
        # Eager raises if there is only padding. So does this unused lookup.
        x.new_zeros(1).index_select(0, absent.all().long().view(1))
        return self._noted(x.masked_fill(absent, 0), ~present, absent)

    def _layer(self, x: Tensor, *rest: Any) -> Tensor:
        if not (padding := self._nested.get(id(x))):
            return fused_layers.encoder_layer(x, *rest)
        result = fused_layers.encoder_layer(x, *rest[:-2], padding.hidden, fused_layers.PADDING_MASK)
        return self._noted(result, padding.hidden, padding.absent)

    def _pad(self, x: Tensor, filler: float, shape: Any) -> Tensor:
        return x.masked_fill(self._nested[id(x)].absent, filler)

    def _noted(self, x: Tensor, hidden: Tensor, absent: Tensor) -> Tensor:
        self._nested[id(x)] = _Padding(x, hidden, absent)
        return x


_TAKE_NESTED = (internals.fused_encoder_layer, Tensor.to_padded_tensor)


def _only_from(code: Any, version: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: version(*args, **kwargs) if _caller().f_code is code else NotImplemented


def _caller() -> FrameType:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    found: FrameType = frame
    return found


def _is_torchs_own(layer: Any) -> bool:
    """Whether all the code that sees the layer's masks is torch's."""
    kind = nn.TransformerDecoderLayer if isinstance(layer, nn.TransformerDecoderLayer) else nn.TransformerEncoderLayer

    def inherits(module: Any, base: type, name: str) -> bool:
        return getattr(getattr(module, name, None), "__func__", None) is getattr(base, name)

    return (
        inherits(layer, kind, "forward")
        and inherits(layer, kind, internals.SELF_ATTENTION_BLOCK)
        and inherits(layer.self_attn, nn.MultiheadAttention, "forward")
    )


@contextmanager
def fast_paths_open() -> Iterator[None]:
    """The caller must hold the tracing lock."""
    module = torch.nn.modules.transformer
    has_torch_function, detect = torch.overrides.has_torch_function, getattr(module, internals.DETECT_CAUSAL_MASK)

    def apart_from_our_mode(tensors: Any) -> bool:
        if state.tracing and _caller().f_code in (_ENCODER, _LAYER, _ATTENTION):
            return bool(internals.function_mode_count() > 1)
        return bool(has_torch_function(tensors))

    def only_if_told(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> Any:
        """To torch's own layers the answer is only a hint, since they can apply the mask itself."""
        stack = _caller().f_locals.get("self") if state.tracing and mask is not None else None
        is_hint = isinstance(stack, nn.TransformerEncoder | nn.TransformerDecoder) and all(
            map(_is_torchs_own, stack.layers)
        )
        return is_causal is True if is_hint and not getattr(mask, "requires_grad", 0) else detect(mask, is_causal, size)

    with (
        attribute_replaced(torch.overrides, "has_torch_function", apart_from_our_mode),
        attribute_replaced(module, internals.DETECT_CAUSAL_MASK, only_if_told),
    ):
        yield
