"""Tensors without data, whose operators remember the layouts of their results.

Torch's own remember them too, but looking them up takes several times as long as here, and most of a trace's time.
"""

import functools
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch

from torch_modcache import internals

_MOST_REMEMBERED = 10_000
_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_NEVER_REMEMBERED = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class Unusual(Exception):
    """Its results may depend on more than layouts and plain arguments, or have more to them than a layout."""


class FakeLayout(NamedTuple):
    shape: tuple[Any, ...]  # each number is an int, or a symbolic one's expression
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Any) -> "FakeLayout":
        is_usual = type(tensor) is internals.FakeTensor and tensor.constant is None and tensor.layout is torch.strided
        if not is_usual or tensor.is_conj() or tensor.is_neg():
            raise Unusual
        shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
        if internals.has_symbolic_sizes(tensor):
            shape, strides, offset = tuple(map(_hashable, shape)), tuple(map(_hashable, strides)), _hashable(offset)
        return cls(shape, strides, offset, tensor.dtype, tensor.fake_device)


def _hashable(number: Any) -> Any:
    return number if type(number) is int else number.node.expr


class Pattern(NamedTuple):
    meta: torch.Tensor
    size_in_bytes: Any
    device: torch.device


class _Results(NamedTuple):
    patterns: list[Pattern]
    container: type | None  # None: there is one result, by itself


class KnownLayoutsMode(internals.FakeTensorMode):
    """The caller must hold the tracing lock."""

    _known_of_fixed_sizes: ClassVar[dict[Hashable, _Results]] = {}

    def __init__(self, shapes: Any, has_symbols: bool) -> None:
        super().__init__(shape_env=shapes)
        self.cache_enabled = False
        # What an operator has assumed of the symbols is a condition of this trace alone.
        self._known = {} if has_symbols else self._known_of_fixed_sizes
        self._metas: dict[Hashable, torch.Tensor] = {}

    @contextmanager
    def assuming_nothing(self) -> Iterator[None]:
        """Nor is anything remembered meanwhile, since a later call would go without its conditions too."""
        known, self._known = self._known, {}
        try:
            with self.shape_env.suppress_guards():
                yield
        finally:
            self._known = known

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _follows_from_layouts(func):
            return super().dispatch(func, types, args, kwargs)
        try:
            key = _key_of(func, args, kwargs or {})
        except Unusual:
            key = None
        if known := self._known.get(key):
            tensors = self.made(known.patterns, args[0] if _is_view(func) else None)
            return known.container(tensors) if known.container else tensors[0]
        result = super().dispatch(func, types, args, kwargs)
        if key and (usual := _usual_results(result, func, args, kwargs or {})):
            if len(self._known) > _MOST_REMEMBERED:
                self._known.clear()
            container = None if isinstance(result, torch.Tensor) else type(result)
            self._known[key] = _Results(list(map(self.pattern_of, usual)), container)
        return result

    def pattern_of(self, fake: Any) -> Pattern:
        key = FakeLayout.of(fake), torch.is_inference_mode_enabled()
        if (meta := self._metas.get(key)) is None:
            with internals.in_meta_kernel(self), internals.NoPythonDispatcher(), self.shape_env.suppress_guards():
                meta = self._metas[key] = torch.empty(0, dtype=fake.dtype, device="meta")
                meta.set_(meta.untyped_storage(), fake.storage_offset(), fake.shape, fake.stride())
        return Pattern(meta, fake.untyped_storage().nbytes(), fake.fake_device)

    def made(self, patterns: list[Pattern], viewed: torch.Tensor | None) -> list[torch.Tensor]:
        with internals.in_meta_kernel(self), internals.NoPythonDispatcher():
            metas = [_like(one, viewed) for one in patterns]
        return [internals.FakeTensor(self, meta, one.device) for meta, one in zip(metas, patterns, strict=True)]


def _like(pattern: Pattern, viewed: torch.Tensor | None) -> torch.Tensor:
    """`empty_strided` and `set_` would work out again how much storage the sizes need."""
    owner = torch.empty(pattern.size_in_bytes, dtype=torch.uint8, device="meta") if viewed is None else viewed
    meta = pattern.meta.data
    internals.take_storage_of(meta, owner)
    return meta


def _is_view(func: Any) -> bool:
    return func.is_view or func is internals.unsafe_view


@functools.cache
def _follows_from_layouts(func: Any) -> bool:
    is_atens = type(func) is internals.OpOverload and func.namespace == "aten"
    return is_atens and not internals.schema(func).is_mutable and _NEVER_REMEMBERED.isdisjoint(func.tags)


def _key_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Hashable:
    # A view can reach beyond its operand, which only the storage limits.
    room = _hashable(args[0].untyped_storage().nbytes()) if _is_view(func) and FakeLayout.of(args[0]) else None
    modes = torch.get_default_dtype(), torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    return func, _keys(args), tuple(kwargs), _keys(kwargs.values()), room, modes


def _keys(arguments: Iterable[Any]) -> Hashable:
    return tuple(map(_key, arguments))


def _key(argument: Any) -> Any:
    if type(argument) in _PLAIN:
        return type(argument), argument  # since 1, 1.0 and True are equal
    if type(argument) is torch.SymInt:
        return torch.SymInt, argument.node.expr
    return _keys(argument) if isinstance(argument, list | tuple) else FakeLayout.of(argument)


def _usual_results(result: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
    """None unless each result views the first operand, as the schema says, or else has memory of its own."""
    tensors = list(result) if type(result) in (list, tuple) else [result]
    try:
        layouts = list(map(FakeLayout.of, tensors))
    except Unusual:
        return None
    given = [*args, *kwargs.values()]
    given += [item for one in given if isinstance(one, list | tuple) for item in one]
    operands = [one for one in given if isinstance(one, torch.Tensor)]
    storages = {tensor.untyped_storage() for tensor in tensors}
    if _is_view(func):
        is_usual = storages == {args[0].untyped_storage()} and not any(tensor is args[0] for tensor in tensors)
    else:
        is_own = len(storages) == len(tensors) and storages.isdisjoint(one.untyped_storage() for one in operands)
        is_usual = is_own and all(layout.offset == 0 for layout in layouts)
    return tensors if is_usual else None
