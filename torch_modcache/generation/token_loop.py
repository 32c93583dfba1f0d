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
from torch_modcache.generation.token_bans import original_of
from torch_modcache.guards.guards import same
from torch_modcache.huggingface import token_loop as theirs
from torch_modcache.partial.diversion import serve_part
from torch_modcache.reporting.journal import Answer

# From a wrapper to what its calls go straight to, if anything.
FindDispatcher = Callable[[Any], Dispatcher | None]
_TURNS_ALWAYS_TRIED = 16

# From an argument of forward for one token, and the token that follows, to that argument for it.
_FOLLOWING: dict[str | None, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "tokens": lambda _, token: token.unsqueeze(1),
    "positions": lambda positions, _: positions + 1,
    "steps": lambda steps, _: steps + 1,
    "mask": lambda mask, _: torch.constant_pad_nd(mask, (0, 1), 1),
}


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
        self._idle_turns = 0
        self._scores: torch.Tensor | None = None

    def as_criteria(self) -> Any:
        base: type = type(self._rules.criteria)
        criteria = _criteria_class(base)(self._rules.criteria)
        criteria.decide = self._after_their_token
        return criteria

    def _after_their_token(self, sequences: torch.Tensor) -> torch.Tensor:
        """Returns which rows have ended."""
        call, arguments, token = self.latest_call, self.arguments, sequences[:, -1].clone()
        if not self._is_last(sequences, token) and call:
            self._idle_turns += 1
            # A streak takes two tries in a row.
            if self._idle_turns <= _TURNS_ALWAYS_TRIED or (self._idle_turns // 2).bit_count() == 1:
                serve_part(lambda *_: self._try_streak(call, arguments, sequences, token), (), {})
        return self._has_ended

    def _is_last(self, sequences: torch.Tensor, token: torch.Tensor) -> bool:
        self._has_ended = self._has_ended | self._rules.criteria(sequences, None)
        if self._rules.streamer is not None:
            self._stream(token.clone())
        return all(self._has_ended.tolist())

    def _stream(self, token: torch.Tensor) -> None:
        """The streamer may call wrapped models, which must not take the buffers that hold a streak's only cache."""
        generating.caches = _thread.loop = None
        try:
            self._rules.streamer.put(token)
        finally:
            generating.caches, _thread.loop = self._caches, self

    def _try_streak(
        self, call: dict[str, Any], arguments: dict[str, Any], sequences: torch.Tensor, token: torch.Tensor
    ) -> Answer:
        model, foreseen, self._foreseen = self.dispatcher.model, self._foreseen, None
        tensors = (name for name, value in call.items() if isinstance(value, torch.Tensor))
        feeds = {name: feed for name in tensors if (feed := huggingface.feed_for(name, model, False)) in _FOLLOWING}
        if "tokens" not in feeds.values() or not self._is_direct():
            return Answer(None, False)
        # After a prompt, only its last position counts.
        changing = [call[name] if feed == "mask" else call[name][..., -1:] for name, feed in feeds.items()]
        following = [_FOLLOWING[feed] for feed in feeds.values()]
        changing = [follow(tensor, token) for follow, tensor in zip(following, changing, strict=True)]
        kwargs = {**call, **dict(zip(feeds, changing, strict=True))}
        if not (streak := self.dispatcher.streak_from(kwargs, feeds, self._caches)):
            return Answer(None, False)
        length = sequences.shape[1]
        if foreseen and foreseen.constancy == streak.constancy and _are_same(foreseen.kwargs, call):
            changing = self._run(streak, sequences, changing, following)
        self._foreseen = _Foreseen({**call, **dict(zip(feeds, changing, strict=True))}, streak.constancy)
        if not (count := sequences.shape[1] - length):
            return Answer(None, False)
        self._idle_turns = 0
        if not self._has_ended.all():
            theirs.note_tokens(model, arguments, count)
        return Answer(None, True, streak.sized)

    def _run(
        self, streak: Streak, sequences: torch.Tensor, changing: list[torch.Tensor], following: list[Any]
    ) -> list[torch.Tensor]:
        """Lengthens the sequences in place. Returns the changing arguments of the call that must come next."""
        journal, is_trusted = self.dispatcher.session.journal, theirs.is_standard_streamer(self._rules.streamer)
        longer, is_last = sequences, False
        try:
            while not is_last and (is_trusted or self._is_direct()):
                if (logits := streak.logits(changing, tests_the_model=not is_trusted)) is None:
                    break
                journal.compiled_calls += 1
                token = self._chosen(longer, logits)
                longer = torch.cat([longer, token.unsqueeze(1)], 1)
                is_last = self._is_last(longer, token)
                changing = [follow(tensor, token) for follow, tensor in zip(following, changing, strict=True)]
        finally:
            streak.finish()
        sequences.data = longer
        return changing

    def _chosen(self, sequences: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        rules, scores = self._rules, self._in_float32(logits[:, -1])
        for processor in rules.processors:
            scores = processor(sequences, scores)
        if rules.do_sample:
            token = torch.multinomial(scores.softmax(1), 1).squeeze(1)
        else:  # NumPy's takes the same first largest score or NaN, with vector instructions
            token = torch.from_numpy(scores.numpy().argmax(1))
        if rules.filler is None or len(token) == 1:
            return token
        return torch.where(self._has_ended, rules.filler, token)

    def _in_float32(self, scores: torch.Tensor) -> torch.Tensor:
        """Each token's go to the same memory. The allocator would map new pages for so many."""
        if scores.dtype is torch.float32:
            return scores
        self._scores = scores.float() if self._scores is None else self._scores.copy_(scores)
        return self._scores


@functools.cache
def _criteria_class(base: type) -> Any:
    return type(base.__name__, (base,), {"__call__": lambda self, sequences, *_, **__: self.decide(sequences)})


def _are_same(foreseen: dict[str, Any], actual: dict[str, Any]) -> bool:
    return list(foreseen) == list(actual) and all(map(_is_same, foreseen.values(), actual.values()))


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor) and one is not other:
        return one.dtype is other.dtype and torch.equal(one, other)
    return same(one, other)
