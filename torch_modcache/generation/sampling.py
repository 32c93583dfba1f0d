"""Chooses the next token. It draws as transformers does, so the same seed gives the same tokens."""

import torch

from torch_modcache.generation.settings import Settings


def choose(scores: torch.Tensor, settings: Settings, generator: torch.Generator | None) -> torch.Tensor:
    if not settings.do_sample:
        return scores.argmax(1)
    scores = scores / settings.temperature
    if 0 < settings.top_k < scores.shape[1]:
        scores = scores.masked_fill(scores < scores.topk(settings.top_k).values[:, -1:], -torch.inf)
    if settings.top_p < 1:
        rising, order = scores.sort(1)
        is_unlikely = rising.softmax(1).cumsum(1) <= 1 - settings.top_p
        is_unlikely[:, -1] = False
        scores = scores.masked_fill(is_unlikely.scatter(1, order, is_unlikely), -torch.inf)
    if settings.min_p:
        chances = scores.softmax(1)
        scores = scores.masked_fill(chances < settings.min_p * chances.amax(1, keepdim=True), -torch.inf)
    return torch.multinomial(scores.softmax(1), 1, generator=generator)[:, 0]
