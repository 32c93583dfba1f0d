"""A lowered embedding keeps no table of its own, and gives the rows that such a table would have."""

import pytest
import torch
from helpers import wrap

import torch_modcache as modcache
from torch_modcache.executor.prepared import PreparedPart
from torch_modcache.operators.quantizing import Weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_rows_are_rounded_as_they_are_looked_up(dtype):
    model = torch.nn.Sequential(torch.nn.Embedding(301, 64, dtype=dtype), torch.nn.ReLU())
    table, ids = model[0].weight, torch.randint(301, (2, 7))
    fast = wrap(model, precision="int8", strict=True)
    for _ in range(2):
        modcache.warmup(fast, ids)
        assert torch.equal(fast(ids), Weight.of(table, "int8 weights").widened(dtype)[ids].relu())
        assert {one.backend for one in modcache.report(fast).subgraphs} == {"native"}
        assert all(one.shape != table.shape for part in PreparedPart._shared.values() for one in part.tensors)
        table.mul_(-2)
