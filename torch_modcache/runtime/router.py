"""Decides which route each step of a plan takes now."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from torch_modcache.cache.compiled import Function
from torch_modcache.devices import find_device
from torch_modcache.devices.health import Health, epoch
from torch_modcache.errors import NoDeviceError
from torch_modcache.plan.plan import Plan
from torch_modcache.runtime.journal import Journal
from torch_modcache.runtime.options import Options
from torch_modcache.runtime.route import Readiness, Route
from torch_modcache.runtime.slots import Effort, Slot, Slots


class Leg(NamedTuple):
    """How one step runs."""

    function: Function
    health: Health
    route: Route
    slot: Slot
    compiled: bool
    embedded: bool
    compared: bool  # False: its next run will be compared with torch's kernels


class Itinerary(NamedTuple):
    legs: list[Leg]
    epoch: int  # for which it is right; -1 while something is awaited
    awaited: list[Future[Any]]
    travels: bool  # whether any tensor has to change device
    failures: list[tuple[str, str]]  # step and reason, where code could not be built
    useful: bool  # False: the plain model is the better way to answer


class Router:
    def __init__(self, plan: Plan, slots: Slots, options: Options, journal: Journal) -> None:
        self.plan, self.slots, self._journal = plan, slots, journal
        self.timings: dict[str, float] = {}  # seconds for a call on each back end, if they have been compared
        # A copy of the weights is a kind of freezing, so it is kept only where the user has asked for the device.
        keeps = options.freeze or options.devices is not None or bool(options.placement)
        self.routes = [
            [Route(plan, step, find_device(name), slots, keeps) for name in step.devices] for step in plan.steps
        ]
        self.current = [routes[0] for routes in self.routes]
        self.started = False
        self._homes = [find_device(name) for name in dict.fromkeys(step.home for step in plan.steps)]
        self._lock = threading.RLock()

    def settle(self, sizes: Mapping[str, int], state: Sequence[torch.Tensor], mid_call: bool = False) -> Itinerary:
        """Never waits for a compiler once the plan has run."""
        with self._lock:
            seen_epoch = epoch.value
            self.require_homes()
            effort = Effort.NONE if mid_call else Effort.BACKGROUND if self.started else Effort.FOREGROUND
            awaited: list[Future[Any]] = []
            moves: dict[tuple[Route, ...], str] = {}
            legs = [
                self._choose(position, sizes, state, effort, awaited, moves) for position in range(len(self.routes))
            ]
            self._finish_moves(moves)
            failures = [(leg.route.step.name, why) for leg in legs if (why := _failure(leg))]
            # The plain model beats eager kernels run one by one, but it knows no device except its own.
            has_code = not failures or any(leg.compiled or leg.route.away for leg in legs)
            self.started |= not awaited or not all(home.health.available for home in self._homes)
            travels = any(leg.route.away for leg in legs)
            valid_for = -1 if awaited or mid_call else seen_epoch
            useful = self.started and has_code
            return Itinerary(legs, valid_for, list(dict.fromkeys(awaited)), travels, failures, useful)

    def take_routes_of(self, other: "Router") -> None:
        with self._lock:
            self.routes, self.current = other.routes, other.current
        epoch.advance()

    def is_displaced(self) -> bool:
        """Whether some step is off, or about to leave, the best device that this machine has for it."""
        present = ([route for route in routes if not route.device.health.absence] for routes in self.routes)
        return any(routes and routes[0].obstacle() for routes in present)

    def require_homes(self) -> None:
        for home in self._homes:
            if home.health.fault and home.torch_device != "cpu":
                raise NoDeviceError(
                    f"{home.name} held the only copy of the weights or inputs, and that state was lost: "
                    f"{home.health.fault}. To survive this, keep the model on the CPU and pass "
                    f"devices=[{home.name!r}, 'cpu']"
                )

    def recheck(self) -> None:
        """Probes whatever has failed, without waiting for its turn."""
        devices = dict.fromkeys(route.device for routes in self.routes for route in routes)
        for health in (*(device.health for device in devices), *(r.own_health for rs in self.routes for r in rs)):
            health.recheck()

    def _choose(
        self,
        position: int,
        sizes: Mapping[str, int],
        state: Sequence[torch.Tensor],
        effort: Effort,
        awaited: list[Future[Any]],
        moves: dict[tuple[Route, ...], str],
    ) -> Leg:
        routes, current = self.routes[position], self.current[position]
        chosen: tuple[Route, Readiness] | None = None
        last_resort = None
        for route in routes:
            if route.obstacle():
                continue
            ready = route.prepare(sizes, state, effort)
            if route.obstacle():
                continue
            if not route.can_compute:
                last_resort = last_resort or (route, ready)
                continue
            awaited += [ready.awaited] if ready.awaited else []
            # A step goes back to a better device only when it will run compiled there.
            if ready.awaited and routes.index(route) < routes.index(current) and not current.obstacle():
                last_resort = (route, ready)
                continue
            chosen = route, ready
            break
        if not (chosen := chosen or last_resort):
            causes = "; ".join(f"{route.device.name}: {route.obstacle() or 'just failed'}" for route in routes)
            raise NoDeviceError(f"no device is left for {current.step.name} ({causes})")
        route, ready = chosen
        if route is not current:
            moves[current, route] = current.obstacle() or current.rejection or f"{route.device.name} is back"
            self.current[position] = route
        function = route.timed(ready.function or route.eager_kernels(ready.slot))
        is_compiled = ready.function is not None
        return Leg(function, route.device.health, route, ready.slot, is_compiled, ready.embedded, ready.compared)

    def _finish_moves(self, moves: dict[tuple[Route, ...], str]) -> None:
        together = defaultdict(list)
        for (old, new), cause in moves.items():
            old.release()
            together[old.device, new.device, cause].append(old.step.name)
        for (old_device, new_device, cause), names in together.items():
            self._journal.moved(names, old_device.name, new_device.name, cause)
            if not old_device.health.fault and not old_device.health.absence:  # a hung device would not answer
                with contextlib.suppress(RuntimeError):
                    old_device.free_memory()
        if moves:
            epoch.advance()  # the itineraries for other sizes still name the old routes


def _failure(leg: Leg) -> str | None:
    return leg.route.rejection or leg.slot.failure
