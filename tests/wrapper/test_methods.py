"""Methods other than forward."""

import copy

import lightning
import pytest
import torch
import transformers
from helpers import Block, assert_compiled, counts, wrap
from torch import nn

import torch_modcache as modcache

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def share(fast):
    return modcache.report(fast).compiled_share


def test_text_features_of_clip():
    layers = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2, **layers}
    config = transformers.CLIPConfig(text_config=text, vision_config={"image_size": 32, **layers}, projection_dim=8)
    fast, ids = wrap(model := transformers.CLIPModel(config).eval()), torch.randint(50, (2, 7))
    for _ in range(3):
        torch.testing.assert_close(fast.get_text_features(ids), model.get_text_features(ids))
    assert modcache.report(fast).compiled_calls and share(fast) > 0.95


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(Block(), Block()).train()

    def training_step(self, batch, index):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore::FutureWarning")
@torch.enable_grad()
def test_training_step_of_lightning():
    fast = wrap(copy.deepcopy(plain := Regression()), strict=True)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    for model in (plain, fast):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, logger=False, **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(X.repeat(2, 1), batch_size=2))
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert modcache.report(fast).compiled_calls >= 7
    assert_compiled(fast, 0.9)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.calls = nn.Parameter(torch.randn(50, 8)), 0

    def score(self, x):
        return (x @ self.table.T).softmax(1)

    def count(self):
        self.calls += 1
        return self.calls


def test_a_method_that_does_its_own_arithmetic_is_traced_whole():
    fast = wrap(model := Scorer(), strict=True)
    modcache.warmup(fast.score, X)
    torch.testing.assert_close(fast.score(X), model.score(X))
    assert modcache.report(fast).compiled_calls == 1 and share(fast) == 1


def test_a_method_that_computes_nothing_is_left_alone():
    fast = wrap(model := Scorer(), strict=True)
    assert [fast.count() for _ in range(9)] == list(range(1, 10)) and model.calls == 9
    assert counts(fast) == (0, 0) and fast.count.__name__ == "count"


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.net = nn.Parameter(torch.eye(8)), nn.Linear(8, 1)
        self.optimizer = torch.optim.Adam(self.parameters())

    def forward(self, x):
        return self.net(x)

    def fit(self, x):
        self.optimizer.zero_grad()
        self.predict(x).square().sum().backward()
        self.optimizer.step()
        return self

    def predict(self, x):
        return self(x @ self.weight)

    def stream(self, x):
        while (shift := (yield self.net(x))) is not None:
            x = x + shift
        return "done"

    def drive(self, step):
        return step()


@pytest.mark.slow
@torch.enable_grad()
def test_a_method_that_steps_an_optimizer_and_returns_self():
    fast = wrap(copy.deepcopy(plain := Learner()))
    for _ in range(6):
        assert fast.fit(X) is fast and plain.fit(X) is plain
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert_compiled(fast, 0.99)


def test_a_method_calls_the_forward_that_was_set_on_the_wrapper():
    modcache.warmup((fast := wrap(model := Learner())).predict, X)
    forward = fast.forward
    fast.forward = lambda x: forward(x) + 100
    for _ in range(3):
        torch.testing.assert_close(fast.predict(X), model.predict(X) + 100)
    assert_compiled(fast, 0.1)  # the method's own product runs as Python


def test_a_method_inside_one_that_only_drives_it():
    fast = wrap(model := Learner())
    for _ in range(5):
        torch.testing.assert_close(fast.drive(lambda: fast.predict(X)), model.predict(X))
    assert share(fast) == 1


def test_methods_that_compute_nothing_leave_the_share_as_it_was():
    fast = wrap(Learner())
    for _ in range(3):
        fast.drive(lambda: (fast.predict(X), fast.drive(list)))
    assert_compiled(fast)
    fast.drive(lambda: fast.drive(list))
    assert_compiled(fast)


def test_a_generator_method():
    fast = wrap(model := Learner())
    streams = fast.stream(X), model.stream(X)
    for shift in (None, 1, 2, 3):
        torch.testing.assert_close(*(stream.send(shift) for stream in streams))
    with pytest.raises(StopIteration, match="done"):
        next(streams[0])
    assert modcache.report(fast).compiled_calls == 3
    assert_compiled(fast)
    with pytest.raises(TypeError, match="generator"):
        wrap(model.stream)
