"""The calls of `generate` that a warm-up makes beside the user's own, so that it covers every length and batch size.

Torch treats a size of 1 specially, transformers leaves out a mask that hides nothing, and a sliding window drops rows
once it is full. So each of these has plans of its own.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from torch_modcache import huggingface

_BATCH, _LENGTH, _NEW_TOKENS, _TURN = 3, 11, 3, 5  # no two are equal, or a plan might take them for one size
_LONGEST_WINDOW = 1024  # to fill unasked, since that takes some thirty prompts of its length


def other_calls(
    model: Any, generate: Callable[..., Any], args: Any, kwargs: dict[str, Any], of_a_pipeline: bool
) -> list[Callable[[], Any]]:
    """A pipeline passes the same arguments each time, so it holds no chat by itself and never leaves its mask out."""
    prompt = huggingface.prompt_of(args, kwargs)
    if prompt is None:
        return []
    name, tensor = prompt
    settings, empty_cache = huggingface.settings_for_a_rehearsal(kwargs), huggingface.cache_in(kwargs)

    def short(rows: torch.Tensor, new_tokens: int = _NEW_TOKENS, **others: Any) -> Any:
        lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
        return generate(**{name: rows, **settings, **lengths, **copy.deepcopy(empty_cache), **others})

    def repeated(batch: int) -> Any:
        mask = kwargs.get(huggingface.MASK) if of_a_pipeline else None
        masks = {} if mask is None else {huggingface.MASK: mask[:1].repeat_interleave(batch, 0)}
        return short(tensor[:1].repeat_interleave(batch, 0), **masks)

    if tensor.ndim != 2 or tensor.is_floating_point():
        return [partial(repeated, batch) for batch in (1, _BATCH)]
    token, window = tensor[:1, -1:], huggingface.window_of(model)
    if window and window > max(_LONGEST_WINDOW, tensor.shape[1] + (kwargs.get("max_new_tokens") or 0)):
        window = None

    def cache_for_a_chat() -> dict[str, Any]:
        if empty_cache or of_a_pipeline:
            return copy.deepcopy(empty_cache)
        output = short(token, _NEW_TOKENS, **{huggingface.MASK: torch.ones_like(token)}, return_dict_in_generate=True)
        return huggingface.emptied(huggingface.cache_to_go_on_from(output), model)

    return list(_calls_on_tokens(short, cache_for_a_chat, tensor[0], window))


def _calls_on_tokens(
    generate: Callable[..., Any], new_cache: Callable[[], dict[str, Any]], row: torch.Tensor, window: int | None
) -> Iterator[Callable[[], Any]]:
    def call(batch: int, length: int, padding: int, new_tokens: int = _NEW_TOKENS, **others: Any) -> Any:
        # The user's own tokens, since a lowered precision is chosen by what it does to them.
        places = torch.arange(batch, device=row.device)[:, None] + torch.arange(-length, 0, device=row.device)
        tokens = row[places % len(row)]
        mask = torch.ones_like(tokens)
        mask[0, :padding] = 0
        return generate(tokens, new_tokens, **{huggingface.MASK: mask}, **others)

    def chat(*turns: int, new_tokens: int = _NEW_TOKENS) -> None:
        """Each turn starts from the cache of the one before."""
        cache, length = new_cache(), 0
        for turn in turns if cache else ():
            length = call(1, length + turn, 0, new_tokens, return_dict_in_generate=True, **cache).sequences.shape[1]

    for batch in (1, _BATCH):
        yield partial(call, batch, 1, 0)
        if window:
            yield partial(call, batch, max(window - 1, 1), 0)  # the longest prompt that needs no mask
        for padding in (0, 1):
            yield partial(call, batch, _LENGTH, padding)
            if window:
                yield partial(call, batch, max(window - 3, 2), padding, 7)  # from below the window to beyond it
                yield partial(call, batch, window + _LENGTH, padding)
    yield partial(chat, _LENGTH, _TURN, *((window, _TURN) if window else ()))
    if window:
        yield partial(chat, window + _LENGTH)
        yield partial(chat, max(window - 3, 2), new_tokens=7)
