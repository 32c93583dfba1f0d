import contextlib
import gc
import os

import emulated  # noqa: F401 - it names the software driver for the notebooks and the README too
import pytest
import torch
from fork_server import OBJECTS_BETWEEN_COLLECTIONS
from helpers import WITH_COMPILERS, forget_process_state

from torch_modcache.cli import main
from torch_modcache.compiler import process
from torch_modcache.testing import SimulatedDevice

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
process.IDLE_SECONDS = 600  # a new compiler process would build its headers again
gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
process.subprocess = WITH_COMPILERS.as_subprocess_module()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test starts as a new process with an empty cache would, and runs without gradients."""
    monkeypatch.setenv("TORCH_MODCACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TORCH_MODCACHE_MAX_SIZE", raising=False)
    forget_process_state()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True, scope="module")
def short_garbage_collections():
    """Libraries leave a million objects, which every full collection and every search for a tensor would visit."""
    forget_process_state()
    gc.collect()
    gc.freeze()


@pytest.fixture
def own_compiler_process():
    """For a test that ends that process or changes its settings. The shared one keeps its headers."""
    shared, process._current = process._current, None
    yield
    process.retire()
    process._current = shared if shared in process._running else None


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command of `torch-modcache`, in a working folder that holds the file `key`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TORCH_MODCACHE_KEY", raising=False)

    def run(command, status=0):
        assert main(command.split()) == status, capsys.readouterr()
        return "".join(capsys.readouterr())

    run("keygen key")
    return run


@pytest.fixture
def npu():
    with SimulatedDevice("npu-a") as device:
        yield device


@pytest.fixture
def set_precision():
    """Of float32 products in one of torch's libraries. `monkeypatch` cannot undo that."""
    with contextlib.ExitStack() as stack:

        def set_until_the_end(library, precision):
            stack.callback(setattr, library, "fp32_precision", library.fp32_precision)
            library.fp32_precision = precision

        yield set_until_the_end


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The test modules import a million objects, and next to none of those is garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_addoption(parser):
    parser.addoption("--arm", action="store_true", help="run the kernels' tests on the Arm build, under qemu")
    parser.addoption("--lengthy", action="store_true", help="also run the tests that `make test` has no time for")


def pytest_collection_modifyitems(config, items):
    """Each worker begins with a run of tests. So only the first sets Inductor up and precompiles its headers."""
    if config.getoption("--arm"):
        items[:] = [item for item in items if "on_arm" in item.fixturenames]
    if not config.getoption("--lengthy"):
        items[:] = [item for item in items if not item.get_closest_marker("lengthy")]
    items.sort(key=lambda item: [not item.get_closest_marker(name) for name in ("starts_first", "inductor")])


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
