"""Where Whisper's `generate` differs from that of other models."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from torch_modcache.errors import InputMismatchError
from torch_modcache.generation.settings import DEFAULT_NEW_TOKENS, Settings


class Speech(NamedTuple):
    """In a list of tokens, None stands for the language that the model detects."""

    languages: dict[str, int]  # under each spelling of each
    tasks: dict[str, int]
    default_tokens: list[int | None]  # what follows the start token if the call names no language and no task
    no_timestamps_token: int | None  # the tokens above it are timestamps

    def start_tokens(self, settings: Settings) -> list[int | None]:
        tokens = [settings.decoder_start_token_id]
        if settings.language is None and settings.task is None:
            tokens += self.default_tokens
        else:
            language = settings.language and _token_for("language", settings.language.lower(), self.languages)
            tokens += [language or None, _token_for("task", settings.task or "transcribe", self.tasks)]
        if self.no_timestamps_token not in (None, tokens[-1]):
            tokens.append(self.no_timestamps_token)
        return tokens

    def settings_for(self, own: Settings, given: Mapping[str, Any], position_limit: int) -> Settings:
        """It samples if the call has a temperature, and its `max_length` leaves out the start tokens."""
        # None switches off only the suppression of tokens.
        can_be_off = ("suppress_tokens", "begin_suppress_tokens")
        settings = own.updated({name: one for name, one in given.items() if one is not None or name in can_be_off})
        start = len(self.start_tokens(settings))
        if start + (settings.max_new_tokens or 0) > position_limit:
            raise ValueError(f"max_new_tokens can be {position_limit - start} at most")
        return dataclasses.replace(
            settings,
            do_sample=given.get("temperature") is not None and settings.temperature > 0,
            max_length=min(start + (settings.max_length or DEFAULT_NEW_TOKENS), position_limit),
        )

    def language_in(self, logits: torch.Tensor) -> torch.Tensor:
        tokens = torch.tensor(sorted(set(self.languages.values())), device=logits.device)
        return tokens[logits[:, tokens].argmax(1)]

    def require_one_segment(self, sequence: torch.Tensor) -> None:
        """After two timestamps in a row, transformers drops what follows and decodes the rest of the audio anew."""
        if self.no_timestamps_token is not None and (sequence[:, -2:] > self.no_timestamps_token).all(1).any():
            raise InputMismatchError("the model divides this audio by timestamps, which a packed generator cannot do")


def _token_for(kind: str, name: str, tokens: Mapping[str, int]) -> int:
    if name not in tokens:
        raise ValueError(f"the model has no {kind} {name!r}")
    return tokens[name]
