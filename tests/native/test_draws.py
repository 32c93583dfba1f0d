"""Dropout's masks are torch's own, bit for bit, and so is whatever is drawn after them."""

import copy
from unittest import mock

import pytest
import torch
from helpers import ALL_BUT_DRAWS, compiled_call, wrap
from torch import nn

from torch_modcache.native import draws

BERNOULLI = torch.ops.aten.bernoulli.p
pytestmark = pytest.mark.skipif(not draws.draws_as_torch_does(), reason="this torch draws with another generator")


@pytest.fixture(autouse=True)
def without_earlier_threads(monkeypatch):
    monkeypatch.setattr(draws, "_is_contended", False)


@pytest.mark.parametrize("spent", [0, 1, 2, 623, 624, 625])
def test_masks_follow_the_seed(variant, spent):
    def drawn(call):
        torch.manual_seed(spent)
        torch.rand(spent), torch.randn(1)  # which leaves a second normal number in the generator
        sizes_and_shares = [(4096, 0.9), (312 * 14, 0.5), (10_007, 1e-3), (5000, 1 - 1e-12)]
        masks = [call(BERNOULLI, [torch.empty(size, dtype=torch.bool), share], {}) for size, share in sizes_and_shares]
        return [*masks, torch.randn(3), torch.get_rng_state()]

    expected = drawn(lambda operator, args, _: operator(*args))
    torch.testing.assert_close(drawn(draws.call_with_quick_draws), expected, rtol=0, atol=0)


def test_a_draw_of_another_thread_is_not_undone(monkeypatch):
    draw, others = draws.library().c.modcache_draw_mask, []
    monkeypatch.setattr(
        draws.library().c, "modcache_draw_mask", lambda *args: others.append(torch.rand(5)) or draw(*args)
    )
    mask, _ = (draws.call_with_quick_draws(BERNOULLI, [torch.empty(5000, dtype=torch.bool), 0.5], {}) for _ in range(2))
    torch.manual_seed(0)
    assert len(others) == 1
    assert torch.equal(torch.rand(5), others[0]) and torch.equal(torch.bernoulli(mask, 0.5), mask)


@torch.enable_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_training_draws_so(dtype):
    model = nn.Sequential(nn.Linear(64, 256), nn.Dropout(0.3), nn.Linear(256, 64)).to(dtype)
    fast, x = wrap(copy.deepcopy(model)), torch.randn(40, 64, dtype=dtype)
    for _ in range(2):
        fast(x).sum().backward()
    torch.manual_seed(1)
    with mock.patch.object(draws, "_filled", wraps=draws._filled) as filled:
        actual = [compiled_call(fast, x, share=ALL_BUT_DRAWS), torch.rand(3)]
    torch.manual_seed(1)
    torch.testing.assert_close(
        actual, [model(x), torch.rand(3)], **{"atol": 0.02, "rtol": 0} if dtype.itemsize == 2 else {}
    )
    assert filled.call_count == 1
