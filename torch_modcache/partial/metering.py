"""Counts the arithmetic of a call that runs as Python around compiled parts.

Each part knows its own arithmetic from its plan. What runs between the parts is counted in a few calls only, since
that slows it down, and is taken to keep its proportion to the parts.
"""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch_modcache import internals
from torch_modcache.passes.arithmetic import factors_of, is_product
from torch_modcache.reporting.journal import Answer
from torch_modcache.reporting.work import Arithmetic, Work

_CALLS_METERED_IN_A_ROW = 8  # after which the pauses double
_MOST_PARTS = 512  # a method may go on for hours, and only its beginning is counted


class _Meter(internals.WithoutDynamo, internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.own = self.own_products = self.refused = 0
        self.is_in_refused_part = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would not run its graphs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(func, internals.OpOverload) and internals.backward_pass_number() < 0:
            with contextlib.suppress(Exception):  # an estimate is not worth failing the call for
                operations = int(math.prod(factors_of(func, args, result)))
                if self.is_in_refused_part:
                    self.refused += operations
                else:
                    self.own += operations
                    self.own_products += operations * is_product(func)
        return result


class _MeterHiddenFromDynamo(_Meter):
    hidden_from_dynamo = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return super().__torch_dispatch__(func, types, args, kwargs)


class DividedWork:
    """What one such call has computed."""

    def __init__(self, meter: _Meter | None, measured: "DividedWork | None") -> None:
        """Without a meter of its own, it goes by an earlier call that was `measured`."""
        self.meter, self._measured = meter, measured
        self.parts: list[Work] = []
        self.ran_code = False

    def arithmetic(self) -> Arithmetic:
        parts = Arithmetic.of_all(part.arithmetic() for part in self.parts)
        if self.meter:
            return parts._replace(total=parts.total + self.meter.own + self.meter.refused)
        if not (self._measured and (meter := self._measured.meter)):
            return parts._replace(is_known=False)
        then, between = self._measured.arithmetic(), meter.own + meter.refused
        growth = parts.total / (then.total - between) if parts.total and then.total > between else 1
        return parts._replace(total=parts.total + between * growth, is_known=parts.is_known and then.is_known)


class _Thread(threading.local):
    work: DividedWork | None = None  # of the call whose own Python is running now
    paused: _Meter | None = None  # the meter of the call whose part is running now


current = _Thread()


class Gauge:
    """Runs the calls of one divided forward or method, and meters them until it knows how their arithmetic divides."""

    def __init__(self) -> None:
        self._measured: DividedWork | None = None
        self._arrangement: Hashable = None
        self._calls = 0
        self._is_settled = False

    def is_due(self, arrangement: Hashable) -> bool:
        """Whether the next call should be metered. The `arrangement` changes whenever the call divides differently."""
        if arrangement != self._arrangement:
            self._arrangement, self._calls, self._is_settled = arrangement, 0, False
        self._calls += 1
        return not self._is_settled and (self._calls <= _CALLS_METERED_IN_A_ROW or self._calls.bit_count() == 1)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, meters: bool) -> Answer:
        meter = None
        if meters and not internals.dispatch_mode_count():
            meter = _MeterHiddenFromDynamo() if internals.DYNAMO in sys.modules else _Meter()
        work = DividedWork(meter, None if meter else self._measured)
        outer, current.work = current.work, work
        try:
            with _active(meter) if meter else contextlib.nullcontext():
                result = function(*args, **kwargs)
        finally:
            current.work = outer
        if meter:
            self._measured = work
        return Answer(result, work.ran_code, work)

    def settle(self, arrangement: Hashable) -> DividedWork | None:
        """The metered call, once: when the arithmetic of all its parts has become known."""
        measured = self._measured
        if self._is_settled or arrangement != self._arrangement or not (measured and measured.arithmetic().is_known):
            return None
        self._is_settled = True
        return measured


def as_part(serve: Callable[[Any, Any], Answer], args: Any, kwargs: Any) -> Answer:
    """Adds the part's work to that of the divided call around it, whose meter must not count it again."""
    work, outer = current.work, current.paused
    meter = internals.pop_dispatch_mode(None) if isinstance(internals.current_dispatch_mode(), _Meter) else None
    current.work, current.paused = None, meter
    has_room = work is not None and len(work.parts) < _MOST_PARTS
    try:
        answer = serve(args, kwargs)
    finally:
        current.work, current.paused = work, outer
        if meter and (has_room or work is None):
            internals.push_dispatch_mode(meter)
    if work:
        work.ran_code |= answer.ran_code
        if answer.work and has_room:
            work.parts.append(answer.work)
    return answer


@contextlib.contextmanager
def counted_as_eager() -> Iterator[None]:
    """Around a part that will never have a plan, so that the call around it counts its arithmetic."""
    if (meter := current.paused) is None:
        yield
        return
    outer, meter.is_in_refused_part = meter.is_in_refused_part, True
    try:
        with _active(meter):
            yield
    finally:
        meter.is_in_refused_part = outer


@contextlib.contextmanager
def _active(meter: _Meter) -> Iterator[None]:
    # A `with` statement on the mode itself would also set flags that all threads share.
    internals.push_dispatch_mode(meter)
    try:
        yield
    finally:
        if internals.current_dispatch_mode() is meter:
            internals.pop_dispatch_mode(None)
