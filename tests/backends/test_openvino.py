"""Real models across two real runtimes."""

import os

import pytest
import torch
from helpers import check, compiled_call, counts, forget_process_state, mlp, placed, reasons, stack, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.backends import find_backend
from torch_modcache.backends import openvino as adapter
from torch_modcache.demo.examples import load_example
from torch_modcache.devices import find_device
from torch_modcache.devices.openvino import settings

OPENVINO = "openvino:CPU"
BOTH = [OPENVINO, "cpu"]
X = torch.linspace(-1, 1, 24).reshape(3, 8)


@pytest.fixture(autouse=True)
def given_back():
    yield
    modcache.enable(OPENVINO)


def running_on_openvino(fast):
    parts = modcache.report(fast).subgraphs
    return [(part.device, part.backend) == (OPENVINO, "openvino") and part.origin != "pending" for part in parts]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "placement", "split"),
    [
        pytest.param("google-bert/bert-base-uncased", None, [False, *[True] * 14], marks=pytest.mark.lengthy),
        ("microsoft/resnet-50", {"resnet.encoder.stages.3": "cpu"}, [True, False, True]),
    ],
)
def test_real_model_loses_openvino_mid_stream_and_gets_it_back(name, placement, split, monkeypatch):
    model, inputs = load_example(name)
    expected = model(**inputs)[0]
    fast = wrap(model, devices=BOTH, placement=placement, strict=True)
    modcache.warmup(fast, **inputs)

    def answers(where):
        # A call that has just lost its device does not wait for the next one's code.
        result = compiled_call(fast, **inputs, share=0.99) if any(where) else fast(**inputs)
        torch.testing.assert_close(result[0], expected, rtol=1e-3, atol=1e-3)
        assert modcache.report(fast).eager_calls == 0
        assert running_on_openvino(fast) == where

    answers(split)
    runs, run = [], adapter._Engine.__call__

    def dies_on_the_second_subgraph(*args):
        runs.append(1)
        if len(runs) >= 2:
            raise RuntimeError("device removed")
        return run(*args)

    with monkeypatch.context() as patch:
        patch.setattr(adapter._Engine, "__call__", dies_on_the_second_subgraph)
        patch.setattr(find_device(OPENVINO), "probe", dies_on_the_second_subgraph)
        answers([False] * len(split))
    modcache.wait(fast)
    answers(split)
    work = counts(fast)
    modcache.disable(OPENVINO)
    answers([False] * len(split))
    modcache.enable(OPENVINO)
    modcache.wait(fast)
    answers(split)
    assert counts(fast) == work


@pytest.mark.slow
def test_cached_code_holds_no_weights_and_engines_follow_changes(cache):
    model = stack()
    for weight in model.parameters():
        weight.view(-1)[:2] = torch.frombuffer(bytearray(b"MAR?" * 2), dtype=torch.float32)
    for work in [(1, 3), (0, 0)]:
        forget_process_state()
        check(fast := wrap(model, devices=BOTH), model, X)
        assert counts(fast) == work and all(running_on_openvino(fast))
    assert not any(b"MAR?MAR?" in path.read_bytes() for path in cache.glob("*-*"))
    assert all(subgraph.copies_weights for subgraph in modcache.report(fast).subgraphs)
    for change in (lambda: model.load_state_dict(stack().state_dict()), lambda: model[2].up.weight.data.mul_(2)):
        change()
        torch.testing.assert_close(fast(X), model(X))
        modcache.wait(fast)
        check(fast, model, X)
        assert all(running_on_openvino(fast)) and counts(fast) == (0, 0)
    assert os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"


@pytest.mark.slow
@pytest.mark.parametrize("fixed", [False, True], ids=["as on a CPU", "as on an NPU"])
def test_sizes_that_vary(fixed, monkeypatch):
    monkeypatch.setattr(find_backend("openvino"), "needs_fixed_sizes", lambda device: fixed)
    model, _ = load_example(None)
    fast = wrap(model, devices=BOTH, strict=True)
    for length in (4, 5, 9, 5):
        ids = torch.randint(100, (2, length))
        fast(ids)
        torch.testing.assert_close(compiled_call(fast, ids), model(ids), rtol=1e-4, atol=1e-4)
        assert running_on_openvino(fast) == [False, *[True] * 7]
    with pytest.raises(IndexError):
        fast(torch.full((2, 5), 2**32 + 1))


def test_float64_stays_with_torch():
    check(fast := wrap(model := mlp().double(), devices=BOTH), model, X.double())
    assert placed(fast) == ["cpu"]


def test_wrong_or_failed_engine_sends_the_subgraph_to_the_next_device(monkeypatch):
    monkeypatch.setattr(adapter._Engine, "__call__", lambda self, arguments: [torch.zeros(3, 4)])
    check(fast := wrap(model := mlp(), devices=BOTH), model, X)
    assert placed(fast) == ["cpu"] and "differs from torch's" in reasons(fast, "move")[0]
    monkeypatch.setattr(adapter, "_Engine", None)
    check(fast := wrap(model := nn.Linear(8, 2), devices=BOTH), model, X)
    assert placed(fast) == ["cpu"] and "openvino failed" in reasons(fast, "move")[0]


def test_asynchronous_way_of_the_npu_and_gpu(monkeypatch):
    build = adapter._Engine.__init__

    def as_for_an_accelerator(self, *args):
        build(self, *args)
        self._device = find_device(OPENVINO)

    monkeypatch.setattr(adapter._Engine, "__init__", as_for_an_accelerator)
    check(fast := wrap(model := mlp(), devices=BOTH), model, X)
    assert running_on_openvino(fast) == [True] and settings("NPU") == {"NPU_BYPASS_UMD_CACHING": True}


@pytest.mark.slow
def test_left_padding_that_the_warm_up_did_not_have():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, use_cache=False, **sizes)).eval()
    ids, mask = torch.randint(50, (2, 6)), torch.ones(2, 6, dtype=torch.long)
    modcache.warmup(fast := wrap(model, devices=BOTH, strict=True), ids, attention_mask=mask)
    mask[0, :3] = 0
    logits = compiled_call(fast, ids, attention_mask=mask).logits
    torch.testing.assert_close(logits, model(ids, attention_mask=mask).logits, rtol=1e-4, atol=1e-4)
    assert any(running_on_openvino(fast)) and not reasons(fast, "move")


@pytest.mark.parametrize(
    "layer", [nn.ReLU(), nn.ReLU6(), nn.MaxPool2d(2), nn.Sigmoid(), nn.Tanh(), nn.GELU(), nn.SiLU()], ids=repr
)
def test_nan_stays_nan(layer):
    model, x = nn.Sequential(nn.Conv2d(2, 4, 1), layer), torch.randn(1, 2, 4, 4)
    modcache.warmup(fast := wrap(model, devices=BOTH, strict=True), x)
    x[0, 0, 1, 1] = torch.nan
    check(fast, model, x)
    assert all(running_on_openvino(fast)), reasons(fast, "move")


@pytest.mark.slow
def test_a_network_with_batch_norm_and_pooling_on_the_cpu_back_end():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1))
    model(x := torch.randn(2, 3, 12, 12) + 1)  # which moves its statistics
    modcache.warmup(fast := wrap(model.eval(), backend="openvino-cpu", freeze=True, strict=True), x)
    torch.testing.assert_close(compiled_call(fast, x), model(x), atol=1e-4, rtol=1e-4)
    assert [part.backend for part in modcache.report(fast).subgraphs] == ["openvino-cpu"]
