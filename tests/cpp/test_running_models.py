"""Running packed models from C++."""

import re
import shutil

import pytest
import torch
import transformers
from cpp_driver import CppError, Driver
from fuzzing import FORMATS, KEY
from helpers import Forward, repack, stack, wrap
from torch import nn

import torch_modcache as modcache
from tests.integration.test_random_models import WIDTH, random_model
from tests.packing.test_models import Scorer, X, warmed
from torch_modcache.backends import find_backend

pytestmark = [pytest.mark.cpp, pytest.mark.filterwarnings("ignore:no packed plan takes a batch of 1")]
needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
PORTABLE = ["eager"] + ["torchscript"] * (not find_backend("torchscript").unavailable("cpu"))


@pytest.fixture(scope="module")
def driver():
    with Driver() as running:
        yield running


@pytest.fixture
def load(driver, tmp_path):
    def pack_and_load(fast, edit=None, **options):
        modcache.pack(fast, path := tmp_path / "model.enc", KEY)
        path.write_bytes(repack(path, KEY, edit=edit))
        return driver.load(path, KEY, **options)

    return pack_and_load


def backends(reply):
    return {backend for _, backend, _ in reply["subgraphs"]}


def test_packed_model_of_format_1_runs(driver):
    driver.load(FORMATS / "1-model.enc", KEY)
    reply = driver.run(x=torch.ones(5, 3), scale=2)
    assert reply["outputs"]["scores"].tolist() == [[6, 24]] * 5 and reply["values"]["rows"] == "5"


@pytest.mark.parametrize("backend", PORTABLE)
def test_plans_sizes_state_and_results(driver, load, backend):
    fast = warmed(model := Scorer(), torch.randn(2, 8), X, backend=backend)
    modcache.warmup(fast, X, mask=X.abs(), scale=2.0)
    assert load(fast)["signatures"][1] == "x: float32[s0, 8] on cpu; s0 >= 2"
    wide, turned = torch.randn(40, 8), torch.randn(8, 5).t()
    for call, python in [
        ([wide], {"x": wide}),
        ({"x": turned, "mask": None, "scale": 1.0}, {"x": turned}),
        ({"x": X, "mask": X + 1, "scale": 2.0}, {"x": X, "mask": X + 1, "scale": 2.0}),
    ]:
        reply, expected = driver.ask(run=call), model(**python)
        tensors = {"pair.left": expected["pair"].left, "list[0]": expected["list"][0], "list[1]": expected["list"][1]}
        torch.testing.assert_close(reply["outputs"], tensors)
        assert reply["values"] == {"pair.right": "None", "rows": str(expected["rows"])}
        assert {tuple(part) for part in reply["subgraphs"]} == {("cpu", backend, "memory")}


def test_input_outside_what_was_packed(driver, load):
    fast = warmed(Scorer(), torch.randn(2, 8), X)
    for scale in (2.0, 3.0):
        modcache.warmup(fast, X, X.abs(), scale=scale)
    load(fast)
    for call, message in [
        ([X.double()], r"x: expected float32\[2, 8\] on cpu, or float32\[s0, 8\] on cpu; got float64\[3, 8\]"),
        ([X[:, :5]], r"x: expected .*\[s0, 8\].*; got float32\[3, 5\]"),
        ([X[:1]], r"x: expected .* with s0 >= 2; got float32\[1, 8\]"),
        ([], "tensors: expected x, or x, mask; got 0"),
        ({"x": 1}, "x: expected .*; got 1"),
        ({"x": X, "y": X}, "y: expected it to be left out"),
        ({"x": X, "mask": X, "scale": 4.0}, r"scale: expected 2\., or 3\.; got 4\."),
        ([X, X], r"scale: expected 2\., or 3\.; got nothing"),
    ]:
        with pytest.raises(CppError, match=f"InputMismatchError: .*{message}"):
            driver.ask(run=call)


class Scaled(nn.Module):
    def forward(self, x, power, scale=1.0, extras=None, **others):
        return x**power * scale + (extras is not None) + others.get("shift", 0)


@pytest.mark.parametrize("given", [{"scale": 2.0}, {"shift": 1}, {"extras": []}])
def test_an_argument_that_is_left_out_means_forwards_default(driver, load, given):
    modcache.warmup(fast := wrap(model := Scaled()), X, 2, **given)
    load(fast)
    for call in ([X], {"x": X, "power": 2}):
        with pytest.raises(CppError, match=f"InputMismatchError: {next(iter(given))}: expected .*; got nothing"):
            driver.ask(run=call)
    modcache.warmup(fast, X, 2)
    load(fast)
    torch.testing.assert_close(driver.run(X)["outputs"][""], model(X, 2))  # `power` has no default, and only one value
    modcache.warmup(fast, X, 3)
    load(fast)
    with pytest.raises(CppError, match=r"could mean \(x, power=2\) or \(x, power=3\)"):
        driver.run(X)


def test_changes_to_an_input_reach_the_caller(driver, load):
    load(warmed(Forward(lambda self, x: x.mul_(2)[1:]), X.clone()))
    reply = driver.run(X)
    torch.testing.assert_close((reply["inputs"][0], reply["outputs"][""]), (X * 2, X[1:] * 2))


@pytest.mark.parametrize("backend", PORTABLE)
def test_random_models_and_transformers_run_from_their_graphs(driver, load, backend):
    small = {
        "vocab_size": 50,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**small, use_cache=False)).eval()
    cases = [(random_model(seed).eval(), torch.randn(2, 3, WIDTH), "late") for seed in range(12)]
    for model, x, name in [(llama, torch.randint(50, (2, 5)), "logits"), *cases]:
        load(warmed(model, x, backend=backend))
        reply = driver.run(x)
        torch.testing.assert_close(reply["outputs"][name], model(x)[name], rtol=1e-3, atol=1e-4)
        assert backend in backends(reply)


def test_takes_the_first_available_device_and_falls_back(driver, load):
    def prefer(*devices):
        def edit(manifest, graphs):
            manifest["entries"][0]["plan"]["steps"][2][3] = devices

        return edit

    fast = warmed(model := stack(), X)
    load(fast, prefer("cuda:99", "openvino:NPU", "cpu"))
    assert {device for device, _, _ in driver.run(X)["subgraphs"]} == {"cpu"}
    # Meta is present, and takes the work, but nothing can be read back from it.
    load(fast, prefer("meta", "cpu"))
    reply = driver.run(X)
    torch.testing.assert_close(reply["outputs"][""], model(X))
    assert reply["subgraphs"][2][0] == "cpu"
    load(fast, prefer("meta"))
    with pytest.raises(CppError, match="meta"):
        driver.run(X)
    with pytest.raises(CppError, match="NoDeviceError"):
        load(fast, devices=["cuda:99"])


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """Two libraries with a dynamic size, and a marker in the weights."""
    model = nn.Sequential(nn.Embedding(10, 8), *stack()[1:-1]).eval()
    with torch.no_grad():
        model[0].weight[9] = torch.frombuffer(bytearray(b"MAR?" * 8), dtype=torch.float32)
        fast = wrap(model, cache=False)
        for length in (2, 3):
            fast(torch.arange(length))  # on the cheap back end, so that only the dynamic plan gets compiled
        fast = wrap(model, cache=False, backend="inductor", strict=True)
        modcache.warmup(fast, torch.arange(3))
    modcache.pack(fast, path := tmp_path_factory.mktemp("native") / "model.enc", KEY)
    return model, path


@pytest.mark.native
def test_native_code_from_several_threads(driver, native):
    model, path = native
    driver.load(path, KEY)
    calls = [[torch.randint(10, (length,))] for length in (2, 3, 500, 7, 64, 1000, 33, 9)]
    for _ in range(5):
        for (ids,), reply in zip(calls, driver.ask(threads=calls)["replies"], strict=True):
            torch.testing.assert_close(reply["outputs"][""], model(ids))
            assert reply["subgraphs"] == [["cpu", "inductor", "memory file"]] * 5
    with pytest.raises(CppError, match="IndexError: index out of range"):
        driver.run(torch.tensor([1, 10]))


@pytest.mark.native
def test_code_for_another_cpu_or_libtorch(driver, native, tmp_path):
    model, path = native
    for edit, message in [
        (lambda manifest, _: manifest["code"][0]["cpu"].append("avx9000"), "CpuFeatureError.*avx9000"),
        (
            lambda manifest, _: manifest["code"][0]["header"]["parts"].update({"torch version": "2.9.1+cpu"}),
            f"TorchVersionError.*2.9.1.*libtorch is {torch.__version__.partition('+')[0]}",
        ),
    ]:
        (tmp_path / "other.enc").write_bytes(repack(path, KEY, edit=edit))
        with pytest.raises(CppError, match=message):
            driver.load(tmp_path / "other.enc", KEY)
        driver.load(tmp_path / "other.enc", KEY, allow_graphs=True)
        reply = driver.run(torch.arange(4))
        torch.testing.assert_close(reply["outputs"][""], model(torch.arange(4)))
        assert backends(reply) == {"eager", "inductor"}


@pytest.mark.native
def test_code_from_another_patch_release_and_build_stays_native(driver, native, tmp_path):
    def relabel(manifest, _):
        for code in manifest["code"]:
            version = ".".join([*torch.__version__.split(".")[:2], "9+cu130"])
            code["header"]["parts"].update({"torch version": version, "torch build": "another"})

    model, path = native
    (other := tmp_path / "other.enc").write_bytes(repack(path, KEY, edit=relabel))
    driver.load(other, KEY)
    run, ids = modcache.load(other, KEY), torch.arange(4)
    reply = driver.run(ids)
    torch.testing.assert_close((reply["outputs"][""], run(ids)), (model(ids), model(ids)))
    assert backends(reply) == {part.backend for part in modcache.report(run).subgraphs} == {"inductor"}


@needs_strace
@pytest.mark.native
def test_no_file_is_created_unless_there_are_no_memory_files_and_the_caller_allows_it(native, tmp_path):
    model, path = native
    (temporary := tmp_path / "tmp").mkdir()
    tracer = [
        shutil.which("strace"),
        "-f",
        "-y",
        "-s",
        "10000000",
        "-o",
        tmp_path / "trace",
        "-e",
        "%file,write,memfd_create",
    ]

    def loaded_from(driver, **options):
        driver.load(path, KEY, **options)
        reply = driver.run(torch.arange(4))
        torch.testing.assert_close(reply["outputs"][""], model(torch.arange(4)))
        return {source for _, _, source in reply["subgraphs"]}

    def creations():
        trace = (tmp_path / "trace").read_text()
        assert "MAR?MAR?" not in trace and "libpython" not in trace
        return re.findall(
            r"O_CREAT|O_TMPFILE|^\d+ +(mk\w+|creat|link|symlink|unlink|write)(?=\((?!1<|2<|\d+</memfd))", trace, re.M
        )

    with Driver(tracer, {"TMPDIR": str(temporary)}) as driver:
        assert loaded_from(driver, allow_temporary_file=True) == {"memory file"}
    assert not creations()

    with Driver([*tracer, "-e", "inject=memfd_create:error=ENOSYS"], {"TMPDIR": str(temporary)}) as driver:
        with pytest.raises(CppError, match=r"NoMemoryFileError.*allow_temporary_file"):
            driver.load(path, KEY)
        assert loaded_from(driver, allow_graphs=True) == {"memory"}
        assert loaded_from(driver, allow_temporary_file=True) == {"temporary file"}
        assert not list(temporary.iterdir())
    assert creations() == ["", "unlink", "write"] * 2
