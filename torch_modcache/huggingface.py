"""All that the package knows of Hugging Face's libraries. It never imports them."""

from collections import UserDict
from typing import Any

import torch

# Where a tokenizer's output keeps its native objects, which no forward needs.
ENCODINGS = "_encodings"


def is_model_code(hook: Any) -> bool:
    """Transformers collects hidden states with hooks. They are part of its models, and are traced with them."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


def is_model_of_its_own(module: torch.nn.Module) -> bool:
    """`generate` calls such parts directly, as it does Whisper's encoder."""
    return hasattr(type(module), "main_input_name")


def is_tokenizer_output(value: Any, attributes: dict[str, Any]) -> bool:
    return isinstance(value, UserDict) and type(attributes.get(ENCODINGS)) is list


def is_place_of_loading(name: Any, value: Any) -> bool:
    """Such as `name_or_path`, which must not keep a copy of a model from finding its plans."""
    return isinstance(value, str) and any(word in str(name).lower() for word in ("path", "dir", "file", "folder"))


def is_compiler_hint(attribute: str) -> bool:
    """Static caches mark their tensors for Dynamo, which means nothing here."""
    return attribute.startswith("_dynamo")
