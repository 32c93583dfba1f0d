"""Each translation on both plug-ins, without a wrapper, whose checks would replace a wrong answer with torch's."""

import contextlib

import pytest
import torch
from emulated import NPU, TOLERANCES, each_device
from programs import as_list, assert_near, batch_norm, graph_of
from torch.nn import functional

from torch_modcache.backends import find_backend
from torch_modcache.devices.device import Declined
from torch_modcache.to_onnx.model import Model

pytestmark = pytest.mark.slow
attention = functional.scaled_dot_product_attention


def engine_for(device, function, examples, weights=()):
    graph, backend = graph_of(function, examples), find_backend("onnxruntime")
    code = backend.compile(graph, device, {}).data
    assert None not in Model.decode(code).outputs, "torch would compute it"
    return backend.load(code, graph, device)({position: examples[position] for position in weights}, {}, None)


def draw(*shape):
    return torch.randn(shape)


def moves():
    return [draw(2, 4, 6), draw(2, 4, 6) > 0], (), lambda x, truths: [
        *(x.view(8, 6), x.flatten(), x[:1].squeeze(0), x.unsqueeze(1), x.permute(2, 0, 1), x[0].t(), x.transpose(2, 1)),
        *(x[:, 1:3], x[..., -4::2], x[:, -9:99], x[1, -1], x[0, 0, 0], *x.split(4, 2), *x.unbind(0)),
        *(x[:, :1].expand(3, 2, 4, 6), x.repeat(2, 1, 1, 2), torch.cat([x, x[:1]]), torch.stack([x, -x], -1)),
        *(x.roll((1, -2), (1, 2)), functional.pad(x, (1, 2, 0, 3), value=0.5), x + torch.ones_like(x), x.clone()),
        *(~truths[:, 1:], truths.float(), x.where(truths, -x), x.masked_fill(truths[0], 2), x.bfloat16()),
    ]  # fmt: skip


def formulas():
    return [draw(2, 4, 6), draw(4, 6).abs() + 0.5], (), lambda x, y: [
        *(x + y, x.sub(y, alpha=2), 1 - x, x * y, x / y, x / 3, x.addcmul(x, y, value=0.5), -x, x.abs(), x.exp()),
        *(y.log(), y.sqrt(), y.rsqrt(), y.reciprocal(), x**2, x**3, y**-0.5, x.tanh(), x.sigmoid(), x.relu()),
        *(functional.gelu(x), functional.gelu(x, approximate="tanh"), functional.silu(x), functional.elu(x)),
        *(functional.hardswish(x), functional.hardsigmoid(x), functional.leaky_relu(x, 0.1), functional.relu6(4 * x)),
        *(x.clamp(-1, 0.5), x.clamp(min=0.1), x.clamp_max(0)),
    ]  # fmt: skip


def reductions():
    return [draw(2, 4, 6), draw(6), draw(6), draw(4), draw(4, 6)], (1, 2, 3, 4), lambda x, a, b, c, d: [
        *(x.sum(1), x.abs().sum(), x.mean((0, 2), True), x.amax(-1), x.norm(dim=-1), x.softmax(-1), x.softmax(1)),
        *(x.log_softmax(-1), functional.layer_norm(x, [6], a, b), functional.layer_norm(x, [6])),
        *(functional.layer_norm(x, [4, 6], d, d), functional.group_norm(x, 2, c, c), batch_norm(x, c, c, c, c * c + 1)),
    ]  # fmt: skip


def products():
    return [draw(2, 5, 8), draw(6, 8), draw(6), draw(2, 8, 3)], (1, 2), lambda x, weight, bias, y: [
        *(functional.linear(x, weight, bias), functional.linear(x, weight), (x @ y).clamp(torch.finfo().min)),
        torch.baddbmm(x[..., :3], x, y, beta=0.5, alpha=2),
        functional.conv1d(x.mT, weight[..., None].repeat(1, 1, 3)),
    ]  # fmt: skip


def images():
    return [draw(2, 4, 8, 10), draw(4, 4, 3, 3), draw(4)], (1, 2), lambda x, weight, bias: [
        batch_norm(functional.conv2d(x, weight, None, 2, 1), bias, bias, bias, bias * bias + 1).relu(),
        *(functional.conv2d(x, weight, bias, dilation=2), functional.conv2d(x, weight[:, :1], bias, 1, 1, 1, 4)),
        *(functional.conv2d(x, weight[:, :2], groups=2), functional.conv_transpose2d(x, weight, bias, 2, 1, 1)),
        *(functional.max_pool2d(x, 3, 2, 1), functional.avg_pool2d(x, 2), functional.avg_pool2d(x, 3, 1, 1)),
        *(functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False), functional.adaptive_avg_pool2d(x, (4, 2))),
        *(functional.interpolate(x, scale_factor=2), functional.interpolate(x, (11, 13), mode="bilinear")),
        functional.interpolate(x, (11, 13), mode="bilinear", align_corners=True),
    ]  # fmt: skip


def attentions():
    mask = torch.zeros(2, 1, 5, 7).index_fill(3, torch.tensor([1, 6]), -torch.inf)
    examples = [draw(2, 4, 5, 8), draw(2, 4, 7, 8), draw(2, 4, 7, 8), mask, mask == 0, (mask == 0).tril(-1)]
    return examples, (), lambda q, k, v, mask, truths, padded: [
        *(attention(q, k, v), attention(q, k, v, mask, scale=0.2), attention(q, k, v, truths)),
        *(attention(q, k, v, is_causal=True), attention(q, k[:, :2], v[:, :2], mask, enable_gqa=True)),
        attention(q, k, v, padded),  # with a row that sees nothing
        (q @ k.mT).masked_fill(~truths, torch.finfo().min).softmax(-1),
    ]  # fmt: skip


@each_device
@pytest.mark.parametrize("family", [moves, formulas, reductions, products, images, attentions])
def test_results_are_torchs(device, family):
    examples, weights, function = family()
    results = engine_for(device, function, examples, weights)(examples)
    errors = {}
    for position, (actual, expected) in enumerate(zip(results, function(*examples), strict=True)):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        errors[position] = float((actual.float() - expected.float()).abs().max() / expected.float().abs().max())
    assert {position: error for position, error in errors.items() if not error < TOLERANCES[device]} == {}


@each_device
def test_a_call_that_the_device_would_get_wrong_is_declined(device):
    """Each result hides what has gone wrong on the way to it."""

    def function(a, b, c, d, mask):
        return (a @ a.T).sigmoid(), b.sqrt().relu(), (c / c).relu(), d.exp().tanh(), (a + mask).softmax(1)

    ordinary = [torch.rand(4, 4) + 0.5 for _ in range(5)]
    engine = engine_for(device, function, ordinary)
    faults = [(0, torch.nan), (0, torch.inf), (0, 1e30), (1, -1), (2, 0), (3, 100), (4, -torch.inf), (4, torch.nan)]
    for position, value in faults + [(0, 200), (3, 12), (0, 1e-7)] * (device == NPU):
        arguments = list(ordinary)
        arguments[position] = torch.full((4, 4), float(value))
        with pytest.raises(Declined):
            engine(arguments)
    for actual, expected in zip(engine(ordinary), as_list(function(*ordinary)), strict=True):
        assert_near(actual, expected, TOLERANCES[device])


@each_device
def test_a_call_that_would_choose_nan_is_declined(device):
    x, truths = draw(4, 4), torch.ones(4, 1, dtype=torch.bool)
    engine = engine_for(device, lambda x, truths: x.where(truths, torch.nan).relu(), [x, truths])
    assert_near(engine([x, truths])[0], x.relu(), TOLERANCES[device])
    with pytest.raises(Declined):
        engine([x, truths.tril(-1)])


ALONE = {
    "exp": torch.exp,
    "tanh": torch.tanh,
    "reciprocal": torch.reciprocal,
    "hardswish": functional.hardswish,
    "norm": lambda x: x.norm(dim=-1),
    "cube": lambda x: x**3,
    "small row": lambda x: x.norm(dim=-1) / x[:, 0],
    "clamp": lambda x: (x * x).clamp(min=0.5),
    "logarithm": lambda x: x.sigmoid().log() - 1,
    "pool": lambda x: functional.avg_pool2d(x[None, None], 3, 1, 1, count_include_pad=False),
    "quotient": lambda x: x[:1] / x,
    "log_softmax": lambda x: x.log_softmax(-1),
}


@each_device
@pytest.mark.parametrize("name", ALONE)
def test_a_formula_is_right_or_declined_at_every_scale(device, name):
    """Alone, since a plug-in fuses only what has no other reader."""
    ordinary, answered = torch.rand(4, 8) + 0.5, []
    engine = engine_for(device, ALONE[name], [ordinary])
    scales = [ordinary * scale for scale in (1, 1e-4, -1e-3, 0.03, -9, 12, 100, -400, 19000, 1e9)]
    for x in (*scales, torch.cat([scales[1][:1], ordinary[1:]])):
        with contextlib.suppress(Declined):
            assert_near(engine([x])[0], ALONE[name](x), TOLERANCES[device])
            answered.append(x)
    assert answered[0] is scales[0]


@each_device
@pytest.mark.parametrize(("scale", "offset"), [(3000, 0), (0.01, 0), (30, 300)])
def test_a_norm_keeps_its_accuracy_where_squares_would_not(device, scale, offset):
    x = draw(4, 64) * scale + offset
    (result,) = engine_for(device, lambda x: functional.layer_norm(x, [64]), [x])([x])
    assert_near(result, functional.layer_norm(x, [64]), TOLERANCES[device])
