"""Starts each job once in a process, however many wrappers want its code."""

from typing import NamedTuple

import torch

from torch_modcache.backends import BaseBackend
from torch_modcache.cache.disk import DiskStore
from torch_modcache.compiler import builder, process
from torch_modcache.compiler.job import Built, Job
from torch_modcache.process.concurrency import Task, new_lock, on_fork


class InProcessCompile(Task[Built]):
    """The call that misses waits for these. Most take milliseconds, and the rest would slow it down anyway."""


class Build(NamedTuple):
    task: Task[Built]
    is_ours: bool  # False: another wrapper asked for it first


_lock = new_lock()
_under_way: dict[str, Task[Built]] = {}
on_fork(after_in_child=_under_way.clear)


def start(backend: BaseBackend, job: Job, store: DiskStore | None) -> Build:
    with _lock:
        if (task := _under_way.get(job.name)) and not task.done():
            return Build(task, False)
        if process.can_isolate(backend):
            task = process.submit(backend, job, store)
        else:
            task = _compile_in_process(backend, job, store)
        name = job.name
        _under_way[name] = task
    task.add_done_callback(lambda _: _under_way.pop(name, None))
    return Build(task, True)


def _compile_in_process(backend: BaseBackend, job: Job, store: DiskStore | None) -> Task[Built]:
    # What torch.compile makes holds for one mode only, so it is made in the caller's.
    in_inference_mode = torch.is_inference_mode_enabled()

    def run() -> Built:
        with torch.inference_mode(in_inference_mode), torch.no_grad():
            return job.run(backend, store)

    return builder.submit(backend.name, run, InProcessCompile())
