"""Calls share a batch only where no answer can depend on the other callers."""

import pytest
import torch
from helpers import Forward, wrap
from serving import run_jobs
from text_models import KEY
from torch import nn
from torch.nn import functional

import torch_modcache as modcache
from torch_modcache.batching.calls import CallQueue
from torch_modcache.batching.jobs import DONE
from torch_modcache.batching.joining import Call
from torch_modcache.packing.families import families_of
from torch_modcache.text.lengths import groups_by_length


def answers_of_a_queue(tmp_path, model, examples, calls):
    """Each must be the model's own. Returns the rows in each call of the model, and the reports."""
    fast = wrap(model.eval(), dynamic=True, strict=True, cache=False)
    for example in examples:
        fast(**example)
    modcache.pack(fast, tmp_path / "model.enc", KEY)
    run = modcache.load(tmp_path / "model.enc", KEY)
    (family,) = set(families_of(plans := run._contents.entries).values())
    jobs = [Call(family.fit_for(list(call.values())), list(call.values()), [0]) for call in calls]
    reports, rows = run_jobs(CallQueue(plans), jobs)
    for call, report in zip(calls, reports, strict=True):
        if report[-1] is DONE:
            torch.testing.assert_close(report[0][0], model(**call))
            assert report[0][0].untyped_storage().nbytes() == report[0][0].nbytes
    assert modcache.report(run).compiled_calls > 0 == modcache.report(run).eager_calls
    return rows, reports


APART = {
    "layers": lambda self, x: self.norm(functional.gelu(self.linear(x))).softmax(-1),
    "heads": lambda self, x: (heads := x.view(-1, 2, 4).contiguous()).bmm(heads.mT).view(len(x), -1),
    "time first": lambda self, x: self.linear(x.transpose(0, 1).contiguous()).cumsum(0).transpose(0, 1).contiguous(),
    "images": lambda self, x: functional.max_pool2d(self.image(x[:, None]), 2).flatten(1).mean(1, keepdim=True),
    "a token in front": lambda self, x: torch.cat([self.linear.bias.expand(x.shape[0], 1, 8), x], 1).amax(1),
    "own rows by number": lambda self, x: x[torch.arange(x.shape[0]), x[:, :, 0].argmax(1)],
}
MIXED = {
    "a mean over the batch": lambda self, x: x - x.mean(0),
    "a maximum that seldom matters": lambda self, x: torch.where(x.max() > 1e6, -x, x),
    "a running maximum that seldom matters": lambda self, x: torch.where(x.cummax(0).values > 1e6, -x, x),
    "softmax over the batch": lambda self, x: x.softmax(0),
    "attention over the batch": lambda self, x: functional.scaled_dot_product_attention(*[x.transpose(0, 1)[None]] * 3)[
        0
    ].transpose(0, 1),
    "pairs": lambda self, x: (x[:, 0] @ x[:, 0].T).sum(1),
    "the batch size": lambda self, x: x / x.shape[0],
    "the row's number": lambda self, x: x + torch.arange(x.shape[0])[:, None, None],
    "a size made of the batch size": lambda self, x: x * x.new_ones(x.shape[0] + 1).sum(),
    "a table by the row's place": lambda self, x: self.table.gather(1, x[:, 0].argsort(1)),
    "as many columns as rows": lambda self, x: x.repeat(1, 25, 1)[:, : x.shape[0]].sum(1),
    "a column by the batch size": lambda self, x: x.repeat(1, 300, 1).narrow(1, x.shape[0], 2) * 2,
    "the first row": lambda self, x: x + x[:1],
    "a neighbour": lambda self, x: x.roll(1, 0),
    "a reshape across rows": lambda self, x: x.transpose(0, 1).reshape(x.shape) * 2,
    "rows by value": lambda self, x: x[(x[:, 0, 0] > 1e6).long()],
    "the batch's own statistics": lambda self, x: functional.batch_norm(x, None, None, training=True),
}


@pytest.mark.parametrize("name", [*APART, *MIXED, "another way for one row"])
def test_which_calls_share_a_batch(tmp_path, name):
    image = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2))
    forward = {**APART, **MIXED}.get(name, lambda self, x: x * 2 if x.shape[0] == 1 else x * 3)
    model = Forward(
        forward, linear=nn.Linear(8, 8), norm=nn.LayerNorm(8), image=image, table=nn.Parameter(torch.randn(2048, 8))
    )
    calls = [{"x": torch.randn(rows, 4, 8)} for rows in (1, 3, 1, 3)]
    rows, reports = answers_of_a_queue(tmp_path, model, calls[:2], calls)
    assert sorted(rows) == ([8] if name in APART else [1, 1, 3, 3]) and all(report[-1] is DONE for report in reports)


def masked_mean(self, input_ids, attention_mask):
    return (self.table(input_ids) * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


def scaled_past_a_length(self, input_ids, attention_mask):
    last = torch.arange(input_ids.shape[1]).max()
    return masked_mean(self, input_ids, attention_mask) * torch.where(last > 500, 2, 1)


PADDING = {
    "a masked mean": masked_mean,
    "each token": lambda self, input_ids, attention_mask: self.table(input_ids).cumsum(1) * attention_mask[..., None],
    "a plain mean": lambda self, input_ids, attention_mask: self.table(input_ids).mean(1),
    "the last token": lambda self, input_ids, attention_mask: self.table(input_ids)[:, -1] * 2,
    "scaling past a length": scaled_past_a_length,
}


def tokens(length, rows=1):
    return {"input_ids": torch.randint(1, 20, (rows, length)), "attention_mask": torch.ones(rows, length).long()}


@pytest.mark.parametrize("name", PADDING)
def test_only_a_model_that_ignores_padding_gets_any(tmp_path, name):
    model, calls = Forward(PADDING[name], table=nn.Embedding(20, 8)), list(map(tokens, (5, 12, 9, 100, 100)))
    rows, _ = answers_of_a_queue(tmp_path, model, [tokens(5), tokens(5, 3)], calls)
    assert sorted(rows) == ([2, 3] if name in ("a masked mean", "each token") else [1, 1, 1, 2])


def test_no_caller_can_make_a_model_pass_for_one_that_ignores_padding(tmp_path):
    model, calls = Forward(PADDING["a plain mean"], table=nn.Embedding(20, 8)), list(map(tokens, (5, 12, 200, 190)))
    for call in calls[:2]:
        call["input_ids"].zero_()
    assert answers_of_a_queue(tmp_path, model, [tokens(5), tokens(5, 3)], calls)[0] == [1] * 4


def test_one_callers_bad_values_fail_only_that_call(tmp_path):
    model, calls = Forward(masked_mean, table=nn.Embedding(20, 8)), list(map(tokens, (5, 6, 7)))
    calls[1]["input_ids"][0, 4] = 20
    _, reports = answers_of_a_queue(tmp_path, model, [tokens(5), tokens(5, 3)], calls)
    assert reports[0][-1] is reports[2][-1] is DONE and isinstance(reports[1][-1], IndexError)


def test_little_of_a_batch_is_padding():
    lengths = torch.randint(4, 250, (300,)).tolist()
    groups = groups_by_length(lengths, 64)
    assert sorted(position for group in groups for position in group) == list(range(300)) and len(groups) < 45
    assert sum(len(group) * lengths[group[0]] for group in groups) < 1.05 * sum(lengths)
