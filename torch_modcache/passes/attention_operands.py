"""Looks behind the keys and values of an attention, for copies that our kernels can do without."""

from typing import Any, NamedTuple

import torch

from torch_modcache import internals

aten = torch.ops.aten
_RESHAPES = (aten.reshape.default, aten.view.default, internals.unsafe_view)


class _Origin(NamedTuple):
    operator: Any
    args: list[Any]
    result: torch.Tensor  # held, so that no other tensor gets its id


class AttentionOperands:
    """It is told of every operator in a trace."""

    def __init__(self) -> None:
        self._origins: dict[int, _Origin] = {}

    def note(self, operator: Any, args: list[Any], result: Any) -> None:
        if isinstance(result, torch.Tensor):
            self._origins.setdefault(id(result), _Origin(operator, args, result))

    def without_repeats(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each head once, where a group of queries shares it."""
        shared = self._before_repeating(key), self._before_repeating(value)
        return shared if shared[0].shape[1] == shared[1].shape[1] else (key, value)

    def in_parts(self, key: torch.Tensor, value: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """A cache and its new rows, where the graph joins the two."""
        keys, values = map(self._before_joining, self.without_repeats(key, value))
        if len(keys) == len(values) and _are_equal(keys[0].shape[:3], values[0].shape[:3]):
            return keys, values
        return [key], [value]

    def _source(self, tensor: Any, *operators: Any) -> Any:
        origin = self._origins.get(id(tensor))
        return origin.args[0] if origin and origin.operator in operators else None

    def _before_repeating(self, tensor: torch.Tensor) -> torch.Tensor:
        grouped = self._source(tensor, *_RESHAPES)
        if (uncopied := self._source(grouped, aten.clone.default)) is not None:
            grouped = uncopied
        single = self._source(grouped, aten.expand.default)
        if single is None or single.ndim != 5 or grouped.ndim != 5:
            return tensor
        batch, heads, _, positions, depth = grouped.shape
        is_repeated = _are_equal(single.shape, (batch, heads, 1, positions, depth))
        if not (is_repeated and _are_equal((tensor.shape[0], *tensor.shape[2:]), (batch, positions, depth))):
            return tensor
        source = self._source(single, aten.unsqueeze.default)
        is_its_source = source is not None and _are_equal(source.shape, (batch, heads, positions, depth))
        shared: torch.Tensor = source if is_its_source else single[:, :, 0]
        return shared

    def _before_joining(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = self._source(tensor, aten.cat.default) or ()
        is_pair = len(parts) == 2 and all((part.dtype, part.ndim) == (tensor.dtype, 4) for part in parts)
        return list(parts) if is_pair and self._origins[id(tensor)].args[1:] in ([2], [-2]) else [tensor]


def _are_equal(sizes: Any, others: Any) -> bool:
    """By their text, since comparing symbolic sizes would add a condition."""
    return list(map(str, sizes)) == list(map(str, others))
