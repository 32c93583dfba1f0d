"""The parameters by which an application tells its users apart. Their chats never share a cache."""

import json
from typing import Any

from torch_modcache.serving.refusals import BadParameter

OWNERS = ("user", "safety_identifier", "prompt_cache_key")


def take_owner(settings: dict[str, Any]) -> str:
    """Removes those parameters from the settings."""
    given = {name: value for name in OWNERS if (value := settings.pop(name, None)) is not None}
    for name, value in given.items():
        if not isinstance(value, str) or len(value) > 256:
            raise BadParameter(name, "must be a string of at most 256 characters")
    return json.dumps(given)
