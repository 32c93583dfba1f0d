"""A setting of torch's that changes the result is part of a plan's guards."""

import torch
from helpers import Forward, check, compiled_call, reasons, wrap
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def attends(self, x):
    heads = self.a(x).view(1, 3, 2, 4).transpose(1, 2)
    return self.b(
        functional.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), is_causal=True).reshape(3, 8)
    )


def test_a_choice_of_attention_kernel_gets_its_own_plan():
    fast = wrap(model := Forward(attends, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), strict=True)
    check(fast, model, X)
    with sdpa_kernel(SDPBackend.MATH):
        check(fast, model, X)
        with torch.profiler.profile() as profile:
            assert torch.equal(compiled_call(fast, X), model(X))
    assert not any("flash" in event.name for event in profile.events())
    assert "choice of kernels" in "".join(reasons(fast, "miss"))
