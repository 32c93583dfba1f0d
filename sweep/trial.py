"""One run: an architecture in one mode, through `wrap` and beside the plain model, at each size."""

import enum
import re
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

from calls import TOLERANCE, Mode, build, difference, observe
from catalogue import ARCHITECTURES
from catalogue.architecture import SIZES

import torch_modcache as modcache
from torch_modcache.checking.tolerance import HALF_PRECISION
from torch_modcache.devices import find_device
from torch_modcache.errors import summarize
from torch_modcache.passes import place

MOST_CALLS = 20  # at one size
GOOD_SHARE = 0.9
PASSING_EVENTS = ("first call", "still compiling", "no plan is cached", "no code is cached")  # every model has these


class Outcome(enum.Enum):
    COMPILED = "compiled"
    SHORT = "fell short"
    WRONG = "wrong"
    RAISED = "raised"
    HUNG = "hung"


class Run(NamedTuple):
    name: str
    mode: Mode
    device: str = "cpu"  # that comes first
    sizes: int = len(SIZES)  # how many of them


class Result(NamedTuple):
    outcome: Outcome
    reason: str = ""
    share: float | None = None  # the lowest over the sizes; None if the run did not get through them
    traces_last_size: bool = False


class Differs(Exception):
    pass


def attempt(run, backend):
    try:
        return _attempt(run, backend)
    except Differs as error:
        return Result(Outcome.WRONG, _brief(str(error)))
    except Exception as error:
        return Result(Outcome.RAISED, _brief(summarize(error)))


def _attempt(run, backend):
    architecture, mode, device = ARCHITECTURES[run.name], run.mode, find_device(run.device)
    devices = None if run.device == "cpu" else [run.device, "cpu"]
    place.WORK_THAT_PAYS = 1  # or these models, which are tiny, would not be worth a transfer
    plain, fast = (
        build(architecture, mode),
        modcache.wrap(build(architecture, mode), devices, backend=backend, cache=False),
    )
    tolerance = HALF_PRECISION if device.computes_in_half_precision else TOLERANCE
    seeds = count()  # each call has other values, so a plan that holds on to old ones shows

    def compare(size):
        seed = next(seeds)
        expected, actual = (observe(model, architecture, mode, size, seed) for model in (plain, fast))
        if found := difference(actual, expected, tolerance):
            raise Differs(f"call {seed + 1}, at {size}: {found}")

    reports = [_settled(fast, compare, size) for size in SIZES[: run.sizes]]
    share_of = partial(_share_on, run.device)
    worst = min(reports, key=share_of)
    traces_last_size = len(reports) == len(SIZES) and reports[-1].traces > reports[-2].traces
    if share_of(worst) >= GOOD_SHARE:
        rebuilt = next((f"rebuilt: {event.reason}" for event in reports[-1].events if event.kind == "rebuilt"), "")
        return Result(Outcome.COMPILED, _brief(rebuilt), share_of(worst), traces_last_size)
    return Result(Outcome.SHORT, _brief(_main_reason(worst.events)), share_of(worst), traces_last_size)


def _settled(fast, compare, size):
    """The report once a call traces nothing and gains nothing. A model may need several calls to find its parts."""
    traces, share = modcache.report(fast).traces, -1
    for _ in range(MOST_CALLS):
        compare(size)
        modcache.wait(fast)
        report = modcache.report(fast)
        if report.traces == traces and GOOD_SHARE <= _share(report) <= share:
            break
        traces, share = report.traces, _share(report)
    return report


def _share(report):
    return report.compiled_share or 0.0


def _share_on(device, report):
    """A subgraph that leaves calls to the next device does not count."""
    declining = {event.subgraph for event in report.events if "left a call" in event.reason}
    rows = [replace(row, device="") if row.name in declining else row for row in report.subgraphs]
    return _share(report) if device == "cpu" else replace(report, subgraphs=rows).share_on(device)


def _main_reason(events):
    telling = [event for event in events if not any(words in event.reason for words in PASSING_EVENTS)]
    main = max(telling, key=lambda event: (event.kind == "move", event.kind == "eager", event.count), default=None)
    return main.reason if main else "the report gives no reason"


def _brief(reason):
    """One line, without this machine's folders."""
    return re.sub(r"/\S*/(site-packages|sweep)/", "", " ".join(reason.split()))[:300]
