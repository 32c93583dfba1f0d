"""Random small models, split and run at several sizes, against eager."""

import copy
import random

import pytest
import torch
from helpers import ALL_BUT_DRAWS, Forward, assert_compiled, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.backends import find_backend

WIDTH = 6


def scales_a_column(self, x):
    y = x + 1
    y[..., 0] *= 2
    return y


def adds_into_a_factory(self, x):
    total = self.start(x)
    total += self.layer(x)
    total[:, 1:] -= x[:, :-1] / 2
    return total


def writes_through_views(self, x):
    y = x.clone()
    y.mT[:, :2].mul_(0.5)
    y.flatten(1)[:, ::3].add_(self.shift)
    return y.masked_fill_(x > 2, 0)


def attends(self, x):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GLU()),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.ReLU(inplace=True)),
    lambda: nn.Dropout(0.3),
    lambda: nn.Softmax(1),
    lambda: Forward(scales_a_column),
    lambda: Forward(adds_into_a_factory, start=torch.zeros_like, layer=nn.Linear(WIDTH, WIDTH)),
    lambda: Forward(adds_into_a_factory, start=lambda x: x.new_ones(x.shape), layer=nn.Tanh()),
    lambda: Forward(writes_through_views, shift=nn.Parameter(torch.ones(()))),
    lambda: Forward(lambda self, x: x + torch.full((len(x), 1, WIDTH), 0.5) * x.detach()),
    lambda: Forward(lambda self, x: x.unfold(2, 2, 2).flip(-1).reshape(x.shape)),
    lambda: Forward(lambda self, x: x * x.narrow(1, x.shape[1] // 2, 1).sigmoid()),
    lambda: Forward(attends),
    lambda: Forward(lambda self, x: torch.cat(x.chunk(2, -1)[::-1], -1)),
    lambda: Forward(lambda self, x: x.roll(1, 1) + torch.arange(x.shape[1])[:, None] / x.shape[1]),
    lambda: Forward(lambda self, x: x.mean(1, keepdim=True).expand_as(x)),
    lambda: Forward(lambda self, x: x.transpose(0, 1).contiguous().transpose(0, 1)),
    lambda: Forward(lambda self, x: torch.where(x > 0, x, x.sort(-1).values)),
    lambda: Forward(lambda self, x: x + self.seen.add_(x.detach().mean()), seen=nn.Buffer(torch.zeros(1))),
    lambda: Forward(lambda self, x: self.conv(x.mT).mT, conv=nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    lambda: Forward(lambda self, x: self.norm(x.mT).mT, norm=nn.BatchNorm1d(WIDTH)),
]


def random_module(rng, depth):
    kind = rng.choice(["layer", "chain", "residual", "repeat"]) if depth else "layer"
    if kind == "layer":
        return rng.choice(LAYERS)()
    body = nn.Sequential(*[random_module(rng, depth - 1) for _ in range(rng.randint(1, 3))])
    if kind == "residual":
        return Forward(lambda self, x: x + self.body(x).tanh(), body=body)
    return nn.Sequential(*[copy.deepcopy(body) for _ in range(3)]) if kind == "repeat" else body


def with_skips(self, x):
    early = self.first(x)
    late = x
    for block in self.blocks:
        late = block(late, early)
    return {"late": late, "first row": late[0], "early": early}


def random_model(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    body = nn.Sequential(nn.LayerNorm(WIDTH), random_module(rng, 2), nn.Linear(WIDTH, WIDTH), nn.Tanh())
    block = Forward(lambda self, x, skip: self.body(x) + skip, body=body)
    blocks = nn.ModuleList(copy.deepcopy(block) for _ in range(rng.randint(4, 6)))
    for weight in blocks.parameters():
        weight.add_(torch.randn_like(weight) / 10)
    return Forward(with_skips, first=random_module(rng, 1), blocks=blocks).train(rng.random() < 0.4)


def outcome(module, x, gradients):
    module.zero_grad()
    with torch.set_grad_enabled(gradients):
        result = module(x := x.clone().requires_grad_(gradients))
        if gradients:
            sum(tensor.sin().mean() for tensor in result.values()).backward()
    strides = {name: tensor.stride() for name, tensor in result.items()}
    return result, strides, module.state_dict(), torch.rand(1), [leaf.grad for leaf in (x, *module.parameters())]


def compare(seed, backend, shapes, gradients):
    plain = random_model(seed)
    fast = wrap(copy.deepcopy(plain), backend=backend, strict=True)
    for call, shape in enumerate(shape for shape in shapes for _ in range(2)):
        x, outcomes = torch.randn(*shape, WIDTH), []
        for module in (fast, plain):
            torch.manual_seed(call)
            outcomes.append(outcome(module, x, gradients))
        torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)
    report = modcache.report(fast)
    assert report.compiled_calls >= len(shapes) and backend in {part.backend for part in report.subgraphs}
    assert_compiled(fast, ALL_BUT_DRAWS if plain.training else 1)
    return report


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 9))
def test_random_model_matches_eager(seed):
    backend = "torchscript" if seed % 8 == 1 and not find_backend("torchscript").unavailable("cpu") else "native"
    assert len(compare(seed, backend, [(2, 3), (4, 5), (3, 7)], gradients=seed % 3 == 0).subgraphs) > 1
