"""A forward that changes a small part of a large buffer copies none of the rest, and still fails over exactly."""

import copy

import pytest
import torch
from helpers import Forward, compiled_call, fail_after, wrap
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torch_modcache as modcache
from torch_modcache.executor import sized_plan

ROWS, X = torch.tensor([7, 2, 900, 4]), torch.arange(128.0).view(4, 32) % 7
WRITES = {
    "rows": lambda table, rows, x: table.__setitem__(rows, x),
    "accumulating": lambda table, rows, x: table.index_put_((rows,), x, accumulate=True),
    "index_copy": lambda table, rows, x: table.index_copy_(0, rows, x),
    "index_add": lambda table, rows, x: table.index_add_(0, rows, x, alpha=2),
    "index_fill": lambda table, rows, x: table.index_fill_(0, -rows, 3.0),
    "scatter": lambda table, rows, x: table.scatter_(0, rows[:, None].expand(4, 32), x),
    "scatter_add": lambda table, rows, x: table.scatter_add_(0, rows[:, None].expand(4, 32), x),
    "slice": lambda table, rows, x: table[3:7].add_(x),
    "slice of a row": lambda table, rows, x: table[5, 2:6].copy_(x[:, 1]),
    "its own rows": lambda table, rows, x: table.__setitem__(slice(0, 4), table[8:12]),
    "twice": lambda table, rows, x: (table.index_add_(0, rows, x), table[2:4].mul_(table[7].sum())),
}


def model_with(write):
    def forward(self, rows, x):
        before = self.table[2].clone()
        write(self.table, rows, self.first(x))
        return before, self.last(self.table[:9])

    model = Forward(forward, table=nn.Buffer(torch.empty(1000, 32)), first=nn.Linear(32, 32), last=nn.Linear(32, 3))
    for tensor in model.state_dict().values():
        tensor.random_(-2, 3)  # small integers add up the same in any order
    return model


class LargeResults(TorchDispatchMode):
    def __init__(self, table):
        super().__init__()
        self.table, self.operators = table, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        is_large = isinstance(result, torch.Tensor) and result.numel() >= self.table.numel()
        if is_large and (result.data_ptr() != self.table.data_ptr() or operator is torch.ops.aten.copy_.default):
            self.operators.append(operator)
        return result


@pytest.mark.parametrize("name", WRITES)
def test_nothing_large_is_copied(name, monkeypatch):
    plain = copy.deepcopy(model := model_with(WRITES[name]))
    modcache.warmup(fast := wrap(model, strict=True), ROWS, X)
    large = LargeResults(model.table)
    for method in ("compute", "finish"):

        def watched(*args, original=getattr(sized_plan.SizedPlan, method)):  # noqa: B008
            with large:
                return original(*args)

        monkeypatch.setattr(sized_plan.SizedPlan, method, watched)
    for _ in range(2):
        torch.testing.assert_close(
            (compiled_call(fast, ROWS, X, share=0.99), model.table), (plain(ROWS, X), plain.table)
        )
    assert large.operators == []


@pytest.mark.parametrize("name", WRITES)
def test_the_untouched_rows_do_not_count_as_eager_arithmetic(name):
    modcache.warmup(fast := wrap(model_with(WRITES[name])), ROWS, X)
    compiled_call(fast, ROWS, X, share=0.99)


@pytest.mark.parametrize("name", ["accumulating", "slice", "twice"])
@pytest.mark.parametrize("fault", ["lost", "oom"])
def test_a_fault_after_the_write_leaves_one_write(name, fault, npu):
    plain = copy.deepcopy(model := model_with(WRITES[name]))
    modcache.warmup(fast := wrap(model, devices=[npu.name, "cpu"], strict=True), ROWS, X)
    fail_after(npu, 1, fault)
    torch.testing.assert_close((fast(ROWS, X), model.table), (plain(ROWS, X), plain.table))
    assert modcache.report(fast).moves and modcache.report(fast).compiled_calls == 1


def test_bad_input_after_a_write_leaves_the_plain_models_state():
    def write(table, rows, x):
        table[3:7].add_(x)
        table.index_add_(0, rows, x * table[3])

    plain = copy.deepcopy(model := model_with(write))
    modcache.warmup(fast := wrap(model, strict=True), ROWS, X)
    for one in (fast, plain):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            one(ROWS + 2000, X)
    torch.testing.assert_close(model.table, plain.table)


def test_a_copy_from_before_the_write_and_a_view_from_after_it():
    def forward(self, table, x):
        old = table.clone()
        table[:4] += x
        return old, table[2:6], table * 2

    model, tables = Forward(forward), [torch.ones(1000, 32) for _ in range(2)]
    modcache.warmup(fast := wrap(model, strict=True), tables[0], X)
    ours = compiled_call(fast, tables[0], X, share=0.99)
    torch.testing.assert_close((ours, tables[0]), (model(tables[1], X), tables[1]))
    assert ours[1].data_ptr() == tables[0][2].data_ptr()
