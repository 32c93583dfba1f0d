"""`torch-modcache selftest` on the CPU."""

import json
import threading

import pytest
from helpers import WITH_TORCH

import torch_modcache as modcache
from torch_modcache.backends import BaseBackend, Code, Interpreter
from torch_modcache.cli import main
from torch_modcache.selftest import checks


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr(checks, "_SECONDS_OF_TIMING", 0.05)


@pytest.mark.slow
def test_it_passes(capsys, monkeypatch):
    monkeypatch.setattr(checks, "subprocess", WITH_TORCH.as_subprocess_module())
    earlier_threads = set(threading.enumerate())
    status = main(["selftest", "--device", "cpu", "--json", "--skip-torch-compile"])
    # A trace that is still under way would write to the temporary cache while that is removed, or make it again.
    assert "modcache tracing" not in {thread.name for thread in set(threading.enumerate()) - earlier_threads}
    printed = capsys.readouterr()
    assert printed.out, printed.err
    findings = json.loads(printed.out)
    assert not [one for one in findings["checks"] if not one["passed"]] and not findings["warnings"]
    assert status == 0 and findings["passed"] and len(findings["checks"]) == 7 * 3
    assert all("native" in one["detail"] for one in findings["checks"] if one["detail"].startswith("error"))
    assert [list(times) for times in findings["milliseconds"].values()] == [["modcache", "eager"]] * 3


class Faulty(BaseBackend):
    name = "faulty"

    def compile(self, graph, device, examples):
        return Code(b"")

    def load(self, data, graph, device):
        return lambda arguments: [result * 2 for result in Interpreter(graph)(arguments)]


@pytest.mark.slow
def test_it_fails_on_wrong_code(capsys):
    modcache.register_backend(Faulty())
    assert main(["selftest", "--backend", "faulty", "--model", "convolutional", "--skip-torch-compile"]) == 1
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "| inference" in line)
    assert "FAILED" in row and "failed the comparison with torch" in row


def test_a_device_that_is_not_there(capsys):
    assert main(["selftest", "--device", "cuda:77"]) == 1
    assert "cuda:77 cannot be used" in capsys.readouterr().err
