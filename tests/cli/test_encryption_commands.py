import json
import pickle
import stat

import pytest
import safetensors.torch
import torch
from helpers import mlp

import torch_modcache as modcache
from torch_modcache.cli import main


def shards(state, save, index, pattern):
    names = {name: pattern.format(position % 2) for position, name in enumerate(state)}
    for file in set(names.values()):
        save({name: state[name] for name in state if names[name] == file}, file)
    with open(index, "w", encoding="utf-8-sig", newline="\r\n") as file:
        json.dump({"metadata": {}, "weight_map": names}, file, indent=2)


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


OPTIMIZER = {"state": {0: {"step": torch.ones(())}}, "param_groups": [{"lr": 0.1}]}
CHECKPOINTS = {
    "safetensors": ("a.safetensors", lambda state: safetensors.torch.save_file(state, "a.safetensors")),
    "pt": ("a.pt", lambda state: torch.save(state, "a.pt")),
    "old bin": ("a.bin", lambda state: torch.save(state, "a.bin", _use_new_zipfile_serialization=False)),
    "nested": ("a.pt", lambda state: torch.save({"epoch": 3, "state_dict": state, "optimizer": OPTIMIZER}, "a.pt")),
    "DDP": ("a.pt", lambda state: torch.save({"model": prefixed(state, "module.")}, "a.pt")),
    "compile": ("a.pt", lambda state: torch.save(prefixed(state, "_orig_mod.module."), "a.pt")),
    "folder": (".", lambda state: safetensors.torch.save_file(state, "model.safetensors")),
    "shards": (
        ".",
        lambda state: shards(state, safetensors.torch.save_file, "model.safetensors.index.json", "{}.safetensors"),
    ),
    "bin shards": (".", lambda state: shards(state, torch.save, "pytorch_model.bin.index.json", "{}.bin")),
}


def torch_reads_safely(path):
    try:
        return bool(torch.load(path, weights_only=True))
    except pickle.UnpicklingError:
        return False


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_encrypt_takes_what_users_have(run, kind):
    source, save = CHECKPOINTS[kind]
    save(state := dict(mlp().state_dict()))
    if kind == "old bin" and not torch_reads_safely(source):
        assert "old format" in run(f"encrypt {source} out.enc --key-file key", 1)
        return
    assert "4 tensors" in run(f"encrypt {source} out.enc --key-file key")
    torch.testing.assert_close(modcache.load_encrypted("out.enc", "key"), state)


def test_bad_input_gets_a_message_and_loses_nothing(run, tmp_path):
    state = mlp().state_dict()
    torch.save({"model": state, "ema": state}, "two.pt")
    torch.save({"model": state, "other": mlp()}, "objects.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "two.pt").read_bytes()[:500])
    (tmp_path / "outside.index.json").write_text('{"weight_map": {"a": "../a.bin"}}')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for command, message in [
        ("encrypt two.pt out --key-file key", "model, ema; choose one with --entry"),
        ("encrypt objects.pt out --key-file key", "not safe to load"),
        ("encrypt cut.pt out --key-file key", "not a whole"),
        ("encrypt outside.index.json out --key-file key", "its own folder"),
        ("encrypt . out --key-file key", "holds none of"),
        ("encrypt nothing.pt out --key-file key", "No such file"),
        ("encrypt two.pt two.pt --key-file key", "not overwritten"),
        ("encrypt two.pt key --key-file key", "not overwritten"),
        ("encrypt two.pt out", "keygen"),
        ("encrypt two.pt out --key-file key --expires-in soon", "not a time"),
        ("keygen key", "never overwritten"),
        ("inspect two.pt", "not encrypted"),
    ]:
        assert message in run(command, status=1)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "from the entry ema" in run("encrypt two.pt out --key-file key --entry ema")


def test_key_on_the_command_line_is_refused_and_not_repeated(capsys):
    text = modcache.generate_key().to_text()
    with pytest.raises(SystemExit):
        main(["verify", "file", f"--key={text}"])
    assert text[20:40] not in capsys.readouterr().err


def test_from_vendor_to_customer(run, tmp_path, monkeypatch):
    run("keygen vendor --kind signing"), run("keygen customer --kind recipient")
    assert {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("key", "vendor", "customer")} == {0o600}
    torch.save(mlp().state_dict(), "a.pt")
    monkeypatch.setattr("getpass.getpass", lambda prompt: "open sesame")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert "encrypting" in run("encrypt a.pt a.enc --key-file key --passphrase --sign vendor --expires-in 30d")
    run("rekey a.enc --passphrase --new-key-file customer.pub --remove 0 --output b.enc")
    facts = json.loads(run("inspect b.enc --json"))
    assert (
        facts["recipients"] == ["passphrase", "public"]
        and facts["signer"] == (tmp_path / "vendor.pub").read_text().strip()
    )
    assert "expires" in run("inspect b.enc") and not facts["expired"]
    assert "trusted key has signed" in run("verify b.enc --key-file customer --trusted vendor.pub")
    assert "does not open" in run("verify b.enc --key-file key", status=1)
    data = (tmp_path / "a.enc").read_bytes()
    (tmp_path / "a.enc").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    monkeypatch.setenv("TORCH_MODCACHE_KEY", (tmp_path / "key").read_text())
    assert "damaged" in run("verify a.enc", status=1)
