"""Makes the buffers that a model on the meta device lacks, and that checkpoints leave out, such as a rotary table."""

import copy

import torch

from torch_modcache import huggingface, internals


def made_afresh(model: torch.nn.Module, name: str) -> torch.Tensor | None:
    """By the model's own initialisation, on a copy of the buffer's module. None if that does not fill it."""
    path, _, own_name = name.rpartition(".")
    module = copy.deepcopy(model.get_submodule(path))
    buffers = vars(module)[internals.BUFFERS]
    around = [model.get_submodule(".".join(path.split(".")[:depth])) for depth in range(path.count(".") + 1, -1, -1)]
    initialise = huggingface.initialiser_in(around) or getattr(type(module), "reset_parameters", None)
    if initialise is None:
        return None
    results = []
    # What comes out the same from other contents and another seed has been filled, and is not random.
    for filling in (0, 1):
        for other, buffer in buffers.items():
            if buffer is not None:
                buffers[other] = torch.full_like(buffer, filling, device="cpu")
        with torch.random.fork_rng([]), torch.no_grad(), torch.device("cpu"):
            torch.default_generator.manual_seed(filling)
            initialise(module)
        results.append(buffers[own_name])
    return results[0] if torch.equal(*results) else None
