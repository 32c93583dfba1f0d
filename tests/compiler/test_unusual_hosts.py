"""Machines that are smaller, stricter or stranger than the one that the cache was filled on."""

import gc
import os
import weakref
from pathlib import Path

import plugins
import pytest
import torch
from helpers import (
    IMPORT_PATH,
    WITH_COMPILERS,
    check,
    counts,
    forget_process_state,
    mlp,
    reasons,
    run_script,
    stack,
    wrap,
)

import torch_modcache as modcache
from torch_modcache.backends import BaseBackend, Code, Interpreter, host
from torch_modcache.backends.inductor import InductorBackend, build
from torch_modcache.cache import memory
from torch_modcache.compiler import limits, process
from torch_modcache.wrapper.module import dispatcher_of

X = torch.linspace(-1, 1, 24).reshape(3, 8)
GB = 10**9


def origins(fast):
    return [subgraph.origin for subgraph in modcache.report(fast).subgraphs]


@pytest.mark.slow
def test_a_sitecustomize_that_prints(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('welcome', flush=True)")
    source = """
    import helpers, plugins
    modcache.register_backend(plugins.Isolated())
    finish(helpers.wrap(model := helpers.mlp(), backend="isolated"), model, torch.ones(8))
    """
    path = os.pathsep.join([str(tmp_path), IMPORT_PATH])
    assert run_script(tmp_path / "script.py", source, {"PYTHONPATH": path}, server=None)["compiles"] == 1


@pytest.mark.slow
@pytest.mark.usefixtures("own_compiler_process")
def test_only_the_job_that_crashes_the_compiler_fails():
    modcache.register_backend(backend := plugins.CrashesAmongOthers())
    with pytest.warns(modcache.ModcacheWarning, match="status 9"):
        check(fast := wrap(model := stack(), backend=backend.name), model, X, share=0.05)
    assert origins(fast) == ["compiled", *["eager"] * 4, "compiled"]


@pytest.mark.parametrize(
    ("groups", "files", "jobs"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 9),
        ("0::/", {"cpu.max": "100000 100000", "memory.max": 64 * GB}, 2),
        ("0::/", {"cpu.max": "100000 100000", "memory.max": 2 * GB, "memory.stat": f"anon {GB}\nfile {GB}"}, 1),
        ("0::/pods/ours", {"pods/cpu.max": "250000 100000", "pods/ours/cpu.max": "max 100000"}, 4),
        ("0::/", {"memory.max": GB, "memory.stat": f"anon {GB}"}, 1),
        ("3:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 3),
        ("3:cpu:/\n2:memory:/", {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 2 * GB}, 3),
    ],
)
def test_compilers_fit_the_containers_limits(groups, files, jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(96))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": groups, "proc/meminfo": "MemAvailable: 500000000 kB"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert limits.jobs_at_once(tmp_path) == jobs


class ForOneHost(BaseBackend):
    """Its code loads only where it was built, though the key does not say so."""

    name = "for-one-host"

    def __init__(self, host_name):
        self.host_name = host_name.encode()

    def compile(self, graph, device, examples):
        return Code(self.host_name)

    def load(self, data, graph, device):
        if data != self.host_name:
            raise OSError("version GLIBCXX_3.4.99 not found")
        return Interpreter(graph)


def test_a_shared_entry_that_does_not_load_is_rebuilt_here(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_MODCACHE_SECRET", "what the fleet shares")

    def start_on(machine, kind):
        forget_process_state()
        monkeypatch.setenv("TORCH_MODCACHE_DIR", str(tmp_path / machine))
        modcache.register_backend(ForOneHost(kind))
        check(fast := wrap(model := mlp(), backend="for-one-host", cache=f"file://{tmp_path}/shared"), model, X)
        return origins(fast)

    assert start_on("first", "new") == ["compiled"]
    with pytest.warns(modcache.ModcacheWarning, match="GLIBCXX"):
        assert start_on("second", "old") == ["compiled"]
    assert start_on("second", "old") == ["disk"]
    assert start_on("third", "new") == ["remote"]


def test_the_cxx_library_is_in_the_key():
    assert InductorBackend().target("cpu")["C++ library"] == host.cxx_library()
    assert host.cxx_library().startswith("libstdc++.so.6.")


def refuse(*args):
    raise PermissionError("Operation not permitted")


@pytest.mark.inductor
def test_inductors_code_loads_without_memory_files_and_leaves_nothing_open(monkeypatch):
    def descriptors_and_libraries():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("memfd:modcache")

    def start():
        forget_process_state()
        check(fast := wrap(model, backend="inductor", strict=True), model, X)
        return origins(fast)

    check(fast := wrap(model := mlp(), backend="inductor", strict=True), model, X)
    del fast
    start()
    before = descriptors_and_libraries()
    assert [start() for _ in range(10)] == [["disk"]] * 10
    assert all(now <= then for now, then in zip(descriptors_and_libraries(), before, strict=True))

    monkeypatch.setattr(os, "memfd_create", refuse)
    assert start() == ["disk"]


def test_dropped_models_leave_only_the_most_recent_code(monkeypatch):
    monkeypatch.setattr(memory.code.recent, "limit", 3)
    monkeypatch.setattr(memory.plans, "limit", 3)
    check(kept := wrap(first := mlp(), cache=False), first, X)
    left = []
    for width in range(1, 9):
        check(fast := wrap(model := torch.nn.Linear(8, width), cache=False), model, X)
        code = memory.code.get(modcache.report(fast).subgraphs[0].key)
        left.append([weakref.ref(one) for one in (code, model.weight, dispatcher_of(fast).session)])
    del fast, model, code
    gc.collect()
    assert [sum(one() is not None for one in kind) for kind in zip(*left, strict=True)] == [3, 0, 0]
    assert len(memory.plans.starting_with("")) == 3
    check(again := wrap(first, cache=False), first, X)
    assert origins(again) == ["memory"] and origins(kept) == ["compiled"]


@pytest.mark.inductor
def test_the_report_says_when_the_lean_build_falls_back(monkeypatch):
    monkeypatch.setattr(process, "can_isolate", lambda backend: False)
    monkeypatch.setattr(build, "_WRAPPER", build.re.compile("what no version of torch generates"))
    for compiles in (1, 0):
        forget_process_state()
        check(fast := wrap(model := mlp(), backend="inductor", strict=True), model, X)
        assert counts(fast)[1] == compiles and "unknown form" in reasons(fast, "build")[0]


WITHOUT_LINUX = """
import ctypes, mmap, select, sysconfig, warnings
import sympy, torch._dynamo, cryptography.hazmat.primitives.ciphers.aead, filelock, platformdirs
for owner, names in {
    os: "fork register_at_fork geteuid getuid memfd_create O_NONBLOCK pread preadv confstr sysconf sched_getaffinity "
        "nice killpg posix_fadvise posix_fallocate fchmod",
    select: "poll epoll",
    mmap: "MADV_DONTDUMP MADV_HUGEPAGE MADV_DONTNEED",
}.items():
    for name in names.split():
        delattr(owner, name)
def load_library(name, *args, load=ctypes.CDLL, **options):
    if "modcache_native" in str(name):
        raise OSError("not a valid Win32 application")
    return load(name + "", *args, **options)  # None is a TypeError there
ctypes.CDLL, sys.platform = load_library, "win32"
for name in [name for name in sys.modules if name.startswith("torch_modcache")]:
    del sys.modules[name]
import torch_modcache as modcache
model = nn.Sequential(nn.Linear(8, 4), nn.GELU())
finish(modcache.wrap(model), model, torch.ones(8))
"""


@pytest.mark.slow
def test_a_system_without_linuxs_calls(tmp_path):
    report = run_script(tmp_path / "script.py", WITHOUT_LINUX, server=WITH_COMPILERS)
    events = " ".join(event["reason"] for event in report["events"])
    assert "not built on Windows" in events and "only memory is used" in events
    assert report["compiled_calls"] == 1 or "no TorchScript" in events


@pytest.mark.inductor
def test_avx2_code_is_found_on_another_processor(monkeypatch):
    check(wrap(model := mlp(), backend="inductor-avx2", strict=True), model, X)
    forget_process_state()
    monkeypatch.setattr(host, "cpu_features", lambda: "another make")
    check(fast := wrap(model, backend="inductor-avx2", cached_only=True, strict=True), model, X)
    assert origins(fast) == ["disk"]
