"""What a GPU needs, as far as it can be shown without one. tests/cuda_build builds real code for a pretend one."""

import copy
import dataclasses
import json
import operator
import platform
import subprocess
import sys
import time
import tomllib
import types

import pytest
import torch
from helpers import TESTS, check, counts, forget_process_state, mlp, placed, reasons, stack, wrap
from language_models import language_model
from packaging.requirements import Requirement
from plugins import Isolated, TellsItsModes
from torch import nn

import torch_modcache as modcache
from torch_modcache.backends import BaseBackend, Code, Interpreter, find_backend, host
from torch_modcache.backends.inductor import backend as inductor
from torch_modcache.backends.inductor import cuda_headers
from torch_modcache.cache import failures
from torch_modcache.capture import dropout
from torch_modcache.checking.float32_modes import current_modes
from torch_modcache.checking.tolerance import HALF_PRECISION, tolerance_of
from torch_modcache.compiler import process
from torch_modcache.compiler.job import Job
from torch_modcache.compiler.origins import origins_of
from torch_modcache.compiler.request import CodeRequest
from torch_modcache.devices import Device
from torch_modcache.devices.torch_device import TorchDevice
from torch_modcache.packing.devices import fit_to_host
from torch_modcache.passes.retarget import retarget
from torch_modcache.planning import stages
from torch_modcache.wrapper.module import dispatcher_of

X = torch.randn(3, 8)


def plan_of(model, *args, **options):
    (fast := wrap(model, **options))(*args)
    return dispatcher_of(fast).learner.current_plans()[-1].binding.router.plan


def write_headers(folder, version, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"#define CUDA_VERSION {version}")


def test_headers_come_from_pip_or_from_a_toolkit(tmp_path, monkeypatch):
    def use(version):
        monkeypatch.setattr(torch.version, "cuda", version)
        return cuda_headers.include_folders()

    pip, runtime = tmp_path / "nvidia", ["cuda.h", "cuda_runtime_api.h"]
    found = types.SimpleNamespace(submodule_search_locations=[pip])
    monkeypatch.setitem(sys.modules, "nvidia", types.SimpleNamespace(__spec__=found))
    write_headers(pip / "cu99/include", 99000, runtime)  # all that `pip install torch` brings
    assert use("99.0") is None and "[cuda]" in find_backend("inductor").unavailable("cuda:0")
    write_headers(pip / "cu99/include", 99000, ["crt/host_defines.h", "cccl/nv/target"])
    assert use("99.0") == [pip / "cu99/include", pip / "cu99/include/cccl"]
    assert find_backend("inductor").unavailable("cuda:0") is None
    for package, names in {"runtime": runtime, "nvcc": ["crt/host_defines.h"], "cccl": ["nv/target"]}.items():
        write_headers(pip / f"cuda_{package}/include", 98040, names)
    assert len(use("98.4")) == 3
    write_headers(tmp_path / "toolkit/include", 97010, [*runtime, "crt/host_defines.h", "nv/target"])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    assert use("97.0") == [tmp_path / "toolkit/include"] and use("96.0") is None


class Failing(BaseBackend):
    name, cause, tries = "failing", "no such header", 0

    def compile(self, graph, device, examples):
        self.tries += 1
        raise RuntimeError(self.cause)

    def load(self, data, graph, device):
        raise AssertionError


@pytest.mark.parametrize(
    ("cause", "tries"),
    [("no such header as memory.h", [1, 1, 2]), ("out of memory", [1, 2, 3]), ("busy or unavailable", [1, 2, 3])],
)
def test_a_back_end_that_fails_hands_over_and_is_not_asked_again(npu, monkeypatch, cause, tries):
    modcache.register_backend(failing := Failing())
    failing.cause, npu.backends, model, seen = cause, ("failing", "torchscript"), mlp(), []
    for remembered in (3600, 3600, 0):
        forget_process_state()
        monkeypatch.setattr(failures, "_SECONDS_REMEMBERED", remembered)
        with pytest.warns(modcache.ModcacheWarning, match=f"takes over: failing failed.*{cause}"):
            check(fast := wrap(model, devices=[npu.name], backend="auto"), model, X)
        assert [part.backend for part in modcache.report(fast).subgraphs] == ["torchscript"]
        seen.append(failing.tries)
    assert seen == tries
    monkeypatch.setattr(failures, "_SECONDS_REMEMBERED", 3600)
    with pytest.raises(modcache.ModcacheError, match=cause):
        check(wrap(model, devices=[npu.name], backend="auto", strict=True), model, X)


def test_a_gpu_tries_triton_alone_before_torchscript():
    assert TorchDevice(torch.device("cuda", 0)).backends == ("inductor", "compile", "torchscript")


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", HALF_PRECISION), ("ieee", 1e-4)])
def test_checks_allow_for_tf32(set_precision, precision, tolerance):
    set_precision(torch.backends.cudnn.conv, precision)
    (graph,) = plan_of(nn.Conv2d(3, 4, 3), torch.ones(1, 3, 8, 8)).graphs.values()
    assert (tolerance_of([retarget(graph, "cpu", "cuda:0")]), tolerance_of([graph])) == (tolerance, 1e-4)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_checks_allow_for_tf32_in_recurrent_layers(set_precision, layer):
    set_precision(torch.backends.cudnn.rnn, "tf32")
    (graph,) = plan_of(layer(3, 4), torch.ones(2, 1, 3)).graphs.values()
    assert tolerance_of([retarget(graph, "cpu", "cuda:0")]) == HALF_PRECISION


def test_deterministic_mode_reaches_the_compiler_and_the_key():
    class Noting(BaseBackend):
        name = "noting"

        def compile(self, graph, device, examples):
            modes.append(graph.from_json(json.loads(json.dumps(graph.to_json()))).deterministic)
            return Code(b"")

        def load(self, data, graph, device):
            return Interpreter(graph)

    modcache.register_backend(Noting())
    modes, fast = [], wrap(model := mlp(), backend="noting")
    for mode in (True, False):
        torch.use_deterministic_algorithms(mode)
        check(fast, model, X)
    assert modes == [True, False]


@torch.enable_grad()
def test_a_fused_dropout_does_not_cut_its_block(monkeypatch):
    """On a GPU, `dropout` is this one operator."""
    monkeypatch.setattr(dropout, "has_a_fused_kernel", lambda x: True)
    monkeypatch.setattr(nn.Dropout, "forward", lambda self, x: torch.native_dropout(x, self.p, True)[0])
    model = nn.Sequential(
        *[layer for width in (8, 9, 10, 11) for layer in (nn.Linear(width, width + 1), nn.Dropout(0.3))]
    )
    fast, results = wrap(copy.deepcopy(model), strict=True), []
    for one in (fast, fast, model):
        torch.manual_seed(0)
        one.zero_grad()
        (y := one(X)).square().sum().backward()
        results.append((y, [weight.grad.clone() for weight in one.parameters()], torch.rand(1)))
    torch.testing.assert_close(results[1], results[2])
    plan = dispatcher_of(fast).learner.current_plans()[-1].binding.router.plan
    assert len(plan.forward_subgraphs) == 2 and modcache.report(fast).compiled_calls == 1


def test_a_recurrent_layer_that_our_kernel_lacks_stays_whole():
    """float64 takes the way that a GPU does, on which torch's operator calls cuDNN."""
    plan = plan_of(nn.LSTM(4, 4, 2).double(), torch.ones(64, 2, 4).double())
    operators = [node.operator for graph in plan.graphs.values() for node in graph.nodes]
    assert "aten.lstm.input" in operators and len(operators) < 10


def test_a_plan_is_for_one_kind_of_gpu(monkeypatch):
    model, traces = mlp(), []
    for gpu in ("A100", "T4", "A100"):
        forget_process_state()
        monkeypatch.setattr(stages, "_accelerators_of", lambda *_, gpu=gpu: gpu)
        check(fast := wrap(model), model, X)
        traces.append(counts(fast)[0])
    assert traces == [1, 1, 0]


def on_gpu(plan, number):
    graphs = {digest: retarget(graph, "cpu", f"cuda:{number}") for digest, graph in plan.graphs.items()}
    subgraphs = [one._replace(graph=graphs[one.graph].digest, home=f"cuda:{number}") for one in plan.subgraphs]
    return dataclasses.replace(plan, graphs={graph.digest: graph for graph in graphs.values()}, subgraphs=subgraphs)


def test_ranks_on_equal_gpus_share_their_code(monkeypatch):
    monkeypatch.setattr(host, "native_target", lambda device: {"GPU": "T4" if device == "cuda:2" else "A100"})
    traced, keys = plan_of(mlp(), X), []
    for number in range(3):
        plan, device = on_gpu(traced, number), TorchDevice(torch.device("cuda", number))
        keys.append(CodeRequest(plan, plan.subgraphs[0], device, {}, "", ()).key_for(find_backend("inductor")))
    assert keys[0].name == keys[1].name != keys[2].name and keys[0].in_memory != keys[1].in_memory
    listing = json.dumps({"as_device": {"type": "cuda", "index": 0}}).encode()
    (graph,) = on_gpu(traced, 1).graphs.values()
    assert inductor._for_device(listing + b"\n0", graph, "cuda:1") == listing.replace(b"0", b"1") + b"\n0"


def test_a_packed_plan_does_not_rely_on_its_gpus_attention_kernel():
    plan = plan_of(torch.nn.functional.scaled_dot_product_attention, *[torch.ones(1, 2, 4, 8) * n for n in range(3)])
    plan = dataclasses.replace(plan, subgraphs=[one._replace(home="cuda:0") for one in plan.subgraphs])
    (graph,) = fit_to_host(plan, [], dispatcher_of(wrap(mlp())).session.options).graphs.values()
    assert graph.nodes[0].operator == "aten.scaled_dot_product_attention.default"


class NativeErrors(Device):
    """Its code says nothing of why it fails, and it always has room for a probe."""

    name, backends, is_full, failed = "native-errors", ("torchscript",), False, False

    def wrap(self, function):
        def run(arguments):
            if self.is_full:
                self.failed = True
                raise RuntimeError("run_func_( container_handle_, ...) API call failed")
            return function(arguments)

        return run

    def has_run_out_of_memory(self):
        failed, self.failed = self.failed, False
        return failed


def test_out_of_memory_inside_native_code_is_no_fault_of_the_code():
    modcache.register_device(device := NativeErrors())
    check(fast := wrap(model := stack(), devices=[device.name, "cpu"], backend={"cpu": "eager"}), model, X)
    device.is_full = True
    torch.testing.assert_close(fast(X), model(X))
    assert set(placed(fast)) == {"cpu"} and all("out of memory" in one for one in reasons(fast, "move"))
    device.is_full = False
    modcache.wait(fast)
    check(fast, model, X)
    assert {(part.device, part.backend) for part in modcache.report(fast).subgraphs} == {(device.name, "torchscript")}
    modcache.devices.unregister_device(device)


def test_the_allocators_count_tells_of_a_lack_of_memory(monkeypatch):
    device, counted = TorchDevice(torch.device("cuda", 0)), iter([0, 1, 1, 3])
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda _: {"num_ooms": next(counted)})
    assert [device.has_run_out_of_memory() for _ in range(4)] == [False, True, False, True]


@pytest.mark.slow
@pytest.mark.usefixtures("own_compiler_process")
def test_the_compiler_process_ends_soon_after_its_last_job_for_a_gpu():
    plan = plan_of(mlp(), X)
    graph, origins = plan.graphs[plan.subgraphs[0].graph], origins_of(plan, plan.subgraphs[0], "cpu")
    job = Job("job", {"graph": graph.digest}, graph, "cuda:0", {}, [], origins, 1e-4, (), False)
    task = process.submit(modcache.backends.with_defaults(Isolated()), job, None)
    compiler = process._current
    task.result(60)
    deadline = time.monotonic() + 15  # half of what it waits by default without a GPU
    while compiler in process._running and time.monotonic() < deadline:
        time.sleep(0.05)
    assert compiler not in process._running


@pytest.mark.slow
@pytest.mark.parametrize("has_adapters", [False, True], ids=["plain", "PEFT"])
def test_a_static_cache_does_not_hand_decoding_to_torch_compile(monkeypatch, has_adapters):
    import peft
    from transformers import CompileConfig

    model, ids, compiled = language_model("llama"), torch.randint(3, 40, (1, 5)), []
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).eval() if has_adapters else model
    (as_on_a_gpu := CompileConfig())._compile_all_devices = True
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "cache_implementation": "static", "do_sample": False}
    generate = operator.methodcaller("generate", input_ids=ids, compile_config=as_on_a_gpu, **settings)
    monkeypatch.setattr(torch, "compile", lambda function, **_: compiled.append(function) or function)
    fast = wrap(model)
    tokens = [generate(fast) for _ in range(3)]
    assert not compiled and modcache.report(fast).compiled_calls >= 6
    assert torch.equal(generate(model), tokens[-1]) and compiled


def test_the_extra_has_the_headers_of_cuda_12_too():
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    (toolkit,) = map(Requirement, project["optional-dependencies"]["cuda"])
    assert toolkit.extras >= {"crt", "nvcc"}


@pytest.mark.cpp
def test_the_cpp_loader_refuses_code_for_another_model_of_gpu(tmp_path):
    package, folder = TESTS.parent / "torch_modcache" / "cpp", TESTS / "cuda_build"
    includes = [f"-I{package / 'include'}", f"-I{package / 'src'}"]
    subprocess.run(["g++", "-shared", "-fPIC", folder / "two_gpus.cpp", "-o", tmp_path / "libcuda.so.1"], check=True)
    subprocess.run(["g++", *includes, folder / "require_same_gpu.cpp", "-ldl", "-o", tmp_path / "ask"], check=True)

    def refusal(packed_for, index):
        command = [tmp_path / "ask", packed_for, str(index)]
        return subprocess.check_output(command, env={"LD_LIBRARY_PATH": str(tmp_path)}, text=True)

    assert refusal("NVIDIA A10 sm_86 CUDA 13.0", 0) == refusal("Tesla T4 sm_75 CUDA 12.8", 1) == ""
    assert "is for the GPU NVIDIA A10 sm_86, and this one is Tesla T4 sm_75" in refusal("NVIDIA A10 sm_86 CUDA 13.0", 1)


@pytest.mark.inductor
def test_code_for_a_gpu_needs_no_feature_of_the_processor(monkeypatch):
    """The host's part of a GPU's code can have loops too, so a graph for the CPU shows which flags those get."""
    backend, commands = find_backend("inductor"), []
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(name="", major=8, minor=6))
    assert host.flags_needed_by(backend.target("cuda:0")) == [platform.machine()]
    assert host.flags_needed_by(backend.target("cpu")) == host.cpu_flags() != [platform.machine()]

    def keep(recorded, uses_one_gpu):
        commands.extend(recorded)

    monkeypatch.setattr(inductor.cuda_build, "build", keep)
    (graph,) = plan_of(nn.GELU(), torch.ones(4, 64)).graphs.values()
    backend.compile(graph, "cuda:0", {})
    flags = {word for command in commands for word in command if word.startswith("-m")}
    assert flags == {f"-march={inductor.cuda_build.plainest_architecture()}"}


@pytest.mark.slow
@pytest.mark.usefixtures("own_compiler_process")
def test_the_compiler_process_computes_in_the_programs_float32_modes(set_precision):
    plan, seen = plan_of(mlp(), X), []
    graph, origins = plan.graphs[plan.subgraphs[0].graph], origins_of(plan, plan.subgraphs[0], "cpu")
    job = Job("job", {"graph": graph.digest}, graph, "cpu", {}, [], origins, 1e-4, (), False)
    for precision in ("ieee", "tf32"):
        set_precision(torch.backends.cudnn.conv, precision)
        built = process.submit(modcache.backends.with_defaults(TellsItsModes()), job, None).result(60)
        seen.append(json.loads(built.entry.payload))
        assert seen[-1] == current_modes()
    assert [modes["cudnn.conv"] for modes in seen] == ["ieee", "tf32"]


def test_the_width_of_sve_is_a_part_of_the_key_and_of_packed_code(monkeypatch):
    monkeypatch.setattr(host, "_processor", lambda: {"Features": "fp asimd sve sve2"})
    monkeypatch.setattr(host, "cpu_flags", host.cpu_flags.__wrapped__)
    keys = []
    for bits in (128, 256):
        monkeypatch.setattr(host, "_sve_bits", lambda bits=bits: bits)
        keys.append(find_backend("inductor").target("cpu"))
        assert f"sve_{bits}" in host.flags_needed_by(keys[-1])
    assert keys[0] != keys[1]
