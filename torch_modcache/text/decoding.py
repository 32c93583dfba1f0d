"""Decodes tokens one at a time. The library's own stream fails on bytes that make no character."""

from collections.abc import Callable

_BROKEN = "\ufffd"
_LONGEST_CONTEXT = 8


class Decoding:
    def __init__(self, decode: Callable[[list[int]], str], earlier: list[int]) -> None:
        """`earlier` is a text that the tokens continue. Its end decides on their first space."""
        ends = (earlier[-count:] for count in range(1, min(len(earlier), _LONGEST_CONTEXT) + 1))
        self._context = next((end for end in ends if (text := decode(end)) and _BROKEN not in text), [])
        self._decode, self._pending = decode, list[int]()

    def add(self, token: int) -> str:
        """Returns the text that it completes, which never ends in a part of a character."""
        self._pending.append(token)
        if not (text := self.rest()) or text.endswith(_BROKEN):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        before, whole = self._decode(self._context), self._decode(self._context + self._pending)
        # Some decoders spoil a whole run of bytes for one that is broken.
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)
