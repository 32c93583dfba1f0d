"""The `generate` of a packed model."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from torch_modcache import huggingface
from torch_modcache.errors import InputMismatchError
from torch_modcache.generation.config import GenerationConfig
from torch_modcache.generation.sampling import TokenChoice
from torch_modcache.generation.settings import Lengths, Settings
from torch_modcache.generation.stepping import PackedStep, Steps
from torch_modcache.generation.steps import ENCODE, PROMPT, UNCACHED


class Request(NamedTuple):
    """A call whose arguments have been checked."""

    given: torch.Tensor
    mask: torch.Tensor  # of `given`
    settings: Settings
    start_tokens: list[int | None]  # of an encoder-decoder
    lengths: Lengths
    seed: int | None
    head: torch.Tensor  # what the result has before the new tokens


class Generator:
    def __init__(self, config: GenerationConfig, steps: list[PackedStep]) -> None:
        self.steps = sorted(steps, key=lambda step: len(step.feeds))  # one that needs no mask is the faster
        self.config = config
        self._has_cache = all(step.stage != UNCACHED for step in self.steps)
        self.device = self.steps[0].plan.router.plan.subgraphs[0].home

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("a packed model cannot be pickled or copied; load its file again")

    def generate(self, input_ids: Any = None, *, streamer: Any = None, **settings: Any) -> torch.Tensor:
        """Returns what the model's own `generate` does. A `streamer` gets `put` and `end`, as from transformers."""
        request = self.request(input_ids, **settings)
        return collected(self.tokens(request), request.head, streamer)

    def stream(self, input_ids: Any = None, **settings: Any) -> Iterator[torch.Tensor]:
        """Yields each new token, one for each row. A setting that is left out takes the value that the model had.

        Without a `seed`, it draws from torch's default generator.
        """
        return self.tokens(self.request(input_ids, **settings))

    def first_steps(self) -> list[PackedStep]:
        return [
            step for step in self.steps if step.stage in ((ENCODE,) if self.config.has_encoder else (PROMPT, UNCACHED))
        ]

    def request(
        self, input_ids: Any = None, *, attention_mask: Any = None, seed: int | None = None, **named: Any
    ) -> Request:
        config = self.config
        given, named = prompt_among(input_ids, named)
        given, settings = given.to(self.device), config.settings.updated(named)
        if config.speech:
            settings = config.speech.settings_for(config.settings, named, config.position_limit or 0)
        elif settings.language is not None or settings.task is not None:
            raise ValueError("only Whisper takes a language and a task")
        settings.require_valid()
        if config.has_encoder and settings.decoder_start_token_id is None:
            raise ValueError("an encoder-decoder needs a decoder_start_token_id")
        start_tokens = [settings.decoder_start_token_id] if config.has_encoder else []
        start_tokens = config.speech.start_tokens(settings) if config.speech else start_tokens
        lengths = settings.lengths(len(start_tokens) or given.shape[1], config.position_limit)
        head = head_of_result(given, start_tokens[0] if start_tokens else None, bool(config.speech))
        return Request(
            given, self._mask_for(given, attention_mask, settings), settings, start_tokens, lengths, seed, head
        )

    def _mask_for(self, given: torch.Tensor, mask: Any, settings: Settings) -> torch.Tensor:
        if mask is not None and not self.config.speech:  # Whisper reads none
            if not isinstance(mask, torch.Tensor) or (given.ndim == 2 and mask.shape != given.shape):
                raise InputMismatchError("attention_mask: expected the shape of input_ids")
            return mask.to(self.device, torch.long).contiguous()
        has_own_pad = settings.pad_token_id not in (None, *settings.eos_token_id)
        if self.config.infers_mask and has_own_pad and given.ndim == 2 and not given.is_floating_point():
            return (given != settings.filler).long().contiguous()
        return torch.ones(given.shape[:2], dtype=torch.long, device=self.device)

    def tokens(self, request: Request, all_logits: list[torch.Tensor] | None = None) -> Iterator[torch.Tensor]:
        """`all_logits` collects those of each call of the decoder."""
        config, mask, sequence = self.config, request.mask, request.given
        steps = Steps(self.steps, [] if mask.all() else ["source mask" if config.has_encoder else "mask"])

        def logits(tokens: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor, at: int = -1) -> torch.Tensor:
            found = steps.logits(tokens, positions, mask, at)
            if all_logits is not None:
                all_logits.append(found.clone())
            return found

        if config.has_encoder:
            steps.encode(request.given, mask)
            sequence = self._decoder_prompt(request, logits)
            mask = torch.ones_like(sequence)
        rows, positions, past = Continuation(request, sequence, mask), _positions(mask), 0
        while not rows.is_over:
            length = rows.sequence.shape[1]
            chosen = rows.extend(logits(rows.sequence[:, past:], positions[:, past:], mask))
            past = length if self._has_cache and length != config.restart_length else 0
            positions = torch.cat([positions, positions[:, -1:] + 1], 1)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            if not config.speech:
                yield chosen
            elif not all(rows.have_ended):  # Whisper returns no end tokens
                config.speech.require_one_segment(rows.sequence)
                yield chosen.masked_fill(torch.tensor(rows.have_ended, device=self.device), request.settings.filler)

    def _decoder_prompt(self, request: Request, logits: Callable[..., torch.Tensor]) -> torch.Tensor:
        known = [token or 0 for token in request.start_tokens]
        prompt = torch.tensor(known, device=self.device).repeat(len(request.given), 1)
        if self.config.speech and None in request.start_tokens:
            # The first position sees only the start token, so the prompt's own plan serves.
            mask = torch.ones_like(prompt)
            language = self.config.speech.language_in(logits(prompt, _positions(mask), mask, at=0))
            prompt[:, request.start_tokens.index(None)] = language
        return prompt


class Continuation:
    """The rows of one call as they grow."""

    def __init__(self, request: Request, sequence: torch.Tensor, mask: torch.Tensor) -> None:
        """`sequence` and `mask` are those of the decoder's prompt."""
        self.sequence, self.have_ended, self._request = sequence, [False] * len(sequence), request
        self._choice = TokenChoice(request.settings, request.lengths, request.given, mask, request.seed)

    @property
    def has_begun(self) -> bool:
        return self.sequence.shape[1] > self._request.lengths.prompt

    @property
    def is_over(self) -> bool:
        return all(self.have_ended) or self.sequence.shape[1] >= self._request.lengths.most

    def extend(self, logits: torch.Tensor, may_draw_otherwise: bool = False) -> torch.Tensor:
        """Returns the next token of each row, as `TokenChoice.next` chooses it."""
        settings, chosen = self._request.settings, self._choice.next(logits, self.sequence, may_draw_otherwise)
        if any(self.have_ended):
            chosen = chosen.masked_fill(torch.tensor(self.have_ended, device=chosen.device), settings.filler)
        pairs = zip(self.have_ended, chosen.tolist(), strict=True)
        self.have_ended = [has_ended or token in settings.eos_token_id for has_ended, token in pairs]
        self.sequence = torch.cat([self.sequence, chosen[:, None]], 1)
        return chosen


def _positions(mask: torch.Tensor) -> torch.Tensor:
    return (mask.cumsum(1) - 1).masked_fill(mask == 0, 0)


def prompt_among(first: Any, named: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any]]:
    """The prompt, under any name that transformers has for it, and the other arguments."""
    prompts = [one for one in (first, *map(named.get, huggingface.PROMPTS)) if one is not None]
    if len(prompts) > 1:
        raise InputMismatchError(f"a packed generator takes only one of {', '.join(huggingface.PROMPTS)}")
    if not (prompts and isinstance(prompts[0], torch.Tensor) and prompts[0].ndim >= 2 and prompts[0].numel()):
        raise InputMismatchError("input_ids: expected a tensor with a row for each prompt, which is not empty")
    return prompts[0], {name: value for name, value in named.items() if name not in huggingface.PROMPTS}


def head_of_result(given: torch.Tensor, start_token: int | None, is_speech: bool) -> torch.Tensor:
    """The prompt, or an encoder-decoder's start token. Whisper returns only new tokens."""
    if start_token is None:
        return given
    return torch.full((len(given), 0 if is_speech else 1), start_token, device=given.device)


def collected(tokens: Iterator[torch.Tensor], head: torch.Tensor, streamer: Any) -> torch.Tensor:
    columns = [head]
    if streamer is not None:
        streamer.put(head.cpu())
    for token in tokens:
        columns.append(token[:, None])
        if streamer is not None:
            streamer.put(token.cpu())
    if streamer is not None:
        streamer.end()
    return torch.cat(columns, 1)
