"""Stored files of each version of the manifest, in Python and in C++."""

import json

import pytest
import torch
from cpp_driver import Driver
from fuzzing import FORMATS, KEY
from helpers import compiled_call, members_of
from torch import nn
from torch.nn import functional

import torch_modcache as modcache
from torch_modcache.backends.inductor import InductorBackend

ROWS = torch.arange(4 * 150 * 64.0).cos().view(4, 150, 64)
# It has machine code for AVX2 and torch 2.13, which is wrong on more than one thread.
WITH_MACHINE_CODE = FORMATS / "2-model-built-on-one-thread.enc"
WITH_PROGRAMS = FORMATS / "4-model.enc"
IMAGES, IDS = torch.arange(5 * 3 * 64.0).cos().view(5, 3, 8, 8), torch.arange(15).view(5, 3) % 7


class Residual(nn.Module):
    """What WITH_MACHINE_CODE holds."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(64, 64), nn.LayerNorm(64)
        self.linear.load_state_dict(
            {"weight": torch.arange(4096.0).sin().view(64, 64) / 8, "bias": torch.arange(64.0).cos() / 8}
        )

    def forward(self, x):
        return self.norm(x + self.linear(x))


class Captioner(nn.Module):
    """What WITH_PROGRAMS holds, with a dynamic batch."""

    def __init__(self):
        super().__init__()
        self.convolution, self.table = nn.Conv2d(3, 8, 3, padding=1), nn.Embedding(7, 8)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 5)
        for weight in self.parameters():
            weight.data = torch.arange(weight.numel()).sin().view_as(weight) / 2

    def forward(self, images, ids):
        patches = functional.max_pool2d(self.convolution(images).relu(), 2).flatten(2).transpose(1, 2)
        tokens = self.norm(torch.cat([patches, self.table(ids)], 1))[:, None]
        attended = functional.scaled_dot_product_attention(tokens, tokens, tokens)
        return self.head(attended[:, 0, -3:]).cumsum(1).softmax(-1)


def sources(run):
    return {(part.backend, part.origin) for part in modcache.report(run).subgraphs}


def test_the_programs_of_version_4_run():
    assert json.loads(members_of(WITH_PROGRAMS, KEY)[0])["version"] == 4
    run = modcache.load(WITH_PROGRAMS, KEY)
    torch.testing.assert_close(compiled_call(run, IMAGES, IDS), Captioner()(IMAGES, IDS))
    assert sources(run) == {("native", "packed")}


def test_earlier_versions_are_lowered_in_memory(monkeypatch, cache):
    monkeypatch.delattr(InductorBackend, "load_in_memory")
    monkeypatch.setattr(InductorBackend, "load", lambda *_: pytest.fail("machine code was loaded"))
    first, second = (modcache.load(path, KEY) for path in (FORMATS / "1-model.enc", WITH_MACHINE_CODE))
    assert compiled_call(first, torch.ones(5, 3), scale=2)["scores"].tolist() == [[6, 24]] * 5
    torch.testing.assert_close(compiled_call(second, ROWS), Residual()(ROWS))
    assert sources(first) == sources(second) == {("native", "compiled")} and not cache.exists()


@pytest.mark.cpp
def test_cpp_runs_the_programs_of_version_4_and_the_graphs_of_earlier_ones():
    with Driver() as driver:
        for path, model, inputs, backend in [
            (WITH_PROGRAMS, Captioner(), [IMAGES, IDS], "native"),
            (WITH_MACHINE_CODE, Residual(), [ROWS], "eager"),
        ]:
            driver.load(path, KEY)
            reply = driver.run(*inputs)
            torch.testing.assert_close(reply["outputs"][""], model(*inputs))
            assert {one for _, one, _ in reply["subgraphs"]} == {backend}


def test_the_tokenizers_of_version_4():
    """Each holds a small model with random weights. These are the plain models' answers."""
    expected = json.loads((FORMATS / "4-text-answers.json").read_text())
    chat, embedder = (modcache.load(FORMATS / f"4-{name}.enc", KEY) for name in ("chat", "embedder"))
    assert chat.chat([{"role": "user", "content": "the fox"}], max_new_tokens=8) == expected["reply"]
    vectors = embedder.encode(["the fox", "the lazy dog jumps"], prompt_name="query")
    torch.testing.assert_close(vectors, torch.tensor(expected["vectors"]))
