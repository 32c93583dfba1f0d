"""A module that keeps attributes outside its `__dict__`."""

import pytest
import torch
from helpers import check, wrap
from torch import nn


class Scale(nn.Module):
    __slots__ = ("factor",)

    def __init__(self):
        super().__init__()
        self.factor = 3

    def forward(self, x):
        return x * self.factor


def test_the_error_names_the_slots_and_a_way_out_that_works():
    with pytest.raises(TypeError, match=r"__slots__ of Scale \(factor\).*wrap a module that holds this one"):
        wrap(Scale())
    holder = nn.Sequential(Scale()).eval()
    check(wrap(holder), holder, torch.randn(4))
