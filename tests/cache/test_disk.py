"""The disk cache, under damage, limits and other hosts' entries."""

import errno
import os
import shutil
import stat
import tempfile
import time

import pytest
import torch
from helpers import (
    WITH_COMPILERS,
    Forward,
    check,
    compiled_call,
    counts,
    forget_process_state,
    mlp,
    own_warnings,
    reasons,
    run_script,
    stack,
    wrap,
)

import torch_modcache as modcache
from torch_modcache.backends.eager import EagerBackend
from torch_modcache.cache.disk import DiskStore, Entry
from torch_modcache.native.library import library

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def start(model, **options):
    forget_process_state()
    check(fast := wrap(model, **options), model, X)
    return fast


def entries(cache):
    return sorted(path for path in cache.iterdir() if path.is_file())


def test_second_start_does_no_work_and_the_cache_is_private_and_free_of_weights(cache):
    marker = 1234.5677
    model = Forward(lambda self, x: self.layers(x * torch.tensor([self.marker] * 8)), layers=stack(), marker=marker)
    for weight in model.parameters():
        weight.fill_(marker)
    assert counts(start(model)) == (1, 3)
    assert counts(fast := start(model)) == (0, 0)
    assert {subgraph.origin for subgraph in modcache.report(fast).subgraphs} == {"disk"}
    for path in [cache, *cache.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    for path in entries(cache):
        assert torch.tensor(marker).numpy().tobytes() not in path.read_bytes() and b"1234.5" not in path.read_bytes()


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position:][1:]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: flip(data, 0), lambda data: flip(data, -1)]
)
@pytest.mark.parametrize("victims", ["plan", "code", ""])
def test_damaged_entries_are_rebuilt_with_one_warning(cache, damage, victims):
    start(model := stack())
    for path in entries(cache):
        if path.name.startswith(victims):
            path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(modcache.ModcacheWarning, match="damaged") as caught:
        assert counts(start(model)) == {"plan": (1, 0), "code": (0, 3), "": (1, 3)}[victims]
    assert len(own_warnings(caught)) == 1 and counts(start(model)) == (0, 0)


def test_entry_copied_over_another_is_noticed(cache):
    start(model := stack())
    shutil.copy(*entries(cache)[:2])
    with pytest.warns(modcache.ModcacheWarning, match="damaged"):
        assert counts(start(model)) == (0, 1)


def test_an_entry_whose_program_the_library_refuses_is_rebuilt(cache):
    start(model := mlp())
    store, (path,) = DiskStore(cache, limit=10**9), cache.glob("code-*")
    entry = store.get(path.name)
    store.put(path.name, entry._replace(payload=entry.payload.replace(b"%0", b"%900")))
    with pytest.warns(modcache.ModcacheWarning, match="does not load"):
        assert counts(start(model)) == (0, 1)
    assert counts(start(model)) == (0, 0)


@pytest.mark.parametrize("options", [{"freeze": True}, {"precision": "int8"}])
def test_prepared_weights_stay_off_the_disk(cache, options):
    model, x = torch.nn.Linear(512, 512), torch.randn(3, 512)
    fast = modcache.wrap(model, **options)
    fast(x), modcache.wait(fast), compiled_call(fast, x)
    assert modcache.report(fast).subgraphs[0].copies_weights
    stored = b"".join(path.read_bytes() for path in cache.rglob("*") if path.is_file())
    assert len(stored) < model.weight.numel() / 8 and model.bias[:2].detach().numpy().tobytes() not in stored


ON_ONE_VARIANT = """
from torch_modcache.native.library import library
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)).eval()
fast = modcache.wrap(model, freeze=True, strict=True, cached_only="TORCH_MODCACHE_KERNELS" in os.environ)
finish(fast, model, torch.randn(2, 3, 8, 8), variant=library().variant)
"""


@pytest.mark.slow
def test_entries_serve_another_processor(tmp_path):
    if len(library().variants) < 2:
        pytest.skip("needs a library with two variants that this processor can run")
    first = run_script(tmp_path / "script.py", ON_ONE_VARIANT, server=WITH_COMPILERS)
    other = next(name for name in library().variants if name != first["variant"])
    second = run_script(
        tmp_path / "script.py", ON_ONE_VARIANT, {"TORCH_MODCACHE_KERNELS": other, "ATEN_CPU_CAPABILITY": "avx2"}
    )
    assert (second["variant"], second["traces"], second["compiles"], second["compiled_calls"]) == (other, 0, 0, 1)
    assert [(part["backend"], part["origin"]) for part in second["subgraphs"]] == [("native", "disk")]


def test_full_disk(cache, monkeypatch):
    make = tempfile.mkstemp

    def on_a_full_disk(**options):
        descriptor, path = make(**options)
        os.close(descriptor)
        return os.open("/dev/full", os.O_WRONLY), path

    model = stack()
    with monkeypatch.context() as patch, pytest.warns(modcache.ModcacheWarning, match="No space") as caught:
        patch.setattr(tempfile, "mkstemp", on_a_full_disk)
        start(model)
    assert len(own_warnings(caught)) == 1 and not entries(cache)
    start(model)
    assert counts(start(model)) == (0, 0)


def test_moved_folder_hits(cache, tmp_path):
    start(model := stack())
    assert counts(start(model, cache=cache.rename(tmp_path / "moved é"))) == (0, 0)


def test_second_folder_is_filled_from_memory(tmp_path):
    start(model := stack())
    check(wrap(model, cache=tmp_path / "other"), model, X)
    assert counts(start(model, cache=tmp_path / "other")) == (0, 0)


def test_memory_only(cache):
    start(stack(), cache=False)
    assert not cache.exists()


@pytest.mark.parametrize("part", ["CPU features", "GPU", "torch version"])
def test_entry_of_another_host_misses_before_loading_and_both_stay(part, monkeypatch):
    loaded, model = [], mlp()
    load = EagerBackend.load
    monkeypatch.setattr(EagerBackend, "load", lambda self, data, *rest: loaded.append(data) or load(self, data, *rest))

    def start_on(host):
        monkeypatch.setattr(EagerBackend, "compile", lambda *_: modcache.backends.Code(host.encode()))
        if part == "torch version":
            monkeypatch.setattr(torch, "__version__", host)
        else:
            monkeypatch.setattr(EagerBackend, "target", lambda *_: {part: host})
        return start(model, backend="eager")

    start_on("a")
    assert f"changed: {part}" in reasons(start_on("b"), "miss")
    assert counts(start_on("a")) == counts(start_on("b")) == (0, 0)
    assert loaded == [b"a", b"b", b"a", b"b"]


def test_read_only_cache_hits_and_misses_still_answer(monkeypatch):
    def refuse(*args, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    start(model := stack())
    for owner, name in [(os, "utime"), (os, "mkdir"), (os, "unlink"), (tempfile, "mkstemp")]:
        monkeypatch.setattr(owner, name, refuse)  # root ignores permission bits
    assert counts(start(model)) == (0, 0)
    with pytest.warns(modcache.ModcacheWarning, match="Read-only") as caught:
        start(mlp())
    assert len(own_warnings(caught)) == 1


def test_no_home_folder(monkeypatch):
    monkeypatch.delenv("TORCH_MODCACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", os.devnull)
    with pytest.warns(modcache.ModcacheWarning, match="cannot be written"):
        start(mlp())


@pytest.mark.parametrize("opened", ["folder", "files"])
def test_what_others_could_have_written_is_not_loaded(cache, opened):
    start(model := mlp())
    for path in [cache] if opened == "folder" else entries(cache):
        path.chmod(0o777)
    with pytest.warns(modcache.ModcacheWarning, match="another user"):
        assert counts(start(model)) == (1, 1)


def test_size_stays_under_the_cap_and_loaded_models_keep_working(cache, monkeypatch):
    models = [Forward(lambda self, x: x * self.scale, scale=scale) for scale in range(10, 20)]
    start(models[0])
    cap = 3 * sum(path.stat().st_size for path in entries(cache)) + 100
    monkeypatch.setenv("TORCH_MODCACHE_MAX_SIZE", str(cap))
    wrappers = [start(model) for model in models]
    assert 0 < sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) <= cap
    for fast, model in zip(wrappers, models, strict=True):
        check(fast, model, X)
    assert counts(start(models[-1])) == (0, 0) and counts(start(models[0])) == (1, 1)


def test_least_recently_used_goes_first_and_other_files_stay(cache):
    store = DiskStore(cache, limit=3500)
    for name in ("code-a", "code-b", "code-c"):
        store.put(name, Entry({}, bytes(1000)))
        time.sleep(0.02)
    (cache / "notes.txt").write_bytes(bytes(5000))
    store.get("code-a")
    store.put("code-d", Entry({}, bytes(1000)))
    assert [path.name for path in entries(cache)] == ["code-a", "code-c", "code-d", "notes.txt"]


def test_bad_size_limit(monkeypatch):
    monkeypatch.setenv("TORCH_MODCACHE_MAX_SIZE", "plenty")
    with pytest.raises(ValueError, match="TORCH_MODCACHE_MAX_SIZE: 'plenty'"):
        wrap(mlp())
