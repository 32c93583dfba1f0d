"""Whole models on the Arm build under qemu, against their answers here. `make test-arm` adds the kernels' tests."""

import copy
import platform

import pytest
import torch
import transformers
from fuzzing import KEY
from helpers import compiled_call, forget_process_state, reasons, wrap
from language_models import language_model
from programs import assert_near

import torch_modcache as modcache
from torch_modcache.demo.examples import load_example

pytestmark = [pytest.mark.slow, pytest.mark.cpp, pytest.mark.skipif(platform.machine() != "x86_64", reason="no qemu")]
# As shares of the largest result. A last bit of difference can move a rounded input of a lowered layer by a step.
TOLERANCES = {None: 2e-5, "bf16": 2e-2, "int8": 6e-2, "int4": 6e-2}


def small_resnet():
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128, 256], depths=[1, 2])
    return transformers.ResNetModel(config).eval(), {"pixel_values": torch.randn(1, 3, 96, 96)}


def small_mobilenet():
    config = transformers.MobileNetV2Config(depth_multiplier=0.35, image_size=32)
    model, x = transformers.MobileNetV2Model(config), torch.randn(8, 3, 32, 32)
    for module in model.modules():
        module.momentum = 1  # so that one call sets its statistics
    model(x)
    return model.eval(), {"pixel_values": x[:1].clone()}


def small_llama():
    return language_model("llama", use_cache=False), {"input_ids": torch.randint(40, (2, 9))}


def assert_same_answers(on_arm, variant, path, model, inputs, precision):
    modcache.warmup(fast := wrap(model, precision=precision, freeze=True, strict=True), **inputs)
    modcache.pack(fast, path, KEY)

    def answer():
        forget_process_state()
        (run := modcache.load(path, KEY))(**inputs)  # which compares each program with torch
        result = next(iter(run(**inputs).values()))
        report = modcache.report(run)
        assert {(part.backend, part.origin) for part in report.subgraphs} == {("native", "packed")}, report
        return result

    expected = answer()
    with on_arm(variant) as processor:
        assert_near(answer(), expected, TOLERANCES[precision])
    assert processor.runs and processor.best_variant == variant.replace("i8mm", "bf16")


@pytest.mark.filterwarnings("ignore::torch_modcache.ModcacheWarning")  # of layers that random weights keep wide
@pytest.mark.parametrize(
    ("make", "precision"),
    [(small_resnet, None), (small_resnet, "int8"), (small_llama, "bf16"), (small_llama, "int4")],
)
def test_one_packed_file_gives_the_same_answers(on_arm, arm_variant, tmp_path, make, precision):
    assert_same_answers(on_arm, arm_variant, tmp_path / "model.enc", *make(), precision)


@pytest.mark.lengthy
@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", None),
        ("sentence-transformers/all-MiniLM-L6-v2", "bf16"),
        ("sentence-transformers/all-MiniLM-L6-v2", "int8"),
        ("microsoft/resnet-50", "int8"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "int4"),
    ],
)
def test_published_models_give_the_same_answers(on_arm, arm_variant, tmp_path, name, precision):
    model, inputs = load_example(name, 8)
    inputs |= {"pixel_values": torch.randn(1, 3, 64, 64)} if "pixel_values" in inputs else {}
    assert_same_answers(on_arm, arm_variant, tmp_path / "model.enc", model, inputs, precision)


@pytest.mark.lengthy
def test_depthwise_layers(on_arm, arm_variant, tmp_path):
    assert_same_answers(on_arm, arm_variant, tmp_path / "model.enc", *small_mobilenet(), None)


def test_training_has_eagers_gradients(on_arm, arm_variant):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=50, attention_probs_dropout_prob=0, **sizes)
    ).train()
    fast, ids, gradients = wrap(copy.deepcopy(model), strict=True), torch.randint(50, (8, 20)), []
    with on_arm(arm_variant) as processor, torch.enable_grad():
        fast(ids)
        for one, call in ((model, model), (fast, lambda ids: compiled_call(fast, ids, share=0.9))):
            torch.manual_seed(0)
            call(ids)[1].sin().sum().backward()
            gradients.append(torch.cat([weight.grad.flatten() for weight in one.parameters()]))
    assert processor.runs and not reasons(fast, "rebuilt")
    assert_near(*gradients, TOLERANCES[None])
