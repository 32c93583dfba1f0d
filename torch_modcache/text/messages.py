"""The messages of a chat, as callers give them and as a template takes them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch_modcache.errors import InputMismatchError

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
Message = dict[str, str]


def checked_messages(messages: Any) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputMismatchError('messages: expected a list such as [{"role": "user", "content": "Hello"}]')
    return [_checked(message, f"messages[{position}]") for position, message in enumerate(messages)]


def _checked(message: Any, path: str) -> Message:
    if not isinstance(message, Mapping):
        raise InputMismatchError(f"{path}: expected an object with a role and a content")
    if not isinstance(role := message.get("role"), str) or role not in _ROLES:
        raise InputMismatchError(f"{path}.role: expected one of {', '.join(_ROLES)}")
    # Clients send an earlier reply back with all its empty fields.
    if others := [name for name, value in message.items() if value and name not in ("role", "content")]:
        raise InputMismatchError(f"{path}.{others[0]} is not supported")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        parts = [part.get("text") for part in content]
        content = "\n".join(parts) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(content, str):
        raise InputMismatchError(f"{path}.content: expected a string, or a list of parts of the type text")
    return {"role": _ROLES[role], "content": content}
