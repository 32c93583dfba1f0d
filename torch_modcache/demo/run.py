"""Each start is timed in a process of its own, with the weights already in memory."""

import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from tabulate import tabulate

import torch_modcache as modcache
from torch_modcache.demo.examples import load_example
from torch_modcache.demo.timing import seconds, take_turns
from torch_modcache.guards.structure import tensors_in
from torch_modcache.native.library import library, why_missing

_STEADY_SECONDS = 3


def run_demo(name: str | None, backend: str) -> None:
    print(f"Model: {name or 'the built-in transformer'}. torch {torch.__version__}, {torch.get_num_threads()} threads.")
    print(f"Native kernels: {f'none, because {why_missing()}' if why_missing() else library().variant}.")
    eager = _in_new_process(_eager_start, name)
    with tempfile.TemporaryDirectory(prefix="modcache-demo-") as cache:
        is_quick = backend in ("auto", "native") and not why_missing()
        print(f"Starting cold, on an empty cache.{'' if is_quick else ' Compiling can take a minute.'}", flush=True)
        cold = _in_new_process(_wrapped_start, name, backend, cache, False)
        print(f"\n{cold['report']}\n\nStarting warm, in a new process.\n", flush=True)
        warm = _in_new_process(_wrapped_start, name, backend, cache, True)

    rows = [("eager", _shown(eager), "", "", "")]
    for label, start in (("cold start", cold), ("warm start", warm)):
        report = start["report"]
        rows.append((label, _shown(start["first"]), _shown(start["ready"]), report.traces, report.compiles))
    print(tabulate(rows, ("", "first result", "compiled after", "traces", "compiles"), disable_numparse=True))
    steady = warm["steady"]
    speed = f"{steady['eager'] / steady['wrapped']:.2f}x"
    print(f"\nSteady: {_shown(steady['wrapped'])} a call, against eager's {_shown(steady['eager'])} ({speed}).")
    print(f"Compiled calls: {warm['report'].compiled_calls}. Largest difference from eager: {warm['difference']:.1e}.")


def _in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@torch.no_grad()
def _eager_start(name: str | None) -> float:
    model, inputs = load_example(name)
    return seconds(lambda: model(**inputs))


@torch.no_grad()
def _wrapped_start(name: str | None, backend: str, cache: str, steady: bool) -> dict[str, Any]:
    model, inputs = load_example(name)
    fast = modcache.wrap(model, backend=backend, cache=cache)
    first = seconds(lambda: fast(**inputs))
    result: dict[str, Any] = {"first": first, "ready": first + seconds(lambda: modcache.wait(fast))}
    if steady:
        samples = take_turns({"eager": lambda: model(**inputs), "wrapped": lambda: fast(**inputs)}, _STEADY_SECONDS)
        result["steady"] = {kind: statistics.median(times) for kind, times in samples.items()}
        pairs = zip(tensors_in(fast(**inputs)), tensors_in(model(**inputs)), strict=True)
        result["difference"] = max(float((ours.double() - theirs.double()).abs().max()) for ours, theirs in pairs)
    return {**result, "report": modcache.report(fast)}


def _shown(duration: float) -> str:
    return f"{duration:.1f} s" if duration >= 1 else f"{duration * 1000:.1f} ms"
