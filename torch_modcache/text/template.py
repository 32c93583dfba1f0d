"""A chat template in Jinja's sandbox, with the names and rules that transformers gives to templates."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from torch_modcache.errors import InputMismatchError, ModcacheError
from torch_modcache.text.messages import Message


class _Refusal(Exception):
    """The template's own message, such as that roles must alternate."""


class _GenerationTag(jinja2.ext.Extension):
    """It marks the assistant's turns for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        """The `variables` are such as `bos_token`."""
        extensions: list[Any] = [_GenerationTag, jinja2.ext.loopcontrols]
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
        try:
            self._template = sandbox.from_string(source, {**variables, "tools": None, "documents": None})
        except jinja2.TemplateError as error:
            raise ModcacheError(f"the chat template is malformed: {error}") from None

    def render(self, messages: list[Message], opens_a_reply: bool = True) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=opens_a_reply)
        except _Refusal as refusal:
            raise InputMismatchError(f"messages: {refusal}") from None
        except Exception as error:  # whose message could quote the template
            raise InputMismatchError(f"messages: the chat template fails with {type(error).__name__}") from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)
