"""A model by name, with keyword arguments to call it with."""

import os
from typing import Any

import torch

from torch_modcache.demo.model import VOCABULARY, Transformer
from torch_modcache.errors import ModcacheError, summarize


def load_example(name: str | None, tokens: int = 32) -> tuple[torch.nn.Module, dict[str, Any]]:
    """`name` is a Hugging Face model or folder, or None for the built-in transformer."""
    torch.manual_seed(0)
    if name is None:
        return Transformer().eval(), {"input_ids": torch.randint(VOCABULARY, (1, tokens))}
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        import transformers
    except ImportError:
        raise ModcacheError("--model needs transformers: pip install transformers") from None

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        architecture = (config.architectures or [""])[0]
        has_head = architecture.endswith(("ForCausalLM", "LMHeadModel", "Classification"))
        kind = getattr(transformers, architecture, None) if has_head else None
        model = (kind or transformers.AutoModel).from_pretrained(name, dtype=torch.float32, use_safetensors=True)
    except (OSError, ValueError) as error:
        raise ModcacheError(f"cannot load {name}: {summarize(error)}") from error
    inputs = _inputs(model.main_input_name, config, tokens)
    if config.is_encoder_decoder:
        model = model.get_encoder()
    elif model.can_generate():
        inputs["use_cache"] = False
    return model.eval(), inputs


def _inputs(main_input: str, config: Any, tokens: int) -> dict[str, Any]:
    if main_input == "input_ids":
        ids = torch.randint(config.vocab_size, (1, tokens))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if main_input == "pixel_values":
        side = getattr(config, "image_size", 224)
        return {"pixel_values": torch.randn(1, getattr(config, "num_channels", 3), side, side)}
    if main_input == "input_features":
        return {"input_features": torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)}
    if main_input == "input_values":
        return {"input_values": torch.randn(1, 16000)}
    raise ModcacheError(f"the demo cannot make up a value for the model's input {main_input!r}")
