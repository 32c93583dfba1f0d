import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import torch
from fork_server import ForkServer
from torch import nn

import torch_modcache as modcache
from torch_modcache.api import _sessions_of
from torch_modcache.cache import memory
from torch_modcache.compiler.targets import backends_for
from torch_modcache.devices import find_device
from torch_modcache.encryption import container

TESTS = Path(__file__).parents[1]
IMPORT_PATH = f"{TESTS / 'support'}{os.pathsep}{TESTS.parent}"
# A user's defaults, except that a miss waits for its plan. Otherwise, which call is the first compiled one is a race.
DEFAULT_OPTIONS = {"background": False}
# Shares of a small model's arithmetic.
ALL_BUT_DRAWS = 0.9  # random draws stay on torch's kernels, to follow the seed
ALL_BUT_DECODING = 0.9  # `generate` chooses its tokens in Python


def forget_process_state():
    """Leaves only the disk cache, as a restart would."""
    memory.clear()


def wrap(model, **options):
    return modcache.wrap(model, **{**DEFAULT_OPTIONS, **options})


class Forward(nn.Module):
    """A module made of a function, which gets the module as its first argument."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(self.norm(x))))


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, 16), nn.ReLU(), nn.Linear(16, 4)).eval()


def stack(depth=4, width=8):
    return nn.Sequential(nn.Linear(width, width), *[Block(width) for _ in range(depth)], nn.Linear(width, 3)).eval()


def assert_compiled(fast, share=1, backend=None):
    """At least this share of the latest call's arithmetic ran in a back end's code.

    That is `backend`, if one is given. Otherwise it is native programs, wherever the wrapper's options put them first.
    """
    report = modcache.report(fast)
    assert share > 0 and report.compiled_calls and (report.compiled_share or 0) >= share, report
    compiled = [part for part in report.subgraphs if part.origin not in ("eager", "pending")]
    if backend:
        assert {part.backend for part in compiled} == {backend}, report
        return
    options = _sessions_of(fast)[0].options
    for part in compiled:
        if backends_for(options, find_device(part.device))[0].name == "native":
            assert part.backend == "native" or part.backend in report.timings, report
            # A plainer program would hide a wrong one.
            assert not reasons(fast, "rebuilt"), report


def compiled_call(fast, *args, share=1, backend=None, **kwargs):
    """One call, which must run compiled: all of its arithmetic, or at least this share."""
    before = modcache.report(fast).compiled_calls
    result = fast(*args, **kwargs)
    assert modcache.report(fast).compiled_calls == before + 1, modcache.report(fast)
    assert_compiled(fast, share, backend)
    return result


def check(fast, model, *args, share=1, backend=None, **kwargs):
    """The next call is right however it runs, and the one after is right and compiled."""
    expected = model(*args, **kwargs)
    torch.testing.assert_close(fast(*args, **kwargs), expected, equal_nan=True)
    result = compiled_call(fast, *args, share=share, backend=backend, **kwargs)
    torch.testing.assert_close(result, expected, equal_nan=True)


def own_warnings(caught):
    """`pytest.warns` records every warning, even one about a file that an earlier test left open."""
    return [warning for warning in caught if issubclass(warning.category, modcache.ModcacheWarning)]


def reasons(fast, kind):
    return [event.reason for event in modcache.report(fast).events if event.kind == kind]


def placed(fast):
    return [subgraph.device for subgraph in modcache.report(fast).subgraphs]


def counts(fast):
    report = modcache.report(fast)
    return report.traces, report.compiles


def members_of(path, key):
    with container.opening(path, key) as opened:
        return list(map(bytes, opened.decrypt()))


def repack(path, key, recipients=None, expires_in=None, sign=None, edit=None, padding=0):
    """A packed model's bytes, encrypted afresh. `edit` may change the manifest and graphs; `padding` fills the code."""
    *texts, code, weights = members_of(path, key)
    parsed = list(map(json.loads, texts))
    if edit:
        edit(*parsed)
    members = [*(json.dumps(part).encode() for part in parsed), code.ljust(padding), weights]
    sealing = container.Sealing.of(recipients or key, expires_in, sign)
    with tempfile.NamedTemporaryFile() as file:
        container.write(file.name, "model", list(map(container.Member.of, members)), sealing)
        return Path(file.name).read_bytes()


PREAMBLE = f"""\
import json, os, sys, torch
from torch import nn
import torch_modcache as modcache
DEFAULT_OPTIONS = {DEFAULT_OPTIONS}
torch.manual_seed(0)
torch.set_grad_enabled(False)
def finish(fast, model, *args, **extra):
    for _ in range(2):
        torch.testing.assert_close(fast(*args), model(*args))
    print(json.dumps(modcache.report(fast).to_dict() | extra))
"""


# Neither has imported our package. Their hash seeds and addresses differ, as those of a cold and a warm start should.
WITH_TORCH = ForkServer("torch", "filelock", "cryptography.hazmat.primitives.ciphers.aead")
WITH_COMPILERS = ForkServer("torch._dynamo", "torch._inductor.compile_fx", "torch._inductor.lowering")


def start_script(path, source, env=None, launcher=(), server=WITH_TORCH, **options):
    """With no `server`, in a new interpreter. WITH_COMPILERS is faster for a script that traces."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(PREAMBLE + textwrap.dedent(source))
    environment = {
        **os.environ,
        "PYTHONPATH": IMPORT_PATH,
        "PYTHONDONTWRITEBYTECODE": "1",
        **(env or {}),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    start = server.popen if server else subprocess.Popen
    return start([*launcher, sys.executable, str(path)], env=environment, **pipes, **options)


def result_of(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode in (0, -signal.SIGKILL) and output, errors  # one script ends by killing itself
    return {**json.loads(output.splitlines()[-1]), "stderr": errors}


def run_script(path, source, env=None, **options):
    """Runs the source in a new process, and returns what it passed to `finish`."""
    return result_of(start_script(path, source, env, **options))


def run_python(*arguments, server=WITH_TORCH, env=None, **options):
    environment = {**os.environ, "PYTHONPATH": IMPORT_PATH, **(env or {})}
    return server.run([sys.executable, *arguments], env=environment, **options)


def fail_after(device, subgraphs, fault="lost"):
    """Makes a simulated device fail once it has run so many more subgraphs."""
    raise_fault, last = device._raise_fault, device.runs + subgraphs

    def counting(allocates):
        if device.runs == last and allocates:
            device.fail(fault)
        raise_fault(allocates)

    device._raise_fault = counting
