"""LSTM, GRU and RNN, for which one plan serves every length."""

import re

import pytest
import torch
from every_size import SIZES, modes, sequences, serves_every_size
from helpers import ALL_BUT_DRAWS, Forward, check, compiled_call, counts, wrap
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from torch_modcache.native import running


def packed(batch, length, in_order=False):
    lengths = [max(1, length - 2 * n) for n in range(batch)]
    rows = [torch.randn(n, 8) for n in (lengths if in_order else lengths[1:] + lengths[:1])]
    return (pack_sequence(rows, enforce_sorted=in_order),)


RECURRENT = {
    "gru": lambda: nn.GRU(8, 5, 2, batch_first=True, bidirectional=True, dropout=0.3),
    "lstm": lambda: nn.LSTM(8, 20, 2, bidirectional=True, dropout=0.3),
    "lstm without biases": lambda: nn.LSTM(8, 4, bias=False, batch_first=True),
    "tanh": lambda: nn.RNN(8, 4, 2, bias=False),
    "relu": lambda: nn.RNN(8, 4, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.slow
@modes
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("gru", sequences),
        ("lstm", sequences),
        ("lstm", packed),
        ("lstm without biases", lambda *size: packed(*size, in_order=True)),
        ("tanh", packed),
        ("relu", sequences),
    ],
)
def test_recurrent_layers(kind, make, trains):
    serves_every_size(RECURRENT[kind](), make, trains, share=ALL_BUT_DRAWS if trains else 1, atol=1e-4, rtol=1e-4)


@modes
def test_recurrent_layer_with_a_learned_state_and_no_batch(trains):
    model = Forward(lambda self, x: self.gru(x, self.state), gru=nn.GRU(8, 4), state=nn.Parameter(torch.randn(1, 4)))
    serves_every_size(model, lambda _, length: (torch.randn(length, 8),), trains)


@modes
@pytest.mark.parametrize("make", [sequences, packed])
@pytest.mark.parametrize(
    "layer", [lambda: nn.LSTM(8, 6, 2, proj_size=4, batch_first=True), lambda: nn.GRU(8, 4).double()]
)
def test_other_recurrent_layers_stay_on_torchs_kernel_without_fixing_sizes(layer, make, trains):
    def forward(self, x):
        output = self.layer(x.to(self.head.weight.dtype))[0]
        return self.head(output if torch.is_tensor(output) else output.data)

    model = Forward(forward, layer=(made := layer()), head=nn.Linear(4, 2, dtype=made.weight_ih_l0.dtype))
    serves_every_size(model, make, trains, eager=["compiled only in float32"], share=0.01)


def test_recurrent_layer_has_second_derivatives():
    fast, (x,) = wrap(model := nn.GRU(8, 4)), sequences(3, 5)
    with torch.enable_grad():
        found = []
        for run in (model, fast, lambda x: compiled_call(fast, x)):
            (slope,) = torch.autograd.grad(run(x.requires_grad_())[0].sum(), x, create_graph=True)
            found.append(torch.autograd.grad(slope.square().sum(), list(model.parameters())))
    torch.testing.assert_close(found[2], found[0])


def test_packed_sequences_that_differ_only_in_their_batch_size():
    fast = wrap(model := nn.GRU(8, 4).eval())
    for lengths in ([4, 4], [4, 2, 2], [4, 2, 1, 1], [4, 3, 1]):
        check(fast, model, pack_sequence([torch.randn(n, 8) for n in lengths]))
    assert counts(fast)[0] == 2


class AllCells(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [nn.GRU(8, 19, bidirectional=True), nn.LSTM(38, 17), nn.RNN(17, 8), nn.RNN(8, 4, nonlinearity="relu")]
        )

    def forward(self, x):
        states = []
        for layer in self.layers:
            x, state = layer(x)
            states.append(state)
        return x, states


@pytest.mark.slow
@pytest.mark.parametrize(("make", "trains"), [(sequences, False), (packed, True)])
def test_every_cell_in_one_model(make, trains, monkeypatch):
    programs, load = [], running.LoadedProgram
    monkeypatch.setattr(running, "LoadedProgram", lambda program: programs.append(program) or load(program))
    serves_every_size(AllCells(), make, trains, atol=1e-4, rtol=1e-4)
    steps = "\n".join(program.text for program in programs)
    assert steps.count("= recurrence ") >= 4 and steps.count("= recurrence_backward ") >= 5 * trains
    assert not re.search(r"= torch (modcache|aten\.(gru|lstm|rnn))", steps)


@pytest.mark.slow
def test_frozen_weights():
    fast = wrap(model := AllCells().eval(), freeze=True)
    for size in SIZES:
        check(fast, model, *packed(*size))


@pytest.mark.inductor
@pytest.mark.parametrize(("make", "trains"), [(packed, False), (sequences, True)])
def test_inductor_leaves_the_steps_to_torch(make, trains):
    model = nn.GRU(8, 5, bidirectional=True)
    serves_every_size(model, make, trains, backend="inductor", dynamic=True, atol=1e-4, rtol=1e-4)
