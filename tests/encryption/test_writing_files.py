"""A write that is refused or interrupted loses nothing, and leaves nothing behind."""

import os
import signal
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import mlp, start_script, wrap

import torch_modcache as modcache
from torch_modcache.encryption import atomic

STATE = {"weight": torch.arange(6.0).view(2, 3)}
pytestmark = pytest.mark.usefixtures("run")


@pytest.fixture
def cli(run):
    torch.save(STATE, "a.pt")
    return run


def test_with_no_key_no_file_is_replaced(monkeypatch):
    modcache.warmup(fast := wrap(mlp()), torch.ones(1, 8))
    for path, write in [("a.enc", partial(modcache.save_encrypted, STATE)), ("b.enc", partial(modcache.pack, fast))]:
        monkeypatch.delenv("TORCH_MODCACHE_KEY", raising=False)
        key, before = write(path), Path(path).read_bytes()
        Path(link := f"link to {path}").symlink_to(path)
        for name in (path, link):
            with pytest.raises(modcache.OverwriteError, match="with no key"):
                write(name)
        assert Path(path).read_bytes() == before
        monkeypatch.setenv("TORCH_MODCACHE_KEY", key.to_text())
        assert write(path) == key and Path(path).read_bytes() != before


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_with_no_key_the_slower_of_two_writers_is_refused(monkeypatch, has_unnamed_files):
    def other_writer(_):
        keys.append(modcache.save_encrypted(STATE, "out/a.enc"))

    keys = []
    os.mkdir("out")
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE")
    with pytest.raises(modcache.OverwriteError, match="made meanwhile"):
        modcache.save_encrypted(mlp(), "out/a.enc", progress=other_writer)
    torch.testing.assert_close(modcache.load_encrypted("out/a.enc", keys), STATE)
    assert os.listdir("out") == ["a.enc"]


def test_no_writer_overwrites_a_plain_file(cli):
    modcache.save_encrypted(STATE, "a.enc", "key")
    modcache.warmup(fast := wrap(mlp()), torch.ones(1, 8))
    terms = {"to": modcache.PrivateKey.generate().public_key(), "sign": modcache.SigningKey.generate()}
    for write in [
        lambda path: modcache.save_encrypted(STATE, path, "key"),
        lambda path: modcache.pack(fast, path, "key"),
        lambda path: modcache.rekey("a.enc", "key", "key", output=path),
        lambda path: modcache.issue_license("a.enc", "key", **terms, expires=timedelta(1), output=path),
    ]:
        for path in (Path("a.pt"), Path("key")):
            before = path.read_bytes()
            with pytest.raises(modcache.OverwriteError):
                write(path)
            assert path.read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_killed_save_leaves_nothing(tmp_path, monkeypatch, has_unnamed_files):
    (folder := tmp_path / "out").mkdir()
    source = f"""
        {"" if has_unnamed_files else "del os.O_TMPFILE"}
        modcache.save_encrypted({{"w": torch.ones(9)}}, "{folder}/a.enc", progress=lambda _: os.kill(os.getpid(), 9))
    """
    (process := start_script(tmp_path / "script.py", source)).communicate()
    assert process.returncode == -signal.SIGKILL and bool(os.listdir(folder)) != has_unnamed_files
    monkeypatch.delattr(os, "O_TMPFILE")
    modcache.save_encrypted(STATE, folder / "a.enc")
    assert os.listdir(folder) == ["a.enc"]


def test_keygen_on_a_full_disk(cli, monkeypatch):
    def second_fails(descriptor, calls=[]):  # noqa: B006
        calls.append(descriptor)
        if len(calls) == 2:
            raise OSError("No space left on device")

    monkeypatch.setattr(atomic.os, "fsync", second_fails)
    assert "No space" in cli("keygen vendor --kind signing", 1) and not list(Path().glob("*vendor*"))
    assert "vendor.pub" in cli("keygen vendor --kind signing")
