"""What changes from one token of a streak to the next, kept so that most tokens need no call of torch.

A token's weights push torch's code out of the processor's caches, and each such call then takes tens of microseconds.
"""

from collections.abc import Mapping
from typing import Any

import torch

FEEDS = ("tokens", "positions", "steps", "mask")


class Sequences:
    """New tokens join the tensor only when that is asked for."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.length = tensor, tensor.shape[1]
        self._waiting: list[list[int]] = []

    def add(self, tokens: list[int]) -> None:
        self._waiting.append(tokens)
        self.length += 1

    def tensor(self) -> torch.Tensor:
        if self._waiting:
            columns = torch.tensor(list(zip(*self._waiting, strict=True)), device="cpu")
            self._tensor, self._waiting = torch.cat([self._tensor, columns], 1), []
        return self._tensor


class NextArguments:
    """Those of forward's tensors that differ for each token. All but a mask are changed in place."""

    def __init__(self, call: Mapping[str, Any], feeds: Mapping[str, str], tokens: list[int]) -> None:
        """They follow this `call`, which has led to these `tokens`. `feeds` has one of FEEDS for each name."""
        self.tensors: list[torch.Tensor] = []
        self._tokens: list[memoryview] = []
        self._counts: list[memoryview] = []
        self._masks: list[int] = []
        for position, (name, feed) in enumerate(feeds.items()):
            if feed == "mask":
                tensor = call[name]
                self._masks.append(position)
            elif feed == "tokens":
                tensor = torch.empty(len(tokens), 1, dtype=torch.long, device="cpu")
                self._tokens.append(_numbers_in(tensor))
            else:  # after a prompt, only its last position counts
                tensor = call[name][..., -1:].clone(memory_format=torch.contiguous_format)
                self._counts.append(_numbers_in(tensor))
            self.tensors.append(tensor)
        self.follow(tokens)

    def follow(self, tokens: list[int]) -> None:
        for numbers in self._tokens:
            for row, token in enumerate(tokens):
                numbers[row] = token
        for numbers in self._counts:
            for n in range(len(numbers)):
                numbers[n] += 1
        for position in self._masks:
            self.tensors[position] = torch.constant_pad_nd(self.tensors[position], (0, 1), 1)


def can_follow(tensor: torch.Tensor, feed: str) -> bool:
    return tensor.is_cpu and (feed == "mask" or tensor.dtype in (torch.int32, torch.int64))


def _numbers_in(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).numpy().data
