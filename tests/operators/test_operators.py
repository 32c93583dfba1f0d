"""Operators and modules whose own trace would fail, read values, or serve only one size."""

import functools
import itertools
import warnings

import pytest
import torch
import transformers
from every_size import SIZES, modes, sequences, serves_every_size
from helpers import (
    ALL_BUT_DECODING,
    ALL_BUT_DRAWS,
    Forward,
    assert_compiled,
    check,
    compiled_call,
    counts,
    reasons,
    wrap,
)
from torch import nn
from torch.nn import functional

import torch_modcache as modcache


def encoder(layer=nn.TransformerEncoderLayer, mask_check=True, **options):
    made = layer(8, 2, 16, dropout=0.0, **{"batch_first": True, **options})
    with warnings.catch_warnings(action="ignore"):
        return nn.TransformerEncoder(made, 2, nn.LayerNorm(8), mask_check=mask_check).eval()


def causal(length):
    return nn.Transformer.generate_square_subsequent_mask(length)


def padding(batch, length):
    return torch.arange(length) >= (length - torch.arange(batch)).clamp(min=1)[:, None]


def translation(batch, length):
    masks = None, causal(length + 2), None, padding(batch, length), None, padding(batch, length)
    return *sequences(batch, length), *sequences(batch, length + 2), *masks


@pytest.mark.slow
@modes
def test_transformer_with_a_causal_mask_and_padding(trains):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    serves_every_size(model, translation, trains, share=ALL_BUT_DRAWS if trains else 1, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"batch_first": False}, {"norm_first": True, "activation": "gelu"}])
def test_one_plan_serves_a_causal_mask_and_any_other(options):
    fast, x = wrap(model := encoder(**options)), torch.randn(5, 5, 8)
    for mask in (causal(5), causal(5).T.contiguous(), torch.randn(5, 5).relu(), torch.full((5, 5), -torch.inf)):
        check(fast, model, x, mask)
    assert counts(fast)[0] == 1


@pytest.mark.parametrize("mask_check", [True, False])
def test_one_plan_serves_padding_wherever_it_lies(mask_check):
    fast, x = wrap(model := encoder(mask_check=mask_check)), torch.randn(3, 5, 8)
    at_ends, one_empty = padding(3, 5), padding(3, 5).index_fill(0, torch.tensor(1), True)
    for mask in (at_ends, at_ends.flip(1), one_empty, one_empty.flip(1), torch.zeros_like(at_ends)):
        check(fast, model, x, None, mask)
        check(fast, model, x.masked_fill(mask[:, :, None], torch.nan), None, mask)
    assert counts(fast)[0] == 1
    with pytest.raises(RuntimeError, match="at least one"):
        fast(x, None, torch.ones_like(at_ends))


@pytest.mark.parametrize("options", [{}, {"need_weights": False}, {"average_attn_weights": False}])
def test_fused_attention_with_a_row_that_is_all_hidden(options):
    fast, x = wrap(model := nn.MultiheadAttention(8, 2, batch_first=True).eval()), torch.randn(3, 5, 8)
    for mask in (padding(3, 5), padding(3, 5).flip(1)):
        check(fast, model, x, x, x, key_padding_mask=mask, attn_mask=causal(5).isinf(), **options)


class Suspicious(nn.TransformerEncoderLayer):
    def forward(self, src, src_mask=None, src_key_padding_mask=None, is_causal=False):
        return super().forward(src, src_mask, src_key_padding_mask) * (1 + is_causal + (src_key_padding_mask is None))


@pytest.mark.filterwarnings("ignore::torch_modcache.ModcacheWarning")
def test_layers_of_the_users_own_see_what_they_do_in_eager():
    fast, x = wrap(model := encoder(Suspicious)), torch.randn(3, 5, 8)
    for masks in ([torch.zeros(5, 5)], [causal(5)], [None, padding(3, 5).flip(1)]):
        for _ in range(3):
            torch.testing.assert_close(fast(x, *masks), model(x, *masks))
        assert_compiled(fast, 0.9)
    # With padding only at the ends, torch gives the layers a nested tensor.
    for _ in range(2):
        torch.testing.assert_close(fast(x, None, padding(3, 5)), model(x, None, padding(3, 5)))
    assert any("nested" in reason for reason in reasons(fast, "eager"))


def experts(kind="Mixtral", layers=2):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "moe_intermediate_size": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    mixture = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{kind}Config")(
        num_hidden_layers=layers, use_cache=False, **sizes, **heads, **mixture
    )
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def tokens(batch, length):
    return (torch.randint(50, (batch, length)),)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "trains"), [("Mixtral", torch.float32, True), ("Qwen3Moe", torch.bfloat16, False)]
)
def test_mixture_of_experts(kind, dtype, trains):
    tolerance = 1e-4 if dtype is torch.float32 else 5e-2
    serves_every_size(experts(kind).to(dtype), tokens, trains, atol=tolerance, rtol=tolerance)


@pytest.mark.slow
def test_mixture_of_experts_generates():
    fast, (prompt,) = wrap(model := experts().eval(), strict=True), tokens(2, 5)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "use_cache": True}
    assert torch.equal(fast.generate(prompt, **options), model.generate(prompt, **options))
    assert modcache.report(fast).compiled_calls == 6
    assert_compiled(fast, ALL_BUT_DECODING)


@pytest.mark.inductor
def test_mixture_of_experts_on_inductor():
    block = experts(layers=1).model.layers[0].mlp
    model = Forward(lambda self, x: self.block(self.up(x)), up=nn.Linear(8, 16), block=block)
    serves_every_size(model, sequences, backend="inductor", dynamic=True, atol=1e-4, rtol=1e-4)


def pooled(pool, rank):
    convolution = getattr(nn, f"Conv{rank}d")(2, 2, 1)
    model = Forward(lambda self, x: pool(self.convolution(x)), convolution=convolution)
    return model, lambda batch, side: (torch.randn(batch, 2, *[side + 4 + 3 * n for n in range(rank)]),)


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["Avg", "Max"])
@pytest.mark.parametrize(("size", "rank"), [(1, 2), (7, 1), (7, 2), (7, 3)])
def test_adaptive_pooling(size, kind, rank, trains):
    pool = getattr(nn, f"Adaptive{kind}Pool{rank}d")(size)
    serves_every_size(*pooled(pool, rank), trains, [*SIZES, (2, 10)], atol=1e-3, rtol=1e-4)


@modes
def test_adaptive_pooling_to_a_dynamic_size(trains):
    model, make = pooled(lambda x: functional.adaptive_avg_pool2d(x, (x.shape[2] - 2, None)), 2)
    serves_every_size(model, make, trains, atol=1e-3, rtol=1e-4)


RESIZING = [(1, "linear"), (2, "bilinear"), (2, "bicubic"), (3, "trilinear")]
RESIZING += itertools.product((1, 2, 3), ("nearest", "nearest-exact"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "mode", "scale"),
    [(rank, mode, 1.3) for rank, mode in RESIZING] + [(rank, mode, 2) for rank, mode in RESIZING if rank == 2],
)
def test_gradients_of_resizing(rank, mode, scale):
    serves_every_size(*pooled(nn.Upsample(scale_factor=scale, mode=mode), rank), True, atol=1e-3, rtol=1e-4)


@modes
@pytest.mark.parametrize(
    "factory",
    [
        lambda n: torch.linspace(0, 1, n),
        lambda n: torch.linspace(0, n - 1, steps=n, dtype=torch.float64).long(),
        lambda n: torch.linspace(-n, n / 3, 4).sum(),
        lambda n: torch.logspace(0, 1, n, base=2),
        lambda n: torch.hann_window(n) + torch.hamming_window(n, periodic=False),
        lambda n: torch.blackman_window(n, False) + torch.bartlett_window(n),
    ],
)
def test_factories_of_a_dynamic_length(factory, trains):
    model = Forward(lambda self, x: self.linear(x).sum(2) * factory(x.shape[1]), linear=nn.Linear(8, 2))
    serves_every_size(model, sequences, trains, eager=["for any size"], share=0.9, atol=1e-4, rtol=1e-4)


def constructed(self, x):
    batch, length, _ = x.shape
    return (
        x * torch.tensor(length),
        torch.tensor([length]),
        torch.tensor([[batch, 1], [2, length * 2]], dtype=torch.int32),
        torch.as_tensor((length, 0.5, length / 3)),
        torch.tensor(data=length > 6),
        torch.as_tensor(x.shape, device=x.device),
        x.new_tensor([length, batch]).add_(1),
    )


def test_tensors_made_of_sizes():
    serves_every_size(Forward(constructed), sequences)


def test_tensor_of_a_size_overflows_as_in_eager():
    fast = serves_every_size(Forward(lambda self, x: x + torch.tensor(x.shape[1], dtype=torch.int8)), sequences)
    with pytest.raises(RuntimeError, match="overflow"):
        fast(*sequences(3, 200))


@pytest.mark.slow
def test_mobilenet_with_tensorflows_padding():
    model = transformers.MobileNetV2Model(transformers.MobileNetV2Config(depth_multiplier=0.1, output_stride=8))
    serves_every_size(model, lambda *size: (torch.randn(size),), sizes=[(2, 3, n, n) for n in (16, 32, 40)])


@pytest.mark.parametrize(("line", "traces"), [("isinstance(n, (float, int))", 2), ("x.to(int).sum() > -1e9", 3)])
def test_int_leaves_a_size_dynamic_unless_the_class_itself_is_needed(line, traces):
    space = {"__name__": "users_module"}
    exec(f"def forward(self, x):\n    n = int(x.shape[1])\n    return x * n * int('2') * ({line})", space)
    fast = wrap(model := Forward(space["forward"]))
    for size in SIZES:
        check(fast, model, *sequences(*size))
    assert counts(fast)[0] == traces and "int" not in space


@functools.lru_cache(maxsize=2)
def ramp(length):
    return torch.arange(length) / length


def test_a_memoized_table_for_each_size():
    serves_every_size(Forward(lambda self, x: x * ramp(x.shape[1])[:, None]), sequences)
    assert type(ramp(7)) is torch.Tensor and type(ramp) is type(functools.cache(len))


@pytest.mark.filterwarnings("ignore::torch_modcache.ModcacheWarning")
def test_a_memoized_table_that_is_changed_in_place():
    ramp.cache_clear()
    check(fast := wrap(model := Forward(lambda self, x: x + ramp(8))), model, x := torch.ones(8))
    ramp(8).mul_(2)
    for _ in range(3):
        torch.testing.assert_close(fast(x), model(x))
    assert any("changed after" in reason for reason in reasons(fast, "eager"))


@torch.enable_grad()
@pytest.mark.parametrize(
    ("loss", "target"), [(nn.MultiMarginLoss(), [0, 1]), (nn.MultiLabelMarginLoss(), [[0, -1, 0], [1, -1, 0]])]
)
def test_score_that_is_exactly_at_the_margin_gets_no_gradient(loss, target):
    fast = wrap(Forward(lambda m, scores, target: loss(scores * 1, target) * 2))
    for _ in range(2):
        fast(torch.randn(2, 3, requires_grad=True), torch.tensor(target)).backward()
    scores = torch.tensor([[2.0, 1, 0], [1, 2, 1]], requires_grad=True)
    compiled_call(fast, scores, torch.tensor(target), share=0.8).backward()
    assert not scores.grad.any()
