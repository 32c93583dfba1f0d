"""A published model for `torch-modcache pack`: how it is loaded, warmed up and compared."""

import importlib
import os
from typing import Any, NamedTuple

import torch

from torch_modcache import huggingface
from torch_modcache.api import warmup, wrap
from torch_modcache.cli.sample_texts import FOR_CHECKING, FOR_WARMING_UP
from torch_modcache.errors import ModcacheError, summarize
from torch_modcache.huggingface.tokenizers import tokens_of_chat
from torch_modcache.packing.reader import PackedModel
from torch_modcache.serving.limits import MOST_PROMPT_TOKENS

_SAFELY = {"use_safetensors": True}  # other files of weights are pickles
_AFRESH: Any = {"cache": False}  # a cached choice of precision would not be measured again
_TOKENS_COMPARED = 16  # of each reply


class Error(NamedTuple):
    share: float  # of the norm
    description: str


class PublishedEmbedder:
    def __init__(self, name: str, precision: Any) -> None:
        self._model = _library("sentence_transformers").SentenceTransformer(name, device="cpu", model_kwargs=_SAFELY)
        self.fast, self.tokenizer = (
            wrap(self._model, dynamic=True, precision=precision, **_AFRESH),
            self._model.tokenizer,
        )

    def warm_up(self) -> None:
        for texts in (FOR_WARMING_UP[:1], FOR_WARMING_UP):
            warmup(self.fast.encode, texts, show_progress_bar=False)

    def error_of(self, run: PackedModel) -> Error:
        expected = self._model.encode(FOR_CHECKING, convert_to_tensor=True, show_progress_bar=False).double()
        vectors = run.encode(FOR_CHECKING).double()
        share = float(((vectors - expected).norm(dim=1) / expected.norm(dim=1)).max())
        cosine = float(torch.cosine_similarity(vectors, expected).min())
        return Error(
            share, f"the worst of {len(vectors)} texts has an error of {share:.3%} and a cosine of {cosine:.5f}"
        )


class PublishedGenerator:
    def __init__(self, name: str, precision: Any, has_encoder: bool) -> None:
        transformers = _library("transformers")
        kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
        self._model, self._has_encoder = kind.from_pretrained(name, **_SAFELY), has_encoder
        self.fast = wrap(self._model, precision=precision, **_AFRESH)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def warm_up(self) -> None:
        prompt = self._prompt(" ".join(FOR_WARMING_UP[:3]))
        # A warm-up fills a long sliding window only for a prompt that reaches it.
        window, context = huggingface.window_of(self._model), huggingface.position_limit(self._model)
        if window and window < min(context or MOST_PROMPT_TOKENS, MOST_PROMPT_TOKENS):
            prompt = prompt.repeat(1, window // prompt.shape[1] + 1)
        elif context:
            prompt = prompt[:, : context // 2]
        lengths = {"max_new_tokens": 4, "min_new_tokens": 4}
        warmup(self.fast.generate, input_ids=prompt, attention_mask=torch.ones_like(prompt), **lengths)

    @torch.no_grad()
    def error_of(self, run: PackedModel) -> Error:
        """The plain model reads the packed one's reply, so that one other token does not change all that follows."""
        generator, logits, expected = run._contents.generator, list[torch.Tensor](), []
        assert generator
        for prompt in map(self._prompt, FOR_CHECKING[:4]):
            settings = {"max_new_tokens": _TOKENS_COMPARED, "do_sample": False}
            request = generator.request(prompt, attention_mask=torch.ones_like(prompt), **settings)
            reply = torch.stack(list(generator.tokens(request, logits)), 1)
            read = torch.cat([request.head, reply[:, :-1]], 1)
            output = self._model(prompt, decoder_input_ids=read) if self._has_encoder else self._model(read)
            expected.append(output.logits[0, -reply.shape[1] :])
        ours, theirs = (torch.cat(some).double().nan_to_num(0, 0, 0) for some in (logits, expected))
        share, same = float((ours - theirs).norm() / theirs.norm()), int((ours.argmax(1) == theirs.argmax(1)).sum())
        return Error(share, f"the logits have an error of {share:.3%}, and {same} of {len(ours)} tokens are the same")

    def _prompt(self, text: str) -> torch.Tensor:
        if not self.tokenizer.chat_template:
            return torch.tensor([self.tokenizer.encode(text)])
        return torch.tensor([tokens_of_chat(self.tokenizer, [{"role": "user", "content": text}])])


def published_model(name: str, precision: str | None) -> PublishedEmbedder | PublishedGenerator:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    transformers = _library("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        if _has_file(transformers, name, "modules.json"):
            return PublishedEmbedder(name, precision)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architectures = config.architectures or []
        if any(one.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) for one in architectures):
            return PublishedGenerator(name, precision, config.is_encoder_decoder)
    except ModcacheError:
        raise
    except Exception as error:
        raise ModcacheError(f"{name} cannot be loaded: {summarize(error)}") from None
    raise ModcacheError(
        f"{name} is a {' or '.join(architectures) or config.model_type}, and neither a SentenceTransformer nor a "
        "language model that generates; pack it from Python"
    )


def _has_file(transformers: Any, name: str, file: str) -> bool:
    try:
        return bool(transformers.utils.cached_file(name, file))
    except OSError:  # if the model itself is missing, the next step says so
        return False


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ModcacheError("packing by name needs the extra [pack]: pip install 'torch-modcache[pack]'") from None
