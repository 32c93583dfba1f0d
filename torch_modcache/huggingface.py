"""All that the package knows of Hugging Face's libraries. It never imports them."""

from collections import UserDict
from typing import Any

import torch

# Where a tokenizer's output keeps its native objects, which no forward needs.
ENCODINGS = "_encodings"


def is_model_code(hook: Any) -> bool:
    """Transformers collects hidden states with hooks. They are part of its models, and are traced with them."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


def is_tokenizer_output(value: Any, attributes: dict[str, Any]) -> bool:
    return isinstance(value, UserDict) and type(attributes.get(ENCODINGS)) is list


def is_place_of_loading(name: Any, value: Any) -> bool:
    """Such as `name_or_path`, which must not keep a copy of a model from finding its plans."""
    return isinstance(value, str) and any(word in str(name).lower() for word in ("path", "dir", "file", "folder"))


def is_compiler_hint(attribute: str) -> bool:
    """Static caches mark their tensors for Dynamo, which means nothing here."""
    return attribute.startswith("_dynamo")


def is_pipeline(value: Any) -> bool:
    """One of diffusers', which holds several models and is no module itself."""
    return not isinstance(value, torch.nn.Module) and isinstance(getattr(type(value), "components", None), property)


def is_registry_by_model_class(namespace: dict[str, Any], name: str) -> bool:
    """This dict gains an entry for each class that is constructed. A model only looks up `str` of its own class."""
    return name == "_CAN_RECORD_REGISTRY" and _is_of_transformers(namespace) and isinstance(namespace[name], dict)


def is_registry_of_output_classes(namespace: dict[str, Any], name: str) -> bool:
    """This set gains each output class that is defined. An output only asks for its own class, and adds it."""
    return name == "_registered_model_output_types" and _is_of_transformers(namespace) and type(namespace[name]) is set


def _is_of_transformers(namespace: dict[str, Any]) -> bool:
    """Other code that imports a registry may read all of it."""
    return str(namespace.get("__name__")).startswith("transformers.")
