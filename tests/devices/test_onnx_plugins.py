"""Models on Qualcomm's emulated NPU and on WebGPU's software driver, with real faults of their processes."""

import json
import os
import re
import shutil
import signal
import threading

import pytest
import torch
from emulated import GPU, NPU, TOLERANCES, each_device, process_of
from fuzzing import KEY
from helpers import (
    TESTS,
    Forward,
    compiled_call,
    counts,
    forget_process_state,
    mlp,
    placed,
    reasons,
    run_script,
    stack,
    wrap,
)
from programs import as_list, assert_near
from torch import nn

import torch_modcache as modcache
from torch_modcache.backends.onnx import engine
from torch_modcache.demo.examples import load_example
from torch_modcache.devices import best_present, find_device
from torch_modcache.devices.onnx.device import OnnxDevice
from torch_modcache.devices.onnx.process import PluginProcess

pytestmark = pytest.mark.slow
X = torch.linspace(-1, 1, 24).reshape(3, 8)


@pytest.fixture
def requests(monkeypatch):
    """Each with its answer."""
    made, ask = [], PluginProcess.ask

    def noted(process, do, seconds, arrays=(), **words):
        made.append((do, arrays, reply := ask(process, do, seconds, arrays, **words)))
        return reply

    monkeypatch.setattr(PluginProcess, "ask", noted)
    return made


def warm(model, device, *args, **options):
    modcache.warmup(fast := wrap(model, devices=[device, "cpu"], strict=True, **options), *args)
    return fast


def check_on(device, fast, model, *args, share=1):
    assert_near(compiled_call(fast, *args), model(*args), TOLERANCES[device])
    assert modcache.report(fast).share_on(device) >= share, modcache.report(fast)


def test_one_model_over_npu_gpu_and_cpu_loses_each_accelerator_and_gets_it_back(monkeypatch):
    monkeypatch.setattr(engine, "LEAST_SECONDS", 1)
    model, inputs = load_example(None, 8)
    ids, on_gpu = inputs["input_ids"], {"layers.[23]": GPU}
    modcache.warmup(fast := wrap(model, devices=[NPU, GPU, "cpu"], placement=on_gpu, strict=True), ids)
    usual = placed(fast)
    assert set(usual) == {NPU, GPU, "cpu"} and "emulated" in repr(modcache.report(fast))

    def answers(how):
        assert_near(how(ids), model(ids), TOLERANCES[NPU])
        assert modcache.report(fast).eager_calls == 0

    for device, fault, cause in [(NPU, signal.SIGKILL, "has ended"), (GPU, signal.SIGSTOP, "not answering")]:
        monkeypatch.setattr(engine, "_PATIENCE", int(fault == signal.SIGKILL) * 20)
        answers(lambda ids: compiled_call(fast, ids))
        with monkeypatch.context() as outage:
            process = process_of(device)
            outage.setattr(find_device(device), "probe", lambda _: 1 / 0)
            process.send_signal(fault)
            answers(fast)
            assert device not in placed(fast) and cause in modcache.report(fast).moves[-1].cause
            monkeypatch.setattr(engine, "_PATIENCE", 20)
            modcache.wait(fast)
            answers(lambda ids: compiled_call(fast, ids))
        modcache.wait(fast)
        answers(lambda ids: compiled_call(fast, ids))
        assert placed(fast) == usual and process.wait(10) == -signal.SIGKILL


def test_the_readmes_example():
    first, second = re.findall("```python\n(.*?)```", (TESTS.parent / "README.md").read_text(), re.DOTALL)[:2]
    exec(first.partition("fast =")[0] + second, names := {})
    assert_near(names["y"], names["model"](names["x"]), TOLERANCES[NPU])
    assert placed(names["fast"]) == [NPU] * 3 + ["cpu"]
    assert {move.destination for move in modcache.report(names["fast"]).moves} == {GPU, NPU}


@each_device
def test_tensors_stay_on_the_device_between_subgraphs(device, requests):
    check_on(device, fast := warm(model := stack(), device, X), model, X)
    requests.clear()
    check_on(device, fast, model, X)
    assert [len(arrays) for _, arrays, _ in requests] == [1, 0, 0, 0, 0, 0]
    assert [reply.words["places"] for *_, reply in requests] == [["webgpu" if device == GPU else "cpu"]] * 5 + [[]]


def test_the_run_that_waits_for_a_gpus_queue_gets_the_time_of_all(monkeypatch):
    for block in (model := stack())[1:-1]:
        block.norm = nn.Identity()  # whose range would be read back
    check_on(GPU, fast := warm(model, GPU, X), model, X)
    limits, ask = [], PluginProcess.ask

    def noted(process, do, seconds, *arrays, **words):
        limits.append(seconds)
        return ask(process, do, seconds, *arrays, **words)

    monkeypatch.setattr(PluginProcess, "ask", noted)
    check_on(GPU, fast, model, X)
    assert limits[-1] >= 6 * engine.LEAST_SECONDS


@each_device
def test_sizes_that_vary(device, requests):
    model = Forward(lambda self, x: self.inner(x.flatten(0, 1)).view(*x.shape[:2], 4)[:, 1:], inner=mlp())
    fast, sizes = warm(model, device, torch.randn(2, 3, 8), dynamic=True), [(2, 5), (3, 4), (2, 6), (4, 7), (2, 3)]
    requests.clear()
    for size in sizes:
        fast(x := torch.randn(*size, 8))
        modcache.wait(fast)
        check_on(device, fast, model, x)
    # The NPU keeps four engines, so the first size has had to be built again.
    assert sum(do == "load" for do, *_ in requests) == (len(sizes) if device == NPU else 0)


def test_the_cpu_answers_while_the_npu_compiles(monkeypatch):
    fast, may_compile, compiled = (
        warm(model := mlp(), NPU, X, background=True, dynamic=True),
        threading.Event(),
        OnnxDevice.compiled,
    )
    monkeypatch.setattr(OnnxDevice, "compiled", lambda *given: may_compile.wait(60) and compiled(*given))
    torch.testing.assert_close(fast(other := torch.randn(5, 8)), model(other))
    assert modcache.report(fast).share_on(NPU) == 0
    check_on(NPU, fast, model, X)
    may_compile.set()
    modcache.wait(fast)
    check_on(NPU, fast, model, other)


def test_an_overflow_in_fp16_is_computed_on_the_next_device():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)).eval()
    model[0].weight *= 1000
    modcache.warmup(fast := wrap(model, devices=[NPU, GPU, "cpu"], strict=True), X)
    for _ in range(3):
        assert_near(fast(X * 1000), model(X * 1000), TOLERANCES[GPU])
        modcache.wait(fast)
    assert any(f"{NPU} left a call to {GPU}" in reason for reason in reasons(fast, "move"))
    torch.testing.assert_close(fast(spoilt := X.where(X < 0.9, torch.nan)), model(spoilt), equal_nan=True)
    check_on(NPU, fast, model, X)


def test_a_subgraph_that_always_overflows_moves_for_good():
    (model := mlp())[0].bias += 5e4
    fast = wrap(model, devices=[NPU, "cpu"])
    for _ in range(7):
        torch.testing.assert_close(fast(X), model(X))
    assert placed(fast) == ["cpu"] and "left every call" in modcache.report(fast).moves[-1].cause


@each_device
def test_operators_that_the_device_lacks_go_to_the_next(device):
    model = Forward(
        lambda self, x: self.last(self.first(x).sort(1).values), first=nn.Linear(8, 8), last=nn.Linear(8, 4)
    )
    check_on(device, fast := warm(model, device, X), model, X, share=0.9)
    assert placed(fast) == [device, "cpu", device]


def with_a_padding_mask():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    model = Forward(lambda self, x: self.layer(x, src_key_padding_mask=x[..., 0] > 1), layer=layer)
    return model, [(2, 9, 16)]


def with_windows_of_six_dimensions():
    def forward(self, x):
        return self.last(self.first(x).view(1, 2, 2, 2, 2, 32).transpose(2, 3).reshape(16, 32))

    return Forward(forward, first=nn.Linear(32, 32), last=nn.Linear(32, 2)), [(16, 32)]


def with_a_constant_result():
    return Forward(lambda self, x: (self.inner(x), torch.zeros(2, 3)), inner=mlp()), [(3, 8)]


def with_padding_and_pooling_that_follow_the_sizes():
    def forward(self, x):
        return nn.functional.adaptive_avg_pool2d(self.layer(nn.functional.pad(x * 2, (0, x.shape[3] % 2))), 2)

    return Forward(forward, layer=nn.Conv2d(8, 8, 3)), [(1, 8, 6, 6), (1, 8, 10, 9), (1, 8, 8, 11)]


@each_device
@pytest.mark.parametrize(
    "make",
    [
        with_a_padding_mask,
        with_windows_of_six_dimensions,
        with_a_constant_result,
        with_padding_and_pooling_that_follow_the_sizes,
    ],
)
def test_common_models_stay_there(device, make):
    model, shapes = make()
    fast = wrap(model, devices=[device, "cpu"], placement={"*": device}, strict=True)
    for x in map(torch.randn, shapes):
        modcache.warmup(fast, x)
        assert_near(result := as_list(compiled_call(fast, x))[0], as_list(model(x))[0], TOLERANCES[device])
        assert modcache.report(fast).share_on(device) > 0.9 and not reasons(fast, "move")
        assert result.resize_(1000).numel() == 1000


@each_device
def test_modules_with_one_plan_each_keep_their_engine(device, requests):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if x.abs().sum() > 0 else x  # so each layer is served by itself
        return x

    model = Forward(forward, layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(3)))
    modcache.warmup(fast := wrap(model, devices=[device, "cpu"]), X)
    requests.clear()
    assert_near(fast(X), model(X), TOLERANCES[device])
    assert [do for do, *_ in requests] == ["run"] * 3


@each_device
def test_a_build_that_fails_moves_the_subgraph_and_nothing_runs_on_the_runtimes_cpu(device, monkeypatch):
    described = engine.Engine._described

    def with_an_operator_that_only_its_cpu_has(*given):
        model, arrays = described(*given)
        nodes = [node._replace(operator="Hardmax") if node.operator == "Relu" else node for node in model["nodes"]]
        return {**model, "nodes": nodes}, arrays

    monkeypatch.setattr(engine.Engine, "_described", with_an_operator_that_only_its_cpu_has)
    fast = warm(model := mlp(), device, X)
    torch.testing.assert_close(compiled_call(fast, X), model(X))
    assert placed(fast) == ["cpu"] and re.search("fallback|CPU", modcache.report(fast).moves[-1].cause)


def test_without_hardware_or_a_driver_the_devices_are_absent_and_say_why(monkeypatch, tmp_path):
    assert best_present()[-1] == "cpu" and not {"qnn", "webgpu", NPU, GPU} & set(best_present())
    assert "no Qualcomm NPU" in OnnxDevice("qnn").absence()
    monkeypatch.setenv("VK_ICD_FILENAMES", str(driver := tmp_path / "lvp_icd.json"))
    assert "no software driver" in OnnxDevice(GPU).absence()
    driver.write_text("{}")
    assert "driver does not start" in OnnxDevice(GPU).absence() and OnnxDevice("webgpu").absence()


def test_the_command_says_that_they_are_emulated(run):
    rows = {row["name"]: row for row in json.loads(run("devices --json"))["devices"]}
    assert all(rows[name]["emulated"] and "emulated" in rows[name]["description"] for name in (NPU, GPU))


@each_device
def test_engines_follow_their_weights_and_packed_models_load(device, tmp_path):
    check_on(device, fast := warm(model := mlp(), device, X), model, X)
    model[0].weight.mul_(2)
    torch.testing.assert_close(fast(X), model(X))
    modcache.wait(fast)
    check_on(device, fast, model, X)
    for name, wrapper in {"for the device": fast, "for the CPU": warm(model, "cpu", X)}.items():
        modcache.pack(wrapper, tmp_path / name, KEY)
        (run := modcache.load(tmp_path / name, KEY, devices=[device, "cpu"]))(X)
        modcache.wait(run)
        assert_near(run(X), model(X), TOLERANCES[device])
        assert modcache.report(run).share_on(device) == 1


def test_a_restart_with_the_key_skips_the_npus_compiler(requests):
    model = mlp()
    for work, compiles in [((1, 1), 1), ((0, 0), 0)]:
        forget_process_state()
        requests.clear()
        check_on(NPU, fast := warm(model, NPU, X, key=KEY), model, X)
        assert counts(fast) == work and sum(do == "compile" for do, *_ in requests) == compiles


MARKED = f"""
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).eval()
for weight in model.parameters():
    weight.view(-1)[:64] = 0.1234
x = torch.randn(4, 64)
fast = modcache.wrap(model, devices=[{NPU!r}, "cpu"], placement={{"2": {GPU!r}}}, key=modcache.generate_key())
modcache.warmup(fast, x)
fast(x)
if (child := os.fork()) == 0:
    fast(x), modcache.wait(fast), fast(x)
    os._exit(modcache.report(fast).share_on("cpu") > 0 or modcache.report(fast).compiled_share < 1)
print(json.dumps(modcache.report(fast).to_dict() | {{"status of a fork": os.waitpid(child, 0)[1]}}))
"""


def test_no_weight_reaches_disk_and_nothing_is_sent_or_said(tmp_path, cache):
    calls = "trace=open,openat,openat2,creat,mkdir,mkdirat,connect,sendto"
    tracer = [shutil.which("strace"), "-f", "--seccomp-bpf", "-z", "-o", tmp_path / "trace", "-e", calls]
    (home := tmp_path / "home").mkdir()
    folders = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"), str(home))
    report = run_script(tmp_path / "marked.py", MARKED, folders, launcher=tracer, server=None, cwd=home)
    assert [(one["device"], one["backend"]) for one in report["subgraphs"]] == [
        (NPU, "onnxruntime"),
        (GPU, "onnxruntime"),
    ]
    assert report["stderr"] == "" and report["status of a fork"] == 0
    trace = (tmp_path / "trace").read_text()
    written = set(re.findall(r'"([^"]+)", [^\n]*O_(?:WRONLY|RDWR)', trace))
    assert {path for path in written if not path.startswith((str(cache), "/dev/", "/proc/"))} == set()
    assert "AF_INET" not in trace and os.listdir(home) == []
    markers = [torch.full((4,), 0.1234, dtype=dtype).numpy().tobytes() for dtype in (torch.float32, torch.float16)]
    stored = [path.read_bytes() for path in cache.rglob("*") if path.is_file()]
    assert any(b"(encrypted)" in data for data in stored)
    assert not any(marker in data for marker in markers for data in stored)


@each_device
@pytest.mark.lengthy
def test_the_self_test_passes_and_gives_no_times(device, run):
    findings = json.loads(run(f"selftest --device {device} --model convolutional --json").splitlines()[0])
    assert findings["passed"] and not findings["milliseconds"] and "emulated" in findings["system"]["device"]


@each_device
@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "microsoft/resnet-50",
        "google/vit-base-patch16-224",
    ],
)
@pytest.mark.lengthy
def test_published_models_run_there(device, name):
    model, inputs = load_example(name, 16)
    if "attention_mask" in inputs:
        inputs["attention_mask"][:, -3:] = 0
    modcache.warmup(fast := wrap(model, devices=[device, "cpu"], strict=True), **inputs)
    assert_near(compiled_call(fast, **inputs)[0], model(**inputs)[0], 2 * TOLERANCES[device])
    assert modcache.report(fast).share_on(device) > 0.99 and not reasons(fast, "move")
