"""Runs the plan that has been found for a call. Wrapped and packed models both come here."""

import contextlib
from collections.abc import Sequence

import torch

from torch_modcache import internals
from torch_modcache.devices.health import epoch
from torch_modcache.errors import NoDeviceError
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.executor.run import Run
from torch_modcache.executor.schedule import Schedule
from torch_modcache.planning.functions import is_training
from torch_modcache.session.session import Session
from torch_modcache.session.uses import Use


class PlanRunner:
    """It takes two steps, because between them a wrapped model may still give the call to the plain one."""

    def __init__(self, session: Session, label: str = "", model: torch.nn.Module | None = None) -> None:
        """`label` is for the report. A packed model has no `model`."""
        self._session, self._label, self._model = session, label, model

    def schedule(self, use: Use, state: Sequence[torch.Tensor]) -> Schedule:
        """Notes the use, and says which code and device each subgraph has now."""
        session, sized = self._session, use.sized
        session.uses.mark(self._label, use)
        schedule, rivals = sized.schedule, session.rivals
        rivals.calls_until_review -= 1
        if rivals.calls_until_review <= 0:
            rivals.review(schedule)
        if schedule.epoch != epoch.value:
            trains = bool(sized.plan.training) and self._model is not None and is_training(self._model)
            return session.prepare(use, state, trains)
        if schedule.failures:
            session.announce_failures(schedule)
        return schedule

    def compute(
        self,
        use: Use,
        schedule: Schedule,
        inputs: list[torch.Tensor],
        state: list[torch.Tensor],
        caches: GrowingCaches | None,
        under_autocast: bool = False,
    ) -> Run:
        """`SizedPlan.finish` must follow, with the same `caches`. Raises InputRefused if no route takes the input."""
        if under_autocast:  # its casts are in the graph already
            with internals.DisableAutocast():
                run = use.sized.compute(schedule, inputs, state, True, caches)
        else:
            run = use.sized.compute(schedule, inputs, state, True, caches)
        if run.failures:  # so ask for the code of the new routes
            with contextlib.suppress(NoDeviceError):  # this call has its answer
                self._session.prepare(use, state)
        return run
