"""The text side of a packed model, as its file describes it. Nothing is parsed until it is used."""

from functools import cached_property
from typing import Any

from torch_modcache.encryption import fields
from torch_modcache.generation.generator import Generator
from torch_modcache.packing.families import families_of
from torch_modcache.packing.packed_plan import PackedPlan
from torch_modcache.text.chat import TextGenerator
from torch_modcache.text.embedding import Embedder, EmbeddingConfig


class PackedText:
    def __init__(self, data: Any, code: memoryview, entries: list[PackedPlan], generator: Generator | None) -> None:
        """`data` is the manifest's `text`."""
        start = fields.as_integer(data["start"], "start of the tokenizer", 0, len(code))
        stop = fields.as_integer(data["stop"], "end of the tokenizer", start, len(code))
        self._definition = str(code[start:stop], "utf-8")
        self._template, self._variables = data["template"], dict(data["template_variables"])
        self._generator = generator if generator and not generator.config.speech else None
        self._embedding = data["embedding"] and EmbeddingConfig(**data["embedding"])
        self.embedding_plans = self._embedding and families_of(entries)[entries[self._embedding.entry]]
        self.can_chat = bool(self._generator and self._template)

    @cached_property
    def embedder(self) -> Embedder | None:
        return self._embedding and Embedder(self._embedding, self._definition, self.embedding_plans.outputs)

    @cached_property
    def generator(self) -> TextGenerator | None:
        if not self._generator:
            return None
        return TextGenerator(self._generator, self._definition, self._template, self._variables)
