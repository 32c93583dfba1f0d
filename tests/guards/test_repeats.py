"""A call that is taken apart by an earlier one must come out as it does by itself."""

from collections import OrderedDict

import pytest
import torch

from torch_modcache.errors import CaptureError
from torch_modcache.guards.call import Call, EarlierCalls


class Layer:
    def __init__(self):
        self.keys, self.values, self.length = torch.ones(2, 3), torch.ones(2, 3), 3


class OtherLayer(Layer):
    pass


class Cache:
    def __init__(self):
        self.layers, self.flags, self.shape = [Layer(), Layer()], OrderedDict(a=1, b=torch.ones(1)), (2, 3)


def rename(layer):
    layer.size = vars(layer).pop("length")


REPEATS = {
    "nothing": lambda cache: None,
    "a longer tensor": lambda cache: setattr(cache.layers[1], "keys", torch.ones(4, 2).t()),
    "a count": lambda cache: setattr(cache.layers[0], "length", 4),
}
OTHERS = {
    "a dtype": lambda cache: setattr(cache.layers[1], "keys", torch.ones(2, 3).double()),
    "a rank": lambda cache: cache.layers[1].keys.unsqueeze_(0),
    "gradients": lambda cache: cache.layers[1].keys.requires_grad_(),
    "an attribute of a tensor": lambda cache: setattr(cache.layers[1].keys, "note", 1),
    "one tensor twice": lambda cache: setattr(cache.layers[1], "keys", cache.layers[0].keys),
    "a type of number": lambda cache: setattr(cache.layers[0], "length", 3.0),
    "a name": lambda cache: rename(cache.layers[0]),
    "a class": lambda cache: setattr(cache.layers[0], "__class__", OtherLayer),
    "another dict": lambda cache: setattr(cache.layers[0], "__dict__", vars(Layer())),
    "another layer": lambda cache: cache.layers.__setitem__(0, Layer()),
    "a further layer": lambda cache: cache.layers.append(Layer()),
    "an order": lambda cache: cache.flags.move_to_end("a"),
    "an attribute of a mapping": lambda cache: setattr(cache.flags, "note", 1),
    "a tuple": lambda cache: setattr(cache, "shape", (2, 4)),
}


@pytest.mark.parametrize("change", [*REPEATS, *OTHERS])
def test_a_change_between_two_calls(change):
    calls, cache = EarlierCalls(), Cache()
    calls.call_of("model", (torch.ones(1),), {"cache": cache, "flag": True}, False)
    (REPEATS | OTHERS)[change](cache)
    arguments = (torch.ones(5),), {"cache": cache, "flag": True}
    quick, plain = calls.call_of("model", *arguments, False), Call(*arguments, False, True)
    assert (quick.signature, quick.layouts, quick.is_repeat) == (plain.signature, plain.layouts, change in REPEATS)
    for name in ("tensors", "containers", "leaves", "classes"):
        assert list(map(id, getattr(quick.parts, name))) == list(map(id, getattr(plain.parts, name)))


@pytest.mark.parametrize("spoil", [torch.Tensor.to_sparse, torch.Tensor.conj, lambda tensor: tensor.to("meta")])
def test_a_tensor_that_is_not_ordinary_is_refused(spoil):
    calls, tensor = EarlierCalls(), torch.ones(2, dtype=torch.complex64)
    calls.call_of("model", (tensor,), {}, False)
    with pytest.raises(CaptureError, match="an input is a"):
        calls.call_of("model", (spoil(tensor),), {}, False)
