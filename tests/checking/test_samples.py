"""Generated inputs never make right code look wrong, or harm the process."""

import torch
from helpers import Forward, check, wrap
from torch import nn
from torch.nn import functional

from torch_modcache.checking.samples import Kind, Sampler
from torch_modcache.operators.quantizing import Weight
from torch_modcache.plan.graph import Graph, Lowered, TensorSpec


def test_sizes_at_which_a_slice_is_empty():
    def forward(self, x):
        y = self.linear(x)
        return functional.scaled_dot_product_attention(y[:, :, 2:], y, y), y[:, :, 5:].mean(2)

    model = Forward(forward, linear=nn.Linear(8, 16))
    fast = wrap(model)
    for length in (20, 30):
        check(fast, model, torch.randn(2, 2, length, 8))


def test_a_packed_weight_keeps_the_size_of_what_passes_through_it():
    _, *stored = Weight.of(torch.randn(64, 576), "int8")
    graph = Graph([], list(map(TensorSpec.of, stored)), [], [], [], lowered=(Lowered("int8", 0, 1, None),))
    sampler = Sampler(graph, [0, 1], {})
    weight = Weight("int8", *sampler.inputs(Kind.ORDINARY, {}, sampler.integer_ranges[0])).widened(torch.float32)
    assert 0.5 < (weight @ torch.randn(576)).std() < 2
