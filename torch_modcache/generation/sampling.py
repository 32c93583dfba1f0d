"""Chooses the next token. The library scores it, and torch draws, so a seed gives transformers' tokens."""

from functools import partial

import torch

from torch_modcache.generation.settings import Lengths, Settings
from torch_modcache.native.library import MissingLibrary, why_missing
from torch_modcache.native.token_rules import TokenRules, Tokens, best_tokens

_NEED_THE_LIBRARY = (
    *("min_p", "repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)


class TokenChoice:
    """That of one call."""

    def __init__(
        self, settings: Settings, lengths: Lengths, given: torch.Tensor, mask: torch.Tensor, seed: int | None
    ) -> None:
        """`given` is the call's input, and `mask` is that of the decoder's prompt."""
        self._do_sample, self._device = settings.do_sample, mask.device
        self._takes_the_best = mask.is_cpu and not (settings.do_sample or why_missing() or _has_rules(settings))
        self._least_length = lengths.least
        self._generator = None if seed is None else torch.Generator(mask.device).manual_seed(seed)
        if not (reason := why_missing()):
            self._scores = _rules(settings, lengths, given, mask).scores
        elif unmet := [name for name in settings.to_json() if name in _NEED_THE_LIBRARY]:
            raise MissingLibrary(f"a packed generator needs the native library for {', '.join(unmet)}, but {reason}")
        else:
            self._scores = partial(_scores_without_the_library, settings, lengths)

    def next(self, logits: torch.Tensor, sequence: torch.Tensor, may_draw_otherwise: bool = False) -> torch.Tensor:
        """`may_draw_otherwise`: nobody can repeat the draws of the default generator, so only their chances matter."""
        if self._takes_the_best and sequence.shape[1] >= self._least_length:
            return torch.tensor(best_tokens(logits), device="cpu")
        scores = self._scores(logits, sequence).to(self._device)
        if not self._do_sample:
            return scores.argmax(1)
        if may_draw_otherwise and self._generator is None and len(scores) == 1 and scores.is_cpu:
            # Torch would draw a number for every token of the vocabulary, though top_k has left only a few.
            left = torch.from_numpy((scores.numpy()[0] != -torch.inf).nonzero()[0])
            return left[torch.multinomial(scores[0, left].softmax(0), 1)]
        return torch.multinomial(scores.softmax(1), 1, generator=self._generator)[:, 0]


def _has_rules(settings: Settings) -> bool:
    return any(name in _NEED_THE_LIBRARY for name in settings.to_json())


def _rules(settings: Settings, lengths: Lengths, given: torch.Tensor, mask: torch.Tensor) -> TokenRules:
    has_sources = settings.encoder_no_repeat_ngram_size and given.ndim == 2 and not given.is_floating_point()
    return TokenRules(
        rows=len(mask),
        prompt_length=lengths.prompt,
        least_length=lengths.least,
        most_length=lengths.most,
        prompt_mask=Tokens.of(mask.flatten().tolist()),
        sources=Tokens.of(given.flatten().tolist() if has_sources else ()),
        bad_words=Tokens.of([number for word in settings.bad_words_ids for number in (len(word), *word)]),
        ends=Tokens.of(settings.eos_token_id),
        suppressed=Tokens.of(settings.suppress_tokens),
        suppressed_at_first=Tokens.of(settings.begin_suppress_tokens),
        forced_first=Tokens.of([] if settings.forced_bos_token_id is None else [settings.forced_bos_token_id]),
        forced_last=Tokens.of(settings.forced_eos_token_id),
        no_repeat_ngram_size=settings.no_repeat_ngram_size,
        encoder_no_repeat_ngram_size=settings.encoder_no_repeat_ngram_size,
        do_sample=settings.do_sample,
        top_k=settings.top_k,
        sorts_stably=not mask.is_cpu,
        repetition_penalty=settings.repetition_penalty,
        temperature=settings.temperature,
        top_p=settings.top_p,
        min_p=settings.min_p,
    )


def _scores_without_the_library(
    settings: Settings, lengths: Lengths, logits: torch.Tensor, sequence: torch.Tensor
) -> torch.Tensor:
    """For a machine that the library is not built for."""
    scores = logits.to(torch.float32, copy=True)
    if sequence.shape[1] < lengths.least:
        scores[:, [token for token in settings.eos_token_id if 0 <= token < scores.shape[1]]] = -torch.inf
    if not settings.do_sample:
        return scores
    scores = scores / settings.temperature
    if 0 < settings.top_k < scores.shape[1]:
        scores = scores.masked_fill(scores < scores.topk(settings.top_k).values[:, -1:], -torch.inf)
    if settings.top_p < 1:
        rising, order = scores.sort(1)
        is_unlikely = rising.softmax(1).cumsum(1) <= 1 - settings.top_p
        is_unlikely[:, -1] = False
        scores = scores.masked_fill(is_unlikely.scatter(1, order, is_unlikely), -torch.inf)
    return scores
