"""The caches of finished generations, so that a chat's next turn does not read the earlier ones again.

A cache serves only a prompt that repeats all the text of the prompt that made it, and its reply counts only as a whole.
If a common beginning were enough, a caller could find out another's text token by token, from how soon answers come.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_modcache.batching.row_caches import Cache, CacheLayout
from torch_modcache.text.lengths import common_length

_MOST_CHATS = 1024


class _Chat(NamedTuple):
    tokens: "array[int]"
    prompt_length: int
    cache: Cache
    size: int


class Recalled(NamedTuple):
    cache: Cache
    length: int


class ChatMemory:
    def __init__(self, layout: CacheLayout, most_bytes: int) -> None:
        self._layout, self._most_bytes, self.size = layout, most_bytes, 0
        self._chats: dict[tuple[str, bytes], _Chat] = {}  # by owner and prompt, the oldest first

    def keep(self, owner: str, tokens: Sequence[int], callers_tokens: int, prompt_length: int, cache: Cache) -> None:
        """The `cache` is of all the `tokens`: the caller's text, what a template adds to the prompt, and the reply."""
        size = sum(tensor.nbytes for tensor in cache.values())
        if size > self._most_bytes or len(tokens) < callers_tokens:
            return
        numbers = array("q", tokens)
        key = owner, numbers[:callers_tokens].tobytes()
        for superseded in [one for one in self._keys_for(owner, numbers) if self._is_within(one, numbers)] + [key]:
            self._forget(superseded)
        while self.size + size > self._most_bytes or len(self._chats) >= _MOST_CHATS:
            self._forget(next(iter(self._chats)))
        own = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in cache.items()}
        self._chats[key] = _Chat(numbers, prompt_length, own, size)
        self.size += size

    def recall(self, owner: str, prompt: Sequence[int]) -> Recalled | None:
        """The prompt's last token is always left to read, since that gives the logits."""
        numbers = array("q", prompt)
        for key in sorted(self._keys_for(owner, numbers), key=lambda key: -len(key[1])):
            chat = self._chats[key] = self._chats.pop(key)
            common = common_length(chat.tokens, numbers[:-1])
            common = common if common == len(chat.tokens) else min(common, chat.prompt_length)
            if common and (cache := self._layout.beginning_of(chat.cache, len(chat.tokens), common)):
                return Recalled(cache, common)
        return None

    def _keys_for(self, owner: str, tokens: "array[int]") -> list[tuple[str, bytes]]:
        text = tokens.tobytes()
        return [key for key in self._chats if key[0] == owner and text.startswith(key[1])]

    def _is_within(self, key: tuple[str, bytes], tokens: "array[int]") -> bool:
        earlier = self._chats[key].tokens
        return tokens[: len(earlier)] == earlier

    def _forget(self, key: tuple[str, bytes]) -> None:
        if chat := self._chats.pop(key, None):
            self.size -= chat.size
