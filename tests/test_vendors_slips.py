"""What goes wrong at a vendor's desk. Each must lose nothing, and say what has happened."""

import argparse
import json
import os
import signal
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch
from helpers import Forward, mlp, start_script, wrap
from test_cli_encryption import run  # noqa: F401
from torch import nn

import torch_modcache as modcache
from torch_modcache.encryption import atomic

STATE = {"weight": torch.arange(6.0).view(2, 3)}
pytestmark = pytest.mark.usefixtures("run")


@pytest.fixture
def cli(run):  # noqa: F811
    torch.save(STATE, "a.pt")
    return run


def command(line, given):
    return subprocess.run([sys.executable, "-m", "torch_modcache", *line.split()], input=given, capture_output=True)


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


def test_packing_without_a_batch_of_one():
    fast = wrap(mlp())
    for rows in (2, 3):
        modcache.warmup(fast, torch.ones(rows, 8))
    with pytest.warns(modcache.ModcacheWarning, match="batch of 1"):
        modcache.pack(fast, "model.enc", "key")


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


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"model": {**STATE, "extra": {"version": 1}}, "norm": {"mean": torch.ones(3), "std": torch.ones(3)}},
        {"model": [STATE], "norm": {"mean": torch.ones(3)}},
        {"model": torch.ones(2), "norm": {"mean": torch.ones(3)}},
        {"model": argparse.Namespace(**STATE), "norm": {"mean": torch.ones(3)}},
    ],
)
def test_no_weights_are_silently_left_out(cli, checkpoint):
    torch.save(checkpoint, "b.pt")
    assert "norm; choose one with --entry" in cli("encrypt b.pt out --key-file key", 1)


def test_checkpoints_of_training_scripts_and_of_lightning(cli):
    others = {"args": argparse.Namespace(path=Path("x"), lr=0.1), "best": numpy.float64(0.5), "curve": numpy.ones(3)}
    others |= {"callbacks": {"best": {"score": torch.tensor(0.5)}}, "rng_state": torch.get_rng_state()}
    torch.save({"state_dict": {"model.weight": STATE["weight"]}, **others}, "b.ckpt")
    assert "--remove-prefix model" in cli("encrypt b.ckpt out --key-file key")
    assert "no name starts with net." in cli("encrypt b.ckpt out --key-file key --remove-prefix net", 1)
    cli("encrypt b.ckpt out --key-file key --remove-prefix model.")
    torch.testing.assert_close(modcache.load_encrypted("out", "key"), STATE)


def test_times(cli):
    def end(option):
        printed = cli(f"encrypt a.pt out --key-file key {option}")
        found = datetime.fromisoformat(json.loads(cli("inspect out --json"))["expires"])
        assert f"It expires at {found:%Y-%m-%d %H:%M:%S} UTC" in printed
        return found

    now = datetime.now(UTC)
    assert round((end("--expires-in 6m") - now).total_seconds() / 60) == 6
    assert (end("--expires-in 1y") - now).days in (365, 366)
    assert f"{end('--expires 2099-12-31'):%F %T}" == f"{end('--expires 20991231'):%F %T}" == "2099-12-31 23:59:59"
    assert end("--expires 2099-12-31T18:00+02:00") == datetime(2099, 12, 31, 16, tzinfo=UTC)
    for option, message in {
        "--expires-in 6M": "minutes or months",
        "--expires-in 20271231": "looks like a date",
        "--expires 12/31/2099": "not a date",
        "--expires 2001-01-01": "must lie ahead",
    }.items():
        assert message in cli(f"encrypt a.pt out --key-file key {option}", 1)
    modcache.save_encrypted(STATE, "out", "key", expires=date(2099, 1, 2))
    assert modcache.inspect_encrypted("out")["expires"].startswith("2099-01-02T23:59:59")
    with pytest.raises(ValueError, match="not both"):
        modcache.save_encrypted(STATE, "out", "key", 5, expires="2099-01-02")


def test_a_passphrase_from_a_pipe(cli):
    assert not command("encrypt a.pt out --passphrase", b"open sesame\r\n").returncode
    torch.testing.assert_close(modcache.load_encrypted("out", modcache.Passphrase("open sesame")), STATE)
    modcache.save_encrypted(STATE, "earlier", modcache.Passphrase("open sesame\r"))
    assert not command("verify earlier --passphrase", b"open sesame\r\n").returncode
    assert command("verify out --passphrase", b"").stderr == b"torch-modcache: no passphrase was given\n"


def test_pipes_as_input_and_output(cli):
    done = command("encrypt - - --key-file key", Path("a.pt").read_bytes())
    torch.testing.assert_close(modcache.load_encrypted(done.stdout, "key"), STATE)
    assert b"is whole" in command("verify /dev/stdin --key-file key", done.stdout).stdout
    assert "not to a pipe" in cli("keygen -", 1) and not Path("-").exists()


def test_wrappers_leave_no_prefix():
    model = Forward(None, module=mlp(), inner=torch.compile(mlp(), backend="eager"))
    modcache.save_encrypted(parallel := nn.DataParallel(model), "a.enc", "key")
    plain = Forward(None, module=mlp(), inner=mlp())
    assert list(modcache.load_encrypted("a.enc", "key")) == list(plain.state_dict())
    modcache.save_encrypted(parallel.state_dict(), "with prefixes.enc", "key")
    for path in ("a.enc", "with prefixes.enc"):
        other = nn.DataParallel(Forward(None, module=mlp(), inner=torch.compile(mlp(), backend="eager")))
        torch.testing.assert_close(wrap(other, weights=path, key="key").state_dict(), parallel.state_dict())


def test_key_files_as_people_name_and_save_them(tmp_path, monkeypatch):
    modcache.save_encrypted(STATE, "a.enc", "key")
    monkeypatch.setenv("HOME", str(tmp_path))
    text = Path("key").read_text().strip()
    Path("quoted").write_text(f'"{text}"\r\n')
    for key in ("~/key", Path("~/key"), '"key"', "'~/key'", "quoted", f"'{text}'"):
        torch.testing.assert_close(modcache.load_encrypted("a.enc", key), STATE)
    for encoding in ("utf-16", "utf-16-le"):
        Path("wide").write_text(text, encoding)
        with pytest.raises(modcache.WrongKeyError, match="not text in UTF-8"):
            modcache.load_encrypted("a.enc", "wide")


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
