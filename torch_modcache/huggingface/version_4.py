"""Leads a trace through the masks of transformers 4 without reading their values.

Those functions leave out a mask that hides nothing, unless it is being traced. Version 5 takes a fake tensor for a sign
of that, and version 4 only a proxy of torch.fx. Told that it is traced, it builds the mask, which suits any padding.
"""

import ctypes
import os
import sys
from types import FrameType
from typing import Any

import torch

_CAUSAL = ("transformers.masking_utils", "_ignore_causal_mask_sdpa")
_OLDER_CAUSAL = ("transformers.modeling_attn_mask_utils", "_ignore_causal_mask_sdpa")
_BIDIRECTIONAL = ("transformers.modeling_attn_mask_utils", "_prepare_4d_attention_mask_for_sdpa")
_WARNING_OF_PADDING = ("transformers.modeling_utils", "warn_if_padding_and_no_attention_mask")
_TEST_FOR_A_PROXY = ("transformers.utils.import_utils", "is_torch_fx_proxy")
# These go on to build a causal mask from the positions, and use them for nothing else.
_BUILDERS, _POSITIONS = ("sdpa_mask_recent_torch", "_update_causal_mask"), "cache_position"


def _is_in_use() -> bool:
    return str(getattr(sys.modules.get("transformers"), "__version__", "")).startswith("4.")


def is_named_in(reason: str) -> bool:
    """Whether the reason for an eager call points at one of its files."""
    return _is_in_use() and f" at {os.path.dirname(sys.modules['transformers'].__file__ or '')}{os.sep}" in reason


def tests_for_a_proxy(module: str | None, function: str) -> bool:
    return (module, function) in (_CAUSAL, _OLDER_CAUSAL, _BIDIRECTIONAL, _TEST_FOR_A_PROXY) and _is_in_use()


def passes_for_a_proxy(frame: FrameType) -> bool:
    """What this frame is told of a fake tensor. Most that ask only avoid something which torch.fx cannot trace."""
    place, caller = _place_of(frame), frame.f_back
    if not (caller and tests_for_a_proxy(*place)):
        return False
    if place == _TEST_FOR_A_PROXY:
        return _place_of(caller) == _WARNING_OF_PADDING
    if place == _CAUSAL:
        _follow_causal(caller, **frame.f_locals)
    elif place == _OLDER_CAUSAL:
        if frame.f_locals["attention_mask"] is None:  # so there are no values to read
            return False
        _follow_older_causal(caller, **frame.f_locals)
    return True


def _place_of(frame: FrameType) -> tuple[str | None, str]:
    return frame.f_globals.get("__name__"), frame.f_code.co_name


def _follow_causal(
    builder: FrameType, padding_mask: Any, query_length: int, kv_length: int, kv_offset: int, local_attention_size: Any
) -> None:
    if padding_mask.shape[-1] > kv_length:
        padding_mask = padding_mask[:, torch.arange(kv_length, device=padding_mask.device) + kv_offset]
    _ignore_positions_as_eager_does(builder, padding_mask, query_length, kv_length, kv_offset, local_attention_size)


def _follow_older_causal(
    builder: FrameType, attention_mask: Any, query_length: int, key_value_length: int, sliding_window: Any, **_: Any
) -> None:
    if attention_mask.ndim != 4:
        _ignore_positions_as_eager_does(builder, attention_mask == 1, query_length, key_value_length, 0, sliding_window)


def _ignore_positions_as_eager_does(
    builder: FrameType, is_shown: torch.Tensor, queries: int, keys: int, first_key: int, window: int | None
) -> None:
    """Without a mask, the queries are taken for the last of the keys, whatever their positions say.

    So the graph builds its mask from those places whenever eager would have left it out.
    """
    positions = builder.f_locals.get(_POSITIONS) if builder.f_code.co_name in _BUILDERS else None
    if positions is None or not (queries == 1 or keys == queries):
        return
    is_left_out = is_shown.all()
    if window is not None:  # as a tensor, so that one plan serves either side of the window
        is_left_out = is_left_out & (positions.new_full((), keys) < window)
    last = torch.arange(queries, dtype=positions.dtype, device=positions.device) + (first_key + keys - queries)
    _set_variable(builder, _POSITIONS, torch.where(is_left_out, last, positions))


def _set_variable(frame: FrameType, name: str, value: Any) -> None:
    """Replacing the function instead would make the guards of other threads' calls fail."""
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # where `f_locals` is only a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
