"""The text that `explain` prints."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_modcache.guards import watcher
from torch_modcache.reporting.report import Report
from torch_modcache.session.session import Session
from torch_modcache.wrapper.warmup import Rehearsal, calls_uncounted, turns_gradients_off

_SECONDS_OF_TIMING = 1.0
_FEWEST_TURNS, _MOST_TURNS = 3, 50
_ROUTINE_EVENTS = (
    "no plan is cached",
    "no code is cached",
    "first call of its kind",
    "still compiling",
    "in the background",
)
_TOO_SHORT_SECONDS = 200e-6


def explanation(
    sessions: Sequence[Session], fast: Callable[..., Any], call: Rehearsal, modules: Sequence[torch.nn.Module]
) -> str:
    """For a call that has been warmed up."""
    with calls_uncounted(sessions):
        eager, compiled = _seconds_in_turns(fast, call)
    report = Report.of_all([session.report() for session in sessions])
    share = "An unknown share" if report.compiled_share is None else f"{report.compiled_share:.0%}"
    lines = [
        f"{share} of the arithmetic runs compiled. Subgraphs: {len(report.subgraphs)}.",
        f"Tracing took {report.trace_seconds:.2f} s. Traces: {report.traces}, compiles: {report.compiles}.",
        f"A call takes {compiled * 1e3:.3g} ms, and {eager * 1e3:.3g} ms in eager: {eager / compiled:.2f}x as fast.",
    ]
    if report.torch_operators and report.share_in_torch is not None:
        operators = ", ".join(report.torch_operators)
        lines.append(f"{report.share_in_torch:.0%} of the time goes to torch's own kernels, for {operators}.")
    if precision := report.precision:
        is_lowered = any(one != "unchanged" for one in precision.layers.values())
        outcome = "Precision was lowered" if is_lowered else "No layer's precision was lowered"
        lines.append(f"{outcome} ({precision.summary()}).")
    hints = _hints(sessions, modules, eager, torch.is_grad_enabled() and not turns_gradients_off(fast))
    for title, items in {"Reasons": _reasons(report), "Hints": list(hints)}.items():
        lines += ["", f"{title}:", *(f"- {item}" for item in items)] if items else []
    return "\n".join(lines)


def _seconds_in_turns(fast: Callable[..., Any], call: Rehearsal) -> tuple[float, float]:
    def seconds() -> float:
        with call.arguments(call.tensors) as (args, kwargs):
            start = time.perf_counter()
            fast(*args, **kwargs)
            if any(not tensor.is_cpu for tensor in call.tensors):
                torch.accelerator.synchronize()
            return time.perf_counter() - start

    eager: list[float] = []
    compiled: list[float] = []
    end = time.perf_counter() + _SECONDS_OF_TIMING
    while len(eager) < _FEWEST_TURNS or (len(eager) < _MOST_TURNS and time.perf_counter() < end):
        with watcher.running_plainly():
            eager.append(seconds())
        compiled.append(seconds())
    return statistics.median(eager), statistics.median(compiled)


def _reasons(report: Report) -> list[str]:
    """Equal layers have equal reasons, so each is given once."""
    notable = (event for event in report.events if not any(words in event.reason for words in _ROUTINE_EVENTS))
    by_reason = {event.reason: event for event in notable if not (event.kind == "miss" and event.subgraph)}
    return [f"{event.subgraph or 'the model'}: {event.with_advice()}" for event in by_reason.values()]


def _hints(
    sessions: Sequence[Session], modules: Sequence[torch.nn.Module], eager_seconds: float, has_gradients_on: bool
) -> Iterator[str]:
    weights = [weight for module in modules for weight in module.parameters()]
    has_gradients = has_gradients_on and any(weight.requires_grad for weight in weights)
    if has_gradients:
        yield "Gradients are on. For inference, call the model inside torch.no_grad()."
    if any(module.training for module in modules):
        yield "The model is in training mode, where dropout and batch norm cost more. For inference, call model.eval()."
    if weights and not has_gradients and not any(session.options.freeze for session in sessions):
        yield "If the weights do not change, wrap(model, freeze=True) is usually faster still."
    if eager_seconds < _TOO_SHORT_SECONDS:
        yield "The call is so short that checking its plan takes much of its time. Wrap more, or use larger batches."
