"""Generations that join and leave a running batch at each token."""

import logging
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torch_modcache.batching.abilities import obstacles_of
from torch_modcache.batching.chat_memory import ChatMemory
from torch_modcache.batching.decoding import Batch, Reading, Row
from torch_modcache.batching.jobs import DONE, Job
from torch_modcache.batching.row_caches import CacheLayout
from torch_modcache.errors import InputMismatchError
from torch_modcache.generation.generator import Continuation, Generator, Request

logger = logging.getLogger("torch_modcache.server")
TOKENS_IN_A_PIECE = 256  # of prompts, between two tokens of the running rows
_MOST_ROWS, _MOST_WASTED_STEPS = 32, 16  # of a batch


class Generation(Job):
    """It reports a list for each step, with the next token of each row."""

    def __init__(self, request: Request, owner: str = "", callers_tokens: int | None = None) -> None:
        """Only generations of one `owner` go on from each other's caches. See `ChatMemory` for `callers_tokens`."""
        self.request, self.owner = request, owner
        self.callers_tokens = request.lengths.prompt if callers_tokens is None else callers_tokens

    @property
    def most_tokens(self) -> int:
        return len(self.request.given) * self.request.lengths.most


class _Running(NamedTuple):
    continuation: Continuation
    rows: list[Row]

    @property
    def live_rows(self) -> list[Row]:
        return [row for row, has_ended in zip(self.rows, self.continuation.have_ended, strict=True) if not has_ended]


class GenerationQueue:
    def __init__(self, generator: Generator, weight_bytes: int, cache_bytes: int, chat_bytes: int) -> None:
        """`cache_bytes` is the budget for the caches of running generations, and `chat_bytes` for finished ones."""
        self._generator, self._layout = generator, CacheLayout(generator.steps)
        self._obstacles = obstacles_of(generator, self._layout)
        for ability, obstacle in zip(("read in pieces", "batched"), self._obstacles, strict=True):
            if obstacle:
                logger.info("generations will not be %s, because %s", ability, obstacle)
        token_bytes = max(self._layout.bytes_for_a_token, 1)
        self.most_tokens = cache_bytes // token_bytes
        # A batch of its own reads all the weights again, and padding reads as much as a cache of that length.
        self._most_padding = min(max(weight_bytes // token_bytes, TOKENS_IN_A_PIECE), self.most_tokens)
        self.chats = ChatMemory(self._layout, 0 if self._obstacles.to_pieces else chat_bytes)
        self.recalled = 0  # tokens that have not been read again
        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, _Running] = {}
        self._on_their_own: dict[Generation, Iterator[torch.Tensor]] = {}
        self._readings: dict[Row, Reading] = {}
        self._batches: list[Batch] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running or self._on_their_own or self._batches)

    def add(self, job: Generation) -> None:
        self._waiting.append(job)

    def fail(self, error: Exception) -> None:
        for job in (*self._waiting, *self._running, *self._on_their_own):
            job.report(error)
        for held in (self._waiting, self._running, self._on_their_own, self._readings, self._batches):
            held.clear()

    def round(self) -> Iterator[int]:
        for job in [job for job in (*self._running, *self._on_their_own) if job.is_cancelled]:
            self._end(job, DONE)
        self._admit()
        yield from self._read_prompts()
        self._regroup()
        for batch in list(self._batches):
            self._step(batch)
            yield len(batch.rows)
        for job, tokens in list(self._on_their_own.items()):
            self._step_alone(job, tokens)
            yield len(job.request.given)

    def _admit(self) -> None:
        """In the order of arrival, while all that they may come to hold fits the budget."""
        while self._waiting:
            job, reserved = self._waiting[0], sum(job.most_tokens for job in (*self._running, *self._on_their_own))
            if reserved and reserved + job.most_tokens > self.most_tokens and not job.is_cancelled:
                return
            try:
                if not job.is_cancelled:
                    self._start(job)
            except Exception as error:
                job.report(error)
            self._waiting.popleft()

    def _start(self, job: Generation) -> None:
        request = job.request
        if not (prompts := self._prompts_of(request)):
            self._on_their_own[job] = self._generator.tokens(request)
            return
        running = _Running(Continuation(request, request.given, request.mask), list(map(Row, prompts)))
        for row in running.rows:
            if recalled := self.chats.recall(job.owner, row.tokens):
                row.cache, row.read = recalled
                self.recalled += row.read
            self._readings[row] = Reading(self._generator, row)
        self._running[job] = running

    def _prompts_of(self, request: Request) -> list[list[int]] | None:
        """Without their padding. None: the call needs the generator's own loop."""
        given, mask, obstacles = request.given, request.mask, self._obstacles
        if all(obstacles) or given.ndim != 2 or given.dtype != torch.long or request.lengths.most <= given.shape[1]:
            return None
        if len(given) == 1 and mask.all():
            return given.tolist()
        lengths = mask.sum(1)
        is_padded_on_the_left = mask.equal((torch.arange(given.shape[1], 0, -1).to(mask) <= lengths[:, None]).long())
        if obstacles.to_batches or not (is_padded_on_the_left and lengths.all()):
            return None
        return [row[-length:] for row, length in zip(given.tolist(), lengths.tolist(), strict=True)]

    def _read_prompts(self) -> Iterator[int]:
        """A piece of each in turn, so that a short prompt does not wait for a long one."""
        budget = TOKENS_IN_A_PIECE
        while self._readings and budget > 0:
            row = next(iter(self._readings))
            job = next(job for job, running in self._running.items() if row in running.rows)
            reading, count = self._readings.pop(row), row.unread
            count = count if self._obstacles.to_pieces else min(count, TOKENS_IN_A_PIECE)
            budget -= count
            try:
                self._read(row, reading, count)
            except Exception as error:
                self._end(job, error)
            else:
                self._choose_for(job)
            yield 1

    def _read(self, row: Row, reading: Reading, count: int) -> None:
        try:
            reading.read(count)
        except InputMismatchError:  # a sliding window can have lengths that only a whole prompt's plan takes
            row.cache, row.read = {}, 0
            Reading(self._generator, row).read(row.unread)
        if row.unread:
            self._readings[row] = reading

    def _regroup(self) -> None:
        begun = (running for running in self._running.values() if running.continuation.has_begun)
        ready = [row for running in begun for row in running.live_rows if row.logits is None]
        if self._may_stay_as_they_are(set(ready)):
            return
        groups = self._groups_of(ready)
        for batch in [batch for batch in self._batches if set(batch.rows) not in map(set, groups)]:
            self._take_apart(batch)
        kept = [set(batch.rows) for batch in self._batches]
        self._batches += [Batch(self._generator, self._layout, rows) for rows in groups if set(rows) not in kept]

    def _may_stay_as_they_are(self, ready: set[Row]) -> bool:
        """A new batch copies every cache. So rows that have ended stay a little, in case another is about to join."""
        batched = {row for batch in self._batches for row in batch.rows}
        is_worn = any(ready.isdisjoint(one.rows) or one.wasted_steps > _MOST_WASTED_STEPS for one in self._batches)
        return ready == batched & self._live_rows() and not is_worn

    def _live_rows(self) -> set[Row]:
        return {row for running in self._running.values() for row in running.live_rows}

    def _groups_of(self, rows: list[Row]) -> list[list[Row]]:
        groups = [[row] for row in rows if row.stays_alone or self._obstacles.to_batches]
        group: list[Row] = []
        for row in sorted((row for row in rows if [row] not in groups), key=lambda row: -row.read):
            padding = sum(group[0].read - one.read for one in (*group, row)) if group else 0
            if not group or padding > self._most_padding or len(group) == _MOST_ROWS:
                groups.append(group := [])
            group.append(row)
        return groups

    def _take_apart(self, batch: Batch) -> None:
        for row in self._live_rows().intersection(batch.rows):
            row.cache = batch.cache_of(row)
        self._batches.remove(batch)

    def _step(self, batch: Batch) -> None:
        live = self._live_rows().intersection(batch.rows)
        jobs = [job for job, running in self._running.items() if not live.isdisjoint(running.rows)]
        try:
            batch.step(live)
        except Exception as error:
            self._take_apart(batch)
            for row in batch.rows:  # which shows whose fault it is
                row.stays_alone = True
            for job in jobs if len(batch.rows) == 1 else ():
                self._end(job, error)
            return
        for job in jobs:
            self._choose_for(job)

    def _choose_for(self, job: Generation) -> None:
        """Once all its rows have their logits, since one draw serves them all."""
        running = self._running[job]
        logits = [row.logits for row in running.live_rows if row.logits is not None]
        if len(logits) < len(running.live_rows):
            return
        filled = [logits[0] if row.logits is None else row.logits for row in running.rows]  # ended rows get a filler
        try:
            tokens = running.continuation.extend(torch.stack(filled), may_draw_otherwise=True).tolist()
        except Exception as error:
            self._end(job, error)
            return
        for row, token in zip(running.rows, tokens, strict=True):
            row.tokens.append(token)
            row.logits = None
        job.report(tokens)
        if running.continuation.is_over:
            self._end(job, DONE)

    def _step_alone(self, job: Generation, tokens: Iterator[torch.Tensor]) -> None:
        try:
            job.report(next(tokens).tolist())
        except StopIteration:
            self._end(job, DONE)
        except Exception as error:
            self._end(job, error)

    def _end(self, job: Generation, outcome: object) -> None:
        job.report(outcome)
        self._on_their_own.pop(job, None)
        rows = running.rows if (running := self._running.pop(job, None)) else []
        are_read = [self._readings.pop(row, None) is None for row in rows]
        if outcome is DONE and are_read == [True]:
            (row,) = rows
            cache = next((batch.cache_of(row) for batch in self._batches if row in batch.rows), row.cache)
            self.chats.keep(job.owner, row.tokens[: row.read], job.callers_tokens, job.request.lengths.prompt, cache)
