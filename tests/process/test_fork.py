"""Forks and Ctrl-C at bad moments. Each case has a process of its own."""

import os
import socket
import subprocess
import sys
import urllib.request

import pytest
from helpers import WITH_COMPILERS, WITH_TORCH, run_script

TOOLS = """
import faulthandler, math, signal, threading, time, traceback, warnings
import helpers, plugins
from helpers import check, placed, stack, wrap
from torch_modcache.process import forking
warnings.simplefilter("error", modcache.ModcacheWarning)
x = torch.randn(3, 8)

def in_a_child(work):
    if not (pid := os.fork()):
        try:
            signal.alarm(100)
            faulthandler.register(signal.SIGALRM, chain=True)
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

def start(function, *args):
    (thread := threading.Thread(target=torch.no_grad()(function), args=args)).start()
    return thread

def answers_compiled(fast, model):
    torch.testing.assert_close(fast(x), model(x))
    modcache.wait(fast)
    check(fast, model, x)

class OnImport:
    def __init__(self, name, action):
        self.name, self.action = name, action
        sys.meta_path.insert(0, self)
    def find_spec(self, name, *_):
        if name == self.name and (action := vars(self).pop("action", None)):
            action()
"""

CASES = {
    "the imports of the first trace": """
importing = threading.Event()
OnImport("sympy.core.numbers", lambda: importing.set() or time.sleep(0.3))
thread = start(fast := wrap(model := stack()), x)
assert importing.wait(60)
in_a_child(lambda: answers_compiled(fast, model))
thread.join()
""",
    "a trace that does not end": """
from torch_modcache.capture import trace
forking.PATIENCE_SECONDS, sqrt = 0.2, math.sqrt
check(fast := wrap(model := stack()), model, x[:2])
held, run_trace = plugins.Held(), trace.trace
trace.trace = lambda *args: (run_trace(*args), held.hold())[0]
thread = start(fast, x)
assert held.entered.wait(60) and math.sqrt is not sqrt
def child():
    assert math.sqrt is sqrt
    answers_compiled(fast, model)
in_a_child(child)
held.let_go.set(), thread.join()
""",
    **{
        name: f"""
forking.PATIENCE_SECONDS = 0.2
modcache.register_backend(held := plugins.{backend}())
thread = start(fast := wrap(model := stack(), backend=held.name, background=True, cache=False), x)
assert held.entered.wait(60)
in_a_child(lambda: answers_compiled(fast, model))
held.let_go.set(), thread.join(), modcache.wait(fast)
"""
        for name, backend in [("a compile in this process", "Held"), ("the build of an engine", "HeldEngine")]
    },
    "a compile in the compiler process": """
modcache.register_backend(plugins.Isolated())
(fast := wrap(model := stack(), backend="isolated", background=True))(x)
in_a_child(lambda: answers_compiled(fast, model))
modcache.wait(fast)
""",
    "a build by OpenVINO": """
from torch_modcache.backends import openvino
building, bind = threading.Event(), openvino.OpenVINOBackend._bind
openvino.OpenVINOBackend._bind = lambda *args: building.set() or bind(*args)
thread = start(fast := wrap(model := stack(), devices=["openvino:CPU"]), x)
assert building.wait(100)
in_a_child(lambda: answers_compiled(fast, model))
thread.join()
""",
    "native calls in another thread": """
modcache.warmup(fast := wrap(model := stack(width=256), freeze=True), x := torch.randn(512, 256))
stop = threading.Event()
def serve():
    while not stop.is_set():
        fast(x)
thread = start(serve)
for _ in range(3):
    in_a_child(lambda: check(fast, model, x))
stop.set(), thread.join()
""",
    "a forked trace": """
(fast := modcache.wrap(model := stack()))(x)
in_a_child(lambda: answers_compiled(fast, model))
modcache.wait(fast)
""",
    "an outage": """
npu = modcache.testing.SimulatedDevice("npu").__enter__()
check(fast := wrap(model := stack(), devices=["npu", "cpu"]), model, x)
npu.fail("hang"), fast(x), time.sleep(0.3)
def child():
    assert set(placed(fast)) == {"cpu"}
    npu.recover()
    while set(placed(fast)) != {"npu"}:  # with no help from `wait`
        torch.testing.assert_close(fast(x), model(x))
    answers_compiled(fast, model)
in_a_child(child)
""",
}
AMID_IMPORTS = ("the imports of the first trace", "a forked trace")


@pytest.mark.slow
@pytest.mark.parametrize(
    "moment", [pytest.param(one, marks=pytest.mark.lengthy) if "OpenVINO" in one else one for one in CASES]
)
def test_fork_during(moment, tmp_path):
    source = f"{TOOLS}{CASES[moment]}finish(fast, model, x)"
    server = WITH_TORCH if moment in AMID_IMPORTS else WITH_COMPILERS
    assert run_script(tmp_path / "script.py", source, server=server)["compiled_calls"]


OPENVINO = """
from torch_modcache.backends import openvino
from torch_modcache.devices.openvino_forks import inheritance
fast = modcache.wrap(model := stack(1), devices=["openvino:CPU"])

def reload():
    model.load_state_dict(stack(1).state_dict())

def on_openvino():
    answers_compiled(fast, model)
    assert {one.backend for one in modcache.report(fast).subgraphs} == {"openvino"}

def holding(owner, name):
    held, usual = plugins.Held(), getattr(owner, name)
    setattr(owner, name, lambda *args: held.hold() or usual(*args))
    return held

on_openvino(), reload(), on_openvino()  # the first engines leave idle threads, which the next build would take
in_a_child(on_openvino)
in_a_child(lambda: (reload(), on_openvino(), in_a_child(lambda: (reload(), on_openvino()))))
if not (pid := os.fork()):  # an ordinary exit, as a worker of gunicorn makes
    signal.alarm(100), on_openvino(), sys.exit()
assert os.waitpid(pid, 0)[1] == 0

reload(), fast(x)  # the builds are under way
in_a_child(on_openvino)
on_openvino()

held, builds, build = holding(openvino._Engine, "_run"), [], openvino.OpenVINOBackend._build
openvino.OpenVINOBackend._build = lambda *args: builds.append(1) or build(*args)
thread = start(fast, x)
assert held.entered.wait(60)
def rebuilds_the_engine_in_use():
    on_openvino()
    assert len(builds) == 1 and "across a fork" in inheritance.obstacle("NPU")
in_a_child(rebuilds_the_engine_in_use)
held.let_go.set(), thread.join()

forking.PATIENCE_SECONDS, held = 0.1, holding(openvino.OpenVINOBackend, "_build")
reload(), fast(x)
assert held.entered.wait(60)
def warns():
    with warnings.catch_warnings(record=True, action="always") as caught:
        fast(x), modcache.wait(fast), torch.testing.assert_close(fast(x), model(x))
    assert any("forked while OpenVINO was building" in str(one.message) for one in caught)
in_a_child(warns)
held.let_go.set(), on_openvino()
finish(fast, model, x)
"""


@pytest.mark.slow
def test_forks_of_a_model_on_openvino(tmp_path):
    assert run_script(tmp_path / "script.py", TOOLS + OPENVINO, server=WITH_COMPILERS)["compiled_calls"]


@pytest.mark.slow
@pytest.mark.parametrize(("module", "presses"), [("sympy.core.numbers", 1), ("torch._dynamo.utils", 3)])
def test_ctrl_c_during_the_first_trace(module, presses, tmp_path):
    source = f"""
signal.signal(signal.SIGINT, signal.default_int_handler)
OnImport({module!r}, lambda: [signal.raise_signal(signal.SIGINT) for _ in range({presses})])
fast, interrupts = wrap(model := stack(), strict=True), 0
for rows in (3, 3, 4, 5, 6):
    try:
        fast(torch.ones(rows, 8))
    except KeyboardInterrupt:
        interrupts += 1
assert interrupts == 1 and signal.getsignal(signal.SIGINT) is signal.default_int_handler
torch.testing.assert_close(torch.compile(model, backend="eager")(x), model(x))
finish(fast, model, x)
"""
    assert run_script(tmp_path / "script.py", TOOLS + source)["compiled_calls"] >= 2


APP = """
import torch
import torch_modcache as modcache

torch.set_num_threads(2)
model = torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.GELU(), torch.nn.Softmax(-1)).eval()
fast, x = modcache.wrap(model, strict=True), torch.ones(64, 8)
with torch.no_grad():
    modcache.warmup(fast, x)

def application(environment, respond):
    before = modcache.report(fast).compiled_calls
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))
    respond("200 OK", [])
    return [str(modcache.report(fast).compiled_calls - before).encode()]
"""


@pytest.mark.slow
def test_gunicorn_workers_answer_after_a_warm_up_in_the_master(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--workers", "2", "--bind", f"fd://{listener.fileno()}", "--graceful-timeout", "1"]
        command = [sys.executable, "-m", "gunicorn", *options, "app"]
        environment = {**os.environ, "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        with subprocess.Popen(command, cwd=tmp_path, env=environment, pass_fds=[listener.fileno()]) as server:
            try:
                client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                assert [client.open(url, timeout=200).read() for _ in range(6)] == [b"1"] * 6
            finally:
                server.terminate()
