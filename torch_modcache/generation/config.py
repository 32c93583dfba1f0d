"""All that a packed generator knows of its model besides the plans, as read from the model or from a file."""

import sys
from typing import Any, NamedTuple

from torch_modcache import huggingface
from torch_modcache.errors import ModcacheError, UnsupportedFileError
from torch_modcache.generation.settings import DEFAULT_NEW_TOKENS, NAMES, Settings, changes_tokens
from torch_modcache.generation.speech import Speech

_DEFAULT_TOP_K = 50
_OF_WHISPER = (
    *("return_timestamps", "force_unique_generate_call"),
    *("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold"),
)


class GenerationConfig(NamedTuple):
    settings: Settings
    has_encoder: bool
    infers_mask: bool = True  # from the pad tokens, in a call that has no mask
    position_limit: int | None = None  # bounds the default length
    restart_length: int | None = None  # a cache of this length is dropped, and the whole row is read again
    speech: Speech | None = None

    @classmethod
    def of(cls, model: Any) -> "GenerationConfig":
        """Refuses a model with a setting that a packed generator does not follow."""
        theirs, is_whisper = getattr(model, "generation_config", None), huggingface.is_whisper(model)
        values = {name: value for name, value in getattr(theirs, "__dict__", {}).items() if value is not None}
        # A model may keep anything else there. If its own `generate` reads that, the comparison with it tells.
        standard = [*(vars(type(theirs)()) if values else ()), *(_OF_WHISPER if is_whisper else ())]
        others = (name for name in standard if name not in (*NAMES, "return_dict_in_generate") and name[0] != "_")
        if refused := [name for name in others if changes_tokens(name, values.get(name))]:
            listed, are = ", ".join(refused), "them" if refused[1:] else "it"
            raise ModcacheError(
                f"a packed generator cannot follow the model's {listed}, so it would give other tokens; "
                f"to pack without {are}, set {are} to None in model.generation_config and warm up again"
            )
        has_encoder = huggingface.encoder_of(model) is not None
        defaults = {"top_k": _DEFAULT_TOP_K, "decoder_start_token_id": values.get("bos_token_id")}
        unread = [*(() if is_whisper else ("language", "task")), *(() if has_encoder else ["decoder_start_token_id"])]
        followed = {name: value for name, value in (defaults | values).items() if name in NAMES and name not in unread}
        try:
            settings = Settings().updated(followed)
        except ValueError as error:
            raise ModcacheError(f"a packed generator cannot follow the model's generation_config: {error}") from None
        return cls(
            settings,
            has_encoder,
            position_limit=huggingface.position_limit(model),
            restart_length=huggingface.restart_length(model),
            speech=_speech_of(model) if is_whisper else None,
        )

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "settings": self.settings.to_json(), "speech": self.speech and self.speech._asdict()}

    @classmethod
    def from_sampling_only(cls, data: dict[str, Any]) -> "GenerationConfig":
        """As a manifest of version 2 has it."""
        return cls(_settings_of_version_2(data), has_encoder=data["start_token"] is not None)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "GenerationConfig":
        if not data["settings"].keys() <= set(NAMES):
            raise UnsupportedFileError("the packed model has a setting that this torch-modcache lacks; upgrade it")
        fields = {name: data[name] for name in cls._fields}
        fields["settings"] = Settings().updated(data["settings"])
        fields["speech"] = data["speech"] and Speech(**data["speech"])
        return cls(**fields)


def _settings_of_version_2(data: dict[str, Any]) -> Settings:
    renamed = {"eos_token_id": "end_tokens", "pad_token_id": "pad_token", "decoder_start_token_id": "start_token"}
    values = {name: data[renamed.get(name, name)] for name in ("do_sample", "temperature", "top_k", "top_p", *renamed)}
    most = data.get("max_new_tokens")  # the default was stored too, and must not overrule a call's max_length
    return Settings().updated({**values, "max_new_tokens": None if most == DEFAULT_NEW_TOKENS else most})


def _speech_of(model: Any) -> Speech:
    config = model.generation_config
    tokens = dict(getattr(config, "lang_to_id", None) or {})
    names = getattr(sys.modules.get(huggingface.WHISPER_TOKENIZER), "TO_LANGUAGE_CODE", {})
    codes = {**{code: code for code in names.values()}, **names}
    languages = tokens | {name: tokens[f"<|{code}|>"] for name, code in codes.items() if f"<|{code}|>" in tokens}
    forced = getattr(config, "forced_decoder_ids", None) or getattr(model.config, "forced_decoder_ids", None) or []
    first, *rest = [token for _, token in forced] if forced and forced[0][0] == 1 else [None]
    default_tokens = [*([first] if languages or first is not None else []), *(one for one in rest if one is not None)]
    tasks = dict(getattr(config, "task_to_id", None) or {})
    return Speech(languages, tasks, default_tokens, getattr(config, "no_timestamps_token_id", None))
