"""Runs every check, and puts the findings in a form for a bug report."""

import contextlib
import platform
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from tqdm import tqdm

from torch_modcache.devices import best_present, find_device
from torch_modcache.errors import ModcacheWarning, NoDeviceError, summarize
from torch_modcache.native.library import library, why_missing
from torch_modcache.selftest.checks import CheckFailed, Subject
from torch_modcache.version import __version__


def run_selftest(device_name: str | None, backend: str, names: Sequence[str], with_peer: bool) -> dict[str, Any]:
    device = find_device(device_name or best_present()[0])
    if device.health.absence:
        raise NoDeviceError(f"{device.name} cannot be used: {device.health.absence}")
    checks: list[dict[str, Any]] = []
    speeds: dict[str, dict[str, float]] = {}
    with (
        # A check that fails may leave a build under way, and the findings matter more than the folder.
        tempfile.TemporaryDirectory(prefix="modcache-selftest-", ignore_cleanup_errors=True) as cache,
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("always", ModcacheWarning)
        # Each model is tried at every precision, whether or not that suits its layers.
        warnings.filterwarnings("ignore", ".* because that precision does not fit", ModcacheWarning)
        subjects, under_way = {name: Subject(name, device, backend, cache) for name in names}, []
        for subject in subjects.values():
            with contextlib.suppress(Exception):  # a check will meet it again
                under_way += subject.start_compiling()
        todo = [(name, *check) for name, subject in subjects.items() for check in subject.checks().items()]
        for name, title, check in tqdm(todo, "checking", leave=False, disable=None):
            checks.append({"model": name, "check": title, **_outcome(check)})
        timed = {} if device.is_emulated else subjects
        for name, subject in tqdm(timed.items(), "timing", leave=False, disable=None):
            outcome = _outcome(partial(subject.speeds, with_peer))
            if outcome["passed"]:
                speeds[name] = outcome["detail"]
            else:
                checks.append({"model": name, "check": "speed", **outcome})
    return {
        "passed": all(check["passed"] for check in checks),
        "system": {
            "torch-modcache": __version__,
            "torch": str(torch.__version__),
            "Python": platform.python_version(),
            "platform": platform.platform(),
            "processor": f"{platform.machine()}, {torch.get_num_threads()} threads",
            "native kernels": f"none, because {why_missing()}" if why_missing() else library().variant,
            "device": f"{device.name} {device.description()}".strip(),
        },
        "checks": checks,
        "milliseconds": speeds,
        "warnings": list(dict.fromkeys(str(one.message) for one in seen if one.category is ModcacheWarning)),
    }


def _outcome(check: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"passed": True, "detail": check()}
    except Exception as error:
        return {"passed": False, "detail": str(error) if isinstance(error, CheckFailed) else summarize(error)}


def as_markdown(findings: dict[str, Any]) -> str:
    rows = [
        (one["model"], one["check"], "ok" if one["passed"] else "FAILED", one["detail"]) for one in findings["checks"]
    ]
    speeds = [{"ms for a call": name, **times} for name, times in findings["milliseconds"].items()]
    failed = sum(not one["passed"] for one in findings["checks"])
    parts = [
        "\n".join(f"- {name}: {value}" for name, value in findings["system"].items()),
        tabulate(rows, ("model", "check", "result", "detail"), "github"),
        tabulate(speeds, "keys", "github", floatfmt=".2f"),
        *(f"Warning: {warning}" for warning in findings["warnings"]),
        f"{failed} of {len(rows)} checks failed." if failed else f"All {len(rows)} checks passed.",
    ]
    return "\n\n".join(filter(None, parts))
