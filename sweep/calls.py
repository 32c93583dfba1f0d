"""Makes one seeded call of a model in one mode, and compares what two such calls gave."""

import enum
import random
from collections.abc import Mapping

import numpy
import torch

GREEDY = {
    "do_sample": False,
    "min_new_tokens": 4,
    "max_new_tokens": 4,
    "output_scores": True,
    "return_dict_in_generate": True,
}
TOLERANCE = 2e-3  # of a tensor's largest value
# Of the largest gradient. Some gradients, such as that of a key's bias, are rounding noise around zero.
GRADIENT_NOISE = 1e-5
MASKED = 1e30  # larger values stand for infinity


class Mode(enum.StrEnum):
    FORWARD = enum.auto()
    GRADIENTS = enum.auto()
    GENERATION = enum.auto()


def modes_of(architecture):
    return [mode for mode in Mode if mode is not Mode.GENERATION or architecture.prompt]


def seed_everything(seed):
    torch.manual_seed(seed)
    numpy.random.seed(seed)
    random.seed(seed)


def build(architecture, mode):
    """The same model each time. That serves as a deep copy, which a module with `weight_norm` does not allow."""
    seed_everything(0)
    model = architecture.build()
    with torch.no_grad():
        for parameter in model.parameters():  # many start at zero, which would hide the layers before them
            parameter += 0.02 * torch.randn_like(parameter)
    return model.train(mode is Mode.GRADIENTS)


def observe(model, architecture, mode, size, seed):
    """The results of a call, the gradients that follow from them, and the buffers after it."""
    seed_everything(seed)
    gradients = {}
    with torch.set_grad_enabled(mode is Mode.GRADIENTS):
        if mode is Mode.GENERATION:
            generated = model.generate(**architecture.prompt(size), **GREEDY)
            result = {"tokens": generated["sequences"], "scores": generated["scores"]}
        else:
            method, inputs = getattr(model, architecture.method), architecture.inputs(size)
            result = method(**inputs) if isinstance(inputs, dict) else method(*inputs)
    results = dict(_values_in(result, "result"))
    if mode is Mode.GRADIENTS:
        model.zero_grad()
        ends = [value for value in results.values() if isinstance(value, torch.Tensor) and value.requires_grad]
        torch.autograd.backward(ends, [torch.randn(end.shape) for end in ends])
        gradients = {f"gradient of {name}": parameter.grad for name, parameter in model.named_parameters()}
    return results | {f"buffer {name}": buffer for name, buffer in model.named_buffers()}, gradients


def _values_in(value, path):
    if isinstance(value, torch.Tensor | int | float | str | None):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _values_in(item, f"{path}.{key}")
    elif isinstance(value, list | tuple):
        yield from _values_in(dict(enumerate(value)), path)
    elif not callable(value):  # such as a key/value cache
        yield from _values_in(getattr(value, "__dict__", {}), path)


def difference(actual, expected, tolerance=TOLERANCE):
    """The first one between two observations, or None."""
    (values, gradients), (expected_values, expected_gradients) = actual, expected
    noise = GRADIENT_NOISE * max(map(_magnitude, expected_gradients.values()), default=0)
    return _difference(values, expected_values, tolerance, 0) or _difference(
        gradients, expected_gradients, tolerance, noise
    )


def _difference(actual, expected, tolerance, noise):
    if unmatched := actual.keys() ^ expected.keys():
        return f"only one of the two has {min(unmatched)}"
    for path, wanted in expected.items():
        got = actual[path]
        if isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor):
            try:
                torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * _magnitude(wanted) + noise)
            except AssertionError as error:
                return f"{path}: {error}"
        elif type(got) is not type(wanted) or got != wanted:
            return f"{path} is {got!r}, not {wanted!r}"
    return None


def _magnitude(value):
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()):
        return 0
    sizes = value.detach().abs()
    return sizes.where(sizes < MASKED, 0).max().item()
