"""Ctrl-C leaves no module half imported, and waits for nothing else."""

import importlib
import signal
import sys

import pytest
import torch
from helpers import Forward, check, compiled_call, mlp, run_script, wrap

import torch_modcache as modcache
from torch_modcache.native.library import Status, library

X = torch.ones(3, 8)

PRESSED_DURING_IMPORTS = """
import helpers, signal, traceback
signal.signal(signal.SIGINT, signal.default_int_handler)
program = os.getpid()

class Presser:
    imports = presses = 0
    def find_spec(self, *_):
        self.imports += 1
        if self.imports % 60 == 1 and os.getpid() == program:
            self.presses += 1
            signal.raise_signal(signal.SIGINT)

def forward(self, x):
    torch._check(x.shape[1] == 8)  # which imports sympy, as several of torch's own layers do
    return self.layers(x)

model, x, interrupts = helpers.Forward(forward, layers=helpers.mlp()).eval(), torch.ones(3, 8), 0
assert "sympy" not in sys.modules
sys.meta_path.insert(0, presser := Presser())
while True:
    try:
        fast = modcache.wrap(model)
        fast(x), modcache.warmup(fast, torch.ones(5, 8))
        break
    except KeyboardInterrupt as error:
        interrupts += 1
        assert "<module>" not in [frame.name for frame in traceback.extract_tb(error.__traceback__)[1:]]
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
sys.meta_path.remove(presser)
assert presser.presses >= 12 and interrupts >= 2
finish(fast, model, torch.ones(5, 8))
"""


@pytest.mark.slow
def test_twelve_presses_over_the_first_wrap_and_calls(tmp_path):
    assert run_script(tmp_path / "script.py", PRESSED_DURING_IMPORTS)["compiled_calls"] >= 2


@pytest.fixture(autouse=True)
def usual_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def pressing(tmp_path, monkeypatch):
    """The name of a package whose import meets Ctrl-C twice, in a module of its own."""
    (package := tmp_path / "pressing").mkdir()
    (package / "__init__.py").write_text("from . import inner\nis_whole = True")
    (package / "inner.py").write_text("import signal\n" + "signal.raise_signal(signal.SIGINT)\n" * 2)
    monkeypatch.syspath_prepend(tmp_path)
    yield package.name
    for name in ("pressing", "pressing.inner"):
        sys.modules.pop(name, None)


def first_call_runs(action):
    """A model, and the list of the calls that went on after the action."""
    actions, went_on = [action], []

    def forward(self, x):
        if actions:
            actions.pop()()
            went_on.append(True)
        return self.layers(x)

    return Forward(forward, layers=mlp()), went_on


@pytest.mark.skipif(sys.gettrace() is not None, reason="a debugger or coverage has the hook")
@pytest.mark.parametrize("imports", [True, False])
def test_it_arrives_before_the_next_line_of_forward(pressing, imports):
    press = (lambda: importlib.import_module(pressing)) if imports else (lambda: signal.raise_signal(signal.SIGINT))
    model, went_on = first_call_runs(press)
    fast = wrap(model)
    with pytest.raises(KeyboardInterrupt):
        fast(X)
    assert not went_on and hasattr(sys.modules.get(pressing), "is_whole") == imports
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and sys.gettrace() is None
    check(fast, model, X)


def test_it_ends_a_long_native_call_between_two_steps(monkeypatch):
    def forward(self, x):
        for _ in range(40):
            x = self.layer(x)
        return x

    model = Forward(forward, layer=torch.nn.Linear(1024, 1024))
    modcache.warmup(fast := wrap(model, freeze=True, dynamic=True), x := torch.randn(2, 1024))
    statuses, run = [], library().c.modcache_run

    def run_and_press(*args):
        statuses.append(run(*args))
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(library().c, "modcache_run", run_and_press)
        fast(torch.randn(8192, 1024))  # seconds of work
    assert statuses == [Status.PAUSED]
    torch.testing.assert_close(compiled_call(fast, x), model(x))


def test_a_debugger_keeps_its_hook(pressing):
    def debugger(*_):
        return None

    model, _ = first_call_runs(lambda: importlib.import_module(pressing))
    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        with pytest.raises(KeyboardInterrupt):
            wrap(model)(X)
        assert sys.gettrace() is debugger and sys.modules[pressing].is_whole
    finally:
        sys.settrace(before)


def test_the_programs_own_handler_runs_after_an_import_in_wrap(pressing, monkeypatch):
    def handler(*_):
        seen.append(sys.modules[pressing].is_whole)

    seen = []
    signal.signal(signal.SIGINT, handler)
    monkeypatch.setattr(modcache.api, "require_known_targets", lambda _: importlib.import_module(pressing))
    wrap(mlp())
    assert seen == [True] and signal.getsignal(signal.SIGINT) is handler


def test_a_handler_that_is_installed_meanwhile_stays(monkeypatch):
    monkeypatch.setattr(modcache.api, "require_known_targets", lambda _: signal.signal(signal.SIGINT, print))
    wrap(mlp())
    assert signal.getsignal(signal.SIGINT) is print
