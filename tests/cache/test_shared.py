"""The shared tier, on a real S3 server that the tests start on loopback, and the archives."""

import os
import shutil
import socket
import subprocess
import time
import zipfile

import fsspec
import pytest
import torch
from helpers import (
    TESTS,
    WITH_COMPILERS,
    WITH_TORCH,
    check,
    counts,
    forget_process_state,
    own_warnings,
    run_script,
    stack,
    wrap,
)

import torch_modcache as modcache
from torch_modcache.cache import shared
from torch_modcache.cli import main

X = torch.ones(2, 8)
# `make test` installs one there if it can.
RCLONE = shutil.which("rclone", path=TESTS.parent / "build/tools/bin") or shutil.which("rclone")


@pytest.fixture(autouse=True)
def fleet(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in {**settings, "NO_PROXY": "127.0.0.1", "TORCH_MODCACHE_SECRET": "what the fleet shares"}.items():
        monkeypatch.setenv(name, value)
    shared._paused_until.clear()
    fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.fixture
def endpoint(monkeypatch):
    """A port that nothing answers on."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield listener


@pytest.fixture
def bucket(tmp_path, endpoint):
    if not (
        RCLONE and "s3" in subprocess.run([RCLONE, "serve", "--help"], capture_output=True, text=True).stdout.split()
    ):
        pytest.skip("needs an rclone that can serve S3")
    (folder := tmp_path / "s3" / "fleet").mkdir(parents=True)
    address = endpoint.getsockname()
    endpoint.close()
    options = ["--addr", f"127.0.0.1:{address[1]}", "--auth-key", "test,test", "--config", ""]
    with subprocess.Popen([RCLONE, "serve", "s3", folder.parent, *options], stderr=subprocess.DEVNULL) as server:
        for _ in range(200):
            with socket.socket() as probe:
                if not probe.connect_ex(address):
                    break
            time.sleep(0.05)
        yield folder
        server.kill()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def start(name, url="s3://fleet/cache"):
        forget_process_state()
        monkeypatch.setenv("TORCH_MODCACHE_DIR", str(tmp_path / name))
        check(fast := wrap(model := stack(), cache=url), model, X)
        return fast

    return start


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_a_fleet_compiles_once_and_a_warm_disk_asks_nobody(bucket, machine, monkeypatch):
    assert counts(machine("first")) == (1, 3) and len(files_in(bucket)) == 4
    second = machine("second")
    assert counts(second) == (0, 0) and {part.origin for part in modcache.report(second).subgraphs} == {"remote"}
    monkeypatch.delattr(shared.SharedStore, "_ask")
    assert counts(machine("second")) == (0, 0)


@pytest.mark.slow
def test_a_forked_trace_uploads_its_programs(bucket, tmp_path):
    source = """
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        (fast := modcache.wrap(model, cache="s3://fleet"))(x := torch.ones(2, 8))
        modcache.wait(fast)
        finish(fast, model, x)
    """
    first, second = (
        run_script(tmp_path / "run.py", source, {"TORCH_MODCACHE_DIR": str(tmp_path / name)}, server=server)
        for name, server in [("a", WITH_COMPILERS), ("b", WITH_TORCH)]
    )
    assert (first["compiles"], second["compiles"], second["traces"], second["compiled_calls"]) == (1, 0, 0, 2)
    assert second["subgraphs"][0]["backend"] == "native"


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["flip", "empty", "swap", "another secret"])
def test_what_fails_authentication_is_a_miss_and_is_replaced(bucket, machine, monkeypatch, harm):
    machine("first")
    contents = {path: path.read_bytes() for path in files_in(bucket)}
    files = fsspec.filesystem("s3")
    others = [*contents.values()]
    for (path, data), other in zip(contents.items(), others[1:] + others[:1], strict=True):
        files.pipe_file(
            str(path.relative_to(bucket.parent)),
            {"flip": data[:-1] + b"?", "empty": b"", "swap": other}.get(harm, data),
        )
    if harm == "another secret":
        monkeypatch.setenv("TORCH_MODCACHE_SECRET", "what another fleet shares")
    with pytest.warns(modcache.ModcacheWarning, match="damaged, or was made with another secret") as caught:
        assert counts(machine("second")) == (1, 3)
    assert len(own_warnings(caught)) == 1 and counts(machine("third")) == (0, 0)


@pytest.mark.parametrize("listening", [True, False], ids=["slow", "absent"])
def test_a_store_that_does_not_answer_is_asked_once(endpoint, machine, monkeypatch, listening):
    monkeypatch.setattr(shared, "TIME_LIMIT_SECONDS", 0.5)
    if not listening:
        endpoint.close()
    with pytest.warns(modcache.ModcacheWarning, match="left alone"):
        fast = machine("first")
    assert counts(fast) == (1, 3)
    assert [event.count for event in modcache.report(fast).events if event.kind == "cache"] == [1]


def test_any_url_of_fsspec(machine, tmp_path):
    assert [counts(machine(name, (tmp_path / "share").as_uri())) for name in "ab"] == [(1, 3), (0, 0)]


def test_refusals(monkeypatch):
    with pytest.raises(ValueError, match="knows no store"):
        wrap(stack(), cache="s4://fleet")
    monkeypatch.setenv("TORCH_MODCACHE_SECRET", "short")
    with pytest.raises(ValueError, match="set TORCH_MODCACHE_SECRET"):
        wrap(stack(), cache="memory://fleet")


def test_export_and_import(machine, tmp_path, capsys):
    machine("builder", None)
    assert main(["cache", "export", str(archive := tmp_path / "warm.zip")]) == 0
    assert main(["cache", "import", str(archive), "--dir", str(tmp_path / "image"), "--readable"]) == 0
    assert "Entries imported: 4" in capsys.readouterr().out
    assert {path.stat().st_mode & 0o777 for path in files_in(tmp_path / "image")} == {0o644}
    assert counts(machine("image", None)) == (0, 0)


@pytest.mark.parametrize("member", ["../escape", "code-00", None])
def test_a_bad_archive_adds_nothing(machine, tmp_path, capsys, member):
    machine("builder", None)
    main(["cache", "export", str(path := tmp_path / "warm.zip")])
    if member:
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(member, "not an entry")
    else:
        path.write_bytes(path.read_bytes()[:-30])
    assert main(["cache", "import", str(path), "--dir", str(tmp_path / "image")]) == 1
    assert "warm.zip" in capsys.readouterr().err and not (tmp_path / "image").exists()
