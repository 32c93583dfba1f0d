"""The precision that each layer of a plan has, with all that it takes to choose again. It is cached with the plan."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from torch_modcache.checking.distance import Padding
from torch_modcache.checking.tolerance import ALLOWED_ERRORS
from torch_modcache.passes.lowering import Operands, Role, Site, lowered
from torch_modcache.plan.plan import Plan

Precisions = dict[str, str | None]  # by the weights' paths


class Shares(NamedTuple):
    """Operations of the call that the plan was made from."""

    wanted: int  # for which a precision was asked
    widened: int  # of those, in layers that are wider for accuracy's sake
    unfit: int  # of those, in operators that cannot have that precision


@dataclass(frozen=True, eq=False)
class Choice:
    exact_plan: Plan
    sites: list[list[Site]]  # of each subgraph
    names: dict[str, str]  # of the layers, by the weights' paths
    asked: Precisions
    narrowest: Precisions  # where the choice starts from
    chosen: Precisions
    operations: dict[str, int]  # of each layer
    other_operations: int  # outside the layers, if a precision was asked for those too
    predicts_tokens: bool
    padding: Padding | None
    error_at_narrowest: float = 0  # on the call for which layers were widened

    @cached_property
    def plan(self) -> Plan:
        return lowered(self.exact_plan, self.chosen)

    @cached_property
    def site_of(self) -> dict[str, Site]:
        return {site.path: site for sites in self.sites for site in sites}

    @property
    def allowed_error(self) -> float:
        """There is no limit if no layer is lowered, since the code then only rounds as any other does."""
        return max((ALLOWED_ERRORS[precision] for precision in self.asked.values() if precision), default=math.inf)

    def layers(self) -> dict[str, str]:
        return {self.names[path]: site.nearest(self.chosen[path]) or "unchanged" for path, site in self.site_of.items()}

    def shares(self) -> Shares:
        wanted = unfit = self.other_operations
        widened = 0
        for path, site in self.site_of.items():
            if start := self.narrowest[path]:
                wanted += self.operations[path]
                if site.nearest(self.chosen[path]) != site.nearest(start):
                    widened += self.operations[path]
                elif site.nearest(start) not in (start, None) and site.operands.role is not Role.EMBEDDING:
                    unfit += self.operations[path]
        return Shares(wanted, widened, unfit)

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        sites = [list(map(_site_to_json, sites)) for sites in self.sites]
        return {**fields, "exact_plan": self.exact_plan.to_json(), "sites": sites}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Choice":
        typed = {
            "exact_plan": Plan.from_json(data["exact_plan"]),
            "sites": [[_site_from_json(*site) for site in sites] for sites in data["sites"]],
            "padding": data["padding"] and Padding(*data["padding"]),
        }
        return cls(**{**data, **typed})


def _site_to_json(site: Site) -> list[Any]:
    """Finding them again would take torch's shape functions, some of which import Dynamo."""
    role, *positions = site.operands
    return [site.path, site.position, role.name, positions, site.weight.shape, str(site.weight.dtype)]


def _site_from_json(path: str, position: int, role: str, positions: list[int], shape: list[int], dtype: str) -> Site:
    weight = torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device="meta")
    return Site(path, position, Operands(Role[role], *positions), weight)
