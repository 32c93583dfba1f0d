"""Chooses, among the plans that `generate` has used, those that make up a packed generator."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_modcache import huggingface
from torch_modcache.dispatch.dispatcher import Dispatcher
from torch_modcache.generation import plain_model
from torch_modcache.generation.config import GenerationConfig
from torch_modcache.generation.plain_model import Prompt
from torch_modcache.generation.steps import ENCODE, PROMPT, UNCACHED, NoStep, Step, options_among, step_of
from torch_modcache.guards.structure import describe, leaf_key
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.plan import Plan
from torch_modcache.planning.learner import HeldPlan


class HeldStep(NamedTuple):
    module: torch.nn.Module
    held: HeldPlan
    step: Step

    @property
    def plan(self) -> Plan:
        return self.held.binding.router.plan

    @property
    def prompt_shape(self) -> list[int]:
        return [int(evaluate(size, self.plan.examples)) for size in self.plan.inputs[self.step.prompt_position].shape]


class Generation(NamedTuple):
    config: GenerationConfig
    steps: list[HeldStep]


def is_for_generation(held: HeldPlan, model: torch.nn.Module) -> bool:
    """A `generate` that is not transformers' and keeps no cache leaves ordinary plans of forward."""
    return held.bindings.is_generating and (huggingface.can_generate(model) or _keeps_a_cache(held))


def _keeps_a_cache(held: HeldPlan) -> bool:
    return bool(held.binding.changes_arguments or held.binding.router.plan.appends)


def generation_of(top: Dispatcher, parts: Sequence[Dispatcher], left_out: list[str]) -> Generation | None:
    """`top` serves the model itself. `left_out` gets the reason for each plan that cannot be a step."""
    model, dispatchers, known = top.model, [top, *parts], len(left_out)
    steps = _with_one_autocast(_all_steps(model, dispatchers, left_out), left_out)
    left_out += _refusals(dispatchers)
    if not first_steps(steps, model):
        if steps and len(left_out) == known:
            left_out.append("generate has no plan for its prompt; call warmup(fast.generate, ...) with no cache")
        return None
    config, own_calls = GenerationConfig.of(model), _own_calls(model, steps)
    steps = _with_the_models_own_options(steps, own_calls, left_out)
    if any(one.step.stage == PROMPT for one in steps) and any(one.step.stage == UNCACHED for one in steps):
        left_out.append("it was made with use_cache=False, and other plans keep a cache")
        steps = [one for one in steps if one.step.stage != UNCACHED]
    if not (first_steps(steps, model) and any(one.step.stage in (PROMPT, UNCACHED) for one in steps)):
        left_out.append("generate has no plan for its first token")
        return None
    return Generation(config._replace(infers_mask=not config.has_encoder or own_calls.masks_the_source), steps)


def first_steps(steps: list[HeldStep], model: torch.nn.Module) -> list[HeldStep]:
    """Those that take the caller's input, the smallest first."""
    stages = (PROMPT, UNCACHED) if huggingface.encoder_of(model) is None else (ENCODE,)
    return sorted((one for one in steps if one.step.stage in stages), key=lambda one: math.prod(one.prompt_shape))


def _refusals(dispatchers: list[Dispatcher]) -> list[str]:
    calls = (one for dispatcher in dispatchers for one in list(dispatcher.learner.bindings.values()))
    return [
        f"a step of generate is not one graph: {one.refused.reason}"
        for one in calls
        if one.is_generating and one.refused
    ]


def _all_steps(model: torch.nn.Module, dispatchers: list[Dispatcher], left_out: list[str]) -> list[HeldStep]:
    encoder, steps, of_uncached_plans = huggingface.encoder_of(model), [], list[str]()
    for dispatcher in dispatchers:
        module = dispatcher.model
        for held in dispatcher.learner.current_plans():
            if is_for_generation(held, model):
                try:
                    steps.append(HeldStep(module, held, step_of(held, module, model)))
                except NoStep as reason:
                    (left_out if _keeps_a_cache(held) or module is encoder else of_uncached_plans).append(str(reason))
    # Beside other plans these serve a side task, such as Whisper's search for the language.
    if all(one.step.stage == ENCODE for one in steps):
        left_out += of_uncached_plans
    return steps


def _with_one_autocast(steps: list[HeldStep], left_out: list[str]) -> list[HeldStep]:
    settings = list(dict.fromkeys(one.held.bindings.autocast for one in steps))
    if len(settings) > 1:
        left_out.append("it was made under autocast, and other plans of generate were not, or under another dtype")
    return [one for one in steps if one.held.bindings.autocast == (None if None in settings else settings[0])]


class _OwnCalls(NamedTuple):
    """What the model's `generate` passes on when it is given nothing but a prompt."""

    options: dict[torch.nn.Module, list[dict[str, Any]]]
    masks_the_source: bool


def _own_calls(model: torch.nn.Module, steps: list[HeldStep]) -> _OwnCalls:
    options: dict[torch.nn.Module, list[dict[str, Any]]] = {one.module: [] for one in steps}
    encoder, masks = huggingface.encoder_of(model), []

    def watch(module: torch.nn.Module, kwargs: dict[str, Any], result: Any) -> None:
        options[module].append(options_among(kwargs, module))
        if module is encoder:
            masks.append(kwargs.get(huggingface.MASK))

    first = first_steps(steps, model)[0]
    prompt = Prompt.for_step(first.step, first.plan, model)._replace(mask=None)
    plain_model.generate(model, options, watch, prompt.arguments() | {"max_new_tokens": 3, "min_new_tokens": 3})
    return _OwnCalls(options, any(mask is not None for mask in masks))


def _with_the_models_own_options(steps: list[HeldStep], own_calls: _OwnCalls, left_out: list[str]) -> list[HeldStep]:
    """A loader passes only tensors, so it could not tell plans for two values of an argument apart."""
    kept = []
    for one in steps:
        differences = [_differences(one.step.options, own) for own in own_calls.options[one.module]]
        if [] in differences:
            kept.append(one)
        elif differences:
            fewest: list[str] = min(differences, key=len)
            given = ", ".join(fewest)
            left_out.append(f"it was made with {given}, and a packed generator passes no such arguments to forward")
    return kept


def _differences(options: dict[str, Any], own: dict[str, Any]) -> list[str]:
    def key(among: dict[str, Any], path: str) -> Any:
        return leaf_key(among.get(path, ...))

    paths = [path for path in options | own if key(options, path) != key(own, path)]
    return [f"{path}={describe(options[path])}" if path in options else f"the default of {path}" for path in paths]
