"""The private names and special cases of Hugging Face's libraries. Nothing in this folder imports them."""

from collections import UserDict
from pathlib import PurePath
from typing import Any

import torch

from torch_modcache.packages import Packages

# Where a tokenizer's output keeps its native objects, which no forward needs.
ENCODINGS = "_encodings"
# The method that calls forward once for each token.
GENERATE = "generate"
TOKENS, MASK = "input_ids", "attention_mask"
PROMPTS = ("inputs", "input_ids", "input_features", "input_values", "pixel_values")
CALLERS_OF_MODELS = ("transformers", "diffusers")
_TRANSFORMERS = Packages("transformers")
_PLACES_OF_LOADING = ("name_or_path", "_name_or_path", "base_model_name_or_path", "tokenizer_name_or_path")
_CACHES = ("cache", "past_key_values")  # the name has changed between versions
_NOT_FOR_A_REHEARSAL = ("max_length", "min_length", "stopping_criteria", "return_dict_in_generate")


def is_model_code(hook: Any) -> bool:
    """Transformers collects hidden states with hooks. They are part of its models, and are traced with them."""
    return getattr(hook, "__module__", "") in _TRANSFORMERS


def is_tokenizer_output(value: Any, attributes: dict[str, Any]) -> bool:
    return isinstance(value, UserDict) and type(attributes.get(ENCODINGS)) is list


def is_place_of_loading(name: Any, value: Any) -> bool:
    """Such an attribute must not keep a copy of a model from finding its plans."""
    return isinstance(value, str | PurePath) and name in _PLACES_OF_LOADING


def is_config_of_diffusers(value: Any) -> bool:
    """It is a dict, and has each item as an attribute too."""
    return (type(value).__module__, type(value).__name__) == ("diffusers.configuration_utils", "FrozenDict")


def is_compiler_hint(attribute: str) -> bool:
    """Static caches mark their tensors for Dynamo, which means nothing here."""
    return attribute.startswith("_dynamo_")


def is_class_of_transformers(kind: type) -> bool:
    """Or one derived from theirs."""
    return any(base.__module__ in _TRANSFORMERS for base in kind.__mro__)


def is_registry_by_model_class(namespace: dict[str, Any], name: str) -> bool:
    """This dict gains an entry for each class that is constructed. A model only looks up `str` of its own class."""
    return name == "_CAN_RECORD_REGISTRY" and _is_of_transformers(namespace) and isinstance(namespace[name], dict)


def is_registry_of_output_classes(namespace: dict[str, Any], name: str) -> bool:
    """This set gains each output class that is defined. An output only asks for its own class, and adds it."""
    return name == "_registered_model_output_types" and _is_of_transformers(namespace) and type(namespace[name]) is set


def _is_of_transformers(namespace: dict[str, Any]) -> bool:
    """Other code that imports a registry may read all of it."""
    return namespace.get("__name__") in _TRANSFORMERS


def can_generate(model: Any) -> bool:
    return hasattr(type(model), GENERATE) and hasattr(model, "generation_config")


def prompt_of(args: Any, kwargs: dict[str, Any]) -> tuple[str, torch.Tensor] | None:
    """From the arguments of `generate`, with its name. None if it has others that must fit it, except for a mask."""
    given = {**dict(zip(("inputs", "other"), args, strict=False)), **kwargs}
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor) and name != MASK}
    is_alone = len(tensors) == 1 and "other" not in given and all(map(_is_empty, cache_in(given).values()))
    return next(((name, one) for name, one in tensors.items() if name in PROMPTS and is_alone and one.numel()), None)


def without_a_streamer(kwargs: dict[str, Any]) -> dict[str, Any]:
    """No plan depends on one, and whoever reads from it would take a rehearsal for the answer."""
    return {name: value for name, value in kwargs.items() if name != "streamer"}


def settings_for_a_rehearsal(kwargs: dict[str, Any]) -> dict[str, Any]:
    left_out = (*PROMPTS, MASK, *_CACHES, *_NOT_FOR_A_REHEARSAL)
    return {name: value for name, value in kwargs.items() if name not in left_out}


def cache_in(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in _CACHES if kwargs.get(name) is not None}


def _is_empty(cache: Any) -> bool:
    return hasattr(cache, "get_seq_length") and not cache.get_seq_length()


def emptied(caches: dict[str, Any], model: Any) -> dict[str, Any]:
    """As a chat starts with it. `generate` marks a cache that it is given, so that one has a plan of its own."""
    return {name: type(cache)(config=model.config) for name, cache in caches.items()}


def window_of(model: Any) -> int | None:
    """How many tokens its layers with a sliding window see."""
    config = getattr(model, "config", None)
    window = getattr(getattr(config, "text_config", config), "sliding_window", None)
    return window if isinstance(window, int) else None


def cache_to_go_on_from(output: Any) -> dict[str, Any]:
    """As an argument of `generate`. An encoder-decoder has none, since it starts afresh for each input."""
    is_decoder_only = type(output).__name__ == "GenerateDecoderOnlyOutput"
    return next(({name: output[name]} for name in _CACHES if is_decoder_only and name in output), {})


# What a packed generator calls forward's arguments and results.
_DECODER_FEEDS = {"input_ids": "tokens", "position_ids": "positions", MASK: "mask", "cache_position": "steps"}
_AFTER_AN_ENCODER = {f"decoder_{name}": feed for name, feed in _DECODER_FEEDS.items()} | {
    **{MASK: "source mask", "encoder_outputs.last_hidden_state": "encoded", "cache_position": "steps"}
}
_ENCODER_FEEDS = {**dict.fromkeys(PROMPTS, "source"), MASK: "source mask"}
LOGITS, ENCODED = "logits", "last_hidden_state"
# Arguments of forward that hold the generation's own state, or only choose what else it returns.
NOT_FOR_THE_LOGITS = (
    *(*_CACHES, "encoder_outputs", "use_cache", "return_dict", "logits_to_keep"),
    *("output_attentions", "output_hidden_states"),
)
LOGGER = "transformers"
WHISPER_TOKENIZER = "transformers.models.whisper.tokenization_whisper"
_MODELS_THAT_RESTART = ("phi3", "phimoe", "phi4_multimodal")


def encoder_of(model: Any) -> Any:
    return model.get_encoder() if getattr(getattr(model, "config", None), "is_encoder_decoder", False) else None


def feed_for(path: str, model: Any, is_encoder: bool) -> str | None:
    """`path` leads from forward's keyword arguments to a tensor or a number."""
    name, _, rest = path.partition(".")
    if name in _CACHES:
        return "past" if rest.rpartition(".")[2] == "cumulative_length" else f"cache.{rest}"
    if path == MASK and is_whisper(model):  # which takes one and never reads it
        return None
    has_encoder = encoder_of(model) is not None
    return (_ENCODER_FEEDS if is_encoder else _AFTER_AN_ENCODER if has_encoder else _DECODER_FEEDS).get(path)


def is_window(feed: str | None) -> bool:
    return bool(feed and feed.rpartition(".")[2] == "sliding_window")


def is_size_of_a_static_cache(feed: str | None) -> bool:
    return bool(feed and feed.rpartition(".")[2] == "max_cache_len")


def _from_config(model: Any, name: str) -> Any:
    return getattr(getattr(model, "config", None), name, None)


def is_whisper(model: Any) -> bool:
    return bool(_from_config(model, "model_type") == "whisper" and encoder_of(model) is not None)


def position_limit(model: Any) -> int | None:
    limit = _from_config(model, "max_target_positions" if is_whisper(model) else "max_position_embeddings")
    return limit if isinstance(limit, int) and limit > 0 else None


def restart_length(model: Any) -> int | None:
    """Past it, these models switch to the long factors of their rotary embedding, and so fill their cache again."""
    restarts = _from_config(model, "model_type") in _MODELS_THAT_RESTART
    return _from_config(model, "original_max_position_embeddings") if restarts else None


def vocabulary_size(model: Any) -> int:
    """Of the tokens in a prompt."""
    reader = model if encoder_of(model) is None else encoder_of(model)
    try:
        return len(reader.get_input_embeddings().weight)
    except (AttributeError, NotImplementedError):
        return int(_from_config(model, "vocab_size") or 2)


# The module, the class and the method by which `generate` decides to hand decoding to torch.compile.
AUTO_COMPILE = ("transformers.generation.utils", "GenerationMixin", "_valid_auto_compile_criteria")
LIST_OF_PROCESSORS = "_get_logits_processor"
# All that decides which tokens each of these processors bans, from the processor and the length so far.
_BANS: dict[str, Any] = {
    "SuppressTokensLogitsProcessor": lambda ban, _: (ban.suppress_tokens,),
    "SuppressTokensAtBeginLogitsProcessor": lambda ban, length: (ban.begin_suppress_tokens, length == ban.begin_index),
    "MinLengthLogitsProcessor": lambda ban, length: (ban.eos_token_id, length < ban.min_length),
    "MinNewTokensLengthLogitsProcessor": lambda ban, length: (
        ban.eos_token_id,
        length - ban.prompt_length_to_skip < ban.min_new_tokens,
    ),
}


def state_of_ban(processor_class: type) -> Any:
    is_theirs = processor_class.__module__ == "transformers.generation.logits_process"
    return _BANS.get(processor_class.__name__) if is_theirs else None


def initialiser_in(innermost_first: list[Any]) -> Any:
    """The function by which the nearest model of transformers' fills one of its modules, buffers included."""
    return next((one._init_weights for one in innermost_first if hasattr(type(one), "_init_weights")), None)
