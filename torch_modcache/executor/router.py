"""Decides which route each subgraph of a plan takes now."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torch_modcache.cache.encrypted import EncryptedCodeCache
from torch_modcache.compiler.finder import CodeFinder
from torch_modcache.compiler.subgraph_code import SubgraphCode
from torch_modcache.compiler.targets import named_backends_that_embed_weights
from torch_modcache.devices import find_device
from torch_modcache.devices.health import Health, epoch
from torch_modcache.errors import NoDeviceError
from torch_modcache.executor.chains import chains_of
from torch_modcache.executor.prepared import JointWatch
from torch_modcache.executor.route import Route
from torch_modcache.executor.runnable import Runnable, Runner
from torch_modcache.executor.schedule import NO_EPOCH, BuildFailure, ReadySubgraph, Schedule
from torch_modcache.executor.stretches import Member, Stretch, stretches_of
from torch_modcache.plan.expressions import Expression, renamed
from torch_modcache.plan.plan import Plan, hold
from torch_modcache.process.concurrency import new_lock
from torch_modcache.process.interrupts import imports_uninterrupted
from torch_modcache.reporting.journal import EventKind


class _Offer(NamedTuple):
    route: Route
    code: SubgraphCode
    runnable: Runnable

    def ready(self) -> ReadySubgraph:
        route, code, runnable = self
        function = route.device.wrap(runnable.function or route.eager_kernels(code))
        runner, is_compiled = runnable.runner, runnable.function is not None
        return ReadySubgraph(function, route.device.health, route, code, runner, is_compiled, runnable.is_compared)


class _Move(NamedTuple):
    old: Route
    new: Route
    cause: str


class _Standing(NamedTuple):
    """A schedule that other sizes can use too, if they meet what its code assumes."""

    schedule: Schedule
    conditions: list[Expression]

    @classmethod
    def of(cls, schedule: Schedule) -> "_Standing | None":
        subgraphs = schedule.subgraphs
        is_final = schedule.epoch != NO_EPOCH and not schedule.failures and schedule.is_compared
        has_engines = any(one.code.key and one.code.key.backend.embeds_weights for one in subgraphs)
        if not is_final or has_engines or any(one.route.obstacle() for one in subgraphs):
            return None
        distinct = dict.fromkeys((one.code, tuple(one.route.subgraph.symbols)) for one in subgraphs)
        conditions = [
            renamed(condition, {f"s{number}": name for number, name in enumerate(symbols)})
            for code, symbols in distinct
            for condition in code.conditions
        ]
        return cls(schedule, conditions)

    def serves(self, sizes: Mapping[str, int]) -> bool:
        return self.schedule.epoch == epoch.value and hold(self.conditions, sizes)


@dataclass
class _Settling:
    """One pass over the plan's subgraphs."""

    sizes: Mapping[str, int]
    state: Sequence[torch.Tensor]
    may_compile: bool
    awaited: list[Future[Any]] = field(default_factory=list)
    moves: list[_Move] = field(default_factory=list)


class Router:
    def __init__(self, plan: Plan, finder: CodeFinder, engine_cache: EncryptedCodeCache | None = None) -> None:
        self.plan, self.finder, self.engine_cache = plan, finder, engine_cache
        self.has_started = False  # whether its first builds are over
        self.awaits_measurement = False  # whether no call has shown yet what its lowered precision costs
        options = finder.sources.options
        # A copy of the weights is a kind of freezing, so it is kept only where the user has asked for the device.
        keeps_weights = options.freeze or options.devices is not None or bool(options.placement)
        self.holds_weights = not plan.training and (keeps_weights or bool(named_backends_that_embed_weights(options)))
        self.owner: int | None = None  # the id of the module whose weights those are
        self.routes = [
            [Route(plan, subgraph, find_device(name), keeps_weights, engine_cache) for name in subgraph.devices]
            for subgraph in plan.subgraphs
        ]
        self.latest_sized: tuple[Mapping[str, int], Any] = {}, None  # the last sized plan's sizes and subgraphs
        self.joint_watch: JointWatch | None = None
        self._standing: _Standing | None = None
        self._stretches: dict[int, Stretch] = {}
        self._current = [routes[0] for routes in self.routes]
        self._homes = [find_device(name) for name in dict.fromkeys(subgraph.home for subgraph in plan.subgraphs)]
        self._journal, self._lock = finder.sources.journal, new_lock()

    @imports_uninterrupted()
    def settle(self, sizes: Mapping[str, int], state: Sequence[torch.Tensor], mid_call: bool = False) -> Schedule:
        """Asks for whatever is missing, and waits for none of it.

        A call that is recovering from a fault starts no compiler, which would take the CPU from it.
        """
        schedule = self._settle(sizes, state, mid_call)
        self._standing = _Standing.of(schedule)
        return schedule

    def standing_schedule(self, sizes: Mapping[str, int]) -> Schedule | None:
        """That of other sizes, if it serves these too."""
        return standing.schedule if (standing := self._standing) and standing.serves(sizes) else None

    def _settle(self, sizes: Mapping[str, int], state: Sequence[torch.Tensor], mid_call: bool) -> Schedule:
        with self._lock:
            seen_epoch = epoch.value
            for health in self._healths():
                health.keep_watching()
            self._require_homes()
            settling = _Settling(sizes, state, may_compile=not mid_call)
            subgraphs = [self._choose(position, settling) for position in range(len(self.routes))]
            self._finish_moves(settling.moves)
            self._watch_jointly(subgraphs)
            failures = [BuildFailure(one.route.subgraph.name, why) for one in subgraphs if (why := one.failure)]
            # The plain model beats eager kernels run one by one, but it knows no device except its own.
            has_code = not failures or any(one.is_compiled or one.route.is_away for one in subgraphs)
            self.has_started |= not settling.awaited or not all(home.health.available for home in self._homes)
            moves_tensors = any(one.route.is_away for one in subgraphs)
            members = [] if moves_tensors else [Member(one.route, one.function) for one in subgraphs]
            self._stretches = stretches_of(self.plan, members, self._stretches)
            return Schedule(
                subgraphs,
                epoch=NO_EPOCH if settling.awaited or mid_call else seen_epoch,
                awaited=list(dict.fromkeys(settling.awaited)),
                moves_tensors=moves_tensors,
                failures=failures,
                is_useful=self.has_started and has_code,
                stretches=self._stretches,
                chains=chains_of(self.plan, [one.route for one in members], [one.function for one in members]),
            )

    def _watch_jointly(self, subgraphs: list[ReadySubgraph]) -> None:
        values = {
            value for one in subgraphs if one.runner is Runner.CODE for value in one.route.frozen_values(one.code)
        }
        positions = sorted(value - len(self.plan.inputs) for value in values)
        if not (self.joint_watch and self.joint_watch.positions == positions):
            self.joint_watch = JointWatch(positions) if positions else None

    def is_displaced(self) -> bool:
        """Whether some subgraph is off, or about to leave, the best device that this machine has for it."""
        present = ([route for route in routes if not route.device.health.absence] for routes in self.routes)
        return any(routes and routes[0].obstacle() for routes in present)

    def has_devices(self) -> bool:
        """Whether each subgraph has somewhere to run now."""
        has_lost_a_home = any(home.health.fault and home.torch_device != "cpu" for home in self._homes)
        return not has_lost_a_home and all(any(not route.obstacle() for route in routes) for routes in self.routes)

    def recheck(self) -> None:
        """Probes whatever has failed, without waiting for its turn."""
        for health in self._healths():
            health.recheck()

    def _healths(self) -> Iterator[Health]:
        routes = [route for routes in self.routes for route in routes]
        yield from dict.fromkeys(device.health for device in (*self._homes, *(route.device for route in routes)))
        yield from (route.own_health for route in routes)

    def _require_homes(self) -> None:
        for home in self._homes:
            if home.health.fault and home.torch_device != "cpu":
                raise NoDeviceError(
                    f"{home.name} held the only copy of the weights or inputs, and that state was lost: "
                    f"{home.health.fault}. To survive this, keep the model on the CPU and pass "
                    f"devices=[{home.name!r}, 'cpu']"
                )

    def _choose(self, position: int, settling: _Settling) -> ReadySubgraph:
        current = self._current[position]
        offer = self._best_offer(self.routes[position], current, settling)
        if (route := offer.route) is not current:
            cause = current.obstacle() or current.rejection or f"{route.device.name} is back"
            settling.moves.append(_Move(current, route, cause))
            self._current[position] = route
        return offer.ready()

    @imports_uninterrupted()
    def stand_in_for(
        self, declined: ReadySubgraph, cause: str, sizes: Mapping[str, int], state: Sequence[torch.Tensor]
    ) -> ReadySubgraph:
        """For one call, in which no subgraph moves. With no further device, it has the eager kernels at home."""
        old = declined.route
        routes = next(routes for routes in self.routes if old in routes)
        later, offer = routes[routes.index(old) + 1 :], _Offer(old, declined.code, Runnable(Runner.EAGER_KERNELS))
        with self._lock, contextlib.suppress(NoDeviceError):
            offer = self._best_offer(later, later[0], _Settling(sizes, state, may_compile=True)) if later else offer
        taker = old.subgraph.home if offer.route is old else offer.route.device.name
        self._journal.note(EventKind.MOVE, f"{old.device.name} left a call to {taker}: {cause}", old.subgraph.name)
        return offer.ready()

    def _best_offer(self, routes: list[Route], current: Route, settling: _Settling) -> _Offer:
        last_resort = None
        for route in routes:
            if route.obstacle():
                continue
            code = self.finder.find(self.plan, route.subgraph, route.device, settling.sizes, settling.may_compile)
            offer = _Offer(route, code, route.runnable(code, settling.sizes, settling.state))
            if route.obstacle():
                continue
            if not route.can_compute:
                last_resort = last_resort or offer
                continue
            if not (awaited := offer.runnable.awaited):
                return offer
            settling.awaited.append(awaited)
            # A subgraph goes back to a better device only when it will run compiled there.
            if routes.index(route) >= routes.index(current) or current.obstacle():
                return offer
            last_resort = offer
        if last_resort:
            return last_resort
        causes = "; ".join(f"{route.device.name}: {route.obstacle() or 'just failed'}" for route in routes)
        raise NoDeviceError(f"no device is left for {current.subgraph.name} ({causes})")

    def _finish_moves(self, moves: list[_Move]) -> None:
        together = defaultdict(list)
        for old, new, cause in moves:
            old.release()
            together[old.device, new.device, cause].append(old.subgraph.name)
        for (old_device, new_device, cause), names in together.items():
            self._journal.moved(names, old_device.name, new_device.name, cause)
            if not old_device.health.fault and not old_device.health.absence:  # a hung device would not answer
                with contextlib.suppress(RuntimeError):
                    old_device.free_memory()
        if moves:
            epoch.advance()  # the schedules for other sizes still name the old routes
