"""Shows that one plan serves a model at every size."""

import copy

import pytest
import torch
from helpers import compiled_call, counts, reasons, wrap

import torch_modcache as modcache
from torch_modcache.guards.structure import tensors_in

SIZES = [(3, 5), (4, 7), (6, 11)]
modes = pytest.mark.parametrize("trains", [False, True])


def outcome(run, model, args, trains):
    torch.manual_seed(1)
    model.zero_grad()
    with torch.set_grad_enabled(trains):
        results = tensors_in(run(*args))
        if trains:
            sum(one.float().sin().sum() for one in results if one.requires_grad).backward()
    return results, [weight.grad for weight in model.parameters()], torch.get_rng_state()


def serves_every_size(
    model, make, trains=False, sizes=SIZES, backend="auto", dynamic=False, eager=(), share=1, **tolerances
):
    """After two sizes, others need neither a trace nor code. Only subgraphs with the `eager` reasons have no code."""
    plain, fast = copy.deepcopy(model.train(trains)), wrap(model, strict=not eager, backend=backend, dynamic=dynamic)
    for number, size in enumerate(sizes):
        args, before = make(*size), counts(fast)
        expected = outcome(plain, plain, args, trains)
        for run in (fast, lambda *args: compiled_call(fast, *args, share=share)):
            torch.testing.assert_close(outcome(run, model, args, trains), expected, equal_nan=True, **tolerances)
        assert number < 2 or counts(fast) == before, modcache.report(fast)
    report = modcache.report(fast)
    allowed = ("first call", "random draws", "checks the values", *eager)
    assert all(any(words in reason for words in allowed) for reason in reasons(fast, "eager")), report
    assert {event.kind for event in report.events} <= {"miss", "eager"}, report
    return fast


def sequences(batch, length):
    return (torch.randn(batch, length, 8),)
