"""Compares a packed generator with the model's own `generate`, before the file is written.

Rounding can break a near tie either way, so the two are compared in two parts. At each step, the packed logits must be
close to the model's. They then replace the model's, and from equal logits the tokens must be exactly equal.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from torch_modcache import huggingface
from torch_modcache.errors import InputMismatchError, ModcacheError
from torch_modcache.executor.side_effects import rehearsal
from torch_modcache.generation import plain_model
from torch_modcache.generation.generator import Generator
from torch_modcache.generation.held_steps import HeldStep, first_steps
from torch_modcache.generation.plain_model import Prompt
from torch_modcache.generation.steps import ENCODE
from torch_modcache.guards.call import current_autocast

_NEW_TOKENS = 6
# Of the logits' norm. Each plan has been compared strictly already, and a plan that is fed wrongly is far off.
_MOST_ERROR, _MOST_ERROR_IN_16_BITS = 0.01, 0.5


def require_the_models_tokens(generator: Generator, model: torch.nn.Module, steps: list[HeldStep]) -> list[str]:
    """Returns the gaps: prompts that the encoder's plans take and the decoder's do not, as after a beam search."""
    decoders = {one.module for one in steps if one.step.stage != ENCODE}
    obstacle: Exception | None = None
    has_compared, gaps = False, []
    for prompt in _prompts(model, steps):
        try:
            tokens, logits, count = _packed_run(generator, model, prompt)
        except (InputMismatchError, IndexError, ValueError) as error:
            obstacle = error
            if isinstance(error, InputMismatchError):
                gaps.append(f"the packed generator refuses a prompt of the shape {list(prompt.tensor.shape)}: {error}")
            continue
        arguments = prompt.arguments() | {"max_new_tokens": count}
        with _only_autocast(steps[0].held.bindings.autocast):
            _compare(model, decoders, arguments, tokens, logits, _most_error(steps))
        has_compared = True
    if not has_compared:
        raise ModcacheError(f"the packed generator could not generate: {obstacle}")
    return gaps


def _prompts(model: torch.nn.Module, steps: list[HeldStep]) -> list[Prompt]:
    """The smallest one of each kind, since a long prompt takes long and shows no more."""
    kinds: dict[Any, HeldStep] = {}
    for one in first_steps(steps, model):
        kinds.setdefault((*(size == 1 for size in one.prompt_shape), *one.step.feeds), one)
    return [Prompt.for_step(one.step, one.plan, model) for one in kinds.values()]


def _packed_run(
    generator: Generator, model: torch.nn.Module, prompt: Prompt
) -> tuple[torch.Tensor, list[torch.Tensor], int]:
    """The result, the logits and the number of tokens asked for, which is lower if the plans do not go that far."""

    def run(count: int) -> tuple[torch.Tensor, list[torch.Tensor], int]:
        request, logits = generator.request(**prompt.arguments(), max_new_tokens=count), list[torch.Tensor]()
        with rehearsal([model], []):  # so the model starts from the same buffers, and makes the same draws
            tokens = [token[:, None] for token in generator.tokens(request, logits)]
        return torch.cat([request.head, *tokens], 1), logits, count

    for count in range(_NEW_TOKENS, 1, -1):
        with contextlib.suppress(InputMismatchError, IndexError, ValueError):
            return run(count)
    return run(1)


@contextlib.contextmanager
def _only_autocast(autocast: Any) -> Iterator[None]:
    """That of the plans, whatever is in force around `pack`."""
    with contextlib.ExitStack() as stack:
        for kind, _ in current_autocast() or ():
            stack.enter_context(torch.autocast(kind, enabled=False))
        for kind, dtype in autocast or ():
            stack.enter_context(torch.autocast(kind, dtype))
        yield


def _most_error(steps: list[HeldStep]) -> float:
    if any(graph.lowered for one in steps for graph in one.plan.graphs.values()):  # its error is measured on real input
        return math.inf
    has_16_bits = any(tensor.is_floating_point() and tensor.itemsize < 4 for one in steps for tensor in one.held.state)
    return _MOST_ERROR_IN_16_BITS if has_16_bits or steps[0].held.bindings.autocast else _MOST_ERROR


def _compare(
    model: torch.nn.Module,
    decoders: set[torch.nn.Module],
    arguments: dict[str, Any],
    tokens: torch.Tensor,
    logits: list[torch.Tensor],
    most_error: float,
) -> None:
    errors: list[float] = []

    def watch(module: torch.nn.Module, kwargs: dict[str, Any], result: Any) -> None:
        theirs = getattr(result, huggingface.LOGITS)[:, -1]
        if len(errors) == len(logits) or (ours := logits[len(errors)]).shape != theirs.shape:
            _refuse("the model calls forward in another way")
        errors.append(_error(ours.to(theirs.device), theirs))
        theirs.copy_(ours)

    expected = plain_model.generate(model, decoders, watch, arguments)
    if not isinstance(expected, torch.Tensor) or expected.tolist() != tokens.tolist():
        _refuse("the model makes other tokens of the same logits")
    for step, error in enumerate(errors, 1):
        if error > most_error:
            _refuse(f"the logits of step {step} are {error:.0%} off")


def _error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    ours, theirs = (one.double().nan_to_num(0, 0, 0) for one in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))


def _refuse(difference: str) -> NoReturn:
    raise ModcacheError(
        f"a packed generator would not give the model's own tokens: {difference}. Its generate, or a method that "
        "generate calls, does more than to run forward and to follow the generation_config"
    )
