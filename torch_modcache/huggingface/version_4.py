"""Where transformers 4 differs from 5 in a trace.

Before it reads a mask's values, it asks whether the mask is being traced. Version 5 takes a fake tensor as a yes, and
version 4 only a proxy of torch.fx. A yes leads to the general path, which is right for every mask.
"""

import sys
from types import FrameType

_ASKERS = {
    ("transformers.masking_utils", "_ignore_causal_mask_sdpa"),
    ("transformers.modeling_attn_mask_utils", "_ignore_causal_mask_sdpa"),
    ("transformers.modeling_attn_mask_utils", "_prepare_4d_causal_attention_mask_for_sdpa"),
    ("transformers.modeling_attn_mask_utils", "_prepare_4d_attention_mask_for_sdpa"),
    ("transformers.modeling_utils", "warn_if_padding_and_no_attention_mask"),
}
_ASKS_FOR_OTHERS = ("transformers.utils.import_utils", "is_torch_fx_proxy")


def is_in_use() -> bool:
    return str(getattr(sys.modules.get("transformers"), "__version__", "")).startswith("4.")


def may_ask_for_a_proxy(module: str | None, function: str) -> bool:
    return ((module, function) in _ASKERS or (module, function) == _ASKS_FOR_OTHERS) and is_in_use()


def asks_whether_traced(frame: FrameType) -> bool:
    """Of a frame that tests for a proxy. Others do so to avoid what only torch.fx cannot trace."""
    asker = frame.f_back if _place_of(frame) == _ASKS_FOR_OTHERS and frame.f_back else frame
    return _place_of(asker) in _ASKERS and is_in_use()


def _place_of(frame: FrameType) -> tuple[str | None, str]:
    return frame.f_globals.get("__name__"), frame.f_code.co_name
