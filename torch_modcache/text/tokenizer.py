"""A tokenizer in which a caller's text never becomes a special token.

Inside it, each special token has a secret spelling. Only the output of a chat template is rewritten to use those.
"""

import functools
import json
import re
import secrets
from typing import Any

from torch_modcache.errors import InputMismatchError, ModcacheError

_TAG, _TAG_OF_A_ROLE = re.compile(r"<.+>|\[.+\]"), re.compile(r"<\|.+\|>")  # a template may build the second from parts


def _library() -> Any:
    try:
        import tokenizers
    except ImportError:
        raise ModcacheError("text needs the extra [text]: pip install 'torch-modcache[text]'") from None
    return tokenizers


class Tokenizer:
    def __init__(self, definition: str, template: str = "") -> None:
        """`definition` is the library's JSON. An added tag that the `template` spells counts as special too."""
        self._definition, data = definition, json.loads(definition)
        # Digits, which a template that changes the case of a text leaves alone.
        secret, self._separator = (f"{secrets.randbits(128):039}" for _ in range(2))
        special = [one for one in data["added_tokens"] if _is_special(one, template)]
        self._spellings = {one["content"]: f"{secret}{one['id']:09}" for one in special}
        for one in special:
            one.update(content=self._spellings[one["content"]], normalized=False, single_word=False)
        _respell(data["model"], self._spellings)
        self._encoder = _library().Tokenizer.from_str(json.dumps({**data, "truncation": None, "padding": None}))
        longest_first = sorted(self._spellings, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._escapes = {ord(spelling[0]): spelling[0] + self._separator for spelling in self._spellings}

    def truncate_to(self, most_tokens: int, side: str) -> None:
        self._encoder.enable_truncation(most_tokens, direction=side)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """With the tokens that the model has around each text."""
        return self._ids(texts, add_special_tokens=True)

    def escaped(self, text: str) -> str:
        """No special token can begin in the result, whatever a template cuts from it or joins to it."""
        return text.translate(self._escapes)

    def special_tokens_in(self, rendered: str) -> list[str]:
        return self._special.findall(rendered)

    def encode_rendered(self, rendered: str) -> list[int]:
        """The special tokens that it spells count, except in what has been `escaped`."""
        respelled = self._special.sub(lambda found: self._spellings[found[0]], rendered)
        return self._ids([respelled.replace(self._separator, "")], add_special_tokens=False)[0]

    def decode(self, tokens: list[int]) -> str:
        return str(self._decoder.decode(tokens))

    @functools.cached_property
    def _decoder(self) -> Any:
        return _library().Tokenizer.from_str(self._definition)

    def _ids(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        try:
            return [one.ids for one in self._encoder.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]
        except (TypeError, UnicodeError):
            raise InputMismatchError("a text must be a string of Unicode, with no lone surrogate") from None


def _is_special(token: dict[str, Any], template: str) -> bool:
    """A single character, such as a "!" that serves for padding, is ordinary text too."""
    spelling = token["content"]
    is_a_tag = _TAG.fullmatch(spelling) if spelling in template else template and _TAG_OF_A_ROLE.fullmatch(spelling)
    return len(spelling) > 1 and bool(token["special"] or is_a_tag)


def _respell(model: dict[str, Any], spellings: dict[str, str]) -> None:
    """The vocabulary itself may hold a special token, as a piece that text can match or merge into."""
    if isinstance(vocabulary := model["vocab"], dict):
        model["vocab"] = {spellings.get(piece, piece): number for piece, number in vocabulary.items()}
    else:
        model["vocab"] = [[spellings.get(piece, piece), score] for piece, score in vocabulary]
    if model.get("unk_token") in spellings:
        model["unk_token"] = spellings[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if spellings.keys().isdisjoint([*pair, "".join(pair)])]
