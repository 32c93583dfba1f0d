"""The parameters of OpenAI's requests: those that are followed, and the values at which the others ask for nothing."""

import json
from collections.abc import Collection
from typing import Any

from torch_modcache.serving.owners import OWNERS
from torch_modcache.serving.refusals import BadParameter

_LENGTHS = ("max_tokens", "max_completion_tokens")
_RANGES = {"temperature": (0, 2), "top_p": (0, 1), "min_p": (0, 1)}
_SAME_IN_GENERATE = ("seed", "top_k", "repetition_penalty", "min_new_tokens", *_RANGES)
FOR_GENERATING = ("model", "stream", "stream_options", "stop", *_LENGTHS, *_SAME_IN_GENERATE, *OWNERS)
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("echo", "store"), (False,)),
    **dict.fromkeys(("logit_bias", "metadata"), ({},)),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),  # with no tools
    "parallel_tool_calls": (False, True),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "suffix": ("",),
}


def followed_among(fields: dict[str, Any], followed: Collection[str]) -> dict[str, Any]:
    """Without those that are null. Any other that asks for something is refused."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        is_idle = value is False if name == "logprobs" else value in _IDLE_VALUES.get(name, ())  # logprobs=0 asks
        if not (name in followed or is_idle):
            only = f", except as {json.dumps(_IDLE_VALUES[name][0])}" if name in _IDLE_VALUES else ""
            raise BadParameter(name, f"is not supported by this server{only}")
    return {name: value for name, value in given.items() if name in followed}


def settings_among(given: dict[str, Any]) -> dict[str, Any]:
    """Under the names that `generate` has for them."""
    for name, (least, most) in _RANGES.items():
        if name in given and not (type(given[name]) in (int, float) and least <= given[name] <= most):
            raise BadParameter(name, f"must be a number from {least} to {most}")
    settings = {name: given[name] for name in _SAME_IN_GENERATE if name in given}
    if settings.keys() & {"top_p", "top_k", "min_p"}:  # they would otherwise do nothing for a greedy model
        settings["do_sample"] = settings.get("temperature") != 0
    for name in (name for name in _LENGTHS if name in given):
        if type(given[name]) is not int or given[name] < 1:
            raise BadParameter(name, "must be a whole number above 0")
        settings["max_new_tokens"] = given[name]
    return settings


def flag_among(given: dict[str, Any], name: str) -> bool:
    if not isinstance(value := given.get(name, False), bool):
        raise BadParameter(name, "must be true or false")
    return value


def wants_usage_in_the_stream(given: dict[str, Any]) -> bool:
    if not isinstance(options := given.get("stream_options", {}), dict):
        raise BadParameter("stream_options", "must be an object")
    if others := [name for name, value in options.items() if value and name != "include_usage"]:
        raise BadParameter(f"stream_options.{others[0]}", "is not supported by this server")
    return bool(options.get("include_usage"))
