"""The `generate` of a packed model."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch

from torch_modcache import huggingface
from torch_modcache.errors import InputMismatchError
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.executor.router import Router
from torch_modcache.generation.config import GenerationConfig
from torch_modcache.generation.sampling import TokenChoice
from torch_modcache.generation.settings import Lengths, Settings
from torch_modcache.generation.steps import ENCODE, PROMPT, TOKEN, UNCACHED, UNUSED
from torch_modcache.plan.graph import TensorSpec, size_carrier
from torch_modcache.plan.plan import symbol_values

_TO_WARM_UP = "call warmup(fast.generate, ...) before packing, with enough tokens to pass any sliding window"
_FROM_THE_CALLER = ("tokens", "mask", "source", "source mask")


class StepPlan(Protocol):
    """What a generator needs of a plan that has been loaded."""

    router: Router
    arguments: dict[str, Any]  # by the name of each feed

    def run(self, inputs: list[torch.Tensor], sizes: dict[str, int], caches: GrowingCaches | None = None) -> Any: ...


class PackedStep(NamedTuple):
    stage: str
    feeds: list[str]
    plan: StepPlan

    @property
    def callers_arguments(self) -> dict[str, Any]:
        return {name: one for name, one in self.plan.arguments.items() if name in _FROM_THE_CALLER}

    def spec_of(self, feed: str) -> TensorSpec:
        return self.plan.router.plan.inputs[self.feeds.index(feed)]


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
        self._steps = sorted(steps, key=lambda step: len(step.feeds))  # one that needs no mask is the faster
        self.config = config
        self._has_cache = all(step.stage != UNCACHED for step in self._steps)
        self._device = self._steps[0].plan.router.plan.subgraphs[0].home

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
            step for step in self._steps if step.stage in ((ENCODE,) if self.config.has_encoder else (PROMPT, UNCACHED))
        ]

    def request(
        self, input_ids: Any = None, *, attention_mask: Any = None, seed: int | None = None, **named: Any
    ) -> Request:
        config = self.config
        given, named = prompt_among(input_ids, named)
        given, settings = given.to(self._device), config.settings.updated(named)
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
            return mask.to(self._device, torch.long).contiguous()
        has_own_pad = settings.pad_token_id not in (None, *settings.eos_token_id)
        if self.config.infers_mask and has_own_pad and given.ndim == 2 and not given.is_floating_point():
            return (given != settings.filler).long().contiguous()
        return torch.ones(given.shape[:2], dtype=torch.long, device=self._device)

    def tokens(self, request: Request, all_logits: list[torch.Tensor] | None = None) -> Iterator[torch.Tensor]:
        """`all_logits` collects those of each call of the decoder."""
        config, settings, mask = self.config, request.settings, request.mask
        needed = [] if mask.all() else ["source mask" if config.has_encoder else "mask"]
        steps, sequence = _Steps(self._steps, self._has_cache, needed, all_logits), request.given
        if config.has_encoder:
            steps.encode(request.given, mask)
            sequence = self._decoder_prompt(request, steps)
            mask = torch.ones_like(sequence)
        choice, positions = TokenChoice(settings, request.lengths, request.given, mask, request.seed), _positions(mask)
        has_ended, past = torch.zeros(len(sequence), dtype=torch.bool, device=self._device), 0
        while sequence.shape[1] < request.lengths.most:
            chosen = choice.next(steps.logits(sequence, mask, positions, past), sequence)
            chosen = chosen.masked_fill(has_ended, settings.filler)
            has_ended = has_ended | choice.is_an_end(chosen)
            past = sequence.shape[1] if self._has_cache and sequence.shape[1] != config.restart_length else 0
            sequence = torch.cat([sequence, chosen[:, None]], 1)
            positions = torch.cat([positions, positions[:, -1:] + 1], 1)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            is_last = bool(has_ended.all())
            if not config.speech:
                yield chosen
            elif not is_last:  # Whisper returns no end tokens
                config.speech.require_one_segment(sequence)
                yield chosen.masked_fill(has_ended, settings.filler)
            if is_last:
                return

    def _decoder_prompt(self, request: Request, steps: "_Steps") -> torch.Tensor:
        known = [token or 0 for token in request.start_tokens]
        prompt = torch.tensor(known, device=self._device).repeat(len(request.given), 1)
        if self.config.speech and None in request.start_tokens:
            # The first position sees only the start token, so the prompt's own plan serves.
            logits = steps.logits(prompt, mask := torch.ones_like(prompt), _positions(mask), past=0, position=0)
            prompt[:, request.start_tokens.index(None)] = self.config.speech.language_in(logits)
        return prompt


class _Steps:
    """Runs one plan after another on values that it keeps by name."""

    def __init__(
        self, steps: list[PackedStep], has_cache: bool, needed: list[str], all_logits: list[torch.Tensor] | None
    ) -> None:
        """`needed` names the masks that hide something."""
        self._steps, self._has_cache, self._needed, self._all_logits = steps, has_cache, needed, all_logits
        self._values, self._caches = dict[str, torch.Tensor](), GrowingCaches()

    def encode(self, source: torch.Tensor, mask: torch.Tensor) -> None:
        self._values.update({"source": source.contiguous(), "source mask": mask})
        self._run(ENCODE)

    def logits(
        self, sequence: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, past: int, position: int = -1
    ) -> torch.Tensor:
        """For the token after that `position` of `sequence`. The cache holds its first `past` tokens."""
        self._values.update(
            tokens=sequence[:, past:].contiguous(),
            positions=positions[:, past:].contiguous(),
            mask=mask,
            steps=torch.arange(past, sequence.shape[1], device=sequence.device),
            past=size_carrier([past]),
        )
        self._run(TOKEN if past else PROMPT if self._has_cache else UNCACHED)
        logits = self._values.pop("logits")[:, position]
        if self._all_logits is not None:
            self._all_logits.append(logits.clone())
        return logits

    def _run(self, stage: str) -> None:
        values = self._values
        for step in self._steps:
            is_candidate = step.stage == stage and all(name in step.feeds for name in self._needed)
            if is_candidate and (inputs := self._inputs_for(step)) is not None:
                sizes = step.plan.router.plan.sizes_for([(tensor.shape, tensor.stride()) for tensor in inputs])
                if sizes is not None:
                    values.update(step.plan.run(inputs, sizes, self._caches))
                    return
        given = values["source" if stage == ENCODE else "tokens"]
        call = f"{'padded ' * bool(self._needed)}{str(given.dtype).removeprefix('torch.')}{list(given.shape)}"
        if stage == TOKEN:
            call += f" after {len(values['past'])} tokens"
        raise InputMismatchError(f"no packed plan takes {call}; {_TO_WARM_UP}")

    def _inputs_for(self, step: PackedStep) -> list[torch.Tensor] | None:
        plan, values = step.plan.router.plan, self._values
        pairs = list(zip(step.feeds, plan.inputs, strict=True))
        if not all(name == UNUSED or _is_of_its_kind(values.get(name), spec) for name, spec in pairs):
            return None
        sizes = plan.examples
        if any(name == UNUSED and spec.shape for name, spec in pairs):  # it may share a size with the others
            used = [(values[name], spec) for name, spec in pairs if name != UNUSED]
            sizes = sizes | symbol_values([spec for _, spec in used], [(one.shape, one.stride()) for one, _ in used])
        return [spec.zeros(sizes) if name == UNUSED else values[name] for name, spec in pairs]


def _positions(mask: torch.Tensor) -> torch.Tensor:
    return (mask.cumsum(1) - 1).masked_fill(mask == 0, 0)


def _is_of_its_kind(tensor: torch.Tensor | None, spec: TensorSpec) -> bool:
    return tensor is not None and tensor.ndim == len(spec.shape) and tensor.dtype is getattr(torch, spec.dtype)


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
