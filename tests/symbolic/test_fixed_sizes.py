"""Remembered layouts are those that torch's own tensors without data have."""

import pytest
import torch

from torch_modcache import internals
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
