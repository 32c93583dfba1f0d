"""Builds that need no compiler are made in a forked copy of the process, as traces are, so that no call waits."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.backends import BaseBackend
from torch_modcache.cache.disk import Entry
from torch_modcache.checking.samples import bytes_needed
from torch_modcache.compiler.job import Built, Job
from torch_modcache.compiler.request import CodeRequest
from torch_modcache.compiler.sources import CodeSources, Origin
from torch_modcache.compiler.subgraph_code import SubgraphCode
from torch_modcache.errors import CompileError, summarize
from torch_modcache.executor.route import Route
from torch_modcache.executor.router import Router
from torch_modcache.planning import tracing_process
from torch_modcache.process.concurrency import Task
from torch_modcache.process.garbage import keep_free_memory

# Of a graph's inputs and results. From here on its trial needs blocks that only the main thread's heap can reuse.
_LARGE_BYTES = 2**24

# By the name of the code: its entry, or why it could not be built.
Outcomes = dict[str, Entry | str]


class Requested(NamedTuple):
    route: Route
    code: SubgraphCode


def build_all(router: Router) -> Outcomes:
    """For a copy that has just traced the plan. It asks no cache, whose troubles only the program can report."""
    requests = (router.finder.request_for(router.plan, route.subgraph, route.device) for route in _best_routes(router))
    return _build(router.finder.sources, list(requests))


def take_in(router: Router, outcomes: Outcomes) -> list[Requested]:
    """Asks for all of the plan's code. What the copy has built is loaded and stored."""
    tasks: dict[str, Task[Built]] = {name: Task() for name in outcomes}
    _settle(tasks, outcomes)
    with router.finder.sources.built_elsewhere(tasks):
        return _request_all(router)


def missing(router: Router) -> list[CodeRequest]:
    """What a copy could build of the code that no cache has."""
    codes = dict.fromkeys(code for _, code in _request_all(router, may_compile=False))
    unasked = (code.request for code in codes if code.origin is Origin.PENDING and not (code.awaited or code.faults))
    return [request for request in unasked if router.finder.sources.key_without_compiler(request)]


def start(router: Router, requests: list[CodeRequest]) -> None:
    """For a plan that was cached. Raises OSError if it cannot fork."""
    sources = router.finder.sources
    keys = filter(None, map(sources.key_without_compiler, requests))
    tasks: dict[str, Task[Built]] = {key.name: Task() for key in keys}
    copy = tracing_process.start(partial(_build, sources, requests), partial(_store, sources))
    copy.add_done_callback(lambda _: _settle(tasks, {} if copy.exception() else copy.result()))
    with sources.built_elsewhere(tasks):
        _request_all(router)


def _best_routes(router: Router) -> Iterator[Route]:
    for routes in router.routes:
        if route := next((route for route in routes if not route.obstacle()), None):
            yield route


def _request_all(router: Router, may_compile: bool = True) -> list[Requested]:
    plan, find = router.plan, router.finder.find
    return [
        Requested(route, find(plan, route.subgraph, route.device, plan.examples, may_compile))
        for route in _best_routes(router)
    ]


def _build(sources: CodeSources, requests: Iterable[CodeRequest]) -> Outcomes:
    outcomes: Outcomes = {}
    keep_free_memory()
    has_modes = internals.function_mode_count() or internals.dispatch_mode_count()
    with ThreadPoolExecutor(1) as thread:  # which is free of the call's modes, and has OpenMP threads of its own
        for request in requests:
            if (key := sources.key_without_compiler(request)) and key.name not in outcomes:
                job = sources.job_for(request, key)
                run = partial(_run_plainly, job, key.backend)
                stays_here = not has_modes and bytes_needed(job.graph, job.examples) > _LARGE_BYTES
                try:
                    outcomes[key.name] = run() if stays_here else thread.submit(run).result()
                except Exception as error:
                    outcomes[key.name] = summarize(error)
    return outcomes


def _run_plainly(job: Job, backend: BaseBackend) -> Entry:
    with torch.inference_mode(False), torch.no_grad(), internals.DisableAutocast():
        return job.run(backend, None).entry


def _store(sources: CodeSources, outcomes: Outcomes) -> None:
    for name, outcome in outcomes.items():
        if isinstance(outcome, Entry):
            sources.store_if_absent(name, outcome)


def _settle(tasks: Mapping[str, Task[Built]], outcomes: Outcomes) -> None:
    for name, task in tasks.items():
        if (outcome := outcomes.get(name)) is None:  # so it is asked for again, and built in this process
            task.cancel()
            task.set_running_or_notify_cancel()
        elif isinstance(outcome, Entry):
            task.set_result(Built(outcome, True))
        else:
            task.set_exception(CompileError(outcome))
