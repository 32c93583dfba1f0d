"""Compares the first run of a piece of code, on a user's own inputs and weights, with torch's kernels at home."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch

from torch_modcache.checking.code import WrongResult, require_agreement
from torch_modcache.executor.transfers import transfer
from torch_modcache.plan.graph import Function, Graph
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.process.garbage import free_memory_returned

# Of arguments. From here on, what a comparison leaves in the heap would add to the process's peak.
_LARGE_BYTES = 2**25


class Rejected(Exception):
    """The code has been taken out of use, and the subgraph must run another way."""


class Trust(NamedTuple):
    """Where it is kept whether a function has agreed with torch. Subgraphs that share code share this."""

    is_granted: Callable[[], bool]
    grant: Callable[[], None]
    refuse: Callable[[str], None]


class FirstRunCheck:
    def __init__(self, function: Function, reference: Interpreter, tolerance: float, trust: Trust) -> None:
        self._function, self._reference, self._tolerance, self._trust = function, reference, tolerance, trust
        self._is_over = False

    def __call__(self, arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self._is_over or self._trust.is_granted():
            self._is_over = True
            return self._function(arguments)
        is_large = sum(one.nbytes for one in arguments if one.is_cpu) > _LARGE_BYTES
        # Twice, because another thread may change a weight between the two sides of one comparison.
        for _ in range(2):
            try:
                with free_memory_returned() if is_large else nullcontext():
                    results = self._run_and_compare(arguments)
            except WrongResult as wrong:
                fault = str(wrong)
            else:
                self._trust.grant()
                return results
        self._trust.refuse(fault)
        raise Rejected

    @torch.no_grad()
    def _run_and_compare(self, arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        results = self._function(list(arguments))
        at_home = placed_for(self._reference.graph, arguments)
        require_agreement(results, arguments, self._reference, at_home, self._tolerance)
        return results


def placed_for(graph: Graph, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
    places = [torch.device(spec.device) for spec in graph.argument_specs()]
    return [one if one.device == place else transfer(one, place) for one, place in zip(arguments, places, strict=True)]
