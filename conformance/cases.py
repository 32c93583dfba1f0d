"""Torch's own OpInfo and ModuleInfo samples, each as a module and its input tensors."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.testing._internal import common_methods_invocations as operators
from torch.testing._internal.common_modules import module_db

# The runner sets the seed itself. A forward that does so is never compiled.
operators.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)

_INFOS = {f"{info.name}.{info.variant_test_name}".rstrip("."): info for info in operators.op_db}
_MODULES = {f"module {info.name}": info for info in module_db}
NAMES = [*_INFOS, *_MODULES]
_MOST_ELEMENTS = 100_000


@dataclass(frozen=True)
class Position:
    """Stands for one of a call's tensors among its arguments."""

    number: int


def _mapped(value, kind, function):
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, kind, function) for item in value)
    if type(value) is dict:
        return {name: _mapped(item, kind, function) for name, item in value.items()}
    return function(value) if isinstance(value, kind) else value


class Sample(nn.Module):
    """Calls a function or a module with fixed arguments around the tensors that it is given."""

    def __init__(self, target, arguments):
        super().__init__()
        self.target, self.arguments = target, arguments

    def forward(self, tensors):
        args, kwargs = _mapped(self.arguments, Position, lambda position: tensors[position.number])
        return (self.target.forward if isinstance(self.target, nn.Module) else self.target)(*args, **kwargs)


class Together(nn.Module):
    """Many samples as one graph, and so as one library. Calling `forward` keeps them from being split as blocks."""

    def __init__(self, samples):
        super().__init__()
        self.samples = nn.ModuleList(samples)

    def forward(self, inputs):
        return [sample.forward(tensors) for sample, tensors in zip(self.samples, inputs, strict=True)]


class Case(NamedTuple):
    name: str
    number: int
    sample: Sample
    tensors: list

    @property
    def has_gradients(self):
        return any(tensor.requires_grad for tensor in [*self.tensors, *self.sample.parameters()])

    @property
    def is_undefined(self):
        return "empty" in self.name or self.name.startswith("resize")


def cases_of(name, most, seed):
    """Up to `most` samples in float32 or, for an operator that has no floats, in the first type that it takes."""
    torch.manual_seed(seed)
    calls = list(_operator_calls(_INFOS[name]) if name in _INFOS else _module_calls(_MODULES[name]))
    cases = [_case(name, number, *call) for number, call in enumerate(calls)]
    cases = [case for case in cases if sum(tensor.numel() for tensor in case.tensors) <= _MOST_ELEMENTS]
    return random.Random(seed).sample(cases, min(most, len(cases)))


def _case(name, number, target, args, kwargs):
    tensors = []

    def take(tensor):
        tensors.append(tensor.detach().requires_grad_(tensor.requires_grad))
        return Position(len(tensors) - 1)

    return Case(name, number, Sample(target, _mapped((tuple(args), kwargs), torch.Tensor, take)), tensors)


def _operator_calls(info):
    supported = info.supported_dtypes("cpu")
    dtype = next((one for one in (torch.float32, torch.int64, torch.complex64, torch.bool) if one in supported), None)
    has_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    for sample in info.sample_inputs("cpu", dtype, requires_grad=has_gradients) if dtype else ():
        yield info.op, (sample.input, *sample.args), sample.kwargs


def _module_calls(info):
    for training in (False, True) if info.train_and_eval_differ else (False,):
        for sample in info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=training):
            if sample.forward_input:
                module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                if info.is_lazy:
                    module(*sample.forward_input.args, **sample.forward_input.kwargs)
                yield module.train(training), sample.forward_input.args, sample.forward_input.kwargs
