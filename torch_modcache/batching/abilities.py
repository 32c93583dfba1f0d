"""Finds out, when a server starts, in which ways a generator gives the answers that it would give to one caller."""

import contextlib
from typing import NamedTuple

import torch

from torch_modcache.batching.agreement import agree
from torch_modcache.batching.decoding import Batch, Reading, Row
from torch_modcache.batching.row_caches import CacheLayout
from torch_modcache.errors import InputMismatchError
from torch_modcache.generation.generator import Generator
from torch_modcache.generation.steps import TOKEN

_LONG, _SHORT = [3, 9, 4, 12, 7, 5, 11, 8, 6, 10, 13], [8, 5, 14]  # in any vocabulary
_TO_WARM_UP = "its plans are missing; call warmup(fast.generate, ...) before packing"


class Obstacles(NamedTuple):
    to_pieces: str | None  # which means going on from a cache, also that of an earlier turn
    to_batches: str | None


def obstacles_of(generator: Generator, layout: CacheLayout) -> Obstacles:
    if reason := _obstacle_to_both(generator, layout):
        return Obstacles(reason, reason)
    to_pieces = to_batches = _TO_WARM_UP
    with contextlib.suppress(InputMismatchError, IndexError):
        to_pieces = "" if _pieces_agree(generator) else "a prompt gives other logits in pieces"
    with contextlib.suppress(InputMismatchError, IndexError):
        to_batches = _obstacle_in_the_graphs(generator) or (
            "" if _batches_agree(generator, layout) else "a row gives other logits after padding"
        )
    return Obstacles(to_pieces or None, to_batches or None)


def _obstacle_to_both(generator: Generator, layout: CacheLayout) -> str | None:
    plans = [step.plan.router.plan for step in generator.steps]
    if generator.config.has_encoder:
        return "the model has an encoder"
    if not layout.only_grows or any(plan.updates or plan.random for plan in plans):
        return "the model has no growing cache, or keeps other state too"
    # A trial on a few tokens would not show that rope scaling begins at some length.
    operators = {node.operator for plan in plans for graph in plan.graphs.values() for node in graph.nodes}
    restart, limit = generator.config.restart_length, generator.config.position_limit
    if (restart and restart != limit) or "aten.max.default" in operators:
        return "the model scales its positions by the length"
    return None


def _obstacle_in_the_graphs(generator: Generator) -> str | None:
    masked = (step for step in generator.steps if step.stage == TOKEN and "mask" in step.feeds)
    obstacles = (step.plan.independence.obstacle for step in masked if step.spec_of("tokens").shape[0] != 1)
    return next(filter(None, obstacles), None)


def _pieces_agree(generator: Generator) -> bool:
    return agree([_logits(_read(generator, _LONG, 5))], [_logits(_read(generator, _LONG))], _is_rounded(generator))


def _batches_agree(generator: Generator, layout: CacheLayout) -> bool:
    def after_a_step(*prompts: list[int]) -> list[torch.Tensor]:
        rows = [_read(generator, prompt) for prompt in prompts]
        for row in rows:
            row.tokens.append(row.tokens[0])
        Batch(generator, layout, rows).step(rows)
        return list(map(_logits, rows))

    # A model that is not told its positions may count the padding, and rounding must not hide that.
    is_told = all("positions" in step.feeds for step in generator.steps)
    alone = after_a_step(_LONG) + after_a_step(_SHORT)
    return agree(after_a_step(_LONG, _SHORT), alone, is_told and _is_rounded(generator))


def _read(generator: Generator, prompt: list[int], first_piece: int = 0) -> Row:
    reading = Reading(generator, row := Row(list(prompt)))
    if first_piece:
        reading.read(first_piece)
    reading.read(row.unread)
    return row


def _logits(row: Row) -> torch.Tensor:
    """Without their mean, which changes no token and would hide an error."""
    assert row.logits is not None
    logits = row.logits.double().nan_to_num(0, 0, 0)
    return logits - logits.mean()


def _is_rounded(generator: Generator) -> bool:
    return any(step.plan.is_rounded for step in generator.steps)
