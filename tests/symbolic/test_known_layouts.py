"""Remembered layouts are those that torch's own tensors without data have."""

import contextlib

import pytest
import torch

from torch_modcache import internals
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.symbolic.symbols import SymbolicWorld

FUNCTIONS = {
    "numbers of each type": lambda x: (x.long() + 1, x.long() + 1.0, x.bool() + True),
    "views": lambda x: (x[1:, 2], x[1:][1:], x.T, x[:1].expand(5, 6), *x.split(3), *x.unbind(1)),
    "views of another dtype": lambda x: (x.view(torch.int16), torch.view_as_complex(x.view(4, 3, 2))),
    "strides that carry over": lambda x: (x.T.sin(), x.sin(), x.T.contiguous(), x[:, ::2] * 2, x.T.reshape(-1)),
    "several results": lambda x: (*x.max(0), *x.max(1), *torch.native_layer_norm(x, [6], None, None, 1e-5)),
}


def facts(mode, function):
    with mode:
        tensors = [x := torch.empty(4, 6), *function(x)]
    storages = [tensor.untyped_storage() for tensor in tensors]
    layouts = [(one.shape, one.stride(), one.storage_offset(), one.dtype, one.device) for one in tensors]
    return layouts, list(map(storages.index, storages))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_layouts_and_aliases_are_torchs_own_each_time(name):
    expected = facts(internals.FakeTensorMode(), FUNCTIONS[name])
    assert [facts(SymbolicWorld({}).mode, FUNCTIONS[name]) for _ in range(2)] == [expected] * 2


def as_text(function, x):
    tensors = [x, *function(x)]
    storages = [tensor.untyped_storage() for tensor in tensors]
    layouts = [(one.shape, one.stride(), one.storage_offset(), one.untyped_storage().nbytes()) for one in tensors]
    return str([layouts, [one.dtype for one in tensors], list(map(storages.index, storages))])


ON_SYMBOLS = {name: FUNCTIONS[name] for name in ("numbers of each type", "strides that carry over", "several results")}
ON_SYMBOLS["views"] = lambda x: (x[1:, 2], x[1:][1:], x.T, x.view(-1), x[None].expand(x.shape[0], -1, -1), *x.unbind(1))
ON_SYMBOLS["a product"] = lambda x: (x[None].expand(3, -1, -1) @ x.T, torch.cat([x, x[1:]]))


@pytest.mark.parametrize("name", ON_SYMBOLS)
def test_each_trace_has_the_layouts_and_conditions_of_one_that_remembers_nothing(name):
    def traced(remembers):
        world = SymbolicWorld({"rows": 5})
        x = world.tensor(TensorSpec.of(torch.empty(5, 6))._replace(shape=("rows", 6)))
        with world.mode, internals.enable_python_dispatcher(), pytest.MonkeyPatch.context() as patch:
            if not remembers:
                patch.setattr(type(world.mode), "dispatch", internals.FakeTensorMode.dispatch)
            with world.arithmetic.in_use() if remembers else contextlib.nullcontext():
                return [as_text(ON_SYMBOLS[name], x) for _ in range(2)], world.conditions()

    assert traced(True) == traced(True) == traced(False)
