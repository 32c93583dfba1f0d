"""What a back end is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeGuard, runtime_checkable

import torch
from torch import fx

from torch_modcache.cache.compiled import Function
from torch_modcache.plan.expressions import Expression
from torch_modcache.plan.graph import Graph
from torch_modcache.plan.interpreter import Interpreter


class Preparation(NamedTuple):
    """Code for frozen weights is called with the arguments that it `keeps`, and then with this graph's outputs."""

    graph: Graph
    reads: list[int]  # positions among the arguments, as in `keeps`
    keeps: list[int]

    def prepare(self, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        with torch.no_grad():
            pairs = zip(Interpreter(self.graph)(weights), self.graph.output_specs, strict=True)
            return [spec.laid_out(tensor, {}) for tensor, spec in pairs]

    def to_json(self) -> dict[str, Any]:
        return {"graph": self.graph.to_json(), "reads": self.reads, "keeps": self.keeps}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Preparation":
        return cls(Graph.from_json(data["graph"]), data["reads"], data["keeps"])


@dataclass(frozen=True)
class Code:
    data: bytes
    # What the compiler assumed of the graph's symbols. Sizes that break an assumption do not get this code.
    conditions: list[Expression] = field(default_factory=list)
    preparation: Preparation | None = None


@runtime_checkable
class Backend(Protocol):
    """Compiles graphs, which hold no weights, into functions from a list of tensors to a list of tensors.

    A function must leave its inputs as they are, and return tensors that it will not touch again.

    A back end may also have `compile_frozen(graph, device, examples, positions)`, which is told the arguments that
    are frozen weights, and whose code may have a `preparation`. With a method `cautious_builds()` it lists back ends
    whose `compile` takes ever fewer risks, for a subgraph whose code has differed from torch. Its own `load` gets
    their code.
    """

    name: str
    isolated: bool  # True: `compile` runs in the compiler process, on an instance made there with no arguments
    stored: bool  # True: the code goes to the disk cache

    def unavailable(self, device: str) -> str | None:
        """Why nothing can be compiled for this device here, or None. Cached code is loaded regardless."""

    def target(self, device: str) -> Mapping[str, str]:
        """The facts about this host that the code depends on. Each becomes a part of the key."""

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        """`examples` has a typical value for each of the graph's symbols."""

    def load(self, data: bytes, graph: Graph, device: str) -> Any:
        """Returns the function, which takes tensors laid out as `graph.argument_specs()` says."""


# Builds weights into code. It takes them by their position among the arguments, the value of each symbol, and perhaps
# what an earlier function's `serialize()` returned. A function need not have that method.
Binder = Callable[[Mapping[int, torch.Tensor], Mapping[str, int], bytes | None], Function]


class EmbeddingBackend(Backend, Protocol):
    """A back end whose runnable code holds the weights. Its `load` returns a `Binder`, which runs in the background."""

    def serves(self, device: str) -> bool: ...

    def supports(self, node: fx.Node) -> bool: ...

    def needs_fixed_sizes(self, device: str) -> bool: ...


def builds_of(backend: Backend) -> list[Backend]:
    return [backend, *getattr(backend, "cautious_builds", list)()]


def embeds_weights(backend: Backend) -> TypeGuard[EmbeddingBackend]:
    return hasattr(backend, "needs_fixed_sizes")
