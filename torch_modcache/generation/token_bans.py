"""Quicker versions of transformers' logits processors that ban a fixed set of tokens.

Theirs search the whole vocabulary for every token, which for Whisper takes longer than the decoder.
"""

import functools
from typing import Any

import torch

from torch_modcache import huggingface


def with_quicker_bans(make_processors: Any) -> Any:
    """Wraps the method that gives `generate` its list of processors."""

    def make(*args: Any, **kwargs: Any) -> Any:
        processors = make_processors(*args, **kwargs)
        return type(processors)(map(_quicker, processors))

    return make


def _quicker(processor: Any) -> Any:
    kind: Any = type(processor)
    if huggingface.state_of_ban(kind) is None:
        return processor
    quick: Any = object.__new__(_quicker_class(kind))
    quick.__dict__, quick._banned = vars(processor), {}  # shared, since Whisper goes on changing its own
    quick._original = processor
    return quick


def original_of(processor: Any) -> Any:
    return processor._original if type(processor).__module__ == __name__ else processor


@functools.cache
def _quicker_class(base: type) -> type:
    state_of = huggingface.state_of_ban(base)

    def call(self: Any, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens, *conditions = state_of(self, input_ids.shape[-1])
        key = (tuple(tokens.flatten().tolist()), *conditions, scores.shape[-1], scores.device)
        if key not in self._banned:  # the original says which they are
            row = base.__call__(self, input_ids[:1], torch.zeros_like(scores[:1]))[0]
            self._banned[key] = row.isinf().nonzero()[:, 0]
        return scores.index_fill(-1, self._banned[key], -torch.inf)

    return type(
        base.__name__, (base,), {"__module__": __name__, "__call__": call, "__slots__": ("_banned", "_original")}
    )
