"""The three models of the self-test. They are small, and need no download."""

from typing import NamedTuple

import torch
from torch import nn

from torch_modcache.demo.model import WIDTH, Layer


class Example(NamedTuple):
    model: nn.Module
    x: torch.Tensor


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory, self.head = nn.GRU(64, 128, batch_first=True), nn.Linear(128, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.head(self.memory(x)[0])
        return result


def _convolutional() -> nn.Module:
    first = nn.Conv2d(3, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32), nn.SiLU()
    second = nn.Conv2d(32, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.SiLU()
    return nn.Sequential(*first, *second, nn.AvgPool2d(8), nn.Flatten(), nn.Linear(1024, 32))


_MODELS = {
    "transformer": (lambda: nn.Sequential(Layer(), Layer(), Layer()), (2, 32, WIDTH)),
    "convolutional": (_convolutional, (4, 3, 64, 64)),
    "recurrent": (_Recurrent, (4, 32, 64)),
}
NAMES = list(_MODELS)


def example(name: str, device: str) -> Example:
    """The same in every process."""
    make, shape = _MODELS[name]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return Example(make().eval().to(device), torch.randn(shape).to(device))
