"""Measures what a lowered precision costs on real calls, ever more rarely, and chooses again when the data changes."""

import enum
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.checking.choice import Choice, Precisions
from torch_modcache.checking.distance import UNMEASURED, Distance, Example, results_to_measure
from torch_modcache.checking.simulation import Simulation
from torch_modcache.checking.widening import cost_of, widened, widest_of
from torch_modcache.executor.router import Router
from torch_modcache.executor.schedule import Schedule
from torch_modcache.executor.sized_plan import SizedPlan
from torch_modcache.executor.staleness import Watch
from torch_modcache.guards.call import Call
from torch_modcache.precision.choosing import MARGIN, exactly, example_of, largest_byte
from torch_modcache.process.concurrency import new_lock
from torch_modcache.process.garbage import return_free_memory

_FIRST_GAP, _GAP_GROWTH, _LONGEST_GAP = 8, 3, 2048  # in calls
_CALLS_AFTER_AN_EXCESS = 4  # that are all measured
_MEASUREMENTS_REMEMBERED = 8  # a second excess among these is no accident
_MARGIN_TO_NARROW = 0.8  # below the other, so that data near the limit does not send the choice to and fro
_EASIER_DATA = 0.7  # the share of its former error that the narrowest choice must be down to
_MOST_PLAIN_CALLS = 32  # between two measurements
_MOST_INPUTS_SCANNED = 4
_SCANNED = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8}

# For each input, the power of two that its largest value reaches.
Magnitudes = tuple[int | None, ...]


class Verdict(enum.Enum):
    FITS = enum.auto()
    TOO_INEXACT = enum.auto()  # the plain model must answer this call
    CHOSEN_AGAIN = enum.auto()  # the plan has been replaced


class PrecisionMonitor:
    """That of one binding."""

    def __init__(self, choice: Choice, distance: Distance, keep: Callable[[Choice], None] | None) -> None:
        """`keep` stores a new choice. Without it the choice is fixed, since the cache is the only source of code."""
        self.choice, self.distance, self._keep = choice, distance, keep
        self._lock = new_lock()
        self._lowered_weights = [n for n, path in enumerate(choice.exact_plan.weights) if path in choice.site_of]
        self._watch: Watch | None = None
        self._joint_watch: Watch | None = None  # the plan's, when that was last tested
        self._has_seen_varied_inputs = False
        self._trials_needed = 2  # it grows, for data that keeps coming back
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._is_proven = False  # whether it has fitted a call outside a warm-up
        self._gap, self._calls_to_next = _FIRST_GAP, 0
        self._suspect_calls = self._excesses_in_a_row = self._plain_calls = 0
        self._excesses = deque[bool](maxlen=_MEASUREMENTS_REMEMBERED)
        self._fitting: set[tuple[int, int | None]] = set()  # positions of inputs, with a magnitude that has fitted
        self._error_to_beat = self.choice.error_at_narrowest
        self._narrower: list[Precisions] = []  # what the latest trials in a row have found

    def doubt(self) -> str | None:
        """Why the error may be far larger on real inputs."""
        if math.isnan(self.distance.error):
            return "its precision was chosen by an earlier process, and has not been measured in this one"
        return None if self._has_seen_varied_inputs else "its precision has been measured only on constant inputs"

    def note_inputs(self, call: Call) -> None:
        """Of a call that has been measured."""
        tensors = [one for one in call.parts.tensors if one.numel()][:_MOST_INPUTS_SCANNED]
        is_varied = (_is_one_value_for_a_row(one) or one.ne(one.flatten()[0]).any() for one in tensors)
        self._has_seen_varied_inputs = self._has_seen_varied_inputs or not tensors or any(is_varied)

    def review(
        self, sized: SizedPlan, schedule: Schedule, call: Call, state: list[torch.Tensor], is_warming_up: bool
    ) -> Verdict:
        """Before each compiled call."""
        is_generating = call.modes.generating
        magnitudes = () if is_generating else _magnitudes(call)
        # Each token tests its frozen weights anyway, so a change within `generate` shows here one token later.
        joint = sized.router.joint_watch.latest if sized.router.joint_watch else None
        if not (call.is_repeat and joint and joint is self._joint_watch):
            self._joint_watch, weights = joint, [state[position] for position in self._lowered_weights]
            if not (self._watch and self._watch.holds_for(weights)):
                with self._lock:
                    self._watch = Watch(weights)
                    self._start_afresh()
        if self._plain_calls > 0 and not is_warming_up:
            self._plain_calls -= 1
            return Verdict.TOO_INEXACT
        if is_warming_up and is_generating:
            if sized.router.awaits_measurement and not schedule.is_compared:
                schedule = _after_a_first_run(sized, schedule, call, state)
            # Until the code can be measured, one simulation that fits is enough.
            has_news = schedule.is_compared or not self.distance.error <= self.choice.allowed_error
            is_due, is_scheduled = sized.router.awaits_measurement and has_news, False
        elif is_warming_up:
            is_due, is_scheduled = True, False
        else:
            self._calls_to_next -= 1
            is_scheduled = self._calls_to_next < 0
            is_in_doubt = self._suspect_calls > 0 or sized.router.awaits_measurement
            is_due = is_scheduled or is_in_doubt or not self._fitting.issuperset(enumerate(magnitudes))
        if not is_due:
            return Verdict.FITS
        verdict = self._measure(sized, schedule, call, state, magnitudes, is_scheduled, is_warming_up)
        return_free_memory()  # a measurement widens every weight
        return verdict

    def _measure(
        self,
        sized: SizedPlan,
        schedule: Schedule,
        call: Call,
        state: list[torch.Tensor],
        magnitudes: Magnitudes,
        is_scheduled: bool,
        is_warming_up: bool,
    ) -> Verdict:
        choice = self.choice
        with self._lock:
            if self.choice is not choice:
                return Verdict.CHOSEN_AGAIN
            example = example_of(choice, call.tensors, state, sized.sizes)
            simulation = Simulation(choice, example, largest_byte())
            if not schedule.is_compared:  # which it may have been since the schedule was made
                schedule = sized.settle(state)
            distance = _measured(simulation, example, sized, schedule, call, state)
            # A simulation stands in only until the code itself can be measured.
            sized.router.awaits_measurement = not schedule.is_compared
            self._suspect_calls = max(self._suspect_calls - 1, 0)
            if is_scheduled:
                self._calls_to_next, self._gap = self._gap, min(self._gap * _GAP_GROWTH, _LONGEST_GAP)
            if not simulation.is_telling(distance):
                self._fitting.update(enumerate(magnitudes))
                return Verdict.FITS
            is_untried, self.distance = is_warming_up and self.distance is UNMEASURED, distance
            self.note_inputs(call)
            if distance.error > choice.allowed_error:
                # One token says little, but otherwise a choice that has fitted no real call deserves no patience.
                is_patient = not is_untried if call.modes.generating else self._is_proven and not is_warming_up
                return self._after_an_excess(simulation, is_patient)
            self._excesses.append(False)
            self._excesses_in_a_row = 0
            self._fitting.update(enumerate(magnitudes))
            may_narrow = is_scheduled and self._is_proven
            self._is_proven |= not is_warming_up
            return self._try_narrower(simulation) if may_narrow else Verdict.FITS

    def lets_pass(self, router: Router) -> bool:
        """In place of `review`, for a token with the weights of the one before. False: it needs that."""
        if self._plain_calls > 0 or self._suspect_calls > 0 or router.awaits_measurement or self._calls_to_next <= 0:
            return False
        self._calls_to_next -= 1
        return True

    def _after_an_excess(self, simulation: Simulation, is_patient: bool) -> Verdict:
        is_first = not any(self._excesses)
        self._excesses.append(True)
        self._suspect_calls, self._narrower = _CALLS_AFTER_AN_EXCESS, []
        self._excesses_in_a_row += 1
        # Where widening does not end them, their measurements must fade too.
        self._plain_calls = min(2**self._excesses_in_a_row - 2, _MOST_PLAIN_CALLS)
        if (is_patient and is_first) or not self._keep:
            return Verdict.TOO_INEXACT
        choice = self.choice
        with exactly():
            # Code rounds in a few more places than the simulation does.
            simulated = simulation.distance(choice.chosen).error
            seen_share = simulated / self.distance.error if simulated < self.distance.error else 1.0
            chosen = widened(simulation, choice.chosen, MARGIN * choice.allowed_error * seen_share)
            if chosen is None or chosen == choice.chosen:
                return Verdict.TOO_INEXACT
            return self._choose(chosen, simulation)

    def _try_narrower(self, simulation: Simulation) -> Verdict:
        choice = self.choice
        if choice.chosen == choice.narrowest or not self._keep:
            return Verdict.FITS
        # Less of a gain is not worth new code.
        most_cost = cost_of(choice, choice.chosen) / 2
        with exactly():
            # A search takes as long as a hundred calls, and on like data it finds what the last one found.
            error, limit = simulation.distance(choice.narrowest).error, _MARGIN_TO_NARROW * choice.allowed_error
            if not error <= max(limit, _EASIER_DATA * self._error_to_beat):
                self._narrower = []
                return Verdict.FITS
            found = widened(simulation, choice.narrowest, limit, most_cost)
            if found is None:
                self._narrower, self._error_to_beat = [], error
                return Verdict.FITS
            self._narrower.append(widest_of(found, self._narrower[-1]) if self._narrower else found)
            if cost_of(choice, self._narrower[-1]) > most_cost:
                self._narrower = [found]
            if len(self._narrower) < self._trials_needed:
                return Verdict.FITS
            self._trials_needed += 1
            return self._choose(self._narrower[-1], simulation)

    def _choose(self, chosen: Precisions, simulation: Simulation) -> Verdict:
        choice = simulation.choice_of(chosen)
        assert self._keep
        self._keep(choice)
        self.choice, self.distance = choice, simulation.distance(chosen)
        self._start_afresh()
        return Verdict.CHOSEN_AGAIN


def _is_one_value_for_a_row(tensor: torch.Tensor) -> bool:
    """Texts that are cut to one token all have the same one, whatever the user has passed."""
    return tensor.numel() == 1 or (tensor.shape[1:] == (1,) and not tensor.is_floating_point())


def _measured(
    simulation: Simulation,
    example: Example,
    sized: SizedPlan,
    schedule: Schedule,
    call: Call,
    state: list[torch.Tensor],
) -> Distance:
    choice = simulation.choice
    actual: list[Any] = []
    # Code that has yet to be compared with its graph would be blamed for what the precision does to such data.
    if schedule.is_compared:
        try:
            with internals.DisableAutocast():
                values = sized.compute(schedule, call.tensors, state).values
        finally:
            example.restore_random_state()
        actual = results_to_measure(sized.plan, values, choice.predicts_tokens)
    with exactly():
        return example.distance(actual, simulation.exact) if actual else simulation.distance(choice.chosen)


def _after_a_first_run(sized: SizedPlan, schedule: Schedule, call: Call, state: list[torch.Tensor]) -> Schedule:
    """That compares the code with its graphs, so a warm-up need not make the whole call again to measure it."""
    with internals.DisableAutocast():
        sized.compute(schedule, call.tensors, state)
    return sized.settle(state)


def _magnitudes(call: Call) -> Magnitudes:
    """Rounding costs most when the scale of the data is new. On an accelerator, asking would make the call wait."""
    return tuple(map(_magnitude, call.parts.tensors[:_MOST_INPUTS_SCANNED]))


def _magnitude(tensor: torch.Tensor) -> int | None:
    if not (tensor.is_cpu and tensor.dtype in _SCANNED and tensor.numel()):
        return None
    low, high = torch.aminmax(tensor)
    largest = max(-low.item(), high.item())
    return math.frexp(largest)[1] if 0 < largest < math.inf else None
