"""Draws dropout's masks with vector instructions. The masks, and the generator afterwards, are the same as torch's."""

import ctypes
import math
from functools import cache
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.native.library import library, why_missing
from torch_modcache.process.concurrency import new_lock

_WORDS, _BITS = 624, 53
_FEWEST_DRAWS = 4096  # that pay for copying the generator's state
_lock = new_lock()
# Once another thread has been seen to draw, only torch's own lock is good enough.
_is_contended = False


class _State(ctypes.Structure):
    """The start of a generator's `get_state()`."""

    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("left", ctypes.c_int32),  # one more than the words that are not spent
        ("is_seeded", ctypes.c_int32),
        ("next", ctypes.c_uint64),
        ("words", ctypes.c_uint64 * _WORDS),
    )


def call_with_quick_draws(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """For an interpreter."""
    if operator is torch.ops.aten.bernoulli.p and not kwargs:
        like, share = args
        is_mask = like.is_cpu and like.dtype is torch.bool and like.is_contiguous() and 0 < share < 1
        if is_mask and like.numel() >= _FEWEST_DRAWS and not _is_contended and draws_as_torch_does():
            mask = torch.empty_like(like)
            if _filled(mask, share, torch.default_generator):
                return mask
    return operator(*args, **kwargs)


def _filled(mask: torch.Tensor, share: float, generator: torch.Generator) -> bool:
    """False: another thread has used the generator meanwhile, so these draws are not ours."""
    global _is_contended
    after = generator.get_state()
    before = _bytes_of(after)
    state, bound = _State.from_address(after.data_ptr()), math.ceil(math.ldexp(share, _BITS))
    used = library().c.modcache_draw_mask(state.words, _WORDS + 1 - state.left, bound, mask.data_ptr(), mask.numel())
    state.left, state.next = _WORDS + 1 - used, used
    with _lock:
        if _bytes_of(generator.get_state()) == before:
            generator.set_state(after)
            return True
    _is_contended = True
    return False


def _bytes_of(state: torch.Tensor) -> bytes:
    """An operator of torch's would let other threads run."""
    return ctypes.string_at(state.data_ptr(), len(state))


@cache
def draws_as_torch_does() -> bool:
    """Some builds of torch draw with MKL's generator."""
    with internals.no_modes():
        ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
        if why_missing() or len(ours.get_state()) < ctypes.sizeof(_State):
            return False
        mask = torch.empty(_FEWEST_DRAWS + 1, dtype=torch.bool, device="cpu")
        is_same = _filled(mask, 0.7, ours) and torch.equal(mask, torch.bernoulli(mask, 0.7, generator=theirs))
        return is_same and torch.equal(*(torch.rand(_WORDS, generator=one, device="cpu") for one in (ours, theirs)))
