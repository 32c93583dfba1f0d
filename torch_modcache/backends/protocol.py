"""What a back end must have. `base.py` lists what it may have besides, each with its default."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from torch import fx

from torch_modcache.plan.expressions import Expression
from torch_modcache.plan.graph import Binder, Graph
from torch_modcache.plan.preparation import Preparation

__all__ = ["Backend", "Binder", "Code", "EmbeddingBackend", "Preparation"]


@dataclass(frozen=True)
class Code:
    data: bytes
    # What the compiler assumed of the graph's symbols. Sizes that break an assumption do not get this code.
    conditions: list[Expression] = field(default_factory=list)
    preparation: Preparation | None = None
    notes: list[str] = field(default_factory=list)  # on the build, for the report


@runtime_checkable
class Backend(Protocol):
    """Compiles graphs, which hold no weights, into functions from a list of tensors to a list of tensors.

    A function must leave its inputs as they are, and return tensors that it will not touch again.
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


class EmbeddingBackend(Backend, Protocol):
    """A back end whose runnable code holds the weights. Its `load` returns a `Binder`, which runs in the background."""

    def serves(self, device: str) -> bool: ...

    def supports(self, node: fx.Node) -> bool: ...

    def needs_fixed_sizes(self, device: str) -> bool: ...
