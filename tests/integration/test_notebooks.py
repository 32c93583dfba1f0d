import json

import pytest
import tokenizers
import transformers
from helpers import ALL_BUT_DECODING, TESTS, assert_compiled
from language_models import language_model

import torch_modcache as modcache

FOLDER = TESTS.parent / "notebooks"
CHAT = FOLDER / "chat.ipynb"


def wrapper_after(path):
    namespace = {"__name__": "__main__"}
    for cell in json.loads(path.read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
    return namespace["fast"]


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(set(FOLDER.glob("*.ipynb")) - {CHAT}), ids=lambda path: path.stem)
def test_cells_run_compiled(path):
    assert_compiled(wrapper_after(path))


@pytest.mark.slow
def test_the_chat_runs_compiled(monkeypatch):
    """On a small model with random weights, so that nothing is downloaded."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(50)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    model = language_model("llama", num_hidden_layers=1)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: tokenizer)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda _: model)
    assert_compiled(fast := wrapper_after(CHAT), ALL_BUT_DECODING, backend="native")
    assert modcache.report(fast).eager_calls == 0
