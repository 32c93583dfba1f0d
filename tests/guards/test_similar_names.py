"""State is guarded whatever it is called, even if its name is like one that needs no guard."""

import sys
import types

import pytest
import torch
from helpers import check, counts, forget_process_state, wrap
from torch import nn

X = torch.arange(4.0)


class ReadsByComputedName(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)
        self.wanted = next(iter(attributes))

    def forward(self, x):
        return x + 1 if getattr(self, self.wanted) == "up" else x - 1


@pytest.mark.parametrize("name", ["direction", "profile", "drop_path"])
def test_text_that_is_no_place_of_loading_tells_plans_apart(name):
    for value in ("up", "down"):
        forget_process_state()
        model = ReadsByComputedName(**{name: value})
        check(wrap(model), model, X)


def test_a_copy_from_another_folder_finds_its_plan():
    for folder, traces in (("/here", 1), ("/there", 0)):
        forget_process_state()
        model = ReadsByComputedName(direction="up", name_or_path=folder)
        check(fast := wrap(model), model, X)
        assert counts(fast)[0] == traces


def test_a_slot_is_guarded_whatever_its_name():
    class Slotted(nn.Module):
        __slots__ = ("_found_scale",)

        def forward(self, x):
            return x * self._found_scale

    fast = wrap(model := nn.Sequential(Slotted()))
    for scale in (2, 3):
        model[0]._found_scale = scale
        check(fast, model, X)


def test_a_package_whose_name_starts_like_sympys_is_watched(monkeypatch):
    monkeypatch.setitem(sys.modules, "sympy_layers", layers := types.ModuleType("sympy_layers"))
    exec("GAIN = 2\ndef scaled(x):\n    return x * GAIN", vars(layers))

    class Scales(nn.Module):
        def forward(self, x):
            import sympy_layers

            return sympy_layers.scaled(x)

    fast = wrap(model := Scales())
    for layers.GAIN in (2, 3):
        check(fast, model, X)
