"""Runs the plans of a packed generator, one after another."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch

from torch_modcache.checking.independence import Independence
from torch_modcache.errors import InputMismatchError
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.executor.router import Router
from torch_modcache.generation.steps import ENCODE, PROMPT, TOKEN, UNCACHED, UNUSED, is_of_the_cache
from torch_modcache.plan.graph import TensorSpec, size_carrier
from torch_modcache.plan.plan import symbol_values

_TO_WARM_UP = "call warmup(fast.generate, ...) before packing, with enough tokens to pass any sliding window"
_FROM_THE_CALLER = ("tokens", "mask", "source", "source mask")


class StepPlan(Protocol):
    """What a generator needs of a plan that has been loaded."""

    router: Router
    arguments: dict[str, Any]  # by the name of each feed

    @property
    def independence(self) -> Independence: ...

    @property
    def is_rounded(self) -> bool: ...

    def run(self, inputs: list[torch.Tensor], sizes: dict[str, int], caches: GrowingCaches | None = None) -> Any: ...


class PackedStep(NamedTuple):
    stage: str
    feeds: list[str]
    plan: StepPlan

    @property
    def callers_arguments(self) -> dict[str, Any]:
        return {name: one for name, one in self.plan.arguments.items() if name in _FROM_THE_CALLER}

    def spec_of(self, feed: str) -> TensorSpec:
        return self.plan.router.plan.inputs[self.feeds.index(feed)]


class Steps:
    """Keeps the values that pass between the plans by name."""

    def __init__(self, steps: list[PackedStep], needed: list[str], cache: Mapping[str, torch.Tensor] = {}) -> None:
        """`needed` names the masks that hide something. The tensors of a `cache` to go on from are never changed."""
        self._steps, self._needed, self._values, self._caches = steps, needed, dict(cache), GrowingCaches()
        self._first_stage = PROMPT if all(step.stage != UNCACHED for step in steps) else UNCACHED

    @property
    def cache(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self._values.items() if is_of_the_cache(name)}

    def encode(self, source: torch.Tensor, mask: torch.Tensor) -> None:
        self._values.update({"source": source.contiguous(), "source mask": mask})
        self._run(ENCODE)

    def logits(self, tokens: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor, at: int = -1) -> torch.Tensor:
        """For what follows the token `at` that place. The `mask` is of the cache's tokens too, which come first."""
        past = mask.shape[1] - tokens.shape[1]
        self._values.update(
            tokens=tokens.contiguous(),
            positions=positions.contiguous(),
            mask=mask,
            steps=torch.arange(past, mask.shape[1], device=tokens.device),
            past=size_carrier([past]),
        )
        self._run(TOKEN if past else self._first_stage)
        return self._values.pop("logits")[:, at]

    def _run(self, stage: str) -> None:
        values = self._values
        for step in self._steps:
            is_candidate = step.stage == stage and all(name in step.feeds for name in self._needed)
            if is_candidate and (inputs := self._inputs_for(step)) is not None:
                sizes = step.plan.router.plan.sizes_for([(tensor.shape, tensor.stride()) for tensor in inputs])
                if sizes is not None:
                    values.update(step.plan.run(inputs, sizes, self._caches))
                    return
        given = values["source" if stage == ENCODE else "tokens"]
        call = f"{'padded ' * bool(self._needed)}{str(given.dtype).removeprefix('torch.')}{list(given.shape)}"
        if stage == TOKEN:
            call += f" after {len(values['past'])} tokens"
        raise InputMismatchError(f"no packed plan takes {call}; {_TO_WARM_UP}")

    def _inputs_for(self, step: PackedStep) -> list[torch.Tensor] | None:
        plan, values = step.plan.router.plan, self._values
        pairs = list(zip(step.feeds, plan.inputs, strict=True))
        if not all(name == UNUSED or _is_of_its_kind(values.get(name), spec) for name, spec in pairs):
            return None
        sizes = plan.examples
        if any(name == UNUSED and spec.shape for name, spec in pairs):  # it may share a size with the others
            used = [(values[name], spec) for name, spec in pairs if name != UNUSED]
            sizes = sizes | symbol_values([spec for _, spec in used], [(one.shape, one.stride()) for one, _ in used])
        return [spec.zeros(sizes) if name == UNUSED else values[name] for name, spec in pairs]


def _is_of_its_kind(tensor: torch.Tensor | None, spec: TensorSpec) -> bool:
    return tensor is not None and tensor.ndim == len(spec.shape) and tensor.dtype is getattr(torch, spec.dtype)
