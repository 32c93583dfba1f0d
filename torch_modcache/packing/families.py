"""The plans of forward that differ only in the sizes that they take."""

import json
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import torch

from torch_modcache.errors import InputMismatchError
from torch_modcache.packing.packed_plan import PackedPlan
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.plan.plan import Layouts

_MOST_LAYOUTS = 4096


class Fit(NamedTuple):
    plan: PackedPlan
    sizes: dict[str, int]

    def outputs(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Tokens are made on the CPU, wherever the plan takes them."""
        pairs = zip(inputs, self.plan.router.plan.inputs, strict=True)
        return self.plan.outputs(
            [one if spec.device == "cpu" else one.to(spec.device) for one, spec in pairs], self.sizes
        )

    def output_bytes(self) -> list[int]:
        return [self.count_of(spec) * getattr(torch, spec.dtype).itemsize for spec in self.plan.output_specs]

    def count_of(self, spec: TensorSpec) -> int:
        return math.prod(evaluate(size, self.sizes) for size in spec.shape)


class PlanFamily:
    def __init__(self, plans: list[PackedPlan]) -> None:
        self.plans, self._fit_for = plans, lru_cache(_MOST_LAYOUTS)(self._find_fit)

    def fit_for(self, inputs: list[torch.Tensor]) -> Fit:
        return self._fit_for(tuple((tensor.shape, tensor.stride()) for tensor in inputs))

    def _find_fit(self, layouts: Layouts) -> Fit:
        for plan in self.plans:
            if (sizes := plan.router.plan.sizes_for(layouts)) is not None:
                return Fit(plan, sizes)
        raise InputMismatchError(
            f"no packed plan takes inputs of the shape {list(layouts[0][0])}; "
            "wrap the model with dynamic=True, and warm it up before packing"
        )

    def outputs(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return self.fit_for(inputs).outputs(inputs)


def families_of(plans: Iterable[PackedPlan]) -> dict[PackedPlan, PlanFamily]:
    families: dict[str, PlanFamily] = {}
    for plan in plans:
        kinds = [(spec.dtype, spec.device, len(spec.shape)) for spec in plan.router.plan.inputs]
        key = json.dumps([plan.arguments, plan.result_tree, plan.autocast, kinds])
        families.setdefault(key, PlanFamily([])).plans.append(plan)
    return {plan: family for family in families.values() for plan in family.plans}
