"""One run: an architecture in one mode, through `wrap` and beside the plain model, at each size."""

import enum
import re
from itertools import count
from typing import NamedTuple

from calls import Mode, build, difference, observe
from catalogue import ARCHITECTURES
from catalogue.architecture import SIZES

import torch_modcache as modcache
from torch_modcache.errors import summarize

MOST_CALLS = 20  # at one size
GOOD_SHARE = 0.9
PASSING_EVENTS = ("first call", "still compiling", "no plan is cached")  # every model has these


class Outcome(enum.Enum):
    COMPILED = "compiled"
    SHORT = "fell short"
    WRONG = "wrong"
    RAISED = "raised"
    HUNG = "hung"


class Run(NamedTuple):
    name: str
    mode: Mode


class Result(NamedTuple):
    outcome: Outcome
    reason: str = ""
    share: float | None = None  # the lowest over the sizes; None if the run did not get through them
    traces_last_size: bool = False


class Differs(Exception):
    pass


def attempt(run, backend):
    try:
        return _attempt(ARCHITECTURES[run.name], run.mode, backend)
    except Differs as error:
        return Result(Outcome.WRONG, _brief(str(error)))
    except Exception as error:
        return Result(Outcome.RAISED, _brief(summarize(error)))


def _attempt(architecture, mode, backend):
    plain, fast = build(architecture, mode), modcache.wrap(build(architecture, mode), backend=backend, cache=False)
    seeds = count()  # each call has other values, so a plan that holds on to old ones shows

    def compare(size):
        seed = next(seeds)
        expected, actual = (observe(model, architecture, mode, size, seed) for model in (plain, fast))
        if found := difference(actual, expected):
            raise Differs(f"call {seed + 1}, at {size}: {found}")

    reports = [_settled(fast, compare, size) for size in SIZES]
    worst = min(reports, key=_share)
    traces_last_size = reports[-1].traces > reports[-2].traces
    if _share(worst) >= GOOD_SHARE:
        rebuilt = next((f"rebuilt: {event.reason}" for event in reports[-1].events if event.kind == "rebuilt"), "")
        return Result(Outcome.COMPILED, _brief(rebuilt), _share(worst), traces_last_size)
    return Result(Outcome.SHORT, _brief(_main_reason(worst.events)), _share(worst), traces_last_size)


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


def _main_reason(events):
    telling = [event for event in events if not any(words in event.reason for words in PASSING_EVENTS)]
    main = max(telling, key=lambda event: (event.kind == "eager", event.count), default=None)
    return main.reason if main else "the report gives no reason"


def _brief(reason):
    """One line, without this machine's folders."""
    return re.sub(r"/\S*/(site-packages|sweep)/", "", " ".join(reason.split()))[:300]
