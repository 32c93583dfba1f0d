"""The language models of the benchmarks, their text, and how their tokens are timed."""

import contextlib
import functools
import sys
import time
from unittest import mock

import torch
import transformers
from deployed import paragraphs

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.lru_cache(1)
def language_model(name):
    """In bfloat16. The large one has random weights, and the shape of Llama 3.2 1B with a smaller vocabulary."""
    if name == "SmolLM2-135M":
        return transformers.AutoModelForCausalLM.from_pretrained(SMOL)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 49152}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def real_text(rows, length):
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)("\n\n".join(paragraphs()[:200])).input_ids
    return torch.tensor(ids[: rows * length]).view(rows, length)


def token_times(model, ids, tokens, clock=time.perf_counter):
    """The start, and when each greedy token is known: that is when the rules are first asked whether to stop."""
    times, must_stop = {}, transformers.MaxLengthCriteria.__call__  # by the length of the sequences

    def noting_theirs(criterion, sequences, *args, **kwargs):
        times.setdefault(sequences.shape[1], clock())
        return must_stop(criterion, sequences, *args, **kwargs)

    def noting_ours(endings, length, latest):
        times[length] = clock()
        return may_come(endings, length, latest)

    settings = {"max_new_tokens": tokens, "eos_token_id": None, "do_sample": False}
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(transformers.MaxLengthCriteria, "__call__", noting_theirs))
        if endings := getattr(sys.modules.get("torch_modcache.huggingface.token_loop"), "Endings", None):
            may_come = endings.may_come  # earlier releases ask transformers after each token
            patches.enter_context(mock.patch.object(endings, "may_come", noting_ours))
        start = clock()
        model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    assert len(times) == tokens
    return [start, *times.values()]


def perplexity(logits_of, ids):
    """`logits_of` takes one row."""
    losses = [torch.nn.functional.cross_entropy(logits_of(row)[:-1].float(), row[1:]) for row in ids]
    return torch.stack(losses).mean().exp().item()
