"""When a trace leaves the caller's path, and what happens once it has ended."""

from itertools import chain

import torch

from torch_modcache.backends import resolve_backend
from torch_modcache.compiler import process
from torch_modcache.compiler.sources import Origin
from torch_modcache.compiler.subgraph_code import SubgraphCode
from torch_modcache.compiler.targets import backends_for, device_order, pinned_devices
from torch_modcache.devices import find_device
from torch_modcache.executor.route import Route
from torch_modcache.executor.schedule import row_of
from torch_modcache.guards.call import Call
from torch_modcache.options import Options
from torch_modcache.planning import tracing_process
from torch_modcache.planning.functions import is_training
from torch_modcache.planning.planner import Findings
from torch_modcache.reporting.subgraph import SubgraphReport
from torch_modcache.session.session import Session


def may_trace(session: Session, model: torch.nn.Module, call: Call) -> bool:
    """Only where the call would not wait for its code anyway, and need not raise what the trace finds."""
    options = session.options
    if not (options.background and session.may_fork) or options.strict or options.check or session.is_warming_up:
        return False
    if call.modes.deterministic or (call.modes.grad and is_training(model)):
        return False
    for device in [*device_order(options), *pinned_devices(options).values()] or [find_device("cpu")]:
        backend = backends_for(options, device)[0]
        if backend.embeds_weights or not process.can_isolate(backend) or backend.unavailable(device.target):
            return False
    is_on_cpu = all(tensor.is_cpu for tensor in chain(call.tensors, model.parameters(), model.buffers()))
    return is_on_cpu and tracing_process.can_fork(call.modes.grad)


class Progress:
    """What the report shows of a trace in the background, until a call or `wait` takes its plan in."""

    def __init__(self) -> None:
        self.requested: list[tuple[Route, SubgraphCode]] | None = None  # once the trace has ended

    def rows(self, module: str) -> list[SubgraphReport]:
        if self.requested is None:
            return [
                SubgraphReport(module or "forward", "cpu", "cpu", "eager", "", Origin.PENDING.value, 0, False, None)
            ]
        return [row_of(module, route, code, code.origin, copies_weights=False) for route, code in self.requested]


def store_and_compile(session: Session, progress: Progress, findings: Findings) -> None:
    """Needs no weights, so compiling starts even if the wrapper is idle, or gone."""
    record, requested = findings.record, []
    if record:
        session.plans.keep(record)
    if record and not record.refusal:
        router = session.router_for(record["plan"], record.plan)
        for routes in router.routes:
            if route := next((route for route in routes if not route.obstacle()), None):
                code = router.finder.find(router.plan, route.subgraph, route.device, router.plan.examples)
                requested.append((route, code))
    progress.requested = requested


def start_compiler_early(options: Options, is_awaited: bool) -> None:
    inductor = resolve_backend("inductor")
    if options.backend in ("auto", "inductor") and process.can_isolate(inductor) and not inductor.unavailable("cpu"):
        process.start_early(is_awaited)
