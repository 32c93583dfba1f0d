"""The work on frozen weights that is done once, before their code first runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_modcache.plan.graph import Graph
from torch_modcache.plan.interpreter import Interpreter, call_operator


class Preparation(NamedTuple):
    """Code for frozen weights is called with the arguments that it `keeps`, and then with this graph's outputs."""

    graph: Graph
    reads: list[int]  # positions among the arguments, as in `keeps`
    keeps: list[int]

    def prepare(self, weights: list[torch.Tensor], call: Callable[..., Any] = call_operator) -> list[torch.Tensor]:
        with torch.no_grad():
            pairs = zip(Interpreter(self.graph)(weights, call), self.graph.output_specs, strict=True)
            return [spec.laid_out(tensor, {}) for tensor, spec in pairs]

    def to_json(self) -> dict[str, Any]:
        return {"graph": self.graph.to_json(), "reads": self.reads, "keeps": self.keeps}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Preparation":
        return cls(Graph.from_json(data["graph"]), data["reads"], data["keeps"])
