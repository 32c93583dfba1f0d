"""What the report, the warnings and `explain` tell a user."""

import re
from pathlib import Path

import pytest
import torch
from helpers import TESTS, Block, Forward, check, mlp, own_warnings, reasons, run_script, wrap
from torch import nn

import torch_modcache as modcache

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def line_named_in(text):
    file, number = re.search(r"at (\S+\.py):(\d+)", text).groups()
    return Path(file).read_text().splitlines()[int(number) - 1].strip()


def test_the_share_and_the_time_of_a_whole_model():
    fast = wrap(model := mlp())
    assert modcache.report(fast).compiled_share is None
    check(fast, model, X)
    report = modcache.report(fast)
    assert report.compiled_share == 1 and report.trace_seconds > 0 and "arithmetic compiled: 100%" in repr(report)


def sorts(self, x):
    return self.layer(x).sort().values


def test_the_time_in_torchs_kernels_and_their_operators(capsys):
    check(fast := wrap(model := mlp()), model, X)
    assert modcache.report(fast).share_in_torch == 0 and modcache.report(fast).torch_operators == []
    modcache.explain(fast := wrap(Forward(sorts, layer=nn.Linear(8, 8))), X)
    assert re.search(r"\d+% of the time goes to torch's own kernels, for aten.sort", capsys.readouterr().out)
    report = modcache.report(fast)
    assert 0 < report.share_in_torch < 1 and report.to_dict()["share_in_torch"] == report.share_in_torch
    assert report.torch_operators == report.subgraphs[-1].torch_operators == ["aten.sort.default"]
    assert all("time in torch" in text and "aten.sort.default" in text for text in (repr(report), report._repr_html_()))


def test_a_subgraphs_program_can_be_printed():
    check(fast := wrap(model := Forward(sorts, layer=nn.Linear(8, 8))), model, X)
    report = modcache.report(fast)
    lines = report.subgraphs[-1].program.splitlines()
    assert lines[0].startswith("program") and any("torch aten.sort" in line for line in lines)
    assert lines[-1] in report._repr_html_()
    check(fast := wrap(model, backend="eager"), model, X)
    assert modcache.report(fast).subgraphs[-1].program is None and modcache.report(fast).share_in_torch is None


def test_hooks_that_keep_a_model_mostly_eager_are_warned_of():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 24))
    model[1].register_forward_hook(lambda *_: None)
    fast = wrap(model)
    with pytest.warns(modcache.ModcacheWarning, match=r"7\d% of the model's arithmetic runs eagerly: a hook") as caught:
        for _ in range(6):
            torch.testing.assert_close(fast(X), model(X))
    (warning,) = own_warnings(caught)
    assert __file__ in str(warning.message) and warning.filename == __file__
    assert modcache.report(fast).compiled_share == pytest.approx(0.25, abs=0.03)


def test_a_reason_names_the_line_and_what_to_do():
    def forward(self, x):
        hidden = self.a(x)
        if hidden.sum() > 0:
            hidden = -hidden
        return self.b(hidden)

    modcache.warmup(fast := wrap(Forward(forward, a=Block(), b=Block())), X)
    event = next(event for event in modcache.report(fast).events if "branches on" in event.reason)
    assert line_named_in(event.reason) == "if hidden.sum() > 0:" and "torch.where" in event.advice


def test_a_miss_names_the_argument_and_the_call():
    class Scaled(nn.Module):
        def forward(self, x, mask, temperature):
            return x * mask.sum() / temperature

    fast = wrap(Scaled())
    fast(X, -X, 0.5)
    fast(X, -X, temperature=0.5)
    fast(X, -X, temperature=0.7)
    event = next(event for event in modcache.report(fast).events if "argument values of temperature" in event.reason)
    assert line_named_in(event.with_advice()) == "fast(X, -X, temperature=0.7)" and "as a tensor" in event.advice
    fast(X, X[:2], temperature=0.7)
    assert any("([3, 8] to [2, 8]) of mask" in reason for reason in reasons(fast, "miss")), reasons(fast, "miss")


@pytest.mark.slow
def test_torchs_logs_stay_off_stderr(tmp_path):
    source = """
        class Awkward(nn.Module):
            def forward(self, x):
                scale = x.sum().item()
                return (x[x > 0] * scale).sin(), torch.linalg.lstsq(x, x).solution.round()
        modcache.warmup(fast := modcache.wrap(model := Awkward()), torch.eye(3))
        finish(fast, model, torch.eye(3))
    """
    report = run_script(tmp_path / "script.py", source, {"PYTHONWARNINGS": "ignore"})
    assert report["compiled_calls"] and not re.sub("still tracing.*\n", "", report["stderr"])


def test_explain_gives_speed_reasons_and_hints(capsys):
    model = Forward(lambda self, x: self.b(self.a(x) * x.sum().item()), a=Block(), b=Block(), norm=nn.BatchNorm1d(8))
    with torch.enable_grad():
        modcache.explain(wrap(model), X)
    text = capsys.readouterr().out
    assert re.search(r"\d+% of the arithmetic runs compiled", text) and re.search(r"ms in eager: [\d.]+x", text)
    assert "torch.no_grad()" in text and "model.eval()" in text and "x.sum().item()" in line_named_in(text)
    modcache.explain(wrap(mlp()), X)
    text = capsys.readouterr().out
    assert text.startswith("100% of") and "no_grad" not in text and "Reasons" not in text


@pytest.mark.slow
def test_explain_takes_a_plain_model_and_leaves_it_as_it_was(capsys):
    modcache.explain(model := nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), X)
    assert capsys.readouterr().out.startswith("100% of") and model[1].num_batches_tracked == 0


@pytest.mark.slow
def test_the_first_example_of_the_readme(tmp_path):
    example = re.search("```python\n(.*?)```", (TESTS.parent / "README.md").read_text(), re.DOTALL)[1]
    report = run_script(tmp_path / "example.py", f"torch.set_grad_enabled(True)\n{example}{_PRINT_REPORT}")
    assert report["compiled_calls"] == 1 and report["compiled_share"] == 1


_PRINT_REPORT = "print(json.dumps(modcache.report(fast).to_dict()))"
