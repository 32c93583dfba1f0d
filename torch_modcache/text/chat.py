"""The `chat` of a packed generator, and the parts of it that a server uses one by one."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from torch_modcache import huggingface
from torch_modcache.errors import InputMismatchError
from torch_modcache.generation.generator import Generator, Request
from torch_modcache.text.lengths import common_length
from torch_modcache.text.messages import checked_messages
from torch_modcache.text.replies import Reply, checked_stops
from torch_modcache.text.tokenizer import Tokenizer

MOST_NEW_TOKENS = 4096  # by default


class Prompt(NamedTuple):
    tokens: list[int]
    callers_tokens: int  # how many there are up to the end of the caller's own text
    is_chat: bool = False


class TextGenerator:
    def __init__(self, generator: Generator, definition: str, template: str | None, variables: Mapping[str, Any]):
        """`definition` is the tokenizer's, and the `variables` are the template's."""
        from torch_modcache.text.template import ChatTemplate  # Jinja would add to every program's start

        self._generator, self._tokenizer = generator, Tokenizer(definition, template or "")
        self._template = ChatTemplate(template, variables) if template else None

    def chat(self, messages: Any, *, stream: bool = False, stop: Any = None, **settings: Any) -> Any:
        """Returns the assistant's next message as text. With `stream`, it returns an iterator of its pieces.

        The text ends before any of the `stop` strings. The other settings are those of `generate`.
        """
        prompt = self.prompt_of_chat(messages)
        request = self.request(prompt, settings)
        pieces = filter(None, self._pieces(request, self.reply(prompt, request, stop)))
        return pieces if stream else "".join(pieces)

    def _pieces(self, request: Request, reply: Reply) -> Iterator[str]:
        for token in self._generator.tokens(request):
            yield reply.add(int(token))
            if reply.has_stopped:
                return
        yield reply.finish()

    def prompt_of_chat(self, given: Any) -> Prompt:
        if not (template := self._template):
            raise InputMismatchError("this model has no chat template, so it can only continue a text")
        tokenizer, messages = self._tokenizer, checked_messages(given)
        rendered = template.render(messages)
        # A template may look for tags in a message, so it gets the plain texts unless they spell a special token.
        escaped = [{**one, "content": tokenizer.escaped(one["content"])} for one in messages]
        if escaped != messages:
            rendered_safely = template.render(escaped)
            if tokenizer.special_tokens_in(rendered_safely) != tokenizer.special_tokens_in(rendered):
                messages, rendered = escaped, rendered_safely
        tokens = tokenizer.encode_rendered(rendered)
        opening = rendered[common_length(rendered, template.render(messages, opens_a_reply=False)) :]
        return Prompt(tokens, len(tokens) - len(tokenizer.encode_rendered(opening)), is_chat=True)

    def prompt_of_text(self, text: str) -> Prompt:
        (tokens,) = self._tokenizer.encode([text])
        return Prompt(tokens, len(tokens))

    def request(self, prompt: Prompt, given: Mapping[str, Any], most_new_tokens: int = MOST_NEW_TOKENS) -> Request:
        """Unless the call or the model sets a length, the reply may fill the context, up to `most_new_tokens`."""
        config, settings, length = self._generator.config, dict(given), len(prompt.tokens)
        if tensors := settings.keys() & {huggingface.MASK, *huggingface.PROMPTS}:
            raise InputMismatchError(f"{tensors.pop()} is for generate, which takes tokens")
        if not length:
            raise InputMismatchError("the prompt is empty")
        context = config.position_limit or length + most_new_tokens
        room = most_new_tokens if config.has_encoder else context - length
        if room < 1 or length > context:
            raise InputMismatchError(f"the prompt has {length} tokens, which fills the model's context of {context}")
        if settings.get("max_new_tokens") is None and settings.get("max_length") is None:
            own = config.settings.max_new_tokens or most_new_tokens
            settings["max_new_tokens"] = min(own, room, most_new_tokens)
        elif settings.get("max_new_tokens") is None:
            settings["max_new_tokens"] = None  # the model's own would overrule max_length
        if (temperature := settings.get("temperature")) is not None:
            settings.setdefault("do_sample", temperature != 0)
        tokens = torch.tensor([prompt.tokens], device="cpu")
        request = self._generator.request(tokens, attention_mask=torch.ones_like(tokens), **settings)
        if config.position_limit and request.lengths.most > config.position_limit:
            wanted = request.lengths.most - request.lengths.prompt
            raise InputMismatchError(
                f"the prompt's {length} tokens and {wanted} new ones do not fit the model's context of {context}"
            )
        return request

    def reply(self, prompt: Prompt, request: Request, stop: Any) -> Reply:
        earlier = [] if prompt.is_chat or self._generator.config.has_encoder else prompt.tokens
        return Reply(self._tokenizer, earlier, request.settings.eos_token_id, checked_stops(stop))
