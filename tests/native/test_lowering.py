"""What the lowering leaves to torch, and what it must keep of a graph."""

import pytest
import torch
from helpers import Forward, assert_compiled, check, reasons, stack, wrap
from programs import Lowered, drawn
from torch import nn
from torch.nn import functional

import torch_modcache as modcache
from torch_modcache.native.library import NativeError
from torch_modcache.native.torch_calls import TorchCall


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int32], ids=str)
def test_an_operator_with_a_plain_number_needs_no_python(dtype):
    def function(x):
        return x // 7, x % -7, x.fmod(2.5), x.div(3, rounding_mode="trunc"), 1.5**x

    names = ["floor_divide.default", "remainder.Tensor", "fmod.Tensor", "div.Tensor_mode", "pow.Tensor_Tensor"]
    x = drawn([5, 21], dtype)
    program = Lowered(function, x, left_to_torch=[f"aten.{name}" for name in names])
    program.check(x, rtol=0, atol=0)
    assert all(TorchCall(node, 0).binding() for node in program.program.operators)


@pytest.mark.parametrize("factors", [{}, {"beta": 0, "alpha": 0.3}, {"beta": 2}])
def test_a_batch_of_products_with_a_term_needs_no_python(factors):
    given = torch.randn(1, 5), torch.randn(2, 3, 4), torch.randn(2, 4, 5)
    given[0][0, 0] = torch.nan
    Lowered(lambda *three: torch.baddbmm(*three, **factors), *given).check(*given)


@pytest.mark.parametrize(
    ("unused", "operators", "bad"),
    [
        (lambda x, n: functional.embedding(n, x).sum(), [], 3),
        (lambda x, n: x[n], ["aten.index.Tensor"], 3),
        (lambda x, n: n // n, ["aten.floor_divide.default"], 0),
    ],
)
def test_an_unused_operator_still_raises(unused, operators, bad, capfd):
    x, good = torch.randn(3, 4), torch.tensor([1])
    program = Lowered(lambda x, n: (unused(x, n), x + 1)[1], x, good, left_to_torch=operators)
    program.check(x, good)
    with pytest.raises(NativeError):
        program.run([x, torch.tensor([bad])], [x])
    assert torch.__version__ < "2.13" or not capfd.readouterr().err  # before that, torch logs the error itself


def test_the_caller_gets_torchs_own_error_and_the_program_stays_in_use():
    model = Forward(lambda self, n: self.table(n) * 2, table=nn.Embedding(5, 4))
    fast = wrap(model)
    check(fast, model, torch.tensor([1, 2]))
    with pytest.raises(IndexError, match="index out of range in self"):
        fast(torch.tensor([1, 5]))
    check(fast, model, torch.tensor([3, 4]))


def test_an_error_of_an_operator_that_python_calls_is_not_blamed_on_an_earlier_program():
    model = Forward(lambda self, x, n: self.layers(x).index_fill(1, n, 0.5), layers=stack())
    fast, x = wrap(model), torch.randn(2, 8)
    with torch.no_grad():
        check(fast, model, x, torch.tensor([1]))
        assert len(modcache.report(fast).subgraphs) > 1
        assert "aten.index_fill.int_Scalar" in modcache.report(fast).torch_operators
        with pytest.raises(IndexError):
            fast(x, torch.tensor([7]))
        check(fast, model, x, torch.tensor([2]))


def test_a_view_of_a_frozen_weight_serves_both_the_preparation_and_the_call():
    def function(x, weight):
        turned = weight.t()
        first, second = turned.split(2)
        return x * turned + turned.exp(), x[:2] * first + second.exp()

    given = torch.randn(4, 3), torch.randn(3, 4)
    program = Lowered(function, *given, frozen=[1])
    program.check(*given)
    assert "exp" not in program.program.text


def test_a_window_too_long_for_a_step_is_left_to_torch():
    given = torch.randn(1, 1, 70_003), torch.randn(2, 1, 70_000) / 300
    Lowered(functional.conv1d, *given, left_to_torch=["aten.convolution.default"]).check(*given)


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y.as_strided([5, 3], [7, 2], 1) * 2,
        lambda y: y[1].as_strided([5, 3], [7, 2]) * 2,
        lambda y: torch.view_as_real(torch.complex(y, y * 2).as_strided([5, 3], [7, 2], 1) * 2),
        lambda y: y.view(torch.int16) + 1,
        lambda y: torch.view_as_real(torch.view_as_complex(y[..., 2:4]).conj() * 2),
        lambda y: torch.complex(y, y).conj().imag * 2,
    ],
)
def test_an_operator_that_reads_memory_sees_the_plain_models_layout(read):
    """Our convolution puts its channels last. Its sums of small whole numbers are exact."""
    model = Forward(lambda self, x: read(self.layer(x)), layer=nn.Conv2d(3, 4, 1, bias=False))
    model.layer.weight.copy_(torch.randint(-3, 4, (4, 3, 1, 1)))
    check(wrap(model), model, torch.randint(-3, 4, (2, 3, 5, 6)).float())


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn], ids=str)
def test_a_result_of_a_dtype_that_only_torch_knows(dtype):
    """Neighbours in memory must not be taken for views of each other."""
    left = ["aten._to_copy.default", "aten.empty_strided.default", "aten.copy.default"]
    for length in range(8, 200, 16):
        x = torch.randn(length)
        (actual,), (expected,) = Lowered(lambda x: x.to(dtype), x, left_to_torch=left).both(x)
        assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_the_default_dtype_holds(dtype):
    model = Forward(lambda self, n: (n / 3 + torch.ones(3), (n * 0.1).float()))
    torch.set_default_dtype(dtype)
    try:
        check(wrap(model), model, torch.tensor([1, 2, 1001]))
    finally:
        torch.set_default_dtype(torch.float32)


def test_torchs_two_gradients_of_hardtanh_at_a_nan_cause_no_rebuild():
    model, x = nn.ReLU6(), torch.randn(5, requires_grad=True)
    fast = wrap(model, check=True)
    with torch.enable_grad():
        for _ in range(4):
            fast(x).sum().backward()
    assert_compiled(fast)
    assert not reasons(fast, "rebuilt")


def test_a_result_and_its_clone_can_be_changed_apart():
    model = Forward(lambda self, x: (y := x * 2, y.clone()))
    fast, x = wrap(model), torch.randn(5)
    check(fast, model, x)
    result, clone = fast(x)
    result.zero_()
    assert torch.equal(clone, x * 2)
