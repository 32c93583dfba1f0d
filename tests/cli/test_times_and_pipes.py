"""Times of expiry, and pipes, on the command line."""

import json
from datetime import UTC, date, datetime
from pathlib import Path

import pytest
import torch
from helpers import run_python

import torch_modcache as modcache

STATE = {"weight": torch.arange(6.0).view(2, 3)}
pytestmark = pytest.mark.usefixtures("run")


@pytest.fixture
def cli(run):
    torch.save(STATE, "a.pt")
    return run


def command(line, given):
    return run_python("-m", "torch_modcache", *line.split(), input=given)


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


@pytest.mark.slow
def test_a_passphrase_from_a_pipe(cli):
    assert not command("encrypt a.pt out --passphrase", b"open sesame\r\n").returncode
    torch.testing.assert_close(modcache.load_encrypted("out", modcache.Passphrase("open sesame")), STATE)
    modcache.save_encrypted(STATE, "earlier", modcache.Passphrase("open sesame\r"))
    assert not command("verify earlier --passphrase", b"open sesame\r\n").returncode
    assert command("verify out --passphrase", b"").stderr == b"torch-modcache: no passphrase was given\n"


@pytest.mark.slow
def test_pipes_as_input_and_output(cli):
    done = command("encrypt - - --key-file key", Path("a.pt").read_bytes())
    torch.testing.assert_close(modcache.load_encrypted(done.stdout, "key"), STATE)
    assert b"is whole" in command("verify /dev/stdin --key-file key", done.stdout).stdout
    assert "not to a pipe" in cli("keygen -", 1) and not Path("-").exists()
