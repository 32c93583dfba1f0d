"""The end of a call: what forward changes in place is written back, and its tensors are handed out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.errors import CaptureError
from torch_modcache.executor.growing import GrowingCaches, put_in_grown
from torch_modcache.executor.layouts import numbers
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.plan import Output, Plan


class _View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, output: Output, sizes: Mapping[str, int]) -> "_View":
        assert output.view
        shape, strides, offset = output.view
        return cls(numbers(shape, sizes), numbers(strides, sizes), evaluate(offset, sizes))

    def onto(self, base: torch.Tensor) -> torch.Tensor:
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


class Results:
    def __init__(self, plan: Plan, sizes: Mapping[str, int]) -> None:
        self._plan, self._sizes = plan, sizes
        self._views = [(n, _View.of(plan.outputs[n], sizes)) for n in plan.outputs_that_are_views]
        self._fresh = plan.fresh_results

    def finish(self, values: list[Any], caches: GrowingCaches | None) -> list[torch.Tensor]:
        for target, source in self._plan.updates:
            if values[target] is values[source]:  # it has been written in place
                continue
            # Batch norm changes its statistics unseen by autograd, which may hold them for an earlier eager call.
            unseen = self._plan.has_batch_norm and values[target].ndim == 1
            (values[target].data if unseen else values[target].detach()).copy_(values[source].detach())
        if len(self._fresh) > 1:
            _keep_apart(self._fresh, values)
        results = self.outputs_among(values)
        if self._plan.appends:
            put_in_grown(self._plan, values, results, self._sizes, caches)
        return results

    def outputs_among(self, values: list[Any]) -> list[torch.Tensor]:
        outputs = list(map(values.__getitem__, self._plan.output_values))
        for position, view in self._views:
            outputs[position] = view.onto(outputs[position])
        return outputs


def output_among(values: list[Any], output: Output, sizes: Mapping[str, int]) -> torch.Tensor:
    value: torch.Tensor = values[output.value]
    return _View.of(output, sizes).onto(value) if output.view else value


def _keep_apart(results: list[int], values: list[Any]) -> None:
    """A compiler may return one tensor for two equal results, and a change to one would then show in the other."""
    taken = set()
    for value in results:
        if (memory := values[value].untyped_storage()) in taken:
            values[value] = values[value].clone()
        taken.add(memory)


def require_own_memory(targets: list[int], sources: list[torch.Tensor]) -> None:
    """In eager, a change to one of two overlapping tensors shows in the other at once."""
    if not targets:
        return
    addresses = list(map(internals.data_address, sources))  # `data_ptr` would count as a write
    if len(set(addresses)) < len(addresses) and any(
        addresses.count(addresses[t]) > 1 and addresses[t] for t in targets
    ):
        raise CaptureError("forward changes a tensor that shares memory with another input or weight")
