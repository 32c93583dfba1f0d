"""The `generate` of a packed model."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_modcache.errors import InputMismatchError
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.huggingface import DEFAULT_NEW_TOKENS
from torch_modcache.packing.generation_steps import ENCODE, PROMPT, TOKEN
from torch_modcache.packing.matching import signature_of
from torch_modcache.packing.packed_plan import PackedPlan
from torch_modcache.packing.sampling import Sampling
from torch_modcache.plan.graph import TensorSpec, size_carrier

_TO_WARM_UP = "call warmup(fast.generate, ...) before packing, with enough tokens to pass any sliding window"


class _Step(NamedTuple):
    stage: str
    feeds: list[str]
    plan: PackedPlan


class Generator:
    def __init__(self, data: dict[str, Any], load_plan: Callable[[Any], PackedPlan]) -> None:
        self._steps = [
            _Step(entry["stage"], [name for name, _ in entry["arguments"]], load_plan(entry))
            for entry in data["entries"]
        ]
        self._steps.sort(key=lambda step: len(step.feeds))  # one that needs no mask is the faster
        self._sampling = Sampling(**{name: data[name] for name in Sampling._fields})
        self._end_tokens, self._pad_token, self.start_token = data["end_tokens"], data["pad_token"], data["start_token"]
        self.max_new_tokens, self.samples = data.get("max_new_tokens", DEFAULT_NEW_TOKENS), self._sampling.do_sample
        self._device = self._steps[0].plan.router.plan.subgraphs[0].home

    def generate(self, input_ids: torch.Tensor, *, streamer: Any = None, **settings: Any) -> torch.Tensor:
        """Returns the prompt and then the new tokens, or for an encoder-decoder its start token and the new tokens.

        The settings are those of `stream`. A `streamer` gets `put` and `end`, as from transformers.
        """
        return collected(self.stream(input_ids, **settings), self.prompt_for(input_ids), streamer)

    def stream(
        self,
        input_ids: torch.Tensor,
        *,
        attention_mask: torch.Tensor | None = None,
        max_new_tokens: int | None = None,
        min_new_tokens: int = 0,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        pad_token_id: int | None = None,
        seed: int | None = None,
    ) -> Iterator[torch.Tensor]:
        """Yields each new token, one for each row. A setting that is None takes the value that the model had.

        Without a `seed`, it draws from torch's default generator.
        """
        given = zip((do_sample, temperature, top_k, top_p), self._sampling, strict=True)
        sampling = Sampling(*(default if value is None else value for value, default in given))  # type: ignore[arg-type]
        sampling.require_valid()
        require_prompts(input_ids)
        if attention_mask is not None and input_ids.ndim == 2 and attention_mask.shape != input_ids.shape:
            raise InputMismatchError("attention_mask: expected the shape of input_ids")
        ends = torch.tensor(self._end_tokens if eos_token_id is None else eos_token_id, dtype=torch.long).flatten()
        pad = next(one for one in (pad_token_id, self._pad_token, *ends.tolist(), 0) if one is not None)
        has_own_pad = (pad_token_id is not None or self._pad_token is not None) and pad not in ends.tolist()
        if attention_mask is None and has_own_pad and input_ids.ndim == 2 and not input_ids.is_floating_point():
            attention_mask = input_ids != pad  # as transformers infers it
        limits = range(min_new_tokens, self.max_new_tokens if max_new_tokens is None else max_new_tokens)
        generator = None if seed is None else torch.Generator(self._device).manual_seed(seed)
        return self._tokens(
            input_ids, attention_mask, partial(sampling.choose, generator=generator), limits, ends.to(self._device), pad
        )

    def signatures(self) -> list[str]:
        """Those of the first step."""
        first = (step for step in self._steps if step.stage == (PROMPT if self.start_token is None else ENCODE))
        given = ("tokens", "mask", "source", "source mask")
        trees = (
            (step.plan, {name: tree for name, tree in step.plan.arguments.items() if name in given}) for step in first
        )
        lines = (f"generate: {signature_of(plan.router.plan, arguments)}" for plan, arguments in trees)
        return list(dict.fromkeys(lines))  # plans can differ in what the caller does not pass

    def prompt_for(self, given: torch.Tensor) -> torch.Tensor:
        if self.start_token is None:
            return given.to(self._device)
        return torch.full((len(given), 1), self.start_token, device=self._device)

    def _tokens(
        self,
        given: torch.Tensor,
        given_mask: Any,
        choose: Callable[[torch.Tensor], torch.Tensor],
        limits: range,
        ends: torch.Tensor,
        pad: int,
    ) -> Iterator[torch.Tensor]:
        caches, tokens, past = GrowingCaches(), self.prompt_for(given).contiguous(), 0
        mask = torch.ones(given.shape[:2]) if given_mask is None else given_mask
        mask, values = mask.to(self._device, torch.long).contiguous(), dict[str, torch.Tensor]()
        needed = [] if mask.all() else ["mask" if self.start_token is None else "source mask"]
        if self.start_token is not None:
            values = {"source": given.to(self._device).contiguous(), "source mask": mask}
            self._run(ENCODE, values, needed, caches)
            mask = torch.ones_like(tokens)
        positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, 0)
        has_ended = torch.zeros(len(tokens), dtype=torch.bool, device=self._device)
        for count in range(limits.stop):
            steps = torch.arange(past, past + tokens.shape[1], device=self._device)
            values.update(tokens=tokens, positions=positions, mask=mask, steps=steps, past=size_carrier([past]))
            self._run(TOKEN if count else PROMPT, values, needed, caches)
            scores = values.pop("logits")[:, -1].float()
            if count < limits.start:
                scores = scores.index_fill(1, ends[ends < scores.shape[1]], -torch.inf)
            chosen = choose(scores).masked_fill(has_ended, pad)
            has_ended = has_ended | torch.isin(chosen, ends)
            past, tokens, positions = past + tokens.shape[1], chosen[:, None].clone(), positions[:, -1:] + 1
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            yield chosen
            if has_ended.all():
                return

    def _run(self, stage: str, values: dict[str, torch.Tensor], needed: list[str], caches: GrowingCaches) -> None:
        """`needed` names the masks that hide something."""
        for step in self._steps:
            if step.stage != stage or not all(name in step.feeds for name in needed):
                continue
            plan = step.plan.router.plan
            pairs = zip(step.feeds, plan.inputs, strict=True)
            inputs: list[Any] = [
                spec.zeros(plan.examples) if name == "unused" else values.get(name) for name, spec in pairs
            ]
            if all(map(_is_of_its_kind, inputs, plan.inputs)):
                sizes = plan.sizes_for([(tensor.shape, tensor.stride()) for tensor in inputs])
                if sizes is not None:
                    values.update(step.plan.run(inputs, sizes, caches))
                    return
        given = values["source" if stage == ENCODE else "tokens"]
        call = f"{'padded ' * bool(needed)}{str(given.dtype).removeprefix('torch.')}{list(given.shape)}"
        if stage == TOKEN:
            call += f" after {len(values['past'])} tokens"
        raise InputMismatchError(f"no packed plan takes {call}; {_TO_WARM_UP}")


def require_prompts(input_ids: Any) -> None:
    if not isinstance(input_ids, torch.Tensor) or input_ids.ndim < 2 or not input_ids.numel():
        raise InputMismatchError("input_ids: expected a tensor with a row for each prompt, which is not empty")


def _is_of_its_kind(tensor: torch.Tensor | None, spec: TensorSpec) -> bool:
    return tensor is not None and tensor.ndim == len(spec.shape) and tensor.dtype is getattr(torch, spec.dtype)


def collected(tokens: Iterator[torch.Tensor], prompt: torch.Tensor, streamer: Any) -> torch.Tensor:
    columns = [prompt]
    if streamer is not None:
        streamer.put(prompt.cpu())
    for token in tokens:
        columns.append(token[:, None])
        if streamer is not None:
            streamer.put(token.cpu())
    if streamer is not None:
        streamer.end()
    return torch.cat(columns, 1)
