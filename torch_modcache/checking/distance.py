"""How far the results of a plan with lowered layers are from the exact ones, on one call."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_modcache.checking.tolerance import usable_pairs
from torch_modcache.plan.interpreter import Interpreter, call_operator
from torch_modcache.plan.plan import Plan

_MASKED_SCORE = -1e3  # a mask that is added to attention's scores is below this at padding


class Distance(NamedTuple):
    error: float  # the largest, over the results, of the difference's norm over the result's
    cosine: float  # the smallest


UNMEASURED = Distance(math.nan, math.nan)


class Padding(NamedTuple):
    """Which input of a call tells its tokens from its padding."""

    position: int
    marks_tokens: bool  # False: what is true or not zero in it is padding

    def tokens(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """True at each token, by sequence and place."""
        mask = inputs[self.position]
        if mask.ndim == 4:  # what the last query may attend to
            mask = mask[:, 0, -1]
            return mask > _MASKED_SCORE if mask.is_floating_point() else mask != 0
        return (mask != 0) == self.marks_tokens


class Example(NamedTuple):
    """One call of a plan."""

    sources: list[torch.Tensor]  # its inputs, weights and constants
    sizes: Mapping[str, int]
    tokens: torch.Tensor | None  # as `Padding.tokens` gives them
    restore_random_state: Callable[[], None]

    def values(self, plan: Plan, caller_for: Callable[[int], Callable[..., Any]] | None = None) -> dict[int, Any]:
        """Runs the plan on eager kernels, and changes nothing. `caller_for` takes the position of a subgraph."""
        values = dict(enumerate(self.sources))
        interpreters = {digest: Interpreter(graph) for digest, graph in plan.graphs.items()}
        try:
            for position, (subgraph, dead) in enumerate(zip(plan.subgraphs, plan.dead_after, strict=True)):
                reads, sizes = [values[value] for value in subgraph.reads], subgraph.own_sizes(self.sizes)
                call = caller_for(position) if caller_for else call_operator
                values.update(zip(subgraph.writes, interpreters[subgraph.graph].run(reads, sizes, call), strict=True))
                for value in dead:
                    del values[value]
        finally:
            self.restore_random_state()
        return values

    def distance(self, actual: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> Distance:
        at_tokens = partial(without_padding, tokens=self.tokens)
        pairs = zip(map(at_tokens, actual), map(at_tokens, exact), strict=True)
        distances = [distance_between(*pair) for pair in pairs] or [Distance(0.0, 1.0)]
        return Distance(max(one.error for one in distances), min(one.cosine for one in distances))


def without_padding(result: torch.Tensor, tokens: torch.Tensor | None) -> torch.Tensor:
    """Nothing reads the results at padding, and no training has tamed them: even bf16 moves MiniLM's by 17%."""
    if tokens is None or not tokens.any():
        return result
    if result.shape[:2] == tokens.shape:
        return result[tokens.to(result.device)]
    is_a_row_for_each = result.ndim == 2 and len(result) == tokens.numel()
    return result[tokens.flatten().to(result.device)] if is_a_row_for_each else result


def results_to_measure(plan: Plan, values: Any, predicts_tokens: bool) -> list[torch.Tensor]:
    """The floating-point ones. Of a language model only the logits, since its cache is only a means to them."""
    numbers = dict.fromkeys([*(output.value for output in plan.outputs), *sorted(plan.results)])
    floats = [
        values[number] for number in numbers if number >= plan.source_count and values[number].is_floating_point()
    ]
    return [one for one in floats if one.ndim in (2, 3)][:1] if predicts_tokens else floats


def distance_between(actual: torch.Tensor, expected: torch.Tensor) -> Distance:
    actual, expected = usable_pairs(actual, expected)
    if not actual.isfinite().all():
        return Distance(math.inf, 0.0)
    size, difference = float(expected.norm()), float((actual - expected).norm())
    if not difference:
        return Distance(0.0, 1.0)
    cosine = float(actual @ expected) / max(size * float(actual.norm()), 1e-300)
    return Distance(difference / max(size, 1e-300), cosine)
