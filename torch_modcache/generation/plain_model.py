"""Runs the plain model's own `generate` for `pack`, and watches its calls of forward."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from torch_modcache import huggingface
from torch_modcache.errors import ModcacheError
from torch_modcache.executor.side_effects import rehearsal
from torch_modcache.generation.steps import Step
from torch_modcache.huggingface.logs import advice_dropped
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.plan import Plan

Watch = Callable[[torch.nn.Module, dict[str, Any], Any], None]  # gets a module, its arguments and its result


class Prompt(NamedTuple):
    """Random, and of the sizes that a plan was made with."""

    name: str
    tensor: torch.Tensor
    mask: torch.Tensor | None

    @classmethod
    def for_step(cls, step: Step, plan: Plan, model: torch.nn.Module) -> "Prompt":
        spec, random = plan.inputs[step.prompt_position], torch.Generator().manual_seed(0)
        shape, dtype = [int(evaluate(size, plan.examples)) for size in spec.shape], getattr(torch, spec.dtype)
        if dtype.is_floating_point:
            tensor = torch.randn(shape, generator=random, device="cpu")
        else:
            tensor = torch.randint(huggingface.vocabulary_size(model), shape, generator=random, device="cpu")
        mask = torch.ones(shape[:2], dtype=torch.long, device=spec.device)
        takes_a_mask = "mask" in step.feeds or "source mask" in step.feeds
        mask[0, 0] = not (takes_a_mask and shape[1] > 1)
        return cls(step.prompt_name, tensor.to(spec.device, dtype), mask if takes_a_mask or len(shape) == 2 else None)

    def arguments(self) -> dict[str, Any]:
        return {self.name: self.tensor, **({} if self.mask is None else {huggingface.MASK: self.mask})}


def generate(model: Any, modules: Iterable[torch.nn.Module], watch: Watch, arguments: dict[str, Any]) -> Any:
    """It leaves the model's buffers and the random state as they were."""
    with rehearsal([model], []), _watching(modules, watch), advice_dropped(), warnings.catch_warnings(action="ignore"):
        try:
            result = model.generate(**arguments)
        except ModcacheError:
            raise
        except Exception as error:
            reason = f"the model's own generate raises {type(error).__name__}: {error}"
            raise ModcacheError(f"the packed generator cannot be compared, because {reason}") from error
    return getattr(result, "sequences", result)


@contextlib.contextmanager
def _watching(modules: Iterable[torch.nn.Module], watch: Watch) -> Iterator[None]:
    thread = threading.get_ident()

    def hook(module: torch.nn.Module, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if threading.get_ident() == thread:
            watch(module, kwargs, result)

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield
