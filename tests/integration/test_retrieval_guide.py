"""Runs the commands and the code of docs/retrieval.md, on the published models."""

import contextlib
import re
import shlex
import urllib.request

import pytest
from helpers import TESTS
from serving import served

from torch_modcache.cli import main

PAGE = (TESTS.parent / "docs/retrieval.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.starts_first
def test_the_guide(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    packing, serving = ([shlex.split(line)[1:] for line in block.splitlines()] for block in blocks("sh"))
    assert list(map(main, packing)) == [0, 0, 0]
    printed = capsys.readouterr().out
    errors = [float(share) for share in re.findall(r"an error of ([\d.]+)%", printed)]
    assert len(errors) == 2 and all(0 < share < 12 for share in errors) and "Warning" not in printed, printed
    (code,), addresses = blocks("python"), []
    with contextlib.ExitStack() as servers:
        for _, *arguments, _, address in serving:  # on a free port, in place of the page's
            addresses.append(servers.enter_context(served(*arguments)).address)
            code = code.replace(address, addresses[-1])
        exec(code, {})
        assert "Bergen" in capsys.readouterr().out
        for address in addresses:
            with urllib.request.urlopen(f"http://{address}/metrics") as response:
                metrics = response.read().decode()
            assert "modcache_eager_calls_total 0.0" in metrics and "modcache_compiled_calls_total 0.0" not in metrics
