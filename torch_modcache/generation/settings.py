"""The settings that a packed generator follows. They have transformers' names and meanings."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

DEFAULT_NEW_TOKENS = 20
_LARGEST = 2**62

# These change no token of a greedy or sampled generation.
HARMLESS = (
    *("use_cache", "cache_config", "max_cache_len", "compile_config", "disable_compile", "low_memory"),
    *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "renormalize_logits"),
    *("bos_token_id", "output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "max_matching_ngram_size", "transformers_version"),
)
# Those that are not followed, with the values besides None at which they do nothing.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p", "guidance_scale"), (1,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("remove_invalid_values", "token_healing", "is_assistant", "use_mtp"), (False,)),
    **dict.fromkeys(("return_dict_in_generate", "return_timestamps", "force_unique_generate_call"), (False,)),
    "encoder_repetition_penalty": (1,),
    "cache_implementation": ("dynamic", "static", "hybrid", "offloaded"),
}


class Lengths(NamedTuple):
    """Of a whole row, prompt included."""

    prompt: int
    least: int
    most: int


@dataclass(frozen=True)
class Settings:
    """Each default is the value at which the setting does nothing."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Sequence[int] = ()
    eos_token_id: Sequence[int] = ()
    pad_token_id: int | None = None
    decoder_start_token_id: int | None = None
    language: str | None = None
    task: str | None = None

    def updated(self, given: Mapping[str, Any]) -> "Settings":
        """None switches a setting off, as in transformers."""
        changes = {}
        for name, value in given.items():
            if name not in _KINDS:
                if changes_tokens(name, value):
                    error = ValueError if name in _IDLE_VALUES else TypeError
                    raise error(f"a packed generator cannot follow {name}; its settings are {', '.join(NAMES)}")
            elif value is None:
                changes[name] = getattr(Settings, name)
            else:
                try:
                    changes[name] = _KINDS[name].read(value.tolist() if hasattr(value, "tolist") else value)
                except TypeError:
                    raise ValueError(f"{name} must be {_KINDS[name].description}") from None
        return dataclasses.replace(self, **changes)

    def require_valid(self) -> None:
        if self.do_sample and not (self.temperature > 0 and 0 <= self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise ValueError("sampling needs a temperature above 0, and a top_p and a min_p from 0 to 1")
        if not self.repetition_penalty > 0:
            raise ValueError("repetition_penalty must be above 0")

    def lengths(self, prompt: int, position_limit: int | None) -> Lengths:
        if self.max_new_tokens is not None:
            most = prompt + self.max_new_tokens
        else:
            most = min(prompt + DEFAULT_NEW_TOKENS, position_limit or _LARGEST)
            most = most if self.max_length is None else self.max_length
            if most <= prompt:
                raise ValueError(f"the prompt has {prompt} tokens, and max_length is {most}; give max_new_tokens")
        return Lengths(prompt, self.min_length if self.min_new_tokens is None else prompt + self.min_new_tokens, most)

    @property
    def filler(self) -> int:
        """The token for a row that has ended."""
        return next(one for one in (self.pad_token_id, *self.eos_token_id, 0) if one is not None)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != getattr(Settings, name)}


def changes_tokens(name: str, value: Any) -> bool:
    """Whether a setting that is not followed would. One that is unknown is assumed to."""
    is_plain = isinstance(value, bool | int | float | str)
    return not (value is None or name in HARMLESS or (is_plain and value in _IDLE_VALUES.get(name, ())))


class _Kind(NamedTuple):
    description: str
    read: Callable[[Any], Any]  # raises TypeError


def _of_type(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds or (type(value) is int and abs(value) >= _LARGEST):
        raise TypeError
    return value


def _count(value: Any) -> int:
    if _of_type(value, int) < 0:
        raise TypeError
    return int(value)


def _tokens(value: Any) -> tuple[int, ...]:
    return tuple(_of_type(one, int) for one in ([value] if type(value) is int else _of_type(value, list, tuple, range)))


def _words(value: Any) -> tuple[tuple[int, ...], ...]:
    words = tuple(_tokens(_of_type(word, list, tuple)) for word in _of_type(value, list, tuple))
    if not all(words):
        raise TypeError
    return words


_COUNT = _Kind("a whole number of 0 or more", _count)
_NUMBER = _Kind("a number", lambda value: float(_of_type(value, int, float)))
_TOKENS = _Kind("a token or a list of tokens", _tokens)
_KINDS = {
    **dict.fromkeys(("max_new_tokens", "max_length", "min_new_tokens", "min_length", "top_k"), _COUNT),
    "do_sample": _Kind("True or False", lambda value: _of_type(value, bool)),
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), _NUMBER),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), _COUNT),
    "bad_words_ids": _Kind("a list of lists of tokens, none of them empty", _words),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "forced_eos_token_id", "eos_token_id"), _TOKENS),
    **dict.fromkeys(("forced_bos_token_id", "decoder_start_token_id"), _COUNT),
    "pad_token_id": _Kind("a token", lambda value: _of_type(value, int)),
    **dict.fromkeys(("language", "task"), _Kind("a string", lambda value: _of_type(value, str))),
}
NAMES = tuple(_KINDS)
