"""Runs torch's own samples through `wrap`, with gradients. It fails if any gives a wrong answer, or raises."""

import argparse
import copy
import enum
import os
import random
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from multiprocessing import get_context
from typing import NamedTuple

import torch
from cases import NAMES, Together, cases_of
from extremes import EXTREMES, changed, in_float64, is_less_accurate
from tabulate import tabulate

import torch_modcache as modcache
from torch_modcache.errors import summarize
from torch_modcache.guards.structure import tensors_in
from torch_modcache.native.library import why_missing
from torch_modcache.spans import exact_copy

NAMES_IN_A_BATCH = 12


class Outcome(enum.Enum):
    COMPILED = "compiled"
    REBUILT = "compiled after a rebuild"
    EAGER = "ran eagerly"
    RAISES = "raised"
    WRONG = "wrong"


class Result(NamedTuple):
    run: str
    name: str
    number: int
    outcome: Outcome
    reason: str


def observe(module, cases, gradients):
    """The results of one seeded call on fresh inputs, the gradients that follow from them, and the state after it."""
    inputs = [list(map(_fresh, case.tensors)) for case in cases]
    torch.manual_seed(0)
    module.zero_grad()
    with torch.set_grad_enabled(gradients):
        results = module(inputs)
    results = [
        tensor for case, one in zip(cases, results, strict=True) if not case.is_undefined for tensor in tensors_in(one)
    ]
    if ends := [tensor.to_dense() for tensor in results if tensor.requires_grad and gradients]:
        torch.autograd.backward(ends, [torch.randn(end.shape).to(end.dtype) for end in ends])
    leaves = [*chain.from_iterable(inputs), *module.parameters()]
    return results, inputs, [leaf.grad for leaf in leaves], module.state_dict()


def observe_each(module, cases):
    """The results and the inputs' gradients, in one list for each case. A case's draws do not depend on the others."""
    inputs = [list(map(_fresh, case.tensors)) for case in cases]
    results = [
        [] if case.is_undefined else list(tensors_in(one)) for case, one in zip(cases, module(inputs), strict=True)
    ]
    if ends := [tensor.to_dense() for tensor in chain.from_iterable(results) if tensor.requires_grad]:
        draws = [torch.randn(end.shape, generator=torch.Generator().manual_seed(0)).to(end.dtype) for end in ends]
        torch.autograd.backward(ends, draws)
    return [[*outputs, *(leaf.grad for leaf in leaves)] for outputs, leaves in zip(results, inputs, strict=True)]


def try_extremes(cases, backend):
    """On code that was built and checked with the ordinary inputs."""
    together = Together([copy.deepcopy(case.sample) for case in cases])
    fast = modcache.wrap(together, backend=backend, cache=False, background=False)
    for _ in range(4):
        observe_each(fast, cases)
    results = []
    for description, change in EXTREMES.items():
        candidates = [changed(case, change) for case in cases]
        references = list(map(_references, candidates))
        given = [one if known else case for one, case, known in zip(candidates, cases, references, strict=True)]
        before = modcache.report(fast).compiled_calls
        observed = observe_each(fast, given)
        ran = Outcome.COMPILED if modcache.report(fast).compiled_calls > before else Outcome.EAGER
        for case, compiled, known in zip(cases, observed, references, strict=True):
            if known:
                wrong = [n for n, runs in enumerate(zip(compiled, *known, strict=True)) if is_less_accurate(*runs)]
                outcome, reason = (Outcome.WRONG, f"{description}: results {wrong}") if wrong else (ran, "")
                results.append(Result(f"{backend}, extreme values", case.name, case.number, outcome, reason))
    return results


def _references(case):
    """Eager's results in float32 and in float64. None if it refuses these inputs."""
    runs = [case._replace(sample=copy.deepcopy(case.sample)) for _ in range(2)]
    try:
        return [observe_each(Together([one.sample]), [one])[0] for one in (runs[0], in_float64(runs[1]))]
    except Exception:
        return None


def _fresh(tensor):
    copied = exact_copy(tensor) if tensor.layout is torch.strided else tensor.detach().clone()
    return copied.requires_grad_(tensor.requires_grad)


def try_together(cases, backend, gradients):
    """`check=True` covers strides and shared memory. Values are also compared here, by torch's own function."""
    plain = Together([copy.deepcopy(case.sample) for case in cases])
    fast = modcache.wrap(copy.deepcopy(plain), backend=backend, cache=False, background=False, check=True)
    for _ in range(4):  # one eager call, and perhaps two that reject code
        expected = observe(plain, cases, gradients)
        try:
            actual = observe(fast, cases, gradients)
            torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3, equal_nan=True)
        except AssertionError as error:
            return Outcome.WRONG, " ".join(str(error).split())[:300]
        except Exception as error:
            return Outcome.RAISES, summarize(error)
        modcache.wait(fast)
        report = modcache.report(fast)
        if report.compiled_calls or not report.subgraphs:
            break
    reasons = {kind: [event.reason for event in report.events if event.kind == kind] for kind in ("eager", "rebuilt")}
    if not report.compiled_calls or any(part.origin == "eager" for part in report.subgraphs):
        return Outcome.EAGER, next((why for why in reasons["eager"] if "first call" not in why), "it computes nothing")
    return (Outcome.REBUILT, reasons["rebuilt"][0]) if reasons["rebuilt"] else (Outcome.COMPILED, "")


def try_on_inductor(cases, narrows):
    """In one library. If that does not go smoothly, each half gets its own, until the cause stands alone."""
    outcome, reason = try_together(cases, "inductor", True) if cases else (Outcome.COMPILED, "")
    names = list(dict.fromkeys(case.name for case in cases))
    if outcome is Outcome.COMPILED or len(names) == 1 or not narrows:
        results = [Result("inductor", case.name, case.number, outcome, reason) for case in cases]
        has_code = cases and outcome in (Outcome.COMPILED, Outcome.REBUILT)
        return results + (try_extremes(cases, "inductor") if has_code else [])
    halves = names[: len(names) // 2], names[len(names) // 2 :]
    return [one for half in halves for one in try_on_inductor([c for c in cases if c.name in half], narrows)]


def _works_in_eager(case, gradients):
    try:
        observe(Together([copy.deepcopy(case.sample)]), [case], gradients)
    except Exception:
        return False
    return True


def run_names(options, names):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # A library for each sample would take days, so Inductor gets only some of those that capture has taken whole.
    backend = "eager" if options.backend == "inductor" else options.backend
    results, chosen = [], []
    for name in names:
        compiled = []
        for case in cases_of(name, options.samples, options.seed):
            outcome = None
            for gradients in (False, True) if case.has_gradients else (False,):
                if _works_in_eager(case, gradients):
                    outcome, reason = try_together([case], backend, gradients)
                    run = f"{backend}, with gradients" if gradients else backend
                    results.append(Result(run, name, case.number, outcome, reason))
            compiled += [case] if outcome is Outcome.COMPILED and _works_in_eager(case, case.has_gradients) else []
        chosen += compiled[: options.extreme_samples]
    if options.backend == "inductor":
        results += try_on_inductor(chosen, not options.whole_libraries)
    elif chosen:
        results += try_extremes(chosen, backend)
    for result in results:
        if result.outcome in (Outcome.RAISES, Outcome.WRONG) or (options.verbose and result.reason):
            print(f"{result.outcome.value}: {result.name} #{result.number} ({result.run}): {result.reason}", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of operators or modules, such as expm1 or 'module nn.Linear'")
    parser.add_argument("--pick", type=int, help="run only this many names, drawn with the seed")
    parser.add_argument("--samples", type=int, default=8, help="the most for each name")
    parser.add_argument("--extreme-samples", type=int, default=2, help="how many of those also get extreme values")
    parser.add_argument("--backend", default="native", choices=("native", "inductor", "eager"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--whole-libraries", action="store_true", help="seek no cause within one of Inductor's")
    parser.add_argument("--verbose", action="store_true", help="also list what ran eagerly or was rebuilt")
    options = parser.parse_args()
    if options.backend == "native" and (reason := why_missing()):
        sys.exit(reason)
    names = random.Random(options.seed).sample(NAMES, options.pick) if options.pick else options.names or NAMES
    batches = [names[start : start + NAMES_IN_A_BATCH] for start in range(0, len(names), NAMES_IN_A_BATCH)]
    with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        results = list(chain.from_iterable(pool.map(partial(run_names, options), batches)))
    counts = Counter((result.run, result.outcome) for result in results)
    rows = [[run, *(counts[run, outcome] for outcome in Outcome)] for run in sorted({run for run, _ in counts})]
    print(f"\n{len({result.name for result in results})} operators and modules, torch {torch.__version__}\n")
    print(tabulate(rows, ["back end", *(outcome.value for outcome in Outcome)], "github"))
    sys.exit(any(result.outcome in (Outcome.RAISES, Outcome.WRONG) for result in results))


if __name__ == "__main__":
    main()
