"""The calls of `generate` that a warm-up makes beside the user's own, so that it covers every length and batch size.

Torch treats a size of 1 specially, and transformers leaves out a mask that hides nothing, so each has plans of its own.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from torch_modcache import huggingface

_BATCH, _LENGTH, _NEW_TOKENS, _TURN = 3, 11, 3, 5  # no two are equal, or a plan might take them for one size


def other_calls(generate: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Iterator[Callable[[], Any]]:
    prompt = huggingface.prompt_of(args, kwargs)
    if prompt is None:
        return
    short = partial(generate, **huggingface.settings_for_a_rehearsal(kwargs, _NEW_TOKENS))
    name, tensor = prompt
    has_tokens = tensor.ndim == 2 and not tensor.is_floating_point()
    for batch in (1, _BATCH):
        rows = tensor[:1].repeat_interleave(batch, 0)
        if not has_tokens:
            yield partial(short, **{name: rows})
            continue
        yield partial(short, **{name: rows[:, -1:].repeat(1, 1), huggingface.MASK: torch.ones_like(rows[:, -1:])})
        for padding in (0, 2):
            tokens = rows[:, -1:].repeat(1, _LENGTH)
            mask = torch.ones_like(tokens)
            mask[0, :padding] = 0
            yield partial(short, **{name: tokens, huggingface.MASK: mask})
    if has_tokens:
        yield partial(_two_turns, short, name, tensor[:1, -1:].repeat(1, _LENGTH))


def _two_turns(generate: Callable[..., Any], name: str, tokens: torch.Tensor) -> None:
    """The second starts from the cache of the first, as in a chat."""
    first = generate(**{name: tokens, huggingface.MASK: torch.ones_like(tokens)}, return_dict_in_generate=True)
    if cache := huggingface.cache_to_go_on_from(first):
        tokens = torch.cat([first.sequences[:1], tokens[:, :_TURN]], 1)
        generate(**{name: tokens, huggingface.MASK: torch.ones_like(tokens)}, **cache)
