"""Penalties, bans and forced tokens, in the order in which transformers applies them."""

from collections.abc import Sequence

import torch

from torch_modcache.generation.settings import Lengths, Settings


class TokenRules:
    """Those of one call."""

    def __init__(self, settings: Settings, lengths: Lengths, given: torch.Tensor, mask: torch.Tensor) -> None:
        """`given` is the call's input, and `mask` is that of the decoder's prompt."""
        self._settings, self._lengths, self._device = settings, lengths, mask.device
        self._padding = (mask != 0).int().argmax(1, keepdim=True)
        self._ends, self._suppressed = self._tensor(settings.eos_token_id), self._tensor(settings.suppress_tokens)
        self._first_free = lengths.prompt + (lengths.prompt == 1 and settings.forced_bos_token_id is not None)
        # Runs of tokens that may not be completed, as [rows or 1, runs, length].
        words = [word for word in settings.bad_words_ids if len(word) > 1 or word[0] not in settings.eos_token_id]
        self._banned_runs = [
            self._tensor([word for word in words if len(word) == length])[None] for length in set(map(len, words))
        ]
        if given.ndim == 2 and not given.is_floating_point():
            self._banned_runs += _runs_in(given.long(), settings.encoder_no_repeat_ngram_size)

    def apply(self, logits: torch.Tensor, sequence: torch.Tensor) -> torch.Tensor:
        settings, length, scores = self._settings, sequence.shape[1], logits.to(torch.float32, copy=True)
        if settings.repetition_penalty != 1:
            scores = self._penalized(scores, sequence)
        for runs in (*self._banned_runs, *_runs_in(sequence, settings.no_repeat_ngram_size)):
            _ban_completions(scores, sequence, runs)
        if length < self._lengths.least:
            _ban(scores, self._ends)
        if length == 1 and settings.forced_bos_token_id is not None:
            _force(scores, [settings.forced_bos_token_id])
        if length == self._lengths.most - 1 and settings.forced_eos_token_id:
            _force(scores, settings.forced_eos_token_id)
        if settings.suppress_tokens:
            _ban(scores, self._suppressed)
        if length == self._first_free and settings.begin_suppress_tokens:
            _ban(scores, self._tensor(settings.begin_suppress_tokens))
        return scores

    def has_ended(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.isin(tokens, self._ends)

    def _penalized(self, scores: torch.Tensor, sequence: torch.Tensor) -> torch.Tensor:
        """The padding, and tokens that have no score, go to a spare column."""
        penalty, spare = self._settings.repetition_penalty, scores.shape[1]
        is_padding = torch.arange(sequence.shape[1], device=self._device) < self._padding
        tokens = sequence.masked_fill(is_padding, spare).clamp(max=spare)
        scores = torch.nn.functional.pad(scores, (0, 1))
        seen = scores.gather(1, tokens)
        return scores.scatter_(1, tokens, torch.where(seen < 0, seen * penalty, seen / penalty))[:, :spare]

    def _tensor(self, tokens: Sequence[object]) -> torch.Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=self._device)


def _runs_in(tokens: torch.Tensor, length: int) -> list[torch.Tensor]:
    return [tokens.unfold(1, length, 1)] if 0 < length <= tokens.shape[1] else []


def _ban_completions(scores: torch.Tensor, sequence: torch.Tensor, runs: torch.Tensor) -> None:
    start = sequence.shape[1] - (runs.shape[2] - 1)
    if start >= 0:
        last = runs[..., -1].expand(len(scores), -1)
        is_begun = (runs[..., :-1] == sequence[:, None, start:]).all(2) & (last >= 0) & (last < scores.shape[1])
        scores[is_begun.nonzero()[:, 0], last[is_begun]] = -torch.inf


def _ban(scores: torch.Tensor, tokens: torch.Tensor) -> None:
    scores.index_fill_(1, tokens[(tokens >= 0) & (tokens < scores.shape[1])], -torch.inf)


def _force(scores: torch.Tensor, tokens: Sequence[int]) -> None:
    if not all(0 <= token < scores.shape[1] for token in tokens):
        raise ValueError("a forced token is not in the vocabulary")
    scores.fill_(-torch.inf)[:, list(tokens)] = 0
