"""Everything that a caller can see of one run of a call, in a form that can be compared with another run."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from torch_modcache import huggingface
from torch_modcache.guards.structure import Flattened, describe
from torch_modcache.spans import repeated_to

# Training keeps only a summary of a larger tensor, so that a comparison needs no more memory than a subgraph.
_LARGEST_KEPT_WHOLE = 2**16
_GRADIENT_OF = "the gradient of "
_SUMMARY_WIDTH = 4099  # a prime, so that it lines up with no dimension


class Behaviour(NamedTuple):
    facts: dict[str, str]  # each under a name that completes "... differs"
    tensors: dict[str, torch.Tensor]

    @property
    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name.startswith(_GRADIENT_OF)}

    def first_other_fact(self, other: "Behaviour") -> str | None:
        for name in {**other.facts, **self.facts}:
            if self.facts.get(name) != other.facts.get(name):
                return f"{name} differs"
        return None


def behaviour_of(
    outcome: Flattened,
    results: Sequence[torch.Tensor],
    sources: Mapping[str, torch.Tensor],
    changed: Sequence[str],
    with_strides: bool,
) -> Behaviour:
    """`results` are the outcome's tensors. `sources` are the inputs and weights by name. Some have `changed`."""
    facts = {"the result's structure": describe((outcome.outline, tuple(outcome.leaves)))}
    owners = {tensor.untyped_storage(): (name, tensor) for name, tensor in reversed(list(sources.items()))}
    tensors = {name: sources[name].detach() for name in changed}
    for position, tensor in enumerate(results):
        name = f"result {position}"
        tensors[name] = tensor.detach()
        facts[f"the shape, dtype or device of {name}"] = f"{tensor.shape} {tensor.dtype} {tensor.device}"
        facts[f"whether {name} has gradients"] = str(tensor.requires_grad)
        attributes = [one for one in vars(tensor) if not huggingface.is_compiler_hint(one)]
        facts[f"what attributes {name} has"] = str(attributes)
        if tensor.numel() and tensor.layout is torch.strided and not tensor.is_nested:
            owner, base = owners.setdefault(tensor.untyped_storage(), (name, tensor))
            facts[f"what {name} shares memory with"] = f"{owner} {tensor.storage_offset() - base.storage_offset()}"
            if with_strides:
                facts[f"the layout of {name}"] = str(
                    [n for n, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
                )
    return Behaviour(facts, tensors)


def with_gradients(
    behaviour: Behaviour, results: Sequence[torch.Tensor], leaves: Mapping[str, torch.Tensor]
) -> Behaviour:
    """Sends the same made-up gradients back from every result. The `leaves` must be nobody else's."""
    tensors = {name: _summary(tensor) for name, tensor in behaviour.tensors.items()}

    def take(name: str, leaf: torch.Tensor) -> None:
        assert leaf.grad is not None
        tensors[_GRADIENT_OF + name], leaf.grad = _summary(leaf.grad), None

    for name, leaf in leaves.items():
        leaf.register_post_accumulate_grad_hook(partial(take, name))
    ends = [result for result in results if result.requires_grad]
    if ends and leaves:
        tangents = [_made_up(result.numel(), seed, result).view(result.shape) for seed, result in enumerate(ends)]
        torch.autograd.backward(ends, tangents, inputs=list(leaves.values()))
    reached = {f"whether {name} gets a gradient": str(_GRADIENT_OF + name in tensors) for name in leaves}
    return Behaviour(behaviour.facts | reached, tensors)


def _summary(tensor: torch.Tensor) -> torch.Tensor:
    """A sample of the values, and then sums in which every value has a part."""
    tensor = tensor.detach().to_dense()
    if tensor.numel() <= _LARGEST_KEPT_WHOLE or not tensor.is_floating_point():
        return tensor.clone()
    flat = tensor.reshape(-1).to(torch.promote_types(tensor.dtype, torch.float32))
    rows = len(flat) // _SUMMARY_WIDTH
    table, rest = flat[: rows * _SUMMARY_WIDTH].view(rows, -1), flat[rows * _SUMMARY_WIDTH :]
    return torch.cat([flat[:: rows | 1], rest, _made_up(rows, 0, flat) @ table / rows**0.5])


def _made_up(length: int, seed: int, like: torch.Tensor) -> torch.Tensor:
    drawn = torch.complex64 if like.is_complex() else torch.float32
    block = torch.randn(_SUMMARY_WIDTH, generator=torch.Generator().manual_seed(seed), dtype=drawn, device="cpu")
    return repeated_to(block.to(like.device, like.dtype), length)
