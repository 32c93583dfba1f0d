"""Runs public architectures through `wrap`. It fails if any is wrong, raises or hangs, or if too few are compiled."""

import argparse
import os
import sys
import warnings
from pathlib import Path

# The libraries read these as they are imported.
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import diffusers
import torch
import transformers
from calls import Mode, modes_of
from catalogue import ARCHITECTURES
from page import cell, compiled_fraction, headline, page, totals
from trial import Outcome, Run
from workers import results_of

import torch_modcache as modcache
from torch_modcache.native.library import why_missing

REQUIRED_FRACTION = 0.95


def prepare_for_forking(runs, backend):
    """Imports once what each worker would otherwise import for itself."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    diffusers.logging.set_verbosity_error()
    for name in dict.fromkeys(run.name for run in runs):
        ARCHITECTURES[name].build()
    fast = modcache.wrap(torch.nn.Linear(2, 2), backend=backend, cache=False)
    for batch in (2, 3):
        modcache.warmup(fast, torch.ones(batch, 2))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of architectures, such as BERT or 'Gemma 3'")
    parser.add_argument("--backend", default="native", help="eager tests only capture, and inductor takes hours")
    parser.add_argument("--device", default="cpu", help="such as qnn:emulator. Only its own arithmetic then counts.")
    parser.add_argument("--sizes", type=int, choices=[1, 2, 3], default=3, help="how many sizes each run has")
    parser.add_argument("--modes", nargs="+", type=Mode, choices=list(Mode), default=list(Mode))
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--time-limit", type=int, help="seconds for one run: 1800 with inductor, and else 300")
    parser.add_argument("--page", type=Path, help="write the page of supported models to this file")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ARCHITECTURES]:
        parser.error(f"{unknown[0]} is none of: {', '.join(ARCHITECTURES)}")
    options.time_limit = options.time_limit or (1800 if options.backend == "inductor" else 300)
    return options


def main():
    options = parse_options()
    if options.backend == "native" and (reason := why_missing()):
        sys.exit(reason)
    names = options.names or ARCHITECTURES
    runs = [
        Run(name, mode, options.device, options.sizes)
        for name in names
        for mode in modes_of(ARCHITECTURES[name])
        if mode in options.modes
    ]
    if not runs:
        sys.exit("none of these architectures has any of these modes")
    prepare_for_forking(runs, "native" if options.backend == "native" else "eager")
    results = {}
    for run, result, seconds in results_of(runs, options.backend, options.processes, options.time_limit):
        results[run] = result
        print(f"{run.name:38} {run.mode:10} {seconds:4.0f} s  {cell(result):6} {result.reason}".rstrip(), flush=True)
    print(f"\n{totals(results, options.backend)}\n\n{headline(results, options.backend)}")
    if options.page:
        options.page.write_text(page(results, options.backend), encoding="utf-8")
    has_failures = any(result.outcome not in (Outcome.COMPILED, Outcome.SHORT) for result in results.values())
    sys.exit(has_failures or (options.device == "cpu" and compiled_fraction(results) < REQUIRED_FRACTION))


if __name__ == "__main__":
    main()
