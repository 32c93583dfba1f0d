"""Measures what lowering costs a plan, and keeps the layers that cost too much wider."""

import dataclasses
import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.checking.tolerance import ALLOWED_ERRORS, usable_pairs
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.plan.lowering import Role, Site, by_feature, lowered, sites_in
from torch_modcache.plan.plan import Accuracy, Plan
from torch_modcache.plan.quantizing import INT4_GROUP, Weight, rounded_as_bytes, rounded_in_groups

_NEXT_WIDER = {"int4": "int8 weights", "int8": "int8 weights", "int8 weights": "bf16", "bf16": None}
_NARROW = 6  # times smaller than the largest layer of a block

Precisions = dict[str, str | None]  # by the weights' paths
AtLayer = Callable[[Site, Any, list[Any], dict[str, Any]], torch.Tensor]  # takes an operator and its arguments too


class Example(NamedTuple):
    """One call of a plan."""

    sources: list[torch.Tensor]  # its inputs, weights and constants
    sizes: Mapping[str, int]
    restore_random_state: Callable[[], None]


class _Widening(NamedTuple):
    path: str
    precision: str | None
    worth: float


class AccuracyGuard:
    def __init__(self, plan: Plan, example: Example, largest_byte: int, predicts_tokens: bool = False) -> None:
        self._predicts_tokens = predicts_tokens
        self._plan, self._example, self._largest_byte = plan, example, largest_byte
        self._sites = [{site.position: site for site in sites_in(plan, subgraph)} for subgraph in plan.subgraphs]
        self._interpreters = {digest: Interpreter(graph) for digest, graph in plan.graphs.items()}

    def lowered_plan(self, wanted: Callable[[str], str | None], name_of: Callable[[str], str], by_hand: bool) -> Plan:
        """Both functions take a weight's path. `by_hand`: the user has chosen for each layer."""
        sites = {site.path: site for sites in self._sites for site in sites.values()}
        asked = {path: wanted(path) for path in sites}
        chosen, error, cosine = asked, 0.0, 1.0
        if any(asked.values()):
            allowed = max(ALLOWED_ERRORS[precision] for precision in asked.values() if precision)
            if self._predicts_tokens and not by_hand:
                asked = _for_a_language_model(asked, [site for sites in self._sites for site in sites.values()])
            chosen, (error, cosine) = self._widened_enough(asked, allowed)
        layers = {name_of(path): site.nearest(chosen[path]) or "unchanged" for path, site in sites.items()}
        return dataclasses.replace(lowered(self._plan, chosen), accuracy=Accuracy(error, cosine, layers))

    def _widened_enough(self, asked: Precisions, allowed: float) -> tuple[Precisions, tuple[float, float]]:
        exact = self._results(lambda _, operator, args, kwargs: operator(*args, **kwargs), {})
        widenings: list[_Widening] = []

        def after(steps: int) -> Precisions:
            return asked | {one.path: one.precision for one in widenings[:steps]}

        @cache
        def measured(steps: int) -> tuple[float, float]:
            precisions = after(steps)
            results = self._results(lambda site, *call: self._simulated(precisions[site.path], site, *call), precisions)
            distances = [_distance(*pair) for pair in zip(results, exact, strict=True)] or [(0.0, 1.0)]
            return max(error for error, _ in distances), min(cosine for _, cosine in distances)

        steps = 0
        if measured(0)[0] > allowed:
            widenings += self._widenings(asked)
            steps = bisect_left(range(len(widenings)), True, key=lambda steps: measured(steps)[0] <= allowed)
        return after(steps), measured(steps)

    def _widenings(self, asked: Precisions) -> Iterator[_Widening]:
        """Those that gain most accuracy for their arithmetic come first. After the last, no layer is lowered."""
        errors: dict[Any, float] = defaultdict(float)
        work: dict[str, int] = defaultdict(int)

        def measure(site: Site, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> torch.Tensor:
            result: torch.Tensor = operator(*args, **kwargs)
            depth = (
                1 if site.operands.role is Role.EMBEDDING else by_feature(site.weight, site.operands.role)[0].numel()
            )
            work[site.path] += result.numel() * depth + site.weight.numel()
            for precision in _and_wider(asked[site.path]):
                error, _ = _distance(self._simulated(precision, site, operator, args, kwargs), result)
                errors[site.path, precision] += min(error, 1e6) ** 2
            return result

        self._results(measure, {})
        found = []
        for path in work:
            worth = math.inf
            for precision in _and_wider(asked[path]):
                gain = errors[path, precision] - errors[path, wider := _NEXT_WIDER[precision]]
                rest = errors[path, precision] / 2  # a step that gains nothing still leads to the next
                worth = min(worth, max(gain, rest) / math.sqrt(work[path]))
                found.append(_Widening(path, wider, worth))
        return iter(sorted(found, key=lambda one: -one.worth))

    def _simulated(self, asked: str | None, site: Site, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        role, at_x, at_weight = site.operands
        if precision := site.nearest(asked):
            args, x, weight = list(args), args[at_x], args[at_weight]
            args[at_weight] = by_feature(Weight.of(by_feature(weight, role), precision).widened(weight.dtype), role)
            if precision == "int8" and x.numel():
                is_pointwise = role is Role.LINEAR or (weight[0, 0].numel() == 1 and not any(args[4]))
                args[at_x] = rounded_as_bytes(x, [1] if is_pointwise else [*range(1, x.ndim)], self._largest_byte)
            elif precision != "bf16" and role is Role.LINEAR and x.numel() and x.shape[1] % INT4_GROUP == 0:
                args[at_x] = rounded_in_groups(x)
            elif role is not Role.EMBEDDING:
                args[at_x] = x.to(torch.bfloat16).to(x.dtype)
        return operator(*args, **kwargs)

    def _results(self, at_layer: AtLayer, precisions: Precisions) -> list[torch.Tensor]:
        plan, example = self._plan, self._example
        values, run = dict(enumerate(example.sources)), _Run(at_layer, precisions)
        try:
            for subgraph, sites, dead in zip(plan.subgraphs, self._sites, plan.dead_after, strict=True):
                interpreter, reads = self._interpreters[subgraph.graph], [values[value] for value in subgraph.reads]
                call = partial(run.call, sites, count())
                values.update(
                    zip(subgraph.writes, interpreter.run(reads, subgraph.own_sizes(example.sizes), call), strict=True)
                )
                for value in dead:
                    del values[value]
        finally:
            example.restore_random_state()
        # A model that returns only choices, such as classes, is measured at its last layer.
        # So is a language model, whose cache is only a means to its logits.
        floats = [values[value] for value in sorted(plan.results) if values[value].is_floating_point()]
        return floats if floats and not self._predicts_tokens else run.last_layer


class _Run:
    """Calls the operators of one pass through a plan."""

    def __init__(self, at_layer: AtLayer, precisions: Precisions) -> None:
        self._at_layer, self._precisions = at_layer, precisions
        self._lowered_lately = deque[bool](maxlen=3)  # as many layers as make a query, a key and a value
        self.last_layer: list[torch.Tensor] = []

    def call(
        self,
        sites: Mapping[int, Site],
        positions: Iterator[int],
        operator: Any,
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        if site := sites.get(next(positions)):
            self._lowered_lately.append(bool(site.nearest(self._precisions.get(site.path))))
            self.last_layer = [self._at_layer(site, operator, args, kwargs)]
            return self.last_layer[0]
        if operator is internals.cpu_attention and any(self._lowered_lately):
            args = [*(one.to(torch.bfloat16).to(one.dtype) for one in args[:3]), *args[3:]]
        return operator(*args, **kwargs)


def _for_a_language_model(asked: Precisions, sites: list[Site]) -> Precisions:
    """One token says little about perplexity, and all of a model's plans should share their prepared weights. So these
    choices follow from shapes alone.

    A few features of each token are far larger than the rest, which one range for the token would pay for. In int4, the
    layer that gives the logits and the narrow ones that make shared keys and values cost most accuracy for their size.
    """
    linears = [site for site in sites if site.operands.role is Role.LINEAR]
    largest = max((site.weight.numel() for site in linears[:-1]), default=0)
    delicate = {site.path for site in linears if site is linears[-1] or site.weight.numel() * _NARROW <= largest}
    return {
        path: "int8 weights" if precision == "int8" or (precision == "int4" and path in delicate) else precision
        for path, precision in asked.items()
    }


def _and_wider(precision: str | None) -> Iterator[str]:
    while precision:
        yield precision
        precision = _NEXT_WIDER[precision]


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """The relative error, and the cosine."""
    actual, expected = usable_pairs(actual, expected)
    if not actual.isfinite().all():
        return math.inf, 0.0
    size, difference = float(expected.norm()), float((actual - expected).norm())
    if not difference:
        return 0.0, 1.0
    return difference / max(size, 1e-300), float(actual @ expected) / max(size * float(actual.norm()), 1e-300)
