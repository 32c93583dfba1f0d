"""The library's penalties, bans, forced tokens, limits on sampling and greedy choice. src/interface.h has more."""

import ctypes
from array import array
from collections.abc import Sequence
from ctypes import POINTER, c_double, c_int64

import torch

from torch_modcache.native.library import library, tensor_array


class Tokens(ctypes.Structure):
    _fields_ = (("tokens", POINTER(c_int64)), ("count", c_int64))

    @classmethod
    def of(cls, tokens: Sequence[int]) -> "Tokens":
        return cls((c_int64 * len(tokens))(*tokens), len(tokens))


class TokenRules(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "prompt_length", "least_length", "most_length")),
        *((name, Tokens) for name in ("prompt_mask", "sources", "bad_words", "ends")),
        *((name, Tokens) for name in ("suppressed", "suppressed_at_first", "forced_first", "forced_last")),
        *((name, c_int64) for name in ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "do_sample", "top_k")),
        ("sorts_stably", c_int64),
        *((name, c_double) for name in ("repetition_penalty", "temperature", "top_p", "min_p")),
    )

    def scores(self, logits: torch.Tensor, sequence: torch.Tensor) -> torch.Tensor:
        """Of the token that follows each row of the sequence. They are on the CPU."""
        if not logits.ndim == sequence.ndim == 2 or not len(logits) == len(sequence) == self.rows:
            raise ValueError("the logits do not have one row for each prompt")
        scores = logits.detach().to("cpu", torch.float32, copy=True).contiguous()
        tokens, native = sequence.to("cpu", torch.long).contiguous(), library()
        rules = ctypes.byref(self)
        if native.c.modcache_adjust_scores(
            rules, tokens.data_ptr(), tokens.shape[1], scores.data_ptr(), len(scores[0])
        ):
            raise ValueError(str(native.error()))
        return scores


def library_reads(logits: torch.Tensor) -> bool:
    is_usual = logits.dtype in (torch.float32, torch.bfloat16, torch.float16) and logits.ndim in (2, 3)
    return is_usual and logits.is_cpu and logits.stride(-1) == 1


def best_tokens(logits: torch.Tensor) -> list[int]:
    """The argmax of each row in float32. Logits of more than two dimensions count only at their last position."""
    if not library_reads(logits):
        return (logits[:, -1] if logits.ndim > 2 else logits).float().argmax(-1).tolist()
    tokens, given, native = array("q", [0] * logits.shape[0]), tensor_array([logits]), library()
    if native.c.modcache_best_tokens(given.buffer_info()[0], *tokens.buffer_info()):
        raise native.error()
    return tokens.tolist()
