"""Running packed models from C++."""

import re
import shutil
import subprocess

import pytest
import torch
import transformers
from cpp_driver import CppError, Driver, programs
from fuzzing import FORMATS, KEY
from helpers import Forward, members_of, repack, stack, wrap
from torch import nn

import torch_modcache as modcache
from tests.integration.test_random_models import WIDTH, random_model
from tests.packing.test_formats import WITH_MACHINE_CODE
from tests.packing.test_models import Scorer, X, warmed
from torch_modcache.native.library import FILE, VARIANT_VARIABLE, library

pytestmark = [pytest.mark.cpp, pytest.mark.filterwarnings("ignore:no packed plan takes a batch of 1")]
needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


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


def test_plans_sizes_state_and_results(driver, load):
    fast = warmed(model := Scorer(), torch.randn(2, 8), X)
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
        assert {tuple(part) for part in reply["subgraphs"]} == {("cpu", "native", "memory")}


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


def test_random_models_and_transformers_run_as_programs_and_from_their_graphs(driver, load):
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
        fast = warmed(model, x)
        for edit, backend in [(None, "native"), (lambda manifest, _: manifest["programs"].clear(), "eager")]:
            load(fast, edit)
            reply = driver.run(x)
            torch.testing.assert_close(reply["outputs"][name], model(x)[name], rtol=1e-3, atol=1e-4)
            assert backends(reply) == {backend}


@pytest.mark.filterwarnings("ignore:.*not at the precision that was asked for")  # no convolution takes int4
@pytest.mark.parametrize("precision", [None, "bf16", "int8", "int4"])
def test_weights_are_prepared_for_each_variant_of_the_kernels(tmp_path, precision):
    convolutions = [nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32)]
    model, x = nn.Sequential(*convolutions, nn.Flatten(2), nn.Linear(192, 70)).eval(), torch.randn(1, 32, 14, 18)
    modcache.pack(warmed(model, x, precision=precision), path := tmp_path / "model.enc", KEY)
    assert precision or b"modcache.winograd_panels" in members_of(path, KEY)[0]
    expected = modcache.load(path, KEY)(x)
    for variant in library().variants:
        with Driver(env={VARIANT_VARIABLE: variant}) as driver:
            driver.load(path, KEY)
            reply = driver.run(x)
        rounds_otherwise = precision and variant != library().variant
        torch.testing.assert_close(reply["outputs"][""], expected, rtol=0, atol=0.05 if rounds_otherwise else 1e-4)
        assert backends(reply) == {"native"}


def test_operators_that_are_left_to_torch_and_a_subgraph_between_programs(driver, load):
    def forward(self, x):
        values, positions = self.first(x).lgamma().sort()
        drawn = torch.rand_like(values) * 0
        return self.last(values.cumsum(1) + drawn).addcdiv(x, values + 9, value=x.shape[0]), positions, values

    model = Forward(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    modcache.warmup(fast := wrap(model, dynamic=True), X)
    load(fast)
    reply = driver.run(x := torch.randn(5, 8))
    torch.testing.assert_close(tuple(reply["outputs"].values()), model(x), rtol=1e-4, atol=1e-4)
    assert [backend for _, backend, _ in reply["subgraphs"]] == ["native", "eager", "native"]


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
def marked(tmp_path_factory):
    """A dynamic size, and a marker in a weight that is used as it lies and in one that is prepared."""
    model = nn.Sequential(nn.Embedding(10, 8), *stack()[1:-1], nn.Linear(8, 64)).eval()
    with torch.no_grad():
        for weight in (model[0].weight[9], model[-1].weight):
            weight.fill_(torch.frombuffer(bytearray(b"MAR?"), dtype=torch.float32)[0])
        fast = warmed(model, torch.arange(3), dynamic=True, cache=False)
    modcache.pack(fast, path := tmp_path_factory.mktemp("marked") / "model.enc", KEY)
    return model, path


def test_programs_from_several_threads(driver, marked):
    model, path = marked
    driver.load(path, KEY)
    calls = [[torch.randint(10, (length,))] for length in (2, 3, 500, 7, 64, 1000, 33, 9)]
    for _ in range(5):
        for (ids,), reply in zip(calls, driver.ask(threads=calls)["replies"], strict=True):
            torch.testing.assert_close(reply["outputs"][""], model(ids))
            assert reply["subgraphs"] == [["cpu", "native", "memory"]] * 6
    with pytest.raises(CppError, match="IndexError: index out of range"):
        driver.run(torch.tensor([1, 10]))


def test_weights_and_their_copies_stay_out_of_core_dumps(marked):
    with Driver() as driver:
        driver.load(marked[1], KEY)
        assert backends(driver.run(torch.arange(4))) == {"native"}
        # The whole weight, since a kernel may leave a small block of it on a thread's stack.
        holders = mappings_with(driver.process.pid, b"MAR?" * marked[0][-1].weight.numel())
    assert holders and all("dd" in flags for flags in holders)


def mappings_with(process_id, marker):
    """The flags of each writable mapping of a child process that holds the marker."""
    with open(f"/proc/{process_id}/smaps") as smaps, open(f"/proc/{process_id}/mem", "rb", buffering=0) as memory:
        found = []
        for start, stop, flags in re.findall(r"^(\w+)-(\w+) rw.*?^VmFlags:(.*?)$", smaps.read(), re.M | re.S):
            memory.seek(int(start, 16))
            if marker in memory.read(int(stop, 16) - int(start, 16)):
                found.append(flags.split())
    return found


def test_a_program_finds_the_library_by_its_name():
    """So one copy of that file, anywhere on its search path, is all that it needs of ours."""
    listing = subprocess.check_output(["readelf", "--dynamic", programs() / "driver"], text=True)
    assert re.findall(r"NEEDED.*\[(.*modcache.*)\]", listing) == [FILE.name]


def with_code_for_an_accelerator(path, **changes):
    """Meta stands in for a GPU. No runtime serves it, but the checks come first."""

    def edit(manifest, _):
        (code,) = manifest["code"]
        code.update(target="meta", cpu=changes.pop("cpu", []))
        parts = {"back end": "inductor", "revision of native code": "2", "torch version": torch.__version__}
        code["header"]["parts"].update({**parts, **changes})

    path.write_bytes(repack(WITH_MACHINE_CODE, KEY, edit=edit))
    return path


def test_code_for_another_host_or_libtorch(driver, tmp_path):
    for changes, message in [
        ({"cpu": ["avx9000"]}, "CpuFeatureError.*avx9000"),
        ({"torch version": "2.9.1"}, f"TorchVersionError.*2.9.1.*libtorch is {torch.__version__.partition('+')[0]}"),
    ]:
        path = with_code_for_an_accelerator(tmp_path / "model.enc", **changes)
        with pytest.raises(CppError, match=message):
            driver.load(path, KEY, devices=["meta"])
        assert driver.load(path, KEY, devices=["meta"], allow_graphs=True)["signatures"]


@needs_strace
def test_no_file_is_created_unless_a_gpus_code_needs_one_and_the_caller_allows_it(marked, tmp_path):
    model, path = marked
    (temporary := tmp_path / "tmp").mkdir()
    tracer = [shutil.which("strace"), "-f", "-y", "-s", "10000000", "-o", tmp_path / "trace"]
    tracer += ["-e", "%file,write,memfd_create", "-e", "inject=memfd_create:error=ENOSYS"]

    def creations():
        trace = (tmp_path / "trace").read_text()
        assert "MAR?MAR?" not in trace and "libpython" not in trace
        return re.findall(
            r"O_CREAT|O_TMPFILE|^\d+ +(mk\w+|creat|link|symlink|unlink|write)(?=\((?!1<|2<))", trace, re.M
        )

    with Driver(tracer, {"TMPDIR": str(temporary)}) as driver:
        driver.load(path, KEY)
        reply = driver.run(torch.arange(4))
    torch.testing.assert_close(reply["outputs"][""], model(torch.arange(4)))
    assert backends(reply) == {"native"} and not creations()

    path = with_code_for_an_accelerator(tmp_path / "model.enc")
    with Driver(tracer, {"TMPDIR": str(temporary)}) as driver:
        with pytest.raises(CppError, match=r"NoMemoryFileError.*allow_temporary_file"):
            driver.load(path, KEY, devices=["meta"])
        with pytest.raises(CppError, match="UnfitCodeError: the packed code does not load"):
            driver.load(path, KEY, devices=["meta"], allow_temporary_file=True)
        assert not list(temporary.iterdir())
    assert creations() == ["", "unlink", "write"]
