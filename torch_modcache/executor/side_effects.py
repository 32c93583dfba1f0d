"""Runs a forward for the sake of its result alone: the tensors that it changes and the random state are put back."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from torch_modcache import internals
from torch_modcache.guards.structure import has_plain_data


class RandomState:
    def __init__(self, devices: Iterable[str | torch.device]) -> None:
        self._cpu = torch.get_rng_state()
        accelerators = {device for device in map(torch.device, devices) if device.type not in ("cpu", "meta")}
        self._others = {device: torch.get_device_module(device).get_rng_state(device) for device in accelerators}

    def restore(self) -> None:
        # Setting the state races with other threads' draws, so do it only if there is something to undo.
        if not torch.equal(torch.get_rng_state(), self._cpu):
            torch.set_rng_state(self._cpu)
        for device, state in self._others.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def tensors_restored(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors if has_plain_data(tensor)]
    # Autograd may hold one of them for an earlier call, and would refuse it at another version.
    with internals.version_kept(tuple(tensor for tensor, _ in saved if not tensor.is_inference())):
        try:
            yield
        finally:
            for tensor, copy in saved:
                if tensor.shape == copy.shape and not torch.equal(_bytes(tensor), _bytes(copy)):
                    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                        tensor.copy_(copy)


@contextmanager
def rehearsal(models: Sequence[torch.nn.Module], inputs: list[torch.Tensor]) -> Iterator[None]:
    """Around a call that must leave the models' buffers, its inputs and the random state as they were."""
    modules = dict.fromkeys(module for model in models for module in model.modules())
    tables = [table for module in modules for table in (vars(module)[internals.BUFFERS], vars(module))]
    held = [
        (table, name, value) for table in tables for name, value in table.items() if isinstance(value, torch.Tensor)
    ]
    random = RandomState(tensor.device for tensor in [*inputs, *(w for model in models for w in model.parameters())])
    try:
        with tensors_restored([*inputs, *(tensor for _, _, tensor in held)]):
            yield
    finally:
        random.restore()
        for table, name, tensor in held:
            # Undoes `self.steps = self.steps + 1`. A table that has grown stays, since other state goes with it.
            now = table.get(name)
            if isinstance(now, torch.Tensor) and (now.shape, now.dtype) == (tensor.shape, tensor.dtype):
                table[name] = tensor


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """For comparing, where NaN must equal itself."""
    return tensor.detach().resolve_conj().resolve_neg().flatten().clone().view(torch.uint8)
