"""What every route needs: the model, the limits, and the worker that runs its jobs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, TypeVar

from aiohttp import web

from torch_modcache.batching.calls import CallQueue
from torch_modcache.batching.generations import Generation, GenerationQueue
from torch_modcache.batching.jobs import DONE, Job, JobQueue
from torch_modcache.batching.joining import Call
from torch_modcache.errors import InputMismatchError, NoDeviceError
from torch_modcache.generation.generator import Request
from torch_modcache.packing.reader import Contents
from torch_modcache.serving.limits import Limits, PastALimit
from torch_modcache.serving.metrics import Metrics
from torch_modcache.serving.protocol import BadMessage
from torch_modcache.serving.worker import Result, Worker

T = TypeVar("T")
SECONDS_OF_A_STALL = 10  # in one call of the model
_QUICK_SIZE = 4096  # work on so many characters or numbers takes less time than handing it to a thread


class Service:
    _worker: Worker

    def __init__(self, model: Contents, name: str, limits: Limits, require_permission: Callable[[], None]) -> None:
        self.model, self.name, self.limits, self.require_permission = model, name, limits, require_permission
        self.metrics = metrics = Metrics()
        journal = model.session.journal
        metrics.add_counter("compiled_calls", "Calls of the model that ran compiled.", lambda: journal.compiled_calls)
        metrics.add_counter("eager_calls", "Calls of the model that ran from its graphs.", lambda: journal.eager_calls)
        self._queues: dict[type, JobQueue] = {Call: CallQueue(model.entries)}
        if model.generator:
            queue = GenerationQueue(model.generator, model.weight_bytes, limits.cache_bytes, limits.chat_bytes)
            self._queues[Generation], self._most_cached_tokens = queue, queue.most_tokens
            metrics.add_gauge("chat_memory_bytes", "The caches kept for further turns.", lambda: queue.chats.size)
            metrics.add_counter("recalled_tokens", "Prompt tokens that were not read again.", lambda: queue.recalled)

    def start(self) -> Worker:
        """In the server's event loop."""
        self._worker = Worker(self._queues, self.metrics.note_batch)
        return self._worker

    def require_ready(self) -> None:
        self.require_permission()
        if not any(plan.router.has_devices() for plan in self.model.plans):
            raise NoDeviceError
        if (seconds := self._worker.seconds_in_this_step) > SECONDS_OF_A_STALL:
            raise web.HTTPServiceUnavailable(text=f"one call has kept the model busy for {seconds:.0f} s")

    @contextlib.contextmanager
    def running(self, jobs: Sequence[Job]) -> Iterator[AsyncIterator[Result]]:
        """As `Worker.running`, for as long as the licence lasts."""

        async def permitted(results: AsyncIterator[Result]) -> AsyncIterator[Result]:
            async for result in results:
                self.require_permission()
                yield result

        with self._worker.running(jobs) as results:
            yield permitted(results)

    async def results_of(self, calls: Sequence[Call]) -> list[Any]:
        with self._worker.running(calls) as results:
            found = {result.job: result.value async for result in results if result.value is not DONE}
        return [found[position] for position in range(len(calls))]

    def most_new_tokens(self, rows: int, prompt: int) -> int:
        """For a call that sets no length."""
        return max(min(self.limits.new_tokens, self._most_cached_tokens // rows - prompt), 1)

    def checked_request(self, make: Callable[[], Request], settings: dict[str, Any]) -> Request:
        """`make` applies the caller's `settings`."""
        if (seed := settings.get("seed")) is not None and not (type(seed) is int and -(2**63) <= seed < 2**64):
            raise BadMessage("seed must be a whole number of 64 bits")
        try:
            request = make()
        except (ValueError, TypeError) as error:  # nothing has run yet, so it tells only of the settings
            raise (error if isinstance(error, InputMismatchError) else BadMessage(str(error))) from None
        rows, lengths = len(request.given), request.lengths
        if all(settings.get(name) is None for name in ("max_new_tokens", "max_length")):
            most = min(lengths.most, lengths.prompt + self.most_new_tokens(rows, lengths.prompt))
            request = request._replace(lengths=(lengths := lengths._replace(most=most)))
        if (new := lengths.most - lengths.prompt) > self.limits.new_tokens:
            raise PastALimit(f"the call asks for {new} new tokens", self.limits.new_tokens, "--max-new-tokens")
        if (cached := rows * lengths.most) > self._most_cached_tokens:
            raise PastALimit(f"the cache may grow to {cached} tokens", self._most_cached_tokens, "--max-cache-size")
        return request


async def off_the_loop(size: int, function: Callable[..., T], *args: Any) -> T:
    """Unless the `size` of the work is small."""
    return function(*args) if size <= _QUICK_SIZE else await asyncio.to_thread(function, *args)
