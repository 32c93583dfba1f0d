"""Chooses the next token. It draws as transformers does, so the same seed gives the same tokens."""

from typing import NamedTuple

import torch


class Sampling(NamedTuple):
    do_sample: bool
    temperature: float
    top_k: int  # 0: all
    top_p: float

    def require_valid(self) -> None:
        if self.do_sample and not (self.temperature > 0 and self.top_k >= 0 and 0 <= self.top_p <= 1):
            raise ValueError("sampling needs a temperature above 0, a top_k of 0 or more, and a top_p from 0 to 1")

    def choose(self, scores: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
        if not self.do_sample:
            return scores.argmax(1)
        scores = scores / self.temperature
        if 0 < self.top_k < scores.shape[1]:
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[:, -1:], -torch.inf)
        if self.top_p < 1:
            rising, order = scores.sort(1)
            is_unlikely = rising.softmax(1).cumsum(1) <= 1 - self.top_p
            is_unlikely[:, -1] = False
            scores = scores.masked_fill(is_unlikely.scatter(1, order, is_unlikely), -torch.inf)
        return torch.multinomial(scores.softmax(1), 1, generator=generator)[:, 0]
