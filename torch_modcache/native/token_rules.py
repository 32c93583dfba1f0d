"""The library's penalties, bans, forced tokens and limits on sampling. src/interface.h describes the fields."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_double, c_int64

import torch

from torch_modcache.native.library import library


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
