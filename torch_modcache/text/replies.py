"""Turns new tokens into pieces of text, up to a stop string."""

from collections.abc import Collection
from typing import Any

from torch_modcache.errors import InputMismatchError
from torch_modcache.text.decoding import Decoding
from torch_modcache.text.tokenizer import Tokenizer

_MOST_STOPS, _LONGEST_STOP = 16, 256


class Reply:
    def __init__(self, tokenizer: Tokenizer, earlier: list[int], ends: Collection[int], stops: list[str]) -> None:
        """`earlier` is a text that the reply continues."""
        self._decoding, self._ends, self._stops = Decoding(tokenizer.decode, earlier), ends, stops
        self._held = ""
        self.has_stopped = False  # at an end token or a stop string

    def add(self, token: int) -> str:
        """Returns the text that is now certain. A part of a character or of a stop string is held back."""
        if token in self._ends:
            rest, self.has_stopped = self.finish(), True
            return rest
        text = self._before_any_stop(self._held + self._decoding.add(token))
        certain = len(text) if self.has_stopped else _start_of_a_possible_stop(text, self._stops)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """What is still held back when there are no more tokens."""
        return "" if self.has_stopped else self._before_any_stop(self._held + self._decoding.rest())

    def _before_any_stop(self, text: str) -> str:
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        self.has_stopped |= bool(starts)
        return text[: min(starts, default=len(text))]


def _start_of_a_possible_stop(text: str, stops: list[str]) -> int:
    starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in stops))
    return next(starts, len(text))


def checked_stops(stop: Any) -> list[str]:
    stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
    is_short_list = isinstance(stops, list | tuple) and len(stops) <= _MOST_STOPS
    if not (is_short_list and all(isinstance(one, str) and 0 < len(one) <= _LONGEST_STOP for one in stops)):
        raise InputMismatchError(f"stop: expected up to {_MOST_STOPS} strings of 1 to {_LONGEST_STOP} characters")
    return list(stops)
