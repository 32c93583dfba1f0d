"""Small models of transformers' that generate, with random weights."""

import torch
import transformers

_SIZES = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "initializer_range": 0.2,
}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
_GPT2 = {"vocab_size": 50, "n_embd": 32, "n_layer": 3, "n_head": 2, "initializer_range": 0.2}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 3, "num_heads": 4, "decoder_start_token_id": 0}
_MAKERS = {
    "llama": lambda **settings: transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**_SIZES, **settings})),
    "sliding window": lambda **settings: transformers.MistralForCausalLM(
        transformers.MistralConfig(**{**_SIZES, "sliding_window": 6, **settings})
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**_GPT2, bos_token_id=1, eos_token_id=1, pad_token_id=0)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=50, **_T5)),
}
IS_VERSION_4 = transformers.__version__.startswith("4.")
CACHE = "past_key_values" if IS_VERSION_4 else "cache"  # among the arguments and the results of `generate`
NAMES = list(_MAKERS)
GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}


def language_model(name, **settings):
    return _MAKERS[name](**settings).eval()


def prompt(rows, length, padding=0):
    ids, mask = torch.randint(3, 50, (rows, length)), torch.ones(rows, length, dtype=torch.long)
    ids[0, :padding] = mask[0, :padding] = 0
    return {"input_ids": ids, "attention_mask": mask}


def with_cache(cache):
    return {CACHE: cache}
