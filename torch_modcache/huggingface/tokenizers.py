"""What `pack` reads from a tokenizer of transformers', and from a SentenceTransformer."""

from typing import Any, NamedTuple

import torch

from torch_modcache.errors import ModcacheError

VECTORS = ("sentence_embedding", "text_embeds", "embeddings", "embedding", "")  # names of a result, the best first
_NO_LIMIT = 10**9  # a tokenizer without one has a huge number


class TokenizerFacts(NamedTuple):
    definition: str  # the JSON of the library `tokenizers`
    template: str | None = None
    template_variables: dict[str, Any] = {}  # noqa: RUF012
    most_tokens: int | None = None
    truncation_side: str = "right"
    padding_side: str = "right"
    pad_token: int = 0


def facts_of(tokenizer: Any) -> TokenizerFacts:
    if hasattr(tokenizer, "to_str"):  # one of the library `tokenizers`
        truncation, padding = tokenizer.truncation or {}, tokenizer.padding or {}
        return TokenizerFacts(
            tokenizer.to_str(),
            most_tokens=truncation.get("max_length"),
            truncation_side=truncation.get("direction", "right"),
            padding_side=padding.get("direction", "right"),
            pad_token=padding.get("pad_id", 0),
        )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModcacheError(
            f"a {type(tokenizer).__name__} cannot be sealed; give a tokenizer that runs on the library tokenizers, "
            "as those from AutoTokenizer.from_pretrained mostly do"
        )
    template = tokenizer.chat_template
    return TokenizerFacts(
        tokenizer.backend_tokenizer.to_str(),
        template.get("default") if isinstance(template, dict) else template,
        dict(tokenizer.special_tokens_map),
        tokenizer.model_max_length if tokenizer.model_max_length < _NO_LIMIT else None,
        tokenizer.truncation_side,
        tokenizer.padding_side,
        tokenizer.pad_token_id or 0,
    )


def tokens_of_text(tokenizer: Any, text: str) -> list[int]:
    tokens = tokenizer.encode(text)
    if hasattr(tokens, "ids"):
        return [token for token, is_shown in zip(tokens.ids, tokens.attention_mask, strict=True) if is_shown]
    return list(tokens)


def tokens_of_chat(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"])


def is_sentence_transformer(model: Any) -> bool:
    return any(base.__name__ == "SentenceTransformer" for base in type(model).__mro__)


class SentenceEncoder:
    """A SentenceTransformer, of any version."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.tokenizer = getattr(model, "tokenizer", None)
        self.most_tokens: int | None = getattr(model, "max_seq_length", None)
        self.dimensions: int | None = model.truncate_dim
        self.default_prompt: str = model.prompts.get(model.default_prompt_name) or ""
        # Pooling that leaves a prompt out is told its length, and a plan holds only one.
        is_part_of_the_text = all(getattr(module, "include_prompt", True) for module in model.modules())
        self.prompts: dict[str, str] = {
            name: prompt or ""
            for name, prompt in model.prompts.items()
            if is_part_of_the_text or (prompt or "") == self.default_prompt
        }

    def features(self, text: str) -> dict[str, Any]:
        """As `encode` passes them to forward."""
        if hasattr(self._model, "preprocess"):
            return dict(self._model.preprocess([text], prompt=self.default_prompt or None))
        return dict(self._model.tokenize([self.default_prompt + text]))

    def encode(self, texts: list[str]) -> torch.Tensor:
        vectors: torch.Tensor = self._model.encode(texts, convert_to_tensor=True, show_progress_bar=False)
        return vectors.to("cpu", torch.float32)
