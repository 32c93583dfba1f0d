"""Seals a tokenizer with a model, once the packed text side has been compared with the original."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torch_modcache import huggingface
from torch_modcache.errors import InputMismatchError, ModcacheError
from torch_modcache.generation.generator import Generator
from torch_modcache.huggingface import tokenizers
from torch_modcache.huggingface.tokenizers import SentenceEncoder, TokenizerFacts
from torch_modcache.packing.families import PlanFamily, families_of
from torch_modcache.packing.packed_plan import PackedPlan
from torch_modcache.packing.reader import Contents
from torch_modcache.packing.trees import leaves_of
from torch_modcache.reporting.journal import Journal
from torch_modcache.text.chat import TextGenerator
from torch_modcache.text.embedding import FEEDS, Embedder, EmbeddingConfig

_TEXTS = ["Where is the Station?", "  Two  spaces,\na new line and 1,234.5 €. ", "Größe, 東京, مرحبا 🙂", "word " * 20]
_CHAT = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), _TEXTS, strict=False)]
_LONGEST_TEXT_TRIED = 40_000  # in words
_MOST_ERROR, _MOST_ERROR_WHEN_ROUNDED = 0.01, 0.25  # of the norm. Wrong tokens or pooling are far off.


class SealedText(NamedTuple):
    description: dict[str, Any]  # the manifest's `text`, without the place of the tokenizer
    tokenizer: bytes


def sealed_text(model: torch.nn.Module, tokenizer: Any, loaded: Contents, journal: Journal) -> SealedText | None:
    """Without a `tokenizer`, it takes that of a SentenceTransformer, whose plans are worth packing anyway."""
    try:
        sealing = _Sealing(model, tokenizer, journal)
        return SealedText(sealing.description(loaded.entries, loaded.generator), sealing.facts.definition.encode())
    except ModcacheError as error:
        if tokenizer is not None:
            raise
        journal.warn_once("pack text", f"the packed model has no encode, because {error}")
        return None


class _Sealing:
    def __init__(self, model: torch.nn.Module, tokenizer: Any, journal: Journal) -> None:
        self._model, self._journal = model, journal
        self._encoder = SentenceEncoder(model) if tokenizers.is_sentence_transformer(model) else None
        self._tokenizer = self._encoder.tokenizer if tokenizer is None and self._encoder else tokenizer
        self.facts: TokenizerFacts = tokenizers.facts_of(self._tokenizer)

    def description(self, entries: list[PackedPlan], generator: Generator | None) -> dict[str, Any]:
        generator = None if generator and generator.config.speech else generator
        embedding = self._embedding(entries)
        if generator:
            self._require_the_same_prompts(generator)
        elif not embedding:
            raise ModcacheError(
                "no plan takes text: warm up the encode of a SentenceTransformer, the generate of a language model, "
                "or a module that takes input_ids and returns one vector for each row"
            )
        return {
            "template": self.facts.template if generator else None,
            "template_variables": self.facts.template_variables,
            "embedding": embedding and embedding._asdict(),
        }

    def _require_the_same_prompts(self, generator: Generator) -> None:
        facts = self.facts
        ours = TextGenerator(generator, facts.definition, facts.template, facts.template_variables)
        if any(ours.prompt_of_text(text).tokens != tokenizers.tokens_of_text(self._tokenizer, text) for text in _TEXTS):
            raise ModcacheError("the sealed tokenizer would give other tokens than the original")
        if facts.template and ours.prompt_of_chat(_CHAT).tokens != tokenizers.tokens_of_chat(self._tokenizer, _CHAT):
            raise ModcacheError("the sealed chat template would give other tokens than the original")

    def _embedding(self, entries: list[PackedPlan]) -> EmbeddingConfig | None:
        if not (config := next(self._candidates(entries), None)):
            return None
        family = families_of(entries)[entries[config.entry]]
        embedder = self._with_the_same_tokens(config, family)
        try:
            embedder.encode(_TEXTS[0])
            vectors = embedder.encode([*_TEXTS, _TEXTS[0]])[:-1]
        except InputMismatchError as error:
            self._journal.warn_once("pack text", f"encode will refuse some texts, because {error}")
        else:
            self._require_the_same_vectors(vectors, family)
        return embedder.config

    def _candidates(self, entries: list[PackedPlan]) -> Iterator[EmbeddingConfig]:
        facts, encoder = self.facts, self._encoder
        features = encoder.features(_TEXTS[0]) if encoder else None
        for position, plan in enumerate(entries):
            leaves = dict(plan.argument_leaves())
            feeds = {leaf["tensor"]: name for name, leaf in leaves.items() if "tensor" in leaf}
            inputs, output = plan.router.plan.inputs, _output_with_vectors(plan)
            takes_tokens = huggingface.TOKENS in feeds.values() and set(feeds.values()) <= set(FEEDS)
            is_usual = len(feeds) == len(inputs) and all(spec.dtype == "int64" for spec in inputs)
            if not (takes_tokens and is_usual) or output is None or (features and not _are_those_of(features, leaves)):
                continue
            most_tokens = (encoder and encoder.most_tokens) or facts.most_tokens
            yield EmbeddingConfig(
                position,
                [feeds[number] for number in range(len(inputs))],
                output,
                most_tokens or huggingface.position_limit(self._model),
                facts.truncation_side,
                facts.padding_side,
                facts.pad_token,
                *((encoder.prompts, encoder.default_prompt, encoder.dimensions) if encoder else ({},)),
            )

    def _with_the_same_tokens(self, config: EmbeddingConfig, family: PlanFamily) -> Embedder:
        """Some versions of sentence-transformers strip a text or lower its case before the tokenizer sees it."""
        embedder, texts = Embedder(config, self.facts.definition, family.outputs), list(_TEXTS)
        if self._encoder:
            texts.append("one two " * min(config.most_tokens or 1, _LONGEST_TEXT_TRIED) + "three")
            expected = [self._encoder.features(text)[huggingface.TOKENS][0].tolist() for text in texts]
        else:
            whole = {text: tokenizers.tokens_of_text(self._tokenizer, text) for text in texts}
            texts = [text for text, tokens in whole.items() if len(tokens) <= (config.most_tokens or len(tokens))]
            expected = [whole[text] for text in texts]
        for strips, lowers_case in ((False, False), (True, False), (True, True)):
            embedder.config = config._replace(strips=strips, lowers_case=lowers_case)
            if embedder.tokens_of(texts) == expected:
                return embedder
        raise ModcacheError("the sealed tokenizer would give other tokens than the model's own")

    def _require_the_same_vectors(self, vectors: torch.Tensor, family: PlanFamily) -> None:
        if self._encoder:
            expected = self._encoder.encode(_TEXTS)
            most_error = _MOST_ERROR_WHEN_ROUNDED if any(plan.is_rounded for plan in family.plans) else _MOST_ERROR
            if expected.shape != vectors.shape or (vectors - expected).norm() > most_error * expected.norm():
                raise ModcacheError("the packed encode would give other vectors than the model's own")


def _output_with_vectors(plan: PackedPlan) -> int | None:
    specs = plan.output_specs
    leaves = {path: leaf["tensor"] for path, leaf in leaves_of(plan.result_tree, "", True) if "tensor" in leaf}
    named = (leaves[name] for name in tokenizers.VECTORS if name in leaves)
    return next((one for one in named if len(specs[one].shape) == 2 and type(specs[one].shape[1]) is int), None)


def _are_those_of(features: dict[str, Any], leaves: dict[str, Any]) -> bool:
    """A plan for another task or prompt has other values. Older versions add the prompt's length later."""
    names = leaves.keys() - {"prompt_length"} | (features.keys() & {"prompt_length"})
    values = ((leaves.get(name, {}), features[name]) for name in features if not torch.is_tensor(features[name]))
    return names == features.keys() and all(leaf.get("value") == value for leaf, value in values)
