import json
import subprocess
import sys

import pytest
import torch
from helpers import check, stack, wrap

import torch_modcache as modcache
from torch_modcache.cli import main


@pytest.fixture
def run(capsys):
    def run(*arguments):
        assert main(arguments) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run


def test_cache_commands(run, cache):
    assert run("cache", "list", "--json") == [] and "empty" in run("cache", "list")
    check(wrap(model := stack()), model, torch.ones(3, 8))
    (cache / "notes.txt").write_text("not ours")
    info, listed = run("cache", "info", "--json"), run("cache", "list", "--json")
    assert (info["folder"], info["plans"], info["subgraphs"]) == (str(cache), 1, 3)
    assert sum(entry["size"] for entry in listed) == info["size"]
    assert "Sequential" in run("cache", "list") and str(cache) in run("cache", "info")

    (cache / listed[0]["key"]).write_text("damaged")
    assert run("cache", "prune", "--json")["removed"] == 1
    assert run("cache", "prune", "--max-size", "2KB", "--json")["removed"] >= 1
    assert 0 < run("cache", "info", "--json")["size"] <= 2000
    run("cache", "clear", "--dir", str(cache))
    assert run("cache", "list", "--json") == [] and (cache / "notes.txt").exists()


def test_bad_input_gets_a_message(capsys):
    assert main(["cache", "prune", "--max-size", "lots"]) == 1
    assert "'lots' is not a size" in capsys.readouterr().err


@pytest.mark.slow
def test_version():
    output = subprocess.check_output([sys.executable, "-m", "torch_modcache", "--version"], text=True)
    assert output == f"torch-modcache {modcache.__version__}\n"


@pytest.mark.slow
@pytest.mark.lengthy
def test_demo(run):
    lines = run("demo").splitlines()
    work = {line[:4]: line.split()[-2:] for line in lines if line.startswith(("cold start", "warm start"))}
    assert work == {"cold": ["1", "2"], "warm": ["0", "0"]}
    assert any(line.startswith("layers.5") for line in lines) and any(line.startswith("Steady") for line in lines)
