"""`torch.compile(model, backend="modcache")` on real architectures."""

import copy

import pytest
import torch
import transformers
from helpers import DEFAULT_OPTIONS

import torch_modcache as modcache
from torch_modcache.wrapper import torch_compile

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE = 3
SIZES = [(2, 8), (3, 11)]


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, -2:] = 0
    return {"input_ids": torch.randint(10, 50, (batch, length)), "attention_mask": mask}


def text_and_image(batch, length):
    inputs = text(batch, length)
    inputs["input_ids"][:, 1:5] = IMAGE
    return {**inputs, "pixel_values": torch.randn(batch, 3, 16, 16)}


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SMALL))


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))


def llava():
    vision = transformers.CLIPVisionConfig(**SMALL, image_size=16, patch_size=8)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**SMALL), image_token_index=IMAGE
    )
    return transformers.LlavaForConditionalGeneration(config)


def compiled(model):
    return torch.compile(model, backend="modcache", options=DEFAULT_OPTIONS)


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch_compile, "_by_options", {})


def products_outside_subgraphs(model, inputs):
    """The result of a call, and its matrix products that the profiler saw outside any subgraph."""
    with torch.profiler.profile() as profile:
        result = model(**inputs)

    def is_in_subgraph(event):
        return event is not None and (event.name.startswith("modcache: ") or is_in_subgraph(event.cpu_parent))

    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    return result, [event for event in products if not is_in_subgraph(event)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "inputs", "sizes"), [(bert, text, SIZES), (llama, text, SIZES), (llava, text_and_image, SIZES[:1])]
)
def test_every_matrix_product_runs_compiled(build, inputs, sizes):
    fast = compiled(model := build().eval())
    for size in sizes:
        fast(**inputs(*size))
        before, given = modcache.report(fast), inputs(*size)
        result, left = products_outside_subgraphs(fast, given)
        expected, all_products = products_outside_subgraphs(model, given)
        torch.testing.assert_close(result.logits, expected.logits)
        assert all_products and not left
        report = modcache.report(fast)
        assert report.eager_calls == before.eager_calls and report.compiled_calls > before.compiled_calls
        layers = [part for part in report.subgraphs if ".layer" in part.name]
        assert layers and all(part.backend == "native" and part.origin != "pending" for part in layers)


@pytest.mark.slow
@pytest.mark.parametrize(("build", "inputs"), [(bert, text), (llava, text_and_image)])
def test_gradients(build, inputs):
    plain = build().train()
    fast = compiled(copy.deepcopy(plain))
    for step in range(3):
        given, before = inputs(2, 8), step and modcache.report(fast)
        for model in (plain, fast):
            torch.manual_seed(step)
            model.zero_grad()
            with torch.enable_grad():
                model(**given, labels=given["input_ids"]).loss.backward()
        torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in (fast, plain)))
    report = modcache.report(fast)
    assert report.eager_calls == before.eager_calls and report.compiled_calls > before.compiled_calls
