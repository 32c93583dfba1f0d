"""Builds real CUDA code over a pretend GPU. It needs Triton and CUDA's headers: run `make test-cuda-build`."""

import ctypes
import os

import pretend_gpu
import pytest
import torch
from helpers import Block, Forward, wrap
from torch import nn

from torch_modcache import internals
from torch_modcache.backends import find_backend
from torch_modcache.backends.inductor import cuda_build, cuda_headers
from torch_modcache.native.library import _address_in
from torch_modcache.passes.retarget import retarget
from torch_modcache.wrapper.module import dispatcher_of

BACKEND = find_backend("inductor")


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    path = pretend_gpu.build_runtime(tmp_path_factory.mktemp("runtime"))
    library = ctypes.CDLL(str(path), os.RTLD_GLOBAL | os.RTLD_LAZY)
    library.pretend_calls.restype = ctypes.c_char_p
    return path, library


@pytest.fixture
def build(runtime, monkeypatch, tmp_path):
    """Traces a model on the CPU, and builds each subgraph for cuda:0. Gives its graph, sizes, library and source."""

    def build_all(model, *calls, frozen=False, **options):
        fast = wrap(model, cache=False, **options)
        for x in calls:
            fast(x)
        plan, sources, built = dispatcher_of(fast).learner.current_plans()[-1].binding.router.plan, [], []
        torch.use_deterministic_algorithms(False)  # as in the compiler process
        pretend_gpu.install(monkeypatch, runtime[0])
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        with_our_host = cuda_build.with_our_host
        monkeypatch.setattr(
            cuda_build, "with_our_host", lambda *given: (sources.append(with_our_host(*given)), sources[-1])[1]
        )
        assert BACKEND.unavailable("cuda:0") is None
        for subgraph in (one for one in plan.subgraphs if not one.eager_reason):
            graph, sizes = retarget(plan.graphs[subgraph.graph], "cpu", "cuda:0"), subgraph.own_sizes(plan.examples)
            weights = [position + bool(sizes) for position in plan.weights_of(subgraph) if frozen]
            code = BACKEND.compile_frozen(graph, "cuda:0", sizes, weights)
            built.append((graph, sizes, code.data.partition(b"\n")[2], sources[-1]))
        return built

    return build_all


def test_the_headers_come_from_pip(runtime, monkeypatch):
    pretend_gpu.install(monkeypatch, runtime[0])
    assert all("site-packages/nvidia" in str(folder) for folder in cuda_headers.include_folders())


def test_code_runs_on_its_own_device_and_stream_and_never_waits(build, runtime, tmp_path):
    model = Forward(lambda self, x: self.block(x) + torch.arange(64, device=x.device), block=Block(64))
    ((graph, sizes, code, source),) = build(model, torch.ones(2, 5, 64), torch.ones(2, 7, 64))
    assert code.count(b"\x7fELF") > 1 and "cached_torch_device_type_cuda, 0" not in source
    (tmp_path / "subgraph.so").write_bytes(code)
    library, container = ctypes.CDLL(str(tmp_path / "subgraph.so")), ctypes.c_void_p()
    assert not library.AOTInductorModelContainerCreateWithDevice(ctypes.byref(container), 1, b"cuda:1", None)
    runtime[1].pretend_calls()
    for _ in range(12):  # as for twelve equal blocks
        tensors = [spec._replace(device="cpu").zeros(sizes) for spec in graph.argument_specs()]
        handles = [_address_in(one, None) for one in internals.aoti.unsafe_alloc_void_ptrs_from_tensors(tensors)]
        inputs, outputs = (ctypes.c_void_p * len(handles))(*handles), (ctypes.c_void_p * 1)()
        counts = ctypes.c_size_t(len(handles)), ctypes.c_size_t(1)
        assert not library.AOTInductorModelContainerRun(container, inputs, counts[0], outputs, counts[1], None, None)
    calls = set(runtime[1].pretend_calls().decode().splitlines())
    assert calls == {"allocate on 1", "load on 1", "launch on 1 in stream 101"}
    runtime[1].cudaGetDevice(ctypes.byref(current := ctypes.c_int(-1)))
    assert current.value == 0
    assert not library.AOTInductorModelContainerDelete(container)


def test_an_optional_device_loses_its_number_too():
    body = "auto var_1 = cached_torch_device_type_cuda; hann_window(8, &var_1, 0, &var_10, 0);"
    code = cuda_build.with_our_host(f"void AOTInductorModel::run_impl() {{ {body} }}", uses_one_gpu=True)
    assert "hann_window(8, &var_1, this->device_idx_, &var_10, 0);" in code


@pytest.mark.parametrize("deterministic", [False, True])
@torch.enable_grad()
def test_forward_and_backward(build, deterministic):
    torch.use_deterministic_algorithms(deterministic)
    built = build(nn.Sequential(nn.Embedding(10, 64), Block(64)), torch.ones(2, 5, dtype=torch.long))
    assert len(built) == 2 and all(code.count(b"\x7fELF") > 1 for _, _, code, _ in built)
    assert ("tl.atomic_add" in built[1][3]) != deterministic


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
def test_each_precision(build, precision):
    ((_, _, code, _),) = build(Block(64), torch.randn(32, 64), frozen=True, precision=precision)
    assert code.count(b"\x7fELF") > 1
