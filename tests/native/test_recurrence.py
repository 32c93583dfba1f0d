"""The steps that go through time, against the same in torch's operators."""

import math

import pytest
import torch

from torch_modcache.checking.threads import on_threads
from torch_modcache.native.library import NativeError, tensor_array
from torch_modcache.native.program import VERSION, Program
from torch_modcache.native.running import LoadedProgram
from torch_modcache.operators.recurrence import RECURRENCE, RECURRENCE_BACKWARD, Cell

GATES = {Cell.TANH: 1, Cell.RELU: 1, Cell.GRU: 3, Cell.LSTM: 4}
BATCH_SIZES = {"one row": [1], "short": [5, 5, 2], "long": [7] * 9, "long and packed": [70, 64, 9, 6, 5, 4, 2, 1, 1]}


def run_step(name, operands, cell, flags, like):
    given = [one for one in operands if one is not None]
    numbers = iter(range(len(given)))
    words = ["_" if one is None else f"%{next(numbers)}" for one in operands]
    results = [f"%{len(given) + n}" for n in range(3)]
    layouts = [f"{slot} {list(one.shape)} {list(one.stride())}" for slot, one in zip(results, like, strict=True)]
    lines = [
        f"program {VERSION} symbols 0 inputs {len(given)}",
        " ".join([*results, "=", name, *words, cell.name.lower(), *(str(int(flag)) for flag in flags)]),
        " ".join(["return", *layouts]).replace(",", ""),
    ]
    return LoadedProgram(Program("\n".join(lines), [])).by_itself().run(tensor_array(given), ())


def operands_of(cell, width, counts):
    gates, state = GATES[cell] * width, torch.randn(2 if cell is Cell.LSTM else 1, counts[0], width)
    weight, batch_sizes = torch.randn(gates, width) / width, torch.tensor(counts) if len(set(counts)) > 1 else None
    return [torch.randn(gates, sum(counts)).t(), weight, torch.randn(gates), state, batch_sizes]


def both_passes(cell, operands, reverse):
    """For each: the step's name, operands, flags and expected results."""
    output, state, saved = forward = RECURRENCE(*operands, cell, reverse, True)
    of_results = [torch.randn_like(output), torch.randn_like(state), saved, operands[1], operands[4]]
    return [
        ("recurrence", operands, (reverse, True), forward),
        ("recurrence_backward", of_results, (reverse,), RECURRENCE_BACKWARD(*of_results, cell, reverse)),
    ]


def assert_agrees(cell, passes):
    for name, operands, flags, expected in passes:
        actual = run_step(name, operands, cell, flags, expected)
        torch.testing.assert_close(actual, list(expected), atol=2e-5, rtol=2e-5, equal_nan=True)


@pytest.mark.parametrize("cell", Cell)
def test_any_width_length_and_direction(cell, threads, variant):
    cases = [(width, counts) for width in (1, 19, 80) for counts in BATCH_SIZES.values()]
    for number, case in enumerate(cases):
        with on_threads(1):
            passes = both_passes(cell, operands_of(cell, *case), reverse=number % 3 == 0)
        assert_agrees(cell, passes)


@pytest.mark.parametrize("cell", Cell)
@pytest.mark.parametrize("value", [math.nan, 1e4, -1e4, -math.inf])
def test_a_special_value_stays_in_its_own_sequence(cell, value):
    operands = operands_of(cell, 19, BATCH_SIZES["long"])
    operands[0][8, 3] = value if cell is not Cell.RELU else min(value, 10)
    assert_agrees(cell, both_passes(cell, operands, False))


@pytest.mark.parametrize("cell", Cell)
def test_operands_that_do_not_fit_are_refused(cell):
    for name, operands, flags, expected in both_passes(cell, operands_of(cell, 19, [5, 5, 2]), False):
        for position, operand in enumerate(operands):
            shorter = [operand.narrow(dim, 1, size - 1) for dim, size in enumerate(operand.shape)]
            for wrong in (*shorter, operand[None], operand[0], operand.half()):
                with pytest.raises(NativeError, match="not fit"):
                    run_step(name, [*operands[:position], wrong, *operands[position + 1 :]], cell, flags, expected)
        for counts in ([5, 2, 5], [6, 4, 2], [4, 4, 4], [5, 5, 2, 0], [5, 5, 5], [5, 5, 3, -1], [5, 2**62, 2**62]):
            with pytest.raises(NativeError, match="batch sizes do not fit"):
                run_step(name, [*operands[:4], torch.tensor(counts)], cell, flags, expected)
