"""Takes over from transformers' token loop wherever one plan serves token after token.

Their loop stays in charge, with our stopping criterion in place of its own. When it asks whether to stop, that chooses
further tokens by the same rules, and lengthens the loop's sequences, mask and positions to match. Whatever a streak
cannot compute is left to the loop's next turn.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_modcache import huggingface
from torch_modcache.dispatch.dispatcher import Dispatcher
from torch_modcache.dispatch.streak import Constancy, Streak
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.generation.caches import generating
from torch_modcache.generation.progress import FEEDS, NextArguments, Sequences, can_follow
from torch_modcache.generation.token_bans import original_of
from torch_modcache.guards.guards import same
from torch_modcache.huggingface import token_loop as theirs
from torch_modcache.native.token_rules import best_tokens
from torch_modcache.partial.diversion import serve_part
from torch_modcache.reporting.journal import Answer

# From a wrapper to what its calls go straight to, if anything.
FindDispatcher = Callable[[Any], Dispatcher | None]
_TURNS_ALWAYS_TRIED = 16


class _Thread(threading.local):
    loop: "_TokenLoop | None" = None  # the innermost


_thread = _Thread()


def methods_for(base: type, find_dispatcher: FindDispatcher) -> dict[str, Any]:
    """Those by which the wrapper of a model of this class joins in."""
    if not (hasattr(base, theirs.LOOP) and hasattr(base, theirs.UPDATE)):
        return {}

    @functools.wraps(getattr(base, theirs.LOOP))
    def choose_tokens(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        run_loop, dispatcher = functools.partial(getattr(base, theirs.LOOP), wrapper, *args), find_dispatcher(wrapper)
        caches, rules = generating.caches, dispatcher and theirs.standard_loop(dispatcher.model, kwargs, original_of)
        if not (dispatcher and caches and rules and args and args[0].is_cpu):
            return run_loop(**kwargs)
        if caches.is_the_users and not theirs.is_standard_streamer(rules.streamer):  # which could look at the cache
            return run_loop(**kwargs)
        loop = _TokenLoop(dispatcher, caches, rules, lambda: find_dispatcher(wrapper) is not None)
        outer, _thread.loop = _thread.loop, loop
        try:
            result = run_loop(**{**kwargs, theirs.CRITERIA: loop.as_criteria(), theirs.STREAMER: None})
        finally:
            _thread.loop = outer
        if rules.streamer is not None:
            rules.streamer.end()
        return result

    @functools.wraps(getattr(base, theirs.UPDATE))
    def update_arguments(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = getattr(base, theirs.UPDATE)(wrapper, *args, **kwargs)
        if loop := _thread.loop:
            loop.arguments = arguments
        return arguments

    return {theirs.LOOP: choose_tokens, theirs.UPDATE: update_arguments}


def note_call(dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (loop := _thread.loop) and loop.dispatcher is dispatcher:
        loop.latest_call = None if args else kwargs


class _Foreseen(NamedTuple):
    """What the loop's next call must be like, for a streak to be trusted with the one after it."""

    kwargs: dict[str, Any]
    constancy: Constancy


class _TokenLoop:
    def __init__(
        self, dispatcher: Dispatcher, caches: GrowingCaches, rules: theirs.Loop, is_direct: Callable[[], bool]
    ) -> None:
        self.dispatcher, self._caches, self._rules, self._is_direct = dispatcher, caches, rules, is_direct
        self.arguments: dict[str, Any] = {}  # those that their loop carries from turn to turn
        self.latest_call: dict[str, Any] | None = None
        self._foreseen: _Foreseen | None = None
        self._has_ended = torch.tensor([False], device="cpu")  # for each row, from the first token on
        self._have_any_ended = self._have_all_ended = False
        self._idle_turns = 0

    def as_criteria(self) -> Any:
        base: type = type(self._rules.criteria)
        criteria = _criteria_class(base)(self._rules.criteria)
        criteria.decide = self._after_their_token
        return criteria

    def _after_their_token(self, sequences: torch.Tensor) -> torch.Tensor:
        """Returns which rows have ended."""
        call, arguments, tokens = self.latest_call, self.arguments, sequences[:, -1].tolist()
        self._ask_criteria(sequences)
        self._stream(tokens)
        if call and not self._have_all_ended:
            self._idle_turns += 1
            # A streak takes two tries in a row.
            if self._idle_turns <= _TURNS_ALWAYS_TRIED or (self._idle_turns // 2).bit_count() == 1:
                serve_part(lambda *_: self._try_streak(call, arguments, sequences, tokens), (), {})
        return self._has_ended

    def _ask_criteria(self, sequences: torch.Tensor) -> None:
        self._has_ended = self._has_ended | self._rules.criteria(sequences, None)
        by_row = self._has_ended.tolist()
        self._have_any_ended, self._have_all_ended = any(by_row), all(by_row)

    def _stream(self, tokens: list[int]) -> None:
        """The streamer may call wrapped models, which must not take the buffers that hold a streak's only cache."""
        if self._rules.streamer is None:
            return
        generating.caches = _thread.loop = None
        try:
            self._rules.streamer.put(torch.tensor(tokens, device="cpu"))
        finally:
            generating.caches, _thread.loop = self._caches, self

    def _try_streak(
        self, call: dict[str, Any], arguments: dict[str, Any], sequences: torch.Tensor, tokens: list[int]
    ) -> Answer:
        model, foreseen, self._foreseen = self.dispatcher.model, self._foreseen, None
        tensors = (name for name, value in call.items() if isinstance(value, torch.Tensor))
        feeds = {name: feed for name in tensors if (feed := huggingface.feed_for(name, model, False)) and feed in FEEDS}
        are_usual = "tokens" in feeds.values() and all(can_follow(call[name], feed) for name, feed in feeds.items())
        if not (are_usual and self._is_direct()):
            return Answer(None, False)
        changing = NextArguments(call, feeds, tokens)
        kwargs = {**call, **dict(zip(feeds, changing.tensors, strict=True))}
        if not (streak := self.dispatcher.streak_from(kwargs, feeds, self._caches)):
            return Answer(None, False)
        length = sequences.shape[1]
        if foreseen and foreseen.constancy == streak.constancy and _are_same(foreseen.kwargs, call):
            self._run(streak, sequences, changing)
        self._foreseen = _Foreseen({**call, **dict(zip(feeds, changing.tensors, strict=True))}, streak.constancy)
        if not (count := sequences.shape[1] - length):
            return Answer(None, False)
        self._idle_turns = 0
        if not self._have_all_ended:
            theirs.note_tokens(model, arguments, count)
        return Answer(None, True, streak.sized)

    def _run(self, streak: Streak, sequences: torch.Tensor, changing: NextArguments) -> None:
        """Lengthens the sequences in place, and leaves the changing arguments of the call that must come next."""
        journal, is_trusted = self.dispatcher.session.journal, theirs.is_standard_streamer(self._rules.streamer)
        longer, endings = Sequences(sequences), theirs.Endings(self._rules.criteria)
        try:
            while not self._have_all_ended and (is_trusted or self._is_direct()):
                if (tokens := self._chosen(streak, longer, changing.tensors, tests_the_model=not is_trusted)) is None:
                    break
                journal.compiled_calls += 1
                if self._have_any_ended and self._rules.filler is not None:
                    chosen = torch.tensor(tokens, device="cpu")
                    tokens = torch.where(self._has_ended, self._rules.filler, chosen).tolist()
                longer.add(tokens)
                if endings.may_come(longer.length, tokens) or not is_trusted:
                    self._ask_criteria(longer.tensor())
                self._stream(tokens)
                changing.follow(tokens)
        finally:
            streak.finish()
        sequences.data = longer.tensor()

    def _chosen(
        self, streak: Streak, sequences: Sequences, changing: list[torch.Tensor], tests_the_model: bool
    ) -> list[int] | None:
        rules = self._rules
        if not (rules.processors or rules.do_sample):
            return streak.best_tokens(changing, tests_the_model)
        if (logits := streak.logits(changing, tests_the_model)) is None:
            return None
        scores = logits[:, -1].float()
        for processor in rules.processors:
            scores = processor(sequences.tensor(), scores)
        return torch.multinomial(scores.softmax(1), 1).flatten().tolist() if rules.do_sample else best_tokens(scores)


@functools.cache
def _criteria_class(base: type) -> Any:
    return type(base.__name__, (base,), {"__call__": lambda self, sequences, *_, **__: self.decide(sequences)})


def _are_same(foreseen: dict[str, Any], actual: dict[str, Any]) -> bool:
    return list(foreseen) == list(actual) and all(map(_is_same, foreseen.values(), actual.values()))


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor) and one is not other:
        return one.dtype is other.dtype and torch.equal(one, other)
    return same(one, other)
