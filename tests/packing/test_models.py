"""Packed models."""

import collections
import copy
import dataclasses
import inspect
import json
import pickle
import re
import shutil
import sys

import pytest
import torch
import transformers
from fuzzing import FORMATS, KEY
from helpers import (
    Forward,
    check,
    compiled_call,
    forget_process_state,
    members_of,
    mlp,
    placed,
    run_script,
    stack,
    wrap,
)
from torch import nn

import torch_modcache as modcache
from torch_modcache.backends import find_backend, host
from torch_modcache.backends import openvino as adapter
from torch_modcache.backends.inductor import InductorBackend
from torch_modcache.backends.native import NativeBackend
from torch_modcache.compiler.packed_code import _differences

pytestmark = pytest.mark.filterwarnings("ignore:no packed plan takes a batch of 1")
X = torch.linspace(-1, 1, 24).reshape(3, 8)
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def packed(tmp_path):
    def pack_and_load(fast, **options):
        key = modcache.pack(fast, tmp_path / "model.enc", modcache.generate_key())
        forget_process_state()
        return modcache.load(tmp_path / "model.enc", key, **options)

    return pack_and_load


def warmed(model, *inputs, **options):
    fast = wrap(model, strict=True, **options)
    for x in inputs:
        modcache.warmup(fast, x)
    return fast


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = stack()
        self.mix = nn.Parameter(torch.randn(3, 3).t())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, mask=None, *, scale=1.0):
        self.calls += 1
        y = self.body(x if mask is None else x * mask) @ self.mix * scale + torch.tensor([1.0, 2.0, 3.0])
        return {"pair": Pair(y, None), "rows": x.shape[0], "list": [self.calls.clone(), y[:, 0]]}


def test_runs_every_plan_with_the_models_signature(packed):
    model = Scorer()
    fast = warmed(model, torch.randn(2, 8), X)
    modcache.warmup(fast, X, mask=X.abs(), scale=2.0)
    run = packed(fast)
    assert str(inspect.signature(run)) == "(x, mask=None, *, scale=1.0)"
    for args, kwargs in [
        ([torch.randn(40, 8)], {}),
        ([], {"x": torch.randn(8, 5).t(), "mask": None, "scale": 1.0}),
        ([X, X + 1], {"scale": 2.0}),
    ]:
        result, expected = compiled_call(run, *args, **kwargs), model(*args, **kwargs)
        torch.testing.assert_close(result["list"], expected["list"])
        assert result["rows"] == expected["rows"] and result["pair"].right is None
    report = modcache.report(run)
    assert (report.traces, report.compiles) == (0, 0) and {part.origin for part in report.subgraphs} == {"packed"}
    with torch.enable_grad():
        assert not run(X.clone().requires_grad_())["pair"].left.requires_grad


def test_offers_no_weights(packed):
    run = packed(warmed(mlp(), X))
    assert [name for name in dir(run) if not name.startswith("_")] == ["signatures"]
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="cannot be pickled"):
            duplicate(run)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([X.double()], {}, r"x: expected float32\[2, 8\] on cpu, or float32\[s0, 8\] on cpu; got float64\[3, 8\]"),
        ([X[:, :5]], {}, r"x: expected .*\[s0, 8\].*; got float32\[3, 5\]"),
        ([X[:1]], {}, r"x: expected .* with s0 >= 2; got float32\[1, 8\]"),
        ([[1, 2]], {}, "x: expected .*; got a list of 2"),
        ([X, X], {}, r"mask: expected it to be left out; got float32\[3, 8\]"),
        ([X], {"scale": 3.0}, "scale: expected it to be left out; got 3.0"),
    ],
)
def test_input_outside_what_was_packed(packed, args, kwargs, message):
    run = packed(warmed(Scorer(), torch.randn(2, 8), X))
    with pytest.raises(modcache.InputMismatchError, match=message):
        run(*args, **kwargs)


def test_input_that_the_model_refuses_raises_its_error(packed):
    run = packed(warmed(nn.Embedding(5, 2), torch.tensor([1])))
    with pytest.raises(IndexError):
        run(torch.tensor([5]))
    with pytest.raises(modcache.InputMismatchError, match="autocast"), torch.autocast("cpu"):
        run(torch.tensor([1]))


def test_what_cannot_be_packed_says_why(tmp_path):
    fast = wrap(model := Forward(lambda self, x: x * self.gain, gain=2))
    with pytest.raises(modcache.ModcacheError, match="call warmup"):
        modcache.pack(fast, tmp_path / "model.enc")
    fast(X)
    model.gain = 3  # the plan that it holds is no longer the model's
    with pytest.raises(modcache.ModcacheError, match="call warmup"):
        modcache.pack(fast, tmp_path / "model.enc")
    fast.register_forward_hook(lambda *_: None)
    with pytest.raises(modcache.ModcacheError, match="hooks"):
        modcache.pack(fast, tmp_path / "model.enc")
    assert not (tmp_path / "model.enc").exists()


@pytest.mark.slow
def test_hugging_face_model_and_its_output(packed):
    config = transformers.BertConfig(vocab_size=50, hidden_size=16, intermediate_size=32, num_attention_heads=2)
    model, ids = transformers.BertModel(config).eval(), torch.randint(50, (2, 6))
    modcache.warmup(fast := wrap(model), input_ids=ids, attention_mask=torch.ones_like(ids))
    mask = torch.tensor([[1] * 6, [1, 1, 1, 0, 0, 0]])
    result, expected = compiled_call(packed(fast), ids, mask), model(ids, mask)
    torch.testing.assert_close((result[0], result.pooler_output), (expected[0], expected["pooler_output"]))
    assert list(result) == list(expected) and result.hidden_states is None


def test_placement_and_failover(packed, npu):
    fast = warmed(model := stack(), X, placement={"[12]": "npu-a"})
    for run, devices in [
        (packed(fast), ["cpu", "npu-a", "npu-a", *["cpu"] * 3]),
        (packed(fast, devices=["npu-a", "cpu"]), ["npu-a"] * 6),
    ]:
        for event, expected in [(npu.recover, devices), (npu.fail, ["cpu"] * 6), (npu.recover, devices)]:
            event()
            modcache.wait(run)
            check(run, model, X)
            assert placed(run) == expected


def test_openvino_takes_a_packed_model_without_any_file(packed, monkeypatch):
    model = nn.Sequential(nn.Embedding(10, 8), *stack())
    fast, ids = warmed(model, torch.tensor([1, 2])), torch.tensor([3, 4])
    run = packed(fast, devices=["openvino:CPU", "cpu"])
    monkeypatch.setattr("tempfile.TemporaryDirectory", None)
    monkeypatch.setattr("tempfile.TemporaryFile", None)
    run(ids)
    modcache.wait(run)
    check(run, model, ids)
    assert [part.backend for part in modcache.report(run).subgraphs] == ["native", *["openvino"] * 5]


@pytest.mark.slow
def test_engines_are_cached_encrypted_when_a_key_is_given(cache, monkeypatch):
    model, key, built = stack(), modcache.generate_key(), []
    for weight in model.parameters():
        weight.view(-1)[:2] = torch.frombuffer(bytearray(b"MAR?" * 2), dtype=torch.float32)
    read = adapter.OpenVINOBackend._read
    monkeypatch.setattr(adapter.OpenVINOBackend, "_read", lambda *args: built.append(1) or read(*args))

    def engines_built(key):
        forget_process_state(), built.clear()
        check(fast := wrap(model, devices=["openvino:CPU"], key=key), model, X)
        assert all(part.copies_weights for part in modcache.report(fast).subgraphs)
        return len(built)

    assert [engines_built(one) for one in (None, key, key, modcache.generate_key())] == [6, 6, 0, 6]
    assert not any(b"MAR?MAR?" in path.read_bytes() for path in cache.glob("*-*"))
    model[2].up.weight.mul_(2)
    assert engines_built(key) == 1


@pytest.mark.parametrize("backend", ["eager", "torchscript", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_the_cpu_gets_programs_whatever_the_wrapper_used(tmp_path, monkeypatch, backend):
    if obstacle := find_backend(backend).unavailable("cpu"):
        pytest.skip(obstacle)
    fast = warmed(model := mlp(), X, backend=backend)
    monkeypatch.setattr(type(find_backend(backend)), "compile", lambda *_: pytest.fail("pack has compiled"))
    for isa in ("native", "avx2"):
        modcache.pack(fast, tmp_path / isa, KEY, isa=isa)
    manifest, _, code, _ = members_of(tmp_path / "native", KEY)
    assert json.loads(manifest)["code"] == [] and code == members_of(tmp_path / "avx2", KEY)[2]
    forget_process_state()
    monkeypatch.setattr(torch, "__version__", "9.9")
    check(run := modcache.load(tmp_path / "native", KEY), model, X)
    assert [(part.backend, part.origin) for part in modcache.report(run).subgraphs] == [("native", "packed")]


def test_only_a_program_that_has_agreed_with_torch_is_written(tmp_path, monkeypatch):
    def with_a_fault(self, *arguments):
        code = compile_frozen(self, *arguments)
        return dataclasses.replace(code, data=code.data.replace(b" relu ", b" silu "))

    def texts():
        modcache.pack(warmed(model, x, backend="eager", cache=False), tmp_path / "model.enc", KEY)
        forget_process_state()
        return members_of(tmp_path / "model.enc", KEY)[2]

    # Large enough for a wrapper to leave the comparison to its first call.
    model, x = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU()), torch.randn(1, 8, 100, 100)
    compile_frozen = NativeBackend.compile_frozen
    assert b" relu " in texts()
    monkeypatch.setattr(NativeBackend, "compile_frozen", with_a_fault)
    assert b"= torch aten.relu" in (plain := texts()) and b"silu" not in plain
    monkeypatch.setattr("torch_modcache.checking.code.MOST_SAMPLE_BYTES", 0)
    with pytest.warns(modcache.ModcacheWarning, match="packed without code: no input could be generated"):
        assert texts() == b""


def test_code_for_a_gpu_must_fit_the_host():
    parts = InductorBackend().target("cpu") | {"torch version": "2.13.0"}
    item = {"header": {"parts": parts}, "platform": sys.platform, "cpu": host.cpu_flags()}
    assert _differences(item, {**parts, "CPU features": "more", "C++ library": "newer"}) == []
    assert _differences(item, {**parts, "torch version": "2.13.1"}) == ["torch version"]
    assert _differences({**item, "cpu": ["avx9000"]}, parts) == ["CPU features"]


VENDOR = """
model, x = nn.Sequential(nn.Linear(8, 64), nn.GELU()), torch.ones(3, 8)
fast = modcache.wrap(model, ["openvino:CPU", "cpu"], backend="native", freeze=True,
                     strict=True, weights="weights.enc", key="key")
modcache.warmup(fast, x)
fast(x)
modcache.disable("openvino:CPU")
fast(x), modcache.wait(fast), fast(x)
assert modcache.report(fast).subgraphs[0].backend == "native"
modcache.pack(fast, "model.enc", "key")
finish(fast, model, x)
sys.stdout.flush()
os.kill(os.getpid(), 9)
"""
CUSTOMER = """
run = modcache.load("model.enc", "key", devices=["cpu"])
result = run(torch.ones(3, 8))
loaded = [name for name in ("torch._dynamo", "torch._inductor") if name in sys.modules]
print(json.dumps({**modcache.report(run).to_dict(), "result": result.tolist(), "loaded": loaded}))
"""
CUSTOMER_OF_AN_EARLIER_FILE = f"""
run = modcache.load("{FORMATS / "2-model-built-on-one-thread.enc"}", "{KEY}")
run(torch.ones(4, 150, 64))
print(json.dumps(modcache.report(run).to_dict()))
"""
WRITING = rb".*(?:O_CREAT|O_WRONLY|O_TMPFILE|mkdir\().*"


@pytest.mark.slow
def test_no_weight_is_ever_written_and_the_customer_writes_nothing(tmp_path, cache):
    """strace sees every write of the process and of its children."""
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU())
    for weight in model.parameters():
        weight.view(-1).view(torch.uint8)[:] = torch.tensor(list(b"MAR?" * weight.numel()))
    modcache.save_encrypted(model, tmp_path / "weights.enc").save(tmp_path / "key")
    (tmp_path / "tmp").mkdir()

    def traced(source, calls, **environment):
        tracer = [shutil.which("strace"), "-f", "--seccomp-bpf", "-y", "-s", "100000000", "-o", "trace", "-e", calls]
        environment["TMPDIR"] = str(tmp_path / "tmp")
        report = run_script(tmp_path / "script.py", source, environment, launcher=tracer, cwd=tmp_path)
        return report, (tmp_path / "trace").read_bytes()

    report, trace = traced(VENDOR, "write,pwrite64,writev,pwritev,pwritev2,sendto,sendmsg,execve")
    assert report["compiled_calls"] == 4 and b"cc1plus" not in trace and b"modcache entry" in trace
    digits = repr(model[0].bias[0].item())[:9].encode()
    assert b"MAR?MAR?" not in trace and digits not in trace and (tmp_path / "key").read_bytes().strip() not in trace
    # Writes through a mapping are no system calls, so look at what is left as well.
    assert not any(b"MAR?MAR?" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    report, trace = traced(CUSTOMER, "open,openat,openat2,creat,mkdir,execve", PATH="")
    torch.testing.assert_close(torch.tensor(report["result"]), model(torch.ones(3, 8)))
    assert [(part["backend"], part["origin"]) for part in report["subgraphs"]] == [("native", "packed")]
    started = re.findall(rb'execve\("(?!/sbin/ldconfig")(.*?)"', trace)  # importing a CUDA build runs ldconfig
    assert report["loaded"] == [] and started == [sys.executable.encode()]
    assert not re.search(WRITING, trace)

    report, trace = traced(CUSTOMER_OF_AN_EARLIER_FILE, "open,openat,openat2,creat,mkdir,execve", PATH="")
    assert [(part["backend"], part["origin"]) for part in report["subgraphs"]] == [("native", "compiled")]
    # Lowering imports torch's compiler stack, which tries out the temporary folder and makes a folder there.
    harmless = rb'mkdir\(.*torchinductor|/tmp/\w{8}", O_RDWR\|O_CREAT\|O_EXCL'
    assert [line for line in re.findall(WRITING, trace) if not re.search(harmless, line)] == []
    assert not any(path.is_file() for path in (tmp_path / "tmp").rglob("*"))
    assert "Warning" not in report["stderr"]


def test_packing_without_a_batch_of_one(tmp_path):
    fast = wrap(mlp())
    for rows in (2, 3):
        modcache.warmup(fast, torch.ones(rows, 8))
    with pytest.warns(modcache.ModcacheWarning, match="batch of 1"):
        modcache.pack(fast, tmp_path / "model.enc", modcache.generate_key())
