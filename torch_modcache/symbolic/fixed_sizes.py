"""Tensors without data, for traces in which no size is a symbol.

Torch remembers the layouts of each operator's results, but looking them up takes several times as long as here, and
most of a trace's time.
"""

from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, NamedTuple

import torch

from torch_modcache import internals

_MOST_REMEMBERED = 10_000
_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_NEVER_REMEMBERED = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class _Unusual(Exception):
    """Its results may depend on more than layouts and plain arguments, or have more to them than a layout."""


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Any) -> "_Layout":
        is_usual = type(tensor) is internals.FakeTensor and tensor.constant is None and tensor.layout is torch.strided
        if not is_usual or tensor.is_conj() or tensor.is_neg() or internals.has_symbolic_sizes(tensor):
            raise _Unusual
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.fake_device)


class _Results(NamedTuple):
    layouts: list[_Layout]
    container: type | None  # None: there is one result, by itself


class FixedSizeMode(internals.FakeTensorMode):
    """The caller must hold the tracing lock."""

    _known: ClassVar[dict[Hashable, _Results]] = {}

    def __init__(self, shapes: Any) -> None:
        super().__init__(shape_env=shapes)
        self.cache_enabled = False

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _follows_from_layouts(func):
            return super().dispatch(func, types, args, kwargs)
        try:
            key = _key_of(func, args, kwargs or {})
        except _Unusual:
            key = None
        if known := self._known.get(key):
            tensors = self._made(known.layouts, args[0] if func.is_view else None)
            return known.container(tensors) if known.container else tensors[0]
        result = super().dispatch(func, types, args, kwargs)
        if key and (results := _described(result, func, args, kwargs or {})):
            if len(self._known) > _MOST_REMEMBERED:
                self._known.clear()
            self._known[key] = results
        return result

    def _made(self, layouts: list[_Layout], viewed: torch.Tensor | None) -> list[torch.Tensor]:
        with internals.in_meta_kernel(self), internals.NoPythonDispatcher():
            metas = [torch.empty_strided(one.shape, one.strides, dtype=one.dtype, device="meta") for one in layouts]
            for meta, one in zip(metas, layouts, strict=True):
                if viewed is not None:
                    meta.set_(viewed.untyped_storage(), one.offset, one.shape, one.strides)
        return [internals.FakeTensor(self, meta, one.device) for meta, one in zip(metas, layouts, strict=True)]


def _follows_from_layouts(func: Any) -> bool:
    is_atens = type(func) is internals.OpOverload and func.namespace == "aten"
    return is_atens and not internals.schema(func).is_mutable and _NEVER_REMEMBERED.isdisjoint(func.tags)


def _key_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Hashable:
    # A view can reach beyond its operand, which only the storage limits.
    room = args[0].untyped_storage().nbytes() if func.is_view and _Layout.of(args[0]) else None
    modes = torch.get_default_dtype(), torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    return func, _keys(args), tuple(kwargs), _keys(kwargs.values()), room, modes


def _keys(arguments: Iterable[Any]) -> Hashable:
    return tuple(map(_key, arguments))


def _key(argument: Any) -> Any:
    if type(argument) in _PLAIN:
        return type(argument), argument  # since 1, 1.0 and True are equal
    return _keys(argument) if isinstance(argument, list | tuple) else _Layout.of(argument)


def _described(result: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> _Results | None:
    """None unless each result views the first operand, as the schema says, or else has memory of its own."""
    container = type(result) if type(result) in (list, tuple) else None
    tensors = result if container else [result]
    try:
        layouts = list(map(_Layout.of, tensors))
    except _Unusual:
        return None
    given = [*args, *kwargs.values()]
    given += [item for one in given if isinstance(one, list | tuple) for item in one]
    operands = [one for one in given if isinstance(one, torch.Tensor)]
    storages = {tensor.untyped_storage() for tensor in tensors}
    if func.is_view:
        is_usual = storages == {args[0].untyped_storage()} and not any(tensor is args[0] for tensor in tensors)
    else:
        is_own = len(storages) == len(tensors) and storages.isdisjoint(one.untyped_storage() for one in operands)
        is_usual = is_own and not any(layout.offset for layout in layouts)
    return _Results(layouts, container) if is_usual else None
