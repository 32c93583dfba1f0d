"""Where transformers keeps the state of dynamic rope scaling, and its update of that state, without branches."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from torch_modcache import internals

_ROPE_UTILITIES = "transformers.modeling_rope_utils"
_DECORATED_FORWARD = "dynamic_rope_update.<locals>.wrapper"


class Scaling(NamedTuple):
    """The state of one rotary embedding, for one type of layer if it tells those apart."""

    module: Any
    layer_type: str | None

    def name_of(self, attribute: str) -> str:
        return f"{self.layer_type}_{attribute}" if self.layer_type else attribute

    def get(self, attribute: str) -> Any:
        return getattr(self.module, self.name_of(attribute))

    @property
    def longest(self) -> Any:
        """The length that the present frequencies are for. Transformers keeps an int or a tensor there."""
        return getattr(self.module, self.name_of("max_seq_len_cached"), self.module.max_seq_len_cached)

    @property
    def keywords(self) -> dict[str, str]:
        return {"layer_type": self.layer_type} if self.layer_type else {}

    @property
    def attributes_read(self) -> tuple[str, ...]:
        """By `update`, beside those that the module's own forward names."""
        return "max_seq_len_cached", self.name_of("max_seq_len_cached"), "original_max_seq_len", "config"

    def make_writable(self) -> None:
        """Keeps the values, in tensors that can take any later ones."""
        frequencies, longest = self.get("inv_freq"), self.longest
        dtype = torch.promote_types(frequencies.dtype, torch.float32)  # as transformers computes new ones
        is_shared = internals.share_memory(frequencies, self.get("original_inv_freq"))
        if is_shared or frequencies.is_inference() or frequencies.dtype != dtype:
            with torch.inference_mode(False):
                setattr(self.module, self.name_of("inv_freq"), frequencies.to(dtype, copy=True))
        if not isinstance(longest, torch.Tensor) or longest.is_inference() or longest.device != frequencies.device:
            with torch.inference_mode(False):
                longest = torch.as_tensor(longest, device=frequencies.device).clone()
                setattr(self.module, self.name_of("max_seq_len_cached"), longest)

    def update(self, positions: torch.Tensor) -> bool:
        """False: nothing has been changed, since only transformers' own update would be right."""
        module, frequencies, longest = self.module, self.get("inv_freq"), self.longest
        if not isinstance(longest, torch.Tensor) or positions.device != frequencies.device:
            return False
        length, original_length = positions.max() + 1, module.original_max_seq_len
        rope_type = module.rope_type[self.layer_type] if self.layer_type else module.rope_type
        compute = sys.modules[_ROPE_UTILITIES].ROPE_INIT_FUNCTIONS[rope_type]
        scaled, attention_scaling = compute(module.config, frequencies.device, seq_len=length, **self.keywords)
        if length.dtype != longest.dtype or attention_scaling != self.get("attention_scaling"):
            return False
        grows, resets = length > longest, (length < original_length) & (longest > original_length)
        frequencies.copy_(torch.where(resets, self.get("original_inv_freq"), torch.where(grows, scaled, frequencies)))
        longest.copy_(torch.where(resets, original_length, torch.maximum(length, longest)))
        return True

    def updates_as_transformers_does(self) -> bool:
        """Tried on copies, since another version of transformers may follow other rules."""
        ours, theirs = (self._replace(module=copy.deepcopy(self.module)) for _ in range(2))
        their_update = sys.modules[_ROPE_UTILITIES].dynamic_rope_update(lambda *args, **kwargs: None)
        ours.make_writable()
        original = self.module.original_max_seq_len
        for length in (1, original, original + 1, 3 * original, 2 * original, original, original - 1, 2 * original):
            positions = torch.tensor([[0, length - 1]], device=self.get("inv_freq").device)
            their_update(theirs.module, positions, positions, **self.keywords)
            is_same = ours.update(positions) and ours.longest == theirs.longest
            if not (is_same and torch.equal(ours.get("inv_freq").double(), theirs.get("inv_freq").double())):
                return False
        return True


class Updated:
    """A rotary embedding as its forward sees it once the update has been made."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.rope_type = dict.fromkeys(module.rope_type, "default") if type(module.rope_type) is dict else "default"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def scalings_of(module: torch.nn.Module) -> list[Scaling]:
    rope_type = vars(module).get("rope_type")
    by_layer_type = rope_type if type(rope_type) is dict else {None: rope_type}
    return [Scaling(module, layer_type) for layer_type, one in by_layer_type.items() if one == "dynamic"]


def _has_the_usual_update(module: torch.nn.Module) -> bool:
    def is_the_update(function: Callable[..., Any]) -> bool:
        return hasattr(function, "__code__") and function.__code__.co_qualname == _DECORATED_FORWARD

    forward = inspect.unwrap(type(module).forward, stop=is_the_update)
    return is_the_update(forward) and "rope_type" not in inspect.unwrap(forward).__code__.co_names


def usual_scalings_in(models: Iterable[torch.nn.Module]) -> list[Scaling]:
    modules = [module for model in models for module in model.modules()] if _ROPE_UTILITIES in sys.modules else []
    return [one for module in modules for one in scalings_of(module) if _has_the_usual_update(module)]


def named_arguments(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Of a rotary embedding's forward."""
    return dict(zip(("x", "position_ids", "layer_type"), args, strict=False), **kwargs)
