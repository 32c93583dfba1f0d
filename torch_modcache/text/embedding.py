"""The `encode` of a packed embedder."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy
import torch

from torch_modcache import huggingface
from torch_modcache.errors import InputMismatchError
from torch_modcache.text.lengths import groups_by_length
from torch_modcache.text.tokenizer import Tokenizer

FEEDS = (huggingface.TOKENS, huggingface.MASK, "token_type_ids")
_MOST_ROWS = 128


class EmbeddingConfig(NamedTuple):
    """docs/format.md explains the fields."""

    entry: int
    feeds: list[str]
    output: int
    most_tokens: int | None
    truncation_side: str
    padding_side: str
    pad_token: int
    prompts: dict[str, str]
    default_prompt: str = ""
    dimensions: int | None = None
    strips: bool = False
    lowers_case: bool = False


class Embedder:
    def __init__(self, config: EmbeddingConfig, definition: str, run: Callable[[list[torch.Tensor]], Any]) -> None:
        """`definition` is the tokenizer's. `run` takes a plan's inputs, and returns its outputs."""
        self.config, self._tokenizer, self._run = config, Tokenizer(definition), run
        if config.most_tokens:
            self._tokenizer.truncate_to(config.most_tokens, config.truncation_side)

    def encode(self, texts: str | Iterable[str], *, prompt_name: str | None = None) -> torch.Tensor:
        """Returns a row for each text, or one vector for a lone string, in float32 on the CPU.

        A text that is too long is cut, as by the model itself. `prompt_name` chooses one of the model's prompts.
        """
        rows = self.tokens_of(listed_texts(texts), prompt_name)
        vectors: dict[int, numpy.ndarray] = {}
        for group in self._groups(list(map(len, rows))):
            outputs = self._run(self.inputs_for([rows[position] for position in group]))
            vectors.update(zip(group, self.finished(outputs[self.config.output]), strict=True))
        if not rows:
            return torch.empty(0, 0, device="cpu")
        stacked = torch.from_numpy(numpy.stack([vectors[position] for position in range(len(rows))]))
        return stacked[0] if isinstance(texts, str) else stacked

    def tokens_of(self, texts: list[str], prompt_name: Any = None) -> list[list[int]]:
        config = self.config
        if prompt_name is not None and not (isinstance(prompt_name, str) and prompt_name in config.prompts):
            raise InputMismatchError(f"prompt_name: expected {' or '.join(map(repr, config.prompts)) or 'none'}")
        prompt = config.default_prompt if prompt_name is None else config.prompts[prompt_name]
        texts = [prompt + text for text in texts]
        texts = [text.strip() for text in texts] if config.strips else texts
        rows = self._tokenizer.encode([text.lower() for text in texts] if config.lowers_case else texts)
        if not all(rows):
            raise InputMismatchError(f"text {rows.index([])} has no tokens, so it has no embedding")
        return rows

    def inputs_for(self, rows: list[list[int]]) -> list[torch.Tensor]:
        length = max(map(len, rows))
        tokens, mask, _ = arrays = numpy.zeros((len(FEEDS), len(rows), length), numpy.int64)
        tokens.fill(self.config.pad_token)
        for number, row in enumerate(rows):
            place = slice(length - len(row), None) if self.config.padding_side == "left" else slice(len(row))
            tokens[number, place], mask[number, place] = row, 1
        return [torch.from_numpy(arrays[FEEDS.index(feed)]) for feed in self.config.feeds]

    def finished(self, vectors: torch.Tensor) -> numpy.ndarray:
        return vectors.float().numpy(force=True)[:, : self.config.dimensions]

    def _groups(self, lengths: list[int]) -> list[list[int]]:
        """A model that takes no mask would read the padding."""
        return groups_by_length(lengths, _MOST_ROWS if huggingface.MASK in self.config.feeds else 1)


def listed_texts(texts: Any) -> list[str]:
    listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | bytes | dict) else [texts]
    if not all(isinstance(text, str) for text in listed):
        raise InputMismatchError("texts: expected a string or a list of strings")
    return listed
