"""A published folder goes in, and a working model comes out."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import diffusers
import huggingface_hub
import peft
import pytest
import sentence_transformers
import torch
import transformers
from helpers import mlp, wrap
from language_models import language_model
from torch import nn

import torch_modcache as modcache

IDS, MINILM = torch.tensor([[5, 6, 7]]), "sentence-transformers/all-MiniLM-L6-v2"
PUBLISHED = {
    MINILM: {"input_ids": IDS},
    "google-bert/bert-base-uncased": {"input_ids": IDS},
    "distilbert/distilgpt2": {"input_ids": IDS},
    "google-t5/t5-small": {"input_ids": IDS, "decoder_input_ids": IDS},
    "google/vit-base-patch16-224": {"pixel_values": torch.ones(1, 3, 224, 224)},
}


@pytest.fixture
def encrypted(run, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def encrypt(folder, options=""):
        encrypt.printed = run(f"encrypt {folder} folder.enc --key-file key {options}")
        return modcache.load_folder("folder.enc", "key")

    yield encrypt
    assert not list(temporary.glob("modcache-folder*"))


def downloaded(name):
    """File by file, since a mirror of the hub may not list a model's folder."""
    transformers.AutoProcessor.from_pretrained(name)
    huggingface_hub.hf_hub_download(name, "config.json")
    return Path(huggingface_hub.hf_hub_download(name, "model.safetensors")).parent


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.lengthy) if "-base" in name else name for name in PUBLISHED]
)
def test_published_folders(encrypted, name):
    folder = encrypted(path := downloaded(name))
    assert (
        all(folder.read(one) == (path / one).read_bytes() for one in folder.names()) and "config.json" in folder.names()
    )
    model = folder.model()
    plain = type(model).from_pretrained(path)
    assert type(model).__name__ == plain.config.architectures[0] and not model.training
    torch.testing.assert_close(model(**PUBLISHED[name])[0], plain(**PUBLISHED[name])[0], rtol=0, atol=0)
    if "vit" not in name:
        assert folder.tokenizer()("Hello, Zoë!") == transformers.AutoTokenizer.from_pretrained(path)("Hello, Zoë!")


@pytest.mark.hub
def test_a_sentence_transformer_with_a_head_and_packed(encrypted):
    plain = sentence_transformers.SentenceTransformer(MINILM)
    plain.append(sentence_transformers.sentence_transformer.modules.Dense(384, 16))
    plain.save("saved")
    folder, texts = encrypted("saved"), ["One short text", "and another that is longer"]
    model = folder.model(sentence_transformers.SentenceTransformer)
    torch.testing.assert_close(model.encode(texts), plain.encode(texts))
    with pytest.warns(modcache.ModcacheWarning, match="only the transformer"):
        folder.model()
    modcache.warmup((fast := wrap(model, dynamic=True)).encode, texts)
    modcache.pack(fast, "model.enc", "key")
    packed = modcache.load("model.enc", "key")
    for batch in ([*texts, "A third"], texts[:1]):
        result = packed(plain.preprocess(batch))["sentence_embedding"]
        torch.testing.assert_close(result, plain.encode(batch, convert_to_tensor=True))


def test_shards_an_adapter_and_what_must_not_ship(encrypted):
    (base := language_model("llama")).save_pretrained("saved", max_shard_size="100KB")
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained("saved/adapter")
    shutil.copy("key", "saved/vendor.key")
    Path("saved/.env").write_text("HF_TOKEN=secret")
    Path("saved/empty").touch()
    folder = encrypted("saved", "--include empty")
    assert ": .env, adapter/README.md, vendor.key." in encrypted.printed and folder.read("empty") == b""
    assert (
        all(folder.read(one) == Path("saved", one).read_bytes() for one in folder.names()) and len(folder.names()) > 9
    )
    model = folder.model()
    assert modcache.load_encrypted("folder.enc", "key").keys() == model.state_dict().keys()
    torch.testing.assert_close(folder.with_adapter(model, "adapter")(IDS).logits, adapted(IDS).logits)
    with pytest.raises(modcache.WeightsMismatchError, match=r"lacks: score\.weight"):
        folder.model(transformers.AutoModelForSequenceClassification)
    with pytest.raises(FileNotFoundError, match="it has adapter/"):
        folder.read("vendor.key")


def write(folder, files):
    for name, contents in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(contents if isinstance(contents, str) else json.dumps(contents))


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def test_a_training_folder_gives_only_the_model(encrypted, run):
    (plain := language_model("llama")).save_pretrained("saved")
    needed = names_in("saved")
    for copy in ("checkpoint-500", "teacher"):
        plain.save_pretrained(f"saved/{copy}")
    peft.get_peft_model(language_model("llama"), peft.LoraConfig()).save_pretrained("saved/checkpoint-9")
    clutter = [
        *(".env.local", ".aws/config.json", "deploy/config.json", "ds_config.json", "train.py", "train.json"),
        *("optimizer.pt", "optimizer.safetensors", "training_args.bin", "pytorch_model.bin", "rng_state.pth"),
        *("model-00001-of-00002.safetensors", "checkpoint-500/optimizer.pt", "LICENSE", "notes/a/b.md", "notes/.env"),
    ]
    write("saved", dict.fromkeys(clutter, "{}") | {"id_rsa": "-----BEGIN OPENSSH PRIVATE KEY-----"})
    shutil.copy("key", "saved/vendor.key")
    Path("saved/latest-run").symlink_to("nowhere")
    folder = encrypted("saved")
    assert folder.names() == needed
    torch.testing.assert_close(folder.model()(IDS).logits, plain(IDS).logits)
    left_out = encrypted.printed.partition("adds them): ")[2].partition(".\n")[0].split(", ")
    assert {name.rstrip("/") for name in left_out} == set(os.listdir("saved")) - set(needed)
    assert encrypted("saved/checkpoint-500").names() == needed

    folder = encrypted("saved", "--include LICEN* --include notes/ --include .env.local")
    assert folder.names() == sorted([*needed, "LICENSE", "notes/a/b.md", ".env.local"])
    assert "link to nothing" in run("encrypt saved a.enc --key-file key --include *", 1)
    Path("saved/latest-run").unlink()
    everything = encrypted("saved", "--include *").names()
    assert set(names_in("saved")) - set(everything) == {
        *(".env.local", ".aws/config.json", "notes/.env", "id_rsa", "vendor.key")
    }
    assert "as keys or encrypted files: id_rsa, vendor.key." in encrypted.printed
    assert "matches no file" in run("encrypt saved a.enc --key-file key --include LICENCE", 1)
    assert "is for a folder" in run("encrypt saved/model.safetensors a.enc --key-file key --include LICENSE", 1)
    assert not Path("a.enc").exists()


def test_a_pipeline_of_diffusers(encrypted):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    plain = diffusers.DDPMPipeline(diffusers.UNet2DModel(8, **blocks), diffusers.DDPMScheduler())
    plain.save_pretrained("saved", max_shard_size="200KB")
    plain.save_pretrained("saved", max_shard_size="200KB", variant="fp16")
    needed = names_in("saved")
    plain.unet.save_pretrained("saved/unet_ema")
    write("saved", {"unet/optimizer.bin": "", "logs/config.json": {}})
    folder = encrypted("saved")
    assert folder.names() == needed
    for options in ({}, {"variant": "fp16"}):
        loaded = folder.model(diffusers.DDPMPipeline, **options)
        torch.testing.assert_close(loaded.unet.state_dict(), plain.unet.state_dict())


def test_the_routes_of_a_sentence_transformer(encrypted):
    modules = sentence_transformers.sentence_transformer.modules
    router = modules.Router.for_query_document([modules.Dense(4, 2)], [modules.Dense(4, 2), modules.Normalize()])
    plain = sentence_transformers.SentenceTransformer(modules=[modules.Pooling(4), router])
    plain.save("saved", create_model_card=False)
    folder = encrypted("saved")
    assert folder.names() == names_in("saved")
    torch.testing.assert_close(folder.model(sentence_transformers.SentenceTransformer).state_dict(), plain.state_dict())


def test_a_collection_of_models_with_code_of_their_own(encrypted):
    for name in ("small", "sizes/large"):
        language_model("gpt2").save_pretrained(f"saved/{name}")
    code = {
        "config.json": {"auto_map": {"AutoModel": "acme/ours--modeling_ours.Model"}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["tokenization_ours.Tokenizer", None]}},
        "modeling_ours.py": "import train\nfrom .layers import Block\nfrom . import (\n    rope,\n)",
        "layers.py": "from .modeling_ours import Model",
        **dict.fromkeys(["rope.py", "tokenization_ours.py", "spiece.model", "additional_chat_templates/a.jinja"], ""),
    }
    write("saved/small", code)
    needed = names_in("saved")
    write("saved/small", {"train.py": ""})
    folder = encrypted("saved")
    assert folder.names() == needed
    assert folder.model(subfolder="sizes/large").config.model_type == "gpt2"


def test_a_variant_of_the_weights_and_an_unknown_architecture(encrypted):
    (plain := language_model("llama").half()).save_pretrained("saved", variant="fp16")
    config = Path("saved/config.json")
    config.write_text(config.read_text().replace("LlamaForCausalLM", "OurOwnModel"))
    folder = encrypted("saved")
    with pytest.raises(modcache.ModcacheError, match="transformers has no class OurOwnModel"):
        folder.model()
    model = folder.model(transformers.AutoModelForCausalLM, variant="fp16")
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_pickled_checkpoint_and_no_plaintext_on_disk(encrypted):
    (plain := language_model("gpt2")).config.save_pretrained("saved")
    torch.save(plain.state_dict(), "saved/pytorch_model.bin")
    folder = encrypted("saved")
    torch.testing.assert_close(folder.model(transformers.AutoModelForCausalLM)(IDS).logits, plain(IDS).logits)
    targets = folder.model(lambda path, **_: [os.path.realpath(one) for one in Path(path).iterdir()])
    assert len(targets) == 2 and all(target.startswith("/memfd:") for target in targets)
    modcache.save_encrypted(plain, "weights.enc", "key")
    with pytest.raises(modcache.UnsupportedFileError, match="only weights"):
        modcache.load_folder("weights.enc", "key")


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_meta_model_gets_the_buffers_that_a_checkpoint_leaves_out(tmp_path, kind):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=8)
    plain = transformers.AutoModel.from_config(config).eval()
    key = modcache.save_encrypted(plain.state_dict(), tmp_path / "a.enc")
    with torch.device("meta"):
        empty = transformers.AutoModel.from_config(config).eval()
    torch.testing.assert_close(wrap(empty, weights=tmp_path / "a.enc", key=key)(IDS)[0], plain(IDS)[0])


def test_a_buffer_that_nothing_can_make_again_is_named(tmp_path):
    key = modcache.save_encrypted(mlp().state_dict(), tmp_path / "a.enc")
    with torch.device("meta"):
        (empty := mlp())[0].table = nn.Buffer(torch.arange(4.0), persistent=False)
    with pytest.raises(modcache.WeightsMismatchError, match=r"only __init__ can make.*0\.table"):
        wrap(empty, weights=tmp_path / "a.enc", key=key)
    assert empty[0].weight.is_meta
