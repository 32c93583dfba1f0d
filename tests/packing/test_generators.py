"""`generate` of a packed model, in Python and in C++."""

import re

import pytest
import torch
from cpp_driver import CppError, Driver
from helpers import TESTS, reasons, run_script, wrap
from language_models import GREEDY, IS_VERSION_4, NAMES, language_model, prompt

import torch_modcache as modcache
from tests.packing.test_formats import sources

FORMATS = TESTS / "formats"
KEY = FORMATS / "not-secret.key"


def packed(model, path, inputs=None, **options):
    """After one call of generate with these `inputs`, or else after a whole warm-up."""
    fast = wrap(model, strict=True, **options)
    fast.generate(**inputs, **GREEDY) if inputs else modcache.warmup(fast.generate, **prompt(1, 9), **GREEDY)
    modcache.pack(fast, path, KEY)
    return fast, modcache.load(path, KEY)


@pytest.mark.cpp
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.lengthy) if name in ("gpt2", "t5") else name for name in NAMES]
)
def test_python_and_cpp_give_the_models_tokens(tmp_path, name):
    _, run = packed(model := language_model(name), path := tmp_path / "model.enc")
    with Driver() as driver:
        driver.load(path, KEY)
        for inputs in (prompt(1, 14), prompt(1, 1), prompt(4, 8, 2)):
            for options in ({}, {"min_new_tokens": 2, "eos_token_id": list(range(3, 25))}, {"do_sample": True}):
                options = {**GREEDY, **options, **({"top_p": 0.8} if options.get("do_sample") else {})}
                results = []
                for one in (model, run):
                    torch.manual_seed(5)
                    results.append(one.generate(**inputs, **options))
                mask = inputs["attention_mask"]
                reply = driver.ask(generate=inputs["input_ids"], attention_mask=mask, seed=5, **options)
                assert results[0].tolist() == results[1].tolist() == reply["tokens"].tolist()
                assert torch.equal(torch.stack(reply["streamed"], 1), results[0][:, -len(reply["streamed"]) :])
        assert driver.ask(generate=inputs["input_ids"], **GREEDY, stop_after=3)["streamed"][3:] == []
    assert set(reply["backends"]) == {"native"} and sources(run) == {("native", "packed")}
    assert modcache.report(run).eager_calls == 0 < modcache.report(run).compiled_calls
    assert len(set(run.signatures())) == len(run.signatures())


@pytest.mark.cpp
def test_programs_in_int8(tmp_path):
    path, inputs, many = tmp_path / "model.enc", prompt(1, 9), {"max_new_tokens": 80, "min_new_tokens": 80}
    (model := language_model("llama")).generation_config.update(repetition_penalty=1.3, no_repeat_ngram_size=3)
    fast, run = packed(model, path, inputs, precision="int8")
    with Driver() as driver:
        driver.load(path, KEY)
        reply = driver.ask(generate=inputs["input_ids"], **many)
        with pytest.raises(CppError, match=r"InputMismatchError: no packed plan takes int64\[2, 9\]"):
            driver.ask(generate=prompt(2, 9)["input_ids"])
    assert (
        fast.generate(**inputs, **many).tolist() == run.generate(**inputs, **many).tolist() == reply["tokens"].tolist()
    )
    assert not reasons(run, "rebuilt") and set(reply["backends"]) == {
        part.backend for part in modcache.report(run).subgraphs
    } == {"native"}


@pytest.mark.cpp
def test_defaults_are_those_of_the_model(tmp_path):
    model = language_model("llama", num_hidden_layers=1)
    model.generation_config.update(max_new_tokens=5, pad_token_id=0, eos_token_id=[1])
    _, run = packed(model, path := tmp_path / "model.enc")
    with Driver() as driver:
        driver.load(path, KEY)
        for ids in map(torch.tensor, ([[0, 0, 0, 7, 8], [3, 4, 5, 6, 9]], [[5]], [[5], [6]])):
            expected = model.generate(ids).tolist()
            assert run.generate(ids).tolist() == driver.ask(generate=ids)["tokens"].tolist() == expected


class Collector(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.slow
def test_streaming_and_refusals(tmp_path):
    _, run = packed(model := language_model("llama"), tmp_path / "model.enc", inputs := prompt(1, 5))
    streamers = [Collector(), Collector()]
    for one, streamer in zip((model, run), streamers, strict=True):
        one.generate(**inputs, **GREEDY, streamer=streamer)
    assert streamers[0] == streamers[1]
    assert [token.tolist() for token in run.stream(**inputs, **GREEDY)] == streamers[0][1:-1]
    for call, message in [
        (lambda: run.generate(prompt(2, 5)["input_ids"]), r"no packed plan takes int64\[2, 5\]; call warmup"),
        (lambda: run.generate(torch.tensor([1, 2])), "a row for each prompt"),
        (lambda: run(inputs["input_ids"]), "only for generate"),
    ]:
        with pytest.raises(modcache.InputMismatchError, match=message):
            call()
    padded = {**prompt(1, 5, 1), **GREEDY}
    if IS_VERSION_4:  # which hands forward a mask of ones too, so that the same plans serve
        assert torch.equal(run.generate(**padded), model.generate(**padded))
    else:
        with pytest.raises(modcache.InputMismatchError, match="no packed plan takes padded"):
            run.generate(**padded)
    with pytest.raises(ValueError, match="temperature"):
        run.generate(**inputs, do_sample=True, temperature=0)
    with pytest.raises(IndexError):
        run.generate(torch.tensor([[1, 50]]))
    (signature,) = run.signatures()
    sizes, _, conditions = signature.partition(";")
    assert set(re.findall(r"s\d+", conditions)) <= set(re.findall(r"s\d+", sizes)) != set()
    assert not hasattr(modcache.load(FORMATS / "1-model.enc", KEY), "generate")


@pytest.mark.slow
def test_a_file_of_version_2_generates_without_transformers(tmp_path):
    source = f"""
        run = modcache.load("{FORMATS / "2-generator.enc"}", "{KEY}")
        tokens = run.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=5).tolist()
        backends = [part.backend for part in modcache.report(run).subgraphs]
        print(json.dumps(dict(tokens=tokens, backends=backends, imported="transformers" in sys.modules)))
    """
    reply = run_script(tmp_path / "script.py", source)
    assert (reply["tokens"], reply["imported"]) == ([[5, 6, 7, 4, 11, 9, 10, 9]], False)
    assert set(reply["backends"]) == {"native"}


@pytest.mark.cpp
def test_a_file_of_version_2_generates_in_cpp():
    with Driver() as driver:
        driver.load(FORMATS / "2-generator.enc", KEY)
        assert driver.ask(generate=torch.tensor([[5, 6, 7]]), max_new_tokens=5)["tokens"].tolist() == [
            [5, 6, 7, 4, 11, 9, 10, 9]
        ]
