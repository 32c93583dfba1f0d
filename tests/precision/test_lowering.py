"""`wrap(precision=...)`: what is lowered, what that may cost, and what is stored."""

import copy
import json
from unittest.mock import Mock

import pytest
import torch
import transformers
from cpp_driver import Driver
from fuzzing import KEY
from helpers import Forward, compiled_call, counts, forget_process_state, members_of, reasons, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.checking import simulation
from torch_modcache.executor.prepared import PreparedPart
from torch_modcache.operators.quantizing import Weight

# The errors that each precision must lie between. The lower one shows that it was used.
ERRORS = {"bf16": (1e-4, 0.02), "int8": (1e-3, 0.06), "int4": (0.01, 0.3)}
X = torch.linspace(-1, 1, 5 * 64).reshape(5, 64).sin()
precisions = pytest.mark.parametrize("precision", ERRORS)


def error(actual, expected):
    assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def layers(fast):
    return modcache.report(fast).precision.layers


def perceptron():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Sequential(nn.Linear(96, 40), nn.Linear(40, 9))).eval()


def bert():
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.BertModel(transformers.BertConfig(vocab_size=2000, initializer_range=0.06, **sizes)).eval()


def tokens(batch, length):
    mask = (torch.arange(length) < length - 3 * torch.arange(batch)[:, None]).long()
    return {"input_ids": torch.randint(100, (batch, length)), "attention_mask": mask}


class Convolutional(nn.Module):
    """One of each kind of layer that freezing knows."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU6())
        self.wide = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32))
        self.depthwise = nn.Sequential(nn.Conv2d(32, 32, 5, padding=2, groups=32), nn.Hardswish(), nn.MaxPool2d(2))
        self.grouped, self.line = nn.Conv2d(32, 32, 1, groups=4), nn.Sequential(nn.Conv1d(32, 24, 3, 2, 1), nn.SiLU())
        self(torch.randn(4, 3, 32, 32))  # which moves the statistics

    def forward(self, x):
        x = self.stem(x)
        return self.line(self.grouped(self.depthwise((self.wide(x) + x).relu())).flatten(2))


# Only native code rounds the inputs, which is most of int8's error where they have 7 bits.
@pytest.mark.parametrize(
    ("precision", "backend"),
    [("bf16", "eager"), ("int4", "eager"), *((precision, "auto") for precision in ERRORS)],
)
def test_the_error_is_small_and_is_the_one_reported(precision, backend):
    before = copy.deepcopy(model := perceptron())
    modcache.warmup(fast := wrap(model, backend=backend, precision=precision, strict=True, check=True), X)
    measured, report = error(compiled_call(fast, X), model(X)), modcache.report(fast)
    assert ERRORS[precision][0] < measured < ERRORS[precision][1]
    assert report.precision.error == pytest.approx(measured, rel=0.7) and 0.95 < report.precision.cosine < 1
    assert layers(fast)["0"] == precision and f"cosine: {report.precision.cosine:.4f}" in repr(report)
    assert json.loads(json.dumps(report.to_dict()))["precision"]["layers"] == layers(fast)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_nothing_is_lowered_unasked():
    modcache.warmup(wrap(model := perceptron(), precision="int4"), X)
    modcache.warmup(fast := wrap(model, freeze=True), X)
    assert error(compiled_call(fast, X), model(X)) < 1e-6 and modcache.report(fast).precision is None


@pytest.mark.parametrize(
    ("precision", "message"),
    [
        ("fp8", "bf16, int8, int4"),
        ({"0": torch.int8}, "bf16, int8, int4"),
        ({"head": "int8"}, "precision pattern 'head'"),
    ],
)
def test_bad_precisions(precision, message):
    with pytest.raises(ValueError, match=message):
        modcache.wrap(perceptron(), precision=precision)


def test_precision_by_module():
    modcache.warmup(fast := wrap(perceptron(), precision={"2": "int8", "2.1": "bf16"}), X)
    assert layers(fast) == {"0": "unchanged", "2.0": "int8", "2.1": "bf16"}
    modcache.warmup(fast := wrap(perceptron(), precision={"2.0": None, "*": "int8"}), X)
    assert layers(fast) == {"0": "int8", "2.0": "unchanged", "2.1": "int8"}


def test_a_layer_that_costs_too_much_accuracy_stays_wider():
    model = nn.Sequential(*[nn.Linear(64, 64) for _ in range(4)]).eval()
    model[1].bias[0], model[2].weight[:, 0] = 3000, 0  # an outlier, which the next layer ignores
    modcache.warmup(fast := wrap(model, precision="int8"), X)
    assert layers(fast) == {"0": "int8", "1": "int8", "2": "bf16", "3": "int8"}
    assert modcache.report(fast).precision.error < 0.03
    # Other weights are measured afresh, and the same ones are not.
    for other, traces in ((model, 0), (nn.Sequential(*[nn.Linear(64, 64) for _ in range(4)]).eval(), 1)):
        forget_process_state()
        modcache.warmup(fast := wrap(other, precision="int8"), X)
        assert counts(fast)[0] == traces and layers(fast)["2"] == ("int8" if traces else "bf16")


def test_a_model_that_returns_classes_is_measured_at_its_last_layer():
    modcache.warmup(fast := wrap(Forward(lambda self, x: self.net(x).argmax(1), net=perceptron()), precision="int8"), X)
    assert ERRORS["int8"][0] < modcache.report(fast).precision.error < ERRORS["int8"][1]


def test_attention_that_bf16_would_spoil_keeps_its_layers_wider():
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(*(one(x)[None, None] for one in (self.q, self.k, self.v)))

    model = Forward(forward, **{name: nn.Linear(64, 64) for name in "qkv"})
    model.k.bias.normal_(0, 300)
    with pytest.warns(modcache.ModcacheWarning, match="not at the precision that was asked for"):
        modcache.warmup(fast := wrap(model, precision="bf16"), torch.randn(40, 64))
    assert set(layers(fast).values()) == {"unchanged"}


@pytest.mark.parametrize(("asked", "given"), [({"1": None, "*": "int4"}, "unchanged"), ({"1": "int8"}, "int8")])
def test_a_pattern_matches_a_tied_weight_under_either_name(asked, given):
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100))
    model[1].weight = model[0].weight
    modcache.warmup(fast := wrap(model, precision=asked), torch.arange(5))
    assert layers(fast) == {"0": given}


def test_a_weight_that_is_split_is_lowered():
    modcache.warmup(fast := wrap(nn.MultiheadAttention(64, 2).eval(), precision="int8"), X, -X, X + 1)
    assert layers(fast) == {"in_proj_weight": "int8", "out_proj": "int8"}


@torch.enable_grad()
def test_gradients_keep_the_models_precision():
    fast = wrap(model := perceptron(), precision="int8")
    with pytest.warns(modcache.ModcacheWarning, match="no_grad"):
        modcache.warmup(fast, X)
    gradients = [
        torch.autograd.grad(run(X).sum(), model.parameters()) for run in (model, lambda x: compiled_call(fast, x))
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_generation_with_a_lowered_model(monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes)).eval()
    fast, prompt = wrap(model, precision="int8", strict=True), torch.randint(100, (1, 6))
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    rounded = []
    monkeypatch.setattr(
        simulation, "Weight", Mock(wraps=Weight, of=lambda *given: rounded.append(1) or Weight.of(*given))
    )
    earlier = list(PreparedPart._shared.values())
    modcache.warmup(fast.generate, prompt, **options)
    prepared = [tensor for part in PreparedPart._shared.values() if part not in earlier for tensor in part.tensors]
    assert 0 < sum(tensor.nbytes for tensor in prepared) < 1.6 * model.num_parameters()  # one copy, padded to panels
    assert len(rounded) <= len(layers(fast)) and counts(fast)[0] > 10  # at most once for all plans
    assert_native(fast)
    ours, theirs = (one.generate(prompt, **options).logits[0] for one in (fast, model))
    assert 1e-3 < error(ours, theirs) < 0.05 and modcache.report(fast).compiled_calls == 5


@pytest.mark.parametrize("depth", [32, 96])
def test_int4_keeps_each_groups_extreme_and_zeros(depth):
    weight = torch.randint(-7, 8, (5, depth)).float()
    weight[:, ::32], weight[4] = torch.tensor([[8.0], [-8], [8], [-8], [0]]), 0
    weight[0], weight[2] = weight[0].clamp(min=-7), weight[2].clamp(min=-7)
    assert torch.equal(Weight.of(weight, "int4").widened(torch.float32), weight)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_large_weight_is_widened_in_pieces_to_the_same_values(monkeypatch, precision):
    monkeypatch.setattr(simulation, "_PIECE", 200)
    weight = Weight.of(torch.randn(11, 64), precision)
    assert torch.equal(simulation._widened_in_pieces(weight, torch.bfloat16), weight.widened(torch.bfloat16))


def assert_native(fast):
    assert {part.backend for part in modcache.report(fast).subgraphs} == {"native"} and not reasons(fast, "rebuilt")


@pytest.mark.slow
@precisions
def test_a_transformer_in_native_code_at_dynamic_sizes(precision):
    fast = modcache.wrap(model := bert(), precision=precision, dynamic=True, background=False, strict=True)
    fast(**tokens(2, 24))
    for given in (tokens(2, 24), tokens(3, 37)):
        assert ERRORS[precision][0] < error(compiled_call(fast, **given)[0], model(**given)[0]) < ERRORS[precision][1]
    assert_native(fast)


@pytest.mark.parametrize(
    ("precision", "bounds"), [(None, (0, 1e-5)), ("bf16", ERRORS["bf16"]), ("int8", ERRORS["int8"])]
)
def test_convolutions_in_native_code(precision, bounds):
    model, x = Convolutional().eval(), torch.randn(2, 3, 32, 32)
    modcache.warmup(fast := wrap(model, freeze=True, precision=precision, strict=True), x)
    assert bounds[0] < error(compiled_call(fast, x), model(x)) < bounds[1]
    assert_native(fast)
    model.load_state_dict(Convolutional().state_dict())
    x[0, 0, 5, 5] = torch.nan
    result = compiled_call(fast, x)
    assert result[0].isnan().any() and error(result[1], model(x)[1]) < bounds[1]


def test_channels_last_pooling_and_a_product_of_two_inputs():
    def forward(self, image, x):
        return nn.functional.adaptive_avg_pool2d(self.convolution(image), 1), x @ x.T

    model = Forward(forward, convolution=nn.Conv2d(4, 8, 1)).to(memory_format=torch.channels_last)
    inputs = (
        torch.randn(2, 1, 1, 4).permute(0, 3, 1, 2).expand(2, 4, 5, 5).contiguous(memory_format=torch.channels_last),
        torch.randn(200, 8),
    )
    modcache.warmup(fast := wrap(model, precision="int8", strict=True), *inputs)
    ours, theirs = compiled_call(fast, *inputs), model(*inputs)
    assert ERRORS["int8"][0] < error(ours[0], theirs[0]) < ERRORS["int8"][1] and error(ours[1], theirs[1]) < 1e-6
    assert_native(fast)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_models_on_live_weights(dtype):
    model, x = perceptron().to(dtype), X.to(dtype)
    modcache.warmup(fast := wrap(model, strict=True), x[:3])
    model[0].weight.data.mul_(2)
    assert error(compiled_call(fast, x[:3]), model(x[:3])) < 0.01
    assert_native(fast)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "share"), [("bf16", 0.52), ("int8", 0.28), ("int4", 0.21)])
@pytest.mark.filterwarnings("ignore:no packed plan takes a batch of 1")
def test_a_packed_model_holds_only_the_small_weights(tmp_path, precision, share):
    model, given, sizes = bert(), tokens(2, 9), []
    for asked in (None, precision):
        modcache.warmup(fast := wrap(model, precision=asked), **given)
        modcache.warmup(fast, **tokens(3, 11))
        modcache.pack(fast, path := tmp_path / f"{asked}.enc", KEY)
        sizes.append(len(members_of(path, KEY)[3]))
    assert sizes[1] < share * sizes[0]
    torch.testing.assert_close(modcache.load(path, KEY)(**given)["last_hidden_state"], fast(**given)[0])


@pytest.mark.cpp
def test_python_and_cpp_run_a_packed_model(tmp_path):
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 9)).eval()
    ids, asked = torch.randint(100, (7,)), {"0": "int8", "1": "int8", "2": "int4", "3": "bf16"}
    modcache.warmup(fast := wrap(model, precision=asked, strict=True), ids)
    modcache.pack(fast, path := tmp_path / "model.enc", KEY)
    packed, expected = modcache.load(path, KEY), compiled_call(fast, ids)
    torch.testing.assert_close(packed(ids), expected)
    assert {part.origin for part in modcache.report(packed).subgraphs} == {"packed"}
    with Driver() as driver:
        driver.load(path, KEY)
        reply = driver.run(ids)
    assert {one for _, one, _ in reply["subgraphs"]} == {"native"}
    torch.testing.assert_close(*reply["outputs"].values(), expected)
