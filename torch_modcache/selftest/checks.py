"""Each check returns a few words on what it has found, or raises."""

import copy
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from torch_modcache import api
from torch_modcache.checking.tolerance import ALLOWED_ERRORS, HALF_PRECISION
from torch_modcache.demo.timing import take_turns
from torch_modcache.devices import Device, disable, enable, find_device
from torch_modcache.selftest.models import example
from torch_modcache.testing import SimulatedDevice

_SECONDS_OF_TIMING = 1.0
_SECONDS_FOR_A_START = 300
_FLOAT32, _TF32 = 1e-4, 1e-2  # errors, as shares of a result's norm
_WARM_START = "import sys; from torch_modcache.selftest.checks import start_warm; start_warm(*sys.argv[1:])"


class CheckFailed(Exception):
    pass


class Subject:
    """One model on one device."""

    def __init__(self, name: str, device: Device, backend: str, cache: str) -> None:
        self._name, self._device, self._backend, self._cache = name, device, backend, cache
        self._model, self._x = example(name, device.torch_device)
        self._allowed = HALF_PRECISION if device.computes_in_half_precision else _FLOAT32 if self._x.is_cpu else _TF32

    def checks(self) -> dict[str, Callable[[], str]]:
        lowered = {precision: partial(self.inference, precision) for precision in ("bf16", "int8", "int4")}
        # A device with a runtime of its own neither trains nor lowers precision.
        of_torch: dict[str, Any] = {"gradients": self.gradients, **lowered} if self._device.runs_torch else {}
        return {"inference": self.inference, **of_torch, "warm start": self.warm_start, "failover": self.failover}

    def wrap(self, model: torch.nn.Module, **options: Any) -> Any:
        devices = None if self._device.name == self._device.torch_device else [self._device.name]
        return api.wrap(model, **{"devices": devices, "backend": self._backend, "cache": self._cache, **options})

    def start_compiling(self) -> list[Any]:
        """So that an accelerator's compiler has all of its work at once.

        On the CPU these calls would trace in other processes, which no check waits for. Those would take cores from
        the timings, and write to the cache after it has been removed.
        """
        if self._x.is_cpu:
            return []
        wrappers = [self.wrap(self._model, precision=one) for one in (None, "bf16", "int8", "int4")]
        with torch.no_grad():
            for fast in wrappers:
                fast(self._x)
        return wrappers

    @torch.no_grad()
    def inference(self, precision: str | None = None) -> str:
        api.warmup(fast := self.wrap(self._model, precision=precision), self._x)
        allowed = 2 * ALLOWED_ERRORS[precision] if precision else self._allowed
        errors = [_require_near(fast(x), self._model(x), allowed) for x in (self._x, self._x.flip(-1))]
        return f"error {max(errors):.1e}, {_require_compiled(fast)}"

    @torch.enable_grad()
    def gradients(self) -> str:
        plain, model = (copy.deepcopy(self._model).train() for _ in range(2))
        fast = self.wrap(model)
        for one in (fast, plain) * 3:  # the first step is eager, and the second is compared with eager
            one.zero_grad()
            one(self._x).sin().mean().backward()
            api.wait(fast)
        gradients = [torch.cat([weight.grad.flatten() for weight in one.parameters()]) for one in (model, plain)]  # type: ignore[union-attr]
        return f"error {_require_near(gradients[0], gradients[1], 10 * self._allowed):.1e}, {_require_compiled(fast)}"

    def warm_start(self) -> str:
        arguments = self._name, self._device.name, self._backend, self._cache
        command = [sys.executable, "-c", _WARM_START, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_FOR_A_START)
        if done.returncode:
            raise CheckFailed(done.stderr.strip().rpartition("\n")[2])
        return str(json.loads(done.stdout.splitlines()[-1]))

    @torch.no_grad()
    def in_this_new_process(self) -> str:
        start = time.perf_counter()
        (fast := self.wrap(self._model))(self._x).cpu()
        seconds = time.perf_counter() - start
        api.wait(fast)
        _require_near(fast(self._x), self._model(self._x), self._allowed)
        if api.report(fast).traces:
            raise CheckFailed("it traced again")
        _require_compiled(fast)
        return f"first result after {seconds * 1e3:.0f} ms, {api.report(fast).compiles} compiles"

    @torch.no_grad()
    def failover(self) -> str:
        """The weights stay on the CPU, as they must to outlive a device. For the CPU, a simulated device fails."""
        model, x = example(self._name, "cpu")
        with ExitStack() as stack:
            name = (
                stack.enter_context(SimulatedDevice("selftest")).name
                if self._device.name == "cpu"
                else self._device.name
            )
            stack.callback(enable, name)
            api.warmup(
                fast := self.wrap(model, devices=[name, "cpu"], backend={name: self._backend, "cpu": "eager"}), x
            )
            for change, is_there in ((enable, True), (disable, False), (enable, True)):
                change(name)
                api.wait(fast)
                _require_near(fast(x), model(x), self._allowed)
                if any(part.device == name for part in api.report(fast).subgraphs) != is_there:
                    raise CheckFailed(f"its subgraphs {'are not on' if is_there else 'did not leave'} {name}")
        return f"from {name} to cpu, and back"

    @torch.no_grad()
    def speeds(self, with_torch_compile: bool) -> dict[str, float]:
        """The median time of a call, in ms."""
        api.warmup(fast := self.wrap(self._model), self._x)
        ways = {"modcache": fast, "eager": self._model}
        if with_torch_compile:
            ways["torch.compile"] = torch.compile(
                copy.deepcopy(self._model), mode=None if self._x.is_cpu else "reduce-overhead"
            )

        def finished(way: Any) -> None:
            way(self._x)
            if not self._x.is_cpu:
                torch.accelerator.synchronize(self._x.device)

        for way in [*ways.values()] * 3:
            finished(way)
        times = take_turns({name: partial(finished, way) for name, way in ways.items()}, _SECONDS_OF_TIMING)
        return {name: round(statistics.median(samples) * 1e3, 3) for name, samples in times.items()}


def start_warm(name: str, device: str, backend: str, cache: str) -> None:
    print(json.dumps(Subject(name, find_device(device), backend, cache).in_this_new_process()))


def _require_near(actual: torch.Tensor, expected: torch.Tensor, allowed: float) -> float:
    error = float((actual - expected).norm() / expected.norm())
    if not error <= allowed:
        raise CheckFailed(f"it differs from eager by {error:.1e} of the norm, and {allowed:.1e} is allowed")
    return error


def _require_compiled(fast: Any) -> str:
    """Eager would agree with itself, so that is no pass. Returns the back ends that have run."""
    report = api.report(fast)
    failures = [event.reason for event in report.events if event.kind == "eager" and "failed" in event.reason]
    if failures or not report.compiled_calls:
        reasons = failures or [event.reason for event in report.events if event.kind == "eager"]
        raise CheckFailed(f"it ran eagerly: {reasons[-1] if reasons else 'no reason is known'}")
    return " and ".join(sorted({part.backend for part in report.subgraphs}))
