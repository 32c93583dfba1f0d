"""The whole contract of a back end, with a default for every optional part."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import fx

from torch_modcache.backends.protocol import Backend, Code
from torch_modcache.plan.graph import Graph


class BaseBackend(ABC):
    """A subclass needs a `name`, `compile` and `load`. `protocol.Backend` says what those must do."""

    name: str
    isolated = False  # True: `compile` runs in the compiler process, on an instance made there with no arguments
    concurrent = False  # True: that process may call `compile` from several threads at once
    stored = True  # False: the code never goes to the disk cache
    loads_when_unavailable = True  # False: its cached code needs what `unavailable` finds missing
    # False: its code only calls kernels that were built and tested beforehand. Then fewer generated inputs are tried,
    # and `compile` may run in the forked process that traces.
    generates_machine_code = True
    serves_equal_gpus = False  # True: `load` can put code on any GPU of the kind that it was compiled on

    @abstractmethod
    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code: ...

    @abstractmethod
    def load(self, data: bytes, graph: Graph, device: str) -> Any: ...

    def unavailable(self, device: str) -> str | None:
        """Why nothing can be compiled for this device here, or None. Cached code is loaded regardless."""
        return None

    def target(self, device: str) -> Mapping[str, str]:
        """The facts that the code depends on, such as the back end's own version. Each becomes a part of the key."""
        return {}

    def compile_frozen(self, graph: Graph, device: str, examples: Mapping[str, int], frozen: Collection[int]) -> Code:
        """`frozen` has the positions of the arguments that are frozen weights. The code may have a `preparation`."""
        return self.compile(graph, device, examples)

    def cautious_builds(self) -> Sequence[Backend]:
        """Back ends whose `compile` takes ever fewer risks, for code that has differed from torch.

        This back end's own `load` gets their code.
        """
        return []

    def without_files(self) -> Backend | None:
        """A back end that compiles without writing to disk, which a packed model may use unasked."""
        return None

    def load_in_memory(self, data: bytes, graph: Graph, device: str) -> Any:
        """As `load`, for a packed model's code. It raises if the code would have to be written to disk."""
        return self.load(data, graph, device)

    def serves(self, device: str) -> bool:
        return True

    def supports(self, node: fx.Node) -> bool:
        """Whether it can compile this operator. Only a back end that embeds weights is asked."""
        return True

    def needs_fixed_sizes(self, device: str) -> bool:
        """Whether an engine serves one set of sizes only."""
        return False

    @property
    def freezes(self) -> bool:
        """Whether it has a `compile_frozen` of its own."""
        return self._overrides("compile_frozen")

    @property
    def embeds_weights(self) -> bool:
        """Whether it has a `needs_fixed_sizes` of its own. If so, its `load` returns a `Binder`."""
        return self._overrides("needs_fixed_sizes")

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(BaseBackend, method)

    @property
    def implementation(self) -> type:
        """The class that the compiler process makes an instance of."""
        return type(self)


_MEMBERS = ["name"] + [
    name for name, member in vars(BaseBackend).items() if not (name.startswith("_") or isinstance(member, property))
]


class _Adapter(BaseBackend):
    """Gives the defaults to a back end that has only the members of `protocol.Backend`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        vars(self).update({name: getattr(backend, name) for name in _MEMBERS if hasattr(backend, name)})

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        return self._backend.compile(graph, device, examples)

    def load(self, data: bytes, graph: Graph, device: str) -> Any:
        return self._backend.load(data, graph, device)

    @property
    def implementation(self) -> type:
        return type(self._backend)


def with_defaults(backend: Backend) -> BaseBackend:
    return backend if isinstance(backend, BaseBackend) else _Adapter(backend)


def builds_of(backend: BaseBackend) -> list[BaseBackend]:
    """From the first choice to the most cautious."""
    return [backend, *map(with_defaults, backend.cautious_builds())]
