"""Each precision beside ONNX Runtime, OpenVINO and zentorch, with what it costs in accuracy."""

import functools
import importlib.util
import statistics

import precision_peers
import pytest
import torch
import transformers
from deployed import ALL, LOWERED, TEXT, batch_of, image_batch, model_of, paragraphs
from figures import FIGURES, MODELS, run_script, steady

import torch_modcache as modcache
from torch_modcache.backends import host

SECONDS = 8
PEERS = {
    "float32": {"ONNX Runtime": precision_peers.onnx_runtime, "OpenVINO": precision_peers.openvino},
    "int8": {"ONNX Runtime": precision_peers.onnx_runtime, "OpenVINO": precision_peers.openvino},
    "bf16": {"OpenVINO": precision_peers.openvino},
}
HAS_ZENTORCH = importlib.util.find_spec("zentorch")  # `make bench` installs it on AMD's processors


def peers_for(precision, name):
    """Zentorch compiles each model for about a minute, so it gets only the three that every precision has."""
    has_zentorch = HAS_ZENTORCH and precision != "int8" and name in LOWERED
    return PEERS[precision] | ({"zentorch": precision_peers.zentorch} if has_zentorch else {})


def wrapped(model, inputs, precision):
    lowered = None if precision == "float32" else precision
    modcache.warmup(fast := modcache.wrap(model, freeze=True, precision=lowered, strict=True), **inputs)
    return fast


@pytest.mark.parametrize(
    ("precision", "name"),
    [*(("float32", name) for name in ALL), *((one, name) for one in ("int8", "bf16") for name in LOWERED)],
)
def test_speed(record, caches, precision, name):
    if precision == "bf16" and "avx512_bf16" not in host.cpu_flags():
        pytest.skip("the processor has no bf16 instructions")
    model, inputs = model_of(name), batch_of(name, 0)
    ways = {"modcache": wrapped(model, inputs, precision)}
    ways |= {label: make(name, precision, caches) for label, make in peers_for(precision, name).items()}
    title, expected = f"Speed in {precision}", model(**inputs)[0].flatten()
    times = steady(title, name, {label: functools.partial(way, **inputs) for label, way in ways.items()}, SECONDS)
    record(f"{precision}, {name}", times["modcache"])
    row = FIGURES[title][name]
    row["vs the faster"] = min(row[f"vs {label}"] for label in peers_for(precision, name))
    for label, way in ways.items():
        row[f"{label}, cosine (%)"] = 100 * torch.cosine_similarity(way(**inputs)[0].flatten(), expected, 0).item()
    assert modcache.report(ways["modcache"]).eager_calls == 0


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
def test_nearest_neighbours(record, precision):
    """Whether each of 256 paragraphs has the same nearest paragraphs as it has in float32."""
    name = "MiniLM, 16 x 128"
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT[name][0])
    encoded = tokenizer(paragraphs()[:256], padding="max_length", truncation=True, max_length=128, return_tensors="pt")
    fast = wrapped(model := model_of(name), batch_of(name, 0), precision)

    def neighbours(encoder):
        batches = zip(encoded["input_ids"].split(16), encoded["attention_mask"].split(16), strict=True)
        sums = [(encoder(input_ids=ids, attention_mask=mask)[0] * mask[:, :, None]).sum(1) for ids, mask in batches]
        embeddings = torch.nn.functional.normalize(torch.cat(sums))
        return (embeddings @ embeddings.T).fill_diagonal_(-1).topk(10).indices

    ours, theirs = neighbours(fast), neighbours(model)
    shared = (ours[:, :, None] == theirs[:, None]).any(2).float().mean().item()
    record("share of neighbours", [shared])
    assert modcache.report(fast).eager_calls == 0
    same_nearest = (ours[:, 0] == theirs[:, 0]).float().mean().item()
    FIGURES["Task scores"][precision] |= {
        "MiniLM, same nearest (%)": 100 * same_nearest,
        "shared of ten (%)": 100 * shared,
    }


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_same_class(record, precision):
    fast = wrapped(model := model_of("ResNet-50, 8"), image_batch(8, 0), precision)
    batches = [image_batch(8, number) for number in range(1, 9)]
    same = torch.cat([fast(**one)[0].argmax(1) == model(**one)[0].argmax(1) for one in batches]).float().mean().item()
    record("share of classes", [same])
    assert modcache.report(fast).eager_calls == 0
    FIGURES["Task scores"][precision]["ResNet-50, same class (%)"] = 100 * same


@pytest.mark.parametrize("name", MODELS)
def test_warm_start(record, name):
    """Ours is timed to its second result, the first in int8, so it includes preparing the weights."""
    starts = {"modcache, int8": "second", "torch.compile": "first"}
    _, *rounds = ([run_script("start.py", name, peer, "call")[end] for peer, end in starts.items()] for _ in range(3))
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    record(f"warm start in int8, {name}", [turn[0] for turn in rounds])
    FIGURES["Warm start in int8"][name] = {
        "modcache (s)": ours,
        "torch.compile (s)": theirs,
        "vs torch.compile": theirs / ours,
    }
