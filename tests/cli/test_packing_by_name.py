"""`torch-modcache pack`. The guide's test packs published models."""

import pytest
import torch
from text_models import bert, sentence_transformer, texts, word_tokenizer

import torch_modcache as modcache

pytestmark = pytest.mark.slow


def test_a_folder_for_a_customers_public_key(run, tmp_path):
    model = sentence_transformer(tmp_path / "parts")
    model.save("my-model", create_model_card=False)
    run("keygen acme --kind recipient"), run("keygen vendor --kind signing")
    printed = run("pack my-model model.enc --key-file acme.pub --sign vendor --expires-in 30d")
    assert "has an error of 0.000% and a cosine of 1.00000" in printed and "Warning" not in printed
    packed = modcache.load("model.enc", "acme", trusted="vendor.pub")
    torch.testing.assert_close(packed.encode(texts(5)), model.encode(texts(5), convert_to_tensor=True))
    assert modcache.report(packed).compiled_calls > 0 == modcache.report(packed).eager_calls
    assert "expires" in (facts := run("inspect model.enc")).lower() and facts.count("public") == 1
    assert not list(tmp_path.glob("tmp*"))


def test_what_cannot_be_packed_gets_a_clear_error_and_loses_nothing(run, tmp_path):
    model = bert(word_tokenizer())
    model.save_pretrained("bare")
    sentence_transformer(tmp_path / "parts").save("pickled", create_model_card=False)
    torch.save(model.state_dict(), "pickled/pytorch_model.bin")
    (tmp_path / "pickled/model.safetensors").unlink()
    (tmp_path / "empty").mkdir()
    key = (tmp_path / "key").read_text()
    for line, cause in {
        "bare out.enc --key-file key": "bare is a BertModel, and neither",
        "pickled out.enc --key-file key": "safetensors",
        "empty out.enc --key-file key": "empty cannot be loaded",
        "bare out.enc": "give --key-file",
        "bare out.enc --key-file absent": "absent",
        "bare key --key-file key": "key",
        "bare nowhere/out.enc --key-file key": "nowhere",
    }.items():
        assert cause in run(f"pack {line}", status=1)
    assert not list(tmp_path.glob("out*")) and (tmp_path / "key").read_text() == key
